"""What the caller hands to the processes that it starts."""

from __future__ import annotations

import struct
from typing import NamedTuple

LAUNCH = struct.Struct("<II")
"""A request to the fork server: the worker's board, and the id that it signs its packets with."""


class Inherited(NamedTuple):
    """What every process of the tree is given. All but the last two are descriptors."""

    replies: int
    segment: int
    recipe: int
    stacks: int
    bell: int
    boards: int
    caller: int  # The pid of the process that owns the pool.

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self[:-2]
