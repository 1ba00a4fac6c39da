"""The worker's half of `envpool-run check`: a trivial env for the pool, which checks the user's on request.

The pool never sees the user's env, so one that it would refuse is checked like any other.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import json
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gymnasium

from envpool_svc.cli._advice import install_advice, user_traceback
from envpool_svc.cli._checkpoint_trial import CheckpointTrial
from envpool_svc.cli._outcome import Failure, WrongCall
from envpool_svc.cli._sources import Source, build
from envpool_svc.envs.checking import Findings, Report, inspect_batch, inspect_env
from envpool_svc.envs.internal import adapt, build_batch
from envpool_svc.errors import Problem
from envpool_svc.runner.factories import require_fit

_RECORD_BYTES = 128
_BATCH_SIZE = 5  # Few observations have this size, so a missing leading dimension shows.


@dataclass(frozen=True)
class Job:
    """What to check. The worker keeps its place in files of `folder`, which outlast a crash."""

    env: Source
    env_kwargs: dict[str, Any]
    policy: Source | None
    steps: int
    seed: int
    start_timeout: float
    step_timeout: float
    folder: Path

    def limit(self, phase: str) -> float:
        """Return the seconds that `phase` may take."""
        return self.start_timeout if phase in ("import", "factory") else self.step_timeout

    def last_record(self) -> tuple[str, int | None, Report]:
        """Return the phase and step that the worker began last, and what it had found by then."""
        report: Report = pickle.loads((self.folder / "report").read_bytes())
        phase, step, report.steps, report.episodes = json.loads((self.folder / "place").read_text())
        return phase, step, report

    def stuck_stack(self) -> str:
        """Return the worker's stack if it hung, and otherwise nothing."""
        return (self.folder / "stack").read_text(errors="replace")


class Inspector(gymnasium.Env[Any, Any]):
    """An env that is never stepped."""

    def __init__(self) -> None:
        self.observation_space = self.action_space = gymnasium.spaces.Discrete(1)

    def inspect(self, job: Job) -> Report:
        """Build, check and close the env. A hang ends this process, with its stack in the job's folder."""
        with open(job.folder / "place", "wb") as place, open(job.folder / "stack", "wb") as stack:
            try:
                return _Inspection(job, place, stack).run()
            finally:
                faulthandler.cancel_dump_traceback_later()


class _Inspection:
    def __init__(self, job: Job, place: BinaryIO, stack: BinaryIO) -> None:
        self._job, self._place, self._stack = job, place, stack
        self._findings = Findings()
        self._saved = -1

    def run(self) -> Report:
        job, findings = self._job, self._findings
        self._enter(phase := "import")
        policy = _load_policy(job.policy) if job.policy else None
        try:
            # Gymnasium's own checker would raise at the first problem, and hide the others.
            factory = job.env.load() if job.env.batched else job.env.load(disable_env_checker=True)
            self._enter(phase := "factory")
            made = self._make(factory)
        except WrongCall:
            raise
        except (Exception, SystemExit) as error:
            return _raised(findings.report, phase, error)
        env: Any = None
        # `inspect_env` meets the same error, and makes it a finding.
        with contextlib.suppress(Exception):
            made = env = self._adapt(made)
        inspect: Any = inspect_batch if job.env.batched else inspect_env
        inspect(made, steps=job.steps, seed=job.seed, policy=policy, on_phase=self._enter, findings=findings)
        if env is None:
            return findings.report
        trial = CheckpointTrial(lambda: self._enter("checkpoint"))
        if not findings.report.problems:
            trial.run(env, job.steps, job.seed, policy)
        self._enter("close")
        try:
            env.close()
        except (Exception, SystemExit) as error:
            _raised(findings.report, "close", error)
        if not findings.report.problems:
            self._enter("factory")
            findings.report.checkpoints = trial.verdict(lambda: self._adapt(self._make(factory)))
        return findings.report

    def _make(self, factory: Callable[..., Any]) -> Any:
        batched = self._job.env.batched
        kwargs = self._job.env_kwargs | ({"num_envs": _BATCH_SIZE} if batched else {})
        require_fit(factory, kwargs, batched)
        make = functools.partial(build, factory, 0, kwargs)
        return build_batch(make, _BATCH_SIZE) if batched else make()

    def _adapt(self, made: Any) -> Any:
        return made if self._job.env.batched else adapt(made)

    def _enter(self, phase: str, step: int | None = None) -> None:
        report = self._findings.report
        if (found := len(report.problems) + len(report.notes) + len(report.hints)) != self._saved:
            self._saved = found
            (self._job.folder / "report").write_bytes(pickle.dumps(report))
        record = json.dumps([phase, step, report.steps, report.episodes])
        os.pwrite(self._place.fileno(), record.ljust(_RECORD_BYTES).encode(), 0)
        # This timer is a C thread, so it fires while the env holds the GIL too.
        faulthandler.dump_traceback_later(self._job.limit(phase), exit=True, file=self._stack)


def _load_policy(source: Source) -> Callable[[Any], Any]:
    """Return the policy, whose errors end the command: they are not the env's."""
    policy = source.load_policy()

    def act(observation: Any) -> Any:
        try:
            return policy(observation)
        except (Exception, SystemExit) as error:
            raise Failure(
                f"The policy failed. For `check` it takes one observation.\n{user_traceback(error)}"
            ) from error

    return act


def _raised(report: Report, phase: str, error: BaseException) -> Report:
    report.problems.append(Problem(phase, "no exception", f"{type(error).__name__}: {error}", phase))
    report.hints += filter(None, [user_traceback(error), install_advice(error)])
    return report
