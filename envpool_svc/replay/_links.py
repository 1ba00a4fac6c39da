"""Decides which earlier row each new row follows.

A new row *fits* an unfinished row of its source and env if it has the next `step_count`, and their marks
agree (see protocol/marks.py). Copies of a pool's batches have no marks, so such a row must begin with the
other's next observation instead. Two rows are linked if they fit, and neither of them fits any other row.
Where a source's copies show that their observations are rewritten, a row follows the only one at its place.

The beginnings and the ends of rows are arrays `[3, n]`: the places, which are
`env_index * PLACES_PER_ENV + step_count`, the rows' indices, and the marks. The *tails* of a source are the
ends of its unfinished rows, the oldest first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from envpool_svc.replay._rows import ENDINGS, ENV_INDEX, IN_SEQUENCE, IS_INIT, MARKS, STEP_COUNT, NewRows

PLACES_PER_ENV = 2**40
NO_TAILS = np.empty((3, 0), np.int64)
# Resets and gaps leave unfinished rows without end, so a source keeps only this many for each env.
_MAX_TAILS = 32
# A gap makes one step of an env differ from the step before it. This many in a row show a rewritten key.
_REWRITTEN_STEPS = 3


class Rewrites(NamedTuple):
    """The observation `keys` that a source's unmarked rows show to be rewritten, as one bit for each.

    Each column of `waiting` is an env, the indices of two of its rows, and the keys in which they disagree.
    The rows are linked if those keys prove to be rewritten.
    """

    keys: int = 0
    waiting: np.ndarray = np.empty((4, 0), np.int64)


def link(
    new: NewRows, tails: np.ndarray, rewrites: Rewrites
) -> tuple[np.ndarray, np.ndarray, Rewrites, np.ndarray]:
    """Return the index of the row that each new row follows, or -1, and the tails and rewrites after them.

    The last result is `[2, n]`, the indices of the pairs of earlier rows that are linked only now.
    """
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
    fits = _fit(new, ends.take(earlier, 1), beginnings.take(later, 1))
    # A row that fits its neighbour in one line of a rollout cannot belong to another sequence.
    beginnings[0][later[fits & in_sequence]] = -1
    nearest = earlier, later
    earlier, later = earlier[fits], later[fits]
    is_open[earlier] = False

    if others := list(_other_pairs(ends, is_open.nonzero()[0], beginnings)):
        fitting = (pairs[:, _fit(new, ends[:, pairs[0]], beginnings[:, pairs[1]])] for pairs in others)
        earlier, later = np.concatenate([(earlier, later), *fitting], axis=1)
        is_open[earlier] = False
        is_certain = (np.bincount(earlier)[earlier] == 1) & (np.bincount(later)[later] == 1)
        earlier, later = earlier[is_certain], later[is_certain]
    previous = np.full(len(envs), -1)
    previous[later] = ends[1][earlier]

    (earlier, later), late = nearest, rewrites.waiting[1:3, :0]
    if rewrites.keys or rewrites.waiting.size or not fits.all():
        # Another unfinished row at the same place may be another pool's. It is a doubt only once.
        rivals = np.concatenate([late, *others], axis=1)
        rivals = rivals[:, ~np.isin(rivals[0], earlier)]
        is_open[rivals[0]] &= not rewrites.keys
        # If one env has a gap before this write, the others may be at their next step by chance.
        has_gap = np.count_nonzero(steps[later]) < np.count_nonzero(steps)
        is_clear = in_sequence | (~np.isin(later, rivals[1]) & ((earlier >= known) | (not has_gap)))
        is_clear &= (ends[2][earlier] == 0) | (beginnings[2][later] == 0)
        pairs = np.array((envs[later], ends[1][earlier], indices[later]))
        rewrites, ready = _find_rewritten(new, pairs[:, is_clear], rewrites)
        ready = ready[:, np.isin(ready[0], ends[1][is_open])]
        is_open &= ~np.isin(ends[1], ready[0])
        late, now = ready[:, ready[1] < new.start], ready[:, ready[1] >= new.start]
        previous[now[1] - new.start] = now[0]
    return previous, ends.compress(is_open, 1)[:, -_MAX_TAILS * (owners.max(initial=0) + 1) :], rewrites, late


def _find_rewritten(new: NewRows, pairs: np.ndarray, rewrites: Rewrites) -> tuple[Rewrites, np.ndarray]:
    """Return the rewrites after `pairs` (env, index, next index), and the pairs that differ only by them."""
    observations, keys = new.row_format.observations[:63], rewrites.keys
    differing = np.zeros(pairs.shape[1], np.int64)
    for at, key in enumerate(observations):
        differing[~new.repeats(key, pairs[2] - new.start, pairs[1])] |= 1 << at
    waiting = np.concatenate((rewrites.waiting, np.vstack((pairs, differing))[:, differing > 0]), axis=1)
    for bit in (1 << at for at in range(len(observations))):
        if np.count_nonzero(differing & bit) < len(differing) / 2:
            keys, waiting = keys & ~bit, waiting[:, waiting[3] & bit == 0]
        elif np.bincount(waiting[0][waiting[3] & bit > 0]).max(initial=0) >= _REWRITTEN_STEPS:
            keys |= bit
    is_ready = waiting[3] & ~keys == 0
    return Rewrites(keys, waiting[:, ~is_ready]), waiting[1:3, is_ready]


def _other_pairs(ends: np.ndarray, unmatched: np.ndarray, beginnings: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the positions of `unmatched` ends, as another pool leaves, and of beginnings at their places."""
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
            yield np.array((unmatched[at[pairs]], later[pairs]))


def _fit(new: NewRows, ends: np.ndarray, beginnings: np.ndarray) -> np.ndarray:
    """Return where a beginning fits the end at its place."""
    is_marked = np.logical_and(ends[2], beginnings[2])
    is_equal = ~is_marked
    if is_equal.any():
        for key in new.row_format.observations:
            is_equal &= new.repeats(key, beginnings[1] - new.start, ends[1])
    return is_equal | (is_marked & (ends[2] == beginnings[2]))
