"""Small helpers that every other package may use. Nothing here is public."""

from envpool_svc.common._checks import (
    minor_version,
    require_choice,
    require_count,
    require_timeout,
    require_torchrl,
)
from envpool_svc.common._measuring import Histogram, started_backend, wait_for_device
from envpool_svc.common._once import NOTICE_MARK, issue, notice
from envpool_svc.common._text import counted, numbered, plain, size, suggestion, table
from envpool_svc.common._unpickling import ClassKeepingUnpickler, holds_classes, unpickle
