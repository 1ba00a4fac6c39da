"""One env's thread, and its task on the worker's event loop."""

from __future__ import annotations

import asyncio
import inspect
import queue
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from envpool_svc.process.watchdog import kill_families, record_programs
from envpool_svc.protocol.messages import Answer, Close, Raised, Refused
from envpool_svc.protocol.segment import CALL, CLOSE, FACTORY, PHASE, PHASE_NAMES, RESET, STATUS_BYTES, STEP
from envpool_svc.runner.awaiting import ALARM_REFUSED, refused_alarms, this_thread
from envpool_svc.runner.stepping import Runner

_CANCELLED_BETWEEN_CALLS = (
    "The env's task was cancelled between two of its calls, so the env may never answer. That happens when a "
    "background task fails in a task group that the env holds open, such as the reader of a connection."
)


class _AbandonedError(Exception):
    """Ends an `async` call whose result nobody wants."""


@dataclass(slots=True)
class EnvJob:
    """A step or a request for one env."""

    thread: EnvThread
    command: Any  # A mode to step in, or a request.
    before: list[Any]  # Requests that only prepare it, such as the one with its action.
    request: Any  # The worker's open request, of which this job is a part. A step has none.
    phase: int
    is_abandoned: bool = False
    messages: Sequence[Any] = ()  # What it has to tell the parent, once it is over.
    has_stepped: bool = False


