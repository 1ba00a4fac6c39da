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
import re
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, BinaryIO, ClassVar, NamedTuple

import cloudpickle
import numpy as np

from envpool_svc.objects import arrays
from envpool_svc.objects.code import (
    CACHE_WRAPPER,
    captured_by,
    codes_in,
    is_a,
    is_importable,
    names_in,
    travels_by_value,
)
from envpool_svc.objects.parts import SCALARS, never_freed, walk
from envpool_svc.objects.pickler import Pickler, ResultOf, can_pickle, global_generators
from envpool_svc.process import guards, registry
from envpool_svc.protocol.segment import map_over

NO_ENV = -1
"""Stands for the process itself, where something is loaded that belongs to no env."""
# Nothing in these can change, unless it lies in what `_parts_of_constant` returns for them.
_IMMUTABLE = (
    *(
        *SCALARS,
        range,
        tuple,
        frozenset,
        enum.Enum,
        PurePath,
        np.generic,
        np.dtype,
        logging.Logger,
        re.Pattern,
    ),
    *(type, ModuleType, CodeType, FunctionType, MethodType, BuiltinFunctionType, np.ufunc),
)
_OFFSET = struct.Struct("<Q")
_ALIGNMENT = 64
_MIN_MAPPED_BYTES = 64 << 10
_MIN_CONSTANT_CHARACTERS = 200
_MAX_GAP_BYTES = 16 << 20
# cloudpickle's record of the classes that travel by value, which makes a process load each only once.
_CLASS_BY_ID = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
_ID_BY_CLASS = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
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


class Sealed(NamedTuple):
    """A pickle whose constants and arrays are in a Store. `spans` are indices of the Store's `places`."""

    data: bytes
    spans: list[int]


@dataclass
class Store:
    """The parts that the pickles of one pool have in common. It is sent to the workers with them."""

    constants: list[Any] = field(default_factory=list)
    own_classes: set[str] = field(default_factory=set)  # Those that each env loads anew, by cloudpickle's id.
    places: list[arrays.Place] = field(default_factory=list)
    regions: list[Any] = field(default_factory=list)  # Each is bytes, or a slice of the file `fd`.
    fd: int = -1

    def written_to(self, file: BinaryIO) -> Store:
        """Write the large regions, which envs will map, and return a Store that refers to them."""
        regions = list(self.regions)
        for at, region in enumerate(regions):
            if len(region) >= _MIN_MAPPED_BYTES:
                start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                regions[at] = slice(start, start + file.write(region))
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
        if type(value) is CACHE_WRAPPER and not is_importable(value):
            # It would be pickled by a name that workers lack. Each copy starts with an empty cache.
            return _with_cache, (value.__wrapped__, value.cache_parameters())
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
    """Pickles values into one Store, in the caller.

    Args:
        rebound: the names of the variables that the code assigns to, from an earlier Packer.
        guarded: the ids of the generators that envs must not draw from.

    Attributes:
        modules: those that the pickles refer to.
    """

    def __init__(self, rebound: Iterable[str] = (), guarded: Iterable[int] = ()) -> None:
        self.rebound, self.guarded = set(rebound), set(guarded)
        self.modules: set[str] = set()
        self._store = Store()
        self._spans: list[pickle.PickleBuffer] = []
        self._constants: dict[int, _Constant] = {}  # By the id of each value.

    @classmethod
    def of(cls, captures: Sequence[Capture], can_choose: bool) -> tuple[Any, list[Sealed]]:
        """Return a Packer, and its pickle of each value. `can_choose` says whether envs can be told apart.

        Raises:
            TypeError: a value cannot be pickled, or its copies would make envs alike. The message names it.
        """
        # The first pass finds the generators and the variables that are assigned to. Few factories have any.
        packer = cls()
        packed = list(map(packer._pack, captures))
        found = [(each.uses, generators) for each, (_, generators) in zip(captures, packed, strict=True)]
        shared = guards.shared_generators(found, can_choose)
        for each in captures:
            guards.refuse_plain_draws(each.what, each.value, shared, each.is_called_alike)
        if shared or packer.rebound:
            packer = cls(packer.rebound, shared)
            packed = list(map(packer._pack, captures))
        return packer, [sealed for sealed, _ in packed]

    def add_registrations(self, num_envs: int) -> registry.Registrations:
        """Pickle Gymnasium's registrations. Envs may never use one, so only a draw from it is an error."""

        def dump(what: str, spec: object) -> tuple[Sealed, list[str]]:
            _, generators = type(self)()._pack(capture := Capture(what, spec, num_envs))
            self.guarded |= guards.shared_generators([(num_envs, generators)], can_choose=False)
            return self._pack(capture)[0], []

        self.modules |= registry.entry_modules()
        return registry.export(dump)

    def store(self) -> Store:
        """Return the Store, with a copy of the arrays as they are now."""
        regions, places = arrays.merge(self._spans)
        return replace(self._store, regions=list(map(bytes, regions)), places=places)

    def _pack(self, capture: Capture) -> tuple[Sealed, list[Any]]:
        try:
            return self._dump(capture.value, is_constant=False)
        except Exception as error:
            remedy = _CREATOR_REMEDY if type(capture.value).__name__ == "EnvCreator" else _REMEDY
            raise unpicklable(capture.what, capture.value, error, remedy) from error

    def _dump(self, value: object, is_constant: bool) -> tuple[Sealed, list[Any]]:
        """Return the pickle of `value`, and the random generators and iterators in it."""
        packer, spans, generators = self, [], []

        class Packing(CapturePickler):
            def persistent_id(self, part: Any) -> int | None:
                if is_constant or not packer._is_loaded_once(part):
                    return None
                if id(part) not in packer._constants:
                    stored, held = packer._stored_constant(part)
                    packer._constants[id(part)] = _Constant(part, len(packer._store.constants), held)
                    packer._store.constants.append(stored)
                generators.extend(packer._constants[id(part)].generators)
                return packer._constants[id(part)].place

            def reducer_override(self, part: Any) -> Any:
                if id(part) not in self.generators and guards.is_generator(part):
                    generators.append(part)
                if id(part) in packer.guarded and guards.can_guard(part):
                    return guards.reduce_guarded(part)
                reduced = super().reducer_override(part)
                packer._note_modules(part)
                if not is_constant and isinstance(part, type) and part in _ID_BY_CLASS:
                    packer._store.own_classes.add(_ID_BY_CLASS[part])
                return reduced

        def add_span(span: pickle.PickleBuffer) -> None:
            spans.append(len(self._spans))
            self._spans.append(span)

        data = Packing(buffer_callback=add_span).dumps(value)
        return Sealed(data, spans), list({id(each): each for each in generators}.values())

    def _stored_constant(self, value: Any) -> tuple[Any, list[Any]]:
        """Return what the Store holds for a constant, and the generators in it."""
        return self._dump(value, is_constant=True)

    def _note_modules(self, part: Any) -> None:
        if type(part) is CodeType:
            self.modules.update(sys.modules.keys() & part.co_names)
        elif type(part) is ModuleType:
            self.modules.add(part.__name__)
        elif issubclass(type(part), FunctionType | type):
            self.modules.update(str(base.__module__) for base in getattr(part, "__mro__", [part]))

    def _is_loaded_once(self, part: Any) -> bool:
        kind = type(part)
        if kind is str or kind is bytes:
            return len(part) >= _MIN_CONSTANT_CHARACTERS
        if kind in (int, float, tuple, list, dict):
            return False
        if issubclass(kind, FunctionType | type):
            return id(part) in self._constants or (travels_by_value(part) and self._is_constant(part))
        return self._is_handle(part)

    def _is_handle(self, value: Any) -> bool:
        """Whether `value` is shared by nature. Each copy of these would hold file descriptors."""
        is_proxy = is_a(value, "multiprocessing.managers", "BaseProxy")
        return is_proxy or is_a(value, "multiprocessing.shared_memory", "SharedMemory")

    def _is_constant(self, root: Any) -> bool:
        """Whether one copy of a value can serve all envs. Class variables do not count: they stay shared."""
        for value, _, _ in walk([("", root)], _parts_of_constant):
            if type(value) is FunctionType and travels_by_value(value):
                code = value.__code__
                self.rebound.update(*(names_in(each).assigned for each in codes_in(code)))
                if not self.rebound.isdisjoint([*names_in(code).globals, *code.co_freevars]):
                    return False
            elif not (isinstance(value, _IMMUTABLE) or self._is_handle(value)):
                return False
        return True


