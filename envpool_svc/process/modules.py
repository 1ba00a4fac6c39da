"""Carries into a worker what the script has changed in its modules.

A worker imports a module afresh, and only then can anyone tell what the script has changed in it. So the
script sends the values of its modules, and the worker sets those that differ from what its own import made.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import dis
import enum
import functools
import importlib
import inspect
import io
import os
import pickle
import random
import re
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.common import unpickle
from envpool_svc.objects.arrays import is_shared, is_tensor, merge, split
from envpool_svc.objects.code import (
    CACHE_WRAPPER,
    OUR_PACKAGES,
    codes_in,
    function_in,
    is_a,
    is_users,
    is_users_file,
    package,
)
from envpool_svc.objects.parts import (
    MISSING,
    SCALARS,
    closure_of,
    defaults_of,
    get_part,
    overwriter,
    parts_of,
    set_part,
    with_parts,
)
from envpool_svc.objects.pickler import ResultOf, can_pickle
from envpool_svc.objects.summaries import summary
from envpool_svc.process import guards
from envpool_svc.process.captures import CapturePickler
from envpool_svc.process.imports import around_imports

_CONTAINERS = frozenset({dict, list, tuple, set, frozenset, np.ndarray})
_NEVER_CARRIED = {"__main__", "__mp_main__", *OUR_PACKAGES, "cloudpickle", "psutil"}
_NEVER_CARRIED |= {"numpy", "torch", "tensordict", "torchrl", "pytest", "_pytest", *sys.stdlib_module_names}
# Reading a module takes time. So of a large package, and of the tools that trainers bring along, only
# the modules that a factory names are read.
_MAX_PACKAGE_MODULES = 200
_TOOLS = {"charset_normalizer", "cv2", "dateutil", "filelock", "fontTools", "fsspec", "functorch", "google"}
_TOOLS |= {"idna", "jinja2", "matplotlib", "mpl_toolkits", "mpmath", "mujoco", "optree", "packaging", "ray"}
_TOOLS |= {"pygments", "pyparsing", "rich", "scipy", "setuptools", "tensorboard", "torchgen", "tqdm"}
_TOOLS |= {"typing_extensions", "urllib3"}
_MAX_BYTES = {True: 64 << 20, False: 16 << 10}  # For one value, by whether it is known to be the user's.
_MAX_DEPTH = 4
_PLAIN_PACKAGES = ("numpy", "pathlib", "collections", "builtins", "_pickle")
_SETTINGS_CLASS = re.compile("config|setting|option|param|namespace", re.IGNORECASE)
# Libraries such as gin and OmegaConf keep what the script has told them in private dicts with these names.
_SETTINGS_DICT = re.compile("_(config|settings|options|resolvers)", re.IGNORECASE)

_RESULT = "()"  # In a path, this leads from a cached function to its result.

Path = tuple[Any, ...]
"""The attributes and dict keys that lead from a module to a value."""
Place = tuple[str, Path]
"""The name of a module, and a path in it."""


class _Value(NamedTuple):
    """A value that is no scalar."""

    mark: bytes | str  # This is the same in two processes unless their values differ.
    data: bytes | None  # Its pickle, if it can be pickled.
    identity: int
    is_setting: bool = False  # It is known to be one, as when it holds the user's own code.


class _Module(NamedTuple):
    """A module as the script has it."""

    file: str
    values: dict[Path, Any]
    names: dict[Path, list[str]]  # All the names in the module, and in each class or object that was read.


class _Tie(NamedTuple):
    """Values in the user's modules that share memory or a mutable object, and so are pickled together."""

    data: bytes
    sharers: list[list[Place]]  # For each such memory or object, the places that have it.


class Captured(NamedTuple):
    """The values in the script's modules."""

    modules: dict[str, bytes]  # By name, the pickle of a _Module.
    ties: list[_Tie]


