"""Stored data names our classes and functions without their private modules, since those may move."""

from __future__ import annotations

import importlib
import io
import pickle
import pickletools
import re
import sys
from collections.abc import Callable
from typing import Any

from envpool_svc.objects.code import OUR_PACKAGES, package

# These are searched first, and then those that have been imported.
_MODULES = (
    *("specs", "specs.internal", "transforms", "envs", "envs.internal", "errors", "process.registry"),
    *("runner.remote", "runner.records", "runner.crashes", "cli._sources", "cli._minari"),
)
_PRIVATE_MODULE = re.compile(r"envpool_svc(\.\w+){2,}")
_PACKAGE = pickle.SHORT_BINUNICODE + b"\x0benvpool_svc"


def find_ours(name: str, load: Callable[[str], Any] = importlib.import_module) -> Any:
    """Return our class or function of that name, wherever it now lies, or None. `load` gives a module."""
    imported = [module for module in list(sys.modules) if module.startswith("envpool_svc.")]
    for module in (*(f"envpool_svc.{each}" for each in _MODULES), *imported):
        if package(found := getattr(load(module), name, None)) == "envpool_svc":
            return found
    return None


def without_private_names(data: bytes) -> bytes:
    """Return a pickle for `load_stored`, in which "envpool_svc" stands for each of our private modules."""
    if b"envpool_svc." not in data:
        return data
    steps, pieces = list(pickletools.genops(data)), []
    for (opcode, argument, start), stop in zip(steps, [*(step[2] for step in steps[1:]), None], strict=True):
        if opcode.name != "FRAME":  # A frame holds its size, and is optional.
            is_private = type(argument) is str and _PRIVATE_MODULE.fullmatch(argument)
            pieces.append(_PACKAGE if is_private else data[start:stop])
    return b"".join(pieces)


def load_stored(data: bytes, replaced: dict[str, Any] | None = None) -> Any:
    """Return the value in a pickle of any release. This runs pickled code.

    Args:
        replaced: by name, what takes the place of classes and functions of ours that are gone.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_ours = module.partition(".")[0] in OUR_PACKAGES
            found = is_ours and ((replaced or {}).get(name) or find_ours(name))
            return found or super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()
