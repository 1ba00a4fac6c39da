"""Calls users' factories."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

from envpool_svc.process import registry
from envpool_svc.process.copies import Copies
from envpool_svc.process.script import World
from envpool_svc.protocol.messages import Recipe
from envpool_svc.runner import generators


@dataclasses.dataclass(frozen=True)
class Factories:
    """Makes each env from its factory and keyword arguments.

    Attributes:
        load: returns an env's own copies of those two.
        check: is called after each factory, and raises if the env lacks something of the script's.
        unpickle_for: is given if what the script sends to an env must be unpickled through it.
    """

    load: Callable[[int], Sequence[Any]]
    batched: bool = False
    check: Callable[[], None] = lambda: None
    unpickle_for: Callable[[int, Callable[[bytes], Any], bytes], Any] | None = None
    finish: Callable[[int, object], object] = lambda env, made: made

    @classmethod
    def from_recipe(cls, recipe: Recipe, world: World) -> Factories:
        """Return factories of which each env unpickles its own copy, with all that it captures."""
        unpacker = world.unpacker

        def load(env: int) -> list[Any]:
            factory, kwargs = recipe.choices[env]
            return unpacker.begin(env, [recipe.factories[factory], recipe.kwargs[kwargs]])

        def load_registration(sealed: Any) -> Any:
            return unpacker.load(sealed, unpacker.scopes.get(generators.current().env, {}))

        registry.install(recipe.registrations, load_registration)
        return cls(load, recipe.batched, world.carrier.check, unpacker.unpickle_for)

    @classmethod
    def in_process(
        cls,
        copy: Callable[[], Copies],
        choices: dict[int, list[int]],
        batched: bool,
        building: contextlib.ExitStack,
    ) -> Factories:
        """Return factories for `num_workers=0`. `choices` has the places of each env's two Captures."""
        thread = threading.local()  # It has the Scope of the env that this thread has last begun to build.

        def load(env: int) -> list[Any]:
            values = copy().begin(env, [copy().pickles[at] for at in choices[env]])
            thread.scope = copy().scopes[env]
            return values

        def load_registration(env_id: str) -> Any:
            if hasattr(thread, "scope") and env_id in copy().specs:
                return copy().load(copy().specs[env_id], thread.scope)

        if len(choices) > 1 and registry.own():
            building.enter_context(registry.replaced_by(load_registration))
        return cls(load, batched, unpickle_for=lambda *call: copy().unpickle_for(*call))

    def finished_by(self, finish: Callable[[int, object], object]) -> Factories:
        """Return factories that give `finish(env_index, made)` in the place of what these make."""
        return dataclasses.replace(self, finish=lambda env, made: finish(env, self.finish(env, made)))

    def bind(self, env: int) -> Callable[[], object]:
        """Return the call that makes this env. Its `arguments` are the factory and its keyword arguments."""
        factory, kwargs = self.load(env)
        if wants_index(factory):
            kwargs = {"env_index": env, **kwargs}
        require_fit(factory, kwargs, self.batched)

        def make() -> object:
            try:
                return self.finish(env, factory(**kwargs))
            finally:
                self.check()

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
