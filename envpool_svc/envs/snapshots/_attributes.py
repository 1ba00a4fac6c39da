"""Which attributes of a layer are its state, how they are read and set, and how a change in them is seen."""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import io
import mmap
import os
import pickle
import sys
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from envpool_svc.envs.snapshots._simulators import is_mujoco

Path = tuple[Any, ...]
"""The position of a layer, and then the attribute names, keys and indices that lead to a value in it."""

MISSING: Any = object()
SHARED = "shared"
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_FLAT = SCALARS | {list, tuple}

# In these attributes, the classes of other libraries keep only how they were made.
_RECIPES = {
    ("gymnasium", "EzPickle"): ("_ezpickle_args", "_ezpickle_kwargs"),
    ("gymnasium", "RecordConstructorArgs"): ("_saved_kwargs",),
    ("gymnasium", "Wrapper"): ("_cached_spec",),
    ("gymnasium", "SyncVectorEnv"): ("env_fns",),
    ("torchrl", "BatchedEnvBase"): ("create_env_fn",),
    ("stable_baselines3", "VecEnvWrapper"): ("class_attributes",),
}
# These describe, draw or log, and decide no step. Each is the name of a package, and that of a class in it.
_OUTPUTS = frozenset(
    {
        ("gymnasium", "EnvSpec"),
        ("gymnasium", "MujocoRenderer"),
        ("mujoco", "Renderer"),
        ("pygame", "Clock"),
        ("pygame", "Font"),
        ("stable_baselines3", "ResultsWriter"),
    }
)
# The envs of these packages draw each picture anew. Another env may keep its state in one.
_REDRAWING = frozenset({"gymnasium", "minigrid", "mpe2", "pettingzoo"})
_SHARING = ("BaseProxy", "ShareableList", "SharedMemory", "SynchronizedBase")
# Every env is outlined when it is built, so an outline has a bounded cost.
_MAX_DEPTH, _MAX_WIDTH, _MAX_BYTES = 6, 32, 64 << 10
_known_names: weakref.WeakKeyDictionary[type, list[str]] = weakref.WeakKeyDictionary()


def package(defined: Any) -> str:
    """Return the top-level package of a class or function."""
    return str(getattr(defined, "__module__", "")).partition(".")[0]


def saves_itself(layer: Any) -> bool:
    """Whether a layer has its own `state_dict` and `load_state_dict`. Those of torch hold only weights."""
    methods = [getattr(type(layer), name, None) for name in ("state_dict", "load_state_dict")]
    return all(callable(method) and package(method) not in ("torch", "torchrl") for method in methods)


def is_native(layer: Any) -> bool:
    """Whether a layer's class is compiled, so that its attributes do not show all of its state."""
    makers = (vars(kind).get("__new__") for kind in type(layer).__mro__[:-1])
    return any(isinstance(maker, types.BuiltinFunctionType) for maker in makers)


def is_shared(value: Any) -> bool:
    """Whether `value` is a link to something outside this process, which a copy would cut."""
    while isinstance(value, np.ndarray | memoryview):
        if isinstance(value, np.memmap) and value.mode == "c":
            return False
        value = value.base if isinstance(value, np.ndarray) else value.obj
    kind = type(value)
    if (kind.__module__, kind.__name__) == ("torch", "Tensor"):
        return bool(value.is_cpu and str(value.layout) == "torch.strided" and value.is_shared())
    if isinstance(value, io.TextIOWrapper | io.BufferedWriter):
        return value.closed or not value.readable()  # It is a log.
    if hasattr(kind, "_b_base_"):  # It is from ctypes.
        return hasattr(value, "is_shared_memory") or hasattr(value, "_wrapper")
    # A pipe or a process is left out, since it may lead to a simulator whose state is the env's own.
    is_sharing = package(kind) == "multiprocessing" and any(
        each.__name__ in _SHARING for each in kind.__mro__
    )
    return is_sharing or kind is mmap.mmap or hasattr(kind, "is_shared_memory")


