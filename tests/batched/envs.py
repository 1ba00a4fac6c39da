"""Batched envs whose every row can be foretold."""

import os

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv, VectorEnv


class Counter(gymnasium.Env):
    """Shows its index, its episode and its step. Env `i` ends after `2 + i % 3` steps, odd ones truncated."""

    observation_space, action_space = Box(0, 1e6, (3,)), Discrete(4)

    def __init__(self, env_index):
        self.index, self.episode, self.bonus = env_index, 0, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.count = self.episode + 1 if seed is None else seed, 0
        return self._observe(), {"start": self.episode}

    def step(self, action):
        if action == 2:
            raise RuntimeError("the batch broke")
        if action == 3:
            os._exit(3)
        self.count += 1
        ends, odd = self.count == 2 + self.index % 3, self.index % 2 == 1
        info = {"count": self.count} | ({"episode": {"r": 10.0 * self.count}} if ends else {})
        return self._observe(), float(self.count + action), ends and not odd, ends and odd, info

    def _observe(self):
        return np.array([self.index, self.episode, self.count], np.float32)


def singles(num_envs, env_index, make=Counter):
    return [lambda at=at: make(at) for at in range(env_index, env_index + num_envs)]


def counters(num_envs, env_index, mode="NextStep", make=Counter):
    if mode == "SB3":
        from stable_baselines3.common.vec_env import DummyVecEnv

        return DummyVecEnv(singles(num_envs, env_index, make))
    return SyncVectorEnv(singles(num_envs, env_index, make), autoreset_mode=mode)


class Scripted(VectorEnv):
    """Returns zeros, but for the parts of a step that are given. Each reset changes all rows."""

    single_observation_space, single_action_space = Box(0, 9, (2,)), Discrete(2)

    def __init__(self, num_envs, mode="NextStep", **parts):
        self.num_envs, self.autoreset_mode, self.parts, self.resets = num_envs, mode, parts, 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return np.full((self.num_envs, 2), self.resets, np.float32), {}

    def step(self, actions):
        no = np.zeros(self.num_envs, bool)
        usual = {"observation": np.zeros((self.num_envs, 2), np.float32), "reward": no * 0.0}
        return tuple((usual | {"terminated": no, "truncated": no, "info": {}} | self.parts).values())
