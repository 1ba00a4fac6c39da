"""Drives envs that each go their own way, for episodes and leases."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envpool_svc.engine import Loan
from envpool_svc.engine.driver._driver import Driver
from envpool_svc.engine.inputs import packed
from envpool_svc.protocol import NO_AUTORESET
from envpool_svc.protocol.messages import Call, Instead, Objects, Reset
from envpool_svc.specs.internal import value_text


class Borrower:
    """Starts steps, resets and calls of lent envs, and waits for none of them. Callers hold the lock.

    A reset or a call takes the place of a step, with a ticket like any other. So it is waited for, timed
    out and lost to a restart as a step is. Its faults go to the env's Loan.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver, self._engine, self.lifecycle = driver, driver.engine, driver.lifecycle
        self._loans, self._worker_of = driver.engine.supervisor.loans, driver.engine.supervisor.worker_of

    def borrow(self, envs: Sequence[int], holder: object, *, exclusive: bool) -> list[Loan]:
        """Take envs over from the pool, or from their last holder. They may have work in flight."""
        loans, rows = self._engine.lend(envs, holder, exclusive), np.array(envs, np.intp)
        for forget in self._driver.on_reset:
            forget(rows)
        return loans

    def step(self, rows: np.ndarray, actions: Sequence[np.ndarray], objects: dict[int, Objects]) -> None:
        """Start steps, with no autoreset. `objects` are from `Engine.pack_objects`."""
        envs = rows.tolist()
        for env in envs:
            loan = self._loans[env]
            loan.error, loan.is_calling = None, False
        # A step that follows a request is answered on the pipe, and only that ends `Transport.idle`.
        empty = {worker: Objects([]) for worker in {self._worker_of[env] for env in envs}}
        self._submit(rows, actions, empty | objects)

    def start(self, requests: Sequence[Reset | Call]) -> None:
        """Start resets and calls, each of which is for one env."""
        engine, by_worker = self._engine, dict[int, Instead]()
        for request in requests:
            loan = self._loans[env := request.envs[0]]
            loan.error, loan.answer, loan.lost, loan.is_calling = None, None, None, type(request) is Call
            loan.is_to_blame = False
            by_worker.setdefault(self._worker_of[env], Instead([])).requests.append(request)
            if type(request) is Reset and request.seeds[0] is not None:
                engine.supervisor.context.keep_seeds([env], request.seeds)
                self._driver.seeds.keep([env], request.seeds, temporary=True)
        rows = np.array([request.envs[0] for request in requests], np.intp)
        self._submit(rows, [engine.table[field.key][rows] for field in engine.layout.actions], by_worker)

    def collect(self, envs: Sequence[int], *, wait: bool) -> np.ndarray:
        """Return those of `envs` whose work is over, the earliest first. With `wait`, there is one at least.

        Their rows of the table stay as they are until they are sent more work.
        """
        engine, timeline, tickets = self._engine, self._driver.timeline, self._engine.tickets
        began, among = timeline.now(), np.array(envs, np.intp)
        engine.begin()
        engine.supervisor.pump(0)
        self.lifecycle.wait(lambda: wait and tickets.count_in_flight(among) - len(among) + 1)
        rows = tickets.not_in_flight(among)
        if len(rows):
            arrived = timeline.now()
            timeline.record_recv(began, arrived, arrived, len(rows))
        engine.release(rows)
        return rows

    def _submit(self, rows: np.ndarray, actions: Sequence[np.ndarray], requests: dict[int, Any]) -> None:
        engine, timeline = self._engine, self._driver.timeline
        began = timeline.now()
        engine.begin()
        engine.submit(rows, actions, requests, NO_AUTORESET)
        timeline.record_send(began, timeline.now())
        engine.end()


def packed_options(what: str, options: Any) -> bytes:
    """Return the pickle of one env's reset options. Errors call them `what`."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"{what} must be a dict of reset options or None, not {value_text(options)}")
    return packed(what, options)
