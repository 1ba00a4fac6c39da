"""Takes a policy to the workers as it is at this moment, with all that its code reads.

Functions travel by value. Modules and classes exist in the worker already, where the envs use them too. So
the values that the policy reads in them travel beside it, and are put in place only while it runs.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import importlib
import inspect
import io
import operator
import os
import pickle
import pkgutil
import sys
import threading
import traceback
import types
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.nn.utils.parametrize import is_parametrized

from envpool_svc.common import numbered, plain, unpickle
from envpool_svc.engine.config import global_generators, name_of, unpicklable
from envpool_svc.envs.internal import borrowed_generators
from envpool_svc.errors import EnvPoolError
from envpool_svc.pool.policy_state import SCALARS, PolicyState, is_module_namespace
from envpool_svc.pool.rollouts._modes import Modes
from envpool_svc.process.script import is_scripts_own
from envpool_svc.protocol.pickler import Pickler

# The code of these packages is not searched for the values that it reads.
_FRAMEWORKS = {"envpool_svc", "envpool_workers", "numpy", "scipy", "torch", "tensordict", "torchrl", "jax"}
_FRAMEWORKS |= {"jaxlib", "flax", "gymnasium", "stable_baselines3", *sys.stdlib_module_names}
_LOOK_UPS_BY_NAME = {"getattr", "vars", "__dict__", "attrgetter", "globals", "eval"}
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_MAX_CLONED_BYTES = 1 << 20
_KEPT_CALLS = (0, 1, 16)  # The inputs of these calls are kept for the trials of PolicyState.
_MAX_NAMES_SHOWN = 4


class _Missing(enum.Enum):
    MISSING = "The caller has no value under this name."


_MISSING = _Missing.MISSING


class ShippedPolicy:
    """A policy on its way to the workers. Until it has been written out, it still shares the live weights.

    Raises:
        TypeError: the policy cannot be pickled. The message names it, and what it holds that cannot.
    """

    def __init__(self, policy: Any) -> None:
        try:
            pickler = _PolicyPickler.of(policy, is_lenient=False)
        except Exception:
            try:
                pickler = _PolicyPickler.of(policy, is_lenient=True)
            except Exception as error:
                remedy = "Keep that object out of the policy, or leave in_workers off."
                raise unpicklable(f"The policy {name_of(policy)}", policy, error, remedy) from error
        self._data, self._imports = pickler.file.getvalue(), sorted(pickler.imports)
        self._regions, self._buffers = _merged(pickler.buffers)
        self._modes = Modes.current()

    def load(self, envs: range | None = None) -> Any:
        """Return the policy in the worker of `envs`, or raise EnvPoolError."""
        if envs is None:  # PolicyAgent still calls it this way, and then `state_of`.
            return (loaded := self.load(range(0)))._act, [loaded]
        try:
            for name in self._imports:
                importlib.import_module(name)
            # A buffer that has its region to itself is given as an array, by which `_tensor` knows that.
            regions, users = self._regions, Counter(region for region, _ in self._buffers)
            buffers = [
                np.asarray(regions[region]) if users[region] == 1 else memoryview(regions[region])[part]
                for region, part in self._buffers
            ]
            policy, values, more_values = unpickle(self._data, buffers)
        except Exception as error:
            raise _failure("cannot be unpickled", error, envs) from error
        return LoadedPolicy(policy, values + more_values, self._modes, envs)


def state_of(loaded: LoadedPolicy) -> None:
    loaded.check_state()


class LoadedPolicy:
    """A policy in a worker, for one rollout. It runs with autograd off, and its errors are EnvPoolErrors."""

    def __init__(self, policy: Any, values: list[tuple[Any, str, Any]], modes: Modes, envs: range) -> None:
        self._envs, self._calls = envs, 0
        self._inputs: list[TensorDictBase] = []
        self._policy = modes.wrap(policy)
        # Making this context costs several times as much as entering it again.
        with (no_grad := torch.set_grad_enabled(False)):
            self._no_grad = no_grad
        places = {(id(owner), name): (_Place(owner, name), value) for owner, name, value in values}
        self._values = {"policy": policy, **dict(places.values())}
        self._places = [place for place, value in places.values() if not place.can_stay(value)]
        self._state = PolicyState(self._values, global_generators())

    def __call__(self, batch: TensorDictBase) -> Any:
        try:
            with self._no_grad:
                return self._act(batch)
        except (Exception, SystemExit) as error:
            raise _failure("raised", error, self._envs) from error

    def check_state(self) -> None:
        """Raise EnvPoolError if the policy has changed its own state. Do not call the policy afterwards."""
        trials = [functools.partial(self._output, batch) for batch in self._inputs]
        if names := trials and self._state.changed_names(trials):
            more = " and more" * (len(names) > _MAX_NAMES_SHOWN)
            message = (
                f"The policy changed its own state in the worker of {numbered('env', self._envs)}, where "
                f"that change would be lost: {', '.join(names[:_MAX_NAMES_SHOWN])}{more}.\n"
                "Keep each env's state in carried keys, as in td['next', 'memory']. Draw from torch's or "
                "NumPy's global generator, put modules in eval mode, and advance schedules between rollouts. "
                "Or run the policy in this process, with rollout(..., groups=2).\nThe pool is still usable."
            )
            raise EnvPoolError(plain(message), self._envs)

    def _act(self, batch: TensorDictBase) -> Any:
        if self._calls in _KEPT_CALLS:
            self._inputs.append(batch.clone())
        self._calls += 1
        self._envs = self._envs or range(
            min(rows := batch["env_index"].tolist()), max(rows) + 1
        )  # For `state_of`.
        return self._call_with_own_values(batch) if self._places else self._policy(batch)

    def _call_with_own_values(self, batch: TensorDictBase) -> Any:
        places, own = self._places, self._values
        theirs = {place: place.get() for place in places}
        try:
            _put(places, own)
            answer = self._policy(batch)
            for place in places:
                own[place] = place.get()
            return answer
        finally:
            try:
                _put(places, theirs)
            except KeyboardInterrupt:
                _put(places, theirs)  # Without workers, these are the caller's own values.
                raise

    def _output(self, kept: TensorDictBase) -> Any:
        batch = kept.clone()
        try:
            with borrowed_generators(), self._no_grad:
                answer = self._call_with_own_values(batch)
        except (Exception, SystemExit) as error:
            return type(error).__name__
        answer = batch if answer is None else answer
        return answer.to_dict() if isinstance(answer, TensorDictBase) else answer


class _Place:
    """One name in a class, or among the globals of a module."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self.get = functools.partial((owner if type(owner) is dict else vars(owner)).get, name, _MISSING)

    def set(self, value: Any) -> None:
        owner, name = self._owner, self._name
        if type(owner) is not dict:
            type.__delattr__(owner, name) if value is _MISSING else type.__setattr__(owner, name, value)
        elif value is _MISSING:
            del owner[name]
        else:
            owner[name] = value

    def can_stay(self, value: Any) -> bool:
        """Whether the worker's own value can stand in for `value`."""
        owner, theirs = self._owner, self.get()
        if type(value) in SCALARS and type(theirs) is type(value) and theirs == value:
            # The policy or an env may go on to change a value of the user's, but hardly a package's constant.
            return not (_is_users(owner["__name__"], True) if type(owner) is dict else _is_users_class(owner))
        return _is_same_code(theirs, value)

    def __str__(self) -> str:
        return (
            f"{self._owner['__name__'] if type(self._owner) is dict else self._owner.__name__}.{self._name}"
        )


