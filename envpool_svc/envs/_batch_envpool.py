"""The adapter for an env of the C++ `envpool`."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from envpool_svc.envs._batch import VectorBatch


class EnvPoolBatch(VectorBatch):
    """It is a VectorEnv with next-step autoreset, whose seeds are fixed when it is built."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        config = self.unwrapped.config
        self._require_lockstep(config["batch_size"])
        if config["max_num_players"] > 1:
            raise ValueError("An envpool env with several players has no fixed rows. Use max_num_players=1.")
        seeds = config.get("env_seed") or range(config["seed"], config["seed"] + self.num_envs)
        self.description = dataclasses.replace(self.description, fixed_seeds=seeds)

    def reset(self, seed: int | None = None, options: Any = None, mask: np.ndarray | None = None) -> Any:
        return super().reset(None, options, mask)
