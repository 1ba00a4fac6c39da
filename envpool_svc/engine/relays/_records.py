"""Passes the workers' log records to the caller's handlers."""

from __future__ import annotations

import logging

from envpool_svc.process.script import handler_signature
from envpool_svc.protocol.messages import Logged


def deliver_record(worker: int, logged: Logged) -> None:
    """Pass a record to the handlers of the one logger that it has reached."""
    record = logging.makeLogRecord({**logged.record, "processName": f"envpool-worker-{worker}"})
    origin = logging.getLogger(record.name)
    if (logged.has_own_level or origin.isEnabledFor(record.levelno)) and origin.filter(record):
        for handler in logging.getLogger(logged.logger).handlers:
            if record.levelno >= handler.level and handler_signature(handler) not in logged.handled_by:
                handler.handle(record)
