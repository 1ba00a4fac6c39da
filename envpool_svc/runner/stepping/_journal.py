"""Lets a worker's replacement finish the rollout that the worker was in."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import Any

from envpool_svc.protocol.messages import pack

# The file is sparse, so room that is never written costs nothing. The rollout's table comes first.
_FIRST_OFFSET = 1 << 42
_ROOM = 1 << 34
_HEADER = struct.Struct(
    "<4Q"
)  # The rollout's serial, the step, the bytes of its state, and those of the log.
_LENGTH = struct.Struct("<Q")


class Journal:
    """Holds the state before a worker's latest step, and a log of what the earlier steps kept in private.

    Two places for the state take turns, and the header is written last, so a death tears no commit.
    """

    def __init__(self, file: Any, first_env: int, serial: int) -> None:
        self._file, self._serial = file, serial
        self._header, *self._states, self._log = (
            _FIRST_OFFSET + (4 * first_env + at) * _ROOM for at in range(4)
        )
        self._step, self._log_bytes = -1, 0

    def commit(self, step: int, state: object, entry: object) -> None:
        """Note that `step` is next, with the state before it, and any log entry of the step before."""
        if step == self._step:
            return  # The worker that this one has replaced got as far.
        self._step, data = step, pack(state)
        self._write(data, self._states[step % 2])
        if entry is not None:
            logged = pack(entry)
            self._write(_LENGTH.pack(len(logged)) + logged, self._log + self._log_bytes)
            self._log_bytes += _LENGTH.size + len(logged)
        self._write(_HEADER.pack(self._serial, step, len(data), self._log_bytes), self._header)

    def latest(self) -> tuple[int, bytes] | None:
        """Return the step and the pickled state of this rollout's last commit, if there is one."""
        serial, step, size, log_bytes = _HEADER.unpack(
            self._read(_HEADER.size, self._header).ljust(_HEADER.size)
        )
        if serial != self._serial:
            return None
        self._step, self._log_bytes = step, log_bytes
        return step, self._read(size, self._states[step % 2])

    def entries(self) -> Iterator[bytes]:
        """Yield the pickled log entry of each step before the one that `latest` has returned."""
        at = self._log
        while at < self._log + self._log_bytes:
            (size,) = _LENGTH.unpack(self._read(_LENGTH.size, at))
            yield self._read(size, at + _LENGTH.size)
            at += _LENGTH.size + size

    def _read(self, size: int, offset: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def _write(self, data: bytes, offset: int) -> None:
        os.pwrite(self._file.fileno(), data, offset)
