"""Pickles what a factory captures, so that each env can load a copy of its own.

Copies cost little where they can: a worker loads once what cannot change, such as long strings and code that
captures nothing mutable, and it maps large arrays copy-on-write. Memory that is shared stays shared.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import enum
import functools
import io
import itertools
import logging
import mmap
import os
import pickle
import random
import re
import struct
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, BinaryIO, ClassVar, NamedTuple, NoReturn

import cloudpickle
import numpy as np

from envpool_svc.objects import pickler
from envpool_svc.objects.code import captured_by, is_a, is_importable, names_in, package
from envpool_svc.objects.parts import SCALARS
from envpool_svc.objects.pickler import can_pickle, global_generators, is_dense, is_shared, memory_between

NO_ENV = -1
"""Stands for the worker itself, where something is loaded that belongs to no env."""
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_IMMUTABLE = (
    *(*SCALARS, range, ModuleType, BuiltinFunctionType, enum.Enum, PurePath),
    *(np.generic, np.dtype, np.ufunc, logging.Logger, re.Pattern),
)
_OFFSET = struct.Struct("<Q")
_ALIGNMENT = 64
_MIN_SHARED_BYTES = 64 << 10
_MIN_SHARED_CHARACTERS = 200
_ALIKE = (
    "Every env gets a copy of {} in the same state, so all would draw the same values from it. Use the env's "
    "np_random, or give the factory an env_index parameter and create it there."
)
# cloudpickle's record of the classes that travel by value, which makes a process load each only once.
_CLASS_BY_ID = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
_ID_BY_CLASS = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
_libc = ctypes.CDLL(None, use_errno=True)
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.mmap.argtypes = *_libc.munmap.argtypes, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mmap.restype = ctypes.c_ssize_t


class CapturePickler(pickler.Pickler):
    """Keeps shared memory shared, and refuses what can be neither copied nor shared."""

    def reducer_override(self, value: Any) -> Any:
        if is_a(value, "multiprocessing.connection", "Connection"):
            raise TypeError("one end of a Pipe cannot be used by several envs and their replacements")
        is_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
        if is_tensor and value.is_cpu and is_dense(value) and value.numel() and not vars(value):
            # Torch's own way copies the storage into the pickle.
            view = value.dtype, value.storage_offset(), tuple(value.shape), value.stride()
            return _tensor, (value.untyped_storage(), *view, value.requires_grad)
        if is_a(value, "torch", "UntypedStorage") and value.device.type == "cpu" and value.nbytes():
            # `numpy` would forbid resizing the caller's tensor.
            data = memory_between(value.data_ptr(), value.data_ptr() + value.nbytes(), value)
            # Memory that torch cannot resize may be a memmap or a SharedMemory, as after `from_numpy`.
            may_be_shared = value.is_shared() or (sys.platform == "linux" and not value.resizable())
            if may_be_shared and (place := _find_mapped(data)):
                return _shared_storage, (*place, data.shape, data.dtype, data.strides)
            return _storage, (data,)
        if isinstance(value, np.ndarray) and is_shared(value) and (place := _find_mapped(value)):
            return _map_shared, (*place, value.shape, value.dtype, value.strides)
        if isinstance(value, ctypes.Array | ctypes.Structure) and is_shared(value):
            raise TypeError("a multiprocessing array can be shared only as np.frombuffer(array)")
        return super().reducer_override(value)


class Sealed(NamedTuple):
    """A pickle whose large and constant parts are in a Store."""

    data: bytes
    buffers: list[int]


class Store:
    """The parts that the pickles of one pool have in common. It is sent to the workers with them."""

    def __init__(self) -> None:
        self.constants: list[Sealed] = []
        self.buffers: list[bytes] = []
        # A worker has no buffers. It has the recipe's file, and the places in it where they lie.
        self.fd, self.spans = -1, list[slice]()
        self.own_classes: list[str] = []  # Those that each env loads anew, by cloudpickle's ids.


def write_recipe(recipe: Any, file: BinaryIO) -> None:
    """Write the large arrays, which envs will map, the pickle of the rest, and where that starts."""
    store = copy.copy(recipe.script.store)
    buffers, store.buffers, store.spans = store.buffers, [], []
    for buffer in buffers:
        start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        store.spans.append(slice(start, start + file.write(buffer)))
    start = file.tell()
    pickle.dump(recipe._replace(script=recipe.script._replace(store=store)), file)
    file.write(_OFFSET.pack(start))


def read_recipe(fd: int) -> Any:
    """Return the recipe in a file that `write_recipe` wrote, less its large arrays."""
    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as data:
        recipe = pickle.loads(data[_OFFSET.unpack(data[-_OFFSET.size :])[0] :])
    recipe.script.store.fd = fd
    return recipe


class Packer:
    """Pickles values into one Store, in the caller.

    Args:
        rebound: the names of the variables that the code assigns to, from an earlier Packer.
        guarded: the ids of the generators that envs must not draw from.
    """

    def __init__(self, rebound: frozenset[str] = frozenset(), guarded: frozenset[int] = frozenset()) -> None:
        self.rebound, self.guarded = set(rebound), guarded
        self.modules: set[str] = set()  # Those that the pickles refer to.
        self._store = Store()
        self._places: dict[object, int] = {}
        self._kept: list[object] = []  # Ids and addresses are keys above, so their objects must live.
        self._raw: list[memoryview] = []
        self._generators_in: dict[int, list[Any]] = {}

    def pack(self, what: str, value: object) -> tuple[Sealed, list[Any]]:
        """Return the pickle of `value`, and the random generators and iterators in it.

        Raises:
            TypeError: it cannot be pickled. The message starts with `what`, and names the part at fault.
        """
        try:
            return self._dump(value, is_constant=False)
        except Exception as error:
            remedy = _CREATOR_REMEDY if type(value).__name__ == "EnvCreator" else _REMEDY
            raise unpicklable(what, value, error, remedy) from error

    def store(self) -> Store:
        """Return the Store, with a copy of the large arrays as they are now."""
        self._store.buffers = [bytes(raw) for raw in self._raw]
        return self._store

    def _dump(self, value: object, is_constant: bool) -> tuple[Sealed, list[Any]]:
        packer, buffers, generators = self, [], []

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < _MIN_SHARED_BYTES:
                return True
            key = np.frombuffer(raw, np.uint8).ctypes.data, raw.nbytes
            if self._places.setdefault(key, len(self._raw)) == len(self._raw):
                self._raw.append(raw)
            buffers.append(self._places[key])
            return False

        class Packing(CapturePickler):
            def persistent_id(self, part: Any) -> int | None:
                if is_constant or not packer._is_loaded_once(part):
                    return None
                place = packer._add_constant(part)
                generators.extend(packer._generators_in[place])
                return place

            def reducer_override(self, part: Any) -> Any:
                if id(part) not in self.generators and is_generator(part):
                    generators.append(part)
                return packer._reduce(part, is_constant) or super().reducer_override(part)

        data = Packing(buffer_callback=keep_in_pickle).dumps(value)
        return Sealed(data, buffers), list({id(each): each for each in generators}.values())

    def _reduce(self, part: Any, is_constant: bool) -> Any:
        kind = type(part)
        if kind is CodeType:
            self.rebound.update(names_in(part).assigned)
            self.modules.update(sys.modules.keys() & part.co_names)
        elif kind is ModuleType:
            self.modules.add(part.__name__)
        elif kind is FunctionType or issubclass(kind, type):
            self.modules.update(str(base.__module__) for base in getattr(part, "__mro__", [part]))
            if kind is not FunctionType and not is_constant and _travels_by_value(part):
                cloudpickle.Pickler(io.BytesIO()).reducer_override(part)  # This gives the class its id.
                self._store.own_classes += [_ID_BY_CLASS[part]] if part in _ID_BY_CLASS else []
        elif id(part) in self.guarded and (
            kind in GENERATORS or kind.__module__ in ("builtins", "itertools")
        ):
            self._kept.append(twin := copy.copy(part))
            if kind in GENERATORS[:2] and not is_seeded(part):
                return reseed, (twin,)  # Nobody chose its values, so each env may as well have others.
            return guard, (twin, f"a {kind.__name__} that the factory or its arguments hold")
        elif kind in (np.ndarray, np.memmap) and part.nbytes >= _MIN_SHARED_BYTES and not is_shared(part):
            # Only plain arrays without gaps leave the pickle as buffers.
            if id(part) not in self._places:
                self._places[id(part)] = len(self._kept)
                self._kept += [np.asarray(part, order=None if part.flags.forc else "C"), part]
            return self._kept[self._places[id(part)]].__reduce_ex__(5)
        return None

    def _is_loaded_once(self, part: Any) -> bool:
        kind = type(part)
        if kind is str or kind is bytes:
            return len(part) >= _MIN_SHARED_CHARACTERS
        if kind in (int, float, tuple, list, dict):
            return False
        if kind is FunctionType or issubclass(kind, type):
            return id(part) in self._places or (_travels_by_value(part) and self._is_constant(part, set()))
        # These are shared by nature, and each copy would hold file descriptors.
        return is_a(part, "multiprocessing.shared_memory", "SharedMemory") or is_a(
            part, "multiprocessing.managers", "BaseProxy"
        )

    def _is_constant(self, value: Any, seen: set[int]) -> bool:
        """Whether one copy of `value` can serve all envs. Class variables do not count: they stay shared."""
        if id(value) in seen:
            return True
        seen.add(id(value))
        if isinstance(value, FunctionType | type):
            if not _travels_by_value(value):
                return True
            parts = captured_by(value)
            if isinstance(value, FunctionType):
                # A variable that the code assigns to may have no value yet.
                names = *names_in(value.__code__).globals, *value.__code__.co_freevars
                parts += [*vars(value).items(), *((name, None) for name in names)]
            return all(name not in self.rebound and self._is_constant(part, seen) for name, part in parts)
        if isinstance(value, tuple | frozenset):
            return all(self._is_constant(part, seen) for part in value)
        if isinstance(value, MethodType | BuiltinFunctionType):
            return id(value.__self__) in global_generators() or self._is_constant(value.__self__, seen)
        return isinstance(value, _IMMUTABLE)

    def _add_constant(self, part: object) -> int:
        if id(part) not in self._places:
            if isinstance(part, str | bytes):
                sealed, generators = Sealed(pickle.dumps(part), []), list[Any]()
            else:
                sealed, generators = self._dump(part, is_constant=True)
            self._places[id(part)] = place = len(self._store.constants)
            self._store.constants.append(sealed)
            self._generators_in[place] = generators
            self._kept.append(part)
        return self._places[id(part)]


class Unpacker:
    """Loads the pickles of one Store in a worker or in the fork server.

    Attributes:
        of_process: this process's, unless it is the caller.
    """

    of_process: ClassVar[Unpacker]

    def __init__(self, store: Store) -> None:
        Unpacker.of_process = self
        self._store, self._lock = store, threading.RLock()
        self._constant = functools.cache(lambda place: self._load(store.constants[place]))
        self._classes: dict[int, dict[str, type]] = {}  # By env.

    def load(self, sealed: Sealed, env: int) -> Any:
        """Return a new copy of a value, with the classes that are this env's own."""
        with self._lock:
            self.use_classes_of(env)
            value = self._load(sealed)
            if self._store.own_classes:
                ids = [each for each in self._store.own_classes if each in _CLASS_BY_ID]
                self._classes[env] = {each: _CLASS_BY_ID[each] for each in ids}
            return value

    def use_classes_of(self, env: int) -> None:
        """Have whatever is unpickled next belong to this env's copies of the script's classes."""
        if self._store.own_classes:
            with self._lock:
                for identity in self._store.own_classes:
                    _CLASS_BY_ID.pop(identity, None)
                _CLASS_BY_ID.update(self._classes.get(env, {}))

    def _load(self, sealed: Sealed) -> Any:
        spans = self._store.spans
        memory = _map(self._store.fd, 0, spans[-1].stop, mmap.MAP_PRIVATE) if sealed.buffers else None
        buffers = [memory[spans[at]] for at in sealed.buffers] if memory else []
        unpickler = _Unpickler(io.BytesIO(sealed.data), buffers=buffers)
        unpickler.constant = self._constant
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    constant: Any

    def persistent_load(self, place: int) -> Any:
        return self.constant(place)


