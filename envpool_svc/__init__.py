"""Step many reinforcement-learning environments in parallel processes.

Names are imported on first use, so that a worker that imports this package does not load torch.
"""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from envpool_svc.errors import (
    EnvError,
    EnvPoolError,
    LimitError,
    PoolStateError,
    PoolTimeoutError,
    SchemaKeyError,
    SpecError,
    WorkerDiedError,
    WorkerTimeoutError,
)

if _typing.TYPE_CHECKING:
    from envpool_svc import normalization as normalization
    from envpool_svc import specs as specs
    from envpool_svc import transforms as transforms
    from envpool_svc.engine.stats import Stats
    from envpool_svc.envs import EnvBase, ExternalEnv, TransformedEnv, check_env_specs
    from envpool_svc.pool import AsyncEnvPool
    from envpool_svc.pool.rollouts import Policy
    from envpool_svc.replay import ReplayBuffer
    from envpool_svc.runner.crashes import replay_crash
    from envpool_svc.timing import timeit

__version__ = "0.2.0"

__all__ = [
    "AsyncEnvPool",
    "EnvBase",
    "EnvError",
    "EnvPoolError",
    "ExternalEnv",
    "LimitError",
    "Policy",
    "PoolStateError",
    "PoolTimeoutError",
    "ReplayBuffer",
    "SchemaKeyError",
    "SpecError",
    "Stats",
    "TransformedEnv",
    "WorkerDiedError",
    "WorkerTimeoutError",
    "check_env_specs",
    "replay_crash",
    "timeit",
]

_HOMES = {
    "AsyncEnvPool": "pool",
    "EnvBase": "envs",
    "ExternalEnv": "envs",
    "Policy": "pool.rollouts",
    "ReplayBuffer": "replay",
    "Stats": "engine.stats",
    "TransformedEnv": "envs",
    "check_env_specs": "envs",
    "replay_crash": "runner.crashes",
    "timeit": "timing",
}
_SUBMODULES = ("normalization", "specs", "transforms")


def _import_name(name: str) -> _typing.Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# A type checker that saw a module's `__getattr__` would accept any misspelt import.
if not _typing.TYPE_CHECKING:
    __getattr__ = _import_name


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
