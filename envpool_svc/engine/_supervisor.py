"""Supervises the workers: sorts what comes back from them, and decides what to do about a fault."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from envpool_svc.common import numbered, plain, unpickle
from envpool_svc.common.remedies import NEW_POOL, RESTARTED, WAS_INTERRUPTED, advised
from envpool_svc.engine._reports import Fault, Reports, again, require_agreement
from envpool_svc.engine._restarts import Restarts
from envpool_svc.engine._seeds import Seeds
from envpool_svc.engine._states import EnvStates, Loans
from envpool_svc.engine.config import Options
from envpool_svc.engine.relays import WarningLog, deliver_record
from envpool_svc.engine.transports import Death, Transport
from envpool_svc.errors import EnvPoolError, LimitError, PoolStateError, Problem, SpecError
from envpool_svc.protocol import METERS, Layout, Rows, Table, final, messages, name
from envpool_svc.protocol.messages import Attach, Build, Raised, Refused, Reset, Revive, Settings
from envpool_svc.specs import Composite
from envpool_svc.specs.internal import Description

if TYPE_CHECKING:
    from envpool_svc.engine._crashes import Crashes

_log = logging.getLogger("envpool_svc")

_MAX_INFO_KEYS = 1024
_SET_UP = (Build, Attach, Settings, Revive)
_ANSWERS = (
    type(None),
    Raised,
    Refused,
    messages.Answer,
    messages.Collected,
    messages.Stepped,
    messages.Rebuilt,
)
_FACTORY_RUNS_AGAIN = (
    "The factory runs again for each lost env, so a file that it opens for writing, as SB3's Monitor does, "
    "starts afresh."
)


class Supervisor:
    """Sets workers up, replaces them, and sorts their events into the tickets and the attributes below.

    Attributes:
        faults: the envs that failed and were not restarted, each with its fault.
        answers: the pickled results of a call, by env.
        collected: the parts of a rollout, by worker.
        loans: the envs that are lent. What comes back for their tickets goes there instead.
        deaths: the workers that ended and were not restarted.
        lost_call: the error for a call that ended its worker, which was then restarted.
        on_span: called with each Span, while the workers' settings ask for them.
        layout: set, and `table` filled, once the first start has got that far.
        fatal: a fault other than a death, which the pool cannot get past.
    """

    def __init__(self, transport: Transport, options: Options, crashes: Crashes | None) -> None:
        self._is_concurrent = options.concurrent
        self.transport, self.tickets, self.shares = transport, transport.tickets, transport.shares
        self._is_batched = options.batched
        self.faults: dict[int, Fault] = {}
        self.answers: dict[int, bytes] = {}
        self.collected: dict[int, messages.Collected] = {}
        self.table, self.loans = Table(), Loans()
        self.states = EnvStates(self.shares[-1].stop, self.tickets, self.table, self.loans)
        self.deaths: dict[int, Death] = {}
        self.fatal: EnvPoolError | None = None
        self.lost_call: EnvPoolError | None = None
        self.settings = Settings()
        self.descriptions: dict[int, Description] = {}
        self.info_keys: set[str] = set()
        self.on_span: Callable[[int, messages.Span], None] = lambda worker, span: None
        self.warnings = WarningLog()
        self.seeds = Seeds(self.table)
        self.restarts = Restarts(options.max_restarts, self.shares, self.table, self.seeds)
        self.reports = Reports(transport, self.seeds)
        self.layout: Layout | None = None

        self._info, self._crashes = options.info, crashes
        self._unpickled: dict[bytes, Description] = {}
        self._reviving: set[int] = set()
        self._unsettled: set[int] = set()  # Workers whose answers are to commands from before an interrupt.
        self._replaced: set[int] = set()  # Workers whose remaining events are from their predecessor.

    def launch(self, worker: int, entropy: tuple[int, ...] | None = None, pause: float = 0.0) -> None:
        """Start a worker after `pause` seconds, and have it build its envs."""
        self.transport.launch(worker, pause)
        records = self._crashes.records.address if self._crashes else None
        self.transport.request(worker, Build(self.shares[worker], entropy, records))

    def lay_out(self, description: Description) -> Layout:
        """Return the pool's layout for envs of this description."""
        info = Composite({**description.info, **self._info})
        return Layout(description, info, self.shares[-1].stop, restarts=self.restarts.limit > 0)

    def attach(self, layout: Layout, check_bounds: bool) -> None:
        """Allocate the table, and have every worker map it."""
        self.table.update(self.transport.allocate(layout))
        self.layout = layout
        self._attach = Attach(messages.pack(layout), check_bounds)
        self._object_keys = layout.object_keys
        self.restarts.attach(layout)
        for worker in range(len(self.shares)):
            self.transport.request(worker, self._attach)

    def configure(self, **changes: Any) -> None:
        """Change the settings of every worker, present and future."""
        self.settings = self.settings._replace(**changes)
        for worker in range(len(self.shares)):
            self.transport.request(worker, self.settings)

    def pump(self, timeout: float, max_in_flight: int = -1) -> None:
        """Take in what has arrived, after waiting as `Transport.receive` does."""
        replaced = self._replaced
        for worker, event in self.transport.receive(timeout, max_in_flight):
            if worker not in replaced and not (worker in self._unsettled and type(event) in _ANSWERS):
                self._on_event(worker, event)
        replaced.clear()

    def pop_faults(self, rows: Rows) -> dict[int, Fault]:
        """Return the faults of `rows`, and forget them."""
        wanted = self.faults if rows is None or not self.faults else set(rows.tolist())
        return {env: self.faults.pop(env) for env in list(self.faults) if env in wanted}

    def start_over(self) -> None:
        """Get in step with the workers again, after an interrupt may have lost or split any message."""
        self.transport.forget()
        self.tickets.cancel()
        self.faults.clear()
        self.collected.clear()
        for env, loan in self.loans.items():
            loan.holder, loan.lost = None, PoolStateError(f"env {env}: {WAS_INTERRUPTED}", [env])
        self._unsettled.update(range(len(self.shares)))
        for pending in self.transport.pending:
            # A worker goes on with an interrupted `set_attr`, but its answers will be ignored.
            for request in pending:
                self.restarts.keep_call(request)
            pending.clear()
        self.settings = self.settings._replace(serial=self.settings.serial + 1, collect=None)
        half_started = set(self._reviving)
        for worker in self._unsettled - half_started:
            self.transport.request(worker, self.settings)
        self._replaced.update(half_started)
        self.pump(0)
        for worker in half_started:
            self._replace(worker)
        self._replaced.clear()

    def close(self) -> None:
        """End the workers, and log what went wrong as their envs closed."""
        events = self.transport.close()
        if self._crashes:
            self._crashes.close()
        faults: dict[int, Fault] = {}
        deaths: dict[int, Death] = {}
        for worker, event in events:
            if isinstance(event, Raised) and event.doing == "close":
                faults[event.env] = self.reports.fault_in_context(event, faults)
            elif isinstance(event, Death) and worker not in self.deaths:
                if event.timed_out or (event.phase == "close" and event.status != 0):
                    deaths[worker] = self.reports.death_in_context(event)
            elif isinstance(event, messages.Warned | messages.Logged):
                self._on_event(worker, event)
        if faults:
            _log.warning(self.reports.env_error(faults))
        if deaths:
            _log.warning(self.reports.death_error(deaths))
        # The segment is unmapped with its last view. Stats still need the meters.
        meters = {key: column.copy() for key, column in self.table.items() if key == METERS}
        self.table.clear()
        self.table.update(meters)

    def _on_event(self, worker: int, event: Any) -> None:
        match event:
            case messages.Stepped():
                self.tickets.finish(event.envs or self.shares[worker], event.when)
            case messages.Objects():
                self._on_objects(worker, event)
            case None:
                if type(self.transport.pending[worker].popleft()) is Revive:
                    self._reviving.discard(worker)
                    self.restarts.attempts[worker] = 0
            # A concurrent or lent env can fail at any time, so a failure soon after a rebuild does not show
            # that the rebuild caused it. A batch has no neighbours.
            case messages.Rebuilt() if not (self._is_concurrent or self.loans or self._is_batched):
                self.restarts.note_rebuild(worker, *event)
            case messages.Answer(in_step=True):
                self.loans[event.env].answer = event.value
            case messages.Answer():
                self.answers[event.env] = event.value
                # At once, since the worker may die while others are still busy with the call.
                self.restarts.keep_call(self.transport.pending[worker][0], [event.env])
            case messages.Collected():
                self.collected[worker] = event
            case messages.Settled() if event.serial == self.settings.serial:
                self._unsettled.discard(worker)
            case messages.Span():
                self.on_span(worker, event)
            case messages.Warned():
                self.warnings.add(worker, event)
            case messages.Logged():
                deliver_record(worker, event)
            case messages.Described():
                self._on_description(worker, *event)
            case messages.InfoKeys() if len(self.info_keys) < _MAX_INFO_KEYS:
                self.info_keys.update(event.names)
            case messages.Moved():
                self.states.outdate(self._unit(worker, event.env))
            case messages.Learned():
                self.restarts.learned[event.env] = event.wrappers
            case Raised() | Refused():
                self._on_fault(worker, event)
            case Death():
                self._on_death(worker, event)

    def _unit(self, worker: int, env: int) -> range:
        return self.shares[worker] if self._is_batched else range(env, env + 1)

    def _on_death(self, worker: int, death: Death) -> None:
        if self._is_batched:
            death = death._replace(env=None)  # No one env of a batch was at work.
        death, pending = self.reports.death_in_context(death), self.transport.pending[worker]
        if self._crashes:
            death = self._crashes.of_death(death, self.layout)
        is_rebuilding = pending and _is_rebuild(pending[0]) and death.phase not in ("step", "idle")
        if is_rebuilding or self.restarts.is_harmed_by_rebuild(worker, death.env, death.phase, death.cause):
            self._replace_after_rebuild(worker, self.reports.death_error({worker: death}))
            return
        if self.layout is None or not self.restarts.spend(worker):
            self.deaths[worker] = death
            return
        self._reviving.add(worker)
        self.loans.blame(death.env)
        cause = self.reports.death_error({worker: death})
        if death.phase == "call" and (call := next(filter(_is_call, pending), None)):
            # Repeating it would most likely end the replacement too.
            pending.remove(call)
            self.lost_call = advised(self.reports.death_error({worker: death}), RESTARTED)
        self._log_restart(worker, cause)
        self._replace(worker, cause)

    def _on_fault(self, worker: int, fault: Fault) -> None:
        if isinstance(fault, Raised) and fault.doing == "close":
            # An env that is being replaced often cannot close either.
            _log.warning(self.reports.env_error({fault.env: fault}))
            return
        if not self._is_batched:
            fault = self.reports.fault_in_context(fault, self.faults)
        if self._crashes:
            fault = self._crashes.of_fault(fault, self.layout)
        env, request = fault.env, None if fault.in_step else self.transport.pending[worker][0]
        envs = [env] if _is_call(request) else list(self._unit(worker, env))
        faults = dict.fromkeys(envs, fault)
        if isinstance(fault, Raised) and (
            _is_rebuild(request) or self.restarts.is_harmed_by_rebuild(worker, env, fault.doing, fault.origin)
        ):
            self._replace_after_rebuild(worker, self.reports.env_error(faults))
            return
        loan = self.loans.get(env) if fault.in_step else None
        has_started, is_call = self.layout is not None, loan.is_calling if loan else _is_call(request)
        restarts = has_started and isinstance(fault, Raised) and not is_call and self.restarts.spend(worker)
        if restarts and isinstance(fault, Raised):
            self._log_restart(worker, cause := self.reports.env_error(faults))
            self.loans.lose([env], cause)
            self.loans.blame(env)
            self.restarts.origins[env] = fault.origin
        if has_started and isinstance(request, _SET_UP):
            if restarts:
                self._replace(worker, cause)
            else:
                error = self.reports.env_error(faults, "The env could not be rebuilt.")
                self.fatal = self.fatal or advised(error, NEW_POOL, " ")
        elif not restarts:
            if loan:
                loan.error = self.reports.env_error(faults)
            else:
                self.faults.update(faults)
            self.tickets.finish(envs if fault.in_step else [], perf_counter())
        elif isinstance(request, Reset):
            self._revive(worker, envs, [], rebuild=True)
            at, repeated = (0, request.envs) if self._is_batched else (request.envs.index(env), [env])
            if request.seeds[at] is not None:
                self.seeds.set_origin(env, request.seeds[at], 0)
            self.transport.request(worker, Reset(repeated, [request.seeds[at]], [request.options[at]], None))
        else:
            self._revive(worker, envs, envs, rebuild=True, is_torn=not fault.after_step)

    def _replace_after_rebuild(self, worker: int, cause: EnvPoolError) -> None:
        """Finish a restart with a new process, since rebuilding an env in the old one did not do."""
        _log.warning(
            f"Worker {worker} is replaced as part of restart {self.restarts.counts[worker]}, because "
            f"rebuilding one env in its process failed or harmed another: {cause}"
        )
        self._replace(worker, cause)

    def _replace(self, worker: int, cause: EnvPoolError | None = None) -> None:
        """Start a new worker, and give it the old one's unfinished work. Its steps come back as lost."""
        self._reviving.add(worker)
        self._replaced.add(worker)
        self.restarts.note_new_process(worker)
        share, pending = self.shares[worker], self.transport.pending[worker]
        if cause:
            self.loans.lose(share, cause)
        if cause and self.restarts.attempts[worker]:
            # The last replacement failed to start. Leases get that error, since the next may fail too.
            for env in self.loans.keys() & share:
                if self.loans[env].is_exclusive and self.tickets.is_busy(range(env, env + 1)):
                    self.loans[env].error = again(cause)
                    self.tickets.finish([env], perf_counter())
        # These belong to a step that is now lost, and must not be taken for those of the next.
        dropped = (*_SET_UP, messages.Actions, messages.Instead)
        unfinished = [request for request in pending if not isinstance(request, dropped)]
        pending.clear()
        self._unsettled.discard(worker)
        pause = self.restarts.next_pause(worker) if cause else 0.0
        self.launch(worker, self.seeds.entropy_for_restart(worker), pause)
        self.transport.request(worker, self._attach)
        self.transport.request(worker, self.settings)
        stepping = [env for env in self.tickets.in_flight().tolist() if env in share]
        self._revive(worker, share, stepping, rebuild=False)
        for request in unfinished:
            self.transport.request(worker, request)

    def _revive(
        self, worker: int, envs: Sequence[int], stepping: list[int], *, rebuild: bool, is_torn: bool = True
    ) -> None:
        """Make `envs` usable again. Those `stepping` keep their tickets, and are sent their steps again.

        Such a step comes back as lost if it `is_torn`. Otherwise it lacks only its automatic reset.
        """
        owners = envs[:1] if self._is_batched else envs
        revive = self.restarts.revival(envs, owners, stepping if is_torn else [], self.loans, rebuild=rebuild)
        self.transport.request(worker, revive)
        rows = np.array(stepping, np.intp)
        self.tickets.reopen(rows)  # In a rollout, a neighbour's earlier fault may have finished them.
        for mode in set(self.restarts.modes[rows].tolist()):
            self.transport.step(rows[self.restarts.modes[rows] == mode], mode)

    def _log_restart(self, worker: int, cause: EnvPoolError) -> None:
        count = self.restarts.counts[worker]
        limit = f" of {self.restarts.limit}" if self.restarts.limit < sys.maxsize else ""
        text = f"Restart {count}{limit} for worker {worker}: {cause}\n{_FACTORY_RUNS_AGAIN}"
        if calls := self.restarts.unrepeated_calls(cause.env_indices):
            text += f" These calls were not repeated for the new envs: {plain(', '.join(calls))}."
        _log.warning("%s", text)

    def _on_description(self, worker: int, env: int, data: bytes) -> None:
        try:
            if data not in self._unpickled:
                self._unpickled[data] = unpickle(data)
                if self.layout is None and env == self.shares[worker].start:
                    # A pool that is past a limit is refused before its other envs have been built.
                    self.lay_out(self._unpickled[data])
            if self.layout is not None:
                require_agreement(self.layout.description, {env: self._unpickled[data]}, "the schema")
            self.descriptions[env] = self._unpickled[data]
        except (SpecError, LimitError) as error:
            self.fatal = self.fatal or error.with_traceback(None)
        except Exception as error:
            text = f"The spaces of {numbered('env', [env])} cannot be unpickled in the parent: {error!r}"
            self.fatal = self.fatal or SpecError(plain(text), env_indices=[env])

    def _on_objects(self, worker: int, objects: messages.Objects) -> None:
        table = self.table
        for key, env, data in objects.writes:
            if key is None:
                for key in self._object_keys:
                    table[final(key)][env] = table[key][env]
                continue
            try:
                table[key][env] = unpickle(data) if data else None
            except Exception as error:
                problem = Problem(name(key), "a value that unpickles in the parent", repr(error), "step")
                is_stepping = self.tickets.is_busy(range(env, env + 1))
                if env not in self.faults and worker not in self._unsettled:
                    self._on_fault(worker, Refused(env, [problem], "", is_stepping))


def _is_call(request: object) -> bool:
    return isinstance(request, messages.Call)


def _is_rebuild(request: object) -> bool:
    return isinstance(request, Revive) and request.rebuild
