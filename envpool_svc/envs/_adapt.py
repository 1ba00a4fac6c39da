"""The edge at which whatever a factory made becomes a Gymnasium env, with a description."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium

from envpool_svc.envs._base import EnvBase
from envpool_svc.envs._duck import Adapter, DuckEnv
from envpool_svc.envs._special_specs import Total
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Bounded, Composite, NonTensor, Spec, Unbounded, from_gymnasium, to_gymnasium
from envpool_svc.specs.internal import SCALAR_REWARD, Description, Ranged, as_spec, spec_text, value_text

Env = gymnasium.Env[Any, Any]

# What `gymnasium.make` adds. Any other wrapper may change the reward.
_PASSIVE = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")


def adapt(made: object) -> Env:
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


def describe(env: Env) -> Description:
    """Return the specs of an env from `adapt`, as its outermost wrapper presents them.

    Raises:
        SpecError: the observation or action is not declared, or a declaration cannot be used.
    """
    return Description(
        observation=_required(env, "observation"),
        action=_required(env, "action"),
        reward=_reward(env),
        info=_info(env),
        rooted=isinstance(env.unwrapped, Adapter) and env.unwrapped._rooted,
        render_mode=env.render_mode,
        metadata=dict(env.metadata or {}),
    )


def _layers(env: Any) -> Iterator[Any]:
    """Yield `env` and the envs inside it, outermost first, down to one that speaks for all below."""
    yield env
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, EnvBase):
        env = env.env
        yield env


def declared_spec(layer: Any, name: str) -> Spec | None:
    """Return the layer's attribute as a spec. Other libraries use the same names for other things."""
    value = getattr(layer, name, None)
    return as_spec(value) if isinstance(value, Spec | gymnasium.Space | dict | tuple) else None


def _required(env: Env, role: str) -> Spec:
    try:
        space = getattr(env, f"{role}_space", None)
        outer = None if space is None else from_gymnasium(space)
        declared = (declared_spec(layer, f"{role}_spec") for layer in _layers(env))
        inner = next((spec for spec in declared if spec is not None), None)
    except SpecError as error:
        problem = Problem(role, "a usable spec or Gymnasium space", str(error), "spec")
        raise SpecError(f"The env's {role} space cannot be used. {error}", [problem]) from None
    # A spec says more than its space does, but holds only while no wrapper has changed that space.
    if inner is not None and (outer is None or outer == from_gymnasium(to_gymnasium(inner))):
        return inner
    if outer is not None:
        return outer
    made = env.unwrapped._inner if isinstance(env.unwrapped, Adapter) else env.unwrapped
    raise SpecError(
        f"{type(made).__name__} has no `{role}_space` and no `{role}_spec`. Declare one, or "
        "subclass EnvBase and call `env.auto_specs_(policy)`, which infers the specs from a short run.",
        [Problem(role, f"`{role}_space` or `{role}_spec`", "neither", "spec")],
    )


def _reward(env: Env) -> Spec:
    bounds_hold = True
    for layer in _layers(env):
        for name in ("reward_spec", "reward_space"):
            if (spec := declared_spec(layer, name)) is not None:
                return reward_spec(spec, bounds_hold)
        if type(layer).__name__ == "LinearReward":
            # MO-Gymnasium's wrapper makes the reward a scalar, and leaves `reward_space` as it was.
            break
        bounds_hold &= type(layer).__name__ in _PASSIVE
    return SCALAR_REWARD


def reward_spec(spec: Spec, keep_bounds: bool = True) -> Spec:
    """Return a declared reward spec as a batch holds it: float32, with one dimension.

    A Composite has that under "reward", beside whatever else a step gives: each agent's reward and flags.
    """
    if isinstance(spec, Total):
        return spec
    if isinstance(spec, Composite) and "reward" in spec and not isinstance(spec["reward"], Composite):
        tree = spec.copy()
        tree["reward"] = reward_spec(spec["reward"], keep_bounds)
        return tree
    if isinstance(spec, Composite | NonTensor) or len(spec.shape) > 1 or 0 in spec.shape:
        problem = Problem("reward", "a number or a vector", spec_text(spec), "spec")
        raise SpecError(f"A reward is a number or a vector, but its spec is {spec!r}.", [problem])
    if keep_bounds and isinstance(spec, Ranged):
        return Bounded(spec.low, spec.high, spec.shape or (1,))
    return Unbounded(spec.shape or (1,))


def _info(env: Env) -> Composite:
    info = Composite()
    for layer in reversed(list(_layers(env))):
        declared = declared_spec(layer, "info_spec")
        if isinstance(declared, Mapping):
            info.update(declared)
        elif declared is not None:
            problem = Problem("info", "names and their specs", spec_text(declared), "spec")
            raise SpecError(f"`info_spec` maps names to specs, but is {declared!r}.", [problem])
    return info