_REMEDY = (
    "Create that object inside the factory, from an env_index parameter if envs must differ. To share a "
    "queue, lock or value with the script, take it from a multiprocessing.Manager()."
)
_CREATOR_REMEDY = (
    "A transform such as VecNorm or TrajCounter shares its statistics through these. Put that transform "
    "outside the pool: TransformedEnv(pool.as_torchrl(), transform)."
)


def unpicklable(what: str, value: object, error: Exception, remedy: str) -> TypeError:
    """Return the error for a value that cannot be pickled, which names the parts of it that are at fault."""
    parts = list(value.items()) if isinstance(value, dict) else captured_by(value)
    if not parts:
        parts = list(getattr(getattr(value, "__self__", value), "__dict__", {}).items())
    names = ", ".join(
        dict.fromkeys(repr(name) for name, part in parts if name and not can_pickle(part, CapturePickler()))
    )
    return TypeError(
        f"{what} cannot be sent to a worker{f', because of {names}' if names else ''}: {error}. {remedy}"
    )


def _travels_by_value(value: Any) -> bool:
    module, by_value = getattr(value, "__module__", ""), cloudpickle.list_registry_pickle_by_value()
    return (
        module in by_value or package(value) in by_value or not (module == "builtins" or is_importable(value))
    )


# Generators, whose copies would make envs alike


