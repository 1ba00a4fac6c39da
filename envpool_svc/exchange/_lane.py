"""The express lane: a step of all envs, ordered and answered through shared memory.

A system call costs more than a cheap env's step. So the parent posts one word, each worker sets one
mark, and the kernel is called only to wake whoever has gone to sleep. One write to an eventfd wakes
every worker, and the last to finish wakes the parent.

This relies on x86 keeping each CPU's stores, and each CPU's loads, in order. Elsewhere the parent never
posts, and steps take the pipes, whose system calls are the barriers.
"""

from __future__ import annotations

import io
import mmap
import os
import platform
import sys
import threading

IS_AVAILABLE = sys.platform == "linux" and platform.machine() == "x86_64"

# A worker's mark. One that sent messages during the step also answers on the pipe, after them.
BUSY, QUIET, SPOKE = range(3)
# What a sleeping parent wants to be woken for.
AWAKE, WAKE_FOR_ALL, WAKE_FOR_ANY = range(3)

ORDER, PARENT = 0, 64  # The places of those two bytes, a cache line apart.
_MARKS = 128
_MODE_BITS = 2
MODE_MASK = (1 << _MODE_BITS) - 1


def size(workers: int) -> int:
    """Return the bytes of a lane, which lies at the start of the segment."""
    return _MARKS + 2 * -(-workers // 64) * 64


def bell() -> io.FileIO:
    """Return the file that wakes the workers. Nobody reads it: each write is a new edge for epoll."""
    return io.FileIO(os.eventfd(0), "r+") if sys.platform == "linux" else io.FileIO(os.devnull)


def fence() -> None:
    """Keep a later load from passing an earlier store, as the atomic instruction that takes a lock does."""
    threading.Lock().acquire()


class Lane:
    """One process's view of the lane.

    Whoever goes to sleep says so, calls `fence`, and looks once more. Whoever has news stores it,
    calls `fence`, and looks for sleepers. So at least one of the two sees the other.
    """

    def __init__(self, segment: int, bell: int, workers: int) -> None:
        self.memory = mmap.mmap(segment, size(workers))
        self.marks = slice(_MARKS, _MARKS + workers)
        first = (_MARKS + size(workers)) // 2
        self.sleepers = slice(first, first + workers)
        self.all_quiet = bytes([QUIET]) * workers
        self._zeros = bytes(workers)
        self._bell = bell

    def post(self, mode: int) -> None:
        """Order a step. Every worker must have finished all earlier commands."""
        memory = self.memory
        memory[self.marks] = self._zeros
        # The upper bits count, so that each order differs from the last.
        memory[ORDER] = ((memory[ORDER] | MODE_MASK) + 1 + mode) & 0xFF
        fence()
        if memory[self.sleepers] != self._zeros:
            os.eventfd_write(self._bell, 1)
