"""The newest rows, each linked to the row that follows it, with repeated observations held once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from envpool_svc.replay._files import Allocator, require_memory
from envpool_svc.replay._rows import Key, NewRows, RowFormat, Rows

Edit = tuple[Any, Any, Any]
"""The assignment `container[key] = value`. A write is planned as edits, which can safely be repeated."""


@dataclass
class Ring:
    """Holds the row with index `i` in the slot `i % capacity`.

    Attributes:
        following: for each slot, the slot of the row that follows, or -1. Its extra last entry is -1 too,
            which lets a walk run past the end of a sequence.
        values: a column for each key, but for the `next` twins of `row_format.pairs`.
        where: by a pair's root key, where each slot's next value is: at `values[where]`, in the row that
            follows, or else at `spares[~where]`. The following row is newer, so it is overwritten later.
        spares, free: by a pair's root key, the next values that no row repeats, and the unused places there.
    """

    row_format: RowFormat
    following: np.ndarray
    values: Rows
    where: Rows
    spares: Rows
    free: dict[Key, list[int]]

    @classmethod
    def empty(cls, row_format: RowFormat, capacity: int, allocator: Allocator) -> Ring:
        pairs = row_format.pairs
        held = {key: row_format.leaves[key] for key in (*row_format.singles, *pairs)}
        objects = sum(leaf.nbytes for leaf in held.values() if leaf.dtype is None)
        what = f"A buffer of {capacity:,} such transitions"
        allocator.require(what, capacity * sum(leaf.nbytes for leaf in held.values()))
        require_memory(what, capacity * (8 + 4 * len(pairs) + objects))
        values = {key: allocator.empty((capacity, *leaf.shape), leaf.stored) for key, leaf in held.items()}
        where: Rows = {key: np.zeros(capacity, np.int32 if capacity < 2**31 else np.int64) for key in pairs}
        spares = {key: values[key][:0].copy() for key in pairs}
        return cls(row_format, np.full(capacity + 1, -1), values, where, spares, {key: [] for key in pairs})

    @property
    def capacity(self) -> int:
        return len(self.following) - 1

    @property
    def nbytes(self) -> int:
        arrays = [self.following, *self.values.values(), *self.where.values(), *self.spares.values()]
        return sum(array.nbytes for array in arrays)

    def new_rows(self, rows: Rows, start: int) -> NewRows:
        """Return `rows` as those that come after the stored ones, with the indices from `start` on."""
        return NewRows(self.row_format, rows, start, self._stored_nexts)

    def plan(self, new: NewRows, previous: np.ndarray, allocator: Allocator) -> tuple[np.ndarray, list[Edit]]:
        """Return the slots of new rows, and the edits that store them. Each follows the index `previous`."""
        if (excess := len(previous) - self.capacity) > 0:
            new = self.new_rows({key: array[excess:] for key, array in new.rows.items()}, new.start + excess)
            previous = previous[excess:]
        rows, start, capacity = new.rows, new.start, self.capacity
        count, first = len(previous), start % capacity
        slots = np.arange(first, first + count)
        slots[capacity - first :] -= capacity
        span = slice(first, first + count) if first + count <= capacity else slots
        (later,) = (previous >= max(start + count - capacity, 0)).nonzero()
        earlier = previous[later]
        earlier_slots, later_slots = earlier % capacity, slots[later]
        edits: list[Edit] = [(column, span, rows[key]) for key, column in self.values.items()]
        for key, where in self.where.items():
            equal = new.repeats(key, later, earlier)
            edits += self._plan_spares(key, new, slots, earlier[equal], allocator)
            edits.append((where, earlier_slots[equal], later_slots[equal]))
        return slots, [*edits, (self.following, span, -1), (self.following, earlier_slots, later_slots)]

    def _plan_spares(
        self, key: Key, new: NewRows, slots: np.ndarray, repeated: np.ndarray, allocator: Allocator
    ) -> list[Edit]:
        """Give each new row a spare for its next value. The rows with the indices `repeated` need none."""
        where, spare, nexts = self.where[key], self.spares[key], new.rows[("next", *key)]
        is_alone = np.ones(len(slots), bool)
        is_alone[repeated[repeated >= new.start] - new.start] = False
        needed = int(np.count_nonzero(is_alone))
        held = where.take(np.concatenate((slots, repeated[repeated < new.start] % self.capacity)))
        released = (~held[held < 0]).tolist()
        untouched = max(len(self.free[key]) - max(needed - len(released), 0), 0)
        free = self.free[key][untouched:] + released
        if len(free) < needed:
            length = min(len(spare) + max(needed - len(free), len(spare) // 4), self.capacity)
            allocator.require(
                f"Holding {length:,} next observations that no row repeats", length * nexts[:1].nbytes
            )
            free += range(len(spare), length)
            spare = allocator.copy(spare, length)
        taken = np.array(free[:needed], np.int64)
        return [
            (self.spares, key, spare),
            (spare, taken, nexts if needed == len(nexts) else nexts.compress(is_alone, 0)),
            (where, slots[is_alone], ~taken),
            (self.free[key], slice(untouched, None), free[needed:]),
        ]

    def take(self, key: Key, slots: np.ndarray) -> np.ndarray:
        """Return a copy of one key's values."""
        if key in self.values:
            return self.values[key].take(slots, axis=0)
        where = self.where[key[1:]].take(slots)
        values = self.values[key[1:]].take(where, axis=0, mode="clip")
        (alone,) = (where < 0).nonzero()
        if len(alone):
            values[alone] = self.spares[key[1:]].take(~where[alone], axis=0)
        return values

    def _stored_nexts(self, key: Key, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if key in self.where:
            return self.spares[key], ~self.where[key].take(indices % self.capacity)
        return self.values[("next", *key)], indices % self.capacity

    def read(self, slots: np.ndarray, last: np.ndarray) -> Rows:
        """Return copies of the rows in `slots`, with `next` taken from the rows in `last`."""
        return {key: self.take(key, last if key[0] == "next" else slots) for key in self.row_format.leaves}
