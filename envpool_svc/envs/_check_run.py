"""The checker's run: steps an env, and lists every way in which it breaks its specs."""

from __future__ import annotations

import copy
import inspect
import numbers
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from envpool_svc.envs._convention import (
    OLD_RESET,
    bad_reset,
    bad_step,
    is_reset,
    is_step,
    old_api_hint,
    refused_seed,
)
from envpool_svc.envs._describe import Env, describe
from envpool_svc.envs._findings import Findings
from envpool_svc.envs._generators import GeneratorWatch, borrowed_generators
from envpool_svc.envs._report import Report
from envpool_svc.envs._space_watch import SpaceWatch
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs.internal import Description, Mismatch, Undeclared, as_numbers

Policy = Callable[[Any], Any]
OnPhase = Callable[[str, int | None], None]
Outcome = tuple[Any, int]
"""An observation, and the number of episodes that have ended with it."""

_REPLAYED_STEPS = 10
_MAX_FAILURES = 3
"""After so many resets or steps in a row have given nothing to go on with, the run ends."""


def require_sound(env: Env, steps: int, seed: int, policy: Policy | None) -> Report:
    """Return the report of a check, or raise SpecError if it has problems."""
    report = run_check(env, steps=steps, seed=seed, policy=policy)
    if report.problems:
        raise SpecError(str(report), report.problems)
    return report


def run_check(
    env: Env,
    *,
    steps: int = 1000,
    seed: int = 0,
    policy: Policy | None = None,
    on_phase: OnPhase | None = None,
    findings: Findings | None = None,
) -> Report:
    """Return what a run of `env` shows, raising for no fault of the env.

    `on_phase(phase, step)` is called before each call of the env: `("reset", None)`, or `("step", 17)`.
    `findings` is filled in as the run goes, so that `on_phase` can save what was found so far.
    """
    if steps < 1 or not isinstance(seed, numbers.Integral) or seed < 0:
        raise ValueError(
            f"`steps` must be 1 or more and `seed` an integer of 0 or more, not {steps} and {seed!r}."
        )
    # Gymnasium and `random` refuse NumPy's integers.
    seed, findings = int(seed), findings or Findings()
    with borrowed_generators(seed):
        try:
            described = describe(env)
        except Exception as error:
            record_unusable(findings, error)
        else:
            Run(env, described, findings, on_phase).check(steps, seed, policy)
    return findings.report


def record_unusable(findings: Findings, error: Exception) -> None:
    """Record the error that arose from reading an env's specs."""
    if isinstance(error, SpecError):
        findings.report.problems += error.problems or [Problem("env", "usable specs", str(error), "spec")]
        findings.hint(str(error))
    else:
        _raised(findings, error)


