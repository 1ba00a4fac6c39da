"""Named timers that can charge queued GPU work to the code that launched it.

This module never imports torch: a process that has not imported it has no device to wait for.
"""

from __future__ import annotations

import collections as _collections
import functools as _functools
import inspect as _inspect
import os as _os
import sys as _sys
import threading as _threading
import time as _time
import typing as _typing

from envpool_svc import common as _common

if _typing.TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Literal

    import torch

__all__ = ["timeit"]

_Function = _typing.TypeVar("_Function", bound="Callable[..., Any]")
_MAX_UNRESOLVED = 4096


class _Measurement:
    """One measurement: two readings of the host's clock, or two events on one CUDA stream."""

    def __init__(self, name: str, sync: bool | str, device: torch.device | str | int | None) -> None:
        self.name, self._sync, self._device = name, sync, device
        backend = _common.started_backend(device) if sync == "events" else None
        self.stream = backend.current_stream(device) if backend and backend.__name__ == "torch.cuda" else None
        self.last: Any = None
        self._first = self.read()

    def read(self) -> Any:
        if self.stream is not None:
            return self.stream.record_event(_sys.modules["torch"].cuda.Event(enable_timing=True))
        if self._sync:
            _common.wait_for_device(self._device)
        return _time.perf_counter()

    def seconds(self) -> float:
        """Return the time up to the last reading, or up to now. This waits for an event."""
        last = self.read() if self.last is None else self.last
        if self.stream is None:
            return last - self._first
        last.synchronize()
        return self._first.elapsed_time(last) / 1000


class _Records:
    """Every name's durations, and the measurements whose events the GPU has yet to reach."""

    def __init__(self) -> None:
        self.durations: dict[str, _common.Histogram] = _collections.defaultdict(_common.Histogram)
        self.begin_process()
        _os.register_at_fork(after_in_child=self.begin_process)

    def begin_process(self) -> None:
        """Start with a free lock and no events. In a fork, neither of the parent's is usable."""
        # Re-entrant, since a signal handler or a finaliser may time something too.
        self.lock = _threading.RLock()
        self.unresolved: _collections.deque[_Measurement] = _collections.deque()

    def resolve(self, *, leave: int) -> None:
        """Record the measurements that have finished, and wait until at most `leave` have not."""
        while self.unresolved and (len(self.unresolved) > leave or self.unresolved[0].last.query()):
            span = self.unresolved.popleft()
            self.durations[span.name].add(span.seconds())


_records = _Records()


class _ThreadSpans(_threading.local):
    def __init__(self) -> None:
        self.open: list[_Measurement] = []
        self.latest: _Measurement | None = None


class timeit:
    """Time a `with` block or a decorated function, and record the duration under `name`.

    Timers nest, and one timer may be entered again by recursion or from several threads. A block
    that raises is recorded too. The records belong to the process, and take bounded memory.

    Args:
        name: timers with the same name share one record.
        sync: `False` reads the host's clock, and so misses GPU work that is still queued. `True`
            waits for the device at both ends. `"events"` puts two CUDA events on the current stream
            and reads them later, without stalling it. Where CUDA is absent or not started, both
            time the host, and neither starts CUDA.
        device: the device to wait for; by default the current CUDA device.
    """

    def __init__(
        self,
        name: str,
        sync: bool | Literal["events"] = False,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f'timeit needs a name, as in @timeit("train"), but got {name!r}.')
        if sync not in (False, True, "events"):
            raise ValueError(f'sync must be False, True or "events", but got {sync!r}.')
        self._arguments = name, sync, device
        self._spans = _ThreadSpans()

    def __reduce__(self) -> tuple[Any, ...]:
        # An env factory that closes over a timer is pickled for its worker.
        return type(self), self._arguments

    def __enter__(self) -> timeit:
        self._spans.open.append(_Measurement(*self._arguments))
        return self

    def __exit__(self, *exception: object) -> None:
        span = self._spans.latest = self._spans.open.pop()
        span.last = span.read()
        with _records.lock:
            if span.stream is None:
                _records.durations[span.name].add(span.seconds())
            else:
                _records.unresolved.append(span)
                _records.resolve(leave=_MAX_UNRESOLVED)

    def __call__(self, function: _Function) -> _Function:
        """Return `function`, timed on each call. A coroutine function is timed until it returns."""

        def timed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            # Tasks of one thread do not end in the order of a stack, so each has its own timer.
            with type(self)(*self._arguments):
                return await function(*args, **kwargs)

        wrapper = awaited if _inspect.iscoroutinefunction(function) else timed
        return _typing.cast("_Function", _functools.wraps(function)(wrapper))

    def start(self) -> timeit:
        """Start a stopwatch for `elapsed` in this thread, and return the timer. It records nothing."""
        self._spans.latest = _Measurement(*self._arguments)
        return self

    def elapsed(self) -> float:
        """Return the seconds since this thread entered the block or called `start`.

        After a block, it is that block's duration. With `sync`, it waits for the device.
        """
        span = self._spans.open[-1] if self._spans.open else self._spans.latest
        if span is None:
            raise RuntimeError(
                f"The timer {self._arguments[0]!r} has not started in this thread. Use start() or `with`."
            )
        return span.seconds()

    @classmethod
    def summary(cls) -> dict[str, dict[str, float]]:
        """Return each name's `count`, and its `total`, `mean`, `p50`, `p95`, `p99` and `max` in seconds.

        Percentiles are within 1%. It waits for the events that are still on a stream.
        """
        with _records.lock:
            _records.resolve(leave=0)
            return {name: durations.to_dict() for name, durations in sorted(_records.durations.items())}

    @classmethod
    def todict(cls) -> dict[str, float]:
        """Return each name's mean duration in seconds."""
        return {name: record["mean"] for name, record in cls.summary().items()}

    @classmethod
    def print(cls) -> str:
        """Print the summary as a table, and return that text."""
        columns = ("mean", "p50", "p95", "p99")
        rows = [["name", "count", "total s", *(f"{column} ms" for column in columns)]]
        for name, record in cls.summary().items():
            times = (f"{record[column] * 1000:.3f}" for column in columns)
            rows.append([name, str(record["count"]), f"{record['total']:.3f}", *times])
        text = _common.table(rows)
        print(text)
        return text

    @classmethod
    def erase(cls) -> None:
        """Forget every record. A block that is still open is recorded when it ends."""
        with _records.lock:
            _records.durations.clear()
            _records.unresolved.clear()
