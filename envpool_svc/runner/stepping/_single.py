"""A worker's ordinary envs, which step one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from envpool_svc.envs.internal import bad_result, is_reset
from envpool_svc.protocol import (
    DEFERRED_AUTORESET,
    RECORD,
    RECORD_LENGTH,
    REWARD,
    STEP_PAST_END,
    Layout,
    Meter,
    Table,
)
from envpool_svc.protocol.messages import LoanOptions, NoOptions
from envpool_svc.protocol.segment import ENV, PHASE, RESET, SINCE, STEP
from envpool_svc.runner import records
from envpool_svc.runner.stepping._bounds import Bounds
from envpool_svc.runner.stepping._envs import Envs
from envpool_svc.runner.stepping._episodes import Episodes, copy_info
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._values import Writers, action_reader, is_read_in_place
from envpool_svc.specs.internal import MAX_REWARD, Mismatch, conform_flag

_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64})


class SingleEnvs(Episodes):
    """Checks and stores what single envs return: observations, rewards and infos."""

    def __init__(self, envs: Envs, layout: Layout, table: Table, faults: Faults, check_bounds: bool) -> None:
        super().__init__(envs, layout, table, faults)
        writers = Writers(layout, table, self._descriptions, check_bounds, self._outbox)
        self._write_observation, self._write_reward = writers.observation, writers.reward
        self._write_declared = writers.info
        self._bounds = Bounds(layout, table, self._descriptions) if check_bounds else None
        self._has_objects = not all(field.shared for field in layout.states)
        self._has_scalars = any(field.shared and not field.spec.shape for field in layout.observations)
        self._record_lengths = self._column(table[RECORD], RECORD_LENGTH)
        self._reward_values: Any = table[REWARD].reshape(-1).data
        self._reward_width = table[REWARD].shape[1]
        self._infos: list[dict[str, Any]] = [{} for _ in self._envs]
        self._final_infos: dict[int, dict[str, Any]] = {}
        self._last_observation: object = None  # It is kept from an episode's last step until `_keep_last`.
        self._max_steps: dict[int, int] = {}  # For the rows whose episodes the parent may cut.
        self.given_actions: list[Sequence[Any]] = []  # May hold the next step's, in the place of the table's.
        self.step = self._compile_step(layout, table)  # type: ignore[method-assign]

    def reset(self, rows: Sequence[int], seeds: Sequence[int | None], options: Sequence[Any]) -> None:
        self.given_actions.clear()  # An interrupt may have come between the actions and their step.
        for row, seed, own in zip(rows, seeds, options, strict=True):
            self._replaced.pop(row, None)
            self._unreset.discard(row)
            self._keep_cut_info(row)
            own = self._take_terms(row, own)
            self._outbox.resend_info(row)
            self._faults.turns.seed(row, seed)
            self._reset_now(row, {"seed": seed} if type(own) is NoOptions else {"seed": seed, "options": own})

    def info(self, unit: int, final: bool) -> dict[str, Any]:
        self._keep_cut_info(unit)
        return self._final_infos.get(unit, {}) if final else self._infos[unit]

    def _compile_step(self, layout: Layout, table: Table) -> Callable[..., None]:
        # An env's step leaves the CPU's caches cold, so each object that this loop touches has a price.
        # The common case therefore uses only these locals, and calls nothing but the env.
        envs, infos, rewards, all_rows = self._envs, self._infos, self._reward_values, range(len(self._envs))
        status, turns, replaced, bounds = (
            self._faults.status,
            self._faults.turns,
            self._replaced,
            self._bounds,
        )
        counts, is_init, meters = self._counts, self._is_init, self._meters
        steps, seconds, returns = meters[Meter.STEPS], meters[Meter.STEP_SECONDS], meters[Meter.RETURN]
        wants_every_info = self._write_declared or self._outbox.holding
        outbox, has_known_keys = self._outbox, self._outbox.info_keys.issuperset
        is_plain = len(layout.rewards) == self._reward_width == 1
        plain_reward, plain_rewards = (float, _NUMBERS) if is_plain else (None, frozenset())
        least, most = -MAX_REWARD, MAX_REWARD
        action_spec = layout.description.action
        given: list[Any] = self.given_actions
        read_action = action_reader(layout.action_root, action_spec, table)
        plain_actions: Any = table[layout.action_root] if is_read_in_place(action_spec) else None
        is_array = bool(action_spec.shape) and action_spec.dtype != object
        # A memoryview checks a vector's dtype and length, and stores it, faster than NumPy only stores it.
        vectors: list[Any] = []
        column = table.get(layout.observation_root)
        if column is not None and column.ndim == 2 and column.dtype.kind in "biuf":
            vectors = [row.data for row in column]
        vector, whole = np.ndarray if vectors else None, slice(None)

        def step(mode: int, rows: Sequence[int] | None = None) -> None:
            rows = all_rows if rows is None else rows
            if replaced or (mode in (DEFERRED_AUTORESET, STEP_PAST_END) and 1 in self._done.tobytes()):
                rows = self._rows_for_envs(rows, mode)
            if (actions := given.pop() if given else plain_actions) is None:
                is_one_copy = is_array and len(rows) == len(envs)
                actions = read_action(whole) if is_one_copy else {row: read_action(row) for row in rows}
            status[SINCE] = start = perf_counter()
            status[PHASE] = STEP
            for row in rows:
                status[ENV] = row
                if turns.before_step:
                    if (switch := turns.switch) is not None:  # A call would cost a cheap env 1% more.
                        switch.native[0] = switch.python[0] = switch.addresses[row]
                    else:
                        turns.before_step(row)
                has_ended = False
                try:
                    result = envs[row].step(actions[row])
                    try:
                        observation, reward, terminated, truncated, info = result
                    except (TypeError, ValueError):
                        raise bad_result("step", result) from None
                    if type(observation) is vector:
                        try:
                            vectors[row][whole] = observation
                        except ValueError:
                            self._write_observation(row, observation)
                    else:
                        self._write_observation(row, observation)
                    if type(reward) is plain_reward and least <= reward <= most:
                        rewards[row] = reward
                    elif type(reward) in plain_rewards and least <= float(reward) <= most:
                        rewards[row] = reward = float(reward)
                    else:
                        reward = self._store_reward(row, reward)
                    if (
                        type(info) is not dict
                        or wants_every_info
                        or (info and (outbox.sends_whole_infos or not has_known_keys(info)))
                    ):
                        if not isinstance(info, dict):
                            raise bad_result("step", result)
                        self._store_info(row, info)
                    infos[row] = info
                    if terminated is not False or truncated is not False:
                        if type(terminated) is not bool:
                            terminated = _flag("terminated", terminated)
                        if type(truncated) is not bool:
                            truncated = _flag("truncated", truncated)
                        # A last step's bounds are checked now, since its reset overwrites the row.
                        if (has_ended := terminated or truncated) and bounds:
                            bounds.check(row)
                except BaseException as error:
                    self._faults.report(row, error)
                    start = perf_counter()
                    continue
                seconds[row] += (now := perf_counter()) - start
                start = now
                if is_init[row]:
                    is_init[row] = False
                    self._clear_flags(row)
                counts[row] += 1
                steps[row] += 1.0
                returns[row] += reward
                if has_ended:
                    self._last_observation = observation
                    self._count_episode(row)
                    self._end_episode(row, terminated, truncated, mode)
                    start, status[PHASE] = perf_counter(), STEP
            if bounds and rows:
                self._check_bounds(bounds, rows)

        return step

    def _rows_for_envs(self, rows: Sequence[int], mode: int) -> list[int]:
        """Do what is due in the place of some steps, and return the rows whose steps reach their envs."""
        left = []
        for row in rows:
            is_finished = self._done[row] and not self._is_init[row]
            if mode == DEFERRED_AUTORESET and is_finished and not self._replaced.get(row):
                self._replaced.pop(row, None)
                self._clear_rewards(row)
                self._reset_now(row)
            elif row in self._replaced:
                self._replace_step(row, mode)
            else:
                left.append(row)
                if mode == STEP_PAST_END:
                    self._clear_flags(row)
        return left

    def _check_bounds(self, bounds: Bounds, rows: Sequence[int]) -> None:
        """Fail those of the rows that have just stepped whose values are out of bounds."""
        for row in bounds.suspects(rows):
            try:
                if not self._faults.has_failed(row):
                    bounds.check(row)
            except Mismatch as mismatch:
                # A step that fails is not counted.
                self._counts[row] -= 1
                self._meters[Meter.STEPS][row] -= 1.0
                self._faults.report(row, mismatch)

    def _reset_now(self, row: int, arguments: dict[str, Any] | None = None) -> None:
        """Start an episode that no flag of the row's last step belongs to."""
        try:
            self._reset_ended(row, arguments)
        except BaseException as error:
            self._faults.report(row, error)
        else:
            self._start_episode(row)
            self._clear_flags(row)

    def _column(self, array: Any, at: int = 0) -> Any:
        return array[:, at].data  # A memoryview stores one number several times faster than an array does.

    def _rows_of(self, unit: int) -> int:
        return unit

    def _set_infos(self, unit: int, current: dict[str, Any], last: dict[str, Any]) -> None:
        self._take_terms(unit, None)  # Loading a state ends a loan, as a reset does.
        self._infos[unit], self._final_infos[unit] = current, last

    def _store_lost_step(self, row: int) -> None:
        self._outbox.resend_info(row)
        self._infos[row], self._last_observation = {}, None
        if self._write_declared:
            self._write_declared(row, {})
        # A face that takes whole infos has no batch in which to find `next/restarted`.
        self._outbox.whole_info(row, {"restarted": True})

    def _keep_last(self, row: int, will_reset: bool) -> None:
        if self._has_objects or self._outbox.sends_whole_infos:
            self._outbox.keep_finals(row, self._has_objects)
            if self._has_scalars and will_reset:
                self._outbox.last_observation(row, self._last_observation)
        self._record_lengths[row], self._final_infos[row], self._last_observation = 0.0, {}, None
        if info := self._infos[row]:
            records.store(self._table, row, info)
            self._final_infos[row] = copy_info(info)

    def _reset_ended(self, row: int, arguments: dict[str, Any] | None = None) -> None:
        env, start = self._envs[row], self._faults.show(row, RESET)
        if not is_reset(result := env.reset(**arguments) if arguments else env.reset()):
            raise bad_result("reset", result)
        observation, info = result
        self._write_observation(row, observation)
        if self._bounds:
            self._bounds.check(row, with_rewards=False)
        if info or self._write_declared or self._outbox.holding:
            self._store_info(row, info)
        self._infos[row] = info
        self._meters[Meter.RESET_SECONDS][row] += perf_counter() - start

    def _take_terms(self, row: int, options: Any) -> Any:
        """Apply what a loan asks for along with a reset, or end that. Return the env's own options."""
        terms = options if type(options) is LoanOptions else LoanOptions(options)
        self._outbox.set_leased(row, terms.whole_infos)
        self._max_steps.pop(row, None)
        if terms.max_steps:
            self._max_steps[row] = terms.max_steps
        return terms.options

    def _keep_cut_info(self, row: int) -> None:
        """If the parent has cut the row's episode, make its last info the final one."""
        if self._counts[row] == self._max_steps.get(row):
            self._final_infos[row] = copy_info(self._infos[row])
            del self._max_steps[row]

    def _store_reward(self, row: int, reward: Any) -> float:
        """Store a reward that is not one plain number, and return its sum."""
        self._write_reward(row, reward)
        return sum(self._reward_values[row * self._reward_width : (row + 1) * self._reward_width])

    def _store_info(self, row: int, info: dict[str, Any]) -> None:
        if not self._outbox.info_keys.issuperset(info):
            self._outbox.note_info_keys(info)
        if self._write_declared:
            self._write_declared(row, info)
        if self._outbox.sends_whole_infos:
            self._outbox.whole_info(row, info)


def _flag(name: str, value: object) -> bool:
    if type(value) is np.bool_:
        return bool(value)
    try:
        return conform_flag(value)
    except Mismatch as mismatch:
        mismatch.path = ("next", name)
        raise
