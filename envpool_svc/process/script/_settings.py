"""The process-wide settings of Python, NumPy and torch that decide what an env computes."""

from __future__ import annotations

import contextlib
import functools
import locale
import operator
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from envpool_svc.process.script._imports import after_import


class _Setting(NamedTuple):
    """`get` and `set` take the module. A setting is carried only if both processes import that."""

    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _pair(module: str, getter: str, setter: str) -> _Setting:
    return _Setting(module, operator.methodcaller(getter), lambda m, value: getattr(m, setter)(value))


def _attribute(module: str, name: str) -> _Setting:
    return _Setting(module, operator.attrgetter(name), lambda m, value: setattr(m, name, value))


def _prefer_start_method(multiprocessing: Any, method: str | None) -> None:
    # Not `set_start_method`, which would make the same call fail in an env's module.
    if method:
        multiprocessing.context._default_context._default_context = multiprocessing.get_context(method)


def _prefer_temporary_folder(tempfile: Any, folder: str | None) -> None:
    # Python fills this in on first use, with a folder that another node may lack.
    if folder and os.path.isdir(folder):
        tempfile.tempdir = folder


def _keep_device(torch: Any, device: object) -> None:
    raise ValueError(f"each would take memory on {device}")


_SETTINGS = {
    "sys.argv": _attribute("sys", "argv"),
    "the recursion limit": _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    "the limit on an int's digits": _pair("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "the locale": _Setting(
        "locale", lambda m: m.setlocale(locale.LC_ALL), lambda m, v: m.setlocale(locale.LC_ALL, v)
    ),
    "the default socket timeout": _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "the decimal context": _pair("decimal", "getcontext", "setcontext"),
    "tempfile.tempdir": _Setting("tempfile", lambda m: m.tempdir, _prefer_temporary_folder),
    "multiprocessing's start method": _Setting(
        "multiprocessing", lambda m: m.get_start_method(allow_none=True), _prefer_start_method
    ),
    # A Manager's proxies need this to reach it.
    "multiprocessing's authkey": _Setting(
        "multiprocessing",
        lambda m: bytes(m.current_process().authkey),
        lambda m, key: setattr(m.current_process(), "authkey", key),
    ),
    "numpy.seterrcall": _pair("numpy", "geterrcall", "seterrcall"),
    "numpy.seterr": _Setting("numpy", lambda m: m.geterr(), lambda m, v: m.seterr(**v)),
    "NumPy's print options": _Setting(
        "numpy", lambda m: m.get_printoptions(), lambda m, v: m.set_printoptions(**v)
    ),
    "gymnasium.logger.min_level": _attribute("gymnasium.logger", "min_level"),
    "torch's default dtype": _pair("torch", "get_default_dtype", "set_default_dtype"),
    "torch's deterministic mode": _pair(
        "torch", "get_deterministic_debug_mode", "set_deterministic_debug_mode"
    ),
    "torch's matmul precision": _pair(
        "torch", "get_float32_matmul_precision", "set_float32_matmul_precision"
    ),
    "torch's default device": _Setting("torch", lambda m: m.get_default_device(), _keep_device),
}


def capture() -> dict[str, bytes | None]:
    """Return each setting of a module that is loaded, pickled, or None if it cannot be."""
    captured: dict[str, bytes | None] = {}
    for name, setting in _SETTINGS.items():
        # Older releases lack some of these calls.
        with contextlib.suppress(Exception):
            value = setting.get(sys.modules[setting.module])
            captured[name] = None
            captured[name] = cloudpickle.dumps(value)
    return captured


def restore(captured: dict[str, bytes | None], warn: Callable[[str], None]) -> None:
    """Apply each setting as soon as its module is loaded."""

    def apply(name: str, module: Any) -> None:
        try:
            if (data := captured[name]) is None:
                raise pickle.PicklingError("it cannot be pickled")
            if (value := pickle.loads(data)) != _SETTINGS[name].get(module):
                _SETTINGS[name].set(module, value)
        except Exception as error:
            warn(f"Workers lack the script's setting of {name}: {error}. If envs need it, use worker_init.")

    for name in captured:
        after_import(_SETTINGS[name].module, functools.partial(apply, name))
