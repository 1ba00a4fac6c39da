"""Short texts and checksums that show whether two values differ, and a test of whether one may be secret."""

from __future__ import annotations

import contextlib
import enum
import functools
import io
import itertools
import os
import pickle
import re
import sys
import types
import zlib
from typing import Any

import numpy as np

from envpool_svc.objects.arrays import is_shared, is_tensor
from envpool_svc.objects.code import codes_in, package
from envpool_svc.objects.parts import CONTAINERS, SCALARS, parts_of

SHARED = "shared"
FLAT = SCALARS | {list, tuple}
_NAMED = (np.generic, np.dtype, np.ufunc, enum.Enum, os.PathLike)
_CONTAINERS = (dict, list, tuple, set, frozenset)
_SHARING = {"BaseProxy", "ShareableList", "SharedMemory", "SynchronizedBase", "TemporaryDirectory"}
# Every env is summarized when it is built, so a summary has a bounded cost.
_MAX_BYTES, _MAX_SORTED, _MAX_SEARCHED = 64 << 10, 4096, 32
# Any text may be a secret, so text is stored only as a short word, for a setting that names a choice.
_CHOICE = re.compile(
    r"(.*_)?(mode|type|map|level|task|game|scenario|layout|difficulty|variant|env|domain|robot|split|file)"
    r"s?(_names?|_ids?)?"
)
_SHORT_WORD = re.compile(r"(?!.*[^\W_]{20})[\w.+-]{0,40}")  # A generated key has a longer run of characters.
_LAKE_ROW = re.compile(r"[SFHG]*")  # Gymnasium's FrozenLake takes its map as such rows.
# Under one of these names, even a number is withheld.
_SECRET_NAME = re.compile(
    r"secret|passw|passcode|passphrase|credential|authoriz|cookie|apikey"
    r"|(^|_)(pass|pwd|pin|otp|auth|bearer|dsn|jwt|token|key)(_|$)"
)


def is_link(value: Any) -> bool:
    """Whether `value` leads to something outside this process, from which a copy would be cut off."""
    kind = type(value)
    if issubclass(kind, (io.TextIOWrapper, io.BufferedWriter)):
        return value.closed or not value.readable()  # It is a log.
    # A pipe or a process is left out, since it may lead to a simulator whose state is the env's own.
    if package(kind) in ("multiprocessing", "tempfile"):
        return any(each.__name__ in _SHARING for each in kind.__mro__)
    return is_shared(value, private_modes=("c",))


def is_public(value: Any, name: str = "") -> bool:
    """Return whether a value that has this name is safe to publish. A cycle raises RecursionError."""
    if isinstance(value, dict):
        has_plain_keys = all(_SHORT_WORD.fullmatch(k) if type(k) is str else is_public(k) for k in value)
        return has_plain_keys and all(is_public(part, f"{name}_{key}") for key, part in value.items())
    if isinstance(value, CONTAINERS) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU"):
        # One number stands for all, since a list may hold millions.
        items = {-1 if type(item) in (int, float) else at: item for at, item in enumerate(value)}
        return all(is_public(item, name) for item in items.values())
    if value is None or isinstance(value, bool | enum.Enum | types.ModuleType):
        return True
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    if _SECRET_NAME.search(words) or isinstance(value, bytes | bytearray):
        return isinstance(value, str) and not value
    if isinstance(value, str):
        return bool(_LAKE_ROW.fullmatch(value) or (_CHOICE.fullmatch(words) and _SHORT_WORD.fullmatch(value)))
    is_function = isinstance(value, types.FunctionType)
    is_in_module = (is_function or isinstance(value, type)) and value.__module__ != "__main__"
    if is_in_module and "<" not in value.__qualname__:
        return True  # It is pickled by its name.
    names = [each for code in codes_in(value.__code__) for each in code.co_names] if is_function else []
    parts = parts_of(value) | {each: value.__globals__.get(each) for each in names} | {"class": type(value)}
    return all(is_public(part, f"{name}_{key}") for key, part in parts.items() if str(key)[:2] != "__")


