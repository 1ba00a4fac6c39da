"""The objects that make up one env: its wrappers, any adapter, and what lies inside.

Once an object's `__dict__` has been read, Python 3.11 and 3.12 look its attributes up more slowly for good,
which costs CartPole's step 7%. So nothing here reads it unless it must.
"""

from __future__ import annotations

from typing import Any

# Where the wrappers of Gymnasium, this library, PettingZoo, TorchRL and dm_env keep what they wrap.
_INNER = ("env", "_inner", "aec_env", "base_env", "_env", "_environment")


def layers(env: Any) -> list[Any]:
    """Return `env` and the envs that it wraps, outermost first."""
    if is_batch(env):
        return list(env.layers())
    found = [env]
    for layer in found:
        inner = next(filter(acts_as_env, (own_attribute(layer, name) for name in _INNER)), None)
        if inner is not None and not any(inner is outer for outer in found):
            found.append(inner)
    return found


def layers_with_state(env: Any) -> list[Any]:
    """Return the layers of an env. For a batch, those of any single envs in it follow its own."""
    holders = env.state_holders() if is_batch(env) else [env]
    return list({id(layer): layer for holder in holders for layer in layers(holder)}.values())


def is_batch(env: Any) -> bool:
    """Whether `env` is the adapter of a batched env."""
    return hasattr(type(env), "_is_batch")


def acts_as_env(value: object) -> bool:
    """Whether a value has the methods of an env."""
    return hasattr(type(value), "step") and hasattr(type(value), "reset")


def own_attribute(layer: Any, name: str) -> Any:
    """Return what a layer holds under `name`, or None, without running its properties or `__getattr__`."""
    if hasattr(getattr(type(layer), name, None), "__get__"):
        return getattr(layer, "__dict__", {}).get(name)
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        # A torch module keeps its children apart.
        children = None if name == "_modules" else own_attribute(layer, "_modules")
        return children.get(name) if isinstance(children, dict) else None