def _put(places: list[_Place], values: dict[Any, Any]) -> None:
    for place in places:
        if place.get() is not (value := values[place]):
            place.set(value)


def _is_same_code(theirs: Any, own: Any) -> bool:
    """Whether two values are the same module, class or method, and hold nothing that could change.

    Such a value need not be put in place, which for a class would empty Python's caches at every call.
    """
    if theirs is own:
        return isinstance(own, types.ModuleType | type | property | classmethod) or callable(own)
    if type(theirs) is not type(own):
        return False
    if type(own) in (classmethod, staticmethod):
        return _is_same_code(theirs.__func__, own.__func__)
    if type(own) is property:
        return own.fset is theirs.fset is None and _is_same_code(theirs.fget, own.fget)
    if type(own) is not types.FunctionType or theirs.__code__ != own.__code__ or vars(own) or vars(theirs):
        return False
    defaults = [[*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()] for f in (theirs, own)]
    names = _names_in(own.__code__)
    return (
        "." in own.__qualname__
        and own.__code__.co_freevars in ((), ("__class__",))
        and all(type(value) in SCALARS for value in defaults[0] + defaults[1])
        and defaults[0] == defaults[1]
        and (
            theirs.__globals__ is own.__globals__
            or (
                not names.stored
                and all(
                    theirs.__globals__.get(name) is (value := own.__globals__[name])
                    and type(value) not in SCALARS
                    for name in names.globals & own.__globals__.keys()
                )
            )
        )
    )


