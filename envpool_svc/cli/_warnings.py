"""Holds a command's warnings for its report, so that each appears once, with its count."""

from __future__ import annotations

import re
import sys
import textwrap
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from envpool_svc.common import numbered, plain

if TYPE_CHECKING:
    from envpool_svc.engine.relays import WarningRecord

_MAX_KEPT = 2048
_MAX_SHOWN = 20


@dataclass
class _Group:
    category: str
    message: str
    filename: str
    lineno: int
    count: int = 0
    workers: list[int] = field(default_factory=list)


class Warnings:
    """A context manager that collects what the warning filters let through. `str()` lists it."""

    def __init__(self) -> None:
        self._groups: dict[tuple[object, ...], _Group] = {}
        self._scope = warnings.catch_warnings()

    def __enter__(self) -> Warnings:
        self._scope.__enter__()
        warnings.showwarning = self._collect
        return self

    def __exit__(self, *exception: Any) -> None:
        self._scope.__exit__(*exception)

    def __len__(self) -> int:
        return len(self._groups)

    def count(self, records: Iterable[WarningRecord]) -> None:
        """Take the counts and workers from a pool, which issues each of its warnings only once.

        Python hides an env's deprecations by default. They are listed unless the user has set filters.
        """
        for record in records:
            place = (record.filename, record.lineno)
            key = _key(record.message, record.category, *place)
            if key in self._groups or not sys.warnoptions:
                name = record.category.__name__
                self._groups[key] = _Group(name, record.message, *place, record.count, record.workers)

    def to_list(self) -> list[dict[str, Any]]:
        """Return the groups as plain JSON."""
        return [asdict(group) for group in self._groups.values()]

    def __str__(self) -> str:
        lines = []
        for group in list(self._groups.values())[:_MAX_SHOWN]:
            times = "once" if group.count == 1 else f"{group.count:,} times"
            where = f" in {numbered('worker', group.workers)}" if group.workers else ""
            lines.append(f"{group.category}, {times}{where}, at {group.filename}:{group.lineno}")
            lines.append(textwrap.indent(group.message, "  "))
        if len(self) > _MAX_SHOWN:
            lines.append(f"{len(self) - _MAX_SHOWN} more warnings are listed with --json.")
        return "\n".join(lines)

    def _collect(self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        text = plain(str(message))
        key = _key(text, category, filename, lineno)
        if key in self._groups or len(self) < _MAX_KEPT:
            self._groups.setdefault(key, _Group(category.__name__, text, filename, lineno)).count += 1


def _key(message: str, category: type, filename: str, lineno: int) -> tuple[object, ...]:
    return category.__name__, filename, lineno, re.sub(r"-?\d[\d.]*(e[-+]?\d+)?", "#", message)
