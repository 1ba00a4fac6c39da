"""Hands the memory that workers have filled to the caller, and uses it again once it is collected."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from envpool_svc.errors import LimitError
from envpool_svc.exchange import Field, Table
from envpool_svc.exchange.blocks import Block
from envpool_svc.exchange.machine import require_memory

# A smaller column is copied. That takes little time, and keeping it then does not keep the whole block.
_MIN_HANDED_BYTES = 1 << 20
_MAX_BLOCKS = 3  # A stream fills one block while the caller holds the last batch, and briefly the one before.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

_forks = [0]
os.register_at_fork(before=lambda: _forks.__setitem__(0, _forks[0] + 1))


class Blocks:
    """The latest few blocks. An older one lives on only in the caller's mapping, and is freed with that."""

    def __init__(self) -> None:
        self._free: list[Block] = []
        # Each block that the caller holds, with its mapping and the number of forks before it was mapped.
        self._lent: list[tuple[Block, weakref.ref[object], int]] = []

    def reusable(self) -> tuple[int, ...]:
        """Return the inodes of the blocks that may be used again, so that workers keep those mapped."""
        return tuple(block.address.inode for block in (*self._free, *(lent[0] for lent in self._lent)))

    def take(self, size: int) -> Block:
        """Return a block that nobody else reads or writes.

        Raises:
            LimitError: there is no memory for a new one.
        """
        lent, self._lent = self._lent, []
        for block, mapping, forks in lent:
            # A forked child may still hold a result that this process has dropped.
            if forks == _forks[0] and mapping() is None:
                self._free.append(block)
            elif forks == _forks[0]:
                self._lent.append((block, mapping, forks))
        if found := next((block for block in self._free if block.size == size), None):
            self._free.remove(found)
            return found
        del self._lent[: max(len(self._lent) + 1 - _MAX_BLOCKS, 0)]
        del self._free[: max(len(self._free) + len(self._lent) + 1 - _MAX_BLOCKS, 0)]
        require_memory("The rollout", size, "Ask for fewer steps at a time.")
        return Block(size)

    def hand_over(self, block: Block, fields: Sequence[Field], shape: tuple[int, int]) -> Table:
        """Return the table in a block that the workers have finished with, as the caller's own."""
        forks, mapping = _forks[0], _map_privately(block)
        table = Table.allocate(fields, shape, np.frombuffer(mapping, np.uint8))
        self._lent.append((block, weakref.ref(mapping), forks))
        for key, column in table.items():
            if column.nbytes < _MIN_HANDED_BYTES and not column.dtype.hasobject:
                table[key] = column.copy()
        return table


def _map_privately(block: Block) -> Any:
    """Map a block copy-on-write, so that the caller and its forks never see each other's changes."""
    # Python's own mmap would hold a descriptor for as long as the caller keeps the result.
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc.mmap(None, block.size, access, mmap.MAP_PRIVATE, block.file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise LimitError(f"The rollout cannot be mapped: {os.strerror(ctypes.get_errno())}")
    mapping = (ctypes.c_char * block.size).from_address(address)
    weakref.finalize(mapping, _libc.munmap, address, block.size).atexit = False
    return mapping
