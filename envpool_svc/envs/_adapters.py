"""The base of adapters, and those for dm_env and for any object with `reset` and `step`."""

from __future__ import annotations

import random
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from envpool_svc.envs._describe import DeclaringEnv, unusable
from envpool_svc.envs._external_child import takes_keyword
from envpool_svc.envs.layers import layers
from envpool_svc.errors import SpecError
from envpool_svc.specs import Bounded, Categorical, Composite, NonTensor, Spec, Unbounded
from envpool_svc.specs.internal import as_spec

_GENERATORS = (np.random.RandomState, np.random.Generator, random.Random)
_MAX_DEPTH = 3


class InnerAttributes:
    """Gymnasium's access to attributes, for an adapter. It reaches the env inside through any wrappers."""

    def layers(self) -> Iterable[Any]:
        raise NotImplementedError

    def has_wrapper_attr(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in (*self.layers(), self))

    def get_wrapper_attr(self, name: str) -> Any:
        searched = (*self.layers(), self)
        return getattr(next((layer for layer in searched if hasattr(layer, name)), searched[0]), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        inner = list(self.layers())
        # Some libraries' wrappers forward reads but not writes, so the owner is the layer that stores it.
        owners = [layer for layer in inner if name in object.__dir__(layer)]
        if owners or force:
            setattr((owners or inner)[0], name, value)
        return bool(owners) or force


class Adapter(InnerAttributes, DeclaringEnv):
    """A Gymnasium env round `inner`, which is not one."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.render_mode = getattr(inner, "render_mode", None)
        metadata = getattr(inner, "metadata", None)
        self.metadata = metadata if metadata and isinstance(metadata, dict) else {"render_modes": []}

    def reseed(self, seed: int) -> None:
        """Seed `inner`, if its library does that apart from a reset."""

    def render(self) -> Any:
        return self._inner.render()

    def close(self) -> Any:
        # The result is passed on, since that of an `async def close` has yet to be awaited.
        return self._inner.close() if hasattr(self._inner, "close") else None

    def layers(self) -> Iterable[Any]:
        return layers(self._inner)

    def _current_specs(self) -> dict[str, Spec]:
        """Return what `inner` declares at this moment, by the names that a message gives them."""
        fresh = type(self)(self._inner)  # An adapter reads the declarations only when it is made.
        return {"observation space": fresh.observation_spec, "action space": fresh.action_spec}

    def __str__(self) -> str:
        return f"<{type(self._inner).__name__} instance>"


class DuckEnv(Adapter):
    """Gives `inner`, which has `reset` and `step`, the rest of a Gymnasium env's methods."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        for role in ("observation", "action", "reward", "info"):
            names = (f"{role}_spec", f"{role}_space") if role != "info" else ("info_spec",)
            values = [value for name in names if (value := getattr(inner, name, None)) is not None]
            try:
                # A method of that name is another library's, and counts only where there is nothing else.
                setattr(self, names[0], as_spec(min(values, key=callable)) if values else None)
            except SpecError as error:
                remedy = "An env of another library needs a converter to Gymnasium, such as Shimmy."
                raise unusable(role, f"{error} {remedy}") from None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        # Only what was given, so that an env with no use for options need not take them.
        given: dict[str, Any] = {} if seed is None else {"seed": seed}
        if options is not None:
            resets = [layer.reset for layer in layers(self._inner)]
            # An env in the style of GEM takes each option as a keyword.
            given |= options if takes_keyword(resets, "options") is False else {"options": options}
        return self._inner.reset(**given)

    def step(self, action: Any) -> Any:
        return self._inner.step(action)


class DmEnv(Adapter):
    """The adapter for dm_env. Shimmy's does not serve, since it takes only dm_control's envs.

    A last step is terminated if its discount is 0, and otherwise truncated. `info` has the discount.
    """

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self._action = inner.action_spec()
        self.observation_spec = _spec("observation", inner.observation_spec())
        self.action_spec = _spec("action", self._action)
        self.reward_spec = _spec("reward", inner.reward_spec())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if options:
            raise TypeError(f"A dm_env's reset takes no options, but was given {list(options)}.")
        if seed is not None:
            self._seed(seed)
        return self._inner.reset().observation, {}

    def step(self, action: Any) -> Any:
        result = self._inner.step(_like(self._action, action))
        truncated = bool(result.last() and np.any(result.discount))
        terminated = result.last() and not truncated
        return result.observation, result.reward, terminated, truncated, {"discount": result.discount}

    def _seed(self, seed: int) -> None:
        """Seed the env through its `seed` method, or else each generator that it holds. dm_env has no way."""
        for layer in layers(self._inner):
            if callable(getattr(type(layer), "seed", None)):
                layer.seed(seed)
                return
        for index, generator in enumerate(_generators(layers(self._inner))):
            # The first gets the seed itself, so that a dm_control env gives the run that it is known for.
            derived = int(np.random.SeedSequence([seed, index]).generate_state(1)[0])
            own = derived if index else seed % 2**32
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state  # type: ignore[abstract]
            else:
                generator.seed(own)


def _generators(objects: list[Any]) -> list[Any]:
    """Return the random generators that `objects` hold, nearest first, apart from the global ones."""
    found: list[Any] = []
    seen = {id(getattr(draw, "__self__", None)) for draw in (random.random, np.random.random)}
    for _ in range(_MAX_DEPTH):
        held: list[Any] = []
        for each in objects:
            parts = each if isinstance(each, dict | list | tuple) else getattr(each, "__dict__", ())
            held += parts.values() if isinstance(parts, dict) else parts
        objects = [each for each in {id(each): each for each in held}.values() if id(each) not in seen]
        objects = [each for each in objects if not isinstance(each, type | types.ModuleType)]
        seen.update(map(id, objects))
        found += [each for each in objects if isinstance(each, _GENERATORS)]
    return found


def _spec(key: str, spec: Any) -> Spec:
    from dm_env import specs

    match spec:
        case specs.DiscreteArray():
            return Categorical(int(spec.num_values), dtype=spec.dtype)
        case specs.BoundedArray():
            return Bounded(spec.minimum, spec.maximum, spec.shape, spec.dtype)
        case specs.Array():
            return Unbounded(spec.shape, spec.dtype) if spec.dtype.kind in "biuf" else NonTensor()
        case Mapping():
            return Composite({name: _spec(f"{key}/{name}", part) for name, part in spec.items()})
        case tuple() | list():
            return Composite([_spec(f"{key}/{index}", part) for index, part in enumerate(spec)])
    raise unusable(key, f"It must be made of dm_env.specs.Array, but is {spec!r}.")


def _like(spec: Any, action: Any) -> Any:
    """Return `action` in the containers of `spec`, which may be lists and named tuples."""
    if isinstance(spec, Mapping):
        return {name: _like(part, action[name]) for name, part in spec.items()}
    if isinstance(spec, tuple | list):
        return getattr(spec, "_make", type(spec))(map(_like, spec, action))
    return action
