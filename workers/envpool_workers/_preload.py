"""Imports, in the fork server, what the factories will need, so that workers share those pages."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import types
from collections.abc import Iterator

import gymnasium

from envpool_svc.process.script import World
from envpool_svc.protocol.messages import Recipe
from envpool_svc.runner.factories import Factories

_GYMNASIUM_ID = re.compile(r"(?:(?P<module>[\w.]+):)?(?P<id>[\w./-]+-v\d+)")
_SEARCH_DEPTH = 4


def preload(recipe: Recipe, world: World) -> Factories:
    """Load the factories, `worker_imports`, and the modules behind the Gymnasium ids that they mention.

    Nothing is called and no failure is reported. A worker meets the same failure again, and then it
    belongs to an env.
    """
    factories = Factories.from_recipe(recipe, world)
    for module in recipe.imports:
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(module)
    # `worker_init` may set what an import reads, such as an environment variable, so it must come first.
    if recipe.worker_init:
        return factories
    names: set[str] = set()
    for index in range(len(recipe.factories)):
        with contextlib.suppress(Exception, SystemExit):
            names.update(_strings(factories.load(index), _SEARCH_DEPTH))
    if "environ" in names:  # So may the factory, before it makes the env of an id.
        return factories
    for match in filter(None, map(_GYMNASIUM_ID.fullmatch, sorted(names))):
        with contextlib.suppress(Exception, SystemExit):
            if match["module"]:
                importlib.import_module(match["module"])
            entry_point = gymnasium.registry[match["id"]].entry_point
            if isinstance(entry_point, str):
                importlib.import_module(entry_point.partition(":")[0])
    return factories


def _strings(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth:
        for part in _parts(value):
            yield from _strings(part, depth - 1)


def _parts(value: object) -> list[object]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        return [
            *value.__code__.co_names,
            *value.__code__.co_consts,
            *(value.__defaults__ or ()),
            *enclosed,
            *named,
        ]
    return []
