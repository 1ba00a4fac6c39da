"""An env for workers, which is kept apart from the tests so that they need not import torch."""

import time

import gymnasium
import numpy as np


class Labelled(gymnasium.Env):
    """Observes (env, episode, step), at its own pace. Even envs terminate and odd ones are truncated."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, env_index):
        self.index, self.episode = env_index, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.count = self.episode + 1, 0
        return np.float32([self.index, self.episode, 0]), {}

    def step(self, action):
        time.sleep(0.0005 * self.index)
        self.count += 1
        over, odd = self.count == 5 + self.index, self.index % 2 == 1
        return np.float32([self.index, self.episode, self.count]), 1.0, over and not odd, over and odd, {}


class Blank(gymnasium.Env):
    """Always observes 0, in episodes of 7 steps. Only its info tells the episodes apart."""

    observation_space = gymnasium.spaces.Box(-9, 9, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, episode):
        self.episode = episode

    def reset(self, *, seed=None, options=None):
        self.episode, self.count = self.episode + 1, 0
        return np.zeros(2, np.float32), {"episode": self.episode}

    def step(self, action):
        self.count += 1
        return np.zeros(2, np.float32), 1.0, self.count == 7, False, {"episode": self.episode}