def state_of(layer: Any, attributes: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the attributes of a layer that are its state. By default it takes them from `__dict__`."""
    attributes = dict(getattr(layer, "__dict__", {}) if attributes is None else attributes)
    for name, slot in _slots(layer).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(layer)
    if saves_itself(layer):
        return {name: value for name, value in attributes.items() if name == "_np_random"}
    for kind in type(layer).__mro__:
        for name in _RECIPES.get((package(kind), kind.__name__), ()):
            attributes.pop(name, None)
    redraws = package(getattr(type(layer), "step", type(layer))) in _REDRAWING
    return {
        name: value
        for name, value in attributes.items()
        if type(value) in SCALARS or not _is_left_alone(value, redraws)
    }


def set_state(layer: Any, state: dict[str, Any], left_out: Iterable[str] = ()) -> None:
    """Make `state` the state of a layer, without running its properties. Those `left_out` stay."""
    for name in state_of(layer).keys() - state.keys() - set(left_out):
        set_part(layer, name, MISSING)
    for name, value in state.items():
        set_part(layer, name, value)


def _slots(holder: Any) -> dict[str, Any]:
    found = (
        item for kind in type(holder).__mro__ if "__slots__" in vars(kind) for item in vars(kind).items()
    )
    return {name: slot for name, slot in found if isinstance(slot, types.MemberDescriptorType)}


def _is_left_alone(value: Any, redraws: bool) -> bool:
    if type(value) in (list, tuple) and value:
        return redraws and package(type(value[0])) == "pygame" and type(value[0]).__name__ == "Surface"
    if isinstance(value, types.MethodType):
        return type(value.__self__).__name__ == "CrashRecorder"
    origin, name = package(type(value)), type(value).__name__
    if origin == "mujoco" and name.endswith("Views"):
        return True  # It points into a model or data, which is restored in place.
    return (origin, name) in _OUTPUTS or (redraws and (origin, name) == ("pygame", "Surface"))


def get_part(holder: Any, key: Any) -> Any:
    """Return the item, attribute or closure variable that one step of a path names, or MISSING."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        if isinstance(holder, dict):
            return holder.get(key, MISSING)
        if isinstance(holder, list | tuple):
            return holder[key]
        if isinstance(holder, types.FunctionType):
            return (holder.__closure__ or ())[holder.__code__.co_freevars.index(key)].cell_contents
        return vars(holder)[key]
    return MISSING


def set_part(holder: Any, key: Any, value: Any) -> None:
    """Set what `get_part` returns. The value MISSING deletes it."""
    if isinstance(holder, types.FunctionType):
        (holder.__closure__ or ())[holder.__code__.co_freevars.index(key)].cell_contents = value
    elif isinstance(holder, type):
        delattr(holder, key) if value is MISSING else setattr(holder, key, value)
    elif slot := _slots(holder).get(key):
        slot.__delete__(holder) if value is MISSING else slot.__set__(holder, value)
    elif not isinstance(holder, tuple):
        items = holder if isinstance(holder, dict | list) else vars(holder)
        items.pop(key) if value is MISSING else items.__setitem__(key, value)


def outline(layers: list[Any], roots: dict[str, Any] | None = None) -> Iterator[tuple[Path, Any, str]]:
    """Yield the path, value and summary of each part of the layers' states, or of `roots`, parents first.

    Two summaries differ where the values do, as far as a short look shows. The summary of an object or a
    small dict is only its type, since its parts have their own.
    """
    seen = set(map(id, layers))
    states = [roots] if roots else [state_of(layer, _own_attributes(layer)) for layer in layers]
    queue: list[Any] = [
        ((at, name), value) for at, state in enumerate(states) for name, value in state.items()
    ]
    for path, value in queue:
        if type(value) in SCALARS:
            yield path, value, _summary(value)
            continue
        parts = None if id(value) in seen or len(path) > _MAX_DEPTH else _parts(value)
        yield path, value, "dict" if parts is not None and isinstance(value, dict) else _summary(value)
        if parts and not isinstance(value, dict | list | tuple):
            seen.add(id(value))
        queue += [((*path, key), part) for key, part in (parts or {}).items()]


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict | list | tuple):
        if len(value) > _MAX_WIDTH:
            return None
        if isinstance(value, dict):
            return value if all(type(key) is str for key in value) else None
        return {at: part for at, part in enumerate(value) if type(part) not in _FLAT}
    if isinstance(value, types.FunctionType):
        return {name: get_part(value, name) for name in value.__code__.co_freevars}
    is_leaf = isinstance(value, type | types.ModuleType | enum.Enum | os.PathLike | np.ndarray)
    if is_leaf or not type(value).__dictoffset__ or package(type(value)) == "logging" or is_shared(value):
        return None
    return _own_attributes(value)


