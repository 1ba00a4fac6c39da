"""Lets a worker's replacement finish the rollout that the worker was in."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import Any

from envpool_svc.protocol.messages import pack

_CHUNK_BYTES = 1 << 18
_HEADER = struct.Struct("<4Q")  # The rollout's serial, the step, and the bytes of its state and of the log.
_LENGTH = struct.Struct("<Q")
_HEAD, _EVEN_STATE, _ODD_STATE, _LOG = _PARTS = range(4)


class Journal:
    """Holds the state before a worker's latest step, and a log of what the earlier steps kept in private.

    Two places for the state take turns, and the header is written last, so a death tears no commit.
    Nobody knows how long each part will grow. So the parts of all workers are cut into chunks that alternate
    in one sparse file, from the offset `start` on.
    """

    def __init__(self, file: Any, start: int, worker: int, workers: int, serial: int) -> None:
        self._file, self._serial = file, serial
        self._start = start + worker * len(_PARTS) * _CHUNK_BYTES
        self._stride = workers * len(_PARTS) * _CHUNK_BYTES
        self._step, self._log_bytes = -1, 0

    def commit(self, step: int, state: object, entry: object) -> None:
        """Note that `step` is next, with the state before it, and any log entry of the step before."""
        if step == self._step:
            return  # The worker that this one has replaced got as far.
        self._step, data = step, pack(state)
        self._write(_EVEN_STATE + step % 2, 0, data)
        if entry is not None:
            logged = pack(entry)
            self._write(_LOG, self._log_bytes, _LENGTH.pack(len(logged)) + logged)
            self._log_bytes += _LENGTH.size + len(logged)
        self._write(_HEAD, 0, _HEADER.pack(self._serial, step, len(data), self._log_bytes))

    def latest(self) -> tuple[int, bytes] | None:
        """Return the step and the pickled state of this rollout's last commit, if there is one."""
        serial, step, size, log_bytes = _HEADER.unpack(self._read(_HEAD, 0, _HEADER.size).ljust(_HEADER.size))
        if serial != self._serial:
            return None
        self._step, self._log_bytes = step, log_bytes
        return step, self._read(_EVEN_STATE + step % 2, 0, size)

    def entries(self) -> Iterator[bytes]:
        """Yield the pickled log entry of each step before the one that `latest` has returned."""
        at = 0
        while at < self._log_bytes:
            (size,) = _LENGTH.unpack(self._read(_LOG, at, _LENGTH.size))
            yield self._read(_LOG, at + _LENGTH.size, size)
            at += _LENGTH.size + size

    def _read(self, part: int, at: int, size: int) -> bytes:
        pieces = self._pieces(part, at, size)
        return b"".join(os.pread(self._file.fileno(), length, offset) for offset, length in pieces)

    def _write(self, part: int, at: int, data: bytes) -> None:
        left = memoryview(data)
        for offset, length in self._pieces(part, at, len(data)):
            os.pwrite(self._file.fileno(), left[:length], offset)
            left = left[length:]

    def _pieces(self, part: int, at: int, size: int) -> Iterator[tuple[int, int]]:
        """Yield the offset in the file, and the length, of each piece of a span of one part."""
        end = at + size
        while at < end:
            chunk, within = divmod(at, _CHUNK_BYTES)
            length = min(_CHUNK_BYTES - within, end - at)
            yield self._start + chunk * self._stride + part * _CHUNK_BYTES + within, length
            at += length
