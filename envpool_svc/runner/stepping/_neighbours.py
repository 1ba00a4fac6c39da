"""Keeps the envs of one worker apart, so that an env's data does not depend on its neighbours.

Whenever the worker turns to an env, it first puts in place the process-wide state that is that env's own.
While no env has any such state, the step loop skips this.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, ClassVar

from envpool_svc.envs.internal import adapt
from envpool_svc.envs.layers import layers
from envpool_svc.objects.code import OUR_PACKAGES, codes_in, is_users, package
from envpool_svc.objects.parts import LINKS, parts_of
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
        self._seen_code: weakref.WeakSet[Any] = weakref.WeakSet()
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
        """Swap torch's generator in every step if a layer, or something that it holds, may use torch."""
        if self._swaps and not self._uses_torch:
            # Reading `__dict__` would slow the env's steps for good. The collector needs no such read.
            held = [part for layer in layers(env) for part in (layer, *gc.get_referents(layer))]
            held += [value for part in held if type(part) is dict for value in part.values()]
            if _reaches_torch(held, self._seen_code):
                self._uses_torch = self.in_steps = True

    def seed(self, row: int, seed: int | None) -> None:
        """Seed an env's global generators from the seed of its reset, if it has one."""
        if seed is not None and self._own:
            self._own[row].seed([seed])


def _running_env() -> object:
    own = generators.current()
    return None if own is Generators.of_worker else own


def _reaches_torch(values: list[Any], seen: weakref.WeakSet[Any]) -> bool:
    """Whether one of `values` is torch's, or has code that names torch, itself or through the user's code.

    Args:
        seen: the classes and functions that have been read already.
    """
    for value in values:
        code = value if issubclass(type(value), FunctionType | type) else type(value)
        if _is_torchs(value):
            return True
        if code in LINKS:
            values += parts_of(value).values() if code is not value else ()
        elif code not in seen and package(code) not in OUR_PACKAGES:
            seen.add(code)
            if isinstance(code, type):
                values += [*code.__bases__, *vars(code).values()]
                continue
            # `names_in` would be exact, but it disassembles, which would slow every worker's start.
            names = {name for each in codes_in(code.__code__) for name in each.co_names}
            if "torch" in names:
                return True
            used = [*map(code.__globals__.get, names), *parts_of(code).values()]
            used += [vars(each).get(name) for each in used if type(each) is ModuleType for name in names]
            values += used if is_users(code.__module__) else filter(_is_torchs, used)
    return False


def _is_torchs(value: Any) -> bool:
    if type(value) is ModuleType:
        return value.__name__.partition(".")[0] == "torch"
    return package(value if type(value) in (FunctionType, BuiltinFunctionType) else type(value)) == "torch"
