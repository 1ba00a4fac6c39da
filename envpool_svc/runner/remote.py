"""The worker's half of the remote calls. Each reaches through any wrappers, and imports no peer library."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable
from typing import Any

from envpool_svc.common import suggestion
from envpool_svc.envs.layers import layers, layers_with_state, own_attribute
from envpool_svc.envs.moves import watching
from envpool_svc.objects.code import is_a
from envpool_svc.runner.awaiting import awaited

# Setting a new name is allowed, so only one that is nearly the same as another counts as a slip.
_MIN_LIKENESS = 0.8


def watched(function: Callable[..., Any], on_move: Callable[[], None], env: Any, *args: Any) -> Any:
    """Return `function(env, *args)`, awaited. Call `on_move` if it has reset, stepped or closed any layer."""
    with watching(layers_with_state(env), on_move):
        return awaited(function(env, *args))


def get_attr(env: Any, name: str) -> Any:
    """Return the attribute of the outermost layer that has it."""
    try:
        return env.get_wrapper_attr(name)
    except AttributeError:
        if hasattr(type(env.unwrapped), name):
            raise  # A property failed, and its own error says why.
        near = suggestion(name, {known for layer in layers(env) for known in dir(layer)})
        raise AttributeError(f"{type(env.unwrapped).__name__} has no attribute {name!r}.{near}") from None


def call(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method. As in Gymnasium, any other attribute is returned."""
    found = get_attr(env, name)
    return found(*args, **kwargs) if callable(found) or args or kwargs else found


def set_attr(env: Any, name: str, value: Any) -> str | None:
    """Set the attribute on the outermost layer that has it, or else on the outermost.

    Return the name that was probably meant, if `name` is new and looks like a slip for it.
    """
    near = _meant(env, name)
    env.set_wrapper_attr(name, value)
    return near


def _meant(env: Any, name: str) -> str | None:
    own = layers(env)
    if any(hasattr(type(layer), name) or own_attribute(layer, name) is not None for layer in own):
        return None
    known = {
        each
        for layer in own
        for each in dir(layer)
        if not each.startswith("__") and not inspect.isroutine(getattr(type(layer), each, None))
    }
    near = difflib.get_close_matches(name, known, 1, _MIN_LIKENESS)
    # A layer's `__getattr__` may know names that are listed nowhere.
    return near[0] if near and not env.has_wrapper_attr(name) else None


def has_attr(env: Any, name: str) -> bool:
    """Say whether any layer of `env` has the attribute."""
    return bool(env.has_wrapper_attr(name))


def space(env: Any, role: str) -> Any:
    """Return the env's "observation" or "action" space, if it has one."""
    return getattr(env, f"{role}_space", None)


def is_wrapped(env: Any, module: str, name: str) -> bool:
    """Say whether a wrapper of `env` is an instance of the class so named.

    The class itself is not sent, since unpickling SB3's Monitor would load torch into every worker.
    """
    while is_a(env, "gymnasium", "Wrapper"):
        if any((base.__module__, base.__qualname__) == (module, name) for base in type(env).__mro__):
            return True
        env = env.env
    return False


def reseed(env: Any, seed: int) -> None:
    """Seed an env whose own library can do so without a reset."""
    from envpool_svc.envs.internal import Adapter  # The caller imports this module, and not Gymnasium.

    if isinstance(env.unwrapped, Adapter):
        env.unwrapped.reseed(seed)
