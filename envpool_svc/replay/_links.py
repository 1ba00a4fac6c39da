"""Decides which earlier row each new row follows.

A new row *fits* an unfinished row of its source and env if it has the next `step_count`, and their marks
agree (see protocol/marks.py). Copies of a pool's batches have no marks, so such a row must begin with the
other's next observation instead. Two rows are linked if they fit, and neither of them fits any other row.

The beginnings and the ends of rows are arrays `[3, n]`: the places, which are
`env_index * PLACES_PER_ENV + step_count`, the rows' indices, and the marks. The *tails* of a source are the
ends of its unfinished rows, the oldest first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from envpool_svc.replay._rows import ENDINGS, ENV_INDEX, IN_SEQUENCE, IS_INIT, MARKS, STEP_COUNT, NewRows

PLACES_PER_ENV = 2**40
NO_TAILS = np.empty((3, 0), np.int64)
# Resets and gaps leave unfinished rows without end, so a source keeps only this many for each env.
_MAX_TAILS = 32


def link(new: NewRows, tails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the row that each new row follows, or -1, and the tails after the write."""
    rows, known = new.rows, tails.shape[1]
    envs, steps = (rows[key].ravel().astype(np.int64, copy=False) for key in (ENV_INDEX, STEP_COUNT))
    places, indices = envs * PLACES_PER_ENV + steps, np.arange(new.start, new.start + len(envs))
    beginnings = np.array((places, indices, rows[MARKS][:, 0]))
    ends = np.concatenate((tails, (places + 1, indices, rows[MARKS][:, 1])), axis=1)
    if IS_INIT in rows:
        beginnings[0][rows[IS_INIT].ravel().nonzero()] = -1
    is_open = np.ones(ends.shape[1], bool)
    for key in rows.keys() & ENDINGS:
        is_open[known:][rows[key].ravel().nonzero()] = False

    # Nearly every row fits the last row of its env. NumPy radix-sorts 16-bit keys.
    owners = ends[0] // PLACES_PER_ENV
    order, before = owners.astype(np.uint16).argsort(kind="stable"), np.arange(len(owners))
    before[order[1:]] = order[:-1]
    (later,) = (is_open[before[known:]] & (ends[0][before[known:]] == beginnings[0])).nonzero()
    earlier = before[known:][later]
    in_sequence = rows[IN_SEQUENCE][later] & (earlier - later == known - 1)
    fits = _fit(new, ends.take(earlier, 1), beginnings.take(later, 1), in_sequence)
    # A row that fits its neighbour in one line of a rollout cannot belong to another sequence.
    beginnings[0][later[fits & in_sequence]] = -1
    earlier, later = earlier[fits], later[fits]
    is_open[earlier] = False

    if others := list(_other_pairs(new, ends, is_open.nonzero()[0], beginnings)):
        earlier, later = np.concatenate([(earlier, later), *others], axis=1)
        is_open[earlier] = False
        is_certain = (np.bincount(earlier)[earlier] == 1) & (np.bincount(later)[later] == 1)
        earlier, later = earlier[is_certain], later[is_certain]
    previous = np.full(len(envs), -1)
    previous[later] = ends[1][earlier]
    return previous, ends.compress(is_open, 1)[:, -_MAX_TAILS * (owners.max(initial=0) + 1) :]


def _other_pairs(
    new: NewRows, ends: np.ndarray, unmatched: np.ndarray, beginnings: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the positions of `unmatched` ends, as another pool leaves, and of beginnings that fit them."""
    unmatched = unmatched[ends[0][unmatched].argsort(kind="stable")]
    places = ends[0][unmatched]
    later, at = np.arange(beginnings.shape[1]), places.searchsorted(beginnings[0], "right")
    # Each round tries an older end at the place of each beginning.
    for _ in range(min(_MAX_TAILS, len(unmatched))):
        (going_on,) = ((at > 0) & (places[at - 1] == beginnings[0][later])).nonzero()
        if not len(going_on):
            return
        later, at = later[going_on], at[going_on] - 1
        (pairs,) = (ends[1][unmatched[at]] < beginnings[1][later]).nonzero()
        if len(pairs):
            pairs = pairs[_fit(new, ends[:, unmatched[at[pairs]]], beginnings[:, later[pairs]])]
            yield unmatched[at[pairs]], later[pairs]


def _fit(new: NewRows, ends: np.ndarray, beginnings: np.ndarray, in_sequence: Any = False) -> np.ndarray:
    """Return where a beginning fits the end at its place. `in_sequence` says where they are neighbours."""
    is_marked = np.logical_and(ends[2], beginnings[2])
    fits = ends[2] == beginnings[2]
    if is_marked.all():
        return fits
    is_equal = ~is_marked
    for key in new.row_format.observations:
        repeats = new.repeats(key, beginnings[1] - new.start, ends[1])
        # A key that differs between most steps of a rollout has been rewritten, and shows no gap.
        is_rewritten = np.count_nonzero(in_sequence & ~repeats) > max(np.count_nonzero(in_sequence) / 2, 1)
        is_equal &= repeats | in_sequence if is_rewritten else repeats
    return is_equal | (fits & is_marked)
