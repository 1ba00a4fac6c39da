"""Storage by row for leaves that the caller chooses, whose keys, dtypes and devices no schema fixes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from envpool_svc.engine.inputs import bad_input
from envpool_svc.pool.tensors import _device
from envpool_svc.pool.tensors._memory import NUMPY_DTYPES
from envpool_svc.pool.tensors._tensordicts import FlatKey, Leaves, own_objects, path
from envpool_svc.protocol import Rows, name
from envpool_svc.specs.internal import value_text

Index = tuple[Any, ...]


class LeafStore:
    """Columns with the leading dimensions `shape`. Each starts as zeros when its key is first written.

    On the CPU they are NumPy arrays, whose indexing costs a fraction of torch's. A key whose first
    value fits its array in `homes` gets that as its column.
    """

    def __init__(self, shape: tuple[int, ...], homes: Mapping[FlatKey, np.ndarray] = {}) -> None:
        self.columns: dict[FlatKey, Any] = {}
        self._shape, self._homes = shape, homes
        self._usual: list[np.ndarray] = []  # The columns of `write_usual`, if they are plain arrays.

    def write(self, index: Index, leaves: Leaves) -> None:
        """Store copies of arrays or tensors, whose first dimension is the rows of `index`.

        Raises:
            SpecError: a value's shape or dtype differs from what its key had before.
        """
        for key, value in leaves.items():
            if type(value) is not np.ndarray:
                is_native = value.dtype in NUMPY_DTYPES and not _device.is_accelerator(value.device)
                value = value.numpy(force=True) if is_native else value.detach()
            elif value.dtype.hasobject:
                value = own_objects(value)
            column: Any = self.columns.get(key)
            if column is None:
                home = self._homes.get(key)
                is_home = home is not None and (home.dtype, home.shape[2:]) == (value.dtype, value.shape[1:])
                column = self.columns[key] = home if is_home else _blank(self._shape, value)
            if column.dtype != value.dtype or column.shape[len(self._shape) :] != value.shape[1:]:
                expected = f"{column.dtype} {[len(value), *column.shape[len(self._shape) :]]}, as before"
                if column.shape[len(self._shape) :] != value.shape[1:]:
                    expected += ". Values whose length varies, such as token ids, need NonTensorStack(*rows)"
                raise bad_input(name(path(key)), expected, value_text(value))
            if type(column) is np.ndarray:
                column[index] = value
            else:
                _device.indexable(column)[_beside(column, index)] = _device.indexable(value)

    def write_usual(self, index: Index, keys: Sequence[FlatKey], values: Sequence[Any]) -> None:
        """Do `write` faster, for keys and values that have the same dtypes and row shapes at every call."""
        if self._usual:
            for column, value in zip(self._usual, values):  # noqa: B905
                column[index] = value
            return
        self.write(index, dict(zip(keys, values, strict=True)))
        if all(type(value) is np.ndarray and not value.dtype.hasobject for value in values):
            self._usual = [self.columns[key] for key in keys]

    def grow(self, rows: int) -> None:
        """Extend the first dimension to `rows`."""
        kept, self._shape = self._shape[0], (rows, *self._shape[1:])
        for key, column in self.columns.items():
            self.columns[key] = _blank((rows,), column)
            self.columns[key][:kept] = column

    def clear(self, key: FlatKey, index: Index) -> None:
        """Put some rows of a column back to zeros."""
        column = _device.indexable(self.columns[key])
        if type(column) is np.ndarray:
            column[index] = None if column.dtype == object else 0
        else:
            # torch would wait for the device while it sent a plain 0 there.
            column[_beside(column, index)] = column.new_zeros(())

    def read(self, index: Index, keys: Iterable[FlatKey]) -> Leaves:
        """Return copies of some rows. `index` must hold an array."""
        leaves = {}
        for key in keys:
            column = self.columns[key]
            if type(column) is not np.ndarray:
                leaves[key] = _device.indexable(column)[_beside(column, index)].view(column.dtype)
            else:
                rows = column.take(index[0], 0) if len(index) == 1 else column[index]
                leaves[key] = own_objects(rows) if column.dtype.hasobject else torch.from_numpy(rows)
        return leaves


class RowStore:
    """Leaves with one row per env. Only rows that have been put may be read, unless it is `sparse`."""

    def __init__(self, num_envs: int, sparse: bool = False) -> None:
        self._sparse = sparse
        self._num_envs = num_envs
        self.forget()

    def forget(self) -> None:
        """Drop every row, and with them the keys' shapes and dtypes."""
        self._store = LeafStore((self._num_envs,))
        self.keys = self._store.columns.keys()
        self._present: dict[FlatKey, np.ndarray] = {}  # Only for keys that some write lacked.

    def grow(self, rows: int) -> None:
        """Make room for `rows` rows. The new ones have not been put."""
        added, self._num_envs = rows - self._num_envs, rows
        self._store.grow(rows)
        self._present = {key: np.pad(present, (0, added)) for key, present in self._present.items()}

    def drop(self, rows: Rows) -> None:
        """Drop some rows, or all."""
        if rows is None:
            self.forget()
        else:
            self.put(rows, {})

    def put(self, rows: np.ndarray, leaves: Leaves) -> None:
        """Replace some rows."""
        store = self._store
        if (store.columns or self._sparse) and store.columns.keys() != leaves.keys():
            for key in store.columns.keys() ^ leaves.keys():
                self._present.setdefault(key, np.full(self._num_envs, key in store.columns))
        store.write((rows,), leaves)
        for key, present in self._present.items():
            present[rows] = key in leaves
            if key not in leaves and key in store.columns:
                store.clear(key, (rows,))

    def get(self, rows: np.ndarray) -> Leaves:
        """Return some rows. A key that only some of them had is zero in the others."""
        present = self._present
        keys = [key for key in self._store.columns if key not in present or present[key][rows].any()]
        return self._store.read((rows,), keys)


def _blank(lead: tuple[int, ...], like: Any) -> Any:
    shape = (*lead, *like.shape[1:])
    if type(like) is not np.ndarray:
        # A tensor that is made in inference mode cannot be written to outside it.
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=like.dtype, device=like.device)
    return np.empty(shape, object) if like.dtype.hasobject else np.zeros(shape, like.dtype)


def _beside(column: torch.Tensor, index: Index) -> Index:
    """Return `index` with its arrays on the column's device. torch would wait for the device to move them."""
    return tuple(
        _device.index_on(column.device, each) if type(each) is np.ndarray else each for each in index
    )
