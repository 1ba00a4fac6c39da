"""Folders that several processes share: each is locked while in use, and any process may clear the rest.

The kernel drops a lock when its process ends in any way, so a folder without one is nobody's.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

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
    """A lock on `file`, until `release` or garbage collection. Only an exclusive one is never waited for.

    `is_real` is false on a file system without locks.

    Raises:
        BlockingIOError: the lock is to be exclusive, and another is held.
        FileNotFoundError: the file is missing, or its previous holder has deleted it.
    """

    def __init__(self, file: Path, *, exclusive: bool = False, create: bool = False) -> None:
        # NFS gives an exclusive lock only on a file that is open for writing.
        flags = (os.O_RDWR if exclusive else os.O_RDONLY) | (os.O_CREAT if create else 0)
        # A file object is closed when it is collected, even if Ctrl-C has cut `release` short.
        self._file = os.fdopen(os.open(file, flags, 0o666), "rb", buffering=0)
        self._owner = os.getpid()
        self.is_real = True
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
            if not os.path.samestat(os.fstat(self._file.fileno()), file.stat()):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(file))
        except OSError as error:
            self.is_real = False
            if error.errno not in _NO_LOCKS:
                self.release()
                raise

    def __enter__(self) -> Lock:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        # A fork shares the lock: closing alone would leave it held, and the fork must not undo it.
        if self.is_real and os.getpid() == self._owner and not self._file.closed:
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()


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
            with (
                contextlib.suppress(OSError),
                Lock(folder / self.lock_name, exclusive=True, create=True) as lock,
            ):
                # The last user may have made the folder worth keeping just before it let go.
                if (lock.is_real or not self.needs_locks) and not keep(folder):
                    shutil.rmtree(folder)
