"""Rollouts without end, each collected by the workers while the caller uses the one before."""

from __future__ import annotations

from collections.abc import Callable, Generator

from tensordict import TensorDict

from envpool_svc.engine import Engine
from envpool_svc.errors import PoolStateError
from envpool_svc.pool.rollouts._collection import Collection


def stream(
    engine: Engine, start: Callable[[], Collection], loaded: Callable[[], TensorDict | None]
) -> Generator[TensorDict, None, None]:
    """Yield the batches of one collection after another, after any that is `loaded` from a state."""
    running: Collection | None = None

    def advance() -> TensorDict:
        nonlocal running
        with engine.lock:
            if running is None:
                first, running = loaded(), start()
                running.is_open = True
                if first is not None:
                    return first
            engine.require_usable()
            if engine.background is not running:
                raise PoolStateError("A call was interrupted, which has ended this stream. Open a new one.")
            finished, running.is_open = running, False
            finished.finish()
            running = start()
            running.is_open = True
            return finished.batch()

    try:
        while True:
            yield advance()
    finally:
        # This may run in the garbage collector, so waiting for the batch is left to the pool's next call.
        if running:
            running.is_open = False
