"""The checker's judgement of single results, with each distinct finding kept once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from envpool_svc.envs._report import Report
from envpool_svc.errors import Problem
from envpool_svc.specs import Composite, NonTensor, Spec, Unbounded
from envpool_svc.specs.internal import (
    Description,
    Mismatch,
    check_values,
    children,
    conform_flag,
    conform_reward,
    key_mismatches,
    rounds_integers,
)

_MAX_PROBLEMS = 200


class Findings:
    """Fills a Report. The caller keeps `phase` and `step` current."""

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
            self.report.problems.append(
                Problem(key, mismatch.expected, mismatch.found, self.phase, self.step)
            )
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

    def value(self, key: str, spec: Spec, value: Any) -> None:
        """Judge an observation or an info value, at every depth."""
        if isinstance(spec, Composite):
            self.parts(key, spec, value, self.value)
        else:
            self._leaf(key, spec, value)

    def parts(self, key: str, spec: Composite, value: Any, judge: Callable[[str, Spec, Any], None]) -> None:
        """Judge the keys of a nested value, and have `judge` look at each part."""
        mismatches = key_mismatches(spec, value)
        for mismatch in mismatches:
            self.problem(key, mismatch, "keys")
        absent = {mismatch.path for mismatch in mismatches}
        for name, own_key, child in children(spec) if () not in absent else ():
            if (name,) not in absent:
                judge(f"{key}/{name}", child, value[own_key])

    def info(self, described: Description, info: dict[Any, Any]) -> None:
        """Judge the declared keys of an info. Any of them may be absent, or None."""
        for name, own_key, spec in children(described.info):
            if info.get(own_key) is not None:
                self.info_seen.add(name)
                self.value(f"info/{name}", spec, info[own_key])

    def reward(self, described: Description, reward: Any) -> None:
        self._reward("reward", described.reward, reward)

    def _reward(self, key: str, spec: Spec, reward: Any) -> None:
        if isinstance(spec, Composite):
            self.parts(key, spec, reward, self._reward)
        elif spec.dtype.kind != "f":
            self._leaf(key, spec, reward)
        else:
            try:
                array = conform_reward(spec, reward)
            except Mismatch as mismatch:
                self.problem(key, mismatch, type(reward).__name__)
            else:
                self.bounds(key, spec, array)

    def flag(self, key: str, flag: Any) -> bool:
        """Judge `terminated` or `truncated`, and return what the env meant by it."""
        try:
            return conform_flag(flag)
        except Mismatch as mismatch:
            self.problem(key, mismatch, "flag")
            return isinstance(flag, int | float | np.number) and bool(flag)

    def _leaf(self, key: str, spec: Spec, value: Any) -> None:
        try:
            array, narrowed = spec._conform(value)
        except Mismatch as mismatch:
            # Shapes that are wrong in different ways are one mistake; a wrong dtype is another.
            kind = (getattr(value, "dtype", type(value)), getattr(value, "shape", None) == spec.shape)
            self.problem(key, mismatch, str(kind))
            return
        self.bounds(key, spec, array)
        if narrowed and rounds_integers(value, array):
            self.note(f"{key!r} holds an integer that {spec.dtype} cannot hold exactly. A pool rounds it.")
        if isinstance(spec, NonTensor) or not isinstance(value, np.ndarray):
            return
        if value.dtype != spec.dtype:
            self.note(f"{key!r} is {value.dtype} where {spec.dtype} is declared. A pool converts it.")
        # The last array is kept alive, so that a new one cannot take its address.
        if (
            key.startswith("observation")
            and key in self._arrays
            and np.shares_memory(value, self._arrays[key])
        ):
            self.note(
                f"{key!r} reuses one array for successive observations. A pool copies it in time, "
                "but code that keeps an observation will see it change."
            )
        self._arrays[key] = value

    def bounds(self, key: str, spec: Spec, array: np.ndarray) -> None:
        """Judge the numbers in an array of the right shape."""
        parts = {"bounds": (spec, array)}
        if spec.dtype.kind == "f" and not np.isfinite(array).all():
            # One at a time, so that a NaN does not hide a value that is out of bounds.
            finite = Unbounded(spec.shape, spec.dtype)
            parts = {
                "nan": (finite, np.where(np.isnan(array), array, 0)),
                "inf": (finite, np.where(np.isinf(array), array, 0)),
                "bounds": (spec, np.where(np.isfinite(array), array, spec.zero())),
            }
        for kind, part in parts.items():
            with self.judging(key, kind):
                check_values(*part)
