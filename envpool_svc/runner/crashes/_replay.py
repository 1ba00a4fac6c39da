"""Replays a record on a new env, and notices if that takes another course."""

from __future__ import annotations

import contextlib
import pickle
import textwrap
import warnings
from typing import Any, NoReturn

import numpy as np

from envpool_svc.common import unpickle
from envpool_svc.envs.checking import Findings
from envpool_svc.envs.internal import adapt, borrowed_generators, is_reset, is_step, set_global_generators
from envpool_svc.envs.snapshots import apply_settings, prepare_restore, trust_for, upgrade_snapshot
from envpool_svc.errors import EnvPoolError, SpecError
from envpool_svc.runner.crashes._log import CALL, RAISED, RAW_STEP, RESET, RETURNED, Entry, outcome_of
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.saving import Builder


def replay(crash: Any, alone: bool) -> NoReturn:
    """Raise what the env of a CrashRecord raised, or else an EnvPoolError on how the replay differed."""
    snapshot, generators, *settings = pickle.loads(crash.start)  # Format 1 has no settings.
    with borrowed_generators():
        if worker_init := unpickle(crash.worker_init):
            worker_init()
        factories = Factories(lambda env: (unpickle(crash.factory), unpickle(crash.kwargs)))
        if alone and settings:
            apply_settings(*settings)
        env = Builder().build_alone(crash.env, factories.bind(crash.env), lambda make: adapt(make()))
        if snapshot:
            prepare_restore(env, upgrade_snapshot(snapshot), trust_for(env, True), is_clone=True)()
        set_global_generators(generators)
        left_out = [name for _, name in snapshot["left_out"]] if snapshot else ["the env's state"]
        # After an exception the env stays open, for the debugger.
        difference = _Replay(crash, env, left_out).run()
        with contextlib.suppress(Exception):
            env.close()
    raise EnvPoolError(difference, [crash.env])


class _Replay:
    def __init__(self, crash: Any, env: Any, left_out: list[str]) -> None:
        self.env, self._crash, self._left_out = env, crash, left_out
        self._steps = self._resets = 0
        self._like: Any = None
        self._first_difference = ""

    def run(self) -> str:
        """Raise what the crash raised, or else return how the replay differed."""
        *earlier, last = self._crash.entries
        for entry in earlier:
            try:
                result = self._apply(entry)
            except Exception as error:
                if entry.outcome[0] != RAISED:
                    self._differ(f"raised {type(error).__name__}")
                    raise EnvPoolError(self._another_course(), [self._crash.env]) from error
            else:
                self._compare(entry, result)
        try:
            result = self._apply(last)
        except BaseException as error:
            if last.outcome[0] == RETURNED or type(error).__name__ not in self._crash.summary:
                self._differ(f"raised {type(error).__name__}")
            self._warn_of_difference()
            raise
        self._compare(last, result)
        if self._crash.problems and self._is_refused(last, result):
            self._warn_of_difference()
            raise SpecError(
                f"env {self._crash.env} {self._crash.summary}", self._crash.problems, [self._crash.env]
            )
        self._differ("did not fail")
        return self._another_course()

    def _apply(self, entry: Entry) -> Any:
        if entry.kind == CALL:
            function, arguments = map(unpickle, pickle.loads(entry.data))
            return function(self.env, *arguments)
        if entry.kind == RESET:
            self._resets, self._steps = self._resets + 1, 0
            return self.env.reset(**unpickle(entry.data))
        if entry.kind == RAW_STEP:
            action = np.frombuffer(entry.data, self._like.dtype).reshape(self._like.shape).copy()
            action = action[()] if isinstance(self._like, np.generic) else action
        else:
            action = self._like = unpickle(entry.data)
        self._steps += 1
        return self.env.step(action)

    def _compare(self, entry: Entry, result: Any) -> None:
        if entry.outcome[0] != RETURNED:
            self._differ("did not fail")
        elif entry.kind != CALL and outcome_of(result) != entry.outcome:
            self._differ("gave another observation or reward")

    def _differ(self, how: str) -> None:
        episode = f"replayed episode {self._resets}" if self._resets else "the replay"
        self._first_difference = self._first_difference or f"it {how} at step {self._steps} of {episode}"

    def _warn_of_difference(self) -> None:
        if self._first_difference:
            warnings.warn(self._another_course(), stacklevel=2)

    def _another_course(self) -> str:
        cause = "The env may depend on the clock, a file, or a global that other envs or processes change."
        cause += " A record also lacks text that was set in a module, since that may be a secret."
        if self._left_out:
            cause = f"The record lacks {', '.join(self._left_out)}, which could not be captured."
        return (
            f"The replay of env {self._crash.env} took another course: {self._first_difference}. {cause}\n"
            f"In the pool it {textwrap.shorten(self._crash.summary, 300)}"
        )

    def _is_refused(self, entry: Entry, result: Any) -> bool:
        """Whether the checker finds fault with the last result."""
        if not (is_reset(result) if entry.kind == RESET else is_step(result)):
            return True
        findings = Findings()
        findings.result(unpickle(self._crash.specs), result)
        return bool(findings.report.problems)
