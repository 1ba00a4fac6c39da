"""Everything that a buffer stores, written all or nothing, and how it is saved and loaded."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from envpool_svc.errors import PoolStateError
from envpool_svc.replay import _migration, saved
from envpool_svc.replay._files import LIVE_FOLDERS, Space, require_disk, require_memory
from envpool_svc.replay._layout import Key, Layout, Rows, encode
from envpool_svc.replay._links import NO_TAILS, Links, Tails, tails_from_json, tails_to_json
from envpool_svc.replay._ring import Edit, Ring
from envpool_svc.replay._sampling import Priorities
from envpool_svc.replay.saved import Tables


class Contents:
    """The rows with the indices `stored`, their priorities, and each source's unfinished rows.

    An index counts the rows ever stored, so it never names another row later. Use it within `locked`.
    """

    def __init__(self, capacity: int, space: Space, alpha: float | None) -> None:
        require_memory(f"The index of {capacity:,} transitions", capacity * (8 if alpha is None else 26))
        self.capacity = capacity
        self.stored = range(0)
        self.ring: Ring | None = None
        self.priorities = None if alpha is None else Priorities(capacity, alpha)
        self.tails: dict[int | str, Tails] = {}
        self._space = space
        self._locks: dict[int, threading.RLock] = {}
        self._pending: Sequence[Edit] = ()

    def __getstate__(self) -> dict[str, Any]:
        with self.locked():
            # The last entry is pickled after the arrays, when it can tell whether they changed meanwhile.
            return {
                **vars(self),
                "tails": tails_to_json(self.tails),
                "_locks": {},
                "_unchanged": _Unchanged(self),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state := _migration.upgrade_pickled(state))
        self.tails = tails_from_json(state["tails"], self.stored.stop)
        vars(self).pop("_unchanged", None)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads out, and finish a write that a signal handler or a fork has cut into."""
        # A fork inherits a lock as it was, but not the thread that would release it.
        pid = os.getpid()
        with self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock()):
            if self._pending and not self._space.is_inherited:
                self._finish()
            yield

    def require_current(self) -> None:
        """Raise if what has just been read may be a mixture of rows. Call it after the reading."""
        if self.ring and self._space.is_inherited and self._space.stop[0] != self.stored.stop:
            raise PoolStateError(
                f"This buffer's files in {str(self._space.path)!r} belong to the process from which this one "
                "was forked, and that has since written other rows to them. Fork after the last extend(), "
                "share the buffer between threads, or pass it on with save() and load()."
            )

    def extend(self, transitions: TensorDictBase, source: int | str) -> None:
        layout = self.ring.layout if self.ring else Layout.of(transitions)
        links = Links(layout.flatten(transitions), self.stored.stop, self.tails.get(source, NO_TAILS))
        if self._space.is_inherited:
            self._leave_inherited_files()
        links.confirm(layout, self.ring, self.stored, transitions.batch_size[1:].numel())
        edits = self._plan(layout, links.rows, links.previous, links.equal)
        if self.ring and links.late:
            # This comes before the new rows, which may overwrite the linked ones.
            earlier, later = np.array(links.late).T % self.capacity
            edits.insert(0, (self.ring.following, earlier, later))
        self._apply([*edits, (self.tails, source, links.tails)])

    def _leave_inherited_files(self) -> None:
        space = Space(self._space.path)
        space.stop[0] = self.stored.stop
        edits = self.ring.plan_move(space) if self.ring else []
        self.require_current()
        self._apply([*edits, (vars(self), "_space", space)])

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

    def _plan(
        self, layout: Layout, rows: Rows, previous: np.ndarray, equal: Mapping[Key, np.ndarray]
    ) -> list[Edit]:
        ring = self.ring or Ring(layout, self.capacity, self._space)
        slots, edits = ring.plan(rows, self.stored.stop, previous, equal)
        if self.priorities is not None:
            edits.append((self.priorities, slots, self.priorities.mass(self.priorities.highest)))
        stop = self.stored.stop + len(previous)
        stored = range(max(self.stored.start, stop - self.capacity), stop)
        # Forks must learn of the write before the first of their rows changes.
        return [
            (self._space.stop, 0, stop),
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
        highest = self.priorities.highest if self.priorities else 1.0
        state = {
            **state,
            **tails_to_json(self.tails),
            "first_index": self.stored.start,
            "highest_priority": highest,
        }
        LIVE_FOLDERS.clear(path)
        layout = self.ring.layout if self.ring else None
        with saved.new_tables(path, layout, self.priorities is not None) as tables:
            if self.ring is not None:
                needed = self.ring.nbytes * len(self.stored) // self.capacity
                require_disk("Saving this buffer", needed, path)
                tables = self._with_rows(tables, self.ring)
            tables.commit(durable=True)
            self.require_current()
            saved.require_no_run(path)
            saved.publish(tables, state)

    def _with_rows(self, tables: Tables, ring: Ring) -> Tables:
        slots = np.arange(self.stored.start, self.stored.stop) % self.capacity
        following = ring.following[slots]
        (followed,) = (following >= 0).nonzero()
        previous = np.full(len(slots), -1)
        previous[self.indices(following[followed]) - self.stored.start] = followed
        for chunk in saved.chunks(len(slots), ring.layout):
            rows = encode(ring.read(slots[chunk], slots[chunk]))
            masses = self.priorities.masses[slots[chunk]] if self.priorities else None
            tables = tables.appended(rows, previous[chunk], masses)
        return tables

    def load(self, tables: Tables, state: dict[str, Any]) -> None:
        """Fill these empty contents from saved tables. A streamed run has an empty `state`."""
        first = state.get("first_index", 0)
        if type(first) is not int or first < 0:
            raise ValueError(f"{first!r} is not an index")
        self.stored = range(first, first)
        if self.priorities is not None:
            self.priorities.highest = float(state.get("highest_priority", 1.0))
        if tables.layout is None:
            return
        previous = tables.mapped("previous")
        followed = previous[previous >= 0]
        if (previous >= np.arange(len(previous))).any() or np.bincount(followed).max(initial=0) > 1:
            raise ValueError("the links between rows do not form sequences")
        previous = np.where(previous >= 0, previous + first, -1)
        self.ring = Ring(tables.layout, self.capacity, self._space)
        self._space.stop[0] = first
        for chunk in saved.chunks(len(previous), tables.layout):
            self._apply(self._plan(tables.layout, tables.read(chunk), previous[chunk], {}))
        if state:
            self.tails = tails_from_json(_migration.upgrade_saved(state), self.stored.stop)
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
    """Refuses to be pickled or copied once rows have been added to `contents`."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._stored = contents, contents.stored

    def __reduce__(self) -> tuple[Any, ...]:
        with self._contents.locked():
            self._contents.require_current()
            if self._contents.stored != self._stored:
                raise PoolStateError(
                    "The buffer was extended while it was being pickled or copied, so the copy would mix "
                    "rows. Use save(), which makes other threads wait."
                )
        return tuple, ()
