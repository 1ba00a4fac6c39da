"""Decides which stored row each new row follows.

A row continues an unfinished row of its source and env if it has the next `step_count` and begins with that
row's next observation. If it could continue several rows, it continues none.

A policy that rewrites the root's observation makes it differ at every step, while a gap makes it differ once.
So a key that also differs at the step before or after is left out of the comparison.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.errors import LimitError
from envpool_svc.replay._layout import (
    DROPPED,
    ENDINGS,
    ENV_INDEX,
    IS_INIT,
    STEP_COUNT,
    Key,
    Layout,
    Rows,
    same,
)
from envpool_svc.replay._ring import Ring

MAX_ENVS = 2**20
# Resets and gaps leave unfinished rows without end, so a source keeps only about this many for each env.
_MAX_WAITING = 32


class Tails(NamedTuple):
    """The unfinished rows of one source. A write replaces the whole tuple, and never changes it."""

    newest: np.ndarray
    """A column per env: the index of its last row, or -1 if nothing can follow, and its next step_count."""
    waiting: Mapping[int, tuple[int, ...]]
    """Older unfinished rows, such as another pool's, by `next step_count * MAX_ENVS + env_index`."""
    differed: Mapping[int, tuple[int, int, int, int]]
    """By env, if its last comparison failed: the keys that differed, as bits, those of them that prevented
    the link, and the indices of the two rows."""


NO_TAILS = Tails(np.empty((2, 0), np.int64), {}, {})


def tails_to_json(sources: Mapping[int | str, Tails]) -> dict[str, Any]:
    return {
        "tails": [[source, tails.newest.tolist()] for source, tails in sources.items()],
        "unfinished": [
            [list(tails.waiting.items()), list(tails.differed.items())] for tails in sources.values()
        ],
    }


def tails_from_json(state: Mapping[str, Any], stop: int) -> dict[int | str, Tails]:
    sources = {}
    for (source, newest), parts in zip(state["tails"], state["unfinished"], strict=True):
        waiting, differed = ({key: tuple(value) for key, value in part} for part in parts)
        tails = sources[source] = Tails(np.array(newest, np.int64).reshape(2, -1), waiting, differed)
        if max(itertools.chain(tails.newest[0], *waiting.values()), default=-1) >= stop:
            raise ValueError("the last rows of some envs are missing")
    return sources


def env_indices(rows: Rows) -> np.ndarray:
    """Return the `env_index` of at least one row as int64 `[n]`, or raise if one is out of range."""
    envs = rows[ENV_INDEX].reshape(-1).astype(np.int64, copy=False)
    if envs.view(np.uint64).max() >= MAX_ENVS:
        raise LimitError(
            f"env_index must be from 0 to {MAX_ENVS - 1}, but runs from {envs.min()} to {envs.max()}. "
            "Use `source` to keep the envs of several pools apart."
        )
    return envs


