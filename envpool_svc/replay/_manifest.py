"""The manifest, which names the one folder of tables that is the save, while others write and read.

A writer fills a folder of its own and then replaces the manifest in one step. Writers and readers lock
the folder that they use, and a folder is deleted only once it is neither locked nor named.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envpool_svc.common import plain
from envpool_svc.errors import LimitError
from envpool_svc.replay._files import Folders, Lock
from envpool_svc.replay._format import Lengths, Tables, replace_json, sync
from envpool_svc.replay._layout import Layout

VERSION = 1
MANIFEST = "envpool-replay.json"

_RUN_LOCK = "envpool-run.lock"
_TABLES = Folders("tables", "previous.memmap", needs_locks=False)


@contextlib.contextmanager
def new_tables(path: Path, layout: Layout | None, prioritized: bool = False) -> Iterator[Tables]:
    """Give empty tables under `path`. At the end, they or those that they have replaced are deleted."""
    # What a killed save has left may take the room that this one needs.
    _clear(path)
    folder, lock = _TABLES.create(path)
    try:
        yield Tables(folder, layout, prioritized)
    finally:
        lock.release()
        _clear(path)


def publish(tables: Tables, state: dict[str, Any]) -> None:
    """Point the manifest at these committed tables in one step."""
    path = tables.directory.parent
    manifest = {
        "version": VERSION,
        "tables": tables.directory.name,
        "layout": tables.layout and tables.layout.to_json(),
        "prioritized": tables.prioritized,
        "state": state,
    }
    replace_json(path / MANIFEST, manifest, tables.directory, durable=True)
    sync(path)


@contextlib.contextmanager
def running(path: Path) -> Iterator[None]:
    """Keep `path` for one run, whose later rows another run or a save there would lose.

    Raises:
        FileExistsError: something is saved there, or another run is being written.
    """
    with _only_writer(path, create=True):
        try:
            if (path / MANIFEST).exists():
                raise FileExistsError(
                    f"{str(path)!r} already holds a run. Choose another directory, or delete that one."
                )
            yield
        finally:
            (path / _RUN_LOCK).unlink(missing_ok=True)


def require_no_run(path: Path) -> None:
    """Raise `FileExistsError` if a run is being written to `path`."""
    # The file is missing unless a run is under way or was killed.
    with contextlib.suppress(FileNotFoundError), _only_writer(path, create=False):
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
    _clear(path)


def _clear(path: Path) -> None:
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
def open_saved(path: Path) -> Iterator[tuple[Tables, Lengths, dict[str, Any]]]:
    """Give the tables under `path`, their lengths and their state. No later save deletes them meanwhile."""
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
        # Tables that were replaced before the lock was taken may be half deleted.
        if _may_be_published(folder):
            break
        lock.release()
        _clear(path)
    try:
        with reading(path):
            layout = None if manifest["layout"] is None else Layout.from_json(manifest["layout"])
            tables = Tables(folder, layout, manifest["prioritized"])
            lengths, state = tables.committed(), dict(manifest["state"])
        yield tables, lengths, state
    finally:
        lock.release()
        if not _may_be_published(folder):
            # The save that replaced these tables had to leave them to this reader.
            _clear(path)


def _read(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).is_file():
        raise FileNotFoundError(
            f"There is no saved replay buffer in {str(path)!r}: it has no {MANIFEST}. "
            "Give a directory written by ReplayBuffer.save or `envpool-run --out`."
        )
    with reading(path):
        manifest: dict[str, Any] = json.loads((path / MANIFEST).read_bytes())
        newer = manifest["version"] > VERSION
    if newer:
        raise ValueError(
            f"The replay buffer in {str(path)!r} has format version {manifest['version']}, which is newer "
            f"than the version {VERSION} that this release reads. Upgrade envpool-svc."
        )
    with reading(path):
        if not _TABLES.matches(manifest["tables"]):
            raise ValueError(f"{manifest['tables']!r} is not the name of a directory of tables")
    return manifest
