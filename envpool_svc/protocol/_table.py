"""One array per schema key."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from envpool_svc.protocol._layout import DONE, Field, Key, Layout, aligned, final

Rows = np.ndarray | None
"""Distinct env indices, in the caller's order. None stands for all envs, in order."""

_FEW_ROWS = 4  # Up to this many are copied faster one by one than through an array of indices.


class Table(dict[Key, np.ndarray]):
    """Columns with the leading shape `[N]`, for the current step of each env, or `[N, T]`, for a rollout."""

    @classmethod
    def allocate(
        cls, fields: Sequence[Field], shape: tuple[int, ...], memory: Any = None, offset: int = 0
    ) -> Table:
        """Return columns that lie one after another in the buffer `memory`, or else each in its own zeros.

        A column of objects is always private to this process.
        """
        table = cls()
        for field in fields:
            if not field.shared:
                table[field.key] = np.empty(shape, object)
            elif memory is None:
                table[field.key] = np.zeros((*shape, *field.spec.shape), field.spec.dtype)
            else:
                whole = (*shape, *field.spec.shape)
                table[field.key] = np.ndarray(whole, field.spec.dtype, memory, offset, order=field.order)
                offset += aligned(field.row_bytes * math.prod(shape))
        return table

    @staticmethod
    def size(fields: Sequence[Field], shape: tuple[int, ...]) -> int:
        """Return the bytes of the buffer that `allocate` needs. It is never 0, so that it can be mapped."""
        return max(sum(aligned(field.row_bytes * math.prod(shape)) for field in fields), 1)

    def part(self, rows: slice) -> Table:
        """Return views of some rows. Columns of objects are copied, so that the other rows can be freed."""
        return Table({key: a[rows].copy() if a.dtype.hasobject else a[rows] for key, a in self.items()})


class Recorder:
    """Copies the outcomes of steps from a table `[N]` into those "next" columns that a table `[N, T]` has."""

    def __init__(self, layout: Layout, current: Table, rollout: Table) -> None:
        keys = [(final(field.key), field.key) for field in layout.states]
        keys += [(field.key, field.key) for field in layout.flags + layout.rewards]
        self._copies = [(rollout[target], current[source]) for target, source in keys if target in rollout]
        self._finals = [(rollout[f.key], current[f.key]) for f in layout.finals if f.key in rollout]
        self._done, self._all_rows = current[DONE][:, 0], np.arange(len(current[DONE]))

    def record(self, rows: np.ndarray | slice, steps: Any) -> None:
        """Record the last step of `rows` in the place `steps`: an int, or one for each row of an array."""
        for target, source in self._copies:
            target[rows, steps] = source[rows]
        # After an automatic reset the current columns hold the next episode's first values.
        if self._finals and 1 in (done := self._done[rows]).tobytes():
            envs = self._all_rows[rows]
            for ended in where_set(done):
                at = steps if type(steps) is int else steps[ended]
                for target, source in self._finals:
                    target[envs[ended], at] = source[envs[ended]]


def where_set(flags: np.ndarray) -> list[Any]:
    """Return indices that together select the rows whose flag is set: a few rows, or else one array."""
    # Python searches a few bytes faster than NumPy does, whose code the envs drive out of the caches.
    data, found, row = flags.tobytes(), [], -1
    if data.count(1) > _FEW_ROWS:
        return [flags.nonzero()[0]]
    while (row := data.find(1, row + 1)) >= 0:
        found.append(row)
    return found
