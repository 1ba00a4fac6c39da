"""The returns and lengths of an evaluation's episodes, in the parent or in a worker."""

from __future__ import annotations

import numpy as np

from envpool_svc.protocol._layout import DONE, RESTARTED, REWARD, SKIPPED
from envpool_svc.protocol._table import Table


class Scores:
    """Episode `k` belongs to env `k % num_envs`, which fixes each env's quota beforehand.

    Taking the first episodes to finish would favour short ones. An episode that a restart cut short does
    not count. Methods take a `table` whose rows are the `envs`.
    """

    def __init__(self, episodes: int, num_envs: int, reward_width: int, is_batched: bool = False) -> None:
        self._is_batched = is_batched
        self.owners = np.arange(episodes) % num_envs
        self.returns = np.zeros((episodes, reward_width))
        self.lengths = np.zeros(episodes, np.int64)
        self._running = np.arange(num_envs)  # The episode that each env is in.

    def active(self, envs: range) -> np.ndarray:
        """Return the rows that have episodes left to run."""
        return (self._running[envs.start : envs.stop] < len(self.owners)).nonzero()[0]

    def stepping(self, envs: range) -> np.ndarray:
        """Return the rows to step next. A batch steps as a whole, and its surplus rows are ignored."""
        rows = self.active(envs)
        return np.arange(len(envs)) if self._is_batched and len(rows) else rows

    def add(self, table: Table, envs: range) -> None:
        """Count the step that the active rows have just taken."""
        rows = self._counted(table, envs)
        running = self._running[rows + envs.start]
        self.returns[running] += table[REWARD][rows]
        self.lengths[running] += 1
        done = table[DONE][rows, 0]
        if RESTARTED in table:
            lost = table[RESTARTED][rows, 0]
            self.returns[running[lost]], self.lengths[running[lost]] = 0, 0
            done = done & ~lost
        self._running[rows + envs.start] += done * len(self._running)

    def merge(self, other: Scores, envs: range) -> None:
        """Take over what a worker's copy has counted for its envs."""
        own = (self.owners >= envs.start) & (self.owners < envs.stop)
        self.returns[own], self.lengths[own] = other.returns[own], other.lengths[own]
        self._running[envs.start : envs.stop] = other._running[envs.start : envs.stop]

    def _counted(self, table: Table, envs: range) -> np.ndarray:
        """Return the active rows, but for those in which a batch has only reset."""
        rows = self.active(envs)
        return rows[~table[SKIPPED][rows, 0]] if SKIPPED in table else rows