def is_generator(value: object) -> bool:
    """Whether `value` is a random generator or an iterator, so that its copies would yield the same."""
    kind = type(value)
    if issubclass(kind, (random.SystemRandom, io.IOBase, itertools.repeat)):
        return False
    return issubclass(kind, GENERATORS) or hasattr(kind, "__next__") or is_a(value, "torch", "Generator")


def shared_generators(uses: Counter[int], found: dict[int, list[Any]], can_choose: bool) -> frozenset[int]:
    """Return the ids of the generators that several envs get copies of.

    Args:
        uses, found: for each pickle, the number of envs that load it, and the generators in it.
        can_choose: whether envs can be told apart, so that each may pick its own generator from a list.
    """
    copies: Counter[int] = Counter()
    for at, generators in found.items():
        kinds = Counter(map(type, generators))
        for generator in generators:
            if not (can_choose and kinds[type(generator)] >= max(uses[at], 2)):
                copies[id(generator)] += uses[at]
    return frozenset(identity for identity, count in copies.items() if count > 1)


def refuse_plain_draws(what: str, value: Any, shared: frozenset[int], is_called_alike: bool) -> None:
    """Raise TypeError if the code of `value` has a shared generator, or a counter, in a variable.

    A generator that lies deeper may never be drawn from, so `guard` covers those.

    Args:
        is_called_alike: whether `value` is a factory that several envs call, without `env_index`.
    """
    pending, seen = [value], {id(value)}
    for holder in pending:
        code = holder.__code__ if isinstance(holder, FunctionType) else None
        names, assigned = (code.co_names, names_in(code).assigned) if code else ((), {})
        may_reseed = not {"seed", "manual_seed", "spawn", "bit_generator"}.isdisjoint(names)
        for name, part in holder.items() if isinstance(holder, dict) else captured_by(holder):
            held = getattr(part, "__self__", part) if callable(part) else part
            is_drawn = id(held) in shared and not may_reseed and name not in assigned
            is_spawned = "spawn" in names and isinstance(part, np.random.SeedSequence | np.random.Generator)
            is_counter = type(part) is int and assigned.get(name)
            if is_drawn or (is_called_alike and holder is value and (is_spawned or is_counter)):
                kind = "the counter" if is_counter else f"a {type(held).__name__}"
                raise TypeError(f"{what} holds {f'{kind} {name}'.strip()}. {_ALIKE.format('it')}")
            if isinstance(part, FunctionType | type) and id(part) not in seen and _travels_by_value(part):
                seen.add(id(part))
                pending.append(part)


