"""Where the parent's time goes."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from envpool_svc.engine._engine import Engine

_Transfer = TypeVar("_Transfer", bound=Callable[..., object])


class Timeline:
    """Takes the time stamps of each stepping call."""

    def __init__(self, engine: Engine, device: Any, sync: bool) -> None:
        self.now: Callable[[], float] = perf_counter
        self._last = (0.0, 0.0, 0.0, 0.0)

    def record(self, began: float, sent: float, arrived: float, ended: float) -> None:
        """Record a lockstep call: dispatch, then waiting, then gathering."""
        self._last = (began, sent, arrived, ended)

    def record_send(self, began: float, sent: float) -> None:
        """Record a dispatch."""
        self.record(began, sent, sent, sent)

    def record_recv(self, began: float, arrived: float, ended: float, rows: int) -> None:
        """Record a first-ready batch of `rows`."""
        self.record(began, began, arrived, ended)

    def timed_transfer(self, transfer: _Transfer) -> _Transfer:
        """Return `transfer`, with its time counted as device transfer."""
        return transfer
