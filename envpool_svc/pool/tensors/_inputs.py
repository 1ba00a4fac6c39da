"""Reads the caller's input, and checks it whole."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

from envpool_svc.common import plain, suggestion
from envpool_svc.engine import Engine, Work
from envpool_svc.engine.inputs import FEW, ActionCheck, as_numpy, bad_input, select, split_actions
from envpool_svc.errors import SchemaKeyError
from envpool_svc.pool.tensors._device import download, upload
from envpool_svc.pool.tensors._tensordicts import FlatKey, Leaves, flat_key, flatten, path
from envpool_svc.pool.tensors._undeclared import with_plain_actions
from envpool_svc.protocol import DONE, ENV_INDEX, REWARD, Key, Layout, Rows, Schema, name
from envpool_svc.specs import Composite
from envpool_svc.specs.internal import Undeclared, value_text

_MAX_SORTINGS = 64


class Sorting(NamedTuple):
    """What to do with each key of an input."""

    given: list[FlatKey]  # The caller's values, which the transition keeps.
    missing: list[FlatKey]  # Keys of an input batch that the pool has to supply.
    carried: list[Key]  # Those of `given` that lie under "next".


class Input(Work):
    """A checked input with its leaves, which are still the caller's. `is_flat` is as from `flatten`."""

    __slots__ = ("is_flat", "leaves", "sorting")

    def __init__(
        self, rows: Rows, actions: Sequence[np.ndarray], leaves: Leaves, sorting: Sorting, is_flat: bool
    ) -> None:
        self.rows, self.actions, self.requests = rows, actions, None
        self.leaves, self.sorting, self.is_flat = leaves, sorting, is_flat


class Inputs:
    """Turns a TensorDict, or bare actions, into an Input for some of `envs`."""

    def __init__(
        self, layout: Layout, schema: Schema, checks: Sequence[ActionCheck], envs: range, device: torch.device
    ) -> None:
        self._layout, self._schema, self._envs, self._device = layout, schema, envs, device
        self._few = list(envs) if len(envs) <= FEW else None
        self._checks = [(flat_key(check.field.key), check) for check in checks]
        # The values that must be read from the device, where that is not the CPU.
        self._downloaded = ["env_index", *dict(self._checks)] * (device.type != "cpu")
        self._actions = [field.key for field in layout.actions]
        self._passed_back = [field.key for field in layout.states + layout.counters]
        self._outputs = [field.key for field in layout.finals + layout.rewards + layout.flags]
        spec = layout.description.action
        # The names at the top of nested bare actions, which tell those from a batch.
        self._own_names = set(spec) if isinstance(spec, Composite) and layout.action_root else set()
        self._is_undeclared = isinstance(spec, Undeclared)
        self._must_convert = bool(self._own_names) or self._is_undeclared
        self._sortings: dict[tuple[Any, ...], Sorting] = {}
        self._bare = self._sort(dict(self._checks), carry=False)

    def rows_of(self, index: Any, default: Rows = None) -> Rows:
        """Return the rows that an input's `env_index` names. If they are `default`, return that object."""
        if index is None:
            return default
        listed = index.tolist() if self._few else as_numpy(index)
        first = self._envs.start  # In a worker, rows count from its first env.
        if self._few and listed == (self._few if default is None else (default + first).tolist()):
            return default
        rows = select(listed, self._envs.stop, "env_index")
        return (np.arange(self._envs.stop) if rows is None else rows) - first if first else rows

    def read(self, batch: Any, carry: bool, default: Rows = None) -> Input:
        """Check an input. Without an `env_index`, its rows are for the envs `default`.

        Raises:
            SchemaKeyError: a key is missing or unknown.
            SpecError: a value is wrong.
        """
        if type(batch) is not TensorDict or self._must_convert:
            batch = self._as_batch(batch)
        is_bare = type(batch) is dict
        if not is_bare and len(size := batch.batch_size) > 1:
            raise bad_input("batch_size", "one dimension, with one row an env", str(list(size)))
        leaves, is_flat = (batch, True) if is_bare else flatten(batch)
        sorting = self._sortings.get((carry, *leaves)) or self._sort(leaves, carry)
        host = download(leaves, self._downloaded) if self._downloaded else leaves
        rows = self.rows_of(host.get("env_index"), default)
        envs = self._envs if rows is None else rows + self._envs.start if self._envs.start else rows
        actions = []
        for key, check in self._checks:
            actions.append(check(as_numpy(host[key]), envs))
        if not is_bare and (not size or size[0] != len(envs) or batch.device != self._device):
            leaves = self._conformed(leaves, sorting, len(envs))
        return Input(rows, actions, leaves, sorting, is_flat)

    def of_actions(self, rows: Rows, actions: list[np.ndarray]) -> Input:
        """Return the input for actions that the pool drew itself."""
        # A column holds one object per env, even where that is an array of objects.
        actions = [np.fromiter(each, object, len(each)) if each.dtype.hasobject else each for each in actions]
        return Input(rows, actions, {}, self._bare, True)

    def _as_batch(self, given: Any) -> TensorDictBase | Leaves:
        layout = self._layout
        if self._is_undeclared:
            given = with_plain_actions(given, self._device)
        if is_tensor_collection(given):
            if not (self._own_names and set(given.keys()) == self._own_names) or "action" in self._own_names:
                return given
            return {(*layout.action_root, *path(key)): leaf for key, leaf in flatten(given)[0].items()}
        if isinstance(given, Mapping) and (not self._own_names or "action" in given.keys() - self._own_names):
            return TensorDict(dict(given))
        if not layout.action_root:
            if len(self._actions) > 1:
                keys = [name(key) for key in self._actions]
                raise bad_input("action", f"a TensorDict or dict with the keys {keys}", value_text(given))
            return {flat_key(self._actions[0]): given}
        found = split_actions(layout.action_root, layout.description.action, given)
        return {flat_key(key): value for key, value in found.items()}

    def _conformed(self, leaves: Leaves, sorting: Sorting, rows: int) -> Leaves:
        leaves = dict(leaves)
        for key in sorting.given:
            value = leaves[key]
            if tuple(value.shape[:1]) != (rows,):
                raise bad_input(name(path(key)), f"{rows} rows", f"the shape {list(value.shape)}")
            if isinstance(value, torch.Tensor):
                leaves[key] = upload(value, self._device)
        return leaves

    def _sort(self, leaves: Leaves, carry: bool) -> Sorting:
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
        sorting = Sorting(
            [flat_key(key) for key in keys if key not in (*self._actions, ENV_INDEX)],
            [flat_key(key) for key in self._passed_back if key not in keys],
            [key for key in extra if key[0] == "next"],
        )
        if len(self._sortings) < _MAX_SORTINGS:
            self._sortings[(carry, *leaves)] = sorting
        return sorting

    def _error(self, what: str, remedy: str) -> SchemaKeyError:
        schema = self._schema
        return SchemaKeyError(f"{plain(what)}\n\n{schema}\n\n{plain(remedy)}", schema)


def pool_inputs(engine: Engine) -> Inputs:
    """Return the Inputs of a whole pool."""
    return Inputs(engine.layout, engine.schema, engine.checks, engine.all_envs, torch.device(engine.device))
