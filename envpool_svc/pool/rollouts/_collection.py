"""The parent's half of a rollout that the workers run by themselves."""

from __future__ import annotations

import itertools
import logging
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.common import remedies, unpickle
from envpool_svc.engine import Engine, Work
from envpool_svc.engine.inputs import BatchActions
from envpool_svc.errors import EnvPoolError
from envpool_svc.pool.rollouts._agent import PolicyAgent
from envpool_svc.pool.rollouts._shipping import ShippedPolicy
from envpool_svc.pool.tensors import Blocks, Held, LeafStore, Leaves, as_leaves, flat_key, pool_outputs
from envpool_svc.protocol import ENV_INDEX, Scores, Table, blocks
from envpool_svc.protocol.messages import Caught, Collect, Collected, pack
from envpool_svc.runner.jobs import Agent, Job, RandomAgent, RandomBatchAgent, Result, recorded_fields

_log = logging.getLogger("envpool_svc")

_MAX_BLOCKS = 3  # A stream fills one block while the caller holds the last batch, and briefly the one before.
_serials = itertools.count(1)
_REMEDY = "The rollout is dropped. The next one resets the failed envs by itself."
_REMEDIES = {remedies.RESUME: _REMEDY, remedies.RECV_THEN_RESUME: _REMEDY}


