"""The envs of the tests of full validation. This module does not import torch, since workers load it."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Scripted(gymnasium.Env):
    """Observes zeros, but for the `(observation, reward, terminated)` in `script`, which is by step."""

    action_space = spaces.Discrete(2)

    def __init__(self, script=None, space=None, reward_spec=None):
        self.observation_space = space or spaces.Box(-1, 1, (2,), np.float32)
        self._script, self._steps = script or {}, 0
        if reward_spec:
            self.reward_spec = reward_spec

    def reset(self, *, seed=None, options=None):
        return self._zeros(), {}

    def step(self, action):
        self._steps += 1
        observation, reward, terminated = self._script.get(self._steps, (None, 0.0, False))
        return self._zeros() if observation is None else observation, reward, terminated, False, {}

    def _zeros(self):
        is_nested = isinstance(self.observation_space, spaces.Dict)
        return {"pixels": np.zeros(2, np.uint8), "choice": 0} if is_nested else floats(0, 0)


class GloballyRandom(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (2,), np.float64), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.random.random(2), {}

    def step(self, action):
        return np.random.random(2), 1.0, np.random.random() < 0.3, False, {}


def floats(*values):
    return np.array(values, np.float32)
