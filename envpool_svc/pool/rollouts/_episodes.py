"""Plays one episode of each task, on whichever env is free."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.common import plain, remedies
from envpool_svc.engine import Engine, again
from envpool_svc.engine.inputs import packed_options
from envpool_svc.errors import EnvPoolError, PoolStateError
from envpool_svc.pool.rollouts._actor import Actor
from envpool_svc.pool.rollouts._unfinished import Unfinished
from envpool_svc.pool.tensors import RowStore, pool_outputs
from envpool_svc.protocol import DONE, RESTARTED, TRUNCATED
from envpool_svc.protocol.messages import Reset

_MAX_TASKS_NAMED = 16
_FAILED_TWICE = "This reset has now failed twice, so it is not tried again."


class Play(NamedTuple):
    """One repeat of one task."""

    task_index: int
    repeat_index: int
    task: Any
    options: bytes
    seed: int | None


@dataclass
class _Episode:
    play: Play
    has_begun: bool = False
    has_failed: bool = False  # Whether its reset has caused a restart.
    steps: list[int] = field(default_factory=list)  # Their places in Unfinished.


def plays(tasks: Iterable[Any], repeats: int, seed: int | None) -> Iterator[Play]:
    """Yield each task `repeats` times, and read none before it is needed."""
    for index, task in enumerate(tasks):
        options = packed_options(f"Task {index}", task)
        for repeat in range(repeats):
            yield Play(index, repeat, task, options, None if seed is None else seed + index)


class EpisodeLoop:
    """Borrows all envs, and plays on them.

    Between two episodes it holds no lock, and the pool can take its envs back. So it needs no closing.

    Args:
        carried: the values that `actor` carries.
    """

    def __init__(
        self,
        engine: Engine,
        actor: Actor,
        carried: RowStore,
        plays: Iterator[Play],
        min_get: int,
        max_steps: int | None,
    ) -> None:
        self._engine = engine
        self._actor, self._carried, self._plays = actor, carried, plays
        self._min_get, self._max_steps = min_get, max_steps
        self._outputs = engine.part(pool_outputs)
        self._unfinished = Unfinished(self._outputs, engine.num_envs)
        self._playing: dict[int, _Episode] = {}
        self._ended: list[tuple[_Episode, bool]] = []  # Each with whether `max_steps` has cut it.
        # Each env is free, or ready for an action, or in flight, which may be with an earlier caller's work.
        self._free: list[int] = []
        self._ready: list[int] = []
        self._in_flight = set(engine.all_envs)
        self._has_plays = True

    def run(self, pool: object) -> Iterator[TensorDict]:
        """Yield the episodes as they end. `pool` is kept alive meanwhile."""
        try:
            yield from self._play()
        finally:
            # These hold columns, and an error that the caller keeps must not keep the segment mapped.
            del self._actor, self._outputs, self._unfinished

    def _play(self) -> Iterator[TensorDict]:
        with self._engine.lock:
            self._loans = self._engine.lend(self._engine.all_envs, token := object(), exclusive=False)
        while self._has_plays or self._playing:
            failure = None
            try:
                with self._engine.lock:
                    self._engine.require_usable()
                    self._require_envs(token)
                    while not self._ended and (self._has_plays or self._playing):
                        self._collect()
                        self._begin_episodes()
                        self._act()
            except Exception as error:
                failure = self._explained(error)
            # Episodes that ended before a failure are not lost to it.
            ended, self._ended = self._ended, []
            # The batches are made only now, while the envs have work again.
            yield from itertools.starmap(self._batch, ended)
            if failure:
                raise failure

    def _require_envs(self, token: object) -> None:
        if any(loan.holder is not token for loan in self._loans):
            raise PoolStateError(
                "These episodes cannot go on, because the pool has been reset, leased or interrupted since "
                "the last one. Call episodes() again."
            )

    def _collect(self) -> None:
        """Wait for a step or a reset, and sort all that have ended."""
        table, loans = self._engine.table, self._loans
        over = self._engine.collect_lent(list(self._in_flight), wait=True).tolist()
        self._in_flight.difference_update(over)
        stepped, lost_resets, errors = [], [], []
        for env in over:
            if not (episode := self._playing.get(env)):
                self._free.append(env)
            elif error := loans[env].error:
                errors.append(error)
            elif episode.has_begun:
                stepped.append(env)
            elif RESTARTED in table and table[RESTARTED][env, 0]:
                # A reset that fails twice is taken for a bad task, which would use up every restart.
                if loans[env].is_to_blame and episode.has_failed and (cause := loans[env].lost):
                    errors.append(remedies.advised(again(cause), _FAILED_TWICE))
                episode.has_failed |= loans[env].is_to_blame
                lost_resets.append(env)
            else:
                episode.has_begun = True
                self._ready.append(env)
        if stepped:
            self._record(stepped)
        if errors:
            raise remedies.advised(errors[0], remedies.STILL_USABLE)
        self._reset(lost_resets)
        self._engine.warnings.deliver()

    def _record(self, envs: list[int]) -> None:
        rows = np.array(envs, np.intp)
        self._unfinished.put_outcomes([self._playing[env].steps[-1] for env in envs], rows)
        for env, is_done in zip(envs, self._engine.table[DONE][rows, 0].tolist(), strict=True):
            if is_done or len(self._playing[env].steps) == self._max_steps:
                self._ended.append((self._playing.pop(env), not is_done))
                self._free.append(env)
            else:
                self._ready.append(env)

    def _batch(self, episode: _Episode, is_cut: bool) -> TensorDict:
        leaves, size = self._unfinished.pop(episode.steps), torch.Size([len(episode.steps)])
        if is_cut:
            leaves[TRUNCATED][-1] = leaves[DONE][-1] = True
        for key in ("task_index", "repeat_index"):
            leaves[key] = torch.full(size, getattr(episode.play, key), device=self._outputs.device)
        return self._outputs.batch(leaves, size)

    def _begin_episodes(self) -> None:
        envs = []
        for env in self._free if self._has_plays else ():
            if (play := next(self._plays, None)) is None:
                self._has_plays = False
                break
            self._playing[env] = _Episode(play)
            envs.append(env)
            if play.seed is not None:
                # The repeats of a task share the env's seed, but must not share their random actions.
                self._engine.random.seed([env], [play.seed + (play.repeat_index << 64)])
        del self._free[: len(envs)]
        if envs and self._carried.keys:
            self._carried.drop(np.array(envs, np.intp))
        self._reset(envs)

    def _reset(self, envs: list[int]) -> None:
        if envs:
            plays = {env: self._playing[env].play for env in envs}
            self._engine.request_lent([Reset([env], [p.seed], [p.options], None) for env, p in plays.items()])
            self._in_flight.update(envs)

    def _act(self) -> None:
        if not self._ready or (len(self._ready) < self._min_get and self._more_can_come()):
            return
        request = self._actor.ask(np.array(self._ready, np.intp))
        envs = self._engine.listed(request.rows)
        rows = np.array(envs, np.intp)
        objects = self._engine.pack_objects(rows, request.actions)
        now, later = self._actor.root(request)
        for env, place in zip(envs, self._unfinished.put_inputs(now | later, rows), strict=True):
            self._playing[env].steps.append(place)
        if self._outputs.link:
            self._outputs.link.settle()
        self._engine.step_lent(rows, request.actions, objects)
        self._in_flight.update(envs)
        self._ready = []

    def _more_can_come(self) -> bool:
        return len(self._playing) > len(self._ready) or (self._has_plays and bool(self._in_flight))

    def _explained(self, error: Exception) -> Exception:
        """Add to an error about some envs which tasks they were playing."""
        if isinstance(error, EnvPoolError) and not isinstance(error, PoolStateError):
            plays = {env: self._playing[env].play for env in error.env_indices if env in self._playing}
            lines = [
                f"Env {env} was playing task {p.task_index} (repeat {p.repeat_index}): {reprlib.repr(p.task)}"
                for env, p in list(plays.items())[:_MAX_TASKS_NAMED]
            ]
            if len(plays) > _MAX_TASKS_NAMED:
                lines.append(f"{len(plays) - _MAX_TASKS_NAMED} more of these envs were playing too.")
            parts = [remedies.without_remedy(error), *map(plain, lines), error._remedy]
            error.args = ("\n".join(filter(None, parts)),)
        return error
