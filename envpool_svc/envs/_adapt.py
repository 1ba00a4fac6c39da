"""The edge at which whatever a factory made becomes a Gymnasium env."""

from __future__ import annotations

import sys
from typing import Any

import gymnasium

from envpool_svc.envs._duck import DuckEnv
from envpool_svc.specs.internal import value_text


def adapt(made: object) -> gymnasium.Env[Any, Any]:
    """Return `made` as an env in Gymnasium's convention. A Gymnasium env is returned as it is.

    Raises:
        TypeError: `made` is not one env.
    """
    if isinstance(made, gymnasium.Env):
        return made
    name = type(made).__name__
    if made is None:
        raise TypeError("Expected an env, but found None. Is the factory's `return` missing?")
    if isinstance(made, type):
        raise TypeError(f"Expected an env, but found the class {made.__name__}. Call it: {made.__name__}().")
    if isinstance(made, str):
        raise TypeError(f"Expected an env, but found the string {made!r}. Use gymnasium.make({made!r}).")
    is_torchrl = _is_a(made, "torchrl.envs.common", "EnvBase")
    if (
        isinstance(made, gymnasium.vector.VectorEnv)
        or (is_torchrl and made.batch_size)  # type: ignore[attr-defined]
        or (hasattr(made, "num_envs") and hasattr(made, "step_wait"))
        or (hasattr(made, "num_envs") and hasattr(made, "step_and_maybe_reset") and not is_torchrl)
    ):
        raise TypeError(
            f"Expected one env, but found {name}, which is already vectorised. "
            "Make a single env, and let the pool's `num_envs` say how many there are."
        )
    if is_torchrl:
        from envpool_svc.envs._torchrl import TorchRLEnv

        return TorchRLEnv(made)
    if _is_a(made, "pettingzoo.utils.env", "ParallelEnv"):
        from envpool_svc.envs._pettingzoo import PettingZooEnv

        return PettingZooEnv(made)
    if _is_a(made, "pettingzoo.utils.env", "AECEnv"):
        raise TypeError(
            f"Expected a PettingZoo ParallelEnv, but found the AEC env {made}, whose agents take turns. "
            "Call its module's `parallel_env()`, or convert it with `aec_to_parallel(env)` from "
            "pettingzoo.utils.conversions; for a turn-based game, with `turn_based_aec_to_parallel(env)`."
        )
    if _is_a(made, "dm_env", "Environment"):
        from envpool_svc.envs._dm_env import DmEnv

        return DmEnv(made)
    if not (callable(getattr(made, "reset", None)) and callable(getattr(made, "step", None))):
        advice = "Call it to make the env." if callable(made) else "Subclass gymnasium.Env or EnvBase."
        raise TypeError(f"Expected an env with `reset` and `step`, but found {value_text(made)}. {advice}")
    return DuckEnv(made)


def _is_a(made: object, module: str, name: str) -> bool:
    # A library that made the env is loaded already, and no other needs to be.
    return module in sys.modules and isinstance(made, getattr(sys.modules[module], name))
