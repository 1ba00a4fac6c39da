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
    builder,
    carried_leaves,
    flat_key,
    flatten,
    to_arrays,
)
from envpool_svc.protocol import Layout, Rows, Table
from envpool_svc.runner.jobs import Agent
from envpool_svc.runner.random_actions import RandomActions
from envpool_svc.runner.records import Starts

Policy = Callable[[TensorDict], Any]
"""Takes an input batch. Returns it with `action` set, or bare actions, or None after setting it in place."""

_Tensors = tuple[list[np.ndarray], list[Any], list[Backing]]
"""The arrays of an input batch on the CPU, their tensors, and the two together."""

_MAX_INPUTS_AHEAD = 32
_ABOUT_SHAPES = re.compile(r"shape|size|dimension|found +\w+ \[")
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

    Attributes:
        uploaded: on a device, the values of the latest input, whatever the policy has done to its own.
    """

    def __init__(
        self,
        inputs: Inputs,
        outputs: Outputs,
        random: RandomActions | None,
        policy: Policy | None,
        carried: RowStore,
    ) -> None:
        self._inputs, self._outputs, self._random = inputs, outputs, random
        self._policy, self._carried = policy, carried
        self._is_plain = outputs.is_plain and policy is not None
        self._build = builder(tuple(outputs.input_keys)) if outputs.is_plain and not outputs.groups else None
        self._all_rows = np.arange(outputs.size(None)[0])
        # By their number of rows: the inputs that have been made ahead, and what makes their arrays.
        self._stocks: dict[int, list[_Tensors]] = {}
        self._makers: dict[int, list[Callable[[], np.ndarray]]] = {}
        self._handed_out: list[Backing] = []
        self._labels: dict[str, np.ndarray] = {}
        self.uploaded: list[Any] = []

    def begin(self, rows: np.ndarray, labels: dict[str, np.ndarray]) -> None:
        """Start episodes on `rows`: drop their carried values, and add `labels` to their inputs from now."""
        if self._carried.keys:
            self._carried.drop(rows)
        for key, values in labels.items():
            self._labels.setdefault(key, np.zeros_like(self._all_rows))[rows] = values

    def prepare(self, count: int, batches: int = 1) -> None:
        """Make the tensors of the next inputs of `count` rows now, unless some are left.

        The parent does that while the envs step. A worker makes many at once, which costs a fraction,
        because each step of its envs drives torch's code out of the CPU's caches.
        """
        if self._is_plain and not self._stocks.get(count):
            if count not in self._makers:
                self._makers[count] = [self._outputs.maker(column, count) for column in self._outputs.columns]
            stock = self._stocks[count] = []
            for _ in range(batches):
                stock.append(self._with_tensors([make() for make in self._makers[count]]))

    def ask(self, rows: Rows) -> Input:
        """Return the checked input for `rows`. Its rows may be in another order."""
        if not (link := self._outputs.link):
            return self._ask(rows)
        try:
            self.uploaded = link.upload_input(self._outputs.inputs(rows))
            if (work := self._ask(rows)).rows is not rows:
                self.uploaded = link.upload_input(self._outputs.inputs(work.rows))
            return work
        finally:
            link.settle()

    def root(self, work: Input) -> tuple[list[Any], Leaves]:
        """Return `Outputs.root` for what `ask` has just returned."""
        return self._outputs.root(work, self._handed_out, self.uploaded)

    def _ask(self, rows: Rows) -> Input:
        index, carried = self._all_rows if rows is None else rows, self._carried
        if self._policy is None:
            assert self._random is not None
            if carried.keys:
                carried.forget()
            return self._inputs.of_actions(rows, self._random.draw(rows))
        batch, answer = self._input_batch(rows, index), None
        try:
            if (answer := self._policy(batch)) is None:
                answer = batch
            work = self._inputs.read(answer, True, rows)
        except Exception as error:
            if inspect.iscoroutine(answer):
                answer.close()
                raise TypeError(_IS_ASYNC) from None
            if len(index) < len(self._all_rows) and _ABOUT_SHAPES.search(str(error)):
                note = _PARTIAL_BATCH.format(len(index), len(self._all_rows))
                vars(error).setdefault("__notes__", []).append(note)  # Python 3.10 has no `add_note`.
            raise
        answered = self._all_rows if work.rows is None else work.rows
        if work.rows is not rows and not np.array_equal(np.sort(index), np.sort(answered)):
            raise bad_input("env_index", "the envs that the policy was given", "other envs")
        if work.keys.has_carried:
            carried.put(answered, carried_leaves(work.leaves))
        # A policy may set its next state in its input, and then return only the actions.
        elif (state := {} if answer is batch else carried_leaves(flatten(batch))) or carried.keys:
            carried.put(index, state)
        return work

    def _input_batch(self, rows: Rows, index: np.ndarray) -> TensorDict:
        outputs = self._outputs
        if stock := self._stocks.get(len(index)):
            arrays, values, self._handed_out = stock.pop()
            for array, column in zip(arrays, outputs.columns):  # noqa: B905
                if rows is None:
                    array[...] = column
                else:
                    column.take(rows, 0, array, "clip")
        elif outputs.is_plain:
            _, values, self._handed_out = self._with_tensors(outputs.inputs(rows))
        elif outputs.link:
            values = list(map(outputs.copier.own, self.uploaded))
        else:
            values = outputs.tensors(outputs.inputs(rows))
        if self._build and not (self._carried.keys or self._labels):
            return self._build(values, outputs.size(rows), outputs.device)
        leaves = dict(zip(outputs.input_keys, values, strict=True)) | self._carried.get(index)
        if labels := self._labels:
            leaves.update(zip(labels, outputs.tensors([own[index] for own in labels.values()]), strict=True))
        return outputs.batch(leaves, outputs.size(rows))

    def _with_tensors(self, arrays: list[np.ndarray]) -> _Tensors:
        tensors = list(map(torch.from_numpy, arrays))
        addresses = map(torch.Tensor.data_ptr, tensors)
        return arrays, tensors, list(zip(self._outputs.passed_back, tensors, addresses, arrays))  # noqa: B905


class PolicyAgent(Agent):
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
        self._actor = Actor(inputs, outputs, None, self._policy, self._carried)
        self._ahead = min(steps, _MAX_INPUTS_AHEAD) if outputs.is_small else 1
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
            self._actor.prepare(len(self._all_rows), self._ahead)
        work = self._actor.ask(rows)
        index = slice(None) if work.rows is None else work.rows
        for column, actions in zip(self._actions, work.actions):  # noqa: B905
            column[index] = actions
        if self._homes:
            usual, others = self._actor.root(work)
            if usual:
                self._roots.write_usual((index, step), self._outputs.root_keys, usual)
            if others:
                self._roots.write((index, step), others)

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