class Run:
    """Drives one env, and goes on past its faults where it can, so that one report has them all.

    Attributes:
        lead: the leading dimension of a batch, which resets its finished envs within `judge_step`.
    """

    lead: tuple[int, ...] = ()

    def __init__(
        self, env: Any, described: Description, findings: Findings, on_phase: OnPhase | None
    ) -> None:
        self.env, self.described, self.findings, self.on_phase = env, described, findings, on_phase
        self.takes_seed = True
        self.generators, self.spaces = GeneratorWatch(), SpaceWatch(env)

    def check(self, steps: int, seed: int, policy: Policy | None) -> None:
        findings, report, rng = self.findings, self.findings.report, np.random.default_rng(seed)
        # The opening of the first episode, as pairs of action and observation, to be replayed.
        opening: list[tuple[Any, Any]] = []
        resets = failures = 0
        replayable = True
        outcome: Outcome | None = None
        self._note_missing_spaces()
        while report.steps < steps and failures < _MAX_FAILURES:
            action = None
            if outcome is None or (outcome[1] and not self.lead):
                outcome = self.reset(None if resets else seed)
                resets += 1
            elif policy is None and isinstance(self.described.action, Undeclared):
                findings.note("No step was checked, since no action can be drawn at random. Pass a policy.")
                return
            else:
                try:
                    action = (
                        self.described.action.rand(self.lead, rng=rng)
                        if policy is None
                        else policy(outcome[0])
                    )
                except NotImplementedError:
                    if policy is not None:
                        raise
                    hint = "Give the space a `sample` method, or pass `policy=`."
                    findings.problem("action", Mismatch("a space that samples", "none", hint=hint), "sample")
                    return
                report.steps += 1
                outcome = self._step(copy.deepcopy(action), report.steps)
                if outcome is not None:
                    report.episodes += outcome[1]
                    failures = 0
            failures += outcome is None
            if outcome is not None and resets == 1 and len(opening) <= _REPLAYED_STEPS:
                try:
                    opening.append(copy.deepcopy((action, outcome[0])))
                except Exception as error:
                    # A pool could not send it either.
                    mismatch = Mismatch("a value that can be pickled", str(error))
                    findings.problem("observation", mismatch, "pickle")
                    replayable = False
        if failures >= _MAX_FAILURES:
            findings.note(f"The check ended early, after {failures} failures in a row.")
            return
        replayable = replayable and self.takes_seed and not self.described.fixed_seeds
        self._note_seeding(self._replay(opening, seed) if replayable else "")
        if not report.episodes:
            findings.note(
                f"No episode ended in {steps} steps, so an episode's end is unchecked. Try more steps."
            )
        for name in self.described.info:
            if name not in findings.info_seen:
                findings.note(f"The declared info key {name!r} never appeared.")

    def _replay(self, opening: list[tuple[Any, Any]], seed: int) -> str:
        """Run the opening again, and return how the two runs differ, or "" if they do not."""
        for step, (action, observation) in enumerate(opening):
            outcome = self._step(action, step) if step else self.reset(seed)
            if outcome is not None and differ(outcome[0], observation):
                place = f"on step {step}" if step else "in their first observation"
                return f"two runs from reset(seed={seed}) differ {place}"
            if outcome is None or outcome[1]:
                break
        return ""

    def _note_seeding(self, difference: str) -> None:
        doubts = (
            [f"The seed seems to be ignored, or some state outlasts a reset: {difference}."]
            if difference
            else []
        )
        if used := " and ".join(f"`{name}`" for name in sorted(self.generators.used)):
            doubts.append(
                f"The env seeds or draws from the global generator of {used}. Envs in one worker share that "
                "generator, so each one's episodes depend on its neighbours and on `num_workers`."
            )
        if doubts:
            remedy = "Call `super().reset(seed=seed)`, and draw from `self.np_random`."
            self.findings.note(" ".join([*doubts, remedy]))

    def _note_missing_spaces(self) -> None:
        for role in ("observation", "action"):
            if isinstance(getattr(self.described, role), Undeclared):
                self.findings.note(
                    f"The env has no `{role}_space`, so a pool passes its {role}s as they are, as NonTensor "
                    "values. To get tensors, declare the space, or subclass EnvBase and call `auto_specs_`."
                )

    def _note_spaces(self, when: str) -> None:
        for note in self.spaces.changes(when):
            self.findings.note(note)

    def _enter(self, phase: str, step: int | None) -> None:
        self.findings.phase, self.findings.step = phase, step
        if self.on_phase is not None:
            self.on_phase(phase, step)

    def reset(self, seed: int | None, **arguments: Any) -> Outcome | None:
        """Reset the env. Return None if there is nothing to go on with."""
        self._enter("reset", None)
        findings = self.findings
        seeded = {"seed": seed, "options": None} if self.takes_seed else {}
        try:
            with self.generators:
                result = self.env.reset(**seeded, **arguments)
        except (Exception, SystemExit) as error:
            if self.takes_seed and refused_seed(error):
                self.takes_seed = False
                findings.problem(
                    "reset", Mismatch("reset(seed=, options=)", str(error), hint=OLD_RESET), "call"
                )
                return self.reset(seed, **arguments)
            _raised(findings, error)
            return None
        self._note_spaces("in reset")
        return self.judge_reset(result)

    def judge_reset(self, result: Any) -> Outcome | None:
        findings = self.findings
        if is_reset(result):
            findings.info(self.described, result[1])
            observation = result[0]
        else:
            findings.problem("reset", bad_reset(result), "result")
            if result is None or inspect.iscoroutine(result):
                return None
            paired = isinstance(result, tuple | list) and len(result) == 2
            observation = result[0] if paired and not self.described.observation.is_in(result) else result
        findings.value("observation", self.described.observation, observation)
        return observation, False

    def _step(self, action: Any, step: int) -> Outcome | None:
        """Step the env. Return None if there is nothing to go on with."""
        self._enter("step", step)
        try:
            with self.generators:
                result: Any = self.env.step(action)
        except (Exception, SystemExit) as error:
            _raised(self.findings, error)
            return None
        outcome = self.judge_step(result)
        # Not on every step, since reading the bounds of an image space takes longer than most steps.
        if outcome and (outcome[1] or step.bit_count() == 1):
            self._note_spaces("in step")
        return outcome

    def judge_step(self, result: Any) -> Outcome | None:
        findings = self.findings
        if not is_step(result):
            findings.problem("step", bad_step(result), "result")
            if not (isinstance(result, tuple | list) and len(result) in (4, 5)):
                return None
            result = (*result[:3], False if len(result) == 4 else result[3], {})
        observation, reward, terminated, truncated, info = result
        findings.value("observation", self.described.observation, observation)
        findings.reward(self.described, reward)
        done = findings.flag("terminated", terminated) | findings.flag("truncated", truncated)
        findings.info(self.described, info)
        return observation, done


def _raised(findings: Findings, error: BaseException) -> None:
    if isinstance(error, Mismatch):
        findings.problem("", error, "adapter")
        return
    if isinstance(error, SpecError) and error.problems:
        # A transform met data that does not fit the specs of the env inside it.
        for problem in error.problems:
            hint = old_api_hint(error) or str(error).splitlines()[0]
            findings.problem(problem.key, Mismatch(problem.expected, problem.found, hint=hint), "inner")
        return
    frames = traceback.extract_tb(error.__traceback__)[1:]
    hint = "".join(["it raised here:\n", *traceback.format_list(frames[-3:]), old_api_hint(error)]).rstrip()
    place = [(frame.filename, frame.lineno) for frame in frames[-1:]]
    mismatch = Mismatch("no exception", f"{type(error).__name__}: {error}", hint=hint)
    findings.problem(findings.phase, mismatch, (type(error), *place))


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
