"""One natively batched env, which steps all of a worker's rows in one call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from envpool_svc.envs.internal import (
    bad_reset,
    bad_step,
    batch_flags,
    build_batch,
    ended_twice,
    ignored_mask,
    is_reset,
    is_step,
)
from envpool_svc.protocol import (
    DONE,
    METERS,
    RESET_SECONDS,
    REWARD,
    STEP_SECONDS,
    TERMINATED,
    TRUNCATED,
    WHOLE_INFO,
    Layout,
    Table,
    final,
)
from envpool_svc.protocol.infos import as_columns, names, place
from envpool_svc.protocol.messages import Described
from envpool_svc.protocol.segment import CLOSE, FACTORY, IMPORT, RESET, STEP
from envpool_svc.runner import records
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.saving import Builder
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._outbox import Outbox
from envpool_svc.runner.stepping._single import _pack_description, _snapshot
from envpool_svc.runner.stepping._values import ALL, BatchWriters, End, Index, batch_action_reader
from envpool_svc.specs.internal import NEXT_STEP, SAME_STEP


class BatchedEnv:
    """See SingleEnvs. Row 0 stands for the batch in `envs`, in faults and in the columns of whole infos.

    Whatever the batch's autoreset mode, a step stores the last observations of the episodes that it ends.
    With same-step autoreset, the first ones of the next episodes wait here until `autoreset`.
    """

    is_batched = True

    def __init__(self, indices: range, factories: Factories, outbox: Outbox, faults: Faults) -> None:
        self.envs: list[Any] = [None]
        self._indices, self._factories, self._outbox, self._faults = indices, factories, outbox, faults
        self._builder = Builder()
        self._every = np.ones(len(indices), np.bool_)
        # Infos, each with the mask of the rows for which it replaces those before. Few callers ask for
        # them, so they are joined only then.
        self._infos: list[tuple[np.ndarray, Any]] = []
        self._final_infos: list[tuple[np.ndarray, Any]] = []
        self._firsts: tuple[list[np.ndarray], Any] | None = None
        self.is_new = True  # Whether the table's rows are still those of the batch's predecessor.

    def build(self, rows: Sequence[int]) -> None:
        first, count = self._indices.start, len(self._indices)
        with self._faults.attempt(0, IMPORT):
            make = self._factories.bind(first)
            self._faults.show(0, FACTORY)
            self.envs[0] = self._builder.build(first, make, lambda make: build_batch(make, count))
            self.is_new = True
            self._builder.settle()
            self._outbox.emit(Described(first, _pack_description(self.envs[0].description)))

    def attach(self, layout: Layout, table: Table, check_bounds: bool) -> None:
        # After a restart, the factory may have failed. The parent will ask for the batch again.
        shared = layout.description
        own = self.envs[0].description if self.envs[0] else shared
        writers = BatchWriters(table, check_bounds, self._outbox)
        self._write_observations = writers.tree(
            layout.observation_root, shared.observation, [own.observation]
        )
        self._write_rewards = writers.tree(layout.reward_root, shared.reward, [own.reward], reward=True)
        self._write_declared = writers.infos(layout.info_spec, [own.info])
        self._read_actions = batch_action_reader(layout.action_root, shared.action, table)
        self._table = table
        self._mode, self._done, self._rewards = shared.autoreset, table[DONE][:, 0], table[REWARD]
        self._observations = [table[field.key] for field in layout.observations]
        self._objects = {field.key: table[field.key] for field in layout.states if not field.shared}
        self._step_seconds, self._reset_seconds = (
            table[METERS][:, at] for at in (STEP_SECONDS, RESET_SECONDS)
        )

    def reset(self, rows: Index, seeds: Sequence[int | None], options: Sequence[Any]) -> Iterator[Index]:
        self._faults.turns.seed(0, seeds[0] if rows is ALL else None)
        try:
            self._reset(rows, seeds[0], options[0])
        except BaseException as error:
            self._faults.report(0, error)
        else:
            yield rows

    def step(self, rows: Sequence[int]) -> Iterator[tuple[Index, Any, End | None]]:
        try:
            if self.is_new and self._mode == NEXT_STEP:
                # A restart has ended every episode, so this step is the one that resets them.
                self._reset(ALL)
                end = None
            else:
                end = self._step()
        except BaseException as error:
            self._faults.report(0, error)
        else:
            rewards = self._rewards
            yield ALL, rewards[:, 0] if rewards.shape[1] == 1 else rewards.sum(1), end

    def give_actions(self, actions: Sequence[Any] | None) -> None:
        raise NotImplementedError("Only PoolVectorEnv passes actions apart from the table, to single envs.")

    def set_info(self, row: int, final: bool, info: dict[str, Any]) -> None:
        (self._final_infos if final else self._infos)[:] = [(self._every, info)]

    def lose_step(self, rows: Index) -> None:
        self._firsts, self.is_new = None, True
        self._store_info(self._every, {})
        # A face that takes whole infos has no batch in which to find `next/restarted`.
        self._infos = [(self._every, {"restarted": self._every})]
        self._send_info()

    def end_episode(self, rows: Index, will_reset: bool) -> None:
        # The parent copies its own objects, since after a restart we may have none.
        for row in self._mask(rows).nonzero()[0].tolist() if self._objects else ():
            self._outbox.keep_finals(row, has_objects=True)
        mask, info = self._infos[-1]
        # With same-step autoreset, a wrapper around the batch puts its records beside the resets' infos.
        records.store_batch(self._table, rows, [info, self._firsts and self._firsts[1]])
        # Libraries that give one dict per env make new ones on each step.
        kept = info and (list(info) if isinstance(info, list) else _snapshot(info))
        self._final_infos = [(mask & self._mask(rows), kept)] if kept else []
        if self._outbox.sends_whole_infos:
            self._outbox.put(final(WHOLE_INFO), 0, self.info(0, True), ("info",))

    def autoreset(self, rows: Index) -> None:
        if self._firsts is None:
            self._reset(rows)
            return
        (observations, info), self._firsts = self._firsts, None
        for column, first in zip(self._observations, observations, strict=True):
            column[rows] = first
        self._store_info(self._mask(rows), info)
        self._send(rows)

    def info(self, row: int, final: bool) -> dict[str, Any]:
        joined: dict[str, Any] = {}
        left = self._every
        for mask, info in reversed(self._final_infos if final else self._infos):
            place(joined, len(left), as_columns(info), 0, mask & left)
            left = left & ~mask
        return joined

    def close(self, rows: Sequence[int]) -> None:
        batch, self.envs[0] = self.envs[0], None
        with self._faults.attempt(0, CLOSE):
            if batch is not None:
                batch.close()

    def _step(self) -> End | None:
        start, batch, every = self._faults.show(0, STEP), self.envs[0], self._every
        result = batch.step(self._read_actions())
        if not is_step(result, batched=True):
            raise bad_step(result)
        observations, rewards, terminated, truncated, info = result
        self.is_new, self._firsts = False, None
        self._write_observations(ALL, observations)
        self._write_rewards(ALL, rewards)
        terminated = batch_flags(terminated, len(every), TERMINATED)
        truncated = batch_flags(truncated, len(every), TRUNCATED)
        self._store_info(every, info)
        ended = (done := terminated | truncated).nonzero()[0]
        if self._mode == NEXT_STEP and np.count_nonzero(self._done[ended]):
            raise ended_twice()
        if self._mode == SAME_STEP and len(ended):
            last, last_info, first_info = batch.episode_ends(info, ended)
            self._firsts = [column[ended] for column in self._observations], first_info
            self._write_observations(ended, last)
            self._store_info(done, last_info)
        self._send(ALL)
        self._step_seconds += (perf_counter() - start) / len(every)
        return (ended, terminated[ended], truncated[ended]) if len(ended) else None

    def _reset(self, rows: Index, seed: int | None = None, options: Any = None) -> None:
        start, mask = self._faults.show(0, RESET), self._mask(rows)
        others = (~mask).nonzero()[0]
        result = self.envs[0].reset(seed, options, mask if len(others) else None)
        if not is_reset(result, batched=True):
            raise bad_reset(result)
        kept = [column[others] for column in self._observations]
        try:
            self._write_observations(ALL, result[0])
            for column, before in () if self.is_new else zip(self._observations, kept, strict=True):
                if not (column.dtype.hasobject or column[others].tobytes() == before.tobytes()):
                    raise ignored_mask()
        finally:
            # Also after a fault, since the step that has led to an automatic reset is still handed out.
            for column, before in zip(self._observations, kept, strict=True):
                column[others] = before
        self.is_new = self.is_new and bool(len(others))
        self._store_info(mask if len(others) else self._every, result[1])
        self._send(rows)
        self._reset_seconds[rows] += (perf_counter() - start) / (len(mask) - len(others))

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
        if self._write_declared:
            self._write_declared(mask, info)

    def _send(self, rows: Index) -> None:
        for key, column in self._objects.items():
            for row in self._mask(rows).nonzero()[0].tolist():
                self._outbox.put(key, row, column[row])
        self._send_info()

    def _send_info(self) -> None:
        if self._outbox.sends_whole_infos:
            self._outbox.put(WHOLE_INFO, 0, self.info(0, False), ("info",))
