"""The objects that make up one env: its wrappers, any adapter, and what lies inside."""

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
        parts = attributes(layer)
        inner = next((parts[name] for name in _INNER if acts_as_env(parts.get(name))), None)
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


def attributes(layer: Any) -> dict[str, Any]:
    """Return what a layer holds, without running its properties. A torch module keeps its children apart."""
    own = getattr(layer, "__dict__", {})
    return {**own, **own["_modules"]} if isinstance(own.get("_modules"), dict) else own


def acts_as_env(value: object) -> bool:
    """Whether a value has the methods of an env."""
    return hasattr(type(value), "step") and hasattr(type(value), "reset")
