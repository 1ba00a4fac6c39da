"""An env whose every observation can be foretold. Workers import this, so it imports no torch."""

import os
import sys
import time
from typing import NamedTuple

import gymnasium
import numpy as np

RAISE = 1000  # The action that makes an env raise. Ordinary ones are below it.
WORDS = 1024


class State(NamedTuple):
    """All that an observation says. `life` tells an env from the one that replaces it."""

    env: int
    life: int
    pid: int
    episode: int
    count: int
    action: int

    def observation(self):
        """Every word depends on the state, so a half-written row is no state's observation."""
        numbers = np.arange(WORDS) + hash(self) // 2
        numbers[: len(self)] = self
        return {"numbers": numbers, "label": f"{hash(self):x}"}

    def stepped(self, action):
        """Return the next state, the reward, terminated and truncated."""
        after = self._replace(count=self.count + 1, action=action)
        ends = after.count == 5 + 3 * self.env
        return after, action + 0.5, ends and self.episode % 2 == 0, ends and self.episode % 2 == 1

    def next_episode(self):
        return self._replace(episode=self.episode + 1, count=0, action=-1)


def follow_observation(batch):
    """A policy whose action the verifier can work out again. About one in a thousand is RAISE."""
    return batch["observation", "numbers"][..., -1] % (RAISE + 1)


class CountingEnv(gymnasium.Env):
    """Observes its State, partly through shared memory and partly through the side channel."""

    def __init__(self, env_index):
        numbers = gymnasium.spaces.Box(-(2**63), 2**63 - 1, (WORDS,), np.int64)
        label = gymnasium.spaces.Text(17, charset="-0123456789abcdef")
        self.observation_space = gymnasium.spaces.Dict(numbers=numbers, label=label)
        self.action_space = gymnasium.spaces.Discrete(RAISE + 1)
        self.state = State(env_index, time.monotonic_ns(), os.getpid(), 0, 0, -1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.state.next_episode()
        if options:
            self.state = self.state._replace(episode=options["episode"], pid=os.getpid())
        return self.state.observation(), {}

    def step(self, action):
        if action == RAISE:
            raise RuntimeError("asked to raise")
        if self.np_random.random() < 0.1:
            time.sleep(0.002)  # So that envs overtake each other, and faults land inside steps.
        self.state, *outcome = self.state.stepped(int(action))
        return self.state.observation(), *outcome, {}

    def has_torch(self):
        return "torch" in sys.modules
