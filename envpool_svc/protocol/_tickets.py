"""The only record of which envs have a step in flight, and of which results have yet to be taken."""

from __future__ import annotations

import functools
import mmap
import struct
from collections.abc import Callable, Sequence

import numpy as np

from envpool_svc.protocol._layout import aligned
from envpool_svc.protocol._table import Rows

_COUNT_UP = bytes.maketrans(b"\0\1", b"\1\0")
_TIME = struct.Struct("d")
_as_int = int.from_bytes


class Tickets:
    """Three counters per env. An env has at most one step under way, so they count modulo 2.

    The parent counts `sent` up to start a step. When the step is over, `done` catches up with it, and when
    the caller has the result, so does `taken`. So a step is *in flight* while `sent` differs from `done`,
    and its result is *due* while `sent` differs from `taken`.

    Args:
        envs: the envs that there are tickets for.
        fd, offset: where the tickets lie in the segment. By default they are private to this process.
    """

    def __init__(self, envs: range, fd: int = -1, offset: int = 0) -> None:
        self._envs, self._stride = envs, aligned(envs.stop)
        self._sent, self._done, self._taken = (
            slice(at * self._stride + envs.start, at * self._stride + envs.stop) for at in range(3)
        )
        flags = mmap.MAP_PRIVATE if fd < 0 else mmap.MAP_SHARED
        self._use(mmap.mmap(fd, self.size(envs), flags, offset=offset))

    @staticmethod
    def size(envs: range) -> int:
        """Return the bytes that tickets take in a segment."""
        return aligned((3 + _TIME.size) * aligned(envs.stop), mmap.ALLOCATIONGRANULARITY)

    def issue(self, rows: Rows) -> None:
        """Count a step that is about to be sent."""
        if rows is None:
            self._memory[self._sent] = self._memory[self._sent].translate(_COUNT_UP)
        else:
            self._sent_array[rows] ^= 1

    def finish(self, envs: Sequence[int], when: float) -> None:
        """Count steps that ended at the time `when`, once all that they stored can be seen by the parent."""
        if type(envs) is range:
            self.finisher(envs)(when)
        else:
            rows = np.asarray(envs, np.intp)
            self.finished_at[rows] = when
            self._done_array[rows] = self._sent_array[rows]

    def finisher(self, envs: range) -> Callable[[float], None]:
        """Return `finish` for a run of envs, which touches few objects, since a worker's caches are cold."""
        memory, count, pack, times = self._memory, len(envs), _TIME.pack, 3 * self._stride
        sent, done = slice(envs.start, envs.stop), slice(self._stride + envs.start, self._stride + envs.stop)
        finished_at = slice(times + _TIME.size * envs.start, times + _TIME.size * envs.stop)

        def finish(when: float) -> None:
            memory[finished_at] = pack(when) * count
            memory[done] = memory[sent]

        return finish

    def reopen(self, rows: np.ndarray) -> None:
        """Have steps whose results are due count as in flight, whether or not they had finished."""
        self._done_array[rows] = self._taken_array[rows]

    def take(self, rows: Rows) -> None:
        """Count results that have been handed over, or dropped."""
        if rows is None:
            self._memory[self._taken] = self._memory[self._sent]
        else:
            self._taken_array[rows] = self._sent_array[rows]

    def cancel(self, envs: Sequence[int] | None = None) -> None:
        """Count steps as over and taken, whatever has become of them."""
        self.finish(self._envs if envs is None else envs, 0.0)
        self.take(None if envs is None else np.asarray(envs, np.intp))

    def all_done(self) -> bool:
        """Whether no step is in flight."""
        return self._memory[self._sent] == self._memory[self._done]

    def all_taken(self) -> bool:
        """Whether no result is due."""
        return self._memory[self._sent] == self._memory[self._taken]

    def is_busy(self, envs: range) -> bool:
        """Whether one of a run of envs has a step in flight."""
        memory, done = self._memory, self._stride
        return memory[envs.start : envs.stop] != memory[done + envs.start : done + envs.stop]

    def count_in_flight(self, rows: Rows = None) -> int:
        """Return how many of `rows` have a step in flight."""
        return self._count(self._done, rows)

    def count_due(self, rows: Rows = None) -> int:
        """Return how many of `rows` have a result due."""
        return self._count(self._taken, rows)

    def in_flight(self) -> np.ndarray:
        """Return the envs that have a step in flight."""
        return (self._sent_array != self._done_array).nonzero()[0]

    def due(self) -> np.ndarray:
        """Return the envs that have a result due, finished or not."""
        return (self._sent_array != self._taken_array).nonzero()[0]

    def finished(self, among: Rows = None) -> np.ndarray:
        """Return the envs whose results are there to be taken, the earliest first."""
        is_there = self._done_array != self._taken_array
        rows = is_there.nonzero()[0] if among is None else among[is_there[among]]
        return rows[self.finished_at[rows].argsort(kind="stable")]

    def not_in_flight(self, among: np.ndarray) -> np.ndarray:
        """Return those of some envs that have no step in flight, the earliest to finish first."""
        rows = among[self._sent_array[among] == self._done_array[among]]
        return rows[self.finished_at[rows].argsort(kind="stable")]

    def detach(self) -> None:
        """Let go of the segment."""
        self._use(mmap.mmap(-1, self.size(self._envs), mmap.MAP_PRIVATE))

    def _use(self, memory: mmap.mmap) -> None:
        # Slices of the mapping serve all envs at once, at a fraction of NumPy's cost. Arrays serve subsets.
        self._memory, count = memory, self._envs.stop
        self._sent_array, self._done_array, self._taken_array = (
            np.frombuffer(memory, np.uint8, count, at * self._stride) for at in range(3)
        )
        self.finished_at = np.frombuffer(memory, np.float64, count, 3 * self._stride)

    def _count(self, counter: slice, rows: Rows) -> int:
        # As one integer, a counter is compared without NumPy, whose code the envs drive out of the caches.
        differs = _as_int(self._memory[self._sent], "little") ^ _as_int(self._memory[counter], "little")
        return (differs if rows is None else differs & _mask(rows.tobytes(), self._envs)).bit_count()


@functools.lru_cache(16)
def _mask(rows: bytes, envs: range) -> int:
    """Return an integer that has one byte for each of `envs`, which is 1 for those in the array `rows`."""
    flags = np.zeros(envs.stop, np.uint8)
    flags[np.frombuffer(rows, np.intp)] = 1
    return _as_int(flags[envs.start :].tobytes(), "little")
