"""Small envs for these tests."""

import gymnasium
import numpy as np
from gymnasium import spaces

from envpool_svc import EnvBase
from envpool_svc.specs import Bounded, Categorical, from_gymnasium


class Counter(EnvBase):
    """Observes `[t, t]`, pays `t`, and ends on step `length`."""

    observation_spec = Bounded(0, 100, 2)
    action_spec = Categorical(2)

    def __init__(self, length=5):
        self.length, self.t = length, 0

    def observe(self):
        return np.full(2, self.t, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), float(self.t), self.t == self.length, False, {}


class Echo(gymnasium.Env):
    """Observes the action that it was given."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # Gymnasium's own `sample` overflows for bounds at the end of a dtype.
        return from_gymnasium(self.observation_space).rand(rng=self.np_random), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return action, 0.0, False, False, {}


class TwoGoals(Counter):
    """Pays a vector, declared as MO-Gymnasium does."""

    reward_space = spaces.Box(-100, 100, (2,))

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([reward, -reward]), *rest
