"""The name under which a worker opens a file that it has not inherited."""

from __future__ import annotations

import os
from typing import Any, NamedTuple


class Address(NamedTuple):
    """How another process of this user finds a block."""

    path: str
    inode: int

    @classmethod
    def of_descriptor(cls, pid: int, fd: int, inode: int) -> Address:
        """Return the address of a file that a process has open. This needs Linux."""
        return cls(f"/proc/{pid}/fd/{fd}", inode)

    def open(self) -> Any:
        """Return the block as a file.

        Raises:
            FileNotFoundError: its owner has closed it.
        """
        # The path names a descriptor, which its owner may since have used for a file of the user's.
        if os.stat(self.path).st_ino == self.inode:
            file = open(self.path, "r+b", buffering=0)  # noqa: SIM115
            if os.fstat(file.fileno()).st_ino == self.inode:
                return file
            file.close()
        raise FileNotFoundError(f"{self.path} is no longer the pool's")
