"""Reads an env's specs, through its wrappers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium

from envpool_svc.envs._declared import DeclaringEnv
from envpool_svc.envs._special_specs import Total
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Bounded, Composite, NonTensor, Spec, Unbounded, from_gymnasium, to_gymnasium
from envpool_svc.specs.internal import SCALAR_REWARD, Description, Ranged, Undeclared, as_spec, spec_text

Env = gymnasium.Env[Any, Any]

# What `gymnasium.make` adds. Any other wrapper may change the reward.
_PASSIVE = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")


def describe(env: Env) -> Description:
    """Return the specs of an env from `adapt`, as its outermost wrapper presents them.

    Raises:
        SpecError: a declaration cannot be used.
    """
    return Description(
        observation=_role_spec(env, "observation"),
        action=_role_spec(env, "action"),
        reward=_reward(env),
        info=_info(env),
        rooted=isinstance(env.unwrapped, DeclaringEnv) and env.unwrapped._rooted,
        render_mode=env.render_mode,
        metadata=dict(env.metadata or {}),
    )


def _layers(env: Any) -> Iterator[Any]:
    """Yield `env` and the envs inside it, outermost first, down to one that speaks for all below."""
    yield env
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, DeclaringEnv):
        env = env.env
        yield env


def declared_spec(layer: Any, name: str) -> Spec | None:
    """Return the layer's attribute as a spec. Other libraries use the same names for other things."""
    value = getattr(layer, name, None)
    return as_spec(value) if isinstance(value, Spec | gymnasium.Space | dict | tuple) else None


def _role_spec(env: Env, role: str) -> Spec:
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
    return Undeclared(role) if outer is None else outer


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
