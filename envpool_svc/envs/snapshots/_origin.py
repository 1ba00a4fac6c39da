"""What an env was like when it was built. A snapshot needs that to tell its state from its arguments.

A value that has not changed since the env was built came from the factory's arguments, and a pool that loads
the state keeps its own. The exception is a factory that leaves something to chance. It may draw a maze, seed
itself from the clock or its pid, or list a set of strings, which each process orders in its own way.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import dis
import functools
import os
import random
import re
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from envpool_svc.envs.layers import layers_with_state
from envpool_svc.envs.snapshots._attributes import Path, outline, saves_itself
from envpool_svc.envs.snapshots._variables import Code, Name, Namespaces, Original, is_followed, is_mutable
from envpool_svc.errors import EnvPoolError
from envpool_svc.objects.code import codes_in, is_module_namespace, is_users
from envpool_svc.objects.parts import SCALARS, closure_of
from envpool_svc.objects.summaries import crc, is_reordered

_PORTS = range(1024, 65536)
_PATH_OR_PORT = re.compile(r"/|:\d\d")
_RENDER_MODES = ("human", "rgb_array", "ansi")
_SECONDS_IN_AN_HOUR, _SECONDS_IN_A_YEAR = 3600, 365 * 86_400
# Called with no arguments, each of these gives another value in another run.
_CLOCKS = {"time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns", "now", "utcnow"}
_CLOCKS |= {"getpid", "getppid", "Random", "seed"}
_by_env: dict[int, Origin] = {}
_draws: list[list[int]] = []  # For each factory that is running, the sizes of the system's random draws.
_urandom = os.urandom


@dataclasses.dataclass
class Origin:
    """One env as it was built. It holds no reference to the env.

    Attributes:
        summaries: by path, those of `outline`.
        has_drawn: whether the factory drew random numbers.
        arguments: by the checksum of each of the factory's arguments, whether that decides no step.
        namespaces: those that the env can reach.
        factory: the factory and the values of its keyword arguments.
    """

    env_index: int = 0
    summaries: dict[Path, str] = dataclasses.field(default_factory=dict)
    has_drawn: bool = False
    arguments: dict[int, bool] = dataclasses.field(default_factory=dict)
    namespaces: Namespaces = dataclasses.field(default_factory=lambda: Namespaces([]))
    factory: tuple[Any, ...] = ()

    @functools.cached_property
    def definitions(self) -> list[Any]:
        """The classes, and the Code of the functions, that the env and its factory can reach."""
        return [*self.namespaces.definitions, *Namespaces(self.factory).definitions]

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether the factory drew random numbers, or its code computes something from the clock or pid."""
        by_name: dict[str, list[types.CodeType]] = collections.defaultdict(list)
        for each in self.definitions:
            if isinstance(each, Code) and is_followed(each.namespace.get("__name__")):
                by_name[each.code.co_name] += codes_in(each.code)
        given = (getattr(getattr(each, "func", each), "__code__", None) for each in self.factory)
        # The code that builds the env is that of these names, and of the names that such code uses.
        names = ["__init__", "__post_init__", "__call__", *(code.co_name for code in given if code)]
        for name in names:
            for code in by_name.pop(name, ()):
                if _CLOCKS.intersection(code.co_names) and _computes_from_clock(code):
                    return True
                names += code.co_names
        return self.has_drawn

    def sharers(self, name: Name) -> list[int]:
        """Return the envs of this process that use the same variable as this env."""
        holder, others = self.namespaces.holders[name[0]], list(_by_env.values())
        sharing = (each for each in others if each.namespaces.holders.get(name[0]) is holder)
        return sorted({self.env_index, *(each.env_index for each in sharing)})

    def save(self, now: dict[Path, tuple[Any, str]]) -> dict[str, Any]:
        """Return a snapshot's "origin", given the env's present values and summaries."""
        built = self.summaries
        unchanged = {path: built[path] for path in built.keys() & now.keys() if built[path] == now[path][1]}
        summaries = dict.fromkeys(built | now) | unchanged if built else {}
        return {"summaries": summaries, "arguments": self.arguments, "is_random": self.is_random}

    def chance_variables(self, changed: Iterable[Name]) -> dict[Path, str]:
        """Return the summaries of what a random factory may have put in variables that have not `changed`."""
        variables = self.namespaces.variables() if self.is_random else {}
        roots = {".".join(name): variables[name] for name in variables.keys() - changed}
        # Text and large numbers, such as the name or the seed of a run, come from the script. A module may
        # also have noted the monotonic clock when it was imported.
        return {
            path: summary
            for path, value, summary in outline([], roots)
            if not (
                _is_of_this_run(path, value)
                or type(value) in (str, bytes)
                or (type(value) is float and 0 <= time.monotonic() - value < _SECONDS_IN_AN_HOUR < value)
                or (type(value) is int and value >= _PORTS.start)
            )
        }

    def kept_paths(
        self, now: dict[Path, tuple[Any, str]], saved: dict[str, Any], is_clone: bool
    ) -> list[Path]:
        """Return the paths at which the env keeps its own value when it loads a snapshot.

        Args:
            now: by path, the env's present value and its summary.
            saved: what `save` returned for the other env. Its summaries are None where a value had changed.

        Raises:
            EnvPoolError: a value may come from an argument that differs, or from chance.
        """
        built, theirs = self.summaries, saved["summaries"]
        arguments = self.arguments | saved["arguments"]
        other = self.arguments.keys() ^ saved["arguments"].keys()
        is_random = (saved["is_random"] and self.is_random) or any(
            is_reordered(own, theirs.get(path) or "") and crc(own) not in arguments
            for path, own in built.items()
        )
        kept = []
        for path in built | theirs if built and theirs else ():
            own, their = built.get(path, ""), theirs.get(path, "")
            value, summary = now.get(path, (None, ""))
            has_same_parent = len(path) == 2 or built.get(path[:-1], "") == theirs.get(path[:-1])
            if their is None or own == their or own != summary or not has_same_parent:
                continue
            if _is_of_this_run(path, value):
                kept.append(path)
            elif is_clone:
                continue
            elif not is_random or callable(value) or other & {crc(own), crc(their)}:
                kept.append(path)
            elif not all(arguments[each] for each in other):
                raise EnvPoolError(
                    "its factory draws random numbers or reads the clock, and has other arguments here, so "
                    f"it is unknown whether {'.'.join(map(str, path[1:]))} differs by chance or by design. "
                    "Build the pool with the arguments that it was saved with, and then use set_attr"
                )
        return kept


