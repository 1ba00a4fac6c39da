"""The step loop, and the only implementation of autoreset."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from numpy import ndarray

from envpool_svc.envs.internal import bad_reset, bad_step
from envpool_svc.exchange import (
    EPISODES,
    IS_INIT,
    LENGTH_SUM,
    METERS,
    RESET_SECONDS,
    RESETS,
    RETURN_SUM,
    REWARD,
    STEP_COUNT,
    STEP_SECONDS,
    STEPS,
    Key,
    Layout,
    Table,
    final,
)
from envpool_svc.exchange.messages import InfoKeys, Objects
from envpool_svc.exchange.segment import ENV, IDLE, PHASE, RESET, SINCE, STEP
from envpool_svc.exchange.wire import AUTORESET, DEFERRED_AUTORESET
from envpool_svc.specs.internal import Description, Mismatch, conform_flag
from envpool_workers.stepping._values import Write, Writers, action_reader, is_read_in_place

_MOST_INFO_KEYS = 256
_LOST, _SKIPPED = range(2)
_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64})


class Step(Protocol):
    def __call__(self, mode: int, rows: Sequence[int] = ...) -> None:
        """Step some rows, or all, and send what the side channel has to carry."""


class Stepper:
    """Steps and resets one worker's envs, and writes their rows. Rows count from the worker's first env."""

    def __init__(
        self,
        envs: list[Any],
        first: int,
        descriptions: Sequence[Description],
        layout: Layout,
        columns: Table,
        board: memoryview[float],
        check_bounds: bool,
        emit: Callable[[Any], None],
        fail: Callable[[int, BaseException], None],
    ) -> None:
        self.columns = columns
        self.infos: list[dict[str, Any] | None] = [None] * len(envs)
        self.final_infos: list[dict[str, Any] | None] = [None] * len(envs)
        self._irregular: dict[int, int] = {}  # The rows whose next step is _LOST or _SKIPPED.
        self._envs, self._first = envs, first
        self._board = board
        self._emit = emit
        self._fail = fail
        self._returns = [0.0] * len(envs)
        self._seen_info_keys: set[object] = set()

        shared = layout.description
        self._writers = writers = Writers(columns, check_bounds, emit)
        self.outbox = writers.outbox
        observations = [own.observation for own in descriptions]
        self._write_observation = writers.tree(layout.observation_root, shared.observation, observations)
        self._plain_observations = None if check_bounds else columns.get(layout.observation_root)
        rewards = [own.reward for own in descriptions]
        self._write_reward = writers.tree(layout.reward_root, shared.reward, rewards, reward=True)
        self._write_declared: Write | None = None
        if layout.infos:
            self._write_declared = writers.infos(layout.info_spec, [own.info for own in descriptions])
        self._read_actions = action_reader(layout.action_root, shared.action, columns)
        self._plain_actions = columns[layout.action_root] if is_read_in_place(shared.action) else None

        self._finals = [
            (columns[field.key], columns[final(field.key)]) for field in layout.states if field.shared
        ]
        self._has_objects = len(self._finals) < len(layout.states)
        self._has_scalars = any(field.shared and not field.spec.shape for field in layout.observations)
        self._holding_final: set[int] = set()  # As `writers.holding`, for the info of an episode's end.
        self._outcomes = [columns[field.key] for field in layout.rewards]
        self._reward_width = columns[REWARD].shape[1]
        is_plain = len(layout.rewards) == self._reward_width == 1 and not check_bounds
        self._plain_rewards = _NUMBERS if is_plain else frozenset()

        # A memoryview stores one number several times faster than an array does.
        def flat(key: Key) -> Any:
            return columns[key].reshape(-1).data

        self._rewards, self._counts = flat(REWARD), flat(STEP_COUNT)
        self._is_init = flat(IS_INIT)
        self._flags = [flat(field.key) for field in layout.flags]
        self._meters: list[Any] = [row.data for row in columns[METERS]]
        self.send_whole_infos(False)

    def send_whole_infos(self, wanted: bool) -> None:
        """Choose whether each step and reset sends its info dict to the parent."""
        self._whole_infos = wanted
        self._resend_infos(range(len(self._envs)))
        self._write_info = self._writers.whole_info(self._write_declared) if wanted else self._write_declared
        self.step = self._compile()

    def reset(self, row: int, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Start a new episode at the caller's request."""
        self._irregular.pop(row, None)
        self._resend_infos([row])
        self._start_episode(row, {"seed": seed, "options": options})
        self._clear_flags(row)

    def mark_lost(self, rows: Sequence[int]) -> None:
        """Have the next step of each row be the marked transition of a restart."""
        self._irregular.update(dict.fromkeys(rows, _LOST))

    def skip(self, row: int) -> None:
        """Leave out the next step of a row that has failed already."""
        self._irregular[row] = _SKIPPED

    def send_objects(self) -> None:
        """Send what waits in the outbox."""
        self._emit(Objects([(key, self._first + row, data) for key, row, data in self.outbox]))
        self.outbox.clear()

    def _resend_infos(self, rows: Sequence[int]) -> None:
        # What a failed step had to send was dropped, so what the parent holds is no longer known.
        if self._whole_infos:
            self._writers.holding.update(rows)
            self._holding_final.update(rows)

    def _compile(self) -> Step:
        # An env's step, or another worker's turn, leaves the CPU's caches cold. So each object that this
        # touches has a price: the usual case calls nothing else, and the rest is reached through `self`.
        envs, board, infos, meters, returns = self._envs, self._board, self.infos, self._meters, self._returns
        counts, irregular, outbox = self._counts, self._irregular, self.outbox
        wants_every_info = self._write_declared or self._writers.holding
        # Any other reward is stored by its writer.
        plain_reward, rewards = float if self._plain_rewards else None, self._rewards
        plain_actions = self._plain_actions
        # An observation that is one array, already as declared, is stored without a call.
        observations: list[np.ndarray] = []
        dtype = shape = None
        if (column := self._plain_observations) is not None and column.ndim > 1:
            observations, dtype, shape = list(column), column.dtype, column.shape[1:]

        def step(mode: int, rows: Sequence[int] = range(len(envs))) -> None:
            if irregular or (mode == DEFERRED_AUTORESET and 1 in self._flags[2].tobytes()):
                rows = [row for row in rows if not self._replace_step(row, mode)]
            actions = self._read_actions(rows) if plain_actions is None else plain_actions
            board[SINCE] = start = perf_counter()
            board[PHASE] = STEP
            for row in rows:
                board[ENV] = row
                try:
                    result = envs[row].step(actions[row])
                    try:
                        observation, reward, terminated, truncated, info = result
                    except (TypeError, ValueError):
                        raise bad_step(result) from None
                    if (
                        type(observation) is ndarray
                        and observation.dtype is dtype
                        and observation.shape == shape
                    ):
                        observations[row][...] = observation
                    else:
                        self._write_observation(row, observation)
                    if type(reward) is plain_reward:
                        rewards[row] = reward
                    else:
                        reward = self._store_reward(row, reward)
                    if type(info) is not dict or info or wants_every_info:
                        if not isinstance(info, dict):
                            raise bad_step(result)
                        self._store_info(row, info)
                    infos[row] = info
                    if terminated is not False or truncated is not False:
                        terminated, truncated = _flag("terminated", terminated), _flag("truncated", truncated)
                    if not (count := counts[row]):
                        self._is_init[row] = False
                        self._clear_flags(row)
                    counts[row] = count + 1
                    returns[row] += reward
                    meter = meters[row]
                    meter[STEPS] += 1.0
                    meter[STEP_SECONDS] += (end := perf_counter()) - start
                    start = end
                    if terminated or truncated:
                        meter[EPISODES] += 1.0
                        meter[RETURN_SUM] += returns[row]
                        meter[LENGTH_SUM] += count + 1
                        self._end_episode(row, observation, terminated, truncated, mode)
                        start = perf_counter()
                except BaseException as error:
                    self._fail(row, error)
                    board[PHASE] = STEP
                    start = perf_counter()
            if outbox:
                self.send_objects()
            board[SINCE] = start  # The parent orders results by this.
            board[PHASE] = IDLE

        return step

    def _end_episode(
        self, row: int, observation: object, terminated: bool, truncated: bool, mode: int
    ) -> None:
        flags = self._flags
        flags[0][row], flags[1][row], flags[2][row] = terminated, truncated, True
        # Keep the last values before resetting: some envs reuse one array or dict for every step.
        for current, last in self._finals:
            last[row] = current[row]
        if self._whole_infos:
            self._send_end(row, observation, mode)
        elif self._has_objects:
            self.outbox.append((None, row, b""))
        info = self.infos[row]
        self.final_infos[row] = _snapshot(info) if info else {}
        if mode == AUTORESET:
            self._start_episode(row, {})
            self._board[PHASE] = STEP

    def _send_end(self, row: int, observation: object, mode: int) -> None:
        has_info = row in self._writers.holding
        if has_info or self._has_objects or row in self._holding_final:
            self.outbox.append((None, row, b""))
            (self._holding_final.add if has_info else self._holding_final.discard)(row)
        if self._has_scalars and mode == AUTORESET:
            self._writers.last_observation(row, observation)

    def _start_episode(self, row: int, arguments: dict[str, Any]) -> None:
        board = self._board
        board[SINCE] = start = perf_counter()
        board[ENV] = row
        board[PHASE] = RESET
        result = self._envs[row].reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise bad_reset(result)
        observation, info = result
        self._write_observation(row, observation)
        self._store_info(row, info)
        self.infos[row] = info
        self._counts[row] = 0
        self._is_init[row] = True
        self._returns[row] = 0.0
        meter = self._meters[row]
        meter[RESETS] += 1.0
        meter[RESET_SECONDS] += perf_counter() - start

    def _replace_step(self, row: int, mode: int) -> bool:
        """Do what is due instead of a step, if anything is: a deferred reset, or marking a lost step."""
        reset_is_due = mode == DEFERRED_AUTORESET and self._flags[2][row] and not self._is_init[row]
        instead = self._irregular.pop(row, None)
        if instead == _SKIPPED or not (reset_is_due or instead == _LOST):
            return instead == _SKIPPED
        try:
            for column in self._outcomes:
                column[row] = 0
            if instead == _LOST:
                self._resend_infos([row])
            if reset_is_due:
                self._start_episode(row, {})
                self._clear_flags(row)
                return True
            self.infos[row] = {}
            if self._write_info:
                # Those who take whole infos have no batch in which to find `next/restarted`.
                self._write_info(row, {"restarted": True} if self._whole_infos else {})
            self._counts[row] += 1
            self._is_init[row] = False
            self._flags[3][row] = True
            self._end_episode(row, None, False, True, mode)
        except BaseException as error:
            self._fail(row, error)
        return True

    def _clear_flags(self, row: int) -> None:
        for flag in self._flags:
            flag[row] = False

    def _store_reward(self, row: int, reward: Any) -> float:
        """Store a reward that is not a plain float, and return its sum."""
        if type(reward) in self._plain_rewards:
            self._rewards[row] = number = float(reward)
            return number
        self._write_reward(row, reward)
        return sum(self._rewards[row * self._reward_width : (row + 1) * self._reward_width])

    def _store_info(self, row: int, info: dict[str, Any]) -> None:
        seen = self._seen_info_keys
        if not seen.issuperset(info) and (
            new := [key for key in info if key not in seen][: _MOST_INFO_KEYS - len(seen)]
        ):
            seen.update(new)
            self._emit(InfoKeys([str(key) for key in new]))
        if self._write_info:
            self._write_info(row, info)


def _flag(name: str, value: object) -> bool:
    if type(value) is bool or type(value) is np.bool_:
        return bool(value)
    try:
        return conform_flag(value)
    except Mismatch as mismatch:
        mismatch.path = ("next", name)
        raise


def _snapshot(info: dict[str, Any]) -> dict[str, Any]:
    try:
        return copy.deepcopy(info)
    except Exception:
        # An info that holds a simulator's handle must not stop a pool that never asks for it.
        return dict(info)
