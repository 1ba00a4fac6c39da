"""One step, from the caller's input to its transition: in lockstep, or as `send` and `recv`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.engine._engine import IN_FLIGHT, Engine
from envpool_svc.errors import SpecError
from envpool_svc.exchange.wire import AUTORESET
from envpool_svc.stats._timeline import Timeline
from envpool_svc.tensors._inputs import Inputs, Request
from envpool_svc.tensors._outputs import Outputs, Rows, rows_of
from envpool_svc.tensors._table import Held
from envpool_svc.tensors._tensordicts import Leaves, flat_key


class Stepping:
    """Joins what the caller gave with what the envs returned.

    Attributes:
        unfinished: set during a lockstep call or a rollout. If that call fails, this gives the rows
            and roots of its steps, so that `recv` can still return the healthy ones.
    """

    def __init__(self, engine: Engine, device: torch.device, carry: bool, timeline: Timeline) -> None:
        self.engine = engine
        self.inputs = Inputs(engine, device)
        self.outputs = Outputs(engine, device, timeline)
        self.timeline = timeline
        self.all_rows = np.arange(engine.num_envs)
        self.unfinished: Callable[[], tuple[Rows, Leaves]] | None = None
        self._carry = carry
        self._held = Held(engine.num_envs)

    def index(self, envs: Sequence[int] | Rows) -> np.ndarray:
        """Return `envs` as an index into a column, with None spelt out."""
        return self.all_rows if envs is None else np.asarray(envs, np.intp)

    def lockstep(self, batch: Any, mode: int) -> tuple[TensorDict, Any]:
        """Step the input's envs. Return the transition and, with autoreset, the next input."""
        now = self.timeline.now
        began = now()
        request = self._admit(batch)
        root, sent = self.run(request, mode)
        arrived = now()
        result = self._gather(rows_of(request.envs), root, mode == AUTORESET)
        self.timeline.record(began, sent, arrived, now())
        return result

    def run(self, request: Request, mode: int = AUTORESET) -> tuple[Leaves, float]:
        """Send a step and wait for it. Return its transition's root, and when the wait began."""
        outputs, rows = self.outputs, rows_of(request.envs)
        keys, arrays = outputs.supplied(request, rows)
        root = {key: request.leaves[key] for key in request.sorting.given}
        self.unfinished = lambda: (rows, dict(zip(keys, arrays, strict=True)) | root)
        self.engine.send(request.envs, request.actions, mode)
        # The workers are already busy while these copies are made.
        root = {key: outputs.recycler.own(value) for key, value in root.items()}
        root.update(zip(keys, outputs.tensors(arrays), strict=True))
        sent = self.timeline.now()
        self.engine.wait(request.envs)
        self.unfinished = None
        return root, sent

    def send(self, batch: Any) -> None:
        """Start a step of the input's envs."""
        began = self.timeline.now()
        request = self._admit(batch)
        self._hold(rows_of(request.envs), self.root(request))
        self.engine.send(request.envs, request.actions)
        self.timeline.record_send(began, self.timeline.now())

    def recv(self, least: int, most: int | None, timeout: float | None) -> tuple[TensorDict, Any]:
        """Return the transitions and next inputs of the first envs to finish."""
        began = self.timeline.now()
        self._hold_unfinished()
        rows = rows_of(self.engine.take(least, most, timeout))
        arrived = self.timeline.now()
        result = self._gather(rows, self._held.get(self.index(rows)), True)
        self.timeline.record_recv(began, arrived, self.timeline.now(), len(result[0]))
        return result

    def root(self, request: Request) -> Leaves:
        """Return a transition's root, for a Table to copy: the caller's values, and the supplied ones."""
        keys, arrays = self.outputs.supplied(request, rows_of(request.envs))
        root = {key: request.leaves[key] for key in request.sorting.given}
        root.update(zip(keys, self.storable(arrays), strict=True))
        return root

    def storable(self, arrays: list[np.ndarray]) -> Any:
        """Return arrays from `outputs` as a Table takes them: as they are, or on the GPU."""
        return arrays if self.outputs.device.type == "cpu" else self.outputs.tensors(arrays)

    def _hold_unfinished(self) -> None:
        if self.unfinished:
            unfinished, self.unfinished = self.unfinished, None
            self._hold(*unfinished())

    def _admit(self, batch: Any) -> Request:
        self._hold_unfinished()
        self.engine.require(())
        request = self.inputs.read(batch, self._carry)
        self.engine.require(request.envs)
        return request

    def _hold(self, rows: Rows, root: Leaves) -> None:
        rows = self.index(rows)
        try:
            self._held.put(rows, root)
        except SpecError:
            # A key may change its shape or dtype only while no other row depends on the old one.
            if set(self.engine.envs_in(IN_FLIGHT)).difference(rows.tolist()):
                raise
            self._held.forget()
            self._held.put(rows, root)

    def _gather(self, rows: Rows, root: Leaves, with_input: bool) -> tuple[TensorDict, Any]:
        outputs = self.outputs
        arrays = outputs.next(rows)
        if with_input:
            arrays += outputs.inputs(rows)
        # Each zip takes its own share of the one iterator.
        tensors = iter(outputs.tensors(arrays))
        after = dict(zip(outputs.next_keys, tensors, strict=False))
        following = dict(zip(outputs.input_keys, tensors, strict=False))
        for key in [key for key in root if type(key) is tuple and key[0] == "next"]:
            after[flat_key(key[1:])] = value = root.pop(key)
            following[flat_key(key[1:])] = outputs.recycler.own(value)
        root["next"] = outputs.batch(after, rows)
        return outputs.batch(root, rows), outputs.batch(following, rows) if with_input else None