def _failure(what: str, error: BaseException, envs: range) -> EnvPoolError:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    where = f"in the worker of {numbered('env', envs)}"
    return EnvPoolError(plain(f"The policy {what} {where}:\n{text}The pool is still usable."), envs)


class _PolicyPickler(Pickler):
    """Pickles a policy, and then a list of (owner, name, value) for what it reads in modules and classes.

    Args:
        is_lenient: leaves out what cannot be pickled, if the policy's code does not mention it.

    Attributes:
        imports: the user's modules that the worker must import first.
    """

    def __init__(self, is_lenient: bool) -> None:
        self.file = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.imports: set[str] = set()
        self._is_lenient, self._generators = is_lenient, global_generators()
        self._globals: list[Any] = []  # This travels empty, and each function adds to it as it is unpickled.
        self._namespaces: dict[tuple[int, bool], Any] = {}
        self._mentioned: set[str] = set()
        self._mentioned_by_packages: set[str] = set()
        self._owners: dict[int, Any] = {}  # The classes and modules that the policy holds.
        self._sent: set[tuple[int, str]] = set()
        super().__init__(self.file, 5, self.buffers.append)

    @classmethod
    def of(cls, policy: Any, is_lenient: bool) -> _PolicyPickler:
        pickler = cls(is_lenient)
        # The last item is pickled after the policy, which is what tells the pickler what to put in it.
        pickler.dump((policy, pickler._globals, _Reduced(pickler._reduce_unsent)))
        return pickler

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is OrderedDict:
            # Every torch module has a dozen empty ones for its hooks, and they are slow to pickle.
            return NotImplemented if value or vars(value) else (OrderedDict, ())
        if kind in (torch.Tensor, torch.nn.Parameter):
            return _reduce_tensor(value)
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if kind is _Reduced:
            return value.reduce()
        if kind is types.CellType:
            # Functions that share a variable must still share it, which cloudpickle's do not.
            with contextlib.suppress(ValueError):
                return _cell, (), (None, {"cell_contents": value.cell_contents})
            return _cell, ()
        if kind is np.ndarray and value.size and not value.dtype.hasobject:
            memory, offset = _span(value.ctypes.data, value.shape, value.strides, value.itemsize, value)
            return np.ndarray, (value.shape, value.dtype, memory, offset, value.strides)
        if issubclass(kind, type | types.ModuleType):
            self._hold(value)
        elif issubclass(kind, torch.nn.Module):
            if issubclass(kind, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
                return _Unwrapped, (value.module,)
            if "parametrizations" in vars(value).get("_modules", ()) and is_parametrized(value):
                # Torch refuses these because `pickle` cannot find their class. Here it travels by value.
                return object.__new__, (kind,), kind.__base__.__getstate__(value)
        elif id(value) in self._generators:
            return pkgutil.resolve_name, (self._generators[id(value)],)
        elif kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}  # Before Python 3.12 it holds a lock.
        elif kind is torch.device:
            return torch.device, ("cpu",)
        elif hasattr(kind, "cache_info") and _is_users(getattr(value, "__module__", None), or_main=True):
            # The worker's own cache may hold results from older values.
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def _reduce_function(self, function: Any) -> Any:
        names, is_wrapper = function.__globals__, "__wrapped__" in vars(function)
        home = names.get("__name__", "") if is_module_namespace(names) else "__main__"
        if is_wrapper and home.startswith("torch._dynamo."):
            return _first, (function.__wrapped__,)  # It runs uncompiled.
        is_named = _is_importable(function)
        if is_named and not _is_users(home) and not _is_users(function.__module__):
            self._note_installed(function)
            return NotImplemented
        if is_named and is_wrapper and not self._can_pickle(function.__closure__):
            path = f"{function.__module__}:{function.__qualname__}"
            # The worker's own wrapper runs instead. The function inside is sent for its globals.
            return _first, (_Reduced(lambda: (pkgutil.resolve_name, (path,))), function.__wrapped__)

        used = _names_in(function.__code__)
        is_users = home == "__main__" or _is_users(home)
        # A library's decorator runs on the worker's own globals of that library.
        is_decorator = is_wrapper and not is_users
        if is_decorator or (is_named and home != "__main__"):
            self.imports.add(home)
        if is_users:
            self._mentioned |= used.mentioned
            for module in _imported_modules(used.imported, names.get("__package__")):
                self._hold(module)
        wanted = used.globals | used.mentioned if {"globals", "eval"} & used.globals else used.globals
        values = {name: names[name] for name in wanted & names.keys()} if not is_decorator else {}
        values |= dict.fromkeys(used.stored - names.keys(), _MISSING)

        if (key := (id(names), is_decorator)) not in self._namespaces:
            basics = {name: names[name] for name in ("__name__", "__package__", "__file__") if name in names}
            is_shared = is_decorator or _is_users(home)
            self._namespaces[key] = _Reduced(lambda: (_namespace, (basics,))) if is_shared else basics
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        if is_users and (is_wrapper or not is_named):
            fields["__annotations__"] = function.__annotations__
        arguments = function.__code__, self._namespaces[key], function.__closure__
        return (
            _function,
            arguments,
            (fields, vars(function), values, self._globals),
            None,
            None,
            _fill_function,
        )

    def _hold(self, owner: Any) -> None:
        """Note a class or a module whose values the policy can reach."""
        if isinstance(owner, type):
            held = [base for base in owner.__mro__ if not _is_framework(base.__module__)]
        elif owner is os:
            held = [os]
        else:
            held = [] if _is_framework(owner.__name__) else [owner]
            self.imports.update([owner.__name__] if _is_users(owner.__name__) else [])
        self._owners.update({id(each): each for each in held})

    def _note_installed(self, function: Any) -> None:
        """Note the names that a function of an installed package uses, and its module."""
        names = function.__globals__
        if not _is_framework(home := names.get("__name__")) and is_module_namespace(names):
            self._mentioned_by_packages |= _names_in(function.__code__).mentioned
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
            (
                owner if isinstance(owner, type) else _Reduced(lambda module=owner: (vars, (module,))),
                name,
                value,
            )
            for owner, name, value in (needed or values).values()
            if needed or self._can_pickle(value)
        ]
        # These values may hold more code, whose values then follow in the same way.
        return (operator.add, (found, _Reduced(self._reduce_unsent))) if found else (list, ())

    def _is_needed(self, owner: Any, name: str) -> bool:
        """Whether the policy surely uses a value: its code mentions it, or Python or a base calls it."""
        bases = [base for base in getattr(owner, "__mro__", ()) if _is_framework(base.__module__)]
        return name in self._mentioned or name.startswith("__") or any(name in vars(base) for base in bases)

    def _values_in(self, owner: Any) -> Iterable[tuple[str, Any]]:
        """Return the values in a class or a module that the policy may read."""
        names = dict(vars(owner))
        if owner is os:
            return [("environ", dict(os.environ))] if {"environ", "getenv"} & self._mentioned else []
        if isinstance(owner, type) and _is_users_class(owner):
            # `type(self).calls += 1` reads a base's value, and sets it in this class.
            bases = [vars(base) for base in owner.__mro__ if not _is_framework(base.__module__)]
            inherited = {name: _MISSING for base in bases for name in base if type(base[name]) in SCALARS}
            return [pair for pair in (inherited | names).items() if _is_own_attribute(owner, *pair)]
        if isinstance(owner, type):
            return self._settings(owner.__module__, names, names.keys())
        if _is_users(owner.__name__, or_main=True):
            wanted = names.keys() if _LOOK_UPS_BY_NAME & self._mentioned else self._mentioned & names.keys()
            return [(name, names[name]) for name in wanted if not name.startswith("__")]
        return self._settings(owner.__name__, names, self._mentioned | self._mentioned_by_packages)

    def _settings(self, home: str, names: dict[str, Any], wanted: Iterable[str]) -> Iterator[tuple[str, Any]]:
        """Yield the plain values in a module or class of an installed package, and note the code in it."""
        for name in names.keys() & wanted:
            value = names[name]
            if type(function := _function_in(value)) is types.FunctionType:
                if function.__module__ == home:
                    self._note_installed(function)
            elif isinstance(value, types.ModuleType) and value.__name__.startswith(home.partition(".")[0]):
                self._hold(value)
            elif isinstance(value, type):
                if _is_importable(value) and value.__module__.startswith(home.partition(".")[0]):
                    self._hold(value)
            elif _is_setting(name, value):
                yield name, value

    def _can_pickle(self, value: Any) -> bool:
        """Whether to send a value that can be done without. Only a lenient pickler tries it first."""
        if self._is_lenient:
            try:
                _PolicyPickler(is_lenient=False).dump(value)
            except Exception:
                return False
        return True


