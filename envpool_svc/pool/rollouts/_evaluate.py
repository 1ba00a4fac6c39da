"""Plays the episodes of an evaluation, with the policy in this process or in the workers."""

from __future__ import annotations

from typing import Any

import numpy as np
from tensordict import TensorDict

from envpool_svc.common import numbered, remedies
from envpool_svc.engine import DUE, NEED_RESET, Codec, Engine, Lending, calls
from envpool_svc.engine.inputs import packed_options, require_evaluation_fits, seed_list
from envpool_svc.errors import EnvPoolError
from envpool_svc.pool.rollouts._actor import Actor
from envpool_svc.pool.rollouts._collection import Collection
from envpool_svc.pool.rollouts._episodes import name_tasks
from envpool_svc.pool.rollouts._shipping import ShippedPolicy
from envpool_svc.pool.tensors import RowStore, flat_key, placed, pool_outputs
from envpool_svc.protocol import METERS, RECORD, RECORD_SEEN, REWARD, Meter
from envpool_svc.runner.records import Scores, Starts, recorder_clocks

_ENDLESS = 1 << 40
# After this many episode ends in a row without a record, an env is taken not to keep any.
_MAX_LIVES = 10
_MAX_LIVES_WITH_RECORDER = 100
_WRAPPERS = "gymnasium.wrappers"
_NO_RECORD = (
    "{}: episodes ended with no info['episode'], so they cannot be scored by the env's own record. Wrap the "
    "env in {}.RecordEpisodeStatistics: inside wrappers that clip rewards or end an episode with each life, "
    "and outside TimeLimit. Or pass recorded=False, which scores what the outermost wrapper gives."
)
_STEP_REMEDIES = (remedies.RESUME, remedies.RECV_THEN_RESUME, remedies.RESET_AGAIN)
_REMEDIES = dict.fromkeys(_STEP_REMEDIES, "The evaluation is dropped, and the envs need a reset.")


class Evaluation:
    """One call of `evaluate`, whose arguments AsyncEnvPool describes.

    `policy` is the Actor of this process, or else what the workers are to run.
    """

    def __init__(
        self, engine: Engine, policy: Actor | ShippedPolicy | None, episodes: int, tasks: list[Any], seed: Any
    ) -> None:
        self._engine, self._policy, self._episodes, self._tasks = engine, policy, episodes, tasks
        self._options = [packed_options(f"Task {index}", task) for index, task in enumerate(tasks)]
        require_evaluation_fits(engine.layout, episodes * max(len(tasks), 1))
        self._seeds = seed_list(seed, engine.all_envs)
        # A batch resets its envs itself, and a list has a seed only for each env's first episode.
        is_number = isinstance(seed.tolist() if hasattr(seed, "tolist") else seed, int)
        self._first_seed = self._seeds[0] if is_number and not engine.layout.is_batched else None

    def run(self, recorded: bool | None) -> TensorDict:
        """Play the episodes, and return their scores."""
        engine = self._engine
        engine.require_free()
        engine.require(None, DUE, *NEED_RESET)
        if recorded is None and engine.table[REWARD].shape[1] > 1:
            recorded = False  # A record has only one number.
        before, _ = self._clocks(recorded)
        scores = Scores(
            engine.layout, self._episodes, self._first_seed, self._options, not np.isinf(before).any()
        )
        if self._tasks:
            engine.abandon(None, "An evaluation")
        try:
            engine.seeds.resets_need_options = bool(self._tasks)
            engine.hold("evaluate()", self._play, scores, before, recorded)
        except EnvPoolError as error:
            remedies.reword(error, _REMEDIES)
            # The parent does not know how far the workers have come by themselves.
            if self._tasks and isinstance(self._policy, Actor):
                plays = enumerate(
                    divmod(episode, self._episodes) for episode in scores.envs["episode"].tolist()
                )
                name_tasks(
                    error, {env: (t, r, self._tasks[t]) for env, (t, r) in plays if t < len(self._tasks)}
                )
            raise
        finally:
            engine.seeds.resets_need_options = False
            if not engine.unusable:
                # As after `episodes`, the envs now need a reset, which discards any steps that are left.
                Lending(engine).lend(engine.all_envs, None, exclusive=False)
        if not self._tasks:
            engine.reset(None)
        failed = scores.envs["has_given_up"].nonzero()[0].tolist()
        differs = scores.envs["record_differs"].any()
        if failed and (recorded or differs):
            module = f"SB3's VecMonitor or {_WRAPPERS}.vector" if engine.layout.is_batched else _WRAPPERS
            raise EnvPoolError(_NO_RECORD.format(numbered("env", failed), module), failed)
        if failed or (differs and scores.envs["lacks_record"].any()):
            # Records have stayed away, or have come only after several lives. No result mixes the two kinds.
            return self.run(not failed)
        for key in scores.returns:
            column = scores.columns[key]
            scores.columns[key] = (column[..., 0] if column.shape[-1] == 1 else column).astype(np.float32)
        leaves = placed({flat_key(key): column for key, column in scores.columns.items()}, engine.device)
        return engine.part(pool_outputs).batch(leaves, leaves["env_index"].shape)

    def _clocks(self, recorded: bool | None) -> np.ndarray:
        if recorded is False:
            return np.full((2, self._engine.num_envs), np.inf)
        return np.concatenate(calls.apply(self._engine, None, recorder_clocks, recorded)).T

    def _play(self, scores: Scores, before: np.ndarray, recorded: bool | None) -> None:
        engine, policy = self._engine, self._policy
        first = scores.starts(engine.all_envs, of_all=True)
        assert first
        if self._tasks:
            self._reset(first)
        else:
            engine.reset(None, self._seeds, temporary=True)
        if not np.isinf(began := self._clocks(recorded)[1]).any():
            is_unknown, has_stepped = np.isnan(began), engine.table[METERS][:, Meter.STEPS] > 0
            is_expected = bool(recorded) | (engine.table[RECORD][:, RECORD_SEEN] > 0)
            scores.envs["max_lives"] = np.where(
                is_unknown, is_expected * _MAX_LIVES, _MAX_LIVES_WITH_RECORDER
            )
            # A wrapper that ends an episode with each life does not pass a reset on in mid-game.
            scores.envs["under_way"] = np.where(is_unknown, is_expected & has_stepped, began < before)
        if not isinstance(policy, Actor):
            Collection(engine, policy, _ENDLESS, RowStore(engine.num_envs, sparse=True), scores).finish()
            return
        policy.begin(first.rows, first.labels)
        codec = Codec()
        codec.mode, codec.holds_envs = scores.mode, True
        while len(rows := scores.stepping(engine.all_envs)):
            if starts := scores.starts(engine.all_envs):
                self._reset(starts)
                policy.begin(starts.rows, starts.labels)
                scores.mark_started()
            engine.step(codec, policy.ask(engine.select(rows)))
            scores.add(engine.table, engine.all_envs)

    def _reset(self, starts: Starts) -> None:
        options = [self._tasks[task] for task in starts.labels["task_index"]] if self._tasks else None
        self._engine.reset(starts.rows, starts.seeds, options, temporary=True)
