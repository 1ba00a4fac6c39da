"""How an env declares its specs, and how they are read through its wrappers."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from envpool_svc import specs
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Composite, Spec, Unbounded, from_gymnasium, to_gymnasium
from envpool_svc.specs.internal import SCALAR_REWARD, Description, Ranged, Shape, Undeclared, as_spec

RENAMED = {name: f"env_{name}" for name in ("step_count", "is_init")}
"""Keys that both a pool and TorchRL's transforms write, and the names under which the env's own go."""

PRIMED = "envpool_svc.primed"
"""The key of a TorchRL env's metadata that has the specs, by path, of the values that a policy may set."""

FLAGS = ("terminated", "truncated", "done")


# Only adapters declare the next three specs. To all other code, each is its base class.
class Total(Unbounded):
    """An env's reward that is nothing but the sum of its agents' rewards."""

    def __init__(self) -> None:
        super().__init__((1,))


class Mask(specs.Binary):
    """Says which agents of a group are there. Transforms pass it over unless it is named."""

    def __init__(self, agents: int) -> None:
        super().__init__((agents,), np.bool_)


class OneHot(specs.Binary):
    """TorchRL's way to encode choices: the last dimension is blocks of `sizes`, with a single 1 in each."""

    def __init__(self, sizes: Sequence[int], shape: Shape, dtype: Any) -> None:
        super().__init__(shape, dtype)
        self.sizes = tuple(sizes)

    def _rand(self, lead: Shape, rng: np.random.Generator) -> Any:
        shape = (*lead, *self._shape[:-1], 1)
        blocks = [np.arange(size) == rng.integers(size, size=shape) for size in self.sizes]
        return np.concatenate(blocks, -1).astype(self._dtype)


class _PairedAttribute:
    """A spec or its space. The one of the two that was set last holds, and the other is derived from it.

    A spec may also be set as a space or a dict. Both are None until one is set.
    """

    def __init__(self, name: str, twin: str) -> None:
        self.name, self.twin = name, twin

    def __set__(self, env: Any, value: Any) -> None:
        vars(env)[self.name] = as_spec(value) if value is not None and self.name.endswith("_spec") else value
        vars(env).pop(self.twin, None)
        # A value that the class gave the twin cannot follow this one, so the instance gets its own.
        if value is not None and not hasattr(getattr(type(env), self.twin), "__get__"):
            spec = as_spec(value)
            vars(env)[self.twin] = spec if self.twin.endswith("_spec") else to_gymnasium(spec)

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        own = self if env is None else vars(env).get(self.name)
        if own is not None:
            return own
        # A subclass may have replaced the twin with a class attribute or a property.
        paired = isinstance(getattr(type(env), self.twin), _PairedAttribute)
        twin = vars(env).get(self.twin) if paired else getattr(env, self.twin)
        if twin is None:
            return None
        if self.name.endswith("_spec"):
            return from_gymnasium(twin)
        # The space is kept, since it has a generator that callers seed, until the spec changes.
        spec, kept = as_spec(twin), vars(env).get(f"_kept_{self.name}")
        if kept is None or kept[0] != spec:
            kept = (spec.copy() if isinstance(spec, Composite) else spec, to_gymnasium(spec))
            vars(env)[f"_kept_{self.name}"] = kept
        return kept[1]


class DeclaringEnv(gymnasium.Env[Any, Any]):
    """An env with the attributes that declare specs. It is the base of EnvBase and of the adapters."""

    _rooted = False  # As in Description.

    observation_spec: Any = _PairedAttribute("observation_spec", "observation_space")
    action_spec: Any = _PairedAttribute("action_spec", "action_space")
    observation_space: Any = _PairedAttribute("observation_space", "observation_spec")
    action_space: Any = _PairedAttribute("action_space", "action_spec")
    reward_spec: Any = None
    info_spec: Any = functools.cached_property(lambda env: Composite())  # Keys can be added to it.


# What `gymnasium.make` adds. Any other wrapper may change the reward.
_PASSIVE = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")


def describe(env: gymnasium.Env[Any, Any]) -> Description:
    """Return the specs of an env from `adapt`, as its outermost wrapper presents them.

    Raises:
        SpecError: a declaration cannot be used.
    """
    roles: dict[str, Any] = {}
    readers = {"observation": paired_spec, "action": paired_spec, "reward": _reward, "info": _info}
    for role, read in readers.items():
        try:
            roles[role] = read(env, role)
        except SpecError as error:
            raise unusable(role, str(error)) from None
    rooted = isinstance(env.unwrapped, DeclaringEnv) and env.unwrapped._rooted
    return Description(**roles, rooted=rooted, render_mode=env.render_mode, metadata=dict(env.metadata or {}))


def unusable(key: str, reason: str) -> SpecError:
    """Return the error for what an env declares about `key`."""
    problem = Problem(key, "a usable spec or Gymnasium space", reason, "spec")
    return SpecError(f"What the env declares as its {key!r} cannot be used. {reason}", [problem])


def _layers(env: Any) -> Iterator[Any]:
    """Yield `env` and the envs inside it, outermost first, down to the first that declares specs."""
    yield env
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, DeclaringEnv):
        env = env.env
        yield env


def declared_spec(layer: Any, name: str) -> Spec | None:
    """Return the layer's attribute as a spec. Other libraries use the same names for other things."""
    value = getattr(layer, name, None)
    is_ours = isinstance(layer, DeclaringEnv) or isinstance(value, Spec | gymnasium.Space | dict | tuple)
    return as_spec(value) if is_ours and value is not None else None


def _has_own_space(layer: Any, name: str) -> bool:
    """Whether a layer's space may be more than what follows from its spec, or from the env inside it."""
    attribute = getattr(type(layer), name, None)
    if isinstance(attribute, _PairedAttribute):
        return name in vars(layer)
    return attribute is not getattr(gymnasium.Wrapper, name) or getattr(layer, f"_{name}", None) is not None


def paired_spec(env: Any, role: str) -> Spec:
    """Return the spec of the env's "observation" or "action", from whichever of a spec and a space holds."""
    # A space is not built from a spec, since a Box takes memory for each element and a spec does not.
    has_space = any(_has_own_space(layer, f"{role}_space") for layer in _layers(env))
    space = getattr(env, f"{role}_space", None) if has_space else None
    outer = None if space is None else from_gymnasium(space)
    declared = (declared_spec(layer, f"{role}_spec") for layer in _layers(env))
    inner = next((spec for spec in declared if spec is not None), None)
    # A spec says more than its space does, but holds only while no wrapper has changed that space.
    if inner is not None and (outer in (None, inner) or outer == from_gymnasium(to_gymnasium(inner))):
        return inner
    return Undeclared(role) if outer is None else outer


def _reward(env: Any, role: str) -> Spec:
    bounds_hold = True
    for layer in _layers(env):
        for name in (f"{role}_spec", f"{role}_space"):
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
    if isinstance(spec, Composite | specs.NonTensor) or len(spec.shape) > 1 or 0 in spec.shape:
        raise SpecError(f"A reward is a number or a vector, but its spec is {spec!r}.")
    if keep_bounds and isinstance(spec, Ranged):
        return specs.Bounded(spec.low, spec.high, spec.shape or (1,))
    return Unbounded(spec.shape or (1,))


def _info(env: Any, role: str) -> Composite:
    info = Composite()
    for layer in reversed(list(_layers(env))):
        declared = declared_spec(layer, f"{role}_spec")
        if not isinstance(declared, Mapping | None):
            raise SpecError(f"`info_spec` maps names to specs, but is {declared!r}.")
        info.update(declared or {})
    return info