@dataclass
class _Reduced:
    """Pickles as whatever `reduce` returns at that moment."""

    reduce: Callable[[], tuple[Any, ...]]


class _Unwrapped(torch.nn.Module):
    """Stands in for DistributedDataParallel or DataParallel, which add nothing to a call without autograd."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, module.training

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.module(*arguments, **options)


class _Names(NamedTuple):
    """The names in a function's code, with those in the functions inside it."""

    globals: set[str]
    stored: set[str]  # The globals that it sets.
    imported: set[str]
    mentioned: set[str]  # All names and strings.


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> _Names:
    strings = {constant for constant in code.co_consts if type(constant) is str and len(constant) < 100}
    names = _Names(set(), set(), set(), {*code.co_names, *strings})
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"):
            names.globals.add(instruction.argval)
        if instruction.opname == "STORE_GLOBAL":
            names.stored.add(instruction.argval)
        if instruction.opname == "IMPORT_NAME":
            names.imported.add(instruction.argval)
    if {"import_module", "__import__", "modules"} & set(code.co_names):
        names.imported.update(strings)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for own, inner in zip(names, _names_in(constant), strict=True):
                own |= inner
    return names


def _imported_modules(names: Iterable[str], package: str | None) -> Iterator[types.ModuleType]:
    """Yield the loaded modules that import statements with these names may bind, at any relative level."""
    parts = package.split(".") if package else []
    for name in names:
        relative = [".".join(filter(None, [*parts[:end], name])) for end in range(len(parts) + 1)]
        yield from filter(None, map(sys.modules.get, [name.partition(".")[0], *relative]))


