"""`--minari`: records whole episodes as a Minari dataset. Minari is imported only if it is asked for."""

from __future__ import annotations

import argparse
import importlib.util
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from envpool_svc.cli._opening import counted
from envpool_svc.cli._outcome import Failure, Outcome, WrongCall, refusing, signals_deferred
from envpool_svc.cli.recovery import env_spec_json
from envpool_svc.pool import AsyncEnvPool
from envpool_svc.specs import Composite, Spec, to_gymnasium
from envpool_svc.specs.internal import is_tuple, leaves

if TYPE_CHECKING:
    from tensordict import TensorDict

Key = tuple[str, ...]


@dataclass
class Episode:
    """One env's episode, as rows of values.

    Attributes:
        number: how many episodes this env began before it.
        states: what the env showed after its reset and after each step, so one more row than `steps`.
    """

    env_index: int
    number: int
    states: list[tuple[Any, ...]]
    steps: list[tuple[Any, ...]] = field(default_factory=list)


class Episodes:
    """Collects episodes in `finished`, from which the caller may take them.

    Args:
        state_keys: keys that an input batch has, and that a transition has under `next`.
        step_keys: other keys of a transition.
    """

    def __init__(self, state_keys: Sequence[Key], step_keys: Sequence[Key]) -> None:
        self.state_keys, self.step_keys = state_keys, step_keys
        self.finished: list[Episode] = []
        self._next_keys = [("next", *key) for key in state_keys]
        self._open: dict[int, Episode] = {}
        self._begun: dict[int, int] = {}
        self._lost = 0

    @property
    def unfinished(self) -> int:
        """The number of episodes that have steps and no end: those under way, and those lost to a restart."""
        return self._lost + sum(bool(episode.steps) for episode in self._open.values())

    def see_inputs(self, batch: TensorDict) -> None:
        """Take the first observations from an input batch, before a policy can change them."""
        if not len(rows := np.flatnonzero(batch["is_init"].numpy(force=True))):
            return
        envs, columns = batch["env_index"].tolist(), _columns(batch, self.state_keys)
        for row in rows.tolist():
            env = envs[row]
            if env in self._open:
                self._lost += bool(self._open[env].steps)
            self._begun[env] = self._begun.get(env, -1) + 1
            self._open[env] = Episode(env, self._begun[env], [_row(columns, row)])

    def add(self, transitions: TensorDict) -> None:
        """Add one step to the episode of each env in `transitions`."""
        states, steps = _columns(transitions, self._next_keys), _columns(transitions, self.step_keys)
        done, restarted, skipped = (_flags(transitions, name) for name in ("done", "restarted", "skipped"))
        for row, env in enumerate(transitions["env_index"].tolist()):
            if restarted[row]:
                self._lost += self._open.pop(env, None) is not None
            elif not skipped[row]:
                episode = self._open[env]
                episode.states.append(_row(states, row))
                episode.steps.append(_row(steps, row))
                if done[row]:
                    self.finished.append(self._open.pop(env))


def _flags(transitions: TensorDict, name: str) -> list[bool]:
    flags = transitions.get(("next", name), None)
    return [False] * len(transitions) if flags is None else flags.flatten().tolist()


def _columns(batch: TensorDict, keys: Sequence[Key]) -> list[Any]:
    """Return an array for each key, or a list where its values are not tensors."""
    from tensordict import is_non_tensor

    values = [batch.get(key) for key in keys]
    return [value.tolist() if is_non_tensor(value) else value.numpy(force=True) for value in values]


def _row(columns: list[Any], row: int) -> tuple[Any, ...]:
    # Copies, since a view would keep the rows of all envs in memory for as long as this episode lasts.
    return tuple(column[row] if isinstance(column, list) else column[row].copy() for column in columns)


# Minari opens its file for each write, so episodes are written in groups of about this size.
_CHUNK_BYTES = 8 * 2**20
_MAX_PENDING_STEPS = 10_000
_REWARD, _TERMINATED, _TRUNCATED = (("next", name) for name in ("reward", "terminated", "truncated"))


def require_new(dataset_id: str) -> None:
    """Raise WrongCall unless Minari is installed, and `dataset_id` is well formed and free."""
    for package in ("minari", "h5py", "PIL"):
        if importlib.util.find_spec(package) is None:
            raise WrongCall(f"--minari needs {package}. Run: pip install 'envpool-svc[minari]'")
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        # Minari's parser raises TypeError for an id with no version.
        raise WrongCall(
            f"--minari takes an id with a version, such as maze/random-v0, not {dataset_id!r}."
        ) from None
    with refusing("--minari"):
        if (path := get_dataset_path(dataset_id)).exists():
            raise WrongCall(
                f"The Minari dataset {dataset_id!r} already exists, in {path}. "
                f"Choose another version, or run `minari delete {dataset_id}`."
            )


