"""The express lane: steps of all of a worker's envs, ordered and answered through shared memory.

A system call costs more than a cheap env's step. So the parent stores one byte a worker, each worker sets
one mark, and the kernel is called only to wake whoever has gone to sleep. One write to an eventfd wakes
every worker, and the parent is woken only once as many have finished as it needs.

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
from collections.abc import Sequence

from envpool_svc.exchange.wire import MODES

IS_AVAILABLE = sys.platform == "linux" and platform.machine() == "x86_64"

# A worker's mark. One that sent messages during the step also answers on the pipe, after them.
SPOKE, QUIET, BUSY = range(3)

# The place of the parent's byte. Asleep, it asks to be woken once fewer workers than that are busy.
PARENT = 0
AWAKE, WAKE_FOR_ANY = 0, 255

MODE_MASK = 3
# For each mode, the order that follows each order. The upper bits count, so that it differs from the last.
_NEXT = {mode: bytes(((last | MODE_MASK) + 1 + mode) & 0xFF for last in range(256)) for mode in MODES}
_LINE = 64


def size(workers: int) -> int:
    """Return the bytes of a lane, which lies at the start of the segment."""
    return _LINE + 3 * -(-workers // _LINE) * _LINE


def bell() -> io.FileIO:
    """Return the file that wakes the workers. Nobody reads it: each write is a new edge for epoll."""
    return io.FileIO(os.eventfd(0), "r+") if sys.platform == "linux" else io.FileIO(os.devnull)


def fence() -> None:
    """Keep a later load from passing an earlier store, as the atomic instruction that takes a lock does."""
    threading.Lock().acquire()


class Lane:
    """One process's view of the lane. `orders`, `marks` and `sleepers` are places with a byte a worker.

    Whoever goes to sleep says so, calls `fence`, and looks once more. Whoever has news stores it,
    calls `fence`, and looks for sleepers. So at least one of the two sees the other.
    """

    def __init__(self, segment: int, bell: int, workers: int) -> None:
        self.memory = mmap.mmap(segment, size(workers))
        starts = range(_LINE, size(workers), (size(workers) - _LINE) // 3)
        self.orders, self.marks, self.sleepers = (slice(start, start + workers) for start in starts)
        self._all_busy, self._all_awake = bytes([BUSY]) * workers, bytes(workers)
        self._bell = bell

    def post(self, mode: int, workers: Sequence[int] | None = None) -> None:
        """Order a step from `workers`, or from all. They must have finished all earlier commands."""
        memory, orders = self.memory, self.orders
        if workers is None:
            memory[self.marks] = self._all_busy
            memory[orders] = memory[orders].translate(_NEXT[mode])
        else:
            for worker in workers:
                memory[self.marks.start + worker] = BUSY
                memory[orders.start + worker] = _NEXT[mode][memory[orders.start + worker]]
        fence()
        if memory[self.sleepers] != self._all_awake:
            os.eventfd_write(self._bell, 1)
