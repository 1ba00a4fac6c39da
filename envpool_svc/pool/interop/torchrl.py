"""The engine as a TorchRL EnvBase."""

# ruff: noqa: E402

from __future__ import annotations

from envpool_svc.common import require_torchrl
from envpool_svc.pool.interop import require_extra

require_extra("torchrl", "torchrl", "TorchRL 0.15 or later")
require_torchrl("as_torchrl()")

import copy
import functools
import gc
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_non_tensor
from torchrl import data
from torchrl.envs import EnvBase

from envpool_svc.common import numbered, plain, require_count, require_timeout, suggestion
from envpool_svc.engine import READY, Codec, Engine, Work, calls
from envpool_svc.engine.inputs import as_numpy, packed
from envpool_svc.envs.internal import FLAGS, PRIMED, RENAMED, OneHot, Total
from envpool_svc.envs.layers import layers
from envpool_svc.envs.snapshots import dumps
from envpool_svc.errors import (
    EnvError,
    EnvPoolError,
    PoolStateError,
    PoolTimeoutError,
    SchemaKeyError,
    SpecError,
)
from envpool_svc.pool import checkpoints
from envpool_svc.pool.interop import Pool, vector
from envpool_svc.pool.interop.errors import TORCHRL, TORCHRL_ASYNC
from envpool_svc.pool.tensors import flat_key, pool_outputs
from envpool_svc.protocol import AUTORESET, ENV_INDEX, NO_AUTORESET, RESTARTED, Field, Key, Rows, name
from envpool_svc.runner import remote
from envpool_svc.specs import Binary, Categorical, MultiCategorical, NonTensor, Spec
from envpool_svc.specs.internal import Ranged

_STEP, _STEP_AND_RESET, _RESET = "async_step", "async_step_and_maybe_reset", "async_reset"
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _for_call(
    method: Callable[Concatenate[Any, str, _Arguments], _Result], call: str
) -> Callable[Concatenate[Any, _Arguments], _Result]:
    """Return `method` with its first argument filled in."""
    function = functools.partialmethod(method, call).__get__(None, object)
    function.__doc__ = method.__doc__
    return function


