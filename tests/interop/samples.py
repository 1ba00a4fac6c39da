"""Envs for the faces' tests. This module does not import torch."""

import copy
import time

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.toy_envs import CountingEnv

INFOS = [
    lambda n: {},
    lambda n: {},
    lambda n: {"x": np.float64(n / 3), "lives": n, "won": n > 2},
    lambda n: {"x": np.float64(n / 3), "lives": n, "won": n > 2},
    lambda n: {"lives": n + 0.5, "small": np.float32(n / 7), "index": np.int32(n)},
    lambda n: {"x": np.float64(1), "flag": np.True_, "name": f"n{n}", "nothing": None},
    lambda n: {"episode": {"r": float(n), "deep": {"l": n}}, "array": np.arange(3) * n, 7: [n]},
]


class Sampler(gymnasium.Env):
    """Observes samples of `space` and takes them as actions, in episodes and with infos that vary."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}
    render_mode = "rgb_array"

    def __init__(self, space=None):
        self.metadata = dict(self.metadata)  # Gymnasium 1.2's SyncVectorEnv writes to it.
        self.observation_space = copy.deepcopy(space if space is not None else spaces.Box(0, 1, (2,)))
        self.action_space = copy.deepcopy(self.observation_space)
        self.actions, self.resets = [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets.append((seed, options))
        self.observation_space.seed(self.draw(2**31))
        return self.observation_space.sample(), self.info()

    def step(self, action):
        self.actions.append(action)
        end = self.draw(9)
        return self.observation_space.sample(), self.np_random.random(), end < 2, 0 < end < 3, self.info()

    def render(self):
        return np.full((4, 4, 3), len(self.actions), np.uint8)

    def draw(self, count):
        return int(self.np_random.integers(count))

    def info(self):
        return INFOS[self.draw(len(INFOS))](self.draw(5))


def uneven(env_index):
    """Env `i` ends its episodes on step `i + 2`, and the odd ones by truncation."""
    return CountingEnv(env_index + 2, env_index, truncates=bool(env_index % 2))


class Fragile(CountingEnv):
    """Raises on action 2, and has an info only on steps that follow action 1."""

    def step(self, action):
        if action == 2:
            raise ZeroDivisionError("fragile")
        return *super().step(action)[:4], {"count": self.count} if action else {}


class Gated(CountingEnv):
    """Env 0 does not finish a step before the file `gate` exists."""

    def __init__(self, gate, env_index):
        super().__init__(env_index=env_index)
        self.gate = gate

    def step(self, action):
        while self.index == 0 and not self.gate.exists():
            time.sleep(0.002)
        return super().step(action)


def assert_same(ours, theirs, path=""):
    """Fail unless both are equal, with the same types, dtypes and shapes at every depth."""
    assert type(ours) is type(theirs), path
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), path
        for key in ours:
            assert_same(ours[key], theirs[key], f"{path}/{key}")
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), path
        if ours.dtype == object:
            assert_same(list(ours), list(theirs), path)
        else:
            assert np.array_equal(ours, theirs), path
    elif isinstance(ours, tuple | list):
        assert len(ours) == len(theirs), path
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{path}/{index}")
    else:
        assert ours == theirs, path


class EvenOnly(spaces.Discrete):
    def sample(self, mask=None, probability=None):
        return super().sample() // 2 * 2


def seeded(env_index=0):
    """An env whose action space has a seed and its own `sample`."""
    env = Sampler(spaces.Box(0, 1, (2,), seed=11))
    env.action_space = EvenOnly(1000, seed=7)
    return env
