"""Where a buffer's arrays live: in memory, or in memory-mapped files."""

from __future__ import annotations

import math
import mmap
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from envpool_svc.common import size
from envpool_svc.errors import LimitError
from envpool_svc.protocol.machine import available_memory
from envpool_svc.replay._files import Folders, naming

_LIVE = Folders("live", "lock", needs_locks=True)


def require_memory(needed: int, what: str) -> None:
    available = available_memory()
    if needed > available:
        raise LimitError(
            f"{what} needs {size(needed)} of memory, and {size(available)} is available. "
            "Lower the capacity, or keep the data on disk with `path=` (`mmap_path=` when loading)."
        )


def require_disk(needed: int, what: str, directory: Path) -> None:
    free = shutil.disk_usage(directory).free
    if needed > free:
        raise LimitError(
            f"{what} needs {size(needed)} of disk space in {str(directory)!r}, and {size(free)} is "
            "available. Store fewer rows, or use another disk."
        )


class Space:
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
            clear_abandoned(self.path)
            self._directory, lock = _LIVE.create(self.path, 0o700)
            weakref.finalize(self, _remove, self._directory, self._owner)
            # Finalizers run in reverse order at exit, and NFS keeps a folder while a file in it is open.
            weakref.finalize(self, lock.release)

    @property
    def is_inherited(self) -> bool:
        """Whether the files are those of a process from which this one was forked."""
        return self.path is not None and self._owner != os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrays are pickled by value, so a copy lives in memory and never writes to these files.
        return Space, ()

    def require(self, needed: int, what: str) -> None:
        """Raise, with the amounts, unless `needed` more bytes fit."""
        if self._directory is None:
            require_memory(needed, what)
        else:
            require_disk(needed, what, self._directory.parent)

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

    def copy(self, array: np.ndarray) -> np.ndarray:
        copied = self.empty(array.shape, array.dtype)
        copied[...] = array
        return copied


def clear_abandoned(path: Path) -> None:
    """Delete the files under `path` of buffers whose processes were killed."""
    _LIVE.clear(path)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() != owner:
        return
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
