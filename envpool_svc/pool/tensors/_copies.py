"""Makes the copies that the caller gets to keep."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch

from envpool_svc.pool.tensors._tensordicts import own_objects

LARGE_BYTES = 1 << 16
# torch copies more than this on all its threads, which then spin on the cores that the workers need.
_SERIAL_NUMBERS = 1 << 15
_MAX_SPARES = 6
# Others, such as bfloat16 and the 8-bit floats, exist only in torch.
NUMPY_DTYPES = frozenset(torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhHiIlLefdFD")


class Recycler:
    """Hands out large arrays, in memory that earlier ones have given back by being collected.

    The allocator returns large blocks to the system, and faulting their pages in again costs several
    times the copy itself.
    """

    def __init__(self) -> None:
        self._spares: dict[int, list[np.ndarray]] = {}

    def copy(self, source: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Return a copy of `source`, or of some of its rows."""
        if source.dtype.hasobject:
            return own_objects(source if rows is None else source[rows])
        if source.nbytes < LARGE_BYTES or rows is not None:
            return source.copy() if rows is None else source.take(rows, 0)
        result = self.like(source)
        result[...] = source
        return result

    def like(self, source: np.ndarray) -> np.ndarray:
        """Return an array with the shape and dtype of the large array `source`, to be filled."""
        spares = self._spares.setdefault(source.nbytes, [])
        block = spares.pop() if spares else np.empty(source.nbytes, np.uint8)
        # Through a memoryview, so that views of the result keep the result alive, and not just the block.
        flat = np.frombuffer(block.data, source.dtype)
        weakref.finalize(flat, _give_back, spares, block).atexit = False
        return flat.reshape(source.shape)

    def own(self, value: Any) -> Any:
        """Return a detached copy of a caller's tensor or object array."""
        if type(value) is np.ndarray:
            return own_objects(value)
        if value.requires_grad:
            value = value.detach()
        if value.numel() < _SERIAL_NUMBERS or not value.is_cpu or value.dtype not in NUMPY_DTYPES:
            return value.clone()
        return torch.from_numpy(self.copy(value.numpy(force=True)))


def _give_back(spares: list[np.ndarray], block: np.ndarray) -> None:
    if len(spares) < _MAX_SPARES:
        spares.append(block)
