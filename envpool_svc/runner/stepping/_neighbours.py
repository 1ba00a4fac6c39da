"""Keeps the envs of one worker apart: finds what their factories have made them share."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium

from envpool_svc.common import notice
from envpool_svc.envs.internal import adapt
from envpool_svc.envs.layers import held_envs, layers

# A factory that gives each env its own setting shows that at once, and reading all settings takes time.
_MAX_WATCHED_FACTORIES = 4


class SameObjectError(ValueError):
    """A factory has returned an env that it, or another factory, had returned before."""

    hint = "Build a new env on each call, as `lambda: gymnasium.make(ID)` does and `lambda: env` does not."


class Neighbours:
    """Calls the factories of one worker."""

    def __init__(self) -> None:
        # By id, every layer so far that is still alive, and its env. A failed env must be free to go.
        self._layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._owners: dict[int, int] = {}
        self._held: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._built: set[int] = set()
        self._changed: set[str] = set()

    def build(self, index: int, make: Callable[[], object]) -> Any:
        """Return env `index`, adapted.

        Raises:
            SameObjectError: it is an object that a factory has returned before, or wraps one.
        """
        is_first_time = index not in self._built
        before = _settings() if is_first_time and len(self._built) < _MAX_WATCHED_FACTORIES else None
        self._built.add(index)
        env = adapt(make())
        if before is not None:
            self._check_settings(before)
        own = layers(env)
        for layer in own:
            if id(layer) in self._layers:
                raise _same_object(layer, self._owners[id(layer)], index)
        for layer in own:
            with contextlib.suppress(TypeError):  # A class with `__slots__` may allow no weak reference.
                self._layers[id(layer)], self._owners[id(layer)] = layer, index
        if is_first_time:
            self._check_held(own)
        return env

    def _check_held(self, own: list[Any]) -> None:
        """Warn of an env that two envs hold without wrapping it. They may only read it, so it is allowed."""
        held = {
            id(value): (f"{type(layer).__name__}.{name}", value)
            for layer in own
            for name, value in held_envs(layer, gymnasium.Env, besides=own).items()
        }
        for identity, (name, value) in held.items():
            if identity in self._held:
                notice(
                    f"{name} is the same object in several envs of one worker, so stepping it in one changes "
                    "the others. Create it inside the factory."
                )
            self._held[identity] = value

    def _check_settings(self, before: dict[str, str]) -> None:
        after = _settings()
        changed = {name for name, value in after.items() if before.get(name) != value}
        # A variable such as a search path may only have been extended, which takes nothing from the others.
        for name in sorted(changed & self._changed):
            if not set(before.get(name, "").split(os.pathsep)) <= set(after[name].split(os.pathsep)):
                notice(
                    f"The factory gives each env its own value of {name}, but the envs of one worker share "
                    "it, so all have the last one. Pass it to the env as an argument, or use "
                    "num_workers=num_envs."
                )
        self._changed |= changed


def _settings() -> dict[str, str]:
    settings = {f"the variable {name}": value for name, value in os.environ.items()}
    with contextlib.suppress(OSError):  # The directory may have been removed.
        settings["the working directory"] = os.getcwd()
    return settings


def _same_object(layer: object, owner: int, index: int) -> SameObjectError:
    whose = "that has just failed and been closed" if owner == index else "that another env already uses"
    return SameObjectError(f"The factory returned the same object, a {type(layer).__name__}, {whose}.")