class TorchRLFace(EnvBase, Generic[Pool]):
    """A pool with the calls and results of SerialEnv, and the `async_*` methods of TorchRL's AsyncEnvPool.

    The `recv` methods return their rows in env order, with `env_index`. With an int `env_index`, a `send`
    takes and a `recv` gives one env's data, with no batch dimension.

    Attributes:
        pool: the AsyncEnvPool, for `stats()` and remote calls. Closing this env closes it.
        num_envs: the number of envs.
        min_get: the default of the `recv` methods.
    """

    def __init__(self, pool: Pool, engine: Engine) -> None:
        engine.require_usable()
        engine.units.require_disabled("as_torchrl()", "Use the pool's own calls, which give TensorDicts")
        super().__init__(device=engine.device, batch_size=(engine.num_envs,))
        self.pool, self.num_envs, self.min_get = pool, engine.num_envs, 1
        self._engine, self._codec = engine, TorchRLCodec(engine)
        self._async_codecs = {
            _STEP: self._codec.for_async(NO_AUTORESET),
            _STEP_AND_RESET: self._codec.for_async(AUTORESET),
        }
        self._sends = PendingSends(engine)
        self._has_reset_failed = False
        for role, spec in self._codec.specs.items():
            setattr(self, f"full_{role}_spec", spec)
        self.is_closed = False

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed each env with the seed that follows from the one before, and return the next.

        With `static_seed`, all envs get `seed` itself. As in TorchRL's GymEnv, the envs are reset, since that
        is the only way to seed most of them.
        """
        if seed is None:
            return None
        seeds: list[Any] = [seed]
        for _ in range(self.num_envs):
            seeds.append(super().set_seed(seeds[-1], static_seed))
        engine = self._engine
        with engine.lock:
            self._sends.drop(engine.all_envs)
            vector.reset(self._engine, self._codec, None, seeds[:-1], None)
            if engine.layout.description.rooted:
                each = [packed("A seed", (own,)) for own in seeds[:-1]]
                calls.apply_each(engine, None, remote.reseed, each, "reseed()")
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
                self._sends.require_free(engine.all_envs)
                self._require_up_to_date(envs)
            self._sends.drop(engine.all_envs)
            self._has_reset_failed = True
            vector.reset(self._engine, self._codec, envs, seed, options)
            self._has_reset_failed = False
            return self._placed(self._codec.current(None))

    def _require_up_to_date(self, envs: np.ndarray) -> None:
        """Refuse a partial reset if the caller has missed a step of another env.

        TorchRL takes the other envs' observations from the caller's input. A reset that fails inside
        `step_and_maybe_reset` loses the step before it.
        """
        missed = self._engine.all_envs if self._has_reset_failed else self._engine.due()
        if stale := np.setdiff1d(missed, envs).tolist():
            raise PoolStateError(
                f"{numbered('env', stale)}: the last step's results were dropped with an error, so your "
                "observations are out of date. Call reset() without a `_reset` mask.",
                stale,
            )

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        mask = tensordict.get("_step", None)
        rows = None if mask is None else self._in_mask(mask)
        with self._engine.lock:
            self._sends.require_free(self._engine.all_envs)
            given = tensordict if rows is None else tensordict[rows.tolist()]
            stepped = self._placed(self._engine.step(self._codec, (given, rows))[1])
            self._codec.keep_policy_state(given, stepped)
        if rows is None:
            return stepped
        after = self._skip_tensordict(tensordict)
        after[rows.tolist()] = stepped
        return after

    def _send(self, call: str, tensordict: TensorDictBase | None = None, env_index: Any = None) -> None:
        """Start a step or a reset of the envs in `env_index`, or in that key of `tensordict`, or of all."""
        engine = self._engine
        with engine.lock:
            batch, envs = self._sends.address(tensordict, env_index)
            alone, rows = _is_one(env_index), engine.select(envs)
            if call != _RESET:
                engine.send(self._async_codecs[call], (batch, rows))
            else:
                try:
                    engine.reset(rows, own_remedies=TORCHRL_ASYNC)
                except (EnvError, SpecError):
                    # The envs that did not fail have been reset.
                    self._sends.post(call, alone, batch, envs)
                    self._sends.drop(set(envs).difference(engine.envs_in(READY).tolist()))
                    raise
            self._sends.post(call, alone, batch, envs)

    def _recv(
        self,
        call: str,
        min_get: int | None = None,
        env_index: Any = None,
        *,
        max_get: int | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Return the results of `min_get` to `max_get` envs, of those in `env_index` if it is given.

        A step gives its transitions, and a reset its inputs. `async_step_and_maybe_reset_recv` gives the
        transitions and the next inputs. After `timeout` seconds, PoolTimeoutError loses nothing.
        """
        require_timeout(timeout)
        alone = _is_one(env_index)
        with self._engine.lock:
            least = self.min_get if min_get is None else min_get
            due, least, most = self._sends.due(call, least, env_index, max_get)
            if call == _RESET:
                rows = np.sort(due[:most])
                batch = self._placed(self._sends.receive(envs := rows.tolist())).exclude(*self.reset_keys)
                return _labelled(batch.update(self._placed(self._codec.current(rows))), envs, alone)
            try:
                rows, after = self._engine.recv(self._async_codecs[call], least, most, timeout, due)
            except EnvPoolError as error:
                self._sends.drop(() if isinstance(error, PoolTimeoutError) else error.env_indices)
                raise
            batch = self._placed(self._sends.receive(envs := list(self._engine.listed(rows))))
            after, preset = self._placed(after), batch.get("next", None)
            self._codec.keep_policy_state(batch, after)
            batch.set("next", after if preset is None else preset.update(after))
            if call == _STEP:
                return _labelled(batch, envs, alone)
            following = self._following(batch, rows)
            return _labelled(batch, envs, alone), _labelled(following, envs, alone)

    async_step_send = _for_call(_send, _STEP)
    async_step_recv = _for_call(_recv, _STEP)
    async_step_and_maybe_reset_send = _for_call(_send, _STEP_AND_RESET)
    async_step_and_maybe_reset_recv = _for_call(_recv, _STEP_AND_RESET)
    async_reset_send = _for_call(_send, _RESET)
    async_reset_recv = _for_call(_recv, _RESET)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the pool's state. A torch module that holds this env passes arguments, and gets none."""
        if args or kwargs:
            return super().state_dict(*args, **kwargs)
        with self._engine.lock:
            self._sends.require_free(self._engine.all_envs)
            inputs = [each._carrier.exclude("collector").cpu().to_dict() for each in self._collectors()]
            return self.pool.state_dict() | {"torchrl": dumps(inputs)}

    def load_state_dict(self, state_dict: Any, *args: Any, trusted: bool = False, **kwargs: Any) -> None:
        """Go on from `state_dict`, with no reset. So does a Collector that has this env.

        See `AsyncEnvPool.load_state_dict` for `trusted`.
        """
        collectors = self._collectors()
        if collectors and not state_dict:
            return  # A Collector saves nothing of an env that it does not know, and then loads that into it.
        with self._engine.lock:
            inputs = checkpoints.face_part(self._engine, state_dict, "torchrl", trusted)
            self.pool.load_state_dict(state_dict, trusted=trusted)
            self._sends.drop(self._engine.all_envs)
            for collector in collectors:
                saved = TensorDict(inputs[-1], self.batch_size) if inputs else self._codec.current(None)
                collector._carrier.update(self._placed(saved).clone())

    def _collectors(self) -> list[Any]:
        """Return the Collectors of this env. Each has its next input in `_carrier`, and never saves it."""
        kind = getattr(sys.modules.get("torchrl.collectors"), "Collector", None)
        found = [each for each in gc.get_objects() if issubclass(type(each), kind)] if kind else []
        return [each for each in found if self in layers(vars(each).get("env")) and "_carrier" in vars(each)]

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the pool. It may be repeated, whatever `raise_if_closed` is."""
        self.is_closed = True
        self.pool.close()

    shutdown = close

    def __del__(self) -> None:
        """Leave the pool open for whoever else has it. It closes itself when it is collected."""

    def _following(self, transition: Any, rows: Rows) -> TensorDictBase:
        following = self.step_mdp(transition)
        ended = transition.get(("next", "done")).view(-1)
        if ended.any():
            current = self._placed(self._codec.current(rows)).exclude("env_index")
            for key in (*self.done_keys, *self._codec.primed):
                # An agent may be done while its env goes on, and a policy's state goes on too.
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


class PendingSend(NamedTuple):
    """One env's row of a send. `call` names its methods, and `alone` says that it was sent by an int."""

    call: str
    alone: bool
    batch: TensorDictBase
    row: int


