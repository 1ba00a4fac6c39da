"""The record of warnings that this process has shown, which its pools and the library share."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Hashable

NOTICE_MARK = "_envpool_notice"
"""The attribute that marks a notice: it is the same warning wherever it is raised."""

_MAX_REMEMBERED = 10_000
_shown: dict[Hashable, None] = {}


def notice(message: str, *, stacklevel: int = 1) -> None:
    """Issue a UserWarning that appears once in the process tree, whatever its call sites.

    `stacklevel` counts as for `warnings.warn`.
    """
    frame = sys._getframe(1)
    for _ in range(stacklevel - 1):
        frame = frame.f_back or frame
    warning = UserWarning(message)
    setattr(warning, NOTICE_MARK, True)
    issue((message,), warning, frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", ""))


def issue(key: Hashable, warning: Warning, filename: str, lineno: int, module: str) -> None:
    """Pass `warning` to the caller's filters, unless one with this key has been displayed.

    One that the filters ignore, or raise as an error, does not count as displayed.
    """
    if key in _shown or _is_ignored(warning, module, lineno):
        return
    warnings.warn_explicit(warning, type(warning), filename, lineno, module)
    _shown[key] = None
    if len(_shown) > _MAX_REMEMBERED:
        del _shown[next(iter(_shown))]


def _is_ignored(warning: Warning, module: str, lineno: int) -> bool:
    # `warn_explicit` does not say what it did, so ask the filters as it does: the first match decides.
    for action, text, category, origin, line in warnings.filters:
        is_from_there = line in (0, lineno) and re.match(origin or "", module)
        if isinstance(warning, category) and is_from_there and re.match(text or "", str(warning)):
            return action == "ignore"
    return False
