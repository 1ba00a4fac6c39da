"""Work for lent envs, which step and fail one by one, for a lease or for `episodes`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from envpool_svc.engine._engine import Engine
from envpool_svc.engine._states import ANY_BUT_LEASED, UNSET, Loan
from envpool_svc.engine._work import Work
from envpool_svc.protocol import NO_AUTORESET
from envpool_svc.protocol.messages import Call, Instead, Objects, Reset


class Lending:
    """The engine's calls for lent envs. Callers hold its lock, and a fault goes to the env's Loan."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._supervisor, self._loans = engine, engine._supervisor, engine.loans
        self._transport, self._tickets = self._supervisor.transport, self._supervisor.tickets

    def lend(self, envs: Sequence[int], holder: object, *, exclusive: bool) -> list[Loan]:
        """Lend envs to `holder`, with any work in flight. The pool must reset them afterwards."""
        engine, rows, loans = self._engine, np.array(envs, np.intp), self._loans
        engine.require_free()
        if engine.background or any(loans[env].is_exclusive for env in envs if env in loans):
            engine.require(rows, *ANY_BUT_LEASED)
        engine.require_usable()
        self._supervisor.states.stored[rows] = UNSET
        self._supervisor.pop_faults(rows)
        for env in envs:
            loan = loans.setdefault(env, Loan())
            loan.holder, loan.is_exclusive = holder, exclusive
        for forget in engine.on_reset:
            forget(rows)
        return [loans[env] for env in envs]

    def unavailable(self) -> tuple[set[int], set[int]]:
        """Return the envs whose results belong to `recv`, and the envs that have any work in flight."""
        return set(self._tickets.due().tolist()) - self._loans.keys(), set(self._tickets.in_flight().tolist())

    def step(self, rows: np.ndarray, actions: Sequence[np.ndarray], objects: dict[int, Objects]) -> None:
        """Start steps, with no autoreset. `objects` are from `Engine.pack_objects`."""
        requests = {}
        for env in rows.tolist():
            loan = self._loans[env]
            loan.error, loan.is_calling = None, False
            # A step that follows a request is answered on the pipe, and only that ends `idle`.
            requests[self._transport.worker_of[env]] = Objects([])
        self._send(Work(rows, actions, NO_AUTORESET, requests | objects))

    def request(self, requests: Sequence[Reset | Call]) -> None:
        """Start resets and calls, each for one env.

        Each takes the place of a step, with a ticket like any other. So it blocks nobody, and is timed
        out and lost to a restart as a step is.
        """
        by_worker: dict[int, Instead] = {}
        for request in requests:
            loan = self._loans[env := request.envs[0]]
            loan.error, loan.answer, loan.lost, loan.is_calling = None, None, None, type(request) is Call
            loan.is_to_blame = False
            by_worker.setdefault(self._transport.worker_of[env], Instead([])).requests.append(request)
            if type(request) is Reset:
                self._supervisor.seeds.keep([env], request.seeds, temporary=True)
        rows = np.array([request.envs[0] for request in requests], np.intp)
        self._send(Work(rows, (), NO_AUTORESET, by_worker))

    def collect(self, envs: Sequence[int], *, wait: bool) -> np.ndarray:
        """Return those of `envs` whose work is over, the earliest first. With `wait`, there is one at least.

        Their rows of the table stay as they are until they are sent more work.
        """
        engine, timeline, tickets = self._engine, self._engine.timeline, self._tickets
        began, among = timeline.now(), np.array(envs, np.intp)
        engine.begin()
        self._supervisor.pump(0)
        engine._wait_until(lambda: wait and tickets.count_in_flight(among) - len(among) + 1)
        rows = tickets.not_in_flight(among)
        if len(rows):
            arrived = timeline.now()
            timeline.record_recv(began, arrived, arrived, len(rows))
        engine.release(rows)
        return rows

    def drop_result(self, env: int) -> None:
        """Forget the result that an env's last holder has left behind."""
        self._tickets.cancel([env])

    def idle(self, timeout: float, waker: int) -> None:
        """Sleep until lent envs may have news, or the descriptor `waker` can be read. This needs no lock."""
        self._transport.idle(timeout, waker)

    def _send(self, work: Work) -> None:
        engine, began = self._engine, self._engine.timeline.now()
        engine.begin()
        engine.submit(work)
        engine.timeline.record_send(began, engine.timeline.now())
        engine.end()
