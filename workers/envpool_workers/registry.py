"""Carries the parent's Gymnasium registrations into its workers."""

from __future__ import annotations

import contextlib
import pickle
import re
import sys
import warnings
from typing import Any

import cloudpickle


def export() -> dict[str, bytes]:
    """Return this process's registrations, less any that cannot be pickled."""
    registrations = {}
    for env_id, spec in dict(getattr(sys.modules.get("gymnasium"), "registry", {})).items():
        with contextlib.suppress(Exception):
            registrations[env_id] = cloudpickle.dumps(spec)
    return registrations


def install(registrations: dict[str, bytes]) -> None:
    """Add the parent's registrations. Each is unpickled only when used, since that may import torch."""
    from gymnasium.envs.registration import EnvSpec, parse_env_id, registry

    class Deferred(EnvSpec):
        def __getattribute__(self, name: str) -> Any:
            state = object.__getattribute__(self, "__dict__")
            if name not in state:
                state.update(vars(pickle.loads(state["_pickled"])))
                del state["_pickled"]
                object.__setattr__(self, "__class__", EnvSpec)
            return object.__getattribute__(self, name)

    for env_id, pickled in registrations.items():
        namespace, name, version = parse_env_id(env_id)
        registry[env_id] = spec = object.__new__(Deferred)
        state = object.__getattribute__(spec, "__dict__")
        state.update(id=env_id, namespace=namespace, name=name, version=version, _pickled=pickled)
    if registrations:
        # The package that made a registration makes it again when a worker imports it.
        known = "|".join(map(re.escape, registrations))
        warnings.filterwarnings("ignore", rf".*Overriding environment ({known}) already in registry")


def make(env_id: str, /, **kwargs: Any) -> Any:
    """The factory behind a Gymnasium id. Naming it does not import Gymnasium in the parent."""
    import gymnasium

    return gymnasium.make(env_id, **kwargs)
