"""A Stable-Baselines3 VecEnv that is built from env factories, as `make_vec_env` needs."""

from __future__ import annotations

import typing as _typing

from envpool_svc.pool import AsyncEnvPool as _AsyncEnvPool
from envpool_svc.pool.interop.sb3 import SB3Face as _SB3Face
from envpool_svc.pool.interop.start_methods import start_method_for as _start_method_for

__all__ = ["PoolVecEnv"]


class PoolVecEnv(_SB3Face):
    """`AsyncEnvPool(env_fns, **options).as_sb3()` as a class, in the place of SubprocVecEnv.

    Attributes:
        pool: the AsyncEnvPool. Closing this env closes it.
    """

    def __init__(self, env_fns: _typing.Any, start_method: str | None = None, **options: _typing.Any) -> None:
        method: _typing.Any = _start_method_for("start_method", start_method)
        pool = _AsyncEnvPool(env_fns, start_method=method, **options)
        try:
            super().__init__(pool, pool._engine)
        except BaseException:
            pool.close()
            raise
