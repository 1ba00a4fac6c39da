"""Keeps the transitions of the episodes that are under way."""

from __future__ import annotations

import numpy as np

from envpool_svc.pool.tensors import Leaves, Outputs, RowStore, path


class Unfinished:
    """Each transition takes any free place, so memory follows the steps kept and not the longest episode."""

    def __init__(self, outputs: Outputs, capacity: int) -> None:
        self._outputs, self._capacity = outputs, capacity
        self._inputs, self._outcomes = RowStore(capacity, sparse=True), RowStore(capacity)
        self._free = list(range(capacity))
        self._next_keys = [("next", *path(key)) for key in outputs.next_keys]

    def put_inputs(self, root: Leaves, rows: np.ndarray) -> list[int]:
        """Keep the roots of steps that are about to be sent, and return their places."""
        if len(self._free) < len(rows):
            self._free += range(self._capacity, 2 * self._capacity)
            self._capacity *= 2
            self._inputs.grow(self._capacity)
            self._outcomes.grow(self._capacity)
        (root["env_index"],) = self._outputs.tensors([rows.copy()])
        places = self._free[-len(rows) :]
        self._inputs.put(np.array(places, np.intp), root)
        del self._free[-len(rows) :]
        return places

    def put_outcomes(self, places: list[int], rows: np.ndarray) -> None:
        """Keep the results of the steps of `rows`, which have just finished."""
        values = self._outputs.tensors(self._outputs.next(rows))
        self._outcomes.put(np.array(places, np.intp), dict(zip(self._next_keys, values, strict=True)))

    def pop(self, places: list[int]) -> Leaves:
        """Return some transitions, and free their places."""
        index = np.array(places, np.intp)
        self._free += places
        return self._inputs.get(index) | self._outcomes.get(index)
