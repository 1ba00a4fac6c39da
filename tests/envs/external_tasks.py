"""Envs for another Python. This file runs on Python 3.7, with Gymnasium or else the old Gym."""

import collections
import ctypes
import enum
import os
import subprocess
import sys
import time

import numpy as np

try:
    import gymnasium as gym
except ImportError:
    import gym

spaces = gym.spaces
IS_OLD = gym.__name__ == "gym"


class Level(str, enum.Enum):
    HARD = "hard"


class SimulatorError(KeyError):
    pass


class Words(gym.Space):
    def contains(self, x):
        return True


class Arm(gym.Env):
    """In the old Gym it has the API of release 0.21. Each action above 1 makes it misbehave in one way."""

    metadata = {"render.modes": ["rgb_array"], "video.frames_per_second": 20, "handle": object()}

    def __init__(self, env_index=0, **settings):
        self.index, self.settings, self.gain, self.count = env_index, settings, 1.0, 0
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Dict(
            collections.OrderedDict(
                pixels=spaces.Box(0, 255, (256, 256, 3), np.uint8), angle=spaces.Box(-np.inf, np.inf, (2,))
            )
        )
        print("building the arm")

    def observe(self):
        pixels = np.full((256, 256, 3), self.count, np.uint8)
        return {"pixels": pixels[::-1], "angle": np.float32([self.np_random.uniform(), self.index])}

    def restart(self):
        self.count = 0
        return self.observe()

    def advance(self, action):
        os.write(1, b"\x00\xff noise\n" * int(action == 1))
        if action == 2:
            raise SimulatorError("the gripper jammed")
        if action == 3:
            print("the last words")
            ctypes.string_at(0)
        if action == 4:
            ctypes.PyDLL(None).sleep(60)  # It holds the GIL.
        self.count += 1
        return (
            self.observe(),
            self.gain * np.float64(action),
            {"sim": self} if action == 5 else {"level": Level.HARD},
        )

    if IS_OLD:
        reset = restart

        def seed(self, seed=None):
            self.np_random = np.random.RandomState(seed)

        def step(self, action):
            observation, reward, info = self.advance(action)
            return observation, reward, False, info

        def render(self, mode="human"):
            return self.observe()["pixels"] if mode == "rgb_array" else None

    else:

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.restart(), {}

        def step(self, action):
            observation, reward, info = self.advance(action)
            return observation, reward, False, False, info

        def render(self):
            return self.observe()["pixels"]

    def echo(self, value):
        return value

    def huge(self):
        return np.broadcast_to(np.uint8(0), (2**30 + 1,))

    def nap(self, seconds):
        time.sleep(seconds)
        return np.ones(10**6)

    def processes(self):
        self.helper = subprocess.Popen(["sleep", "60"])
        return [os.getpid(), self.helper.pid]

    def pid(self):
        return os.getpid()

    def sample_spaces(self):
        integers = spaces.Box(-np.inf, 3, (2,), np.int32)
        choices = [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(4)]
        return spaces.Tuple([integers, *choices, Words()])

    def close(self):
        if "log" in self.settings:
            with open(self.settings["log"], "a") as log:
                log.write("closed\n")


class SavingArm(Arm):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def arm(env_index=0, saves=False, **settings):
    return gym.wrappers.TimeLimit((SavingArm if saves else Arm)(env_index, **settings), 3)


class Bare:
    """It uses no Gym, and takes its task as a keyword."""

    def reset(self, task="none"):
        return {"task": task, "noise": np.random.rand()}

    def step(self, action):
        return {"said": action}, 1, True, {}


class Parrot:
    observation_space = action_space = Words()

    def reset(self):
        return ""

    def step(self, action):
        return action, 0.0, False, {}


def broken():
    print("loading the scene", file=sys.stderr)
    import missing_simulator  # noqa: F401


def exiting():
    print("no licence")
    os._exit(7)


def run_alone(name, seed, actions):
    """Return each step's observation, reward and two flags, as the env gives them with nothing round it."""
    env, steps = arm() if name == "arm" else gym.make(name), []
    if IS_OLD and name == "arm":
        env.seed(seed)
        env.reset()
    else:
        env.reset(seed=seed)
    for action in actions:
        observation, reward, *flags, info = env.step(action)
        if IS_OLD:
            cut = info.get("TimeLimit.truncated", False)
            flags = [flags[0] and not cut, cut]
        vector = observation["angle"] if name == "arm" else observation
        steps.append([vector.tolist(), float(reward), *map(bool, flags)])
        if any(flags):
            env.reset()
    return steps