class PendingSends:
    """Remembers the `async_*_send` calls whose results have not been received. Callers hold the lock.

    As in TorchRL, a result goes only to the `recv` that matches its `send`.

    Attributes:
        sent: for each env whose result has not been received, its call and its input.
    """

    def __init__(self, engine: Engine) -> None:
        self.sent: dict[int, PendingSend] = {}
        self._engine = engine

    def address(self, batch: TensorDictBase | None, env_index: Any) -> tuple[TensorDictBase, list[int]]:
        """Return a copy of a send's input, with one batch dimension, and the envs of its rows."""
        engine = self._engine
        if env_index is None and batch is not None:
            env_index = batch.get("env_index", None)
            if isinstance(env_index, NonTensorData) and isinstance(env_index.data, Iterable):
                env_index = env_index.data  # What `td["env_index"] = range(4)` stores.
        envs = list(engine.listed(engine.select(env_index, "env_index")))
        if batch is None:
            batch = TensorDict(batch_size=[len(envs)])
        batch = batch.exclude("env_index").detach().clone()
        batch = batch if batch.batch_dims else batch.unsqueeze(0)
        if batch.batch_size != (len(envs),):
            raise ValueError(
                f"The input has the batch size {list(batch.batch_size)}, but is for {len(envs)} envs. "
                "Name the env of each row in `env_index`."
            )
        self.require_free(envs)
        return batch, envs

    def require_free(self, envs: Iterable[int]) -> None:
        """Raise if a result for one of `envs` has not been received."""
        if self.sent and (busy := [env for env in envs if env in self.sent]):
            call = self.sent[busy[0]].call
            raise PoolStateError(f"{numbered('env', busy)}: a result is due. Call {call}_recv() first.", busy)

    def post(self, call: str, alone: bool, batch: TensorDictBase, envs: list[int]) -> None:
        """Note a send."""
        self.sent.update((env, PendingSend(call, alone, batch, row)) for row, env in enumerate(envs))

    def drop(self, envs: Iterable[int]) -> None:
        """Forget what `envs` were sent."""
        for env in envs:
            self.sent.pop(env, None)

    def due(
        self, call: str, min_get: int, env_index: Any, max_get: int | None
    ) -> tuple[np.ndarray, int, int | None]:
        """Return the envs whose results a `recv` may take, and the least and the most that it takes."""
        if env_index is None:
            least = require_count("min_get", min_get)
            most = None if max_get is None else require_count("max_get", max_get, least)
            due = [env for env, sent in self.sent.items() if sent.call == call and not sent.alone]
        else:
            named = self._engine.listed(self._engine.select(env_index, "env_index"))
            least, most = len(named), None
            due = [env for env in named if env in self.sent and self.sent[env].call == call]
        if len(due) < least:
            self._engine.require_usable()
            raise PoolStateError(
                f"{call}_recv() would wait for ever: it needs {least} results, and {len(due)} are due. Call "
                f"{call}_send() first. A send with an int `env_index` needs a recv with the same."
            )
        return np.array(due, np.intp), least, most

    def receive(self, envs: list[int]) -> Any:
        """Return the inputs that were sent to `envs`, and forget them."""
        runs: list[tuple[Any, list[int]]] = []
        for send in map(self.sent.pop, envs):
            if not runs or runs[-1][0] is not send.batch:
                runs.append((send.batch, []))
            runs[-1][1].append(send.row)
        parts = [
            batch if rows == list(range(len(batch))) else batch[torch.tensor(rows)] for batch, rows in runs
        ]
        if len(parts) == 1:
            return parts[0]
        keys = [set(part.keys(True, True)) for part in parts]
        if any(own != keys[0] for own in keys):
            # One send had keys, such as a policy's outputs, that another lacked. They are zero there.
            every = parts[0][:1].copy()
            for part in parts:
                every.update(part[:1])
            parts = [every.new_zeros(len(part)).update(part) for part in parts]
        return torch.cat(parts)


