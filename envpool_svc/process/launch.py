"""What the caller hands to the processes that it starts."""

from __future__ import annotations

import struct
from typing import NamedTuple

LAUNCH = struct.Struct("<II")
"""A request to the fork server: the worker's slot, and the id that it signs its packets with."""

CLOCK = struct.Struct("<d")
"""What the file `clock` holds: the seconds for which the keeper has seen the job run."""

STILL_SECONDS = 5.0
"""How long closing waits, by default, for a process that neither computes nor writes."""


class CloseLimits(NamedTuple):
    """The seconds for each env's `close`, and then for the worker's exit."""

    still: float  # For as long as it neither computes nor writes.
    total: float


class Inherited(NamedTuple):
    """What every process of the tree is given. All but the last two are descriptors."""

    replies: int
    segment: int
    recipe: int
    stacks: int
    wake_fd: int
    clock: int
    mailbox: int
    slots: int
    caller: int  # The pid of the process that owns the pool.

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self[:-2]
