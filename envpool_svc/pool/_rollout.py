"""Collects a rectangular batch of transitions, each written straight to its place."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.pool._actor import Actor
from envpool_svc.pool._stepping import Stepping
from envpool_svc.tensors._outputs import Rows, rows_of
from envpool_svc.tensors._table import Table
from envpool_svc.tensors._tensordicts import Leaves, grouped, nest, path

# Envs that go to the policy together come back together. Were all that are ready taken at once, the
# rollout would fall back into lockstep, and inference would overlap nothing.
_LEAST_BATCHES = 8


class Rollout:
    """One call of `AsyncEnvPool.rollout`. Every env is idle when it starts."""

    def __init__(self, stepping: Stepping, actor: Actor, steps: int) -> None:
        self._stepping = stepping
        self._engine = stepping.engine
        self._timeline = stepping.timeline
        self._actor = actor
        self._steps = steps
        self._table = Table((self._engine.num_envs, steps))
        self._taken = np.zeros(self._engine.num_envs, np.intp)
        self._next_keys = [("next", *path(key)) for key in stepping.outputs.next_keys]

    def run(self, min_get: int | None) -> TensorDict:
        """Return transitions `[N, steps]`."""
        self._stepping.unfinished = self._roots_in_flight
        if min_get is None:
            self._in_lockstep()
        else:
            self._first_ready(min_get)
        self._stepping.unfinished = None
        size = torch.Size((self._engine.num_envs, self._steps))
        outputs = self._stepping.outputs
        return grouped(nest(self._table.leaves(), size, outputs.device), outputs.groups)

    def _in_lockstep(self) -> None:
        now = self._timeline.now
        for step in range(self._steps):
            began, sent = self._send(None, step)
            self._engine.wait(None)
            arrived = now()
            self._store_next(None, (slice(None), step))
            self._taken += 1
            self._timeline.record(began, sent, arrived, now())

    def _first_ready(self, min_get: int) -> None:
        engine, now, taken = self._engine, self._timeline.now, self._taken
        most = max(min_get, engine.num_envs // _LEAST_BATCHES)
        for first in range(0, engine.num_envs, most):
            self._timeline.record_send(*self._send(engine.select(engine.all_envs[first : first + most])))
        in_flight = engine.num_envs
        while in_flight:
            began = now()
            rows = rows_of(engine.take(min(min_get, in_flight), most, None))
            arrived = now()
            index = self._stepping.index(rows)
            steps = taken[index]
            self._store_next(rows, (index, steps))
            taken[index] = steps + 1
            going_on = index[steps < self._steps - 1].tolist()
            in_flight -= len(index) - len(going_on)
            self._timeline.record_recv(began, arrived, now(), len(index))
            if going_on:
                self._timeline.record_send(*self._send(going_on))

    def _send(self, envs: list[int] | None, step: int | None = None) -> tuple[float, float]:
        """Send the policy's actions, and return when dispatch began and ended."""
        stepping = self._stepping
        request = self._actor.ask(envs)
        began = self._timeline.now()
        # The policy is the caller's code, and may itself have used the pool.
        self._engine.require(request.envs)
        index: tuple[Any, Any] = (slice(None), step)
        if request.envs is not None or step is None:
            rows = stepping.index(request.envs)
            index = (rows, self._taken[rows])
        self._table.write(index, stepping.root(request).items())
        self._engine.send(request.envs, request.actions)
        return began, self._timeline.now()

    def _store_next(self, rows: Rows, index: tuple[Any, Any]) -> None:
        values = self._stepping.storable(self._stepping.outputs.next(rows))
        self._table.write(index, zip(self._next_keys, values, strict=True))

    def _roots_in_flight(self) -> tuple[Rows, Leaves]:
        index = (self._stepping.all_rows, np.minimum(self._taken, self._steps - 1))
        return None, self._table.read(
            index, [key for key in self._table.columns if key not in self._next_keys]
        )
