"""Records where the parent's time goes, and reads the totals that the workers keep."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, TypeVar, cast

import numpy as np

from envpool_svc.common import Histogram, wait_for_device
from envpool_svc.engine.stats._stats import (
    PHASES,
    EnvTable,
    NodeStats,
    Phase,
    Spread,
    Stats,
    WorkerStats,
    averages,
)
from envpool_svc.engine.stats._trace import Trace
from envpool_svc.engine.transports import Transport, Usage
from envpool_svc.protocol import METERS, Meter, Table
from envpool_svc.protocol.messages import Span

_Transfer = TypeVar("_Transfer", bound=Callable[..., object])

# A call is a row of five numbers: its kind, then when it began, had sent, had its results, and ended.
# The kind is one of these two, or else the number of rows in a first-ready batch.
LOCKSTEP, SEND = -1.0, -2.0
CALL_WIDTH = 5

_MAX_CALLS = 2048
_MAX_TRANSFERS = 8 * _MAX_CALLS


class Timeline:
    """Takes the time stamps of each stepping call, and works on them later, in bulk.

    Stamps come from `now`, and calls are recorded in order, under the engine's lock. `stats` needs
    no such lock.

    Args:
        restarts: the supervisor's running count for each worker.
    """

    def __init__(
        self, transport: Transport, table: Table, restarts: list[int], device: Any, sync: bool
    ) -> None:
        self.now: Callable[[], float] = _synchronised_clock(device) if sync else perf_counter
        self._meters = Meters(transport, table, restarts)
        self._phases = Phases()
        self._calls: list[float] = []  # Flat, with CALL_WIDTH numbers a call.
        self._transfers: deque[tuple[float, float]] = deque(maxlen=_MAX_TRANSFERS)
        self._fold_at = 1  # The first call is folded at once, since it starts the clock.
        self.trace: Trace | None = None
        # Re-entrant, since a signal handler may ask for stats.
        self._lock = threading.RLock()

    def record(self, began: float, sent: float, arrived: float, ended: float, kind: float = LOCKSTEP) -> None:
        """Record a lockstep call: dispatch, then waiting, then gathering."""
        calls = self._calls
        calls += (kind, began, sent, arrived, ended)
        if len(calls) >= self._fold_at:
            self._fold()

    def record_send(self, began: float, sent: float) -> None:
        """Record a dispatch."""
        self.record(began, sent, sent, sent, SEND)

    def record_recv(self, began: float, arrived: float, ended: float, rows: int) -> None:
        """Record a first-ready batch of `rows`, or with 0 a wait that brought none."""
        self.record(began, began, arrived, ended, rows)

    def add_policy_time(self, worker: int, seconds: float) -> None:
        """Record how long a worker has run the policy in a rollout."""
        self._meters.policy_seconds[worker] += seconds

    def timed_transfer(self, transfer: _Transfer) -> _Transfer:
        """Return `transfer`, with its time counted as device transfer."""
        now, transfers = self.now, self._transfers

        def timed(*args: Any) -> object:
            began = now()
            result = transfer(*args)
            transfers.append((began, now()))
            return result

        return cast("_Transfer", timed)

    def stats(self, reset: bool = False) -> Stats:
        """Return the stats so far, and with `reset` start afresh. It works in any state of the pool."""
        with self._lock:
            self._fold()
            phases = self._phases
            if reset:
                self._phases, self._fold_at = Phases(), 1
            return self._meters.stats(phases, reset)

    def set_trace(self, trace: Trace | None) -> None:
        """Give all later calls and spans to `trace`."""
        self._fold()
        self.trace = trace

    def add_span(self, worker: int, span: Span) -> None:
        """Record what a worker reports while the pool is being traced."""
        if self.trace:
            self.trace.add_span(worker, span)

    def _fold(self) -> None:
        with self._lock:
            # Another thread may append meanwhile, so only what was read is removed.
            if not (stamps := self._calls[:]):
                return
            del self._calls[: len(stamps)]
            if self._fold_at == 1:
                self._fold_at = _MAX_CALLS * CALL_WIDTH
                self._meters.start_clock()
            calls = np.array(stamps, np.float64).reshape(-1, CALL_WIDTH)
            ended, pending, transfers = float(calls[-1, -1]), self._transfers, []
            while pending and pending[0][1] <= ended:
                transfers.append(pending.popleft())
            self._phases.add(calls, np.array(transfers).reshape(-1, 2))
            if self.trace:
                self.trace.add_calls(calls.tolist(), transfers)


def _synchronised_clock(device: Any) -> Callable[[], float]:
    # The policy of a pool on the CPU may still run on the current CUDA device.
    awaited = None if str(device) == "cpu" else device

    def now() -> float:
        wait_for_device(awaited)
        return perf_counter()

    return now


class Phases:
    """The durations of each phase. Together they cover the time from the first call to the last."""

    def __init__(self) -> None:
        self.seconds, self.batch_sizes = 0.0, Histogram()
        self._durations = {name: Histogram() for name in PHASES}
        self._last_end: float | None = None

    def add(self, calls: np.ndarray, transfers: np.ndarray) -> None:
        """Take in one or more calls, and the start and end of each transfer up to the last one's end."""
        kinds, is_first = calls[:, 0], self._last_end is None
        last, self._last_end = self._last_end or float(calls[0, 1]), float(calls[-1, -1])
        self.seconds += self._last_end - last
        edges = np.concatenate(([last], calls[:, 1:].ravel()))
        lengths = np.diff(edges)
        if len(transfers := transfers[transfers[:, 0] >= last]):
            # A transfer lies inside some other phase, which is not charged for it.
            moving = transfers[:, 1] - transfers[:, 0]
            inside = np.searchsorted(edges, transfers.mean(1)) - 1
            np.subtract.at(lengths, inside, moving)
            self._durations["transfer"].extend(moving)
        caller, dispatch, waiting, gathering = lengths.clip(0).reshape(-1, 4).T
        receives = kinds != SEND
        self._durations["caller"].extend(caller[is_first:])
        self._durations["dispatch"].extend(dispatch[kinds < 0])
        self._durations["waiting"].extend(waiting[receives])
        self._durations["gathering"].extend(gathering[receives])
        self.batch_sizes.extend(kinds[kinds > 0])

    def summary(self) -> dict[str, Phase]:
        """Return each phase, by name."""
        spreads = {name: durations.to_dict() for name, durations in self._durations.items()}
        whole = sum(spread["total"] for spread in spreads.values()) or 1.0
        return {name: Phase(**spread, share=spread["total"] / whole) for name, spread in spreads.items()}


