"""The only implementation of autoreset, `step_count`, `is_init` and the marks of lost steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envpool_svc.common import unpickle
from envpool_svc.envs.snapshots import dumps
from envpool_svc.protocol import (
    AUTORESET,
    DEFERRED_AUTORESET,
    EPISODES,
    IS_INIT,
    LENGTH_SUM,
    METERS,
    NO_AUTORESET,
    RESETS,
    RESTARTED,
    RETURN,
    RETURN_SUM,
    SKIPPED,
    STEP_COUNT,
    STEP_PAST_END,
    STEPS,
    Layout,
    Table,
    final,
)
from envpool_svc.runner.stepping._batched import BatchedEnv
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._single import SingleEnvs
from envpool_svc.runner.stepping._values import ALL, Index

EnvGroup = SingleEnvs | BatchedEnv


class Episodes:
    """Counts and resets a group's episodes, in the worker's rows of the table.

    Each line works alike for one row and for many. For a group that yields one row at a time the columns
    are memoryviews, which store one number several times faster than an array does.
    """

    def __init__(self, group: EnvGroup, layout: Layout, table: Table, faults: Faults) -> None:
        def column(array: Any, at: int = 0) -> Any:
            return array[:, at] if group.is_batched else array[:, at].data

        self._group, self._faults, self._all = group, faults, range(len(table[IS_INIT]))
        self._table = table
        self._counts, self._is_init = column(table[STEP_COUNT]), column(table[IS_INIT])
        self._flags = [column(table[field.key]) for field in layout.flags]
        self._terminated, self._truncated, self._done = self._flags[:3]
        self._meters = [column(table[METERS], at) for at in range(table[METERS].shape[1])]
        self._steps, self._returns = self._meters[STEPS], self._meters[RETURN]
        self._finals = [(table[f.key], table[final(f.key)]) for f in layout.states if f.shared]
        self._rewards = [table[field.key] for field in layout.rewards]
        self._skipped = column(table[SKIPPED]) if SKIPPED in table else None
        self._restarted = [column(table[RESTARTED])] if RESTARTED in table else []
        # The rows whose next step does not reach the env: None marks it as lost, and a function replaces it.
        # Row 0 stands for a whole batch.
        self._replaced: dict[int, Callable[[], None] | None] = {}
        # The rows whose step is complete but for its automatic reset, which a restart will have us try again.
        self._unreset: set[int] = set()

    def reset(self, rows: Sequence[int], seeds: Sequence[int | None], options: Sequence[Any]) -> None:
        """Start new episodes at the caller's request."""
        is_batched, is_all = self._group.is_batched, len(rows) == len(self._all)
        for row in rows if self._replaced and (is_all or not is_batched) else ():
            self._replaced.pop(row, None)
        if self._unreset:
            self._unreset.difference_update(rows)
        index: Index = (ALL if is_all else np.asarray(rows)) if is_batched else rows
        for done in self._group.reset(index, seeds, options):
            self._start_episode(done)
            self._clear_flags(done)

    def step(self, mode: int, rows: Sequence[int] | None = None) -> None:
        """Step some rows, or all."""
        rows = self._all if rows is None else rows
        due = None
        if is_batched := self._group.is_batched:
            if self._skipped is not None:
                # Such a batch resets those rows itself, in the place of their steps.
                mode, due = NO_AUTORESET, self._done.nonzero()[0]
            if self._replaced and self._replace_step(0, mode):
                return
        elif self._replaced or (mode in (DEFERRED_AUTORESET, STEP_PAST_END) and 1 in self._done.tobytes()):
            rows = [row for row in rows if not self._replace_step(row, mode)]
        counts, is_init, steps, returns = self._counts, self._is_init, self._steps, self._returns
        for row, reward, end in self._group.step(rows):
            if is_batched or is_init[row]:
                is_init[row] = False
                self._clear_flags(row)
            counts[row] += 1
            steps[row] += 1.0
            returns[row] += reward
            if due is not None and len(due):
                self._skip_steps(due)
            if end:
                self._meters[EPISODES][end[0]] += 1.0
                self._meters[RETURN_SUM][end[0]] += returns[end[0]]
                self._meters[LENGTH_SUM][end[0]] += counts[end[0]]
                self._end_episode(*end, mode)

    def mark_lost(self, rows: Sequence[int]) -> None:
        """Have the next step of each row be the marked transition of a restart."""
        self._replaced.update(dict.fromkeys(rows))

    def lacks_only_reset(self, row: int) -> bool:
        """Whether the row's last step is complete, and only its automatic reset has failed."""
        return (0 if self._group.is_batched else row) in self._unreset

    def save(self, row: int) -> dict[str, Any]:
        """Return what a checkpoint needs of one env, or one batch, besides its row of the table."""
        group = self._group
        infos = [_converted(dumps, group.info(row, is_final)) for is_final in (False, True)]
        saved = {"infos": infos, "is_lost": row in self._replaced and self._replaced[row] is None}
        return saved | {"is_new": group.is_new} if isinstance(group, BatchedEnv) else saved

    def load(self, row: int, saved: dict[str, Any]) -> None:
        """Go on from what `save` returned and the parent has added, and drop what was due for the row."""
        group = self._group
        rows: Index = row
        if isinstance(group, BatchedEnv):
            rows, group.is_new = ALL, saved["is_new"]
        for key, value in saved["columns"].items():
            self._table[key][rows] = value
        self._table[METERS][rows, RETURN] = saved["return"]
        for is_final, info in zip((False, True), saved["infos"], strict=True):
            group.set_info(row, is_final, _converted(unpickle, info))
        self._replaced.pop(row, None)
        self._unreset.discard(row)
        if saved["is_lost"]:
            self.mark_lost([row])

    def replace_next_step(self, row: int, work: Callable[[], None]) -> None:
        """Have `work` done in the place of a row's next step."""
        self._replaced[row] = work

    def _end_episode(self, rows: Index, terminated: Any, truncated: Any, mode: int) -> None:
        self._terminated[rows], self._truncated[rows], self._done[rows] = terminated, truncated, True
        # The last values are kept before the reset, because some envs reuse one array for every step.
        for current, last in self._finals:
            last[rows] = current[rows]
        try:
            self._group.end_episode(rows, mode == AUTORESET)
        except BaseException as error:
            self._faults.report(rows, error)
        else:
            if mode == AUTORESET:
                self._autoreset(rows)

    def _autoreset(self, rows: Index) -> None:
        """Start the next episodes. If that fails, the rows stay as the last step left them."""
        step_writes = len(self._faults.outbox.writes)
        try:
            self._group.autoreset(rows)
        except BaseException as error:
            for current, last in self._finals:
                current[rows] = last[rows]
            self._unreset.add(0 if self._group.is_batched else rows)
            self._faults.report(rows, error, step_writes=step_writes)
        else:
            self._start_episode(rows)

    def _start_episode(self, rows: Index) -> None:
        self._counts[rows], self._is_init[rows], self._returns[rows] = 0, True, 0.0
        self._meters[RESETS][rows] += 1.0

    def _skip_steps(self, rows: np.ndarray) -> None:
        """Take back the step that was counted for rows which have only been reset, and mark them."""
        self._start_episode(rows)
        self._steps[rows] -= 1.0
        self._skipped[rows] = True  # type: ignore[index]
        for column in self._rewards:
            column[rows] = 0

    def _clear_flags(self, rows: Index) -> None:
        for flag in self._flags:
            flag[rows] = False

    def _replace_step(self, row: int, mode: int) -> bool:
        """Do what is due in the place of a step, and say whether anything was."""
        reset_is_due = mode == DEFERRED_AUTORESET and self._done[row] and not self._is_init[row]
        if not (reset_is_due or row in self._replaced):
            if mode == STEP_PAST_END:
                self._clear_flags(row)
            return False
        if work := self._replaced.pop(row, None):
            work()
            return True
        rows: Index = ALL if self._group.is_batched else row
        if row in self._unreset:
            self._unreset.remove(row)
            if rows is ALL and not self._done.all():
                # The new batch lacks the episodes that were going on, so its next step is the lost one.
                rows, self._replaced[0] = self._done.nonzero()[0], None
            self._autoreset(rows)
            return True
        for column in self._rewards:
            column[rows] = 0
        try:
            if reset_is_due:
                self._group.autoreset(row)
                self._start_episode(row)
                self._clear_flags(row)
                return True
            self._group.lose_step(rows)
        except BaseException as error:
            self._faults.report(row, error)
            return True
        self._clear_flags(rows)
        self._counts[rows] += 1
        self._is_init[rows] = False
        for restarted in self._restarted:  # A pool without restarts has none, and may have loaded this mark.
            restarted[rows] = True
        self._end_episode(rows, False, True, mode)
        return True


def _converted(convert: Any, info: dict[str, Any]) -> dict[str, Any]:
    converted = {}
    for key, value in info.items():
        # An info decides no step, so one that holds a simulator's handle must not stop a checkpoint.
        with contextlib.suppress(Exception):
            converted[key] = convert(value)
    return converted
