"""Applies the pool's timeouts to each env of a worker, which the parent sees only as a whole."""

from __future__ import annotations

import math
from collections.abc import Iterable
from time import monotonic

from envpool_svc.protocol.messages import Stuck, Timeouts
from envpool_svc.protocol.segment import CLOSE, FACTORY, IDLE, IMPORT, PHASE, PHASE_NAMES, SINCE
from envpool_svc.runner.concurrent._thread import EnvThread

_CHECK_SECONDS = 0.05
_LONGEST_GAP_SECONDS = 0.25  # Between two checks. Beyond that, the whole worker was stopped or held up.
_CLEAN_UP_SECONDS = 1.0  # The least time that a cancelled call gets to end.


class Watchdog:
    """Compares each busy env's status from one check to the next.

    Attributes:
        interval: the seconds between checks.
    """

    def __init__(self, timeouts: Timeouts) -> None:
        self.interval = min(_CHECK_SECONDS, (timeouts.step or math.inf) / 4)
        self._timeouts = timeouts
        self._seconds = self._checked = 0.0
        # For each busy env: the stamp of its call, when that runs out, and whether it has been cancelled.
        self._calls: dict[EnvThread, tuple[float, float, bool]] = {}

    def check(self, busy: Iterable[EnvThread]) -> Stuck | None:
        """Cancel the `async` calls that are overdue. Return the report of an env that cannot be freed."""
        now = monotonic()
        self._seconds += min(now - self._checked, _LONGEST_GAP_SECONDS)
        before, self._calls, self._checked = self._calls, {}, now
        for thread in busy:
            phase, stamp = int(thread.status[PHASE]), thread.status[SINCE]
            is_building = phase in (IMPORT, FACTORY)
            limit = self._timeouts.start if is_building else self._timeouts.step
            if not limit or phase in (IDLE, CLOSE):
                continue
            seen, deadline, was_cancelled = before.get(thread, (None, 0.0, False))
            if seen != stamp:
                deadline, was_cancelled = self._seconds + limit, False
            elif self._seconds > deadline:
                setting = f"{'start' if is_building else 'step'}_timeout={limit:g}"
                error = TimeoutError(f"timed out after {setting} and was cancelled")
                if was_cancelled or not thread.cancel(error):
                    return Stuck(thread.env, PHASE_NAMES[phase], setting, thread.stack())
                deadline, was_cancelled = self._seconds + max(limit, _CLEAN_UP_SECONDS), True
            self._calls[thread] = stamp, deadline, was_cancelled
        return None
