"""Collects a rectangular batch of transitions, each written straight to its place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.engine import Codec, Engine
from envpool_svc.pool.rollouts._actor import Actor
from envpool_svc.pool.tensors import Input, LeafStore, Leaves, Roots, as_leaves, pool_outputs
from envpool_svc.protocol import ENV_INDEX, Recorder, Rows, Table

# Envs that go to the policy together come back together. If all that are ready were taken at once, the
# rollout would fall back into lockstep, and inference would overlap nothing.
_MIN_BATCHES = 8


def rollout(engine: Engine, actor: Actor, steps: int, min_get: int | None) -> TensorDict:
    """Return transitions `[N, steps]`. Every env must be ready to step."""
    codec, roots, num_envs = _RolloutCodec(engine, actor, steps), engine.part(Roots), engine.num_envs
    roots.store()
    roots.unstored = codec.roots_in_flight
    if min_get is None:
        for _ in range(steps):
            engine.step(codec, actor.ask(None))
    else:
        most, in_flight = max(min_get, num_envs // _MIN_BATCHES), num_envs
        groups: Sequence[range] = [range(at, min(at + most, num_envs)) for at in range(0, num_envs, most)]
        if engine.layout.is_batched:
            groups, most = engine.shares, max(most, min_get + len(engine.shares[0]) - 1)
        for group in groups:
            engine.send(codec, actor.ask(engine.select(np.arange(group.start, group.stop))))
        while in_flight:
            finished, going_on = engine.recv(codec, min(min_get, in_flight), most)
            in_flight -= finished
            if len(going_on):
                engine.send(codec, actor.ask(going_on))
    roots.unstored = None
    return codec.batch()


class _RolloutCodec(Codec):
    """Stores each input in a LeafStore, since a policy chooses its keys, and each outcome in a Table."""

    def __init__(self, engine: Engine, actor: Actor, steps: int) -> None:
        layout = engine.layout
        self._actor, self._outputs, self._steps = actor, engine.part(pool_outputs), steps
        self._shape = (engine.num_envs, steps)
        self._roots = LeafStore(self._shape)
        self._outcomes = Table.allocate(layout.outcomes, self._shape)
        self._recorder = Recorder(layout, engine.table, self._outcomes)
        self._all_rows = np.arange(engine.num_envs)
        self._lockstep = 0  # The number of steps that all envs have taken together.
        self._taken = np.zeros(engine.num_envs, np.intp)  # The number that each has taken at its own pace.
        self._waits = True
        self._index: tuple[Any, Any] = (), ()
        self._later: Leaves = {}

    def hold(self, request: Input, waits: bool) -> None:
        (now, self._later), rows, self._waits = self._actor.root(request), request.rows, waits
        if waits:
            self._index = slice(None) if rows is None else rows, self._lockstep
        else:
            rows = self._all_rows if rows is None else rows
            self._index = rows, self._taken[rows]
        if now:
            self._roots.write(self._index, now)

    def prepare(self, request: Input) -> None:
        self._roots.write(self._index, self._later)
        self._actor.prepare()

    def decode(self, rows: Rows) -> Any:
        """Return, for a first-ready batch, how many envs have now taken all their steps, and the others."""
        if self._waits:
            self._recorder.record(rows, self._lockstep)
            self._lockstep += 1
            return None
        rows = self._all_rows if rows is None else rows
        steps = self._taken[rows]
        self._recorder.record(rows, steps)
        self._taken[rows] = steps + 1
        going_on = rows[steps < self._steps - 1]
        return len(rows) - len(going_on), going_on

    def roots_in_flight(self) -> tuple[Rows, Leaves]:
        """Return the latest input of each env, so that `recv` can go on after the rollout has failed."""
        steps = np.minimum(self._taken + self._lockstep, self._steps - 1)
        index = torch.arange(len(steps), device=self._outputs.device)
        return None, self._roots.read((self._all_rows, steps), self._roots.columns) | {"env_index": index}

    def batch(self) -> TensorDict:
        """Return the whole rollout."""
        table = Table({ENV_INDEX: self._all_rows[:, None].repeat(self._steps, 1), **self._outcomes})
        leaves = self._roots.leaves() | as_leaves(table, self._outputs.device)
        return self._outputs.batch(leaves, torch.Size(self._shape))
