"""Finds workers that make no progress."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from envpool_svc.exchange._segment import ENV, FACTORY, IMPORT, PHASE, SINCE

_LEAST_LATE_SECONDS = 10.0
_LATE_FACTOR = 10


@dataclass
class _Stall:
    stamp: tuple[float, float]  # From the board. It changes with every call into an env.
    first_seen: float
    seconds: float = 0.0
    overdue: bool = False
    reported: bool = False


class Watchdog:
    """Compares the boards from one check to the next.

    Time counts from when the parent first saw a worker stand still while it owed an answer. That
    costs the workers nothing, and also catches one that was stopped before it took up its command.
    """

    def __init__(
        self, boards: Sequence[memoryview[float]], start_timeout: float | None, step_timeout: float | None
    ) -> None:
        self._boards = boards
        self._start_timeout = start_timeout
        self._step_timeout = step_timeout
        self._stalls: dict[int, _Stall] = {}
        self._longest = 0.0

    def check(self, now: float, owing: Sequence[int]) -> tuple[list[tuple[int, str]], list[int], float]:
        """Return the workers that timed out, each with its limit; those newly late; and how late."""
        timed_out, late, seconds = [], [], 0.0
        before, self._stalls = self._stalls, {}
        for worker in owing:
            board = self._boards[worker]
            stall, stamp = before.get(worker), (board[SINCE], board[ENV])
            if stall is None or stall.stamp != stamp:
                self._stalls[worker] = _Stall(stamp, now)
                continue
            self._stalls[worker] = before.pop(worker)
            stall.seconds = now - stall.first_seen
            building = board[PHASE] in (IMPORT, FACTORY)
            name = "start_timeout" if building else "step_timeout"
            limit = self._start_timeout if building else self._step_timeout
            if stall.seconds < (limit or max(_LEAST_LATE_SECONDS, _LATE_FACTOR * self._longest)):
                continue
            # Act only at the check after: the whole job may have been suspended until just now.
            if stall.overdue and limit:
                timed_out.append((worker, f"{name}={limit:g}"))
            elif stall.overdue and not stall.reported:
                stall.reported = True
                late.append(worker)
                seconds = max(seconds, stall.seconds)
            stall.overdue = True
        self._longest = max([self._longest, *(stall.seconds for stall in before.values())])
        return timed_out, late, seconds

    def is_stalled(self, worker: int) -> bool:
        """Whether the worker stood still between the last two checks."""
        return worker in self._stalls and self._stalls[worker].seconds > 0
