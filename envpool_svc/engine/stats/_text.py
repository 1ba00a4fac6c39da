"""Stats in words: the table, and the sentence that names the bottleneck."""

from __future__ import annotations

import numpy as np

from envpool_svc.common import numbered, size, table
from envpool_svc.engine.stats._figures import Figures

_MAX_ROWS = 6
# Below this much work a command, waking a worker and hearing back costs about as much as the work.
_QUICK_SECONDS = 200e-6
_STRAGGLER_RATIO = 2


def mean_step(stats: Figures) -> float:
    """Return the mean seconds of an env step."""
    return float((stats._per_env("step_seconds") * stats._per_env("steps")).sum()) / max(stats.steps, 1)


def mean_reset(stats: Figures) -> float:
    """Return the mean seconds of an env reset."""
    resets = stats._per_env("resets")
    return float((stats._per_env("reset_seconds") * resets).sum() / max(resets.sum(), 1))


def report(stats: Figures) -> str:
    """Return the whole table. Its length does not grow with the number of envs or workers."""
    sections = [_totals(stats), _phases(stats), _envs(stats), _workers(stats), _nodes(stats)]
    return "\n\n".join([*filter(None, sections), bottleneck(stats)])


def bottleneck(stats: Figures) -> str:
    """Return one sentence on the largest share of the time."""
    if not (stats.steps and stats.phases["waiting"].count):
        return "No step has been timed, so there is no bottleneck to name."
    share = {name: phase.share for name, phase in stats.phases.items()}
    busiest = max(stats.workers, key=lambda worker: worker.busy)
    caller, envs, pool = share["caller"], share["waiting"], share["dispatch"] + share["gathering"]
    if stats.in_process:
        envs = min(busiest.busy, share["dispatch"])
        pool += share["waiting"] - envs
    largest = max(caller, envs, pool, share["transfer"])
    # Explicit resets fall between steps and autoresets inside them, so no one phase shows resets.
    if busiest.resetting > max(largest, busiest.busy) / 2:
        cause = f"env resets ({busiest.resetting:.0%} of the time), at {_duration(mean_reset(stats))} each"
    elif largest == envs and (policy := max(worker.policy for worker in stats.workers)) > busiest.busy:
        cause = f"the policy in the workers ({policy:.0%} of the time)"
    elif largest == caller:
        cause = f"the policy and other code between steps ({caller:.0%} of the time)"
    elif largest == envs:
        cause = _slow_envs(stats, envs, busiest.busy)
    elif largest == pool:
        cause = f"dispatch and gathering ({pool:.0%} of the time), which more envs a call would spread"
    else:
        cause = f"transfer to the device ({largest:.0%} of the time), which smaller observations would cut"
    return f"The bottleneck is {cause}."


def _slow_envs(stats: Figures, share: float, busy: float) -> str:
    part = f"({share:.0%} of the time)"
    slowest = stats.slowest_envs(1)[0]
    usual = float(
        np.quantile(stats._per_env("step_seconds")[stats._per_env("steps") > 0], 0.5, method="lower")
    )
    is_quick = mean_step(stats) * len(stats.envs) / len(stats.workers) < _QUICK_SECONDS
    if slowest.step_seconds > max(_STRAGGLER_RATIO * usual, _QUICK_SECONDS) and busy > share / 2:
        return (
            f"waiting for envs {part}, above all env {slowest.index}, whose step takes "
            f"{_duration(slowest.step_seconds)} against a median of {_duration(usual)}"
        )
    if stats.in_process or busy > share / 2:
        return f"the envs' steps {part}, at {_duration(mean_step(stats))} each"
    if is_quick:
        return f"the round trip to the workers {part}: give such quick envs fewer workers, or num_workers=0"
    return (
        f"waiting for the last envs of each batch {part}, with no worker over {busy:.0%} busy: "
        "try a smaller min_get, or no more workers than cores"
    )


def _totals(stats: Figures) -> str:
    episodes = f"{stats.episodes:,}"
    if stats.episodes:
        episodes += f", mean return {stats.mean_return:.6g}, mean length {stats.mean_length:.6g}"
    rows = [
        ["steps", f"{stats.steps:,} in {_duration(stats.seconds)}, {stats.steps_per_second:,.0f} steps/s"],
        ["episodes", episodes],
        ["restarts", f"{stats.restarts:,}"],
    ]
    if stats.memory_bytes:
        where = "this process" if stats.in_process else "the workers"
        rows.append(["memory", f"{size(stats.memory_bytes)} in {where}"])
    if (sizes := stats.batch_sizes).count:
        spread = f"mean {sizes.mean:.1f}, p50 {sizes.p50:.0f}, p95 {sizes.p95:.0f}, max {sizes.max:.0f}"
        rows.append(["first-ready", f"{sizes.count:,} batches, rows: {spread}"])
    return table(rows)


def _phases(stats: Figures) -> str:
    labels = {"caller": "caller or policy", "transfer": "device transfer"}
    if stats.in_process:
        labels["dispatch"] = "dispatch and envs"
    rows = [
        [labels.get(name, name), f"{phase.share:.0%}", *map(_duration, (phase.p50, phase.p95, phase.p99))]
        for name, phase in stats.phases.items()
        if phase.count
    ]
    return table([["parent", "share", "p50", "p95", "p99"], *rows]) if rows else ""


def _envs(stats: Figures) -> str:
    if not stats.steps:
        return ""
    rows = [
        ["slowest envs", "step", "reset"],
        *(
            [f"env {env.index}", _duration(env.step_seconds), _duration(env.reset_seconds)]
            for env in stats.slowest_envs()
        ),
    ]
    if len(stats.envs) > 1:
        rows.append([f"mean of {len(stats.envs)}", _duration(mean_step(stats)), _duration(mean_reset(stats))])
    return table(rows)


def _workers(stats: Figures) -> str:
    workers = list(stats.workers)
    hidden, has_policy = len(workers) - _MAX_ROWS, any(worker.policy for worker in workers)
    if hidden > 1:
        workers.sort(key=lambda worker: -worker.busy)
    rows = [
        [
            "this process" if stats.in_process else numbered("worker", [worker.index]),
            f"{worker.busy:.0%}",
            *[f"{worker.policy:.0%}"] * has_policy,
            "-" if worker.cpu_seconds is None else f"{worker.cpu_seconds:.2f} s",
            "-" if worker.memory_bytes is None else size(worker.memory_bytes),
        ]
        for worker in workers
    ]
    if hidden > 1:
        rows[_MAX_ROWS // 2 : -(_MAX_ROWS // 2)] = [[f"... {hidden} more", *[""] * (3 + has_policy)]]
    return table([["workers", "busy", *["policy"] * has_policy, "CPU", "memory"], *rows])


def _nodes(stats: Figures) -> str:
    if len(stats.nodes) < 2:
        return ""
    rows = [
        [
            name,
            str(n.workers),
            f"{n.steps:,}",
            f"{n.busy:.0%}",
            f"{n.cpu_seconds:.2f} s",
            size(n.memory_bytes),
        ]
        for name, n in stats.nodes.items()
    ]
    return table([["nodes", "workers", "steps", "busy", "CPU", "memory"], *rows])


def _duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.2f} s"
    if seconds >= 0.9995e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} us" if seconds else "0 s"
