"""`--minari`: records whole episodes as a Minari dataset. Minari is imported only if it is asked for."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium
import numpy as np

from envpool_svc.cli._outcome import Failure, Outcome, WrongCall, refusing, signals_deferred
from envpool_svc.cli.recovery import env_spec_json
from envpool_svc.common import counted
from envpool_svc.envs.internal import adapt
from envpool_svc.protocol import DONE, ENV_INDEX, RESTARTED, REWARD, TERMINATED, TRUNCATED, Key
from envpool_svc.specs import Composite, Spec, to_gymnasium
from envpool_svc.specs.internal import is_tuple, leaves

if TYPE_CHECKING:
    from tensordict import TensorDict

    from envpool_svc.pool import AsyncEnvPool

SEED_KEY = "episode_seed"
_SEEDS = 2**31  # Simulators written in C take no larger seed.
_GROUP_BYTES = 2**20  # Opening the file takes time, so episodes are written in groups of about this size.
# HDF5 gives each array a header and each string an entry, and the file's own tables grow in steps.
_BYTES_PER_ARRAY, _BYTES_PER_STRING, _SPARE_BYTES = 4096, 64, 2**20
_OUTCOMES = {REWARD: "rewards", TERMINATED: "terminations", TRUNCATED: "truncations"}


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


class _RecordedEpisode(NamedTuple):
    """`states` has what the env showed after its reset and each step, so one more row than `steps`."""

    env_index: int
    seed: int
    states: list[list[np.ndarray]]
    steps: list[list[np.ndarray]]


def require_new(dataset_id: str) -> None:
    """Raise unless Minari is installed, and `dataset_id` is well formed and free."""
    for package in ("h5py", "PIL"):
        importlib.import_module(package)
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        # Minari's parser raises TypeError for an id with no version.
        raise WrongCall(
            f"--minari takes an id with a version, as in maze-v0 or games/maze-v0, not {dataset_id!r}. "
            "Its parts hold letters, digits, - and _, and a namespace has two or more characters."
        ) from None
    with refusing("--minari"):
        if (path := get_dataset_path(dataset_id)).exists():
            raise WrongCall(
                f"The Minari dataset {dataset_id!r} already exists, in {path}. "
                f"Choose another version, or run `minari delete {dataset_id}`."
            )


class Dataset:
    """Gathers transitions into episodes. Making one checks that Minari can hold the env's data."""

    def __init__(self, pool: AsyncEnvPool, options: argparse.Namespace) -> None:
        self._options = options
        self._specs: dict[str, Spec] = {"observation": pool.observation_spec, "action": pool.action_spec}
        batch = pool.observe()
        observations, actions = (_storable_keys(role, spec) for role, spec in self._specs.items())
        if any(batch.get(key, None) is None for key in observations):
            raise WrongCall("--minari needs a Gymnasium env, not a multi-agent or TorchRL one. Use --out.")
        keys = [key for key in batch.keys(True, True) if isinstance(key, tuple)]
        self._info_keys = [key for key in keys if key[0] == "info" and key[1].lstrip("_") != SEED_KEY]
        self._state_keys, self._step_keys = [*observations, *self._info_keys], [*actions, *_OUTCOMES]
        self._env_spec = pool.map(_registered_spec, env_indices=0)[0]
        self._first_states: dict[tuple[int, int], list[np.ndarray]] = {}  # By env and seed.
        self._playing: dict[int, _RecordedEpisode] = {}
        self._unwritten: list[tuple[dict[str, int], dict[Key, np.ndarray]]] = []  # Attributes and columns.
        self._episodes = self._steps = self._lost = self._unwritten_bytes = 0

    @contextlib.contextmanager
    def writing(self, provenance: dict[str, Any], outcome: Outcome) -> Iterator[None]:
        """Create the dataset, so that the block can call `add`. Then say in `outcome` what it holds."""
        from minari.storage import get_dataset_path

        # Another command may have taken the id while the pool was starting.
        require_new(name := self._options.minari)
        self._path = get_dataset_path(name)
        try:
            self._create(provenance)
            try:
                yield
            finally:
                self._write()
        finally:
            left_out = self._lost + len(self._playing)
            counts = {"episodes": self._episodes, "steps": self._steps, "unfinished_episodes": left_out}
            outcome.data["minari"] = {"id": name, **counts}
            if self._episodes:
                held = f"{counted(self._episodes, 'episode', '')} of {counted(self._steps, 'step', '')}"
                outcome.kept.append(
                    f"{held} in the Minari dataset {name}, at {self._path}. "
                    f"Left out: {counted(left_out, 'unfinished episode')}"
                )
            else:
                # An empty dataset would refuse the next attempt.
                shutil.rmtree(self._path, ignore_errors=True)
        if not self._episodes:
            raise Failure("No episode ended, so there is no dataset. Raise --steps, or lower --num-envs.")

    def see_inputs(self, batch: TensorDict) -> None:
        """Take the first observations of episodes from an input batch, before a policy can change them."""
        if len(rows := np.flatnonzero(batch["is_init"].numpy(force=True))):
            envs, seeds, *states = _columns(batch, [ENV_INDEX, ("info", SEED_KEY), *self._state_keys])
            for row in rows.tolist():
                self._first_states.setdefault((int(envs[row]), int(seeds[row])), _row(states, row))

    def add(self, batch: TensorDict) -> None:
        """Add one transition of each of some envs to its episode."""
        self.see_inputs(batch)
        envs, seeds, done = _columns(batch, [ENV_INDEX, ("info", SEED_KEY), DONE])
        states = _columns(batch, [("next", *key) for key in self._state_keys])
        steps, restarted = _columns(batch, self._step_keys), batch.get(RESTARTED, None)
        for row, env in enumerate(envs.tolist()):
            if env not in self._playing:
                seed = int(seeds[row])
                self._playing[env] = _RecordedEpisode(env, seed, [self._first_states.pop((env, seed))], [])
            self._playing[env].states.append(_row(states, row))
            self._playing[env].steps.append(_row(steps, row))
            if restarted is not None and restarted[row]:
                del self._playing[env]
                self._lost += 1
            elif done[row]:
                self._finish(self._playing.pop(env))

    def _create(self, provenance: dict[str, Any]) -> None:
        import minari

        with refusing("--minari"), warnings.catch_warnings():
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
                algorithm_name=provenance["policy"] or "random actions",
                description=f"Episodes of {provenance['env']}, recorded by envpool-run.",
                data_format="hdf5",
                jpeg_encoding=False,
            ).storage
            spec = env_spec_json(self._options, self._env_spec)
            self._storage.update_metadata({"env_spec": spec, "envpool_run": provenance})

    def _finish(self, episode: _RecordedEpisode) -> None:
        values = [*zip(*episode.states, strict=True), *zip(*episode.steps, strict=True)]
        columns = dict(zip([*self._state_keys, *self._step_keys], map(np.concatenate, values), strict=True))
        about = {"seed": episode.seed, "env_index": episode.env_index, "total_steps": len(episode.steps)}
        self._unwritten.append((about, columns))
        self._unwritten_bytes += sum(map(_room_for, columns.values()))
        if self._unwritten_bytes > _GROUP_BYTES:
            self._write()

    def _write(self) -> None:
        """Write the finished episodes, in the HDF5 layout that Minari documents.

        Minari's own writer makes each array resizable, which takes far more time and room.
        """
        import h5py

        path = self._storage.data_path / "main_data.hdf5"
        with signals_deferred():
            episodes, size, steps = self._unwritten, self._unwritten_bytes, self._steps
            self._unwritten, self._unwritten_bytes = [], 0
            if not episodes:
                return
            try:
                _reserve(path, size + _SPARE_BYTES)
                with h5py.File(path, "a") as file:
                    for number, (about, columns) in enumerate(episodes, self._episodes):
                        group = file.create_group(f"episode_{number}")
                        group.attrs.update(id=number, **about)
                        self._store_episode(group, columns)
                        steps += about["total_steps"]
                # Readers see only the episodes that these totals count.
                totals = {"total_episodes": self._episodes + len(episodes), "total_steps": steps}
                self._storage.update_metadata(totals | {"dataset_size": self._storage.get_size()})
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                lost = counted(len(episodes), "finished episode")
                raise Failure(f"--minari: {lost} cannot be written to {self._path}: {error}") from error
            self._episodes, self._steps = totals.values()

    def _store_episode(self, group: Any, columns: dict[Key, np.ndarray]) -> None:
        for role, spec in self._specs.items():
            _store(group, f"{role}s", spec, (role,), columns)
        for key, name in _OUTCOMES.items():
            group[name] = columns[key][:, 0] if columns[key].shape[1] == 1 else columns[key]
        group.create_group("infos").update({"/".join(key[1:]): columns[key] for key in self._info_keys})


