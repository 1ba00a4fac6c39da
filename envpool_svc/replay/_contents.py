"""Everything that a buffer stores, written all or nothing, and its passage to and from disk."""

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
from envpool_svc.replay import _chains, _manifest, _values
from envpool_svc.replay._format import Lengths, Tables, chunk_rows
from envpool_svc.replay._layout import ENV_INDEX, Layout, Rows
from envpool_svc.replay._priorities import Priorities
from envpool_svc.replay._ring import Edit, Ring
from envpool_svc.replay._rivals import Review, Rivals
from envpool_svc.replay._space import Space, clear_abandoned, require_disk, require_memory


class Contents:
    """The rows with the indices `stored`, their priorities, and each source's tails and rivals.

    An index counts the rows ever stored, so it never names another row later. Use it within `locked`.
    """

    def __init__(self, capacity: int, space: Space, alpha: float | None) -> None:
        require_memory(capacity * (8 if alpha is None else 26), f"The index of {capacity:,} transitions")
        self.capacity = capacity
        self.stored = range(0)
        self.ring: Ring | None = None
        self.priorities = None if alpha is None else Priorities(capacity, alpha)
        self.tails: dict[int | str, np.ndarray] = {}
        self.rivals: dict[int | str, Rivals] = {}
        self._space = space
        self._locks: dict[int, threading.RLock] = {}
        self._pending: Sequence[Edit] = ()

    def __getstate__(self) -> dict[str, Any]:
        with self.locked():
            # The last entry is pickled after the arrays, when it can tell whether they changed meanwhile.
            return {**vars(self), "_locks": {}, "_unchanged": _Unchanged(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases pickled none of these three.
        vars(self).update({"rivals": {}, "_locks": {}, "_pending": ()}, **state)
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

    def extend(self, transitions: TensorDictBase, source: int | str) -> bool:
        """Store `transitions`, and return whether they are the first of `source` with an uncertain pool."""
        layout = self.ring.layout if self.ring else Layout.of(transitions)
        rows = layout.flatten(transitions)
        if not len(rows[ENV_INDEX]):
            return False
        links = _chains.link(rows, self.stored.stop, self.tails.get(source, _chains.NO_TAILS))
        if self._space.is_inherited:
            self._leave_inherited_files()
        before = self.rivals.get(source) or Rivals()
        review = Review(before, layout, self.ring, self.stored, rows, links)
        edits = self._plan(layout, *links.to_store(rows))
        if self.ring and review.cuts:
            edits.insert(1, (self.ring.following, np.array(review.cuts) % self.capacity, -1))
        self._apply([*edits, (self.tails, source, links.tails), (self.rivals, source, review.rivals)])
        return review.rivals.has_lost_links and not before.has_lost_links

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

    def _plan(self, layout: Layout, rows: Rows, previous: np.ndarray) -> list[Edit]:
        ring = self.ring or Ring(layout, self.capacity, self._space)
        slots, edits = ring.plan(rows, self.stored.stop, previous)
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

    def save(self, path: Path, state: dict[str, Any]) -> None:
        """Write new tables under `path`, and publish them with `state` once they are whole."""
        highest = self.priorities.highest if self.priorities else 1.0
        state = {
            **state,
            "first_index": self.stored.start,
            "tails": [[source, columns.tolist()] for source, columns in self.tails.items()],
            "rivals": [[source, rivals.to_json()] for source, rivals in self.rivals.items()],
            "highest_priority": highest,
        }
        clear_abandoned(path)
        layout = self.ring.layout if self.ring else None
        with _manifest.new_tables(path, layout, self.priorities is not None) as tables:
            lengths = tables.begin()
            if self.ring is not None:
                needed = self.ring.nbytes * len(self.stored) // self.capacity
                require_disk(needed, "Saving this buffer", path)
                lengths = self._append_rows(self.ring, tables, lengths)
            tables.commit(lengths, durable=True)
            self.require_current()
            _manifest.require_no_run(path)
            _manifest.publish(tables, state)

    def _append_rows(self, ring: Ring, tables: Tables, lengths: Lengths) -> Lengths:
        slots = np.arange(self.stored.start, self.stored.stop) % self.capacity
        following = ring.following[slots]
        (followed,) = (following >= 0).nonzero()
        previous = np.full(len(slots), -1)
        previous[self.indices(following[followed]) - self.stored.start] = followed
        for chunk in _chunks(len(slots), ring.layout):
            rows = _values.encode(ring.read(slots[chunk], slots[chunk]))
            masses = self.priorities.masses[slots[chunk]] if self.priorities else None
            lengths = tables.append(lengths, rows, previous[chunk], masses)
        return lengths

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
        self._space.stop[0] = first
        for chunk in _chunks(len(previous), tables.layout):
            self._apply(self._plan(tables.layout, tables.read(lengths, chunk), previous[chunk]))
        for source, columns in state.get("tails", []):
            self.tails[source] = np.array(columns, np.int64).reshape(2, -1)
            last = self.tails[source][0]
            if (last >= self.stored.stop).any():
                raise ValueError("the last rows of some envs are missing")
            # A larger capacity would take rows that were overwritten before the save for stored ones.
            last[last < first] = -1
        for source, rivals in state.get("rivals", []):
            self.rivals[source] = Rivals.from_json(rivals)
        if self.priorities is not None and "mass" in lengths:
            indices = np.arange(self.stored.start, self.stored.stop)
            masses = tables.whole(lengths, "mass")[indices - first]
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


def _integer(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not an index")
    return value


def _chunks(count: int, layout: Layout) -> list[np.ndarray]:
    step = chunk_rows(layout)
    return [np.arange(start, min(start + step, count)) for start in range(0, count, step)]
