"""Carries out the parent's commands on envs that wait side by side. Like the Runner, it does no I/O."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from envpool_svc.process.watchdog import JobClock, Watchdog
from envpool_svc.protocol import Layout, Table, messages, segment
from envpool_svc.protocol.segment import CALL, CLOSE, ENV, FACTORY, IDLE, IMPORT, PHASE, RESET, SINCE, STEP
from envpool_svc.protocol.wire import StepCommand
from envpool_svc.runner.concurrent._async_envs import adapt_async
from envpool_svc.runner.concurrent._thread import EnvJob, EnvThread
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.stepping import Neighbours, Runner

_PHASES: dict[type, int] = {
    int: STEP,
    messages.Reset: RESET,
    messages.Call: CALL,
    messages.Close: CLOSE,
}
_SPARE_THREADS = 32
_CHECK_SECONDS = 0.05


@dataclass
class _OpenRequest:
    """An unanswered request, with the number of its unfinished envs and its messages so far."""

    request: Any
    unfinished: int = 0
    messages: list[Any] = field(default_factory=list)


class ConcurrentRunner:
    """Gives each env a Runner of its own on a thread of its own, and splits each command among them.

    Autoreset, checks and restarts therefore work as in any other worker. A step is reported as it ends.
    Requests run side by side too, but are reported in order, which is how the parent tells them apart.
    This runner must be made and used on a running event loop.

    Args:
        emit: sends messages to the parent, in order. None stands for the end of a request.

    The other arguments are those of Runner.
    """

    def __init__(
        self,
        factories: Factories,
        status: memoryview[float],
        emit: Callable[[list[Any]], None],
        map_table: Callable[[Layout, range], Table],
        timeouts: messages.Timeouts,
        prepare: Callable[[], object] = lambda: None,
        seed_globals: Callable[[Sequence[int] | None], None] = lambda entropy: None,
        load: Callable[[bytes], Any] = pickle.loads,
    ) -> None:
        self._closed = asyncio.Event()
        self._factories, self._status, self._emit = factories, status, emit
        self._map_table, self._load = map_table, load
        self._prepare, self._seed_globals = prepare, seed_globals
        self._timeouts, self._clock, self._watchdog = timeouts, JobClock(), Watchdog[EnvThread](*timeouts)
        self._check_seconds = min(_CHECK_SECONDS, (timeouts.step or 1) / 4)
        self._loop = asyncio.get_running_loop()
        self._neighbours = Neighbours()
        self._envs = range(0)
        self._threads: dict[int, EnvThread] = {}
        self._busy: dict[EnvThread, int] = {}  # The number of jobs of each, the longest busy first.
        self._unbuilt: Sequence[int] = ()
        self._init_error: BaseException | None = None
        self._commands: deque[Any] = deque()
        self._open: deque[_OpenRequest] = deque()
        self._finished: deque[EnvJob] = deque()
        self._serial = 0
        self._layout: tuple[bytes | None, Any] = None, None
        self._is_woken = self._is_watching = self._is_closing = False

    def submit(self, commands: Sequence[Any]) -> None:
        """Start steps, and requests from `messages`. This does not wait for them."""
        for command in commands:
            if type(command) is messages.Close:
                self._close(command)
            elif not self._is_closing:
                self._commands.append(command)
        self._advance()

    async def run(self) -> None:
        """Return once every env has been closed, and let the threads and tasks end."""
        while not self._closed.is_set():
            # An env that cancels all tasks of the loop, as some do in `close`, must not stop the others.
            with contextlib.suppress(asyncio.CancelledError):
                await self._closed.wait()
        for thread in self._threads.values():
            thread.stop()

    def _advance(self) -> None:
        """Take in the results so far, start the commands that can start, and tell the parent."""
        news: list[Any] = []
        stepped: list[int] = []
        for _ in range(len(self._finished)):
            job = self._finished.popleft()
            self._busy[job.thread] -= 1
            if not self._busy[job.thread]:
                del self._busy[job.thread]
            if opened := job.request:
                opened.unfinished -= 1
            for message in job.messages:
                _add(opened.messages if opened and not self._is_closing else news, message)
            stepped += [job.thread.env] * job.has_stepped
        if stepped:
            news.append(messages.Stepped(stepped, perf_counter()))
        if self._unbuilt and not self._busy:
            self._build(self._unbuilt)
        self._report_requests(news)
        while self._commands and not self._must_wait(self._commands[0]):
            self._start(self._commands.popleft())
            self._report_requests(news)
        self._show()
        if news:
            self._emit(news)
        if self._is_closing and not self._busy:
            self._closed.set()

    def _report_requests(self, news: list[Any]) -> None:
        while self._open:
            news += self._open[0].messages
            self._open[0].messages.clear()
            if self._open[0].unfinished or self._unbuilt:
                break
            self._open.popleft()
            news.append(None)

    def _must_wait(self, command: Any) -> bool:
        if self._open and type(self._open[0].request) is messages.Build:
            return True
        # After an interrupt, the parent takes the answer to new Settings for the end of all earlier work.
        return bool(self._busy) and type(command) is messages.Settings and command.serial != self._serial

    def _start(self, command: Any) -> None:
        threads = self._threads
        if type(command) is StepCommand:
            self._put({threads[env]: command.mode for env in command.envs or self._envs}, None)
            return
        self._open.append(opened := _OpenRequest(command))
        match command:
            case messages.Objects():
                for write in command.writes:
                    threads[write[1]].before.append(messages.Objects([write]))
            case messages.Actions():
                for thread, actions in zip(threads.values(), self._split(command.actions), strict=True):
                    thread.before.append(messages.Actions(actions))
            case messages.Instead():
                for request in command.requests:
                    threads[request.envs[0]].before.append(messages.Instead([request]))
            case messages.Abandon():
                for env in command.envs:
                    threads[env].abandon_step()
            case messages.Settings():
                self._serial = command.serial
                opened.messages.append(messages.Settled(command.serial))
                for thread in threads.values():
                    thread.before.append(command)
            case messages.Build():
                self._begin_build(command)
            case messages.Attach():
                self._layout = command.layout, self._load(command.layout)
                self._table = self._map_table(self._layout[1], self._envs)
                self._put(dict.fromkeys(threads.values(), command), opened)
            case _:
                if getattr(command, "entropy", None) is not None:
                    self._seed_globals(command.entropy)
                self._put({threads[env]: _part(command, at) for at, env in enumerate(command.envs)}, opened)

    def _split(self, actions: bytes) -> list[bytes]:
        try:
            loaded = self._load(actions)
            return [messages.pack(loaded[row : row + 1]) for row in range(len(self._envs))]
        except Exception:
            return [actions] * len(self._envs)  # Each env fails to unpickle them too, and reports that.

    def _begin_build(self, build: messages.Build) -> None:
        self._envs, self._status[PHASE], self._status[ENV] = build.envs, IMPORT, 0
        self._factories = self._factories.finished_by(
            lambda env, made: adapt_async(made, is_recorded=bool(build.records))
        )
        # With asyncio's own few threads, envs that call `asyncio.to_thread` would wait for each other.
        self._loop.set_default_executor(ThreadPoolExecutor(len(build.envs) + _SPARE_THREADS))
        try:
            self._seed_globals(build.entropy)
            self._prepare()
        except BaseException as error:
            self._init_error = error
        # The first env is built alone, since it does the imports, which are not all safe side by side.
        self._build(build.envs[:1])
        self._unbuilt = () if self._init_error else build.envs[1:]

    def _build(self, envs: Sequence[int]) -> None:
        self._unbuilt, opened, jobs = (), self._open[0], {}
        for env in envs:
            try:
                self._threads[env] = EnvThread(env, self._make_runner, self._on_finish, any(self._timeouts))
            except RuntimeError as error:
                hint = "Each env needs a thread. Raise `ulimit -u`, or use fewer envs."
                opened.messages.append(messages.Raised(env, "factory", repr(error), "", b"", hint))
                break
            jobs[self._threads[env]] = opened.request._replace(envs=range(env, env + 1), entropy=None)
        self._put(jobs, opened)

    def _make_runner(self, status: memoryview[float], emit: Callable[[Any], None]) -> Runner:
        def map_table(layout: Layout, envs: range) -> Table:
            return self._table.part(slice(envs.start - self._envs.start, envs.stop - self._envs.start))

        def prepare() -> None:
            if self._init_error:
                raise self._init_error

        def load(data: bytes) -> Any:
            # All envs share one layout, whose bounds may be as large as an image.
            return self._layout[1] if data is self._layout[0] else self._load(data)

        return Runner(
            self._factories, status, emit, map_table, prepare, load=load, neighbours=self._neighbours
        )

    def _close(self, close: messages.Close) -> None:
        self._is_closing, self._unbuilt = True, ()
        self._commands.clear()
        self._open.clear()
        for thread in self._busy:
            thread.cancel(RuntimeError("the pool was closed"))
        self._put(dict.fromkeys(self._threads.values(), close), _OpenRequest(close))

    def _put(self, commands: dict[EnvThread, Any], opened: _OpenRequest | None) -> None:
        jobs = []
        for thread, command in commands.items():
            instead = [each.requests[0] for each in thread.before if type(each) is messages.Instead]
            phase = _PHASES.get(type(instead[-1] if instead and not opened else command), FACTORY)
            jobs.append(EnvJob(thread, command, thread.before, opened, phase))
            if thread not in self._busy:
                thread.status[PHASE], thread.status[SINCE] = phase, perf_counter()
            thread.before, self._busy[thread] = [], self._busy.get(thread, 0) + 1
        if opened:
            opened.unfinished += len(jobs)
        # This comes first, since a job may end the process at once.
        self._show()
        for job in jobs:
            job.thread.put(job)
        if not self._is_watching:
            self._is_watching = True
            self._loop.call_soon(self._watch)

    def _on_finish(self, job: EnvJob) -> None:
        # This runs on an env's thread. One wake-up serves all results until the loop gets to them.
        self._finished.append(job)
        if not self._is_woken:
            self._is_woken = True
            self._loop.call_soon_threadsafe(self._on_wake)

    def _on_wake(self) -> None:
        self._is_woken = False
        self._advance()

    def _watch(self) -> None:
        self._show()
        if not self._is_closing and (stuck := self._cancel_overdue_calls()):
            self._emit([stuck])  # The parent ends this process.
        elif self._busy:
            self._emit([])  # What has been logged during a long step goes with this.
            self._loop.call_later(self._check_seconds, self._watch)
        else:
            self._is_watching = False

    def _cancel_overdue_calls(self) -> messages.Stuck | None:
        """Apply the timeouts to each env. Return the report of an env whose call cannot be cancelled."""
        busy = {thread: thread.status for thread in self._busy if thread.status[PHASE] not in (IDLE, CLOSE)}
        for thread, setting, _, is_repeat in self._watchdog.check(self._clock.now(), busy):
            error = TimeoutError(f"timed out after {setting} and was cancelled")
            if setting and (is_repeat or not thread.cancel(error)):
                phase = segment.PHASE_NAMES[int(thread.status[PHASE])]
                return messages.Stuck(thread.env, phase, setting, thread.stack())
        return None

    def _show(self) -> None:
        """Sum the busy envs up in the worker's status, by which the parent judges deaths and closing."""
        status, busy = self._status, self._busy
        if not busy:
            status[PHASE] = IDLE
            return
        shown = next(iter(busy))
        if self._is_closing:
            shown = next((thread for thread in busy if thread.status[PHASE] == CLOSE), shown)
        is_calling = any(_PHASES.get(type(each.request)) == CALL for each in self._open)
        status[ENV] = shown.env - self._envs.start if len(busy) == 1 or self._is_closing else -1
        status[PHASE] = CALL if is_calling else shown.status[PHASE] or STEP
        # The timeouts are applied here, so the parent need only see that the event loop still runs.
        is_watched = self._timeouts.step and not self._is_closing
        status[SINCE] = perf_counter() if is_watched else shown.status[SINCE]


def _part(request: Any, at: int) -> Any:
    """Return the part of a request that is for one of its envs. Its lists have one entry per env."""
    fields: dict[str, Any] = {
        name: value[at : at + 1] for name, value in request._asdict().items() if type(value) is list
    }
    if type(request) is messages.Revive:
        fields["rows"] = {key: rows[at : at + 1] for key, rows in request.rows.items()}
    return request._replace(**fields | {"envs": [request.envs[at]]})


def _add(news: list[Any], message: Any) -> None:
    """Append an env's message. Objects are joined, since each message has a fixed cost on both sides."""
    if type(message) is messages.Objects and news and type(news[-1]) is messages.Objects:
        news[-1].writes.extend(message.writes)
    elif type(message) is not messages.Settled:
        news.append(message)
