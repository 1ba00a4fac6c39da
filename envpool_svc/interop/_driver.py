"""What every face does with the engine: steps, resets and remote calls, timed and under its lock."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from envpool_svc.common import suggestion
from envpool_svc.engine._actions import bad_input, split_actions
from envpool_svc.engine._arguments import packed
from envpool_svc.engine._engine import FINISHED, IN_FLIGHT, Engine
from envpool_svc.engine._remedies import reword
from envpool_svc.errors import EnvError, EnvPoolError, PoolStateError, PoolTimeoutError
from envpool_svc.exchange._layout import name
from envpool_svc.exchange.wire import DEFERRED_AUTORESET
from envpool_svc.interop._remedies import VECTOR, reworded
from envpool_svc.specs import Composite

_Result = TypeVar("_Result")


class Timeline(Protocol):
    """Takes the time stamps behind `pool.stats()`."""

    now: Callable[[], float]

    def record(self, began: float, sent: float, arrived: float, ended: float) -> None: ...
    def record_send(self, began: float, sent: float) -> None: ...
    def record_recv(self, began: float, arrived: float, ended: float, rows: int) -> None: ...


class MissingAttributeError(EnvError, AttributeError):
    """An env lacks an attribute. Code written for the peers catches AttributeError for that."""


class Driver:
    """Steps all envs at once, from NumPy actions.

    Args:
        mode: how an episode's end is handled, from `_wire`.
        gather: copies a step's result out of the columns.
    """

    def __init__(self, engine: Engine, timeline: Timeline, mode: int, gather: Callable[[], Any]) -> None:
        self._engine, self._timeline, self._mode, self._gather = engine, timeline, mode, gather
        self._may_step = (FINISHED,) if mode == DEFERRED_AUTORESET else ()
        self._is_nested = isinstance(engine.layout.description.action, Composite)
        self._is_waiting = False
        with engine.lock:
            engine.configure(whole_infos=True)

    def step(self, actions: Any) -> Any:
        """Take a step, and return what `gather` does."""
        engine, now = self._engine, self._timeline.now
        with engine.lock:
            began = now()
            self._send(actions)
            sent = now()
            try:
                engine.wait(None)
            except EnvPoolError as error:
                reword(error, VECTOR)
                raise
            arrived = now()
            result = self._gather()
            self._timeline.record(began, sent, arrived, now())
            return result

    def step_async(self, actions: Any) -> None:
        """Start a step."""
        with self._engine.lock:
            began = self._timeline.now()
            self._send(actions)
            self._is_waiting = True
            self._timeline.record_send(began, self._timeline.now())

    def step_wait(self, timeout: float | None = None) -> Any:
        """Finish the step that `step_async` started. After a PoolTimeoutError it can be called again."""
        engine, now = self._engine, self._timeline.now
        with engine.lock:
            if not self._is_waiting:
                engine.require(())
                raise PoolStateError("step_wait() has no step to wait for. Call step_async() first.")
            began = now()
            try:
                engine.take(engine.num_envs, None, timeout)
            except EnvPoolError as error:
                self._is_waiting = isinstance(error, PoolTimeoutError)
                reword(error, VECTOR)
                raise
            self._is_waiting = False
            arrived = now()
            result = self._gather()
            self._timeline.record_recv(began, arrived, now(), engine.num_envs)
            return result

    def reset(self, envs: list[int] | None, seed: Any, options: Any) -> None:
        """Reset `envs`, and drop the step in flight for all. The caller holds the lock."""
        self._is_waiting = False
        with reworded(VECTOR):
            reset(self._engine, envs, seed, options)

    def _send(self, actions: Any) -> None:
        engine = self._engine
        try:
            engine.require(None, *self._may_step)
        except PoolStateError as error:
            if self._is_waiting and error.env_indices:
                text = "A step is in flight. Call step_wait() first."
                raise PoolStateError(text, error.env_indices) from None
            reword(error, VECTOR)
            raise
        if self._is_nested:
            checked = self._nested(actions)
        else:
            given = actions if type(actions) is np.ndarray else as_numpy(actions)
            checked = [engine.checks[0](given, engine.all_envs)]
        engine.send(None, checked, self._mode)

    def _nested(self, actions: Any) -> list[np.ndarray]:
        engine = self._engine
        given = split_actions(engine.layout.action_root, engine.layout.description.action, actions)
        known = [check.field.key for check in engine.checks]
        for key in given:
            if key not in known:
                raise bad_input(
                    name(key), "no such key", f"a value.{suggestion(name(key), map(name, known))}"
                )
        for key in known:
            if key not in given:
                raise bad_input(name(key), "a value for each env", "no such key")
        return [check(as_numpy(given[check.field.key]), engine.all_envs) for check in engine.checks]


def reset(engine: Engine, envs: list[int] | None, seed: Any, options: Any) -> None:
    """Reset `envs`. The others finish any step in flight, as after an error, so that all can step again."""
    engine.reset(envs, seed, options)
    engine.report(envs)
    if envs is not None and (others := engine.envs_in(IN_FLIGHT)):
        engine.wait(others)


def as_numpy(value: Any) -> Any:
    """Return a tensor as an array, without importing torch, and anything else as it is."""
    if type(value) is np.ndarray or not hasattr(value, "requires_grad"):
        return value
    return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)


def remotely(call: Callable[..., _Result], engine: Engine, *arguments: Any) -> _Result:
    """Return `call(engine, *arguments)`, for a function of `engine._calls`."""
    with engine.lock:
        try:
            return call(engine, *arguments)
        except EnvError as error:
            if isinstance(error.__cause__, AttributeError):
                raise MissingAttributeError(str(error), error.env_indices) from error.__cause__
            raise


def ask(engine: Engine, envs: Sequence[int] | None, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Return `function(env, *args)` for each of `envs`, for a function of `_remote`."""
    return ask_each(engine, envs, function, [args] * len(engine.listed(envs)))


def ask_each(
    engine: Engine,
    envs: Sequence[int] | None,
    function: Callable[..., Any],
    arguments: Sequence[tuple[Any, ...]],
) -> list[Any]:
    """The same, with each env's own arguments."""
    with engine.lock:
        return engine.apply(
            f"{function.__name__}()", function, envs, [packed("An argument", own) for own in arguments]
        )
