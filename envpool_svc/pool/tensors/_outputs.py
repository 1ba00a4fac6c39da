"""Copies rows out of a table, and makes tensors of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import from_numpy

from envpool_svc.engine import Engine
from envpool_svc.pool.tensors import _device
from envpool_svc.pool.tensors._device import DeviceLink, Selection
from envpool_svc.pool.tensors._memory import LARGE_BYTES, Copier
from envpool_svc.pool.tensors._tensordicts import FlatKey, Leaves, flat_key, grouped, nest
from envpool_svc.protocol import DONE, ENV_INDEX, REWARD, Layout, Rows, Table

Backing = tuple[FlatKey, torch.Tensor, int, np.ndarray]
"""A key of an input batch that was handed out, its tensor, that tensor's address, and the array behind it."""

_address, _is_contiguous = torch.Tensor.data_ptr, torch.Tensor.is_contiguous


class Outputs:
    """The layout, compiled into flat lists of keys and columns.

    What `inputs` and `next` return is fit only to be passed to `tensors`, which makes it the caller's own.

    Args:
        envs: the envs whose rows the table holds.
        link: reaches the pool's device, where that is not the CPU.

    Attributes:
        columns: those of an input batch, by key.
        input_keys: the keys of an input batch.
        next_keys: the keys under "next", without that prefix.
        is_plain: whether every leaf is a tensor on the CPU, which can be made ahead of its values.
    """

    def __init__(self, layout: Layout, table: Table, envs: range, link: DeviceLink | None = None) -> None:
        columns = {**table, ENV_INDEX: np.arange(envs.start, envs.stop)}
        inputs = [*(f.key for f in layout.states), *(f.key for f in layout.counters), ENV_INDEX]
        outcomes = [field.key for field in layout.flags + layout.rewards]
        self.link, self.device = link, link.device if link else torch.device("cpu")
        self.groups, self.copier = layout.groups, Copier()
        self.columns = {flat_key(key): columns[key] for key in inputs}
        self.input_keys = list(self.columns)
        self.next_keys = [flat_key(f.key) for f in layout.states] + [flat_key(key[1:]) for key in outcomes]
        self.action_keys = [flat_key(field.key) for field in layout.actions]
        self.is_plain = not link and all(field.shared for field in layout.states + layout.actions)
        self.is_small = all(column.nbytes < LARGE_BYTES for column in self.columns.values())

        self._all_size = torch.Size([len(envs)])
        self._inputs = list(self.columns.values())
        self._states = [
            (columns[f.key], columns[final.key])
            for f, final in zip(layout.states, layout.finals, strict=True)
        ]
        self._input_forms = [
            (c.shape[1:], c.dtype, c if c.nbytes >= LARGE_BYTES else None) for c in self._inputs
        ]
        self._flags = [columns[field.key] for field in layout.flags]
        self._done = columns[DONE]
        self._rewards = [
            (columns[f.key], np.dtype(np.float32 if f.key == REWARD else f.spec.dtype))
            for f in layout.rewards
        ]
        self.tensors: Callable[[Sequence[Any]], Iterable[Any]] = link.upload if link else as_tensors

    def size(self, rows: Rows) -> torch.Size:
        """Return the batch size for `rows`."""
        return self._all_size if rows is None else torch.Size((len(rows),))

    def select(self, column: np.ndarray, rows: Rows) -> Any:
        """Return the current values of some rows of a column, for `tensors`."""
        # On the way to a device, the transfer is the only copy of every column but those of objects.
        is_transferred = self.link and not column.dtype.hasobject
        return Selection(column, rows) if is_transferred else self.copier.copy(column, rows)

    def inputs(self, rows: Rows) -> list[Any]:
        """Return the current values of `input_keys`."""
        if self.is_plain and self.is_small:
            return [column.copy() if rows is None else column.take(rows, 0) for column in self._inputs]
        return [self.select(column, rows) for column in self._inputs]

    def next(self, rows: Rows) -> list[Any]:
        """Return the values of `next_keys` for the step that has just finished."""
        values = [self.select(column, rows) for column, _ in self._states]
        if 1 in (done := self._done if rows is None else self._done.take(rows, 0)).tobytes():
            # After an automatic reset the current columns hold the next episode's first values.
            ended = done.nonzero()[0]
            for at, (_, final) in enumerate(self._states):
                last = self.copier.copy(final, ended if rows is None else rows[ended])
                if type(values[at]) is Selection:
                    values[at] = values[at]._replace(ended=ended, last=last)
                else:
                    values[at][ended] = last
        values += [column.copy() if rows is None else column.take(rows, 0) for column in self._flags]
        for column, dtype in self._rewards:
            values.append((column if rows is None else column.take(rows, 0)).astype(dtype))
        return values

    def empty_inputs(self, rows: int) -> list[np.ndarray]:
        """Return arrays to be filled with that many rows of the columns of an input batch."""
        return [
            np.empty((rows, *shape), dtype) if large is None else self.copier.empty(large, rows)
            for shape, dtype, large in self._input_forms
        ]

    def batch(self, leaves: Leaves, size: torch.Size) -> TensorDict:
        """Return `leaves` as a TensorDict."""
        batch = nest(leaves, size, self.device)
        return grouped(batch, self.groups) if self.groups else batch

    def input_batch(self, rows: Rows) -> TensorDict:
        """Return the current input batch."""
        leaves = dict(zip(self.input_keys, self.tensors(self.inputs(rows)), strict=True))
        return self.batch(leaves, self.size(rows))

    def device_actions(self, leaves: Leaves, actions: Sequence[np.ndarray]) -> list[Any]:
        """Return checked actions for the root of a transition, as copies on the pool's device.

        `leaves` are the input that they were read from. An action that is on the device is not sent again.
        """
        given: list[Any] = [leaves.get(key) for key in self.action_keys]
        if all(torch.is_tensor(each) and each.device == self.device for each in given):
            return [
                each.detach().to(getattr(torch, array.dtype.name), copy=True).reshape(array.shape)
                for each, array in zip(given, actions, strict=True)
            ]
        return list(self.tensors([self.select(array, None) for array in actions]))


