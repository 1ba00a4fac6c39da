"""`ReplayBuffer`: its arguments, and its calls."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import numbers
import operator
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, TypedDict

import numpy as np
import torch
from numpy.typing import ArrayLike
from tensordict import TensorDict, TensorDictBase

from envpool_svc.common import suggestion
from envpool_svc.errors import PoolStateError
from envpool_svc.pool.tensors import parse_device
from envpool_svc.replay import _migration, _sampling, saved
from envpool_svc.replay._files import Allocator
from envpool_svc.replay._ring_buffer import Ring
from envpool_svc.replay._rows import ENV_INDEX, check_batch
from envpool_svc.replay._storage import Storage

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SAVED = ("capacity", "batch_size", "device", "n_step", "gamma", "prioritized", "alpha", "beta")


class _Settings(TypedDict, total=False):
    capacity: int
    batch_size: int | None
    device: torch.device | str | int
    seed: int | None
    n_step: int
    gamma: float
    prioritized: bool
    alpha: float
    beta: float


class ReplayBuffer:
    """Stores the newest `capacity` transitions of a pool, and samples steps, returns and slices.

    No return or slice crosses envs, episodes, a gap or the write cursor, however the envs were
    interleaved. Samples are the caller's to keep. Threads may share a buffer.

    Args:
        capacity: the number of transitions to keep.
        batch_size: the default size of a sample.
        device: where samples are put. The stored data stays on the host.
        path: a directory for memory-mapped files that hold the tensors in place of memory. They are
            deleted with the buffer: `save` makes a lasting copy.
        seed: seeds the buffer's own random generator. Without one, a copy in another process draws
            samples of its own.
        n_step: how many steps `next` lies ahead in a `sample`, where that many are stored.
        gamma: the discount for one step.
        prioritized: draw rows in proportion to `priority ** alpha`. New rows get the highest priority
            seen so far.
        alpha: 0 ignores the priorities.
        beta: the exponent of the importance weights; 1 corrects the whole bias. It can be set later.

    All of these but `path` and `seed` can be read as attributes.
    """

    def __init__(
        self,
        capacity: int,
        batch_size: int | None = None,
        *,
        device: torch.device | str | int = "cpu",
        path: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float = 0.4,
    ) -> None:
        capacity = _count("capacity", capacity)
        self.batch_size: Final = None if batch_size is None else _count("batch_size", batch_size)
        self.device: Final = _usable(device)
        self.n_step: Final = _count("n_step", n_step)
        self.gamma: Final = _number("gamma", gamma, most=1)
        self._alpha = _number("alpha", alpha)
        self.beta = beta
        self._generator = np.random.Generator(np.random.PCG64(seed))
        self._generator_pid, self._is_seeded = os.getpid(), seed is not None
        self._warned_of_batch_size = False
        self._storage = Storage(capacity, Allocator(path), self._alpha if prioritized else None)

    @property
    def capacity(self) -> int:
        """The number of transitions that are kept."""
        return self._storage.capacity

    @property
    def prioritized(self) -> bool:
        """Whether rows are drawn by priority."""
        return self._storage.priorities is not None

    @property
    def alpha(self) -> float:
        """The exponent of the priorities."""
        return self._alpha

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. It can be set at any time."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = _number("beta", beta)

    @property
    def nbytes(self) -> int:
        """The bytes allocated for rows and their links, without priorities and non-tensor objects."""
        return self._storage.ring.nbytes if self._storage.ring else 0

    def __len__(self) -> int:
        return len(self._storage.stored)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"<ReplayBuffer of {len(self)} transitions: {settings}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_storage": self._storage.pickled()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state := _migration.upgrade_pickled(state))
        self._storage = Storage.unpickled(state["_storage"], self._alpha)

    def __copy__(self) -> ReplayBuffer:
        # Two buffers with the same arrays would overwrite each other's rows.
        return copy.deepcopy(self)

    def extend(self, transitions: TensorDictBase, source: int | str = 0) -> None:
        """Store copies of transitions `[n]` or `[N, T]`, except lost and skipped steps.

        After an error, nothing has changed.

        Args:
            transitions: as the pool gives them, with any further keys. Envs may be interleaved in any way,
                but each env's steps come in the order they were taken.
            source: names the pool. Envs of different sources are different envs.

        Raises:
            SchemaKeyError: the keys are not those of the first write.
            SpecError: a shape or a value does not fit the shape and dtype of the first write.
            LimitError: the capacity does not fit in memory, or on the disk of `path`.
        """
        check_batch(transitions)
        if not isinstance(source, int | str | np.integer):
            raise TypeError(f"source must be an int or a str, but got {source!r}.")
        if not transitions.batch_size.numel():
            return
        with self._storage.locked():
            self._storage.extend(transitions, source if isinstance(source, str) else int(source))

    def sample(self, batch_size: int | None = None) -> TensorDict:
        """Return transitions `[batch_size]`, drawn with replacement.

        They gain `index` (int64 `[batch]`), `weight` (float32 `[batch]`) and `discount` (float32
        `[batch, 1]`: gamma to the steps taken, or 0 at termination). `next` is `n_step` steps on, or
        as far as the sequence goes, and its reward is the discounted sum.

        Raises:
            PoolStateError: the buffer is empty, or is a fork's view of files that have changed since.
        """
        count = self._size_of_sample(batch_size)
        with self._drawing() as ring:
            slots = self._storage.draw(self._generator, count)
            rows = _sampling.read_steps(ring, slots, self.n_step, self.gamma)
            rows["index",] = self._storage.indices(slots)
            rows["weight",] = self._weights(slots)
        return ring.row_format.build(rows, (count,), self.device)

    def sample_slices(self, length: int, batch_size: int | None = None) -> TensorDict:
        """Return `[batch_size, length]` consecutive single steps, each row from one episode of one env.

        Every stored slice is equally likely. If the buffer is prioritized, a slice has the priority
        and the `weight` of its first step. `n_step` does not apply.

        Raises:
            PoolStateError: no slice of that length is stored.
        """
        length, count = _count("length", length), self._size_of_sample(batch_size)
        with self._drawing() as ring:
            draw = functools.partial(self._storage.draw, self._generator)
            slots = _sampling.draw_slices(ring, length, count, self._storage.stored, draw)
            rows = _sampling.read_steps(ring, slots.ravel(), 1, self.gamma)
            rows["index",] = self._storage.indices(slots.ravel())
            rows["weight",] = self._weights(slots[:, 0]).repeat(length)
        return ring.row_format.build(rows, (count, length), self.device)

    def episodes(self) -> Iterator[TensorDict]:
        """Yield each episode that is stored from its first step to its last, as transitions `[T]`.

        They come in the order in which they began, with the keys that were stored. `n_step` does not apply.
        The buffer may be extended meanwhile: episodes that are overwritten or begun by that are left out.
        """
        storage = self._storage
        with storage.locked():
            ring = storage.ring
            if ring is None:
                return
            starts = _sampling.episode_starts(ring, storage.stored)
        for start in starts:
            with storage.locked():
                is_stored = start in storage.stored
                rows = _sampling.read_episode(ring, start % self.capacity) if is_stored else None
            if rows is not None:
                yield ring.row_format.build(rows, (len(rows[ENV_INDEX]),), self.device)

    def update_priority(self, index: torch.Tensor | ArrayLike, priority: torch.Tensor | ArrayLike) -> None:
        """Set the priorities of sampled rows. Rows overwritten since they were sampled are ignored.

        Args:
            index: a sample's `index`, or part of it.
            priority: finite numbers, at least 0: one an index, or one for all.
        """
        if not self.prioritized:
            raise PoolStateError("This buffer has no priorities. Create it with prioritized=True.")
        if isinstance(index, torch.Tensor):
            index = index.cpu()
        if isinstance(priority, torch.Tensor):
            priority = priority.detach().cpu().double().numpy()
        priorities = np.asarray(priority, np.float64).reshape(-1)
        indices = np.asarray(index).reshape(-1)
        if len(priorities) == 1:
            priorities = priorities.repeat(len(indices))
        if len(priorities) != len(indices):
            raise ValueError(
                f"Got {len(priorities)} priorities for {len(indices)} indices. Give one an index."
            )
        if not len(indices):
            return
        if not (priorities.min() >= 0 and priorities.max() < math.inf):
            bad = priorities[~((priorities >= 0) & (priorities < math.inf))][0]
            raise ValueError(
                f"A priority must be finite and at least 0, as an absolute error is, but got {bad}."
            )
        with self._storage.locked():
            stop = self._storage.stored.stop
            if indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= stop:
                raise ValueError(
                    f"index must come from a sample of this buffer, which has given integers below {stop}, "
                    f"but got {indices.dtype} values from {indices.min()} to {indices.max()}."
                )
            self._storage.set_priorities(indices.astype(np.int64, copy=False), priorities)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the buffer to the directory `path`. An earlier save there stays until this one is whole.

        Raises:
            TypeError: a non-tensor value cannot be saved without pickle. The message lists those that can.
            FileExistsError: `envpool-run --out` is writing there.
        """
        with self._storage.locked():
            state = {"settings": self._settings(), "generator": self._generator.bit_generator.state}
            self._storage.save(Path(path).expanduser(), {**state, "is_seeded": self._is_seeded})

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        mmap_path: str | os.PathLike[str] | None = None,
        **settings: Unpack[_Settings],
    ) -> ReplayBuffer:
        """Return the buffer that `save` or `envpool-run --out` wrote. It runs no pickle, and changes no save.

        Args:
            path: the directory that was written.
            mmap_path: the new buffer's `path`, for data that does not fit in memory.
            settings: constructor arguments that replace the saved ones. Without any, the buffer samples
                exactly as the saved one would have. A run has the defaults, and just room for its rows.

        Raises:
            FileNotFoundError: nothing is saved there.
            ValueError: the files are truncated or damaged, or have a newer format.
        """
        if unknown := settings.keys() - {*_SAVED, "seed"}:
            name = min(unknown)
            raise TypeError(
                f"load() has no argument {name!r}.{suggestion(name, [*_SAVED, 'seed', 'mmap_path'])}"
            )
        path = Path(path).expanduser()
        with saved.open_saved(path) as (tables, state):
            with saved.reading(path):
                held = {name: state["settings"][name] for name in _SAVED} if state else {}
            arguments: dict[str, Any] = {"capacity": max(tables.lengths["previous"], 1), **held, **settings}
            buffer = cls(**arguments, path=mmap_path)
            with saved.reading(path):
                buffer._storage.load(tables, state)
                if state and "seed" not in settings:
                    buffer._generator.bit_generator.state = state["generator"]
                    buffer._is_seeded = state.get("is_seeded", True)
        return buffer

    def _settings(self) -> dict[str, Any]:
        return {**{name: getattr(self, name) for name in _SAVED}, "device": str(self.device)}

    def _size_of_sample(self, batch_size: int | None) -> int:
        if batch_size is None:
            if self.batch_size is None:
                raise ValueError("No batch_size was given. Pass one to this call, or to ReplayBuffer().")
            return self.batch_size
        count = _count("batch_size", batch_size)
        if self.batch_size not in (None, count) and not self._warned_of_batch_size:
            self._warned_of_batch_size = True
            warnings.warn(
                f"This call's batch_size={count} is used in place of the buffer's batch_size="
                f"{self.batch_size}. This buffer will not warn of that again.",
                stacklevel=3,
            )
        return count

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[Ring]:
        with self._storage.locked():
            if self._storage.ring is None or not len(self):
                raise PoolStateError("The buffer is empty. Call extend() before sampling.")
            if self._generator_pid != os.getpid():
                self._generator, self._generator_pid = self._generator_for_copy(), os.getpid()
            yield self._storage.ring

    def _generator_for_copy(self) -> np.random.Generator:
        """Return the generator for a buffer that has been forked or sent to this process."""
        if not self._is_seeded:
            return np.random.Generator(np.random.PCG64())
        if worker := torch.utils.data.get_worker_info():
            state = self._generator.bit_generator.state["state"]["state"]
            return np.random.Generator(np.random.PCG64([state, worker.seed]))
        # The generator has a lock of its own, which a thread may have held at a fork.
        return copy.deepcopy(self._generator)

    def _weights(self, slots: np.ndarray) -> np.ndarray:
        if self._storage.priorities is None:
            return np.ones(len(slots), np.float32)
        return self._storage.priorities.weights(slots, self._beta)


def _count(name: str, value: Any) -> int:
    # A whole float is accepted, since a capacity is often written as 1e6.
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or value < 1:
        raise ValueError(f"{name} must be a whole number, at least 1, but got {value!r}.")
    return operator.index(math.floor(value))


def _number(name: str, value: Any, most: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or not 0 <= float(value) <= most:
        limits = "at least 0" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} must be a finite number, {limits}, but got {value!r}.")
    return float(value)


def _usable(device: torch.device | str | int) -> torch.device:
    device = parse_device(device)
    if device.type not in ("cpu", "meta"):
        present = torch.get_device_module(device).device_count()
        if (device.index or 0) >= present:
            raise ValueError(
                f"device={str(device)!r} is not available: torch finds {present} {device.type} devices. "
                'Pass device="cpu".'
            )
    return device
