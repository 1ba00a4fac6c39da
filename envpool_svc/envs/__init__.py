"""Envs that carry specs, transformed envs, and the checker.

Names are imported on first use, because every worker imports this package.
"""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from envpool_svc.envs._base import EnvBase
    from envpool_svc.envs._external import ExternalEnv
    from envpool_svc.envs._transformed import TransformedEnv
    from envpool_svc.envs.checking import check_env_specs

__all__ = ["EnvBase", "ExternalEnv", "TransformedEnv", "check_env_specs"]

_HOMES = {
    "EnvBase": "_base",
    "ExternalEnv": "_external",
    "TransformedEnv": "_transformed",
    "check_env_specs": "checking",
}


def __getattr__(name: str) -> _typing.Any:
    if name in _HOMES:
        return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
