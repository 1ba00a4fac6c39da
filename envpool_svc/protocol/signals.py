"""Starts a step of all of a worker's envs through shared memory, and wakes whoever has gone to sleep.

A system call costs more than a cheap env's step. So the parent stores one byte per worker, each worker
finishes its own tickets, and the kernel is called only to wake a sleeper. One write to an eventfd wakes
every worker, and the parent is woken only once as many steps have finished as it needs.

This relies on x86 keeping each CPU's stores, and each CPU's loads, in order. Elsewhere steps are sent and
answered through the pipes, whose system calls are the memory barriers.
"""

from __future__ import annotations

import io
import mmap
import os
import platform
import sys
import threading
from collections.abc import Sequence

from envpool_svc.protocol._layout import aligned
from envpool_svc.protocol.wire import MODES

IS_AVAILABLE = sys.platform == "linux" and platform.machine() == "x86_64"

MODE_MASK = 3
# For each mode, the command byte that follows each other. The upper bits count, so that it always changes.
_NEXT = {mode: bytes(((last | MODE_MASK) + 1 + mode) & 0xFF for last in range(256)) for mode in MODES}


def size(workers: int) -> int:
    """Return the bytes of the signals, which lie at the start of the segment."""
    return aligned(1) + 2 * aligned(workers)


def wake_file() -> io.FileIO:
    """Return the file that wakes the workers. Nobody reads it: each write is a new edge for epoll."""
    return io.FileIO(os.eventfd(0), "r+") if sys.platform == "linux" else io.FileIO(os.devnull)


def fence() -> None:
    """Keep a later load from passing an earlier store, as the atomic instruction that takes a lock does."""
    threading.Lock().acquire()


class Signals:
    """One process's view of the signals.

    Whoever goes to sleep says so, calls `fence`, and looks once more. Whoever has news stores it, calls
    `fence`, and looks for sleepers. So at least one of the two sees the other.

    Attributes:
        wake_below: holds one number. The parent asks to be woken once fewer steps than that are in flight.
        commands, sleepers: places in `memory` that hold one byte per worker.
    """

    def __init__(self, segment: int, wake_fd: int, workers: int) -> None:
        self.memory = mmap.mmap(segment, size(workers))
        self.wake_below = memoryview(self.memory)[:4].cast("i")
        self.commands = slice(aligned(1), aligned(1) + workers)
        self.sleepers = slice(aligned(1) + aligned(workers), aligned(1) + aligned(workers) + workers)
        self._all_awake, self._wake_fd = bytes(workers), wake_fd

    def start_step(self, mode: int, workers: Sequence[int] | None = None) -> None:
        """Have `workers`, or all, step all their envs. They must have finished all earlier commands."""
        memory, commands = self.memory, self.commands
        if workers is None:
            memory[commands] = memory[commands].translate(_NEXT[mode])
        else:
            for worker in workers:
                memory[commands.start + worker] = _NEXT[mode][memory[commands.start + worker]]
        fence()
        if memory[self.sleepers] != self._all_awake:
            os.eventfd_write(self._wake_fd, 1)

    def close(self) -> None:
        """Let go of the segment."""
        self.wake_below.release()
        self.memory.close()
