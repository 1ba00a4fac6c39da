"""Lets a worker with many envs record a rollout step by step in adjacent memory.

In a column `[N, T]`, the narrow rows of one step lie in N cache lines, which push the envs' own data out of
the caches. So they are gathered as `[T, N]`, and transposed once at the end.
"""

from __future__ import annotations

import numpy as np

from envpool_svc.protocol import Key, Table

_MIN_ENVS = 256
_ROW_BYTES = (1, 2, 4, 8, 16)  # NumPy moves items of these sizes fast. For others, nothing is gained.
_MAX_COLUMN_BYTES = 16 << 20  # Each staged column takes its memory twice.
_PADDING = 64  # Without these rows, one env's steps would often compete for the same few cache sets.


class Staging:
    """Keeps its memory from one rollout to the next, since faulting in new pages is slow."""

    def __init__(self) -> None:
        self._rollout = Table()
        self._staged: dict[Key, np.ndarray] = {}

    def begin(self, rollout: Table) -> Table:
        """Return a table to fill in the place of `rollout`."""
        kept, self._staged, self._rollout = self._staged, {}, rollout
        for key, column in rollout.items():
            if _is_worth_it(column):
                envs, steps, *shape = column.shape
                if key not in kept or kept[key].shape != column.shape:
                    steps_first = np.empty((steps, envs + _PADDING, *shape), column.dtype)
                    kept[key] = steps_first[:, :envs].swapaxes(0, 1)
                self._staged[key] = kept[key]
        return Table(rollout | self._staged)

    def finish(self) -> None:
        """Copy what has been staged into the rollout."""
        rollout, self._rollout = self._rollout, Table()
        for key in self._staged if rollout else ():
            _as_items(rollout[key])[...] = _as_items(self._staged[key])


def _is_worth_it(column: np.ndarray) -> bool:
    is_small = not column.dtype.hasobject and 0 < column.nbytes <= _MAX_COLUMN_BYTES
    return is_small and len(column) >= _MIN_ENVS and column[:1, :1].nbytes in _ROW_BYTES


def _as_items(column: np.ndarray) -> np.ndarray:
    """Return a view `[N, T]` in which each row is one item."""
    return column.reshape(*column.shape[:2], -1).view(f"V{column[:1, :1].nbytes}")[..., 0]