class Dataset:
    """A context manager that writes the episodes that finish. It says in `kept` and `outcome` what it wrote.

    Making one checks that Minari can hold the env's data, and touches no file.
    """

    def __init__(
        self,
        pool: AsyncEnvPool,
        options: argparse.Namespace,
        provenance: dict[str, Any],
        kept: list[str],
        outcome: Outcome,
    ) -> None:
        self._options, self._kept, self._outcome = options, kept, outcome
        self._specs = {"observation": pool.observation_spec, "action": pool.action_spec}
        batch = pool.observe()
        keys = {key if isinstance(key, tuple) else (key,) for key in batch.keys(True, True)}
        observations, actions = (_storable_keys(role, spec) for role, spec in self._specs.items())
        if any(batch.get(key, None) is None for key in observations):
            raise WrongCall(
                "--minari needs a Gymnasium env, and not a multi-agent or TorchRL one. Use --out."
            )
        self._info_keys = sorted(key for key in keys if key[0] == "info")
        self.episodes = Episodes(
            [*observations, *self._info_keys], [*actions, _REWARD, _TERMINATED, _TRUNCATED]
        )
        self._metadata = {"env_spec": env_spec_json(pool, options), "envpool_run": provenance}
        step_bytes = sum(batch[key].nbytes for key in keys) // len(batch)
        self._chunk_steps = min(_CHUNK_BYTES // step_bytes, _MAX_PENDING_STEPS)
        self._pending_steps = 0

    def __enter__(self) -> Dataset:
        import minari

        # Another command may have taken the id while the pool was starting.
        require_new(self._options.minari)
        with refusing("--minari"), warnings.catch_warnings():
            # Minari asks for an author, an address and a link, which the command does not know.
            warnings.simplefilter("ignore")
            # It is given no env, since it would build one in this process.
            self._storage = minari.create_dataset_from_buffers(
                self._options.minari,
                [],
                observation_space=to_gymnasium(self._specs["observation"]),
                action_space=to_gymnasium(self._specs["action"]),
                algorithm_name=self._options.policy or "random actions",
                description=f"Episodes of {self._options.env}, recorded by envpool-run.",
                data_format="hdf5",
                jpeg_encoding=False,
            ).storage
            self._storage.update_metadata(self._metadata)
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            self._write()
        finally:
            written = self._sum_up()
        if not written and kind is None:
            raise Failure(
                f"No episode ended in {counted(self._options.steps, 'step')}, so there is no Minari dataset. "
                "Raise --steps, or lower --num-envs."
            )

    def add(self, transitions: TensorDict) -> None:
        """Add a batch of transitions. `episodes.see_inputs` must have seen their inputs."""
        known = len(self.episodes.finished)
        self.episodes.add(transitions)
        self._pending_steps += sum(len(episode.steps) for episode in self.episodes.finished[known:])
        if self._pending_steps > self._chunk_steps:
            self._write()

    def _write(self) -> None:
        with signals_deferred():
            finished, self.episodes.finished, self._pending_steps = self.episodes.finished, [], 0
            try:
                self._storage.update_episodes(map(self._buffer, finished))
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise Failure(f"--minari cannot write to {self._storage.data_path}: {error}") from error

    def _buffer(self, episode: Episode) -> Any:
        from minari.data_collector import EpisodeBuffer

        columns = _stacked(self.episodes.state_keys, episode.states)
        columns |= _stacked(self.episodes.step_keys, episode.steps)
        infos: dict[str, Any] = {}
        for key in self._info_keys:
            holder = infos
            for name in key[1:-1]:
                holder = holder.setdefault(name, {})
            holder[key[-1]] = columns[key]
        # Only an env's first episode follows from a seed alone, and HDF5 holds 64 bits of one.
        seed = None if self._options.seed is None else self._options.seed + episode.env_index
        rewards = columns[_REWARD]
        return EpisodeBuffer(
            seed=seed if seed is not None and seed < 2**64 and not episode.number else None,
            observations=_nested(self._specs["observation"], ("observation",), columns),
            actions=_nested(self._specs["action"], ("action",), columns),
            rewards=rewards[:, 0] if rewards.shape[1] == 1 else rewards,
            terminations=columns[_TERMINATED][:, 0],
            truncations=columns[_TRUNCATED][:, 0],
            infos=infos,
        )

    def _sum_up(self) -> int:
        """Report the dataset, and return its number of episodes."""
        episodes, steps = self._storage.total_episodes, self._storage.total_steps
        unfinished, path = self.episodes.unfinished, self._storage.data_path.parent
        self._outcome.data["minari"] = {
            "id": self._options.minari,
            "episodes": episodes,
            "steps": steps,
            "unfinished_episodes": unfinished,
        }
        if episodes:
            self._kept.append(
                f"{counted(episodes, 'episode')} of {counted(steps, 'step')} in the Minari dataset "
                f"{self._options.minari}, at {path}. Left out: {counted(unfinished, 'unfinished episode')}"
            )
        else:
            # An empty dataset would refuse the next attempt.
            shutil.rmtree(path)
        return episodes


def _storable_keys(role: str, spec: Spec) -> list[Key]:
    """Return the batch keys of an observation's or action's leaves, or refuse one that Minari cannot hold."""
    from minari.serialization import serialize_space

    try:
        serialize_space(to_gymnasium(spec))
    except (NotImplementedError, TypeError) as error:
        raise WrongCall(
            f"--minari: Minari cannot store this env's {role} space. {error}. Use --out."
        ) from None
    keys = [(role, *path) for path, _ in leaves(spec)]
    if odd := [name for key in keys for name in key if "/" in name or name in ("", ".")]:
        raise WrongCall(f"--minari: HDF5 cannot store the {role} key {odd[0]!r}. Rename it, or use --out.")
    return keys


def _stacked(keys: Any, rows: list[tuple[Any, ...]]) -> dict[Key, Any]:
    """Return an array over time for each key, or a list for strings."""
    return {
        key: list(map(str, column)) if isinstance(column[0], str) else np.array(column)
        for key, column in zip(keys, zip(*rows, strict=True), strict=True)
    }


def _nested(spec: Spec, key: Key, columns: dict[Key, Any]) -> Any:
    """Return the columns at and below `key`, in the dicts and tuples of their space."""
    if not isinstance(spec, Composite):
        return columns[key]
    parts = {name: _nested(child, (*key, name), columns) for name, child in spec.items()}
    return tuple(parts.values()) if is_tuple(spec) else parts
