"""Envs that fail in a chosen way at a chosen place. This module does not import torch."""

import ctypes
import os
import signal
import sys
import threading
import time

import numpy as np
from gymnasium import spaces

from envpool_svc.errors import EnvError
from tests.toy_envs import CountingEnv


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


def strike(fault):
    print(f"about to fail by {fault}")
    if fault == "exception":
        raise ValueError("bad [bold]value[/bold]")
    if fault == "unpicklable":
        raise Unpicklable
    if fault == "sys.exit":
        sys.exit(3)
    if fault == "os._exit":
        os._exit(3)
    if fault == "SIGKILL":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "segfault":
        ctypes.string_at(0)
    while fault == "hang":
        time.sleep(1)
    while fault == "GIL hang":
        # A mutex that is locked twice: no signal ends the wait, and PyDLL keeps the GIL.
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def sign(roll):
    """Note in the folder `roll` that this process has come this far."""
    with open(os.path.join(roll, str(os.getpid())), "w"):
        pass


class Faulty(CountingEnv):
    """Env 1 meets `fault` at `place`; in `step`, on the episode's second step.

    With `once`, a file of that name marks that it has happened, so a restarted env is healthy.
    """

    def __init__(self, fault, place, once=None, env_index=0, roll=None):
        super().__init__(env_index=env_index)
        self.fault, self.place, self.once = fault, place, once
        if roll:
            sign(roll)
        self.visit("factory")

    def visit(self, place):
        if self.index == 1 and place == self.place and not (self.once and self.once.exists()):
            if self.once:
                self.once.touch()
            strike(self.fault)

    def reset(self, **options):
        self.visit("reset")
        return super().reset(**options)

    def step(self, action):
        if self.count == 1:
            self.visit("step")
        return super().step(action)

    def close(self):
        self.visit("close")


class Exclusive(CountingEnv):
    """Opens a simulator at `place`, of which a process can have only one."""

    is_open = False

    def __init__(self, fault, place):
        super().__init__()
        self.fault, self.place = fault, place
        self.open("factory")

    def open(self, place):
        if place == self.place:
            if Exclusive.is_open:
                strike(self.fault)
            Exclusive.is_open = True

    def reset(self, **options):
        self.open("reset")
        return super().reset(**options)


class SharesEngine(Faulty):
    """Env 1 raises once. Any `close` voids the handles of all envs so far, which then meet `harm`."""

    shutdowns = 0

    def __init__(self, harm, harmed_in, once, env_index):
        super().__init__("exception", "step", once, env_index)
        self.harm, self.harmed_in, self.handle = harm, harmed_in, SharesEngine.shutdowns
        self.episode_length = 5

    def visit(self, place):
        super().visit(place)
        if place == "reset":
            self.use(place)

    def use(self, place):
        if place == self.harmed_in and self.handle != SharesEngine.shutdowns:
            if self.harm == "exception":
                raise ConnectionError("not connected")
            strike("exception" if self.harm == "the first fault" else self.harm)

    def step(self, action):
        self.use("step")
        return super().step(action)

    def close(self):
        SharesEngine.shutdowns += 1


class BadSecondReset(CountingEnv):
    """Env 1's first automatic reset fails, after it has written half of a wrong observation."""

    observation_space = spaces.Dict(a=spaces.Box(-9, 9, (1,)), text=spaces.Text(9), z=spaces.Discrete(9))

    def __init__(self, kind, once, env_index):
        super().__init__(episode_length=2, env_index=env_index)
        self.kind, self.once = kind, once

    def reset(self, **options):
        observation, _ = super().reset(**options)
        if self.index == 1 and len(self.resets) == 2 and not self.once.exists():
            self.once.touch()
            return strike("exception") if self.kind is EnvError else observation | {"z": "bad"}, {}
        return observation, {"first": True}

    def step(self, action):
        return *super().step(action)[:4], {"count": self.count}

    def observe(self, action):
        return {"a": np.float32([self.count]), "text": f"at{self.count}", "z": self.count}


class Settable(CountingEnv):
    """Env 1 is slow to take a level. Env 0's first worker is killed just after it has taken one."""

    level = property(lambda self: vars(self).get("_level", 0))

    @level.setter
    def level(self, value):
        self._level = value
        if value == "deadly":
            strike("SIGKILL")
        if self.index == 1:
            time.sleep(0.5)
        elif len(self.resets) == 1 and self.resets[0][0] is None:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGKILL)).start()


class OwnUnpacking(CountingEnv):
    def step(self, action):
        _a, _b, _c, _d, _e = range(4)


class AsyncReset(CountingEnv):
    async def reset(self, **options):
        return super().reset(**options)


class OldStep(CountingEnv):
    def step(self, action):
        return self.observe(action), 0.0, False, {}


class OldReset(CountingEnv):
    def reset(self):
        return self.observe(0)


class FaultyImport:
    """A factory whose unpickling imports a module that fails."""

    def __init__(self, module):
        self.module = module

    def __call__(self):
        raise AssertionError("only its unpickled form is called")

    def __reduce__(self):
        return __import__, (self.module,)
