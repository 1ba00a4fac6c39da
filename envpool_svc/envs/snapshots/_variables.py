"""The variables of modules, classes and functions that an env's code can reach, and may keep state in."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.envs.snapshots._attributes import is_native
from envpool_svc.envs.snapshots._pickling import Saver, Trust, dumps, loads
from envpool_svc.objects import parts
from envpool_svc.objects.code import OUR_PACKAGES, codes_in, is_users, names_in, package
from envpool_svc.objects.parts import MISSING, SCALARS, get_part, overwriter
from envpool_svc.objects.pickler import can_pickle, global_generators
from envpool_svc.objects.summaries import deep_checksum, is_public

Name = tuple[str, str]
"""The label of a module, class or function, and the name of a variable in it."""

_NEVER_WATCHED = sys.stdlib_module_names | set(OUR_PACKAGES)
# The code of these packages is not followed. It is large, and what it changes in its modules decides no step.
_LIBRARIES = _NEVER_WATCHED | {"jax", "matplotlib", "numba", "numpy", "pandas", "ray", "scipy", "sympy"}
_LIBRARIES |= {"stable_baselines3", "tensordict", "tensorflow", "torch", "torchrl", "transformers"}
# scripts/check_checkpoints.py shows that the envs of these packages keep no state in variables.
_STOCK_ENVS = {"ale_py", "gymnasium", "minigrid", "mpe2", "pettingzoo"}
_SKIPPED = _LIBRARIES | _STOCK_ENVS
_MAX_WATCHED_BYTES = 8 << 20
_MAX_COPIED_BYTES = 64 << 10
_MAX_SETTING_BYTES = 1 << 20


class Code(NamedTuple):
    """A function without its closure, which may hold the env."""

    code: types.CodeType
    namespace: dict[str, Any]


class Original(NamedTuple):
    """A variable's first value: its checksum, and a pickle of it if it is small."""

    checksum: object
    data: bytes | None

    @classmethod
    def of(cls, value: object) -> Original:
        checksum, size = deep_checksum(value, _MAX_WATCHED_BYTES)
        with contextlib.suppress(Exception):
            return cls((checksum, size), dumps(value) if size <= _MAX_COPIED_BYTES else None)
        return cls((checksum, size), None)


class Namespaces:
    """The modules, classes and functions whose variables some classes and functions can reach.

    Args:
        skipped: the packages whose code is not followed.

    Attributes:
        holders: by label, each module's globals, class or function.
        definitions: the classes, and the Code of the functions, that can be reached.
        originals: each variable's value when the envs had been built.
    """

    def __init__(self, roots: Iterable[Any], skipped: frozenset[str] = _SKIPPED) -> None:
        self.holders: dict[str, Any] = {}
        self.definitions: list[Any] = []
        self.originals: dict[Name, Original] = {}
        self._skipped = skipped
        self._names: dict[str, set[str]] = {}  # By label, those of a module that the code uses.
        self._installed: set[str] = set()  # The labels that are not in the user's own code.
        list(parts.walk(enumerate(roots), lambda value: enumerate(self._visit(value))))

    def members(self) -> dict[Name, Any]:
        """Return the present value of each variable, also of those that hold code."""
        return {
            (label, name): value
            for label, holder in self.holders.items()
            for name, value in sorted(_members_of(holder, self._names[label]).items())
            if not name.startswith(("__", "_abc_"))
        }

    def variables(self) -> dict[Name, Any]:
        """Return the present value of each variable that holds data."""
        generators = global_generators()  # Each env's state of these is saved in another way.
        return {
            (label, name): value
            for (label, name), value in self.members().items()
            if not _is_code(value)
            and id(value) not in generators
            and not (label in self._installed and _is_bookkeeping(name, value))
        }

    def changed(self) -> list[Name]:
        """Return the variables that are not as they were when the envs had been built."""
        before = {name: original.checksum for name, original in self.originals.items()}
        return [
            name
            for name, value in self.variables().items()
            if deep_checksum(value, _MAX_WATCHED_BYTES) != before.get(name)
            # An installed package keeps locks and clients of its own.
            and (name[0] not in self._installed or can_pickle(value, Saver()))
        ]

    def watch(self, label: str, holder: Any, names: Iterable[str], module: object) -> None:
        """Add variables of a namespace, which is or lies in `module`."""
        while self.holders.setdefault(label, holder) is not holder:
            label += "'"
        self._names.setdefault(label, set()).update(names)
        if not is_users(module):
            self._installed.add(label)

    def _visit(self, value: Any) -> list[Any]:
        """Note the namespaces of a class or function, and return what it refers to."""
        if type(value) in SCALARS:
            return []
        if isinstance(value, type):
            self.definitions.append(value)
            if not is_followed(module := value.__module__, self._skipped) or issubclass(value, enum.Enum):
                return list(value.__bases__)
            self.watch(f"{module}.{value.__qualname__}", value, (), module)
            return [*value.__bases__, *vars(value).values()]
        if isinstance(value, types.FunctionType):
            code, enclosed = Code(value.__code__, value.__globals__), parts.closure_of(value)
            if is_followed(module := str(value.__globals__.get("__name__")), self._skipped):
                self.watch(f"{module}.{value.__qualname__}", value, (), module)
            modules = _namespaces_of(enclosed.values())
            return [code, *enclosed.values(), *(self._visit_modules(code, modules) if modules else ())]
        if isinstance(value, Code):
            self.definitions.append(value)
            return self._visit_modules(value, [])
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, staticmethod | classmethod | types.MethodType):
            return [value.__func__]
        return [value.func, *value.args] if isinstance(value, functools.partial) else [type(value)]

    def _visit_modules(self, function: Code, enclosed: list[dict[str, Any]]) -> list[Any]:
        """Note the names that a function uses in its own module, and in those that it reaches or imports."""
        if not is_followed(function.namespace.get("__name__"), self._skipped):
            return []
        names = {name for each in codes_in(function.code) for name in each.co_names}
        imported = [sys.modules[name] for name in sorted(names) if name in sys.modules and is_followed(name)]
        namespaces = [function.namespace, *enclosed, *_namespaces_of(imported)]
        found: list[Any] = []
        for each in namespaces:
            if is_followed(module := str(each.get("__name__")), _NEVER_WATCHED):
                self.watch(module, each, names, module)
                values = [each[name] for name in sorted(names & each.keys())]
                found += values if is_followed(module, self._skipped) else ()
                namespaces += [new for new in _namespaces_of(values) if id(new) not in map(id, namespaces)]
        return found


