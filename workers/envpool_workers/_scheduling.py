"""Hints to Linux's scheduler, for pools that leave no CPU to spare. A sandbox may refuse them."""

from __future__ import annotations

import contextlib
import os
import sys

# A worker moves only after both have passed, because the first steps after a pause are unusually slow.
SECONDS_BETWEEN_MOVES, STEPS_BETWEEN_MOVES = 0.01, 4
# A step this short runs best on a CPU that it shares with another worker, and not with the parent.
_BRIEF_SECONDS = 40e-6
_MANY_PER_CPU = 8


def yield_on_waking(workers: int) -> None:
    """With many workers per CPU, keep a worker that wakes from pre-empting another one, or the parent."""
    if sys.platform == "linux" and workers >= _MANY_PER_CPU * len(os.sched_getaffinity(0)):
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def choose_cpu(slot: int, workers: int, caller: int, busy_seconds: float) -> None:
    """With one worker per CPU, move to the CPU that suits a step of `busy_seconds`, without pinning.

    Processes that poll all look equally busy, so the scheduler leaves them wherever they happen to
    be, even two workers on one CPU.
    """
    if sys.platform != "linux":
        return
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) == workers > 1:
        with contextlib.suppress(OSError):
            taken = _last_cpu(caller) if busy_seconds < _BRIEF_SECONDS else None
            cpus = [cpu for cpu in allowed if cpu != taken]
            os.sched_setaffinity(0, [cpus[slot % len(cpus)]])
            os.sched_setaffinity(0, allowed)


def _last_cpu(pid: int) -> int:
    # Field 39 of proc_pid_stat(5). Field 2 is a name in parentheses, which may hold spaces.
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[36])