class Collection:
    """One rollout, which starts when this is made. Every env must be ready, and the caller holds the lock.

    To the engine it is one long step of all envs, so faults, timeouts and restarts work as for any step.

    Args:
        carried: the recurrent state, which `wait` brings up to date.
        scores: makes this part of an evaluation, which records nothing but these.
    """

    def __init__(
        self,
        engine: Engine,
        policy: ShippedPolicy | None,
        steps: int,
        carried: Held,
        scores: Scores | None = None,
    ) -> None:
        layout = engine.layout
        self._engine, self._steps = engine, steps
        self._carried, self._scores = carried, scores
        self._has_policy = policy is not None
        self._fields = recorded_fields(layout, scores)
        self._all_rows = np.arange(engine.num_envs)
        self._results: list[Result] | None = None
        self._error: BaseException | None = None

        self._table = Table()
        self._is_awaited = False
        self.is_open = False

        began = engine.timeline.now()
        engine.require(None)
        size = Table.size(self._fields, (engine.num_envs, steps))
        self._block = None if engine.is_remote else engine.part(_blocks).take(size)
        keys = layout.object_keys if engine.supervisor.sends_whole_infos else layout.object_keys[:-1]
        objects = {key: engine.table[key] for key in keys}
        pieces = blocks.dump(Job(steps, self._agent(policy), objects, scores))
        if self._block:
            self._job: blocks.Block | None = blocks.Block()
            with open(self._job.file.fileno(), "wb", closefd=False) as file:
                file.writelines(pieces)
            reusable = (self._block.address.inode, *engine.part(_blocks).inodes())
            collect = Collect(next(_serials), self._job.address, size, self._block.address, reusable)
        else:
            collect = Collect(next(_serials), b"".join(pieces), size)
        engine.begin()
        engine.supervisor.collected.clear()
        engine.supervisor.configure(collect=collect)
        engine.submit(Work(None))
        engine.background = self
        engine.end()
        engine.timeline.record_send(began, engine.timeline.now())

    def wait(self) -> None:
        """See Background. A fault is kept for `finish` to raise, or logged if nobody will call that."""
        if self._results is None and not self._error:
            self._wait()
        if self._error and not (self.is_open or self._is_awaited):
            _log.warning("The batch of a stream that was closed had failed: %s", str(self._error))

    def finish(self) -> None:
        """Wait until the workers have finished, and raise whatever went wrong."""
        self._is_awaited = True
        self._engine.begin(beside_stream=True)
        self._engine.end()
        if self._error:
            # The traceback holds this object, which must not keep the error in turn.
            error, self._error, self._results = self._error, None, []
            try:
                raise error
            finally:
                del error

    def _wait(self) -> None:
        engine, supervisor, timeline = self._engine, self._engine.supervisor, self._engine.timeline
        began = timeline.now()
        raised: list[Warning] = []

        def missing() -> int:
            try:
                supervisor.warnings.deliver()
            except Warning as warning:  # An `error` filter has raised it, which ends the rollout.
                raised.append(warning)
            has_failed = supervisor.faults or any(part.error for part in supervisor.collected.values())
            return 0 if has_failed or raised else engine._tickets.count_in_flight()

        engine._lifecycle.wait(missing)
        # This also stops the workers that are still running, after the step that they are in.
        supervisor.configure(collect=None)
        engine._lifecycle.wait(None)
        arrived = timeline.now()
        try:
            engine.wait(None)
            if raised:
                raise raised.pop()
            self._take(supervisor.collected)
        except (EnvPoolError, Warning) as error:
            engine._lifecycle.busy = True
            if isinstance(error, EnvPoolError):
                remedies.reword(error, _REMEDIES)
            self._error = error.with_traceback(None)
            self._carried.forget()
        engine._tickets.take(None)
        supervisor.collected.clear()
        self._job = self._block = None
        timeline.record_recv(began, arrived, timeline.now(), 0)

    def batch(self) -> TensorDict:
        """Return the transitions of a finished rollout. Call it once."""
        leaves, self._table = self.leaves(), Table()
        return self._engine.part(pool_outputs).batch(leaves, torch.Size((self._engine.num_envs, self._steps)))

    def leaves(self) -> Leaves:
        """Return what `batch` will hold, with no copy. A rollout that has failed has nothing."""
        if not self._results:
            return {}
        outputs, table = self._engine.part(pool_outputs), self._table
        others = LeafStore((self._engine.num_envs,))
        sent = {key for result in self._results if self._has_policy for key in result.saved[0]}
        # If only some workers' policies have changed a root's dtype or shape, `others` refuses the mixture.
        changed = {flat_key(key): column for key, column in table.items() if sent and flat_key(key) in sent}
        for share, result in zip(self._engine.shares, self._results, strict=True):
            rows = slice(share.start, share.stop)
            for key, column in result.columns.items():
                table[key][rows] = column
            if self._has_policy:
                others.write((rows,), {key: own[rows] for key, own in changed.items()} | result.saved[0])
        table[ENV_INDEX] = self._all_rows[:, None].repeat(self._steps, 1)
        leaves = as_leaves(table, outputs.device)
        leaves.update((key, _placed(column, outputs.device)) for key, column in others.columns.items())
        return leaves

    def _agent(self, policy: ShippedPolicy | None) -> Agent:
        if policy:
            return PolicyAgent(policy, self._engine.part(_pickled_checks), self._carried.get(self._all_rows))
        if isinstance(random := self._engine.random, BatchActions):
            shares = self._engine.shares
            return RandomBatchAgent({share.start: random.stream(share.start) for share in shares})
        fields = self._engine.layout.actions
        drawn = Table.allocate(fields, (self._engine.num_envs, self._steps))
        for step in range(self._steps):
            for column, actions in zip(drawn.values(), random.draw(self._all_rows), strict=True):
                column[:, step] = (
                    np.fromiter(actions, object, len(actions)) if column.dtype.hasobject else actions
                )
        return RandomAgent(dict(drawn))

    def _take(self, parts: dict[int, Collected]) -> None:
        # The first error to arrive is the cause. Others may only follow from the stop that it led to.
        if failed := next((part for part in parts.values() if part.error), None):
            raise _caught(failed.error) or EnvPoolError("The policy failed.") from _caught(failed.cause)
        self._results = [unpickle(parts[worker].result) for worker in sorted(parts)]
        shape = (self._engine.num_envs, self._steps)
        if self._block:
            self._table = Table.allocate(self._fields, shape, self._block.lend())
            self._engine.part(_blocks).keep(self._block)
            for key, column in self._table.items():
                if column.nbytes < blocks.MIN_HANDED_BYTES and not column.dtype.hasobject:
                    self._table[key] = column.copy()
        else:
            self._table = Table.allocate(self._fields, shape)
        self._carried.forget()
        for worker, (share, result) in enumerate(zip(self._engine.shares, self._results, strict=True)):
            if self._has_policy:
                carried = result.saved[1]
                if (device := self._engine.device) != "cpu":
                    carried = {key: _placed(leaf, device) for key, leaf in carried.items()}
                self._carried.put(self._all_rows[share.start : share.stop], carried)
                self._engine.timeline.add_policy_time(worker, result.policy_seconds)
            elif isinstance(random := self._engine.random, BatchActions):
                random.stream(share.start)[1].bit_generator.state = result.saved
            if self._scores and result.scores:
                self._scores.merge(result.scores, share)


def _placed(leaf: Any, device: Any) -> Any:
    return leaf if leaf.dtype == object else torch.as_tensor(leaf).to(device)


def _caught(error: Caught | bytes) -> BaseException | None:
    try:
        return error.error if isinstance(error, Caught) else unpickle(error)
    except Exception:
        return None  # Its class may be missing here, or want other arguments than it was pickled with.


def _blocks(engine: Engine) -> Blocks:
    return Blocks(_MAX_BLOCKS)


def _pickled_checks(engine: Engine) -> bytes:
    return pack((engine.schema, engine.checks))
