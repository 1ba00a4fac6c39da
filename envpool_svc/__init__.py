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
    from envpool_svc.envs import EnvBase, ExternalEnv, TransformedEnv, check_env_specs
    from envpool_svc.pool import AsyncEnvPool
    from envpool_svc.replay import ReplayBuffer
    from envpool_svc.runner.crashes import replay_crash
    from envpool_svc.timing import timeit

__all__ = [
    "AsyncEnvPool",
    "EnvBase",
    "EnvError",
    "EnvPoolError",
    "ExternalEnv",
    "LimitError",
    "PoolStateError",
    "PoolTimeoutError",
    "ReplayBuffer",
    "SchemaKeyError",
    "SpecError",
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
    "ReplayBuffer": "replay",
    "TransformedEnv": "envs",
    "check_env_specs": "envs",
    "replay_crash": "runner.crashes",
    "timeit": "timing",
}
_SUBMODULES = ("normalization", "specs", "transforms")


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
