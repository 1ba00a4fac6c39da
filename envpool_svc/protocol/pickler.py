"""Pickles a user's code so that its tracebacks and warnings in a worker still name its file."""

from __future__ import annotations

import types
from typing import Any

import cloudpickle

_REDUCERS = cloudpickle.Pickler.dispatch_table
_FILENAME = 10  # This is its place among the arguments of CodeType.


def _reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    # Some releases of cloudpickle put "<dynamic-code>" there.
    make, arguments = _REDUCERS[types.CodeType](code)
    return make, (*arguments[:_FILENAME], code.co_filename, *arguments[_FILENAME + 1 :])


class Pickler(cloudpickle.Pickler):
    """cloudpickle's, except that code keeps its file name."""

    dispatch_table = _REDUCERS.new_child({types.CodeType: _reduce_code})
