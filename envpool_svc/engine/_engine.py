"""The state of each env, and the calls that change it."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from envpool_svc.common import numbered, remedies, require_timeout, unpickle
from envpool_svc.engine import _reports
from envpool_svc.engine._agreement import require_agreement
from envpool_svc.engine._batches import Batches
from envpool_svc.engine._lifecycle import Lifecycle
from envpool_svc.engine._loans import Loan
from envpool_svc.engine._supervisor import Supervisor
from envpool_svc.engine.config import Options
from envpool_svc.engine.inputs import ActionCheck, options_list, packed, seed_list, select
from envpool_svc.engine.transports import Transport
from envpool_svc.errors import EnvError, PoolStateError, PoolTimeoutError
from envpool_svc.protocol import AUTORESET, DEFERRED_AUTORESET, DONE, IS_INIT, Rows, Schema, Tickets, messages
from envpool_svc.specs.internal import NEXT_STEP, Description

if TYPE_CHECKING:
    from envpool_svc.engine._crashes import Crashes

_log = logging.getLogger("envpool_svc")

# The states of an env. DUE, FINISHED and LEASED follow from the tickets, the table and the loans.
READY, DUE, FINISHED, UNSET, FAILED, INTERRUPTED, CALLED, LEASED = range(8)
NEED_RESET = (FINISHED, UNSET, FAILED, INTERRUPTED, CALLED)
_WHY_NOT = {
    DUE: remedies.IS_IN_FLIGHT,
    FINISHED: remedies.IS_FINISHED,
    UNSET: remedies.IS_UNSET,
    FAILED: remedies.HAS_FAILED,
    INTERRUPTED: remedies.WAS_INTERRUPTED,
    CALLED: remedies.WAS_CALLED,
    LEASED: remedies.IS_LEASED,
}


class Background(Protocol):
    """A rollout that the workers run between the caller's calls. `is_open` says that a stream wants it."""

    is_open: bool

    def wait(self) -> None:
        """Wait until it is over, inside a call that has begun."""


