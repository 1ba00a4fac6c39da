"""The checker: steps an env or a batch, and lists every way in which it breaks its specs.

Only `check_env_specs` is public. The others are not in `internal`, because every worker imports that module.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import numbers
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from envpool_svc.envs._adapt import adapt
from envpool_svc.envs._batches import Batch, take_rows
from envpool_svc.envs._convention import (
    ChildTraceback,
    bad_reset,
    bad_step,
    ended_twice,
    ignored_mask,
    is_reset,
    is_step,
    old_api_hint,
    reset_signature_hint,
)
from envpool_svc.envs._describe import DeclaringEnv, describe
from envpool_svc.envs._generators import borrowed_generators
from envpool_svc.envs._report import Findings, Report
from envpool_svc.envs.masks import action_masks
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Composite, Spec, from_gymnasium
from envpool_svc.specs.internal import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    Description,
    Mismatch,
    Undeclared,
    as_numbers,
    assemble,
    leaves,
)

Policy = Callable[[Any], Any]
OnPhase = Callable[[str, int | None], None]
Outcome = tuple[Any, int]
"""An observation, and the number of episodes that have ended with it."""

_REPLAYED_STEPS = 10
_MAX_FAILURES = 3
"""After so many resets or steps in a row have given nothing to go on with, the run ends."""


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
        raise ValueError(
            f"`steps` must be 1 or more and `seed` an integer of 0 or more, not {steps} and {seed!r}."
        )
    # Gymnasium and `random` refuse NumPy's integers.
    seed, findings = int(seed), findings or Findings()
    env = None
    with borrowed_generators(seed):
        try:
            env = made if isinstance(made, Batch) else adapt(made)
            described = env.description if isinstance(env, Batch) else describe(env)
        except SpecError as error:
            findings.report.problems += error.problems or [Problem("env", "usable specs", str(error), "spec")]
            findings.hint(str(error))
        except Exception as error:
            if env is None and isinstance(error, TypeError):
                findings.problem("env", Mismatch("one env", type(made).__name__, hint=str(error)), "type")
            else:
                _raised(findings, error)
        else:
            _CheckRun(env, described, findings, on_phase).check(steps, seed, policy)
    return findings.report


class _CheckRun:
    """Drives one env or batch, and goes on past its faults where it can, so that one report has them all."""

    def __init__(
        self, env: Any, described: Description, findings: Findings, on_phase: OnPhase | None
    ) -> None:
        self._env, self._described, self._findings, self._on_phase = env, described, findings, on_phase
        self._rows = env.num_envs if isinstance(env, Batch) else None
        self._lead = () if self._rows is None else (self._rows,)
        self._done = np.zeros(self._lead, np.bool_)
        self._takes_seed = True
        # The innermost env too, since a wrapper that sets its own space hides a change below it.
        self._first_specs = [(layer, _specs(layer)) for layer in (env, env.unwrapped)]
        self._changed_spaces: set[str] = set()
        self._masks = action_masks(described, described.info)
        self._info: Any = {}

    def check(self, steps: int, seed: int, policy: Policy | None) -> None:
        findings, report, rng = self._findings, self._findings.report, np.random.default_rng(seed)
        # The opening of the first episode, as pairs of action and observation, to be replayed.
        opening: list[tuple[Any, Any]] = []
        resets = failures = 0
        replayable = True
        outcome: Outcome | None = None
        self._note_missing_spaces()
        while report.steps < steps and failures < _MAX_FAILURES:
            action = None
            if outcome is None or (outcome[1] and not self._lead):
                outcome = self._reset(None if resets else seed)
                resets += 1
            elif policy is None and isinstance(self._described.action, Undeclared):
                findings.note("No step was checked, since no action can be drawn at random. Pass a policy.")
                return
            else:
                try:
                    action = self._draw(outcome[0], rng) if policy is None else policy(outcome[0])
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
        if replayable and self._takes_seed and not self._described.fixed_seeds:
            self._replay(opening, seed)
        if not report.episodes:
            findings.note(
                f"No episode ended in {steps} steps, so an episode's end is unchecked. Try more steps."
            )
        for name in self._described.info:
            if name not in findings.info_seen:
                findings.note(f"The declared info key {name!r} never appeared.")

    def _draw(self, observation: Any, rng: np.random.Generator) -> Any:
        """Return a random action that the masks allow."""
        spec = self._described.action
        drawn = {path: leaf.rand(self._lead, rng=rng) for path, leaf in leaves(spec)}
        for mask in self._masks:
            # A mask that is absent or malformed is a finding of its own.
            with contextlib.suppress(LookupError, TypeError, ValueError):
                allowed = observation if mask.role == "observation" else self._info
                for key in mask.path:
                    allowed = allowed[int(key) if isinstance(allowed, tuple) else key]
                rows = np.s_[...] if self._lead else None
                action = np.array(drawn[mask.action_path])
                mask.apply(action[rows], np.asarray(allowed)[rows], lambda some: rng.random(len(some)))
                drawn[mask.action_path] = action[()]
        return assemble(spec, drawn)

    def _replay(self, opening: list[tuple[Any, Any]], seed: int) -> None:
        """Run the opening again, and note it if the two runs differ."""
        for step, (action, observation) in enumerate(opening):
            outcome = self._step(action, step) if step else self._reset(seed)
            if outcome is not None and differ(outcome[0], observation):
                place = f"on step {step}" if step else "in their first observation"
                self._findings.note(
                    f"The seed seems to be ignored, or some state outlasts a reset: two runs from "
                    f"reset(seed={seed}) differ {place}. "
                    "Call `super().reset(seed=seed)`, and draw from `self.np_random`."
                )
                return
            if outcome is None or outcome[1]:
                return

    def _note_missing_spaces(self) -> None:
        for role in ("observation", "action"):
            if isinstance(getattr(self._described, role), Undeclared):
                self._findings.note(
                    f"The env has no `{role}_space`, so a pool passes its {role}s as they are, as NonTensor "
                    "values. To get tensors, declare the space, or subclass EnvBase and call `auto_specs_`."
                )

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

    def _reset(self, seed: int | None, **arguments: Any) -> Outcome | None:
        """Reset the env. Return None if there is nothing to go on with."""
        self._enter("reset", None)
        findings, spec = self._findings, self._described.observation
        seeded = {"seed": seed, "options": None} if self._takes_seed else {}
        try:
            result = self._env.reset(**seeded, **arguments)
        except (Exception, SystemExit) as error:
            if self._takes_seed and (hint := reset_signature_hint(error)):
                self._takes_seed = False
                findings.problem("reset", Mismatch("reset(seed=, options=)", str(error), hint=hint), "call")
                return self._reset(seed, **arguments)
            _raised(findings, error)
            return None
        self._note_changed_spaces()
        self._done = np.zeros(self._lead, np.bool_)
        if is_reset(result, batched=bool(self._lead)):
            observation, self._info = result
        else:
            findings.problem("reset", bad_reset(result), "result")
            if result is None or inspect.iscoroutine(result) or self._lead:
                return None
            paired = isinstance(result, tuple | list) and len(result) == 2
            observation, self._info = result[0] if paired and not spec.is_in(result) else result, {}
        findings.value("observation", spec, observation, self._rows)
        findings.info(self._described, self._info, self._rows)
        return observation, 0

    def _step(self, action: Any, step: int) -> Outcome | None:
        """Step the env. Return None if there is nothing to go on with."""
        self._enter("step", step)
        findings, described, rows = self._findings, self._described, self._rows
        try:
            result: Any = self._env.step(action)
        except (Exception, SystemExit) as error:
            _raised(findings, error)
            return None
        if not is_step(result, batched=bool(self._lead)):
            findings.problem("step", bad_step(result), "result")
            if not (isinstance(result, tuple | list) and len(result) in (4, 5)):
                return None
            result = (*result[:3], np.zeros(self._lead, np.bool_)[()] if len(result) == 4 else result[3], {})
        observation, reward, terminated, truncated, self._info = result
        findings.value("observation", described.observation, observation, rows)
        findings.reward(described, reward, rows)
        done = findings.flag("terminated", terminated, rows) | findings.flag("truncated", truncated, rows)
        findings.info(described, self._info, rows)
        # Not on every step, since reading the bounds of an image space takes longer than most steps.
        if done.any() or step.bit_count() == 1:
            self._note_changed_spaces()
        return self._autoreset(observation, done) if self._lead else (observation, int(done))

    def _autoreset(self, observation: Any, done: np.ndarray) -> Outcome | None:
        """Judge how a batch begins new episodes in the rows that are `done`."""
        findings, mode, ended = self._findings, self._described.autoreset, done.nonzero()[0]
        if mode == NEXT_STEP and (done & self._done).any():
            findings.problem("", ended_twice(), "autoreset")
        self._done = done
        if mode == SAME_STEP and len(ended):
            with findings.judging("", "autoreset"):
                last, last_info, _ = self._env.episode_ends(self._info, ended)
                findings.value("final observation", self._described.observation, last, len(ended))
                findings.info(self._described, last_info, self._rows)
        elif mode == DISABLED and len(ended):
            before, others = copy.deepcopy(observation), (~done).nonzero()[0]
            if (outcome := self._reset(None, mask=done)) is None:
                return None
            observation = outcome[0]
            # A wrong number of rows has been listed already.
            with contextlib.suppress(Mismatch, ValueError):
                if differ(*(take_rows(each, others, len(done), ()) for each in (before, observation))):
                    findings.problem("", ignored_mask(), "autoreset")
        return observation, len(ended)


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
    lines = traceback.format_list(frames[-3:])
    if isinstance(error.__cause__, ChildTraceback):
        lines = [f"{error.__cause__}\n"]
    hint = "".join(["it raised here:\n", *lines, old_api_hint(error)]).rstrip()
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


def _specs(layer: Any) -> dict[str, Spec]:
    """Return what one layer of an env declares at this moment, by the names that a note gives them."""
    specs: dict[str, Spec] = {}
    # Under a wrapper, an env may have no spaces, or ones that no spec can stand for.
    with contextlib.suppress(Exception):
        if isinstance(layer, DeclaringEnv):
            specs = layer._current_specs()
        else:
            for role in ("observation", "action"):
                specs[f"{role} space"] = from_gymnasium(getattr(layer, f"{role}_space"))
    # A Composite is copied, since the env may edit it in place.
    return {name: spec.copy() if isinstance(spec, Composite) else spec for name, spec in specs.items()}
