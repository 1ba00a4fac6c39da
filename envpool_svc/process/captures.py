"""Pickles what a factory captures, so that each env can load a copy of its own.

Copies cost little where they can: a worker loads once what cannot change, such as long strings and code that
captures nothing mutable, and it maps large arrays copy-on-write. Memory that is shared stays shared.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import io
import logging
import mmap
import os
import pickle
import pkgutil
import re
import struct
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from envpool_svc.common import ClassKeepingUnpickler, holds_classes
from envpool_svc.objects import arrays, classes, code
from envpool_svc.objects.code import captured_by, is_a, names_in, travels_by_value
from envpool_svc.objects.parts import SCALARS, never_freed, walk
from envpool_svc.objects.pickler import Pickler, ResultOf, can_pickle, global_generators
from envpool_svc.process import guards, registry
from envpool_svc.protocol.segment import map_over

Scope = dict[Any, Any]
"""What the pickles that one env loads have in common: the script's globals, and its copies of classes."""

# Nothing in these can change, unless it lies in what `_parts_of_constant` returns for them.
_DATA = (*SCALARS, range, tuple, frozenset, enum.Enum, PurePath, np.generic, np.dtype, re.Pattern)
_CODE = (type, ModuleType, CodeType, FunctionType, MethodType, BuiltinFunctionType, type(dict.get), np.ufunc)
# A copy of such a class would not catch the same errors, or would not have the same members.
_NEVER_COPIED = (BaseException, enum.Enum, type)
_SCOPE = object()  # In a pickle, this stands for the Scope that loads it.
_ANY_GLOBAL = "globals"  # A function that calls this may set any global.
_OFFSET = struct.Struct("<Q")
_ALIGNMENT = 64
_MIN_MAPPED_BYTES = 64 << 10
_MIN_CONSTANT_CHARACTERS = 200
_MAX_GAP_BYTES = 16 << 20
_REMEDY = (
    "Create that object inside the factory, from an env_index parameter if envs must differ. To share a "
    "queue, lock or value with the script, take it from a multiprocessing.Manager()."
)
_CREATOR_REMEDY = (
    "A transform such as VecNorm or TrajCounter shares its statistics through these. Put that transform "
    "outside the pool: TransformedEnv(pool.as_torchrl(), transform)."
)


class Capture(NamedTuple):
    """A value of the script's that `uses` envs get a copy of. Errors call it `what`."""

    what: str
    value: Any
    uses: int
    is_called_alike: bool = False  # It is a factory that several envs call, without `env_index`.


class Captures(NamedTuple):
    """All that the envs of a pool get copies of."""

    values: Sequence[Capture]  # The factories, and then the dicts of arguments.
    specs: dict[str, Any]  # Gymnasium's registrations, by id.
    num_envs: int
    can_choose: bool  # Whether the envs can be told apart, so that each may pick its own generator.
    worker_init: Capture | None = None


class Sealed(NamedTuple):
    """A pickle whose constants and arrays are in a Store. `spans` are indices of the Store's `places`."""

    data: bytes
    spans: list[int]


@dataclass
class Store:
    """The parts that the pickles of one pool have in common. It is sent to the workers with them."""

    constants: list[Any] = field(default_factory=list)  # Each is Sealed, or a function that returns it.
    places: list[arrays.Place] = field(default_factory=list)
    regions: list[Any] = field(default_factory=list)  # Each is bytes, or a slice of the file `fd`.
    fd: int = -1

    def written_to(self, file: BinaryIO) -> Store:
        """Write the large regions, which envs will map, and return a Store that refers to them."""
        regions: list[Any] = []
        for region in self.regions:
            is_small = len(region) < _MIN_MAPPED_BYTES
            start = 0 if is_small else file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            regions.append(bytes(region) if is_small else slice(start, start + file.write(region)))
        file.flush()
        return replace(self, regions=regions, fd=file.fileno())


def write_recipe(recipe: Any, file: BinaryIO) -> None:
    """Write the large arrays, the pickle of the rest of the recipe, and where that pickle starts."""
    script = recipe.script._replace(store=recipe.script.store.written_to(file))
    start = file.tell()
    pickle.dump(recipe._replace(script=script), file)
    file.write(_OFFSET.pack(start))


def read_recipe(fd: int) -> Any:
    """Return the recipe in a file that `write_recipe` wrote, less its large arrays."""
    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as data:
        recipe = pickle.loads(data[_OFFSET.unpack(data[-_OFFSET.size :])[0] :])
    recipe.script.store.fd = fd
    return recipe