def capture(named: Collection[str]) -> Captured:
    """Return the values of each of the script's modules. `named` are the modules that the factories name."""
    packages = defaultdict(list)
    for name, module in list(sys.modules.items()):
        # To look into a lazy module would import it.
        is_loaded = type(module).__getattribute__ is ModuleType.__getattribute__
        if is_loaded and (top := name.partition(".")[0]) not in _NEVER_CARRIED:
            packages[top].append((name, module))
    readers = {
        name: _Reader(module)
        for top, modules in packages.items()
        for name, module in modules
        if name in named or (len(modules) <= _MAX_PACKAGE_MODULES and top not in _TOOLS)
        if str(vars(module).get("__file__")).endswith(".py") and module.__name__ == name
    }
    pickles = {
        name: pickle.dumps(_Module(each.file, each.values, each.names)) for name, each in readers.items()
    }
    own = {
        (name, path): value
        for name, each in readers.items()
        if each.is_own
        for path, value in each.picklers.items()
    }
    return Captured(pickles, list(_ties(_sharers(own))))


def _sharers(picklers: dict[Place, _ValuePickler]) -> list[list[Place]]:
    """Return, for each region of memory or mutable object that values share, the places of those values."""
    spans = [(place, span) for place, pickler in picklers.items() for span in pickler.spans]
    holders: dict[object, list[Place]] = defaultdict(list)
    for (place, _), (region, _) in zip(spans, merge([span for _, span in spans])[1], strict=True):
        holders["region", region].append(place)
    for place, pickler in picklers.items():
        for identity in pickler.mutable_parts():
            holders[identity].append(place)
    return [places for places in holders.values() if len(places) > 1]


def _ties(sharers: list[list[Place]]) -> Iterator[_Tie]:
    """Pickle together the values that share something, directly or through other values."""
    groups: dict[Place, frozenset[Place]] = {}
    for places in set(map(frozenset, sharers)):
        group = places.union(*(groups.get(place, ()) for place in places))
        groups |= dict.fromkeys(group, group)
    for group in set(groups.values()):
        pickler = _ValuePickler(in_band=False)
        data = pickler.dumps({(name, path): _get(sys.modules[name], path) for name, path in group})
        regions, spans = merge(pickler.spans)
        buffers: Any = ResultOf(split, regions.__getitem__, spans)
        data = pickle.dumps(ResultOf(functools.partial(unpickle, buffers=buffers), data), 5)
        yield _Tie(data, [places for places in sharers if places[0] in group])


