"""Reads the caller's input, and checks it whole."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

from envpool_svc.common import plain, suggestion
from envpool_svc.engine import Engine, Work
from envpool_svc.engine.inputs import FEW, ActionCheck, as_numpy, bad_input, select, split_actions
from envpool_svc.errors import SchemaKeyError
from envpool_svc.pool.tensors._device import DeviceLink, pool_link, upload
from envpool_svc.pool.tensors._tensordicts import (
    FlatKey,
    Leaves,
    add_reader,
    compiled,
    flat_key,
    flatten,
    non_tensor,
    path,
)
from envpool_svc.protocol import DONE, ENV_INDEX, REWARD, Layout, Rows, Schema, name
from envpool_svc.specs import Composite
from envpool_svc.specs.internal import Undeclared, value_text

_MAX_KNOWN_KEYS = 64  # Sets of keys that are remembered.


class InputKeys(NamedTuple):
    """The keys of an input, by what is done with each."""

    root: tuple[FlatKey, ...]  # The transition's root: `env_index`, `Outputs.root_keys` and `extra`.
    given: list[FlatKey]  # The caller's values, which the transition keeps.
    extra: list[FlatKey]  # Those of `given` that lie outside the schema.
    has_carried: bool  # Whether any of `extra` lies under "next".
    missing: list[int]  # The places in an input batch of the keys that the pool has to supply.
    read: Callable[..., Input | None]  # Reads another input of CPU tensors with just these keys, faster.


class Input(Work):
    """A checked input with its leaves, which are still the caller's."""

    __slots__ = ("keys", "leaves")

    def __init__(self, rows: Rows, actions: Sequence[np.ndarray], leaves: Leaves, keys: InputKeys) -> None:
        self.rows, self.actions, self.requests = rows, actions, None
        self.leaves, self.keys = leaves, keys


