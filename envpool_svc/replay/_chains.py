"""Which stored row each new row follows, if its source is one pool. `_rivals` sees to several."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from envpool_svc.errors import LimitError
from envpool_svc.replay._layout import ENDINGS, ENV_INDEX, IS_INIT, RESTARTED, STEP_COUNT, Rows

MAX_ENVS = 2**20
NO_TAILS = np.empty((2, 0), np.int64)
"""One column per env: the index of its last row (-1 if nothing can follow), and its next step_count."""


class Links(NamedTuple):
    """How the rows of one write join those before them. The arrays have one entry per row, lost or not."""

    envs: np.ndarray
    steps: np.ndarray
    is_init: np.ndarray
    newest: np.ndarray
    """The index of the row of the same env that came last before it, or -1 if nothing can follow that."""
    expected: np.ndarray
    """The `step_count` that would follow `newest`."""
    previous: np.ndarray
    """The index of the row that it follows, or -1."""
    kept: np.ndarray
    """Only the positions of the rows that were not lost to a restart."""
    tails: np.ndarray
    """The source's tails after the write."""

    def to_store(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """Return the kept rows, and their `previous`."""
        if len(self.kept) == len(self.previous):
            return rows, self.previous
        return {key: array[self.kept] for key, array in rows.items()}, self.previous[self.kept]


def env_indices(rows: Rows) -> np.ndarray:
    """Return the `env_index` of at least one row as int64 `[n]`, or raise if one is out of range."""
    envs = rows[ENV_INDEX].reshape(-1).astype(np.int64, copy=False)
    if envs.view(np.uint64).max() >= MAX_ENVS:
        raise LimitError(
            f"env_index must be from 0 to {MAX_ENVS - 1}, but runs from {envs.min()} to {envs.max()}. "
            "Use `source` to keep the envs of several pools apart."
        )
    return envs


def link(rows: Rows, start: int, tails: np.ndarray) -> Links:
    """Number `rows` from `start`, leaving out the steps lost to a restart. No argument is changed.

    A row follows the previous row of its env if that did not end an episode, and this one is not
    `is_init` and has the next `step_count`.
    """
    envs = env_indices(rows)
    count = len(envs)
    steps = rows[STEP_COUNT].reshape(-1)
    lost = rows[RESTARTED].reshape(-1) if RESTARTED in rows else None
    kept = np.logical_not(lost) if lost is not None and lost.any() else None

    # What each row leaves for the next one of its env, placed after what the earlier writes left.
    known = tails.shape[1]
    width = max(known, int(envs.max()) + 1)
    left = np.empty((2, width + count), np.int64)
    left[:, :known] = tails
    left[:, known:width] = -1
    indices = left[0, width:]
    if kept is None:
        indices[:] = np.arange(start, start + count)
    else:
        indices[:] = np.where(kept, np.cumsum(kept) + (start - 1), -1)
    for key in ENDINGS:
        if key in rows:
            indices[rows[key].reshape(-1).nonzero()] = -1
    left[1, width:] = steps
    left[1, width:] += 1

    # Sorted by env, each env's old tail comes just before its new rows. NumPy radix-sorts 16-bit keys.
    owners = np.concatenate((np.arange(width), envs))
    order = (owners.astype(np.uint16) if width <= 2**16 else owners).argsort(kind="stable")
    before = np.empty(width + count, np.int64)
    before[order[1:]] = order[:-1]
    newest, expected = left.take(before[width:], axis=1)
    is_init = rows[IS_INIT].reshape(-1).astype(bool) if IS_INIT in rows else np.zeros(count, bool)
    previous = np.where(is_init | (expected != steps), -1, newest)
    tails = left.take(order[np.bincount(owners).cumsum() - 1], axis=1)
    positions = np.arange(count) if kept is None else kept.nonzero()[0]
    return Links(envs, steps, is_init, newest, expected, previous, positions, tails)
