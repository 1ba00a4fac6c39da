"""Runs whole episodes, with no bias toward short ones."""

from __future__ import annotations

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.driver import Codec, Driver
from envpool_svc.exchange import DONE, RESTARTED, REWARD, Rows
from envpool_svc.rollouts._actor import Actor
from envpool_svc.tensors import Input, Roots


def evaluate(driver: Driver, actor: Actor, episodes: int) -> TensorDict:
    """Return the first episodes of envs that have just been reset.

    Each env's quota is fixed beforehand. Taking the first episodes to finish would favour short ones.
    An episode that a restart cut short does not count.
    """
    engine, codec = driver.engine, _NoResult(driver)
    owners = np.arange(episodes) % engine.num_envs
    returns = np.zeros((episodes, engine.table[REWARD].shape[1]))
    lengths = np.zeros(episodes, np.int64)
    # Episode k belongs to env k mod N. These are the episodes under way.
    running = np.arange(min(episodes, engine.num_envs))
    while len(running):
        rows = owners[running]
        driver.step(codec, actor.ask(engine.select(rows)))
        returns[running] += engine.table[REWARD][rows]
        lengths[running] += 1
        done = engine.table[DONE][rows, 0]
        if RESTARTED in engine.table:
            lost = engine.table[RESTARTED][rows, 0]
            returns[running[lost]], lengths[running[lost]] = 0, 0
            done = done & ~lost
        running = running + done * engine.num_envs
        running = running[running < episodes]

    totals = returns[:, 0] if returns.shape[1] == 1 else returns
    result = {"episode_return": totals.astype(np.float32), "episode_length": lengths, "env_index": owners}
    entries = {key: torch.from_numpy(array) for key, array in result.items()}
    return TensorDict(entries, [episodes], device=driver.device)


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
