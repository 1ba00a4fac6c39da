"""Checks of arguments that many calls share."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raise ValueError unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def require_count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, or raise unless it is an integer of at least `least`."""
    if type(value) is int and value >= least:
        return value  # `recv` comes here on every step, and the check of an abstract class is slow.
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def require_timeout(timeout: float | None) -> None:
    """Raise unless a receive can wait that long."""
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be at least 0 seconds, or None, not {timeout!r}")
