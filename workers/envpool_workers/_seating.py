"""Chooses a worker's CPU where there is one worker for each, and so none to spare for the parent.

Processes that poll all look equally busy, so the scheduler leaves them wherever they happen to be,
even two workers on one CPU.
"""

from __future__ import annotations

import contextlib
import os

STEPS_BETWEEN_MOVES = 128
# Work this short is better done beside another worker's than between the parent's.
_BRIEF_SECONDS = 40e-6


def take_seat(slot: int, workers: int, busy_seconds: float) -> None:
    """Move to the CPU that suits a worker whose step takes `busy_seconds`. It is not pinned there."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) == workers > 1:
        seats = allowed[1:] if busy_seconds < _BRIEF_SECONDS else allowed
        # A sandbox may forbid this.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, [seats[slot % len(seats)]])
            os.sched_setaffinity(0, allowed)
