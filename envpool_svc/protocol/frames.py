"""How the parent asks its workers to copy a step's large observations straight into the result.

The request lies in each worker's status, and holds for one step. It names up to two blocks by descriptor.
"""

from __future__ import annotations

import array
import os
from collections.abc import Sequence

from envpool_svc.protocol._address import Address
from envpool_svc.protocol._layout import Field, Layout
from envpool_svc.protocol.blocks import MIN_HANDED_BYTES, Block
from envpool_svc.protocol.segment import FRAMES

# `status[FRAMES]` is the parent's pid while it asks, and then one of these.
WRITTEN, NOT_WRITTEN, OUT_OF_REACH = 0.0, -1.0, -2.0
MAX_BLOCKS = 4  # The parent keeps this many for each of its two results, and workers keep them mapped.


def fields(layout: Layout) -> list[Field]:
    """Return the columns that a block holds."""
    return [field for field in layout.states if field.row_bytes * layout.num_envs >= MIN_HANDED_BYTES]


def ask(statuses: Sequence[memoryview[float]], blocks: Sequence[Block]) -> None:
    """Have the workers, which must have no step in flight, fill `blocks` at the end of their next step."""
    names = [number for block in blocks for number in (block.file.fileno(), block.address.inode)]
    request = array.array("d", [os.getpid(), *names, 0, 0][:5])
    for status in statuses:
        status[FRAMES:] = request


def asked(status: memoryview[float]) -> list[Address]:
    """Return the blocks that a worker has been asked to fill."""
    pid, *names = map(int, status[FRAMES:])
    pairs = zip(names[::2], names[1::2], strict=True)
    return [Address.of_descriptor(pid, fd, inode) for fd, inode in pairs if inode]
