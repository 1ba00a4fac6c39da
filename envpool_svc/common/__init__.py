"""Small helpers that every other package may use. Nothing here is public."""

from envpool_svc.common._accelerators import started_backend, wait_for_device
from envpool_svc.common._arguments import require_choice, require_count, require_timeout
from envpool_svc.common._histogram import Histogram
from envpool_svc.common._once import NOTICE_MARK, issue, notice
from envpool_svc.common._text import numbered, plain, size, suggestion, table
from envpool_svc.common._unpickling import unpickle
from envpool_svc.common._versions import minor_version, require_torchrl

__all__ = [
    "NOTICE_MARK",
    "Histogram",
    "issue",
    "minor_version",
    "notice",
    "numbered",
    "plain",
    "require_choice",
    "require_count",
    "require_timeout",
    "require_torchrl",
    "size",
    "started_backend",
    "suggestion",
    "table",
    "unpickle",
    "wait_for_device",
]
