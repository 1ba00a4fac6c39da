"""Chooses the adapter that turns whatever a factory made into a Gymnasium env or a Batch."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

import gymnasium

from envpool_svc.common import require_torchrl
from envpool_svc.envs._adapters import DuckEnv
from envpool_svc.envs._batches import AtariBatch, AtariSettings, Batch, VecEnvBatch, VectorBatch
from envpool_svc.envs._convention import spec_error
from envpool_svc.specs.internal import Mismatch, value_text

# By the module and name of another library's base class, those of its adapter, which is imported when needed.
_ADAPTERS = {
    ("torchrl.envs.common", "EnvBase"): ("_torchrl", "TorchRLEnv"),
    ("pettingzoo.utils.env", "ParallelEnv"): ("_pettingzoo", "PettingZooEnv"),
    ("pettingzoo.utils.env", "AECEnv"): ("_pettingzoo", "TurnBasedEnv"),
    ("dm_env", "Environment"): ("_adapters", "DmEnv"),
}


def adapt(made: object) -> gymnasium.Env[Any, Any]:
    """Return `made` as an env in Gymnasium's convention. A Gymnasium env is returned as it is.

    Raises:
        TypeError: `made` is not one env.
    """
    name = type(made).__name__
    # This comes first, because an env of the C++ envpool is also a gymnasium.Env.
    if _batch_adapter(made):
        raise TypeError(
            f"Expected one env, but found {name}, which is already vectorised. Pass batched=True "
            "(--batched for the command) with a factory that takes `num_envs`, or make a single env."
        )
    if isinstance(made, gymnasium.Env):
        return made
    if made is None:
        raise TypeError("Expected an env, but found None. Is the factory's `return` missing?")
    if isinstance(made, type):
        raise TypeError(f"Expected an env, but found the class {made.__name__}. Call it: {made.__name__}().")
    if isinstance(made, str):
        raise TypeError(f"Expected an env, but found the string {made!r}. Use gymnasium.make({made!r}).")
    for base, (module, adapter) in _ADAPTERS.items():
        if _is_a(made, *base):
            return getattr(importlib.import_module(f"{__package__}.{module}"), adapter)(made)
    if hasattr(made, "num_envs") and hasattr(made, "step_and_maybe_reset"):
        raise TypeError(
            f"Expected one env, but found {name}, which is already vectorised. "
            "Make a single env, and let the pool's `num_envs` say how many there are."
        )
    if not (callable(getattr(made, "reset", None)) and callable(getattr(made, "step", None))):
        advice = "Call it to make the env." if callable(made) else "Subclass gymnasium.Env or EnvBase."
        raise TypeError(f"Expected an env with `reset` and `step`, but found {value_text(made)}. {advice}")
    return DuckEnv(made)


def build_batch(make: Callable[[], object], num_envs: int) -> Batch:
    """Return what `make` makes as a batch of `num_envs` envs.

    Raises:
        TypeError: that is not a batched env, or does not say when it resets.
        ValueError: it has a setting that a pool cannot work with.
        SpecError: it has another size.
    """
    # ALE leaves its mode in the dict that every VectorEnv inherits, where another would seem to declare it.
    inherited = gymnasium.vector.VectorEnv.metadata
    left = inherited.pop("autoreset_mode", None)
    try:
        with AtariSettings():
            made = make()
        if not (adapter := _batch_adapter(made)):
            raise TypeError(
                f"With batched=True the factory must return a batched env, but it gave {value_text(made)}. "
                "That is a Gymnasium VectorEnv, an SB3 VecEnv, an envpool env or a TorchRL env with a batch "
                "size. For single envs, leave out batched=True (--batched for the command)."
            )
        batch = adapter(made)
    finally:
        if left is not None:
            inherited.setdefault("autoreset_mode", left)
    if batch.num_envs != num_envs:
        hint = "Build the batch with the `num_envs` that the factory is called with."
        mismatch = Mismatch(f"{num_envs}, the worker's share", str(batch.num_envs), hint=hint)
        raise spec_error("The factory's batch has", "num_envs", mismatch, "spec")
    return batch


def _batch_adapter(made: Any) -> Callable[[Any], Batch] | None:
    if isinstance(made, gymnasium.vector.VectorEnv):
        return AtariBatch if AtariSettings.signals_lost_lives(made.unwrapped) else VectorBatch
    if _is_a(made, "envpool.python.envpool", "EnvPoolMixin"):
        raise TypeError("Make the envpool env with env_type='gymnasium', and pass batched=True.")
    if _is_a(made, "torchrl.envs.common", "EnvBase"):
        # Single envs come by here too, before either adapter is imported.
        require_torchrl("A TorchRL env")
        from envpool_svc.envs._torchrl import TorchRLBatch

        return TorchRLBatch if made.batch_size else None
    return VecEnvBatch if hasattr(made, "num_envs") and hasattr(made, "step_wait") else None


def _is_a(made: object, module: str, name: str) -> bool:
    # A library that made the env is loaded already, and no other needs to be.
    return module in sys.modules and isinstance(made, getattr(sys.modules[module], name))
