"""What an env was like when it was built. A snapshot needs that to tell its state from its arguments.

A value that has not changed since the env was built came from the factory's arguments, and a pool that loads
the state keeps its own. The exception is a factory that draws random numbers, as one that makes a maze does,
or that lists a set of strings, which each process orders in its own way.
The user's module and class variables are watched too, since an env may keep state in those.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import random
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.envs.layers import layers_with_state
from envpool_svc.envs.snapshots._attributes import Path, outline, saves_itself
from envpool_svc.envs.snapshots._pickling import dumps
from envpool_svc.errors import EnvPoolError
from envpool_svc.objects.code import codes_in, is_module_namespace, is_users
from envpool_svc.objects.parts import MISSING, SCALARS, get_part
from envpool_svc.objects.summaries import crc, deep_checksum, is_reordered

Name = tuple[str, str]
"""The label of a module, class or closure, and the name of a variable in it."""

_MAX_WATCHED_BYTES = 8 << 20
_MAX_COPIED_BYTES = 64 << 10
_PORTS = range(1024, 65536)
_by_env: dict[int, Origin] = {}
_draws: list[list[int]] = []  # For each factory that is running, the sizes of the system's random draws.
_urandom = os.urandom


class Original(NamedTuple):
    """A variable's first value: its checksum, and a pickle of it if it is small."""

    checksum: object
    data: bytes | None


