"""The stats of each env, made from its meters only when asked for: a batched pool has very many."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from envpool_svc.engine.stats._figures import EnvStats
from envpool_svc.protocol import EPISODES, LENGTH_SUM, RESET_SECONDS, RESETS, RETURN_SUM, STEP_SECONDS, STEPS


class EnvTable(Sequence[EnvStats]):
    """`totals` has one row of meters per env."""

    def __init__(self, totals: np.ndarray, worker_of: Sequence[int]) -> None:
        self._totals, self._worker_of = totals, worker_of

    def __len__(self) -> int:
        return len(self._totals)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(index := range(len(self))[at], range):
            return tuple(map(self.__getitem__, index))
        row = self._totals[index].tolist()
        return EnvStats(
            index=index,
            worker=self._worker_of[index],
            steps=int(row[STEPS]),
            step_seconds=row[STEP_SECONDS] / max(row[STEPS], 1),
            resets=int(row[RESETS]),
            reset_seconds=row[RESET_SECONDS] / max(row[RESETS], 1),
            episodes=int(row[EPISODES]),
            mean_return=per_episode(row, RETURN_SUM),
            mean_length=per_episode(row, LENGTH_SUM),
        )

    def column(self, name: str) -> np.ndarray:
        """Return `steps`, `step_seconds`, `resets` or `reset_seconds` for all envs."""
        count, seconds = (STEPS, STEP_SECONDS) if name.startswith("step") else (RESETS, RESET_SECONDS)
        counts = self._totals[:, count]
        return self._totals[:, seconds] / np.maximum(counts, 1) if name.endswith("seconds") else counts


def per_episode(row: list[float], column: int) -> float | None:
    """Return the mean of a meter over the episodes that have ended."""
    return row[column] / row[EPISODES] if row[EPISODES] else None
