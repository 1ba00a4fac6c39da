"""The worker's half of a rollout with a policy. A worker imports this, and so torch, on unpickling it."""

from __future__ import annotations

import functools

import numpy as np
import torch

from envpool_svc.common import unpickle
from envpool_svc.pool.rollouts._actor import Actor
from envpool_svc.pool.rollouts._shipping import ShippedPolicy
from envpool_svc.pool.tensors import Inputs, LeafStore, Leaves, Outputs, RowStore, flat_key
from envpool_svc.protocol import Layout, Rows, Table
from envpool_svc.runner.records import Starts

_MAX_INPUTS_AHEAD = 32


class PolicyAgent:
    """See Agent. It runs the same Actor as the parent would, on one worker's rows.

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

    def save(self, step: int | None) -> tuple[Leaves, Leaves]:
        own = {
            key: column for key, column in self._roots.columns.items() if column is not self._homes.get(key)
        }
        if step is not None:
            own = self._roots.read((self._all_rows, step), own)
        else:
            self._policy.check_state()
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
