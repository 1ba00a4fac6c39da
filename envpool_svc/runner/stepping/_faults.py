"""Shows the parent what a worker is doing, and tells it what has gone wrong."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from envpool_svc.envs.internal import old_api_hint
from envpool_svc.errors import Problem, SpecError
from envpool_svc.protocol import METERS, Meter, Table, name
from envpool_svc.protocol.messages import Caught, Raised, Refused
from envpool_svc.protocol.segment import ENV, PHASE, PHASE_NAMES, RESET, SINCE, STEP
from envpool_svc.runner.stepping._neighbours import SameObjectError, Turns
from envpool_svc.runner.stepping._outbox import Outbox
from envpool_svc.specs.internal import Mismatch

_MAX_CHARACTERS = 20_000
_STEP_PHASES = (RESET, STEP)


class Faults:
    """Turns an env's exception into a message that says which env it was, and what that was doing.

    Attributes:
        status: the worker's status in the segment, by which the parent also judges timeouts and deaths.
        outbox: what the worker has yet to send.
        turns: gives each env the process-wide state that is its own.
        table: the worker's rows, once there are any.
        in_step: whether the worker is in a step, and not in a request.
        failed: the envs that have failed in this step.
    """

    def __init__(self, status: memoryview[float], outbox: Outbox, envs: range, is_batched: bool) -> None:
        self._is_batched = is_batched
        self.status, self.outbox, self._envs = status, outbox, envs
        self.turns = Turns(status, envs)
        self.table = Table()
        self.in_step = False
        self.failed: set[int] = set()

    def unit_of(self, rows: Any) -> int:
        """Return the row that stands for `rows`: a single env's own, or 0 for any rows of a batch."""
        return 0 if self._is_batched else rows

    def has_failed(self, row: int) -> bool:
        """Whether the env of `row` has failed in this step."""
        return self._envs[row] in self.failed

    def show(self, row: int, phase: int) -> float:
        """Show that the worker now enters `phase` for the env of `row`, and return the time."""
        self.status[SINCE] = now = perf_counter()
        self.status[ENV] = row
        self.status[PHASE] = phase
        if self.turns.before_step or not (self.in_step and phase in _STEP_PHASES):
            self.turns.enter()
        return now

    @contextlib.contextmanager
    def attempt(self, row: int, phase: int, doing: str = "") -> Iterator[None]:
        """Run a block for the env of `row`, and report what it raises."""
        self.show(row, phase)
        try:
            yield
        except BaseException as error:
            self.report(row, error, doing)

    def report(self, row: Any, error: BaseException, doing: str = "", step_writes: int | None = None) -> None:
        """Tell the parent that an env has failed. `doing` is by default the phase that is shown.

        `step_writes` is given when only the automatic reset after a step has failed. It is the number of
        values that the outbox held when that step was complete.
        """
        if isinstance(error, KeyboardInterrupt | GeneratorExit):
            raise error
        row = self.unit_of(row)  # A batch fails as a whole, under the name of its first env.
        if step_writes is not None:
            del self.outbox.writes[step_writes:]
            self.outbox.flush()
        elif self._is_batched:
            self.outbox.writes.clear()
        else:
            self.outbox.drop(row)
        env, phase = self._envs[row], PHASE_NAMES[int(self.status[PHASE])]
        fault: Raised | Refused
        if isinstance(error, Mismatch):
            step = int(self.table[METERS][row, Meter.STEPS]) + 1 if phase == "step" else None
            problem = Problem(name(error.path) or "result", error.expected, error.found, phase, step)
            fault = Refused(env, [problem], error.hint)
        elif isinstance(error, SpecError) and error.problems and phase not in ("call", "close"):
            # This comes from describing the env, or from a transform that found the inner env's data unfit.
            fault = Refused(env, error.problems, str(error))
        else:
            fault = _raised(env, doing or phase, error)
        if self.in_step:
            self.failed.update(self._envs if self._is_batched else [env])
        self.outbox.emit(fault._replace(in_step=self.in_step, after_step=step_writes is not None))


def _raised(env: int, doing: str, error: BaseException) -> Raised:
    summary = "".join(traceback.format_exception_only(error)).strip()[:_MAX_CHARACTERS]
    # Frames of this package come first and tell the user nothing.
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames.tb_frame.f_globals.get("__name__", "")):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))[-_MAX_CHARACTERS:]
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(frames)]
    origin = " ".join([type(error).__qualname__, *places[-1:]])
    hint = error.hint if isinstance(error, SameObjectError) else old_api_hint(error)
    return Raised(env, doing, summary, text, Caught(error), hint, origin=origin)


def _is_ours(module: str) -> bool:
    return module.startswith(("envpool_svc.runner.", "contextlib"))