def summary(value: Any) -> str:
    """Return a text that is the same in every process unless the values differ, as far as a short look shows.

    The summary of most objects is only the name of their type.
    """
    kind = type(value)
    if kind in (str, bytes) and len(value) > 100:
        return f"{len(value)} {crc(value[:_MAX_BYTES])}"
    if kind in SCALARS or isinstance(value, _NAMED) or is_text_space(kind):
        return hex(value) if kind is int else repr(value)
    if kind in (list, tuple) and 1 < len(value) <= _MAX_SORTED and all(type(each) is str for each in value):
        return f"strings {crc(sorted(value))} in order {crc(value)}"
    if isinstance(value, (*_CONTAINERS, functools.partial, types.FunctionType)):
        return str(
            _checksum(value, _MAX_BYTES, _SortingPickler if _may_hold_sets(value) else _ShallowPickler)[0]
        )
    if is_link(value):
        return SHARED
    value = as_array(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        sample = value if value.nbytes <= _MAX_BYTES else value.flat[:: value.size // 4096 | 1]
        return f"{value.dtype.str} {value.shape} {zlib.crc32(sample.tobytes())}"
    if kind.__name__ == "MjModel" and package(kind) == "mujoco":
        mujoco = sys.modules["mujoco"]
        mujoco.mj_saveModel(value, None, data := np.empty(mujoco.mj_sizeModel(value), np.uint8))
        return str(zlib.crc32(data.data))
    return f"class {value.__qualname__}" if isinstance(value, type) else kind.__name__


def as_array(value: Any) -> Any:
    """Return a view of a tensor on the CPU as an array, and any other value as it is."""
    if is_tensor(value) and value.is_cpu:
        # NumPy lacks some of torch's dtypes and layouts. After `numpy()`, a tensor cannot be resized.
        with contextlib.suppress(BufferError, RuntimeError, TypeError):
            return np.from_dlpack(value.detach())
    return value


def is_text_space(kind: type) -> bool:
    """Whether this is Gymnasium's Text, whose attributes hold its characters in the order of a set."""
    return kind.__name__ == "Text" and package(kind) == "gymnasium"


def is_reordered(one: str, other: str) -> bool:
    """Whether two summaries are of the same strings in another order."""
    return one != other and one.startswith("strings ") and one.split()[:2] == other.split()[:2]


def crc(value: object) -> int:
    """Return the checksum of a text or of a sequence of texts."""
    return zlib.crc32(ascii(value).encode())


def code_key(code: types.CodeType) -> tuple[Any, ...]:
    """Return what tells this code from other code, wherever it stands in its file."""
    constants = [code_key(each) if type(each) is types.CodeType else summary(each) for each in code.co_consts]
    return code.co_name, code.co_code, code.co_names, code.co_freevars, *constants


def deep_checksum(value: object, max_bytes: int) -> tuple[int, int]:
    """Return a checksum of all that `value` holds, for use in this process, and its size in bytes."""
    return _checksum(value, max_bytes, _DeepPickler)


def _checksum(value: object, max_bytes: int, make: type[pickle.Pickler]) -> tuple[int, int]:
    """Return the CRC and size of a pickle of `value`, up to `max_bytes` or to what cannot be pickled."""
    total = size = 0

    def write(data: Any) -> None:
        nonlocal total, size
        size += (view := pickle.PickleBuffer(data).raw()).nbytes
        total = zlib.crc32(view[:max_bytes], total)
        if size > max_bytes:
            raise OverflowError

    with contextlib.suppress(Exception):
        pickler = make(types.SimpleNamespace(write=write), 5)
        # Without its memo, a pickle is the same whichever parts are one object.
        pickler.fast = make is not _DeepPickler
        pickler.dump(value)
    return total, size


def _may_hold_sets(value: Any) -> bool:
    if not isinstance(value, _CONTAINERS) or len(value) <= _MAX_SEARCHED:
        return True
    first = itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_SEARCHED)
    return any(isinstance(each, (set, frozenset)) for each in (value, *first))


class _ShallowPickler(pickle.Pickler):
    """Has the objects inside a container count only with their summaries."""

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if isinstance(value, types.FunctionType):
            return str, (code_key(value.__code__), value.__defaults__)
        if isinstance(value, functools.partial):
            return str, (value.func, value.args, value.keywords)
        if isinstance(value, _CONTAINERS):
            return str, (list(value.items() if isinstance(value, dict) else value),)
        return str, (summary(value),)


class _SortingPickler(_ShallowPickler):
    """Also sorts sets, which each process orders in its own way. This costs a call for every item."""

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, (set, frozenset)):
            return None
        if len(value) > _MAX_SORTED:
            return len(value)
        return sorted(repr(each) if type(each) in FLAT else summary(each) for each in value)


class _DeepPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if not (isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) or is_link(value)):
            with contextlib.suppress(Exception):
                if isinstance(reduced := value.__reduce_ex__(5), tuple):
                    return str, *reduced[1:]
        return str, ()
