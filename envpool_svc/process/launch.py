"""What the caller hands to the processes that it starts."""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

LAUNCH = struct.Struct("<II")
"""A request to the fork server: the worker's slot, and the id that it signs its packets with."""


class Inherited(NamedTuple):
    """What every process of the tree is given. All but the last two are descriptors."""

    replies: int
    segment: int
    recipe: int
    stacks: int
    wake_fd: int
    slots: int
    caller: int  # The pid of the process that owns the pool.

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self[:-2]


class Ledger:
    """A small file that the caller, the keeper and the fork server share.

    It holds the seconds for which the keeper has seen the job run, and then each worker's pid.
    """

    _SECONDS = struct.Struct("<d")
    _PID = struct.Struct("<I")

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def seconds(self) -> float:
        data = os.pread(self.fd, self._SECONDS.size, 0)
        return self._SECONDS.unpack(data)[0] if data else 0.0

    def set_seconds(self, seconds: float) -> None:
        os.pwrite(self.fd, self._SECONDS.pack(seconds), 0)

    def pids(self) -> list[int]:
        data = os.pread(self.fd, os.fstat(self.fd).st_size, self._SECONDS.size)
        return [pid for (pid,) in self._PID.iter_unpack(data) if pid]

    def set_pid(self, slot: int, pid: int) -> None:
        """Note a worker's pid, or 0 once it has ended."""
        os.pwrite(self.fd, self._PID.pack(pid), self._SECONDS.size + slot * self._PID.size)
