"""Runs whole episodes, with no bias toward short ones."""

from __future__ import annotations

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.driver import Codec, Driver
from envpool_svc.exchange import REWARD, Rows, Scores
from envpool_svc.rollouts._actor import Actor
from envpool_svc.rollouts._collection import Collection
from envpool_svc.rollouts._shipping import ShippedPolicy
from envpool_svc.tensors import Held, Input, Roots

# Random actions are drawn this far ahead for the workers. A policy needs no such pauses.
_RANDOM_STEPS = 256


def evaluate(driver: Driver, actor: Actor, episodes: int) -> TensorDict:
    """Return the first episodes of envs that have just been reset."""
    engine, codec, scores = driver.engine, _NoResult(driver), _new_scores(driver, episodes)
    while len(rows := scores.active(engine.all_envs)):
        driver.step(codec, actor.ask(engine.select(rows)))
        scores.add(engine.table, engine.all_envs)
    return _result(scores, driver)


def evaluate_in_workers(driver: Driver, policy: ShippedPolicy | None, episodes: int) -> TensorDict:
    """The same, with each worker running its own envs' episodes."""
    engine, scores = driver.engine, _new_scores(driver, episodes)
    while len(scores.active(engine.all_envs)):
        carried = Held(engine.num_envs, sparse=True)
        Collection(driver, policy, 1 << 40 if policy else _RANDOM_STEPS, carried, scores).finish()
    return _result(scores, driver)


def _new_scores(driver: Driver, episodes: int) -> Scores:
    return Scores(episodes, driver.engine.num_envs, driver.engine.table[REWARD].shape[1])


def _result(scores: Scores, driver: Driver) -> TensorDict:
    returns = (scores.returns[:, 0] if scores.returns.shape[1] == 1 else scores.returns).astype(np.float32)
    result = {"episode_return": returns, "episode_length": scores.lengths, "env_index": scores.owners}
    entries = {key: torch.from_numpy(array) for key, array in result.items()}
    return TensorDict(entries, [len(returns)], device=driver.device)


class _NoResult(Codec):
    """Keeps each input only so that `recv` can return the healthy envs' steps if one env fails."""

    def __init__(self, driver: Driver) -> None:
        self._roots = driver.part(Roots)

    def hold(self, request: Input, waits: bool) -> None:
        self._roots.hold(request, waits)

    def prepare(self, request: Input) -> None:
        self._roots.copy()

    def decode(self, rows: Rows) -> None:
        self._roots.claim(rows)