class Namespaces:
    """The user's modules, classes and closures whose variables some code can reach.

    Attributes:
        holders: by label, each namespace, and the names that the code uses in it. None stands for all.
        definitions: the classes, and the functions as pairs of code and globals, that the code can reach.
        originals: each variable's value when the envs had been built.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.holders: dict[str, tuple[Any, set[str] | None]] = {}
        self.definitions: list[Any] = []
        self.originals: dict[Name, Original] = {}
        seen, queue = set(), list(roots)
        for value in queue:
            if id(value) not in seen and type(value) not in SCALARS:
                seen.add(id(value))
                queue += self._visit(value)

    def variables(self) -> dict[Name, Any]:
        """Return the present value of each variable that holds data."""
        found = {}
        for label, (holder, names) in self.holders.items():
            for name in sorted(vars(holder) if names is None else names):
                value = get_part(holder, name)
                if value is not MISSING and not name.startswith(("__", "_abc_")) and not _is_code(value):
                    found[label, name] = value
        return found

    def changed(self) -> list[Name]:
        """Return the variables that are not as they were when the envs had been built."""
        originals = self.originals
        now = {name: deep_checksum(value, _MAX_WATCHED_BYTES) for name, value in self.variables().items()}
        return [name for name in now if name not in originals or originals[name].checksum != now[name]]

    def watch(self, label: str, holder: Any, names: set[str] | None) -> None:
        """Add variables of a namespace."""
        while self.holders.setdefault(label, (holder, names and set()))[0] is not holder:
            label += "'"
        if (known := self.holders[label][1]) is not None:
            known.update(names or ())

    def _visit(self, value: Any) -> list[Any]:
        """Note the namespaces of a class or function, and return what it refers to."""
        if isinstance(value, type):
            self.definitions.append(value)
            if not is_users(value.__module__) or issubclass(value, enum.Enum):
                return list(value.__bases__)
            self.watch(f"{value.__module__}.{value.__qualname__}", value, None)
            return [*value.__bases__, *vars(value).values()]
        if isinstance(value, types.FunctionType):
            names = {name for name in value.__code__.co_freevars if name != "__class__"}
            if names and is_users(module := str(value.__globals__.get("__name__"))):
                self.watch(f"{module}.{value.__qualname__}", value, names)
            return [_CodeRoot(value.__code__, value.__globals__), *(get_part(value, name) for name in names)]
        if isinstance(value, _CodeRoot):
            self.definitions.append(value)
            return self._visit_globals(*value)
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, staticmethod | classmethod | types.MethodType):
            return [value.__func__]
        return [value.func, *value.args] if isinstance(value, functools.partial) else [type(value)]

    def _visit_globals(self, code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
        names = {name for each in codes_in(code) for name in each.co_names}
        namespaces, found = [namespace], []
        for each in namespaces:
            if is_users(module := str(each.get("__name__"))):
                self.watch(module, each, names)
                found += (values := [each[name] for name in sorted(names & each.keys())])
                modules = (vars(value) for value in values if isinstance(value, types.ModuleType))
                namespaces += [other for other in modules if not any(other is old for old in namespaces)]
        return found


class _CodeRoot(NamedTuple):
    """A function without its closure, which may hold the env."""

    code: types.CodeType
    namespace: dict[str, Any]


class Origin(NamedTuple):
    """One env as it was built. It holds no reference to the env.

    Attributes:
        summaries: by path, those of `outline`.
        is_random: whether the factory drew random numbers.
        arguments: returns, by the checksum of each of the factory's arguments, whether that is text or a
            port, which decides no step.
        factory: the classes and functions that the factory can reach.
    """

    env_index: int
    summaries: dict[Path, str]
    is_random: bool
    arguments: Callable[[], dict[int, bool]]
    namespaces: Namespaces
    factory: Callable[[], list[Any]]

    def sharers(self, name: Name) -> list[int]:
        """Return the envs of this process that use the same variable as this env."""
        holder, others = self.namespaces.holders[name[0]][0], list(_by_env.values())
        sharing = (each for each in others if each.namespaces.holders.get(name[0], [None])[0] is holder)
        return sorted({self.env_index, *(each.env_index for each in sharing)})


_UNKNOWN = Origin(0, {}, False, dict, Namespaces([]), list)


def origin_of(env: Any) -> Origin:
    """Return the origin of an env. All of an env that `Origins` did not build counts as state."""
    return _by_env.get(id(env), _UNKNOWN)


class Origins:
    """Builds the envs of one worker, and notes the origin of each."""

    def __init__(self) -> None:
        self._namespaces: dict[tuple[Any, ...], Namespaces] = {}
        self._unsettled: list[Namespaces] = []

    def build(
        self, index: int, make: Callable[[], Any], arguments: Any, generators: Callable[[], Any]
    ) -> Any:
        """Return `make()`.

        Args:
            arguments: the factory and its keyword arguments.
            generators: returns the state of the env's global random generators.
        """
        before = generators()
        with _noting_draws() as draws:
            env = make()
        has_drawn = bool(draws) or generators() != before
        # An env that cannot be looked into still runs, and all of it then counts as state.
        with contextlib.suppress(Exception):
            weakref.finalize(env, _by_env.pop, id(env), None)
            _by_env[id(env)] = self._origin(index, layers_with_state(env), has_drawn, *arguments)
        return env

    def _origin(self, index: int, layers: list[Any], has_drawn: bool, factory: Any, kwargs: Any) -> Origin:
        parts = list(outline(layers))
        # An unseeded `random.Random` gets its seed in C, unseen.
        is_random = has_drawn or any(type(value) is random.Random for _, value, _ in parts)
        arguments = functools.cache(lambda: _argument_checksums(factory, kwargs))
        if is_random:
            arguments()  # The env may go on to change them.
        return Origin(
            index,
            {path: summary for path, _, summary in parts},
            is_random,
            arguments,
            self._namespaces_of(layers, [value for _, value, _ in parts], factory),
            lambda: Namespaces([factory, *kwargs.values()]).definitions,
        )

    def settle(self) -> None:
        """Note the variables' values. It comes after the last factory, since each may have changed some."""
        originals: dict[int, Original] = {}
        while self._unsettled:
            namespaces = self._unsettled.pop()
            for name, value in namespaces.variables().items():
                original = originals.get(id(value)) or originals.setdefault(id(value), _original(value))
                namespaces.originals[name] = original

    def _namespaces_of(self, layers: list[Any], values: list[Any], factory: Any) -> Namespaces:
        values = [each for each in values if type(each) not in SCALARS]
        kinds = dict.fromkeys(map(type, [*(each for each in layers if not saves_itself(each)), *values]))
        roots: list[Any] = [kind for kind in kinds if is_users(kind.__module__)]
        for each in values:
            if isinstance(each, types.FunctionType) and is_users(each.__module__):
                roots.append(_CodeRoot(each.__code__, each.__globals__))
        key = tuple(
            (id(root.code), id(root.namespace)) if type(root) is _CodeRoot else root for root in roots
        )
        if key not in self._namespaces:
            self._unsettled.append(self._namespaces.setdefault(key, Namespaces(roots)))
        # The factory may have given the env an object from a module, which the env then shares.
        held = set(map(id, values))
        given = Namespaces([getattr(factory, "func", factory)] if not isinstance(factory, type) else [])
        for (label, name), value in given.variables().items():
            holder = given.holders[label][0]
            is_in_module = label != "__main__" and type(holder) is dict and is_module_namespace(holder)
            if is_in_module and id(value) in held and is_mutable(value):
                self._namespaces[key].watch(label, holder, {name})
        return self._namespaces[key]


