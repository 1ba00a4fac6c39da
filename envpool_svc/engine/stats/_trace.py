"""Writes what the parent and the workers did, in Chrome's trace event format."""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

from envpool_svc.common import numbered
from envpool_svc.engine.stats._stats import PHASES
from envpool_svc.protocol.messages import Span

MAX_SLICES = 100_000  # For the parent, and again for all the workers together.

_Slice = tuple[int, str, float, float, int]  # Track, name, start, end, and the number of envs or 0.
_PARENT = 0


class Trace:
    """Keeps the latest slices, since those show how a run ended."""

    def __init__(self, shares: Sequence[range], path: str | os.PathLike[str]) -> None:
        self._shares = shares
        self._file = open(os.fspath(path), "w", encoding="utf-8")  # noqa: SIM115
        self._opened = perf_counter()
        self._last_end: float | None = None
        self._parent: deque[_Slice] = deque(maxlen=MAX_SLICES)
        self._workers: deque[_Slice] = deque(maxlen=MAX_SLICES)
        self._seen = 0

    def add_calls(self, calls: list[list[float]], transfers: list[tuple[float, float]]) -> None:
        """Add the parent's calls, as `_timeline` lays them out, and the transfers among them."""
        slices = [(_PARENT, "transfer", start, end, 0) for start, end in transfers]
        for kind, *stamps in calls:
            starts = [stamps[0] if self._last_end is None else self._last_end, *stamps]
            for name, start, end in zip(PHASES, starts, stamps, strict=False):
                if end > start:
                    slices.append((_PARENT, name, start, end, max(int(kind), 0) * (name == "gathering")))
            self._last_end = stamps[-1]
        # A viewer wants a slice before those that lie inside it.
        slices.sort(key=lambda item: (item[2], -item[3]))
        self._parent += slices
        self._seen += len(slices)

    def add_span(self, worker: int, span: Span) -> None:
        """Add what a worker reports, as it arrives."""
        self._workers.append((worker + 1, *span))
        self._seen += 1

    def close(self) -> None:
        """Write the whole JSON document."""
        slices = self._complete()
        other = json.dumps({"dropped_slices": self._seen - len(slices)})
        with self._file as file:
            file.write(f'{{"displayTimeUnit": "ms", "otherData": {other}, "traceEvents": [\n')
            file.write(",\n".join(map(json.dumps, self._names())))
            file.writelines(f",\n{json.dumps(self._event(*item), separators=(',', ':'))}" for item in slices)
            file.write("\n]}\n")

    def _complete(self) -> list[_Slice]:
        """Return the slices that began after the last one that was dropped."""
        groups = (self._parent, self._workers)
        since = max([self._opened, *(group[0][2] for group in groups if len(group) == MAX_SLICES)])
        return [item for group in groups for item in group if item[2] >= since]

    def _names(self) -> Iterator[dict[str, Any]]:
        yield {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "AsyncEnvPool"}}
        workers = (f"worker {at} ({numbered('env', share)})" for at, share in enumerate(self._shares))
        for track, name in enumerate(["parent", *workers]):
            for kind, args in (("thread_name", {"name": name}), ("thread_sort_index", {"sort_index": track})):
                yield {"ph": "M", "name": kind, "pid": 1, "tid": track + 1, "args": args}

    def _event(self, track: int, name: str, start: float, end: float, envs: int) -> dict[str, Any]:
        # In eighths of a microsecond, which floats hold exactly: rounding must not make neighbours overlap.
        first, last = (round((stamp - self._opened) * 8e6) / 8 for stamp in (start, end))
        event = {"ph": "X", "name": name, "pid": 1, "tid": track + 1, "ts": first, "dur": last - first}
        return event | {"args": {"envs": envs}} if envs else event
