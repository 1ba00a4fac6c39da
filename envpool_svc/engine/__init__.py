"""Launches, dispatches to and supervises workers, in NumPy alone. Nothing here is public."""

from envpool_svc.engine._engine import DUE, FAILED, FINISHED, INTERRUPTED, NEED_RESET, READY, UNSET, Engine
from envpool_svc.engine._loans import Loan
from envpool_svc.engine._reports import again
from envpool_svc.engine._start import start

__all__ = [
    "DUE",
    "FAILED",
    "FINISHED",
    "INTERRUPTED",
    "NEED_RESET",
    "READY",
    "UNSET",
    "Engine",
    "Loan",
    "again",
    "start",
]