class CapturePickler(Pickler):
    """Keeps shared memory shared, and refuses what can be neither copied nor shared."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) or (arrays.is_tensor(value) and value.is_cpu):
            if arrays.is_shared(value):
                return arrays.reduce_view(value, _link_to)
            if type(value) in (np.ndarray, np.memmap) and _is_scattered(value):
                return np.asarray, (np.ascontiguousarray(value),)
            if type(value) in (np.ndarray, np.memmap) or arrays.is_tensor(value):
                return arrays.reduce_view(value)
        if type(value) is code.CACHE_WRAPPER and not code.is_importable(value):
            # It would be pickled by a name that workers lack. Each copy starts with an empty cache.
            return _with_cache, (value.__wrapped__, value.cache_parameters())
        if value is os.environ:
            return pkgutil.resolve_name, ("os:environ",)
        is_file = isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr)
        if is_file and "+" in getattr(value, "mode", ""):
            raise TypeError("what envs write to a copy of an open file would be lost")
        if is_a(value, "multiprocessing.connection", "Connection"):
            raise TypeError("one end of a Pipe cannot be used by several envs and their replacements")
        if isinstance(value, ctypes.Array | ctypes.Structure) and arrays.is_shared(value):
            raise TypeError("a multiprocessing array can be shared only as np.frombuffer(array)")
        return super().reducer_override(value)


def _with_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class Packer:
    """Pickles the Captures of a pool into one Store, in the caller.

    Args:
        rebound: the names of the variables that the code assigns to, from an earlier Packer.
        guarded: the ids of the generators that envs must not draw from.

    Attributes:
        worker_init, pickles, registrations: the pickles of the three parts of `captures`.
        after_init: the pickles, as Captures, of the values that `worker_init` may change. A worker loads
            each of these only once, after that call, and then copies it for its envs.
        modules: those that the pickles refer to.
    """

    def __init__(self, captures: Captures, rebound: Iterable[str] = (), guarded: Iterable[int] = ()) -> None:
        self.rebound, self.guarded = set(rebound), set(guarded)
        self.modules = registry.entry_modules()
        self.spans: list[pickle.PickleBuffer] = []
        self.generators: dict[int, list[Any]] = {}  # By the id of each pickle, the generators in it.
        self._init_memo: dict[int, tuple[int, Any]] = {}  # By id, each object of worker_init and its number.
        self._set_by_init: set[str] = set()
        self._constants: list[Any] = []
        self._places: dict[int, tuple[int, Any]] = {}  # By id, each constant's place, and the constant.
        self._waiting: set[int] = set()  # The ids of the pickles for `after_init`.
        # A pickler asks about a class once for each of its instances.
        self._travels_by_value = functools.cache(travels_by_value)
        self._is_constant_code = functools.cache(self._holds_only_constants)

        self.worker_init = captures.worker_init and self._pack(captures.worker_init, self._dump_init)
        self.pickles = [self._pack(each, self._dump) for each in captures.values]
        self.registrations = registry.export(
            captures.specs, lambda what, spec: self._pack(Capture(what, spec, captures.num_envs), self._dump)
        )
        pairs = zip(captures.values, self.pickles, strict=True)
        self.after_init = captures._replace(
            values=[each._replace(value=sealed) for each, sealed in pairs if id(sealed) in self._waiting],
            specs={key: each for key, each in self.registrations.specs.items() if id(each) in self._waiting},
            worker_init=None,
        )

    @classmethod
    def of(cls, captures: Captures) -> Any:
        """Return a Packer that has pickled `captures`.

        Raises:
            TypeError: a value cannot be pickled, or its copies would make envs alike. The message names it.
        """
        # The first pass finds the generators and the variables that are assigned to. Few factories have any.
        packer = cls(captures)
        shared = packer._shared_generators(captures)
        for each in filter(None, (*captures.values, captures.worker_init)):
            guards.refuse_plain_draws(each.what, each.value, shared, each.is_called_alike)
        return cls(captures, packer.rebound, shared) if shared or packer.rebound else packer

    def store(self, hold: Callable[[Any], Any] = bytes) -> Store:
        """Return the Store. It has `hold(region)` for the arrays, by default a copy as they are now."""
        regions, places = arrays.merge(self.spans)
        return Store(self._constants, places, list(map(hold, regions)))

    def place_of(self, constant: Any) -> tuple[int, list[Any]]:
        """Return where the Store has a value that is loaded once, and the generators in that value."""
        if id(constant) not in self._places:
            self._constants.append(self._stored(constant))
            self._places[id(constant)] = len(self._constants) - 1, constant
        place, _ = self._places[id(constant)]
        return place, self._generators_in(self._constants[place])

    def is_loaded_once(self, part: Any) -> bool:
        """Whether a part of a value is stored as a constant, and is not copied for each env."""
        kind = type(part)
        if kind is str or kind is bytes:
            return len(part) >= _MIN_CONSTANT_CHARACTERS
        if kind in (int, float, tuple, list, dict):
            return False
        if issubclass(kind, FunctionType | type):
            return self._travels_by_value(part) and self.is_constant(part)
        return self._is_handle(part)

    def is_constant(self, root: Any) -> bool:
        """Whether one copy of a value can serve all envs. Class variables do not count: they stay shared."""
        is_code = issubclass(type(root), FunctionType | type)
        return self._is_constant_code(root) if is_code else self._holds_only_constants(root)

    def _holds_only_constants(self, root: Any) -> bool:
        for value, _, _ in walk([("", root)], _parts_of_constant):
            if type(value) is FunctionType and travels_by_value(value):
                own = value.__code__
                self.rebound.update(*(names_in(each).assigned for each in code.codes_in(own)))
                has_attributes = not all(name.startswith("__") for name in vars(value))
                if has_attributes or not self.rebound.isdisjoint([*names_in(own).globals, *own.co_freevars]):
                    return False
            elif not (isinstance(value, (*_DATA, *_CODE, logging.Logger)) or self._is_handle(value)):
                return False
        return True

    def _is_handle(self, value: Any) -> bool:
        """Whether `value` is shared by nature. Each copy of these would hold file descriptors."""
        is_proxy = is_a(value, "multiprocessing.managers", "BaseProxy")
        return is_proxy or is_a(value, "multiprocessing.shared_memory", "SharedMemory")

    def _stored(self, constant: Any) -> Any:
        return _Packing(self, is_for_env=False).seal(constant)

    def _pack(self, capture: Capture, dump: Callable[[Any], Sealed]) -> Sealed:
        try:
            return dump(capture.value)
        except Exception as error:
            remedy = _CREATOR_REMEDY if type(capture.value).__name__ == "EnvCreator" else _REMEDY
            raise unpicklable(capture.what, capture.value, error, remedy) from error

    def _dump_init(self, worker_init: Any) -> Sealed:
        sealed = (pickler := _Packing(self, is_for_env=False)).seal(worker_init)
        if pickler.stored or not self.is_constant(worker_init):
            self._init_memo, self._set_by_init = pickler.memo.copy(), pickler.stored
        return sealed

    def _dump(self, value: Any) -> Sealed:
        if self._init_memo:
            sealed = (pickler := _Packing(self, is_for_env=False, init_memo=self._init_memo)).seal(value)
            if pickler.refers_to_init or self._set_by_init & pickler.read:
                self._waiting.add(id(sealed))
                return sealed
            del self.generators[id(sealed)]
        return _Packing(self, is_for_env=True).seal(value)

    def _shared_generators(self, captures: Captures) -> set[int]:
        """Return the ids of the generators that several envs would get copies of."""
        specs = {key: each for key, each in self.registrations.specs.items() if self._generators_in(each)}
        holders, unnamed = [], set(specs)
        for capture, sealed in zip(captures.values, self.pickles, strict=True):
            strings = code.strings_in(capture.value) if specs else set()
            named = specs.keys() & {each.rpartition(":")[2] for each in strings}
            unnamed -= named
            holders.append((capture.uses, self._generators_in(sealed, *map(specs.get, named))))
        # A factory may compute an id, so any env may use a registration that no factory names.
        others = [(captures.num_envs, self._generators_in(*map(specs.get, unnamed)))]
        if captures.worker_init:
            holders.append((captures.worker_init.uses, self._generators_in(self.worker_init)))
        return set().union(
            *(guards.shared_generators(each, captures.can_choose) for each in (holders, others))
        )

    def _generators_in(self, *pickles: Any) -> list[Any]:
        found = (generator for each in pickles for generator in self.generators.get(id(each), ()))
        return list({id(generator): generator for generator in found}.values())


class _Once(NamedTuple):
    """Is pickled as `value`, which is loaded once."""

    value: Any


class _Packing(CapturePickler):
    """Pickles one value for a Packer. A persistent id is a constant's place, "scope", or `[number]`.

    Args:
        is_for_env: whether each env will load the pickle. Otherwise the worker loads it once.
        init_memo: by id, the objects of `worker_init` that the pickle may refer to by their numbers.

    Attributes:
        read, stored: the names of the globals that the pickled functions use, and of those that they set.
    """

    def __init__(self, packer: Packer, is_for_env: bool, init_memo: Any = ()) -> None:
        self._packer, self._is_for_env, self._init_memo = packer, is_for_env, init_memo
        self._spans: list[pickle.PickleBuffer] = []
        self._found: list[Any] = []
        self.read, self.stored, self.refers_to_init = set[str](), set[str](), False
        super().__init__(buffer_callback=self._spans.append)

    def seal(self, value: Any) -> Sealed:
        data, packer = self.dumps(value), self._packer
        sealed = Sealed(data, [len(packer.spans) + at for at in range(len(self._spans))])
        packer.spans += self._spans
        packer.generators[id(sealed)] = self._found
        return sealed

    def persistent_id(self, part: Any) -> Any:
        if part is _SCOPE:
            return "scope"
        if id(part) in self._init_memo and not self._packer.is_constant(part):
            self.refers_to_init = True
            return [self._init_memo[id(part)][0]]
        if type(part) is _Once or (self._is_for_env and self._packer.is_loaded_once(part)):
            place, generators = self._packer.place_of(part.value if type(part) is _Once else part)
            self._found += generators
            return place
        return None

    def reducer_override(self, part: Any) -> Any:
        kind = type(part)
        if id(part) not in self.generators and guards.is_generator(part):
            self._found.append(part)
            if id(part) in self._packer.guarded and guards.can_guard(part):
                return guards.reduce_guarded(part)
        self._note_modules(part)
        if issubclass(kind, type) and self._is_for_env and travels_by_value(part):
            arguments = _SCOPE, _Once(classes.original_of(part)), part.__bases__
            members, is_constant = vars(part).items(), self._packer.is_constant
            own = {name: member for name, member in members if not is_constant(tuple(code.code_in(member)))}
            return classes.start_copy, arguments, own, None, None, classes.finish_copy
        reduced = super().reducer_override(part)
        if kind is not FunctionType or reduced is NotImplemented:
            return reduced
        names = names_in(part.__code__)
        self.read |= names.globals | {_ANY_GLOBAL}
        self.stored |= names.stored | (names.globals & {_ANY_GLOBAL})
        # All functions of one module get the same globals in a Scope, whichever pickle they come from.
        make, (own, basics, *arguments), state, _, _, fill = reduced
        shared = ResultOf(dict.setdefault, _SCOPE, ("globals", id(part.__globals__)), basics)
        return make, (own, shared, *arguments), (fill, state), None, None, _fill_function

    def _note_modules(self, part: Any) -> None:
        modules = self._packer.modules
        if type(part) is CodeType:
            modules.update(sys.modules.keys() & part.co_names)
        elif type(part) is ModuleType:
            modules.add(part.__name__)
        elif issubclass(type(part), FunctionType | type):
            modules.update(str(base.__module__) for base in getattr(part, "__mro__", [part]))


def _fill_function(function: Any, filling: tuple[Any, Any]) -> None:
    """Finish an unpickled function as cloudpickle does, but keep the globals that have a value already."""
    (fill, state), before = filling, dict(function.__globals__)
    fill(function, state)
    function.__globals__.update(before)


def _parts_of_constant(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, type) and issubclass(value, _NEVER_COPIED):
        return ()
    if isinstance(value, FunctionType | type) and travels_by_value(value):
        return [*captured_by(value), *(vars(value).items() if type(value) is FunctionType else ())]
    if isinstance(value, MethodType | BuiltinFunctionType) and id(value.__self__) not in global_generators():
        return [("__self__", value.__self__)]
    return enumerate(value) if isinstance(value, tuple | frozenset) else ()


class Unpacker:
    """Loads the pickles of one Store.

    Attributes:
        scopes: by env, the Scope of its present copies.
        own: the Scope of what this process loads once.
        instead: by the id of a pickle, a function that loads its value into a Scope in another way.
    """

    def __init__(self, store: Store) -> None:
        self.scopes: dict[int, Scope] = {}
        self.own: Scope = {}
        self.instead: dict[int, Callable[[Scope], Any]] = {}
        self._store, self._lock = store, threading.RLock()
        self._init_memo: dict[int, Any] = {}

    def begin(self, env: int, pickles: Iterable[Any]) -> list[Any]:
        """Return new copies of these values, for an env that is about to be built."""
        scope = self.scopes[env] = {}
        return [self.load(each, scope) for each in pickles]

    def load(self, stored: Any, scope: Scope) -> Any:
        """Return the Scope's copy of a value. `stored` is Sealed, or a function that returns the copy."""
        with self._lock:
            if id(stored) in self.instead:
                return self.instead[id(stored)](scope)
            if id(stored) not in scope:
                scope[id(stored)] = stored() if callable(stored) else self._unpickle(stored, scope)[0]
            return scope[id(stored)]

    def load_init(self, sealed: Sealed) -> Callable[[], object]:
        """Return `worker_init`, to whose objects the pickles of `Packer.after_init` refer."""
        worker_init, self._init_memo = self._unpickle(sealed, self.own)
        return worker_init

    def unpickle_for(self, env: int, unpickle: Callable[[bytes], Any], data: bytes) -> Any:
        """Return `unpickle(data)`, but leave the classes that envs use as they are, and use this env's."""
        if not holds_classes(data):
            return unpickle(data)
        return ClassKeepingUnpickler(data, None, functools.partial(self._class_for, env)).load()

    def _class_for(self, env: int, existing: type) -> type | None:
        return ChainMap(self.scopes.get(env, {}), self.own).get(existing)

    def _unpickle(self, sealed: Sealed, scope: Scope) -> tuple[Any, dict[int, Any]]:
        """Return the value in a pickle, and all its objects by their numbers."""
        unpacker, store = self, self._store
        mapping = functools.cache(lambda: _map_privately(store.fd))

        def region_at(at: int) -> Any:
            region = store.regions[at]
            return mapping()[region] if type(region) is slice else bytearray(region)

        class Unpickler(ClassKeepingUnpickler):
            def persistent_load(self, key: Any) -> Any:
                if type(key) is not int:
                    return unpacker._init_memo[key[0]] if type(key) is list else scope
                constant = store.constants[key]
                return unpacker.load(constant, scope if callable(constant) else unpacker.own)

        unpickler = Unpickler(sealed.data, arrays.split(region_at, [store.places[at] for at in sealed.spans]))
        try:
            return unpickler.load(), unpickler.memo.copy()
        finally:
            for part in unpickler.memo.copy().values():
                if hasattr(type(part), "__del__"):
                    never_freed(part)  # The `__del__` of a copy could remove what the script still uses.
                elif scope is self.own and isinstance(part, type):
                    scope[part] = part


