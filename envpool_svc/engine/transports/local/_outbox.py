"""The parent's end of a worker's command pipe."""

from __future__ import annotations

import io
import os
import select
from collections import deque
from collections.abc import Iterable

from envpool_svc.engine.relays import pipe
from envpool_svc.engine.transports.local._inbox import Inbox


class Outbox:
    """Writes packets in order, and never blocks. Those sent before `open` wait for it.

    While its pipe is full it is in `backlogged`, and room in the pipe ends any wait of `inbox`.
    """

    def __init__(self, inbox: Inbox, backlogged: dict[Outbox, int]) -> None:
        self.file: io.FileIO | None = None
        self._inbox, self._backlogged = inbox, backlogged
        self._reader: io.FileIO | None = None
        self._backlog: deque[bytes] = deque()

    def open(self, keep_reader: bool) -> io.FileIO:
        """Make the pipe, and return the worker's end."""
        theirs, self.file = pipe()
        os.set_blocking(self.file.fileno(), False)
        if keep_reader:
            self._reader = io.FileIO(os.dup(theirs.fileno()))
        return theirs

    def send(self, packets: Iterable[bytes] = ()) -> None:
        """Queue `packets`, and write as much of the queue as the pipe takes."""
        backlog = self._backlog
        backlog.extend(packets)
        if self.file is None or self.file.closed:
            return
        fd = self.file.fileno()
        try:
            while backlog:
                os.write(fd, backlog[0])
                backlog.popleft()
        except BlockingIOError:
            self._inbox.poller.register(fd, select.POLLOUT)
            self._backlogged[self] = fd
            return
        except BrokenPipeError:
            backlog.clear()  # The report of its exit is on its way.
        if self._backlogged:
            self._stop_waiting()

    def forget(self) -> None:
        """Drop what has not been written."""
        self._backlog.clear()

    def close(self) -> None:
        self._stop_waiting()
        for file in filter(None, (self.file, self._reader)):
            file.close()

    def _stop_waiting(self) -> None:
        if fd := self._backlogged.pop(self, None):
            self._inbox.poller.unregister(fd)
