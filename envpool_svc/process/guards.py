"""Keeps envs from drawing the same values from their copies of one random generator, iterator or counter."""

from __future__ import annotations

import copy
import functools
import io
import itertools
import logging
import pickle
import random
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from envpool_svc.objects.code import is_a, is_users, names_in, variables_in
from envpool_svc.objects.parts import CONTAINERS, SCALARS, Reached, parts_of, walk, with_parts
from envpool_svc.objects.pickler import global_generators, stand_in_for

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_RESEEDING = {"seed", "manual_seed", "spawn", "bit_generator"}
_ALIKE = (
    "Every env gets a copy of {} in the same state, so all would draw the same values from it. Use the env's "
    "np_random, or give the factory an env_index parameter and create it there."
)
_MAX_SEARCHED = 100_000  # The objects in the modules of one import.
_seeded: weakref.WeakValueDictionary[int, random.Random] = weakref.WeakValueDictionary()  # By id.


def is_generator(value: object) -> bool:
    """Whether `value` is a random generator or an iterator, so that its copies would yield the same."""
    kind = type(value)
    if issubclass(kind, (random.SystemRandom, io.IOBase, itertools.repeat)):
        return False
    return issubclass(kind, GENERATORS) or hasattr(kind, "__next__") or _is_torchs(value)


def _is_torchs(value: object) -> bool:
    return is_a(value, "torch", "Generator") and id(value) not in global_generators()


def shared_generators(holders: Iterable[tuple[int, Collection[Any]]], can_choose: bool) -> set[int]:
    """Return the ids of the generators that several envs get copies of.

    Args:
        holders: for each value, the number of envs that get it, and the generators in it.
        can_choose: whether envs can be told apart, so that each may pick its own generator from a list.
    """
    copies: Counter[int] = Counter()
    for num_envs, generators in holders:
        kinds = Counter(map(type, generators))
        for generator in generators:
            if not (can_choose and kinds[type(generator)] >= max(num_envs, 2)):
                copies[id(generator)] += num_envs
    return {identity for identity, count in copies.items() if count > 1}


def refuse_plain_draws(what: str, value: Any, shared: set[int], is_called_alike: bool) -> None:
    """Raise TypeError if the code of `value` has a shared generator, or a counter, in a variable.

    A generator that lies deeper may never be drawn from, so `guard` covers those.

    Args:
        is_called_alike: whether `value` is a factory that several envs call, without `env_index`.
    """
    for holder, name, part in variables_in(value):
        code = holder.__code__ if isinstance(holder, FunctionType) else None
        names, assigned = (code.co_names, names_in(code).assigned) if code else ((), {})
        held = getattr(part, "__self__", part) if callable(part) else part
        is_drawn = id(held) in shared and _RESEEDING.isdisjoint(names) and name not in assigned
        is_spawned = "spawn" in names and isinstance(part, np.random.SeedSequence | np.random.Generator)
        is_counter = type(part) is int and assigned.get(name)
        if is_drawn or (is_called_alike and holder is value and (is_spawned or is_counter)):
            kind = "the counter" if is_counter else f"a {type(held).__name__}"
            raise TypeError(f"{what} holds {f'{kind} {name}'.strip()}. {_ALIKE.format('it')}")


def guard_modules(modules: list[ModuleType], num_envs: int, can_choose: bool) -> list[Any]:
    """Guard the seeded generators in modules that a worker has imported, and return the unseeded ones."""
    roots = [(module.__name__, module) for module in modules]
    data_in = functools.partial(_data_in, modules)
    found = list(itertools.islice(walk(roots, data_in), _MAX_SEARCHED))
    generators = [each for each in found if type(each.value) in GENERATORS or _is_torchs(each.value)]
    by_variable: dict[int, list[Any]] = defaultdict(list)
    for each in generators:
        if is_seeded(each.value):
            by_variable[id(_variable_of(each))].append(each.value)
    shared = shared_generators([(num_envs, held) for held in by_variable.values()], can_choose)
    guarded = [each for each in generators if id(each.value) in shared]
    if replacements := {id(each.value): guard(each.value, each.expression()) for each in guarded}:
        # A tuple that holds a generator is replaced in turn. The second round finds its other holders.
        for holder, _, _ in 2 * found[::-1]:
            changes = {
                key: replacements[id(part)] for key, part in data_in(holder) if id(part) in replacements
            }
            if changes and (new := with_parts(holder, parts_of(holder) | changes)) is not holder:
                replacements.setdefault(id(holder), new)
    return [each.value for each in generators if not is_seeded(each.value)]


def _variable_of(part: Reached) -> Reached:
    """Return the variable of a module through which a part has been reached."""
    return _variable_of(part.holder) if part.holder and part.holder.holder else part


