"""How an env declares its specs, and how they are read through its wrappers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import (
    Binary,
    Bounded,
    Composite,
    NonTensor,
    Spec,
    Unbounded,
    from_gymnasium,
    to_gymnasium,
)
from envpool_svc.specs.internal import (
    SCALAR_REWARD,
    Description,
    Ranged,
    Shape,
    Undeclared,
    as_spec,
    spec_text,
)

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


class Mask(Binary):
    """Says which agents of a group are there. Transforms pass it over unless it is named."""

    def __init__(self, agents: int) -> None:
        super().__init__((agents,), np.bool_)


class OneHot(Binary):
    """TorchRL's way to encode choices: the last dimension is blocks of `sizes`, with a single 1 in each."""

    def __init__(self, sizes: Sequence[int], shape: Shape, dtype: Any) -> None:
        super().__init__(shape, dtype)
        self.sizes = tuple(sizes)

    def _rand(self, lead: Shape, rng: np.random.Generator) -> Any:
        shape = (*lead, *self._shape[:-1], 1)
        blocks = [np.arange(size) == rng.integers(size, size=shape) for size in self.sizes]
        return np.concatenate(blocks, -1).astype(self._dtype)


class _SpecAttribute:
    """A spec attribute that also takes a space or a dict, and is None until it is set."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        return self if env is None else vars(env).get(self.name)

    def __set__(self, env: Any, value: Any) -> None:
        vars(env)[self.name] = None if value is None else as_spec(value)


class _InfoAttribute(_SpecAttribute):
    """The info spec, which starts empty so that keys can be added to it."""

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        if env is not None and vars(env).get(self.name) is None:
            vars(env)[self.name] = Composite()
        return super().__get__(env, owner)


class _PairedAttribute(_SpecAttribute):
    """A spec or its space. The one of the two that was set last holds, and the other is derived from it."""

    def __init__(self, twin: str) -> None:
        self.twin = twin

    def __set__(self, env: Any, value: Any) -> None:
        vars(env).pop(self.twin, None)
        if self.name.endswith("_spec"):
            super().__set__(env, value)
        else:
            vars(env)[self.name] = value
        # A value that the class gave the twin cannot follow this one, so the instance gets its own.
        if value is not None and not hasattr(getattr(type(env), self.twin), "__get__"):
            spec = as_spec(value)
            vars(env)[self.twin] = spec if self.twin.endswith("_spec") else to_gymnasium(spec)

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        own = super().__get__(env, owner)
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

    observation_spec: Any = _PairedAttribute("observation_space")
    action_spec: Any = _PairedAttribute("action_space")
    observation_space: Any = _PairedAttribute("observation_spec")
    action_space: Any = _PairedAttribute("action_spec")
    reward_spec: Any = _SpecAttribute()
    info_spec: Any = _InfoAttribute()

    def _current_specs(self) -> dict[str, Spec]:
        """Return what the env declares at this moment, by the names that a message gives them."""
        specs = {"observation space": self.observation_spec, "action space": self.action_spec}
        return {name: as_spec(spec) for name, spec in specs.items() if spec is not None}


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
    """Yield `env` and the envs inside it, outermost first, down to the first that declares specs."""
    yield env
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, DeclaringEnv):
        env = env.env
        yield env


def declared_spec(layer: Any, name: str) -> Spec | None:
    """Return the layer's attribute as a spec. Other libraries use the same names for other things."""
    value = getattr(layer, name, None)
    return as_spec(value) if isinstance(value, Spec | gymnasium.Space | dict | tuple) else None


def _has_own_space(layer: Any, name: str) -> bool:
    """Whether a layer's space may be more than what follows from its spec, or from the env inside it."""
    attribute = getattr(type(layer), name, None)
    if isinstance(attribute, _PairedAttribute):
        return name in vars(layer)
    return attribute is not getattr(gymnasium.Wrapper, name) or getattr(layer, f"_{name}", None) is not None


def _role_spec(env: Env, role: str) -> Spec:
    try:
        # A space is not built from a spec, since a Box takes memory for each element and a spec does not.
        has_space = any(_has_own_space(layer, f"{role}_space") for layer in _layers(env))
        space = getattr(env, f"{role}_space", None) if has_space else None
        outer = None if space is None else from_gymnasium(space)
        declared = (declared_spec(layer, f"{role}_spec") for layer in _layers(env))
        inner = next((spec for spec in declared if spec is not None), None)
    except SpecError as error:
        problem = Problem(role, "a usable spec or Gymnasium space", str(error), "spec")
        raise SpecError(f"The env's {role} space cannot be used. {error}", [problem]) from None
    # A spec says more than its space does, but holds only while no wrapper has changed that space.
    if inner is not None and (outer in (None, inner) or outer == from_gymnasium(to_gymnasium(inner))):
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
