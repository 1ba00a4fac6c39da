"""Pickles a policy, with the values that its code reads in modules and classes.

Tensors and arrays lie beside the pickle as plain CPU memory, which views go on sharing.
"""

from __future__ import annotations

import enum
import functools
import gc
import inspect
import operator
import os
import pickle
import pkgutil
import sys
import threading
import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from envpool_svc.objects.arrays import reduce_view
from envpool_svc.objects.code import (
    CACHE_WRAPPER,
    OUR_PACKAGES,
    function_in,
    is_importable,
    is_module_namespace,
    is_users,
    names_in,
)
from envpool_svc.objects.parts import MISSING, SCALARS
from envpool_svc.objects.pickler import Pickler, ResultOf, can_pickle

# The code of these packages is not searched for the values that it reads.
_FRAMEWORKS = {*OUR_PACKAGES, "numpy", "scipy", "torch", "tensordict", "torchrl", "jax"}
_FRAMEWORKS |= {"jaxlib", "flax", "gymnasium", "stable_baselines3", *sys.stdlib_module_names}
_LOOK_UPS_BY_NAME = {"getattr", "vars", "__dict__", "attrgetter", "globals", "eval"}
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


class PolicyPickler(Pickler):
    """Pickles a policy, and then what it reads in modules and classes.

    Args:
        is_lenient: leaves out what cannot be pickled, if the policy's code does not mention it.

    Attributes:
        imports: the modules that the worker must import first.
    """

    def __init__(self, is_lenient: bool) -> None:
        self.buffers: list[pickle.PickleBuffer] = []
        self.imports: set[str] = set()
        self._is_lenient = is_lenient
        self._globals: list[Any] = []  # This travels empty, and each function adds to it as it is unpickled.
        self._namespaces: dict[tuple[int, bool], Any] = {}
        self._mentioned: set[str] = set()
        self._mentioned_by_packages: set[str] = set()
        self._owners: dict[int, Any] = {}  # The classes and modules that the policy holds.
        self._modules: list[str] = []  # The names of all modules in the pickle.
        self._sent: set[tuple[int, str]] = set()
        super().__init__(protocol=5, buffer_callback=self.buffers.append)

    def dump_policy(self, policy: Any) -> bytes:
        """Return the pickle of the policy, and of two lists of (owner, name, value)."""
        data = self.dumps((policy, self._globals, _Unsent()))
        for name in self._modules:  # After `import a.b`, the code holds only `a`, and mentions `b`.
            self._modules += sys.modules.keys() & {f"{name}.{each}" for each in self._mentioned}
        self.imports.update(self._modules)
        return data

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is OrderedDict:
            # Every torch module has a dozen empty ones for its hooks, and they are slow to pickle.
            return NotImplemented if value or vars(value) else (OrderedDict, ())
        if kind in (torch.Tensor, torch.nn.Parameter, np.ndarray):
            return reduce_view(value)
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if kind is _Unsent:
            return self._reduce_unsent()
        if issubclass(kind, type | types.ModuleType):
            self._hold(value)
            self._modules += [name] if sys.modules.get(name := value.__name__) is value else []
        elif issubclass(kind, torch.nn.Module):
            if issubclass(kind, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
                return _Unwrapped, (value.module,)
            if "parametrizations" in vars(value).get("_modules", ()) and is_parametrized(value):
                # Torch refuses these because `pickle` cannot find their class. Here it travels by value.
                return object.__new__, (kind,), kind.__base__.__getstate__(value)
        elif kind is torch.device:
            return torch.device, ("cpu",)
        elif kind is CACHE_WRAPPER and is_users(value.__module__):
            # A cached result may be a network that the script has trained since.
            results = dict(filter(self._can_pickle, _cached_results(value)))
            return _cached, (value.__wrapped__, value.cache_parameters()["maxsize"], results)
        return super().reducer_override(value)

    def _reduce_function(self, function: Any) -> Any:
        names, is_wrapper = function.__globals__, "__wrapped__" in vars(function)
        home = names.get("__name__", "") if is_module_namespace(names) else "__main__"
        if is_wrapper and home.startswith("torch._dynamo."):
            return _first, (function.__wrapped__,)  # It runs uncompiled.
        is_named = is_importable(function)
        if is_named and not _is_users_module(home) and not is_users(function.__module__):
            self._note_installed(function)
            return NotImplemented
        if is_named and is_wrapper and not self._can_pickle(function.__closure__):
            path = f"{function.__module__}:{function.__qualname__}"
            # The worker's own wrapper runs instead. The function inside is sent for its globals.
            return _first, (ResultOf(pkgutil.resolve_name, path), function.__wrapped__)

        used = names_in(function.__code__)
        is_own = is_users(home)
        # A library's decorator runs on the worker's own globals of that library.
        is_decorator = is_wrapper and not is_own
        if is_decorator or (is_named and home != "__main__"):
            self.imports.add(home)
        if is_own:
            self._mentioned |= used.mentioned
            for module in _imported_modules(used.imported, names.get("__package__")):
                self._hold(module)
        wanted = used.globals | used.mentioned if {"globals", "eval"} & used.globals else used.globals
        values = {name: names[name] for name in wanted & names.keys()} if not is_decorator else {}
        values |= dict.fromkeys(used.stored - names.keys(), MISSING)

        if (key := (id(names), is_decorator)) not in self._namespaces:
            basics = {name: names[name] for name in ("__name__", "__package__", "__file__") if name in names}
            is_shared = is_decorator or _is_users_module(home)
            self._namespaces[key] = ResultOf(_namespace, basics) if is_shared else basics
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        if is_own and (is_wrapper or not is_named):
            fields["__annotations__"] = function.__annotations__
        arguments = function.__code__, self._namespaces[key], function.__closure__
        state = fields, vars(function), values, self._globals
        return _function, arguments, state, None, None, _fill_function

    def _hold(self, owner: Any) -> None:
        """Note a class or a module whose values the policy can reach."""
        if isinstance(owner, type):
            held = [base for base in owner.__mro__ if not _is_framework(base.__module__)]
        elif owner is os:
            held = [os]
        else:
            held = [] if _is_framework(owner.__name__) else [owner]
            self.imports.update([owner.__name__] if _is_users_module(owner.__name__) else [])
        self._owners.update({id(each): each for each in held})

    def _note_installed(self, function: Any) -> None:
        """Note the names that a function of an installed package uses, and its module."""
        names = function.__globals__
        if not _is_framework(home := names.get("__name__")) and is_module_namespace(names):
            self._mentioned_by_packages |= names_in(function.__code__).mentioned
            self._hold(sys.modules[home])

    def _reduce_unsent(self) -> tuple[Any, ...]:
        values, known = {}, None
        # Looking through an installed package can turn up more of its names, modules and classes.
        while known != (known := (len(self._owners), len(self._mentioned_by_packages))):
            for owner in list(self._owners.values()):
                for name, value in self._values_in(owner):
                    if (id(owner), name) not in self._sent:
                        values[id(owner), name] = owner, name, value
        needed = {key: each for key, each in values.items() if self._is_needed(*each[:2])}
        self._sent.update(needed or values)
        found = [
            (owner if isinstance(owner, type) else ResultOf(vars, owner), name, value)
            for owner, name, value in (needed or values).values()
            if needed or self._can_pickle(value)
        ]
        # These values may hold more code, whose values then follow in the same way.
        return (operator.add, (found, _Unsent())) if found else (list, ())

    def _is_needed(self, owner: Any, name: str) -> bool:
        """Whether the policy surely uses a value: its code mentions it, or Python or a base calls it."""
        bases = [base for base in getattr(owner, "__mro__", ()) if _is_framework(base.__module__)]
        return name in self._mentioned or name.startswith("__") or any(name in vars(base) for base in bases)

    def _values_in(self, owner: Any) -> Iterable[tuple[str, Any]]:
        """Return the values in a class or a module that the policy may read."""
        names = dict(vars(owner))
        if owner is os:
            return [("environ", dict(os.environ))] if {"environ", "getenv"} & self._mentioned else []
        if isinstance(owner, type) and is_users_class(owner):
            # `type(self).calls += 1` reads a base's value, and sets it in this class.
            bases = [vars(base) for base in owner.__mro__ if not _is_framework(base.__module__)]
            inherited = {name: MISSING for base in bases for name in base if type(base[name]) in SCALARS}
            return [pair for pair in (inherited | names).items() if _is_own_attribute(owner, *pair)]
        if isinstance(owner, type):
            return self._settings(owner.__module__, names, names.keys())
        if is_users(owner.__name__):
            wanted = names.keys() if _LOOK_UPS_BY_NAME & self._mentioned else self._mentioned & names.keys()
            return [(name, names[name]) for name in wanted if not name.startswith("__")]
        return self._settings(owner.__name__, names, self._mentioned | self._mentioned_by_packages)

    def _settings(self, home: str, names: dict[str, Any], wanted: Iterable[str]) -> Iterator[tuple[str, Any]]:
        """Yield the plain values in a module or class of an installed package, and note the code in it."""
        for name in names.keys() & wanted:
            value = names[name]
            if type(function := function_in(value)) is types.FunctionType:
                if function.__module__ == home:
                    self._note_installed(function)
            elif isinstance(value, types.ModuleType) and value.__name__.startswith(home.partition(".")[0]):
                self._hold(value)
            elif isinstance(value, type):
                if is_importable(value) and value.__module__.startswith(home.partition(".")[0]):
                    self._hold(value)
            elif _is_setting(name, value):
                yield name, value

    def _can_pickle(self, value: Any) -> bool:
        """Whether to send a value that can be done without. Only a lenient pickler tries it first."""
        return not self._is_lenient or can_pickle(value, PolicyPickler(is_lenient=False))


class _Unsent:
    """Pickles as the list of the values that the code before it in the pickle reads."""


class _Unwrapped(torch.nn.Module):
    """Stands in for DistributedDataParallel or DataParallel, which add nothing to a call without autograd."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, module.training

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.module(*arguments, **options)


def _imported_modules(names: Iterable[str], package: str | None) -> Iterator[types.ModuleType]:
    """Yield the loaded modules that import statements with these names may bind, at any relative level."""
    parts = package.split(".") if package else []
    for name in names:
        relative = [".".join(filter(None, [*parts[:end], name])) for end in range(len(parts) + 1)]
        yield from filter(None, map(sys.modules.get, [name.partition(".")[0], *relative]))


def _is_framework(module: Any) -> bool:
    return module != "__main__" and str(module).partition(".")[0] in _FRAMEWORKS


def _is_users_module(module: str) -> bool:
    return module != "__main__" and module in sys.modules and is_users(module)


def is_users_class(cls: type) -> bool:
    return is_users(cls.__module__) or not is_importable(cls)


def _is_own_attribute(cls: type, name: str, value: Any) -> bool:
    """Whether a class's attribute is the user's, and not the bookkeeping of Python, `abc` or `enum`."""
    if type(function := function_in(value)) is types.FunctionType:
        # A decorator such as `tensorclass` adds hundreds of a framework's methods.
        if _is_framework(getattr(inspect.unwrap(function), "__globals__", {}).get("__name__")):
            return False
        return name != "__new__" or not issubclass(cls, tuple | enum.Enum)
    is_reserved = name.startswith(("__", "_abc_")) or issubclass(cls, enum.Enum | tuple)
    return not (is_reserved or hasattr(type(value), "__set__") or isinstance(value, _LOCKS))


def _is_setting(name: str, value: Any) -> bool:
    """Whether to send a value of an installed package, which also keeps locks, clients and private flags."""
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return not name.startswith("_") and all(
        type(item) in SCALARS or isinstance(item, np.ndarray | torch.Tensor | torch.nn.Module)
        for item in items
    )


def _first(*values: Any) -> Any:
    return values[0]


def _cached_results(wrapper: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each call that an `lru_cache` remembers, as (arguments, keywords), with its result."""
    # Only the garbage collector can show the cache. A key has the arguments, a mark, and then the keywords.
    *_, cache = (
        each for each in gc.get_referents(wrapper) if type(each) is dict and each is not vars(wrapper)
    )
    for key in [] if wrapper.cache_parameters()["typed"] else list(cache):
        items = key if type(key) is tuple else (key,)
        end = next((at for at, item in enumerate(items) if type(item) is object), len(items))
        keywords = tuple(zip(items[end + 1 :: 2], items[end + 2 :: 2], strict=False))
        yield (items[:end], keywords), wrapper(*items[:end], **dict(keywords))


def _cached(function: Any, most: int | None, results: dict[Any, Any]) -> Any:
    """Return `function` with a cache that starts from `results`, and in which PolicyState sees changes."""

    @functools.wraps(function)
    def cached(*arguments: Any, **keywords: Any) -> Any:
        if (key := (arguments, tuple(keywords.items()))) not in results:
            results[key] = function(*arguments, **keywords)
        result = results[key]
        if most is not None and len(results) > most:
            del results[next(iter(results))]
        return result

    vars(cached)["cache_clear"] = results.clear
    return cached


def _namespace(basics: dict[str, Any]) -> dict[str, Any]:
    """Return the globals of a module if the worker has imported it, and otherwise new ones."""
    return vars(module) if (module := sys.modules.get(basics["__name__"])) else basics


def _function(code: types.CodeType, names: dict[str, Any], closure: Any) -> Any:
    names.setdefault("__builtins__", __builtins__)
    return types.FunctionType(code, names, None, None, closure)


def _fill_function(function: Any, state: tuple[Any, ...]) -> None:
    fields, attributes, values, shared = state
    for name, value in fields.items():
        setattr(function, name, value)
    vars(function).update(attributes)
    if is_module_namespace(names := function.__globals__):
        shared += [(names, name, value) for name, value in values.items() if not name.startswith("__")]
    else:
        names |= {name: value for name, value in values.items() if value is not MISSING}
