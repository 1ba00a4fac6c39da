"""What the caller hands to the processes that it starts."""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

LAUNCH = struct.Struct("<II")
"""A request to the fork server: the worker's slot, and the id that it signs its packets with."""


STILL_SECONDS = 5.0
"""How long closing waits, by default, for a process that neither computes nor writes."""


class CloseLimits(NamedTuple):
    """The seconds for each env's `close`, and then for the worker's exit."""

    still: float  # For as long as it neither computes nor writes.
    total: float


class Inherited(NamedTuple):
    """What every process of the tree is given. All but the last two are descriptors."""

    replies: int
    segment: int
    recipe: int
    stacks: int
    wake_fd: int
    mailbox: int
    slots: int
    caller: int  # The pid of the process that owns the pool.

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self[:-2]


class Ledger:
    """A small file that the caller, the keeper and the fork server share.

    It holds the seconds for which the keeper has seen the job run, the limits for closing, and then each
    worker's pid.
    """

    _SECONDS = struct.Struct("<d")
    _LIMITS = struct.Struct("<dd")
    _PID = struct.Struct("<I")
    _PIDS_AT = _SECONDS.size + _LIMITS.size

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def seconds(self) -> float:
        data = os.pread(self.fd, self._SECONDS.size, 0)
        return self._SECONDS.unpack(data)[0] if data else 0.0

    def set_seconds(self, seconds: float) -> None:
        os.pwrite(self.fd, self._SECONDS.pack(seconds), 0)

    def close_limits(self) -> CloseLimits:
        return CloseLimits(*self._LIMITS.unpack(os.pread(self.fd, self._LIMITS.size, self._SECONDS.size)))

    def set_close_limits(self, limits: CloseLimits) -> None:
        os.pwrite(self.fd, self._LIMITS.pack(*limits), self._SECONDS.size)

    def pids(self) -> dict[int, int]:
        """Return the pid of each slot's worker, for those that have not ended."""
        data = os.pread(self.fd, os.fstat(self.fd).st_size, self._PIDS_AT)
        return {slot: pid for slot, (pid,) in enumerate(self._PID.iter_unpack(data)) if pid}

    def set_pid(self, slot: int, pid: int) -> None:
        """Note a worker's pid, or 0 once it has ended."""
        os.pwrite(self.fd, self._PID.pack(pid), self._PIDS_AT + slot * self._PID.size)
