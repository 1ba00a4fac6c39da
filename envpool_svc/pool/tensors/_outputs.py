"""Copies rows out of a table, and makes tensors of them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import from_numpy

from envpool_svc.engine import Engine
from envpool_svc.pool.tensors._device import DeviceLink, Selection, pool_link
from envpool_svc.pool.tensors._inputs import Input
from envpool_svc.pool.tensors._memory import LARGE_BYTES, NUMPY_DTYPES, Copier
from envpool_svc.pool.tensors._tensordicts import FlatKey, Leaves, compiled, flat_key, grouped, nest
from envpool_svc.protocol import DONE, REWARD, Layout, Rows, Table, where_set

Backing = tuple[FlatKey, torch.Tensor, int, np.ndarray]
"""A key of an input batch that was handed out, its tensor, that tensor's address, and the array behind it.

The array shows whatever the caller writes to the tensor, and is far cheaper to copy.
"""


class Outputs:
    """The layout, compiled into flat lists of keys and columns.

    What `inputs` and `next` return is fit only to be passed to `tensors`, which makes it the caller's own.

    Args:
        envs: the envs whose rows the table holds.
        link: reaches the pool's device, where that is not the CPU.

    Attributes:
        input_keys, columns: the keys of an input batch, of which `env_index` is the last, and their columns.
        passed_back: those keys without `env_index`.
        root_keys: `passed_back`, and then the keys of the actions.
        next_keys: the keys under "next", without that prefix.
        states, flags, rewards: the columns of `next_keys`. Each reward has the dtype that batches give it.
        is_plain: whether every leaf is a tensor on the CPU, which can be made ahead of its values.
    """

    def __init__(self, layout: Layout, table: Table, envs: range, link: DeviceLink | None = None) -> None:
        self.link, self.device = link, link.device if link else torch.device("cpu")
        self.groups, self.copier = layout.groups, Copier()
        self.tensors: Callable[[Sequence[Any]], list[Any]] = link.upload if link else as_tensors

        self.passed_back = [flat_key(field.key) for field in layout.states + layout.counters]
        self.input_keys = [*self.passed_back, "env_index"]
        self.action_keys = [flat_key(field.key) for field in layout.actions]
        self.root_keys = self.passed_back + self.action_keys
        self.next_keys = [flat_key(field.key) for field in layout.states]
        self.next_keys += [flat_key(field.key[1:]) for field in layout.flags + layout.rewards]

        self.states = [table[field.key] for field in layout.states]
        self.columns = self.states + [table[field.key] for field in layout.counters]
        self.columns.append(np.arange(envs.start, envs.stop))
        self.flags = [table[field.key] for field in layout.flags]
        self.rewards = [
            (table[f.key], np.dtype(np.float32 if f.key == REWARD else f.spec.dtype)) for f in layout.rewards
        ]
        self._finals, self._done = [table[field.key] for field in layout.finals], table[DONE]
        self._all_size = torch.Size([len(envs)])
        self.is_plain = not link and all(field.shared for field in layout.states + layout.actions)
        self.is_small = all(column.nbytes < LARGE_BYTES for column in self.columns)
        self._arrays_behind = self.compile_usual_root("{}")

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
            return [column.copy() if rows is None else column.take(rows, 0) for column in self.columns]
        return [self.select(column, rows) for column in self.columns]

    def next(self, rows: Rows) -> list[Any]:
        """Return the values of `next_keys` for the step that has just finished."""
        values = [self.select(column, rows) for column in self.states]
        if 1 in (done := self._done if rows is None else self._done.take(rows, 0)).tobytes():
            self.put_last_values(values, done, rows)
        values += [column.copy() if rows is None else column.take(rows, 0) for column in self.flags]
        for column, dtype in self.rewards:
            values.append((column if rows is None else column.take(rows, 0)).astype(dtype))
        return values

    def put_last_values(self, states: Sequence[Any], done: np.ndarray, rows: Rows) -> None:
        """Correct copies of `rows` of the states, which after an automatic reset show the next episode."""
        # On the way to a device, all rows of a state are corrected at once.
        for ended in [done.nonzero()[0]] if self.link else where_set(done):
            envs = ended if rows is None else rows[ended]
            for state, final in zip(states, self._finals):  # noqa: B905
                state[ended] = copy.deepcopy(final[envs]) if final.dtype.hasobject else final[envs]

    def maker(self, like: np.ndarray, count: int) -> Callable[[], np.ndarray]:
        """Return a function that makes arrays for `count` rows of a column. Flags start as zeros."""
        if like.nbytes >= LARGE_BYTES and like.nbytes > len(like):
            return functools.partial(self.copier.empty, like, count)
        return np.zeros_like(like[:count]).copy

    def batch(self, leaves: Leaves, size: torch.Size) -> TensorDict:
        """Return `leaves` as a TensorDict."""
        batch = nest(leaves, size, self.device)
        return grouped(batch, self.groups) if self.groups else batch

    def input_batch(self, rows: Rows) -> TensorDict:
        """Return the current input batch."""
        leaves = dict(zip(self.input_keys, self.tensors(self.inputs(rows)), strict=True))
        return self.batch(leaves, self.size(rows))

    def root(
        self, work: Input, handed_out: Sequence[Backing], uploaded: Sequence[Any] = ()
    ) -> tuple[list[Any], Leaves]:
        """Return the root of an input's transition, without `env_index` and without a copy.

        The list has the values of `root_keys`, if the caller has replaced none. They then have the schema's
        dtypes and shapes. Otherwise it is empty, and the dict has those keys ahead of the caller's own.
        Keys that the input lacks may be the table's columns, which the step will overwrite.

        Args:
            handed_out: the latest input batch that the caller was given.
            uploaded: the values of `input_keys` for the same rows, if they are on the device already.
        """
        leaves, keys, rows = work.leaves, work.keys, work.rows
        extra = {key: leaves[key] for key in keys.extra} if keys.extra else {}
        if handed_out and not keys.missing and (usual := self._arrays_behind(work, handed_out)):
            return usual, extra
        supplied: Sequence[Any] = ()
        if uploaded:
            supplied = [uploaded[at] for at in keys.missing]
        elif keys.missing and self.link:
            supplied = self.tensors([self.select(self.columns[at], rows) for at in keys.missing])
        elif keys.missing:
            supplied = [self.columns[at] for at in keys.missing]
            supplied = supplied if rows is None else [self.copier.copy(column, rows) for column in supplied]
        actions = self._device_actions(work) if self.link else work.actions
        if len(supplied) == len(self.passed_back):
            return [*supplied, *actions], extra
        others = iter(supplied)
        values = [leaves[key] if key in leaves else next(others) for key in self.passed_back]
        return [], dict(zip(self.root_keys, (*values, *actions), strict=True)) | extra

    def compile_usual_root(self, each: str, **names: Any) -> Callable[[Input, Sequence[Backing]], Any]:
        """Return a function that gives the values of `root_keys`, if an input has the tensors handed out.

        `each` is the code that makes a value of an array, with `{}` for that array. It may use `names`.
        """
        lines, arrays = ["leaves, actions = work.leaves, work.actions"], []
        for at in range(len(self.passed_back)):
            lines += [
                f"key, tensor, address, array{at} = handed_out[{at}]",
                # A call such as `unsqueeze_` or `share_memory_` parts a tensor from its array.
                "if leaves[key] is not tensor or tensor.data_ptr() != address: return None",
                f"if tensor.shape != array{at}.shape or not tensor.is_contiguous(): return None",
            ]
            arrays.append(f"array{at}")
        arrays += [f"actions[{at}]" for at in range(len(self.action_keys))]
        lines.append(f"return [{', '.join(map(each.format, arrays))}]")
        return compiled("work, handed_out", lines, **names)

    def _device_actions(self, work: Input) -> list[Any]:
        """Return checked actions on the pool's device. Actions that came from there are not sent again."""
        given: list[Any] = [work.leaves.get(key) for key in self.action_keys]
        if all(torch.is_tensor(each) and each.device == self.device for each in given):
            return [
                each.detach().to(getattr(torch, array.dtype.name)).reshape(array.shape)
                for each, array in zip(given, work.actions, strict=True)
            ]
        return self.tensors(work.actions)


def as_tensors(arrays: Iterable[np.ndarray]) -> list[Any]:
    """Return tensors that share the memory of `arrays`. Object arrays stay as they are."""
    return [array if array.dtype.hasobject else from_numpy(array) for array in arrays]


def placed(leaves: Leaves, device: torch.device | str) -> Leaves:
    """Return arrays and tensors as tensors on `device`. Object arrays stay as they are."""
    return {
        key: leaf if leaf.dtype == object else torch.as_tensor(leaf, device=device)
        for key, leaf in leaves.items()
    }


def to_arrays(leaves: Leaves) -> Leaves:
    """Return leaves on the CPU, and as arrays where NumPy has their dtype, since those pickle far faster."""
    on_cpu = placed(leaves, "cpu").items()
    return {key: leaf.numpy() if leaf.dtype in NUMPY_DTYPES else leaf for key, leaf in on_cpu}


def pool_outputs(engine: Engine) -> Outputs:
    """Return the Outputs of a whole pool."""
    return Outputs(engine.layout, engine.table, engine.all_envs, engine.part(pool_link))
