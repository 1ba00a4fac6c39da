"""Copies a worker's large observations into the blocks of the caller's result. See `protocol.frames`."""

from __future__ import annotations

import functools
import mmap

from envpool_svc.protocol import Address, Layout, Table, frames
from envpool_svc.protocol.segment import FRAMES


class FrameWriter:
    """Answers the request in `status`, from the worker's rows of the table."""

    def __init__(self, layout: Layout, table: Table, envs: range, status: memoryview[float]) -> None:
        self._table, self._status = table, status
        self._rows_in = functools.lru_cache(2 * frames.MAX_BLOCKS)(functools.partial(_map_rows, layout, envs))

    def write(self) -> None:
        """Fill the blocks, after a step in which every env has stepped and none has failed."""
        try:
            for address in frames.asked(self._status):
                for key, rows in self._rows_in(address).items():
                    rows[...] = self._table[key]
        except OSError:
            self._status[FRAMES] = frames.OUT_OF_REACH
        else:
            self._status[FRAMES] = frames.WRITTEN


def _map_rows(layout: Layout, envs: range, address: Address) -> Table:
    with address.open() as file:
        table = Table.allocate(frames.fields(layout), (layout.num_envs,), mmap.mmap(file.fileno(), 0))
    return table.part(slice(envs.start, envs.stop))
