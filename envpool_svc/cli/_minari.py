"""`--minari`: records whole episodes as a Minari dataset. Minari is imported only if it is asked for."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import shutil
import tempfile
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from envpool_svc.cli._opening import counted
from envpool_svc.cli._outcome import Failure, Outcome, WrongCall, refusing, require_packages, signals_deferred
from envpool_svc.cli.recovery import env_spec_json
from envpool_svc.envs.internal import adapt
from envpool_svc.protocol import Key
from envpool_svc.specs import Composite, Spec, to_gymnasium
from envpool_svc.specs.internal import is_tuple, leaves

if TYPE_CHECKING:
    from tensordict import TensorDict

    from envpool_svc.pool import AsyncEnvPool

SEED_KEY = "episode_seed"
_SEEDS = 2**31  # Simulators written in C take no larger seed.
# Minari opens its file for each write, so episodes are written in groups of about this size.
_GROUP_BYTES = 8 * 2**20
# HDF5 pads each array to whole chunks, and gives it an index. The file's own tables grow in steps.
_PADDING, _BYTES_PER_ARRAY, _SPARE_BYTES = 3, 12 * 2**10, 2**20
_OUTCOMES = [("next", name) for name in ("reward", "terminated", "truncated")]


class SeededEpisodes(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives each reset a seed, and reports it in the info, so that any episode can be replayed alone."""

    def __init__(self, made: object) -> None:
        super().__init__(adapt(made))
        self._seeds = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._seeds = np.random.default_rng(seed)
        if seed is None or seed >= _SEEDS:
            seed = int(self._seeds.integers(_SEEDS))
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, {**info, SEED_KEY: seed}


@dataclass
class _RecordedEpisode:
    """`states` has what the env showed after its reset and each step, so one more row than `steps`."""

    env_index: int
    seed: int
    states: list[tuple[Any, ...]]
    steps: list[tuple[Any, ...]] = field(default_factory=list)

    @functools.cached_property
    def room(self) -> int:
        """A number of bytes that is enough for this episode in the file, once it has finished."""
        values = [value for row in (*self.states, *self.steps) for value in row]
        data = sum(len(value.encode()) + 32 if isinstance(value, str) else value.nbytes for value in values)
        return _PADDING * data + _BYTES_PER_ARRAY * (len(self.states[0]) + len(self.steps[0]))


