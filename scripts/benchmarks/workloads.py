"""The envs that are timed. This module does not import torch, since workers load it."""

import functools
import time

import gymnasium
import numpy as np

_ACTION_BATCHES = 64


class EmptyEnv(gymnasium.Env):
    """Does nothing, so that only the pool is timed."""

    def __init__(self):
        self.observation_space = gymnasium.spaces.Box(-1, 1, (4,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)
        self._observation = np.zeros(4, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observation, {}

    def step(self, action):
        return self._observation, 0.0, False, False, {}


class EmptyDictEnv(EmptyEnv):
    """Does nothing, and observes a Dict of two arrays."""

    def __init__(self):
        super().__init__()
        self.observation_space = gymnasium.spaces.Dict(a=self.observation_space, b=self.observation_space)
        self._observation = {"a": self._observation, "b": self._observation}


class SleepingEnv(EmptyEnv):
    """A step sleeps `seconds`, or 50 ms with chance `long_chance`."""

    def __init__(self, seconds=0.004, long_chance=0.02):
        super().__init__()
        self._seconds, self._long_chance = seconds, long_chance

    def step(self, action):
        time.sleep(0.05 if self.np_random.random() < self._long_chance else self._seconds)
        return super().step(action)


def cartpole():
    return gymnasium.make("CartPole-v1")


class _Unseeded(gymnasium.Wrapper):
    """Drops the seed of a reset, with which ALE would load the game again and take twice as long to start."""

    def reset(self, *, seed=None, options=None):
        return self.env.reset(options=options)


def pong(**options):
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return _Unseeded(gymnasium.make("ALE/Pong-v5", **options))


def preprocessed_pong():
    """Pong as papers train on it, with a stack of four grey frames of 84 by 84 pixels."""
    import cv2

    cv2.setNumThreads(0)
    return gymnasium.wrappers.FrameStackObservation(
        gymnasium.wrappers.AtariPreprocessing(pong(frameskip=1)), 4
    )


def half_cheetah():
    import mujoco

    # MuJoCo would print a deprecation notice about this model for every env, and log it to a file.
    mujoco.set_mju_user_warning(lambda message: None)
    return gymnasium.make("HalfCheetah-v5")


@functools.cache
def action_batches(make_env, num_envs):
    """Return the random actions `[batches, num_envs, ...]` that every contender cycles through."""
    with make_env() as env:
        env.action_space.seed(0)
        return np.array(
            [[env.action_space.sample() for _ in range(num_envs)] for _ in range(_ACTION_BATCHES)]
        )
