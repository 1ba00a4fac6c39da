"""Names the values that a module or a factory holds, and describes them so that processes can compare."""

from __future__ import annotations

import enum
import functools
import io
import itertools
import os
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_GENERATORS = {("numpy", "Generator"), ("numpy", "RandomState"), ("numpy", "BitGenerator")}
_GENERATORS |= {("torch", "Generator"), ("random", "Random")}
_BOOKKEEPING = ("typing", "__future__", "_abc")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_MAX_DEPTH = 4
_MAX_ITEMS = 256
_MAX_VALUES = 1024  # Under one name.
_MAX_TEXT = 60
_MAX_ARRAY_BYTES = 1 << 16


def walk(
    name: str, value: Any, home: str = "", brief: bool = False, depth: int = _MAX_DEPTH
) -> list[tuple[str, Any]]:
    """Return `value` and what it holds, each under the expression that reaches it.

    Of functions and classes, only the classes of the module `home` are entered, and whatever is pickled by
    value. `brief` is as for `members`. No code of the values' own is run.
    """
    found = [(name, value)]
    if depth and type(value) not in _SCALARS:
        for part_name, part in _parts(name, value, home, brief):
            if len(found) < _MAX_VALUES:
                found += walk(part_name, part, home, brief, depth - 1)
    return found


def describe(value: Any) -> str:
    """Return a short text that is the same in two processes unless the values differ."""
    kind = type(value)
    if kind is FunctionType:
        return f"the function {value.__code__.co_name} of line {value.__code__.co_firstlineno}"
    if issubclass(kind, type):
        return f"the class {value.__name__}"
    numpy = sys.modules.get("numpy")
    if kind is int and value.bit_length() > 256:
        text = hex(value)
    elif kind in _SCALARS or issubclass(kind, (enum.Enum, PurePath, getattr(numpy, "number", int))):
        text = repr(value)
    elif kind in (set, frozenset) and len(value) <= _MAX_ITEMS:
        text = f"{{{', '.join(sorted(map(describe, value)))}}}"
    elif numpy and kind is numpy.ndarray and value.nbytes <= _MAX_ARRAY_BYTES and not value.dtype.hasobject:
        return f"an array with checksum {zlib.crc32(value.tobytes()):08x}"
    else:
        return f"a {kind.__name__}"
    if len(text) > _MAX_TEXT:
        return f"{text[:_MAX_TEXT]}... (checksum {zlib.crc32(text.encode(errors='replace')):08x})"
    return text


def is_generator(value: object) -> bool:
    """Whether copies of `value` yield the same: an iterator, or a random generator but no global one."""
    if not _is_generator_class(type(value)):  # type: ignore[arg-type]
        return False
    draws = [random.random, getattr(sys.modules.get("numpy.random"), "random", None)]
    shared = [getattr(draw, "__self__", None) for draw in draws]
    shared.append(getattr(sys.modules.get("torch"), "default_generator", None))
    return not any(value is other for other in shared)


@functools.lru_cache(maxsize=1024)
def _is_generator_class(kind: type) -> bool:
    if issubclass(kind, random.SystemRandom | io.IOBase | itertools.repeat):
        return False
    bases = {(str(getattr(base, "__module__", "")).partition(".")[0], base.__name__) for base in kind.__mro__}
    return bool(bases & _GENERATORS) or issubclass(kind, Iterator)


def _parts(name: str, value: Any, home: str, brief: bool) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind is FunctionType:
        return [] if home or _is_importable(value) else _captured(value)
    if kind in (staticmethod, classmethod, property):
        return [(name, value.fget if kind is property else value.__func__)]
    if issubclass(kind, dict):
        # Gymnasium's vector envs write this key into the metadata of their envs' class.
        size = dict.__len__(value) - dict.__contains__(value, "autoreset_mode")
        items = list(dict.items(value)) if size <= _MAX_ITEMS else []
        named = [(f"{name}[{k!r}]", v) for k, v in items if type(k) in (str, int) and k != "autoreset_mode"]
        return [(f"len({name})", size), *sorted(named, key=lambda pair: pair[0])]
    if kind in (list, tuple, deque):
        items = list(itertools.islice(value, _MAX_ITEMS))
        return [(f"len({name})", len(value)), *((f"{name}[{at}]", item) for at, item in enumerate(items))]
    if issubclass(kind, type):
        is_entered = _module_of(value) == home or not (home or _is_importable(value))
        return members(value.__name__ if not home else name, vars(value), home * brief) if is_entered else []
    if not home and kind is functools.partial:
        return [(name, value.func), (f"{name}.args", value.args), *value.keywords.items()]
    if not home and kind is MethodType:
        return [(name, value.__self__), (name, value.__func__)]
    if kind.__dictoffset__ and _holds_settings(kind, home):
        try:
            attributes = members(name, object.__getattribute__(value, "__dict__"))
        except (AttributeError, TypeError):
            return []
        # A Box caches its text in `low_repr` and `high_repr`.
        attributes = [pair for pair in attributes if not pair[0].endswith((".low_repr", ".high_repr"))]
        return [pair for pair in attributes if not (home and pair[0].startswith("_", len(name) + 1))]
    return []


def _holds_settings(kind: type, home: str) -> bool:
    module = _module_of(kind)
    package = module.partition(".")[0]
    if package in ("argparse", "types") or "__dataclass_fields__" in vars(kind):
        return True
    if not home:
        return package not in sys.stdlib_module_names
    # The objects of other libraries keep caches in their attributes.
    file = getattr(sys.modules.get(module), "__file__", None)
    return package in (home.partition(".")[0], "gymnasium") or (
        isinstance(file, str) and is_scripts_own(file)
    )


def is_scripts_own(file: str) -> bool:
    """Whether a module's file is the script's own, and not part of Python or of an installed package."""
    return not (file.startswith(_STANDARD_LIBRARY) or "/site-packages/" in file or "/dist-packages/" in file)


def members(name: str, namespace: Any, home: str = "") -> list[tuple[str, Any]]:
    """Return what a namespace holds, less modules and Python's own bookkeeping.

    For speed, what cannot be a patch of the module `home` is left out too: its package's functions, and
    imported classes, under their own names.
    """
    found, package = [], home.partition(".")[0]
    for key, value in list(namespace.items()):
        kind = type(value)
        if kind is FunctionType:
            origin = str(value.__globals__.get("__name__")).partition(".")[0]
            is_kept = origin != package or value.__code__.co_name != key
        elif home and _module_of(kind) in _BOOKKEEPING:
            is_kept = False
        elif home and issubclass(kind, type):
            is_kept = _module_of(value) in (home, "__main__") or value.__name__ != key
        else:
            is_kept = kind is not ModuleType and not str(key).startswith("__")
        if is_kept:
            found.append((f"{name}.{key}", value))
    return found


def _captured(function: FunctionType) -> list[tuple[str, Any]]:
    code, found = function.__code__, {}
    for name in _names(code):
        if name in function.__globals__:
            found[name] = function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__" and cell != type(cell)():
            found[name] = cell.cell_contents
    defaults = zip(
        code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
    )
    return [*found.items(), *defaults, *(function.__kwdefaults__ or {}).items()]


def _names(code: CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part)]
    return [*code.co_names, *inner]


def _is_importable(value: Any) -> bool:
    return _module_of(value) != "__main__" and "<" not in value.__qualname__


def _module_of(value: object) -> str:
    # Some classes that SWIG makes, as for Box2D, have no module.
    return str(getattr(value, "__module__", ""))