def origin_of(env: Any) -> Origin:
    """Return the origin of an env. All of an env that `Origins` did not build counts as state."""
    return _by_env.get(id(env)) or Origin()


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
        before, (factory, kwargs) = generators(), arguments
        with _noting_draws() as draws:
            env = make()
        has_drawn = bool(draws) or generators() != before
        # An env that cannot be looked into still runs, and all of it then counts as state.
        with contextlib.suppress(Exception):
            parts = list(outline(layers := layers_with_state(env)))
            values = [value for _, value, _ in parts if type(value) not in SCALARS]
            weakref.finalize(env, _by_env.pop, id(env), None)
            _by_env[id(env)] = Origin(
                index,
                {path: summary for path, _, summary in parts},
                # An unseeded `random.Random` gets its seed in C, unseen.
                has_drawn or random.Random in map(type, values),
                _argument_checksums(factory, kwargs),
                self._namespaces_of(layers, values, factory),
                (factory, *kwargs.values()),
            )
        return env

    def settle(self) -> None:
        """Note the variables' values. It comes after the last factory, since each may have changed some."""
        originals: dict[int, Original] = {}
        while self._unsettled:
            namespaces = self._unsettled.pop()
            for name, value in namespaces.variables().items():
                original = originals.get(id(value)) or originals.setdefault(id(value), Original.of(value))
                namespaces.originals[name] = original

    def _namespaces_of(self, layers: list[Any], values: list[Any], factory: Any) -> Namespaces:
        kinds = map(type, [*(each for each in layers if not saves_itself(each)), *values])
        roots: dict[Any, Any] = {kind: kind for kind in dict.fromkeys(kinds) if is_followed(kind.__module__)}
        for each in values:
            if isinstance(each, types.FunctionType) and is_followed(each.__module__):
                roots[id(each.__code__), id(each.__globals__)] = Code(each.__code__, each.__globals__)
        if (key := tuple(roots)) not in self._namespaces:
            self._unsettled.append(self._namespaces.setdefault(key, Namespaces(roots.values())))
        # The factory may have given the env an object from a module, which the env then shares.
        held = set(map(id, values))
        given = Namespaces([getattr(factory, "func", factory)] if not isinstance(factory, type) else [])
        for (label, name), value in given.variables().items():
            holder = given.holders[label]
            is_in_module = label != "__main__" and type(holder) is dict and is_module_namespace(holder)
            if is_in_module and id(value) in held and is_mutable(value):
                self._namespaces[key].watch(label, holder, {name}, label)
        return self._namespaces[key]


def _computes_from_clock(code: types.CodeType) -> bool:
    """Whether code calls one of `_CLOCKS`, other than to note the result, as `self.started = time()` does."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PRECALL", "PUSH_NULL")]
    read = {step.argval for step in steps if step.opname == "LOAD_ATTR"}
    for load, call, store in zip(steps, steps[1:], steps[3:] + steps, strict=False):
        is_noted = store.opname == "STORE_ATTR" and store.argval not in read and "seed" not in store.argval
        is_clock = load.opcode in dis.hasname and load.argval in _CLOCKS
        if is_clock and call.opname.startswith("CALL") and call.arg == 0 and not is_noted:
            return True
    return False


def _is_of_this_run(path: Path, value: object) -> bool:
    """Whether a value tells where or when its env runs. Not even a random factory's state replaces it."""
    is_timestamp = isinstance(value, float) and abs(value - time.time()) < _SECONDS_IN_A_YEAR
    is_named_so = re.search(r"(^|_)(port|pid)$", str(path[-1])) or path[1:] == ("render_mode",)
    # A name such as "run_1234" or "20250131-0900" may hold the pid, the date or the seconds since 1970.
    stamps = rf"[_-]{os.getpid()}(?![^\W_])|{time.strftime('%Y.?%m.?%d')}|{int(time.time()) // 10**4}\d{{4}}"
    is_stamped = isinstance(value, str) and re.fullmatch(rf"\S*({stamps})\S*", value[:200])
    return _is_place(value) or is_timestamp or bool(is_named_so or is_stamped)


def _is_place(value: object) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(_PATH_OR_PORT.search(value)))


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
    values += closure_of(factory).values() if isinstance(factory, types.FunctionType) else [factory]
    parts = outline([], {str(at): value for at, value in enumerate(values)})
    return {crc(summary): _decides_no_step(value) for _, value, summary in parts if not callable(value)}


def _decides_no_step(argument: object) -> bool:
    is_render_mode = argument is None or (type(argument) is str and argument in _RENDER_MODES)
    return _is_place(argument) or is_render_mode or (type(argument) is int and argument in _PORTS)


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
