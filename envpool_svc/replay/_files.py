"""Where a buffer's data lives: in memory, or in folders that several processes may share.

A folder is locked while in use. The kernel drops a lock when its process ends in any way, so any process
may delete a folder that is not locked.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import math
import mmap
import os
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from envpool_svc.common import size
from envpool_svc.errors import LimitError
from envpool_svc.protocol import machine

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add `path` to an `OSError` that has none, as those of `write` and `fsync` do not."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = str(path)
        raise


class Lock:
    """A lock on `file`, until `close` or garbage collection. Only an exclusive one is never waited for.

    `is_real` is false on a file system without locks.

    Raises:
        BlockingIOError: the lock is to be exclusive, and another is held.
        FileNotFoundError: the file is missing, or its previous holder has deleted it.
    """

    def __init__(self, file: Path, *, exclusive: bool = False, create: bool = False) -> None:
        # NFS gives an exclusive lock only on a file that is open for writing.
        flags = (os.O_RDWR if exclusive else os.O_RDONLY) | (os.O_CREAT if create else 0)
        self._descriptor = os.open(file, flags, 0o666)
        # This also runs on garbage collection, if Ctrl-C has cut `close` short.
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._owner = os.getpid()
        self.is_real = True
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
            if not os.path.samestat(os.fstat(self._descriptor), file.stat()):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(file))
        except OSError as error:
            self.is_real = False
            if error.errno not in _NO_LOCKS:
                self.close()
                raise

    def close(self) -> None:
        # A fork shares the lock: closing alone would leave it held, and the fork must not undo it.
        if self.is_real and os.getpid() == self._owner and self._close.alive:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self._close()


class Folders(NamedTuple):
    """One kind of folder, named `<prefix>-<16 hex digits>`. Its users lock the file `lock_name` in it.

    `needs_locks` keeps all of them on a file system without locks, where `clear` cannot tell who uses one.
    """

    prefix: str
    lock_name: str
    needs_locks: bool

    def matches(self, name: str) -> bool:
        return re.fullmatch(f"{self.prefix}-[0-9a-f]{{16}}", name) is not None

    def create(self, parent: Path, mode: int = 0o777) -> tuple[Path, Lock]:
        """Return a new folder in `parent`, and the lock that keeps it."""
        parent.mkdir(parents=True, exist_ok=True)
        while True:
            folder = parent / f"{self.prefix}-{secrets.token_hex(8)}"
            folder.mkdir(mode)
            # Another process may clear the folder before it is locked.
            with contextlib.suppress(FileNotFoundError):
                return folder, Lock(folder / self.lock_name, create=True)

    def clear(self, parent: Path, keep: Callable[[Path], bool] = lambda folder: False) -> None:
        """Delete the folders in `parent` that nobody uses, as far as this process is allowed to."""
        for folder in parent.glob(f"{self.prefix}-*"):
            if not self.matches(folder.name) or folder.is_symlink() or keep(folder):
                continue
            file = folder / self.lock_name
            with (
                contextlib.suppress(OSError),
                contextlib.closing(Lock(file, exclusive=True, create=True)) as lock,
            ):
                # The last user may have made the folder worth keeping just before it let go.
                if (lock.is_real or not self.needs_locks) and not keep(folder):
                    shutil.rmtree(folder)


LIVE_FOLDERS = Folders("live", "lock", needs_locks=True)


def require_memory(what: str, needed: int) -> None:
    remedy = "Lower the capacity, or keep the data on disk with `path=` (`mmap_path=` when loading)."
    machine.require_memory(what, needed, remedy)


def require_disk(what: str, needed: int, directory: Path) -> None:
    free = shutil.disk_usage(directory).free
    if needed > free:
        raise LimitError(
            f"{what} needs {size(needed)} of disk space in {str(directory)!r}, but {size(free)} is "
            "available. Store fewer rows, or use another disk."
        )


class Allocator:
    """Allocates arrays in memory, or as files in a new directory under `path` that lasts as long as it.

    A fork gets a copy of memory, but shares the files. So `stop[0]`, which it shares too, holds the index
    up to which rows have been written to them.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path is None else Path(path).expanduser().absolute()
        self.stop = np.zeros(1, np.int64)
        self._directory = None
        self._owner = os.getpid()
        if self.path is not None:
            self.stop = np.frombuffer(mmap.mmap(-1, self.stop.nbytes), np.int64)
            LIVE_FOLDERS.clear(self.path)
            self._directory, lock = LIVE_FOLDERS.create(self.path, 0o700)
            weakref.finalize(self, _remove, self._directory, self._owner)
            # Finalizers run in reverse order at exit, and NFS keeps a folder while a file in it is open.
            weakref.finalize(self, lock.close)

    @property
    def is_inherited(self) -> bool:
        """Whether the files are those of a process from which this one was forked."""
        return self.path is not None and self._owner != os.getpid()

    def require(self, what: str, needed: int) -> None:
        """Raise, with the amounts, unless `needed` more bytes fit."""
        if self._directory is None:
            require_memory(what, needed)
        else:
            require_disk(what, needed, self._directory.parent)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if self._directory is None or dtype.hasobject or not nbytes:
            return np.empty(shape, dtype)
        descriptor, filename = tempfile.mkstemp(suffix=".memmap", dir=self._directory)
        try:
            with naming(Path(filename)), open(descriptor, "r+b") as file:
                if hasattr(os, "posix_fallocate"):
                    # Writing to a hole in a mapped file on a full disk is a SIGBUS, so claim the blocks now.
                    os.posix_fallocate(descriptor, 0, nbytes)
                mapped = np.memmap(file, dtype, "r+", shape=shape)
        except OSError:
            os.unlink(filename)
            raise
        weakref.finalize(mapped.base, _remove, Path(filename), os.getpid())
        return np.asarray(mapped)

    def copy(self, array: np.ndarray, length: int) -> np.ndarray:
        """Return a new array of `length` rows that begins with those of `array`."""
        copied = self.empty((length, *array.shape[1:]), array.dtype)
        copied[: len(array)] = array
        return copied


def _remove(path: Path, owner: int) -> None:
    if os.getpid() != owner:
        return
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