class _Reader:
    """Reads the values of a module, of its classes, and of the objects in it that hold settings.

    In an installed package it reads only plain values, and the user's own functions and classes.

    Attributes:
        values: a scalar or a _Value for each path.
        names: for the module and each class or object that it reads, all the names in that.
        picklers: by path, the pickler of the value, whose memo shows the objects that the value is made of.
    """

    def __init__(self, module: ModuleType) -> None:
        self._home, self.file = module.__name__, str(module.__file__)
        self.is_own = is_users_file(self.file)
        self.values: dict[Path, Any] = {}
        self.names: dict[Path, list[str]] = {}
        self.picklers: dict[Path, _ValuePickler] = {}
        self._read_members((), vars(module))

    def is_deletable(self, path: Path) -> bool:
        """Whether only the script can have made a name missing. An import adds submodules, for one."""
        value = _get(sys.modules[self._home], path)
        is_code = type(function_in(value)) is FunctionType or isinstance(value, type)
        return not isinstance(value, ModuleType) and (path in self.values or (self.is_own and is_code))

    def _read_members(self, path: Path, members: Any) -> None:
        values, is_own = self.values, self.is_own
        self.names[path] = [name for name in list(members) if type(name) is str]
        for name, value in list(members.items()):
            kind = type(value)
            if kind is FunctionType:
                code = value.__code__
                if is_own or code.co_name != name or is_users_file(code.co_filename):
                    self._read_function((*path, name), value)
            elif type(name) is not str or name.startswith(("__", "_abc_")):
                continue
            elif len(path) < _MAX_DEPTH:
                try:
                    if kind in SCALARS:
                        values[(*path, name)] = value
                    else:
                        self._read((*path, name), value)
                except Exception:
                    continue  # A proxy may refuse to be looked at, and then it is no setting.

    def _read_function(self, path: Path, value: Any) -> None:
        function = function_in(value)
        if type(function) is not FunctionType:
            return
        code, defaults = function.__code__, function.__defaults__
        if code.co_filename == self.file and code.co_name == path[-1]:
            # It is where its `def` put it, but a default may come from a setting of another module.
            if self.is_own and value is function and defaults and SCALARS.issuperset(map(type, defaults)):
                self._pickle((*path, "__defaults__"), defaults)
        # A function that a package has made with `exec` has neither a file nor a module.
        elif self.is_own or (function.__module__ and is_users_file(code.co_filename)):
            self._pickle(path, value, _mark(function), is_setting=True)
        elif code.co_filename == self.file and function.__globals__.get(code.co_name) is function:
            self._pickle(path, value, code.co_name)  # Another function of this module has taken its place.

    def _read(self, path: Path, value: Any) -> None:
        kind = type(value)
        if self.is_own and kind is CACHE_WRAPPER and _has_cached_settings(path[-1], value):
            self._pickle((*path, _RESULT), value())
        if issubclass(kind, type):
            if getattr(value, "__module__", "") == self._home and value.__name__ == path[-1]:
                if not issubclass(value, enum.Enum):
                    self._read_members(path, vars(value))
            elif self.is_own or _is_users(value):
                self._pickle(path, value, f"{value.__module__}.{value.__qualname__}", is_setting=True)
        elif kind in (staticmethod, classmethod, property):
            self._read_function(path, value)
        elif issubclass(kind, ModuleType):
            # A package gets each submodule as an attribute, and the worker need not import them all.
            if self.is_own and path[-1].isidentifier() and value.__name__ != f"{self._home}.{path[-1]}":
                self._pickle(path, value, value.__name__)
        elif not self.is_own:
            # The registries of Gymnasium and PettingZoo are large, and Gymnasium's is sent by itself.
            if kind in _CONTAINERS or issubclass(kind, (dict, enum.Enum, PurePath, np.generic)):
                if not path[-1].endswith("registry") and (path[-1][0] != "_" or kind is dict):
                    self._pickle(path, value, is_setting=bool(_SETTINGS_DICT.fullmatch(path[-1])))
            elif kind is np.ufunc or _is_users(kind):
                self._pickle(path, value)
            elif _holds_settings(kind, self._home):
                self._read_members(path, getattr(value, "__dict__", {}))
        elif hasattr(kind, "__get__") and len(path) > 1 and not callable(value):
            return  # A descriptor, such as a slot, is part of its class's code.
        elif not self._pickle(path, value) and (isinstance(value, dict) or _holds_settings(kind, self._home)):
            self._read_members(path, value if isinstance(value, dict) else getattr(value, "__dict__", {}))

    def _pickle(self, path: Path, value: Any, mark: bytes | str = "", is_setting: bool = False) -> bool:
        pickler = _ValuePickler(_Bounded(_MAX_BYTES[self.is_own or is_setting]))
        pickler.is_plain_only = not (self.is_own or is_setting or mark)
        try:
            data = pickler.dumps(value)
        except Exception:
            if self.is_own:
                self.values[path] = _Value(mark or _mark_of_unpicklable(value), None, id(value))
            return False
        if type(value) in (set, frozenset) and {str}.issuperset(map(type, value)):
            mark = pickle.dumps(sorted(value))  # Each process orders a set of strings in its own way.
        self.values[path] = _Value(mark or data, data, id(value), is_setting or pickler.has_users_code)
        self.picklers[path] = pickler
        return True