def is_mutable(value: object) -> bool:
    """Whether it matters if an attribute is this very object, or a copy of it."""
    is_constant = isinstance(value, (tuple, frozenset, enum.Enum, np.generic, os.PathLike))
    return not (type(value) in SCALARS or is_constant or _is_code(value))


def own_arguments(
    origin: Origin, parts: dict[Path, Any], saved: dict[str, Any], is_clone: bool
) -> list[Path]:
    """Return the paths at which an env keeps its own value when it loads a snapshot.

    Args:
        parts: by path, the env's present value and its summary.
        saved: the snapshot's "origin". Its summaries are None where the value had changed.

    Raises:
        EnvPoolError: a value may come from an argument that differs, or from a random draw.
    """
    built, theirs = origin.summaries, saved["summaries"]
    arguments = origin.arguments() | saved["arguments"]
    other = origin.arguments().keys() ^ saved["arguments"].keys()
    is_random = (origin.is_random and saved["is_random"]) or any(
        is_reordered(own, theirs.get(path) or "") and crc(own) not in arguments for path, own in built.items()
    )
    kept = []
    for path in built | theirs if built and theirs else ():
        own, their = built.get(path, ""), theirs.get(path, "")
        value, now = parts.get(path, (None, ""))
        has_same_parent = len(path) == 2 or built.get(path[:-1], "") == theirs.get(path[:-1])
        if their is None or own == their or own != now or not has_same_parent:
            continue
        if _is_place(value) or path[1:] == ("render_mode",):
            kept.append(path)
        elif is_clone:
            continue
        elif not is_random or callable(value) or other & {crc(own), crc(their)}:
            kept.append(path)
        elif not all(arguments[each] for each in other):
            raise EnvPoolError(
                f"its factory draws random numbers and has other arguments here, so it is unknown whether "
                f"{'.'.join(map(str, path[1:]))} differs by chance or by design. Build the pool with the "
                "arguments that it was saved with, and then use set_attr"
            )
    return kept


def _is_place(value: object) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(re.search(r"/|:\d\d", value)))


def _argument_checksums(factory: Any, kwargs: dict[str, Any]) -> dict[int, bool]:
    values = [*kwargs.values()]
    while isinstance(factory, functools.partial):
        values += [*factory.args, *factory.keywords.values()]
        factory = factory.func
    if isinstance(factory, types.FunctionType) and is_users(factory.__module__):
        for code in codes_in(factory.__code__):
            # A tuple of names is how code stores its keywords.
            values += [each for each in code.co_consts if not _is_tuple_of_names(each)]
            values += map(factory.__globals__.get, code.co_names)
        values += factory.__defaults__ or ()
    parts = outline([], {str(at): value for at, value in enumerate([factory, *values])})
    return {
        crc(summary): isinstance(value, str | os.PathLike | None) or (type(value) is int and value in _PORTS)
        for _, value, summary in parts
        if not callable(value)
    }


def _is_tuple_of_names(value: object) -> bool:
    return type(value) is tuple and all(type(each) is str for each in value)


@contextlib.contextmanager
def _noting_draws() -> Iterator[list[int]]:
    """Collect the draws from the system's generator, which seeds every unseeded generator of NumPy."""

    def noted(size: int) -> bytes:
        for draws in _draws:
            draws.append(size)
        return _urandom(size)

    own: list[int] = []
    _draws.append(own)
    os.urandom = random._urandom = noted  # type: ignore[attr-defined, assignment]
    try:
        yield own
    finally:
        _draws[:] = [draws for draws in _draws if draws is not own]
        if not _draws:
            os.urandom = random._urandom = _urandom  # type: ignore[attr-defined]


def _is_code(value: object) -> bool:
    kinds = type, types.ModuleType, types.BuiltinFunctionType, types.MethodType, functools.partial
    return isinstance(value, kinds) or hasattr(type(value), "__get__")


def _original(value: object) -> Original:
    found = deep_checksum(value, _MAX_WATCHED_BYTES)
    with contextlib.suppress(Exception):
        if found[1] <= _MAX_COPIED_BYTES:
            return Original(found, dumps(value))
    return Original(found, None)
