"""Asks a policy for actions, for rollouts and evaluation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import TensorDict

from envpool_svc.engine.inputs import RandomActions, bad_input
from envpool_svc.pool.tensors import LARGE_BYTES, Blanks, Held, Input, Inputs, Leaves, Outputs, flat_key
from envpool_svc.protocol import Rows

Policy = Callable[[TensorDict], Any]


class Actor:
    """Asks `policy`, or chance, for actions. A `next/KEY` that it sets is `KEY` in that env's next input.

    Args:
        carried: holds those values, and may come from an earlier Actor.
        ahead: how many small input batches get their tensors at once. Envs' steps drive torch's code out of
            the CPU's caches, so making and freeing tensors in bulk costs a fraction.
    """

    def __init__(
        self,
        inputs: Inputs,
        outputs: Outputs,
        random: RandomActions | None,
        policy: Policy | None,
        carried: Held,
        ahead: int = 1,
    ) -> None:
        self._inputs, self._outputs, self._random = inputs, outputs, random
        self._policy, self._carried = policy, carried
        self._lent: Blanks | None = None  # The tensors that the policy was last given.
        is_small = sum(column.nbytes for column in outputs.columns.values()) < LARGE_BYTES
        self._stock: list[Blanks] = []
        self._stock_size, self._unused = ahead if is_small else 1, 0
        self._is_on_cpu = outputs.device.type == "cpu"
        self._all_rows = np.arange(len(outputs.columns["env_index"]))

    def ask(self, rows: Rows) -> Input:
        """Return the checked input for `rows`. Its rows may be in another order."""
        index, carried = self._all_rows if rows is None else rows, self._carried
        if self._policy is None:
            assert self._random is not None
            if carried.keys:
                carried.forget()
            return self._inputs.of_actions(rows, self._random.draw(index))
        outputs, extra = self._outputs, carried.get(index) if carried.keys else None
        if rows is None and outputs.has_blanks:
            if not self._unused:
                self._restock()
            self._unused -= 1
            self._lent = blanks = self._stock[self._unused]
            blanks.fill()
            leaves = blanks.leaves | extra if extra else blanks.leaves
            batch = outputs.batch(leaves, outputs.size(None), outputs.is_flat and not extra)
        else:
            self._lent, batch = None, outputs.input_batch(rows, extra)
        answer = self._policy(batch)
        request = self._inputs.read(batch if answer is None else answer, True, rows)
        if request.rows is not rows:
            answered = self._all_rows if request.rows is None else request.rows
            if not np.array_equal(np.sort(answered), np.sort(index)):
                raise bad_input("env_index", "the envs that the policy was given", "other envs")
            index = answered
        if request.sorting.carried or carried.keys:
            carried.put(index, {flat_key(key[1:]): request.leaves[key] for key in request.sorting.carried})
        return request

    def prepare(self) -> None:
        """Make the tensors of the next input batch of all envs, while the workers step."""
        if self._lent and not self._unused:
            self._restock()

    def root(self, request: Input) -> tuple[Leaves, Leaves]:
        """Return the root of an input's transition, but for `env_index`, for a LeafStore to copy.

        The first part must be copied before the envs step. The second is arrays that can wait until they do.
        """
        outputs, rows, leaves, sorting = self._outputs, request.rows, request.leaves, request.sorting
        later = self._lent.arrays_in(leaves) if self._lent else {}
        now = (
            {}
            if len(later) > len(sorting.given)
            else {key: leaves[key] for key in sorting.given if key not in later}
        )
        later.pop("env_index", None)
        if sorting.missing:
            columns = [
                outputs.columns[key] if rows is None else outputs.columns[key][rows]
                for key in sorting.missing
            ]
            now.update(
                zip(sorting.missing, columns if self._is_on_cpu else outputs.tensors(columns), strict=True)
            )
        actions = request.actions if self._is_on_cpu else outputs.tensors(request.actions)
        later.update(zip(outputs.action_keys, actions))  # noqa: B905
        return now, later

    def _restock(self) -> None:
        self._stock = [self._outputs.blank_inputs() for _ in range(self._stock_size)]
        self._unused = self._stock_size
