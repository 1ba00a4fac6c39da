"""One array per schema key."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from envpool_svc.protocol._layout import DONE, Field, Key, Layout, aligned, final

Rows = np.ndarray | None
"""Distinct env indices, in the caller's order. None stands for all envs, in order."""

_FEW_ENDS = 6  # Up to this many rows are copied faster one by one than through an array of indices.


class Table(dict[Key, np.ndarray]):
    """Columns with the leading shape `[N]`, for the current step of each env, or `[N, T]`, for a rollout."""

    @classmethod
    def allocate(cls, fields: Sequence[Field], shape: tuple[int, ...], memory: Any = None) -> Table:
        """Return columns that lie one after another in the buffer `memory`, or else each in its own zeros.

        A column of objects is always private to this process.
        """
        table, offset = cls(), 0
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
    """Copies the outcomes of steps from a table `[N]` into the "next" columns of a table `[N, T]`."""

    def __init__(self, layout: Layout, current: Table, rollout: Table) -> None:
        keys = [(final(field.key), field.key) for field in layout.states]
        keys += [(field.key, field.key) for field in layout.flags + layout.rewards]
        self._copies = [(rollout[target], current[source]) for target, source in keys]
        self._finals = [(rollout[field.key], current[field.key]) for field in layout.finals]
        self._done = current[DONE][:, 0]

    def record(self, rows: Rows, steps: Any) -> None:
        """Record the last step of `rows` in the place `steps`, which is one int or one per row."""
        if rows is None:
            for target, source in self._copies:
                target[:, steps] = source
        else:
            for target, source in self._copies:
                target[rows, steps] = source.take(rows, 0)
        # After an autoreset the current columns hold the next episode's first values.
        flags = (done := self._done if rows is None else self._done[rows]).tobytes()
        if rows is None and type(steps) is int and flags.count(1) <= _FEW_ENDS:
            env = -1
            while (env := flags.find(1, env + 1)) >= 0:
                for target, source in self._finals:
                    target[env, steps] = source[env]
        elif 1 in flags:
            ended = done.nonzero()[0]
            envs, at = ended if rows is None else rows[ended], steps if type(steps) is int else steps[ended]
            for target, source in self._finals:
                target[envs, at] = source.take(envs, 0)
