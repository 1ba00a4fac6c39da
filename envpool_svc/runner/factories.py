"""Calls users' factories."""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from envpool_svc.process import registry
from envpool_svc.process.captures import NO_ENV
from envpool_svc.process.script import World
from envpool_svc.protocol.messages import Recipe

if TYPE_CHECKING:
    from envpool_svc.process.copies import Copies

_building = threading.local()  # `env` is the env that this thread has last begun to build.


class Factories:
    """Makes env `i` from its factory and keyword arguments.

    Args:
        load, kwargs: return the factory and the arguments that have a number, anew for each env.
        choices: those two numbers for each env.

    Attributes:
        unpickle_for: takes an env, a function that unpickles, and what the script has sent to that env.
    """

    def __init__(
        self,
        load: Callable[[int], Callable[..., object]],
        kwargs: Callable[[int], dict[str, Any]],
        choices: Mapping[int, tuple[int, int]],
        batched: bool = False,
        world: World | None = None,
    ) -> None:
        self.load, self.batched = load, batched
        self.unpickle_for: Callable[[int, Callable[[bytes], Any], bytes], Any] | None = None
        self._kwargs, self._choices, self._world = kwargs, choices, world
        self._finish: Callable[[int, object], object] = lambda env, made: made

    @classmethod
    def from_recipe(cls, recipe: Recipe, world: World) -> Factories:
        """Return factories of which each env unpickles its own copy, with all that it captures."""

        def load(sealed: Any) -> Any:
            return world.unpacker.load(sealed, getattr(_building, "env", NO_ENV))

        def load_registration(sealed: Any) -> Any:
            loaded = vars(_building).setdefault("registrations", {})
            return loaded.get(id(sealed)) or loaded.setdefault(id(sealed), load(sealed))

        registry.install(recipe.registrations, load_registration)
        factory, kwargs = lambda at: load(recipe.factories[at]), lambda at: load(recipe.kwargs[at])
        return cls(factory, kwargs, recipe.choices, recipe.batched, world)

    @classmethod
    def from_copies(cls, copies: Copies, batched: bool) -> Factories:
        """Return the factories of a pool without workers."""
        by_env = copies.by_env
        made = cls(
            lambda env: by_env[env][0],
            lambda env: by_env[env][1],
            {env: (env, env) for env in by_env},
            batched,
        )
        made.unpickle_for = copies.unpickle_for
        return made

    def finished_by(self, finish: Callable[[int, object], object]) -> Factories:
        """Return factories that give `finish(env_index, made)` in the place of what these make."""
        finished = copy.copy(self)
        finished._finish = lambda env, made: finish(env, self._finish(env, made))
        return finished

    def bind(self, env: int) -> Callable[[], object]:
        """Return the call that makes this env. Its `arguments` are the factory and its keyword arguments."""
        if self._world:
            _building.env, _building.registrations = env, {}
        factory_index, kwargs_index = self._choices[env]
        kwargs, factory = self._kwargs(kwargs_index), self.load(factory_index)
        if wants_index(factory):
            kwargs = {"env_index": env, **kwargs}

        require_fit(factory, kwargs, self.batched)

        def make() -> object:
            try:
                return self._finish(env, factory(**kwargs))
            finally:
                if self._world:
                    self._world.carrier.check()

        vars(make)["arguments"] = factory, kwargs
        return make


def require_fit(factory: Callable[..., object], kwargs: dict[str, Any], batched: bool) -> None:
    """Raise TypeError if the factory's parameters show that `batched` is set wrongly."""
    try:
        parameters = inspect.signature(factory).parameters
    except ValueError:
        return
    count = parameters.get("num_envs")
    if batched and not count and not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        raise TypeError(
            "With batched=True (--batched for the command) the factory is called with `num_envs`, but it has "
            "no such parameter. Add it and return a batched env, or leave that flag out for single envs."
        )
    if count and count.default is count.empty and "num_envs" not in kwargs:
        raise TypeError("The factory needs `num_envs`. For a batched env, pass batched=True (--batched).")


def wants_index(factory: Callable[..., object]) -> bool:
    """Whether the factory is to be called with `env_index`."""
    if "env_index" in getattr(factory, "keywords", ()):
        return False
    # Classes written in C may have no signature.
    with contextlib.suppress(ValueError):
        return "env_index" in inspect.signature(factory).parameters
    return False