def as_tensors(arrays: Iterable[np.ndarray]) -> list[Any]:
    """Return tensors that share the memory of `arrays`. Object arrays stay as they are."""
    return [array if array.dtype.hasobject else from_numpy(array) for array in arrays]


def placed(leaves: Leaves, device: torch.device | str) -> Leaves:
    """Return arrays and tensors as tensors on `device`. Object arrays stay as they are."""
    return {
        key: leaf if leaf.dtype == object else torch.as_tensor(leaf, device=device)
        for key, leaf in leaves.items()
    }


def backings(keys: Iterable[FlatKey], tensors: list[torch.Tensor], arrays: list[np.ndarray]) -> list[Backing]:
    """Return what `arrays_behind` needs to know of tensors that are about to be handed out."""
    return list(zip(keys, tensors, map(_address, tensors), arrays))  # noqa: B905


def arrays_behind(leaves: Leaves, handed_out: Iterable[Backing]) -> dict[FlatKey, np.ndarray]:
    """Return, by key, the array behind each tensor that was handed out, and has come back in `leaves`.

    Such an array shows whatever the caller has written, and is far cheaper to copy than a tensor.
    """
    found = {}
    for key, tensor, address, array in handed_out:
        # A call such as `unsqueeze_` or `share_memory_` parts a tensor from its array.
        if (
            leaves.get(key) is tensor
            and _address(tensor) == address
            and tensor.shape == array.shape
            and _is_contiguous(tensor)
        ):
            found[key] = array
    return found


def pool_link(engine: Engine) -> DeviceLink | None:
    """Return the link to a pool's device. Get it through `engine.part`, so that memory is pinned once."""
    if not _device.is_accelerator(device := torch.device(engine.device)):
        return None
    columns = [engine.table[field.key] for field in engine.layout.states + engine.layout.counters]
    return DeviceLink(device, columns, engine.timeline.timed_transfer)


def pool_outputs(engine: Engine) -> Outputs:
    """Return the Outputs of a whole pool."""
    return Outputs(engine.layout, engine.table, engine.all_envs, engine.part(pool_link))
