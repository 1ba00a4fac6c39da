"""What an env on a thread of its own needs: its `async` methods awaited, and its failed alarms noticed."""

from __future__ import annotations

import _signal
import contextlib
import inspect
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any


class _ThisThread(threading.local):
    wait: Callable[[Awaitable[Any]], Any] | None = None


this_thread = _ThisThread()
"""On an env's own thread, `wait` runs an awaitable on the worker's event loop and returns its result."""

ALARM_REFUSED = (
    "The env tried to set a handler for a timer's signal, which Python allows only on the main thread, and "
    "went on when that failed. A grader that bounds its time with an alarm then scores every answer 0. "
    "Use worker processes without concurrent=True, or make the method `async def`, or grade in a subprocess."
)
_TIMER_SIGNALS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
_refusals: ContextVar[list[int]] = ContextVar("refused_alarms")
_watchers: list[object] = []
_watchers_lock = threading.Lock()
_set_handler = _signal.signal


@contextlib.contextmanager
def refused_alarms() -> Iterator[list[int]]:
    """Yield a list that gets each timer signal for which this thread, or a task of it, cannot set a handler.

    Python has no hook for that. However `signal.signal` was imported, it calls `_signal.signal`.
    """
    refusals: list[int] = []
    _refusals.set(refusals)
    with _watchers_lock:
        _watchers.append(refusals)
        _signal.signal = _set_handler_and_note_refusal
    try:
        yield refusals
    finally:
        with _watchers_lock:
            _watchers.pop()
            if not _watchers:
                _signal.signal = _set_handler


def _set_handler_and_note_refusal(number: int, handler: Any) -> Any:
    try:
        return _set_handler(number, handler)
    except ValueError:
        if number in _TIMER_SIGNALS:
            _refusals.get([]).append(number)
        raise


def awaited(value: Any) -> Any:
    """Return `value`, or its result if it is awaitable."""
    if this_thread.wait and inspect.isawaitable(value):
        return this_thread.wait(value)
    if inspect.iscoroutine(value):
        value.close()  # This keeps Python from adding a warning that it was never awaited.
        raise TypeError("The call returned a coroutine, which only a pool with concurrent=True awaits.")
    return value
