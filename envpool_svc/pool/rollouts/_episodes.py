"""Plays one episode of each task, on whichever env is free."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.common import plain, remedies
from envpool_svc.engine import DUE, NEED_RESET, Engine, Lending, again
from envpool_svc.engine.inputs import packed_options
from envpool_svc.errors import EnvPoolError, PoolStateError
from envpool_svc.pool.rollouts._actor import Actor
from envpool_svc.pool.tensors import Leaves, RowStore, flat_key, path, pool_outputs
from envpool_svc.protocol import DONE, IS_INIT, RESTARTED, TRUNCATED, Table
from envpool_svc.protocol.marks import mark_sequences
from envpool_svc.protocol.messages import Reset

_LABELS = ("task_index", "repeat_index")
_MAX_TASKS_NAMED = 16
_FAILED_TWICE = "This reset has now failed twice, so it is not tried again."


@dataclass
class _Episode:
    """One repeat of one task."""

    task_index: int
    repeat_index: int
    task: Any
    options: bytes
    seed: int | None
    has_begun: bool = False
    has_failed: bool = False  # Whether its reset has caused a restart.
    error: str = ""  # Why it has ended early, if that is to be marked.
    steps: list[int] = field(default_factory=list)  # Their places in the loop's stores.


def _episodes(
    tasks: Iterable[Any], repeats: int, seed: int | None, max_steps: int | None
) -> Iterator[_Episode]:
    """Yield each task `repeats` times, and read none before it is needed."""
    for index, task in enumerate(tasks):
        options = packed_options(f"Task {index}", task, max_steps=max_steps)
        for repeat in range(repeats):
            yield _Episode(index, repeat, task, options, None if seed is None else seed + index)


class EpisodeLoop:
    """Borrows all envs, and plays on them. AsyncEnvPool.episodes describes the arguments.

    Between two episodes it holds no lock, and the pool can take its envs back. So it needs no closing.
    """

    def __init__(
        self,
        engine: Engine,
        actor: Actor,
        tasks: Iterable[Any],
        repeats: int,
        seed: int | None,
        min_get: int,
        max_steps: int | None,
        marks_errors: bool,
    ) -> None:
        engine.require(None, DUE, *NEED_RESET)
        self._engine, self._actor, self._outputs = engine, actor, engine.part(pool_outputs)
        self._lending = Lending(engine)
        self._waiting = _episodes(iter(tasks), repeats, seed, max_steps)
        self._min_get, self._max_steps, self._marks_errors = min_get, max_steps, marks_errors
        # Each transition takes any free place, so memory follows the steps kept and not the longest episode.
        self._capacity, self._places = engine.num_envs, list(engine.all_envs)
        self._roots, self._outcomes = RowStore(self._capacity, sparse=True), RowStore(self._capacity)
        self._next_keys = [("next", *path(key)) for key in self._outputs.next_keys]
        self._playing: dict[int, _Episode] = {}
        self._ended: list[_Episode] = []
        # Each env is free, or ready for an action, or in flight, which may be with an earlier caller's work.
        self._free: list[int] = []
        self._ready: list[int] = []
        self._in_flight = set(engine.all_envs)
        self._has_tasks = True

    def run(self, pool: object) -> Iterator[TensorDict]:
        """Yield the episodes as they end. `pool` is kept alive meanwhile."""
        try:
            with self._engine.lock:
                self._loans = self._lending.lend(self._engine.all_envs, token := object(), exclusive=False)
            while self._has_tasks or self._playing:
                failure = None
                try:
                    self._engine.hold("episodes()", self._play, token)
                except Exception as error:
                    plays = {env: (e.task_index, e.repeat_index, e.task) for env, e in self._playing.items()}
                    name_tasks(failure := error, plays)
                # Episodes that ended before a failure are not lost to it.
                ended, self._ended = self._ended, []
                # The batches are made only now, while the envs have work again.
                yield from map(self._batch, ended)
                if failure:
                    raise failure
        finally:
            # These hold columns, and an error that the caller keeps must not keep the segment mapped.
            del self._actor, self._outputs

    def _play(self, token: object) -> None:
        """Go on until an episode has ended."""
        if any(loan.holder is not token for loan in self._loans):
            raise PoolStateError(
                "These episodes cannot go on, because the pool has been reset, leased or interrupted since "
                "the last one. Call episodes() again."
            )
        while not self._ended and (self._has_tasks or self._playing):
            self._collect()
            self._begin_episodes()
            self._act()

    def _collect(self) -> None:
        """Wait for a step or a reset, and sort all that have ended."""
        table = self._engine.table
        over = self._lending.collect(list(self._in_flight), wait=True).tolist()
        self._in_flight.difference_update(over)
        stepped, lost_resets, errors = [], [], {}
        for env in over:
            loan, is_lost = self._loans[env], RESTARTED in table and table[RESTARTED][env, 0]
            if not (episode := self._playing.get(env)):
                self._free.append(env)
            elif loan.error:
                errors[env] = loan.error
            elif type(loan.lost) is PoolStateError:  # A remote call has moved the env.
                errors[env] = again(loan.lost)
            elif episode.has_begun:
                stepped.append(env)
                if is_lost and self._marks_errors:
                    episode.error = remedies.without_remedy(
                        loan.lost or EnvPoolError("The env was restarted.")
                    )
            elif not is_lost:
                episode.has_begun = True
                self._ready.append(env)
            elif loan.is_to_blame and episode.has_failed and loan.lost:
                # A reset that fails twice is taken for a bad task, which would use up every restart.
                errors[env] = remedies.advised(again(loan.lost), _FAILED_TWICE)
            else:
                episode.has_failed |= loan.is_to_blame
                lost_resets.append(env)
        self._keep_outcomes(stepped)
        for env, error in errors.items():
            if not self._marks_errors or isinstance(error, PoolStateError):
                raise remedies.advised(error, remedies.STILL_USABLE)
            self._playing[env].error = str(error)
            if not self._playing[env].has_begun:
                self._keep_roots([env], {})
            self._keep_outcomes([env])
        self._reset(lost_resets)
        self._engine.warnings.deliver()

    def _begin_episodes(self) -> None:
        envs = []
        for env, episode in zip(self._free, self._waiting, strict=False):
            self._playing[env] = episode
            envs.append(env)
            labels = {key: np.array([getattr(episode, key)]) for key in _LABELS}
            self._actor.begin(np.array([env], np.intp), labels)
            if episode.seed is not None:
                # The repeats of a task share the env's seed, but must not share their random actions.
                self._engine.random.seed([env], [episode.seed + (episode.repeat_index << 64)])
        self._has_tasks &= len(envs) == len(self._free)
        del self._free[: len(envs)]
        self._reset(envs)

    def _reset(self, envs: list[int]) -> None:
        if episodes := {env: self._playing[env] for env in envs}:
            self._lending.request([Reset([env], [e.seed], [e.options], None) for env, e in episodes.items()])
            self._in_flight.update(envs)

    def _act(self) -> None:
        more_can_come = len(self._playing) > len(self._ready) or (self._has_tasks and self._in_flight)
        if not self._ready or (len(self._ready) < self._min_get and more_can_come):
            return
        work = self._actor.ask(np.array(self._ready, np.intp))
        envs = self._engine.listed(work.rows)
        rows = np.array(envs, np.intp)
        objects = self._engine.pack_objects(rows, work.actions)
        usual, others = self._actor.root(work)
        self._keep_roots(envs, dict(zip(self._outputs.root_keys, usual, strict=False)) | others)
        self._lending.step(rows, work.actions, objects)
        self._in_flight.update(envs)
        self._ready = []

    def _keep_roots(self, envs: Sequence[int], root: Leaves) -> None:
        """Keep the inputs of steps that are about to be sent."""
        if len(self._places) < len(envs):
            self._places += range(self._capacity, 2 * self._capacity)
            self._capacity *= 2
            self._roots.grow(self._capacity)
            self._outcomes.grow(self._capacity)
        (root["env_index"],) = self._outputs.tensors([np.array(envs)])
        self._roots.put(np.array(self._places[-len(envs) :], np.intp), root)
        for env in reversed(envs):
            self._playing[env].steps.append(self._places.pop())

    def _keep_outcomes(self, envs: list[int]) -> None:
        """Keep the results of steps that have just finished."""
        if not envs:
            return
        rows, episodes = np.array(envs, np.intp), [self._playing[env] for env in envs]
        outcomes: Leaves = dict(
            zip(self._next_keys, self._outputs.tensors(self._outputs.next(rows)), strict=True)
        )
        self._outcomes.put(np.array([episode.steps[-1] for episode in episodes], np.intp), outcomes)
        for env, episode, is_done in zip(
            envs, episodes, self._engine.table[DONE][rows, 0].tolist(), strict=True
        ):
            if is_done or episode.error or len(episode.steps) == self._max_steps:
                self._ended.append(self._playing.pop(env))
                self._free.append(env)
            else:
                self._ready.append(env)

    def _batch(self, episode: _Episode) -> TensorDict:
        places, size = np.array(episode.steps, np.intp), torch.Size([len(episode.steps)])
        leaves, device = self._roots.get(places) | self._outcomes.get(places), self._outputs.device
        self._places += episode.steps
        if self._marks_errors:
            leaves[RESTARTED] = torch.zeros_like(leaves[DONE])
            leaves["error"] = np.array([""] * (len(places) - 1) + [episode.error], object)
        if episode.error:
            # The table's row may be half written. As after a restart, the env stays put and gives no reward.
            layout = self._engine.layout
            zeros = Table.allocate(layout.roots + layout.outcomes, (1,))
            zeros[IS_INIT][0] = True
            for key, zero in zip(zeros, self._outputs.tensors(list(zeros.values())), strict=True):
                column: Any = leaves.setdefault(flat_key(key), zero)  # A failed reset has left no root.
                if key[0] == "next":
                    root = leaves.get(flat_key(key[1:]), zero)[-1:]
                    column[-1:] = root if root.shape == zero.shape else zero
            leaves[RESTARTED][-1] = True
        if not leaves[DONE][-1]:
            leaves[TRUNCATED][-1] = leaves[DONE][-1] = True
        leaves |= {key: torch.full(size, getattr(episode, key), device=device) for key in _LABELS}
        mark_sequences(leaves["env_index"])
        return self._outputs.batch(leaves, size)


def name_tasks(error: Exception, plays: Mapping[int, tuple[int, int, Any]]) -> None:
    """Add to an error about some envs what they were playing: a task's index, the repeat, and the task."""
    if isinstance(error, EnvPoolError) and not isinstance(error, PoolStateError):
        text = "Env {} was playing task {} (repeat {}): {}"
        envs = [env for env in error.env_indices if env in plays]
        lines = [text.format(env, *plays[env][:2], reprlib.repr(plays[env][2])) for env in envs]
        if len(lines) > _MAX_TASKS_NAMED:
            lines[_MAX_TASKS_NAMED:] = [
                f"{len(lines) - _MAX_TASKS_NAMED} more of these envs were playing too."
            ]
        parts = [remedies.without_remedy(error), *map(plain, lines), error._remedy]
        error.args = ("\n".join(filter(None, parts)),)
