"""Chooses which pool settings `envpool-run tune` tries next, and which it recommends."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

# Short trials differ by about this much from one to the next, so within it the simpler setting wins.
_TIE = 0.05
_GROWTH = 4
_OPENING = 2
_STEPS_A_TRIAL = 4


class Setting(NamedTuple):
    """The arguments of one pool, and how it is stepped."""

    num_workers: int
    num_envs: int
    min_get: int | None = None

    @property
    def envs_a_worker(self) -> int:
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


class Search:
    """A best-first search: it tries the untried neighbours of the fastest settings so far.

    A neighbour is at most four times the size of a pool that was measured, so its cost can be foretold.
    """

    def __init__(self, cpus: int, max_workers: int, max_envs: int, num_envs: int | None) -> None:
        self.trials: list[Trial] = []
        self.skipped: dict[Setting, str] = {}
        self._cpus, self._max_workers = cpus, max_workers
        self._max_envs, self._num_envs = max_envs, num_envs
        self._start: Setting | None = None
        self._in_workers = False

    def branch(self, in_workers: bool) -> Search:
        """Return a search for another mode, which starts from the best pool of this one."""
        search = Search(self._cpus, self._max_workers, self._max_envs, self._num_envs)
        workers, envs, _ = self.best().setting
        if in_workers:
            workers = max(workers, min(self._cpus, _GROWTH))
        search._start, search._in_workers = self._allowed(workers, 1, envs=envs), in_workers
        return search

    def next(self, seconds: float, memory_bytes: int) -> Setting | None:
        """Return an untried setting that should fit in `seconds` and `memory_bytes`, if there is one."""
        if not self.trials:
            return self._start or self._allowed(self._cpus if self._num_envs else 1, 1)
        tried = {trial.setting for trial in self.trials}
        to_beat = self.best().steps_per_second if len(self.trials) > _OPENING else 0
        quickest_step = min(trial.step_seconds for trial in self.trials)
        for near, setting in self._candidates():
            if setting in tried or setting in self.skipped:
                continue
            if self._in_workers and (setting.min_get or not setting.num_workers):
                continue
            # No pool beats its workers all stepping without a pause.
            if max(setting.num_workers, 1) < to_beat * quickest_step:
                continue
            workers = max(setting.num_workers, 1) / max(near.setting.num_workers, 1)
            growth = max(workers, setting.num_envs / near.setting.num_envs, 1)
            stepping = _STEPS_A_TRIAL * near.step_seconds * setting.envs_a_worker
            if near.memory_bytes * growth > memory_bytes:
                self.skipped[setting] = "memory"
            elif near.startup_seconds * growth**0.5 + stepping > seconds:
                self.skipped[setting] = "time"
            else:
                return setting
        return None

    def best(self) -> Trial:
        """Return the fastest trial, or the simplest of those that are about as fast."""
        fastest = max(trial.steps_per_second for trial in self.trials)
        close = [trial for trial in self.trials if trial.steps_per_second >= fastest * (1 - _TIE)]
        return min(close, key=lambda trial: (trial.setting.min_get is not None, trial.setting[:2]))

    def beats(self, other: Search) -> bool:
        """Return whether this search's best is clearly faster than the other's."""
        return self.best().steps_per_second * (1 - _TIE) > other.best().steps_per_second

    def _candidates(self) -> Iterator[tuple[Trial, Setting]]:
        ranked = sorted(self.trials, key=lambda trial: -trial.steps_per_second)
        first = self.trials[0]
        # Whether processes pay at all is the first question, so both ends are always tried.
        for workers in () if self._start else (min(self._cpus, _GROWTH), 0):
            yield first, self._allowed(workers, _GROWTH)
        for trial in ranked:
            for setting in self._neighbours(trial):
                yield trial, setting

    def _neighbours(self, trial: Trial) -> Iterator[Setting]:
        workers, envs, min_get = trial.setting
        each, ready = trial.setting.envs_a_worker, min_get is not None
        more = workers * _GROWTH if workers >= self._cpus else min(workers * _GROWTH, self._cpus)
        # More workers come first while cores are free: for lack of workers, or because the envs wait.
        if workers and (workers < self._cpus or trial.busy * workers < self._cpus / 2):
            yield self._allowed(more, each if workers < self._cpus else 1, ready)
        yield self._allowed(workers, each * _GROWTH, ready)
        yield self._allowed(0, envs)
        yield self._allowed(workers, each, not ready, envs)
        yield self._allowed(workers * 2, max(each // 2, 1), ready)
        yield self._allowed(workers // 2 if workers else self._cpus, each * 2 if workers else 1, ready)
        yield self._allowed(workers, max(each // _GROWTH, 1), ready)
        if min_get:
            yield Setting(workers, envs, min(min_get * 2, envs // 2))
            yield Setting(workers, envs, max(min_get // 2, 1))

    def _allowed(self, workers: int, each: int, ready: bool = False, envs: int | None = None) -> Setting:
        envs = self._num_envs or envs or min(max(min(workers, self._max_workers), 1) * each, self._max_envs)
        workers = min(workers, self._max_workers, envs)
        return Setting(workers, envs, max(envs // 4, 1) if ready and workers > 1 else None)
