"""One env's record: a start, and the calls into the env since then.

A pool's records lie in one file with no name, so that nothing is left if the pool's process is killed. It
begins with an index of each env's place. A record is the room for its entries, and then its pickled start.
Entries are head, data and outcome. The room is mapped, so that a step costs no system call.
"""

from __future__ import annotations

import fcntl
import io
import mmap
import os
import struct
import threading
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.protocol.blocks import Address, aligned
from envpool_svc.protocol.segment import map_over

# The kinds of entry. A RAW_STEP has only the bytes of an action that is shaped like the last STEP's.
RESET, STEP, RAW_STEP, CALL = range(1, 5)
# How an entry ended. The room starts as zeros, so a call that never came back is UNFINISHED.
UNFINISHED, RETURNED, RAISED = range(3)

HEAD = struct.Struct("<BI")  # The kind, and the size of the data.
OUTCOME = struct.Struct("<BId")  # How it ended, a checksum of the observation, and the reward.
_PLACE = struct.Struct("<4Q")  # A record's offset and capacity, and the sizes of its room and its start.
_MAX_CHECKED_NUMBERS = 512
_ARRAYS = (np.ndarray, np.generic)
_REWARDS = frozenset({float, int, np.float64, np.float32, np.int64})
_in_use = threading.Lock()  # A lock on the file holds between processes, and this one between threads.


class Entry(NamedTuple):
    """One call into an env."""

    kind: int
    data: bytes
    outcome: bytes


def index_size(num_envs: int) -> int:
    """Return the size of the file before it holds any record."""
    return aligned(num_envs * _PLACE.size, mmap.ALLOCATIONGRANULARITY)


def begin_record(address: Address, env: int, start: bytes, room: int) -> mmap.mmap:
    """Replace the env's record with one that has no entries, and return its room, ready for writing."""
    with _in_use, address.open() as file:
        offset, capacity, _, _ = _place(file, env)
        if room + len(start) > capacity:
            capacity = aligned(2 * (room + len(start)), mmap.ALLOCATIONGRANULARITY)
            # Other workers extend the file too.
            fcntl.lockf(file, fcntl.LOCK_EX)
            file.truncate((offset := os.fstat(file.fileno()).st_size) + capacity)
            fcntl.lockf(file, fcntl.LOCK_UN)
        # The index shows no record until the new one is whole, since the worker may be killed meanwhile.
        os.pwrite(file.fileno(), _PLACE.pack(offset, capacity, 0, 0), env * _PLACE.size)
        os.pwrite(file.fileno(), bytes(room) + start, offset)
        os.pwrite(file.fileno(), _PLACE.pack(offset, capacity, room, len(start)), env * _PLACE.size)
        return map_over(mmap.mmap(-1, room), file.fileno(), offset)


def read_record(address: Address, env: int) -> tuple[bytes, list[Entry]] | None:
    """Return the start and the entries of an env, or None if it has not been reset yet."""
    with address.open() as file:
        offset, _, room, start_size = _place(file, env)
        entries = list(_entries(os.pread(file.fileno(), room, offset)))
        return (os.pread(file.fileno(), start_size, offset + room), entries) if entries else None


def outcome_of(result: Any) -> bytes:
    """Return the outcome of a step or reset that has returned `result`, which may be of any form."""
    if type(result) is not tuple or len(result) < 2:
        return OUTCOME.pack(RETURNED, 0, 0.0)
    return OUTCOME.pack(RETURNED, _checksum(result[0]), result[1] if type(result[1]) in _REWARDS else 0.0)


def _place(file: io.FileIO, env: int) -> tuple[int, ...]:
    return _PLACE.unpack(os.pread(file.fileno(), _PLACE.size, env * _PLACE.size))


def _entries(data: bytes) -> Iterator[Entry]:
    at = 0
    while at + HEAD.size <= len(data) and data[at]:
        kind, size = HEAD.unpack_from(data, at)
        stop = at + HEAD.size + size
        yield Entry(kind, data[at + HEAD.size : stop], data[stop : stop + OUTCOME.size])
        at = stop + OUTCOME.size


def _checksum(value: Any) -> int:
    if isinstance(value, _ARRAYS):
        if value.dtype.hasobject:
            return 0
        if value.size > _MAX_CHECKED_NUMBERS:
            value = value.reshape(-1)[:: value.size // _MAX_CHECKED_NUMBERS | 1]
        return zlib.crc32(value.tobytes())
    if isinstance(value, dict | tuple | list):
        value = [_checksum(part) for part in (value.values() if isinstance(value, dict) else value)]
    elif not isinstance(value, int | float | str):
        return 0
    return zlib.crc32(ascii(value).encode())
