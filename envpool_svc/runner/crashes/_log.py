"""One env's record: a start, and the calls into the env since then.

A pool's records lie in one sparse file with no name, so that nothing is left if the pool's process is killed.
An env's part of it holds two sizes, the room for its entries, and then its pickled start. Entries are head,
data and outcome. The room is mapped, so that a step costs no system call.
"""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.protocol.blocks import Address
from envpool_svc.protocol.segment import map_over

# The kinds of entry. A RAW_STEP has only the bytes of an action that is shaped like the last STEP's.
RESET, STEP, RAW_STEP, CALL = range(1, 5)
# How an entry ended. The room starts as zeros, so a call that never came back is UNFINISHED.
UNFINISHED, RETURNED, RAISED = range(3)

HEAD = struct.Struct("<BI")  # The kind, and the size of the data.
OUTCOME = struct.Struct("<BId")  # How it ended, a checksum of the observation, and the reward.
RECORD_BYTES = 1 << 32  # An env's part of the file, of which only what is written takes memory.
_SIZES = struct.Struct("<2Q")  # Those of a record's room and of its start.
_MAX_CHECKED_NUMBERS = 512
_ARRAYS = (np.ndarray, np.generic)
_REWARDS = frozenset({float, int, np.float64, np.float32, np.int64})


class Entry(NamedTuple):
    """One call into an env."""

    kind: int
    data: bytes
    outcome: bytes


def begin_record(address: Address, env: int, start: bytes, room: int) -> mmap.mmap:
    """Replace the env's record with one that has no entries, and return its room, ready for writing."""
    sizes_at, room_at = env * RECORD_BYTES, env * RECORD_BYTES + mmap.ALLOCATIONGRANULARITY
    with address.open() as file:
        # The sizes show no record until the new one is whole, since the worker may be killed meanwhile.
        os.pwrite(file.fileno(), _SIZES.pack(0, 0), sizes_at)
        # Linux writes at most 2 GiB in one call, so a record never reaches that of the next env.
        if os.pwrite(file.fileno(), bytes(room) + start, room_at) == room + len(start):
            os.pwrite(file.fileno(), _SIZES.pack(room, len(start)), sizes_at)
        return map_over(mmap.mmap(-1, room), file.fileno(), room_at)


def read_record(address: Address, env: int) -> tuple[bytes, list[Entry]] | None:
    """Return the start and the entries of an env, or None if it has not been reset yet."""
    with address.open() as file:
        room, start = _SIZES.unpack(os.pread(file.fileno(), _SIZES.size, env * RECORD_BYTES))
        data = os.pread(file.fileno(), room + start, env * RECORD_BYTES + mmap.ALLOCATIONGRANULARITY)
    entries = list(_entries(data[:room]))
    return (data[room:], entries) if entries else None


def outcome_of(result: Any) -> bytes:
    """Return the outcome of a step or reset that has returned `result`, which may be of any form."""
    if type(result) is not tuple or len(result) < 2:
        return OUTCOME.pack(RETURNED, 0, 0.0)
    return OUTCOME.pack(RETURNED, _checksum(result[0]), result[1] if type(result[1]) in _REWARDS else 0.0)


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