class _Constant(NamedTuple):
    """A value that is loaded once, its place among the Store's constants, and the generators in it."""

    value: Any
    place: int
    generators: list[Any]


def _parts_of_constant(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, FunctionType | type) and travels_by_value(value):
        return [*captured_by(value), *(vars(value).items() if type(value) is FunctionType else ())]
    if isinstance(value, MethodType | BuiltinFunctionType) and id(value.__self__) not in global_generators():
        return [("__self__", value.__self__)]
    return enumerate(value) if isinstance(value, tuple | frozenset) else ()


class Unpacker:
    """Loads the pickles of one Store.

    Attributes:
        of_process: this worker's or fork server's.
    """

    of_process: ClassVar[Unpacker]

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.RLock()
        self._constant = functools.cache(lambda place: self._load(store.constants[place]))
        self._classes = {NO_ENV: self._classes_in_use()}

    def load(self, sealed: Sealed, env: int) -> Any:
        """Return a new copy of a value, with the classes that are this env's own."""
        with self._lock:
            self.use_classes_of(env)
            value = self._load(sealed)
            self._classes[env] = self._classes_in_use()
            return value

    def use_classes_of(self, env: int) -> None:
        """Have whatever is unpickled next belong to this env's copies of the script's classes."""
        if self._store.own_classes:
            with self._lock:
                for identity in self._store.own_classes:
                    _CLASS_BY_ID.pop(identity, None)
                _CLASS_BY_ID.update(self._classes.get(env, {}))

    def _classes_in_use(self) -> dict[str, type]:
        return {each: _CLASS_BY_ID[each] for each in self._store.own_classes if each in _CLASS_BY_ID}

    def _load(self, sealed: Sealed) -> Any:
        store, constant = self._store, self._constants_of_one_copy()
        mapping = functools.cache(lambda: _map_privately(store.fd))

        def region_at(at: int) -> Any:
            region = store.regions[at]
            return mapping()[region] if type(region) is slice else bytearray(region)

        buffers = arrays.split(region_at, [store.places[span] for span in sealed.spans])
        unpickler = _Unpickler(io.BytesIO(sealed.data), buffers=buffers)
        unpickler.constant = constant
        try:
            return unpickler.load()
        finally:
            for part in unpickler.memo.copy().values():
                if hasattr(type(part), "__del__"):
                    never_freed(part)  # The `__del__` of a copy could remove what the script still uses.

    def _constants_of_one_copy(self) -> Callable[[int], Any]:
        return self._constant


class _Unpickler(pickle.Unpickler):
    constant: Any

    def persistent_load(self, place: int) -> Any:
        return self.constant(place)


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