class Engine:
    """Steps envs through a transport. Callers hold `lock`, and copy what they want out of `table`.

    A step is `begin`, `admit`, `submit`, then `wait` or `take`, and `release` once its rows are copied.
    """

    def __init__(self, transport: Transport, options: Options, crashes: Crashes | None = None) -> None:
        """Build the envs and allocate their table. The transport is closed if that fails."""
        self.transport, self.tickets = transport, transport.tickets
        self.supervisor = Supervisor(transport, options, crashes)
        self.lifecycle = Lifecycle(self.supervisor)
        self.num_envs = transport.shares[-1].stop
        self.all_envs = range(self.num_envs)
        self.sends = 0
        self.background: Background | None = None
        self._states, self._all_ready = bytearray([UNSET]) * self.num_envs, bytes(self.num_envs)
        self._state_array = np.frombuffer(self._states, np.uint8)
        self._may_be_finished = False
        try:
            self._start(options)
        except BaseException:
            self.close(deliver_warnings=False)
            raise

    def _start(self, options: Options) -> None:
        supervisor = self.supervisor
        for worker in range(len(self.transport.shares)):
            supervisor.launch(worker)
        self.lifecycle.wait(lambda: any(self.transport.pending), self.all_envs)
        self._report(None)
        shares, described = self.transport.shares, supervisor.descriptions
        self.batches = Batches(shares, described) if options.batched else None
        self.descriptions: list[Description] = []
        for envs in shares if self.batches else zip(self.all_envs):
            self.descriptions += [described[envs[0]]] * len(envs)
        first = self.descriptions[0]
        require_agreement(first, supervisor.descriptions)
        self.layout = layout = supervisor.lay_out(first)
        self.schema = Schema(layout, supervisor.info_keys)
        full = options.validate == "full"
        self.checks = [ActionCheck(field, layout, self.descriptions, full) for field in layout.actions]
        self.table = supervisor.attach(layout, full)
        self._action_keys = list(enumerate(field.key for field in layout.actions))
        self._has_object_actions = not all(field.shared for field in layout.actions)
        self._settle(None)
        self._report(None)

    @property
    def lock(self) -> threading.RLock:
        return self.lifecycle.lock

    def select(self, indices: Any, key: str = "env_indices") -> Rows:
        """Return checked env indices."""
        return select(indices, self.num_envs, key)

    def listed(self, rows: Rows) -> Sequence[int]:
        """Return `rows` as Python's ints."""
        return self.all_envs if rows is None else rows.tolist()

    def owners(self, rows: Rows) -> Rows:
        """Return the envs by which the env objects of `rows` are addressed: each, or each batch's first."""
        return self.batches.owners(rows) if self.batches else rows

    def envs_in(self, *states: int) -> np.ndarray:
        """Return the envs that are in one of `states`."""
        is_wanted = bytes(state in states for state in range(LEASED + 1))
        return np.frombuffer(is_wanted, np.bool_)[self._current_states()].nonzero()[0]

    def require_usable(self) -> None:
        """Raise if the pool is closed or broken. If the last call never reached `end`, all must be reset."""
        lifecycle = self.lifecycle
        if lifecycle.unusable or lifecycle.busy:
            lifecycle.require_usable()
            self._state_array[:], self.background = INTERRUPTED, None
            self.supervisor.start_over()
            self.end()

    def require(self, rows: Rows, *also: int, beside_stream: bool = False) -> None:
        """Raise unless the pool is usable, and `rows` are ready or in one of the states `also`."""
        self.begin(beside_stream)
        self.end()
        self._check_states(rows, also)

    def begin(self, beside_stream: bool = False) -> None:
        """Begin a call, after any rollout that the workers are running. An open stream refuses most calls."""
        lifecycle = self.lifecycle
        if lifecycle.unusable or lifecycle.busy or self.background:
            self.require_usable()
            if background := self.background:
                if background.is_open and not beside_stream:
                    raise PoolStateError("A stream is open, and it has the envs. Close the stream first.")
                lifecycle.busy, self.background = True, None
                background.wait()
                lifecycle.busy, self.background = True, background if background.is_open else None
        lifecycle.busy = True

    def end(self) -> None:
        """End a call, with the bookkeeping in order."""
        self.lifecycle.end_call()

    def admit(
        self, rows: Rows, actions: Sequence[np.ndarray], mode: int
    ) -> dict[int, messages.Objects] | None:
        """Raise unless `rows` can step. Return, by worker, the pickles of their actions that are objects."""
        if self.batches:
            self.batches.admit(rows, mode)
        may_be_finished = self._may_be_finished and mode < DEFERRED_AUTORESET
        if (
            self._states != self._all_ready
            or (not self.tickets.all_taken() if rows is None else self.tickets.count_due(rows))
            or (may_be_finished and 1 in self.table[DONE].tobytes())
        ):
            self._check_states(rows, (FINISHED,) if mode >= DEFERRED_AUTORESET else ())
        return self.pack_objects(rows, actions) if self._has_object_actions else None

    def submit(
        self,
        rows: Rows,
        actions: Sequence[np.ndarray],
        objects: dict[int, messages.Objects] | None,
        mode: int,
    ) -> None:
        """Start a step that `admit` has passed. `actions` holds the results of `checks`."""
        for at, key in self._action_keys if actions else ():
            self.table[key][... if rows is None else rows] = actions[at]
        if self.supervisor.restarts.limit:
            self.supervisor.restarts.keep_rows(rows, mode)
        for worker, request in objects.items() if objects else ():
            self.transport.request(worker, request)
        self.tickets.issue(rows)
        self.transport.step(rows, mode)
        self.sends += 1
        if mode != AUTORESET:
            self._may_be_finished = True

    def wait(self, rows: Rows) -> None:
        """Wait for the steps of `rows`, and raise their faults."""
        supervisor, tickets = self.supervisor, self.tickets
        if rows is not None:
            self.lifecycle.wait(lambda: tickets.count_in_flight(rows), rows)
        elif not tickets.all_done():
            self.lifecycle.wait(None, self.all_envs)
        if supervisor.faults or supervisor.warnings.pending:
            self._report(rows, remedies.RESUME)
            self.begin()

    def take(self, least: int, most: int | None, timeout: float | None, among: Rows = None) -> Rows:
        """Begin a call, wait for `least` steps, and return up to `most` envs, the earliest first."""
        require_timeout(timeout)
        supervisor, tickets = self.supervisor, self.tickets
        self.begin()
        if supervisor.loans:
            among = np.setdiff1d(self.listed(among), list(supervisor.loans))
        due = tickets.count_due(among)
        if not tickets.all_done():
            self._await_some(least, due, timeout, among)
        if supervisor.faults or supervisor.warnings.pending:
            self._report(None, remedies.RESUME)
            self.begin()
        if least <= due == self.num_envs <= (most or due) and tickets.all_done():
            return None
        try:
            batches = self.batches
            rows = (
                batches.finished(tickets, least, most, among) if batches else tickets.finished(among)[:most]
            )
        except ValueError:
            self.end()
            raise
        if len(rows) < least:
            self.end()
            raise self._too_few(least, due, len(rows), timeout, among)
        return None if len(rows) == self.num_envs else rows

    def release(self, rows: Rows) -> None:
        """End a call that has copied the results of `rows`."""
        self.tickets.take(rows)
        self.lifecycle.end_call()

    def poll(self) -> None:
        """Take in what has arrived, and raise if a worker has died while the pool was idle."""
        self.begin()
        self.supervisor.pump(0)
        self.lifecycle.wait(lambda: 0)
        self.end()

    def reset(self, rows: Rows, seed: Any = None, options: Any = None) -> list[int | None]:
        """Reset `rows`, after waiting for and discarding their steps in flight. Return their seeds.

        Lists of seeds and options have one entry for each of `owners(rows)`.
        """
        envs, supervisor = self.listed(self.owners(rows)), self.supervisor
        if self.batches and rows is not None:
            self.require(np.setdiff1d(self._whole(rows), rows, assume_unique=True), FINISHED)  # type: ignore[arg-type]
        seeds = seed_list(seed, envs)
        given = dict(zip(envs, zip(seeds, options_list(options, envs), strict=True), strict=True))
        seeds_all = (rows is None or len(rows) == self.num_envs) and None not in seeds
        self.require_unleased(rows)
        self.begin()
        self._discard_steps(rows, "A reset")
        for worker, own in self.transport.by_worker(rows).items():
            owners = self.transport.shares[worker][:1] if self.batches else own
            own_seeds = [given[env][0] for env in owners]
            entropy = (worker, *(seed or 0 for seed in own_seeds)) if seeds_all else None
            supervisor.restarts.keep_seeds(worker, owners, own_seeds, entropy)
            supervisor.context.keep_seeds(owners, own_seeds)
            self.transport.request(
                worker, messages.Reset(own, own_seeds, [given[env][1] for env in owners], entropy)
            )
        self._settle(rows)
        self._state_array[... if rows is None else rows] = READY
        self._state_array[[env for env in supervisor.faults if env in given]] = FAILED
        self.end()
        return seeds

    def waive_first_reset(self) -> None:
        """Let envs step that have never been reset. Whether that is an error is then up to them."""
        if not self.supervisor.loans:
            self._state_array[self._state_array == UNSET] = READY

    def report(self, rows: Rows) -> None:
        """Raise what the last `reset` of `rows` left to raise: an env's error, or a warning."""
        self._report(self._whole(rows), remedies.RESET_AGAIN)

    def request(self, label: str, rows: Rows, make: Callable[[Sequence[int]], Any]) -> list[Any]:
        """Send each worker `make(its envs among rows)`, and return the answer for each env or batch."""
        supervisor, rows = self.supervisor, self.owners(rows)
        with self.lock:
            self.begin(beside_stream=True)
            self._settle(rows)
            supervisor.lost_call = None
            # A fault of a step in flight keeps waiting for recv(), apart from the faults of this call.
            step_faults = supervisor.pop_faults(rows)
            for worker, own in self.transport.by_worker(rows).items():
                self.transport.request(worker, make(own))
            self._settle(rows)
            faults = supervisor.pop_faults(rows)
            supervisor.faults.update(step_faults)
            answers, supervisor.answers = supervisor.answers, {}
            self.end()
            supervisor.warnings.deliver()
            if supervisor.lost_call:
                raise _reports.again(supervisor.lost_call)
            if faults:
                raise remedies.advised(_reports.env_error(faults, self.transport), remedies.STILL_USABLE)
        try:
            return [unpickle(answers[env]) for env in self.listed(rows)]
        except Exception as error:
            text = f"The result of {label} cannot be unpickled here: {error!r}"
            raise EnvError(text, self.listed(rows)) from error

    def lend(self, envs: Sequence[int], holder: object, exclusive: bool) -> list[Loan]:
        """Put envs in the hands of `holder`. For the pool's own calls they then need a reset."""
        rows, loans = np.array(envs, np.intp), self.supervisor.loans
        if self.background or any(loans[env].is_exclusive for env in envs if env in loans):
            self.require(rows, *range(LEASED))
        self.require_usable()
        self._state_array[rows] = UNSET
        self.supervisor.pop_faults(rows)
        for env in envs:
            loan = loans.setdefault(env, Loan())
            loan.holder, loan.is_exclusive = holder, exclusive
        return [loans[env] for env in envs]

    def require_single_envs(self, call: str) -> None:
        """Raise if the envs are batched, so that `call` cannot treat them one by one."""
        if self.layout.is_batched:
            raise PoolStateError(
                f"{call} works on envs one by one, which batched envs cannot do. Use rollout() or "
                "evaluate(), or make the pool from single envs, without batched=True."
            )

    def require_unleased(self, rows: Rows) -> None:
        """Raise if one of `rows` is leased."""
        if self.supervisor.loans:
            self.require(rows, *range(LEASED))

    def outdate(self, rows: Rows) -> None:
        """Have `rows` need a reset, because a remote call is about to move their envs on."""
        envs = np.asarray(self.listed(self._whole(rows)), np.intp)
        self._state_array[envs[self._state_array[envs] == READY]] = CALLED

    def abandon(self, rows: Rows) -> None:
        """Wait for and discard the steps of `rows`, which need a reset from now until `resume`."""
        self.require_unleased(rows)
        self.begin()
        self._discard_steps(rows, "Loading a state")
        self._state_array[... if rows is None else rows] = INTERRUPTED
        self.end()

    def resume(self, rows: Rows, ready: Sequence[bool]) -> None:
        """Note that `rows` have been loaded. Those that were not `ready` when saved need a reset."""
        self._state_array[... if rows is None else rows] = np.where(ready, READY, UNSET)
        if not (self.batches and self.batches.autoreset == NEXT_STEP):
            self._may_be_finished |= bool((self.table[DONE] & ~self.table[IS_INIT]).any())

    def configure(self, **settings: Any) -> None:
        """Change fields of `messages.Settings` in every worker."""
        with self.lock:
            self.begin(beside_stream=True)
            self.supervisor.configure(**settings)
            self.end()

    def close(self, deliver_warnings: bool = True) -> None:
        """End the workers."""
        self.background = None
        self.lifecycle.close(deliver_warnings)

    def _await_some(self, least: int, due: int, timeout: float | None, among: Rows) -> None:
        supervisor, tickets = self.supervisor, self.tickets
        if least == due == self.num_envs and timeout is None:
            self.lifecycle.wait(None, self.all_envs)
            return

        def missing() -> int:
            # Nothing more can arrive if too few are due, but an error that has arrived still comes first.
            if supervisor.faults:
                return tickets.count_in_flight()
            count = self.batches.count_in_flight if self.batches else Tickets.count_in_flight
            return least - due + count(tickets, among) if due >= least else 0

        if missing() <= 0 or timeout is not None:
            supervisor.pump(0)
        self.lifecycle.wait(missing, self.all_envs, math.inf if timeout is None else monotonic() + timeout)

    def _discard_steps(self, rows: Rows, cause: str) -> None:
        self._settle(rows)
        self.tickets.take(rows)
        self.supervisor.loans.end(self.listed(rows))
        if unreported := self.supervisor.pop_faults(rows):
            _log.warning(_reports.env_error(unreported, self.transport, f"{cause} discarded that step."))

    def _whole(self, rows: Rows) -> Rows:
        return self.batches.whole(rows) if self.batches else rows

    def _settle(self, rows: Rows) -> None:
        """Wait until the workers of `rows` have nothing left to do that these envs would wait behind."""
        workers, pending = list(self.transport.by_worker(rows)), self.transport.pending
        if self.supervisor.is_concurrent:
            self.lifecycle.wait(
                lambda: self.tickets.count_in_flight(rows) or any(pending[w] for w in workers)
            )
        else:
            self.lifecycle.wait(lambda: any(map(self.transport.is_busy, workers)))

    def _current_states(self) -> np.ndarray:
        states = self._state_array.copy()
        if self._may_be_finished:
            states[(self.table[DONE] & ~self.table[IS_INIT])[:, 0] & (states == READY)] = FINISHED
        states[self.tickets.due()] = DUE
        if loans := self.supervisor.loans:
            states[list(loans)], states[loans.exclusive()] = UNSET, LEASED
        return states

    def _check_states(self, rows: Rows, also: Sequence[int]) -> None:
        envs = np.arange(self.num_envs) if rows is None else rows
        states = self._current_states()[envs]
        for state in dict.fromkeys(states[states.nonzero()].tolist()):
            if state not in also:
                alike = envs[states == state].tolist()
                raise remedies.advised(PoolStateError(numbered("env", alike), alike), _WHY_NOT[state], ": ")

    def _report(self, rows: Rows, remedy: str = "") -> None:
        """End the call, issue warnings, and raise the faults of `rows`."""
        self.end()
        self.supervisor.warnings.deliver()
        if not self.supervisor.faults:
            return
        self.begin()
        if faults := self.supervisor.pop_faults(rows):
            self._state_array[list(faults)] = FAILED
            lost = [env for env, (_, fault) in faults.items() if not fault.after_step]
            self.tickets.take(np.array(lost, np.intp))
        self.end()
        if faults:
            remedy = remedies.RECV_THEN_RESUME if len(lost) < len(faults) else remedy
            error = _reports.env_error(faults, self.transport)
            raise remedies.advised(error, remedy) if remedy else error

    def _too_few(self, least: int, due: int, arrived: int, timeout: float | None, among: Rows) -> Exception:
        if due < least:
            self._check_states(None, (DUE, FINISHED, UNSET, FAILED, CALLED, LEASED))
            return PoolStateError(
                f"recv() would wait for ever: it needs {least} results, and {due} steps are in flight. "
                "Call send() first, or lower min_get."
            )
        late = np.intersect1d(self.tickets.in_flight(), self.listed(among)).tolist()
        error = PoolTimeoutError(
            f"{arrived} of the {least} results asked for arrived within {timeout:g} s. Still "
            f"stepping: {numbered('env', late)}.",
            late,
        )
        return remedies.advised(error, remedies.RECV_AGAIN, " ")

    def pack_objects(self, rows: Rows, actions: Sequence[np.ndarray]) -> dict[int, messages.Objects]:
        """Return, by worker, the pickles of the actions that are objects. This needs no lock."""
        requests: dict[int, messages.Objects] = {}
        for field, values in zip(self.layout.actions, actions, strict=True):
            for env, value in () if field.shared else zip(self.listed(rows), values, strict=True):
                write = (field.key, env, packed(f"The action of env {env}", value))
                requests.setdefault(self.supervisor.worker_of[env], messages.Objects([])).writes.append(write)
        return requests