class Links:
    """Numbers the rows of one write from `start`, without the lost and skipped ones, and links them.

    The constructor links by `step_count` alone, which is right for all the rows of one pool. For any other
    rows, `confirm` has to be called too. No argument is changed.

    Attributes:
        rows: the rows to store.
        previous: for each of them, the index of the row that it follows, or -1.
        tails: the source's unfinished rows after the write.
        late: the indices of pairs of stored rows that this write has shown to follow each other.
        equal: for each key that `confirm` has compared, where a linked row has the bits of its predecessor.
    """

    def __init__(self, rows: Rows, start: int, tails: Tails) -> None:
        envs, steps = env_indices(rows), rows[STEP_COUNT].reshape(-1).astype(np.int64, copy=False)
        count = len(envs)
        dropped = [
            flags for key in DROPPED if key in rows and np.count_nonzero(flags := rows[key].reshape(-1))
        ]
        kept = ~np.any(dropped, axis=0) if dropped else slice(None)
        self._positions = np.arange(count)[kept]

        # What each row leaves for the next one of its env, placed after what the earlier writes left.
        known = tails.newest.shape[1]
        width = max(known, int(envs.max()) + 1)
        left = np.empty((2, width + count), np.int64)
        left[:, :known] = tails.newest
        left[:, known:] = -1
        indices = left[0, width:]
        indices[kept] = np.arange(start, start + len(self._positions))
        for key in ENDINGS:
            if key in rows:
                indices[rows[key].reshape(-1).nonzero()] = -1
        left[1, width:] = steps + 1

        # Sorted by env, each env's old tail comes just before its new rows. NumPy radix-sorts 16-bit keys.
        owners = np.concatenate((np.arange(width), envs))
        order = (owners.astype(np.uint16) if width <= 2**16 else owners).argsort(kind="stable")
        before = np.empty(width + count, np.int64)
        before[order[1:]] = order[:-1]
        self._newest, self._expected = left.take(before[width:][kept], axis=1)
        self._envs = envs[kept]
        # No unfinished row expects the step -1, so the first row of an episode follows none.
        self._steps = (np.where(rows[IS_INIT].reshape(-1), -1, steps) if IS_INIT in rows else steps)[kept]

        self.rows = {key: array[kept] for key, array in rows.items()} if dropped else rows
        self.previous = np.where(self._expected == self._steps, self._newest, -1)
        self.tails = Tails(left.take(order[np.bincount(owners).cumsum() - 1], axis=1), *tails[1:])
        self.late: list[tuple[int, int]] = []
        self.equal: dict[Key, np.ndarray] = {}

    def confirm(self, layout: Layout, ring: Ring | None, stored: range, rollout_length: int) -> None:
        """Correct the links by the observations. `rollout_length` is `T` for `[N, T]`, and 1 for `[n]`."""
        self._keys, self._ring, self._stored = layout.observations, ring, stored
        is_interrupted = np.count_nonzero(self._newest != self.previous)
        self.previous[self.previous < stored.start] = -1
        self.equal = self._compare(np.arange(len(self.previous)), self.previous)
        _, waiting, differed = self.tails
        if (
            is_interrupted
            or any(np.count_nonzero(equal) < len(equal) for equal in self.equal.values())
            or (differed and not differed.keys().isdisjoint(self._envs.tolist()))
            or (waiting and not waiting.keys().isdisjoint((self._steps * MAX_ENVS + self._envs).tolist()))
        ):
            self._link_each_row(rollout_length)

    def _compare(self, numbers: np.ndarray, indices: np.ndarray) -> dict[Key, np.ndarray]:
        """Return by key where new rows equal `next` of the rows with these indices, or the index is -1."""
        is_new = indices >= self._stored.stop
        (new,), (old,) = is_new.nonzero(), ((indices >= 0) ^ is_new).nonzero()
        found = {}
        for key in self._keys:
            roots, equal = self.rows[key], np.ones(len(numbers), bool)
            if len(new):
                nexts = self.rows[("next", *key)]
                equal[new] = same(nexts, indices[new] - self._stored.stop, roots, numbers[new])
            if self._ring is not None and len(old):
                nexts, at = self._ring.last_nexts(key, indices[old] % self._ring.capacity)
                equal[old] = same(nexts, at, roots, numbers[old])
            found[key] = equal
        return found

    def _link_each_row(self, rollout_length: int) -> None:
        waiting, differed = dict(self.tails.waiting), dict(self.tails.differed)
        start, differences = self._stored.stop, np.zeros(len(self.previous), np.int64)
        for number, equal in enumerate(self.equal.values()):
            differences[~equal] |= 1 << number % 63
        # A row that continues its neighbour in one line of a rollout cannot be another pool's.
        is_inside = (self._positions % rollout_length > 0) & (self.previous >= start)
        is_inside &= self.previous - start == np.arange(len(is_inside)) - 1
        follows = (self._newest >= 0) & (self._steps == self._expected)
        columns = (self._envs, self._steps * MAX_ENVS + self._envs, self._newest, follows, differences)
        rows = zip(range(len(follows)), *(column.tolist() for column in columns), strict=True)
        for number, env, place, newest, is_next, difference in rows:
            if not is_next and newest >= 0:
                _wait(waiting, int(self._expected[number]) * MAX_ENVS + env, newest)
            if place in waiting and not is_inside[number]:
                for index in self._choose(number, waiting.pop(place) + ((newest,) if is_next else ())):
                    _wait(waiting, place, index)
                if self.previous[number] >= 0:
                    differed.pop(env, None)
            elif is_next:
                rewritten, in_doubt, earlier, later = differed.get(env, (0, 0, -1, -1))
                if difference == rewritten and not in_doubt:
                    continue
                if in_doubt and not in_doubt & ~difference and later == newest:
                    self._link_late(waiting, place - MAX_ENVS, earlier, later)
                differed[env] = (difference, difference & ~rewritten, newest, start + number)
                if not difference:
                    del differed[env]
                elif difference & ~rewritten:
                    self.previous[number] = -1
                    _wait(waiting, place, newest)
        excess = max(len(waiting) - _MAX_WAITING * self.tails.newest.shape[1], 0)
        self.tails = Tails(self.tails.newest, dict(itertools.islice(waiting.items(), excess, None)), differed)

    def _choose(self, number: int, candidates: tuple[int, ...]) -> list[int]:
        """Link a new row to the only candidate that it continues, and return those that it does not."""
        stored = [index for index in candidates if index >= self._stored.start and self._keys]
        compared = self._compare(np.full(len(stored), number), np.array(stored, np.int64)).values()
        equal = [index for index, *flags in zip(stored, *compared, strict=True) if all(flags)]
        self.previous[number] = equal[0] if len(equal) == 1 else -1
        for flags in self.equal.values():
            flags[number] = True
        # If none is equal, the root may have been rewritten, and then the row may continue any of them.
        return [index for index in stored if equal and index not in equal]

    def _link_late(self, waiting: dict[int, tuple[int, ...]], place: int, earlier: int, later: int) -> None:
        """Link two rows whose difference has turned out to be a rewritten root, and not a gap."""
        if waiting.get(place) == (earlier,) and earlier >= self._stored.start:
            del waiting[place]
            if later in self._stored:
                self.late.append((earlier, later))
            else:
                self.previous[later - self._stored.stop] = earlier


def _wait(waiting: dict[int, tuple[int, ...]], place: int, index: int) -> None:
    waiting[place] = (*waiting.pop(place, ()), index)[-_MAX_WAITING:]
