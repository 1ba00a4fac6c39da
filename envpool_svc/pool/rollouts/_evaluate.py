"""Runs whole episodes, with no bias toward short ones."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.common import numbered
from envpool_svc.engine import Codec, Engine, calls
from envpool_svc.errors import EnvPoolError
from envpool_svc.pool.rollouts._actor import Actor
from envpool_svc.pool.rollouts._collection import Collection
from envpool_svc.pool.rollouts._shipping import ShippedPolicy
from envpool_svc.pool.tensors import Held, Input, Roots
from envpool_svc.protocol import METERS, REWARD, STEPS, RecordedScores, Rows, Scores
from envpool_svc.runner import records

# Random actions are drawn this far ahead for the workers. A policy needs no such pauses.
_RANDOM_STEPS = 256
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


def evaluate(engine: Engine, actor: Actor, scores: Scores) -> None:
    """Fill `scores` with the first episodes of envs that have just been reset."""
    codec = _NoResult(engine)
    while len(rows := scores.stepping(engine.all_envs)):
        engine.step(codec, actor.ask(engine.select(rows)))
        scores.add(engine.table, engine.all_envs)


def evaluate_in_workers(engine: Engine, policy: ShippedPolicy | None, scores: Scores) -> None:
    """The same, with each worker running its own envs' episodes."""
    while len(scores.active(engine.all_envs)):
        carried = Held(engine.num_envs, sparse=True)
        Collection(engine, policy, 1 << 40 if policy else _RANDOM_STEPS, carried, scores).finish()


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


class _NoResult(Codec):
    """Keeps each input only so that `recv` can return the healthy envs' steps if one env fails."""

    def __init__(self, engine: Engine) -> None:
        self._roots = engine.part(Roots)

    def hold(self, request: Input, waits: bool) -> None:
        self._roots.hold(request, waits)

    def prepare(self, request: Input) -> None:
        self._roots.copy()

    def decode(self, rows: Rows) -> None:
        self._roots.claim(rows)
