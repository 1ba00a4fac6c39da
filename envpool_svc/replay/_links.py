"""Decides which earlier row each new row follows.

A new row *fits* an unfinished row of its source and env if it has the next `step_count`, and their marks
agree (see protocol/marks.py). Copies of a pool's batches have no marks, so such a row must begin with the
other's next observation instead. Two rows are linked if they fit, and neither of them fits any other row.
"""

from __future__ import annotations

import numpy as np

from envpool_svc.replay._rows import (
    ENDINGS,
    ENV_INDEX,
    IN_SEQUENCE,
    IS_INIT,
    MARKS,
    STEP_COUNT,
    NewRows,
    RowFormat,
)

PLACES_PER_ENV = 2**40
NO_TAILS = np.empty((0, 3), np.int64)
"""Tails are the ends of one source's unfinished rows, the oldest first. An end, like a beginning, has three
numbers: its place, which is `env_index * PLACES_PER_ENV + step_count`, its row's index, and its mark."""

# Resets and gaps leave unfinished rows without end, so a source keeps only this many for each env.
_MAX_TAILS = 32


def link(new: NewRows, row_format: RowFormat, tails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the row that each new row follows, or -1, and the tails after the write."""
    rows, count = new.rows, len(new.rows[ENV_INDEX])
    envs, steps = (rows[key].ravel().astype(np.int64) for key in (ENV_INDEX, STEP_COUNT))
    places = envs * PLACES_PER_ENV + steps
    # Each row has two sides: its beginning and its end. A side is open if another row may join it.
    sides, is_open = np.empty((count, 2, 3), np.int64), np.ones((count, 2), bool)
    sides[:, 0, 0], sides[:, 1, 0] = places, places + 1
    sides[:, 0, 1] = sides[:, 1, 1] = np.arange(new.start, new.start + count)
    sides[..., 2] = rows[MARKS]
    for key in rows.keys() & {IS_INIT, *ENDINGS}:
        is_open[rows[key].ravel().nonzero()[0], int(key != IS_INIT)] = False
    previous = np.full(count, -1)

    # A row that fits its neighbour in one line of a rollout cannot belong to another sequence.
    (later,) = rows[IN_SEQUENCE].nonzero()
    if len(later):
        later = later[is_open[later - 1, 1] & is_open[later, 0] & (places[later - 1] + 1 == places[later])]
        later = later[_fit(new, row_format, sides[later - 1, 1], sides[later, 0], in_sequence=True)]
        previous[later] = new.start + later - 1
        is_open[later - 1, 1] = is_open[later, 0] = False

    (others,) = is_open.ravel().nonzero()
    sides = np.concatenate((tails, sides.reshape(-1, 3).take(others, 0)))
    is_end = np.concatenate((np.ones(len(tails), bool), others % 2 == 1))
    ends, beginnings = _fitting_pairs(new, row_format, sides, is_end)
    is_certain = (np.bincount(ends)[ends] == 1) & (np.bincount(beginnings)[beginnings] == 1)
    previous[sides[beginnings[is_certain], 1] - new.start] = sides[ends[is_certain], 1]
    is_end[ends] = False
    tails = sides.compress(is_end, 0)
    return previous, tails[-_MAX_TAILS * (tails[:, 0].max(initial=0) // PLACES_PER_ENV + 1) :]


def _fitting_pairs(
    new: NewRows, row_format: RowFormat, sides: np.ndarray, is_end: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in `sides` of ends, and of later beginnings that fit them."""
    # Sorted by place and then by time, a beginning most often comes straight after the end that it fits.
    order = sides[:, 0].argsort(kind="stable")
    sides, is_end = sides.take(order, 0), is_end[order]
    places = sides[:, 0]
    (ends,) = (is_end[:-1] & ~is_end[1:] & (places[:-1] == places[1:])).nonzero()
    ends = ends[_fit(new, row_format, sides.take(ends, 0), sides.take(ends + 1, 0))]
    pairs = [(ends, ends + 1)]

    # Another pool or an abandoned episode may have left more ends at a place. Each round tries an older one.
    (beginnings,) = (~is_end).nonzero()
    is_end[ends] = False
    (unmatched,) = is_end.nonzero()
    at = unmatched.searchsorted(beginnings)
    for _ in range(min(_MAX_TAILS, len(unmatched))):
        (going_on,) = ((at > 0) & (places[unmatched[at - 1]] == places[beginnings])).nonzero()
        if not len(going_on):
            break
        beginnings, at = beginnings[going_on], at[going_on] - 1
        fits = _fit(new, row_format, sides[unmatched[at]], sides[beginnings])
        pairs.append((unmatched[at[fits]], beginnings[fits]))
    ends, beginnings = order[np.concatenate(pairs, axis=1)]
    return ends, beginnings


def _fit(
    new: NewRows, row_format: RowFormat, ends: np.ndarray, beginnings: np.ndarray, in_sequence: bool = False
) -> np.ndarray:
    """Return where a beginning fits the end at its place. `in_sequence` says that they are neighbours."""
    fits = ends[:, 2] == beginnings[:, 2]
    (unmarked,) = ((ends[:, 2] == 0) | (beginnings[:, 2] == 0)).nonzero()
    if len(unmarked):
        equal = np.ones(len(unmarked), bool)
        for key in row_format.observations:
            repeats = new.repeats(key, beginnings[unmarked, 1] - new.start, ends[unmarked, 1])
            # A key that differs between most steps of a rollout has been rewritten, and shows no gap.
            if not in_sequence or np.count_nonzero(~repeats) <= max(len(repeats) / 2, 1):
                equal &= repeats
        fits[unmarked] = equal
    return fits