def is_followed(module: object, skipped: frozenset[str] = _SKIPPED) -> bool:
    """Whether the variables that a module's code uses may be an env's state."""
    return str(module).partition(".")[0] not in skipped or is_users(module)


def is_mutable(value: object) -> bool:
    """Whether it matters if an attribute is this very object, or a copy of it."""
    is_constant = isinstance(value, (tuple, frozenset, enum.Enum, np.generic, os.PathLike))
    return not (type(value) in SCALARS or is_constant or _is_code(value))


def setter(holder: Any, name: str, saved: Any) -> tuple[Callable[[], object], Any]:
    """Return the function that gives a variable a saved value, and the object that the variable then holds.

    Other modules and envs may hold the variable's object too, so that is changed in place where it can be.
    """
    own = _members_of(holder, [name]).get(name, MISSING)
    if type(own) is type(saved) and is_mutable(own):
        is_plain_object = hasattr(own, "__dict__") and not is_native(own)
        if change := overwriter(own, saved) or (is_plain_object and overwriter(vars(own), vars(saved))):
            return change, own
    if type(holder) is types.FunctionType:
        return lambda: parts.with_parts(holder, parts.parts_of(holder) | {name: saved}), saved
    return functools.partial(parts.set_part, holder, name, saved), saved


def capture_settings(roots: Iterable[Any]) -> dict[Any, bytes]:
    """Return a pickle of each variable that `roots` can reach and the script may have set, less secrets."""
    namespaces, settings = Namespaces(roots, _LIBRARIES), dict[Any, bytes]()
    codes = [each.code for each in namespaces.definitions if isinstance(each, Code)]
    assigned = {name for code in codes for name in names_in(code).stored}
    for (label, name), value in namespaces.members().items():
        is_definition = _is_code(value) and getattr(getattr(value, "fget", value), "__name__", "") == name
        is_at_home = is_definition and label.startswith(getattr(value, "__module__", None) or label)
        if not (
            is_at_home or label.startswith("__main__") or name in assigned or _is_bookkeeping(name, value)
        ):
            with contextlib.suppress(Exception):
                if deep_checksum(value, _MAX_SETTING_BYTES)[1] <= _MAX_SETTING_BYTES:
                    if is_public(value, name):
                        settings[label, name] = dumps(value)
                    else:  # The other entries of a configuration are settings of their own.
                        for key, part in (value if isinstance(value, dict) else vars(value)).items():
                            if is_public({key: part}, name):
                                settings[label, name, key] = dumps(part)
    return settings


def apply_settings(settings: dict[Any, bytes]) -> None:
    """Give this process's modules the values that `capture_settings` returned. This runs pickled code."""
    for (label, *path, name), data in settings.items():
        # A local class has no name to be found by. If a value is missed, the replay says that it differs.
        with contextlib.suppress(Exception):
            holder = functools.reduce(get_part, path, pkgutil.resolve_name(label))
            if dumps(get_part(holder, name)) != data:
                setter(holder, name, loads(data, Trust(True)))[0]()


def _members_of(holder: Any, names: Iterable[str]) -> dict[str, Any]:
    """Return those `names` that a module's globals have, or all members of another holder."""
    if isinstance(holder, dict):
        return {name: holder[name] for name in names if name in holder}
    if type(holder) is not types.FunctionType:
        return dict(vars(holder))
    defaults = {name: value for name, value in parts.defaults_of(holder).items() if is_mutable(value)}
    return vars(holder) | defaults | parts.closure_of(holder)


def _namespaces_of(values: Iterable[Any]) -> list[dict[str, Any]]:
    return [vars(value) for value in values if issubclass(type(value), types.ModuleType)]


def _is_bookkeeping(name: str, value: object) -> bool:
    """Whether a variable is a cache, or a note such as `_is_initialized`, which is true of one process."""
    return "cache" in name.lower() or (name.startswith("_") and type(value) is bool)


def _is_code(value: object) -> bool:
    kinds = type, types.ModuleType, types.BuiltinFunctionType, types.MethodType, functools.partial, np.ufunc
    # In a worker, an object of ours stands in for each function of `random` and `numpy.random`.
    is_ours = package(type(value)) in OUR_PACKAGES and hasattr(value, "__self__")
    return isinstance(value, kinds) or is_ours or hasattr(type(value), "__get__")
