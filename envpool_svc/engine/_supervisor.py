"""Supervises the workers: what each still owes, what has come back, and what to do about a fault."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from envpool_svc.common import numbered, plain, unpickle
from envpool_svc.common.remedies import NEW_POOL, RESTARTED, advised
from envpool_svc.engine import _reports
from envpool_svc.engine._agreement import require_agreement
from envpool_svc.engine._reports import Fault
from envpool_svc.engine._restarts import Restarts
from envpool_svc.errors import EnvPoolError, Problem, SpecError
from envpool_svc.exchange import METERS, WHOLE_INFO, Layout, Table, final, name, wire
from envpool_svc.exchange import messages as _messages
from envpool_svc.exchange.messages import Attach, Build, Raised, Refused, Reset, Revive, Settings
from envpool_svc.relays import WarningLog
from envpool_svc.specs.internal import Description
from envpool_svc.transports import Death, Event, Transport
from envpool_svc.transports.local import _causes

_log = logging.getLogger("envpool_svc")

_MOST_INFO_KEYS = 1024
_SET_UP = (Build, Attach, Settings, Revive)


class _Command(NamedTuple):
    """A step of `envs` in `mode`, or else a `message`."""

    envs: Sequence[int] = ()
    mode: int = 0
    message: Any = None


class Supervisor:
    """Sends commands, and sorts what comes back into the attributes below.

    Attributes:
        owed: for each worker, the commands that it has not finished, oldest first.
        ready: the envs whose steps have finished, in order of arrival.
        faults: the envs that failed and were not restarted, each with its worker and report.
        answers: the pickled results of a call, by env.
        deaths: the workers that ended and were not restarted.
        lost_call: the error for a call that ended its worker, which was then restarted.
        on_span: called with each Span, while the workers' settings ask for them.
        layout: set once the first start has got as far as the columns.
        fatal: a fault other than a death, which the pool cannot get past.
    """

    def __init__(self, transport: Transport, max_restarts: int) -> None:
        self.transport = transport
        self.shares = shares = transport.shares
        self.worker_of = [worker for worker, share in enumerate(shares) for _ in share]
        self.owed: list[deque[_Command]] = [deque() for _ in shares]
        self.ready: list[int] = []
        self.faults: dict[int, tuple[int, Fault]] = {}
        self.answers: dict[int, bytes] = {}
        self.deaths: dict[int, Death] = {}
        self.fatal: EnvPoolError | None = None
        self.lost_call: EnvPoolError | None = None
        self.descriptions: dict[int, Description] = {}
        self.info_keys: set[str] = set()
        self.on_span: Callable[[int, _messages.Span], None] = lambda worker, span: None
        self.warnings = WarningLog()
        self.restarts = Restarts(max_restarts, len(shares))
        self.layout: Layout | None = None

        self._columns = Table()
        self._largest_share = max(map(len, shares))
        self._unpickled: dict[bytes, Description] = {}
        self._settings = Settings()
        self._whole_steps = {
            mode: [(owed, _Command(share, mode)) for owed, share in zip(self.owed, shares, strict=True)]
            for mode in wire.MODES
        }
        self._is_together = False  # Whether nothing has happened since all were sent a step together.
        self._reviving: set[int] = set()
        self._unsettled: set[int] = set()  # Workers whose answers are to commands from before an interrupt.
        self._replaced: set[int] = set()  # Workers whose remaining events are from their predecessor.
        self._handlers: dict[type, Callable[[int, Any], None]] = {
            Death: self._on_death,
            Raised: self._on_fault,
            Refused: self._on_fault,
            _messages.Answer: lambda _, answer: self.answers.update([answer]),
            _messages.Described: self._on_description,
            _messages.InfoKeys: self._on_info_keys,
            _messages.Objects: self._on_objects,
            _messages.Settled: self._on_settled,
            _messages.Span: lambda worker, span: self.on_span(worker, span),
            _messages.Warned: self.warnings.add,
        }

    def launch(self, worker: int, entropy: tuple[int, ...] | None = None) -> None:
        """Start a worker, and have it build its envs."""
        self.transport.launch(worker)
        self.submit(worker, Build(self.shares[worker], entropy))

    def attach(self, layout: Layout, check_bounds: bool) -> Table:
        """Allocate the columns, and have every worker map them."""
        self._columns = self.transport.allocate(layout)
        self.layout = layout
        self._attach = Attach(_messages.pack(layout), check_bounds)
        self._objects = [f.key for f in layout.states if not f.shared] + [WHOLE_INFO]
        self.restarts.attach(layout, self._columns)
        for worker in range(len(self.shares)):
            self.submit(worker, self._attach)
        return self._columns

    def configure(self, **changes: Any) -> None:
        """Change the settings of every worker, present and future."""
        self._settings = self._settings._replace(**changes)
        for worker in range(len(self.shares)):
            self.submit(worker, self._settings)

    def submit(self, worker: int, message: Any) -> None:
        """Send a worker a command."""
        self._issue(worker, _Command(message=message))

    def step(self, envs: Sequence[int] | None, mode: int) -> None:
        """Have `envs`, or all, take a step."""
        whole = self._whole_steps[mode]
        if envs is None and not any(self.owed):
            self.transport.step_idle(None, mode, self.owed)
            for owed, command in whole:
                owed.append(command)
            self._is_together = True
            return
        self._is_together = False
        idle = []
        for worker, own in self.by_worker(range(len(self.worker_of)) if envs is None else envs).items():
            owed, command = whole[worker]
            if owed or len(own) < len(command.envs):
                self._issue(worker, _Command(own, mode))
            else:
                owed.append(command)
                idle.append(worker)
        self.transport.step_idle(idle, mode, self.owed)

    def await_all(self) -> bool:
        """Wait a moment for a step of all envs. If all finish with nothing to say, skip `ready`."""
        if not (self._is_together and not self.warnings.pending and self.transport.await_all()):
            return False
        self._is_together = False
        for owed in self.owed:
            owed.clear()
        return True

    def by_worker(self, envs: Sequence[int]) -> dict[int, list[int]]:
        """Return `envs` grouped by their worker, and in order, which keeps runs repeatable."""
        groups: dict[int, list[int]] = {}
        for env in sorted(envs):
            groups.setdefault(self.worker_of[env], []).append(env)
        return groups

    def pump(self, timeout: float, enough: int = 0) -> None:
        """Take in what has arrived, waiting at most `timeout` seconds for a report or `enough` ready envs."""
        replaced, unsettled = self._replaced, self._unsettled
        self._is_together = False
        wanted = len(self.shares)
        if enough < len(self.worker_of):
            wanted = max(math.ceil((enough - len(self.ready)) / self._largest_share), 1)
        for worker, message in self.transport.receive(timeout, self.owed, wanted):
            if replaced and worker in replaced:
                continue
            if message is not None:
                self._handlers[type(message)](worker, message)
            elif worker not in unsettled:
                command = self.owed[worker].popleft()
                self.ready += command.envs
                if command.message and type(command.message) is Revive:
                    self._reviving.discard(worker)
        replaced.clear()

    def start_over(self) -> None:
        """Get in step with the workers again, after an interrupt may have lost or split any message."""
        self.transport.forget()
        self.ready.clear()
        self.faults.clear()
        self._unsettled.update(range(len(self.shares)))
        for owed in self.owed:
            owed.clear()
        self._settings = self._settings._replace(serial=self._settings.serial + 1)
        half_started = set(self._reviving)
        for worker in self._unsettled - half_started:
            self.submit(worker, self._settings)
        self._replaced.update(half_started)
        self.pump(0)
        for worker in half_started:
            self._replace(worker)
        self._replaced.clear()

    def close(self) -> None:
        """End the workers, and log what went wrong as their envs closed."""
        events: list[Event] = self.transport.close()
        faults = {m.env: (w, m) for w, m in events if isinstance(m, Raised) and m.doing == "close"}
        if faults:
            _log.warning(_reports.env_error(faults, self.transport))
        deaths = {w: m for w, m in events if isinstance(m, Death) and w not in self.deaths}
        deaths = {w: m for w, m in deaths.items() if m.timed_out or m.phase == "close"}
        if deaths := {w: m for w, m in deaths.items() if m.cause != _causes.CLEAN_EXIT}:
            _log.warning(_reports.death_error(deaths, self.transport))
        for worker, message in events:
            if isinstance(message, _messages.Warned):
                self.warnings.add(worker, message)
        # The segment is unmapped with its last view. Stats still need the meters.
        meters = {key: column.copy() for key, column in self._columns.items() if key == METERS}
        self._columns.clear()
        self._columns.update(meters)

    def _issue(self, worker: int, command: _Command) -> None:
        self._is_together = False
        self.owed[worker].append(command)
        if command.message is None:
            self.transport.step(worker, command.mode, command.envs)
        else:
            self.transport.send(worker, command.message)

    def _on_death(self, worker: int, death: Death) -> None:
        if self.layout is None or not self.restarts.spend(worker):
            self.deaths[worker] = death
            return
        self._reviving.add(worker)
        if death.phase == "call" and self.owed[worker]:
            # Repeating it would most likely end the replacement too.
            self.owed[worker].popleft()
            self.lost_call = advised(_reports.death_error({worker: death}, self.transport), RESTARTED)
        self._log_restart(worker, str(_reports.death_error({worker: death}, self.transport)))
        self._replace(worker)

    def _on_fault(self, worker: int, fault: Fault) -> None:
        if worker in self._unsettled:
            return
        env, owed = fault.env, self.owed[worker]
        if isinstance(fault, Raised) and fault.doing == "close":
            # An env that is being replaced often cannot close either.
            _log.warning(_reports.env_error({env: (worker, fault)}, self.transport))
            return
        message = owed[0].message
        is_setting_up = self.layout is not None and isinstance(message, _SET_UP)
        is_call = isinstance(message, _messages.Call | _messages.Infos)
        may_restart = self.layout is not None and isinstance(fault, Raised) and not is_call
        restarts = may_restart and self.restarts.spend(worker)
        if restarts:
            self._log_restart(worker, str(_reports.env_error({env: (worker, fault)}, self.transport)))
        if is_setting_up:
            if restarts:
                self._replace(worker)
            else:
                error = _reports.env_error(
                    {env: (worker, fault)}, self.transport, "The env could not be rebuilt."
                )
                self.fatal = self.fatal or advised(error, NEW_POOL, " ")
            return

        step = next((command for command in owed if env in command.envs), None)
        if step and not is_call:
            owed[owed.index(step)] = step._replace(envs=[other for other in step.envs if other != env])
        if not restarts:
            self.faults[env] = (worker, fault)
            return
        self.submit(worker, self.restarts.revival([env], [env] if step else [], rebuild=True))
        if step:
            self._issue(worker, step._replace(envs=[env]))
        elif isinstance(message, Reset):
            at = message.envs.index(env)
            self.submit(worker, Reset([env], [message.seeds[at]], [message.options[at]], None))

    def _replace(self, worker: int) -> None:
        """Start a new worker, and give it the old one's unfinished commands. Steps come back as lost."""
        self._reviving.add(worker)
        self._replaced.add(worker)
        unfinished = [command for command in self.owed[worker] if not isinstance(command.message, _SET_UP)]
        self.owed[worker].clear()
        self._unsettled.discard(worker)
        self.launch(worker, self.restarts.next_entropy(worker))
        self.submit(worker, self._attach)
        self.submit(worker, self._settings)
        stepping = [env for command in unfinished for env in command.envs]
        self.submit(worker, self.restarts.revival(self.shares[worker], stepping, rebuild=False))
        for command in unfinished:
            if command.message or command.envs:
                self._issue(worker, command)

    def _log_restart(self, worker: int, cause: str) -> None:
        count = self.restarts.counts[worker]
        _log.warning("Restart %d of %d for worker %d: %s", count, self.restarts.most, worker, cause)

    def _on_description(self, worker: int, described: _messages.Described) -> None:
        env, data = described
        try:
            if data not in self._unpickled:
                self._unpickled[data] = unpickle(data)
            if self.layout is not None:
                require_agreement(self.layout.description, {env: self._unpickled[data]}, "the schema")
            self.descriptions[env] = self._unpickled[data]
        except SpecError as error:
            self.fatal = self.fatal or error.with_traceback(None)
        except Exception as error:
            text = f"The spaces of {numbered('env', [env])} cannot be unpickled in the parent: {error!r}"
            self.fatal = self.fatal or SpecError(plain(text), env_indices=[env])

    def _on_info_keys(self, worker: int, seen: _messages.InfoKeys) -> None:
        if len(self.info_keys) < _MOST_INFO_KEYS:
            self.info_keys.update(seen.names)

    def _on_objects(self, worker: int, objects: _messages.Objects) -> None:
        columns = self._columns
        for key, env, data in objects.writes:
            if key is None:
                for key in self._objects:
                    columns[final(key)][env] = columns[key][env]
                continue
            try:
                columns[key][env] = unpickle(data) if data else None
            except Exception as error:
                problem = Problem(name(key), "a value that unpickles in the parent", repr(error), "step")
                self._on_fault(worker, Refused(env, [problem], ""))

    def _on_settled(self, worker: int, settled: _messages.Settled) -> None:
        if settled.serial == self._settings.serial:
            self._unsettled.discard(worker)
