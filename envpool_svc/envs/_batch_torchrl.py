"""The adapter for a TorchRL env with a batch size. Its keys keep their places in a batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from envpool_svc.envs._batch import Batch
from envpool_svc.envs._describe import describe
from envpool_svc.envs._torchrl import TorchRLEnv
from envpool_svc.specs.internal import DISABLED


class TorchRLBatch(Batch):
    """A TorchRL env resets only when asked to, and `_reset` says which rows."""

    def __init__(self, inner: Any) -> None:
        if len(inner.batch_size) != 1:
            raise ValueError(
                f"A batch has one dimension, but the env's batch_size is {list(inner.batch_size)}."
            )
        if vars(inner).get("_torchrl_native_autoreset"):
            raise ValueError(
                "With native_autoreset=True a TorchRL env drops each episode's last observation. "
                "Build it with native_autoreset=False."
            )
        super().__init__(inner, inner.batch_size[0])
        self._env = TorchRLEnv(inner)
        self.description = dataclasses.replace(describe(self._env), autoreset=DISABLED)

    def layers(self) -> Iterator[Any]:
        yield (layer := self.inner)
        while hasattr(type(layer), "base_env"):
            yield (layer := layer.base_env)

    def state_holders(self) -> list[Any]:
        return [self._env, *super().state_holders()]

    def reset(self, seed: int | None = None, options: Any = None, mask: np.ndarray | None = None) -> Any:
        if mask is None:
            return self._env.reset(seed=seed, options=options)
        given = self._env.next_input
        for key, (done, *_) in zip(self.inner.reset_keys, self.inner.done_keys_groups, strict=True):
            spec = self.inner.full_done_spec[done]
            rows = torch.tensor(mask, device=spec.device).reshape(-1, *[1] * (len(spec.shape) - 1))
            given.set(key, rows.expand(spec.shape).clone())
        # As in TorchRL's own autoreset, the last episode's state is kept from the env's `_reset`.
        partial = {"tensordict": given, "select_reset_only": True}
        return self._env.reset(seed=seed, options={**(options or {}), **partial})

    def step(self, actions: Any) -> Any:
        return self._env.step(actions)

    def close(self) -> None:
        if not self.inner.is_closed:
            self.inner.close()
