"""Marks, by which a replay buffer knows exactly which transition of a pool follows which.

Each moment in an env's history has a number that no other pool gives out. A transition's mark is the numbers
of the moments before and after it. Marks are no key of a batch, since equally seeded pools must give equal
batches. They are an attribute of the storage of its `env_index` tensor. So every view of a batch has them,
and no copy or saved file does.
"""

from __future__ import annotations

import itertools
import secrets
from typing import Any

import numpy as np

from envpool_svc.protocol._table import Rows


class StepMarks:
    """Numbers the moments of a pool's envs.

    Attributes:
        latest: `[N, 2]`, the mark of each env's latest step or reset. A saved pool keeps it.
    """

    def __init__(self, num_envs: int) -> None:
        self._numbers = itertools.count(_unique_number())
        self.latest = np.full((num_envs, 2), next(self._numbers))
        self._before, self._after = self.latest.T

    def advance(self, rows: Rows) -> None:
        """Note that `rows` are about to step, or to be reset or loaded."""
        index = ... if rows is None else rows
        self._before[index] = self._after[index]
        self._after[index] = next(self._numbers)

    def mark_step(self, env_index: Any, rows: Rows) -> None:
        """Mark a batch `[n]` as the latest step of `rows`."""
        _attach(env_index, self.latest.copy() if rows is None else self.latest.take(rows, 0))


def mark_sequences(env_index: Any, first: np.ndarray | int = 0, last: np.ndarray | int = 0) -> None:
    """Mark a batch `[N, T]` or `[T]`, whose steps lead from each env's moment `first` to `last`."""
    marks = np.empty((*env_index.shape, 2), np.int64)
    marks[...] = _unique_number() + np.arange(env_index.shape[-1])[:, None] + (0, 1)
    marks[..., 0, 0], marks[..., -1, 1] = first, last
    _attach(env_index, marks)


def marks_of(env_index: Any) -> np.ndarray:
    """Return the marks `[n, 2]` of the rows of a batch. They are 0 unless a pool has made `env_index`."""
    start, marks = getattr(env_index.untyped_storage(), "_envpool_marks", (0, None))
    if marks is None:
        return np.zeros((env_index.numel(), 2), np.int64)
    size = 2 * marks.itemsize
    strides = (*(size * stride for stride in env_index.stride()), marks.itemsize)
    offset = size * (env_index.storage_offset() - start)
    return np.ndarray((*env_index.shape, 2), np.int64, marks, offset, strides).reshape(-1, 2)


def _attach(env_index: Any, marks: np.ndarray) -> None:
    env_index.untyped_storage()._envpool_marks = env_index.storage_offset(), marks


def _unique_number() -> int:
    return 1 + secrets.randbits(62)
