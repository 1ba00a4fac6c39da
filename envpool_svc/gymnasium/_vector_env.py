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
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import create_shared_memory, iterate

from envpool_svc.common import numbered, require_timeout
from envpool_svc.engine import Engine, Work
from envpool_svc.engine.inputs import bad_input, packed, seed_list
from envpool_svc.errors import EnvPoolError, PoolStateError, PoolTimeoutError, SpecError
from envpool_svc.pool import AsyncEnvPool
from envpool_svc.pool.interop import PoolOptions, start_method_for
from envpool_svc.pool.interop.errors import (
    already_pending,
    also,
    nothing_pending,
    with_own_class,
    with_peer_errors,
)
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
from envpool_svc.specs.internal import children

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
        self._pending, self._has_timed_out = "", False
        self._background: list[futures.Future[Any]] = []  # The latest reset or call that ran on a thread.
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
            mode = STEP_PAST_END if self._codec.mode == NO_AUTORESET else self._codec.mode
            self._codec = GivenActionsCodec(self._engine, mode, self.action_space)
        except BaseException:
            pool.close()
            raise

    @property
    def observations(self) -> Any:
        """A copy of the current observations."""
        with self._engine.lock:
            self._require_open()
            return self._codec.observe()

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
        self._require_idle()
        super().step_async(actions)
        self._pending = "step"

    def step_wait(self, timeout: float | None = None) -> Step:
        return self._finish("step", timeout)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if overrides(self, PoolVectorEnv, "call"):
            self.call_async(name, *args, **kwargs)
            return self.call_wait()
        self._admit_call(name)
        return super().call(name, *args, **kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._admit_call(name)
        self._require_idle()
        args, kwargs = copy.deepcopy((args, kwargs))
        self._start("call", functools.partial(super().call, name, *args, **kwargs))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return self._finish("call", timeout)

    def set_attr(self, name: str, values: Any) -> None:
        self._require_turn()
        super().set_attr(name, values)

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **kwargs: Any) -> None:
        pending = "" if self._has_timed_out else self._pending
        super().close_extras(timeout, terminate)
        futures.wait(self._background)  # That thread may be the one that ends the workers.
        self._pending = ""
        if pending:
            logger.warn(f"Calling `close` while waiting for a pending call to `{pending}` to complete.")

    def _spaces(self, role: str) -> tuple[Space[Any], Space[Any]]:
        spaces = distinct_spaces(self._engine, role)
        mode = self.observation_mode if role == "observation" else "same"
        if self.shared_memory and role == "observation":
            self._refuse_custom_spaces()
        if isinstance(mode, tuple):
            batched, single = mode
            fault = f"the observation space lacks the shape and dtype of {single}, from observation_mode"
            _require_all(spaces, functools.partial(is_space_dtype_shape_equiv, single), fault)
            return single, batched
        if mode == "same":
            hint = ", and observation_mode is not 'different'" if role == "observation" else ""
            fault = f"the {role} space is not env 0's {spaces[0]}{hint}"
            _require_all(spaces, lambda space: space == spaces[0], fault)
            del spaces[1:]
        return spaces[0], batched_space(spaces, self.num_envs)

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
        self._require_turn()
        seed_list(seed, range(self.num_envs))
        if isinstance(options, Mapping) and "reset_mask" in options:
            if not isinstance(mask := options["reset_mask"], np.ndarray):
                raise TypeError(f"options['reset_mask'] must be a NumPy array, not {type(mask).__name__}")
            self._masked(mask)
        self._pending, self._has_timed_out = "", False

    def _admit_call(self, name: str) -> None:
        self._require_turn()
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
        self._background, self._pending = [future], name

    def _finish(self, name: str, timeout: float | None) -> Any:
        self._require_open()
        require_timeout(timeout)
        if self._pending != name:
            raise nothing_pending(name)
        self._pending, self._has_timed_out = "", False
        try:
            if name == "step":
                return super().step_wait(timeout)
            if futures.wait(self._background, timeout and min(timeout, threading.TIMEOUT_MAX)).done:
                return self._background.pop().result()
            text = f"The {name} takes over {timeout:g} s. Nothing is lost: call {name}_wait() again."
            raise also(PoolTimeoutError(text), multiprocessing.TimeoutError)
        except PoolTimeoutError:
            self._pending, self._has_timed_out = name, True
            raise

    @with_peer_errors
    def _require_open(self) -> None:
        if isinstance(self._engine.unusable, PoolStateError):
            raise PoolStateError("The pool is closed.")

    def _require_turn(self) -> None:
        """Refuse a call while another is pending. After a timeout, wait for the late call instead."""
        self._require_open()
        if self._has_timed_out:
            futures.wait(self._background)
        else:
            self._require_idle()

    def _require_idle(self) -> None:
        self._require_open()
        if self._pending:
            raise already_pending(self._pending)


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
        self._forms = [_form_in_table(field.spec, engine.num_envs) for field in engine.layout.actions]

    def encode(self, given: Any) -> Work:
        engine = self._engine
        if not engine.sends:
            engine.waive_first_reset()
        columns = _leaves(self._spec, given) if self._is_nested else [given]
        for column, form in zip(columns, self._forms):  # noqa: B905
            if type(column) is not np.ndarray or (column.shape, column.dtype) != form:
                return self._pickled(given)
        return Work(None, columns)

    def _pickled(self, given: Any) -> Work:
        # One array pickles much faster than its rows do.
        is_array = type(given) is np.ndarray and given.ndim and type(self._space) in _ARRAY_SPACES
        actions = given if is_array else list(iterate(self._space, given))
        if len(actions) != self._num_envs:
            raise bad_input("action", f"one for each of {self._num_envs} envs", str(len(actions)))
        requests = {
            worker: messages.Actions(packed("An action", actions[share.start : share.stop]))
            for worker, share in enumerate(self._engine.shares)
        }
        return Work(None, requests=requests)


def _form_in_table(spec: Spec, num_envs: int) -> tuple[tuple[int, ...], Any] | None:
    """Return the shape and dtype of the actions that the table passes on unchanged, if there are any."""
    # A worker reads a Box of shape () as an array, where Gymnasium gives a scalar.
    is_read_alike = not isinstance(spec, NonTensor) and (spec.shape or isinstance(spec, Categorical))
    return ((num_envs, *spec.shape), spec.dtype) if is_read_alike else None


def _leaves(spec: Spec, actions: Any) -> list[Any]:
    if not isinstance(spec, Composite):
        return [actions]
    return [leaf for _, key, child in children(spec) for leaf in _leaves(child, actions[key])]
