"""Collects a process's warnings and log records for the parent, grouped and bounded."""

from __future__ import annotations

import inspect
import os
import re
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TextIO, cast

from envpool_svc.common import NOTICE_MARK
from envpool_svc.protocol.messages import Logged, Warned

_NUMBER = re.compile(r"0x[0-9a-f]+|[-+]?\d+(?:\.\d*)?(?:e[-+]?\d+)?")
_NUMBER_LIST = re.compile(r"\s*#(?:[\s,]+#)*\s*")
_MAX_TEXTS_A_LINE = 32
_MAX_GROUPS = 1024
_MAX_CHARACTERS = 10_000
_MAX_PENDING = 10_000


class WarningRelay:
    """Takes over warning display. A new warning is sent at once, and repeats at the next `flush`."""

    def __init__(self, send: Callable[[Warned | Logged], None]) -> None:
        self._send = send
        self._display = warnings.showwarning
        self.pending: dict[Hashable, Warned | Logged] = {}  # A warning's key is its group.
        self.restart()
        # The parent's filters decide what is shown. Filters that env code adds here still come first.
        warnings.filters[:] = [entry for entry in warnings.filters if _is_from_library(entry)]  # type: ignore[index]
        warnings.simplefilter("always", append=True)
        warnings.showwarning = self._collect

    def restart(self) -> None:
        """Start afresh in a forked worker."""
        self._pid = os.getpid()
        self._groups: dict[tuple[str, ...], Warned] = {}
        self._texts: Counter[tuple[str, ...]] = Counter()  # How many distinct ones each line has issued.
        self.pending.clear()

    def flush(self) -> None:
        """Send what has been collected. In any thread but the main one, this does nothing."""
        if self.pending and threading.current_thread() is threading.main_thread():
            for key in list(self.pending):
                if message := self.pending.pop(key, None):
                    self._send(message)

    def warn(self, text: str) -> None:
        """Send a notice of the pool's own, which no filter in this process can drop."""
        self._count((text,), text, UserWarning, "envpool_svc", 0)

    def post(self, record: Logged) -> bool:
        """Send `record` now or, from another thread, at the next `flush`. Say whether it will be sent."""
        if os.getpid() != self._pid or len(self.pending) >= _MAX_PENDING:
            return False
        self.pending[id(record)] = record
        self.flush()
        return True

    def _collect(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if os.getpid() != self._pid:
            # A process that an env forked can reach the parent only through its standard error.
            self._display(message, category, filename, lineno, file, line)
            return
        text = str(message)[:_MAX_CHARACTERS]
        is_notice = hasattr(message, NOTICE_MARK)
        group = (text,) if is_notice else self._group((category.__qualname__, filename, str(lineno)), text)
        self._count(group, text, category, filename, lineno)

    def _count(self, group: tuple[str, ...], text: str, category: type, filename: str, lineno: int) -> None:
        if is_new := group not in self._groups:
            bases = tuple((base.__module__, base.__qualname__) for base in category.__mro__)
            self._groups[group] = Warned(bases, text, filename, lineno, _module_of(filename), group, 0)
        unsent = cast(Warned, self.pending.pop(group, self._groups[group]))
        self.pending[group] = unsent._replace(times=unsent.times + 1)
        # A new warning is sent now, in case the process dies before the call ends.
        if is_new and os.getpid() == self._pid:
            self.flush()

    def _group(self, site: tuple[str, ...], text: str) -> tuple[str, ...]:
        group = (*site, _NUMBER_LIST.sub("#", _NUMBER.sub("#", text)))
        if group in self._groups:
            return group
        if len(self._groups) >= _MAX_GROUPS:
            return (site[0], "", "", "")
        self._texts[site] += 1
        return group if self._texts[site] <= _MAX_TEXTS_A_LINE else (*site, "")


def _is_from_library(entry: tuple[object, ...]) -> bool:
    # NumPy silences some warnings by their text when it is imported. The interpreter's own filters,
    # and those from PYTHONWARNINGS, are in force in the parent.
    action, text = entry[:2]
    return action == "ignore" and text is not None


def _module_of(filename: str) -> str:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_filename == filename:
            return str(frame.f_globals.get("__name__", filename))
    return filename.removesuffix(".py")
