"""Packets on a pipe.

POSIX makes a write of up to PIPE_BUF bytes atomic. So all workers can share one pipe to the parent
with no lock, and neither a death nor a Ctrl-C can leave half a packet in it. A longer message is cut
into packets, and one that is never finished is dropped when its sender starts another long one.
"""

from __future__ import annotations

import array
import mmap
import pickle
import select
import struct
from collections.abc import Iterator, Sequence

# The kinds of packet. The first three are the ways to step: their payload lists the envs, or is
# empty for all of a worker's. A worker answers every command from its pipe, last, with DONE.
# WAKE only ends a sleep.
AUTORESET, NO_AUTORESET, DEFERRED_AUTORESET, DONE, MESSAGE, WAKE = range(6)

MODES = (AUTORESET, NO_AUTORESET, DEFERRED_AUTORESET)

READ_SIZE = 16 * mmap.PAGESIZE  # A pipe's capacity: one read takes all, and so ends on a whole packet.

_HEADER = struct.Struct("<IBBH")  # sender, kind, flags, payload bytes
_CONTINUES, _UNFINISHED = 1, 2
_MOST_PAYLOAD = select.PIPE_BUF - _HEADER.size


def signal(sender: int, kind: int) -> bytes:
    """Return a packet with no payload."""
    return _HEADER.pack(sender, kind, 0, 0)


def step_packets(mode: int, envs: Sequence[int]) -> Iterator[bytes]:
    """Return the packets that ask for a step of `envs`."""
    return _packets(0, mode, array.array("I", envs).tobytes())


def stepped_envs(payload: bytes) -> Sequence[int]:
    """Return the envs that a step's payload lists."""
    return array.array("I", payload)


def message_packets(sender: int, message: object) -> Iterator[bytes]:
    """Return the packets that carry one of `_messages`."""
    return _packets(sender, MESSAGE, pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def _packets(sender: int, kind: int, payload: bytes) -> Iterator[bytes]:
    for start in range(0, len(payload), _MOST_PAYLOAD):
        part = payload[start : start + _MOST_PAYLOAD]
        flags = _CONTINUES * (start > 0) | _UNFINISHED * (start + len(part) < len(payload))
        yield _HEADER.pack(sender, kind, flags, len(part)) + part


class Reader:
    """Puts packets together again."""

    def __init__(self) -> None:
        self._rest = b""
        self._parts: dict[int, list[bytes]] = {}

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        """Return `(sender, kind, payload)` for each message that `data` completes."""
        if len(data) == _HEADER.size and not self._rest:
            sender, kind, _, size = _HEADER.unpack(data)
            if not size:
                return [(sender, kind, b"")]
        data = self._rest + data
        complete = []
        at = 0
        while at + _HEADER.size <= len(data):
            sender, kind, flags, size = _HEADER.unpack_from(data, at)
            end = at + _HEADER.size + size
            if end > len(data):
                break
            payload = data[end - size : end]
            at = end
            if not flags:
                complete.append((sender, kind, payload))
            elif not flags & _CONTINUES:
                self._parts[sender] = [payload]
            elif sender in self._parts:
                self._parts[sender].append(payload)
                if not flags & _UNFINISHED:
                    complete.append((sender, kind, b"".join(self._parts.pop(sender))))
        self._rest = data[at:]
        return complete
