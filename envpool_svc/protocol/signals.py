"""Starts steps through shared memory, and wakes whoever has gone to sleep.

A system call costs more than a cheap env's step. So the parent stores one byte, an *order*, for each env
that is to step. Each worker finishes its own tickets, and the kernel is called only to wake a sleeper. One
write to an eventfd wakes every worker, and the parent is woken once as many steps have finished as it needs.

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
from collections.abc import Callable, Sequence

import numpy as np

from envpool_svc.protocol import segment
from envpool_svc.protocol._layout import aligned
from envpool_svc.protocol._table import Rows
from envpool_svc.protocol.machine import usable_cpus
from envpool_svc.protocol.wire import MODES

IS_AVAILABLE = sys.platform == "linux" and platform.machine() == "x86_64"

_POLL_SECONDS = 0.002
# An order is `turn * 8 + mode + 1`, and 0 is none. Turn 0 is a step of all envs. Other steps take the turns
# from 1 on in rotation, by which a worker tells them apart, and takes them one by one, the oldest first.
_TURNS = 32

Order = tuple[int, Sequence[int] | None]
"""A mode, and the envs to step, or None for all of a worker's."""


def patience(workers: int) -> float:
    """Return the longest time for which a process polls before it sleeps, in seconds.

    Waking a sleeper costs more than a cheap env's step, so a wait first polls, yielding the CPU between
    looks, if the wait before it was this short. Where workers share CPUs, polling takes time from the others.
    """
    return _POLL_SECONDS if workers <= usable_cpus() else 0.0


def has_spare_cpu(workers: int) -> bool:
    """Whether the workers leave a CPU for the parent."""
    return workers < usable_cpus()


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

    Args:
        envs: the envs whose rows the segment holds.

    Attributes:
        wake_below: holds one number. The parent asks to be woken once fewer steps than that are in flight.
        sleepers: the place in `memory` that holds one byte per worker.
        marks: the place in `memory` of the mark of env 0, which those of the other envs follow. See `cancel`.
    """

    def __init__(self, segment_fd: int, wake_fd: int, workers: int, envs: range) -> None:
        self.memory = mmap.mmap(segment_fd, segment.table_offset(workers, envs))
        self.wake_below = memoryview(self.memory)[:4].cast("i")
        self.sleepers = slice(aligned(1), aligned(1) + workers)
        self._first_order = segment.orders_offset(workers, envs)
        self.marks = self._first_order + envs.stop
        # memcpy stores some bytes twice. If the parent were interrupted between the two stores, a worker
        # could take its order, find it there again, and step twice. So memcpy leaves a gap in each worker's
        # orders, and the gaps are filled through a backward slice, which Python writes byte by byte.
        least = len(envs) // workers  # Every worker has at least this many envs.
        self._all_orders = own = self._orders_of(envs)
        self._gaps = slice(own.stop - 1, own.start - 1, -least)
        is_gap = np.arange(len(envs))[::-1] % least == 0
        self._step_all = {
            mode: (np.where(is_gap, 0, mode + 1).astype(np.uint8).tobytes(), bytes([mode + 1] * is_gap.sum()))
            for mode in MODES
        }
        self._order_array = np.frombuffer(self.memory, np.uint8, envs.stop, self._first_order)
        self._all_awake, self._wake_fd, self._turn = bytes(workers), wake_fd, 0

    def start_step(self, rows: Rows, mode: int) -> None:
        """Have envs step. Their workers must have finished all earlier requests."""
        memory = self.memory
        if rows is None:
            memory[self._all_orders], memory[self._gaps] = self._step_all[mode]
        else:
            self._turn = self._turn % (_TURNS - 1) + 1
            self._order_array[rows] = self._turn * 8 + mode + 1
        fence()
        if memory[self.sleepers] != self._all_awake:
            os.eventfd_write(self._wake_fd, 1)

    def cancel(self, envs: range) -> None:
        """Take back the orders that no worker has read yet, and mark the envs. A request must follow.

        A step that is under way may end after its env has a new ticket. So while its first env is marked, a
        worker leaves its tickets to the parent. It clears the mark when it has carried out a request.
        """
        self.memory[self.marks + envs.start : self.marks + envs.stop] = b"\1" * len(envs)
        self.memory[self._orders_of(envs)] = bytes(len(envs))

    def order_reader(
        self, envs: range, is_batch: bool
    ) -> tuple[Callable[[], bool], Callable[[], Order | None]]:
        """Return a worker's two functions: whether its envs have an order, and one that takes the oldest."""
        memory, own, none, latest = self.memory, self._orders_of(envs), bytes(len(envs)), 0
        whole = {bytes([mode + 1]) * len(envs): (mode, None) for mode in MODES if envs}

        def take() -> Order | None:
            nonlocal latest
            if order := whole.get(orders := memory[own]):
                memory[own] = none
                return order
            if orders == none:
                return None
            code = min(set(orders.replace(b"\0", b"")), key=lambda code: (code // 8 - latest - 1) % _TURNS)
            first, end, count = orders.find(code), orders.rfind(code) + 1, orders.count(code)
            if count < len(envs) and (is_batch or code < 8):
                return None  # The parent is still writing these orders.
            latest, mode = code // 8, code % 8 - 1
            if count == end - first:
                memory[own.start + first : own.start + end] = none[:count]
                return mode, None if count == len(envs) else envs[first:end]
            listed = [env for env, each in zip(envs, orders, strict=True) if each == code]
            for env in listed:
                memory[self._first_order + env] = 0
            return mode, listed

        return lambda: memory[own] != none, take

    def close(self) -> None:
        """Let go of the segment."""
        self.wake_below.release()
        del self._order_array
        self.memory.close()

    def _orders_of(self, envs: range) -> slice:
        return slice(self._first_order + envs.start, self._first_order + envs.stop)
