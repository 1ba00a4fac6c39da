"""Messages on a pipe.

POSIX makes a write of up to PIPE_BUF bytes atomic. So all workers can share one pipe to the parent
with no lock, and neither a death nor a Ctrl-C can leave half a packet in it. A longer message is cut
into packets, and one that is never finished is dropped when its sender starts another long one.
"""

from __future__ import annotations

import mmap
import pickle
import select
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from envpool_svc.protocol import messages

# The ways to step. With DEFERRED_AUTORESET and STEP_PAST_END, a finished env may be sent a step, which only
# the latter passes on to the env. ROLLOUT is AUTORESET for the `Collect` in the worker's settings.
MODES = AUTORESET, NO_AUTORESET, DEFERRED_AUTORESET, STEP_PAST_END, ROLLOUT = range(5)

READ_SIZE = 16 * mmap.PAGESIZE  # A pipe's capacity: one read takes all, and so ends on a whole packet.

_HEADER = struct.Struct("<IBBH")  # sender, the message's class, flags, payload bytes
_CONTINUES, _UNFINISHED = 1, 2
_MAX_PAYLOAD = select.PIPE_BUF - _HEADER.size

WAKE = _HEADER.pack(0, 0, 0, 0)
"""A packet that carries no message, and only ends the parent's sleep."""


class StepCommand(NamedTuple):
    """The command to step some envs or, with None, all of a worker's. The worker answers with `Stepped`."""

    mode: int
    envs: Sequence[int] | None


# A class travels as its place in this list, since pickle takes longer to name it than to pack its fields.
# The message None says that the worker's oldest request has been carried out.
_CLASSES = [type(None), StepCommand, *(each for each in vars(messages).values() if hasattr(each, "_fields"))]
_PLACES = {kind: place for place, kind in enumerate(_CLASSES)}


def packets(sender: int, message: Any) -> Iterator[bytes]:
    """Yield the packets that carry a StepCommand, one of `messages`, or None."""
    kind, payload = _PLACES[type(message)], pickle.dumps(tuple(message or ()), pickle.HIGHEST_PROTOCOL)
    for start in range(0, len(payload), _MAX_PAYLOAD):
        part = payload[start : start + _MAX_PAYLOAD]
        flags = _CONTINUES * (start > 0) | _UNFINISHED * (start + len(part) < len(payload))
        yield _HEADER.pack(sender, kind, flags, len(part)) + part


class Reader:
    """Puts packets together again."""

    def __init__(self) -> None:
        self._rest = b""
        self._parts: dict[int, list[bytes]] = {}

    def feed(self, data: bytes) -> list[tuple[int, Any]]:
        """Return each message that `data` completes, after its sender."""
        data, at, complete = self._rest + data, 0, []
        while at + _HEADER.size <= len(data):
            sender, kind, flags, size = _HEADER.unpack_from(data, at)
            if (end := at + _HEADER.size + size) > len(data):
                break
            part, at = data[end - size : end], end
            if payload := self._join(sender, flags, part) if flags else part:
                complete.append((sender, _CLASSES[kind](*pickle.loads(payload))))
        self._rest = data[at:]
        return complete

    def _join(self, sender: int, flags: int, part: bytes) -> bytes:
        """Keep a part of a long message. Return the whole if that was the last part, and else nothing."""
        if not flags & _CONTINUES:
            self._parts[sender] = []
        self._parts.get(sender, []).append(part)
        return b"" if flags & _UNFINISHED else b"".join(self._parts.pop(sender, ()))
