"""Adapts an env whose factory or methods are `async`."""

from __future__ import annotations

import inspect
from typing import Any

import gymnasium

from envpool_svc.envs.internal import Adapter, adapt
from envpool_svc.envs.layers import layers
from envpool_svc.runner.awaiting import awaited

_METHODS = ("reset", "step", "close", "render")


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

    def reset(self, **kwargs: Any) -> Any:  # Gymnasium's checker warns unless this is named `kwargs`.
        return awaited(self.env.reset(**kwargs))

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