class EnvThread:
    """Runs the jobs of one env in order, on a Runner that has only that env.

    All methods but `_work`, `_run` and `_wait` are called on the event loop.

    Args:
        make_runner: takes the Runner's `status` and `emit`.
        finish: called on the thread with each job that is over.
        ends_programs: whether a cancelled call's programs are killed. That is only for worker processes.

    Attributes:
        status: what the env is doing, in the form of a worker's status.
        before: requests that go with the next job.
    """

    def __init__(
        self,
        env: int,
        make_runner: Callable[..., Runner],
        finish: Callable[[EnvJob], None],
        ends_programs: bool,
    ) -> None:
        self.env, self._finish, self._ends_programs = env, finish, ends_programs
        self.status = memoryview(bytearray(STATUS_BYTES)).cast("d")
        self.before: list[Any] = []
        self._loop = asyncio.get_running_loop()
        self._messages: list[Any] = []
        self._runner = make_runner(self.status, self._messages.append)
        self._jobs: queue.SimpleQueue[EnvJob | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._awaitables: asyncio.Queue[Awaitable[Any] | None] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self._job: EnvJob | None = None
        self._last_step: EnvJob | None = None
        self._is_awaiting = self._was_cancelled_between_calls = False
        self._cancelled_by: Exception | None = None
        self._thread = threading.Thread(target=self._work, name=f"env-{env}")
        self._thread.start()

    def put(self, job: EnvJob) -> None:
        """Queue a job."""
        if job.request is None:
            self._last_step = job
        self._jobs.put(job)

    def abandon_step(self) -> None:
        """Cancel the `async` calls of the last step that was queued, whether or not it has begun."""
        if self._last_step:
            self._last_step.is_abandoned = True
            if self._job is self._last_step:
                self.cancel(_AbandonedError())

    def cancel(self, error: Exception) -> bool:
        """Have the `async` call under way raise `error`. Say whether there is one."""
        if self._task and self._is_awaiting:
            self._cancelled_by = error
            self._task.cancel()
        return self._is_awaiting

    def stack(self) -> str:
        """Return where the env is."""
        if self._task and self._is_awaiting:
            frames, waiter = [], self._task.get_coro()
            while frame := getattr(waiter, "cr_frame", None):
                frames.append((frame, frame.f_lineno))
                waiter = waiter.cr_await  # type: ignore[union-attr]
        else:
            innermost = sys._current_frames()[self._thread.ident or 0]
            frames = list(traceback.walk_stack(innermost))[::-1]
        ours = ("envpool_svc.runner.", "threading")
        theirs = [each for each in frames if not each[0].f_globals.get("__name__", "").startswith(ours)]
        return "".join(traceback.StackSummary.extract(iter(theirs or frames)).format())

    def stop(self) -> None:
        """Have the thread and the task end once they are idle."""
        self._jobs.put(None)
        if self._task:
            self._awaitables.put_nowait(None)

    def _work(self) -> None:
        this_thread.wait = self._wait
        with refused_alarms() as refusals:
            while job := self._jobs.get():
                self._job = job
                job.has_stepped, job.messages = self._run(job, refusals), self._messages.copy()
                self._messages.clear()
                self._finish(job)
                if type(job.command) is Close:
                    return

    def _run(self, job: EnvJob, refusals: list[int]) -> bool:
        """Carry out a job, and return whether it was a step that has succeeded."""
        is_step, has_stepped, said = job.request is None, False, self._messages
        refusals.clear()
        try:
            for request in job.before:
                self._runner.handle(request)
            if is_step:
                has_stepped = self._runner.step(job.command) is None
            else:
                self._runner.handle(job.command)
        except BaseException as error:
            # The Runner lets a KeyboardInterrupt pass, which would end only this thread, and unnoticed.
            doing, text = PHASE_NAMES[int(self.status[PHASE])], traceback.format_exc()
            said.append(Raised(self.env, doing, repr(error), text, b"", "", is_step))
        if job.is_abandoned and any(map(_is_abandonment, said)):
            # The env has done what was asked, so the parent must not spend a restart on it.
            said[:] = [message for message in said if not _is_abandonment(message)]
            return True
        is_watched = job.phase in (STEP, RESET, CALL)
        if refusals and is_watched and not any(type(message) in (Raised, Refused) for message in said):
            said[:] = [message for message in said if type(message) is not Answer]
            said.append(Raised(self.env, PHASE_NAMES[job.phase], ALARM_REFUSED, "", b"", "", is_step))
            return False
        return has_stepped

    def _wait(self, awaitable: Awaitable[Any]) -> Any:
        self._loop.call_soon_threadsafe(self._start, awaitable)
        value, error = self._outcomes.get()
        if error is not None:
            raise error
        return value

    def _start(self, awaitable: Awaitable[Any]) -> None:
        self._awaitables.put_nowait(awaitable)
        self._start_task()

    def _start_task(self, ended: object = None) -> None:
        if (self._task is None or self._task.done()) and not self._awaitables.empty():
            self._task = self._loop.create_task(self._await_each())
            self._task.add_done_callback(self._start_task)

    async def _await_each(self) -> None:
        # One task runs all of an env's calls, since a client that `reset` opens may have to be closed by
        # the same task, as one with an AnyIO cancel scope does.
        while True:
            try:
                awaitable = await self._awaitables.get()
            except asyncio.CancelledError:
                if self._was_cancelled_between_calls:
                    return  # AnyIO cancels a task again and again. The next call gets a new task.
                self._was_cancelled_between_calls = True
                continue
            if awaitable is None:
                return
            self._outcomes.put(await self._outcome_of(awaitable))

    async def _outcome_of(self, awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
        """Return the value or the error of one `async` call."""
        phase = self.status[PHASE]
        refusal: Exception | None = None
        if self._job and self._job.is_abandoned:
            refusal = _AbandonedError()
        elif self._was_cancelled_between_calls and phase in (STEP, RESET, CALL):
            refusal = RuntimeError(_CANCELLED_BETWEEN_CALLS)
        if phase in (CLOSE, FACTORY) or (type(refusal) is RuntimeError and phase != CALL):
            self._was_cancelled_between_calls = False  # The episode has ended, with this error or a rebuild.
        if refusal:
            if inspect.iscoroutine(awaitable):
                awaitable.close()
            return None, refusal
        self._is_awaiting, self._cancelled_by = True, None
        programs = record_programs() if self._ends_programs else []
        try:
            return await awaitable, None
        except BaseException as error:
            if self._cancelled_by and isinstance(error, asyncio.CancelledError):
                return None, self._cancelled_by.with_traceback(error.__traceback__)
            return None, error
        finally:
            self._is_awaiting = False
            # An abandoned reset may have started a program that the env needs for its next episodes.
            if self._cancelled_by and (phase == STEP or isinstance(self._cancelled_by, TimeoutError)):
                kill_families(program.pid for program in programs if program.returncode is None)
            if sys.version_info >= (3, 11) and self._task and self._cancelled_by:
                self._task.uncancel()


def _is_abandonment(message: Any) -> bool:
    return type(message) is Raised and type(getattr(message.exception, "error", None)) is _AbandonedError
