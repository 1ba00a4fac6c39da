"""Calls users' factories."""

from __future__ import annotations

import contextlib
import copy
import inspect
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from envpool_svc.process import registry as _registry
from envpool_svc.process.script import World
from envpool_svc.protocol.messages import Recipe


class Factories:
    """Makes env `i` from its factory and keyword arguments."""

    def __init__(
        self,
        load: Callable[[int], Callable[..., object]],
        kwargs: Callable[[int], dict[str, Any]],
        choices: Mapping[int, tuple[int, int]],
        building: Callable[[Any], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
        batched: bool = False,
    ) -> None:
        self.batched = batched
        self._load = load
        self._kwargs = kwargs
        self._choices = choices
        self._building = building
        self._finish: Callable[[int, object], object] = lambda env, made: made
        self._loaded: dict[int, Callable[..., object]] = {}

    @classmethod
    def from_recipe(cls, recipe: Recipe, world: World) -> Factories:
        """Each env unpickles its own arguments, so that envs of one worker share no mutable value."""
        _registry.install(recipe.registrations)
        return cls(
            lambda index: pickle.loads(recipe.factories[index]),
            lambda index: pickle.loads(recipe.kwargs[index]),
            recipe.choices,
            world.building,
            recipe.batched,
        )

    def finished_by(self, finish: Callable[[int, object], object]) -> Factories:
        """Return factories that give `finish(env_index, made)` in the place of what these make."""
        finished = copy.copy(self)
        finished._finish = lambda env, made: finish(env, self._finish(env, made))
        return finished

    def load(self, index: int) -> Callable[..., object]:
        """Return a factory, importing what it refers to on first use."""
        if index not in self._loaded:
            self._loaded[index] = self._load(index)
        return self._loaded[index]

    def bind(self, env: int) -> Callable[[], object]:
        """Return the call that makes this env."""
        factory_index, kwargs_index = self._choices[env]
        factory, kwargs = self.load(factory_index), self._kwargs(kwargs_index)
        if _wants_index(factory):
            kwargs = {"env_index": env, **kwargs}

        require_fit(factory, kwargs, self.batched)

        def make() -> object:
            with self._building(factory):
                return self._finish(env, factory(**kwargs))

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


def _wants_index(factory: Callable[..., object]) -> bool:
    if "env_index" in getattr(factory, "keywords", ()):
        return False
    # Classes written in C may have no signature.
    with contextlib.suppress(ValueError):
        return "env_index" in inspect.signature(factory).parameters
    return False
