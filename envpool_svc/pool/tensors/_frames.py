"""Has the workers copy a step's large observations into the result, side by side and not in the parent."""

from __future__ import annotations

import contextlib

from envpool_svc.engine import Engine
from envpool_svc.errors import LimitError
from envpool_svc.pool.tensors._handover import Blocks, ResultBlock
from envpool_svc.pool.tensors._tensordicts import Leaves, flat_key
from envpool_svc.protocol import Table, frames
from envpool_svc.protocol.segment import FRAMES


class Frames:
    """Serves steps of all envs whose result has the observations `copies` times: under "next", and as input.

    While the caller keeps the last few results, there is no block for another, and the parent copies it.
    """

    def __init__(self, engine: Engine, copies: int) -> None:
        self._fields, self._shape = frames.fields(engine.layout), (engine.num_envs,)
        self._engine, self._statuses = engine, engine._transport.statuses
        self._size = Table.size(self._fields, self._shape)
        self._stocks = [Blocks(frames.MAX_BLOCKS) for _ in range(copies)]
        self._asked: dict[int, ResultBlock] = {}
        self._step = 0  # The engine's count of sends, once the step that they are for has been sent.
        self.is_on = bool(self._fields and self._statuses)

    def ask(self) -> list[Leaves]:
        """Return the arrays that the workers will fill for each copy. Call it before the step is sent."""
        self._settle()  # The last step's results may have been taken a few at a time, and so copied.
        self._step = self._engine.sends + 1
        arrays: list[Leaves] = [{} for _ in self._stocks]
        for at, stock in enumerate(self._stocks):
            with contextlib.suppress(LimitError, OSError):  # A copy needs no descriptor, and may yet fit.
                if not stock.is_exhausted():
                    block = stock.take(self._size)
                    table = Table.allocate(self._fields, self._shape, block.lend())
                    arrays[at] = {flat_key(key): column for key, column in table.items()}
                    self._asked[at] = block
        if self._asked:
            frames.ask(self._statuses, list(self._asked.values()))
        return arrays

    def are_written(self) -> bool:
        """Say whether the workers have filled the arrays. If not, as after a fault, the caller must."""
        if self._settle() and self._step == self._engine.sends:
            return True
        self.is_on = all(status[FRAMES] != frames.OUT_OF_REACH for status in self._statuses)
        return False

    def _settle(self) -> bool:
        asked, self._asked = self._asked, {}
        is_written = all(status[FRAMES] == frames.WRITTEN for status in self._statuses)
        for at, block in asked.items():
            if is_written:
                self._stocks[at].keep(block)
            else:
                block.retire()  # A worker may yet write to it.
        return is_written
