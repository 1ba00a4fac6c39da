"""What `AsyncEnvPool.stats` returns: the figures, their table, and the sentence on the bottleneck."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from envpool_svc.common import size, table
from envpool_svc.protocol import Meter

# Each phase of the parent's time, with what the table calls it.
PHASES = {
    "caller": "policy and other code",
    "dispatch": "sending actions",
    "waiting": "waiting for the envs",
    "gathering": "copying results",
    "transfer": "copying to the device",
}
_TOTALS = ("steps", "seconds", "steps_per_second", "episodes", "mean_return", "mean_length", "restarts")
_MAX_WORKERS_SHOWN = 6
# Waking a worker and hearing back from it takes about this long, so shorter times are not worth naming.
_QUICK_SECONDS = 200e-6
# An env stands out if its step takes this many times as long as the median env's.
_SLOW_RATIO = 2
# A worker is short of CPU if it waits for one during this share of the time, apart from the parent's turns.
_SHORT_OF_CPU = 0.25
_WORTHWHILE_GAIN = 1.15


@dataclass(frozen=True)
class Spread:
    """The `count`, `total`, `mean`, `p50`, `p95`, `p99` and `max` of a series of numbers.

    The percentiles are within 1%, and all are 0 while the series is empty.
    """

    count: int
    total: float
    mean: float
    p50: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True)
class Phase(Spread):
    """A Spread of the seconds that calls spent in one phase, with its `share` (0 to 1) of all the time."""

    share: float


@dataclass(frozen=True)
class EnvStats:
    """One env's `index` and `worker`, and its counts of `steps`, `resets` and `episodes`.

    `step_seconds` and `reset_seconds` are means, and so are its episodes' `mean_return` and `mean_length`.
    """

    index: int
    worker: int
    steps: int
    step_seconds: float
    resets: int
    reset_seconds: float
    episodes: int
    mean_return: float | None
    mean_length: float | None


class EnvTable(Sequence[EnvStats]):
    """Makes an env's stats from its meters when they are asked for, since a batched pool has very many."""

    def __init__(self, meters: np.ndarray, worker_of: Sequence[int]) -> None:
        self._meters, self._worker_of = meters, worker_of

    def __len__(self) -> int:
        return len(self._meters)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(index := range(len(self))[at], range):
            return tuple(self[each] for each in index)
        return EnvStats(index, self._worker_of[index], **averages(self._meters[index]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def _by_step_time(self) -> np.ndarray:
        """Return the envs that have stepped, the slowest first."""
        (stepped,) = self._meters[:, Meter.STEPS].nonzero()
        seconds = self._meters[stepped, Meter.STEP_SECONDS] / self._meters[stepped, Meter.STEPS]
        return stepped[(-seconds).argsort(kind="stable")]


def averages(meters: np.ndarray) -> dict[str, Any]:
    """Return the counts and means of EnvStats, from the meters of one env or from their sum."""
    totals = meters.tolist()
    steps, resets, episodes = (int(totals[at]) for at in (Meter.STEPS, Meter.RESETS, Meter.EPISODES))
    return {
        "steps": steps,
        "step_seconds": totals[Meter.STEP_SECONDS] / max(steps, 1),
        "resets": resets,
        "reset_seconds": totals[Meter.RESET_SECONDS] / max(resets, 1),
        "episodes": episodes,
        "mean_return": totals[Meter.RETURN_SUM] / episodes if episodes else None,
        "mean_length": totals[Meter.LENGTH_SUM] / episodes if episodes else None,
    }


@dataclass(frozen=True)
class WorkerStats:
    """One worker, or with `num_workers=0` the caller's process.

    Attributes:
        index, steps, restarts: its number, and its counts of env steps and of restarts.
        busy: the share (0 to 1) of the time that it spent in its envs' steps and resets.
        resetting: the part of `busy` that went to resets.
        policy: the share of the time that it spent running a policy, which `busy` leaves out.
        waiting_for_cpu: the share of the time that it was ready to run and had no CPU. It is known only
            for workers on this machine, under Linux.
        cpu_seconds: the CPU time of its current process, since that started or the stats were reset.
        memory_bytes: its proportional set size, so pages that workers share count once in a sum.

    Once the process has ended, `node`, `cpu_seconds` and `memory_bytes` are as last read, or None.
    """

    index: int
    node: str | None
    steps: int
    busy: float
    resetting: float
    cpu_seconds: float | None
    memory_bytes: int | None
    restarts: int
    policy: float
    waiting_for_cpu: float | None


@dataclass(frozen=True)
class NodeStats:
    """One machine's `workers`: their mean `busy`, and summed `steps`, `cpu_seconds` and `memory_bytes`."""

    workers: int
    steps: int
    busy: float
    cpu_seconds: float
    memory_bytes: int


@dataclass(frozen=True, repr=False)
class Stats:
    """A snapshot of a pool's counts and times. `str()` is a table that ends with the bottleneck.

    Attributes:
        steps, steps_per_second, resets, episodes, restarts: over the whole pool.
        step_seconds, reset_seconds: the mean time of one env's step, and of its reset.
        seconds: from the start of the first step to the end of the last.
        mean_return, mean_length: of the episodes that ended, or None if none did.
        memory_bytes: the sum over the workers.
        parent_cpu_seconds: the CPU time of the caller's process, since the first step.
        phases: the parent's time, as `caller`, `dispatch`, `waiting`, `gathering` and `transfer`.
        batch_sizes: the rows of each first-ready batch.
        envs, workers, nodes: the figures of each env, of each worker, and of each machine by its name.
        in_process: whether the envs step in the caller's process, and so inside `dispatch`.
    """

    steps: int
    seconds: float
    steps_per_second: float
    step_seconds: float
    resets: int
    reset_seconds: float
    episodes: int
    mean_return: float | None
    mean_length: float | None
    restarts: int
    memory_bytes: int
    parent_cpu_seconds: float
    phases: dict[str, Phase]
    batch_sizes: Spread
    envs: EnvTable
    workers: tuple[WorkerStats, ...]
    nodes: dict[str, NodeStats]
    in_process: bool

    @property
    def bottleneck(self) -> str:
        """One sentence that names what takes the most time, and what would help."""
        if not (self.steps and self.phases["waiting"].count):
            return "No step has been timed, so there is no bottleneck to name."
        return f"The bottleneck is {_largest_share(self)}{_advice_on_groups(self)}."

    def slowest_envs(self, count: int = 3) -> list[EnvStats]:
        """Return the `count` envs with the longest mean step, slowest first."""
        return [self.envs[index] for index in self.envs._by_step_time()[:count].tolist()]

    def to_dict(self, *, per_env: bool = False) -> dict[str, float]:
        """Return a flat dict of finite numbers, with keys such as `steps` and `time/waiting/p95`.

        A value that is unknown or not finite is left out. `per_env` adds `env/INDEX/...` for every env.
        """
        flat = {name: getattr(self, name) for name in (*_TOTALS, "memory_bytes")}
        groups: dict[str, object] = {f"time/{name}": phase for name, phase in self.phases.items()}
        if self.batch_sizes.count:
            groups["batch_size"] = self.batch_sizes
        groups |= {f"worker/{worker.index}": worker for worker in self.workers}
        if len(self.nodes) > 1:
            groups |= {f"node/{name}": node for name, node in self.nodes.items()}
        if per_env:
            groups |= {f"env/{env.index}": env for env in self.envs}
        for prefix, group in groups.items():
            flat |= {f"{prefix}/{name}": value for name, value in vars(group).items() if name != "index"}
        flat |= {"env/step_seconds": self.step_seconds, "env/reset_seconds": self.reset_seconds}
        for slowest in self.slowest_envs(1):
            flat |= {"env/slowest/index": slowest.index, "env/slowest/step_seconds": slowest.step_seconds}
        numbers = {key: value for key, value in flat.items() if isinstance(value, int | float)}
        return {key: value for key, value in numbers.items() if math.isfinite(value)}

    def __repr__(self) -> str:
        sections = [_totals(self), _phases(self), _workers(self), _nodes(self), self.bottleneck]
        return "\n\n".join(filter(None, sections))


def _largest_share(stats: Stats) -> str:
    share = {name: phase.share for name, phase in stats.phases.items()}
    busiest = max(stats.workers, key=lambda worker: worker.busy)
    caller, envs, pool = share["caller"], share["waiting"], share["dispatch"] + share["gathering"]
    if stats.in_process:
        envs = min(busiest.busy, share["dispatch"])
        pool += share["waiting"] - envs
    largest = max(caller, envs, pool, share["transfer"])
    part = f"({largest:.0%} of the time)"
    starved = max(worker.waiting_for_cpu or 0 for worker in stats.workers)
    # Any phase looks slow when its process loses the CPU, so this cause is ruled out first. A worker that
    # polls for its next step gives way to the parent, and that wait holds nothing up.
    if starved - stats.parent_cpu_seconds / stats.seconds > _SHORT_OF_CPU:
        return (
            f"the machine: the workers were short of CPU, and waited for one up to {starved:.0%} of the "
            "time. Stop other programs, or use no more workers than there are free cores"
        )
    # Explicit resets fall between steps and autoresets inside them, so no one phase shows resets.
    if busiest.resetting > max(largest, busiest.busy) / 2:
        return f"env resets ({busiest.resetting:.0%} of the time), at {_duration(stats.reset_seconds)} each"
    if largest == envs and (policy := max(worker.policy for worker in stats.workers)) > busiest.busy:
        return f"the policy in the workers ({policy:.0%} of the time)"
    if largest == caller:
        return f"the policy and other code between steps {part}"
    if largest == envs:
        return _cause_of_waiting(stats, part, stats.in_process or busiest.busy > envs / 2)
    if largest == pool:
        return f"sending actions and copying results {part}, which costs less per env with more envs"
    return f"transfer to the device {part}, which smaller observations would cut"


def _cause_of_waiting(stats: Stats, part: str, are_workers_busy: bool) -> str:
    if are_workers_busy and (slow := _slow_envs(stats)):
        return (
            f"waiting for envs {part}, above all env {slow[0].index}, whose step takes "
            f"{_duration(slow[0].step_seconds)} against a median of {_duration(_median_step(stats))}"
        )
    if are_workers_busy:
        return f"the envs' steps {part}, at {_duration(stats.step_seconds)} each"
    if stats.step_seconds * len(stats.envs) / len(stats.workers) < _QUICK_SECONDS:
        return (
            f"the round trip to the workers {part}: give each worker more such quick envs, or num_workers=0"
        )
    return f"waiting for the last envs of each step {part} while workers are idle: try a small min_get"


def _advice_on_groups(stats: Stats) -> str:
    """Return a clause that names `groups` if the envs could have stepped while the policy ran."""
    caller, waiting = stats.phases["caller"], stats.phases["waiting"]
    is_lockstep = round(stats.steps / waiting.count / len(stats.envs), 1) == 1 and not stats.batch_sizes.count
    if stats.in_process or not is_lockstep or len(stats.envs) < 2 or caller.p50 < _QUICK_SECONDS:
        return ""
    # Medians leave out a learner's updates. A policy on a GPU takes as long for half of the envs as for all.
    parent = caller.p50 + stats.phases["dispatch"].p50 + stats.phases["gathering"].p50
    if parent + waiting.p50 < _WORTHWHILE_GAIN * max(2 * parent, waiting.p50):
        return ""
    return ". If the policy has a GPU or a core of its own, rollout(..., groups=2) steps envs while it runs"


def _median_step(stats: Stats) -> float:
    slowest_first = stats.envs._by_step_time()
    return stats.envs[slowest_first[len(slowest_first) // 2]].step_seconds


def _slow_envs(stats: Stats) -> list[EnvStats]:
    """Return the slowest envs that stand out, by more than their worker's waits for a CPU can explain."""
    median = _median_step(stats)
    return [
        env
        for env in stats.slowest_envs()
        if env.step_seconds > max(_SLOW_RATIO * median, _QUICK_SECONDS)
        and (env.step_seconds - median) * env.steps
        > (stats.workers[env.worker].waiting_for_cpu or 0) * stats.seconds
    ]


def _totals(stats: Stats) -> str:
    episodes = f"{stats.episodes:,} finished"
    if stats.episodes:
        episodes += f", mean return {stats.mean_return:.6g}, mean length {stats.mean_length:.6g}"
    rows = [
        ["steps", f"{stats.steps:,} in {_duration(stats.seconds)}, {stats.steps_per_second:,.0f} steps/s"],
        ["episodes", episodes],
    ]
    if stats.steps:
        timed: dict[str, Any] = {
            "an env takes": stats,
            **{f"slow env {e.index}": e for e in _slow_envs(stats)},
        }
        for name, own in timed.items():
            rows.append(
                [name, f"{_duration(own.step_seconds)} a step, {_duration(own.reset_seconds)} a reset"]
            )
    if stats.restarts:
        rows.append(["restarts", f"{stats.restarts:,}"])
    if stats.memory_bytes:
        where = "this process" if stats.in_process else "the workers"
        rows.append(["memory", f"{size(stats.memory_bytes)} in {where}"])
    if (sizes := stats.batch_sizes).count:
        spread = f"mean {sizes.mean:.1f}, median {sizes.p50:.0f}, p95 {sizes.p95:.0f}, max {sizes.max:.0f}"
        rows.append(["ready envs", f"{sizes.count:,} batches, envs in each: {spread}"])
    return table(rows)


def _phases(stats: Stats) -> str:
    labels = PHASES | ({"dispatch": "sending actions and stepping envs"} if stats.in_process else {})
    rows = [
        [labels[name], f"{phase.share:.0%}", *map(_duration, (phase.p50, phase.p95, phase.p99))]
        for name, phase in stats.phases.items()
        if phase.count
    ]
    return table([["time in the main process", "share", "median", "p95", "p99"], *rows]) if rows else ""


def _workers(stats: Stats) -> str:
    """Return the table of workers. Of many, it shows the busiest and the idlest."""
    workers, half = list(stats.workers), _MAX_WORKERS_SHOWN // 2
    shares = {"time in envs": "busy"}
    for heading, name in (("in the policy", "policy"), ("waiting for a CPU", "waiting_for_cpu")):
        if any(getattr(worker, name) for worker in workers):
            shares[heading] = name
    if (hidden := len(workers) - _MAX_WORKERS_SHOWN) > 1:
        workers.sort(key=lambda worker: -worker.busy)
    rows = [
        [
            "this process" if stats.in_process else f"worker {worker.index}",
            *(f"{getattr(worker, name) or 0:.0%}" for name in shares.values()),
            "-" if worker.cpu_seconds is None else f"{worker.cpu_seconds:.2f} s",
            "-" if worker.memory_bytes is None else size(worker.memory_bytes),
        ]
        for worker in workers
    ]
    if hidden > 1:
        rows[half:-half] = [[f"... {hidden} more", *[""] * (len(shares) + 2)]]
    return table([["", *shares, "CPU time", "memory"], *rows])


def _nodes(stats: Stats) -> str:
    rows = [["machine", "workers", "steps", "time in envs", "CPU time", "memory"]]
    for name, node in stats.nodes.items():
        counts = [str(node.workers), f"{node.steps:,}", f"{node.busy:.0%}"]
        rows.append([name, *counts, f"{node.cpu_seconds:.2f} s", size(node.memory_bytes)])
    return table(rows) if len(stats.nodes) > 1 else ""


def _duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.2f} s"
    if seconds >= 0.9995e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} us" if seconds else "0 s"
