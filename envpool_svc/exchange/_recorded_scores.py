"""An evaluation's scores as the envs themselves have recorded them."""

from __future__ import annotations

import numpy as np

from envpool_svc.exchange._layout import DONE, RECORD, RECORD_LENGTH, RECORD_RETURN, RESTARTED
from envpool_svc.exchange._scores import Scores
from envpool_svc.exchange._table import Table


class RecordedScores(Scores):
    """An episode here is a game: it ends with a record, and may span several of the env's lives.

    Attributes:
        max_lives: for each env, the episode ends in a row without a record after which it stops.
        under_way: the envs whose present game may have begun before the evaluation.
        lives: each env's episode ends since its last record.
    """

    def __init__(self, episodes: int, max_lives: np.ndarray, under_way: np.ndarray) -> None:
        super().__init__(episodes, len(max_lives), 1)
        self.max_lives, self.under_way = max_lives, under_way
        self.lives = np.zeros(len(max_lives), np.int64)

    def unrecorded(self) -> np.ndarray:
        """Return the envs that have stopped for lack of records."""
        return (self.lives >= self.max_lives).nonzero()[0]

    def add(self, table: Table, envs: range) -> None:
        rows = self.active(envs)
        self.lengths[self._running[rows + envs.start]] += 1
        for row in rows[table[DONE][rows, 0]].tolist():
            env = envs[row]
            episode, record = self._running[env], table[RECORD][row]
            if RESTARTED in table and table[RESTARTED][row, 0]:
                self.lengths[episode], self.under_way[env], self.lives[env] = 0, False, 0
            elif not record[RECORD_LENGTH]:
                self.lives[env] += 1
                if self.lives[env] >= self.max_lives[env]:
                    self._running[env] = len(self.owners)
            else:
                # A game that has just the steps counted here has begun here, whatever was in doubt.
                if self.under_way[env] and record[RECORD_LENGTH] != self.lengths[episode]:
                    self.lengths[episode] = 0
                else:
                    self.returns[episode], self.lengths[episode] = (
                        record[RECORD_RETURN],
                        record[RECORD_LENGTH],
                    )
                    self._running[env] += len(self._running)
                self.under_way[env], self.lives[env] = False, 0

    def merge(self, other: Scores, envs: range) -> None:
        assert isinstance(other, RecordedScores)
        super().merge(other, envs)
        own = slice(envs.start, envs.stop)
        self.under_way[own], self.lives[own] = other.under_way[own], other.lives[own]
