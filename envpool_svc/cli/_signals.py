"""What SIGINT and SIGTERM do while a command runs."""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator

from envpool_svc.cli._outcome import Stopped

# `timeout` and other launchers deliver one request twice: to the process, and to its group.
_ECHO_SECONDS = 1.0


@contextlib.contextmanager
def signals_raise() -> Iterator[None]:
    """Make the signals raise Stopped, so that each `with` block closes what it holds."""
    last = -math.inf

    def stop(number: int, frame: object) -> None:
        nonlocal last
        if time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            raise Stopped(number)

    with _handling(stop):
        yield


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold the signals until the block ends, so that it cannot leave a file half-written."""
    held: list[int] = []
    try:
        with _handling(lambda number, frame: held.append(number)):
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


@contextlib.contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
