"""The checker's report, and its judgement of single values."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from envpool_svc.common import plain, table
from envpool_svc.envs._batches import take_rows
from envpool_svc.envs._convention import batch_flags, batch_rewards, require_one_per_env
from envpool_svc.errors import Problem
from envpool_svc.specs import Composite, NonTensor, Spec, Unbounded
from envpool_svc.specs.internal import (
    Description,
    Mismatch,
    as_numbers,
    children,
    conform_flag,
    conform_reward,
    key_mismatches,
    rounds_integers,
)

_MAX_PROBLEMS = 200


@dataclass
class Report:
    """The result of a check. `str()` is a table.

    Attributes:
        problems: each distinct way in which the env breaks its specs, where it was first seen.
        notes: doubts, which are not failures.
        hints: remedies for the problems, and the tracebacks of exceptions.
        steps: the steps that were taken.
        episodes: the episodes that ended.
        checkpoints: what `envpool-run check` has found by saving and loading the env, or nothing.
    """

    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    steps: int = 0
    episodes: int = 0
    checkpoints: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain JSON."""
        return asdict(self)

    def __str__(self) -> str:
        problems = _count(len(self.problems), "problem") if self.problems else "No problems"
        episodes = _count(self.episodes, "finished episode")
        lines = [f"{problems} in {_count(self.steps, 'step')} and {episodes}."]
        if self.problems:
            rows = [(p.key, p.phase, str(p.step or "-"), p.expected, p.found) for p in self.problems]
            cells = [[" ".join(cell.split()) for cell in row] for row in rows]
            lines += ["", table([("key", "phase", "step", "expected", "found"), *cells]), ""]
        lines += [f"Checkpoints: {self.checkpoints}"] if self.checkpoints else []
        lines += [*self.hints, *(f"Note: {note}" for note in self.notes)]
        return plain("\n".join(lines).rstrip())


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class Findings:
    """Fills a Report, with each distinct finding once. The caller keeps `phase` and `step` current."""

    def __init__(self) -> None:
        self.report = Report()
        self.phase = "spec"
        self.step: int | None = None
        self.info_seen: set[str] = set()
        self._phases: dict[Hashable, str] = {}
        self._arrays: dict[str, np.ndarray] = {}

    def problem(self, key: str, mismatch: Mismatch, kind: Hashable) -> None:
        """Record a problem, unless `key` has had one of this kind."""
        key = "/".join((key, *mismatch.path) if key else mismatch.path)
        if (key, kind) in self._phases:
            if self._phases[key, kind] != self.phase:
                self.hint(f"{key!r} is wrong in the same way in both reset and step.")
        elif len(self.report.problems) == _MAX_PROBLEMS:
            self.note(f"Only the first {_MAX_PROBLEMS} problems are listed.")
        else:
            self._phases[key, kind] = self.phase
            problem = Problem(key, mismatch.expected, mismatch.found, self.phase, self.step)
            self.report.problems.append(problem)
            if mismatch.hint:
                self.hint(f"{key}: {mismatch.hint}")

    @contextlib.contextmanager
    def judging(self, key: str, kind: Hashable) -> Iterator[None]:
        """Record the Mismatch that a block raises."""
        try:
            yield
        except Mismatch as mismatch:
            self.problem(key, mismatch, kind)

    def hint(self, text: str) -> None:
        if text not in self.report.hints:
            self.report.hints.append(text)

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)

    def result(self, described: Description, result: Sequence[Any], rows: int | None = None) -> np.ndarray:
        """Judge the two values of a reset or the five of a step. Return whether each episode has ended."""
        observation, *outcome, info = result
        done = np.zeros(() if rows is None else rows, np.bool_)
        self.value("observation", described.observation, observation, rows)
        if outcome:
            self.value("reward", described.reward, outcome[0], rows)
        for key, flag in zip(("terminated", "truncated"), outcome[1:], strict=False):
            done |= self.flag(key, flag, rows)
        self.info(described, info, rows)
        return done

    def value(self, key: str, spec: Spec, value: Any, rows: int | None = None) -> None:
        """Judge an observation, a reward or an info value, at every depth. A batch's value has `rows`."""
        if isinstance(spec, Composite):
            mismatches = key_mismatches(spec, value)
            for mismatch in mismatches:
                self.problem(key, mismatch, "keys")
            absent = {mismatch.path for mismatch in mismatches}
            for name, own_key, child in children(spec):
                if absent.isdisjoint({(), (name,)}):
                    self.value(f"{key}/{name}", child, value[own_key], rows)
        elif key.startswith("reward") and spec.dtype.kind == "f":
            with self.judging(key, type(value).__name__):
                reward = conform_reward(spec, value) if rows is None else batch_rewards(spec, value, rows)
                self._bounds(key, spec, reward.astype(np.float64))
        else:
            self._leaf(key, spec if rows is None else spec.expand(rows), value)

    def info(self, described: Description, info: Any, rows: int | None = None) -> None:
        """Judge the declared keys of an info. Any of them may be absent, or None."""
        if isinstance(info, list):
            with self.judging("info", "rows"):
                require_one_per_env(info, rows or 0)
            for each in info:
                self.info(described, each)
            return
        for name, own_key, spec in children(described.info):
            if (value := info.get(own_key)) is None:
                continue
            self.info_seen.add(name)
            if rows is None:
                self.value(f"info/{name}", spec, value)
                continue
            present = np.broadcast_to(info.get(f"_{own_key}", True), rows).nonzero()[0]
            with self.judging(f"info/{name}", "rows"):
                self.value(f"info/{name}", spec, take_rows(value, present, rows, ()), len(present))

    def reward(self, described: Description, reward: Any) -> None:
        """Judge a reward, or the tree that holds each agent's."""
        self.value("reward", described.reward, reward)

    def flag(self, key: str, value: Any, rows: int | None = None) -> Any:
        """Judge `terminated` or `truncated`, and return what the env meant by it, where that is plain."""
        with self.judging(key, "flag"):
            return conform_flag(value) if rows is None else batch_flags(value, rows)
        array = as_numbers(value)
        return array is not None and array.shape == (() if rows is None else (rows,)) and array != 0

    def _leaf(self, key: str, spec: Spec, value: Any) -> None:
        try:
            array, narrowed = spec._conform(value)
        except Mismatch as mismatch:
            # Shapes that are wrong in different ways are one mistake; a wrong dtype is another.
            kind = (getattr(value, "dtype", type(value)), getattr(value, "shape", None) == spec.shape)
            self.problem(key, mismatch, str(kind))
            return
        self._bounds(key, spec, array)
        if narrowed and rounds_integers(value, array):
            self.note(f"{key!r} holds an integer that {spec.dtype} cannot hold exactly. A pool rounds it.")
        if isinstance(spec, NonTensor) or not isinstance(value, np.ndarray):
            return
        if value.dtype != spec.dtype:
            self.note(f"{key!r} is {value.dtype} where {spec.dtype} is declared. A pool converts it.")
        # The last array is kept alive, so that a new one cannot take its address.
        last, self._arrays[key] = self._arrays.get(key), value
        if key.startswith("observation") and last is not None and np.shares_memory(value, last):
            self.note(
                f"{key!r} reuses one array for successive observations. A pool copies it in time, "
                "but code that keeps an observation will see it change."
            )

    def _bounds(self, key: str, spec: Spec, array: np.ndarray) -> None:
        """Judge the numbers in an array of the right shape, or in a batch of them."""
        if spec.dtype.kind == "f" and not np.isfinite(array).all():
            # One kind at a time, so that a NaN does not hide a value that is out of bounds.
            for is_kind in (np.isnan, np.isinf):
                with self.judging(key, is_kind):
                    Unbounded(spec.shape, spec.dtype)._check_values(np.where(is_kind(array), array, 0))
            array = np.where(np.isfinite(array), array, spec.zero())
        with self.judging(key, "bounds"):
            spec._check_values(array)