def _is_framework(module: Any) -> bool:
    return module != "__main__" and str(module).partition(".")[0] in _FRAMEWORKS


@functools.lru_cache(1024)
def _is_users(module: str | None, or_main: bool = False) -> bool:
    if module == "__main__" or str(module).startswith(("envpool_svc", "envpool_workers")):
        return or_main and module == "__main__"
    loaded = sys.modules.get(module or "")
    # A package without an __init__.py has a folder, but no file.
    file = getattr(loaded, "__file__", None) or next(iter(getattr(loaded, "__path__", ())), None)
    return isinstance(file, str) and is_scripts_own(file)


def _is_importable(value: Any) -> bool:
    try:
        found = operator.attrgetter(value.__qualname__)(sys.modules[value.__module__])
    except (AttributeError, KeyError):
        return False
    return value.__module__ != "__main__" and found is value


def _is_users_class(cls: type) -> bool:
    return _is_users(cls.__module__) or not _is_importable(cls)


def _function_in(value: Any) -> Any:
    """Return the function in a static method, class method or property, and any other value as it is."""
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return value.fget if isinstance(value, property) else value


def _is_own_attribute(cls: type, name: str, value: Any) -> bool:
    """Whether a class's attribute is the user's, and not the bookkeeping of Python, `abc` or `enum`."""
    if type(function := _function_in(value)) is types.FunctionType:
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


