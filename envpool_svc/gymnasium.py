"""A Gymnasium VectorEnv that is built as AsyncVectorEnv is. This imports no torch."""

from __future__ import annotations

import functools as _functools
import inspect as _inspect
import typing as _typing

import gymnasium as _gymnasium

from envpool_svc.errors import EnvPoolError as _EnvPoolError
from envpool_svc.pool import AsyncEnvPool as _AsyncEnvPool
from envpool_svc.pool.interop import async_vector as _async_vector
from envpool_svc.pool.interop import start_method_for as _start_method_for
from envpool_svc.pool.interop.gymnasium import autoreset_mode_of as _autoreset_mode_of

if _typing.TYPE_CHECKING:
    from typing_extensions import Unpack

    from envpool_svc.pool.interop import PoolOptions

    class _Options(PoolOptions, total=False):
        start_method: _typing.Literal["forkserver", "spawn"] | None


__all__ = ["PoolVectorEnv"]

_Observation = _typing.TypeVar("_Observation")
_Action = _typing.TypeVar("_Action")
_Factory = _typing.Callable[..., _typing.Any]


class PoolVectorEnv(_async_vector.AsyncVectorFace[_AsyncEnvPool], _typing.Generic[_Observation, _Action]):
    """A pool in the place of `gymnasium.vector.AsyncVectorEnv`. It is a subclass of that class.

    Args:
        env_fns: one function for each env, which builds it.
        shared_memory: False admits observations of a custom space.
        copy, daemon: have no effect. Results are always copies, and workers always end with the caller.
        context: "spawn" starts each worker as a new interpreter. The others use a fork server.
        worker: must be None.
        observation_mode: "same", "different" for bounds that differ, or a batched and a single space.
        autoreset_mode: when an env whose episode has ended is reset.
        max_concurrency: the most envs that run at once, which limits the number of workers.
        options: keywords of AsyncEnvPool, such as `num_workers` and `max_restarts`.

    Attributes:
        pool: the AsyncEnvPool. Closing this env closes it.
    """

    def __init__(
        self,
        env_fns: _typing.Sequence[_Factory],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[_gymnasium.Space[_typing.Any], _gymnasium.Space[_typing.Any]] = "same",
        autoreset_mode: str | _gymnasium.vector.AutoresetMode = _gymnasium.vector.AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        **options: Unpack[_Options],
    ) -> None:
        if worker is not None:
            raise ValueError(
                "PoolVectorEnv cannot run a custom `worker`, since it has no pipe per env. "
                "Move what it does into a wrapper, or choose an autoreset_mode."
            )
        if options.get("batched"):
            raise ValueError(
                "PoolVectorEnv takes single envs, as AsyncVectorEnv does. "
                "For batched=True, use AsyncEnvPool(..., batched=True).as_gymnasium()."
            )
        _check_observation_mode(observation_mode)
        autoreset_mode = _autoreset_mode_of(autoreset_mode)
        self.env_fns, self.shared_memory, self.copy, self.context = env_fns, shared_memory, copy, context
        self.daemon, self.worker, self.observation_mode = daemon, worker, observation_mode
        self.max_concurrency = max_concurrency

        options.setdefault("start_method", _start_method_for("context", context))
        factories: _typing.Any = env_fns
        if not (is_one := callable(env_fns) or isinstance(env_fns, str)):
            factories = [_with_own_defaults(make) for make in factories]
        if max_concurrency is not None:
            num_envs = options.get("num_envs") or (1 if is_one else len(factories))
            options["num_workers"] = _workers_for(max_concurrency, num_envs, options)
        try:
            pool = _AsyncEnvPool(factories, **options)
        except _EnvPoolError as error:
            raise _async_vector.start_error(error)  # noqa: B904
        try:
            super().__init__(pool, pool._engine, autoreset_mode)
        except BaseException:
            pool.close()
            raise


def _check_observation_mode(mode: _typing.Any) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, _gymnasium.Space) for space in mode):
            raise TypeError(f"observation_mode must hold a batched and a single space, not {mode!r}")
    elif not isinstance(mode, str) or mode not in ("same", "different"):
        raise ValueError(f"observation_mode must be 'same', 'different' or a pair of spaces, not {mode!r}")


def _workers_for(max_concurrency: _typing.Any, num_envs: int, options: _Options) -> int:
    """Return the number of workers. Each steps its envs in turn, so that many envs run at once."""
    if not hasattr(max_concurrency, "__index__") or max_concurrency < 1:
        raise ValueError(f"max_concurrency must be a positive integer or None, not {max_concurrency!r}")
    if options.get("concurrent"):
        raise ValueError("max_concurrency cannot hold with concurrent=True, where all envs run at once")
    workers = options.get("num_workers")
    return min(int(max_concurrency), num_envs if workers is None else workers)


def _with_own_defaults(make: _Factory) -> _Factory:
    """Gymnasium passes a factory nothing, so `lambda env_index=rank: ...` must keep its own value."""
    try:
        index = _inspect.signature(make).parameters["env_index"]
    except (KeyError, TypeError, ValueError):
        return make
    return make if index.default is index.empty else _functools.partial(make, env_index=index.default)
