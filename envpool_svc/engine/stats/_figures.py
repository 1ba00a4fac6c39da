"""The figures of a pool's stats, as plain records."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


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
class Figures:
    """A snapshot of a pool's counts and times.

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

    def slowest_envs(self, count: int = 3) -> list[EnvStats]:
        """Return the envs with the longest mean step, slowest first."""
        stepped = self._per_env("steps").nonzero()[0]
        order = (-self._per_env("step_seconds")[stepped]).argsort(kind="stable")
        return [self.envs[index] for index in stepped[order][:count].tolist()]

    def _per_env(self, name: str) -> np.ndarray:
        """Return one figure of all envs. A batched pool's `envs` has them as columns."""
        column = getattr(self.envs, "column", None)
        return column(name) if column else np.array([getattr(env, name) for env in self.envs], np.float64)
