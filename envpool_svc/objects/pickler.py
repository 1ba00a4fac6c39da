"""The pickler from which those of factories, module settings, policies and saved envs derive."""

from __future__ import annotations

import contextlib
import functools
import io
import operator
import pkgutil
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np

from envpool_svc.objects.classes import original_of, slots_in

GLOBAL_GENERATORS = ("random:random.__self__", "numpy.random:random.__self__", "torch:default_generator")
"""Where each process finds its own global random generators."""

_REDUCERS = cloudpickle.Pickler.dispatch_table
_NUMPY_GENERATORS = ("Generator", "RandomState", "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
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


def _reduce_generator(generator: Any) -> tuple[Any, ...]:
    # NumPy 1 drops the seed sequence, from which `spawn` derives, and which shows that there was a seed.
    source = getattr(generator, "_bit_generator", None) or generator.seed_seq or 0
    return type(generator), (source,), generator.__getstate__()


class Pickler(cloudpickle.Pickler):
    """cloudpickle's, with changes that make code act in another process as it does in this one.

    Code keeps its file name, for tracebacks and warnings. Functions that share a variable still share it. A
    global generator, as `from random import random` holds one, becomes the other process's. And an env's copy
    of a class becomes the script's class again.
    """

    dispatch_table = _REDUCERS.new_child({types.CodeType: _reduce_code, types.CellType: _reduce_cell})
    if np.__version__.startswith("1."):
        dispatch_table |= {getattr(np.random, name): _reduce_generator for name in _NUMPY_GENERATORS}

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
        if issubclass(type(value), type) and original_of(value) is not value:
            return operator.getitem, ([original_of(value)], 0)
        if type(value) is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return type(value), (value.func,), {"attrname": value.attrname}
        reduced = super().reducer_override(value)
        is_class = type(reduced) is tuple and reduced[0].__name__ == "_make_skeleton_class"
        if is_class and not issubclass(value, tuple):  # NamedTuple refuses to be given slots.
            reduced[1][3].update(slots_in(value))  # Without its slots, an instance could not come back.
        if type(value) is types.FunctionType and reduced is not NotImplemented:
            # cloudpickle gives each function its own cells, so one would not see what another assigns.
            make, (*arguments, _), *rest = reduced
            return make, (*arguments, value.__closure__), *rest
        return reduced


class ResultOf:
    """Is unpickled as the result of `function(*arguments)`. `rest` has the other items of a reduction."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, rest: Iterable[Any] = ()) -> None:
        self._reduced = function, arguments, *rest

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def stand_in_for(value: Any) -> ResultOf:
    """Return what pickles as `value` does, for use inside another reduction of `value`."""
    reduce = Pickler.dispatch_table.get(type(value), operator.methodcaller("__reduce_ex__", 5))
    function, arguments, *rest = reduce(value)
    return ResultOf(function, *arguments, rest=rest)


def can_pickle(value: object, pickler: Pickler) -> bool:
    """Whether a new pickler can pickle `value`."""
    try:
        pickler.dump(value)
    except Exception:
        return False
    return True
