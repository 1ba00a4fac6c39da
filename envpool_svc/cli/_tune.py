"""`envpool-run tune`: times one pool after another, and recommends the fastest."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import psutil

from envpool_svc.cli._opening import describe, open_pool
from envpool_svc.cli._outcome import Failure, Outcome, WrongCall, progress
from envpool_svc.cli._run import load_policy, rollouts
from envpool_svc.cli._sources import Source
from envpool_svc.common import plain, size, table
from envpool_svc.errors import EnvPoolError, LimitError
from envpool_svc.protocol.machine import available_memory, usable_cpus

# Short trials differ by about this much from one to the next, so within it the simpler setting wins.
_TIE = 0.05
_GROWTH = 4
_OPENING = 2  # This many trials follow the first, however fast that was.
_STEPS_PER_TRIAL = 4
_DEFAULT_MAX_WORKERS = 64
_TRIALS_A_BUDGET = 30
_WARM_UP_SHARE = 0.2
# Each further mode starts from the best pool so far, so it needs only this share of the budget.
_MODE_SHARE = 0.15
# A rollout cannot be cut short, so it must be a small part of a trial.
_ROLLOUTS_PER_TRIAL = 4
# The learner needs memory too, and envs grow as they run.
_MEMORY_SHARE = 0.5
_LEFT_OUT = {
    "time": "The time ran out with settings untried. --seconds gives more.",
    "memory": "Larger pools were left out, since they would take over half of the free memory.",
    "limit": "Larger pools were refused, for lack of memory or file descriptors.",
}


class Mode(NamedTuple):
    """How a pool's envs are built and stepped. Each mode has a search of its own.

    Attributes:
        condition: when a program can use this mode.
    """

    name: str = ""
    condition: str = ""
    batched: bool = False
    in_workers: bool = False
    groups: int = 1

    @property
    def needs_workers(self) -> bool:
        return self.in_workers or self.groups > 1

    def rollout_options(self, setting: Setting) -> dict[str, Any]:
        """Return the keywords of `pool.rollout` that step `setting` in this mode."""
        if self.needs_workers:
            return {"in_workers": True} if self.in_workers else {"groups": self.groups}
        return {"min_get": setting.min_get} if setting.min_get else {}

    def allows(self, setting: Setting) -> bool:
        """Return whether `setting` can be stepped in this mode. A group holds whole native batches."""
        if self.needs_workers and (setting.min_get or not setting.num_workers):
            return False
        return (max(setting.num_workers, 1) if self.batched else setting.num_envs) >= self.groups


class Setting(NamedTuple):
    """The arguments of one pool, and how it is stepped."""

    num_workers: int
    num_envs: int
    min_get: int | None = None

    @property
    def envs_per_worker(self) -> int:
        return -(-self.num_envs // max(self.num_workers, 1))


@dataclass(frozen=True)
class Trial:
    """What one setting achieved. `step_seconds` is one env's mean, and `busy` the workers' CPU share."""

    setting: Setting
    steps_per_second: float
    memory_bytes: int
    startup_seconds: float
    step_seconds: float
    busy: float


@dataclass
class Search:
    """A best-first search: it tries the untried neighbours of the fastest settings so far.

    A neighbour is at most four times the size of a pool that was measured, so its cost can be estimated.
    """

    cpus: int
    max_workers: int
    max_envs: int
    num_envs: int | None
    mode: Mode = field(default_factory=Mode)
    start: Setting | None = None
    trials: list[Trial] = field(default_factory=list)
    skipped: dict[Setting, str] = field(default_factory=dict)

    def branch(self, mode: Mode) -> Search:
        """Return a search for another mode, which starts from the best pool of this one."""
        workers, envs, _ = self.best().setting
        if mode.needs_workers:
            workers = max(workers, min(self.cpus, _GROWTH))
            envs = min(max(envs, workers * mode.groups), self.max_envs)
        return replace(self, mode=mode, start=self._allowed(workers, 1, envs=envs), trials=[], skipped={})

    def next(self, seconds: float, memory_bytes: int) -> Setting | None:
        """Return an untried setting that should fit in `seconds` and `memory_bytes`, if there is one."""
        if not self.trials:
            return self.start or self._allowed(self.cpus if self.num_envs else 1, 1)
        tried = {trial.setting for trial in self.trials}
        to_beat = self.best().steps_per_second if len(self.trials) > _OPENING else 0
        quickest_step = min(trial.step_seconds for trial in self.trials)
        for near, setting in self._candidates():
            if setting in tried or setting in self.skipped or not self.mode.allows(setting):
                continue
            # No pool beats its workers all stepping without a pause.
            if max(setting.num_workers, 1) < to_beat * quickest_step:
                continue
            workers = max(setting.num_workers, 1) / max(near.setting.num_workers, 1)
            growth = max(workers, setting.num_envs / near.setting.num_envs, 1)
            stepping = _STEPS_PER_TRIAL * near.step_seconds * setting.envs_per_worker
            if near.memory_bytes * growth > memory_bytes:
                self.skipped[setting] = "memory"
            elif near.startup_seconds * growth**0.5 + stepping > seconds:
                self.skipped[setting] = "time"
            else:
                return setting
        return None

    def ranked(self) -> list[Trial]:
        """Return the trials, the fastest first."""
        return sorted(self.trials, key=lambda trial: -trial.steps_per_second)

    def best(self) -> Trial:
        """Return the fastest trial, or the simplest of those that are about as fast."""
        fastest = max(trial.steps_per_second for trial in self.trials)
        close = [trial for trial in self.trials if trial.steps_per_second >= fastest * (1 - _TIE)]
        return min(close, key=lambda trial: (trial.setting.min_get is not None, trial.setting[:2]))

    def beats(self, other: Search) -> bool:
        """Return whether this search's best is clearly faster than the other's."""
        return self.best().steps_per_second * (1 - _TIE) > other.best().steps_per_second

    def _candidates(self) -> Iterator[tuple[Trial, Setting]]:
        first = self.trials[0]
        # Whether processes pay at all is the first question, so both ends are always tried.
        for workers in () if self.start else (min(self.cpus, _GROWTH), 0):
            yield first, self._allowed(workers, _GROWTH)
        for trial in self.ranked():
            for setting in self._neighbours(trial):
                yield trial, setting

    def _neighbours(self, trial: Trial) -> Iterator[Setting]:
        workers, envs, min_get = trial.setting
        each, ready = trial.setting.envs_per_worker, min_get is not None
        more = workers * _GROWTH if workers >= self.cpus else min(workers * _GROWTH, self.cpus)
        # More workers come first while cores are free: for lack of workers, or because the envs wait.
        if workers and (workers < self.cpus or trial.busy * workers < self.cpus / 2):
            yield self._allowed(more, each if workers < self.cpus else 1, ready)
        yield self._allowed(workers, each * _GROWTH, ready)
        yield self._allowed(0, envs)
        yield self._allowed(workers, each, not ready, envs)
        yield self._allowed(workers * 2, max(each // 2, 1), ready)
        yield self._allowed(workers // 2 if workers else self.cpus, each * 2 if workers else 1, ready)
        yield self._allowed(workers, max(each // _GROWTH, 1), ready)
        if min_get:
            yield Setting(workers, envs, min(min_get * 2, envs // 2))
            yield Setting(workers, envs, max(min_get // 2, 1))

    def _allowed(self, workers: int, each: int, ready: bool = False, envs: int | None = None) -> Setting:
        envs = self.num_envs or envs or min(max(min(workers, self.max_workers), 1) * each, self.max_envs)
        workers = min(workers, self.max_workers, envs)
        return Setting(workers, envs, max(envs // 4, 1) if ready and workers > 1 else None)


def tune(options: argparse.Namespace, outcome: Outcome) -> None:
    """Time pool settings until the budget is spent, and report them with the ones to use.

    Lockstep and `min_get`, which any program can use, are searched first, and then the other modes.
    """
    modes = [Mode(batched=options.batched)]
    # Only an id can have a vector entry point, and only a worker finds out whether it does.
    if not (options.batched or options.python or Source.of_env(options.env).module):
        modes.append(Mode("batched", "if the id's vector entry point is the task that you want", True))
    if options.max_workers != 0:
        modes.append(Mode("groups", "if you collect with rollout()", options.batched, groups=2))
        modes.append(Mode("in_workers", "if the policy can run in the workers", options.batched, True))
    cpus = usable_cpus()
    most = max(_DEFAULT_MAX_WORKERS, cpus) if options.max_workers is None else options.max_workers
    first = Search(cpus, most, options.max_envs, options.num_envs, modes.pop(0))
    searches = [first]
    notes: list[str] = []

    def seconds_left(later_modes: int) -> float:
        budget = options.seconds * (1 - later_modes * _MODE_SHARE - 1 / _TRIALS_A_BUDGET)
        return began + budget - perf_counter()

    def explore(search: Search) -> None:
        while setting := search.next(seconds_left(len(modes)), int(available_memory() * _MEMORY_SHARE)):
            best = f"best {search.best().steps_per_second:,.0f}/s" if search.trials else ""
            fraction = (perf_counter() - began) / options.seconds
            update(f"{describe(setting.num_envs, setting.num_workers)} {search.mode.name}", fraction, best)
            try:
                search.trials.append(_measure(options, outcome, policy, search.mode, setting))
            except LimitError:
                if not search.trials:
                    raise
                search.skipped[setting] = "limit"
            _sum_up(options, searches, notes, outcome)

    with progress("Loading torch") as update:
        policy = load_policy(options.policy, seed=0)
        began = perf_counter()
        explore(first)
        while modes and first.best().startup_seconds <= seconds_left(0):
            searches.append(first.branch(modes.pop(0)))
            try:
                explore(searches[-1])
            except (EnvPoolError, Failure, WrongCall) as error:
                reason = str(error.__cause__ or error).partition("\n")[0]
                notes.append(plain(f"The mode {searches.pop().mode.name} was left out: {reason}"))
    if modes:
        notes.append(_LEFT_OUT["time"])
    _sum_up(options, searches, notes, outcome)


def _measure(
    options: argparse.Namespace, outcome: Outcome, policy: Any, mode: Mode, setting: Setting
) -> Trial:
    window = options.seconds / _TRIALS_A_BUDGET
    # In this process, the envs' memory is what comes on top of torch's.
    baseline = 0 if setting.num_workers else psutil.Process().memory_info().rss
    began = perf_counter()
    timeout = options.step_timeout if setting.num_workers else None
    arguments = _pool_arguments(options, mode, setting)
    with open_pool(options, outcome, **arguments, step_timeout=timeout, extra_keys="carry") as pool:
        pool.reset(seed=0)
        how = mode.rollout_options(setting)
        shortest = _STEPS_PER_TRIAL if how else 1
        batches = rollouts(pool, policy, sys.maxsize, how, shortest, window / _ROLLOUTS_PER_TRIAL)
        startup = perf_counter() - began
        for seconds in (window * _WARM_UP_SHARE, window):
            pool.stats(reset=True)
            began = perf_counter()
            for _ in batches:
                if (elapsed := perf_counter() - began) >= seconds:
                    break
        stats = pool.stats()
        memory = psutil.Process().memory_info().rss - baseline if baseline else stats.memory_bytes
    return Trial(
        setting,
        steps_per_second=stats.steps / elapsed,
        memory_bytes=max(memory, 0),
        startup_seconds=startup,
        step_seconds=sum(env.step_seconds for env in stats.envs) / setting.num_envs,
        busy=sum(worker.cpu_seconds or 0 for worker in stats.workers) / elapsed / len(stats.workers),
    )


def _sum_up(
    options: argparse.Namespace, searches: list[Search], left_out: list[str], outcome: Outcome
) -> None:
    first, *others = searches
    best = first.best()
    reasons = {_LEFT_OUT[reason] for search in searches for reason in search.skipped.values()}
    notes = sorted(reasons.union(left_out))
    if any(search.best() is not search.ranked()[0] for search in searches):
        notes.append("* is the simplest setting within 5% of the fastest in its mode.")
    if not best.setting.num_workers:
        notes.append("In lockstep, worker processes do not pay for this env here, so use num_workers=0.")
    outcome.data = _findings(options, first) | {"modes": {}}
    codes = [outcome.data["code"]]
    for search in others:
        outcome.data["modes"][search.mode.name] = found = _findings(options, search)
        if search.beats(first):
            gain = search.best().steps_per_second / best.steps_per_second
            codes.append(f"# Or {gain:.1f} times as fast, {search.mode.condition}:\n{found['code']}")
    outcome.text = "\n\n".join(filter(None, [_table(searches), "\n".join(notes), *codes]))


def _table(searches: list[Search]) -> str:
    rows = [["", "workers", "envs", "mode", "steps/s", "workers' memory", "start-up"]]
    width = max(len(f"{search.ranked()[0].steps_per_second:,.0f}") for search in searches)
    for search in searches:
        for trial in search.ranked():
            workers, envs, min_get = trial.setting
            how = ", ".join(filter(None, [search.mode.name, f"min_get={min_get}" if min_get else ""]))
            rate = f"{trial.steps_per_second:>{width},.0f}"
            memory = size(trial.memory_bytes) if workers else "-"
            cells = [workers, envs, how or "lockstep", rate, memory, f"{trial.startup_seconds:.2f} s"]
            rows.append(["*" if trial is search.best() else "", *map(str, cells)])
    return table(rows)


def _findings(options: argparse.Namespace, search: Search) -> dict[str, Any]:
    best, trials = search.best(), list(map(_as_json, search.ranked()))
    return {"best": _as_json(best), "code": _code(options, search.mode, best.setting), "trials": trials}


def _as_json(trial: Trial) -> dict[str, Any]:
    measured = ("steps_per_second", "memory_bytes", "startup_seconds")
    return trial.setting._asdict() | {name: getattr(trial, name) for name in measured}


def _pool_arguments(options: argparse.Namespace, mode: Mode, setting: Setting) -> dict[str, Any]:
    """Return the pool's arguments that a trial and the line to paste share."""
    arguments: dict[str, Any] = {"num_workers": setting.num_workers, "num_envs": setting.num_envs}
    if mode.batched:
        arguments["batched"] = True
    if mode.in_workers and options.policy:
        arguments["worker_imports"] = ["torch"]
    return arguments


def _code(options: argparse.Namespace, mode: Mode, setting: Setting) -> str:
    """Return the Python that makes the pool."""
    source, lines = Source.of_env(options.env, python=options.python), []
    if source.module:
        module = Path(source.module).stem if os.sep in source.module else source.module
        lines.append(f"from {module} import {source.name.partition('.')[0]}")
    factory = source.name if source.module else f'"{source.name}"'
    kwargs = f", env_kwargs={options.env_kwargs!r}" if options.env_kwargs else ""
    if source.python:
        lines.append("from envpool_svc import ExternalEnv")
        factory = f"lambda: ExternalEnv({source.python!r}, {source.name!r}, {options.env_kwargs!r})"
        kwargs = ""
    layout = ", ".join(f"{name}={value!r}" for name, value in _pool_arguments(options, mode, setting).items())
    lines.append(f"pool = AsyncEnvPool({factory}, {layout}{kwargs})")
    for name, value in mode.rollout_options(setting).items():
        lines.append(f"# Collect with pool.rollout(steps, policy, {name}={value}).")
    return "\n".join(lines)
