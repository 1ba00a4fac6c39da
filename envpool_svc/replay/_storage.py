"""Everything that a buffer stores, written all or nothing, and how it is saved and loaded."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from envpool_svc.errors import PoolStateError
from envpool_svc.replay import _migration, saved
from envpool_svc.replay._files import LIVE_FOLDERS, Allocator, require_disk, require_memory
from envpool_svc.replay._links import NO_TAILS, Rewrites, link
from envpool_svc.replay._ring_buffer import Edit, Ring
from envpool_svc.replay._rows import NewRows, RowFormat, encode
from envpool_svc.replay._sampling import Priorities
from envpool_svc.replay.saved import Tables


class Storage:
    """The rows with the indices `stored`, their priorities, and each source's unfinished rows.

    An index counts the rows ever stored, so it never names another row later. Use it within `locked`.
    """

    def __init__(self, capacity: int, allocator: Allocator, alpha: float | None) -> None:
        require_memory(f"The index of {capacity:,} transitions", capacity * (8 if alpha is None else 26))
        self.capacity = capacity
        self.stored = range(0)
        self.ring: Ring | None = None
        self.priorities = None if alpha is None else Priorities(capacity, alpha)
        self.tails: dict[int | str, np.ndarray] = {}
        self.rewrites: dict[int | str, Rewrites] = {}
        self._allocator = allocator
        self._locks: dict[int, threading.RLock] = {}
        self._pending: Sequence[Edit] = ()

    def pickled(self) -> dict[str, Any]:
        """Return the rows and all that goes with them as builtin values and arrays, which are no copies."""
        with self.locked():
            state = self._state() | {"capacity": self.capacity, "stored": self.stored, "ring": None}
            if self.ring:
                leaves = {key: tuple(leaf) for key, leaf in self.ring.row_format.leaves.items()}
                state["ring"] = vars(self.ring) | {"row_format": (leaves, self.ring.row_format.nodes)}
            # The last entry is pickled after the arrays, when it can tell whether they changed meanwhile.
            return state | {"masses": self.priorities and self.priorities.masses, "check": _Unchanged(self)}

    @classmethod
    def unpickled(cls, state: dict[str, Any], alpha: float) -> Storage:
        """Return the storage that `pickled` gave. It lives in memory, and not in the original's files."""
        storage = cls(state["capacity"], Allocator(), None if state["masses"] is None else alpha)
        storage.stored = state["stored"]
        storage._take_tails(state)
        if ring := state["ring"]:
            storage.ring = Ring(**ring | {"row_format": RowFormat(*ring["row_format"])})
        if storage.priorities:
            (slots,) = state["masses"].nonzero()
            storage.priorities[slots] = state["masses"][slots]
            storage.priorities.highest = state["highest_priority"]
        return storage

    def _state(self) -> dict[str, Any]:
        return {
            "first_index": self.stored.start,
            "highest_priority": self.priorities.highest if self.priorities else 1.0,
            "tails": [],  # Version 1 of the format requires this field, which `unfinished` replaces.
            "unfinished": [[source, tails.tolist()] for source, tails in self.tails.items()],
            "rewrites": [[source, keys, pairs.tolist()] for source, (keys, pairs) in self.rewrites.items()],
        }

    def _take_tails(self, state: dict[str, Any]) -> None:
        self.tails = {
            source: np.array(tails, np.int64).reshape(3, -1) for source, tails in state["unfinished"]
        }
        for source, keys, pairs in state.get("rewrites", ()):
            self.rewrites[source] = Rewrites(int(keys), np.array(pairs, np.int64).reshape(4, -1))
        if any(tails[1].max(initial=-1) >= self.stored.stop for tails in self.tails.values()):
            raise ValueError("the last rows of some envs are missing")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads out, finish any write that was cut into, and at the end check what was read."""
        # A fork inherits a lock as it was, but not the thread that would release it.
        pid = os.getpid()
        with self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock()):
            if self._pending and not self._allocator.is_inherited:
                self._finish()
            yield
            self._require_current()

    def _require_current(self) -> None:
        """Raise if what has just been read may be a mixture of rows. Call it after the reading."""
        if self.ring and self._allocator.is_inherited and self._allocator.stop[0] != self.stored.stop:
            raise PoolStateError(
                f"This buffer's files in {str(self._allocator.path)!r} belong to the process from which this "
                "one was forked, and that has since written other rows to them. Fork after the last "
                "extend(), share the buffer between threads, or pass it on with save() and load()."
            )

    def extend(self, transitions: TensorDictBase, source: int | str) -> None:
        row_format = self.ring.row_format if self.ring else RowFormat.of(transitions)
        rows = row_format.flatten(transitions)
        if self._allocator.is_inherited:
            self._leave_inherited_files()
        ring = self.ring or Ring.empty(row_format, self.capacity, self._allocator)
        new, tails = ring.new_rows(rows, self.stored.stop), self.tails.get(source, NO_TAILS)
        tails = tails.compress(tails[1] >= self.stored.start, 1)
        previous, tails, rewrites, late = link(new, tails, self.rewrites.get(source) or Rewrites())
        edits = [(self.tails, source, tails), (self.rewrites, source, rewrites)]
        # The late links come first, since the write may overwrite their rows.
        self._apply([(ring.following, *late % self.capacity), *self._plan(ring, new, previous), *edits])

    def _leave_inherited_files(self) -> None:
        allocator = Allocator(self._allocator.path)
        allocator.stop[0] = self.stored.stop
        edits: list[Edit] = []
        if self.ring:
            allocator.require("A forked process's own copy of this buffer", self.ring.nbytes)
            for arrays in (self.ring.values, self.ring.spares):
                edits += [(arrays, key, allocator.copy(array, len(array))) for key, array in arrays.items()]
        self._require_current()
        self._apply([*edits, (vars(self), "_allocator", allocator)])

    def _apply(self, edits: list[Edit]) -> None:
        self._pending = edits
        try:
            self._finish()
        finally:
            # Ctrl-C, or whatever a signal handler raises, must not leave half a write.
            self._finish()

    def _finish(self) -> None:
        for container, key, value in self._pending:
            container[key] = value
        self._pending = ()

    def set_priorities(self, indices: np.ndarray, priorities: np.ndarray) -> None:
        assert self.priorities is not None
        live = indices >= self.stored.start
        slots, priorities = indices[live] % self.capacity, priorities[live]
        highest = float(priorities.max(initial=self.priorities.highest))
        masses = self.priorities.mass(priorities)
        self._apply([(self.priorities, slots, masses), (vars(self.priorities), "highest", highest)])

    def _plan(self, ring: Ring, new: NewRows, previous: np.ndarray) -> list[Edit]:
        slots, edits = ring.plan(new, previous, self._allocator)
        if self.priorities is not None:
            edits.append((self.priorities, slots, self.priorities.mass(self.priorities.highest)))
        stop = self.stored.stop + len(previous)
        stored = range(max(self.stored.start, stop - self.capacity), stop)
        # Forks must learn of the write before the first of their rows changes.
        return [
            (self._allocator.stop, 0, stop),
            *edits,
            (vars(self), "ring", ring),
            (vars(self), "stored", stored),
        ]

    def indices(self, slots: np.ndarray) -> np.ndarray:
        return (slots - self.stored.start) % self.capacity + self.stored.start

    def draw(self, generator: np.random.Generator, count: int, among: np.ndarray | None = None) -> np.ndarray:
        """Return random slots, by priority if there are priorities, from `among` or from all stored ones."""
        if among is not None:
            masses = self.priorities.masses[among] if self.priorities else None
            return generator.choice(among, count, p=None if masses is None else masses / masses.sum())
        if self.priorities is not None:
            return self.priorities.draw(count, generator)
        return generator.integers(self.stored.start, self.stored.stop, count) % self.capacity

    def save(self, path: Path, state: dict[str, Any]) -> None:
        """Write new tables under `path`, and publish them with `state` once they are whole."""
        LIVE_FOLDERS.clear(path)
        row_format = self.ring.row_format if self.ring else None
        with saved.new_tables(path, row_format, self.priorities is not None) as tables:
            if self.ring is not None:
                needed = self.ring.nbytes * len(self.stored) // self.capacity
                require_disk("Saving this buffer", needed, path)
                tables = self._with_rows(tables, self.ring)
            tables.commit(durable=True)
            self._require_current()
            saved.require_no_run(path)
            saved.publish(tables, state | self._state())

    def _with_rows(self, tables: Tables, ring: Ring) -> Tables:
        slots = np.arange(self.stored.start, self.stored.stop) % self.capacity
        following = ring.following[slots]
        (followed,) = (following >= 0).nonzero()
        previous = np.full(len(slots), -1)
        previous[self.indices(following[followed]) - self.stored.start] = followed
        for chunk in saved.chunks(len(slots), ring.row_format):
            rows = encode(ring.read(slots[chunk], slots[chunk]))
            masses = self.priorities.masses[slots[chunk]] if self.priorities else None
            tables = tables.appended(rows, previous[chunk], masses)
        return tables

    def load(self, tables: Tables, state: dict[str, Any]) -> None:
        """Fill this empty storage from saved tables. A streamed run has an empty `state`."""
        first = state.get("first_index", 0)
        if type(first) is not int or first < 0:
            raise ValueError(f"{first!r} is not an index")
        self.stored = range(first, first)
        if self.priorities is not None:
            self.priorities.highest = float(state.get("highest_priority", 1.0))
        if tables.row_format is None:
            return
        previous = tables.mapped("previous")
        followed = previous[previous >= 0]
        if (previous >= np.arange(len(previous))).any() or np.bincount(followed).max(initial=0) > 1:
            raise ValueError("the links between rows do not form sequences")
        previous = np.where(previous >= 0, previous + first, -1)
        self.ring = Ring.empty(tables.row_format, self.capacity, self._allocator)
        self._allocator.stop[0] = first
        for chunk in saved.chunks(len(previous), tables.row_format):
            new = self.ring.new_rows(tables.read(chunk), self.stored.stop)
            self._apply(self._plan(self.ring, new, previous[chunk]))
        if state:
            self._take_tails(_migration.upgrade_saved(state))
        if self.priorities is not None and tables.prioritized:
            indices = np.arange(self.stored.start, self.stored.stop)
            masses = tables.mapped("mass")[indices - first]
            if not (np.isfinite(masses) & (masses > 0)).all():
                raise ValueError("some priorities are not positive numbers")
            saved_alpha = state["settings"]["alpha"]
            if saved_alpha and saved_alpha != self.priorities.alpha:
                masses = self.priorities.mass(masses ** (1 / saved_alpha))
            self.priorities[indices % self.capacity] = masses


class _Unchanged:
    """Refuses to be pickled or copied once rows have been added to `storage`."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._stored = storage, storage.stored

    def __reduce__(self) -> tuple[Any, ...]:
        with self._storage.locked():
            if self._storage.stored != self._stored:
                raise PoolStateError(
                    "The buffer was extended while it was being pickled or copied, so the copy would mix "
                    "rows. Use save(), which makes other threads wait."
                )
        return tuple, ()
