"""What `AsyncEnvPool.stats` returns."""

from __future__ import annotations

import math

from envpool_svc.engine.stats import _text
from envpool_svc.engine.stats._figures import Figures


class Stats(Figures):
    """A pool's counts and times. `str()` is a table, and docs/timing.md explains it."""

    @property
    def bottleneck(self) -> str:
        """One sentence that names what takes the most time."""
        return _text.bottleneck(self)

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
