"""Whole info dicts on the side channel.

Most infos are a few numbers under the same keys on every step, and pickling a NumPy scalar costs more
than ten times what packing it does. Such a dict travels as a pair: its form, and its packed values.
Any other dict travels as itself.

The info of a batched env is a dict of arrays, where `_KEY` says which rows have `KEY`, as in Gymnasium.
"""

from __future__ import annotations

import functools
import pickle
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

_CODES = {float: "d", int: "q", bool: "?", np.float64: "d", np.float32: "f", np.int64: "q", np.int32: "i"}
_MAX_FORMS = 256

Carried = dict[str, Any] | tuple[bytes, bytes] | None
"""What a whole-info column holds. None is an empty dict."""

Columns = dict[Any, Any]

ENDS = frozenset({"final_obs", "final_info", "terminal_observation", "TimeLimit.truncated"})
"""The keys by which libraries report an episode's end. A pool has that in columns of its own."""


class Form:
    """The keys of an info, and the types of its numbers."""

    def __init__(self, keys: tuple[str, ...], types: tuple[type, ...]) -> None:
        self.keys, self.types = keys, types
        self.name = pickle.dumps((keys, types))
        self.record = struct.Struct("=" + "".join(_CODES[kind] for kind in types))
        self._dtype = np.dtype([("", kind) for kind in types])

    def columns(self, records: Iterable[bytes]) -> list[np.ndarray]:
        """Return one new array for each key, with one row a record."""
        table = np.frombuffer(b"".join(records), self._dtype)
        return [table[field].copy() for field in self._dtype.names or ()]


def pack_numbers(info: dict[str, Any]) -> bytes | None:
    """Return the pickle that carries `info`, or None if it holds more than plain numbers."""
    values = info.values()
    form = _form_of(tuple(info), tuple(map(type, values)))
    try:
        return pickle.dumps((form.name, form.record.pack(*values))) if form else None
    except struct.error:
        return None  # An int beyond 64 bits.


def unpack(carried: Carried) -> dict[str, Any]:
    """Return the info as the env gave it, types included."""
    if not isinstance(carried, tuple):
        return carried or {}
    form = form_named(carried[0])
    parts = zip(form.keys, form.types, form.record.unpack(carried[1]), strict=True)
    return {key: kind(value) for key, kind, value in parts}


@functools.lru_cache(_MAX_FORMS)
def form_named(name: bytes) -> Form:
    """Return the form of a carried pair."""
    return Form(*pickle.loads(name))


@functools.lru_cache(_MAX_FORMS)
def _form_of(keys: tuple[Any, ...], types: tuple[type, ...]) -> Form | None:
    is_plain = all(type(key) is str for key in keys) and all(kind in _CODES for kind in types)
    return Form(keys, types) if is_plain else None


def names(info: Columns) -> list[Any]:
    """Return the keys that hold values, and not masks."""
    return [key for key in info if key not in ENDS and not (str(key)[:1] == "_" and key[1:] in info)]


def as_columns(info: Columns | list[Any]) -> Columns:
    """Return an info as a dict of arrays, if it is one dict per env."""
    if isinstance(info, dict):
        return info
    columns: Columns = {}
    for key in dict.fromkeys(key for each in info for key in each if key not in ENDS):
        present = np.array([each.get(key) is not None for each in info])
        values = [each[key] for each in info if each.get(key) is not None]
        if values and all(isinstance(value, dict) for value in values):
            columns[key] = as_columns([each.get(key) or {} for each in info])
        elif values:
            array = _as_array(values)
            columns[key] = _blank(len(info), array)
            columns[key][present] = array
        if values:
            columns[f"_{key}"] = present
    return columns


def as_dicts(info: Columns, num_envs: int) -> list[dict[Any, Any]]:
    """Return one dict per env, from an info that `place` has filled."""
    dicts: list[dict[Any, Any]] = [{} for _ in range(num_envs)]
    for key in names(info):
        values = as_dicts(info[key], num_envs) if isinstance(info[key], dict) else info[key]
        for row in info[f"_{key}"].nonzero()[0].tolist():
            dicts[row][key] = values[row]
    return dicts


def place(target: Columns, size: int, info: Columns, start: int, wanted: np.ndarray) -> None:
    """Copy the `wanted` rows of `info` into `target`, which has `size` rows, from its row `start` on."""
    for key in names(info):
        value, present = info[key], np.logical_and(wanted, info.get(f"_{key}", True))
        if not len(rows := present.nonzero()[0]):
            continue
        if isinstance(value, dict):
            place(target.setdefault(key, {}), size, value, start, present)
        else:
            array = _by_row(value, len(wanted))
            held = target[key] if key in target else _blank(size, array)
            if held.shape[1:] != array.shape[1:]:
                held, array = np.fromiter(held, object, size), np.fromiter(array, object, len(array))
            target[key] = held.astype(np.promote_types(held.dtype, array.dtype), copy=False)
            target[key][rows + start] = array[rows]
        target.setdefault(f"_{key}", np.zeros(size, np.bool_))[rows + start] = True


def _by_row(value: Any, num_envs: int) -> np.ndarray:
    if getattr(value, "shape", ())[:1] == (num_envs,):
        return np.asarray(value)
    is_by_row = isinstance(value, list | tuple) and len(value) == num_envs
    # Any other value is about the whole batch, and so about each of its envs.
    return _as_array(value) if is_by_row else _as_array([value]).repeat(num_envs, 0)


def _as_array(values: Any) -> np.ndarray:
    shapes = {np.shape(v) if isinstance(v, int | float | np.generic | np.ndarray) else None for v in values}
    is_dense = len(shapes) == 1 and None not in shapes
    return np.array(values) if is_dense else np.fromiter(values, object, len(values))


def _blank(size: int, like: np.ndarray) -> np.ndarray:
    return (np.empty if like.dtype.hasobject else np.zeros)((size, *like.shape[1:]), like.dtype)