def _own_attributes(holder: Any) -> dict[str, Any]:
    """Return an object's attributes, less those that repeat its class's, if possible without `__dict__`.

    Once `__dict__` has been read, Python 3.11 and 3.12 look that object's attributes up more slowly for good,
    which costs CartPole's step 12%. So this tries the names in the class's code, and checks that they account
    for every value that the garbage collector sees in the object.
    """
    kind, held = type(holder), gc.get_referents(holder)
    found: dict[str, Any] = {}
    if len(held) != 2 or type(held[0]) is not dict:  # Otherwise the object has a real `__dict__` already.
        for names in (_known_names.get(kind, ()), _names_in_code(kind)):
            for name in names:
                with contextlib.suppress(AttributeError):
                    found[name] = object.__getattribute__(holder, name)
            if is_whole := set(map(id, held)) <= {id(kind), *map(id, found.values())}:
                break
            _known_names.pop(kind, None)
        _known_names.setdefault(kind, list(found))
        found = found if is_whole else {}
    found = found or getattr(holder, "__dict__", {})
    return {name: value for name, value in found.items() if getattr(kind, name, MISSING) is not value}


def _names_in_code(kind: type) -> Iterator[str]:
    members = {name: member for base in kind.__mro__[-2::-1] for name, member in vars(base).items()}
    functions = [getattr(each, "fset", each) for base in kind.__mro__[:-1] for each in vars(base).values()]
    names = {
        name for each in functions if type(each) is types.FunctionType for name in each.__code__.co_names
    }
    for name in sorted(names | members.keys()):
        if not name.startswith("__") and not hasattr(type(members.get(name)), "__get__"):
            yield name


def _summary(value: Any) -> str:
    kind = type(value)
    if kind in (str, bytes) and len(value) > 100:
        return f"{len(value)} {zlib.crc32(ascii(value[:_MAX_BYTES]).encode())}"
    if kind in SCALARS or isinstance(value, np.generic | np.dtype | np.ufunc | enum.Enum | os.PathLike):
        return hex(value) if kind is int else repr(value)
    if is_shared(value):
        return SHARED
    if package(kind) == "torch" and kind.__name__ in ("Tensor", "Parameter") and value.is_cpu:
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy lacks some of torch's dtypes and layouts.
            value = value.detach().numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        sample = value if value.nbytes <= _MAX_BYTES else value.flat[:: value.size // 1024 | 1]
        return f"{value.dtype.str} {value.shape} {zlib.crc32(sample.tobytes())}"
    if isinstance(value, dict | list | tuple | set | frozenset | functools.partial | types.FunctionType):
        return str(checksum(value, _MAX_BYTES, is_deep=False)[0])
    if kind.__name__ == "MjModel" and is_mujoco(value):
        mujoco = sys.modules["mujoco"]
        mujoco.mj_saveModel(value, None, data := np.empty(mujoco.mj_sizeModel(value), np.uint8))
        return str(zlib.crc32(data.data))
    return f"class {value.__qualname__}" if isinstance(value, type) else kind.__name__


def code_key(code: types.CodeType) -> tuple[Any, ...]:
    """Return what tells this code from other code, wherever it stands in its file."""
    constants = [code_key(each) if type(each) is types.CodeType else repr(each) for each in code.co_consts]
    return code.co_name, code.co_code, code.co_names, code.co_freevars, *constants


def checksum(value: object, max_bytes: int, is_deep: bool) -> tuple[int, int]:
    """Return the CRC and size of a pickle of `value`, up to about `max_bytes` or to what cannot be pickled.

    Unless `is_deep`, the objects inside a container count only with their summaries.
    """
    crc = size = 0

    def write(data: Any) -> None:
        nonlocal crc, size
        size += (view := pickle.PickleBuffer(data).raw()).nbytes
        crc = zlib.crc32(view[:max_bytes], crc)
        if size > max_bytes:
            raise OverflowError

    with contextlib.suppress(Exception):
        pickler = (_DeepPickler if is_deep else _ShallowPickler)(types.SimpleNamespace(write=write), 5)
        pickler.fast = not is_deep  # Without its memo, a pickle is the same whichever parts are one object.
        pickler.dump(value)
    return crc, size


class _ShallowPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if isinstance(value, types.FunctionType):
            return str, (code_key(value.__code__), value.__defaults__)
        if isinstance(value, functools.partial):
            return str, (value.func, value.args, value.keywords)
        if isinstance(value, dict | list | tuple | set | frozenset):
            return str, (list(value.items() if isinstance(value, dict) else value),)
        return str, (_summary(value),)


class _DeepPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if not (isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) or is_shared(value)):
            with contextlib.suppress(Exception):
                if isinstance(reduced := value.__reduce_ex__(5), tuple):
                    return str, *reduced[1:]
        return str, ()
