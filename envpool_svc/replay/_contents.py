"""Everything that a buffer stores, written all or nothing, and its passage to and from disk."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from envpool_svc.replay import _chains, _values
from envpool_svc.replay._format import Lengths, Tables, chunk_rows
from envpool_svc.replay._layout import Layout, Rows
from envpool_svc.replay._priorities import Priorities
from envpool_svc.replay._ring import Edit, Ring
from envpool_svc.replay._space import Space, require_disk, require_memory


class Contents:
    """The rows with the indices `stored`, their priorities, and each source's tails.

    An index counts the rows ever stored, so it never names another row later.
    """

    def __init__(self, capacity: int, space: Space, alpha: float | None) -> None:
        require_memory(capacity * (8 if alpha is None else 26), f"The index of {capacity:,} transitions")
        self.capacity = capacity
        self.stored = range(0)
        self.ring: Ring | None = None
        self.priorities = None if alpha is None else Priorities(capacity, alpha)
        self.tails: dict[int | str, np.ndarray] = {}
        self._space = space

    def extend(self, transitions: TensorDictBase, source: int | str) -> None:
        layout = self.ring.layout if self.ring else Layout.of(transitions)
        rows = layout.flatten(transitions)
        rows, previous, tails = _chains.link(rows, self.stored.stop, self.tails.get(source, _chains.NO_TAILS))
        _apply([*self._plan(layout, rows, previous), (self.tails, source, tails)])

    def set_priorities(self, indices: np.ndarray, priorities: np.ndarray) -> None:
        assert self.priorities is not None
        live = indices >= self.stored.start
        slots, priorities = indices[live] % self.capacity, priorities[live]
        highest = float(priorities.max(initial=self.priorities.highest))
        masses = self.priorities.mass(priorities)
        _apply([(self.priorities, slots, masses), (vars(self.priorities), "highest", highest)])

    def _plan(self, layout: Layout, rows: Rows, previous: np.ndarray) -> list[Edit]:
        ring = self.ring or Ring(layout, self.capacity, self._space)
        slots, edits = ring.plan(rows, self.stored.stop, previous)
        if self.priorities is not None:
            edits.append((self.priorities, slots, self.priorities.mass(self.priorities.highest)))
        stop = self.stored.stop + len(previous)
        stored = range(max(self.stored.start, stop - self.capacity), stop)
        return [*edits, (vars(self), "ring", ring), (vars(self), "stored", stored)]

    def indices(self, slots: np.ndarray) -> np.ndarray:
        return (slots - self.stored.start) % self.capacity + self.stored.start

    def save(self, path: Path, state: dict[str, Any]) -> None:
        """Write new tables under `path`, and publish them with `state` once they are whole."""
        ring, priorities, first = self.ring, self.priorities, self.stored.start
        tables, lengths = Tables.create(path, ring.layout if ring else None, priorities is not None)
        try:
            if ring is not None:
                require_disk(ring.nbytes * len(self.stored) // self.capacity, "Saving this buffer", path)
                slots = np.arange(first, self.stored.stop) % self.capacity
                following = ring.following[slots]
                (followed,) = (following >= 0).nonzero()
                previous = np.full(len(slots), -1)
                previous[self.indices(following[followed]) - first] = followed
                for chunk in _chunks(len(slots), ring.layout):
                    rows = _values.encode(ring.read(slots[chunk], slots[chunk]))
                    masses = priorities.masses[slots[chunk]] if priorities else None
                    lengths = tables.append(lengths, rows, previous[chunk], masses)
            tables.commit(lengths, durable=True)
        except BaseException:
            shutil.rmtree(tables.directory)
            raise
        tails = [[source, columns.tolist()] for source, columns in self.tails.items()]
        highest = priorities.highest if priorities else 1.0
        tables.publish({**state, "first_index": first, "tails": tails, "highest_priority": highest})

    def load(self, tables: Tables, lengths: Lengths, state: dict[str, Any]) -> None:
        """Fill these empty contents from saved tables. A streamed run has an empty `state`."""
        first = _integer(state.get("first_index", 0))
        self.stored = range(first, first)
        if self.priorities is not None:
            self.priorities.highest = float(state.get("highest_priority", 1.0))
        if tables.layout is None:
            return
        previous = tables.whole(lengths, "previous")
        followed = previous[previous >= 0]
        if (previous >= np.arange(len(previous))).any() or np.bincount(followed).max(initial=0) > 1:
            raise ValueError("the links between rows do not form sequences")
        previous = np.where(previous >= 0, previous + first, -1)
        self.ring = Ring(tables.layout, self.capacity, self._space)
        for chunk in _chunks(len(previous), tables.layout):
            _apply(self._plan(tables.layout, tables.read(lengths, chunk), previous[chunk]))
        for source, columns in state.get("tails", []):
            self.tails[source] = np.array(columns, np.int64).reshape(2, -1)
            last = self.tails[source][0]
            if (last >= self.stored.stop).any():
                raise ValueError("the last rows of some envs are missing")
            # A larger capacity would take rows that were overwritten before the save for stored ones.
            last[last < first] = -1
        if self.priorities is not None and "mass" in lengths:
            indices = np.arange(self.stored.start, self.stored.stop)
            masses = tables.whole(lengths, "mass")[indices - first]
            if not (np.isfinite(masses) & (masses > 0)).all():
                raise ValueError("some priorities are not positive numbers")
            saved_alpha = state["settings"]["alpha"]
            if saved_alpha and saved_alpha != self.priorities.alpha:
                masses = self.priorities.mass(masses ** (1 / saved_alpha))
            self.priorities[indices % self.capacity] = masses


def _integer(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not an index")
    return value


def _chunks(count: int, layout: Layout) -> list[np.ndarray]:
    step = chunk_rows(layout)
    return [np.arange(start, min(start + step, count)) for start in range(0, count, step)]


def _apply(edits: list[Edit]) -> None:
    try:
        for container, key, value in edits:
            container[key] = value
    except KeyboardInterrupt:
        # Callers catch Ctrl-C in order to save, so it must not leave half a write.
        _apply(edits)
        raise
