"""The parent's wait for workers: for packets on their shared pipe, or for tickets that they finish."""

from __future__ import annotations

import os
import select
from collections.abc import Sequence
from time import perf_counter

from envpool_svc.protocol import Tickets, patience, wire
from envpool_svc.protocol.signals import Signals, fence

_LOOKS_PER_POLL = 8


class Inbox:
    """Waits for answers, or until one of `others` can be read.

    Attributes:
        poller: ends a wait early for any descriptor that is registered with it.
    """

    def __init__(
        self, replies: int, signals: Signals, tickets: Tickets, workers: int, others: Sequence[int]
    ) -> None:
        self._replies, self._signals, self._tickets, self._others = replies, signals, tickets, others
        self._patience, self._has_own_cpu = patience(workers), bool(patience(workers + 1))
        self._waited, self._was_pipe = 0.0, True
        self.forget()

    def forget(self) -> None:
        """Drop half-read messages."""
        self.poller = select.poll()
        for fd in (self._replies, *self._others):
            self.poller.register(fd, select.POLLIN)
        self._reader = wire.Reader()

    def wait(self, timeout: float, max_in_flight: int = -1) -> Sequence[tuple[int, int, bytes]]:
        """Return packets once there are any, at most `max_in_flight` steps are in flight, or time is up."""
        if not timeout:
            return self._read(self.poller.poll(0))
        tickets, poll, began = self._tickets, self.poller.poll, perf_counter()
        is_enough = (
            (lambda: tickets.count_in_flight() <= max_in_flight) if max_in_flight else tickets.all_done
        )
        # While the workers go on with other steps, a parent that shares a CPU with one gets it back sooner by
        # waking up than by polling.
        polls = self._waited < self._patience and (self._has_own_cpu or not max_in_flight)
        deadline = began + min(self._patience, timeout) if polls else 0.0
        events: list[tuple[int, int]] = []
        looks = 0
        while not is_enough():
            if perf_counter() > deadline:
                self._signals.wake_below[0] = max_in_flight + 1
                fence()
                events = [] if is_enough() else poll(timeout * 1000)
                self._signals.wake_below[0] = 0
                break
            # Looking at the pipe is a system call, so it is done often only if the last wait ended there.
            looks += 1
            if (self._was_pipe or not looks % _LOOKS_PER_POLL) and (events := poll(0)):
                break
            os.sched_yield()
        self._waited, self._was_pipe = perf_counter() - began, bool(events)
        return self._read(events) if events else ()

    def idle(self, timeout: float, waker: int, full_pipes: Sequence[int]) -> None:
        """Sleep until there are packets, `waker` can be read or a pipe has room. Any thread may call this."""
        poller = select.poll()
        for fd in (self._replies, waker, *full_pipes):
            poller.register(fd, select.POLLOUT if fd in full_pipes else select.POLLIN)
        poller.poll(timeout * 1000)

    def _read(self, events: list[tuple[int, int]]) -> Sequence[tuple[int, int, bytes]]:
        if (self._replies, select.POLLIN) in events:
            return self._reader.feed(os.read(self._replies, wire.READ_SIZE))
        return ()