def is_seeded(generator: Any) -> bool:
    """Whether one of NumPy's generators has been given a seed. Python's does not show that."""
    if isinstance(generator, random.Random):
        return False
    entropy = getattr(generator._bit_generator.seed_seq, "entropy", None)
    return not (isinstance(entropy, int) and entropy >= 1 << 96)


def reseed(generator: Any) -> Any:
    """Give a generator entropy from the operating system, and return it."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)().state
    else:
        generator.seed()
    return generator


def guard(generator: Any, name: str) -> Any:
    """Return a copy of a generator or iterator whose draws raise TypeError, until it is seeded."""
    if type(generator) not in GENERATORS:
        return _GuardedIterator(generator, name)
    kind: Any = type(generator)
    guarded = _guarded_class(kind)(getattr(generator, "_bit_generator", 0))
    if isinstance(generator, random.Random):
        guarded.setstate(generator.getstate())
    guarded._unseeded = name, pickle.dumps(guarded)
    return guarded


@functools.cache
def _guarded_class(kind: Any) -> Any:
    def checked(method: Any) -> Any:
        def draw(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self._unseeded and self._unseeded[1] == pickle.dumps(self):
                raise TypeError(_ALIKE.format(self._unseeded[0]))
            self._unseeded = None
            return method(self, *args, **kwargs)

        return draw

    def seed(self: Any, *args: Any, **kwargs: Any) -> None:
        self._unseeded = None
        kind.seed(self, *args, **kwargs)

    def deep_copy(self: Any, memo: object) -> Any:
        plain = pickle.loads(data := pickle.dumps(self))
        return guard(plain, self._unseeded[0]) if self._unseeded and self._unseeded[1] == data else plain

    draws = [name for name in dir(kind) if not re.search("^_|seed|state|spawn|bit_generator|VERSION", name)]
    members = {name: checked(getattr(kind, name)) for name in draws} | {"_unseeded": None}
    members["__deepcopy__"] = deep_copy
    members |= {"seed": seed} if hasattr(kind, "seed") else {}
    members |= {"__reduce__": lambda self: (kind, (), self.getstate())} if kind is random.Random else {}
    return type(kind.__name__, (kind,), members)


class _GuardedIterator:
    def __init__(self, iterator: Iterator[Any], name: str) -> None:
        self._iterator, self._name = iterator, name

    def __iter__(self) -> _GuardedIterator:
        return self

    def __next__(self) -> NoReturn:
        raise TypeError(_ALIKE.format(self._name))

    def __reduce__(self) -> Any:
        return iter, (self._iterator,)


# Memory that is shared, or mapped copy-on-write


def _find_mapped(array: np.ndarray) -> tuple[str, int, int, int, int] | None:
    """Return the path, inode, offset and size of an array's mapping, and where the array starts in that."""
    address = array.ctypes.data
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, access, offset, _, inode, *rest = line.rstrip("\n").split(maxsplit=5)
            start, stop = (int(each, 16) for each in span.split("-"))
            if start <= address < stop:
                break
        else:
            return None
    # What a pool has returned is the caller's own, although it may lie in one of the pool's files.
    if access[1::2] != "ws" or "memfd:envpool-svc" in line:
        return None
    for path in (*rest, *(f"/proc/{os.getpid()}/fd/{fd}" for fd in os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            if os.stat(path).st_ino == int(inode) and os.path.realpath(path) == rest[0]:
                return path, int(inode), int(offset, 16), stop - start, address - start
    raise TypeError("its shared memory has no file by which a worker could open it")


def _map_shared(path: str, inode: int, offset: int, size: int, start: int, *array: Any) -> np.ndarray:
    if not os.path.exists(path) or os.stat(path).st_ino != inode:
        raise TypeError(
            f"An array that the factory holds lies in shared memory or a writable file, {path}, which this "
            "worker cannot reach. Capture a copy of the array, or keep the workers on the script's machine."
        )
    with open(path, "r+b") as file:
        memory = _map(file.fileno(), offset, size, mmap.MAP_SHARED)
    shape, dtype, strides = array
    return np.ndarray(shape, dtype, memory, start, strides)


def _map(fd: int, offset: int, size: int, flags: int) -> memoryview:
    """Map part of a file. Python's `mmap` would keep a descriptor for each env."""
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory: Any = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    if flags == mmap.MAP_SHARED:
        memory.is_shared_memory = True
    return memoryview(memory).cast("B")


def _storage(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array).untyped_storage()


def _shared_storage(*place: Any) -> Any:
    storage = _storage(_map_shared(*place))
    storage.is_shared_memory = True  # Torch does not know that, and a snapshot must keep the link.
    return storage


def _tensor(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any, requires_grad: bool) -> Any:
    import torch

    return torch.empty(0, dtype=dtype).set_(storage, offset, shape, strides).requires_grad_(requires_grad)
