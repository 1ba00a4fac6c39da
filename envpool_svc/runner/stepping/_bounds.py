"""The checks of `validate="full"` on what single envs return, made on whole columns at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from envpool_svc.protocol import Key, Layout, Table
from envpool_svc.runner.stepping._values import located
from envpool_svc.specs import NonTensor, Spec
from envpool_svc.specs.internal import Description, Mismatch, check_values, finite_bounds, leaves, limits


class Bounds:
    """Compares the arrays of observations and rewards with the bounds of each row's `own` env."""

    def __init__(self, layout: Layout, table: Table, own: Sequence[Description]) -> None:
        self._observations = _columns(table, layout.observation_root, [each.observation for each in own])
        self._all = self._observations + _columns(table, layout.reward_root, [each.reward for each in own])
        self._count = len(own)

    def check(self, row: int, with_rewards: bool = True) -> None:
        """Raise Mismatch if a value of the row does not fit."""
        for column in self._all if with_rewards else self._observations:
            try:
                check_values(column.specs[row], column.values[row, ...])
            except Mismatch as mismatch:
                raise located(column.key, mismatch) from None

    def suspects(self, rows: Sequence[int]) -> list[int]:
        """Return those of `rows` that may not fit. A reward may yet fit once it is rounded."""
        span = slice(min(rows), max(rows) + 1) if len(rows) < self._count else slice(0, None)
        found: set[int] = set()
        for column in self._all:
            values = column.values[span]
            # NaN fails both comparisons, and infinity fails one.
            good = (values >= column.low[span]) & (values <= column.high[span])
            if np.count_nonzero(good) < good.size:
                found.update((np.nonzero(~good)[0] + span.start).tolist())
        return [row for row in rows if row in found] if found else []


class _Column:
    """One leaf's values, with the spec and the bounds of each row."""

    def __init__(self, key: Key, values: np.ndarray, specs: Sequence[Spec]) -> None:
        self.key, self.values, self.specs = key, values, specs
        bounds = [finite_bounds(spec) for spec in (specs[:1] if len(set(specs)) == 1 else specs)]
        low, high = (_stacked(side, specs[0].shape) for side in zip(*bounds, strict=True))
        least, most = limits(values.dtype)
        self.can_fail = bool(values.size and ((low > least).any() or (high < most).any()))
        self.low, self.high = np.broadcast_to(low, values.shape), np.broadcast_to(high, values.shape)


def _columns(table: Table, root: Key, own: Sequence[Spec]) -> list[_Column]:
    by_row = [dict(leaves(spec)) for spec in own]
    columns = [
        _Column((*root, *path), table[(*root, *path)], [specs[path] for specs in by_row])
        for path, leaf in by_row[0].items()
        if not isinstance(leaf, NonTensor)
    ]
    return [column for column in columns if column.can_fail]


def _stacked(bounds: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """Return one bound that all rows share, or else one per row."""
    return bounds[0] if len(bounds) == 1 else np.stack([np.broadcast_to(each, shape) for each in bounds])
