"""Checks of arguments and of installed versions that many calls share."""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence
from typing import Any

_MIN_TORCHRL = (0, 15)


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


def minor_version(version: str) -> tuple[int, ...]:
    """Return the first two numbers of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require_torchrl(what: str) -> None:
    """Raise ImportError if the installed TorchRL is too old. The rest of the library works beside any."""
    from importlib import metadata  # Only here, since importing it would slow the start of every worker.

    try:
        version = metadata.version("torchrl")
    except metadata.PackageNotFoundError:
        return  # A nightly build has another name, and is new enough.
    if minor_version(version) < _MIN_TORCHRL:
        raise ImportError(
            f"{what} needs TorchRL 0.15 or later, but {version} is installed. "
            "Run: pip install 'envpool-svc[torchrl]'",
            name="torchrl",
        )