def _labelled(batch: Any, envs: list[int], alone: bool) -> Any:
    """Return `batch` with `env_index` as TorchRL has it: Python ints. For one env alone, return its row."""
    if alone:
        return batch[0].set("env_index", NonTensorData(envs[0]))
    return batch.set("env_index", NonTensorStack(*(NonTensorData(env, device=batch.device) for env in envs)))


_OWN_NAMES = {renamed: name for name, renamed in RENAMED.items()}


class TorchRLCodec(Codec):
    """Reads the actions of a TensorDict, and turns the table into the TensorDicts that TorchRL expects.

    It leaves out the pool's `step_count` and `is_init`, which are for TorchRL's transforms to write.

    Attributes:
        specs: TorchRL's full specs, by role.
        primed: the specs of the keys that a TensorDictPrimer in the factory declares.
    """

    mode, remedies = NO_AUTORESET, TORCHRL

    def __init__(self, engine: Engine) -> None:
        layout, device = engine.layout, torch.device(engine.device)
        self._engine = engine
        self._names = _OWN_NAMES if layout.description.rooted else {}
        # TorchRL's multi-agent envs have no reward at the root, and its losses expect one reward key.
        totals = [field for field in layout.rewards if isinstance(field.spec, Total)]
        self._not_next = ["reward"] * len(totals)

        outcomes = {f.key[1:]: [f.spec] for f in layout.rewards + layout.flags if f not in totals}
        dones = {key: [Binary(own[0].shape, np.bool_)] for key, own in outcomes.items() if key[-1] in FLAGS}
        restarted = {key: dones["done",] for key in outcomes if key == RESTARTED[1:]}
        observations = self._own("observation", layout.observation_root, layout.observations)
        observations = {(self._names.get(key[0], key[0]), *key[1:]): own for key, own in observations.items()}
        self.primed = layout.description.metadata.get(PRIMED, {})
        self._recurrent = {key: [spec] for key, spec in self.primed.items() if key not in observations}
        observations |= self._recurrent
        roles: dict[str, Any] = {
            "observation": observations | {field.key: [field.spec] for field in layout.infos} | restarted,
            "action": self._own("action", layout.action_root, layout.actions),
            "state": {ENV_INDEX: [Categorical(engine.num_envs)]} | self._recurrent,
            "reward": {key: own for key, own in outcomes.items() if key not in dones | restarted},
            "done": dones,
        }
        self.specs = {
            role: _batch_spec(roles[role], layout.groups, engine.num_envs, device) for role in roles
        }
        self._zeros = {flat_key(key): own[0] for key, own in (dones | restarted | self._recurrent).items()}

    def for_async(self, mode: int) -> TorchRLCodec:
        """Return the codec of an `async_*` step in `mode`."""
        codec = copy.copy(self)
        codec.mode, codec.remedies = mode, TORCHRL_ASYNC
        return codec

    def encode(self, given: tuple[TensorDictBase, Rows]) -> Work:
        batch, rows = given
        listed = self._engine.all_envs if rows is None else rows
        checked = []
        for check in self._engine.checks:
            value = batch.get(check.field.key, None)
            if value is None:
                raise self._lacking(batch, name(check.field.key))
            checked.append(check(value.tolist() if is_non_tensor(value) else as_numpy(value), listed))
        return Work(rows, checked)

    def decode(self, rows: Rows) -> tuple[Rows, Any]:
        """Return the rows that have finished, in order, and what goes under their "next"."""
        rows = None if rows is None else np.sort(rows)
        outputs = self._engine.part(pool_outputs)
        leaves = dict(zip(outputs.next_keys, outputs.tensors(outputs.next(rows)), strict=True))
        return rows, self._batch(leaves, rows, self._not_next)

    def keep_policy_state(self, given: Any, after: Any) -> None:
        """Put the primed values that the policy has set in `given` into the result of its step."""
        for key in self.primed:
            value = given.get(("next", *key), given.get(key, None) if key in self._recurrent else None)
            if value is not None:
                after.set(key, value.clone())

    def current(self, rows: Rows) -> Any:
        """Return the current observations, with no flag set and no recurrent state."""
        outputs = self._engine.part(pool_outputs)
        count = self._engine.num_envs if rows is None else len(rows)
        arrays = outputs.inputs(rows) + [
            np.zeros((count, *spec.shape), spec.dtype) for spec in self._zeros.values()
        ]
        leaves = dict(zip([*outputs.input_keys, *self._zeros], outputs.tensors(arrays), strict=True))
        return self._batch(leaves, rows, RENAMED)

    def _batch(self, leaves: dict[Any, Any], rows: Rows, dropped: Iterable[str]) -> Any:
        for key in dropped:
            del leaves[key]
        for key in leaves.keys() & self._names if self._names else ():
            leaves[self._names[key]] = leaves.pop(key)
        outputs = self._engine.part(pool_outputs)
        return outputs.batch(leaves, outputs.size(rows))

    def _own(self, role: str, root: Key, fields: list[Field]) -> dict[Key, list[Spec]]:
        trees = [getattr(description, role) for description in self._engine.descriptions]
        paths = {field.key: field.key[len(root) :] for field in fields}
        return {key: [tree[path] if path else tree for tree in trees] for key, path in paths.items()}

    def _lacking(self, batch: TensorDictBase, key: str) -> SchemaKeyError:
        present = [each if isinstance(each, str) else "/".join(each) for each in batch.keys(True, True)]
        near = suggestion(key, present).replace("Did you mean", "Is it misspelt as")
        schema = self._engine.schema
        return SchemaKeyError(plain(f"the input lacks the key {key!r}.{near}\n\n{schema}"), schema)


