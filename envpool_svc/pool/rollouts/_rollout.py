"""A rollout whose policy runs in the parent: for all envs at once, for groups, or for the first ready."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.engine import Codec, Engine
from envpool_svc.errors import LimitError
from envpool_svc.pool.rollouts._actor import Actor
from envpool_svc.pool.tensors import (
    Input,
    LeafStore,
    Leaves,
    Recycler,
    Roots,
    SharedBuffer,
    flat_key,
    own_objects,
    placed,
    pool_outputs,
)
from envpool_svc.protocol import DONE, ROLLOUT, Address, Field, Key, Recorder, Rows, Table, final
from envpool_svc.protocol.marks import mark_sequences
from envpool_svc.protocol.messages import Collect
from envpool_svc.runner.jobs import map_rollout, rollout_size

# Envs that go to the policy together come back together. If all that are ready were taken at once, the
# rollout would fall back into lockstep, and inference would overlap nothing.
_MIN_BATCHES = 8
_MIN_SHARED_STEPS = 16  # Telling the workers of a rollout takes longer than recording fewer small steps does.
_MAX_BUFFERS = 3  # A stream fills one while the caller holds the last batch, and briefly the one before.
# A smaller column is copied, which takes little time. Keeping it then does not keep the whole rollout.
_MIN_HANDED_BYTES, _MIN_HANDED_SHARE = 1 << 20, 1 / 16
_serials = itertools.count(1)


class RolloutMemory:
    """The shared memory of one rollout, which the workers fill, and which the caller then owns.

    Attributes:
        table, places: see `map_rollout`. They are for use until `hand_over`.
    """

    def __init__(self, engine: Engine, steps: int) -> None:
        self._layout, self._steps, self._recycler = engine.layout, steps, engine.part(_recycler)
        self._buffer = self._recycler.take(rollout_size(engine.layout, steps))
        self.table, self.places = map_rollout(engine.layout, steps, self._buffer.memory)

    def collect(self, steps: int, job: Address | None = None) -> Collect:
        """Return the message that tells the workers of the rollout."""
        reusable = tuple(each.block.address.inode for each in (self._buffer, *self._recycler.buffers))
        return Collect(next(_serials), steps, self._buffer.size, self._buffer.block.address, reusable, job)

    def hand_over(self, keys: Sequence[Key]) -> Table:
        """Return some columns as the caller's own. No worker may write to the memory any more."""
        lent, _ = map_rollout(self._layout, self._steps, self._recycler.lend(self._buffer))
        least, table = max(_MIN_HANDED_BYTES, self._buffer.size * _MIN_HANDED_SHARE), Table()
        for key in keys:
            column = self.table[key]
            is_handed = column.nbytes >= least and not column.dtype.hasobject
            table[key] = lent[key] if is_handed else column if column.dtype.hasobject else column.copy()
        return table


