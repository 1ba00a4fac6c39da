"""Runs whole episodes, with no bias toward short ones."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.common import numbered
from envpool_svc.engine import Engine, calls
from envpool_svc.errors import EnvPoolError
from envpool_svc.pool.rollouts._actor import Actor
from envpool_svc.pool.rollouts._collection import Collection
from envpool_svc.pool.rollouts._rollout import PolicyLoop
from envpool_svc.pool.rollouts._shipping import ShippedPolicy
from envpool_svc.pool.tensors import Input, Leaves, RowStore
from envpool_svc.protocol import METERS, REWARD, STEPS, RecordedScores, Rows, Scores
from envpool_svc.runner import records

_ENDLESS = 1 << 40
# After this many episode ends in a row without a record, an env is taken not to keep any.
_MAX_LIVES = 10
_MAX_LIVES_WITH_RECORDER = 100


def start_evaluation(engine: Engine, episodes: int, seed: Any, recorded: bool) -> Scores:
    """Reset all envs, and return the scores to be filled."""
    if not recorded:
        engine.reset(None, seed, temporary=True)
        return Scores(episodes, engine.num_envs, engine.table[REWARD].shape[1], engine.layout.is_batched)
    # A wrapper that ends an episode with each life does not pass a reset on in mid-game.
    before, _ = np.concatenate(calls.apply(engine, None, records.recorder_clocks)).T
    engine.reset(None, seed, temporary=True)
    _, began = np.concatenate(calls.apply(engine, None, records.recorder_clocks)).T
    under_way = np.where(np.isnan(before + began), engine.table[METERS][:, STEPS] > 0, began < before)
    max_lives = np.where(np.isnan(began), _MAX_LIVES, _MAX_LIVES_WITH_RECORDER)
    return RecordedScores(episodes, max_lives, under_way, engine.layout.is_batched)


class Evaluation(PolicyLoop):
    """Fills `scores` with the first episodes of envs that have just been reset."""

    def __init__(self, engine: Engine, actor: Actor, scores: Scores) -> None:
        super().__init__(engine, actor)
        self._scores = scores

    def run(self) -> None:
        while len(rows := self._scores.stepping(self._engine.all_envs)):
            self.step(self._engine.select(rows))

    def _keep_input(self, work: Input) -> Leaves:
        # The root is kept only so that `recv` can return the healthy envs' steps if one env fails.
        now, later = self._actor.root(work)
        index = self._all_rows if work.rows is None else work.rows
        root = {key: leaf.copy() if type(leaf) is np.ndarray else leaf for key, leaf in now.items()} | later
        self._roots.unstored = lambda: (
            index,
            root | {"env_index": torch.tensor(index, device=self._outputs.device)},
        )
        return {}

    def _keep_outcome(self, rows: Rows) -> None:
        self._roots.unstored = None
        self._scores.add(self._engine.table, self._engine.all_envs)


def evaluate_in_workers(engine: Engine, policy: ShippedPolicy | None, scores: Scores) -> None:
    """Fill `scores` as Evaluation does, with each worker running its own envs' episodes."""
    Collection(engine, policy, _ENDLESS, RowStore(engine.num_envs, sparse=True), scores).finish()


def evaluation_result(engine: Engine, scores: Scores) -> TensorDict:
    """Return filled scores as `evaluate` does, or raise if an env has left no records."""
    if isinstance(scores, RecordedScores) and (envs := scores.unrecorded().tolist()):
        module = "gymnasium.wrappers"
        if engine.layout.is_batched:
            module = f"SB3's VecMonitor or {module}.vector"
        raise EnvPoolError(
            f"{numbered('env', envs)}: {scores.lives[envs[0]]} episodes in a row ended with no "
            "info['episode'], so evaluate(recorded=True) has nothing to report. Wrap the env in "
            f"{module}.RecordEpisodeStatistics: inside wrappers that clip rewards or end an episode "
            "with each life, and outside TimeLimit.",
            envs,
        )
    returns = (scores.returns[:, 0] if scores.returns.shape[1] == 1 else scores.returns).astype(np.float32)
    result = {"episode_return": returns, "episode_length": scores.lengths, "env_index": scores.owners}
    entries = {key: torch.from_numpy(array) for key, array in result.items()}
    return TensorDict(entries, [len(returns)], device=engine.device)
