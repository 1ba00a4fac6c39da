"""`envpool-run tune`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil

from envpool_svc.cli._opening import describe, open_pool
from envpool_svc.cli._outcome import Outcome
from envpool_svc.cli._progress import progress
from envpool_svc.cli._search import Search, Setting, Trial
from envpool_svc.cli._sources import Source
from envpool_svc.cli._warnings import Warnings
from envpool_svc.common import size, table
from envpool_svc.errors import LimitError
from envpool_svc.exchange.machine import available_memory, usable_cpus

_DEFAULT_MAX_WORKERS = 64
_TRIALS_A_BUDGET = 30
_WARM_UP_SHARE = 0.2
# The learner needs memory too, and envs grow as they run.
_MEMORY_SHARE = 0.5
_LEFT_OUT = {
    "time": "The time ran out with settings untried. --seconds gives more.",
    "memory": "Larger pools were left out, since they would take over half of the free memory.",
    "limit": "Larger pools were refused, for lack of memory or file descriptors.",
}


def tune(options: argparse.Namespace, outcome: Outcome, warnings: Warnings) -> None:
    """Time pool settings until the budget is spent, and report them with the one to use."""
    cpus = usable_cpus()
    most = max(_DEFAULT_MAX_WORKERS, cpus) if options.max_workers is None else options.max_workers
    search = Search(cpus, most, options.max_envs, options.num_envs)
    with progress("Loading torch") as update:
        from envpool_svc.cli._driving import load_policy

        policy = load_policy(options.policy, seed=0)
        began, window = perf_counter(), options.seconds / _TRIALS_A_BUDGET
        while setting := search.next(
            began + options.seconds - window - perf_counter(), int(available_memory() * _MEMORY_SHARE)
        ):
            best = f"best {search.best().steps_per_second:,.0f}/s" if search.trials else ""
            fraction = (perf_counter() - began) / options.seconds
            update(describe(setting.num_envs, setting.num_workers), fraction, best)
            try:
                search.trials.append(_try(options, setting, policy, window, warnings))
            except LimitError:
                if not search.trials:
                    raise
                search.skipped[setting] = "limit"
            _sum_up(options, search, outcome)
        _sum_up(options, search, outcome)


def _try(
    options: argparse.Namespace, setting: Setting, policy: Any, window: float, warnings: Warnings
) -> Trial:
    from envpool_svc.cli._driving import drive

    # In this process, the envs' memory is what comes on top of torch's.
    baseline = 0 if setting.num_workers else psutil.Process().memory_info().rss
    began = perf_counter()
    layout = {"num_workers": setting.num_workers, "num_envs": setting.num_envs}
    timeout = options.step_timeout if setting.num_workers else None
    with open_pool(options, **layout, step_timeout=timeout, extra_keys="carry") as pool:
        transitions = drive(pool, pool.reset(seed=0), policy, sys.maxsize, setting.min_get)
        startup = perf_counter() - began
        for seconds in (window * _WARM_UP_SHARE, window):
            pool.stats(reset=True)
            # Counted here, since the stats also count steps that have finished but were not received.
            began, steps = perf_counter(), 0
            while steps < setting.num_envs or perf_counter() < began + seconds:
                steps += len(next(transitions))
            elapsed = perf_counter() - began
        stats = pool.stats()
        memory = psutil.Process().memory_info().rss - baseline if baseline else stats.memory_bytes
        warnings.count(pool.warnings)
    cpu = sum(worker.cpu_seconds or 0 for worker in stats.workers)
    return Trial(
        setting,
        steps_per_second=steps / elapsed,
        memory_bytes=max(memory, 0),
        startup_seconds=startup,
        step_seconds=sum(env.step_seconds for env in stats.envs) / setting.num_envs,
        busy=cpu / elapsed / len(stats.workers),
    )


def _sum_up(options: argparse.Namespace, search: Search, outcome: Outcome) -> None:
    best = search.best()
    ranked = sorted(search.trials, key=lambda trial: -trial.steps_per_second)
    rows = [["", "workers", "envs", "min_get", "steps/s", "workers' memory", "start-up"]]
    width = len(f"{ranked[0].steps_per_second:,.0f}")
    for trial in ranked:
        workers, envs, min_get = trial.setting
        rate = f"{trial.steps_per_second:>{width},.0f}"
        memory = size(trial.memory_bytes) if workers else "-"
        cells = [workers, envs, min_get or "lockstep", rate, memory, f"{trial.startup_seconds:.2f} s"]
        rows.append(["*" if trial is best else "", *map(str, cells)])
    notes = sorted({_LEFT_OUT[reason] for reason in search.skipped.values()})
    if best is not ranked[0]:
        notes.append("* is the simplest setting within 5% of the fastest.")
    if not best.setting.num_workers:
        notes.append("Worker processes do not pay for this env here, so step it in your own process.")
    code = _code(options, best.setting)
    outcome.text = "\n\n".join(filter(None, [table(rows), "\n".join(notes), code]))
    outcome.data = {"best": _as_json(best), "code": code, "trials": list(map(_as_json, ranked))}


def _as_json(trial: Trial) -> dict[str, Any]:
    measured = {
        name: getattr(trial, name) for name in ("steps_per_second", "memory_bytes", "startup_seconds")
    }
    return trial.setting._asdict() | measured


def _code(options: argparse.Namespace, setting: Setting) -> str:
    """Return the Python that makes the pool."""
    source, lines = Source.of_env(options.env), []
    if source.module:
        module = Path(source.module).stem if os.sep in source.module else source.module
        lines.append(f"from {module} import {source.name.partition('.')[0]}")
    factory = source.name if source.module else f'"{source.name}"'
    kwargs = f", env_kwargs={options.env_kwargs!r}" if options.env_kwargs else ""
    layout = f"num_workers={setting.num_workers}, num_envs={setting.num_envs}"
    layout += ", batched=True" * options.batched
    lines.append(f"pool = AsyncEnvPool({factory}, {layout}{kwargs})")
    if setting.min_get:
        lines.append(f"# Collect with pool.send(td) and pool.recv(min_get={setting.min_get}).")
    return "\n".join(lines)