class Inputs:
    """Turns a TensorDict, or bare actions, into an Input for some of `envs`. `link` reaches its device."""

    def __init__(
        self,
        layout: Layout,
        schema: Schema,
        checks: Sequence[ActionCheck],
        envs: range,
        link: DeviceLink | None,
    ) -> None:
        self._layout, self._schema, self._envs, self._link = layout, schema, envs, link
        self._device = link.device if link else torch.device("cpu")
        self._all_envs = np.arange(envs.start, envs.stop)
        self._checks = {flat_key(check.field.key): check for check in checks}
        self._actions = [field.key for field in layout.actions]
        self._passed_back = [field.key for field in layout.states + layout.counters]
        self._outputs = [field.key for field in layout.finals + layout.rewards + layout.flags]
        spec = layout.description.action
        # The names at the top of nested bare actions, which tell those from a batch.
        self._own_names = set(spec) if isinstance(spec, Composite) and layout.action_root else set()
        self._is_undeclared = isinstance(spec, Undeclared)
        self._known_keys: dict[tuple[Any, ...], InputKeys] = {}
        self._bare = self._sort(dict(self._checks), carry=False)
        if not isinstance(spec, Composite):
            self._bare = self._bare._replace(read=self._compile_read(list(self._checks), is_batch=False))
        # The next input most likely has the keys of the latest, and is then read without a look at them.
        self._latest = [self._bare] * 2  # Without `carry`, and with it.

    def rows_of(self, index: Any, default: Rows = None) -> Rows:
        """Return the rows that an input's `env_index` names. If they are `default`, return that object."""
        usual = self._all_envs if default is None else self._all_envs.take(default)
        if len(usual) <= FEW:
            if index.tolist() == usual.tolist():
                return default
        else:
            index = as_numpy(index)
            if (index.dtype, index.shape, index.tobytes()) == (usual.dtype, usual.shape, usual.tobytes()):
                return default
        rows, first = select(index, self._envs.stop, "env_index"), self._envs.start
        # In a worker, rows count from its first env.
        return (np.arange(self._envs.stop) if rows is None else rows) - first if first else rows

    def read(self, batch: Any, carry: bool, rows: Rows = None) -> Input:
        """Check an input. Without an `env_index`, it is for `rows`.

        Raises:
            SchemaKeyError: a key is missing or unknown.
            SpecError: a value is wrong.
        """
        keys = self._latest[carry]
        if work := keys.read(self, keys, batch, rows):
            return work
        batch = self._as_batch(batch)
        size = None if type(batch) is dict else batch.batch_size
        if size is not None and len(size) > 1:
            raise bad_input("batch_size", "one dimension, with one row an env", str(list(size)))
        leaves = batch if size is None else flatten(batch)
        keys = self._known_keys.get((carry, *leaves)) or self._sort(leaves, carry)
        if not self._is_undeclared:
            self._latest[carry] = self._bare if size is None else keys
        here = self._link.download(leaves, ["env_index", *self._checks]) if self._link else leaves
        if "env_index" in here:
            rows = self.rows_of(here["env_index"], rows)
        envs = self._envs if rows is None else rows + self._envs.start
        actions = [check(as_numpy(here[key]), envs) for key, check in self._checks.items()]
        if size is not None and (size != (len(envs),) or batch.device != self._device):
            leaves = self._conformed(leaves, keys, len(envs))
        return Input(rows, actions, leaves, keys)

    def of_actions(self, rows: Rows, actions: list[np.ndarray]) -> Input:
        """Return the input for actions that the pool drew itself."""
        # A column holds one object per env, even where that is an array of objects.
        actions = [np.fromiter(each, object, len(each)) if each.dtype.hasobject else each for each in actions]
        return Input(rows, actions, {}, self._bare)

    def _compile_read(self, keys: list[FlatKey], is_batch: bool) -> Callable[..., Input | None]:
        """Return `read` as straight-line code for one kind of input. It gives None for any other.

        The kind is a TensorDict with `keys` if `is_batch`, and otherwise one bare tensor of actions.
        """
        if self._link:
            return lambda *_: None
        names: dict[str, Any] = {"envs": self._envs, "all_size": (len(self._envs),), "key0": keys[0]}
        lines: list[str] = []
        if is_batch:
            add_reader(lines, keys)
            lines.append("if len(size) != 1 or device != cpu: return None")
        else:
            lines += ["if type(leaf0 := batch) is not Tensor: return None", "leaves = {key0: leaf0}"]
        if "env_index" in keys:
            index, names["listed"] = f"leaf{keys.index('env_index')}", list(self._envs[: FEW + 1])
            is_all = f"rows is None and {index}.tolist() == listed" if len(self._envs) <= FEW else "False"
            lines.append(f"if not ({is_all}): rows = inputs.rows_of({index}, rows)")
        own = f"rows + {self._envs.start}" if self._envs.start else "rows"
        lines.append(f"own, expected = (envs, all_size) if rows is None else ({own}, rows.shape)")
        lines += ["if size != expected: return None"] * is_batch
        actions = []
        for key, check in self._checks.items():
            at, spec = keys.index(key), check.field.spec
            names[f"check{at}"], names[f"are_choices{at}"] = check, check.choices.issuperset
            actions.append(f"check{at}(as_numpy(leaf{at}), own)")
            if check.choices and (spec.shape, spec.dtype) == ((), np.int64):
                # A few choices are cheaper to get from torch as a list than as an array, and to check.
                fits = f"expected[0] <= {FEW} and leaf{at}.dtype is int64 and leaf{at}.shape == expected"
                are_choices = f"are_choices{at}(chosen := leaf{at}.tolist())"
                listed = "fromiter(chosen, choice, len(chosen))"
                actions[-1] = f"{listed} if {fits} and {are_choices} else {actions[-1]}"
        lines.append(f"return Input(rows, [{', '.join(actions)}], leaves, keys)")
        names |= {"cpu": self._device, "int64": torch.int64, "choice": np.dtype(np.int64), "Input": Input}
        return compiled("inputs, keys, batch, rows", lines, fromiter=np.fromiter, as_numpy=as_numpy, **names)

    def _as_batch(self, given: Any) -> TensorDictBase | Leaves:
        layout = self._layout
        if self._is_undeclared:
            given = _with_plain_actions(given, self._device)
        if is_tensor_collection(given):
            if not (self._own_names and set(given.keys()) == self._own_names) or "action" in self._own_names:
                return given
            return {(*layout.action_root, *path(key)): leaf for key, leaf in flatten(given).items()}
        if isinstance(given, Mapping) and (not self._own_names or "action" in given.keys() - self._own_names):
            return TensorDict(dict(given))
        if not layout.action_root:
            if len(self._actions) > 1:
                keys = [name(key) for key in self._actions]
                raise bad_input("action", f"a TensorDict or dict with the keys {keys}", value_text(given))
            return {flat_key(self._actions[0]): given}
        found = split_actions(layout.action_root, layout.description.action, given)
        return {flat_key(key): value for key, value in found.items()}

    def _conformed(self, leaves: Leaves, keys: InputKeys, rows: int) -> Leaves:
        leaves = dict(leaves)
        for key in keys.given:
            value = leaves[key]
            if tuple(value.shape[:1]) != (rows,):
                raise bad_input(name(path(key)), f"{rows} rows", f"the shape {list(value.shape)}")
            if isinstance(value, torch.Tensor) and value.device != self._device:
                leaves[key] = upload(value, self._device)
        return leaves

    def _sort(self, leaves: Leaves, carry: bool) -> InputKeys:
        keys = [path(key) for key in leaves]
        known = {*self._passed_back, *self._actions, ENV_INDEX}
        extra = [key for key in keys if key not in known]
        if REWARD[1:] in extra and DONE[1:] in extra:
            raise self._error(
                "the input has the keys 'reward' and 'done', like transition['next'], which is no input.",
                "Pass the next input that step_and_maybe_reset() returns, or get one from pool.observe().",
            )
        for key in self._actions:
            if key not in keys:
                near = difflib.get_close_matches(name(key), [name(other) for other in extra], n=1)
                found = f" It has the unknown key {near[0]!r}. Did you mean {name(key)!r}?" if near else ""
                raise self._error(
                    f"the input lacks the key {name(key)!r}.{found}",
                    f"Set it with td[{flat_key(key)!r}] = ..., or call pool.rand_action(td).",
                )
        taken = [*known, *self._outputs, *(("next", *key) for key in known)]
        for key in extra:
            if any(key[: len(other)] == other[: len(key)] for other in taken):
                raise self._error(
                    f"the input has the key {name(key)!r}, which clashes with the pool's own keys.",
                    "Remove or rename it. A transition is no input: get one from pool.observe().",
                )
            if not carry:
                raise self._error(
                    f"the input has the unknown key {name(key)!r}.{suggestion(name(key), map(name, known))}",
                    "Remove it, or pass extra_keys='carry' to have such keys come back in the transition.",
                )
        found_keys = InputKeys(
            tuple(map(flat_key, (ENV_INDEX, *self._passed_back, *self._actions, *extra))),
            [flat_key(key) for key in keys if key not in (*self._actions, ENV_INDEX)],
            list(map(flat_key, extra)),
            any(key[0] == "next" for key in extra),
            [at for at, key in enumerate(self._passed_back) if key not in keys],
            self._compile_read(list(leaves), is_batch=True),
        )
        if len(self._known_keys) < _MAX_KNOWN_KEYS:
            self._known_keys[(carry, *leaves)] = found_keys
        return found_keys

    def _error(self, what: str, remedy: str) -> SchemaKeyError:
        schema = self._schema
        return SchemaKeyError(f"{plain(what)}\n\n{schema}\n\n{plain(remedy)}", schema)


def pool_inputs(engine: Engine) -> Inputs:
    """Return the Inputs of a whole pool."""
    return Inputs(engine.layout, engine.schema, engine.checks, engine.all_envs, engine.part(pool_link))


def _with_plain_actions(given: Any, device: torch.device) -> Any:
    """Return an input whose actions no later step converts, for an env that declares no action space.

    A TensorDict has made tensors of any numbers, and lists of numbers, that were put in it. Those are
    turned back, so that a list of token ids reaches the env as a list.
    """
    if isinstance(given, list):
        return _objects(given)
    if is_tensor_collection(given):
        actions = flatten(given).get("action")
        if actions is None or not actions.ndim or not any(map(torch.is_tensor, actions)):
            return given
        plain = [each.tolist() if isinstance(each, torch.Tensor) else each for each in actions]
        return given.exclude("action").set("action", non_tensor(_objects(plain), 1, device))
    if isinstance(given, Mapping) and isinstance(given.get("action"), list):
        return {**given, "action": non_tensor(_objects(given["action"]), 1, device)}
    return given


def _objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))
