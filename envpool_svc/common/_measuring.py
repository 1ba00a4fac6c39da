"""What timers need: a histogram in bounded memory, and a wait for an accelerator that imports no torch."""

from __future__ import annotations

import math
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import torch

_MAX_PENDING = 512
# A bucket is a float64's sign, exponent and top 6 mantissa bits, so its middle is within 0.8% of its values.
_DROPPED_BITS = 46


class Histogram:
    """Accumulates numbers of either sign. Not thread-safe.

    `count`, `total`, `mean` and `max` are exact, and percentiles are within 1%. While it is empty,
    all of them are 0.
    """

    def __init__(self) -> None:
        self._pending: list[float] = []
        self._buckets: Counter[int] = Counter()
        self._count = 0
        self._total = 0.0
        self._min = math.inf
        self._max = -math.inf

    def add(self, value: float) -> None:
        """Record one number. It costs a list append: the arithmetic is done later, in bulk."""
        pending = self._pending
        pending.append(value)
        if len(pending) >= _MAX_PENDING:
            self._flush()

    def extend(self, values: ArrayLike) -> None:
        """Record every number of an array."""
        array = np.asarray(values, dtype=np.float64).ravel()
        if not array.size:
            return
        buckets, counts = np.unique(array.view(np.int64) >> _DROPPED_BITS, return_counts=True)
        self._buckets.update(dict(zip(buckets.tolist(), counts.tolist(), strict=True)))
        self._min = min(self._min, float(array.min()))
        self._max = max(self._max, float(array.max()))
        self._total += float(array.sum())
        # Last, so that percentiles stay finite if an interrupt cuts this short.
        self._count += array.size

    def percentile(self, percent: float) -> float:
        """Return the least recorded value that `percent` of them (0 to 100) do not exceed."""
        self._flush()
        rank = math.ceil(self._count * percent / 100)
        if not self._count:
            return 0.0
        if rank >= self._count:
            return self._max
        if rank <= 1:
            return self._min
        starts = np.array(list(self._buckets), dtype=np.int64) << _DROPPED_BITS
        middles = (starts | 1 << (_DROPPED_BITS - 1)).view(np.float64)
        middles[starts << 1 == 0] = 0.0
        order = np.argsort(middles)
        reached = np.cumsum(np.array(list(self._buckets.values()))[order])
        return float(np.clip(middles[order[np.searchsorted(reached, rank)]], self._min, self._max))

    def to_dict(self) -> dict[str, Any]:
        """Return `count`, `total`, `mean`, `p50`, `p95`, `p99` and `max` as plain numbers."""
        percentiles = {f"p{percent}": self.percentile(percent) for percent in (50, 95, 99)}
        totals = {"count": self._count, "total": self._total, "mean": self._total / max(self._count, 1)}
        return {**totals, **percentiles, "max": self.percentile(100)}

    def _flush(self) -> None:
        if self._pending:
            pending, self._pending = self._pending, []
            self.extend(pending)


def started_backend(device: torch.device | str | int | None) -> Any:
    """Return torch's module for `device` (None is CUDA) if work can be queued on it, else None."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    kind = "cuda" if device is None or isinstance(device, int) else torch.device(device).type
    if kind in ("cpu", "meta"):
        return None
    backend = torch.get_device_module(kind)
    # `is_available` would load the driver, so it is asked only of MPS, which has no lazy start.
    return backend if (backend.is_available() if kind == "mps" else backend.is_initialized()) else None


def wait_for_device(device: torch.device | str | int | None) -> None:
    """Wait for the work queued on `device`; None is the current CUDA device.

    It returns at once for the CPU and for a backend that has not started, and never starts one.
    """
    backend = started_backend(device)
    if backend is None:
        return
    if backend.__name__ == "torch.mps":
        backend.synchronize()
    else:
        backend.synchronize(device)
