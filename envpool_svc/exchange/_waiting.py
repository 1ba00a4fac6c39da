"""Waits for packets: by polling while that pays, and by sleeping otherwise."""

from __future__ import annotations

import os
import select
from time import perf_counter

from envpool_svc.exchange._wire import READ_SIZE

_POLL_SECONDS = 0.002
_MOST_SKIPS = 64


def usable_cpus() -> int:
    """Return how many CPUs this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Waiter:
    """Reads one pipe.

    Waking a sleeping process costs more than a cheap env's step, so a wait first polls, yielding the
    CPU between looks. Each poll that runs out doubles the number of waits that go straight to sleep.
    """

    def __init__(self, fd: int, workers: int) -> None:
        self.poller = select.poll()
        self.poller.register(fd, select.POLLIN)
        self._fd = fd
        self._ready = (fd, select.POLLIN)
        self._most_looks = 1000 if workers <= usable_cpus() else 3
        self._skips = 0
        self._penalty = 1

    def read(self, timeout: float | None = None) -> bytes:
        """Return what has arrived. It is empty at the end of the pipe, or when `timeout` runs out."""
        poll = self.poller.poll
        events = None
        if self._skips:
            self._skips -= 1
        elif timeout != 0:
            deadline = perf_counter() + (_POLL_SECONDS if timeout is None else min(timeout, _POLL_SECONDS))
            for _ in range(self._most_looks):
                os.sched_yield()
                if events := poll(0):
                    self._penalty = 1
                    break
                if perf_counter() > deadline:
                    break
            if not events:
                self._skips = self._penalty
                self._penalty = min(2 * self._penalty, _MOST_SKIPS)
        if timeout is not None and self._ready not in (events or poll(timeout * 1000)):
            return b""
        return os.read(self._fd, READ_SIZE)
