"""What the Gymnasium and SB3 faces share: NumPy actions for all envs, and remote calls."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from envpool_svc.common import suggestion
from envpool_svc.engine import Codec, Engine, Work
from envpool_svc.engine.inputs import as_numpy, bad_input, split_actions
from envpool_svc.errors import PoolStateError
from envpool_svc.pool.interop._errors import also
from envpool_svc.pool.interop._remedies import VECTOR
from envpool_svc.protocol import Rows, name
from envpool_svc.specs import Composite


class VectorCodec(Codec):
    """Takes one batch of actions for all envs. A subclass decodes the results.

    It holds the table and none of its columns, so that closing the pool unmaps the segment.
    """

    remedies = VECTOR

    def __init__(self, engine: Engine, mode: int) -> None:
        self.mode, self._engine, self._table = mode, engine, engine.table
        self._is_nested = isinstance(engine.layout.description.action, Composite)
        with engine.lock:
            engine.configure(whole_infos=True)

    def encode(self, given: Any) -> Work:
        engine = self._engine
        if engine.count_due() == engine.num_envs:
            error = PoolStateError("A step is in flight. Call step_wait() first.", engine.all_envs)
            raise also(error, AlreadyPendingCallError, name="step")
        if not self._is_nested:
            return Work(None, [engine.checks[0](as_numpy(given), engine.all_envs)])
        parts = split_actions(engine.layout.action_root, engine.layout.description.action, given)
        known = [check.field.key for check in engine.checks]
        for key in parts:
            if key not in known:
                near = suggestion(name(key), map(name, known))
                raise bad_input(name(key), "no such key", f"a value.{near}")
        for key in known:
            if key not in parts:
                raise bad_input(name(key), "a value for each env", "no such key")
        return Work(
            None, [check(as_numpy(parts[check.field.key]), engine.all_envs) for check in engine.checks]
        )


def step_wait(engine: Engine, codec: Codec, timeout: float | None = None) -> Any:
    """Finish the step that `step_async` started. After a PoolTimeoutError it can be called again."""
    with engine.lock:
        engine.require_usable()
        if engine.count_due() < engine.num_envs:
            error = PoolStateError("step_wait() has no step to wait for. Call step_async() first.")
            raise also(error, NoAsyncCallError, name="step")
        return engine.recv(codec, engine.num_envs, None, timeout)


def reset(engine: Engine, codec: Codec, rows: Rows, seed: Any, options: Any) -> None:
    """Reset `rows`, and drop the other envs' steps in flight, so that all can step together again."""
    engine.reset(rows, seed, options, codec.remedies)
    discard(engine, codec, engine.due())


def discard(engine: Engine, codec: Codec, rows: np.ndarray) -> None:
    """Wait for the steps of `rows`, and drop their results."""
    if len(rows):
        dropping = Codec()
        dropping.remedies = codec.remedies
        engine.recv(dropping, len(rows), None, among=rows)


def overrides_step(face: Any, base: Any) -> bool:
    """Whether a subclass replaces a half of the step. As in the peers, `step` must then call both halves."""
    return any(getattr(type(face), half) is not getattr(base, half) for half in ("step_async", "step_wait"))
