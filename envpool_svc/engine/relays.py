"""Passes the workers' warnings and log records to the caller's filters and handlers."""

from __future__ import annotations

import functools
import logging
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from envpool_svc.common import NOTICE_MARK, issue, plain
from envpool_svc.process.logs import handler_signature
from envpool_svc.protocol.messages import Logged, Warned


@dataclass
class WarningRecord:
    """One distinct warning: its `category`, first `message`, `filename` and `lineno`.

    `count` says how often it occurred, and `workers` in which workers.
    """

    category: type[Warning]
    message: str
    filename: str
    lineno: int
    count: int = 0
    workers: list[int] = field(default_factory=list)


class WarningLog:
    """One pool's warnings."""

    def __init__(self) -> None:
        self.pending: dict[tuple[str, ...], Warned] = {}
        self._records: dict[tuple[str, ...], WarningRecord] = {}
        self._raised: set[tuple[str, ...]] = set()

    def records(self) -> list[WarningRecord]:
        """Return copies of the records, oldest first."""
        return [replace(record, workers=sorted(record.workers)) for record in self._records.values()]

    def add(self, worker: int, warned: Warned) -> None:
        """Count a warning. It is issued by the next `deliver`."""
        if (record := self._records.get(warned.group)) is None:
            record = self._records[warned.group] = WarningRecord(
                _category(warned.categories), plain(warned.message), warned.filename, warned.lineno
            )
        record.count += warned.times
        if worker not in record.workers:
            record.workers.append(worker)
        if warned.group not in self._raised:
            self.pending.setdefault(warned.group, warned)

    def deliver(self) -> None:
        """Issue what is pending. Under an `error` filter this raises, once for each warning."""
        while self.pending:
            warned = self.pending.pop(next(iter(self.pending)))
            record = self._records[warned.group]
            # A category's own constructor may want more than the text.
            warning = record.category.__new__(record.category)
            warning.args = (record.message,)
            if len(warned.group) == 1:
                setattr(warning, NOTICE_MARK, True)
            try:
                issue(warned.group, warning, warned.filename, warned.lineno, warned.module)
            except Warning:
                self._raised.add(warned.group)
                raise


def _category(names: tuple[tuple[str, str], ...]) -> type[Warning]:
    """Return the warning's class if the parent has it, or else a class of that name on a base it has."""
    known: Any = next(found for module, name in names if (found := _loaded(module, name)))
    is_usable = known is _loaded(*names[0]) and known.__str__ is BaseException.__str__
    return known if is_usable else _substitute(*names[0], known)


@functools.cache
def _substitute(module: str, name: str, base: type[Warning]) -> type[Warning]:
    return type(name.rpartition(".")[2], (base,), {"__module__": module, "__str__": BaseException.__str__})


def _loaded(module: str, name: str) -> type[Warning] | None:
    # The module is never imported for this, because it may be heavy, and would warn again.
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and issubclass(found, Warning) else None


def deliver_record(worker: int, logged: Logged) -> None:
    """Pass a record to the handlers of the one logger that it has reached."""
    record = logging.makeLogRecord({**logged.record, "processName": f"envpool-worker-{worker}"})
    origin = logging.getLogger(record.name)
    if (logged.has_own_level or origin.isEnabledFor(record.levelno)) and origin.filter(record):
        for handler in logging.getLogger(logged.logger).handlers:
            if record.levelno >= handler.level and handler_signature(handler) not in logged.handled_by:
                handler.handle(record)