def _cell() -> types.CellType:
    return types.CellType()


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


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
        names |= {name: value for name, value in values.items() if value is not _MISSING}


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    is_special = (
        tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg()
    )
    if is_special or tensor.layout is not torch.strided:
        return NotImplemented
    data, memory = tensor.detach().cpu(), None
    if data.numel():
        strides = [stride * data.itemsize for stride in data.stride()]
        memory, _ = _span(data.data_ptr(), data.shape, strides, data.itemsize, data)
    arguments = memory, data.dtype, tuple(data.shape), data.stride(), type(tensor), tensor.requires_grad
    return _tensor, arguments, vars(tensor) or None, None, None, _set_attributes


def _tensor(memory: Any, dtype: Any, shape: Any, strides: Any, kind: type, requires_grad: bool) -> Any:
    if memory is None:
        tensor = torch.empty(shape, dtype=dtype)
    else:
        tensor = torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    if type(memory) is np.ndarray and len(memory) < _MAX_CLONED_BYTES and tensor.is_contiguous():
        tensor = tensor.clone()  # A scratch tensor may be resized, which needs memory of torch's own.
    return tensor.detach().requires_grad_() if requires_grad else tensor


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _memory(start: int, stop: int, owner: Any) -> pickle.PickleBuffer:
    """Return the bytes between two addresses, with no copy. The result keeps their `owner` alive."""
    interface = {"version": 3, "typestr": "|u1", "shape": (stop - start,), "data": (start, False)}
    return pickle.PickleBuffer(np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner)))


def _span(address: int, shape: Any, strides: Any, itemsize: int, owner: Any) -> tuple[Any, int]:
    """Return the memory over which an array is spread, and the offset of its first item in that."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    return _memory(address - before, address + before + sum(reaches) + itemsize, owner), before


def _merged(buffers: list[pickle.PickleBuffer]) -> tuple[list[pickle.PickleBuffer], list[tuple[int, slice]]]:
    """Return regions of memory, and each buffer's part of one. Views of one array share their region."""
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    regions: list[list[int]] = []
    parts = {}
    for start, at in sorted((array.ctypes.data, at) for at, array in enumerate(arrays)):
        stop = start + len(arrays[at])
        if not regions or start >= regions[-1][1]:
            regions.append([start, stop])
        first, regions[-1][1] = regions[-1][0], max(regions[-1][1], stop)
        parts[at] = len(regions) - 1, slice(start - first, stop - first)
    return [_memory(start, stop, arrays) for start, stop in regions], [parts[at] for at in range(len(arrays))]
