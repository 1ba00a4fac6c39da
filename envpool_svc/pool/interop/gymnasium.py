"""The engine as a Gymnasium VectorEnv. This imports no torch."""

from __future__ import annotations

import math
import multiprocessing
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic

import numpy as np
from gymnasium import Space
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode, VectorEnv

from envpool_svc.common import require_timeout
from envpool_svc.engine import Engine, Work, calls
from envpool_svc.errors import EnvPoolError, PoolStateError, PoolTimeoutError
from envpool_svc.pool.interop import Pool, _vector
from envpool_svc.pool.interop._errors import also, translating, with_own_class
from envpool_svc.pool.interop._vector import Observations, VectorCodec, joined_infos
from envpool_svc.protocol import (
    AUTORESET,
    DEFERRED_AUTORESET,
    DONE,
    NO_AUTORESET,
    REWARD,
    TERMINATED,
    TRUNCATED,
    WHOLE_INFO,
    Rows,
    final,
)
from envpool_svc.protocol import infos as _infos
from envpool_svc.specs import Composite, Spec
from envpool_svc.specs.internal import children, is_tuple

_MODES = {
    AutoresetMode.NEXT_STEP: DEFERRED_AUTORESET,
    AutoresetMode.SAME_STEP: AUTORESET,
    AutoresetMode.DISABLED: NO_AUTORESET,
}

_FINAL_INFO = final(WHOLE_INFO)

Infos = dict[str, Any]
Seed = int | Sequence[int | None] | None
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Infos]


