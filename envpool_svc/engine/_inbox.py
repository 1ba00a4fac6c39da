"""The parent's end of the workers' answers: the shared pipe, and the marks in the express lane."""

from __future__ import annotations

import os
import select
from time import perf_counter

from envpool_svc.exchange import _wire
from envpool_svc.exchange._lane import (
    AWAKE,
    BUSY,
    PARENT,
    QUIET,
    SPOKE,
    WAKE_FOR_ALL,
    WAKE_FOR_ANY,
    Lane,
    fence,
)
from envpool_svc.exchange._waiting import patience

_MOMENT_SECONDS = 0.05
_NOBODY: frozenset[int] = frozenset()


class Inbox:
    """Waits for answers.

    Attributes:
        poller: ends a wait early for any descriptor that is registered with it.
        riding: the workers that took an order from the lane, and may yet answer it with a mark alone.
    """

    def __init__(self, replies: int, lane: Lane, workers: int) -> None:
        self.poller = select.poll()
        self.poller.register(replies, select.POLLIN)
        self.riding = _NOBODY
        self._everyone = frozenset(range(workers))
        self._replies = replies
        self._lane = lane
        self._reader = _wire.Reader()
        self._patience = patience(workers)
        self._waited = 0.0
        self._unread: list[tuple[int, int, bytes]] = []

    def post(self, mode: int) -> None:
        """Order a step of all envs through the lane."""
        self.riding = self._everyone
        self._lane.post(mode)

    def await_all(self) -> bool:
        """Wait a moment for the answers to an order. Say if every worker gave a mark alone."""
        if not self.riding:
            return False
        lane = self._lane
        memory, marks = lane.memory, lane.marks
        deadline = perf_counter() + self._patience if self._waited < self._patience else 0.0
        # Once a worker has spoken, its messages are read while the others still work.
        while BUSY in (found := memory[marks]) and SPOKE not in found and perf_counter() < deadline:
            os.sched_yield()
        if BUSY in found and SPOKE not in found:
            self._unread = [packet for packet in self.wait(_MOMENT_SECONDS, True) if packet[1] != _wire.WAKE]
            found = b"" if self._unread else memory[marks]
        if found != lane.all_quiet:
            return False
        self.riding = _NOBODY
        return True

    def wait(self, timeout: float, wants_all: bool) -> list[tuple[int, int, bytes]]:
        """Return the packets that have come within `timeout`. A mark may end the wait with none."""
        if self._unread:
            unread, self._unread = self._unread, []
            return unread
        memory, poll = self._lane.memory, self.poller.poll
        began = perf_counter()
        if self.riding:
            memory[PARENT] = WAKE_FOR_ALL if wants_all else WAKE_FOR_ANY
            fence()
            found = memory[self._lane.marks]
            is_due = not wants_all or BUSY not in found
            events = poll(0 if is_due and any(found[w] == QUIET for w in self.riding) else timeout * 1000)
            memory[PARENT] = AWAKE
        else:
            events = []
            if timeout and self._waited < self._patience:
                deadline = began + min(self._patience, timeout)
                while not (events := poll(0)) and perf_counter() < deadline:
                    os.sched_yield()
            events = events or poll(timeout * 1000)
        if timeout:
            self._waited = perf_counter() - began
        if (self._replies, select.POLLIN) in events:
            return self._reader.feed(os.read(self._replies, _wire.READ_SIZE))
        return []

    def hear(self, worker: int, is_done: bool) -> bool:
        """Note a packet from a riding worker. Say if it had answered with its mark before sending that."""
        is_quiet = self._lane.memory[self._lane.marks.start + worker] == QUIET
        if is_quiet or is_done:
            self.riding -= {worker}
        return is_quiet

    def strike(self, worker: int) -> None:
        """Set the mark of a worker that has ended, so that the last of the others still wakes the parent."""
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
