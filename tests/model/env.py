"""The env of the model-based test. This module does not import torch, since workers load it."""

import gymnasium
import numpy as np
from gymnasium import spaces

FAIL = 3  # The action on which a step raises.
BRITTLE = 4  # After this one, an automatic reset raises.


def episode_length(index):
    return 2 + index


def truncates(index):
    return index % 2 == 1


class ModelEnv(gymnasium.Env):
    """Observes `[env index, level, steps in this episode, last action]`, as one array or a Dict of two."""

    action_space = spaces.Discrete(BRITTLE + 1)

    def __init__(self, nested, env_index):
        self.nested, self.index, self.level, self.count = nested, env_index, 0, 0
        self.action = -1
        half = spaces.Box(-1, np.inf, (2,), np.float32)
        whole = spaces.Box(-1, np.inf, (4,), np.float32)
        self.observation_space = spaces.Dict(who=half, when=half) if nested else whole

    def reset(self, **given):
        if self.action == BRITTLE and not given:
            raise RuntimeError("asked to fail later")
        self.count = 0
        return self.observe(-1), {}

    def step(self, action):
        if action == FAIL:
            raise RuntimeError("asked to fail")
        self.count += 1
        done, is_cut = self.count == episode_length(self.index), truncates(self.index)
        return self.observe(action), float(10 * self.count + action), done and not is_cut, done and is_cut, {}

    def observe(self, action):
        self.action = action
        values = np.array([self.index, self.level, self.count, action], np.float32)
        return {"who": values[:2], "when": values[2:]} if self.nested else values
