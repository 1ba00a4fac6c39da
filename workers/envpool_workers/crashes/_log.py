"""One env's record: a start, and the calls into the env since then.

It is a mapped file, so that it costs no system call per step and outlasts a worker that is killed. The file
holds the size of the entries' room, that room, and the pickled start. Entries are head, data and outcome.
"""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# The kinds of entry. A RAW_STEP has only the bytes of an action that is shaped like the last STEP's.
RESET, STEP, RAW_STEP, CALL = range(1, 5)
# How an entry ended. The room starts as zeros, so a call that never came back is UNFINISHED.
UNFINISHED, RETURNED, RAISED = range(3)

HEAD = struct.Struct("<BI")  # The kind, and the size of the data.
OUTCOME = struct.Struct("<BId")  # How it ended, a checksum of the observation, and the reward.
_ROOM = struct.Struct("<Q")
_MAX_CHECKED_NUMBERS = 512
_ARRAYS = (np.ndarray, np.generic)
_REWARDS = frozenset({float, int, np.float64, np.float32, np.int64})


class Entry(NamedTuple):
    kind: int
    data: bytes
    outcome: bytes


def begin_record(folder: str, env: int, start: bytes, room: int) -> mmap.mmap:
    """Replace the env's record with one that has no entries, and return its room, ready for writing."""
    path = os.path.join(folder, str(env))
    with open(f"{path}.new", "w+b") as file:
        # The zeros are written, so that a full disk is an error here and not a SIGBUS later.
        file.writelines([_ROOM.pack(room), bytes(room), start])
        file.flush()
        log = mmap.mmap(file.fileno(), _ROOM.size + room)
    log.seek(_ROOM.size)
    # Renaming over an existing file would make ext4 write the new one to the disk at once.
    Path(path).unlink(missing_ok=True)
    os.rename(f"{path}.new", path)
    return log


def read_record(folder: str, env: int) -> tuple[bytes, list[Entry]] | None:
    """Return the start and the entries of an env, or None if it has not been reset yet."""
    try:
        data = Path(folder, str(env)).read_bytes()
    except FileNotFoundError:
        return None
    end = _ROOM.size + _ROOM.unpack_from(data)[0]
    entries = list(_entries(data, end))
    return (data[end:], entries) if entries else None


def outcome_of(result: Any) -> bytes:
    """Return the outcome of a step or reset that has returned `result`, which may be of any form."""
    if type(result) is not tuple or len(result) < 2:
        return OUTCOME.pack(RETURNED, 0, 0.0)
    return OUTCOME.pack(RETURNED, _checksum(result[0]), result[1] if type(result[1]) in _REWARDS else 0.0)


def _entries(data: bytes, end: int) -> Iterator[Entry]:
    at = _ROOM.size
    while at + HEAD.size <= end and data[at]:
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