class GymnasiumFace(VectorEnv[Any, Any, Any], Generic[Pool]):
    """A pool with the calls and results of SyncVectorEnv, and AsyncVectorEnv's `step_async`/`step_wait`.

    Attributes:
        pool: the AsyncEnvPool, for `stats()` and the like. Closing this env closes it.
        autoreset_mode: when an env whose episode has ended is reset.
    """

    def __init__(self, pool: Pool, engine: Engine, autoreset_mode: AutoresetMode | str) -> None:
        self.autoreset_mode = autoreset_mode_of(autoreset_mode)
        engine.require_usable()
        first = engine.layout.description
        if first.autoreset not in (None, self.autoreset_mode.value):
            raise PoolStateError(
                f"The batches' own autoreset mode is {first.autoreset}. Call as_gymnasium() with that or no "
                f"mode, or build them with {self.autoreset_mode.value}."
            )
        self.pool = pool
        self.num_envs = engine.num_envs
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        self._engine = engine
        self.single_observation_space, self.observation_space = self._spaces("observation")
        self.single_action_space, self.action_space = self._spaces("action")
        self._codec = self._make_codec(_MODES[self.autoreset_mode])

    @property
    def np_random(self) -> Any:
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @np_random.setter
    def np_random(self, generators: Any) -> None:
        self.set_attr("np_random", generators)

    @property
    def np_random_seed(self) -> Any:
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    def reset(self, *, seed: Seed = None, options: dict[str, Any] | None = None) -> tuple[Any, Infos]:
        """Reset all envs, or those in the bool array `options["reset_mask"]`. `options` is left unchanged."""
        envs = None
        if isinstance(options, Mapping) and "reset_mask" in options:
            options = dict(options)
            envs = self._masked(options.pop("reset_mask"))
            if isinstance(seed, Iterable) and not isinstance(seed, numbers.Number | str):
                seeds = list(seed)
                if len(seeds) != self.num_envs:
                    raise ValueError(f"seed has {len(seeds)} entries, but there are {self.num_envs} envs")
                seed = [seeds[env] for env in envs]
        with translating(self._translated), self._engine.lock:
            _vector.reset(self._engine, self._codec, self._engine.select(envs), seed, options)
            return self._codec.decode_reset(envs)

    def step(self, actions: Any) -> Step:
        """Step every env. The results are the caller's to keep."""
        try:
            return self._engine.step(self._codec, actions)
        except EnvPoolError as error:
            raise self._translated(error)  # noqa: B904

    def step_async(self, actions: Any) -> None:
        """Start a step with `actions`, and return at once."""
        try:
            self._engine.send(self._codec, actions)
        except EnvPoolError as error:
            raise self._translated(error)  # noqa: B904

    def step_wait(self, timeout: float | None = None) -> Step:
        """Return the results of `step_async`. After `timeout` seconds, they wait for the next call."""
        try:
            return _vector.step_wait(self._engine, self._codec, timeout)
        except EnvPoolError as error:
            raise self._translated(error)  # noqa: B904

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call the method `name` of each env, or get an attribute that is no method."""
        with translating(self._translated):
            return tuple(calls.call(self._engine, None, name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as `call(name)`, as in Gymnasium."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set the attribute `name`. A list or tuple of `values` holds one for each env."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(
                f"set_attr({name!r}) got {len(values)} values for {self.num_envs} envs. "
                "A list or tuple holds one value an env."
            )
        with translating(self._translated):
            calls.set_attr(self._engine, None, name, values)

    def render(self) -> tuple[Any, ...]:
        """Return a frame from each env."""
        return self.call("render")

    def state_dict(self) -> dict[str, Any]:
        """Return the pool's state. The caller keeps the last observations."""
        with translating(self._translated):
            return self.pool.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, trusted: bool = False) -> None:
        """Go on from a state, with no reset. See `AsyncEnvPool.load_state_dict` for `trusted`."""
        with translating(self._translated):
            self.pool.load_state_dict(state, trusted=trusted)

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **kwargs: Any) -> None:
        """Close the pool. Workers are ended after `timeout` seconds or, with `terminate`, at once."""
        require_timeout(timeout)
        if terminate or (timeout is not None and timeout < math.inf):
            self._engine.limit_closing(0 if terminate else timeout or 0)
        self.pool.close()

    def __del__(self) -> None:
        """Leave the pool open for whoever else has it. Gymnasium 1.2's VectorEnv would close it here."""

    def _make_codec(self, mode: int) -> GymnasiumCodec:
        return (_BatchCodec if self._engine.layout.is_batched else GymnasiumCodec)(self._engine, mode)

    def _spaces(self, role: str) -> tuple[Space[Any], Space[Any]]:
        """Return the space of env 0, and that of a batch, in which each env has its own bounds."""
        spaces = _vector.distinct_spaces(self._engine, role)
        return spaces[0], _vector.batched_space(spaces, self.num_envs)

    def _is_closed(self) -> bool:
        return isinstance(self._engine.unusable, PoolStateError)

    def _translated(self, error: EnvPoolError) -> EnvPoolError:
        """Return `error` as an instance of what AsyncVectorEnv raises for the same fault, too."""
        if isinstance(error, PoolTimeoutError):
            return also(error, multiprocessing.TimeoutError)
        if type(error) is PoolStateError and self._is_closed():
            return also(error, ClosedEnvironmentError)
        return with_own_class(error)

    def _masked(self, mask: Any) -> list[int]:
        mask = np.asarray(mask)
        if mask.dtype != np.bool_:
            raise TypeError(f"options['reset_mask'] must hold bools, not {mask.dtype}")
        if mask.shape != (self.num_envs,):
            raise ValueError(
                f"options['reset_mask'] must have the shape {(self.num_envs,)}, not {mask.shape}"
            )
        if not mask.any():
            raise ValueError("options['reset_mask'] is False for every env, so there is nothing to reset")
        return np.flatnonzero(mask).tolist()


