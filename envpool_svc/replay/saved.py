"""Writes and reads the saved format, which docs/replay-format.md describes. Nothing here is public.

The tables are the files of a memory-mapped TensorDict, and only grow. They are written with plain appends,
since their final lengths are not known, and read without `load_memmap`, which skips missing files and
follows metadata to pickles.

The manifest names the one folder of tables that is the save. A writer fills a folder of its own and then
replaces the manifest in one step. Writers and readers lock the folder that they use, and a folder is deleted
only once it is neither locked nor named.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import json
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDictBase

from envpool_svc.common import plain
from envpool_svc.errors import LimitError, PoolStateError
from envpool_svc.replay._files import Folders, Lock, naming
from envpool_svc.replay._links import NO_TAILS, Rewrites, link
from envpool_svc.replay._rows import Key, NewRows, RowFormat, Rows, check_batch, decode, encode

VERSION = 1
MANIFEST = "envpool-replay.json"
CHUNK_BYTES = 8 * 2**20

_INT64, _BYTE = np.dtype(np.int64), np.dtype(np.uint8)
_RUN_LOCK = "envpool-run.lock"
_TABLES = Folders("tables", "previous.memmap", needs_locks=False)
_SECONDS_BETWEEN_COMMITS = 1.0
_MAX_PENDING_BATCHES = 512


def chunks(count: int, row_format: RowFormat) -> list[np.ndarray]:
    """Split the numbers of `count` rows into parts of about `CHUNK_BYTES`."""
    step = max(CHUNK_BYTES // sum(leaf.nbytes for leaf in row_format.leaves.values()), 1)
    return [np.arange(start, min(start + step, count)) for start in range(0, count, step)]


def _replace_json(path: Path, content: Any, scratch: Path, durable: bool) -> None:
    """Replace `path` in one step, by way of the directory `scratch`, to which no other process writes."""
    temporary = scratch / f"{path.name}.partial"
    with naming(path):
        temporary.write_text(json.dumps(content, indent=1) + "\n")
    if durable:
        _sync(temporary)
    os.replace(temporary, path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Tables:
    """One directory of tables. An append returns new Tables, so an interrupted one can be made again.

    Attributes:
        lengths: the number of valid rows in each table. Whatever a file holds beyond that is unfinished.
    """

    def __init__(self, directory: Path, row_format: RowFormat | None, prioritized: bool) -> None:
        self.directory = directory
        self.row_format = row_format
        self.prioritized = prioritized
        self._names: dict[Key, str] = {}
        # The dtype and the row shape of each table.
        self._tables: dict[str, tuple[np.dtype, tuple[int, ...]]] = {"previous": (_INT64, ())}
        if prioritized:
            self._tables["mass"] = (np.dtype(np.float64), ())
        self.lengths: dict[str, int] = collections.Counter()
        if row_format is None:
            return
        for number, (key, leaf) in enumerate(row_format.leaves.items()):
            if key in row_format.pairs.values():
                continue
            table = self._names[key] = f"{number}-{re.sub(r'[^A-Za-z0-9_]', '-', '-'.join(key))[:100]}"
            if leaf.dtype is None:
                self._tables[table] = (_INT64, (*leaf.shape, 2))
                self._tables[f"{table}.json"] = (_BYTE, ())
            else:
                self._tables[table] = (leaf.stored, leaf.shape)
            if key in row_format.pairs:
                self._tables[f"{table}.at"] = (_INT64, (2,))

    def appended(self, rows: Rows, previous: np.ndarray, masses: np.ndarray | None = None) -> Tables:
        """Write encoded rows, and return the tables that have them. `previous` counts from row 0."""
        assert self.row_format is not None
        longer = copy.copy(self)
        longer.lengths = self.lengths.copy()
        for key in self.row_format.singles:
            longer._put(self._names[key], rows[key])
        for key in self.row_format.pairs:
            longer._put_pair(key, self.new_rows(rows), previous)
        longer._put("previous", previous)
        if masses is not None:
            longer._put("mass", masses)
        return longer

    def _put_pair(self, key: Key, new: NewRows, previous: np.ndarray) -> None:
        table, start, rows = self._names[key], new.start, new.rows
        roots, nexts = rows[key], rows[("next", *key)]
        at = np.full((len(roots), 2), -1)
        at[:, 1] = self.lengths[table] + np.arange(len(roots))
        (later,) = (previous >= 0).nonzero()
        later = later[new.repeats(key, later, previous[later])]
        fresh, old = later[previous[later] >= start], later[previous[later] < start]
        at[fresh, 0] = at[previous[fresh] - start, 1]
        at[old, 0] = self._get(f"{table}.at", previous[old])[:, 1]
        self._put(table, nexts)
        (alone,) = (at[:, 0] < 0).nonzero()
        at[alone, 0] = self.lengths[table] + np.arange(len(alone))
        self._put(table, roots[alone])
        self._put(f"{table}.at", at)

    def _put(self, table: str, array: np.ndarray) -> None:
        if array.dtype == object:
            sizes = np.array([len(text) for text in array.flat], np.int64)
            ends = self.lengths[f"{table}.json"] + sizes.cumsum()
            self._put(f"{table}.json", np.frombuffer(b"".join(array.flat), _BYTE))
            array = np.stack((ends - sizes, ends), axis=1).reshape(*array.shape, 2)
        with naming(self._file(table)), open(self._file(table), "r+b") as file:
            file.seek(self.lengths[table] * self._row_bytes(table))
            file.write(np.ascontiguousarray(array).reshape(-1).view(_BYTE).data)
        self.lengths[table] += len(array)

    def mapped(self, table: str) -> np.ndarray:
        """Return the valid rows of one table, which are read only when they are used."""
        dtype, shape = self._tables[table]
        if not self.lengths[table] * self._row_bytes(table):
            return np.empty((self.lengths[table], *shape), dtype)
        return np.asarray(np.memmap(self._file(table), dtype, "r", shape=(self.lengths[table], *shape)))

    def _get(self, table: str, rows: np.ndarray) -> np.ndarray:
        if len(rows) and rows.min() < 0:
            raise ValueError(f"a reference into the table {table!r} is negative")
        array = self.mapped(table).take(rows, axis=0)
        if f"{table}.json" not in self._tables:
            return array
        text = self.mapped(f"{table}.json")
        texts = [text[begin:end].tobytes() for begin, end in array.reshape(-1, 2).tolist()]
        return np.fromiter(texts, object, len(texts)).reshape(array.shape[:-1])

    def new_rows(self, rows: Rows) -> NewRows:
        """Return encoded rows as those that come after the rows of these tables."""
        assert self.row_format is not None
        return NewRows(self.row_format, rows, self.lengths["previous"], self._stored_nexts)

    def _stored_nexts(self, key: Key, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._column(("next", *key), indices), np.arange(len(indices))

    def _column(self, key: Key, numbers: np.ndarray) -> np.ndarray:
        table = self._names.get(key) or self._names[key[1:]]
        if f"{table}.at" in self._tables:
            numbers = self._get(f"{table}.at", numbers)[:, int(key not in self._names)]
        return self._get(table, numbers)

    def read(self, numbers: np.ndarray) -> Rows:
        """Return the decoded rows with these numbers."""
        assert self.row_format is not None
        rows = {key: self._column(key, numbers) for key in self.row_format.leaves}
        for array in rows.values():
            if array.dtype == object:
                for position, text in np.ndenumerate(array):
                    array[position] = decode(text)
        return rows

    def commit(self, *, durable: bool = False) -> None:
        """Make `lengths` the ones that readers see, in one step. `durable` also outlasts a power cut."""
        meta: dict[str, Any] = {"shape": [], "device": "cpu", "_type": "<class 'tensordict._td.TensorDict'>"}
        true_dtypes = {
            table: self.row_format.leaves[key].dtype for key, table in self._names.items() if self.row_format
        }
        for table, (dtype, shape) in self._tables.items():
            meta[table] = {
                "device": "cpu",
                "shape": [self.lengths[table], *shape],
                "dtype": str(true_dtypes.get(table) or f"torch.{dtype}"),
                "is_nested": False,
            }
            if durable:
                _sync(self._file(table))
        _replace_json(self.directory / "meta.json", meta, self.directory, durable)
        if durable:
            _sync(self.directory)

    def read_lengths(self) -> None:
        """Take on the committed lengths, and check that the files hold that much."""
        meta = json.loads((self.directory / "meta.json").read_bytes())
        for table in self._tables:
            self.lengths[table] = meta[table]["shape"][0]
            needed, found = self.lengths[table] * self._row_bytes(table), self._file(table).stat().st_size
            if found < needed:
                raise ValueError(f"{self._file(table).name} has {found:,} of its {needed:,} bytes")

    def _file(self, table: str) -> Path:
        return self.directory / f"{table}.memmap"

    def _row_bytes(self, table: str) -> int:
        dtype, shape = self._tables[table]
        return math.prod(shape) * dtype.itemsize


@contextlib.contextmanager
def new_tables(path: Path, row_format: RowFormat | None, prioritized: bool = False) -> Iterator[Tables]:
    """Give empty tables under `path`. At the end, they or those that they have replaced are deleted."""
    # What a killed save has left may take the room that this one needs.
    _TABLES.clear(path, keep=_may_be_published)
    folder, lock = _TABLES.create(path)
    try:
        tables = Tables(folder, row_format, prioritized)
        for table in tables._tables:
            tables._file(table).touch()
        yield tables
    finally:
        lock.close()
        _TABLES.clear(path, keep=_may_be_published)


def publish(tables: Tables, state: dict[str, Any]) -> None:
    """Point the manifest at these committed tables in one step."""
    path = tables.directory.parent
    manifest = {
        "version": VERSION,
        "tables": tables.directory.name,
        "layout": tables.row_format and tables.row_format.to_json(),
        "prioritized": tables.prioritized,
        "state": state,
    }
    _replace_json(path / MANIFEST, manifest, tables.directory, durable=True)
    _sync(path)


def require_no_run(path: Path) -> None:
    """Raise `FileExistsError` if a run is being written to `path`."""
    # The file is missing unless a run is under way or was killed.
    with contextlib.suppress(FileNotFoundError), contextlib.closing(_only_writer(path, create=False)):
        (path / _RUN_LOCK).unlink()


def _only_writer(path: Path, create: bool) -> Lock:
    try:
        return Lock(path / _RUN_LOCK, exclusive=True, create=create)
    except BlockingIOError:
        raise FileExistsError(
            f"{str(path)!r} already holds a run, which is still being written. Choose another directory."
        ) from None


def remove(path: Path) -> None:
    """Delete what is saved in `path`. Other files there are the user's, and stay."""
    (path / MANIFEST).unlink()
    _TABLES.clear(path, keep=_may_be_published)


