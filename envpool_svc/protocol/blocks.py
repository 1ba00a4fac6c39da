"""Shared files that are made after the workers have started, and so cannot be inherited by descriptor."""

from __future__ import annotations

import functools
import os
import pickle
import struct
import sys
import tempfile
from typing import Any

import cloudpickle

from envpool_svc.common import unpickle
from envpool_svc.protocol._address import Address
from envpool_svc.protocol._layout import aligned
from envpool_svc.protocol.segment import anonymous_file

# A smaller column is copied. That takes little time, and keeping it then does not keep a whole block.
MIN_HANDED_BYTES = 1 << 20
_SIZE = struct.Struct("<Q")


class Block:
    """A sparse file of `size` bytes, whose memory is freed with its last descriptor and mapping."""

    def __init__(self, size: int = 0) -> None:
        self.file: Any
        if sys.platform == "linux":
            self.file = anonymous_file()
            named = functools.partial(Address.of_descriptor, os.getpid(), self.file.fileno())
        else:
            self.file = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
            named = functools.partial(Address, self.file.name)
        self.size, self.address = size, named(os.fstat(self.file.fileno()).st_ino)
        self.file.truncate(size)

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()


def dump(value: object) -> list[Any]:
    """Return a pickle in pieces, among which large arrays lie as they are, without a copy."""
    buffers: list[pickle.PickleBuffer] = []
    parts = [memoryview(cloudpickle.dumps(value, 5, buffer_callback=buffers.append))]
    parts += [buffer.raw() for buffer in buffers]
    sizes = pickle.dumps([part.nbytes for part in parts])
    pieces: list[Any] = []
    for part in (memoryview(_SIZE.pack(len(sizes)) + sizes), *parts):
        pieces += [part, bytes(aligned(part.nbytes) - part.nbytes)]
    return pieces


def load(memory: memoryview) -> Any:
    """Return the value whose pieces lie in `memory`. Its arrays are views of that."""
    at = _SIZE.size + _SIZE.unpack_from(memory)[0]
    parts = []
    for size in pickle.loads(memory[_SIZE.size : at]):
        parts.append(memory[aligned(at) : aligned(at) + size])
        at = aligned(at) + size
    return unpickle(bytes(parts[0]), parts[1:])
