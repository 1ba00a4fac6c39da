"""Decides when a call into an env, or the closing of workers, has taken too long."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from time import monotonic, sleep
from typing import Any, Generic, NamedTuple, TypeVar

import psutil

from envpool_svc.process.launch import CLOCK, STILL_SECONDS, CloseLimits
from envpool_svc.process.system import families
from envpool_svc.protocol.segment import CLOSE, ENV, EXIT, FACTORY, IMPORT, PHASE, SINCE

_Key = TypeVar("_Key")

_LEAST_LATE_SECONDS = 10.0
_LATE_FACTOR = 10
_LONGEST_GAP_SECONDS = 0.1  # A longer gap between two checks means that the checker was away or stopped.
_GRACE_SECONDS = 0.5
_LEAST_REPEAT_SECONDS = 1.0

_CLOSE_BUSY_SECONDS = 2.0
_EXIT_EXTRA_SECONDS = 1.0  # A worker that exits first needs the time to give up on its own children.
_SAMPLE_SECONDS = 0.25
_LEAST_CPU_SHARE = 0.05  # A loop that only sleeps and polls uses less of a core than this.
_CLOCK_TICK_SECONDS = 0.02

_started_programs: contextvars.ContextVar[list[subprocess.Popen[Any]]] = contextvars.ContextVar("programs")


class JobClock:
    """A clock for timeouts, which stands still while the whole job is stopped.

    A long gap between two readings means that the reader was either busy elsewhere or stopped. The
    keeper's own count of seconds, in the file `keeper_clock`, tells which. Without it, no long gap counts.
    """

    def __init__(self, keeper_clock: int | None = None) -> None:
        self._fd, self._seconds, self._last = keeper_clock, 0.0, (monotonic(), 0.0)

    def now(self) -> float:
        data = os.pread(self._fd, CLOCK.size, 0) if self._fd else b""
        (then, counted), self._last = self._last, (monotonic(), CLOCK.unpack(data)[0] if data else 0.0)
        self._seconds += min(self._last[0] - then, max(self._last[1] - counted, _LONGEST_GAP_SECONDS))
        return self._seconds


class Overdue(NamedTuple):
    """A call that has taken too long."""

    key: Any
    setting: str | None  # Such as "step_timeout=2". None means that the call has no limit, but is very late.
    seconds: float
    is_repeat: bool


@dataclass
class _Call:
    stamp: tuple[float, float]  # This comes from the status, and changes with every call into an env.
    first_seen: float
    watched: float = 0.0  # The part of the call's time that passed between checks in quick succession.
    grace: float = 0.0
    reported_at: float | None = None


class Watchdog(Generic[_Key]):
    """Compares the statuses of busy workers, or of the busy envs in one worker, from one check to the next.

    A call's time counts from the check that first saw it. That costs the envs nothing, and also catches a
    worker that was stopped before it took up its command.
    """

    def __init__(self, start_timeout: float | None, step_timeout: float | None) -> None:
        self._start_timeout, self._step_timeout = start_timeout, step_timeout
        self._calls: dict[_Key, _Call] = {}
        self._longest = 0.0
        self._checked = 0.0

    def check(self, now: float, busy: Mapping[_Key, memoryview[float]]) -> list[Overdue]:
        """Return the calls that are newly overdue.

        A call with a limit is returned again if it goes on for as long again, and for at least a second.
        """
        overdue = []
        before, self._calls = self._calls, {}
        gap, self._checked = min(now - self._checked, _LONGEST_GAP_SECONDS), now
        for key, status in busy.items():
            call, stamp = before.get(key), (status[SINCE], status[ENV])
            if call is None or call.stamp != stamp:
                self._calls[key] = _Call(stamp, now)
                continue
            self._calls[key] = before.pop(key)
            is_building = status[PHASE] in (IMPORT, FACTORY)
            limit = self._start_timeout if is_building else self._step_timeout
            allowed = limit or max(_LEAST_LATE_SECONDS, _LATE_FACTOR * self._longest)
            call.watched += gap
            if now - call.first_seen < allowed:
                continue
            # While the caller was away, the worker may have been suspended with it, or waiting for room to
            # answer. So either the whole limit, or a short time after it, must have passed between checks.
            call.grace += gap
            if call.watched < allowed and call.grace < _GRACE_SECONDS:
                continue
            if call.reported_at is None or (
                limit and now - call.reported_at > max(limit, _LEAST_REPEAT_SECONDS)
            ):
                setting = f"{'start' if is_building else 'step'}_timeout={limit:g}" if limit else None
                overdue.append(Overdue(key, setting, now - call.first_seen, call.reported_at is not None))
                call.reported_at = now
        self._longest = max([self._longest, *(call.watched for call in before.values())])
        return overdue

    def is_stalled(self, key: _Key) -> bool:
        """Whether the status stayed the same between the last two checks."""
        return key in self._calls and self._calls[key].watched > 0


class CloseWatch:
    """Limits the wait for processes that are closing. Those that compute or write get longer."""

    def __init__(self, limits: CloseLimits, clock: JobClock | None = None) -> None:
        self._limits, self._clock = limits, clock or JobClock()
        self._stage: object = None
        self._began = self._active = self._sampled = 0.0
        self._usage: tuple[float, int] | None = None

    def check_workers(self, statuses: Mapping[int, memoryview[float]]) -> float | None:
        """Return the limit that has run out for the workers with these pids and statuses, if one has."""
        closing = {pid: (s[PHASE], s[SINCE]) for pid, s in statuses.items() if s[PHASE] in (CLOSE, EXIT)}
        still, total = self._limits if closing else (_CLOSE_BUSY_SECONDS, _CLOSE_BUSY_SECONDS)
        if any(phase == EXIT for phase, _ in closing.values()):
            still += _EXIT_EXTRA_SECONDS
        return self.check(closing, (len(statuses), closing), CloseLimits(still, total))

    def check(
        self, pids: Iterable[int], stage: object = "", limits: CloseLimits | None = None
    ) -> float | None:
        """Return the limit that has run out for these processes, if one has. Each `stage` starts afresh."""
        now, limits = self._clock.now(), limits or self._limits
        if stage != self._stage:
            self._stage, self._usage = stage, None
            self._began = self._active = self._sampled = now
        if limits.still < limits.total and now - self._sampled > _SAMPLE_SECONDS:
            self._sampled, (cpu, written) = now, _usage(pids)
            if self._usage is None:
                self._usage = cpu, written
            elif abs(cpu - self._usage[0]) > _LEAST_CPU_SHARE * limits.still or written != self._usage[1]:
                self._usage, self._active = (cpu, written), now
        if now - self._began > limits.total:
            return limits.total
        return limits.still if now - self._active > limits.still else None


def await_leftovers(keeper: int, server: int | None, closed_at: float, limits: CloseLimits) -> None:
    """Wait for the processes that closed envs have left, if they may have something to finish.

    Those are the ones that were started during the closing, or have a file open for writing.

    Args:
        closed_at: how old the keeper was, in seconds, when the closing began.
    """
    left = []
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(keeper)
        since, others = root.create_time() + closed_at - _CLOCK_TICK_SECONDS, root.children(recursive=True)
        left = [each.pid for each in others if each.pid != server and _may_be_writing(each, since, root)]
    watch = CloseWatch(CloseLimits(STILL_SECONDS, limits.total))
    while (left := list(filter(is_running, left))) and not watch.check(left):
        sleep(0.02)


def record_programs() -> list[subprocess.Popen[Any]]:
    """Return a list that gets each program which the current task starts from now on.

    The list also gets the programs of the tasks, and of the `asyncio.to_thread` calls, that the task starts.
    This wraps `subprocess.Popen`, which asyncio uses too, so call it only in a worker.
    """
    _wrap_popen()
    programs: list[subprocess.Popen[Any]] = []
    _started_programs.set(programs)
    return programs


def kill_families(pids: Iterable[int]) -> None:
    """Kill processes and all their descendants, whatever groups or sessions those have joined."""
    for process in families(pids):
        with contextlib.suppress(psutil.Error):
            process.kill()


def is_running(pid: int) -> bool:
    """Whether the process exists and has not ended."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@functools.cache
def _wrap_popen() -> None:
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_record(program: subprocess.Popen[Any], *arguments: Any, **options: Any) -> None:
        start(program, *arguments, **options)
        _started_programs.get([]).append(program)

    subprocess.Popen.__init__ = start_and_record  # type: ignore[assignment,method-assign]


def _usage(pids: Iterable[int]) -> tuple[float, int]:
    """Return the CPU seconds of processes and their descendants, and the bytes that they have written."""
    cpu, written = 0.0, 0
    for process in families(pids):
        # Only Linux counts what is written.
        with contextlib.suppress(psutil.Error, AttributeError):
            cpu += sum(process.cpu_times()[:4])
            written += process.io_counters().write_chars
    return cpu, written


def _may_be_writing(process: psutil.Process, since: float, keeper: psutil.Process) -> bool:
    try:
        # The keeper has the caller's standard output, which may be a file that every process inherits.
        inherited = {file.path for file in keeper.open_files()}
        return process.create_time() >= since or any(
            getattr(file, "mode", "w") != "r" and file.path not in inherited for file in process.open_files()
        )
    except psutil.Error:
        return False
