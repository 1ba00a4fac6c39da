"""Marks, by which a replay buffer knows exactly which transition of a pool follows which.

Each moment in an env's history has a number that no other pool gives out. A transition's mark is the numbers
of the moments before and after it. Marks are no key of a batch, since equally seeded pools must give equal
batches. They are an attribute of the storage of its `env_index` tensor. So every view of a batch has them,
and no copy or saved file does.
"""

from __future__ import annotations

import functools
import itertools
import secrets
from typing import Any

import numpy as np

from envpool_svc.protocol._table import Rows

Moments = int | np.ndarray
"""One moment for each row, or one for all, which costs a step of all envs far less."""


class StepMarks:
    """Numbers the moments of a pool's envs.

    Attributes:
        before, after: the mark of each env's latest step or reset. A saved pool keeps it.
    """

    def __init__(self, num_envs: int) -> None:
        self._numbers, self._num_envs = itertools.count(_unique_number()), num_envs
        self.before: Moments = next(self._numbers)
        self.after: Moments = self.before

    def advance(self, rows: Rows) -> None:
        """Note that `rows` are about to step, or to be reset or loaded."""
        if rows is None:
            self.before, self.after = self.after, next(self._numbers)
            return
        before, after = self.before, self.after
        if isinstance(before, int) or isinstance(after, int):
            self.before, self.after = before, after = self.latest()
        before[rows], after[rows] = after[rows], next(self._numbers)

    def latest(self) -> np.ndarray:
        """Return a copy of `before` and `after`, as one array `[2, N]`."""
        marks = np.empty((2, self._num_envs), np.int64)
        marks[0], marks[1] = self.before, self.after
        return marks

    def mark_step(self, env_index: Any, rows: Rows) -> None:
        """Mark a batch `[n]` as the latest step of `rows`."""
        marks = self.before, self.after
        if type(self.before) is not int:  # Otherwise both are, and there is nothing to copy.
            marks = _copy_of(self.before, rows), _copy_of(self.after, rows)
        _attach(env_index, marks)


def mark_sequences(env_index: Any, first: Moments = 0, last: Moments = 0) -> None:
    """Mark a batch `[N, T]` or `[T]`, whose steps lead from each env's moment `first` to `last`."""
    shape = env_index.shape

    @functools.cache
    def marks() -> tuple[np.ndarray, np.ndarray]:
        # They are made only for a buffer that asks, since with cheap envs they take a tenth of a rollout.
        before = np.broadcast_to(_unique_number() + np.arange(shape[-1]), shape).copy()
        after = before + 1
        before[..., 0], after[..., -1] = first, last
        return before, after

    _attach(env_index, marks)


def marks_of(env_index: Any) -> np.ndarray:
    """Return the marks `[n, 2]` of the rows of a batch. They are 0 unless a pool has made `env_index`."""
    start, sides = getattr(env_index.untyped_storage(), "_envpool_marks", (0, (0, 0)))
    shape, marks = env_index.shape, np.empty((*env_index.shape, 2), np.int64)
    offset = marks.itemsize * (env_index.storage_offset() - start)
    strides = [marks.itemsize * stride for stride in env_index.stride()]
    for at, side in enumerate(sides() if callable(sides) else sides):
        marks[..., at] = side if isinstance(side, int) else np.ndarray(shape, np.int64, side, offset, strides)
    return marks.reshape(-1, 2)


def _attach(env_index: Any, marks: Any) -> None:
    """`marks` is the moments before and after the rows, or a function that returns those."""
    env_index.untyped_storage()._envpool_marks = env_index.storage_offset(), marks


def _copy_of(moments: Moments, rows: Rows) -> Moments:
    if isinstance(moments, int):
        return moments
    return moments.copy() if rows is None else moments.take(rows)


def _unique_number() -> int:
    return 1 + secrets.randbits(62)
