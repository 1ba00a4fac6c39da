"""Asks a policy for actions, for rollouts and evaluation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import TensorDict

from envpool_svc.exchange import Rows
from envpool_svc.inputs import RandomActions, bad_input
from envpool_svc.tensors import Held, Input, Inputs, Outputs, flat_key

Policy = Callable[[TensorDict], Any]


class Actor:
    """Asks `policy`, or chance, for actions. A `next/KEY` that it sets is `KEY` in that env's next input.

    `carried` holds those values, and may come from an earlier Actor.
    """

    def __init__(
        self, inputs: Inputs, outputs: Outputs, random: RandomActions, policy: Policy | None, carried: Held
    ) -> None:
        if policy is not None and not callable(policy):
            raise TypeError(f"policy must be callable or None, not {type(policy).__name__}")
        self._inputs, self._outputs, self._random = inputs, outputs, random
        self._policy, self._carried = policy, carried
        self._all_rows = np.arange(len(outputs.columns["env_index"]))

    def ask(self, rows: Rows) -> Input:
        """Return the checked input for `rows`. Its rows may be in another order."""
        index, carried = self._all_rows if rows is None else rows, self._carried
        if self._policy is None:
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
