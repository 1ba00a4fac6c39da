"""What an env on a thread of its own needs: its `async` methods awaited, and its failed alarms noticed."""

from __future__ import annotations

import _signal
import contextlib
import inspect
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any

import gymnasium

from envpool_svc.envs.internal import Adapter, adapt
from envpool_svc.envs.layers import layers

_METHODS = ("reset", "step", "close", "render")


class _ThisThread(threading.local):
    wait: Callable[[Awaitable[Any]], Any] | None = None


this_thread = _ThisThread()
"""On an env's own thread, `wait` runs an awaitable on the worker's event loop and returns its result."""

ALARM_REFUSED = (
    "The env tried to set a handler for a timer's signal, which Python allows only on the main thread, and "
    "went on when that failed. A grader that bounds its time with an alarm then scores every answer 0. "
    "Use worker processes without concurrent=True, or make the method `async def`, or grade in a subprocess."
)
_TIMER_SIGNALS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
_refusals: ContextVar[list[int]] = ContextVar("refused_alarms")
_watchers: list[object] = []
_watchers_lock = threading.Lock()
_set_handler = _signal.signal


@contextlib.contextmanager
def refused_alarms() -> Iterator[list[int]]:
    """Yield a list that gets each timer signal for which this thread, or a task of it, cannot set a handler.

    Python has no hook for that. However `signal.signal` was imported, it calls `_signal.signal`.
    """
    refusals: list[int] = []
    _refusals.set(refusals)
    with _watchers_lock:
        _watchers.append(refusals)
        _signal.signal = _set_handler_and_note_refusal
    try:
        yield refusals
    finally:
        with _watchers_lock:
            _watchers.pop()
            if not _watchers:
                _signal.signal = _set_handler


def _set_handler_and_note_refusal(number: int, handler: Any) -> Any:
    try:
        return _set_handler(number, handler)
    except ValueError:
        if number in _TIMER_SIGNALS:
            _refusals.get([]).append(number)
        raise


def awaited(value: Any) -> Any:
    """Return `value`, or its result if it is awaitable."""
    if this_thread.wait and inspect.isawaitable(value):
        return this_thread.wait(value)
    if inspect.iscoroutine(value):
        value.close()  # This keeps Python from adding a warning that it was never awaited.
        raise TypeError("The call returned a coroutine, which only a pool with concurrent=True awaits.")
    return value


def adapt_async(made: object, *, is_recorded: bool) -> Any:
    """Return what a factory made, as an env whose methods are all plain.

    The awaiting happens just outside the outermost layer that is `async`, so plain wrappers can enclose it.
    """
    is_async, env = inspect.isawaitable(made), adapt(awaited(made))
    if is_recorded and (is_async or any(map(_is_async, layers(env)))):
        raise ValueError("record_crashes cannot replay an `async` env or factory. Make the pool without it.")
    wrapper: Any = None
    layer: Any = env
    while not _is_async(layer):
        if not isinstance(layer, gymnasium.Wrapper):
            return env
        wrapper, layer = layer, layer.env
    if wrapper is None:
        return _Awaiting(env)
    wrapper.env = _Awaiting(layer)
    return env


def _is_async(layer: Any) -> bool:
    layer = layer._inner if isinstance(layer, Adapter) else layer
    methods = (getattr(layer, name, None) for name in _METHODS)
    # A plain decorator hides an `async def`, and an `async` one may wrap a plain method.
    return any(
        inspect.iscoroutinefunction(inspect.unwrap(method, stop=inspect.iscoroutinefunction))
        for method in methods
        if method
    )


class _Awaiting(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Waits for whichever methods of an env return an awaitable. Remote calls pass through it."""

    def reset(self, **arguments: Any) -> Any:
        return awaited(self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        return awaited(self.env.step(action))

    def render(self) -> Any:
        return awaited(self.env.render())

    def close(self) -> None:
        awaited(self.env.close())  # type: ignore[func-returns-value]

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        return self.env.set_wrapper_attr(name, value, force=force)

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)
