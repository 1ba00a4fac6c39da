"""Shows the workers' warnings, log records and printed output in the parent. Nothing here is public."""

from envpool_svc.engine.relays._output import OutputRelay, Printer, Repeats, pipe, show
from envpool_svc.engine.relays._records import deliver_record
from envpool_svc.engine.relays._warnings import WarningLog, WarningRecord

__all__ = [
    "OutputRelay",
    "Printer",
    "Repeats",
    "WarningLog",
    "WarningRecord",
    "deliver_record",
    "pipe",
    "show",
]
