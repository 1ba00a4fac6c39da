"""Copies rows out of the engine's columns, and makes tensors of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.engine._engine import Engine
from envpool_svc.exchange import _layout
from envpool_svc.stats._timeline import Timeline
from envpool_svc.tensors._copies import LARGE_BYTES, Recycler
from envpool_svc.tensors._device import Staging
from envpool_svc.tensors._inputs import Request
from envpool_svc.tensors._tensordicts import FlatKey, Leaves, flat_key, grouped, nest

Rows = np.ndarray | None


def rows_of(envs: Sequence[int] | None) -> Rows:
    """Return the index of `envs` into a column, with None for all."""
    return None if envs is None else np.array(envs, np.intp)


class Outputs:
    """The layout, compiled into flat lists of keys and columns.

    Arrays from here are fit only to be passed to `tensors`, which makes them the caller's own.

    Attributes:
        input_keys: the keys of an input batch.
        next_keys: the keys under "next", without that prefix.
    """

    def __init__(self, engine: Engine, device: torch.device, timeline: Timeline) -> None:
        layout = engine.layout
        columns = {**engine.columns, _layout.ENV_INDEX: np.arange(engine.num_envs)}
        inputs = [*(f.key for f in layout.states), _layout.ENV_INDEX, *(f.key for f in layout.counters)]
        outcomes = [field.key for field in layout.flags + layout.rewards]
        self.device = device
        self.groups = layout.groups
        self.recycler = Recycler()
        self.input_keys = [flat_key(key) for key in inputs]
        self.next_keys = [flat_key(f.key) for f in layout.states] + [flat_key(key[1:]) for key in outcomes]
        self.action_keys = [flat_key(field.key) for field in layout.actions]
        has_objects = not all(field.shared for field in layout.states + layout.actions)

        self._all_size = torch.Size([engine.num_envs])
        self._by_key = {flat_key(key): columns[key] for key in inputs}
        self._inputs = [columns[key] for key in inputs]
        self._states = [columns[field.key] for field in layout.states]
        self._next = self._states + [columns[field.key] for field in layout.flags]
        self._finals = [columns[field.key] for field in layout.finals]
        self._done_at = self.next_keys.index("done")
        self._rewards = [
            (columns[f.key], np.dtype(np.float32 if f.key == _layout.REWARD else f.spec.dtype))
            for f in layout.rewards
        ]

        self._copy: Callable[[np.ndarray], np.ndarray] = self.recycler.copy
        self.tensors: Callable[[Sequence[np.ndarray]], Iterable[Any]] = _wrap_arrays if has_objects else _wrap
        if device.type != "cpu":
            self._copy = self._copy_objects
            self.tensors = timeline.timed_transfer(Staging(device, self._inputs))
        elif not has_objects and all(column.nbytes < LARGE_BYTES for column in self._inputs):
            self._copy = np.ndarray.copy

    def size(self, rows: Rows) -> torch.Size:
        """Return the batch size for `rows`."""
        return self._all_size if rows is None else torch.Size((len(rows),))

    def inputs(self, rows: Rows) -> list[np.ndarray]:
        """Return the current values of `input_keys`."""
        return self._read(self._inputs, rows)

    def next(self, rows: Rows) -> list[np.ndarray]:
        """Return the values of `next_keys` for the step that has just finished."""
        arrays = self._read(self._next, rows)
        ended = arrays[self._done_at].nonzero()[0]
        if len(ended):
            source = ended if rows is None else rows[ended]
            for at, final in enumerate(self._finals):
                if arrays[at] is self._states[at]:
                    arrays[at] = arrays[at].copy()
                arrays[at][ended] = self.recycler.copy(final, source)
        for column, dtype in self._rewards:
            arrays.append((column if rows is None else column.take(rows, 0)).astype(dtype))
        return arrays

    def supplied(self, request: Request, rows: Rows) -> tuple[list[FlatKey], list[np.ndarray]]:
        """Return the part of a transition's root that is not the caller's values. Call it before sending."""
        keys = ["env_index", *request.sorting.missing]
        arrays = [self.recycler.copy(self._by_key[key], rows) for key in keys]
        return keys + self.action_keys, arrays + [self.recycler.copy(action) for action in request.actions]

    def batch(self, leaves: Leaves, rows: Rows) -> TensorDict:
        """Return `leaves` as a TensorDict."""
        return grouped(nest(leaves, self.size(rows), self.device), self.groups)

    def input_batch(self, rows: Rows, extra: Leaves | None = None) -> TensorDict:
        """Return the current input batch, with any `extra` leaves."""
        leaves = dict(zip(self.input_keys, self.tensors(self.inputs(rows)), strict=True))
        return self.batch(leaves | extra if extra else leaves, rows)

    def _read(self, columns: list[np.ndarray], rows: Rows) -> list[np.ndarray]:
        if rows is None:
            return list(map(self._copy, columns))
        if self._copy is np.ndarray.copy:
            return [column.take(rows, 0) for column in columns]
        return [self.recycler.copy(column, rows) for column in columns]

    def _copy_objects(self, column: np.ndarray) -> np.ndarray:
        # The transfer is the copy, for all but objects.
        return self.recycler.copy(column) if column.dtype.hasobject else column


def _wrap(arrays: Sequence[np.ndarray]) -> Iterable[Any]:
    return map(torch.from_numpy, arrays)


def _wrap_arrays(arrays: Sequence[np.ndarray]) -> Iterable[Any]:
    return [array if array.dtype.hasobject else torch.from_numpy(array) for array in arrays]
