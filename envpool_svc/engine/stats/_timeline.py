"""Records where the parent's time goes, and reads the totals that the workers keep."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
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
    per_episode,
)
from envpool_svc.engine.stats._trace import Trace
from envpool_svc.engine.transports import Transport, Usage
from envpool_svc.protocol import (
    EPISODES,
    LENGTH_SUM,
    METERS,
    RESET_SECONDS,
    RETURN_SUM,
    STEP_SECONDS,
    STEPS,
    Layout,
    Table,
)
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
        self, transport: Transport, layout: Layout, table: Table, restarts: list[int], device: Any, sync: bool
    ) -> None:
        self.now: Callable[[], float] = _synchronised_clock(device) if sync else perf_counter
        self._meters = Meters(transport, table, restarts, layout.is_batched)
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
            return self._meters.stats(phases.seconds, phases.summary(), phases.batch_sizes(), reset)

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
        self._durations = {name: Histogram() for name in PHASES}
        self._batch_sizes = Histogram()
        self._bounds: tuple[float, float] | None = None

    @property
    def seconds(self) -> float:
        return self._bounds[1] - self._bounds[0] if self._bounds else 0.0

    def add(self, calls: np.ndarray, transfers: np.ndarray) -> None:
        """Take in one or more calls, and the start and end of each transfer up to the last one's end."""
        kinds, is_first = calls[:, 0], self._bounds is None
        first, last = self._bounds or (float(calls[0, 1]),) * 2
        self._bounds = (first, float(calls[-1, -1]))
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
        self._batch_sizes.extend(kinds[kinds > 0])

    def summary(self) -> dict[str, Phase]:
        """Return each phase, by name."""
        spreads = {name: durations.to_dict() for name, durations in self._durations.items()}
        whole = sum(spread["total"] for spread in spreads.values()) or 1.0
        return {name: Phase(**spread, share=spread["total"] / whole) for name, spread in spreads.items()}

    def batch_sizes(self) -> Spread:
        """Return the sizes of the first-ready batches."""
        sizes = self._batch_sizes.to_dict()
        return Spread(**sizes | {name: round(sizes[name]) for name in ("p50", "p95", "p99")})


class Meters:
    """Reads the totals that the workers keep in shared memory, since the start or the last reset."""

    def __init__(self, transport: Transport, table: Table, restarts: list[int], is_batched: bool) -> None:
        self._transport, self._table, self._restarts, self._is_batched = (
            transport,
            table,
            restarts,
            is_batched,
        )
        self._in_process = transport.processes[0].pid == os.getpid()
        self._usage: list[Usage | None] = [None] * len(restarts)
        self._count_from(np.zeros_like(table[METERS]), list(restarts), self._cpu_waits())

    def _count_from(self, meters: np.ndarray, restarts: list[int], waits: dict[int | None, float]) -> None:
        self._before, self._restarts_before, self._cpu_waits_before = meters, restarts, waits
        self._early_resets, self.policy_seconds = np.zeros(len(meters)), [0.0] * len(restarts)
        self._cpu_before = [usage[1] if usage else 0.0 for usage in self._usage]

    def start_clock(self) -> None:
        """Leave the resets so far out of the busy shares, since they came before the first step."""
        self._early_resets = self._table[METERS][:, RESET_SECONDS] - self._before[:, RESET_SECONDS]

    def stats(self, seconds: float, phases: dict[str, Phase], batch_sizes: Spread, reset: bool) -> Stats:
        """Return the stats, given the parent's side of them."""
        reading, restarts = self._table[METERS].copy(), list(self._restarts)
        usage = self._transport.usage()
        self._usage = [new or old for new, old in zip(usage, self._usage, strict=True)]
        # Rewards may be infinite, and the caller may have made NumPy raise on that.
        with np.errstate(all="ignore"):
            totals = reading - self._before
            whole = totals.sum(0).tolist()
        waits = self._cpu_waits()
        workers = tuple(self._worker(at, totals, seconds, count, waits) for at, count in enumerate(restarts))
        if reset:
            self._count_from(reading, restarts, waits)
        envs = EnvTable(totals, self._transport.worker_of)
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

    def _worker(
        self, index: int, totals: np.ndarray, seconds: float, restarts: int, waits: dict[int | None, float]
    ) -> WorkerStats:
        share = self._transport.shares[index]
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
        pid, starved = self._transport.processes[index].pid, None
        if pid in waits and node == socket.gethostname() and not self._in_process:
            starved = min((waits[pid] - self._cpu_waits_before.get(pid, 0)) / span, 1.0)
        steps, policy = int(totals[rows, STEPS].sum()), self.policy_seconds[index] / span
        busy = (stepping + resetting) / span
        return WorkerStats(index, node, steps, busy, resetting / span, cpu, memory, restarts, policy, starved)

    def _cpu_waits(self) -> dict[int | None, float]:
        """Return the seconds that each worker has been ready to run without a CPU, by its process id."""
        waits = {}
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
