"""Keeps the envs of one worker apart, so that an env's data does not depend on its neighbours.

Whenever the worker turns to an env, it first puts in place the process-wide state that is that env's own.
While no env has any such state, the step loop skips this.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from envpool_svc.envs.internal import adapt
from envpool_svc.envs.layers import layers
from envpool_svc.process.captures import Unpacker
from envpool_svc.process.variables import Variables
from envpool_svc.protocol.segment import CALL, ENV, FACTORY, PHASE, RESET, STEP
from envpool_svc.runner import generators
from envpool_svc.runner.generators import Generators

# Nothing tells of a draw from torch's generator, and a swap costs microseconds. So once torch is loaded,
# this many steps are swapped to find out whether an env draws from it.
_TRIAL_STEPS = 100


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
        in_steps: whether the step loop must go through `each`.
    """

    _shared_variables: ClassVar[Variables | None] = None  # With `concurrent=True`, every Runner has these.

    def __init__(self, status: memoryview[float], envs: range) -> None:
        self._status, self._envs = status, envs
        self._own: dict[float, Generators] = {}
        # An env may itself make a pool without workers, and the state then stays that env's.
        is_in_worker = Generators.of_worker is not None and Generators.of_worker is generators.current()
        self._is_on = bool(envs) and is_in_worker
        self._swaps = self._is_on and not Generators.is_concurrent
        self._uses_torch, self._trial_steps = False, _TRIAL_STEPS * len(envs)
        self.in_steps = False
        if self._is_on:
            generators.follow(generators.Running(status, self._own), envs)
            self._variables = Turns._shared_variables = Turns._shared_variables or Variables(
                _running_env, Generators.is_concurrent, lambda: setattr(self, "in_steps", self._swaps)
            )

    def enter(self) -> None:
        """Put in place the state of the env or the policy that the status shows."""
        phase = self._status[PHASE]
        if phase == FACTORY and self._is_on and not self._own:
            # They are made only now, since `worker_init` may have set the seeds that they follow from.
            self._own.update((row, Generators(env)) for row, env in enumerate(self._envs))
        if self._is_on and phase in (CALL, RESET):
            Unpacker.of_process.use_classes_of(self._envs[int(self._status[ENV])])
        if not self._swaps:
            return
        own, previous, has_torch = generators.current(), Generators.in_torch, "torch" in sys.modules
        if own is not previous and own.take_torch() and previous is not Generators.of_worker:
            self._uses_torch = True
        if own is not Generators.of_worker:
            self._variables.enter(own)
            self._uses_torch |= own.has_used_torch
        self.in_steps |= self._uses_torch or (has_torch and self._trial_steps > 0)
        if phase == STEP:
            self._trial_steps -= has_torch
            is_on_trial = has_torch and self._trial_steps > 0
            self.in_steps = self._uses_torch or is_on_trial or self._variables.differ(self._own.values())

    def each(self, rows: Iterable[int]) -> Iterator[int]:
        """Yield the rows of a step, each with its state in place."""
        for row in rows:
            self._status[ENV], self._status[PHASE] = row, STEP
            self.enter()
            yield row

    def note_env(self, env: Any) -> None:
        """Swap torch's generator in every step if the code of a layer names torch."""
        if self._swaps and any(_names_torch(type(layer)) for layer in layers(env)):
            self._uses_torch = self.in_steps = True

    def seed(self, row: int, seed: int | None) -> None:
        """Seed an env's global generators from the seed of its reset, if it has one."""
        if seed is not None and self._own:
            self._own[row].seed([seed])


def _running_env() -> object:
    own = generators.current()
    return None if own is Generators.of_worker else own


_known_classes: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def _names_torch(kind: type) -> bool:
    if kind not in _known_classes:
        own = [base for base in kind.__mro__ if not base.__module__.startswith("envpool_svc")]
        codes = [getattr(member, "__code__", None) for base in own for member in vars(base).values()]
        _known_classes[kind] = any("torch" in getattr(code, "co_names", ()) for code in codes)
    return _known_classes[kind]