class Meters:
    """Reads the totals that the workers and the system keep, since the start or the last reset."""

    def __init__(self, transport: Transport, table: Table, restarts: list[int]) -> None:
        self._transport, self._table, self._restarts = transport, table, restarts
        self._in_process = transport.processes[0].pid == os.getpid()
        self._usage: list[Usage | None] = [None] * len(restarts)
        self._count_from(np.zeros_like(table[METERS]))

    def _count_from(self, meters: np.ndarray) -> None:
        self._before, self._restarts_before = meters, list(self._restarts)
        self._cpu_before = [usage.cpu_seconds if usage else 0.0 for usage in self._usage]
        self._cpu_waits_before, self.policy_seconds = self._cpu_waits(), [0.0] * len(self._restarts)
        self.start_clock()

    def start_clock(self) -> None:
        """Leave out of the shares of time what came before the first step, such as the first reset."""
        self._early_resets = (
            self._table[METERS][:, Meter.RESET_SECONDS] - self._before[:, Meter.RESET_SECONDS]
        )
        self._parent_cpu_before = process_time()

    def stats(self, phases: Phases, reset: bool) -> Stats:
        """Return the stats, given the parent's side of them."""
        reading, seconds, summary = self._table[METERS].copy(), phases.seconds, phases.summary()
        parent_cpu_seconds, waits = process_time() - self._parent_cpu_before, self._cpu_waits()
        self._usage = [new or old for new, old in zip(self._transport.usage(), self._usage, strict=True)]
        # Rewards may be infinite, and the caller may have made NumPy raise on that.
        with np.errstate(all="ignore"):
            totals = reading - self._before
            envs, whole = EnvTable(totals, self._transport.worker_of), averages(totals.sum(0))
        workers = tuple(self._worker(index, totals, seconds, waits) for index in range(len(self._usage)))
        if reset:
            self._count_from(reading)
        return Stats(
            **whole,
            seconds=seconds,
            steps_per_second=whole["steps"] / seconds if seconds and summary["waiting"].count else 0.0,
            restarts=sum(worker.restarts for worker in workers),
            memory_bytes=sum(worker.memory_bytes or 0 for worker in workers),
            parent_cpu_seconds=parent_cpu_seconds,
            phases=summary,
            batch_sizes=Spread(**phases.batch_sizes.to_dict()),
            envs=envs,
            workers=workers,
            nodes=_by_node(workers),
            in_process=self._in_process,
        )

    def _worker(self, index: int, totals: np.ndarray, seconds: float, waits: dict[Any, float]) -> WorkerStats:
        rows, pid = self._transport.shares[index], self._transport.processes[index].pid
        stepping, policy = float(totals[rows, Meter.STEP_SECONDS].sum()), self.policy_seconds[index]
        resetting = float((totals[rows, Meter.RESET_SECONDS] - self._early_resets[rows]).sum())
        # Work may go on past the last stepping call, and a share is never more than the whole.
        span = max(seconds, stepping + resetting + policy) if seconds else math.inf
        restarts = self._restarts[index] - self._restarts_before[index]
        node, cpu, memory = self._usage[index] or (None, None, None)
        # A count that has gone down is that of a new process.
        if cpu is not None and cpu >= self._cpu_before[index]:
            cpu -= self._cpu_before[index]
        starved = min((waits[pid] - self._cpu_waits_before.get(pid, 0)) / span, 1.0) if pid in waits else None
        steps, busy = int(totals[rows, Meter.STEPS].sum()), (stepping + resetting) / span
        return WorkerStats(
            index, node, steps, busy, resetting / span, cpu, memory, restarts, policy / span, starved
        )

    def _cpu_waits(self) -> dict[Any, float]:
        """Return the seconds that each worker on this machine has been ready to run without a CPU, by pid."""
        waits = {}
        if not (self._in_process or self._transport.is_remote):
            for pid in [process.pid for process in self._transport.processes]:
                with contextlib.suppress(OSError):
                    waits[pid] = int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
        return waits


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
