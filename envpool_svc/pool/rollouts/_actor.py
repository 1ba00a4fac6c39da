"""Asks a policy for actions, in the parent or in a worker."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import from_numpy

from envpool_svc.common import unpickle
from envpool_svc.engine.inputs import bad_input
from envpool_svc.pool.rollouts._shipping import ShippedPolicy
from envpool_svc.pool.tensors import (
    Backing,
    Input,
    Inputs,
    LeafStore,
    Leaves,
    Outputs,
    RowStore,
    arrays_behind,
    backings,
    builder,
    flat_key,
)
from envpool_svc.protocol import Layout, Rows, Table
from envpool_svc.runner.random_actions import RandomActions
from envpool_svc.runner.records import Starts

Policy = Callable[[TensorDict], Any]
"""Takes an input batch. Returns it with `action` set, or bare actions, or None after setting it in place."""

_Blank = tuple[list[np.ndarray], list[Any], list[Backing]]
"""The arrays of an input batch that has yet to be filled, their tensors, and the two together."""

_MAX_INPUTS_AHEAD = 32
_IS_ASYNC = (
    "The policy is async, but the pool calls a policy and does not await it. Give each coroutine an env of "
    "its own with `async with pool.lease() as env`."
)
_PARTIAL_BATCH = (
    "The policy was given {} of the {} envs. If it keeps state for the whole batch, index that state by "
    "td['env_index']."
)


class Actor:
    """Asks `policy`, or chance, for actions. A `next/KEY` that it sets is `KEY` in that env's next input.

    Args:
        carried: holds those values, and may come from an earlier Actor.
        ahead: how many small input batches get their tensors at once. Envs' steps drive torch's code out of
            the CPU's caches, so making tensors in bulk costs a fraction.

    Attributes:
        uploaded: on a device, the latest input as it arrived there, whatever the policy has done to it.
    """

    def __init__(
        self,
        inputs: Inputs,
        outputs: Outputs,
        random: RandomActions | None,
        policy: Policy | None,
        carried: RowStore,
        ahead: int = 1,
    ) -> None:
        self._inputs, self._outputs, self._random = inputs, outputs, random
        self._policy, self._carried = policy, carried
        self._columns, self._keys = list(outputs.columns.values()), outputs.input_keys
        self._build = None if outputs.groups else builder(tuple(self._keys))
        self._all_rows = np.arange(len(outputs.columns["env_index"]))
        self._ahead = ahead if outputs.is_small else 1
        self._stocks: dict[int, list[_Blank]] = {}  # By their number of rows.
        self._handed_out: list[Backing] = []
        self._labels: dict[str, np.ndarray] = {}
        self.uploaded: Leaves = {}

    def begin(self, rows: np.ndarray, labels: dict[str, np.ndarray]) -> None:
        """Start episodes on `rows`: drop their carried values, and add `labels` to their inputs from now."""
        if self._carried.keys:
            self._carried.drop(rows)
        for key, values in labels.items():
            self._labels.setdefault(key, np.zeros_like(self._all_rows))[rows] = values

    def ask(self, rows: Rows) -> Input:
        """Return the checked input for `rows`. Its rows may be in another order."""
        index, carried, outputs = self._all_rows if rows is None else rows, self._carried, self._outputs
        if outputs.link:
            self.uploaded = dict(
                zip(self._keys, outputs.link.upload_input(outputs.inputs(rows)), strict=True)
            )
        if self._policy is None:
            assert self._random is not None
            if carried.keys:
                carried.forget()
            return self._inputs.of_actions(rows, self._random.draw(index))
        if outputs.is_plain:
            arrays, values, self._handed_out = (
                self._stocks.get(len(index)) or self._restock(len(index), 1)
            ).pop()
            for array, column in zip(arrays, self._columns):  # noqa: B905
                if rows is None:
                    array[...] = column
                else:
                    column.take(rows, 0, array, "clip")
        elif outputs.link:
            values = list(map(outputs.copier.own, self.uploaded.values()))
        else:
            values = list(outputs.tensors(outputs.inputs(rows)))
        if self._build and outputs.is_plain and not carried.keys:
            batch = self._build(values, outputs.size(rows), outputs.device)
        else:
            batch = outputs.batch(
                dict(zip(self._keys, values, strict=True)) | carried.get(index), outputs.size(rows)
            )
        for key, column in self._labels.items():
            batch.set(key, *outputs.tensors([column[index]]))
        answer = None
        try:
            answer = self._policy(batch)
            work = self._inputs.read(batch if answer is None else answer, True, rows)
        except Exception as error:
            if inspect.iscoroutine(answer):
                answer.close()
                raise TypeError(_IS_ASYNC) from None
            if len(index) < len(self._all_rows) and re.search(
                r"shape|size|dimension|found +\w+ \[", str(error)
            ):
                note = _PARTIAL_BATCH.format(len(index), len(self._all_rows))
                vars(error).setdefault("__notes__", []).append(note)  # Python 3.10 has no `add_note`.
            raise
        if work.rows is not rows:
            index = self._follow_order(index, self._all_rows if work.rows is None else work.rows)
        if work.keys.carried or carried.keys:
            carried.put(index, {flat_key(key[1:]): work.leaves[key] for key in work.keys.carried})
        return work

    def prepare(self, count: int) -> None:
        """Make the tensors of the next input batch of `count` rows now, which is best while envs step."""
        if self._policy and self._outputs.is_plain and not self._stocks.get(count):
            self._restock(count, self._ahead)

    def root(self, work: Input) -> tuple[Leaves, Leaves]:
        """Return the root of an input's transition, but for `env_index`, for a LeafStore to copy.

        The first part may be refused, or is about to change, so it must be copied before the envs step. The
        second part can wait until they do.
        """
        outputs, rows, leaves, keys = self._outputs, work.rows, work.leaves, work.keys
        later: Leaves = arrays_behind(leaves, self._handed_out)
        now = {} if len(later) == len(keys.given) else {k: leaves[k] for k in keys.given if k not in later}
        if outputs.link:
            later.update((key, self.uploaded[key]) for key in keys.missing)
            later.update(zip(outputs.action_keys, outputs.device_actions(leaves, work.actions), strict=True))
            return now, later
        for key in keys.missing:
            now[key] = (
                outputs.columns[key] if rows is None else outputs.copier.copy(outputs.columns[key], rows)
            )
        later.update(zip(outputs.action_keys, work.actions))  # noqa: B905
        return now, later

    def _restock(self, count: int, batches: int) -> list[_Blank]:
        stock = self._stocks[count] = []
        for _ in range(batches):
            arrays = self._outputs.empty_inputs(count)
            tensors = list(map(from_numpy, arrays))
            # The last key is `env_index`, which is not the policy's to change.
            stock.append((arrays, tensors, backings(self._keys[:-1], tensors, arrays)))
        return stock

    def _follow_order(self, asked: np.ndarray, answered: np.ndarray) -> np.ndarray:
        """Return `answered`, if those are the rows that were asked for."""
        if not np.array_equal(np.sort(answered), np.sort(asked)):
            raise bad_input("env_index", "the envs that the policy was given", "other envs")
        if self.uploaded:
            moved = LeafStore((len(self._all_rows),))
            moved.write((asked,), self.uploaded)
            self.uploaded = moved.read((answered,), self.uploaded)
        return answered


class PolicyAgent:
    """The Agent of a policy. It runs the same Actor as the parent would, on one worker's rows.

    A worker imports this module, and so torch, only when it unpickles such an agent.

    Args:
        checks: the pickled schema and action checks of the pool.
        carried: the recurrent state of every env.
    """

    def __init__(self, policy: ShippedPolicy, checks: bytes, carried: Leaves) -> None:
        self._shipped, self._checks, self._first_carried = policy, checks, to_arrays(carried)

    def start(self, layout: Layout, table: Table, rollout: Table, envs: range, steps: int) -> None:
        self._all_rows = np.arange(len(envs))
        self._policy = self._shipped.load(envs)
        self._outputs = outputs = Outputs(layout, table, envs)
        self._carried = RowStore(len(envs), sparse=True)
        if first := self._first_carried:
            self._carried.put(
                self._all_rows, {key: own[envs.start : envs.stop] for key, own in first.items()}
            )
        schema, checks = _load_checks(self._checks)
        inputs = Inputs(layout, schema, checks, envs, None)
        self._actor = Actor(inputs, outputs, None, self._policy, self._carried, min(steps, _MAX_INPUTS_AHEAD))
        self._actions = [table[field.key] for field in layout.actions]
        # A root that fits its column of the rollout goes straight there. Any other is sent at the end.
        self._homes = {
            flat_key(field.key): rollout[field.key] for field in layout.roots if field.key in rollout
        }
        self._roots = LeafStore((len(envs), steps), self._homes)

    def begin(self, starts: Starts) -> None:
        self._actor.begin(starts.rows, starts.labels)

    def act(self, step: int, rows: Rows) -> None:
        if rows is None:
            self._actor.prepare(len(self._all_rows))
        request = self._actor.ask(rows)
        index = slice(None) if request.rows is None else request.rows
        for column, actions in zip(self._actions, request.actions, strict=True):
            column[index] = actions
        if self._homes:
            now, later = self._actor.root(request)
            self._roots.write((index, step), now | later if now else later)

    def check(self, before_call: Callable[[], object]) -> None:
        self._policy.check_state(before_call)

    def save(self, step: int | None) -> tuple[Leaves, Leaves]:
        own = {
            key: column for key, column in self._roots.columns.items() if column is not self._homes.get(key)
        }
        if step is not None:
            own = self._roots.read((self._all_rows, step), own)
        return to_arrays(own), to_arrays(self._carried.get(self._all_rows))

    def restore(self, step: int, saved: tuple[Leaves, Leaves]) -> None:
        self._roots.write((slice(None), step), saved[0])
        self._carried.put(self._all_rows, saved[1])


_load_checks = functools.lru_cache(1)(unpickle)


def to_arrays(leaves: Leaves) -> Leaves:
    """Return leaves on the CPU, and as arrays where NumPy has their dtype, since those pickle far faster."""
    return {
        key: leaf
        if type(leaf) is np.ndarray
        else leaf.cpu()
        if leaf.dtype is torch.bfloat16
        else leaf.numpy(force=True)
        for key, leaf in leaves.items()
    }
