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


def mild_counters(num_envs, env_index, mode="NextStep"):
    """No action makes these fail."""

    class Mild(Counter):
        action_space = Discrete(2)

    return counters(num_envs, env_index, mode, Mild)


def drift(num_envs):
    """Return a natively batched TorchRL env, whose simulator keeps a view of its own state."""
    import torch
    from tensordict import TensorDict
    from torchrl import data, envs

    class Drift(envs.EnvBase):
        def __init__(self):
            super().__init__(batch_size=[num_envs])
            self.observation_spec = data.Composite(
                observation=data.Unbounded((num_envs, 2)), shape=[num_envs]
            )
            self.action_spec = data.Categorical(2, (num_envs,))
            self.reward_spec = data.Unbounded((num_envs, 1))
            self.rows, self.generator = torch.zeros(num_envs, 2), torch.Generator()
            self.place = self.rows[:, 0]

        def _set_seed(self, seed):
            self.generator.manual_seed(seed)

        def _reset(self, given, **kwargs):
            mask = given["_reset"][:, 0] if given is not None and "_reset" in given else slice(None)
            self.rows[mask] = torch.rand(num_envs, 2, generator=self.generator)[mask]
            return TensorDict(observation=self.rows.clone(), batch_size=[num_envs])

        def _step(self, given):
            self.place += given["action"]
            after = {"observation": self.rows.clone(), "reward": self.rows[:, :1].clone()}
            return TensorDict(after | {"terminated": self.rows[:, :1] > 3}, [num_envs])

    return Drift()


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
