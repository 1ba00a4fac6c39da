"""The calls of a pool that deal in tensors. Importing this module imports torch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection

from envpool_svc.engine import FINISHED, NEED_RESET, Codec, Engine
from envpool_svc.engine.inputs import bad_input, require_rollout_fits
from envpool_svc.pool.rollouts import (
    Actor,
    Collection,
    DeviceRollout,
    Evaluation,
    Policy,
    Rollout,
    ShippedPolicy,
)
from envpool_svc.pool.tensors import (
    Leaves,
    RowStore,
    TensorDictCodec,
    non_tensor,
    placed,
    pool_inputs,
    pool_outputs,
)
from envpool_svc.protocol import AUTORESET, NO_AUTORESET, Rows
from envpool_svc.protocol.marks import mark_sequences


class Front:
    """The part of AsyncEnvPool that needs torch. The pool describes the calls, and holds the lock."""

    def __init__(self, engine: Engine, carry: bool) -> None:
        self.autoreset = TensorDictCodec(engine, AUTORESET, carry)
        self.no_autoreset = TensorDictCodec(engine, NO_AUTORESET, carry)
        self._engine = engine
        self._inputs, self._outputs = engine.part(pool_inputs), engine.part(pool_outputs)
        # What the last rollout's policy carried, and the engine's count of sends when that rollout ended.
        self._carried = RowStore(engine.num_envs, sparse=True)
        self._rolled_to = -1
        engine.on_reset.append(self._carried.drop)
        loaded: Leaves = {}  # The batch of a stream, from a state that has just been loaded.
        self._loaded = loaded
        engine.on_reset.append(lambda rows: loaded.clear())

    def reset(self, rows: Rows, seed: Any, options: Any) -> TensorDict:
        self._engine.reset(rows, seed, options)
        return self._engine.hold("reset()", self._outputs.input_batch, rows)

    def observe(self, rows: Rows) -> TensorDict:
        self._engine.poll()
        return self._engine.hold("observe()", self._observe, rows)

    def _observe(self, rows: Rows) -> TensorDict:
        self._engine.require(rows, FINISHED)
        return self._outputs.input_batch(rows)

    def send(self, batch: Any) -> None:
        if not torch.is_inference_mode_enabled():
            return self._engine.send(self.autoreset, batch)
        # Much of the result is made now. It must be fit for training if `recv` is called outside this mode.
        with torch.inference_mode(False), torch.no_grad():
            return self._engine.send(self.autoreset, batch)

    def rand_action(self, batch: TensorDict) -> TensorDict:
        if not is_tensor_collection(batch):
            raise TypeError(
                f"rand_action takes an input batch, such as reset() returns, not {type(batch).__name__}"
            )
        rows = self._inputs.rows_of(batch["env_index"]) if "env_index" in batch.keys() else None  # noqa: SIM118
        rows = np.arange(self._engine.num_envs) if rows is None else rows
        if tuple(batch.batch_size) not in ((len(rows),), ()):
            raise bad_input("batch_size", f"[{len(rows)}], one row per env", str(list(batch.batch_size)))
        outputs, actions = self._outputs, self._engine.random.draw(rows)
        for key, value in zip(outputs.action_keys, outputs.tensors(actions), strict=True):
            batch.set(key, value if isinstance(value, torch.Tensor) else non_tensor(value, 1, outputs.device))
        return batch

    def rollout(self, steps: int, policy: Policy | None, min_get: int | None, groups: int) -> TensorDict:
        engine, kind = self._engine, DeviceRollout if self._outputs.link else Rollout
        parts = engine.units.split(groups) if groups > 1 else [None]
        self._prepare_rollout(steps)
        actor = self.actor(policy, self._carried)
        try:
            return engine.hold("rollout()", lambda: kind(engine, actor, steps).run(parts, min_get))
        finally:
            self._rolled_to = engine.sends

    def collect(self, steps: int, policy: Policy | None) -> Collection:
        """Start a rollout in the workers."""
        shipped = None if policy is None else ShippedPolicy(policy)
        self._prepare_rollout(steps)
        collection = Collection(self._engine, shipped, steps, self._carried)
        self._rolled_to = self._engine.sends
        return collection

    def evaluation(
        self, policy: Policy | None, in_workers: bool, episodes: int, tasks: list[Any], seed: Any
    ) -> Evaluation:
        shipped = ShippedPolicy(policy) if in_workers and policy is not None else None
        return Evaluation(self._engine, shipped if in_workers else self.actor(policy), episodes, tasks, seed)

    def _prepare_rollout(self, steps: int) -> None:
        engine = self._engine
        engine.require_free()
        engine.poll()
        require_rollout_fits(engine.layout, steps, not self._outputs.link)
        self._loaded.clear()
        # Recurrent state goes on from the last rollout, unless the envs were stepped in between.
        if self._rolled_to != engine.sends:
            self._carried.forget()
        elif abandoned := engine.count_due():
            self._engine.recv(Codec(), abandoned, None)
        engine.require(None, *NEED_RESET)
        if len(stuck := engine.envs_in(*NEED_RESET)):
            self._engine.reset(engine.select(stuck))

    def save(self) -> dict[str, Any]:
        """Return what this front adds to a state: the carried keys, and a stream's next batch."""
        saved: dict[str, Any] = {"marks": self._engine.marks.latest().T}
        if self._rolled_to != self._engine.sends:
            return saved
        if self._carried.keys:
            saved["carried"] = [placed(self._carried.get(rows), "cpu") for rows in self._units()]
        streamed = self._engine.background
        if batch := streamed.leaves() if isinstance(streamed, Collection) else self._loaded:
            saved["batch"] = placed(batch, "cpu")
        return saved

    def load(self, saved: dict[str, Any]) -> None:
        """Take in what `save` returned."""
        for rows, leaves in zip(self._units(), saved.get("carried", ()), strict=False):
            self._carried.put(rows, placed(leaves, self._outputs.device))
        if "marks" in saved:
            self._engine.marks.before, self._engine.marks.after = saved["marks"].T.copy()
        self._loaded.update(placed(saved.get("batch", {}), self._outputs.device))
        self._rolled_to = self._engine.sends

    def loaded_batch(self) -> TensorDict | None:
        """Return the batch of a stream that came with a state, unless the envs have moved on since."""
        if not self._loaded or self._rolled_to != self._engine.sends:
            return None
        mark_sequences(self._loaded["env_index"], *self._engine.marks.latest())
        return self._outputs.batch(dict(self._loaded), self._loaded["env_index"].shape)

    def clone(self, source: int, rows: np.ndarray) -> None:
        if self._carried.keys and len(rows):
            self._carried.put(rows, self._carried.get(np.full(len(rows), source)))

    def _units(self) -> list[np.ndarray]:
        """Return the rows of each single env, or of each batch."""
        engine = self._engine
        return np.split(np.arange(engine.num_envs), engine.units.owners(None)[1:])

    def actor(self, policy: Policy | None, carried: RowStore | None = None) -> Actor:
        """Return an Actor for `policy`, which by default starts with no carried keys."""
        carried = carried or RowStore(self._engine.num_envs, sparse=True)
        return Actor(self._inputs, self._outputs, self._engine.random, policy, carried)
