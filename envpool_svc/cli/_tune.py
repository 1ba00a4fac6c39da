"""`envpool-run tune`: times one pool after another, and recommends the fastest."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import psutil

from envpool_svc.cli._opening import open_pool
from envpool_svc.cli._outcome import Failure, Outcome, WrongCall, progress
from envpool_svc.cli._run import guarded, load_policy, rollouts
from envpool_svc.cli._sources import Source
from envpool_svc.common import size, table
from envpool_svc.errors import EnvPoolError, LimitError
from envpool_svc.protocol.machine import available_memory, usable_cpus

_TIE = 0.05  # Short trials differ by about this much, so within it the simpler setting wins.
_GROWTH = 4
_STEPS_PER_TRIAL = 4
_DEFAULT_MAX_WORKERS = 64
_TRIALS_A_BUDGET = 30
_WARM_UP_SHARE = 0.2
_MODE_SHARE = 0.15  # Each further mode starts from the best plain pool, so it needs only this share of time.
_ROLLOUTS_PER_TRIAL = 4  # A rollout cannot be cut short, so it must be a small part of a trial.
_MEMORY_SHARE = 0.5  # The learner needs memory too, and envs grow as they run.
_NO_TIME = "The time ran out with settings untried. --seconds gives more."
_NO_MEMORY = "Larger pools were left out, since they would take over half of the free memory."
_REFUSED = "Larger pools were refused, for lack of memory or file descriptors."
# The modes besides the plain one, each with the condition on which a program can use it.
_MODES = {
    "batched": "if the id's vector entry point is the task that you want",
    "groups": "if you collect with rollout()",
    "in_workers": "if the policy can run in the workers",
}
_ROLLOUT_OPTIONS: dict[str, dict[str, Any]] = {"groups": {"groups": 2}, "in_workers": {"in_workers": True}}


class Setting(NamedTuple):
    """The size of one pool, and how it is stepped. `mode` is one of `_MODES`, or empty for the plain one."""

    num_workers: int
    num_envs: int
    min_get: int | None = None
    mode: str = ""

    @property
    def envs_per_worker(self) -> int:
        return -(-self.num_envs // max(self.num_workers, 1))

    @property
    def rollout_options(self) -> dict[str, Any]:
        return {"min_get": self.min_get} if self.min_get else _ROLLOUT_OPTIONS.get(self.mode, {})


class Trial(NamedTuple):
    """What one setting achieved. `step_seconds` is one env's mean, and `busy` the workers' CPU share."""

    setting: Setting
    steps_per_second: float
    memory_bytes: int
    startup_seconds: float
    step_seconds: float
    busy: float


@dataclass
class Search:
    """A best-first search: in each mode, it tries the untried neighbours of the fastest settings so far.

    A neighbour is at most four times the size of a pool that was measured, so its cost can be estimated.
    `skipped` has the settings that are left out, each with a sentence that says why.
    """

    cpus: int
    max_workers: int
    max_envs: int
    num_envs: int | None
    batched: bool = False
    trials: list[Trial] = field(default_factory=list)
    skipped: dict[Setting, str] = field(default_factory=dict)

    def next(self, mode: str, seconds: float, memory_bytes: float) -> Setting | None:
        """Return an untried setting that should fit in `seconds` and `memory_bytes`, if there is one."""
        if not self.trials:
            return self._nearest(mode, self.cpus if self.num_envs else 1, 1)
        tried, ranked = {trial.setting for trial in self.trials}, self.ranked(mode)
        # No pool beats its workers all stepping without a pause, so fewer workers than this cannot win.
        least = self.best(mode).steps_per_second * min(each.step_seconds for each in ranked) if ranked else 0
        for near in ranked or [self.best()]:
            for setting in self._neighbours(mode, near):
                workers = max(setting.num_workers, 1)
                # A group holds whole native batches.
                lacks_groups = mode == "groups" and (workers if self.batched else setting.num_envs) < 2
                if setting in tried or setting in self.skipped or workers < least or lacks_groups:
                    continue
                before = near.setting
                growth = max(workers / max(before.num_workers, 1), setting.num_envs / before.num_envs, 1)
                stepping = _STEPS_PER_TRIAL * near.step_seconds * setting.envs_per_worker
                if near.memory_bytes * growth > memory_bytes:
                    self.skipped[setting] = _NO_MEMORY
                elif near.startup_seconds * growth**0.5 + stepping > seconds:
                    self.skipped[setting] = _NO_TIME
                else:
                    return setting
        return None

    def ranked(self, mode: str) -> list[Trial]:
        """Return the trials of one mode, the fastest first."""
        trials = (trial for trial in self.trials if trial.setting.mode == mode)
        return sorted(trials, key=lambda trial: -trial.steps_per_second)

    def best(self, mode: str = "") -> Trial:
        """Return the fastest trial of one mode, or the simplest of those that are about as fast."""
        ranked = self.ranked(mode)
        close = [each for each in ranked if each.steps_per_second >= ranked[0].steps_per_second * (1 - _TIE)]
        return min(close, key=lambda trial: (trial.setting.min_get is not None, trial.setting[:2]))

    def _neighbours(self, mode: str, trial: Trial) -> Iterator[Setting]:
        workers, envs, min_get, _ = trial.setting
        each, ready, few = trial.setting.envs_per_worker, min_get is not None, min(self.cpus, _GROWTH)
        if mode != trial.setting.mode:
            workers = max(workers, few) if mode in _ROLLOUT_OPTIONS else workers
            yield self._nearest(mode, workers, -(-envs // max(workers, 1)))
        # More workers come first while cores are free: for lack of workers, or because the envs wait.
        if 0 < workers < self.cpus:
            yield self._nearest(mode, min(workers * _GROWTH, self.cpus), each, ready)
        elif workers and trial.busy * workers < self.cpus / 2:
            yield self._nearest(mode, workers * _GROWTH, 1, ready)
        # Whether processes pay at all is the next question, and the quickest to answer.
        yield self._nearest(mode, 0 if workers else few, envs if workers else max(envs // few, 1))
        yield self._nearest(mode, workers, each * _GROWTH, ready)
        yield self._nearest(mode, workers, each, not ready)
        yield self._nearest(mode, workers * 2, max(each // 2, 1), ready)
        yield self._nearest(mode, workers // 2, each * 2, ready)
        yield self._nearest(mode, workers, max(each // _GROWTH, 1), ready)

    def _nearest(self, mode: str, workers: int, each: int, ready: bool = False) -> Setting:
        """Return the allowed setting nearest to `workers` of `each` envs. `ready` asks for a `min_get`."""
        if mode in _ROLLOUT_OPTIONS:
            workers, ready = max(workers, 1), False
        workers = min(workers, self.max_workers)
        envs = self.num_envs or min(max(workers, 1) * each, self.max_envs)
        workers = min(workers, envs)
        return Setting(workers, envs, max(envs // 4, 1) if ready and workers > 1 else None, mode)


def tune(options: argparse.Namespace, outcome: Outcome) -> None:
    """Time pool settings until the budget is spent, and report them with the ones to use.

    Lockstep and `min_get`, which any program can use, are searched first, and then the other modes.
    """
    # Only an id can have a vector entry point, and only a worker finds out whether it does.
    is_id = not (options.batched or options.python or Source.of_env(options.env).module)
    modes = ["", *(mode for mode in _MODES if (is_id if mode == "batched" else options.max_workers != 0))]
    cpus = usable_cpus()
    most = max(_DEFAULT_MAX_WORKERS, cpus) if options.max_workers is None else options.max_workers
    search = Search(cpus, most, options.max_envs, options.num_envs, options.batched)
    with progress("Loading torch") as update:
        policy = load_policy(options.policy, seed=0)
        began = perf_counter()
        for later_modes, mode in zip(reversed(range(len(modes))), modes, strict=True):
            end = began + options.seconds * (1 - later_modes * _MODE_SHARE - 1 / _TRIALS_A_BUDGET)
            while setting := search.next(mode, end - perf_counter(), available_memory() * _MEMORY_SHARE):
                text = f"Timing {setting.num_envs} envs, {setting.num_workers} workers {mode}"
                update(text, (perf_counter() - began) / options.seconds)
                try:
                    search.trials.append(_measure(options, outcome, policy, setting))
                except (EnvPoolError, Failure, WrongCall) as error:
                    if isinstance(error, LimitError) and search.trials:
                        search.skipped[setting] = _REFUSED
                        continue
                    if not mode:
                        raise
                    reason = str(error.__cause__ or error).partition("\n")[0]
                    search.skipped[setting] = f"The mode {mode} was left out: {reason}"
                    search.trials = [trial for trial in search.trials if trial.setting.mode != mode]
                    break
                _sum_up(options, search, outcome)
    _sum_up(options, search, outcome)


def _measure(options: argparse.Namespace, outcome: Outcome, policy: Any, setting: Setting) -> Trial:
    window, how = options.seconds / _TRIALS_A_BUDGET, setting.rollout_options
    if policy is not None and "in_workers" not in how:
        policy = guarded(policy)
    # In this process, the envs' memory is what comes on top of torch's.
    baseline = 0 if setting.num_workers else psutil.Process().memory_info().rss
    began = perf_counter()
    with open_pool(options, outcome, **_pool_arguments(options, setting), extra_keys="carry") as pool:
        pool.reset(seed=0)
        length = _STEPS_PER_TRIAL if how else 1
        batches = rollouts(pool, policy, sys.maxsize, how, length, window / _ROLLOUTS_PER_TRIAL)
        startup = perf_counter() - began
        for seconds in (window * _WARM_UP_SHARE, window):
            pool.stats(reset=True)
            began = perf_counter()
            for _ in batches:
                if (elapsed := perf_counter() - began) >= seconds:
                    break
        stats = pool.stats()
        memory = psutil.Process().memory_info().rss - baseline if baseline else stats.memory_bytes
    step_seconds = sum(env.step_seconds for env in stats.envs) / setting.num_envs
    busy = sum(worker.cpu_seconds or 0 for worker in stats.workers) / elapsed / len(stats.workers)
    return Trial(setting, stats.steps / elapsed, max(memory, 0), startup, step_seconds, busy)


def _sum_up(options: argparse.Namespace, search: Search, outcome: Outcome) -> None:
    rows, codes, found = [["", "workers", "envs", "mode", "steps/s", "workers' memory", "start-up"]], [], {}
    for mode in dict.fromkeys(trial.setting.mode for trial in search.trials):
        best, trials = search.best(mode), search.ranked(mode)
        code = _code(options, best.setting)
        found[mode] = {"best": _as_json(best), "code": code, "trials": list(map(_as_json, trials))}
        rows += [["*" if trial is best else "", *_cells(trial)] for trial in trials]
        if not mode:
            codes.append(code)
        elif (gain := best.steps_per_second / search.best().steps_per_second) * (1 - _TIE) > 1:
            codes.append(f"# Or {gain:.1f} times as fast, {_MODES[mode]}:\n{code}")
    notes = ["* is the simplest setting within 5% of the fastest in its mode.", *set(search.skipped.values())]
    outcome.data = found.pop("") | {"modes": found}
    outcome.text = "\n\n".join([table(rows), "\n".join(sorted(notes)), *codes])


def _cells(trial: Trial) -> list[str]:
    workers, envs, min_get, mode = trial.setting
    how = ", ".join(filter(None, [mode, f"min_get={min_get}" if min_get else ""])) or "lockstep"
    rate, memory = f"{trial.steps_per_second:>9,.0f}", size(trial.memory_bytes) if workers else "-"
    return [str(workers), str(envs), how, rate, memory, f"{trial.startup_seconds:.2f} s"]


def _as_json(trial: Trial) -> dict[str, Any]:
    fields = trial.setting._asdict() | trial._asdict()
    return {name: fields[name] for name in fields if name not in ("mode", "setting", "step_seconds", "busy")}


def _pool_arguments(options: argparse.Namespace, setting: Setting) -> dict[str, Any]:
    """Return the pool's arguments that a trial and the line to paste share."""
    arguments: dict[str, Any] = {"num_workers": setting.num_workers, "num_envs": setting.num_envs}
    if options.batched or setting.mode == "batched":
        arguments["batched"] = True
    if setting.mode == "in_workers" and options.policy:
        arguments["worker_imports"] = ["torch"]
    return arguments


def _code(options: argparse.Namespace, setting: Setting) -> str:
    """Return the Python that makes the pool."""
    source, lines = Source.of_env(options.env, python=options.python), []
    factory, arguments = f'"{source.name}"', _pool_arguments(options, setting)
    if source.module:
        module = Path(source.module).stem if os.sep in source.module else source.module
        lines.append(f"from {module} import {source.name.partition('.')[0]}")
        factory = source.name
    if source.python:
        lines.append("from envpool_svc import ExternalEnv")
        factory = f"lambda: ExternalEnv({source.python!r}, {source.name!r}, {options.env_kwargs!r})"
    elif options.env_kwargs:
        arguments["env_kwargs"] = options.env_kwargs
    keywords = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    lines.append(f"pool = AsyncEnvPool({factory}, {keywords})")
    for name, value in setting.rollout_options.items():
        lines.append(f"# Collect with pool.rollout(steps, policy, {name}={value}).")
    return "\n".join(lines)
