"""Runs a policy on the pool's inputs, for rollouts and evaluation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensordict import TensorDict

from envpool_svc.engine._actions import bad_input
from envpool_svc.pool._random import RandomActions
from envpool_svc.pool._stepping import Stepping
from envpool_svc.tensors._inputs import Request
from envpool_svc.tensors._outputs import rows_of
from envpool_svc.tensors._table import Held
from envpool_svc.tensors._tensordicts import flat_key

Policy = Callable[[TensorDict], Any]


class Actor:
    """Asks `policy`, or chance, for actions. A `next/KEY` that it sets is `KEY` in that env's next input.

    `carried` holds those values, and may come from an earlier Actor.
    """

    def __init__(
        self, stepping: Stepping, random: RandomActions, policy: Policy | None, carried: Held
    ) -> None:
        if policy is not None and not callable(policy):
            raise TypeError(f"policy must be callable or None, not {type(policy).__name__}")
        self._stepping = stepping
        self._random = random
        self._policy = policy
        self._carried = carried

    def ask(self, envs: list[int] | None) -> Request:
        """Return the checked input for `envs`. Its rows may be in another order."""
        stepping = self._stepping
        rows = rows_of(envs)
        index = stepping.index(rows)
        if self._policy is None:
            self._carried.forget()
            return stepping.inputs.of_actions(envs, self._random.draw(index))
        batch = stepping.outputs.input_batch(rows, self._carried.get(index))
        answer = self._policy(batch)
        request = stepping.inputs.read(batch if answer is None else answer, carry=True, default=envs)
        if request.envs != envs:
            answered = stepping.index(request.envs)
            if sorted(answered.tolist()) != sorted(index.tolist()):
                raise bad_input("env_index", "the envs that the policy was given", "other envs")
            index = answered
        carried = request.sorting.carried
        self._carried.put(index, {flat_key(key[1:]): request.leaves[key] for key in carried})
        return request
