"""One env's thread, and its task on the worker's event loop."""

from __future__ import annotations

import asyncio
import queue
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from envpool_svc.protocol.messages import Close, Raised
from envpool_svc.protocol.segment import PHASE, PHASE_NAMES, STATUS_BYTES
from envpool_svc.runner.awaiting import this_thread
from envpool_svc.runner.stepping import Runner


class Job(NamedTuple):
    """A step or a request for one env."""

    command: Any  # A mode to step in, or a request.
    before: list[Any]  # Requests that only prepare it, such as the one with its action.
    owner: Any  # What the request is a part of. A step has none.


class Result(NamedTuple):
    thread: EnvThread
    owner: Any
    messages: list[Any]
    has_stepped: bool


class EnvThread:
    """Runs the jobs of one env in order, on a Runner that has only that env.

    All methods but `_work` and `_wait` are called on the event loop.

    Args:
        make_runner: takes the Runner's `status` and `emit`.
        finish: called on the thread with the result of each job.

    Attributes:
        status: what the env is doing, in the form of a worker's status.
        before: requests that go with the next job.
    """

    def __init__(
        self, env: int, make_runner: Callable[[Any, Any], Runner], finish: Callable[[Result], None]
    ) -> None:
        self.env, self._finish = env, finish
        self.status = memoryview(bytearray(STATUS_BYTES)).cast("d")
        self.before: list[Any] = []
        self._loop = asyncio.get_running_loop()
        self._messages: list[Any] = []
        self._runner = make_runner(self.status, self._messages.append)
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._awaitables: asyncio.Queue[Awaitable[Any] | None] | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_awaiting = False
        self._cancelled_by: Exception | None = None
        self._thread = threading.Thread(target=self._work, name=f"env-{env}")
        self._thread.start()

    def put(self, command: Any, owner: Any) -> None:
        """Queue a job."""
        self._jobs.put(Job(command, self.before, owner))
        self.before = []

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
        if self._awaitables:
            self._awaitables.put_nowait(None)

    def _work(self) -> None:
        this_thread.wait, runner = self._wait, self._runner
        while job := self._jobs.get():
            has_stepped = False
            try:
                for request in job.before:
                    runner.handle(request)
                if job.owner is None:
                    has_stepped = runner.step(job.command) is None
                else:
                    runner.handle(job.command)
            except BaseException as error:
                # The Runner lets a KeyboardInterrupt pass, which would end only this thread, and unnoticed.
                doing, text = PHASE_NAMES[int(self.status[PHASE])], traceback.format_exc()
                self._messages.append(Raised(self.env, doing, repr(error), text, b"", "", job.owner is None))
            self._finish(Result(self, job.owner, self._messages.copy(), has_stepped))
            self._messages.clear()
            if type(job.command) is Close:
                return

    def _wait(self, awaitable: Awaitable[Any]) -> Any:
        self._loop.call_soon_threadsafe(self._start, awaitable)
        value, error = self._outcomes.get()
        if error is not None:
            raise error
        return value

    def _start(self, awaitable: Awaitable[Any]) -> None:
        if self._awaitables is None:
            self._awaitables = asyncio.Queue()
            self._task = self._loop.create_task(self._await_each(self._awaitables))
        self._awaitables.put_nowait(awaitable)

    async def _await_each(self, awaitables: asyncio.Queue[Awaitable[Any] | None]) -> None:
        # One task runs all of an env's calls, since a client that `reset` opens may have to be closed by
        # the same task, as one with an AnyIO cancel scope does.
        while (awaitable := await awaitables.get()) is not None:
            self._is_awaiting, self._cancelled_by = True, None
            try:
                self._outcomes.put((await awaitable, None))
            except BaseException as error:
                if self._cancelled_by and isinstance(error, asyncio.CancelledError):
                    self._outcomes.put((None, self._cancelled_by.with_traceback(error.__traceback__)))
                else:
                    self._outcomes.put((None, error))
            self._is_awaiting = False
            if sys.version_info >= (3, 11) and self._task and self._cancelled_by:
                self._task.uncancel()
