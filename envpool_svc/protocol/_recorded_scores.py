"""An evaluation's scores as the envs themselves have recorded them."""

from __future__ import annotations

import numpy as np

from envpool_svc.protocol._layout import DONE, RECORD, RECORD_LENGTH, RECORD_RETURN, RESTARTED
from envpool_svc.protocol._scores import Scores
from envpool_svc.protocol._table import Table


class RecordedScores(Scores):
    """An episode here is a game: it ends with a record, and may span several of the env's lives.

    Attributes:
        max_lives: for each env, the episode ends in a row without a record after which it stops.
        under_way: the envs whose present game may have begun before the evaluation.
        lives: each env's episode ends since its last record.
    """

    def __init__(self, episodes: int, max_lives: np.ndarray, under_way: np.ndarray, is_batched: bool) -> None:
        super().__init__(episodes, len(max_lives), 1, is_batched)
        self.max_lives, self.under_way = max_lives, under_way
        self.lives = np.zeros(len(max_lives), np.int64)

    def unrecorded(self) -> np.ndarray:
        """Return the envs that have stopped for lack of records."""
        return (self.lives >= self.max_lives).nonzero()[0]

    def add(self, table: Table, envs: range) -> None:
        rows = self._counted(table, envs)
        self.lengths[self._running[rows + envs.start]] += 1
        if not len(rows := rows[table[DONE][rows, 0]]):
            return
        ended, records = rows + envs.start, table[RECORD][rows]
        episodes, lengths = self._running[ended], records[:, RECORD_LENGTH]
        is_lost = table[RESTARTED][rows, 0] if RESTARTED in table else np.zeros(len(rows), np.bool_)
        is_over = is_lost | (lengths != 0)
        # A game that has just the steps counted here has begun here, whatever was in doubt.
        counts = is_over & ~is_lost & (~self.under_way[ended] | (lengths == self.lengths[episodes]))
        self.lengths[episodes[is_over]] = np.where(counts, lengths, 0)[is_over]
        self.returns[episodes[counts], 0] = records[counts, RECORD_RETURN]
        self._running[ended[counts]] += len(self._running)
        self.under_way[ended[is_over]] = False
        self.lives[ended] = np.where(is_over, 0, self.lives[ended] + 1)
        self._running[ended[self.lives[ended] >= self.max_lives[ended]]] = len(self.owners)

    def merge(self, other: Scores, envs: range) -> None:
        assert isinstance(other, RecordedScores)
        super().merge(other, envs)
        own = slice(envs.start, envs.stop)
        self.under_way[own], self.lives[own] = other.under_way[own], other.lives[own]
