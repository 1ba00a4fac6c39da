"""A Stable-Baselines3 VecEnv that is built from env factories, as `make_vec_env` needs."""

from __future__ import annotations

import typing as _typing

from envpool_svc.pool import AsyncEnvPool as _AsyncEnvPool
from envpool_svc.pool.interop import start_method_for as _start_method_for
from envpool_svc.pool.interop.sb3 import SB3Face as _SB3Face

if _typing.TYPE_CHECKING:
    from typing_extensions import Unpack

    from envpool_svc.pool.interop import PoolOptions

_Factory = _typing.Callable[..., _typing.Any]

__all__ = ["PoolVecEnv"]


class PoolVecEnv(_SB3Face[_AsyncEnvPool]):
    """`AsyncEnvPool(env_fns, **options).as_sb3()` as a class, in the place of SubprocVecEnv.

    Args:
        env_fns: one function for each env, which builds it.
        start_method: "spawn" starts each worker as a new interpreter. The others use a fork server.
        options: keywords of AsyncEnvPool, such as `num_workers` and `max_restarts`.

    Attributes:
        pool: the AsyncEnvPool. Closing this env closes it.
    """

    def __init__(
        self,
        env_fns: _typing.Sequence[_Factory] | _Factory | str,
        start_method: str | None = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        pool = _AsyncEnvPool(env_fns, start_method=_start_method_for("start_method", start_method), **options)
        try:
            super().__init__(pool, pool._engine)
        except BaseException:
            pool.close()
            raise