def _may_be_published(folder: Path) -> bool:
    try:
        return bool(json.loads(folder.with_name(MANIFEST).read_bytes())["tables"] == folder.name)
    except FileNotFoundError:
        return False
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return True


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever goes wrong in interpreting the files under `path` as damage to them."""
    try:
        yield
    except LimitError:
        raise
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError, FileNotFoundError) as error:
        raise ValueError(
            f"The replay buffer in {str(path)!r} is truncated or damaged "
            f"({type(error).__name__}: {plain(str(error))}). Copy or save it again."
        ) from error


@contextlib.contextmanager
def open_saved(path: Path) -> Iterator[tuple[Tables, dict[str, Any]]]:
    """Give the tables under `path`, and their state. No later save deletes the tables meanwhile."""
    while True:
        manifest = _read(path)
        folder = path / manifest["tables"]
        with reading(path):
            try:
                lock = Lock(folder / _TABLES.lock_name)
            except FileNotFoundError:
                if _may_be_published(folder):
                    raise
                continue
        try:
            # Tables that were replaced before the lock was taken may be half deleted.
            if not _may_be_published(folder):
                continue
            with reading(path):
                row_format = None if manifest["layout"] is None else RowFormat.from_json(manifest["layout"])
                tables, state = Tables(folder, row_format, manifest["prioritized"]), dict(manifest["state"])
                tables.read_lengths()
            yield tables, state
            return
        finally:
            lock.close()
            if not _may_be_published(folder):
                # The save that replaced these tables had to leave them to this reader.
                _TABLES.clear(path, keep=_may_be_published)


def _read(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).is_file():
        raise FileNotFoundError(
            f"There is no saved replay buffer in {str(path)!r}: it has no {MANIFEST}. "
            "Give a directory written by ReplayBuffer.save or `envpool-run --out`."
        )
    with reading(path):
        manifest: dict[str, Any] = json.loads((path / MANIFEST).read_bytes())
        if manifest["version"] <= VERSION:
            if not _TABLES.matches(manifest["tables"]):
                raise ValueError(f"{manifest['tables']!r} is not the name of a directory of tables")
            return manifest
    raise ValueError(
        f"The replay buffer in {str(path)!r} has format version {manifest['version']}, which is newer "
        f"than the version {VERSION} that this release reads. Upgrade envpool-svc."
    )


class _Progress(NamedTuple):
    """All that a flush changes. It is replaced whole, so Ctrl-C finds it either before or after."""

    tables: Tables
    tails: np.ndarray
    pending: list[Rows]


class RunWriter:
    """A context manager that appends transitions to `path`, holding at most about 8 MiB of them.

    From the end of the constructor on, the directory can always be loaded. After `close`, it has every
    append that returned, and all or none of one that was interrupted. If the process is killed, it
    lacks about the last second of appends.

    Raises:
        FileExistsError: `path` already holds a run or a saved buffer, or is a file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.path.mkdir(parents=True, exist_ok=True)
        self._closed = False
        self._pending_bytes = 0
        self._committed_at = time.monotonic()
        with contextlib.ExitStack() as stack:
            # Another run or a save in this directory would lose the later rows of this run.
            stack.callback(_only_writer(self.path, create=True).close)
            stack.callback((self.path / _RUN_LOCK).unlink, missing_ok=True)
            if (self.path / MANIFEST).exists():
                raise FileExistsError(
                    f"{str(self.path)!r} already holds a run. Choose another directory, or delete that one."
                )
            self._progress = self._begin(None)
            self._release = stack.pop_all().close

    def __enter__(self) -> RunWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def rows(self) -> int:
        """The number of transitions on disk: after `close`, all but the lost and the skipped ones."""
        return self._progress.tables.lengths["previous"]

    def append(self, transitions: TensorDictBase) -> None:
        """Add transitions `[n]` or `[N, T]`. It raises as `ReplayBuffer.extend` and `save` do."""
        if self._closed:
            raise PoolStateError(f"The run in {str(self.path)!r} is closed.")
        check_batch(transitions)
        if not transitions.batch_size.numel():
            return
        row_format = self._progress.tables.row_format or RowFormat.of(transitions)
        rows = {key: array.copy() for key, array in encode(row_format.flatten(transitions)).items()}
        if self._progress.tables.row_format is None:
            self._progress = self._begin(row_format)
        self._progress.pending.append(rows)
        for array in rows.values():
            self._pending_bytes += sum(map(len, array.flat)) if array.dtype == object else array.nbytes
        if (
            self._pending_bytes >= CHUNK_BYTES
            or len(self._progress.pending) >= _MAX_PENDING_BATCHES
            or time.monotonic() - self._committed_at >= _SECONDS_BETWEEN_COMMITS
        ):
            self._flush()

    def close(self) -> None:
        """Write what is pending. Ctrl-C meanwhile is raised once that is done. It can be repeated."""
        try:
            self._closed = True
            self._flush()
        except KeyboardInterrupt:
            self.close()
            raise
        finally:
            self._release()

    def _begin(self, row_format: RowFormat | None) -> _Progress:
        # Once published, the tables need no lock, since no save replaces a run that is under way.
        with new_tables(self.path, row_format) as tables:
            tables.commit(durable=True)
            publish(tables, {})
        return _Progress(tables, NO_TAILS, [])

    def _flush(self) -> None:
        tables, tails, pending = self._progress
        if pending:
            rows = {key: np.concatenate([batch[key] for batch in pending]) for key in pending[0]}
            previous, tails, *_ = link(tables.new_rows(rows), tails, Rewrites())
            tables = tables.appended(rows, previous)
            self._progress = _Progress(tables, tails, [])
        # Tables with no format never change, and an interrupted first append may have replaced them.
        if tables.row_format is not None:
            tables.commit()
        self._pending_bytes = 0
        self._committed_at = time.monotonic()
