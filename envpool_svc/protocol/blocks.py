"""Shared files that are made after the workers have started, and how they reach the workers."""

from __future__ import annotations

import io
import os
import pickle
import socket
import struct
import sys
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import cloudpickle

from envpool_svc.common import unpickle
from envpool_svc.errors import LimitError
from envpool_svc.protocol._layout import aligned
from envpool_svc.protocol.segment import anonymous_file

_MAX_OFFERED = 8
_SIZE = struct.Struct("<Q")

_own: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()  # By inode.
_mailbox: list[int] = []  # In a worker, its end of the Mailbox.


class Address(NamedTuple):
    """How a process finds a block: among its own, in its mailbox or, off Linux, by a path."""

    inode: int
    path: str = ""

    def open(self) -> io.FileIO:
        """Return the block as a file. Other processes share its position, so use `pread` and `pwrite`.

        Raises:
            FileNotFoundError: its owner has closed it.
        """
        if self.path:
            return io.FileIO(self.path, "r+")
        if block := _own.get(self.inode):
            return io.FileIO(os.dup(block.file.fileno()), "r+")
        found = None
        for file in _offered_files():
            if os.fstat(file.fileno()).st_ino == self.inode:
                found = file
            else:
                file.close()
        if found is None:
            raise FileNotFoundError("The pool has let go of this shared memory, or no descriptor is free.")
        return found


class Block:
    """A sparse file of `size` bytes, whose memory is freed with its last descriptor and mapping.

    Raises:
        LimitError: this process has no descriptor left, or may not make so large a file.
    """

    def __init__(self, size: int = 0) -> None:
        self.file: Any
        try:
            if is_named := sys.platform != "linux":
                self.file = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
            else:
                self.file = anonymous_file(b"envpool-svc-block")
            self.file.truncate(size)
        except OSError as error:
            raise LimitError(
                f"Shared memory of {size:,} bytes cannot be made: {error}. See `ulimit -n` and `ulimit -f`."
            ) from error
        self.address = Address(os.fstat(self.file.fileno()).st_ino, self.file.name if is_named else "")
        _own[self.address.inode] = self

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()


class Mailbox:
    """A socket that every worker inherits, which holds one message with the descriptors of the blocks in use.

    A worker only peeks at that message, and Linux gives it descriptors of its own each time. So one message
    serves all workers and their replacements, and keeps a block alive until the next is sent.

    Attributes:
        reader: the workers' end.
    """

    def __init__(self) -> None:
        self._writer, self.reader = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._offered: set[Address] = set()
        self._serial = 0

    def offer(self, addresses: Iterable[Address]) -> None:
        """Let the workers open these blocks of this process, in the place of any earlier ones."""
        if (wanted := {address for address in addresses if not address.path}) <= self._offered:
            return
        self._offered, self._serial = set(), self._serial + 1
        files = [block.file for address in wanted if (block := _own.get(address.inode))]
        socket.send_fds(self._writer, [label := _SIZE.pack(self._serial)], [file.fileno() for file in files])
        # The earlier message goes only now, so that a worker always finds one.
        while self.reader.recv(_SIZE.size, socket.MSG_PEEK) != label:
            self.reader.recv(_SIZE.size)
        self._offered = wanted

    def close(self) -> None:
        self._writer.close()
        self.reader.close()


def use_mailbox(fd: int) -> None:
    """Have this worker find blocks through the Mailbox whose reader it has inherited."""
    _mailbox[:] = [os.dup(fd)]


def _offered_files() -> list[io.FileIO]:
    # `socket.recv_fds` would drop the flags.
    flags = socket.MSG_PEEK | socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
    with socket.socket(fileno=os.dup(_mailbox[0])) as mailbox:
        _, ancillary, _, _ = mailbox.recvmsg(1, socket.CMSG_SPACE(4 * _MAX_OFFERED), flags)
    return [io.FileIO(fd, "r+") for _, _, data in ancillary for fd in memoryview(data).cast("i")]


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
