"""`PoolVectorEnv`: the Gymnasium face with AsyncVectorEnv's own rules for spaces, calls and actions."""

from __future__ import annotations

import copy
import functools
import inspect
import multiprocessing
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import numpy as np
from gymnasium import Space, logger, spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import batch_space, create_shared_memory, iterate

from envpool_svc.common import numbered, require_timeout
from envpool_svc.engine import Engine, Work
from envpool_svc.engine.inputs import bad_input, packed, seed_list
from envpool_svc.errors import EnvPoolError, PoolStateError, PoolTimeoutError, SpecError
from envpool_svc.pool import AsyncEnvPool
from envpool_svc.pool.interop import PoolOptions, start_method_for
from envpool_svc.pool.interop.errors import also, with_own_class, with_peer_errors
from envpool_svc.pool.interop.gymnasium import (
    GymnasiumCodec,
    GymnasiumFace,
    Infos,
    Seed,
    Step,
    autoreset_mode_of,
)
from envpool_svc.pool.interop.vector import batched_space, distinct_spaces, overrides
from envpool_svc.protocol import NO_AUTORESET, STEP_PAST_END, messages
from envpool_svc.specs import Categorical, Composite, NonTensor, Spec
from envpool_svc.specs.internal import children, is_tuple

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Observation = TypeVar("_Observation")
_Action = TypeVar("_Action")
_Factory = Callable[..., Any]


class _Options(PoolOptions, total=False):
    start_method: Literal["forkserver", "spawn"] | None


