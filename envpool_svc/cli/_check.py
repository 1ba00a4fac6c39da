"""`envpool-run schema` and `envpool-run check`, the two commands that describe an env."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import math
import os
import pickle
import re
import tempfile
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from envpool_svc.cli._checkpoint_trial import CheckpointTrial
from envpool_svc.cli._opening import open_pool
from envpool_svc.cli._outcome import (
    FAILED,
    Outcome,
    WrongCall,
    install_advice,
    progress,
    user_code,
    user_traceback,
)
from envpool_svc.cli._sources import Source
from envpool_svc.engine import Codec, Engine, Work
from envpool_svc.envs.checking import Findings, Report, inspect_env
from envpool_svc.envs.internal import Batch, adapt, build_batch
from envpool_svc.errors import EnvPoolError, Problem, WorkerDiedError
from envpool_svc.pool import AsyncEnvPool
from envpool_svc.protocol import DONE
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.saving import Builder

_MAX_STEPS = 1000
_MAX_SECONDS = 1.0
_OWN_FRAME = re.compile(r'\s*File "(<string>|.*/envpool_(svc|workers)/)')
_STARTING = ("import", "factory")
_BATCH_SIZE = 5  # Few observations have this size, so a missing leading dimension shows.


def schema(options: argparse.Namespace, outcome: Outcome) -> None:
    """Report the schema, after a short run that shows which info keys there are."""
    with progress("Starting"), open_pool(options, outcome) as pool:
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


def _step_a_little(engine: Engine) -> None:
    """Step to the end of an episode, if that is quick. The engine does it without importing torch."""
    rows = np.arange(engine.num_envs)
    engine.reset(None, 0)
    deadline = time.monotonic() + _MAX_SECONDS
    for _ in range(_MAX_STEPS):
        engine.step(Codec(), Work(None, engine.random.draw(rows)))
        if engine.table[DONE].any() or time.monotonic() > deadline:
            return


def check(options: argparse.Namespace, outcome: Outcome) -> None:
    """Report every problem of the env. It runs in a worker, so a crash or a hang is one of them."""
    with progress("Checking"), tempfile.TemporaryDirectory(prefix="envpool-check-") as folder:
        inspection = Inspection(options, Path(folder))
        # The pool only provides the worker. It has a stock env, since it might refuse the user's. The worker
        # times each call into the user's env itself, so to the pool the whole check is one call.
        with AsyncEnvPool("CartPole-v1", num_workers=1, step_timeout=math.inf) as pool:
            try:
                report = pool.map(inspection.run)[0]
            except WorkerDiedError as error:
                report = inspection.report_after(error)
            finally:
                outcome.add_pool_warnings(pool.warnings)
    outcome.text = f"{options.env}: {report}"
    outcome.data = {"ok": not report.problems, **report.to_dict()}
    outcome.status = FAILED if report.problems else 0


class Inspection:
    """One check of an env. The worker runs it, and keeps its progress in `folder`, which outlasts a crash."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        self._env = Source.of_env(options.env, options.batched, options.python)
        self._policy = None if options.policy is None else Source.of_callable(options.policy)

    def run(self, stock_env: object) -> Report:
        """Build, check and close the env. A hang ends this process, with its stack in the folder."""
        self._findings, self._builder = Findings(), Builder()
        with (
            open(self._folder / "progress", "wb") as self._progress,
            open(self._folder / "stack", "wb") as self._stack,
        ):
            try:
                self._inspect(self._findings.report)
            finally:
                faulthandler.cancel_dump_traceback_later()
        return self._findings.report

    def report_after(self, death: WorkerDiedError) -> Report:
        """Return a report of the worker's crash or hang, and of what it had found before."""
        if not any(self._folder.iterdir()):
            raise death
        phase, step, report = pickle.loads((self._folder / "progress").read_bytes())
        if stack := (self._folder / "stack").read_text(errors="replace"):
            flag = "--start-timeout" if phase in _STARTING else "--step-timeout"
            expected, found = f"an answer within {self._seconds_for(phase):g} s", "a hang"
            frames = [line for line in stack.splitlines()[1:] if not _OWN_FRAME.match(line)]
            where = textwrap.indent("\n".join(frames), "  ")
            hints = [f"{phase}: it was stuck here:\n{where}", f"If it is slow and not stuck, raise {flag}."]
        else:
            expected, found = "no crash", f"a crash: {death._cause.removeprefix('was ') or 'it ended'}"
            hints = [f"{phase}: the worker ended. Anything that it printed, such as its stack, is above."]
        report.problems.append(Problem(phase, expected, found, phase, step))
        report.hints += hints
        return report

    def _inspect(self, report: Report) -> None:
        steps, seed = self._options.steps, self._options.seed
        trial = CheckpointTrial(lambda: self._enter("checkpoint"))
        self._enter(phase := "import")
        # The policy's errors are not the env's, so they end the command.
        guard = user_code("The policy failed. For `check` it takes one observation.")
        policy = guard(self._policy.load_policy()) if self._policy else None
        try:
            # Gymnasium's own checker would raise at the first problem, and hide the others.
            factory = self._env.load() if self._env.batched else self._env.load(disable_env_checker=True)
            self._enter(phase := "factory")
            env = self._build(factory)
        except WrongCall:
            raise
        except (Exception, SystemExit) as error:
            _add_exception(report, phase, error)
            return
        inspect_env(env, steps=steps, seed=seed, policy=policy, on_phase=self._enter, findings=self._findings)
        if not isinstance(env, gymnasium.Env | Batch):
            return
        if not report.problems:
            trial.run(env, steps, seed, policy)
        self._enter("close")
        try:
            env.close()
        except (Exception, SystemExit) as error:
            _add_exception(report, "close", error)
        if not report.problems:
            self._enter("factory")
            report.checkpoints = trial.verdict(lambda: self._build(factory))

    def _build(self, factory: Callable[..., Any]) -> Any:
        """Return a new env, built as in a pool."""
        batched = self._env.batched
        kwargs = self._options.env_kwargs | ({"num_envs": _BATCH_SIZE} if batched else {})
        make = Factories(lambda env: (factory, kwargs), batched).bind(0)
        return self._builder.build_alone(0, make, self._adapted)

    def _adapted(self, make: Callable[[], Any]) -> Any:
        if self._env.batched:
            return build_batch(make, _BATCH_SIZE)
        env = make()
        # `inspect_env` meets the same error, and makes it a finding.
        with contextlib.suppress(Exception):
            env = adapt(env)
        return env

    def _enter(self, phase: str, step: int | None = None) -> None:
        # A pickle marks its own end, so the rest of a longer record before it does no harm.
        os.pwrite(self._progress.fileno(), pickle.dumps((phase, step, self._findings.report)), 0)
        # This timer is a C thread, so it fires while the env holds the GIL too.
        faulthandler.dump_traceback_later(self._seconds_for(phase), exit=True, file=self._stack)

    def _seconds_for(self, phase: str) -> float:
        return self._options.start_timeout if phase in _STARTING else self._options.step_timeout


def _add_exception(report: Report, phase: str, error: BaseException) -> None:
    report.problems.append(Problem(phase, "no exception", f"{type(error).__name__}: {error}", phase))
    report.hints += filter(None, [user_traceback(error), install_advice(error)])
