"""The newest rows, each linked to the row that follows it, with repeated observations held once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from envpool_svc.replay._files import Space, require_memory
from envpool_svc.replay._layout import Key, Layout, Leaf, Rows, same

Edit = tuple[Any, Any, Any]
"""The assignment `container[key] = value`. A write is planned as edits, which can safely be repeated."""


class _Pair:
    """A key and its twin under `next`.

    `where[slot]` finds a row's next value: at `root[where]`, in the row that follows, or else at
    `spare[~where]`. The following row is newer, so it is never overwritten first.
    """

    def __init__(self, leaf: Leaf, capacity: int, space: Space) -> None:
        self.root = space.empty((capacity, *leaf.shape), leaf.stored)
        self.spare = np.empty((0, *leaf.shape), leaf.stored)
        self.where: np.ndarray = np.zeros(capacity, np.int32 if capacity < 2**31 else np.int64)
        self.free: list[int] = []

    def plan(
        self, roots: np.ndarray, nexts: np.ndarray, move: _Move, space: Space, known: np.ndarray | None
    ) -> list[Edit]:
        """`known` says which roots equal the next value of the row before them, if that has been compared."""
        edits: list[Edit] = [(self.root, move.span, roots)]
        evicted = self.where[move.span]
        released = (~evicted[evicted < 0]).tolist()
        if len(move.after_old):
            held = ~self.where.take(move.old)
            equal = same(self.spare, held, roots, move.after_old) if known is None else known[move.after_old]
            edits.append((self.where, move.old[equal], move.after_old_slots[equal]))
            released += held[equal].tolist()
        where = np.full(len(roots), -1)
        if len(move.after_new):
            equal = same(nexts, move.new, roots, move.after_new) if known is None else known[move.after_new]
            where[move.new[equal]] = move.after_new_slots[equal]
        (alone,) = (where < 0).nonzero()

        untouched = max(len(self.free) - max(len(alone) - len(released), 0), 0)
        free = self.free[untouched:] + released
        spare = self.spare
        if len(free) < len(alone):
            spare = self._grown(len(alone) - len(free), space)
            free += range(len(self.spare), len(spare))
            edits.append((vars(self), "spare", spare))
        taken = np.array(free[: len(alone)], np.int64)
        where[alone] = ~taken
        return [
            *edits,
            (spare, taken, nexts if len(alone) == len(nexts) else nexts.take(alone, axis=0)),
            (self.where, move.span, where),
            (self.free, slice(untouched, None), free[len(alone) :]),
        ]

    def _grown(self, extra: int, space: Space) -> np.ndarray:
        length = min(len(self.spare) + max(extra, len(self.spare) // 4), len(self.root))
        space.require(
            f"Holding {length:,} next observations that no row repeats", length * self.root[:1].nbytes
        )
        spare = space.empty((length, *self.root.shape[1:]), self.root.dtype)
        spare[: len(self.spare)] = self.spare
        return spare

    def nexts(self, slots: np.ndarray) -> np.ndarray:
        where = self.where.take(slots)
        values = self.root.take(where, axis=0, mode="clip")
        (alone,) = (where < 0).nonzero()
        if len(alone):
            values[alone] = self.spare.take(~where[alone], axis=0)
        return values


class _Move:
    """Where new rows go, and which of them follow a stored row or another new one.

    `span` selects `slots`. The new rows at the positions `after_old` follow the rows in the slots
    `old`, and those at `after_new` follow the new rows at the positions `new`.
    """

    def __init__(self, start: int, previous: np.ndarray, capacity: int) -> None:
        count, first = len(previous), start % capacity
        self.slots = np.arange(first, first + count)
        self.span: slice | np.ndarray = slice(first, first + count)
        if first + count > capacity:
            self.span = self.slots = self.slots % capacity
        is_new = previous >= start
        (self.after_new,) = is_new.nonzero()
        (self.after_old,) = ((previous >= max(start + count - capacity, 0)) ^ is_new).nonzero()
        self.new = previous[self.after_new] - start
        self.old = previous[self.after_old] % capacity
        self.after_new_slots = self.slots[self.after_new]
        self.after_old_slots = self.slots[self.after_old]


class Ring:
    """Holds the row with index `i` in the slot `i % capacity`.

    `following[slot]` is the slot of the row that follows, or -1. So is `following[-1]`, which lets a
    walk run past the end of a sequence.
    """

    def __init__(self, layout: Layout, capacity: int, space: Space) -> None:
        held = [layout.leaves[key] for key in (*layout.singles, *layout.pairs)]
        objects = sum(leaf.nbytes for leaf in held if leaf.dtype is None)
        what = f"A buffer of {capacity:,} such transitions"
        space.require(what, capacity * sum(leaf.nbytes for leaf in held))
        require_memory(what, capacity * (8 + 4 * len(layout.pairs) + objects))
        self.layout = layout
        self.capacity = capacity
        self.following = np.full(capacity + 1, -1)
        self._space = space
        self._singles = {
            key: space.empty((capacity, *layout.leaves[key].shape), layout.leaves[key].stored)
            for key in layout.singles
        }
        self._pairs = {key: _Pair(layout.leaves[key], capacity, space) for key in layout.pairs}
        self._twins = {layout.pairs[key]: pair for key, pair in self._pairs.items()}

    @property
    def nbytes(self) -> int:
        arrays = [self.following, *self._singles.values()]
        for pair in self._pairs.values():
            arrays += [pair.root, pair.spare, pair.where]
        return sum(array.nbytes for array in arrays)

    def plan(
        self, rows: Rows, start: int, previous: np.ndarray, equal: Mapping[Key, np.ndarray]
    ) -> tuple[np.ndarray, list[Edit]]:
        """Return the slots of `rows`, whose indices run from `start`, and the edits that store them.

        `previous` is the index of the row that each follows, or -1. For the keys that have been compared,
        `equal` says where a row equals the `next` of that row.
        """
        excess = len(previous) - self.capacity
        if excess > 0:
            rows = {key: array[excess:] for key, array in rows.items()}
            equal = {key: flags[excess:] for key, flags in equal.items()}
            start, previous = start + excess, previous[excess:]
        move = _Move(start, previous, self.capacity)
        edits: list[Edit] = [(column, move.span, rows[key]) for key, column in self._singles.items()]
        for key, twin in self.layout.pairs.items():
            edits += self._pairs[key].plan(rows[key], rows[twin], move, self._space, equal.get(key))
        edits += [(self.following, move.span, -1), (self.following, move.old, move.after_old_slots)]
        if len(move.new):
            edits.append((self.following, move.slots[move.new], move.after_new_slots))
        return move.slots, edits

    def plan_move(self, space: Space) -> list[Edit]:
        """Copy the values to `space`, and return the edits that put the copies in their place."""
        space.require("A forked process's own copy of this buffer", self.nbytes)
        edits: list[Edit] = [(self._singles, key, space.copy(array)) for key, array in self._singles.items()]
        for pair in self._pairs.values():
            edits += [(vars(pair), name, space.copy(getattr(pair, name))) for name in ("root", "spare")]
        return [*edits, (vars(self), "_space", space)]

    def take(self, key: Key, slots: np.ndarray) -> np.ndarray:
        """Return a copy of one key's values."""
        if key in self._singles:
            return self._singles[key].take(slots, axis=0)
        if key in self._pairs:
            return self._pairs[key].root.take(slots, axis=0)
        return self._twins[key].nexts(slots)

    def last_nexts(self, key: Key, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return an array, and where in it a root key's next values are for rows that none follows yet."""
        if key in self._pairs:
            return self._pairs[key].spare, ~self._pairs[key].where.take(slots)
        return self._singles[("next", *key)], slots

    def read(self, slots: np.ndarray, last: np.ndarray) -> Rows:
        """Return copies of the rows in `slots`, with `next` taken from the rows in `last`."""
        return {key: self.take(key, last if key[0] == "next" else slots) for key in self.layout.leaves}
