"""Moves values between a batched env and columns, for many rows at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from envpool_svc.envs.internal import batch_rewards, require_one_per_env, stack, take_rows
from envpool_svc.protocol import Key, Table, presence
from envpool_svc.runner.stepping._group import ALL
from envpool_svc.runner.stepping._values import InfoNames, Write, Writers, _at, info_value
from envpool_svc.specs import Composite, Spec
from envpool_svc.specs.internal import (
    Mismatch,
    check_values,
    children,
    conform,
    is_tuple,
    leaves,
    require_reward_fits,
    rounds_integers,
)

_MAX_NARROW, _MANY_ROWS = 6, 512


class BatchWriters(Writers):
    """Each writer takes `ALL` or an array of rows, and a value with exactly that many rows.

    Objects are only stored in the worker's table, from where the group sends them.
    """

    def batch_infos(self, declared: Composite, own: Composite) -> Callable[[np.ndarray, Any], None] | None:
        """Return the writer of the declared info keys, if any, for the rows of a mask."""
        parts = []
        for key, spec in declared.items():
            columns = [self._table[("info", key, *path)] for path, _ in leaves(spec)]
            parts.append((key, spec, self.tree(("info", key), spec, [own.get(key, spec)]), columns))

        names = InfoNames(declared, [own])

        def write_infos(wanted: np.ndarray, info: Any) -> None:
            if names.unseen:
                for each in [info] if isinstance(info, Mapping) else filter(None, info):
                    names.check(each)
            for key, spec, write, columns in parts:
                rows, values = _info_rows(info, key, spec, wanted)
                for column in (*columns, present := self._table[presence(key)]):
                    column[wanted] = None if column.dtype.hasobject else 0
                if len(rows):
                    try:
                        write(rows, values)
                    except Mismatch as mismatch:
                        raise names.advised(key, mismatch) from None
                    present[rows] = True

        return write_infos if parts else None

    def _array(self, key: Key, spec: Spec, own: Sequence[Spec], as_reward: bool) -> Write:
        column, check_bounds = self._table[key], self._check_bounds
        # NumPy copies a transposed array row by row, which is slow if the rows are short.
        is_narrow = column.ndim == 2 and column.shape[1] <= _MAX_NARROW and len(column) >= _MANY_ROWS
        narrow = list(column.T) if is_narrow else []

        def convert(value: Any, count: int) -> np.ndarray:
            if as_reward:
                return batch_rewards(spec, value, count)
            array, narrowed = conform(spec.expand(count), value)
            if key not in self._narrowed and (narrowed or rounds_integers(value, array)):
                self._report_narrowing(key, np.asarray(value).dtype, spec)
            return array

        def write(rows: Any, value: Any) -> None:
            shape = column.shape if rows is ALL else (len(rows), *spec.shape)
            try:
                if not (type(value) is np.ndarray and value.dtype == column.dtype and value.shape == shape):
                    value = convert(value, shape[0])
                if as_reward:
                    require_reward_fits(spec, value)
                if check_bounds:
                    check_values(own[0], value)
            except Mismatch as mismatch:
                raise _at(key, mismatch) from None
            if narrow and rows is ALL and not value.flags.c_contiguous:
                for target, source in zip(narrow, value.T, strict=True):
                    target[...] = source
            else:
                column[rows] = value

        return write

    def _object(self, key: Key, own: Sequence[Spec]) -> Write:
        column = self._table[key]

        def write(rows: Any, values: Any) -> None:
            count = len(column if rows is ALL else rows)
            try:
                require_one_per_env(values, count)
                for value in values if self._check_bounds else ():
                    check_values(own[0], conform(own[0], value)[0])
            except Mismatch as mismatch:
                raise _at(key, mismatch) from None
            column[rows] = np.fromiter(values, object, count)

        return write


def _info_rows(info: Any, key: str, spec: Spec, wanted: np.ndarray) -> tuple[np.ndarray, Any]:
    """Return those of the `wanted` rows that have an info key, and their values."""
    if not isinstance(info, Mapping):
        found = {row: info_value(info[row], key) for row in wanted.nonzero()[0].tolist()}
        found = {row: value for row, value in found.items() if value is not None}
        return np.fromiter(found, np.intp), found and stack(spec, list(found.values()))
    if (value := info_value(info, key)) is None:
        return np.empty(0, np.intp), None
    # The mask of "episode/r" is "episode/_r", or else "_episode".
    names = key.split("/")
    masks = (info_value(info, "/".join([*names[:at], f"_{names[at]}"])) for at in reversed(range(len(names))))
    mask = info.get(f"_{key}", next((mask for mask in masks if mask is not None), True))
    rows = np.logical_and(wanted, mask).nonzero()[0]
    return rows, take_rows(_declared_parts(spec, value), rows, len(wanted), ("info", key))


def _declared_parts(spec: Spec, value: Any) -> Any:
    if not (isinstance(spec, Composite) and isinstance(value, dict)):
        return value
    return {own: _declared_parts(part, value[own]) for _, own, part in children(spec) if own in value}


def batch_action_reader(key: Key, spec: Spec, table: Table) -> Callable[[], Any]:
    """Return a function that copies all actions, into the containers that Gymnasium's vector envs take."""
    if not isinstance(spec, Composite):
        column = table[key]
        return (lambda: tuple(column)) if column.dtype.hasobject else column.copy
    parts = {native: batch_action_reader((*key, name), part, table) for name, native, part in children(spec)}
    if is_tuple(spec):
        return lambda: tuple(read() for read in parts.values())
    return lambda: {native: read() for native, read in parts.items()}