class _Bounded(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise pickle.PicklingError("it is too large")
        return super().write(data)


class _ValuePickler(CapturePickler):
    """Leaves out the state of an unseeded generator, since every worker is to draw other values from it.

    Args:
        in_band: whether the memory of arrays is in the pickle, or only in `spans`.

    Attributes:
        is_plain_only: refuses the objects of installed packages, since to unpickle one may import anything.
        has_users_code: whether it has then met a class or function of the user's.
    """

    is_plain_only = has_users_code = False

    def __init__(self, file: io.BytesIO | None = None, in_band: bool = True) -> None:
        self.spans = spans = list[pickle.PickleBuffer]()
        super().__init__(file, buffer_callback=lambda span: spans.append(span) or in_band)  # type: ignore[func-returns-value]

    def mutable_parts(self) -> list[int]:
        """Return the ids of the containers, arrays and objects of the user's that have been pickled."""
        kinds = {identity: type(part) for identity, (_, part) in self.memo.copy().items()}
        mutable = {kind for kind in set(kinds.values()) if _is_mutable(kind)}
        return [identity for identity, kind in kinds.items() if kind in mutable]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_own_generator = kind in guards.GENERATORS and id(value) not in self.generators
        # Only a worker can tell whether a `random.Random` has a seed.
        if is_own_generator and (kind is random.Random or not guards.is_seeded(value)):
            return np.random.default_rng if kind is np.random.Generator else kind, ()
        if is_a(value, "gin.config", "ConfigurableReference"):
            module = value.configurable.wrapped.__module__
            return _GinReference, (module, value.scoped_selector, value.evaluate)
        if not self.is_plain_only:
            return super().reducer_override(value)
        named = value if isinstance(value, type | FunctionType) or value is pickle.loads else kind
        if _is_users(named):
            self.has_users_code = True
            return pickle.loads, (CapturePickler().dumps(value),)
        if package(named) in _PLAIN_PACKAGES or isinstance(named, enum.EnumMeta):
            return NotImplemented
        raise pickle.PicklingError("it is not plain")


@dataclasses.dataclass
class _GinReference:
    """Stands in for gin's `@name` or `%name`, which cannot be pickled. Gin resolves one by `deepcopy`."""

    module: str
    selector: str
    evaluate: bool

    def __deepcopy__(self, memo: Any) -> Any:
        importlib.import_module(self.module)
        reference = sys.modules["gin.config"].ConfigurableReference(self.selector, self.evaluate)
        return reference.__deepcopy__(memo)


class Carrier:
    """Sets the script's values in each module of a worker, once the import that brought it in is over.

    Args:
        captured: what `capture` returned.
        num_envs, can_choose: the pool's number of envs, and whether they can be told apart. These decide
            whether a generator in a module could make envs alike.
    """

    def __init__(self, captured: Captured, num_envs: int, can_choose: bool) -> None:
        (self._captured, self._ties), self._envs = captured, (num_envs, can_choose)
        self._variables = dict(os.environ)
        self._imports = threading.local()
        self._unchanged: set[int] = set()  # The ids of the objects in values that the script left alone.
        self._carried: dict[int, Any] = {}  # By its id in the script, each object that has been carried.
        self._as_in_script: set[Place] = set()  # The places that have the script's value.
        self._lacking: list[tuple[ModuleType, Path, object]] = []
        self._unseeded: list[Any] = []
        guards.note_seeds()
        around_imports(
            lambda name, file: name in self._captured or _is_carried_as_own(name, file), self._importing
        )
        self._carry([sys.modules[name] for name in self._captured if name in sys.modules])

    def check(self) -> None:
        """Raise TypeError if a value could not be carried, and the worker has not set it itself either."""
        for module, path, imported in self._lacking:
            if _get(module, path) is imported:
                raise TypeError(
                    f"The script has set {'.'.join((module.__name__, *path))} to a value that cannot be sent "
                    "to a worker, since it cannot be pickled or is larger than 64 MiB. Set it in "
                    "worker_init or in the factory."
                )

    def reseed(self) -> None:
        """In a fork, give new entropy to the unseeded generators that the user's modules have made."""
        for generator in self._unseeded:
            guards.reseed(generator)

    @contextlib.contextmanager
    def _importing(self, module: ModuleType) -> Iterator[None]:
        # Until the outermost import is over, a value may refer to a module that is only half made.
        is_outermost = not hasattr(self._imports, "done")
        done = vars(self._imports).setdefault("done", [])
        try:
            yield
            done.append(module)
        finally:
            if is_outermost:
                del self._imports.done
                self._carry(done)

    def _carry(self, modules: list[ModuleType]) -> None:
        # All modules are compared before any is changed, since they may hold the same objects.
        changes = [source for module in modules if (source := self._compare(module))]
        names = (
            [name for name, value in os.environ.items() if self._variables.get(name) != value]
            if changes
            else []
        )
        reads_variable = any(name in _code(module).constants for name in names for module in modules)
        for source in changes:
            for path in source.settings(reads_variable):
                self._set(source, path, source.changed[path])
        if own := [module for module in modules if is_users_file(str(module.__file__))]:
            imported = {module.__name__ for module in own}
            for tie in self._ties:
                if any(name in imported for places in tie.sharers for name, _ in places):
                    self._restore(tie)
            self._unseeded += guards.guard_modules(own, *self._envs)

    def _compare(self, module: ModuleType) -> _Changes | None:
        if module.__name__ not in self._captured:
            return None
        ours, (file, theirs, names) = _Reader(module), pickle.loads(self._captured.pop(module.__name__))
        changed = {
            path: each for path, each in theirs.items() if not _is_same(each, ours.values.get(path, MISSING))
        }
        for holder, own_names in ours.names.items():
            deleted = [(*holder, name) for name in set(own_names).difference(names.get(holder, own_names))]
            changed |= {path: MISSING for path in deleted if ours.is_deletable(path)}
        self._as_in_script.update((module.__name__, path) for path in ours.picklers if path not in changed)
        self._unchanged.update(
            *(each.memo.copy() for path, each in ours.picklers.items() if path not in changed)
        )
        # On another node a package may lie elsewhere, and be of another release.
        is_same_code = ours.is_own or file == module.__file__
        return _Changes(module, ours.is_own, file, changed) if changed and is_same_code else None

    def _set(self, source: _Changes, path: Path, value: Any) -> None:
        holder, old = _get(source.module, path[:-1]), _get(source.module, path)
        if holder is MISSING or holder is None:
            return
        try:
            if type(value) is _Value:
                if value.identity not in self._carried:
                    new = unpickle(value.data)  # type: ignore[arg-type]
                    self._carried[value.identity] = self._merge(old, new)
                value = self._carried[value.identity]
            set_part(holder, path[-1], value)
            self._as_in_script.add((source.module.__name__, path))
        except Exception:
            if source.is_own:
                self._lacking.append((source.module, path, old))

    def _restore(self, tie: _Tie) -> None:
        """Make values that each equal the script's have in common what they have in common there."""
        wanted = [[place for place in places if place in self._as_in_script] for places in tie.sharers]
        picklers = {place: _ValuePickler(in_band=False) for place in set().union(*wanted)}
        with contextlib.suppress(Exception):  # An env may have put into a value what cannot be pickled.
            for (name, path), pickler in picklers.items():
                pickler.dump(_get(sys.modules[name], path))
            if sum(len(each[1:]) for each in _sharers(picklers)) < sum(len(each[1:]) for each in wanted):
                values = self._carried[id(tie)] = self._carried.get(id(tie)) or pickle.loads(tie.data)
                for name, path in picklers:
                    set_part(_get(sys.modules[name], path[:-1]), path[-1], values[name, path])

    def _merge(self, old: Any, new: Any) -> Any:
        """Return `new`, or else `old` changed to equal it, since a default argument may hold `old` too."""
        if type(old) is not type(new) or id(old) in self._unchanged:
            return new
        self._unchanged.add(id(old))
        if isinstance(old, np.ndarray) and (is_shared(new) or not old.flags.owndata):
            return new
        is_plain_object = _is_mutable(type(old)) and hasattr(old, "__dict__") and not is_tensor(old)
        if isinstance(old, dict | list | set | deque) or is_plain_object:
            before = parts_of(old)
            # An attribute that the pickle had to leave out, such as a lock, stays.
            parts = {
                name: part
                for name, part in before.items()
                if type(name) is str and not can_pickle(part, _ValuePickler(in_band=False))
            }
            parts |= {key: _older(before.get(key), part) for key, part in parts_of(new).items()}
            return with_parts(old, parts)
        if isinstance(old, np.ndarray) and (overwrite := overwriter(old, new)):
            overwrite()
            return old
        return new


class _Write(NamedTuple):
    """One function's assignment to a name of its module or of a class."""

    is_setter: bool  # It takes an argument and stores no constant, as `set_level(level)` does.
    is_lazy: bool  # It reads the name too, as a cache, a counter or a first-use test does.
    notes_first_use: bool  # It reads the name first, and then stores a constant.
    others: set[str]  # All the names that it assigns.


@dataclasses.dataclass
class _Changes:
    """The values of a module that differ in the script.

    Not all are settings. A module also keeps records of its own process, such as a note that it has started.
    """

    module: ModuleType
    is_own: bool
    file_in_script: str
    changed: dict[Path, Any]

    def settings(self, reads_variable: bool) -> Iterator[Path]:
        """Yield the paths to carry. `reads_variable`: the import read a variable that the worker has set."""
        code, changed = _code(self.module), self.changed
        lost = {path for path, value in changed.items() if type(value) is _Value and value.data is None}
        lost_names = {path[-1] for path in lost}
        for path, value in changed.items():
            name, old, writes = path[-1], _get(self.module, path), code.writes(path[-1])
            if any(path[:end] in lost for end in range(1, len(path))):
                continue
            is_computed = old is not MISSING and name not in code.literals
            if is_computed and (reads_variable or self._is_of_this_process(old, value)):
                continue
            if path in lost:
                is_setting = not any(write.is_lazy for write in writes)
            elif any(write.others & lost_names for write in writes):
                is_setting = False  # The worker will run that function itself.
            elif self.is_own:
                is_setting = not (value is True and any(write.notes_first_use for write in writes))
            else:
                is_public = not any(step.startswith("_") for step in path)
                is_setting = any(write.is_setter for write in writes) or (is_public and not writes)
                is_setting |= type(value) is _Value and value.is_setting
            if is_setting:
                yield path

    def _is_of_this_process(self, old: object, value: object) -> bool:
        if type(old) is int and type(value) is int:
            return old == os.getpid() or min(old, value) > 1 << 40  # The latter are addresses.
        return (
            self.file_in_script != self.module.__file__
            and os.sep in str(old)
            and isinstance(old, str | PurePath)
        )


class _Code:
    """What a module's bytecode says about the names in it."""

    def __init__(self, module: ModuleType) -> None:
        loader: Any = module.__loader__
        self._source = functools.partial(loader.get_source, module.__name__)
        codes = list(codes_in(loader.get_code(module.__name__)))
        self._functions = [code for code in codes if code.co_flags & inspect.CO_OPTIMIZED]
        self.constants = {each for code in codes for each in code.co_consts if type(each) is str}

    @functools.cached_property
    def literals(self) -> set[str]:
        """The names that the module or a class in it sets without reading any other name."""
        pairs: list[tuple[ast.AST, ast.AST | None]] = []
        for node in ast.walk(ast.parse(self._source())):
            if isinstance(node, ast.Assign | ast.AnnAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                pairs += [(target, node.value) for target in targets]
        for target, value in pairs:
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                pairs += zip(target.elts, value.elts, strict=False)
        return {
            target.id
            for target, value in pairs
            if isinstance(target, ast.Name) and value and ast.Name not in map(type, ast.walk(value))
        }

    def writes(self, name: str) -> list[_Write]:
        """Return how the module's functions assign to `name`, or add to a container of that name."""
        found = []
        for code in (code for code in self._functions if name in code.co_names):
            steps, stores = list(dis.get_instructions(code)), {}
            for at, step in enumerate(steps):
                if step.opname == "STORE_GLOBAL":
                    stores[step.argval] = steps[at - 1]
                elif step.opname == "STORE_ATTR" and steps[at - 1].argval != "self":
                    stores[step.argval] = steps[at - 2]
            reads = [step.opname.startswith("LOAD") for step in steps if step.argval == name]
            if name in stores:
                is_constant = stores[name].opname == "LOAD_CONST"
                is_setter = code.co_argcount > 0 and not (any(reads) or is_constant)
                found.append(_Write(is_setter, any(reads), reads[0] and is_constant, set(stores)))
            elif any(_adds_to(name, steps[at : at + 5]) for at in range(len(steps))):
                found.append(_Write(False, True, False, set(stores)))
        return found


_code = functools.lru_cache(maxsize=256)(_Code)


def _adds_to(name: str, steps: list[dis.Instruction]) -> bool:
    adding = ("append", "add", "setdefault", "update", "extend", "insert")
    return steps[0].argval == name and any(
        step.opname == "STORE_SUBSCR" or (step is steps[1] and step.argval in adding) for step in steps[1:]
    )


def _is_same(theirs: Any, ours: Any) -> bool:
    if type(theirs) is not type(ours):
        return False
    return theirs.mark == ours.mark if type(ours) is _Value else theirs == ours or repr(theirs) == repr(ours)


def _older(old: Any, new: Any) -> Any:
    """Return `old` if it equals `new`, so that it stays the object that other values refer to."""
    if type(old) is type(new) and type(old) not in SCALARS:
        with contextlib.suppress(Exception):
            if _mark(old) == _mark(new):
                return old
    return new


def _mark(value: Any) -> bytes | str:
    if type(value) is not FunctionType:
        return CapturePickler().dumps(value)
    code, held = value.__code__, closure_of(value) | defaults_of(value)
    scalars = [pair for pair in held.items() if type(pair[1]) in SCALARS]
    return f"{os.path.basename(code.co_filename)} {code.co_name} {code.co_firstlineno} {scalars}"


def _mark_of_unpicklable(value: Any) -> str:
    if type(value) is np.ndarray:
        return summary(value)
    return f"{type(value).__name__} {len(value) if type(value) in _CONTAINERS else ''}"


def _holds_settings(kind: type, home: str) -> bool:
    if home and package(kind) not in (home.partition(".")[0], "types", "argparse"):
        return _is_users(kind)
    return bool(_SETTINGS_CLASS.search(kind.__name__)) or dataclasses.is_dataclass(kind) or _is_users(kind)


def _has_cached_settings(name: str, function: Any) -> bool:
    """Whether a function such as `get_config()` has cached a result, which the script may have changed."""
    is_getter = _SETTINGS_CLASS.search(name) and not inspect.signature(function).parameters
    return bool(is_getter and function.cache_info().currsize and can_pickle(function(), _ValuePickler()))


def _is_mutable(kind: type) -> bool:
    is_data = issubclass(kind, dict | list | set | deque | np.ndarray) or kind.__name__ in (
        "Tensor",
        "Parameter",
    )
    return is_data or (_holds_settings(kind, "") and not issubclass(kind, enum.Enum | type | tuple))


def _is_users(code: Any) -> bool:
    """Whether a function or a class is from the script or from one of the user's own modules."""
    module = str(getattr(code, "__module__", ""))
    if type(code) is FunctionType:
        return module == "__main__" or _is_carried_as_own(module, code.__code__.co_filename)
    return module in sys.modules and is_users(module)


def _is_carried_as_own(module: str, file: str) -> bool:
    return module.partition(".")[0] not in _NEVER_CARRIED and is_users_file(file)


def _get(holder: Any, path: Path) -> Any:
    if path[-1:] != (_RESULT,):
        return functools.reduce(get_part, path, holder)
    with contextlib.suppress(Exception):  # The env that calls it gets the same error.
        return _get(holder, path[:-1])()
    return MISSING
