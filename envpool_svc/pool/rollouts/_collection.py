"""The parent's half of a rollout that the workers run by themselves, and a stream of such rollouts."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Generator

import numpy as np
from tensordict import TensorDict

from envpool_svc.common import remedies, unpickle
from envpool_svc.engine import Engine, Work
from envpool_svc.errors import EnvPoolError, PoolStateError
from envpool_svc.pool.rollouts._actor import PolicyAgent
from envpool_svc.pool.rollouts._rollout import RolloutMemory, own_leaves
from envpool_svc.pool.rollouts._shipping import ShippedPolicy
from envpool_svc.pool.tensors import (
    LeafStore,
    Leaves,
    Outputs,
    RowStore,
    Selection,
    flat_key,
    indexable,
    path,
    placed,
    pool_outputs,
)
from envpool_svc.protocol import ROLLOUT, Table, blocks
from envpool_svc.protocol.marks import mark_sequences
from envpool_svc.protocol.messages import Caught, Collected, pack
from envpool_svc.runner.jobs import Agent, Job, RandomAgent, Result
from envpool_svc.runner.records import Scores

_log = logging.getLogger("envpool_svc")

_REMEDY = "The rollout is dropped. The next one resets the failed envs by itself."
_REMEDIES = {remedies.RESUME: _REMEDY, remedies.RECV_THEN_RESUME: _REMEDY}


class Collection:
    """One rollout, which starts when this is made. Every env must be ready, and the caller holds the lock.

    To the engine it is one long step of all envs, so faults, timeouts and restarts work as for any step.

    Args:
        carried: the recurrent state, which `wait` brings up to date.
        scores: makes this an evaluation, which records nothing but these.
    """

    def __init__(
        self,
        engine: Engine,
        policy: ShippedPolicy | None,
        steps: int,
        carried: RowStore,
        scores: Scores | None = None,
    ) -> None:
        self._engine, self._steps, self._carried, self._scores = engine, steps, carried, scores
        self._has_policy = policy is not None
        self._all_rows = np.arange(engine.num_envs)
        self._results: list[Result] | None = None
        self._error: BaseException | None = None
        self._table = Table()
        self._is_awaited = False
        self.is_open = False
        engine.hold("a rollout", self._start, policy)

    def _start(self, policy: ShippedPolicy | None) -> None:
        engine, began = self._engine, self._engine.timeline.now()
        if not self._scores:  # An evaluation leaves alone the envs that have no episode to play.
            engine.require(None)
        # An evaluation's block holds only the workers' journals.
        self._memory: RolloutMemory | None = RolloutMemory(engine, 0 if self._scores else self._steps)
        objects = {key: engine.table[key] for key in engine.object_keys}
        pieces = blocks.dump(Job(engine.shares, self._agent(policy), objects, self._scores))
        if engine.is_remote:
            collect = self._memory.collect(self._steps)._replace(
                block=None, reusable=(), job=b"".join(pieces)
            )
        else:
            self._job: blocks.Block | None = blocks.Block()
            with open(self._job.file.fileno(), "wb", closefd=False) as file:
                file.writelines(pieces)
            collect = self._memory.collect(self._steps, self._job.address)
        engine.configure(collect=collect)
        engine.begin()
        engine.submit(Work(None, mode=ROLLOUT))
        self._marks = engine.marks.latest()
        engine.background = self
        engine.end()
        engine.timeline.record_send(began, engine.timeline.now())

    def wait(self) -> None:
        """See Background. A fault is kept for `finish` to raise, or logged if nobody will call that."""
        if self._results is None and not self._error:
            timeline = self._engine.timeline
            began, parts = timeline.now(), self._engine.wait_for_job()
            arrived = timeline.now()
            try:
                self._take(parts)
            except (EnvPoolError, Warning) as error:
                if isinstance(error, EnvPoolError):
                    remedies.reword(error, _REMEDIES)
                self._error = error.with_traceback(None)
                self._carried.forget()
            self._job = self._memory = None
            timeline.record_recv(began, arrived, timeline.now(), 0)
        if self._error and not (self.is_open or self._is_awaited):
            _log.warning("The batch of a stream that was closed had failed: %s", str(self._error))

    def finish(self) -> None:
        """Wait until the workers have finished, and raise whatever went wrong."""
        self._is_awaited = True
        self._engine.await_background()
        if self._error:
            # The traceback holds this object, which must not keep the error in turn.
            error, self._error, self._results = self._error, None, []
            try:
                raise error
            finally:
                del error

    def batch(self) -> TensorDict:
        """Return the transitions of a finished rollout. Call it once."""
        outputs, leaves, self._table = self._engine.part(pool_outputs), self.leaves(), Table()
        leaves = _uploaded(outputs, leaves) if outputs.link else placed(leaves, "cpu")
        mark_sequences(leaves["env_index"], *self._marks)
        return outputs.batch(leaves, leaves["env_index"].shape)

    def leaves(self) -> Leaves:
        """Return what `batch` will hold, on the CPU and with no copy. A failed rollout has nothing."""
        if not self._results:
            return {}
        table, others = self._table, LeafStore((self._engine.num_envs,))
        sent = {key for result in self._results if self._has_policy for key in result.saved[0]}
        # If only some workers' policies have changed a root's dtype or shape, `others` refuses the mixture.
        changed = {flat_key(key): column for key, column in table.items() if flat_key(key) in sent}
        for share, result in zip(self._engine.shares, self._results, strict=True):
            rows = slice(share.start, share.stop)
            if self._has_policy:
                others.write((rows,), {key: own[rows] for key, own in changed.items()} | result.saved[0])
        return own_leaves(table, (self._engine.num_envs, self._steps)) | others.columns

    def _agent(self, policy: ShippedPolicy | None) -> Agent:
        engine = self._engine
        if policy:
            return PolicyAgent(policy, engine.part(_pickled_checks), self._carried.get(self._all_rows))
        streams = {share.start: engine.random.export(share) for share in engine.shares}
        return RandomAgent(engine.part(_pickled_descriptions), streams)

    def _take(self, parts: dict[int, Collected] | Exception) -> None:
        if isinstance(parts, Exception):
            raise parts
        # The first error to arrive is the cause. Others may only follow from the stop that it led to.
        if failed := next((part for part in parts.values() if part.error), None):
            raise _caught(failed.error) or EnvPoolError("The policy failed.") from _caught(failed.cause)
        engine, results = self._engine, [unpickle(parts[worker].result) for worker in sorted(parts)]
        assert self._memory
        self._carried.forget()
        for worker, (share, result) in enumerate(zip(engine.shares, results, strict=True)):
            for key, column in result.columns.items():
                self._memory.table[key][share.start : share.stop] = column
            if self._has_policy:
                carried = placed(result.saved[1], engine.device)
                self._carried.put(self._all_rows[share.start : share.stop], carried)
                engine.timeline.add_policy_time(worker, result.policy_seconds)
            else:
                engine.random.adopt(share, result.saved)
            if self._scores and result.scores:
                self._scores.merge(result.scores, share)
        self._table, self._results = self._memory.hand_over(list(self._memory.table)), results


def stream(
    engine: Engine, start: Callable[[], Collection], loaded: Callable[[], TensorDict | None]
) -> Generator[TensorDict, None, None]:
    """Yield the batches of one collection after another, after any that is `loaded` from a state."""
    running: Collection | None = None
    refusal: Exception | None = None  # Why the next collection could not start.

    def advance() -> TensorDict:
        nonlocal running, refusal
        with engine.lock:
            if refusal:
                raise refusal
            if running is None:
                first, running = loaded(), start()
                running.is_open = True
                if first is not None:
                    return first
            engine.require_usable()
            if engine.background is not running:
                raise PoolStateError("A call was interrupted, which has ended this stream. Open a new one.")
            finished, running.is_open = running, False
            finished.finish()
            try:
                running = start()
                running.is_open = True
            except Exception as error:
                if engine.unusable:
                    raise
                refusal = error  # The envs have taken the steps of the finished batch, so that comes first.
            return finished.batch()

    try:
        while True:
            yield advance()
    finally:
        # This may run in the garbage collector, so waiting for the batch is left to the pool's next call.
        refusal = None
        if running:
            running.is_open = False


def _uploaded(outputs: Outputs, leaves: Leaves) -> Leaves:
    """Return a rollout's leaves on the pool's device, to which each observation crosses once.

    A state under "next" is copied there from the following step's root. Only the rows that differ from that
    are sent too: those at the ends of episodes and of the rollout, and those that the policy has changed.
    """
    arrays = {key: leaf for key, leaf in leaves.items() if type(leaf) is np.ndarray}
    corrections = {}
    for key in outputs.next_keys[: len(outputs.states)]:
        root, after = leaves[key], leaves[("next", *path(key))]
        is_alike = (root.dtype, root.shape) == (after.dtype, after.shape)
        if is_alike and after.size and not after.dtype.hasobject:
            differs = np.ones(after.shape[:2], np.bool_)
            differs[:, :-1] = (_words(after)[:, :-1] != _words(root)[:, 1:]).any(-1)
            corrections[key] = [*differs.nonzero(), Selection(arrays.pop(("next", *path(key)))[differs])]
    found = dict(zip(arrays, outputs.tensors(list(map(Selection, arrays.values()))), strict=True))
    for key, correction in corrections.items():
        envs, steps, values = outputs.tensors(correction)
        after = indexable(found[key]).roll(-1, 1)
        after[envs, steps] = indexable(values)
        found[("next", *path(key))] = after.view(found[key].dtype)
    return placed(leaves | found, outputs.device)


def _words(column: np.ndarray) -> np.ndarray:
    """Return the bytes of each row of a column `[N, T]` as the widest integers, which compare fastest."""
    return column.reshape(*column.shape[:2], -1).view(f"u{math.gcd(column[:1, :1].nbytes, 8)}")


def _caught(error: Caught | bytes) -> BaseException | None:
    try:
        return error.error if isinstance(error, Caught) else unpickle(error)
    except Exception:
        return None  # Its class may be missing here, or want other arguments than it was pickled with.


def _pickled_checks(engine: Engine) -> bytes:
    return pack((engine.schema, engine.checks))


def _pickled_descriptions(engine: Engine) -> dict[int, bytes]:
    """Return, by each worker's first env, the descriptions of its units."""
    owners = (engine.units.owners(np.asarray(share)) for share in engine.shares)
    return {own[0]: pack([engine.descriptions[env] for env in own]) for own in owners}
