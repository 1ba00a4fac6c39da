"""Finds workers that make no progress."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from envpool_svc.protocol.segment import ENV, FACTORY, IMPORT, PHASE, SINCE

_LEAST_LATE_SECONDS = 10.0
_LATE_FACTOR = 10
_LONGEST_GAP_SECONDS = 0.1  # Between two checks. Beyond that, the caller was away.
_GRACE_SECONDS = 0.5


class JobClock:
    """A clock for timeouts, which stands still while the whole job is stopped.

    A long gap between two readings means that the caller was either busy elsewhere or stopped. The
    keeper's own count of seconds tells which.

    Attributes:
        keeper_seconds: returns that count.
    """

    def __init__(self) -> None:
        self.keeper_seconds: Callable[[], float] = float
        self._seconds = 0.0
        self._last = (monotonic(), 0.0)

    def now(self) -> float:
        (then, counted), self._last = self._last, (monotonic(), self.keeper_seconds())
        self._seconds += min(self._last[0] - then, max(self._last[1] - counted, _LONGEST_GAP_SECONDS))
        return self._seconds


@dataclass
class _Stall:
    stamp: tuple[float, float]  # From the status. It changes with every call into an env.
    first_seen: float
    watched: float = 0.0  # The part of it that the parent spent waiting.
    grace: float = 0.0
    reported: bool = False


class Watchdog:
    """Compares the statuses from one check to the next.

    Time counts from when the parent first saw a worker stand still while an answer was pending. That
    costs the workers nothing, and also catches one that was stopped before it took up its command.
    """

    def __init__(
        self, statuses: Sequence[memoryview[float]], start_timeout: float | None, step_timeout: float | None
    ) -> None:
        self._statuses = statuses
        self._start_timeout = start_timeout
        self._step_timeout = step_timeout
        self._stalls: dict[int, _Stall] = {}
        self._longest = 0.0
        self._checked = 0.0

    def check(self, now: float, owing: Sequence[int]) -> tuple[list[tuple[int, str]], list[int], float]:
        """Return the workers that timed out, each with its limit; those newly late; and how late."""
        timed_out, late, seconds = [], [], 0.0
        before, self._stalls = self._stalls, {}
        gap, self._checked = min(now - self._checked, _LONGEST_GAP_SECONDS), now
        for worker in owing:
            status = self._statuses[worker]
            stall, stamp = before.get(worker), (status[SINCE], status[ENV])
            if stall is None or stall.stamp != stamp:
                self._stalls[worker] = _Stall(stamp, now)
                continue
            self._stalls[worker] = before.pop(worker)
            building = status[PHASE] in (IMPORT, FACTORY)
            name = "start_timeout" if building else "step_timeout"
            limit = self._start_timeout if building else self._step_timeout
            allowed = limit or max(_LEAST_LATE_SECONDS, _LATE_FACTOR * self._longest)
            stall.watched += gap
            if now - stall.first_seen < allowed:
                continue
            # While the caller was away, the worker may have been suspended with it, or waiting for room
            # to answer. So part of the time must have passed under the parent's eyes, after the limit.
            stall.grace += gap
            if stall.watched < allowed and stall.grace < _GRACE_SECONDS:
                continue
            if limit:
                timed_out.append((worker, f"{name}={limit:g}"))
            elif not stall.reported:
                stall.reported = True
                late.append(worker)
                seconds = max(seconds, now - stall.first_seen)
        self._longest = max([self._longest, *(stall.watched for stall in before.values())])
        return timed_out, late, seconds

    def is_stalled(self, worker: int) -> bool:
        """Whether the worker stood still between the last two checks."""
        return worker in self._stalls and self._stalls[worker].watched > 0
