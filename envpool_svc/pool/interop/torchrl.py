"""The engine as a TorchRL EnvBase."""

# ruff: noqa: E402

from __future__ import annotations

from envpool_svc.common import require_torchrl
from envpool_svc.pool.interop import _extras

_extras.require("torchrl", "torchrl", "TorchRL 0.15 or later")
require_torchrl("as_torchrl()")

import numbers
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from envpool_svc.common import require_timeout
from envpool_svc.engine import READY, Engine, calls
from envpool_svc.engine.inputs import packed
from envpool_svc.errors import EnvPoolError, PoolTimeoutError
from envpool_svc.pool.interop import _vector
from envpool_svc.pool.interop._remedies import TORCHRL, TORCHRL_ASYNC
from envpool_svc.pool.interop._torchrl_async import Mailbox, labelled
from envpool_svc.pool.interop._torchrl_batches import Batches, TorchRLCodec
from envpool_svc.protocol import AUTORESET, NO_AUTORESET, Rows
from envpool_svc.runner import face_calls

_STEP, _STEP_AND_RESET, _RESET = "async_step", "async_step_and_maybe_reset", "async_reset"


class TorchRLFace(EnvBase):
    """A pool with the calls and results of SerialEnv, and the `async_*` methods of TorchRL's AsyncEnvPool.

    The `recv` methods return their rows in env order, with `env_index`. With an int `env_index`, a `send`
    takes and a `recv` gives one env's data, with no batch dimension.

    Attributes:
        pool: the AsyncEnvPool, for `stats()` and remote calls. Closing this env closes it.
        min_get: the default of the `recv` methods.
    """

    def __init__(self, pool: Any, engine: Engine) -> None:
        engine.require_usable()
        engine.units.require_disabled("as_torchrl()", "Use the pool's own calls, which give TensorDicts")
        super().__init__(device=engine.device, batch_size=(engine.num_envs,))
        self.pool, self.num_envs, self.min_get = pool, engine.num_envs, 1
        self._engine, self._batches = engine, Batches(engine)
        self._codec = TorchRLCodec(self._batches, NO_AUTORESET, TORCHRL)
        self._async_codecs = {
            _STEP: TorchRLCodec(self._batches, NO_AUTORESET, TORCHRL_ASYNC),
            _STEP_AND_RESET: TorchRLCodec(self._batches, AUTORESET, TORCHRL_ASYNC),
        }
        self._mailbox = Mailbox(engine)
        for role, spec in self._batches.specs.items():
            setattr(self, f"full_{role}_spec", spec)
        self.is_closed = False

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed each env with the seed that follows from the one before, and return the next.

        As in TorchRL's GymEnv, the envs are reset, since that is the only way to seed most of them.
        """
        if seed is None:
            return None
        seeds: list[Any] = [seed]
        for _ in range(self.num_envs):
            seeds.append(super().set_seed(seeds[-1], static_seed))
        engine = self._engine
        with engine.lock:
            self._mailbox.drop(engine.all_envs)
            _vector.reset(self._engine, self._codec, None, seeds[:-1], None)
            if engine.layout.description.rooted:
                each = [packed("A seed", (own,)) for own in seeds[:-1]]
                calls.apply_each(engine, None, face_calls.reseed, each, "reseed()")
        return seeds[-1]

    def _set_seed(self, seed: int | None) -> None:
        """Do nothing, so that the base class's `set_seed` only gives the seed that follows."""

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        """Reset the envs in the `_reset` mask."""
        engine = self._engine
        envs = None if tensordict is None else self._in_reset_mask(tensordict)
        seed, options = self._seed_and_options(envs, **kwargs)
        with engine.lock:
            if envs is not None:
                # The result has every env's observation, so none may be stepping.
                self._mailbox.require_free(engine.all_envs)
            self._mailbox.drop(engine.all_envs)
            _vector.reset(self._engine, self._codec, envs, seed, options)
            return self._placed(self._batches.current(None))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        mask = tensordict.get("_step", None)
        rows = None if mask is None else self._in_mask(mask)
        with self._engine.lock:
            self._mailbox.require_free(self._engine.all_envs)
            given = tensordict if rows is None else tensordict[rows.tolist()]
            stepped = self._placed(self._engine.step(self._codec, (given, rows))[1])
        if rows is None:
            return stepped
        after = self._skip_tensordict(tensordict)
        after[rows.tolist()] = stepped
        return after

    def async_step_send(self, tensordict: TensorDictBase, env_index: Any = None) -> None:
        """Start a step of the envs in `env_index`, or else in that key of `tensordict`, or else of all."""
        self._send(_STEP, tensordict, env_index)

    def async_step_recv(
        self,
        min_get: int | None = None,
        env_index: Any = None,
        *,
        max_get: int | None = None,
        timeout: float | None = None,
    ) -> TensorDictBase:
        """Return the transitions of the first `min_get` or more envs to finish. A timeout loses nothing."""
        return self._recv(_STEP, min_get, env_index, max_get, timeout)[0]

    def async_step_and_maybe_reset_send(self, tensordict: TensorDictBase, env_index: Any = None) -> None:
        """As `async_step_send`, and an env whose episode ends is reset."""
        self._send(_STEP_AND_RESET, tensordict, env_index)

    def async_step_and_maybe_reset_recv(
        self,
        min_get: int | None = None,
        env_index: Any = None,
        *,
        max_get: int | None = None,
        timeout: float | None = None,
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """As `async_step_recv`, and return the next inputs too."""
        transition, following = self._recv(_STEP_AND_RESET, min_get, env_index, max_get, timeout)
        return transition, following

    def async_reset_send(self, tensordict: TensorDictBase | None = None, env_index: Any = None) -> None:
        """Reset envs. This call waits for them, and keeps the results for `async_reset_recv`."""
        engine = self._engine
        with engine.lock:
            batch, envs = self._mailbox.address(tensordict, env_index)
            try:
                self._engine.reset(engine.select(envs), own_remedies=TORCHRL_ASYNC)
            except EnvPoolError:
                self._mailbox.post(_RESET, _is_one(env_index), batch, envs)
                self._mailbox.drop(set(envs).difference(engine.envs_in(READY).tolist()))
                raise
            self._mailbox.post(_RESET, _is_one(env_index), batch, envs)

    def async_reset_recv(
        self,
        min_get: int | None = None,
        env_index: Any = None,
        *,
        max_get: int | None = None,
        timeout: float | None = None,
    ) -> TensorDictBase:
        """Return the first observations of `min_get` or more envs that were reset."""
        return self._recv(_RESET, min_get, env_index, max_get, timeout)[0]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the pool's state. A torch module that holds this env passes arguments, and gets none."""
        if args or kwargs:
            return super().state_dict(*args, **kwargs)
        with self._engine.lock:
            self._mailbox.require_free(self._engine.all_envs)
            return self.pool.state_dict()

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        """Go on from a state, with no reset. This runs pickled code. An empty state changes nothing."""
        # The first release's `state_dict` was empty, and programs have stored that.
        if state_dict:
            with self._engine.lock:
                self.pool.load_state_dict(state_dict)
                self._mailbox.drop(self._engine.all_envs)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the pool. It may be repeated."""
        self.is_closed = True
        self.pool.close()

    def shutdown(self) -> None:
        """The same as `close`."""
        self.close()

    def __del__(self) -> None:
        """Leave the pool open for whoever else has it. It closes itself when it is collected."""

    def _send(self, call: str, tensordict: TensorDictBase, env_index: Any) -> None:
        with self._engine.lock:
            batch, envs = self._mailbox.address(tensordict, env_index)
            # A failed `step` leaves results that nobody has asked for.
            unasked = [env for env in self._engine.due().tolist() if env not in self._mailbox.sent]
            _vector.discard(self._engine, self._codec, np.array(unasked, np.intp))
            self._engine.send(self._async_codecs[call], (batch, self._engine.select(envs)))
            self._mailbox.post(call, _is_one(env_index), batch, envs)

    def _recv(
        self, call: str, min_get: int | None, env_index: Any, max_get: int | None, timeout: float | None
    ) -> list[TensorDictBase]:
        require_timeout(timeout)
        with self._engine.lock:
            least = self.min_get if min_get is None else min_get
            due, least, most = self._mailbox.due(call, least, env_index, max_get)
            if call == _RESET:
                rows = np.sort(due[:most])
                batch = self._placed(self._mailbox.receive(envs := rows.tolist()))
                results = [batch.exclude(*self.reset_keys).update(self._placed(self._batches.current(rows)))]
            else:
                try:
                    rows, after = self._engine.recv(self._async_codecs[call], least, most, timeout, due)
                except EnvPoolError as error:
                    self._mailbox.drop(() if isinstance(error, PoolTimeoutError) else error.env_indices)
                    raise
                batch = self._placed(self._mailbox.receive(envs := list(self._engine.listed(rows))))
                after, preset = self._placed(after), batch.get("next", None)
                results = [batch.set("next", after if preset is None else preset.update(after))]
                if call == _STEP_AND_RESET:
                    results.append(self._following(batch, rows))
            return [labelled(result, envs, _is_one(env_index)) for result in results]

    def _following(self, transition: Any, rows: Rows) -> TensorDictBase:
        following = self.step_mdp(transition)
        ended = transition.get(("next", "done")).view(-1)
        if ended.any():
            current = self._placed(self._batches.current(rows)).exclude("env_index")
            for key in self.done_keys:
                # An agent may be done while its env goes on.
                current.get(key)[~ended] = following.get(key)[~ended]
            following.update(current)
        return following

    def _placed(self, batch: Any) -> Any:
        # `env.to(device)` moves the env, and not the pool.
        return batch if batch.device == self.device else batch.to(self.device)

    def _seed_and_options(
        self, envs: Rows, /, seed: Any = None, list_of_kwargs: Any = None, **shared: Any
    ) -> tuple[Any, Any]:
        """Read the keywords of a reset. As in SerialEnv, `list_of_kwargs` holds each env's own."""
        if list_of_kwargs is None:
            return seed, _options(**shared)
        if len(list_of_kwargs) != self.num_envs:
            raise ValueError(
                f"list_of_kwargs has {len(list_of_kwargs)} entries, but there are {self.num_envs} envs"
            )
        each = [{**list_of_kwargs[env], **shared} for env in self._engine.listed(envs)]
        seeds = [own.pop("seed", None) for own in each]
        return seeds if seed is None else seed, [_options(**own) for own in each]

    def _in_reset_mask(self, tensordict: TensorDictBase) -> Rows:
        masks = [tensordict.get(key, None) for key in self.reset_keys]
        if masks[0] is not None:
            return self._in_mask(masks[0])
        # With no mask at the root, a group's stands for its env, which can only be reset whole.
        given = [mask.reshape(self.num_envs, -1) for mask in masks if mask is not None]
        return self._in_mask(torch.cat(given, 1)) if given else None

    def _in_mask(self, mask: torch.Tensor) -> Rows:
        chosen = mask.numpy(force=True).reshape(self.num_envs, -1).any(1)
        return None if chosen.all() else np.flatnonzero(chosen)


def _options(options: Any = None, **others: Any) -> Any:
    """Gymnasium's `reset` takes no keyword of the env's own, so those join its options."""
    return {**(options or {}), **others} if others else options


def _is_one(env_index: Any) -> bool:
    return isinstance(env_index, numbers.Integral)
