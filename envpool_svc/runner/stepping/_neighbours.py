"""Keeps the envs of one worker apart, so that an env's data does not depend on its neighbours.

Whenever the worker turns to an env, it first puts in place the process-wide state that is that env's own.
While torch is not loaded and all envs have the same variables, the step loop has nothing to put in place.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from envpool_svc.envs.internal import adapt
from envpool_svc.envs.layers import layers
from envpool_svc.process.imports import after_import
from envpool_svc.process.variables import Variables
from envpool_svc.protocol.segment import ENV, FACTORY, PHASE, RESET
from envpool_svc.runner import generators
from envpool_svc.runner.generators import Generators


class SameObjectError(ValueError):
    """A factory has returned an env that it, or another factory, had returned before."""

    hint = "Build a new env on each call, as `lambda: gymnasium.make(ID)` does and `lambda: env` does not."


class Neighbours:
    """Calls the factories of one worker, and checks that each gives a new env."""

    def __init__(self) -> None:
        # By id, every layer so far that is still alive, and its env. A failed env must be free to go.
        self._layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._owners: dict[int, int] = {}

    def build(self, index: int, make: Callable[[], object]) -> Any:
        """Return env `index`, adapted.

        Raises:
            SameObjectError: it is an object that a factory has returned before, or wraps one.
        """
        own = layers(env := adapt(make()))
        for layer in own:
            if id(layer) in self._layers:
                is_same_env = self._owners[id(layer)] == index
                whose = "has just failed and been closed" if is_same_env else "another env already uses"
                kind = type(layer).__name__
                raise SameObjectError(f"The factory returned the same object, a {kind}, that {whose}.")
        for layer in own:
            with contextlib.suppress(TypeError):  # A class with `__slots__` may allow no weak reference.
                self._layers[id(layer)], self._owners[id(layer)] = layer, index
        return env


class Turns:
    """Gives each env of a Runner its own global generators, environment variables and directory.

    Without workers all of these are the caller's, and this class does nothing.

    Attributes:
        before_step: what the step loop must call with each env's row before it steps that env, if anything.
        switch: does that without a call, if torch's generator is all that the envs differ in.
    """

    _shared_variables: ClassVar[Variables | None] = None  # With `concurrent=True`, every Runner has these.

    def __init__(self, status: memoryview[float], envs: range) -> None:
        self._status, self._envs = status, envs
        self._own: dict[float, Generators] = {}
        # An env may itself make a pool without workers, and the state then stays that env's.
        is_in_worker = Generators.of_worker is not None and Generators.of_worker is generators.current()
        self._is_on = bool(envs) and is_in_worker
        self._swaps = self._is_on and not Generators.is_concurrent
        self.before_step: Callable[[int], None] | None = None
        self.switch: generators.Switch | None = None
        if self._is_on:
            generators.follow(generators.Running(status, self._own), envs)
            self._variables = Turns._shared_variables = Turns._shared_variables or Variables(
                _running_env, Generators.is_concurrent, self._look_again
            )
            after_import("torch", lambda torch: self._look_again())

    def enter(self) -> None:
        """Put in place the state of the env or the policy that the status shows."""
        if self._status[PHASE] == FACTORY and self._is_on and not self._own:
            # They are made only now, since `worker_init` may have set the seeds that they follow from.
            self._own.update((row, Generators(env)) for row, env in enumerate(self._envs))
        if self.switch and self._status[PHASE] == RESET:  # With short episodes, this must be quick too.
            self.switch.native[0] = self.switch.python[0] = self.switch.addresses[int(self._status[ENV])]
        elif self._swaps:
            own = generators.current()
            if Generators.of_torch:
                Generators.of_torch.use(own.torch)
            if own is not Generators.of_worker:
                self._variables.enter(own)

    def seed(self, row: int, seed: int | None) -> None:
        """Seed an env's global generators from the seed of its reset, if it has one."""
        if seed is not None and self._own:
            self._own[row].seed([seed])

    def _look_again(self) -> None:
        """Have the next step find out anew what must be put in place for each env."""
        if self._swaps:
            self.before_step, self.switch = self._enter_step, None

    def _enter_step(self, row: int) -> None:
        self.enter()
        if self._variables.differ(self._own.values()):
            return
        if torch := Generators.of_torch:
            by_row = [own.torch for own in self._own.values()]
            self.before_step, self.switch = lambda row: torch.use(by_row[row]), torch.switch_among(by_row)
        else:
            self.before_step = None


def _running_env() -> object:
    own = generators.current()
    return None if own is Generators.of_worker else own
