"""Drawing slots in proportion to their priorities, in time logarithmic in the capacity."""

from __future__ import annotations

import numpy as np

# A wide tree under a flat top has few levels, and each level costs a few NumPy calls.
_FAN = 16
_MAX_AT_TOP = 4096
_EPSILON = 1e-8
_MIN_MASS, _MAX_MASS = 1e-150, 1e150


class Priorities:
    """Holds each slot's mass, `(priority + 1e-8) ** alpha`, or 0 while the slot is empty.

    A node is always recomputed from its children, so no rounding error builds up, and the tree
    depends on nothing but the masses.
    """

    def __init__(self, capacity: int, alpha: float) -> None:
        self.alpha = alpha
        self.highest = 1.0
        lengths = [capacity]
        while lengths[-1] > _MAX_AT_TOP:
            lengths.append(-(-lengths[-1] // _FAN))
        lengths = [-(-length // _FAN) * _FAN for length in lengths]
        self._sums = [np.zeros(length) for length in lengths]
        self._minima = [np.full(length, np.inf) for length in lengths]

    @property
    def masses(self) -> np.ndarray:
        return self._sums[0]

    def mass(self, priority: np.ndarray | float) -> np.ndarray:
        # The limits keep sums and ratios finite, and every stored row drawable.
        with np.errstate(over="ignore", under="ignore"):
            return np.minimum(np.maximum(np.power(priority + _EPSILON, self.alpha), _MIN_MASS), _MAX_MASS)

    def __setitem__(self, slots: np.ndarray, masses: np.ndarray | float) -> None:
        if not len(slots):
            return
        self._sums[0][slots] = masses
        self._minima[0][slots] = self._sums[0][slots]
        nodes = slots
        for level in range(1, len(self._sums)):
            nodes = nodes // _FAN
            # New rows are neighbours, so most of their parents repeat.
            nodes = np.concatenate((nodes[:1], nodes[1:][nodes[1:] != nodes[:-1]]))
            self._sums[level][nodes] = _children(self._sums[level - 1], nodes).sum(axis=1)
            self._minima[level][nodes] = _children(self._minima[level - 1], nodes).T.copy().min(axis=0)

    def draw(self, count: int, generator: np.random.Generator) -> np.ndarray:
        # A fresh number at each level, scaled to that node's own sum, cannot be rounded onto an empty slot.
        chances = generator.random((len(self._sums), count))
        running = self._sums[-1].cumsum()
        nodes = running.searchsorted(chances[-1] * running[-1], side="right")
        for level in reversed(range(len(self._sums) - 1)):
            running = _children(self._sums[level], nodes).cumsum(axis=1)
            nodes = nodes * _FAN + (running > (chances[level] * running[:, -1])[:, None]).argmax(axis=1)
        return nodes

    def weights(self, slots: np.ndarray, beta: float) -> np.ndarray:
        """Return importance weights, scaled so that the least likely stored row has 1."""
        return ((self._minima[-1].min() / self.masses.take(slots)) ** beta).astype(np.float32)


def _children(level: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    return level.reshape(-1, _FAN).take(nodes, axis=0)
