"""Copies rows out of a table, and makes tensors of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.engine import Engine
from envpool_svc.pool.tensors._blanks import Blanks
from envpool_svc.pool.tensors._copies import LARGE_BYTES, Recycler
from envpool_svc.pool.tensors._device import Staging
from envpool_svc.pool.tensors._tensordicts import FlatKey, Leaves, assemble, flat_key, grouped, nest
from envpool_svc.protocol import DONE, ENV_INDEX, REWARD, Layout, Rows, Table

_NONE: Leaves = {}


class Outputs:
    """The layout, compiled into flat lists of keys and columns.

    Arrays from `inputs` and `next` are fit only to be passed to `tensors`, which makes them the caller's own.

    Args:
        envs: the envs whose rows the table holds.
        transfer: takes arrays to `device`, where that is not the CPU.

    Attributes:
        columns: those of an input batch, by key.
        input_keys: the keys of an input batch.
        next_keys: the keys under "next", without that prefix.
        has_blanks: whether tensors can be made ahead of their values, which they can for arrays on the CPU.
    """

    def __init__(
        self,
        layout: Layout,
        table: Table,
        envs: range,
        device: torch.device,
        transfer: Callable[[Sequence[np.ndarray]], Iterable[Any]] | None = None,
    ) -> None:
        columns = {**table, ENV_INDEX: np.arange(envs.start, envs.stop)}
        inputs = [*(f.key for f in layout.states), ENV_INDEX, *(f.key for f in layout.counters)]
        outcomes = [field.key for field in layout.flags + layout.rewards]
        self.device, self.groups, self.recycler = device, layout.groups, Recycler()
        self.columns = {flat_key(key): columns[key] for key in inputs}
        self.input_keys = list(self.columns)
        self.next_keys = [flat_key(f.key) for f in layout.states] + [flat_key(key[1:]) for key in outcomes]
        self.action_keys = [flat_key(field.key) for field in layout.actions]

        self._all_size = torch.Size([len(envs)])
        self._inputs = list(self.columns.values())
        self._states = [columns[field.key] for field in layout.states]
        self._next = self._states + [columns[field.key] for field in layout.flags]
        self._finals = [columns[field.key] for field in layout.finals]
        self._done_at = self.next_keys.index(flat_key(DONE[1:]))
        self._rewards = [
            (columns[f.key], np.dtype(np.float32 if f.key == REWARD else f.spec.dtype))
            for f in layout.rewards
        ]
        has_objects = not all(field.shared for field in layout.states + layout.actions)
        keys = self.input_keys + self.next_keys + self.action_keys
        self.is_flat = not has_objects and all(type(key) is str for key in keys)

        self.tensors = transfer or (_wrap_arrays if has_objects else _wrap)
        self.copy: Callable[[np.ndarray], np.ndarray] = self._copy_objects if transfer else self.recycler.copy
        if not (transfer or has_objects or any(column.nbytes >= LARGE_BYTES for column in self._inputs)):
            self.copy = np.ndarray.copy
        self.has_blanks = not (transfer or has_objects)
        self._next_columns = self._next + [column for column, _ in self._rewards]
        self._next_makers = [self._maker(column) for column in self._next]
        self._next_makers += [np.zeros(column.shape, dtype).copy for column, dtype in self._rewards]
        self._input_makers = [self._maker(column) for column in self._inputs]

    def size(self, rows: Rows) -> torch.Size:
        """Return the batch size for `rows`."""
        return self._all_size if rows is None else torch.Size((len(rows),))

    def inputs(self, rows: Rows) -> list[np.ndarray]:
        """Return the current values of `input_keys`."""
        return list(map(self.copy, self._inputs)) if rows is None else self._take(self._inputs, rows)

    def next(self, rows: Rows) -> list[np.ndarray]:
        """Return the values of `next_keys` for the step that has just finished."""
        arrays = list(map(self.copy, self._next)) if rows is None else self._take(self._next, rows)
        if 1 in (done := arrays[self._done_at]).tobytes():
            ended = done.nonzero()[0]
            for at, final in enumerate(self._finals):
                if arrays[at] is self._states[at]:
                    arrays[at] = arrays[at].copy()
                arrays[at][ended] = self.recycler.copy(final, ended if rows is None else rows[ended])
        for column, dtype in self._rewards:
            arrays.append((column if rows is None else column.take(rows, 0)).astype(dtype))
        return arrays

    def blank_inputs(self, given: Leaves = _NONE) -> Blanks:
        """Return tensors for `input_keys`, to be filled after the step. This needs `has_blanks`."""
        return Blanks(self.input_keys, self._input_makers, self._inputs, given)

    def blank_next(self, given: Leaves = _NONE) -> Blanks:
        """The same for `next_keys`. Fill them with `fill_next`."""
        return Blanks(self.next_keys, self._next_makers, self._next_columns, given)

    def fill_next(self, blanks: Blanks, written: Container[FlatKey] = ()) -> None:
        """Fill the tensors from `blank_next` with the step that has just finished."""
        blanks.fill(written)
        if 1 in (done := blanks.arrays[self._done_at]).tobytes():
            ended = done.nonzero()[0]
            for array, final in zip(blanks.arrays, self._finals):  # noqa: B905
                array[ended] = final.take(ended, 0)

    def batch(self, leaves: Leaves, size: torch.Size, is_flat: bool = False) -> TensorDict:
        """Return `leaves` as a TensorDict. `is_flat` promises that each is a tensor with a plain name."""
        if is_flat:
            return assemble(leaves, size, self.device)
        batch = nest(leaves, size, self.device)
        return grouped(batch, self.groups) if self.groups else batch

    def input_batch(self, rows: Rows, extra: Leaves | None = None) -> TensorDict:
        """Return the current input batch, with any `extra` leaves."""
        leaves = dict(zip(self.input_keys, self.tensors(self.inputs(rows))))  # noqa: B905
        return self.batch(leaves | extra if extra else leaves, self.size(rows), self.is_flat and not extra)

    def _maker(self, column: np.ndarray) -> Callable[[], np.ndarray]:
        is_large = column.nbytes >= LARGE_BYTES
        return functools.partial(self.recycler.like, column) if is_large else np.zeros_like(column).copy

    def _take(self, columns: list[np.ndarray], rows: np.ndarray) -> list[np.ndarray]:
        if self.copy is np.ndarray.copy:
            return [column.take(rows, 0) for column in columns]
        return [self.recycler.copy(column, rows) for column in columns]

    def _copy_objects(self, column: np.ndarray) -> np.ndarray:
        # The transfer is itself the copy of every column but those of objects.
        return self.recycler.copy(column) if column.dtype.hasobject else column


def pool_outputs(engine: Engine) -> Outputs:
    """Return the Outputs of a whole pool. Get them through `engine.part`, so that memory is pinned once."""
    device, transfer = torch.device(engine.device), None
    if _needs_transfer(device):
        columns = [engine.table[field.key] for field in engine.layout.states + engine.layout.counters]
        transfer = engine.timeline.timed_transfer(Staging(device, columns))
    return Outputs(engine.layout, engine.table, engine.all_envs, device, transfer)


def _needs_transfer(device: torch.device) -> bool:
    return device.type != "cpu"


def _wrap(arrays: Sequence[np.ndarray]) -> Iterable[Any]:
    return map(torch.from_numpy, arrays)


def _wrap_arrays(arrays: Sequence[np.ndarray]) -> Iterable[Any]:
    return [array if array.dtype.hasobject else torch.from_numpy(array) for array in arrays]
