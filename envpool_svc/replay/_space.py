"""Where a buffer's arrays live: in memory, or in memory-mapped files."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from envpool_svc.common import size
from envpool_svc.errors import LimitError
from envpool_svc.exchange.machine import available_memory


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
    """Allocates arrays in memory, or as files in a new directory under `path` that lasts as long as it."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._directory = None
        if path is not None:
            parent = Path(path).expanduser().absolute()
            parent.mkdir(parents=True, exist_ok=True)
            self._directory = Path(tempfile.mkdtemp(prefix="live-", dir=parent))
            weakref.finalize(self, _remove, self._directory, os.getpid())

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
        with open(descriptor, "r+b") as file:
            if hasattr(os, "posix_fallocate"):
                # Writing to a hole in a mapped file on a full disk is a SIGBUS, so claim the blocks now.
                os.posix_fallocate(descriptor, 0, nbytes)
            mapped = np.memmap(file, dtype, "r+", shape=shape)
        weakref.finalize(mapped.base, _remove, Path(filename), os.getpid())
        return np.asarray(mapped)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() != owner:
        return
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
