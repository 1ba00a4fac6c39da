"""Envs for these tests. The kept state names them, so their names and attributes must stay."""

import os
import random
import signal
import threading
import time

import gymnasium as gym
import numpy as np

from tests.toy_envs import CountingEnv


class Walk(gym.Env):
    """A random walk whose episodes have random lengths. `source` says which generator moves it."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, source="own"):
        self.source, self.drift = source, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = self.draw(), int(self.np_random.integers(3, 9))
        return np.array([self.place, self.left]), {"left": self.left}

    def step(self, action):
        self.place += float(action[0]) + self.drift + self.draw()
        self.left -= 1
        return np.array([self.place, self.left]), self.place, self.left == 0, False, {"left": self.left}

    def draw(self):
        if self.source == "bound":
            vars(self).setdefault("sources", (random.random, random.gauss, np.random.rand))
            return self.sources[0]() + self.sources[1](0, 1) + self.sources[2]()
        if self.source == "torch":
            import torch

            return torch.rand(()).item()
        return random.random() + np.random.random() if self.source == "global" else self.np_random.random()


class Locked(Walk):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class SavesItself(Locked):
    def state_dict(self):
        return {"place": self.place, "left": self.left}

    def load_state_dict(self, state):
        vars(self).update(state)


class DiesAfterwards(SavesItself):
    """Once, env 0 ends its worker just after its method `when`, while env 1 is still in its own."""

    def __init__(self, when, once, env_index):
        super().__init__()
        self.when, self.once, self.index = when, once, env_index

    def state_dict(self):
        self.strike("state_dict")
        return super().state_dict()

    def load_state_dict(self, state):
        self.strike("load_state_dict")
        super().load_state_dict(state)

    def strike(self, method):
        if method == self.when and not (done := self.once / str(self.index)).exists():
            done.touch()
            if self.index:
                time.sleep(2)
            else:
                threading.Timer(0.5, os._exit, [1]).start()


class Forgetful(Walk):
    """Keeps a part of its state in Python's own library, where nobody looks."""

    def step(self, action):
        time.steps_taken = getattr(time, "steps_taken", 0) + 1
        return super().step(action + time.steps_taken)


def drifting_by_the_clock():
    env = Walk()
    env.drift = time.time_ns() % 1_000_003 / 1e6
    return env


LEVELS = []


class Sampling(Walk):
    """Shares a list in its module and a number in its class with the other envs of its process."""

    steps = 0

    def __init__(self):
        super().__init__()
        self.levels = LEVELS

    @staticmethod
    def shared_levels():
        return LEVELS

    def step(self, action):
        Sampling.steps += 1
        self.levels.append(Sampling.steps)
        return super().step(action + sum(LEVELS))


class Cliff(Walk):
    """Fails in the way `how` on the first step, after `safe` of them, on which its walk is beyond `edge`."""

    def __init__(self, how="raise", safe=40, length=None, env_index=0, failing=1):
        super().__init__()
        self.how, self.length, self.steps, self.edge = how, length, 0, 1.0
        self.safe = safe if env_index == failing else np.inf

    def reset(self, **arguments):
        if self.how == "reset" and self.steps > self.safe:
            raise LookupError(f"no start after {self.place!r}")
        result = super().reset(**arguments)
        self.left = self.length or self.left
        return result

    def step(self, action):
        observation, *rest = super().step(action)
        self.steps += 1
        if self.steps > self.safe and self.place > self.edge:
            if self.how == "raise" or (self.how == "elsewhere" and "CLIFF_IS_FENCED" not in os.environ):
                raise ZeroDivisionError(f"fell at {self.place!r}")
            if self.how == "shape":
                observation = observation[:1]
            if self.how == "segfault":
                print(f"fell at {self.place!r}", flush=True)
                os.kill(os.getpid(), signal.SIGSEGV)
            if self.how == "hang":
                time.sleep(600)
        return observation, *rest


class Words(CountingEnv):
    """Holds strings in the order of a set, which differs between two processes."""

    def __init__(self, keys=("a", "b"), rate=1):
        super().__init__()
        self.keys, self.period, self.vowels = keys, 1 / rate, [set("aeiouy")]
        self.observation_space = gym.spaces.Text(8)
        self.is_vowel = lambda letter: letter in {"a", "e", "i", "o"}


class ListedWords(Words):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.words = list(set("abcdefghijklmnop"))
        self.places = {word: at for at, word in enumerate(self.words)}
