"""The Codec of the pool's own calls: a TensorDict in, a transition and the next input out."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict

from envpool_svc.driver import Codec, Driver
from envpool_svc.exchange import AUTORESET, Rows
from envpool_svc.tensors._inputs import Input, pool_inputs
from envpool_svc.tensors._outputs import pool_outputs
from envpool_svc.tensors._roots import Roots
from envpool_svc.tensors._tensordicts import flat_key


class TensorDictCodec(Codec):
    """A transition's root is the caller's input, and the rest comes from the table."""

    def __init__(self, driver: Driver, mode: int, carry: bool) -> None:
        self.mode, self._carry = mode, carry
        self._inputs, self._outputs = driver.part(pool_inputs), driver.part(pool_outputs)
        self._roots = driver.part(Roots)

    def encode(self, given: Any) -> Input:
        return self._inputs.read(given, self._carry)

    def hold(self, request: Input, waits: bool) -> None:
        self._roots.hold(request, waits)

    def prepare(self, request: Input) -> None:
        self._roots.copy()

    def decode(self, rows: Rows) -> tuple[TensorDict, TensorDict | None]:
        outputs, size = self._outputs, self._outputs.size(rows)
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
        root["next"] = outputs.batch(after, size, is_flat)
        transition = outputs.batch(root, size, is_flat)
        return transition, outputs.batch(following, size, is_flat) if self.mode == AUTORESET else None
