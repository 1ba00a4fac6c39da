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
from collections.abc import Iterable, Iterator, Sequence

from envpool_svc.protocol.messages import Stepped

# The kinds of packet. The first five are the ways to step, and a worker answers them with STEPPED. It
# answers a request, which is a MESSAGE, with DONE. WAKE only ends the parent's sleep.
AUTORESET, NO_AUTORESET, DEFERRED_AUTORESET, STEP_PAST_END, ROLLOUT, STEPPED, MESSAGE, DONE, WAKE = range(9)

# With DEFERRED_AUTORESET and STEP_PAST_END, a finished env may be sent a step, which only the latter passes
# on to the env. ROLLOUT is AUTORESET for the `Collect` in the worker's settings.
MODES = (AUTORESET, NO_AUTORESET, DEFERRED_AUTORESET, STEP_PAST_END, ROLLOUT)

READ_SIZE = 16 * mmap.PAGESIZE  # A pipe's capacity: one read takes all, and so ends on a whole packet.

_HEADER = struct.Struct("<IBBH")  # sender, kind, flags, payload bytes
_TIME = struct.Struct("d")
_CONTINUES, _UNFINISHED = 1, 2
_MAX_PAYLOAD = select.PIPE_BUF - _HEADER.size


def signal(sender: int, kind: int) -> bytes:
    """Return a packet with no payload."""
    return _HEADER.pack(sender, kind, 0, 0)


def step_packets(mode: int, envs: Sequence[int]) -> Iterator[bytes]:
    """Return the packets that ask for a step of `envs`. A `signal` asks it of all of a worker's."""
    return _packets(0, mode, array.array("I", envs).tobytes())


def envs_to_step(payload: bytes) -> Sequence[int] | None:
    """Return the envs that a step's payload lists, or None for all."""
    return array.array("I", payload) if payload else None


def stepped_packets(sender: int, envs: Sequence[int] | None, when: float) -> Iterable[bytes]:
    """Return the packets that say that `envs`, or all of a worker's, have stepped."""
    if envs is None:
        return [_HEADER.pack(sender, STEPPED, 0, _TIME.size) + _TIME.pack(when)]
    return _packets(sender, STEPPED, _TIME.pack(when) + array.array("I", envs).tobytes()) if envs else ()


def read_stepped(payload: bytes) -> Stepped:
    """Return what `stepped_packets` carry."""
    return Stepped(envs_to_step(payload[_TIME.size :]), *_TIME.unpack_from(payload))


def message_packets(sender: int, message: object) -> Iterator[bytes]:
    """Return the packets that carry one of `messages`."""
    return _packets(sender, MESSAGE, pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def _packets(sender: int, kind: int, payload: bytes) -> Iterator[bytes]:
    for start in range(0, len(payload), _MAX_PAYLOAD):
        part = payload[start : start + _MAX_PAYLOAD]
        flags = _CONTINUES * (start > 0) | _UNFINISHED * (start + len(part) < len(payload))
        yield _HEADER.pack(sender, kind, flags, len(part)) + part


class Reader:
    """Puts packets together again."""

    def __init__(self) -> None:
        self._rest = b""
        self._parts: dict[int, list[bytes]] = {}

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        """Return `(sender, kind, payload)` for each message that `data` completes."""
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
