"""Tells the user's own code from installed code, and finds the names and values that code uses."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import operator
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from envpool_svc.objects.parts import CONTAINERS, closure_of, defaults_of, parts_of, walk

OUR_PACKAGES = ("envpool_svc", "envpool_workers")
CACHE_WRAPPER = type(functools.cache(len))
_CODE = (type, FunctionType, CACHE_WRAPPER)
_MAX_SEARCHED = 1000  # The objects in one class variable.
_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_GENERATED = {"__init__", "__new__", "__repr__", "__eq__", "__setattr__", "__delattr__", "_make", "_replace"}


def package(defined: Any) -> str:
    """Return the top-level package of a class or function."""
    return str(getattr(defined, "__module__", "")).partition(".")[0]


def is_a(value: object, module: str, name: str) -> bool:
    """Whether `value` is of a class, without importing the module of that class."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def is_users(module: object) -> bool:
    """Whether a module is the script or one of the user's own, and not Python's, ours or an installed one."""
    top = (name := str(module)).partition(".")[0]
    if top == "__main__" or top in OUR_PACKAGES:
        return top == "__main__"
    names = getattr(sys.modules.get(name), "__dict__", {})
    # A package without an __init__.py has a folder, but no file.
    if file := names.get("__file__") or next(iter(names.get("__path__", ())), None):
        return is_users_file(str(file))
    return top not in sys.stdlib_module_names if top == name else is_users(top)


@functools.cache
def is_users_file(file: str) -> bool:
    """Whether a source file is not part of Python or of an installed package."""
    if file.startswith(_STANDARD_LIBRARY) or "/site-packages/" in file or "/dist-packages/" in file:
        return False
    path = Path(file)
    return not any(part.name in _installed_in(part.parent) for part in (path, *path.parents))


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """Return the files and folders that pip has put in a folder, as it does with `--target`."""
    names: set[str] = set()
    if str(folder) in map(os.path.abspath, map(str, sys.path)):
        with contextlib.suppress(OSError, UnicodeError):
            for record in folder.glob("*.dist-info/RECORD"):
                names.update(line.partition(",")[0].partition("/")[0] for line in record.read_text().split())
    return names


def is_importable(defined: Any) -> bool:
    """Whether another process can find a class or function by its name."""
    try:
        found = operator.attrgetter(defined.__qualname__)(sys.modules[defined.__module__])
    except (AttributeError, KeyError):
        return False
    return defined.__module__ != "__main__" and found is defined


def travels_by_value(defined: Any) -> bool:
    """Whether cloudpickle sends the code of a class or function, and not only its name."""
    module, registered = getattr(defined, "__module__", ""), cloudpickle.list_registry_pickle_by_value()
    is_registered = module in registered or package(defined) in registered
    return is_registered or not (module == "builtins" or is_importable(defined))


def is_module_namespace(names: dict[str, Any]) -> bool:
    """Whether these globals are those of a module that has been imported."""
    return getattr(sys.modules.get(names.get("__name__", "")), "__dict__", None) is names


def name_of(function: object) -> str:
    """Return a function's name and the place of its source."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None)
    place = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
    return f"{getattr(function, '__qualname__', type(function).__name__)}{place}"


def function_in(member: Any) -> Any:
    """Return the function in a static method, class method or property, and any other value as it is."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else member


def code_in(member: Any) -> list[Any]:
    """Return the functions and classes that travel by value, and that a member of a class is or holds.

    That includes the class of an object that has `__eq__`, since it equals only objects of that very class.
    """

    def parts(value: Any) -> Iterable[tuple[int, Any]]:
        if issubclass(kind := type(value), (*_CODE, ModuleType)):
            return ()
        held = value.items() if issubclass(kind, dict) else value
        held = islice(held if issubclass(kind, CONTAINERS) else parts_of(value).values(), _MAX_SEARCHED)
        return enumerate(held if kind.__eq__ is object.__eq__ else [kind, *held])

    found = (each.value for each in islice(walk([("", member)], parts), _MAX_SEARCHED))
    return [each for each in found if issubclass(type(each), _CODE) and travels_by_value(each)]


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and that of the functions and classes defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


class Names(NamedTuple):
    """The names in a function's code. All but `assigned` include those in the functions inside it."""

    globals: set[str]
    stored: set[str]  # The globals that it sets.
    imported: set[str]
    mentioned: set[str]  # All names and strings.
    assigned: dict[str, bool]  # The global and enclosing variables that it sets, and whether it adds to each.


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    """Return the names that some code uses."""
    names = Names(set(), set(), set(), set(), {})
    for each in codes_in(code):
        strings = {constant for constant in each.co_consts if type(constant) is str and len(constant) < 100}
        names.mentioned.update(each.co_names, strings)
        if {"import_module", "__import__", "modules"} & set(each.co_names):
            names.imported.update(strings)
        steps = list(dis.get_instructions(each))
        for at, step in enumerate(steps):
            if step.opname == "LOAD_NAME" or step.opname.endswith("_GLOBAL"):
                names.globals.add(step.argval)
            if step.opname == "STORE_GLOBAL":
                names.stored.add(step.argval)
            if step.opname == "IMPORT_NAME":
                names.imported.add(step.argval)
            is_enclosing = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            if each is code and (is_enclosing or step.opname == "STORE_GLOBAL"):
                before = steps[at - 1]
                names.assigned[step.argval] = before.opname == "INPLACE_ADD" or before.argrepr == "+="
    return names


def captured_by(value: Any) -> list[tuple[str, Any]]:
    """Return, with their names, the values that a function, a partial or a dict holds, or a class's code."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, functools.partial):
        return [*captured_by(value.func), *(("", part) for part in value.args), *value.keywords.items()]
    if isinstance(value, type):
        # The methods that `dataclass` and `namedtuple` write hold only their own bookkeeping.
        skipped = _GENERATED if dataclasses.is_dataclass(value) or issubclass(value, tuple) else ()
        own = [code_in(member) for name, member in vars(value).items() if name not in skipped]
        return [("", part) for part in chain(value.__bases__, *own)]
    if not isinstance(value, FunctionType):
        return []
    names = sorted(names_in(value.__code__).globals & value.__globals__.keys())
    found = [(name, value.__globals__[name]) for name in names]
    return [*found, *closure_of(value).items(), *defaults_of(value).items()]


def variables_in(root: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield the holder, name and value of all that `root`, and the code that travels with it, captures."""

    def code_of(holder: Any) -> list[tuple[str, Any]]:
        defined = [pair for pair in captured_by(holder) if isinstance(pair[1], FunctionType | type)]
        return [pair for pair in defined if travels_by_value(pair[1])]

    for holder, _, _ in walk([("", root)], code_of):
        for name, value in captured_by(holder):
            yield holder, name, value


def strings_in(factory: object) -> set[str]:
    """Return the strings and names in a factory, and in the user's functions that it captures."""
    called = getattr(factory, "func", factory)

    def parts(value: object) -> list[tuple[str, object]]:
        if isinstance(value, FunctionType) and (value is called or is_users(value.__module__)):
            return [*captured_by(value), *(("", name) for name in names_in(value.__code__).mentioned)]
        return [("", value.func), *captured_by(value)] if isinstance(value, functools.partial) else []

    return {value for value, _, _ in walk([("", factory)], parts) if isinstance(value, str)}
