"""Hints to Linux's scheduler, for pools that leave no CPU to spare. A sandbox may refuse them."""

from __future__ import annotations

import contextlib
import os
import sys

import psutil

# Both must have passed. The first steps after a pause are too slow to judge by.
SECONDS_BETWEEN_MOVES, STEPS_BETWEEN_MOVES = 0.01, 4
# Work this short is better done beside another worker's than between the parent's.
_BRIEF_SECONDS = 40e-6
_CROWD = 8


def queue_politely(workers: int) -> None:
    """With many workers a CPU, wait for a turn on waking, and do not cut into a step or a dispatch."""
    if sys.platform == "linux" and workers >= _CROWD * len(os.sched_getaffinity(0)):
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def take_seat(slot: int, workers: int, caller: int, busy_seconds: float) -> None:
    """With one worker a CPU, move to the one that suits a step of `busy_seconds`, but do not stay pinned.

    Processes that poll all look equally busy, so the scheduler leaves them wherever they happen to
    be, even two workers on one CPU.
    """
    if sys.platform != "linux":
        return
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) == workers > 1:
        with contextlib.suppress(OSError, psutil.Error):
            taken = psutil.Process(caller).cpu_num() if busy_seconds < _BRIEF_SECONDS else None
            seats = [cpu for cpu in allowed if cpu != taken]
            os.sched_setaffinity(0, [seats[slot % len(seats)]])
            os.sched_setaffinity(0, allowed)