def require_new(dataset_id: str) -> None:
    """Raise WrongCall unless Minari is installed, and `dataset_id` is well formed and free."""
    require_packages("--minari", "minari", ["minari", "h5py", "PIL"])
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
    """A context manager that writes the episodes that finish, and says in `outcome` what it wrote.

    Making one checks that Minari can hold the env's data, and touches no file.
    """

    def __init__(
        self, pool: AsyncEnvPool, options: argparse.Namespace, provenance: dict[str, Any], outcome: Outcome
    ) -> None:
        self._options, self._provenance, self._outcome = options, provenance, outcome
        self._specs = {"observation": pool.observation_spec, "action": pool.action_spec}
        batch = pool.observe()
        keys = {key if isinstance(key, tuple) else (key,) for key in batch.keys(True, True)}
        observations, actions = (_storable_keys(role, spec) for role, spec in self._specs.items())
        if any(batch.get(key, None) is None for key in observations):
            raise WrongCall(
                "--minari needs a Gymnasium env, and not a multi-agent or TorchRL one. Use --out."
            )
        self._info_keys = sorted(key for key in keys if key[0] == "info" and key[1].lstrip("_") != SEED_KEY)
        self._state_keys, self._step_keys = [*observations, *self._info_keys], [*actions, *_OUTCOMES]
        self._env_spec = pool.map(_registered_spec, env_indices=0)[0]
        self._first_states: dict[tuple[int, int], tuple[Any, ...]] = {}  # By env and seed.
        self._playing: dict[int, _RecordedEpisode] = {}
        self._finished: list[_RecordedEpisode] = []
        self._episodes = self._steps = self._lost = self._pending_bytes = 0

    def __enter__(self) -> Dataset:
        import minari

        # Another command may have taken the id while the pool was starting.
        require_new(self._options.minari)
        self._path = minari.storage.get_dataset_path(self._options.minari)
        with refusing("--minari"), warnings.catch_warnings(), contextlib.ExitStack() as undo:
            undo.callback(shutil.rmtree, self._path, ignore_errors=True)
            # Minari asks for an author, an address and a link, which the command does not know.
            warnings.simplefilter("ignore")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._path.parent) as trial:
                trial.write(bytes(_SPARE_BYTES))
            # Minari is given no env, since it would build one in this process.
            self._storage = minari.create_dataset_from_buffers(
                self._options.minari,
                [],
                observation_space=to_gymnasium(self._specs["observation"]),
                action_space=to_gymnasium(self._specs["action"]),
                algorithm_name=self._provenance["policy"] or "random actions",
                description=f"Episodes of {self._provenance['env']}, recorded by envpool-run.",
                data_format="hdf5",
                jpeg_encoding=False,
            ).storage
            spec = env_spec_json(self._options, self._env_spec)
            self._storage.update_metadata({"env_spec": spec, "envpool_run": self._provenance})
            undo.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            self._write()
        finally:
            self._sum_up()
        if not self._episodes and kind is None:
            raise Failure(
                f"No episode ended in {counted(self._options.steps, 'step')}, so there is no Minari dataset. "
                "Raise --steps, or lower --num-envs."
            )

    def see_inputs(self, batch: TensorDict) -> None:
        """Take the first observations of episodes from an input batch, before a policy can change them."""
        if len(rows := np.flatnonzero(batch["is_init"].numpy(force=True))):
            envs, seeds, *states = _columns(batch, [("env_index",), ("info", SEED_KEY), *self._state_keys])
            for row in rows.tolist():
                self._first_states.setdefault((int(envs[row]), int(seeds[row])), _row(states, row))

    def add(self, rollout: TensorDict) -> None:
        """Add transitions `[envs, steps]` to their episodes."""
        batch = rollout.transpose(0, 1).reshape(-1)
        self.see_inputs(batch)
        envs, seeds, done = _columns(batch, [("env_index",), ("info", SEED_KEY), ("next", "done")])
        states = _columns(batch, [("next", *key) for key in self._state_keys])
        steps, restarted = _columns(batch, self._step_keys), batch.get(("next", "restarted"), None)
        for row, env in enumerate(envs.tolist()):
            if env not in self._playing:
                seed = int(seeds[row])
                self._playing[env] = _RecordedEpisode(env, seed, [self._first_states.pop((env, seed))])
            episode = self._playing[env]
            episode.states.append(_row(states, row))
            episode.steps.append(_row(steps, row))
            if restarted is not None and restarted[row]:
                del self._playing[env]
                self._lost += 1
            elif done[row]:
                self._finished.append(self._playing.pop(env))
                self._pending_bytes += episode.room
        if self._pending_bytes > _PADDING * _GROUP_BYTES:
            self._write()

    def _write(self) -> None:
        """Write the finished episodes, or as many of them as the disk has room for."""
        with signals_deferred():
            pending, self._finished, self._pending_bytes = self._finished, [], 0
            count = len(pending)
            while group := pending[:count]:
                try:
                    self._reserve(sum(episode.room for episode in group) + _SPARE_BYTES)
                except OSError as error:
                    if count := len(group) // 2:
                        continue
                    lost = counted(len(pending), "finished episode")
                    raise Failure(
                        f"--minari: {lost} did not fit in {self._path}: {error.strerror}"
                    ) from error
                try:
                    self._storage.update_episodes(map(self._buffer, group))
                    envs = [{"env_index": episode.env_index} for episode in group]
                    numbers = range(self._episodes, self._episodes + len(group))
                    self._storage.update_episode_metadata(envs, numbers)
                except (OSError, ValueError, TypeError, RuntimeError) as error:
                    raise Failure(
                        f"--minari: a write failed, and may have damaged {self._path}: {error}"
                    ) from error
                self._episodes += len(group)
                self._steps += sum(len(episode.steps) for episode in group)
                del pending[:count]

    def _reserve(self, size: int) -> None:
        """Add `size` bytes to the file, which HDF5 writes over, and cuts off when it closes the file.

        A write that fails for lack of room leaves the whole file unreadable, and can crash HDF5.
        """
        path = self._storage.data_path / "main_data.hdf5"
        before, block = path.stat().st_size, bytes(_SPARE_BYTES)
        try:
            with open(path, "ab") as file:
                file.writelines(block for _ in range(0, size, len(block)))
        except OSError:
            os.truncate(path, before)
            raise

    def _buffer(self, episode: _RecordedEpisode) -> Any:
        from minari.data_collector import EpisodeBuffer

        columns = _stacked(self._state_keys, episode.states) | _stacked(self._step_keys, episode.steps)
        infos: dict[str, Any] = {}
        for key in self._info_keys:
            holder = infos
            for name in key[1:-1]:
                holder = holder.setdefault(name, {})
            holder[key[-1]] = columns[key]
        rewards, terminated, truncated = (columns[key] for key in _OUTCOMES)
        return EpisodeBuffer(
            seed=episode.seed,
            observations=_nested(self._specs["observation"], ("observation",), columns),
            actions=_nested(self._specs["action"], ("action",), columns),
            rewards=rewards[:, 0] if rewards.shape[1] == 1 else rewards,
            terminations=terminated[:, 0],
            truncations=truncated[:, 0],
            infos=infos,
        )

    def _sum_up(self) -> None:
        name, left_out = self._options.minari, self._lost + len(self._playing)
        counts = {"episodes": self._episodes, "steps": self._steps, "unfinished_episodes": left_out}
        self._outcome.data["minari"] = {"id": name, **counts}
        if self._episodes:
            self._outcome.kept.append(
                f"{counted(self._episodes, 'episode')} of {counted(self._steps, 'step')} in the Minari "
                f"dataset {name}, at {self._path}. Left out: {counted(left_out, 'unfinished episode')}"
            )
        else:
            # An empty dataset would refuse the next attempt.
            shutil.rmtree(self._path)


def _registered_spec(env: Any) -> Any:
    """Return the spec of the env inside SeededEpisodes as JSON, unless it holds a class or other objects."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return env.env.spec.to_json()


def _columns(batch: TensorDict, keys: list[Key]) -> list[Any]:
    """Return an array for each key, or a list where its values are not tensors."""
    from tensordict import is_non_tensor

    values = [batch.get(key) for key in keys]
    return [value.tolist() if is_non_tensor(value) else value.numpy(force=True) for value in values]


def _row(columns: list[Any], row: int) -> tuple[Any, ...]:
    # These are copies, since a view would keep the rows of all envs in memory while this episode lasts.
    return tuple(column[row] if isinstance(column, list) else column[row].copy() for column in columns)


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
