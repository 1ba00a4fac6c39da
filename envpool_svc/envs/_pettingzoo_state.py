"""A PettingZoo env's global state, which is optional, and which some envs cannot always give."""

from __future__ import annotations

import contextlib
import copy
import traceback
import weakref
from typing import Any

from gymnasium.utils import EzPickle

from envpool_svc.common import notice
from envpool_svc.envs._generators import borrowed_generators
from envpool_svc.specs import Spec


def has_state(env: Any) -> bool:
    """Say whether `state()` works on this ParallelEnv. Some envs define one that always raises."""
    # PettingZoo's base classes and wrappers have a `state` whether or not the env does.
    method = type(env.unwrapped).state
    if not callable(method) or method.__module__ == "pettingzoo.utils.env":
        return False
    with borrowed_generators():
        error = _error_of_state(env.unwrapped)
        if error is not None and not isinstance(error, NotImplementedError):
            error = _error_after_reset(env)
    if error is not None and not isinstance(error, NotImplementedError):
        notice(
            f"The state() of {type(env.unwrapped).__name__} raised {type(error).__name__}: {error}. "
            "The env runs without the key 'state'."
        )
    return error is None


def read_state(env: Any, spec: Spec) -> Any:
    """Return `state()`, or zeros where it raises, as multiwalker's does once a walker has fallen."""
    try:
        return env.state()
    except Exception as error:
        # The error's text is left out, since a text that varies would make this a new warning each time.
        place = traceback.extract_tb(error.__traceback__)[-1]
        notice(
            f"The state() of {type(env.unwrapped).__name__} raised {type(error).__name__} during an episode, "
            f"at {place.filename}:{place.lineno}. On such steps, 'state' holds zeros."
        )
        return spec.zero()


def _error_of_state(env: Any) -> Exception | None:
    try:
        env.state()
    except Exception as error:
        return error
    return None


def _error_after_reset(env: Any) -> Exception | None:
    """Try `state()` where it is meant to work. A copy is reset if possible, since an env may count resets."""
    try:
        trial = copy.deepcopy(env)
    except Exception:
        trial = env
    try:
        trial.reset()
    except Exception:
        # This says nothing about `state`. If the env cannot reset, the caller's own reset reports that.
        return None
    else:
        return _error_of_state(trial)
    finally:
        if trial is not env:
            _dispose(trial, env)


def _dispose(trial: Any, env: Any) -> None:
    if isinstance(trial.unwrapped, EzPickle):
        # It was rebuilt from the constructor's arguments, so its resources are its own.
        with contextlib.suppress(Exception):
            trial.close()
    else:
        # A plain copy may share a handle with the env, so its `__del__` must not run while the env lives.
        weakref.finalize(env, id, trial)