class GymnasiumCodec(VectorCodec):
    """Makes Gymnasium's tuples, with infos that are batched as `VectorEnv._add_info` batches them."""

    def __init__(self, engine: Engine, mode: int) -> None:
        super().__init__(engine, mode)
        self._num_envs, self._has_finals = engine.num_envs, mode == AUTORESET
        self.observations = Observations(engine)
        self._has_vector_reward = engine.table[REWARD].shape[1] != 1
        self._all_true = np.ones(engine.num_envs, np.bool_)
        batcher: VectorEnv[Any, Any, Any] = VectorEnv()
        batcher.num_envs = engine.num_envs
        self._add_info = batcher._add_info

    def encode(self, given: Any) -> Work:
        spec = self._engine.layout.description.action
        return VectorCodec.encode(self, _with_tuples(spec, given) if self._is_nested else given)

    def decode_reset(self, envs: list[int] | None) -> tuple[Any, Infos]:
        carried = self._table[WHOLE_INFO].tolist()
        listed = range(self._num_envs) if envs is None else envs
        return self.observations.batch(), self._batched((env, carried[env]) for env in listed)

    def decode(self, rows: Rows) -> Step:
        columns = self._table
        infos = self._step_infos()
        if self._has_finals and 1 in columns[DONE].tobytes():
            self._add_finals(infos, columns[DONE].flatten())
        rewards = columns[REWARD]
        return (
            self.observations.batch(),
            rewards.copy() if self._has_vector_reward else rewards.flatten(),
            columns[TERMINATED].flatten(),
            columns[TRUNCATED].flatten(),
            infos,
        )

    def _step_infos(self) -> Infos:
        carried = self._table[WHOLE_INFO].tolist()
        return self._batched(enumerate(carried)) if any(carried) else {}

    def _final_infos(self, ended: list[int]) -> Infos:
        return self._batched((env, self._table[_FINAL_INFO][env]) for env in ended)

    def _add_finals(self, infos: Infos, done: np.ndarray) -> None:
        ended = done.nonzero()[0].tolist()
        last = np.empty(self._num_envs, object)
        for env in ended:
            last[env] = self.observations.last(env)
        infos["final_obs"], infos["_final_obs"] = last, done
        infos["final_info"] = self._final_infos(ended)
        infos["_final_info"] = done.copy()

    def _batched(self, carried: Iterable[tuple[int, _infos.Carried]]) -> Infos:
        """Return what `_add_info` makes of these, taking all the infos of one form at once."""
        # In order of first appearance, because the first env that has a key decides its dtype.
        alike: dict[bytes | int, dict[int, Any]] = {}
        for env, info in carried:
            if info:
                alike.setdefault(info[0] if isinstance(info, tuple) else env, {})[env] = info
        infos: Infos = {}
        for name, group in alike.items():
            if isinstance(name, int) or not self._add_numbers(infos, _infos.form_named(name), group):
                for env, info in group.items():
                    self._add_info(infos, _infos.unpack(info), env)
        return infos

    def _add_numbers(self, infos: Infos, form: _infos.Form, group: dict[int, Any]) -> bool:
        columns = dict(zip(form.keys, form.columns([info[1] for info in group.values()]), strict=True))
        if len(group) == self._num_envs:
            for key, column in columns.items():
                infos[key], infos[f"_{key}"] = column, self._all_true.copy()
            return True
        for key in infos.keys() & columns.keys():
            held = infos[key]
            if isinstance(held, dict) or held.ndim > 1 or held.dtype != columns[key].dtype:
                return False
        rows = np.fromiter(group, np.intp)
        for key, column in columns.items():
            if key not in infos:
                infos[key] = np.zeros(self._num_envs, column.dtype)
                infos[f"_{key}"] = np.zeros(self._num_envs, np.bool_)
            infos[key][rows], infos[f"_{key}"][rows] = column, True
        return True


def autoreset_mode_of(given: AutoresetMode | str) -> AutoresetMode:
    """Return the mode that an `autoreset_mode` argument names."""
    try:
        return AutoresetMode(given)
    except ValueError:
        names = ", ".join(repr(mode.value) for mode in _MODES)
        raise ValueError(
            f"autoreset_mode must be an AutoresetMode or one of {names}, not {given!r}"
        ) from None


class _BatchCodec(GymnasiumCodec):
    """The codec for native batches, whose infos are arrays already, and which do their own autoreset."""

    def __init__(self, engine: Engine, mode: int) -> None:
        super().__init__(engine, mode)
        self.mode = AUTORESET if mode == DEFERRED_AUTORESET else mode

    def decode_reset(self, envs: list[int] | None) -> tuple[Any, Infos]:
        return self.observations.batch(), joined_infos(self._engine, WHOLE_INFO, self._mask(envs))

    def _step_infos(self) -> Infos:
        return joined_infos(self._engine, WHOLE_INFO, self._all_true)

    def _final_infos(self, ended: list[int]) -> Infos:
        return joined_infos(self._engine, _FINAL_INFO, self._mask(ended))

    def _mask(self, envs: list[int] | None) -> np.ndarray:
        return self._all_true if envs is None else np.bincount(envs, minlength=self._num_envs) > 0


def _with_tuples(spec: Spec, actions: Any) -> Any:
    """For Gymnasium, a list or array given for a Tuple space holds its parts, and not one action an env."""
    if not isinstance(spec, Composite):
        return actions
    if is_tuple(spec) and isinstance(actions, tuple | list | np.ndarray) and len(actions) == len(spec):
        return tuple(map(_with_tuples, spec.values(), actions))
    if isinstance(actions, Mapping):
        parts = {native: child for _, native, child in children(spec)}
        return {
            key: _with_tuples(parts[key], part) if key in parts else part for key, part in actions.items()
        }
    return actions