def _batch_spec(
    fields: Mapping[Key, Sequence[Spec]],
    groups: Mapping[Key, tuple[int, ...]],
    rows: int,
    device: torch.device,
) -> data.Composite:
    """Return the spec of a batch. `fields` has, for each key, the spec of each env or one for all."""
    made = data.Composite(shape=(rows,), device=device)
    for key, specs in fields.items():
        for depth in range(1, len(key)):
            if key[:depth] not in made.keys(True):
                shape = (*made[key[: depth - 1]].shape,) if depth > 1 else (rows,)
                shape = (rows, *groups[key[:depth]]) if key[:depth] in groups else shape
                made[key[:depth]] = data.Composite(shape=shape, device=device)
        made[key] = _leaf_spec(specs, rows, device)
    return made


def _leaf_spec(specs: Sequence[Spec], rows: int, device: torch.device) -> data.TensorSpec:
    first = specs[0]
    if isinstance(first, NonTensor):
        example = first.zero() if first.space is not None else first.example
        return data.NonTensor((rows,), device, example_data=example)
    shape = torch.Size((rows, *first.shape))
    options = {"shape": shape, "dtype": torch.from_numpy(np.empty(0, first.dtype)).dtype, "device": device}
    if all(spec is first or spec == first for spec in specs):
        specs = [first]
        match first:
            case OneHot() if len(first.sizes) == 1:
                return data.OneHot(first.sizes[0], **options)
            case OneHot():
                return data.MultiOneHot(first.sizes, **options)
            case Categorical() if first.start == 0:
                return data.Categorical(first.n, **options)
            case MultiCategorical() if first.shape and not first.start.any():
                return data.MultiCategorical(torch.tensor(first.nvec), **options)
            case Binary() if first.shape and first.dtype != np.bool_:
                return data.Binary(**options)
            case Binary():
                return data.Categorical(2, **options)
    ranged = [spec for spec in specs if isinstance(spec, Ranged)]
    if len(ranged) < len(specs):
        return data.Unbounded(**options)
    # This also serves for choices that do not start at 0, or that differ between the envs.
    low = torch.from_numpy(np.stack([spec.low for spec in ranged])).expand(shape).clone()
    high = torch.from_numpy(np.stack([spec.high for spec in ranged])).expand(shape).clone()
    return data.Bounded(low, high, **options)
