"""Memory for large results, which is used again once the caller's result has been collected.

The allocator returns large blocks to the system, and faulting their pages in again costs several times
as much as filling them.
"""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from envpool_svc.errors import LimitError
from envpool_svc.pool.tensors._tensordicts import own_objects
from envpool_svc.protocol.blocks import Block
from envpool_svc.protocol.machine import require_memory
from envpool_svc.protocol.segment import map_over

LARGE_BYTES = 1 << 16
# Other dtypes, such as bfloat16 and the 8-bit floats, exist only in torch.
NUMPY_DTYPES = {torch.from_numpy(np.empty(0, code)).dtype: np.dtype(code) for code in "?bBhHiIlLefdFD"}
# torch copies more numbers than this on all its threads, which then spin on the cores that the workers need.
_SERIAL_NUMBERS = 1 << 15
# A step has three copies of a column, and the caller holds the last result while the next is made.
_BUFFERS_PER_SIZE = 8


class Buffer:
    """Memory of this process, which one result has at a time."""

    _result: Any = staticmethod(lambda: None)  # A weak reference to the bytes that were lent last.

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory: Any = np.empty(size, np.uint8).data

    @property
    def is_free(self) -> bool:
        return self._result() is None

    def lend(self) -> np.ndarray:
        """Return its bytes. It is free again once they, and all views of them, have been collected."""
        self._result = weakref.ref(result := np.frombuffer(self.memory, np.uint8))
        return result


class SharedBuffer(Buffer):
    """Memory that the workers fill. It stays mapped, since mapping it again costs as much as a copy.

    Raises:
        LimitError: there is no memory or no descriptor for it.
    """

    # These are set on the class, since `__del__` runs even if Ctrl-C has cut `__init__` short.
    memory: Any = None
    _is_retired = False

    def __init__(self, size: int) -> None:
        self.size, self.block = size, Block(size)  # It takes no memory until it is written to.
        require_memory("The rollout", size, "Ask for fewer steps at a time.")
        try:
            # A result that the caller keeps must not hold a descriptor.
            self.memory = map_over(mmap.mmap(-1, size), self.block.file.fileno())
        except OSError as error:
            raise LimitError(f"A result cannot be mapped: {error.strerror}") from error

    @property
    def is_free(self) -> bool:
        return not self._is_retired and self._result() is None

    def lend(self) -> np.ndarray:
        _lent[id(self)] = self
        return super().lend()

    def retire(self) -> None:
        """Make the mapping copy-on-write, so that the caller and its forks never see each other's changes."""
        if self._result() is not None and not self._is_retired:
            self._is_retired = True
            map_over(self.memory, self.block.file.fileno(), flags=mmap.MAP_PRIVATE)

    def __del__(self) -> None:
        self.retire()  # That needs the file, so it cannot wait for a fork.


_Buffer = TypeVar("_Buffer", bound=Buffer)


class Recycler(Generic[_Buffer]):
    """Keeps the latest `limit` buffers. An older one lives on only in the caller's result.

    Attributes:
        buffers: those that are kept, the oldest first.
    """

    def __init__(self, make: Callable[[int], _Buffer], limit: int) -> None:
        self._make, self._limit = make, limit
        self.buffers: list[_Buffer] = []

    def take(self, size: int) -> _Buffer:
        """Return a buffer that nobody else reads or writes. It comes back through `lend`, or never."""
        buffers = self.buffers
        for buffer in reversed(buffers):
            if buffer.size == size and buffer.is_free:
                buffers.remove(buffer)
                return buffer
        # The free ones have another size, so they go first.
        buffers.sort(key=lambda buffer: not buffer.is_free)
        del buffers[: max(len(buffers) + 1 - self._limit, 0)]
        return self._make(size)

    def lend(self, buffer: _Buffer) -> np.ndarray:
        """Return the bytes of a buffer from `take`, for a result. No worker may write to it any more."""
        result = buffer.lend()
        self.buffers.append(buffer)
        return result


class Copier:
    """Makes the copies that the caller gets to keep."""

    def __init__(self) -> None:
        self._recyclers: dict[int, Recycler[Buffer]] = {}

    def copy(self, source: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Return a copy of `source`, or of some of its rows."""
        if source.dtype.hasobject:
            return own_objects(source if rows is None else source[rows])
        if source.nbytes < LARGE_BYTES:
            return source.copy() if rows is None else source.take(rows, 0)
        if rows is not None:
            # In its default mode, `take` would copy through a buffer of its own.
            return source.take(rows, 0, self.empty(source, len(rows)), "clip")
        result = self.empty(source, len(source))
        result[...] = source
        return result

    def empty(self, like: np.ndarray, rows: int) -> np.ndarray:
        """Return an array to be filled with that many rows of the large array `like`."""
        # Sizes go up by factors of two, so that batches of any number of rows share a few of them.
        size = like.nbytes >> (len(like) // max(rows, 1)).bit_length() - 1
        if (recycler := self._recyclers.get(size)) is None:
            recycler = self._recyclers[size] = Recycler(Buffer, _BUFFERS_PER_SIZE)
        return np.ndarray((rows, *like.shape[1:]), like.dtype, recycler.lend(recycler.take(size)))

    def own(self, value: Any) -> Any:
        """Return a detached copy of a tensor or an array, as a tensor unless it holds objects."""
        if type(value) is np.ndarray:
            return own_objects(value) if value.dtype.hasobject else torch.from_numpy(self.copy(value))
        if value.requires_grad:
            value = value.detach()
        if value.numel() < _SERIAL_NUMBERS or not value.is_cpu or value.dtype not in NUMPY_DTYPES:
            return value.clone()
        return torch.from_numpy(self.copy(value.numpy(force=True)))


_lent: weakref.WeakValueDictionary[int, SharedBuffer] = weakref.WeakValueDictionary()


def _retire_all() -> None:
    for reference in _lent.valuerefs():
        if buffer := reference():
            buffer.retire()


# Another thread may get a result between the first of these calls and the fork.
os.register_at_fork(before=_retire_all, after_in_parent=_retire_all, after_in_child=_retire_all)
