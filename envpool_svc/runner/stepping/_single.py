"""A worker's ordinary envs, which step one after another."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import pickle
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from envpool_svc.envs.internal import bad_reset, bad_step, describe, is_reset
from envpool_svc.errors import LimitError, SpecError
from envpool_svc.protocol import (
    METERS,
    RECORD,
    RECORD_LENGTH,
    RESET_SECONDS,
    REWARD,
    STEP_COUNT,
    STEP_SECONDS,
    Layout,
    Table,
)
from envpool_svc.protocol.messages import Described, LoanOptions, NoOptions, pack
from envpool_svc.protocol.segment import CLOSE, ENV, FACTORY, IMPORT, PHASE, RESET, SINCE, STEP
from envpool_svc.runner import records
from envpool_svc.runner.awaiting import awaited
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.saving import Builder
from envpool_svc.runner.stepping._bounds import Step, with_bounds
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._neighbours import Neighbours
from envpool_svc.runner.stepping._outbox import Outbox
from envpool_svc.runner.stepping._values import End, Writers, action_reader, is_read_in_place
from envpool_svc.specs.internal import MAX_REWARD, Description, Mismatch, conform_flag

_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64})


class SingleEnvs:
    """A worker's envs, behind one batched `reset` and `step`. BatchedEnv has the same methods.

    It checks and stores what envs return: observations, rewards and infos. It reports an env's exception to
    `Faults`, and leaves that row out of what it yields.

    Args:
        indices: the envs' numbers in the pool.

    Attributes:
        envs: for each row, the object that remote calls reach, or None while there is none.
        step: steps rows with the actions in the table, and yields each as it ends, with its summed reward.
    """

    is_batched = False

    def __init__(
        self, indices: range, factories: Factories, outbox: Outbox, faults: Faults, neighbours: Neighbours
    ) -> None:
        self.envs: list[Any] = [None] * len(indices)
        self._indices, self._factories, self._outbox = indices, factories, outbox
        self._faults, self._status = faults, faults.status
        self._neighbours, self._builder = neighbours, Builder()
        self._descriptions: list[Description | None] = [None] * len(indices)
        self._infos: list[dict[str, Any] | None] = [None] * len(indices)
        self._final_infos: list[dict[str, Any] | None] = [None] * len(indices)
        self._last_observations: dict[int, object] = {}  # Each is kept from a last step until `end_episode`.
        self._max_steps: dict[int, int] = {}  # For the rows whose episodes the parent may cut.
        self._given: list[Sequence[Any]] = []  # Holds the actions from `give_actions` until the step.

    def build(self, rows: Sequence[int]) -> None:
        """Call the factories of these rows, and describe each env to the parent."""
        for row in rows:
            with self._faults.attempt(row, IMPORT):
                make = self._factories.bind(self._indices[row])
                self._faults.show(row, FACTORY)
                finish = functools.partial(self._neighbours.build, self._indices[row])
                self.envs[row] = env = self._builder.build(self._indices[row], make, finish)
                self._faults.turns.note_env(env)
                self._descriptions[row] = description = describe(env)
                self._outbox.emit(Described(self._indices[row], _pack_description(description)))
                if row == 0 and _is_past_a_limit(description, len(rows)):
                    return  # The parent refuses the pool on reading that description.
        self._builder.settle()

    def attach(self, layout: Layout, table: Table, check_bounds: bool) -> None:
        """Take the worker's rows of the table."""
        # After a restart, a factory may have failed. The parent will ask for that env again.
        own, shared = [each or layout.description for each in self._descriptions], layout.description
        writers = Writers(table, check_bounds, self._outbox)
        observations = layout.observation_root, shared.observation, [each.observation for each in own]
        self._write_first_observation = writers.tree(*observations)
        step_writers = writers.without_array_bounds()  # `with_bounds` checks those, by the column.
        self._write_observation = step_writers.tree(*observations)
        self._write_reward = step_writers.tree(
            layout.reward_root, shared.reward, [each.reward for each in own], reward=True
        )
        self._write_declared = writers.infos(layout.info_spec, [each.info for each in own])
        self._has_objects = not all(field.shared for field in layout.states)
        self._has_scalars = any(field.shared and not field.spec.shape for field in layout.observations)
        self._rewards: Any = table[REWARD].reshape(-1).data
        self._reward_width = table[REWARD].shape[1]
        self._table = table
        self._reset_seconds: Any = table[METERS][:, RESET_SECONDS].data
        self._record_lengths: Any = table[RECORD][:, RECORD_LENGTH].data
        step = self._compile_step(layout, table)
        self.step = with_bounds(step, layout, table, own, self._faults) if check_bounds else step

    def reset(
        self, rows: Sequence[int], seeds: Sequence[int | None], options: Sequence[Any]
    ) -> Iterator[int]:
        """Reset envs at the caller's request, and yield rows as their first observations are stored."""
        self.give_actions(None)  # An interrupt may have come between the actions and their step.
        for row, seed, own in zip(rows, seeds, options, strict=True):
            if self._max_steps:
                self._keep_cut_info(row)
            own = self._take_terms(row, own)
            self._outbox.resend_info(row)
            self._faults.turns.seed(row, seed)
            try:
                self.autoreset(
                    row, {"seed": seed} if type(own) is NoOptions else {"seed": seed, "options": own}
                )
            except BaseException as error:
                self._faults.report(row, error)
            else:
                yield row

    def _compile_step(self, layout: Layout, table: Table) -> Step:
        # An env's step leaves the CPU's caches cold, so each object that this loop touches has a price.
        # The common case therefore uses only these locals, and calls nothing but the env.
        envs, status, infos, rewards = self.envs, self._status, self._infos, self._rewards
        seconds: Any = table[METERS][:, STEP_SECONDS].data
        wants_every_info = self._write_declared or self._outbox.holding
        outbox, has_known_keys = self._outbox, self._outbox.info_keys.issuperset
        is_plain = len(layout.rewards) == self._reward_width == 1
        plain_reward, plain_rewards = (float, _NUMBERS) if is_plain else (None, frozenset())
        least, most = -MAX_REWARD, MAX_REWARD
        read_actions = action_reader(layout.action_root, layout.description.action, table)
        plain_actions = table[layout.action_root] if is_read_in_place(layout.description.action) else None
        given, turns = self._given, self._faults.turns
        # A memoryview checks a vector's dtype and length, and stores it, faster than NumPy only stores it.
        vectors: list[Any] = []
        column = table.get(layout.observation_root)
        if column is not None and column.ndim == 2 and column.dtype.kind in "biuf":
            vectors = [row.data for row in column]
        vector, whole = np.ndarray if vectors else None, slice(None)

        def step(rows: Sequence[int]) -> Iterator[tuple[int, float, End | None]]:
            actions = given.pop() if given else read_actions(rows) if plain_actions is None else plain_actions
            status[SINCE] = start = perf_counter()
            status[PHASE] = STEP
            for row in turns.each(rows) if turns.in_steps else rows:
                status[ENV] = row
                end = None
                try:
                    result = envs[row].step(actions[row])
                    try:
                        observation, reward, terminated, truncated, info = result
                    except (TypeError, ValueError):
                        raise bad_step(result) from None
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
                            raise bad_step(result)
                        self._store_info(row, info)
                    infos[row] = info
                    if terminated is not False or truncated is not False:
                        if type(terminated) is not bool:
                            terminated = _flag("terminated", terminated)
                        if type(truncated) is not bool:
                            truncated = _flag("truncated", truncated)
                        if terminated or truncated:
                            end, self._last_observations[row] = (row, terminated, truncated), observation
                except BaseException as error:
                    self._faults.report(row, error)
                    start = perf_counter()
                    continue
                seconds[row] += (now := perf_counter()) - start
                start = now
                yield row, reward, end
                if end:
                    start, status[PHASE] = perf_counter(), STEP

        return step

    def give_actions(self, actions: Sequence[Any] | None) -> None:
        """Have the next step take these actions, one per row, or with None the table's."""
        self._given[:] = [] if actions is None else [actions]

    def lose_step(self, row: int) -> None:
        """Store the info of a step that a restart has lost."""
        self._outbox.resend_info(row)
        self._infos[row] = {}
        if self._write_declared:
            self._write_declared(row, {})
        # A face that takes whole infos has no batch in which to find `next/restarted`.
        self._outbox.whole_info(row, {"restarted": True})

    def end_episode(self, row: int, will_reset: bool) -> None:
        """Keep what the last step returned that does not lie in the segment."""
        observation, info = self._last_observations.pop(row, None), self._infos[row]
        if self._has_objects or self._outbox.sends_whole_infos:
            self._outbox.keep_finals(row, self._has_objects)
            if self._has_scalars and will_reset:
                self._outbox.last_observation(row, observation)
        self._record_lengths[row], self._final_infos[row] = 0.0, None
        if info:
            records.store(self._table, row, info)
            self._final_infos[row] = _snapshot(info)

    def autoreset(self, row: int, arguments: dict[str, Any] | None = None) -> None:
        """Reset an env, with the caller's `arguments` if there are any. This raises what the env raises."""
        env, start = self.envs[row], self._faults.show(row, RESET)
        if not is_reset(result := env.reset(**arguments) if arguments else env.reset()):
            raise bad_reset(result)
        observation, info = result
        self._write_first_observation(row, observation)
        if info or self._write_declared or self._outbox.holding:
            self._store_info(row, info)
        self._infos[row] = info
        self._reset_seconds[row] += perf_counter() - start

    def info(self, row: int, final: bool) -> dict[str, Any]:
        """Return the info of the current input, or of the last episode's end."""
        self._keep_cut_info(row)
        return (self._final_infos if final else self._infos)[row] or {}

    def set_info(self, row: int, final: bool, info: dict[str, Any]) -> None:
        """Set what `info` returns, for a state that is being loaded."""
        self._take_terms(row, None)  # Loading a state ends a loan, as a reset does.
        (self._final_infos if final else self._infos)[row] = info

    def close(self, rows: Sequence[int]) -> None:
        for row in rows:
            env, self.envs[row] = self.envs[row], None
            with self._faults.attempt(row, CLOSE):
                if env is not None:
                    awaited(env.close())

    def _take_terms(self, row: int, options: Any) -> Any:
        """Apply what a loan asks for along with a reset, or end that. Return the env's own options."""
        is_lent = type(options) is LoanOptions
        self._outbox.set_leased(row, is_lent and options.whole_infos)
        self._max_steps.pop(row, None)
        if is_lent and options.max_steps:
            self._max_steps[row] = options.max_steps
        return options.options if is_lent else options

    def _keep_cut_info(self, row: int) -> None:
        """If the parent has cut the row's episode, make its last info the final one."""
        if self._table[STEP_COUNT][row, 0] == self._max_steps.get(row):
            self._final_infos[row] = _snapshot(self._infos[row] or {})
            del self._max_steps[row]

    def _store_reward(self, row: int, reward: Any) -> float:
        """Store a reward that is not one plain number, and return its sum."""
        self._write_reward(row, reward)
        return sum(self._rewards[row * self._reward_width : (row + 1) * self._reward_width])

    def _store_info(self, row: int, info: dict[str, Any]) -> None:
        if not self._outbox.info_keys.issuperset(info):
            self._outbox.note_info_keys(info)
        if self._write_declared:
            self._write_declared(row, info)
        if self._outbox.sends_whole_infos:
            self._outbox.whole_info(row, info)


def _is_past_a_limit(description: Description, num_envs: int) -> bool:
    try:
        Layout(description, description.info, num_envs, restarts=False)
    except (LimitError, SpecError) as error:
        return isinstance(error, LimitError)
    return False


def _flag(name: str, value: object) -> bool:
    if type(value) is np.bool_:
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


def _pack_description(description: Description) -> bytes:
    metadata = {}
    for key, value in description.metadata.items():
        with contextlib.suppress(Exception):
            pickle.dumps(value)
            metadata[key] = value
    return pack(dataclasses.replace(description, metadata=metadata))
