"""What timers need: a histogram in bounded memory, and a wait for an accelerator that imports no torch."""

from __future__ import annotations

import bisect
import itertools
import math
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import torch

_MAX_PENDING = 512
_STEPS = 128  # A mantissa between 0.5 and 1 is rounded to whole 128ths, which changes it by under 0.8%.


class Histogram:
    """Counts numbers by their rounded values. It is not thread-safe."""

    def __init__(self) -> None:
        self._pending: list[float] = []
        self._counts: Counter[float] = Counter()
        self._total, self._min, self._max = 0.0, math.inf, -math.inf

    def add(self, value: float) -> None:
        """Record one number. It costs a list append: the arithmetic is done later, in bulk."""
        self._pending.append(value)
        if len(self._pending) >= _MAX_PENDING:
            self.extend(())

    def extend(self, values: ArrayLike) -> None:
        """Record every number of an array, and those that `add` has kept."""
        array, self._pending = np.append(self._pending, values), []
        self._min = float(array.min(initial=self._min))
        self._max = float(array.max(initial=self._max))
        self._total += float(array.sum())
        mantissas, exponents = np.frexp(array)
        rounded = np.ldexp(np.round(mantissas * _STEPS) / _STEPS, exponents)
        distinct, counts = np.unique(rounded, return_counts=True)
        self._counts.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))

    def to_dict(self) -> dict[str, Any]:
        """Return `count`, `total`, `mean` and `max`, and within 1% `p50`, `p95` and `p99`. All start at 0."""
        self.extend(())
        values, count = sorted(self._counts), self._counts.total()
        reached = list(itertools.accumulate(self._counts[value] for value in values))
        figures = {"count": count, "total": self._total, "mean": self._total / max(count, 1)}
        for percent in (50, 95, 99):
            at = bisect.bisect_left(reached, count * percent / 100)
            figures[f"p{percent}"] = min(max(values[at], self._min), self._max) if count else 0.0
        return figures | {"max": self._max if count else 0.0}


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
    if backend := started_backend(device):
        backend.synchronize(*() if backend.__name__ == "torch.mps" else (device,))
