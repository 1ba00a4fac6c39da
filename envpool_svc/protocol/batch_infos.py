"""The infos of batched envs: dicts of arrays, where `_KEY` says which rows have `KEY`, as in Gymnasium."""

from __future__ import annotations

from typing import Any

import numpy as np

Columns = dict[Any, Any]

ENDS = frozenset({"final_obs", "final_info", "terminal_observation", "TimeLimit.truncated"})
"""The keys by which libraries report an episode's end. A pool has that in columns of its own."""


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
