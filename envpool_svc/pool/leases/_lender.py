"""The thread that does all of the leases' work with the engine, so that no event loop ever waits for it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.common import remedies
from envpool_svc.engine import UNSET, Engine, Loan, again
from envpool_svc.engine.relays import pipe
from envpool_svc.errors import EnvPoolError, PoolStateError
from envpool_svc.pool.leases._results import reset_result, step_result
from envpool_svc.protocol import RESTARTED
from envpool_svc.protocol.messages import Call, Objects, Reset

_CHECK_SECONDS = 0.05  # The longest sleep while work is in flight, after which timeouts are checked.
_JOIN_SECONDS = 1.0
_UNSET = "each holder of a lease must reset its env before it steps"
_FINISHED = "the episode has ended"
_FAILED = "its last step or reset has failed"
_RESET_AGAIN = "Reset this env to go on. Other leases are not affected."
_REBUILT = "This env was rebuilt, and its episode is lost. Reset it to go on."


class Step(NamedTuple):
    actions: list[np.ndarray]
    objects: dict[int, Objects]


@dataclass(slots=True)
class Holder:
    """One lease, from its wait for an env until it has given that back."""

    env: int = -1
    loan: Loan | None = None
    why_no_step: str = _UNSET
    is_over: bool = False
    future: asyncio.Future[Any] | None = None  # That of its latest command.


class _Command(NamedTuple):
    holder: Holder
    request: Step | Reset | Call | None  # None asks for an env.
    future: asyncio.Future[Any]


class Lender:
    """Serves any number of event loops, together or one after another. `ask` and `give_back` never block.

    Its thread holds the engine's lock only to send and to collect, and sleeps while nothing is in flight.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        # This guards the four below. Garbage collection can end a lease on any thread, so it is re-entrant.
        self._mutex = threading.RLock()
        self._inbox: list[_Command] = []
        self._free = deque(engine.all_envs)
        self._is_woken = False
        self._thread: threading.Thread | None = None
        self._waiters: deque[_Command] = deque()
        self._unsent: list[_Command] = []
        self._in_flight: dict[int, _Command] = {}
        self._outcomes: list[tuple[_Command, Any]] = []
        self._has_begun = False

    def ask(self, holder: Holder, request: Step | Reset | Call | None) -> asyncio.Future[Any]:
        """Return the future result of a request to the holder's env or, for None, of its wait for an env."""
        if holder.is_over:
            raise PoolStateError(
                "This lease has ended. Use its env only inside its `async with`.", [holder.env]
            )
        if holder.future and not holder.future.done():
            text = f"env {holder.env}: a leased env does one thing at a time. Await its last call first."
            raise PoolStateError(text, [holder.env])
        self._require_usable()  # In a forked child the mutex may be held for ever.
        with self._mutex:
            self._require_usable()
            holder.future = future = asyncio.get_running_loop().create_future()
            self._inbox.append(_Command(holder, request, future))
            if self._thread is None:
                self._woken, self._waker = pipe()
                self._thread = threading.Thread(target=self._serve, name="envpool-leases", daemon=True)
                self.engine.on_close.append(self._on_close)
                self._thread.start()
            self._wake()
        return future

    def give_back(self, holder: Holder) -> None:
        """End a lease, or its wait. The env goes to the next waiter once it has nothing in flight."""
        with self._mutex:
            holder.is_over, loan, holder.loan = True, holder.loan, None
            if loan:
                loan.is_exclusive = False
                self._free.append(holder.env)
                self._wake()

    def _require_usable(self) -> None:
        if error := self.engine.unusable:
            raise again(error)

    def _wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._waker.write(b"x")

    def _on_close(self) -> None:
        with self._mutex:
            self._wake()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _serve(self) -> None:
        engine, woken = self.engine, self._woken.fileno()
        sleep = select.poll()
        sleep.register(woken, select.POLLIN)
        while not engine.unusable:
            try:
                if self._in_flight or (self._waiters and self._free):
                    engine.idle(_CHECK_SECONDS, woken)
                else:
                    sleep.poll()
                self._read_inbox()
                with engine.lock:
                    self._collect()
                    self._lend()
                    self._send()
            except BaseException as error:
                self._fail_all(error)
            self._deliver()
        with self._mutex:
            self._read_inbox()
            self._is_woken = True  # From now on nobody writes to the pipe.
            self._woken.close()
            self._waker.close()
        self._fail_all(engine.unusable)
        self._deliver()

    def _read_inbox(self) -> None:
        with self._mutex:
            inbox, self._inbox = self._inbox, []
            if self._is_woken:
                os.read(self._woken.fileno(), 1)
                self._is_woken = False
        for command in inbox:
            (self._waiters if command.request is None else self._unsent).append(command)

    def _collect(self) -> None:
        if not self._has_begun:
            self.engine.configure(whole_infos=True)
            # The restart of a worker must not reset those that only leases will ever use.
            self.engine.lend(self.engine.envs_in(UNSET).tolist(), None, exclusive=False)
            self._has_begun = True
        # Work that an ended lease has left behind is for whoever gets the env next to discard.
        for env in list(self._free):
            self._in_flight.pop(env, None)
        for env in self.engine.collect_lent(list(self._in_flight), wait=False).tolist():
            command = self._in_flight.pop(env)
            if loan := command.holder.loan:
                self._outcomes.append((command, self._outcome(command, loan)))
        if self._outcomes:
            try:
                self.engine.warnings.deliver()
            except Warning as warning:
                self._outcomes[0] = self._outcomes[0][0], warning

    def _outcome(self, command: _Command, loan: Loan) -> Any:
        """Return the result of a command that is over, or its error."""
        holder, table = command.holder, self.engine.table
        if type(command.request) is Call:
            if loan.answer is not None:
                return loan.answer
            return remedies.advised(loan.error, remedies.STILL_USABLE) if loan.error else _lost(holder, loan)
        if loan.error:
            holder.why_no_step = _FAILED
            return remedies.advised(loan.error, _RESET_AGAIN)
        # A restart may also have come just after the result, which then still holds.
        if loan.lost and (loan.holder is not holder or table[RESTARTED][holder.env, 0]):
            return _lost(holder, loan)
        if type(command.request) is Reset:
            holder.why_no_step = ""
            return reset_result(self.engine, holder.env)
        result = step_result(self.engine, holder.env)
        holder.why_no_step = _FINISHED if result[2] or result[3] else ""
        return result

    def _lend(self) -> None:
        """Give free envs to the waiters, in order."""
        if not (self._waiters and self._free):
            return
        kept, stepping = self.engine.kept_from_loans()
        if len(kept) == self.engine.num_envs:
            raise PoolStateError(f"lease() would wait for ever. For every env, {remedies.IS_IN_FLIGHT}", kept)
        for _ in range(len(self._free)):
            if not self._waiters:
                break
            with self._mutex:
                env = self._free.popleft()
                if env in kept or env in stepping or not self._grant(env):
                    self._free.append(env)

    def _grant(self, env: int) -> bool:
        while self._waiters:
            holder = self._waiters[0].holder
            if not holder.is_over:
                holder.env, holder.loan = env, self.engine.lend([env], holder, exclusive=True)[0]
                self.engine.drop_result(env)
                self._outcomes.append((self._waiters.popleft(), None))
                return True
            self._waiters.popleft()
        return False

    def _send(self) -> None:
        steps: dict[int, Step] = {}
        others: list[Reset | Call] = []
        unsent, self._unsent = self._unsent, []
        for command in unsent:
            holder, request, env = command.holder, command.request, command.holder.env
            if command.future.cancelled():
                continue
            if (loan := holder.loan) is None:
                self._outcomes.append((command, PoolStateError("This lease has ended.", [env])))
            elif env in self._in_flight:
                self._unsent.append(command)  # The holder has cancelled its wait for that work.
            elif loan.lost and type(request) is not Reset and not holder.why_no_step:
                self._outcomes.append((command, _lost(holder, loan)))
            elif type(request) is Step and holder.why_no_step:
                text = f"env {env}: {holder.why_no_step}. Await env.reset() first."
                self._outcomes.append((command, PoolStateError(text, [env])))
            else:
                self._in_flight[env], loan.holder = command, holder
                if isinstance(request, Step):
                    steps[env] = request
                elif request:
                    others.append(request)
        if others:
            self.engine.request_lent(others)
        if steps:
            objects: dict[int, Objects] = {}
            for step in steps.values():
                for worker, own in step.objects.items():
                    objects.setdefault(worker, Objects([])).writes.extend(own.writes)
            columns = zip(*(step.actions for step in steps.values()), strict=True)
            self.engine.step_lent(np.array(list(steps), np.intp), list(map(np.concatenate, columns)), objects)

    def _fail_all(self, error: BaseException) -> None:
        """Answer the waiters with `error`. If the pool is past use, answer everyone else with it too."""
        failed = list(self._waiters)
        self._waiters.clear()
        if self.engine.unusable or not isinstance(error, PoolStateError):
            failed += [*self._unsent, *self._in_flight.values()]
            self._unsent, self._in_flight = [], {}
        for command in failed:
            command.holder.why_no_step = _FAILED
            self._outcomes.append((command, again(error) if isinstance(error, EnvPoolError) else error))

    def _deliver(self) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[_Command, Any]]] = {}
        for outcome in self._outcomes:
            by_loop.setdefault(outcome[0].future.get_loop(), []).append(outcome)
        self._outcomes = []
        for loop, outcomes in by_loop.items():
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(_resolve, outcomes)
            # The coroutines of a loop that has been closed will never run again.
            for command, _ in outcomes if loop.is_closed() else ():
                self.give_back(command.holder)


def _lost(holder: Holder, loan: Loan) -> EnvPoolError:
    """Return the error that tells a holder that its episode is gone."""
    assert loan.lost
    error, loan.lost, holder.why_no_step = again(loan.lost), None, _FAILED
    return error if isinstance(error, PoolStateError) else remedies.advised(error, _REBUILT)


def _resolve(outcomes: list[tuple[_Command, Any]]) -> None:
    for command, outcome in outcomes:
        if command.future.done():
            continue
        if isinstance(outcome, BaseException):
            command.future.set_exception(outcome)
        else:
            command.future.set_result(outcome)
