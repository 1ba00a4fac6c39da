"""The pickler from which those of factories, module settings, policies and saved envs derive."""

from __future__ import annotations

import contextlib
import copy
import io
import mmap
import pkgutil
import random
import sys
import types
from typing import Any

import cloudpickle
import numpy as np

from envpool_svc.objects.code import is_a, package

GLOBAL_GENERATORS = ("random:random.__self__", "numpy.random:random.__self__", "torch:default_generator")
"""Where each process finds its own global random generators."""

_REDUCERS = cloudpickle.Pickler.dispatch_table
_FILENAME = 10  # This is its place among the arguments of CodeType.
_make_cell = _REDUCERS[types.CellType](types.CellType())[0]


def global_generators() -> dict[int, str]:
    """Return, by id, the places of the global random generators that this process has."""
    found = {id(random.random.__self__): GLOBAL_GENERATORS[0]}  # type: ignore[attr-defined]
    found[id(np.random.random.__self__)] = GLOBAL_GENERATORS[1]  # type: ignore[attr-defined]
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        found[id(generator)] = GLOBAL_GENERATORS[2]
    return found


def _reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    # Some releases of cloudpickle put "<dynamic-code>" there.
    make, arguments = _REDUCERS[types.CodeType](code)
    return make, (*arguments[:_FILENAME], code.co_filename, *arguments[_FILENAME + 1 :])


def _reduce_cell(cell: types.CellType) -> tuple[Any, ...]:
    with contextlib.suppress(ValueError):  # The cell is empty.
        return _make_cell, (), (None, {"cell_contents": cell.cell_contents})
    return _make_cell, ()


class Pickler(cloudpickle.Pickler):
    """cloudpickle's, with three changes that make code act in another process as it does in this one.

    Code keeps its file name, for tracebacks and warnings. Functions that share a variable still share it. And
    a global generator, as `from random import random` holds one, becomes the other process's.
    """

    dispatch_table = _REDUCERS.new_child({types.CodeType: _reduce_code, types.CellType: _reduce_cell})

    def __init__(self, file: io.BytesIO | None = None, **options: Any) -> None:
        self.file, self.generators = file or io.BytesIO(), global_generators()
        super().__init__(self.file, **options)

    def dumps(self, value: object) -> bytes:
        """Return the pickle of `value`."""
        self.dump(value)
        return self.file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.generators:
            return pkgutil.resolve_name, (self.generators[id(value)],)
        reduced = super().reducer_override(value)
        if type(value) is types.FunctionType and reduced is not NotImplemented:
            # cloudpickle gives each function its own cells, so one would not see what another assigns.
            make, (*arguments, _), *rest = reduced
            return make, (*arguments, value.__closure__), *rest
        return reduced


def can_pickle(value: object, pickler: Pickler) -> bool:
    """Whether a new pickler can pickle `value`."""
    try:
        pickler.dump(value)
    except Exception:
        return False
    return True


def copy_unshared(value: Any) -> Any:
    """Return a deep copy of `value` in which shared memory and a Manager's objects are still the same."""
    kept: dict[int, Any] = {}

    class Finder(Pickler):
        def persistent_id(self, part: Any) -> bool | None:
            if is_shared(part) or is_a(part, "multiprocessing.managers", "BaseProxy"):
                kept[id(part)] = part
            is_leaf = isinstance(part, type | types.FunctionType | np.ndarray) or is_tensor(part)
            return is_leaf or id(part) in kept or None

    can_pickle(value, Finder())
    return copy.deepcopy(value, kept)


def is_shared(value: Any, private_modes: tuple[str, ...] = ("r", "c")) -> bool:
    """Whether an array or tensor lies in memory that other processes, or a file, see writes to.

    Args:
        private_modes: the modes of `np.memmap` that do not count.
    """
    while isinstance(value, (np.ndarray, memoryview)):
        if isinstance(value, np.memmap) and value.mode in private_modes:
            return False
        value = value.base if isinstance(value, np.ndarray) else value.obj
    if is_tensor(value):
        storage = value.untyped_storage() if value.is_cpu and is_dense(value) else None
        return storage is not None and (storage.is_shared() or hasattr(storage, "is_shared_memory"))
    if hasattr(type(value), "_b_base_"):  # It is from ctypes.
        # The objects of `multiprocessing.sharedctypes` have `_wrapper`.
        return hasattr(value, "_wrapper") or hasattr(value, "is_shared_memory")
    return isinstance(value, mmap.mmap)


def is_tensor(value: object) -> bool:
    """Whether `value` is a plain tensor or parameter. This does not import torch."""
    return type(value).__name__ in ("Tensor", "Parameter") and package(type(value)) == "torch"


def is_dense(tensor: Any) -> bool:
    """Whether a tensor is no more than a strided view of its memory."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.layout is sys.modules["torch"].strided and not (is_special or is_lazy)


def memory_between(start: int, stop: int, owner: Any) -> np.ndarray:
    """Return the bytes between two addresses, with no copy. The result keeps their `owner` alive."""
    interface = {"version": 3, "typestr": "|u1", "shape": (stop - start,), "data": (start, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))
