"""`envpool-run schema` and `envpool-run check`, the two commands that describe an env."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import functools
import json
import math
import os
import pickle
import re
import tempfile
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gymnasium
import numpy as np

from envpool_svc.cli._checkpoint_trial import CheckpointTrial
from envpool_svc.cli._opening import open_pool
from envpool_svc.cli._outcome import (
    FAILED,
    Failure,
    Outcome,
    Warnings,
    WrongCall,
    install_advice,
    progress,
    user_traceback,
)
from envpool_svc.cli._sources import Source, build
from envpool_svc.engine import Codec, Engine, Work
from envpool_svc.envs.checking import Findings, Report, inspect_env
from envpool_svc.envs.internal import adapt, build_batch
from envpool_svc.errors import EnvPoolError, Problem, WorkerDiedError
from envpool_svc.pool import AsyncEnvPool
from envpool_svc.protocol import DONE
from envpool_svc.runner.factories import require_fit

_MAX_STEPS = 1000
_MAX_SECONDS = 1.0
_OWN_FRAME = re.compile(r'\s*File "(<string>|.*/envpool_(svc|workers)/)')
_RECORD_BYTES = 128
_BATCH_SIZE = 5  # Few observations have this size, so a missing leading dimension shows.


def schema(options: argparse.Namespace, outcome: Outcome, warnings: Warnings) -> None:
    """Report the schema, after a short run that shows which info keys there are."""
    timeout = None if options.num_workers == 0 else options.step_timeout
    with progress("Starting"), open_pool(options, step_timeout=timeout) as pool:
        # An env that cannot step still has a schema, and that is when its author needs to see it.
        try:
            _step_a_little(pool._engine)
        except NotImplementedError:
            outcome.data["note"] = "The action space has no `sample` method, so some info keys may be unseen."
        except EnvPoolError as error:
            outcome.data["note"] = (
                f"A short run failed, so some info keys may be unseen: {str(error).partition(chr(10))[0]}\n"
                "Run `envpool-run check` on this env to list every problem."
            )
        outcome.text = "\n".join(filter(None, [str(pool.schema), outcome.data.get("note")]))
        outcome.data = pool.schema.to_dict() | outcome.data
        warnings.count(pool.warnings)


def _step_a_little(engine: Engine) -> None:
    """Step to the end of an episode, if that is quick. The engine does it without importing torch."""
    rows = np.arange(engine.num_envs)
    engine.reset(None, 0)
    deadline = time.monotonic() + _MAX_SECONDS
    for _ in range(_MAX_STEPS):
        engine.step(Codec(), Work(None, engine.random.draw(rows)))
        if engine.table[DONE].any() or time.monotonic() > deadline:
            return


def check(options: argparse.Namespace, outcome: Outcome, warnings: Warnings) -> None:
    """Report every problem of the env. It runs in a worker, so a crash or a hang is one of them."""
    with progress("Checking"), tempfile.TemporaryDirectory(prefix="envpool-check-") as folder:
        job = CheckJob(
            env=Source.of_env(options.env, options.batched, options.python),
            env_kwargs=options.env_kwargs,
            policy=Source.of_callable(options.policy) if options.policy is not None else None,
            steps=options.steps,
            seed=options.seed,
            start_timeout=options.start_timeout,
            step_timeout=options.step_timeout,
            folder=Path(folder),
        )
        try:
            report = _inspect(job, warnings)
        except WorkerDiedError as error:
            if not any(job.folder.iterdir()):
                raise
            report = _after_death(job, error)
    outcome.text = f"{options.env}: {report}"
    outcome.data = {"ok": not report.problems, **report.to_dict()}
    outcome.status = FAILED if report.problems else 0


def _inspect(job: CheckJob, warnings: Warnings) -> Report:
    # The worker times each call into the env itself. To the pool, the whole check is one call.
    with AsyncEnvPool(Inspector, num_workers=1, step_timeout=math.inf) as pool:
        try:
            return pool.call("inspect", job)[0]
        finally:
            warnings.count(pool.warnings)


def _after_death(job: CheckJob, error: WorkerDiedError) -> Report:
    """Return a report of the crash or hang, and of what was found before it."""
    phase, step, report = job.last_record()
    if stack := job.stuck_stack():
        flag = "--start-timeout" if phase in ("import", "factory") else "--step-timeout"
        problem = Problem(phase, f"an answer within {job.limit(phase):g} s", "a hang", phase, step)
        frames = [line for line in stack.splitlines()[1:] if not _OWN_FRAME.match(line)]
        where = textwrap.indent("\n".join(frames), "  ")
        hints = [f"{phase}: it was stuck here:\n{where}", f"If it is slow and not stuck, raise {flag}."]
    else:
        problem = Problem(
            phase, "no crash", f"a crash: {error._cause.removeprefix('was ') or 'it ended'}", phase, step
        )
        hints = [f"{phase}: the worker ended. Anything that it printed, such as its stack, is above."]
    report.problems.append(problem)
    report.hints += hints
    return report


@dataclass(frozen=True)
class CheckJob:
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
    """A trivial env for the pool, which checks the user's env in the worker when it is asked to.

    The pool never sees the user's env, so an env that it would refuse is checked like any other.
    """

    def __init__(self) -> None:
        self.observation_space = self.action_space = gymnasium.spaces.Discrete(1)

    def inspect(self, job: CheckJob) -> Report:
        """Build, check and close the env. A hang ends this process, with its stack in the job's folder."""
        with open(job.folder / "place", "wb") as place, open(job.folder / "stack", "wb") as stack:
            try:
                return _Inspection(job, place, stack).run()
            finally:
                faulthandler.cancel_dump_traceback_later()


class _Inspection:
    def __init__(self, job: CheckJob, place: BinaryIO, stack: BinaryIO) -> None:
        self._job, self._place, self._stack = job, place, stack
        self._findings = Findings()
        self._saved = -1

    def run(self) -> Report:
        job, findings = self._job, self._findings
        trial = CheckpointTrial(lambda: self._enter("checkpoint"))
        self._enter(phase := "import")
        policy = _load_policy(job.policy) if job.policy else None
        try:
            # Gymnasium's own checker would raise at the first problem, and hide the others.
            factory = job.env.load() if job.env.batched else job.env.load(disable_env_checker=True)
            self._enter(phase := "factory")
            made = trial.build(lambda: self._adapt_if_possible(self._make(factory)))
        except WrongCall:
            raise
        except (Exception, SystemExit) as error:
            return _raised(findings.report, phase, error)
        env: Any = None
        # `inspect_env` meets the same error, and makes it a finding.
        with contextlib.suppress(Exception):
            made = env = self._adapt(made)
        inspect_env(
            made, steps=job.steps, seed=job.seed, policy=policy, on_phase=self._enter, findings=findings
        )
        if env is None:
            return findings.report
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

    def _adapt_if_possible(self, made: Any) -> Any:
        with contextlib.suppress(Exception):
            return self._adapt(made)
        return made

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
