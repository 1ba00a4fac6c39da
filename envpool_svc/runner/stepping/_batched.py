"""One natively batched env, which steps all of a worker's rows in one call."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from envpool_svc.envs.internal import bad_result, batch_flags, ended_twice, ignored_mask, is_reset, is_step
from envpool_svc.protocol import (
    NO_AUTORESET,
    REWARD,
    SKIPPED,
    TERMINATED,
    TRUNCATED,
    WHOLE_INFO,
    Layout,
    Meter,
    Table,
    final,
)
from envpool_svc.protocol.infos import as_columns, names, place
from envpool_svc.protocol.segment import RESET, STEP
from envpool_svc.runner import records
from envpool_svc.runner.stepping._envs import Envs
from envpool_svc.runner.stepping._episodes import Episodes, copy_info
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._values import ALL, BatchWriters, Index, action_reader
from envpool_svc.specs.internal import NEXT_STEP, SAME_STEP


class BatchedEnv(Episodes):
    """Checks and stores what a batch returns. Row 0 stands for the batch in the columns of whole infos.

    Whatever the batch's autoreset mode, a step stores the last observations of the episodes that it ends.
    With same-step autoreset, the first ones of the next episodes wait here until `_reset_ended`.
    """

    def __init__(self, envs: Envs, layout: Layout, table: Table, faults: Faults, check_bounds: bool) -> None:
        super().__init__(envs, layout, table, faults)
        self._writers = BatchWriters(layout, table, self._descriptions, check_bounds, self._outbox)
        self._read_actions = action_reader(layout.action_root, layout.description.action, table)
        self._mode, self._every = layout.description.autoreset, np.ones(len(self._done), np.bool_)
        self._observations = [table[field.key] for field in layout.observations]
        self._objects = {field.key: table[field.key] for field in layout.states if not field.shared}
        # Infos, each with the mask of the rows for which it replaces those before. Few callers ask for
        # them, so they are joined only then.
        self._infos: list[tuple[np.ndarray, Any]] = []
        self._final_infos: list[tuple[np.ndarray, Any]] = []
        self._firsts: tuple[list[np.ndarray], Any] | None = None
        self._is_new = True  # Whether the table's rows are still those of the batch's predecessor.

    def reset(self, rows: Sequence[int], seeds: Sequence[int | None], options: Sequence[Any]) -> None:
        index = ALL if len(rows) == len(self._every) else np.asarray(rows)
        if index is ALL:
            self._replaced.clear()
        self._unreset.difference_update(rows)
        self._faults.turns.seed(0, seeds[0] if index is ALL else None)
        with self._faults.attempt(0, RESET):
            self._reset(index, seeds[0], options[0])
            self._start_episode(index)
            self._clear_flags(index)

    def step(self, mode: int, rows: Sequence[int] | None = None) -> None:
        if self._mode == NEXT_STEP:
            mode = NO_AUTORESET  # Such a batch resets its finished rows itself, in the place of their steps.
        if self._replaced:
            self._replace_step(0, mode)
            return
        skipped = self._done.nonzero()[0] if self._mode == NEXT_STEP else ()
        try:
            if self._is_new and self._mode == NEXT_STEP:
                # A restart has ended every episode, so this step is the one that resets them.
                self._reset(ALL)
                end = None
            else:
                end = self._step()
        except BaseException as error:
            self._faults.report(0, error)
            return
        self._is_init[:] = False
        self._clear_flags(ALL)
        meters, rewards = self._meters, self._table[REWARD]
        self._counts += 1
        meters[Meter.STEPS] += 1.0
        meters[Meter.RETURN] += rewards[:, 0] if rewards.shape[1] == 1 else rewards.sum(1)
        if len(skipped):
            # These rows have only been reset, so their step is taken back, and marked.
            self._start_episode(skipped)
            self._clear_rewards(skipped)
            meters[Meter.STEPS][skipped] -= 1.0
            self._flags[SKIPPED][skipped] = True
        if end:
            self._count_episode(end[0])
            self._end_episode(*end, mode)

    def info(self, unit: int, final: bool) -> dict[str, Any]:
        joined: dict[str, Any] = {}
        left = self._every
        for mask, info in reversed(self._final_infos if final else self._infos):
            place(joined, len(left), as_columns(info), 0, mask & left)
            left = left & ~mask
        return joined

    def mark_lost(self, unit: int) -> None:
        super().mark_lost(unit)
        self._firsts, self._is_new = None, True

    def save(self, unit: int) -> dict[str, Any]:
        return super().save(unit) | {"is_new": self._is_new}

    def load(self, unit: int, saved: dict[str, Any]) -> None:
        super().load(unit, saved)
        self._is_new = saved["is_new"]

    def _column(self, array: Any, at: int = 0) -> Any:
        return array[:, at]

    def _rows_of(self, unit: int) -> Index:
        return ALL

    def _set_infos(self, unit: int, current: dict[str, Any], last: dict[str, Any]) -> None:
        self._infos, self._final_infos = [(self._every, current)], [(self._every, last)]

    def _repeat_autoreset(self, unit: int) -> None:
        if self._done.all():
            self._autoreset(ALL)
        else:
            # The new batch lacks the episodes that were going on, so its next step is the lost one.
            self.mark_lost(unit)
            self._autoreset(self._done.nonzero()[0])

    def _store_lost_step(self, rows: Index) -> None:
        self._store_info(self._every, {})
        # A face that takes whole infos has no batch in which to find `next/restarted`.
        self._infos = [(self._every, {"restarted": self._every})]
        self._send_info()

    def _keep_last(self, rows: Index, will_reset: bool) -> None:
        # The parent copies its own objects, since after a restart we may have none.
        if self._objects:
            for row in self._mask(rows).nonzero()[0].tolist():
                self._outbox.keep_finals(row, has_objects=True)
        mask, info = self._infos[-1]
        # With same-step autoreset, a wrapper around the batch puts its records beside the resets' infos.
        records.store_batch(self._table, rows, [info, self._firsts and self._firsts[1]])
        # Libraries that give one dict per env make new ones on each step.
        kept = info and (list(info) if isinstance(info, list) else copy_info(info))
        self._final_infos = [(mask & self._mask(rows), kept)] if kept else []
        if self._outbox.sends_whole_infos:
            self._outbox.put(final(WHOLE_INFO), 0, self.info(0, True), ("info",))

    def _reset_ended(self, rows: Index) -> None:
        if self._firsts is None:
            self._reset(rows)
            return
        (observations, info), self._firsts = self._firsts, None
        for column, first in zip(self._observations, observations, strict=True):
            column[rows] = first
        self._store_info(self._mask(rows), info)
        self._send(rows)

    def _step(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Return the rows whose episodes end in this step, with their `terminated` and `truncated`."""
        start, batch, every = self._faults.show(0, STEP), self._envs[0], self._every
        result = batch.step(self._read_actions(ALL))
        if not is_step(result, batched=True):
            raise bad_result("step", result)
        observations, rewards, terminated, truncated, info = result
        self._is_new, self._firsts = False, None
        self._writers.observation(ALL, observations)
        self._writers.reward(ALL, rewards)
        terminated = batch_flags(terminated, len(every), TERMINATED)
        truncated = batch_flags(truncated, len(every), TRUNCATED)
        self._store_info(every, info)
        ended = (done := terminated | truncated).nonzero()[0]
        if self._mode == NEXT_STEP and np.count_nonzero(self._done[ended]):
            raise ended_twice()
        if self._mode == SAME_STEP and len(ended):
            last, last_info, first_info = batch.episode_ends(info, ended)
            self._firsts = [column[ended] for column in self._observations], first_info
            self._writers.observation(ended, last)
            self._store_info(done, last_info)
        self._send(ALL)
        self._meters[Meter.STEP_SECONDS] += (perf_counter() - start) / len(every)
        return (ended, terminated[ended], truncated[ended]) if len(ended) else None

    def _reset(self, rows: Index, seed: int | None = None, options: Any = None) -> None:
        start, mask = self._faults.show(0, RESET), self._mask(rows)
        others = (~mask).nonzero()[0]
        result = self._envs[0].reset(seed, options, mask if len(others) else None)
        if not is_reset(result, batched=True):
            raise bad_result("reset", result)
        kept = [column[others] for column in self._observations]
        try:
            self._writers.observation(ALL, result[0])
            for column, before in zip(self._observations, kept, strict=True):
                if not (
                    self._is_new or column.dtype.hasobject or column[others].tobytes() == before.tobytes()
                ):
                    raise ignored_mask()
        finally:
            # Also after a fault, since the step that has led to an automatic reset is still handed out.
            for column, before in zip(self._observations, kept, strict=True):
                column[others] = before
        self._is_new = self._is_new and bool(len(others))
        self._store_info(mask if len(others) else self._every, result[1])
        self._send(rows)
        self._meters[Meter.RESET_SECONDS][rows] += (perf_counter() - start) / (len(mask) - len(others))

    def _mask(self, rows: Index) -> np.ndarray:
        mask = np.zeros_like(self._every)
        mask[rows] = True
        return mask

    def _store_info(self, mask: np.ndarray, info: Any) -> None:
        if mask is self._every:
            self._infos = [(mask, info)]
        else:
            self._infos.append((mask, info))
        sample = info if isinstance(info, dict) or not info else info[mask.argmax()]
        if not self._outbox.info_keys.issuperset(sample):
            self._outbox.note_info_keys(dict.fromkeys(names(sample)))
            self._outbox.info_keys.update(sample)
        if self._writers.info:
            self._writers.info(mask, info)

    def _send(self, rows: Index) -> None:
        for key, column in self._objects.items():
            for row in self._mask(rows).nonzero()[0].tolist():
                self._outbox.put(key, row, column[row])
        self._send_info()

    def _send_info(self) -> None:
        if self._outbox.sends_whole_infos:
            self._outbox.put(WHOLE_INFO, 0, self.info(0, False), ("info",))
