"""Envs and policies that the tests name on the command line. It imports neither torch nor `tests`."""

import ctypes
import functools
import os
import signal
import time
import warnings
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

FAULTS = {
    "raise": lambda: 1 / 0,
    "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "exit": lambda: os._exit(7),
    "hang": lambda: time.sleep(1000),
    "hang holding the GIL": lambda: ctypes.PyDLL(None).sleep(1000),
}


class Counting(gymnasium.Env):
    """Observes `[steps in this episode, env index]`, and rewards with the action."""

    observation_space = spaces.Box(0, 1000, (2,), np.float32)
    action_space = spaces.Discrete(3)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, env_index=0, render_mode=None, length=5, sleep=0.0, says="", warns="", touches=""):
        self.index, self.render_mode, self.length, self.sleep = env_index, render_mode, length, sleep
        self.warns, self.touches = warns, touches
        self.steps = 0
        if says:
            print(says)
            os.write(1, f"{says} from C\n".encode())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        time.sleep(self.sleep)
        self.count += 1
        self.steps += 1
        if self.warns:
            warnings.warn(self.warns, stacklevel=1)
        if self.touches and self.steps == 10:
            Path(self.touches).touch()
        done = self.count == self.length
        return self.observe(), float(action), done, False, {"score": 1.0} if done else {}

    def observe(self):
        return np.array([self.count, self.index], np.float32)

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((21, 33, 3), [40 * self.count, 80 * self.index, 0], np.uint8)


class Faulty(Counting):
    """Meets one of FAULTS in a phase: for `step`, on its third. With `nan`, its first reward is NaN."""

    def __init__(self, fault="raise", phase="step", nan=False):
        super().__init__()
        self.fault, self.phase, self.nan = fault, phase, nan
        self.reach("factory")

    def reach(self, phase):
        if phase == self.phase:
            FAULTS[self.fault]()

    def reset(self, **options):
        self.reach("reset")
        return super().reset(**options)

    def step(self, action):
        if self.steps == 2:
            self.reach("step")
        observation, reward, *rest = super().step(action)
        return observation, np.nan if self.nan and self.steps == 1 else reward, *rest

    def close(self):
        self.reach("close")


class Opaque(gymnasium.Space):
    def contains(self, value):
        return True


class Exotic(Counting):
    """Its actions cannot be sampled, and its observations cannot be saved."""

    observation_space = action_space = Opaque()

    def observe(self):
        return {self.count}


class Mixed(Counting):
    """Observes noise as an image, beside a tuple and a string, and pays a vector."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(2)]),
        word=spaces.Text(9, charset="aé0123456789"),
    )
    action_space = spaces.Dict(move=spaces.Discrete(3), say=spaces.Text(4))
    reward_space = spaces.Box(-9, 9, (2,))

    def step(self, action):
        observation, reward, *rest = super().step(action["move"])
        return observation, np.array([reward, len(action["say"])]), *rest

    def observe(self):
        image = self.np_random.integers(0, 256, (32, 32, 3), np.uint8)
        return {"image": image, "pair": (self.count, np.int8([1, 0])), "word": f"é{self.count}"}


def two_steps_and_a_fault():
    return gymnasium.wrappers.TimeLimit(Faulty(), 2)


def short_pole():
    env = gymnasium.make("CartPole-v1", max_episode_steps=6)
    env.unwrapped.gravity = 3.0
    return env


def overwriting(batch):
    batch["observation"].fill_(99)
    return by_index(batch)


def with_login(length, **login):
    env = Counting(length=length)
    env.login = login
    return env


class Awaiting(Counting):
    async def reset(self, **options):
        return super().reset(**options)


class Wide(Counting):
    observation_space = spaces.Box(0, 9, (3, 3, 3, 1001))

    def observe(self):
        return np.full((3, 3, 3, 1001), self.count, np.float32)


class WithoutSpaces:
    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {}


seventh = functools.partial(Counting, env_index=7)


def blind():
    return Counting()


def by_index(batch):
    batch["action"] = batch["env_index"] % 3
    return batch


def by_index_bare(batch):
    return [index % 3 for index in batch["env_index"].tolist()]


def by_index_in_a_dict(batch):
    return {"action": batch["env_index"] % 3}


def remembering(batch):
    memory = batch.get("memory", batch["env_index"] * 0)
    batch["next", "memory"] = memory + 1
    batch["action"] = memory % 3
    return batch


def failing(batch):
    raise ValueError("[bold]no idea[/bold]")


not_a_function = 3
