"""The Codec of the pool's own calls: a TensorDict in, a transition and the next input out."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict

from envpool_svc.engine import Codec, Engine
from envpool_svc.pool.tensors._blanks import Blanks
from envpool_svc.pool.tensors._frames import Frames
from envpool_svc.pool.tensors._inputs import Input, pool_inputs
from envpool_svc.pool.tensors._outputs import pool_outputs
from envpool_svc.pool.tensors._roots import Roots
from envpool_svc.pool.tensors._tensordicts import Leaves, flat_key
from envpool_svc.protocol import AUTORESET, Rows

Result = tuple[TensorDict, Any]
"""A transition and, with autoreset, the next input."""


class TensorDictCodec(Codec):
    """A transition's root is the caller's input, and the rest comes from the table.

    Where it can, it makes the result of a step of all envs while they step, and then only fills that.
    """

    def __init__(self, engine: Engine, mode: int, carry: bool) -> None:
        self.mode, self._carry = mode, carry
        self._inputs, self._outputs = engine.part(pool_inputs), engine.part(pool_outputs)
        self._roots = engine.part(Roots)
        self._lent: Blanks | None = None
        self._ahead: tuple[Leaves, Blanks, Blanks | None, Result, list[Leaves]] | None = None
        self._frames = Frames(engine, 2 if mode == AUTORESET else 1)
        self._framed: list[Leaves] = []  # The arrays that the workers have been asked to fill.

    def encode(self, given: Any) -> Input:
        return self._inputs.read(given, self._carry)

    def hold(self, request: Input, waits: bool) -> None:
        self._roots.hold(request, waits)
        if self._frames.is_on and self._is_made_ahead(request):
            self._framed = self._frames.ask()

    def prepare(self, request: Input) -> None:
        outputs, root = self._outputs, self._roots.copy(self._lent)
        framed, self._framed = self._framed, []
        if self._is_made_ahead(request):
            after = outputs.blank_next(*framed[:1])
            following = outputs.blank_inputs(*framed[1:]) if self.mode == AUTORESET else None
            result = self._result(
                root.copy(),
                after.leaves,
                following.leaves if following else None,
                None,
                request.is_flat and outputs.is_flat,
            )
            self._ahead, self._lent = (root, after, following, result, framed), following

    def decode(self, rows: Rows) -> Result:
        outputs, ahead, self._ahead = self._outputs, self._ahead, None
        if ahead and rows is None and self._roots.release(ahead[0]):
            _, blank_after, blank_following, result, framed = ahead
            written = framed if framed and self._frames.are_written() else []
            outputs.fill_next(blank_after, *written[:1])
            if blank_following:
                blank_following.fill(*written[1:])
            return result
        root, is_flat, carried = self._roots.claim(rows)
        arrays = outputs.next(rows)
        if self.mode == AUTORESET:
            arrays += outputs.inputs(rows)
        # Each zip takes its own share of the one iterator.
        tensors = iter(outputs.tensors(arrays))
        after = dict(zip(outputs.next_keys, tensors))  # noqa: B905
        following = dict(zip(outputs.input_keys, tensors))  # noqa: B905
        for key in carried:
            after[flat_key(key[1:])] = value = root.pop(key)
            following[flat_key(key[1:])] = outputs.recycler.own(value)
        return self._result(root, after, following, rows, is_flat)

    def _is_made_ahead(self, request: Input) -> bool:
        return request.rows is None and self._outputs.has_blanks and not request.sorting.carried

    def _result(
        self, root: Leaves, after: Leaves, following: Leaves | None, rows: Rows, is_flat: bool
    ) -> Result:
        batch, size = self._outputs.batch, self._outputs.size(rows)
        root["next"] = batch(after, size, is_flat)
        return batch(root, size, is_flat), batch(following, size, is_flat) if following else None
