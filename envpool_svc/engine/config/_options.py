"""Checks a pool's settings, before any process starts."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from envpool_svc.common import require_choice, require_count
from envpool_svc.process.launch import STILL_SECONDS, CloseLimits
from envpool_svc.specs import Composite, Unbounded

_LONGEST_CLOSE_SECONDS = 600.0


@dataclass(frozen=True)
class Options:
    """The settings of `AsyncEnvPool` that concern the engine."""

    info: Composite
    validate: str
    start_timeout: float | None
    step_timeout: float | None
    max_restarts: int
    start_method: str
    threads_per_worker: int | None
    worker_output: str
    close_timeout: float | Literal["auto"] | None = "auto"
    record_crashes: Any = False
    cluster: str | None = None
    cluster_resources: Mapping[str, float] | None = None
    concurrent: bool = False
    batched: bool = False

    def __post_init__(self) -> None:
        if self.batched and (self.concurrent or self.record_crashes):
            raise ValueError(
                f"{'concurrent' if self.concurrent else 'record_crashes'} works on single envs, so it does "
                "not go with batched=True. Leave it out, or make the pool from single envs."
            )
        require_choice("validate", self.validate, ("shape", "full"))
        require_choice("start_method", self.start_method, ("forkserver", "spawn"))
        require_choice("worker_output", self.worker_output, ("once", "inherit"))
        require_choice("cluster", self.cluster, (None, "ray"))
        require_choice("concurrent", self.concurrent, (False, True))
        require_count("max_restarts", self.max_restarts, least=0)
        if self.threads_per_worker is not None:
            require_count("threads_per_worker", self.threads_per_worker)
        for name in ("start_timeout", "step_timeout", *["close_timeout"] * (self.close_timeout != "auto")):
            seconds = getattr(self, name)
            if seconds is not None and not (
                isinstance(seconds, numbers.Real) and 0 < float(seconds) <= math.inf
            ):
                raise ValueError(f"{name} must be a positive number of seconds or None, not {seconds!r}")

    @property
    def close_seconds(self) -> float:
        """The time for an env's `close` that neither computes nor writes."""
        if self.close_timeout == "auto":
            return max(STILL_SECONDS, self.step_timeout or 0)
        return float(self.close_timeout or math.inf)

    @property
    def close_limits(self) -> CloseLimits:
        """The times for each env's `close`, and then for the worker's exit."""
        longest = _LONGEST_CLOSE_SECONDS if self.close_timeout == "auto" else 0
        return CloseLimits(self.close_seconds, max(self.close_seconds, longest))


def default_start_method() -> str:
    """Return `forkserver` where forking is safe, and `spawn` elsewhere."""
    return "forkserver" if sys.platform == "linux" else "spawn"


def info_spec(info_keys: Iterable[str] | Mapping[str, Any]) -> Composite:
    """Return the specs that `info_keys` declares. A bare name is a float64 scalar."""
    if not isinstance(info_keys, Mapping):
        names = [info_keys] if isinstance(info_keys, str) else info_keys
        info_keys = dict.fromkeys(names, Unbounded((), np.float64))
    for name in info_keys:
        if not isinstance(name, str):
            raise TypeError(f"info_keys takes names as strings, not {name!r}")
    return Composite(dict(info_keys))
