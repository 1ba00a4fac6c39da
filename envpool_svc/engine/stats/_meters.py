"""Reads the totals that the workers keep, without a word to any of them."""

from __future__ import annotations

import os
from collections import defaultdict

import numpy as np

from envpool_svc.common import notice
from envpool_svc.engine import Engine
from envpool_svc.engine.stats._env_table import EnvTable, per_episode
from envpool_svc.engine.stats._figures import NodeStats, Phase, Spread, WorkerStats
from envpool_svc.engine.stats._stats import Stats
from envpool_svc.protocol import (
    EPISODES,
    LENGTH_SUM,
    METERS,
    RECORD,
    RECORD_DIFFERS,
    RESET_SECONDS,
    RETURN_SUM,
    STEP_SECONDS,
    STEPS,
    Table,
)


class Meters:
    """The envs' and workers' side of the stats, since the start or the last reset."""

    def __init__(self, engine: Engine) -> None:
        self._supervisor = supervisor = engine.supervisor
        self._table, self._is_batched = engine.table, engine.layout.is_batched
        self._in_process = supervisor.transport.pid(0) == os.getpid()
        self._before = np.zeros_like(self._table[METERS])
        self._early_resets = np.zeros(engine.num_envs)
        self._restarts_before = [0] * len(supervisor.shares)
        self.policy_seconds = [0.0] * len(supervisor.shares)
        self._cpu_before = [0.0] * len(supervisor.shares)
        self._usage: list[tuple[str, float, int] | None] = [None] * len(supervisor.shares)

    def start_clock(self) -> None:
        """Leave the resets so far out of the busy shares, since they came before the first step."""
        self._early_resets = self._table[METERS][:, RESET_SECONDS] - self._before[:, RESET_SECONDS]

    def stats(self, seconds: float, phases: dict[str, Phase], batch_sizes: Spread, reset: bool) -> Stats:
        """Return the stats, given the parent's side of them."""
        reading, restarts = self._table[METERS].copy(), list(self._supervisor.restarts.counts)
        usage = self._supervisor.transport.usage()
        self._usage = [new or old for new, old in zip(usage, self._usage, strict=True)]
        # Rewards may be infinite, and the caller may have made NumPy raise on that.
        with np.errstate(all="ignore"):
            totals = reading - self._before
            whole = totals.sum(0).tolist()
        workers = tuple(self._worker(worker, totals, seconds, count) for worker, count in enumerate(restarts))
        if reset:
            self._before, self._restarts_before = reading, restarts
            self._early_resets, self.policy_seconds = np.zeros(len(reading)), [0.0] * len(restarts)
            self._cpu_before = [usage[1] if usage else 0.0 for usage in self._usage]
        envs = EnvTable(totals, self._supervisor.worker_of)
        return Stats(
            steps=int(whole[STEPS]),
            seconds=seconds,
            steps_per_second=whole[STEPS] / seconds if seconds and phases["waiting"].count else 0.0,
            episodes=int(whole[EPISODES]),
            mean_return=per_episode(whole, RETURN_SUM),
            mean_length=per_episode(whole, LENGTH_SUM),
            restarts=sum(worker.restarts for worker in workers),
            memory_bytes=sum(worker.memory_bytes or 0 for worker in workers),
            phases=phases,
            batch_sizes=batch_sizes,
            envs=envs if self._is_batched else tuple(envs),
            workers=workers,
            nodes=_by_node(workers),
            in_process=self._in_process,
        )

    def _worker(self, index: int, totals: np.ndarray, seconds: float, restarts: int) -> WorkerStats:
        share = self._supervisor.shares[index]
        rows = slice(share.start, share.stop)
        stepping = float(totals[rows, STEP_SECONDS].sum())
        resetting = float((totals[rows, RESET_SECONDS] - self._early_resets[rows]).sum())
        # Work may go on past the last stepping call, and a share is never more than the whole.
        span = max(seconds, stepping + resetting + self.policy_seconds[index]) if seconds else float("inf")
        restarts -= self._restarts_before[index]
        node, cpu, memory = self._usage[index] or (None, None, None)
        # A count that has gone down is that of a new process.
        if cpu is not None and cpu >= self._cpu_before[index]:
            cpu -= self._cpu_before[index]
        steps = int(totals[rows, STEPS].sum())
        busy = (stepping + resetting) / span
        return WorkerStats(
            index,
            node,
            steps,
            busy,
            resetting / span,
            cpu,
            memory,
            restarts,
            self.policy_seconds[index] / span,
        )


def warn_if_records_differ(table: Table, stacklevel: int) -> None:
    """Warn, once, if an env's own record of an episode has differed from what the pool counted."""
    if table[RECORD][:, RECORD_DIFFERS].any():
        notice(
            "The env's own record, info['episode'], differs from the returns or lengths that evaluate() and "
            "stats() report. They count what the outermost wrapper gives, such as the clipped rewards of a "
            "single life. evaluate(..., recorded=True) reports the env's record.",
            stacklevel=stacklevel + 1,
        )


def _by_node(workers: tuple[WorkerStats, ...]) -> dict[str, NodeStats]:
    groups = defaultdict(list)
    for worker in workers:
        if worker.node is not None:
            groups[worker.node].append(worker)
    return {
        node: NodeStats(
            workers=len(own),
            steps=sum(worker.steps for worker in own),
            busy=sum(worker.busy for worker in own) / len(own),
            cpu_seconds=sum(worker.cpu_seconds or 0.0 for worker in own),
            memory_bytes=sum(worker.memory_bytes or 0 for worker in own),
        )
        for node, own in groups.items()
    }
