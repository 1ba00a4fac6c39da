"""Envs whose observations are large enough to be handed over. This module does not import torch."""

import os
import signal

import numpy as np
from gymnasium import spaces

from tests.toy_envs import CountingEnv

FRAME = spaces.Box(0, 255, (300, 1000), np.uint8)


class Camera(CountingEnv):
    """Every pixel is 50 times the env's index, plus the steps in this episode. Episodes last 3 + index.

    Env 1 meets `fault` in its second step or in its first automatic reset, unless the file `once` exists.
    """

    def __init__(self, env_index, is_nested=False, fault=None, once=None):
        super().__init__(3 + env_index, env_index)
        self.is_nested, self.fault, self.once = is_nested, fault if env_index == 1 else None, once
        self.observation_space = (
            spaces.Dict(left=FRAME, right=FRAME, pose=self.observation_space) if is_nested else FRAME
        )

    def reset(self, **options):
        if self.fault == "reset" and self.count:
            self.strike()
        return super().reset(**options)

    def step(self, action):
        if self.fault in ("raise", "die") and self.count == 1:
            self.strike()
        return super().step(action)

    def strike(self):
        if not self.once.exists():
            self.once.touch()
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("no picture")

    def observe(self, action):
        frame = np.full(FRAME.shape, 50 * self.index + self.count, np.uint8)
        return (
            {"left": frame, "right": 255 - frame, "pose": super().observe(action)}
            if self.is_nested
            else frame
        )
