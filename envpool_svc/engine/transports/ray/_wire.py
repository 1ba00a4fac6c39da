"""What passes between the driver and a host. Workers and envs have their numbers in the whole pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.engine.config import Options
from envpool_svc.engine.transports._output import Printed
from envpool_svc.protocol import DONE, Layout, Table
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


class Whereabouts(NamedTuple):
    """Comes before an event of a worker that an error may be about."""

    pid: int | None
    last_output: str


class RowBytes(NamedTuple):
    """Some columns of the rows of `envs`."""

    envs: Sequence[int]
    data: list[bytes]
    ended: list[bytes]  # The final columns, for those of `envs` whose episode has ended.


class Request(NamedTuple):
    """Commands for a host, which answers with a Reply, or with nothing once a later request has come."""

    epoch: int  # Goes up after an interrupt, which may have lost a serial.
    serial: int  # Counts from 0 in each epoch.
    lockstep: bool  # Whether results may wait for the host's other workers.
    commands: list[tuple[int, Any]]  # A worker, and a Launch, a StepCommand or one of `messages`.
    actions: RowBytes | None


class Reply(NamedTuple):
    events: list[tuple[int, int, Any]]  # A worker, its generation, and the event.
    results: RowBytes | None
    printed: list[Printed]
    received: float  # By the host's `perf_counter`.
    replied: float


class RowCopier:
    """Copies rows into and out of a table whose first row is that of env `first`."""

    def __init__(self, layout: Layout, table: Table, first: int) -> None:
        self._actions = [table[field.key] for field in layout.actions if field.shared]
        self._finals = [table[field.key] for field in layout.finals if field.shared]
        apart = {field.key for field in layout.actions + layout.finals}
        self._results = [
            table[field.key] for field in layout.stored if field.shared and field.key not in apart
        ]
        self._first, self._done, self._all_rows = first, table[DONE][:, 0], np.arange(len(table[DONE]))

    def read(self, envs: Sequence[int], *, actions: bool) -> RowBytes:
        """Return the `actions` of `envs`, or else all that their step or reset has written."""
        rows = self._rows(envs)
        data = [column[rows].tobytes() for column in (self._actions if actions else self._results)]
        if actions or not len(ended := self._all_rows[rows][self._done[rows]]):
            return RowBytes(envs, data, [])
        return RowBytes(envs, data, [column[ended].tobytes() for column in self._finals])

    def write(self, given: RowBytes, *, actions: bool) -> None:
        """Store what `read` has returned on the other side."""
        rows = self._rows(given.envs)
        _write(self._actions if actions else self._results, rows, len(given.envs), given.data)
        if given.ended:
            _write(self._finals, ended := self._all_rows[rows][self._done[rows]], len(ended), given.ended)

    def _rows(self, envs: Sequence[int]) -> slice | np.ndarray:
        if type(envs) is range:
            return slice(envs.start - self._first, envs.stop - self._first)
        return np.array(envs, np.intp) - self._first


def _write(columns: list[np.ndarray], rows: slice | np.ndarray, count: int, data: list[bytes]) -> None:
    for column, values in zip(columns, data, strict=True):
        column[rows] = np.ndarray((count, *column.shape[1:]), column.dtype, values)
