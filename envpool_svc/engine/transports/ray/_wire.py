"""What passes between the driver and a host. Workers and envs have their numbers in the whole pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.engine.config import Options
from envpool_svc.engine.transports._output import Printed
from envpool_svc.protocol import DONE, Field, Layout, Table
from envpool_svc.protocol.messages import Recipe


class Setup(NamedTuple):
    """All that a host needs to start."""

    recipe: Recipe
    workers: range
    shares: Sequence[range]  # Those of `workers`.
    options: Options
    path: list[str]
    directory: str
    variables: dict[str, str]


class Launch(NamedTuple):
    generation: int  # Tells this worker's events from its predecessors'.
    pause: float


class Step(NamedTuple):
    mode: int
    envs: Sequence[int]


class RowBytes(NamedTuple):
    """Rows of some columns. `envs` is None for all of a host's."""

    envs: list[int] | None
    data: list[bytes]
    ended: list[bytes]  # The final columns, for those of `envs` whose episode has ended.


class Request(NamedTuple):
    """Commands for a host, which answers with a Reply, or with nothing once a later request has come."""

    epoch: int  # Goes up after an interrupt, which may have lost a serial.
    serial: int  # Counts from 0 in each epoch.
    lockstep: bool  # Whether results may wait for the host's other workers.
    step_all: int | None  # A mode.
    commands: list[tuple[int, Any]]  # A worker, and a Launch, a Step or one of `messages`.
    actions: RowBytes | None


class Reply(NamedTuple):
    events: list[tuple[int, int, Any]]  # A worker, its generation, and the event.
    results: RowBytes | None
    workers: dict[int, tuple[int, int | None, str]]  # Generation, pid and last output, where there is news.
    printed: list[Printed]
    received: float  # By the host's `perf_counter`.
    replied: float


class RowCopier:
    """Copies rows into and out of the table of the envs `held`, whose first row is that of env `first`."""

    def __init__(self, layout: Layout, table: Table, held: range, first: int) -> None:
        own = slice(held.start - first, held.stop - first)

        def views(fields: Sequence[Field]) -> list[np.ndarray]:
            return [table[field.key][own] for field in fields if field.shared]

        apart = {field.key for field in layout.actions + layout.finals}
        self._first = held.start
        self._actions = views(layout.actions)
        self._results = views([field for field in layout.stored if field.key not in apart])
        self._finals = views(layout.finals)
        self._done = table[DONE][own, 0]

    def actions(self, envs: list[int] | None) -> RowBytes:
        """Return the actions of `envs`."""
        return RowBytes(envs, _read(self._actions, self._rows(envs)), [])

    def put_actions(self, given: RowBytes) -> None:
        """Store what `actions` returned."""
        _write(self._actions, self._rows(given.envs), given.data)

    def results(self, envs: list[int] | None) -> RowBytes:
        """Return all that a step or reset of `envs` has written."""
        rows = self._rows(envs)
        ended = _read(self._finals, self._ended(rows)) if self._done.any() else []
        return RowBytes(envs, _read(self._results, rows), ended)

    def put_results(self, given: RowBytes) -> None:
        """Store what `results` returned."""
        rows = self._rows(given.envs)
        _write(self._results, rows, given.data)
        if given.ended:
            _write(self._finals, self._ended(rows), given.ended)

    def _rows(self, envs: list[int] | None) -> np.ndarray | None:
        return None if envs is None else np.array(envs, np.intp) - self._first

    def _ended(self, rows: np.ndarray | None) -> np.ndarray:
        return np.flatnonzero(self._done) if rows is None else rows[self._done[rows]]


def _read(columns: list[np.ndarray], rows: np.ndarray | None) -> list[bytes]:
    return [(column if rows is None else column[rows]).tobytes() for column in columns]


def _write(columns: list[np.ndarray], rows: np.ndarray | None, data: list[bytes]) -> None:
    for column, values in zip(columns, data, strict=True):
        shape = column.shape if rows is None else (len(rows), *column.shape[1:])
        column[... if rows is None else rows] = np.ndarray(shape, column.dtype, values)
