"""Envs that fail in a chosen way at a chosen place. This module does not import torch."""

import ctypes
import os
import signal
import sys
import threading
import time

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


class Faulty(CountingEnv):
    """Env 1 meets `fault` at `place`; in `step`, on the episode's second step.

    With `once`, a file of that name marks that it has happened, so a restarted env is healthy.
    """

    def __init__(self, fault, place, once=None, env_index=0):
        super().__init__(env_index=env_index)
        self.fault, self.place, self.once = fault, place, once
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


class FaultyImport:
    """A factory whose unpickling imports a module that fails."""

    def __init__(self, module):
        self.module = module

    def __call__(self):
        raise AssertionError("only its unpickled form is called")

    def __reduce__(self):
        return __import__, (self.module,)