def _store(group: Any, name: str, spec: Spec, key: Key, columns: dict[Key, np.ndarray]) -> None:
    """Store the columns at and below `key` under `name`, with an HDF5 group for each dict and tuple."""
    if not isinstance(spec, Composite):
        group[name] = columns[key]
        return
    inner = group.create_group(name)
    for part, child in spec.items():
        _store(inner, f"_index_{part}" if is_tuple(spec) else part, child, (*key, part), columns)


def _reserve(path: os.PathLike[str], size: int) -> None:
    """Add `size` bytes to the file, which HDF5 writes over, and cuts off when it closes the file.

    A write that fails for lack of room leaves the whole file unreadable, and can crash HDF5.
    """
    before = os.path.getsize(path)
    try:
        with open(path, "ab") as file:
            file.write(bytes(size))
    except OSError:
        os.truncate(path, before)
        raise


def _registered_spec(env: Any) -> Any:
    """Return the spec of the env inside SeededEpisodes as JSON, unless it holds a class or other objects."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return env.env.spec.to_json()


def _columns(batch: TensorDict, keys: list[Key]) -> list[np.ndarray]:
    """Return an array for each key. The values that are not tensors are text, which h5py takes as `str`."""
    from tensordict import is_non_tensor

    return [
        np.array(list(map(str, value.tolist())), object) if is_non_tensor(value) else value.numpy(force=True)
        for value in map(batch.get, keys)
    ]


def _row(columns: list[np.ndarray], row: int) -> list[np.ndarray]:
    # These are copies, since a view would keep the rows of all envs in memory while this episode lasts.
    return [column[row : row + 1].copy() for column in columns]


def _room_for(column: np.ndarray) -> int:
    """Return a number of bytes that is enough for `column` in the file."""
    strings = column if column.dtype.hasobject else ()
    # HDF5 keeps strings in blocks, which may stay half empty.
    text_bytes = 2 * sum(len(text.encode(errors="replace")) + _BYTES_PER_STRING for text in strings)
    return _BYTES_PER_ARRAY + column.nbytes + text_bytes


def _storable_keys(role: str, spec: Spec) -> list[Key]:
    """Return the batch keys of an observation's or action's leaves, or refuse one that Minari cannot hold."""
    from minari.serialization import serialize_space

    try:
        serialize_space(to_gymnasium(spec))
    except (NotImplementedError, TypeError) as error:
        raise WrongCall(f"Minari cannot store this env's {role} space. {error}. Use --out.") from None
    keys = [(role, *path) for path, _ in leaves(spec)]
    if odd := [name for key in keys for name in key if "/" in name or name in ("", ".")]:
        raise WrongCall(f"--minari: HDF5 cannot store the {role} key {odd[0]!r}. Rename it, or use --out.")
    return keys
