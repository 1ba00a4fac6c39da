"""The checker: steps an env or a batch, and lists every way in which it breaks its specs.

Only `check_env_specs` is public. The others are not in `internal`, because every worker imports that module.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import numbers
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from envpool_svc.common import counted, plain, table
from envpool_svc.envs._adapt import adapt
from envpool_svc.envs._adapters import Adapter
from envpool_svc.envs._batches import Batch, take_rows
from envpool_svc.envs._convention import (
    bad_result,
    batch_flags,
    batch_rewards,
    ended_twice,
    ignored_mask,
    is_reset,
    is_step,
    old_api_hint,
    require_one_per_env,
)
from envpool_svc.envs._describe import describe, paired_spec
from envpool_svc.envs._generators import borrowed_generators
from envpool_svc.envs.masks import action_masks
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Composite, NonTensor, Spec, Unbounded
from envpool_svc.specs.internal import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    Description,
    Mismatch,
    Undeclared,
    as_numbers,
    assemble,
    children,
    conform,
    conform_flag,
    conform_reward,
    key_mismatches,
    leaves,
    rounds_integers,
)

Policy = Callable[[Any], Any]
OnPhase = Callable[[str, int | None], None]

_MAX_PROBLEMS = 200
_REPLAYED_STEPS = 10
_MAX_FAILURES = 3
"""After so many resets or steps in a row have given nothing to go on with, the run ends."""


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
        problems = counted(len(self.problems), "problem") if self.problems else "No problems"
        episodes = counted(self.episodes, "finished episode", "")
        lines = [f"{problems} in {counted(self.steps, 'step', '')} and {episodes}."]
        if self.problems:
            rows = [(p.key, p.phase, str(p.step or "-"), p.expected, p.found) for p in self.problems]
            cells = [[" ".join(cell.split()) for cell in row] for row in rows]
            lines += ["", table([("key", "phase", "step", "expected", "found"), *cells]), ""]
        lines += [f"Checkpoints: {self.checkpoints}"] if self.checkpoints else []
        lines += [*self.hints, *(f"Note: {note}" for note in self.notes)]
        return plain("\n".join(lines).rstrip())


def check_env_specs(env: Any, *, steps: int = 1000, seed: int = 0, policy: Policy | None = None) -> Report:
    """Run `env` through resets and `steps` steps, and compare all that it returns with its specs.

    The env is left open, and needs a reset. The caller's global random generators are left as they were.

    Args:
        env: any env that a pool's factory may return.
        steps: how many steps to take.
        seed: for the first reset and the random actions.
        policy: takes an observation and gives an action, for an env that refuses random ones.

    Returns:
        A report whose `notes` list doubts that are not failures, such as an ignored seed.

    Raises:
        SpecError: `problems` lists every distinct problem, an exception from the env included.
    """
    report = inspect_env(adapt(env), steps=steps, seed=seed, policy=policy)
    if report.problems:
        raise SpecError(str(report), report.problems)
    return report


def inspect_env(
    made: object,
    *,
    steps: int = 1000,
    seed: int = 0,
    policy: Policy | None = None,
    on_phase: OnPhase | None = None,
    findings: Findings | None = None,
) -> Report:
    """Return what a run of a Batch, or of what a factory made, shows. No fault of the env raises.

    `on_phase(phase, step)` is called before each call of the env: `("reset", None)`, or `("step", 17)`.
    `findings` is filled in as the run goes, so that `on_phase` can save what was found so far.
    For a Batch, `policy` takes the observations of all rows.
    """
    if steps < 1 or not isinstance(seed, numbers.Integral) or seed < 0:
        raise ValueError(f"`steps` must be 1 or more and `seed` an integer from 0, not {steps} and {seed!r}.")
    # Gymnasium and `random` refuse NumPy's integers.
    seed, findings = int(seed), findings or Findings()
    env = None
    with borrowed_generators(seed):
        try:
            env = made if isinstance(made, Batch) else adapt(made)
            described = env.description if isinstance(env, Batch) else describe(env)
        except Exception as error:
            if env is None and isinstance(error, TypeError):
                findings.problem("env", Mismatch("one env", type(made).__name__, hint=str(error)), "type")
            else:
                findings.raised(error)
        else:
            _CheckRun(env, described, findings, on_phase).check(steps, seed, policy)
    return findings.report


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

    def raised(self, error: BaseException) -> None:
        """Record an exception from the env, or from an adapter or a transform that has found it unfit."""
        if isinstance(error, Mismatch):
            self.problem("", error, "adapter")
        elif isinstance(error, SpecError) and error.problems:
            # The indented lines of the message repeat the problem.
            hint = ". ".join(line for line in str(error).splitlines() if not line.startswith(" "))
            for problem in error.problems:
                self.problem(problem.key, Mismatch(problem.expected, problem.found, hint=hint), "inner")
        else:
            below = error.__traceback__ and error.__traceback__.tb_next  # The first frame is the checker's.
            hint = ("".join(traceback.format_exception(None, error, below, -3)) + old_api_hint(error)).strip()
            place = traceback.extract_tb(error.__traceback__)[-1]
            mismatch = Mismatch("no exception", f"{type(error).__name__}: {error}", hint=hint)
            self.problem(self.phase, mismatch, f"{type(error)} {place.filename}:{place.lineno}")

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
            done |= self._flag(key, flag, rows)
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

    def _flag(self, key: str, value: Any, rows: int | None) -> Any:
        """Judge `terminated` or `truncated`, and return what the env meant by it, where that is plain."""
        with self.judging(key, "flag"):
            return conform_flag(value) if rows is None else batch_flags(value, rows)
        array = as_numbers(value)
        return array is not None and array.shape == (() if rows is None else (rows,)) and array != 0

    def _leaf(self, key: str, spec: Spec, value: Any) -> None:
        try:
            array, narrowed = conform(spec, value)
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


class _CheckRun:
    """Drives one env or batch, and goes on past its faults where it can, so that one report has them all."""

    # What the last reset or step has given.
    _observation: Any
    _info: Any
    _done: np.ndarray

    def __init__(self, env: Any, specs: Description, findings: Findings, on_phase: OnPhase | None) -> None:
        self._env, self._described, self._findings, self._on_phase = env, specs, findings, on_phase
        self._rows = env.num_envs if isinstance(env, Batch) else None
        self._takes_seed, self._is_repeatable = True, not specs.fixed_seeds
        # The innermost env too, since a wrapper that sets its own space hides a change below it.
        self._first_specs = [(layer, _specs(layer)) for layer in (env, env.unwrapped)]
        self._changed_spaces: set[str] = set()
        self._masks = action_masks(specs, specs.info)

    def check(self, steps: int, seed: int, policy: Policy | None) -> None:
        findings, report, rng = self._findings, self._findings.report, np.random.default_rng(seed)
        for role in ("observation", "action"):
            if isinstance(getattr(self._described, role), Undeclared):
                findings.note(
                    f"The env has no `{role}_space`, so a pool passes its {role}s as they are, as NonTensor "
                    "values. To get tensors, declare the space, or subclass EnvBase and call `auto_specs_`."
                )
        # The opening of the first episode, as pairs of action and observation, to be replayed.
        opening: list[tuple[Any, Any]] = []
        resets = failures = 0
        is_running = False
        while report.steps < steps:
            action = None
            if not is_running or (self._rows is None and self._done):
                is_running = self._reset(None if resets else seed)
                resets += 1
            elif policy is None and isinstance(self._described.action, Undeclared):
                findings.note("No step was checked, since no action can be drawn at random. Pass a policy.")
                return
            else:
                try:
                    action = self._draw(rng) if policy is None else policy(self._observation)
                except NotImplementedError:
                    if policy is not None:
                        raise
                    hint = "Give the space a `sample` method, or pass `policy=`."
                    findings.problem("action", Mismatch("a space that samples", "none", hint=hint), "sample")
                    return
                report.steps += 1
                if is_running := self._step(copy.deepcopy(action), report.steps):
                    report.episodes += int(self._done.sum())
                    failures = 0
            failures += not is_running
            if failures == _MAX_FAILURES:
                findings.note(f"The check ended early, after {failures} failures in a row.")
                return
            if is_running and resets == 1 and report.steps <= _REPLAYED_STEPS:
                try:
                    opening.append(copy.deepcopy((action, self._observation)))
                except Exception as error:
                    # A pool could not send it either.
                    mismatch = Mismatch("a value that can be pickled", str(error))
                    findings.problem("observation", mismatch, "pickle")
                    self._is_repeatable = False
        if self._is_repeatable:
            self._replay(opening, seed)
        if not report.episodes:
            findings.note(f"No episode ended in {steps} steps, so ends are unchecked. Try more steps.")
        for name in self._described.info:
            if name not in findings.info_seen:
                findings.note(f"The declared info key {name!r} never appeared.")

    def _draw(self, rng: np.random.Generator) -> Any:
        """Return a random action that the masks allow."""
        spec = self._described.action
        drawn = {path: leaf.rand(self._done.shape, rng=rng) for path, leaf in leaves(spec)}
        for mask in self._masks:
            # A mask that is absent or malformed is a finding of its own.
            with contextlib.suppress(LookupError, TypeError, ValueError):
                allowed = self._observation if mask.role == "observation" else self._info
                for key in mask.path:
                    allowed = allowed[int(key) if isinstance(allowed, tuple) else key]
                rows = np.s_[...] if self._rows else None
                action = np.array(drawn[mask.action_path])
                mask.apply(action[rows], np.asarray(allowed)[rows], lambda some: rng.random(len(some)))
                drawn[mask.action_path] = action[()]
        return assemble(spec, drawn)

    def _replay(self, opening: list[tuple[Any, Any]], seed: int) -> None:
        """Run the opening again, and note it if the two runs differ."""
        for step, (action, observation) in enumerate(opening):
            is_running = self._step(action, step) if step else self._reset(seed)
            if is_running and differ(self._observation, observation):
                place = f"on step {step}" if step else "in their first observation"
                self._findings.note(
                    f"The seed seems to be ignored, or some state outlasts a reset: two runs from "
                    f"reset(seed={seed}) differ {place}. "
                    "Call `super().reset(seed=seed)`, and draw from `self.np_random`."
                )
                return
            if not is_running or self._done.any():
                return

    def _note_changed_spaces(self) -> None:
        """Note, once, each space that differs from what it was at first. A pool reads it only then."""
        for layer, first in self._first_specs:
            for name, spec in _specs(layer).items():
                if name not in self._changed_spaces and first.get(name, spec) != spec:
                    self._changed_spaces.add(name)
                    before, now = (" ".join(repr(each).split()) for each in (first[name], spec))
                    self._findings.note(
                        f"The {name} changed in {self._findings.phase}, from {before} to {now}. A pool keeps "
                        "the first one, for batches and random actions. Declare one that fits every episode."
                    )

    def _enter(self, phase: str, step: int | None) -> None:
        self._findings.phase, self._findings.step = phase, step
        if self._on_phase is not None:
            self._on_phase(phase, step)

    def _judge(self, result: Any) -> None:
        self._observation, *_, self._info = result
        self._done = self._findings.result(self._described, result, self._rows)

    def _reset(self, seed: int | None, **arguments: Any) -> bool:
        """Reset the env, and say whether there is anything to go on with."""
        self._enter("reset", None)
        seeded = {"seed": seed, "options": None} if self._takes_seed else {}
        try:
            result = self._env.reset(**seeded, **arguments)
        except (Exception, SystemExit) as error:
            if seeded and "unexpected keyword" in str(error) and (hint := old_api_hint(error)):
                self._takes_seed = self._is_repeatable = False
                mismatch = Mismatch("reset(seed=, options=)", str(error), hint=hint)
                self._findings.problem("reset", mismatch, "call")
                return self._reset(seed, **arguments)
            self._findings.raised(error)
            return False
        self._note_changed_spaces()
        if not is_reset(result, batched=bool(self._rows)):
            self._findings.problem("reset", bad_result("reset", result), "result")
            if result is None or inspect.iscoroutine(result) or self._rows:
                return False
            paired = isinstance(result, tuple | list) and len(result) == 2
            result = (result[0] if paired and not self._described.observation.is_in(result) else result, {})
        self._judge(result)
        return True

    def _step(self, action: Any, step: int) -> bool:
        """Step the env, and say whether there is anything to go on with."""
        self._enter("step", step)
        done_before = self._done
        try:
            result: Any = self._env.step(action)
        except (Exception, SystemExit) as error:
            self._findings.raised(error)
            return False
        if not is_step(result, batched=bool(self._rows)):
            self._findings.problem("step", bad_result("step", result), "result")
            if not (isinstance(result, tuple | list) and len(result) in (4, 5)):
                return False
            result = (*result[:-1], {})
        self._judge(result)
        # Not on every step, since reading the bounds of an image space takes longer than most steps.
        if self._done.any() or step.bit_count() == 1:
            self._note_changed_spaces()
        return self._autoreset(self._done, done_before) if self._rows and self._done.any() else True

    def _autoreset(self, done: np.ndarray, done_before: np.ndarray) -> bool:
        """Judge how a batch begins new episodes in the rows that are `done`, and say whether it did."""
        findings, mode, ended = self._findings, self._described.autoreset, done.nonzero()[0]
        if mode == NEXT_STEP and (done & done_before).any():
            findings.problem("", ended_twice(), "autoreset")
        elif mode == SAME_STEP:
            with findings.judging("", "autoreset"):
                last, last_info, _ = self._env.episode_ends(self._info, ended)
                findings.value("final observation", self._described.observation, last, len(ended))
                findings.info(self._described, last_info, self._rows)
        elif mode == DISABLED:
            before, others = copy.deepcopy(self._observation), (~done).nonzero()[0]
            if not self._reset(None, mask=done):
                return False
            self._done = done
            # A wrong number of rows has been listed already.
            with contextlib.suppress(Mismatch, ValueError):
                if differ(*(take_rows(each, others, len(done), ()) for each in (before, self._observation))):
                    findings.problem("", ignored_mask(), "autoreset")
        return True


def differ(left: Any, right: Any) -> bool:
    """Say whether two observations are known to differ. Objects with no equality are not."""
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() != right.keys() or any(differ(left[key], right[key]) for key in left)
    if isinstance(left, tuple | list) and isinstance(right, tuple | list):
        return len(left) != len(right) or any(map(differ, left, right))
    if isinstance(left, str | bytes):
        return not isinstance(right, str | bytes) or left != right
    if all(getattr(each, "dtype", None) == np.dtype(object) and each.ndim for each in (left, right)):
        return differ(list(left), list(right))
    first, second = as_numbers(left), as_numbers(right)
    return first is not None and second is not None and not np.array_equal(first, second, equal_nan=True)


def _specs(layer: Any) -> dict[str, Spec]:
    """Return what one layer of an env declares at this moment, by the names that a note gives them."""
    try:
        if isinstance(layer, Adapter):
            specs = layer._current_specs()
        else:
            specs = {f"{role} space": paired_spec(layer, role) for role in ("observation", "action")}
    except Exception:
        return {}  # Under a wrapper, an env may have spaces that no spec can stand for.
    # This makes copies, since the env may edit a Composite in place.
    return {name: spec.expand() for name, spec in specs.items() if spec is not None}
