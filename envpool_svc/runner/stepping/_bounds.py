"""The checks of `validate="full"` on what single envs' steps return, made on whole columns at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from envpool_svc.protocol import Key, Layout, Table
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._values import End
from envpool_svc.specs import NonTensor, Spec
from envpool_svc.specs.internal import Description, Mismatch, check_values, finite_bounds, leaves, limits

Step = Callable[[Sequence[int]], Iterator[tuple[int, float, End | None]]]


def with_bounds(step: Step, layout: Layout, table: Table, own: Sequence[Description], faults: Faults) -> Step:
    """Return a group's `step`, which now fails the rows whose arrays do not fit their `own` env's bounds."""
    columns = _columns(table, layout.observation_root, [each.observation for each in own])
    columns += _columns(table, layout.reward_root, [each.reward for each in own])

    def fits(row: int) -> bool:
        for column in columns:
            try:
                check_values(column.specs[row], column.values[row, ...])
            except Mismatch as mismatch:
                mismatch.path = column.key
                faults.report(row, mismatch)
                return False
        return True

    def checked_step(rows: Sequence[int]) -> Iterator[tuple[int, float, End | None]]:
        unchecked = []
        for result in step(rows):
            if result[2] is None:
                unchecked.append(result)
            # A last step cannot wait: its reset overwrites the row, and must precede the next env's step.
            elif fits(result[0]):
                yield result
        if unchecked:
            span = slice(min(rows), max(rows) + 1) if len(rows) < len(own) else slice(None)
            if suspects := {row for column in columns for row in column.suspects(span)}:
                unchecked = [result for result in unchecked if result[0] not in suspects or fits(result[0])]
            yield from unchecked

    return checked_step


class _Column:
    """One leaf's values, with the spec and the bounds of each row."""

    def __init__(self, key: Key, values: np.ndarray, specs: Sequence[Spec]) -> None:
        self.key, self.values, self.specs = key, values, specs
        bounds = [finite_bounds(spec) for spec in (specs[:1] if len(set(specs)) == 1 else specs)]
        low, high = (_stacked(side, specs[0].shape) for side in zip(*bounds, strict=True))
        least, most = limits(values.dtype)
        self.can_fail = bool(values.size and ((low > least).any() or (high < most).any()))
        self._low, self._high = np.broadcast_to(low, values.shape), np.broadcast_to(high, values.shape)

    def suspects(self, span: slice) -> Sequence[int]:
        """Return the rows within `span` that may not fit. A reward may yet fit once it is rounded."""
        values = self.values[span]
        # NaN fails both comparisons, and infinity fails one.
        good = (values >= self._low[span]) & (values <= self._high[span])
        if np.count_nonzero(good) == good.size:
            return ()
        rows: list[int] = np.arange(len(self.values))[span][~good.reshape(len(good), -1).all(1)].tolist()
        return rows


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
