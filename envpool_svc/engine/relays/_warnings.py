"""Counts the workers' warnings, and issues each in the parent once."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace

from envpool_svc.common import NOTICE_MARK, issue, plain
from envpool_svc.protocol.messages import Warned

_MAX_RECORDS = 2048
_stand_ins: dict[tuple[str, str], type[Warning]] = {}


@dataclass
class WarningRecord:
    """One distinct warning: the first text seen, how often it occurred, and in which workers."""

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
        self._first_twins: dict[tuple[tuple[str, ...], str], int] = {}
        self._raised: set[tuple[str, ...]] = set()

    def records(self) -> list[WarningRecord]:
        """Return copies of the records, oldest first."""
        return [replace(record, workers=sorted(record.workers)) for record in self._records.values()]

    def add(self, worker: int, warned: Warned) -> None:
        """Count a warning. It is issued by the next `deliver`."""
        if warned.twin and self._first_twins.setdefault((warned.group, warned.twin), worker) == worker:
            return
        if warned.group not in self._records and len(self._records) >= _MAX_RECORDS:
            warned = warned._replace(group=("", ""))
        if warned.group not in self._records:
            text = plain(warned.message)
            self._records[warned.group] = WarningRecord(
                _category(warned), text, warned.filename, warned.lineno
            )
        record = self._records[warned.group]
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
            is_notice = len(warned.group) == 1
            if is_notice:
                setattr(warning, NOTICE_MARK, True)
            key = warned.message if is_notice else warned.group
            try:
                issue(key, warning, warned.filename, warned.lineno, warned.module)
            except Warning:
                self._raised.add(warned.group)
                raise


def _category(warned: Warned) -> type[Warning]:
    """Return the warning's class if the parent has it, or else a namesake with the nearest base it has."""
    known = [found for module, name in warned.categories if (found := _loaded(module, name))]
    module, name = own = warned.categories[0]
    if _loaded(*own) and known[0].__str__ is BaseException.__str__:
        return known[0]
    if own not in _stand_ins:
        members = {"__module__": module, "__str__": BaseException.__str__}
        _stand_ins[own] = type(name.rpartition(".")[2], (known[0],), members)
    return _stand_ins[own]


def _loaded(module: str, name: str) -> type[Warning] | None:
    # Never imported for this: the module may be heavy, and would warn again.
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and issubclass(found, Warning) else None
