"""Asks a policy for actions, for rollouts and evaluation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import TensorDict

from envpool_svc.exchange import Rows
from envpool_svc.inputs import RandomActions, bad_input
from envpool_svc.tensors import Held, Input, Inputs, Leaves, Outputs, flat_key

Policy = Callable[[TensorDict], Any]


class Actor:
    """Asks `policy`, or chance, for actions. A `next/KEY` that it sets is `KEY` in that env's next input.

    `carried` holds those values, and may come from an earlier Actor.
    """

    def __init__(
        self,
        inputs: Inputs,
        outputs: Outputs,
        random: RandomActions | None,
        policy: Policy | None,
        carried: Held,
    ) -> None:
        self._inputs, self._outputs, self._random = inputs, outputs, random
        self._policy, self._carried = policy, carried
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
        batch = self._outputs.input_batch(rows, carried.get(index) if carried.keys else None)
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

    def root(self, request: Input) -> Leaves:
        """Return the root of an input's transition, but for `env_index`, for a LeafStore to copy at once."""
        outputs, rows, leaves, sorting = self._outputs, request.rows, request.leaves, request.sorting
        keys, arrays = outputs.action_keys, request.actions
        if sorting.missing:
            columns = [outputs.columns[key] for key in sorting.missing]
            keys = sorting.missing + keys
            arrays = [*(columns if rows is None else [column[rows] for column in columns]), *arrays]
        root = dict(zip(keys, arrays if self._is_on_cpu else outputs.tensors(arrays)))  # noqa: B905
        for key in sorting.given:
            root[key] = leaves[key]
        return root
