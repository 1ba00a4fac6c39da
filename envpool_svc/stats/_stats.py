"""What `AsyncEnvPool.stats` returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from envpool_svc.stats import _text


@dataclass(frozen=True)
class Spread:
    """A series of numbers. The percentiles are within 1%, and all is 0 while it is empty."""

    count: int
    total: float
    mean: float
    p50: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True)
class Phase(Spread):
    """The seconds that each call spent in one phase, and their `share` (0 to 1) of the parent's time."""

    share: float


@dataclass(frozen=True)
class EnvStats:
    """One env. The seconds are means, and 0 where there is nothing to average."""

    index: int
    worker: int
    steps: int
    step_seconds: float
    resets: int
    reset_seconds: float
    episodes: int
    mean_return: float | None
    mean_length: float | None


@dataclass(frozen=True)
class WorkerStats:
    """One worker, or with `num_workers=0` the caller's process.

    Attributes:
        busy: the share (0 to 1) of the time that it spent in its envs' steps and resets.
        resetting: the part of `busy` that went to resets.
        policy: the share of the time that it spent running a policy, which `busy` leaves out.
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
    policy: float = 0.0


@dataclass(frozen=True)
class NodeStats:
    """The workers of one machine. `busy` is their mean, and the rest are sums."""

    workers: int
    steps: int
    busy: float
    cpu_seconds: float
    memory_bytes: int


@dataclass(frozen=True, repr=False)
class Stats:
    """A snapshot of a pool's counts and times. `str()` is a table, and docs/timing.md explains it.

    Attributes:
        steps: env steps, over the whole pool.
        seconds: from the start of the first step to the end of the last.
        mean_return, mean_length: of the episodes that ended, or None if none did.
        memory_bytes: the sum over the workers.
        phases: the parent's time, as `caller`, `dispatch`, `waiting`, `gathering` and `transfer`.
        batch_sizes: the rows of each first-ready batch.
        in_process: whether the envs step in the caller's process, and so inside `dispatch`.
    """

    steps: int
    seconds: float
    steps_per_second: float
    episodes: int
    mean_return: float | None
    mean_length: float | None
    restarts: int
    memory_bytes: int
    phases: dict[str, Phase]
    batch_sizes: Spread
    envs: Sequence[EnvStats]
    workers: tuple[WorkerStats, ...]
    nodes: dict[str, NodeStats]
    in_process: bool

    @property
    def bottleneck(self) -> str:
        """One sentence that names what takes the most time."""
        return _text.bottleneck(self)

    def slowest_envs(self, count: int = 3) -> list[EnvStats]:
        """Return the envs with the longest mean step, slowest first."""
        return sorted((env for env in self.envs if env.steps), key=lambda env: -env.step_seconds)[:count]

    def to_dict(self, *, per_env: bool = False) -> dict[str, float]:
        """Return a flat dict of finite numbers, with keys such as `steps` and `time/waiting/p95`.

        A value that is unknown or not finite is left out. `per_env` adds `env/INDEX/...` for every env.
        """
        totals = {name: getattr(self, name) for name in _TOTALS}
        groups: dict[str, object] = {f"time/{name}": phase for name, phase in self.phases.items()}
        if self.batch_sizes.count:
            groups["batch_size"] = self.batch_sizes
        groups |= {f"worker/{worker.index}": worker for worker in self.workers}
        if len(self.nodes) > 1:
            groups |= {f"node/{name}": node for name, node in self.nodes.items()}
        if per_env:
            groups |= {f"env/{env.index}": env for env in self.envs}
        for prefix, group in groups.items():
            totals |= {f"{prefix}/{name}": value for name, value in vars(group).items() if name != "index"}
        totals["env/step_seconds"] = _text.mean_step(self)
        totals["env/reset_seconds"] = _text.mean_reset(self)
        for slowest in self.slowest_envs(1):
            totals |= {"env/slowest/index": slowest.index, "env/slowest/step_seconds": slowest.step_seconds}
        return {
            key: value
            for key, value in totals.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }

    def __repr__(self) -> str:
        return _text.report(self)


_TOTALS = (
    "steps",
    "seconds",
    "steps_per_second",
    "episodes",
    "mean_return",
    "mean_length",
    "restarts",
    "memory_bytes",
)
