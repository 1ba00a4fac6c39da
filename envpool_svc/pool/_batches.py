"""The calls of a pool that deal in tensors."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection

from envpool_svc.engine._actions import bad_input
from envpool_svc.engine._engine import FAILED, FINISHED, IN_FLIGHT, INTERRUPTED, UNSET, Engine
from envpool_svc.pool._actor import Actor, Policy
from envpool_svc.pool._evaluate import evaluate
from envpool_svc.pool._random import RandomActions
from envpool_svc.pool._rollout import Rollout
from envpool_svc.pool._stepping import Stepping
from envpool_svc.pool._usual import compile_step
from envpool_svc.stats._timeline import Timeline
from envpool_svc.tensors._outputs import rows_of
from envpool_svc.tensors._table import Held
from envpool_svc.tensors._tensordicts import non_tensor

_NEED_RESET = (FINISHED, UNSET, FAILED, INTERRUPTED)


class Batches:
    """See the methods of the same names on AsyncEnvPool."""

    def __init__(
        self, engine: Engine, device: torch.device | str | int, carry: bool, timeline: Timeline
    ) -> None:
        device = torch.device(device)
        self.stepping = Stepping(engine, device, carry, timeline)
        self.usual_step = compile_step(self.stepping)
        self._engine = engine
        self._outputs = self.stepping.outputs
        self._random = RandomActions(engine)
        # What the last rollout's policy carried, and the engine's count of sends when that rollout ended.
        self._carried = Held(engine.num_envs, sparse=True)
        self._rolled_to = -1

    def reset(self, envs: list[int] | None, seed: Any = None, options: Any = None) -> TensorDict:
        self._reset(envs, seed, options)
        return self._outputs.input_batch(rows_of(envs))

    def observe(self, envs: list[int] | None) -> TensorDict:
        self._engine.check_workers()
        self._engine.require(envs, FINISHED)
        return self._outputs.input_batch(rows_of(envs))

    def rand_action(self, batch: TensorDict) -> TensorDict:
        if not is_tensor_collection(batch):
            raise TypeError(
                f"rand_action takes an input batch, such as reset() returns, not {type(batch).__name__}"
            )
        envs = self.stepping.inputs.envs_of({"env_index": batch.get("env_index", None)})
        rows = self.stepping.index(envs)
        if tuple(batch.batch_size) not in ((len(rows),), ()):
            raise bad_input("batch_size", f"[{len(rows)}], one row an env", str(list(batch.batch_size)))
        outputs = self._outputs
        for key, value in zip(outputs.action_keys, outputs.tensors(self._random.draw(rows)), strict=True):
            batch.set(key, value if isinstance(value, torch.Tensor) else non_tensor(value, 1, outputs.device))
        return batch

    def rollout(self, steps: int, policy: Policy | None, min_get: int | None) -> TensorDict:
        engine = self._engine
        # Recurrent state goes on from the last rollout, unless the envs were stepped in between.
        follows_rollout = self._rolled_to == engine.sends
        if not follows_rollout:
            self._carried.forget()
        actor = Actor(self.stepping, self._random, policy, self._carried)
        if follows_rollout and (abandoned := engine.envs_in(IN_FLIGHT)):
            engine.wait(abandoned)
        engine.require(None, *_NEED_RESET)
        if stuck := engine.envs_in(*_NEED_RESET):
            self._reset(engine.select(stuck))
        try:
            return Rollout(self.stepping, actor, steps).run(min_get)
        finally:
            self._rolled_to = engine.sends

    def evaluate(self, policy: Policy | None, episodes: int, seed: Any) -> TensorDict:
        actor = Actor(self.stepping, self._random, policy, Held(self._engine.num_envs, sparse=True))
        self._reset(None, seed)
        result = evaluate(self.stepping, actor, episodes)
        self._reset(None)
        return result

    def _reset(self, envs: list[int] | None, seed: Any = None, options: Any = None) -> None:
        seeds = self._engine.reset(envs, seed, options)
        self._random.seed(self._engine.listed(envs), seeds)
        if envs is None:
            self._carried.forget()
        else:
            self._carried.put(self.stepping.index(envs), {})
        self._engine.report(envs)
