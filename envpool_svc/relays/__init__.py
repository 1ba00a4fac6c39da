"""Shows the workers' warnings and printed output in the parent, once. Nothing here is public."""

from envpool_svc.relays._output import OutputRelay, Printer, Repeats, pipe, show
from envpool_svc.relays._warnings import WarningLog, WarningRecord

__all__ = ["OutputRelay", "Printer", "Repeats", "WarningLog", "WarningRecord", "pipe", "show"]
