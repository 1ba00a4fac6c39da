"""The engine as a Stable-Baselines3 VecEnv."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Generic

import numpy as np

from envpool_svc.engine import Engine, calls
from envpool_svc.envs.snapshots import dumps
from envpool_svc.errors import PoolStateError, Problem, SpecError
from envpool_svc.pool import checkpoints
from envpool_svc.pool.interop import Pool, require_extra, vector
from envpool_svc.pool.interop.errors import also, with_peer_errors
from envpool_svc.protocol import AUTORESET, DONE, REWARD, TERMINATED, WHOLE_INFO, Key, Rows, final
from envpool_svc.protocol.infos import as_dicts, unpack
from envpool_svc.protocol.messages import NoOptions
from envpool_svc.runner import remote
from envpool_svc.specs.internal import NEXT_STEP

require_extra("stable_baselines3", "sb3")

from stable_baselines3.common.vec_env import VecEnv  # noqa: E402

_FINAL_INFO = final(WHOLE_INFO)

Step = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]


class SB3Face(VecEnv, Generic[Pool]):
    """A pool with the calls and results of DummyVecEnv. See VecEnv for each method's contract.

    Attributes:
        pool: the AsyncEnvPool, for `stats()` and the like. Closing this env closes it.
        closed, waiting: whether `close` has run, and whether a `step_async` awaits its `step_wait`.
    """

    def __init__(self, pool: Pool, engine: Engine) -> None:
        engine.require_usable()
        if engine.layout.description.autoreset == NEXT_STEP:
            raise PoolStateError(
                "as_sb3() needs batches with same-step or disabled autoreset, but theirs is next-step. Build "
                "them with AutoresetMode.SAME_STEP or DISABLED, or use as_gymnasium()."
            )
        if (width := engine.table[REWARD].shape[1]) != 1:
            raise SpecError(
                f"Stable-Baselines3 needs one number as the reward, but the env gives {width}. "
                "Reduce them in a wrapper, such as MO-Gymnasium's LinearReward.",
                [Problem("reward", "a number", f"{width} numbers", "spec")],
            )
        self.pool = pool
        self._engine = engine
        self._codec = _SB3Codec(engine, AUTORESET)
        self._steps_in_halves = vector.overrides(self, SB3Face, "step")
        self.closed = self.waiting = False
        spaces = [vector.own_spaces(engine, role, [0])[0] for role in ("observation", "action")]
        super().__init__(engine.num_envs, *spaces)
        self.metadata = {**self.metadata, **engine.layout.description.metadata}
        self._codec.reset_infos = self.reset_infos

    @with_peer_errors
    def reset(self) -> Any:
        nothing = None if self._engine.layout.is_batched else NoOptions()
        options = [own or nothing for own in self._options]
        with self._engine.lock:
            self.waiting = False
            vector.reset(self._engine, self._codec, None, self._seeds, options)
            self._reset_seeds()
            self._reset_options()
            return self._codec.decode_reset()

    @with_peer_errors
    def step(self, actions: Any) -> Step:
        if self._steps_in_halves:
            return super().step(actions)
        return self._engine.step(self._codec, actions)

    @with_peer_errors
    def step_async(self, actions: Any) -> None:
        self._engine.send(self._codec, actions)
        self.waiting = True

    @with_peer_errors
    def step_wait(self) -> Step:
        self.waiting = False
        return self._codec.wait()

    def close(self) -> None:
        self.pool.close()
        self.closed, self.waiting = True, False

    @with_peer_errors
    def state_dict(self) -> dict[str, Any]:
        """Return the pool's state, with `reset_infos` and the seeds and options of the next reset."""
        with self._engine.lock:
            return self.pool.state_dict() | {"sb3": dumps((self.reset_infos, self._seeds, self._options))}

    @with_peer_errors
    def load_state_dict(self, state: Mapping[str, Any], *, trusted: bool = False) -> None:
        """Go on from a state, with no reset. See `AsyncEnvPool.load_state_dict` for `trusted`."""
        with self._engine.lock:
            own = checkpoints.face_part(self._engine, state, "sb3", trusted)
            self.pool.load_state_dict(state, trusted=trusted)
            self.waiting = False
            if own:
                self.reset_infos[:], self._seeds, self._options = own

    def has_attr(self, attr_name: str) -> bool:
        return all(self._remotely(calls.apply, None, remote.has_attr, attr_name))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self._remotely(calls.get_attr, indices, attr_name)

    @with_peer_errors
    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        for rows in self._rounds(indices):
            calls.set_attr(self._engine, rows, attr_name, [value] * len(self._engine.listed(rows)))

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **kwargs: Any
    ) -> list[Any]:
        # SB3's callers reset single envs this way and step on, and keep the new observation themselves.
        return self._remotely(calls.call, indices, method_name, method_args, kwargs, method_name != "reset")

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Say for each env of `indices`, or for all, whether it has a wrapper of `wrapper_class`."""
        names = wrapper_class.__module__, wrapper_class.__qualname__
        return self._remotely(calls.apply, indices, remote.is_wrapped, *names)

    def get_images(self) -> list[Any]:
        if self.render_mode == "rgb_array":
            return self.env_method("render")
        warnings.warn(
            f"There are no images, since the envs' render_mode is {self.render_mode!r} and not 'rgb_array'.",
            stacklevel=2,
        )
        return [None] * self.num_envs

    @with_peer_errors
    def _remotely(self, call: Callable[..., list[Any]], indices: Any, *arguments: Any) -> list[Any]:
        """Return the results of a function of `engine.calls`, one for each of `indices`."""
        return [each for rows in self._rounds(indices) for each in call(self._engine, rows, *arguments)]

    def _rounds(self, indices: Any) -> list[Rows]:
        """Return the rows of each request. SB3 indexes a list, so an index may be negative or repeated."""
        if indices is None:
            return [None]
        listed = np.atleast_1d(indices if np.isscalar(indices) else list(indices)).tolist()
        envs = [env + self.num_envs if -self.num_envs <= env < 0 else env for env in listed]
        rounds = [envs] if len(set(envs)) == len(envs) else [[env] for env in envs]
        try:
            return [self._engine.select(each, "indices") for each in rounds]
        except SpecError as error:
            raise also(error, IndexError)  # noqa: B904


class _SB3Codec(vector.VectorCodec):
    """Makes SB3's tuples, with one info dict for each env."""

    reset_infos: list[dict[str, Any]]  # The face's own list.

    def decode_reset(self) -> Any:
        self.reset_infos[:] = map(unpack, self._carried(WHOLE_INFO))
        return self._observe()

    def decode(self, rows: Rows) -> Step:
        columns = self._table
        carried, dones = self._carried(WHOLE_INFO), columns[DONE].flatten()
        infos = [
            {**unpack(info), "TimeLimit.truncated": False} if info else {"TimeLimit.truncated": False}
            for info in carried
        ]
        if 1 in dones.tobytes():
            finals = self._carried(_FINAL_INFO)
            for env in dones.nonzero()[0].tolist():
                self.reset_infos[env] = unpack(carried[env])
                infos[env] = {
                    **unpack(finals[env]),
                    "TimeLimit.truncated": not columns[TERMINATED][env, 0],
                    "terminal_observation": self._last_observation(env),
                }
        return self._observe(), columns[REWARD].ravel().astype(np.float32), dones, infos

    def _carried(self, key: Key) -> list[Any]:
        engine = self._engine
        if not engine.layout.is_batched:
            return self._table[key].tolist()
        return as_dicts(self._joined_infos(key), engine.num_envs)

    def _observe(self) -> Any:
        batch = self.observe()
        return OrderedDict(batch) if type(batch) is dict else batch
