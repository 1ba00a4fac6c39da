"""The adapter for a Stable-Baselines3 VecEnv."""

from __future__ import annotations

from collections.abc import Iterator
from operator import methodcaller
from typing import Any

import numpy as np

from envpool_svc.envs._batch import Batch, stack_last
from envpool_svc.specs.internal import SAME_STEP, Mismatch, value_text

_LAST = "terminal_observation"


class VecEnvBatch(Batch):
    """A VecEnv resets in the same step, and has one `done` for both kinds of end."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner, inner.num_envs)
        self._describe(SAME_STEP, observation_space=inner.observation_space, action_space=inner.action_space)

    def layers(self) -> Iterator[Any]:
        yield (layer := self.inner)
        while "venv" in vars(layer):
            yield (layer := layer.venv)

    def reset(self, seed: int | None = None, options: Any = None, mask: np.ndarray | None = None) -> Any:
        if seed is not None:
            self.inner.seed(seed)
        if options:
            self.inner.set_options(options)
        return self.inner.reset(), list(self.unwrapped.reset_infos)

    def step(self, actions: Any) -> Any:
        observations, rewards, dones, infos = self.inner.step(actions)
        dones, infos = np.asarray(dones), list(infos)
        if dones.shape != (self.num_envs,) or dones.dtype.kind not in "biu":
            raise Mismatch(f"bool [{self.num_envs}]", value_text(dones), ("next", "done"))
        if len(infos) != self.num_envs:
            raise Mismatch(f"{self.num_envs} dicts, one per env", value_text(infos), ("info",))
        ended, truncated = dones.nonzero()[0], np.zeros(self.num_envs, np.bool_)
        truncated[ended] = list(
            map(methodcaller("get", "TimeLimit.truncated", False), map(infos.__getitem__, ended))
        )
        return observations, rewards, dones.astype(np.bool_) & ~truncated, truncated, infos

    def episode_ends(self, info: Any, ended: np.ndarray) -> tuple[Any, Any, Any]:
        last = stack_last(self.description, list(map(methodcaller("get", _LAST), info)), ended, _LAST)
        return last, info, list(self.unwrapped.reset_infos)
