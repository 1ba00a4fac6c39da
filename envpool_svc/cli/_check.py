"""`envpool-run check`."""

from __future__ import annotations

import argparse
import math
import re
import tempfile
import textwrap
from pathlib import Path

from envpool_svc.cli._inspector import Inspector, Job
from envpool_svc.cli._outcome import FAILED, Outcome
from envpool_svc.cli._progress import progress
from envpool_svc.cli._sources import Source
from envpool_svc.cli._warnings import Warnings
from envpool_svc.envs.checking import Report
from envpool_svc.errors import Problem, WorkerDiedError
from envpool_svc.pool import AsyncEnvPool

_OWN_FRAME = re.compile(r'\s*File "(<string>|.*/envpool_(svc|workers)/)')


def check(options: argparse.Namespace, outcome: Outcome, warnings: Warnings) -> None:
    """Report every problem of the env. It runs in a worker, so a crash or a hang is one of them."""
    with progress("Checking"), tempfile.TemporaryDirectory(prefix="envpool-check-") as folder:
        job = Job(
            env=Source.of_env(options.env, options.batched),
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


def _inspect(job: Job, warnings: Warnings) -> Report:
    # The worker times each call into the env itself. To the pool, the whole check is one call.
    with AsyncEnvPool(Inspector, num_workers=1, step_timeout=math.inf) as pool:
        try:
            return pool.call("inspect", job)[0]
        finally:
            warnings.count(pool.warnings)


def _after_death(job: Job, error: WorkerDiedError) -> Report:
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
