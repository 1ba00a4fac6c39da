"""The parent's end of the workers' answers: the shared pipe, and the marks in the express lane."""

from __future__ import annotations

import os
import select
from collections.abc import Sequence
from time import perf_counter

from envpool_svc.exchange import patience, wire
from envpool_svc.exchange._lane import AWAKE, BUSY, PARENT, QUIET, SPOKE, WAKE_FOR_ANY, Lane, fence

CHECK_SECONDS = 0.05  # The longest sleep, after which the caller looks for timeouts.
_NOBODY: frozenset[int] = frozenset()

Packets = list[tuple[int, int, bytes]]


class Inbox:
    """Waits for answers, or until one of `others` can be read.

    Attributes:
        poller: ends a wait early for any descriptor that is registered with it.
        riding: the workers that took an order from the lane, and may yet answer it with a mark alone.
            No other worker's mark is BUSY.
    """

    def __init__(self, replies: int, lane: Lane, workers: int, others: Sequence[int]) -> None:
        self._replies, self._others = replies, others
        self._lane = lane
        self.everyone = frozenset(range(workers))
        self._all_quiet = bytes([QUIET]) * workers
        self._patience = patience(workers)
        self._waited = 0.0
        self.forget()

    def forget(self) -> None:
        """Drop half-read messages, and expect no mark."""
        self.poller = select.poll()
        for fd in (self._replies, *self._others):
            self.poller.register(fd, select.POLLIN)
        self.riding = _NOBODY
        self._lane.memory[self._lane.marks] = bytes([SPOKE]) * len(self.everyone)
        self._reader = wire.Reader()
        self._unread: Packets = []

    def await_all(self) -> bool:
        """Wait a moment for the answers to an order that all took. Say if each gave a mark alone."""
        if not self.riding:
            return False
        memory, marks = self._lane.memory, self._lane.marks
        if (found := memory[marks]) != self._all_quiet:
            began = perf_counter()
            deadline = began + self._patience if self._waited < self._patience else 0.0
            # Once a worker has spoken, its messages are read while the others still work.
            while BUSY in (found := memory[marks]) and SPOKE not in found and perf_counter() < deadline:
                os.sched_yield()
            if BUSY in found and SPOKE not in found:
                self._unread = [packet for packet in self._sleep(CHECK_SECONDS, 0) if packet[1] != wire.WAKE]
                found = b"" if self._unread else memory[marks]
            self._waited = perf_counter() - began
            if found != self._all_quiet:
                return False
        self.riding = _NOBODY
        return True

    def wait(self, timeout: float, wanted: int) -> Packets:
        """Return the packets that have come within `timeout`. Marks of `wanted` workers end the wait too."""
        if self._unread:
            unread, self._unread = self._unread, []
            return unread
        most_busy, began = max(len(self.riding) - wanted, 0), perf_counter()
        if timeout and self._waited < self._patience:
            deadline = began + min(self._patience, timeout)
            while not (self._is_due(most_busy) or self.poller.poll(0)) and perf_counter() < deadline:
                os.sched_yield()
        packets = self._sleep(timeout, most_busy)
        if timeout:
            self._waited = perf_counter() - began
        return packets

    def hear(self, worker: int, is_done: bool) -> bool:
        """Note a packet from a riding worker. Say if it had answered with its mark before sending that."""
        is_quiet = self._lane.memory[self._lane.marks.start + worker] == QUIET
        if is_quiet or is_done:
            self.riding -= {worker}
        return is_quiet

    def strike(self, worker: int) -> None:
        """Set the mark of a worker that has ended, so that the others still wake the parent."""
        self.riding -= {worker}
        self._lane.memory[self._lane.marks.start + worker] = SPOKE
        self._lane.memory[self._lane.sleepers.start + worker] = 0

    def quiet_workers(self) -> list[int]:
        """Return the workers that have answered with a mark since the last call."""
        marks = self._lane.memory[self._lane.marks]
        quiet = [worker for worker in self.riding if marks[worker] == QUIET]
        if quiet:
            self.riding = self.riding.difference(quiet)
        return quiet

    def _sleep(self, timeout: float, most_busy: int) -> Packets:
        memory = self._lane.memory
        if timeout and self.riding:
            memory[PARENT] = min(most_busy + 1, WAKE_FOR_ANY)
            fence()
            if self._is_due(most_busy):
                timeout = 0
        events = self.poller.poll(timeout * 1000)
        memory[PARENT] = AWAKE
        if (self._replies, select.POLLIN) in events:
            return self._reader.feed(os.read(self._replies, wire.READ_SIZE))
        return []

    def _is_due(self, most_busy: int) -> bool:
        marks = self._lane.memory[self._lane.marks]
        return marks.count(BUSY) <= most_busy and any(marks[worker] == QUIET for worker in self.riding)
