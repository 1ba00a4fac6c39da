"""What the faces have run beside an env. Workers import this, so it imports no peer library."""

from __future__ import annotations

from typing import Any

import gymnasium

from envpool_svc.envs.internal import Adapter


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
    while isinstance(env, gymnasium.Wrapper):
        if any((base.__module__, base.__qualname__) == (module, name) for base in type(env).__mro__):
            return True
        env = env.env
    return False


def reseed(env: Any, seed: int) -> None:
    """Seed an env whose own library can do so without a reset."""
    if isinstance(env.unwrapped, Adapter):
        env.unwrapped.reseed(seed)
