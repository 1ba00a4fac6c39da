"""Tiny envs whose every value is known. This module does not import torch, so workers may load it."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces


class CountingEnv(gymnasium.Env):
    """Observes `[steps in this episode, env index, last action]`, and rewards with the action."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, episode_length=1_000_000, env_index=0, truncates=False, sleep=0.0):
        self.episode_length, self.index, self.truncates, self.sleep = (
            episode_length,
            env_index,
            truncates,
            sleep,
        )
        self.count = 0
        self.resets = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets.append((seed, options))
        self.count = 0
        return self.observe(-1), {}

    def step(self, action):
        if self.sleep:
            time.sleep(self.sleep)
        self.count += 1
        done = self.count >= self.episode_length
        return self.observe(action), float(action), done and not self.truncates, done and self.truncates, {}

    def observe(self, action):
        return np.array([self.count, self.index, action], np.float32)


class Hooked(CountingEnv):
    """Passes the result of each reset and step through `on_reset(env, result)` and `on_step(env, result)`.

    A hook that returns None leaves the result as it is.
    """

    def __init__(self, on_step=None, on_reset=None, env_index=0, **options):
        super().__init__(env_index=env_index, **options)
        self.on_step, self.on_reset = on_step, on_reset

    def reset(self, **options):
        return self._through(self.on_reset, super().reset(**options))

    def step(self, action):
        return self._through(self.on_step, super().step(action))

    def run(self, function):
        return function(self)

    def _through(self, hook, result):
        changed = hook(self, result) if hook else None
        return result if changed is None else changed


class Echo(gymnasium.Env):
    """Observes its last action, in any space. Its first observation is `first`, or a seeded sample."""

    def __init__(self, space, first=None):
        self.observation_space = self.action_space = space
        self.first = first

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample() if self.first is None else self.first, {}

    def step(self, action):
        self.last_action = action
        return action, 0.0, False, False, {}
