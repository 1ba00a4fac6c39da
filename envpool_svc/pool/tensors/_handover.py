"""Hands the memory that workers have filled to the caller, and uses it again once it is collected."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

from envpool_svc.errors import LimitError
from envpool_svc.protocol.blocks import Block
from envpool_svc.protocol.machine import require_memory
from envpool_svc.protocol.segment import libc

_MAP_FIXED = 0x10  # On Linux and macOS alike.
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

_lent: weakref.WeakValueDictionary[int, ResultBlock] = weakref.WeakValueDictionary()


class ResultBlock(Block):
    """A block that stays mapped between results, since mapping its pages again costs as much as a copy.

    Attributes:
        is_retired: whether a result has it for good, so that no worker may write to it again.
    """

    _mapping: Any = None  # Set on the class, since `__del__` runs even if Ctrl-C has cut `__init__` short.

    def __init__(self, size: int) -> None:
        self.is_retired = False
        self._result: Any = lambda: None
        super().__init__(size)

    @property
    def is_free(self) -> bool:
        return not self.is_retired and self._result() is None

    def lend(self) -> np.ndarray:
        """Return its bytes. It is free again once they, and all views of them, have been collected."""
        if self._mapping is None:
            # Python's own mmap would hold a descriptor for as long as the caller keeps the result.
            address = self._map(None, mmap.MAP_SHARED)
            self._mapping = (ctypes.c_char * self.size).from_address(address)
            weakref.finalize(self._mapping, libc.munmap, address, self.size).atexit = False
        _lent[id(self)] = self
        self._result = weakref.ref(result := np.frombuffer(self._mapping, np.uint8))
        return result

    def retire(self) -> None:
        """Make the mapping copy-on-write, so that the caller and its forks never see each other's changes."""
        if self._mapping is not None and not self.is_retired:
            self.is_retired = True
            self._map(ctypes.addressof(self._mapping), mmap.MAP_PRIVATE | _MAP_FIXED)

    def __del__(self) -> None:
        self.retire()  # That needs the file, so it cannot wait for a fork.
        super().__del__()

    def _map(self, address: int | None, flags: int) -> int:
        address = libc.mmap(
            address, self.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, self.file.fileno(), 0
        )
        if address == ctypes.c_void_p(-1).value:
            raise LimitError(f"A result cannot be mapped: {os.strerror(ctypes.get_errno())}")
        return address  # type: ignore[return-value]


class Blocks:
    """The latest `limit` blocks. An older one lives on only in the caller's result, and goes with that."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._blocks: list[ResultBlock] = []

    def inodes(self) -> tuple[int, ...]:
        """Return those of the blocks that may be used again, so that workers keep them mapped."""
        return tuple(block.address.inode for block in self._blocks)

    def is_exhausted(self) -> bool:
        """Whether the caller holds `limit` blocks."""
        return sum(not (block.is_free or block.is_retired) for block in self._blocks) >= self._limit

    def take(self, size: int) -> ResultBlock:
        """Return a block that nobody else reads or writes. It is used again only if it is passed to `keep`.

        Raises:
            LimitError: there is no memory for a new one.
        """
        blocks = self._blocks = [block for block in self._blocks if not block.is_retired]
        for block in reversed(blocks):
            if block.size == size and block.is_free:
                blocks.remove(block)
                return block
        # Free ones have another size, so they go first.
        blocks.sort(key=lambda block: not block.is_free)
        del blocks[: max(len(blocks) + 1 - self._limit, 0)]
        require_memory("The rollout", size, "Ask for fewer steps at a time.")
        return ResultBlock(size)

    def keep(self, block: ResultBlock) -> None:
        """Take back a block that the workers have finished with."""
        self._blocks.append(block)


def _retire_all() -> None:
    for reference in _lent.valuerefs():
        if (block := reference()) and not block.is_free:
            block.retire()


# Another thread may get a result between the first of these calls and the fork.
os.register_at_fork(before=_retire_all, after_in_parent=_retire_all, after_in_child=_retire_all)