def unpicklable(what: str, value: object, error: Exception, remedy: str) -> TypeError:
    """Return the error for a value that cannot be pickled, which names the parts of it that are at fault."""
    parts = captured_by(value) or getattr(getattr(value, "__self__", value), "__dict__", {}).items()
    faulty = [repr(name) for name, part in parts if name and not can_pickle(part, CapturePickler())]
    cause = f", because of {', '.join(dict.fromkeys(faulty))}" if faulty else ""
    return TypeError(f"{what} cannot be sent to a worker{cause}: {error}. {remedy}")


def _is_scattered(array: np.ndarray) -> bool:
    """Whether a view, such as one column of a table, is a small part of a large span of memory."""
    span = sum((size - 1) * abs(stride) for size, stride in zip(array.shape, array.strides, strict=True))
    return span > max(_MAX_GAP_BYTES, 2 * array.nbytes)


def _link_to(span: np.ndarray) -> Any:
    """Return what maps the same shared memory in another process."""
    if not (file := arrays.shared_file_at(span.ctypes.data)):
        return pickle.PickleBuffer(span.data)
    # A file without a name can still be opened through a descriptor of this process.
    for path in (file.path, *(f"/proc/{os.getpid()}/fd/{fd}" for fd in os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            if os.stat(path).st_ino == file.inode and os.path.realpath(path) == file.path:
                start = span.ctypes.data - file.address
                return ResultOf(_map_shared, file._replace(path=path), slice(start, start + len(span)))
    raise TypeError("its shared memory has no file by which a worker could open it")


def _map_shared(file: arrays.SharedFile, span: slice) -> memoryview:
    if not os.path.exists(file.path) or os.stat(file.path).st_ino != file.inode:
        raise TypeError(
            f"An array that the factory holds lies in shared memory or a writable file, {file.path}, which "
            "this worker cannot reach. Capture a copy of the array, or keep the workers on one machine."
        )
    with open(file.path, "r+b") as opened:
        memory = mmap.mmap(-1, file.size, mmap.MAP_PRIVATE)
        return memoryview(map_over(memory, opened.fileno(), file.offset))[span]


def _map_privately(fd: int) -> memoryview:
    memory = arrays.CopyOnWrite(-1, os.fstat(fd).st_size, mmap.MAP_PRIVATE)
    return memoryview(map_over(memory, fd, flags=mmap.MAP_PRIVATE))
