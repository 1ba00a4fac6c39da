"""The engine as a Gymnasium VectorEnv. This imports no torch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Generic

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv

from envpool_svc.common import require_timeout
from envpool_svc.engine import Engine, Work, calls
from envpool_svc.engine.inputs import seed_list
from envpool_svc.errors import PoolStateError
from envpool_svc.pool.interop import Pool, vector
from envpool_svc.pool.interop.errors import with_peer_errors
from envpool_svc.protocol import (
    AUTORESET,
    DEFERRED_AUTORESET,
    DONE,
    NO_AUTORESET,
    REWARD,
    TERMINATED,
    TRUNCATED,
    WHOLE_INFO,
    Key,
    Rows,
    final,
)
from envpool_svc.protocol.infos import Form, form_named, unpack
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
        self._codec = GymnasiumCodec(engine, _MODES[self.autoreset_mode])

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

    @with_peer_errors
    def reset(self, *, seed: Seed = None, options: dict[str, Any] | None = None) -> tuple[Any, Infos]:
        """Reset all envs, or those in the bool array `options["reset_mask"]`. `options` is left unchanged.

        `seed` is a list with one seed for each env, or an int, with which env `i` gets `seed + i`.
        """
        envs = None
        if isinstance(options, Mapping) and "reset_mask" in options:
            options = dict(options)
            envs = self._masked(options.pop("reset_mask"))
            if isinstance(seed, Sequence | np.ndarray):
                seeds = seed_list(seed, range(self.num_envs))
                seed = [seeds[env] for env in envs]
        with self._engine.lock:
            vector.reset(self._engine, self._codec, self._engine.select(envs), seed, options)
            return self._codec.decode_reset(envs)

    @with_peer_errors
    def step(self, actions: Any) -> Step:
        """Step every env with its row of `actions`. The results are the caller's to keep."""
        return self._engine.step(self._codec, actions)

    @with_peer_errors
    def step_async(self, actions: Any) -> None:
        """Start a step with `actions`, and return at once."""
        self._engine.send(self._codec, actions)

    @with_peer_errors
    def step_wait(self, timeout: float | None = None) -> Step:
        """Return the results of `step_async`. After `timeout` seconds, they wait for the next call."""
        return self._codec.wait(timeout)

    @with_peer_errors
    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call the method `name` of each env, or get an attribute that is no method."""
        return tuple(calls.call(self._engine, None, name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as `call(name)`, as in Gymnasium."""
        return self.call(name)

    @with_peer_errors
    def set_attr(self, name: str, values: Any) -> None:
        """Set the attribute `name`. A list or tuple of `values` holds one for each env."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(
                f"set_attr({name!r}) got {len(values)} values for {self.num_envs} envs. "
                "A list or tuple holds one value an env."
            )
        calls.set_attr(self._engine, None, name, values)

    def render(self) -> tuple[Any, ...]:
        """Return a frame from each env."""
        return self.call("render")

    @with_peer_errors
    def state_dict(self) -> dict[str, Any]:
        """Return the pool's state. The caller keeps the last observations."""
        return self.pool.state_dict()

    @with_peer_errors
    def load_state_dict(self, state: Mapping[str, Any], *, trusted: bool = False) -> None:
        """Go on from a state, with no reset. See `AsyncEnvPool.load_state_dict` for `trusted`."""
        self.pool.load_state_dict(state, trusted=trusted)

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **kwargs: Any) -> None:
        """Close the pool. Workers are ended after `timeout` seconds or, with `terminate`, at once."""
        require_timeout(timeout)
        if terminate or (timeout is not None and timeout < math.inf):
            self._engine.limit_closing(0 if terminate else timeout or 0)
        self.pool.close()

    def __del__(self) -> None:
        """Leave the pool open for whoever else has it. Gymnasium 1.2's VectorEnv would close it here."""

    def _spaces(self, role: str) -> tuple[Space[Any], Space[Any]]:
        """Return the space of env 0, and that of a batch, in which each env has its own bounds."""
        spaces = vector.distinct_spaces(self._engine, role)
        return spaces[0], vector.batched_space(spaces, self.num_envs)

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


class GymnasiumCodec(vector.VectorCodec):
    """Makes Gymnasium's tuples, with infos that are batched as `VectorEnv._add_info` batches them."""

    def __init__(self, engine: Engine, mode: int) -> None:
        self._is_batched = engine.layout.is_batched
        # A native batch does a next-step autoreset by itself.
        super().__init__(engine, AUTORESET if self._is_batched and mode == DEFERRED_AUTORESET else mode)
        self._num_envs, self._has_finals = engine.num_envs, mode == AUTORESET
        self._has_vector_reward = engine.table[REWARD].shape[1] != 1
        self._all_true = np.ones(engine.num_envs, np.bool_)
        batcher: VectorEnv[Any, Any, Any] = VectorEnv()
        batcher.num_envs = engine.num_envs
        self._add_info = batcher._add_info

    def encode(self, given: Any) -> Work:
        spec = self._engine.layout.description.action
        return vector.VectorCodec.encode(self, _with_tuples(spec, given) if self._is_nested else given)

    def decode_reset(self, envs: list[int] | None) -> tuple[Any, Infos]:
        return self.observe(), self._infos(WHOLE_INFO, envs)

    def decode(self, rows: Rows) -> Step:
        columns = self._table
        infos = self._infos(WHOLE_INFO, None)
        if self._has_finals and 1 in columns[DONE].tobytes():
            self._add_finals(infos, columns[DONE].flatten())
        rewards = columns[REWARD]
        return (
            self.observe(),
            rewards.copy() if self._has_vector_reward else rewards.flatten(),
            columns[TERMINATED].flatten(),
            columns[TRUNCATED].flatten(),
            infos,
        )

    def _add_finals(self, infos: Infos, done: np.ndarray) -> None:
        ended = done.nonzero()[0].tolist()
        last = np.empty(self._num_envs, object)
        for env in ended:
            last[env] = self._last_observation(env)
        infos["final_obs"], infos["_final_obs"] = last, done
        infos["final_info"] = self._infos(_FINAL_INFO, ended)
        infos["_final_info"] = done.copy()

    def _infos(self, key: Key, envs: list[int] | None) -> Infos:
        """Return what `_add_info` makes of the infos in the column `key`, each form of them at once."""
        if self._is_batched:
            return self._joined_infos(key, envs)
        carried = self._table[key].tolist()
        if not any(carried):
            return {}
        # In order of first appearance, because the first env that has a key decides its dtype.
        alike: dict[bytes | int, dict[int, Any]] = {}
        for env in range(self._num_envs) if envs is None else envs:
            if info := carried[env]:
                alike.setdefault(info[0] if isinstance(info, tuple) else env, {})[env] = info
        infos: Infos = {}
        for name, group in alike.items():
            if isinstance(name, int) or not self._add_numbers(infos, form_named(name), group):
                for env, info in group.items():
                    self._add_info(infos, unpack(info), env)
        return infos

    def _add_numbers(self, infos: Infos, form: Form, group: dict[int, Any]) -> bool:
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
