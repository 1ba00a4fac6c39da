"""The tables of the saved format, which docs/replay.md describes. They only grow.

The tables are the files of a memory-mapped TensorDict. They are written here with plain appends, since
their final lengths are not known, and read without `load_memmap`, which skips missing files and
follows metadata to pickles.
"""

from __future__ import annotations

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from envpool_svc.replay import _values
from envpool_svc.replay._files import naming
from envpool_svc.replay._layout import Key, Layout, Leaf, Rows, same

CHUNK_BYTES = 8 * 2**20

Lengths = dict[str, int]
"""The number of valid rows in each table. Whatever a file holds beyond that is unfinished."""

_INT64, _BYTE = np.dtype(np.int64), np.dtype(np.uint8)


def chunk_rows(layout: Layout) -> int:
    return max(CHUNK_BYTES // sum(leaf.nbytes for leaf in layout.leaves.values()), 1)


def _tables(
    layout: Layout | None, prioritized: bool
) -> tuple[dict[Key, str], dict[str, tuple[np.dtype, tuple]]]:
    """Return the table of each key that has one, and the dtype and row shape of every table."""
    names: dict[Key, str] = {}
    tables: dict[str, tuple[np.dtype, tuple]] = {"previous": (_INT64, ())}
    if prioritized:
        tables["mass"] = (np.dtype(np.float64), ())
    if layout is None:
        return names, tables
    for number, (key, leaf) in enumerate(layout.leaves.items()):
        if key in layout.pairs.values():
            continue
        table = names[key] = f"{number}-{re.sub(r'[^A-Za-z0-9_]', '-', '-'.join(key))[:100]}"
        tables[table] = (leaf.stored, leaf.shape)
        if leaf.dtype is None:
            tables[table] = (_INT64, (*leaf.shape, 2))
            tables[f"{table}.json"] = (_BYTE, ())
        if key in layout.pairs:
            tables[f"{table}.at"] = (_INT64, (2,))
    return names, tables


def replace_json(path: Path, content: Any, scratch: Path, durable: bool) -> None:
    """Replace `path` in one step, by way of the directory `scratch`, to which no other process writes."""
    temporary = scratch / f"{path.name}.partial"
    with naming(path):
        temporary.write_text(json.dumps(content, indent=1) + "\n")
    if durable:
        sync(temporary)
    os.replace(temporary, path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Tables:
    """One directory of tables. It keeps no count itself, so an interrupted append can be made again."""

    def __init__(self, directory: Path, layout: Layout | None, prioritized: bool) -> None:
        self.directory = directory
        self.layout = layout
        self.prioritized = prioritized
        self._names, self._tables = _tables(layout, prioritized)

    def begin(self) -> Lengths:
        """Create the files, and return the lengths of empty tables."""
        for table in self._tables:
            self._file(table).touch()
        return dict.fromkeys(self._tables, 0)

    def append(
        self, lengths: Lengths, rows: Rows, previous: np.ndarray, masses: np.ndarray | None = None
    ) -> Lengths:
        """Write encoded rows after `lengths`, and return the new lengths. `previous` counts from row 0."""
        assert self.layout is not None
        start, lengths = lengths["previous"], dict(lengths)
        for key in self.layout.singles:
            self._put(lengths, self._names[key], rows[key])
        for key, twin in self.layout.pairs.items():
            self._put_pair(lengths, key, rows[key], rows[twin], previous, start)
        self._put(lengths, "previous", previous)
        if masses is not None:
            self._put(lengths, "mass", masses)
        return lengths

    def _put_pair(
        self,
        lengths: Lengths,
        key: Key,
        roots: np.ndarray,
        nexts: np.ndarray,
        previous: np.ndarray,
        start: int,
    ) -> None:
        table = self._names[key]
        at = np.full((len(roots), 2), -1)
        at[:, 1] = lengths[table] + np.arange(len(roots))
        (new,) = (previous >= start).nonzero()
        new = new[same(nexts, previous[new] - start, roots, new)]
        at[new, 0] = at[previous[new] - start, 1]
        (old,) = ((previous >= 0) & (previous < start)).nonzero()
        if len(old):
            held = self._get(lengths, f"{table}.at", previous[old])[:, 1]
            equal = same(self._get(lengths, table, held), np.arange(len(old)), roots, old)
            at[old[equal], 0] = held[equal]
        self._put(lengths, table, nexts)
        (alone,) = (at[:, 0] < 0).nonzero()
        at[alone, 0] = lengths[table] + np.arange(len(alone))
        self._put(lengths, table, roots[alone])
        self._put(lengths, f"{table}.at", at)

    def _put(self, lengths: Lengths, table: str, array: np.ndarray) -> None:
        if array.dtype == object:
            sizes = np.array([len(text) for text in array.flat], np.int64)
            ends = lengths[f"{table}.json"] + sizes.cumsum()
            self._put(lengths, f"{table}.json", np.frombuffer(b"".join(array.flat), _BYTE))
            array = np.stack((ends - sizes, ends), axis=1).reshape(*array.shape, 2)
        with naming(self._file(table)), open(self._file(table), "r+b") as file:
            file.seek(lengths[table] * self._row_bytes(table))
            file.write(np.ascontiguousarray(array).reshape(-1).view(_BYTE).data)
        lengths[table] += len(array)

    def _map(self, lengths: Lengths, table: str) -> np.ndarray:
        dtype, shape = self._tables[table]
        if not lengths[table] * self._row_bytes(table):
            return np.empty((lengths[table], *shape), dtype)
        return np.asarray(np.memmap(self._file(table), dtype, "r", shape=(lengths[table], *shape)))

    def _get(self, lengths: Lengths, table: str, rows: np.ndarray) -> np.ndarray:
        if len(rows) and rows.min() < 0:
            raise ValueError(f"a reference into the table {table!r} is negative")
        array = self._map(lengths, table).take(rows, axis=0)
        if f"{table}.json" not in self._tables:
            return array
        text = self._map(lengths, f"{table}.json")
        texts = [text[begin:end].tobytes() for begin, end in array.reshape(-1, 2).tolist()]
        return np.fromiter(texts, object, len(texts)).reshape(array.shape[:-1])

    def read(self, lengths: Lengths, numbers: np.ndarray) -> Rows:
        """Return the decoded rows with these numbers."""
        assert self.layout is not None
        rows = {key: self._get(lengths, self._names[key], numbers) for key in self.layout.singles}
        for key, twin in self.layout.pairs.items():
            at = self._get(lengths, f"{self._names[key]}.at", numbers)
            rows[key], rows[twin] = (self._get(lengths, self._names[key], column) for column in at.T)
        for array in rows.values():
            if array.dtype == object:
                for position, text in np.ndenumerate(array):
                    array[position] = _values.decode(text)
        return rows

    def whole(self, lengths: Lengths, table: str) -> np.ndarray:
        return np.array(self._map(lengths, table))

    def commit(self, lengths: Lengths, *, durable: bool = False) -> None:
        """Make `lengths` the ones that readers see, in one step. `durable` also outlasts a power cut."""
        meta: dict[str, Any] = {"shape": [], "device": "cpu", "_type": "<class 'tensordict._td.TensorDict'>"}
        true_dtypes = self._true_dtypes()
        for table, (dtype, shape) in self._tables.items():
            meta[table] = {
                "device": "cpu",
                "shape": [lengths[table], *shape],
                "dtype": str(true_dtypes.get(table) or f"torch.{dtype}"),
                "is_nested": False,
            }
            if durable:
                sync(self._file(table))
        replace_json(self.directory / "meta.json", meta, self.directory, durable)
        if durable:
            sync(self.directory)

    def _true_dtypes(self) -> dict[str, Any]:
        leaves: dict[Key, Leaf] = self.layout.leaves if self.layout else {}
        return {table: leaves[key].dtype for key, table in self._names.items()}

    def committed(self) -> Lengths:
        """Return the committed lengths, having checked that the files hold that much."""
        meta = json.loads((self.directory / "meta.json").read_bytes())
        lengths = {table: meta[table]["shape"][0] for table in self._tables}
        for table, length in lengths.items():
            needed, found = length * self._row_bytes(table), self._file(table).stat().st_size
            if found < needed:
                raise ValueError(f"{self._file(table).name} has {found:,} of its {needed:,} bytes")
        return lengths

    def _file(self, table: str) -> Path:
        return self.directory / f"{table}.memmap"

    def _row_bytes(self, table: str) -> int:
        dtype, shape = self._tables[table]
        return math.prod(shape) * dtype.itemsize
