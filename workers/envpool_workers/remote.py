"""The worker's half of `call`, `get_attr` and `set_attr`. Each reaches through any wrappers."""

from __future__ import annotations

from typing import Any

from envpool_svc.common import suggestion


def get_attr(env: Any, name: str) -> Any:
    """Return the attribute of the outermost layer that has it."""
    try:
        return env.get_wrapper_attr(name)
    except AttributeError:
        if hasattr(type(env.unwrapped), name):
            raise  # A property failed, and its own error says why.
        near = suggestion(name, {*dir(env), *dir(env.unwrapped)})
        raise AttributeError(f"{type(env.unwrapped).__name__} has no attribute {name!r}.{near}") from None


def call(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method. As in Gymnasium, any other attribute is returned."""
    found = get_attr(env, name)
    return found(*args, **kwargs) if callable(found) or args or kwargs else found


def set_attr(env: Any, name: str, value: Any) -> None:
    """Set the attribute on the outermost layer that has it, or else on the outermost."""
    env.set_wrapper_attr(name, value)