class Rollout(Codec):
    """Collects transitions `[N, T]`, each written straight to its place. Every env must be ready to step.

    The parent stores the roots, since those are whatever the policy has made of its inputs. The workers
    record the outcomes where they can reach this process's memory, and the parent records what is left.
    """

    holds_envs = True

    def __init__(self, engine: Engine, actor: Actor, steps: int) -> None:
        self._engine, self._actor, self._outputs = engine, actor, engine.part(pool_outputs)
        self._steps, self._shape, self._all_rows = steps, (engine.num_envs, steps), np.arange(engine.num_envs)
        self._step: int | None = 0  # The place of the step at hand, or None if each env has its own.
        self._index: tuple[Any, Any] = (), ()  # The rows and the places of the step that was sent last.
        self._unwritten: list[Any] = []  # The part of its root that is written while the envs step.
        self._memory = memory = self._shared_memory()
        self._table = memory.table if memory else Table.allocate(self._kept_here(), self._shape)
        self._places = memory.places if memory else np.empty(engine.num_envs, np.int64)
        self._places[:] = 0
        self._homes = {flat_key(f.key): memory.table[f.key] for f in engine.layout.roots} if memory else {}
        self._inputs, recorded = LeafStore(self._shape, self._homes), self._table
        if memory and engine.can_record:
            engine.configure(collect=memory.collect(steps))
            self.mode = ROLLOUT
            recorded = Table({f.key: recorded[f.key] for f in engine.layout.outcomes if not f.shared})
        self._recorder = Recorder(engine.layout, engine.table, recorded) if recorded else None

    def run(self, groups: Sequence[Rows], min_get: int | None) -> TensorDict:
        """Return the rollout. With `min_get`, envs take their turns as they finish, and not in `groups`."""
        engine, ask, roots = self._engine, self._actor.ask, self._engine.part(Roots)
        roots.latest, first = self._roots_in_flight, engine.marks.latest()[1]
        if min_get is not None:
            self._run_first_ready(min_get)
        elif len(groups) > 1:
            self._run_groups(groups)
        else:
            for step in range(self._steps):
                self._step = step
                engine.step(self, ask(None))
        roots.latest, leaves = None, self._leaves()
        mark_sequences(leaves["env_index"], first, engine.marks.latest()[1])
        return self._outputs.batch(leaves, torch.Size(self._shape))

    def hold(self, work: Input, waits: bool) -> None:
        rows = slice(None) if work.rows is None else work.rows
        step: Any = self._step
        if step is None:
            rows = self._all_rows[rows]
            step = self._places.take(rows) + 1
        self._index = index = rows, step
        usual, others = self._actor.root(work)
        if others:  # These may be refused, so they cannot wait until the step has been sent.
            self._inputs.write(index, others)
        if usual and work.keys.missing and not self._outputs.link:  # The step will overwrite these.
            self._inputs.write_usual(index, self._outputs.root_keys, usual)
            usual = []
        self._unwritten, self._places[rows] = usual, step

    def prepare(self, work: Input) -> None:
        if self._unwritten:
            self._inputs.write_usual(self._index, self._outputs.root_keys, self._unwritten)
        if self._step is not None:
            self._actor.prepare(len(work.actions[0]))

    def decode(self, rows: Rows) -> np.ndarray:
        envs = self._all_rows if rows is None else rows
        if self._recorder and self._step is None:
            self._recorder.record(envs, self._places.take(envs))
        elif self._recorder:
            self._recorder.record(slice(None) if rows is None else rows, self._step)
        return envs

    def _run_groups(self, groups: Sequence[Rows]) -> None:
        for step in range(self._steps + 1):
            for rows in groups:
                if step:
                    self._step = step - 1
                    self._engine.finish(self, rows)
                if step < self._steps:
                    self._step = step
                    self._engine.send(self, self._actor.ask(rows))

    def _run_first_ready(self, min_get: int) -> None:
        engine, in_flight = self._engine, self._engine.num_envs
        most = max(min_get, in_flight // _MIN_BATCHES)
        firsts: Sequence[range] = [engine.all_envs[at : at + most] for at in range(0, in_flight, most)]
        if engine.layout.is_batched:
            firsts, most = engine.shares, max(most, min_get + len(engine.shares[0]) - 1)
        for envs in firsts:
            engine.send(self, self._actor.ask(self._all_rows[envs.start : envs.stop]))
        self._step = None
        while in_flight:
            rows = engine.recv(self, min(min_get, in_flight), most)
            going_on = rows[self._places.take(rows) < self._steps - 1]
            in_flight -= len(rows) - len(going_on)
            if len(going_on):
                engine.send(self, self._actor.ask(going_on))

    def _shared_memory(self) -> RolloutMemory | None:
        """Return shared memory if the rollout is worth setting that up, and it can be had."""
        size = rollout_size(self._engine.layout, self._steps)
        if self._steps >= _MIN_SHARED_STEPS or size >= _MIN_HANDED_BYTES:
            # Memory of this process alone needs no descriptor, and knows no limit on the size of files.
            with contextlib.suppress(LimitError):
                return RolloutMemory(self._engine, self._steps)
        return None

    def _kept_here(self) -> list[Field]:
        """Return the outcomes that the parent records where there is no shared memory."""
        return self._engine.layout.outcomes

    def _leaves(self) -> Leaves:
        layout, stored, table = self._engine.layout, self._inputs.columns, self._table
        if self._memory:
            at_home = [f.key for f in layout.roots if stored[flat_key(f.key)] is self._homes[flat_key(f.key)]]
            table = self._memory.hand_over(at_home + [field.key for field in layout.outcomes])
        return placed(stored | own_leaves(table, self._shape), "cpu")

    def _roots_in_flight(self) -> tuple[Rows, Leaves]:
        """Return the latest input of each env, so that `recv` can go on after the rollout has failed."""
        index = torch.arange(len(self._all_rows), device=self._outputs.device)
        roots = self._inputs.read((self._all_rows, self._places), self._inputs.columns)
        return None, roots | {"env_index": index}


class DeviceRollout(Rollout):
    """A rollout that is put together on the pool's device, to which each observation crosses once.

    What lies under "next" is copied there from the following step's input. The flags, the rewards and the
    last observations of the episodes that have ended are kept here, and cross together at the end.
    """

    def __init__(self, engine: Engine, actor: Actor, steps: int) -> None:
        self._states = [field.key for field in engine.layout.states if field.shared]
        super().__init__(engine, actor, steps)
        self._following = LeafStore(self._shape)
        self._ends: list[list[np.ndarray]] = []  # The envs, their places, and each state's last values.

    def _shared_memory(self) -> None:
        return None

    def _kept_here(self) -> list[Field]:
        uploaded = set(map(final, self._states))
        return [field for field in self._engine.layout.outcomes if field.key not in uploaded]

    def prepare(self, work: Input) -> None:
        super().prepare(work)
        rows, step = self._index
        if type(step) is not int or step:
            states = [value for value in self._actor.uploaded if torch.is_tensor(value)]
            self._keep_following((rows, step - 1), states[: len(self._states)])

    def _keep_following(self, index: tuple[Any, Any], states: Sequence[Any]) -> None:
        self._following.write(index, dict(zip(map(final, self._states), states, strict=True)))

    def decode(self, rows: Rows) -> np.ndarray:
        table, envs = self._engine.table, super().decode(rows)
        if len(ended := envs[table[DONE][envs, 0]]):
            self._ends.append([ended, self._places[ended], *(table[final(k)][ended] for k in self._states)])
        return envs

    def _leaves(self) -> Leaves:
        outputs, table, count = self._outputs, self._engine.table, len(self._states)
        assert outputs.link
        latest = [outputs.select(table[key], None) for key in self._states]
        outcomes = own_leaves(self._table, self._shape)
        ends = [np.concatenate(part) for part in zip(*self._ends, strict=True)]
        arrived = outputs.link.upload([*latest, *outcomes.values(), *ends])
        self._keep_following((slice(None), self._steps - 1), arrived[:count])
        if ends:
            envs, places, *lasts = arrived[count + len(outcomes) :]
            self._keep_following((envs, places), lasts)
        uploaded = dict(zip(outcomes, arrived[count:], strict=False))
        return self._inputs.columns | self._following.columns | uploaded


def own_leaves(table: Table, shape: tuple[int, int]) -> Leaves:
    """Return a rollout's columns and its `env_index`, with objects that share nothing with the pool."""
    leaves = {flat_key(key): own_objects(c) if c.dtype.hasobject else c for key, c in table.items()}
    return leaves | {"env_index": np.arange(shape[0])[:, None].repeat(shape[1], 1)}


def _recycler(engine: Engine) -> Recycler[SharedBuffer]:
    return Recycler(SharedBuffer, _MAX_BUFFERS)