class PoolVectorEnv(GymnasiumFace[AsyncEnvPool], AsyncVectorEnv, Generic[_Observation, _Action]):
    """A pool in the place of `gymnasium.vector.AsyncVectorEnv`. It is a subclass of that class.

    At most one `reset_async`, `step_async` or `call_async` is pending. After its wait has timed out, it
    can be waited for again, or be dropped by a reset.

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

    observation_mode: Any  # The base class declares a space, where it takes a pair of them.

    def __init__(
        self,
        env_fns: Sequence[_Factory],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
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
        autoreset_mode = autoreset_mode_of(autoreset_mode)
        self.env_fns, self.shared_memory, self.copy, self.context = env_fns, shared_memory, copy, context
        self.daemon, self.worker, self.observation_mode = daemon, worker, observation_mode
        self.max_concurrency = max_concurrency
        self._pending = ""
        self._has_timed_out = False
        self._background: futures.Future[Any] | None = None
        self._steps_in_halves = overrides(self, PoolVectorEnv, "step")

        options.setdefault("start_method", start_method_for("context", context))
        factories: Any = env_fns
        if not (is_one := callable(env_fns) or isinstance(env_fns, str)):
            factories = [_with_own_defaults(make) for make in factories]
        if max_concurrency is not None:
            num_envs = options.get("num_envs") or (1 if is_one else len(factories))
            options["num_workers"] = _workers_for(max_concurrency, num_envs, options)
        try:
            pool = AsyncEnvPool(factories, **options)
        except EnvPoolError as error:
            raise also(error, _SpacesDiffer) if isinstance(error, SpecError) else with_own_class(error)  # noqa: B904
        try:
            super().__init__(pool, pool._engine, autoreset_mode)
        except BaseException:
            pool.close()
            raise

    @property
    def observations(self) -> Any:
        """A copy of the current observations."""
        with self._engine.lock:
            self._require_open()
            return self._codec.observations.batch()

    def reset(self, *, seed: Seed = None, options: dict[str, Any] | None = None) -> tuple[Any, Infos]:
        if overrides(self, PoolVectorEnv, "reset"):
            self.reset_async(seed=seed, options=options)
            return self.reset_wait()
        self._admit_reset(seed, options)
        return super().reset(seed=seed, options=options)

    def reset_async(self, seed: Seed = None, options: dict[str, Any] | None = None) -> None:
        self._admit_reset(seed, options)
        seed, options = copy.deepcopy((seed, options))
        self._start("reset", functools.partial(super().reset, seed=seed, options=options))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Infos]:
        return self._finish("reset", timeout)

    def step(self, actions: Any) -> Step:
        if self._pending or self._steps_in_halves:
            self.step_async(actions)
            return self.step_wait()
        return super().step(actions)

    def step_async(self, actions: Any) -> None:
        self._require_idle("step_async")
        super().step_async(actions)
        self._pending = "step"

    def step_wait(self, timeout: float | None = None) -> Step:
        self._require_pending("step", timeout)
        self._pending, self._has_timed_out = "", False
        try:
            return super().step_wait(timeout)
        except PoolTimeoutError:
            self._pending, self._has_timed_out = "step", True
            raise

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if overrides(self, PoolVectorEnv, "call"):
            self.call_async(name, *args, **kwargs)
            return self.call_wait()
        self._admit_call(name)
        return super().call(name, *args, **kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._admit_call(name)
        self._require_idle("call_async")
        args, kwargs = copy.deepcopy((args, kwargs))
        self._start("call", functools.partial(super().call, name, *args, **kwargs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return self._finish("call", timeout)

    def set_attr(self, name: str, values: Any) -> None:
        self._require_turn("set_attr")
        super().set_attr(name, values)

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **kwargs: Any) -> None:
        pending = "" if self._has_timed_out else self._pending
        super().close_extras(timeout, terminate)
        if self._background:
            # That thread may be the one that ends the workers.
            futures.wait([self._background])
        self._pending, self._background = "", None
        if pending:
            logger.warn(f"Calling `close` while waiting for a pending call to `{pending}` to complete.")

    def _make_codec(self, mode: int) -> GymnasiumCodec:
        mode = STEP_PAST_END if mode == NO_AUTORESET else mode
        return GivenActionsCodec(self._engine, mode, self.action_space)

    def _spaces(self, role: str) -> tuple[Space[Any], Space[Any]]:
        spaces = distinct_spaces(self._engine, role)
        if role == "action":
            _require_all(spaces, lambda own: own == spaces[0], f"the action space is not env 0's {spaces[0]}")
            return spaces[0], batch_space(spaces[0], self.num_envs)
        if self.shared_memory:
            self._refuse_custom_spaces()
        if isinstance(self.observation_mode, tuple):
            batched, single = self.observation_mode
            _require_all(
                spaces,
                functools.partial(is_space_dtype_shape_equiv, single),
                f"the observation space lacks the shape and dtype of {single}, from observation_mode",
            )
            return single, batched
        if self.observation_mode == "different":
            return spaces[0], batched_space(spaces, self.num_envs)
        _require_all(
            spaces,
            lambda space: space == spaces[0],
            f"the observation space is not env 0's {spaces[0]}, and observation_mode is not 'different'",
        )
        return spaces[0], batch_space(spaces[0], self.num_envs)

    def _refuse_custom_spaces(self) -> None:
        dispatch = create_shared_memory.dispatch
        for field in self._engine.layout.observations:
            space = getattr(field.spec, "space", None)
            if space is not None and dispatch(type(space)) is dispatch(object):
                raise ValueError(
                    f"Observations of the custom space {type(space).__name__} cannot lie in shared memory. "
                    "Pass shared_memory=False."
                )

    def _admit_reset(self, seed: Any, options: Any) -> None:
        self._require_turn("reset")
        seed_list(seed, range(self.num_envs))
        if isinstance(options, Mapping) and "reset_mask" in options:
            if not isinstance(mask := options["reset_mask"], np.ndarray):
                raise TypeError(f"options['reset_mask'] must be a NumPy array, not {type(mask).__name__}")
            self._masked(mask)
        self._pending, self._has_timed_out, self._background = "", False, None

    def _admit_call(self, name: str) -> None:
        self._require_turn("call")
        if name in ("reset", "step", "close"):
            raise ValueError(f"call({name!r}) would bypass the vector env. Use its own {name}().")

    def _start(self, name: str, function: Callable[[], Any]) -> None:
        future: futures.Future[Any] = futures.Future()

        def run(caught: type[BaseException]) -> None:
            try:
                future.set_result(function())
            except caught as error:
                future.set_exception(error)

        if self.pool.num_workers:
            # Python would wait for an executor's thread, and so for a stuck env, before it closes the pool.
            threading.Thread(target=run, args=(BaseException,), daemon=True).start()
        else:
            run(Exception)
        self._background, self._pending = future, name

    def _finish(self, name: str, timeout: float | None) -> Any:
        self._require_pending(name, timeout)
        call = self._background
        assert call is not None
        if not futures.wait([call], timeout and min(timeout, threading.TIMEOUT_MAX)).done:
            self._has_timed_out = True
            text = (
                f"The {name} did not finish within {timeout:g} s. Nothing is lost: call {name}_wait() again."
            )
            raise also(PoolTimeoutError(text), multiprocessing.TimeoutError)
        self._pending, self._has_timed_out, self._background = "", False, None
        return call.result()

    @with_peer_errors
    def _require_open(self) -> None:
        if isinstance(self._engine.unusable, PoolStateError):
            raise PoolStateError("The pool is closed.")

    def _require_turn(self, caller: str) -> None:
        """Refuse a call while another is pending. After a timeout, wait for the late call instead."""
        self._require_open()
        if not self._has_timed_out:
            self._require_idle(caller)
        elif self._background:
            futures.wait([self._background])

    def _require_idle(self, caller: str) -> None:
        self._require_open()
        if name := self._pending:
            error = PoolStateError(
                f"{caller}() cannot run while a {name} is pending. Call {name}_wait() first."
            )
            raise also(error, AlreadyPendingCallError, name=name)

    def _require_pending(self, name: str, timeout: float | None) -> None:
        self._require_open()
        require_timeout(timeout)
        if self._pending != name:
            error = PoolStateError(f"{name}_wait() has no {name} to wait for. Call {name}_async() first.")
            raise also(error, NoAsyncCallError, name=name)


class _SpacesDiffer(RuntimeError, TypeError):
    """For spaces that cannot be batched, AsyncVectorEnv raises either, depending on `observation_mode`."""


def _check_observation_mode(mode: Any) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(f"observation_mode must hold a batched and a single space, not {mode!r}")
    elif not isinstance(mode, str) or mode not in ("same", "different"):
        raise ValueError(f"observation_mode must be 'same', 'different' or a pair of spaces, not {mode!r}")


def _workers_for(max_concurrency: Any, num_envs: int, options: _Options) -> int:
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
        index = inspect.signature(make).parameters["env_index"]
    except (KeyError, TypeError, ValueError):
        return make
    return make if index.default is index.empty else functools.partial(make, env_index=index.default)


def _require_all(spaces: list[Space[Any]], is_right: Callable[[Space[Any]], bool], fault: str) -> None:
    if wrong := [env for env, space in enumerate(spaces) if not is_right(space)]:
        text = f"{numbered('env', wrong)}: {fault}. Env {wrong[0]} has {spaces[wrong[0]]}."
        raise also(SpecError(text, env_indices=wrong), RuntimeError)


# Gymnasium splits a batch of these spaces by iterating over it.
_ARRAY_SPACES = (spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)


class GivenActionsCodec(GymnasiumCodec):
    """Gives each env the very action that AsyncVectorEnv would send it.

    Arrays with the space's shape and dtype go through the table. Anything else is pickled.
    """

    def __init__(self, engine: Engine, mode: int, space: Space[Any]) -> None:
        super().__init__(engine, mode)
        self._space, self._spec = space, engine.layout.description.action

    def encode(self, given: Any) -> Work:
        engine = self._engine
        if not engine.sends:
            engine.waive_first_reset()
        columns: list[np.ndarray] = []
        if _collect(self._spec, given, self._num_envs, columns):
            return Work(None, columns)
        actions = self._split(given)
        pickled = {
            worker: messages.Actions(packed("An action", actions[share.start : share.stop]))
            for worker, share in enumerate(engine.shares)
        }
        return Work(None, requests=pickled)

    def _split(self, given: Any) -> Sequence[Any] | np.ndarray:
        # One array pickles much faster than its rows do.
        is_array = type(given) is np.ndarray and given.ndim and type(self._space) in _ARRAY_SPACES
        actions = given if is_array else list(iterate(self._space, given))
        if len(actions) != self._num_envs:
            raise bad_input("action", f"one for each of {self._num_envs} envs", str(len(actions)))
        return actions


def _collect(spec: Spec, given: Any, num_envs: int, columns: list[np.ndarray]) -> bool:
    """Append the leaves of `given` to `columns`, and say whether the table would pass them on unchanged."""
    if type(given) is np.ndarray and not isinstance(spec, Composite | NonTensor):
        columns.append(given)
        # A worker reads a Box of shape () as an array, where Gymnasium gives a scalar.
        is_read_alike = bool(spec.shape) or isinstance(spec, Categorical)
        return is_read_alike and given.dtype == spec.dtype and given.shape == (num_envs, *spec.shape)
    if not isinstance(spec, Composite) or type(given) is not (tuple if is_tuple(spec) else dict):
        return False
    parts: Any = dict(enumerate(given)) if is_tuple(spec) else given
    return len(parts) == len(spec) and all(
        key in parts and _collect(child, parts[key], num_envs, columns) for _, key, child in children(spec)
    )