def _data_in(modules: list[ModuleType], value: Any) -> list[tuple[Any, Any]]:
    """Return the parts of an object in which one of these modules may keep a generator."""
    kind = type(value)
    if issubclass(kind, type | FunctionType):
        is_entered = is_users(getattr(value, "__module__", ""))
    elif issubclass(kind, ModuleType):
        is_entered = value in modules
    else:
        is_long = kind in CONTAINERS and len(value) > _MAX_SEARCHED
        is_entered = not (is_long or issubclass(kind, (*GENERATORS, logging.Logger)))
    parts = parts_of(value) if is_entered else {}
    return [(key, part) for key, part in parts.items() if type(part) not in SCALARS and key != "__builtins__"]


def is_seeded(generator: Any) -> bool:
    """Whether a generator is known to have been given a seed. Torch gives each new one the same seed."""
    if _is_torchs(generator):
        return True
    if isinstance(generator, random.Random):
        return id(generator) in _seeded
    entropy = getattr(generator._bit_generator.seed_seq, "entropy", None)
    return not (isinstance(entropy, int) and entropy >= 1 << 96)


def note_seeds() -> None:
    """In a worker, have each `random.Random` note whether it has a seed, which its state does not show."""
    seed = random.Random.seed

    @functools.wraps(seed)
    def noted(self: Any, a: Any = None, version: int = 2) -> None:
        _seeded.pop(id(self), None) if a is None else _seeded.setdefault(id(self), self)
        seed(self, a, version)

    random.Random.seed = noted  # type: ignore[method-assign]


def reseed(generator: Any) -> Any:
    """Give one of GENERATORS entropy from the operating system, and return it."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)().state
    else:
        generator.seed()
    return generator


def can_guard(generator: Any) -> bool:
    """Whether `reduce_guarded` takes this generator or iterator. It takes one that is guarded already."""
    kind = type(generator)
    return (
        kind in GENERATORS or kind.__module__ in ("builtins", "itertools", __name__) or _is_torchs(generator)
    )


def reduce_guarded(generator: Any) -> tuple[Any, ...]:
    """Return the reduction of a captured generator whose copies must not make envs alike."""
    if type(generator) in GENERATORS[:2] and not is_seeded(generator):
        # Nobody chose its values, so each env may as well have others.
        return reseed, (stand_in_for(generator),)
    name = f"a {type(generator).__name__} that the factory or its arguments hold"
    return guard, (stand_in_for(generator), name)


def guard(generator: Any, name: str) -> Any:
    """Return a copy of a generator or iterator whose draws raise TypeError, until it is seeded."""
    if type(generator) not in GENERATORS:
        return _SameForEveryEnv(generator, name)
    kind: Any = type(generator)
    guarded = _guarded_class(kind)(getattr(generator, "_bit_generator", 0))
    if isinstance(generator, random.Random):
        guarded.setstate(generator.getstate())
    guarded._name, guarded._common_state = name, pickle.dumps(guarded)
    return guarded


@functools.cache
def _guarded_class(kind: Any) -> Any:
    class Guarded(kind):
        _name = ""
        _common_state: bytes | None = None  # What every env's copy begins with, until this one is seeded.

        def __deepcopy__(self, memo: object) -> Any:
            plain = pickle.loads(state := pickle.dumps(self))
            return guard(plain, self._name) if state == self._common_state else plain

        def __reduce__(self) -> Any:
            make, *rest = super().__reduce__()
            return kind if make is Guarded else make, *rest

    def checked(name: str) -> Any:
        def method(self: Guarded, *args: Any, **kwargs: Any) -> Any:
            if self._common_state and name != "seed" and self._common_state == pickle.dumps(self):
                raise TypeError(_ALIKE.format(self._name))
            self._common_state = None
            return getattr(kind, name)(self, *args, **kwargs)

        return method

    for name in dir(kind):
        if not re.search("^_|state|spawn|bit_generator|VERSION", name):
            setattr(Guarded, name, checked(name))
    return Guarded


class _SameForEveryEnv:
    """Stands in for an iterator, or for a `torch.Generator`, whose subclass would not notice a draw.

    An older torch does not call `__torch_function__` for a generator, and its own TypeError names this class.
    """

    def __init__(self, source: Any, name: str) -> None:
        self._source, self._name = source, name

    def __getattr__(self, name: str) -> Any:
        if name in ("manual_seed", "seed", "set_state"):
            self._name = ""
        return getattr(self._source, name)

    def __iter__(self) -> _SameForEveryEnv:
        return self

    def __next__(self) -> NoReturn:
        raise TypeError(_ALIKE.format(self._name))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (guarded := kwargs["generator"])._name:
            raise TypeError(_ALIKE.format(guarded._name))
        return function(*args, **kwargs | {"generator": guarded._source})

    def __deepcopy__(self, memo: object) -> _SameForEveryEnv:
        return _SameForEveryEnv(copy.deepcopy(self._source), self._name)

    def __reduce__(self) -> Any:
        return self._source.__reduce__()
