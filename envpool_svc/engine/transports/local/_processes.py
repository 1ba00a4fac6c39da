"""The worker processes on this machine: their launches, their deaths and timeouts, and their end."""

from __future__ import annotations

import io
import itertools
import logging
import math
import os
import pickle
import signal
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any

from envpool_svc.common import numbered
from envpool_svc.engine.config import Options
from envpool_svc.engine.relays import OutputRelay, Printer
from envpool_svc.engine.transports._base import Death, Event
from envpool_svc.engine.transports.local import _tree
from envpool_svc.engine.transports.local._inbox import Inbox
from envpool_svc.engine.transports.local._tree import CommandPipe
from envpool_svc.process.launch import Inherited
from envpool_svc.process.watchdog import (
    CLOSING_PHASES,
    CloseWatch,
    JobClock,
    Watchdog,
    is_running,
    kill_families,
)
from envpool_svc.protocol import segment, wire
from envpool_svc.protocol.messages import Close, Exited, Logged, Started, Stuck

_log = logging.getLogger("envpool_svc")

_MAX_UNANSWERED_LAUNCHES = 16  # Few enough that the control socket never fills.
_MAX_STACKS = 3
_EXIT_REPORT_SECONDS = 0.5
_KILL_REPORT_SECONDS = 5.0
_CRASH = "Native code crashed. To debug it in this process, pass num_workers=0."
_ADVICE = {
    "SIGKILL": "The kernel's out-of-memory killer is a likely cause: look in `dmesg`, and at memory limits.",
    "SIGSEGV": _CRASH,
    "SIGABRT": _CRASH,
    "SIGBUS": _CRASH,
    "SIGFPE": _CRASH,
    "SIGILL": _CRASH,
}


class _Launch:
    """One launch of a worker."""

    def __init__(self, worker: int, sender: int, outbox: CommandPipe) -> None:
        self.worker = worker
        self.sender = sender
        self.launched = 0.0
        self.pid: int | None = None
        self.outbox = outbox
        self.printer = Printer()
        self.is_built = False
        self.kill_cause: Death | None = None  # Why it was killed, until its exit is reported.
        self.gone_at = math.inf
        self.death: Death | None = None


class Processes:
    """Follows each launch until its death has been reported.

    Attributes:
        current: each worker's latest launch.
        alive: the launches that have not ended, by the id that they sign their packets with.
        events: what has yet to be handed to the supervisor.
        backlogged: the outboxes that wait for room in their pipes.
    """

    def __init__(
        self,
        shares: Sequence[range],
        options: Options,
        inherited: Inherited,
        inbox: Inbox,
        stacks: io.FileIO,
        relay: OutputRelay | None,
        first_worker: int,
    ) -> None:
        self.backlogged: dict[CommandPipe, int] = {}
        self.current = [
            _Launch(worker, 0, CommandPipe(inbox, self.backlogged)) for worker in range(len(shares))
        ]
        self.alive: dict[int, _Launch] = {}
        self.events: list[Event] = []
        self._shares, self._first_worker, self._options = shares, first_worker, options
        self._inherited, self._inbox, self._stacks, self._relay = inherited, inbox, stacks, relay
        self._keeps_readers = needs_readers()
        self._variables = _tree.environment(options.threads_per_worker)
        self._directory = os.getcwd()
        self.statuses = segment.map_statuses(inherited.segment, len(shares))
        self._watchdog = Watchdog[int](options.start_timeout, options.step_timeout)
        self._tree: _tree.Tree | None = None
        self._clock = JobClock()
        self._is_closing = False
        self._senders = itertools.count(1)
        self._unlaunched: deque[_Launch] = deque()

    def launch(self, worker: int) -> None:
        """Start a worker, in place of any earlier one."""
        self._release(self.current[worker])
        process = _Launch(worker, next(self._senders), CommandPipe(self._inbox, self.backlogged))
        process.launched = self._clock.now()
        self.current[worker] = process
        self.alive[process.sender] = process
        self._unlaunched.append(process)
        self.statuses[worker][segment.PHASE] = segment.IDLE
        if self._tree is None:
            self._tree = _tree.Tree(
                self._options.start_method,
                self._inherited,
                next(self._senders),
                self._variables,
                self._directory,
                self._relay,
                self._options.close_limits,
            )
            self._clock.keeper_seconds = self._tree.seconds
        self._ask_for_launches()

    def on_packet(self, sender: int, kind: int, payload: bytes) -> None:
        """Act on a packet from a worker or the fork server, or pass it on as an event."""
        process = self.alive.get(sender)
        if kind == wire.MESSAGE:
            self._on_message(sender, process, pickle.loads(payload))
        elif process and kind == wire.STEPPED:
            self.events.append((process.worker, wire.read_stepped(payload)))
        elif process:
            if self._relay and not process.is_built:
                self._relay.stop_merging(process.printer)
            process.is_built = True
            self.events.append((process.worker, None))

    def _on_message(self, sender: int, process: _Launch | None, message: Any) -> None:
        tree = self._tree
        if tree and sender == tree.sender:
            if isinstance(message, Started):
                tree.is_up, tree.server_pid = tree.server_pid is not None, message.pid
                self._ask_for_launches()
            else:
                # A warning at import counts for every worker, but a log record is shown only once.
                events = [(process.worker, message) for process in self.alive.values()]
                self.events += events[:1] if isinstance(message, Logged) else events
        elif process is None:
            pass
        elif isinstance(message, Started):
            process.pid = message.pid
            self._ask_for_launches()
        elif isinstance(message, Stuck):
            self._kill(process, _describe_timeout(message.setting, message.stack, message.phase, message.env))
        elif isinstance(message, Exited):
            if process.pid and not self._is_closing:
                _tree.kill_group(process.pid)  # The fork server does this only after an exit that failed.
            self._report_death(
                process, process.kill_cause or _describe_exit(message.status, *self._doing(process))
            )
        else:
            self.events.append((process.worker, message))

    def supervise(self, is_busy: Callable[[int], bool]) -> None:
        """Find timeouts among the busy workers, and deaths that nobody has reported."""
        now = self._clock.now()
        if self._tree and (status := self._tree.status()) is not None:
            self._lose_tree(lambda *doing: _describe_server_exit(status, *doing))
        watched = [
            p for p in self.alive.values() if not (self._is_closing or p.kill_cause) and is_busy(p.worker)
        ]
        calls = self._watchdog.check(now, {p.worker: self.statuses[p.worker] for p in watched if p.is_built})
        timed_out = [(call.key, call.setting) for call in calls if call.setting]
        if limit := self._options.start_timeout:
            overdue = [p for p in watched if not p.is_built and now - p.launched > limit]
            timed_out += [(process.worker, f"start_timeout={limit:g}") for process in overdue]
        if late := {call.key: call.seconds for call in calls if not call.setting}:
            doing = [self._doing(self.current[worker]) for worker in late]
            shares = {self._first_worker + worker: self._shares[worker] for worker in late}
            _log.warning(_describe_lateness(shares, doing, max(late.values())))
        for count, (worker, setting) in enumerate(timed_out):
            self._time_out(self.current[worker], setting, with_stack=count < _MAX_STACKS)

        # An interrupt can lose an exit report, and a stopped server sends none.
        for process in list(self.alive.values()):
            if now > process.gone_at:
                self._report_death(process, process.kill_cause or _describe_exit(None, *self._doing(process)))
            elif process.pid and self._watchdog.is_stalled(process.worker) and not is_running(process.pid):
                process.gone_at = min(process.gone_at, now + _EXIT_REPORT_SECONDS)

    def forget(self) -> None:
        """See Transport."""
        self.backlogged.clear()
        self._inbox.forget()
        self.events = [(process.worker, process.death) for process in self.current if process.death]
        for process in self.current:
            process.outbox.forget()
            if process.death:
                self._release(process)
        if self._tree and not self._tree.is_up:
            # The server's message that it is up may be lost. No worker has started yet, so end the tree.
            self._end_tree()

    def close(self, receive: Callable[[], Sequence[Event]], deadline: float | None = None) -> list[Event]:
        """Ask the workers to close, end the tree, and return what `receive` brought meanwhile."""
        events: list[Event] = []
        self._is_closing, began = True, monotonic()
        try:
            self.forget()
            self._unlaunched.clear()
            if deadline is not None and monotonic() >= deadline:
                return events
            for process in list(self.alive.values()):
                if process.is_built or self.statuses[process.worker][segment.PHASE] == segment.FACTORY:
                    process.outbox.send(wire.message_packets(0, Close()))
                else:
                    self._release(process)
            if self._await_exits(receive, events, deadline) and self._tree and deadline is None:
                self._tree.await_leftovers(began)
        finally:
            self._end_tree()
            for process in self.current:
                self._release(process)
            self.statuses.clear()
        return events

    def _ask_for_launches(self) -> None:
        if not (self._unlaunched and self._tree and self._tree.is_up):
            return
        unanswered = sum(bool(process.outbox.file and not process.pid) for process in self.alive.values())
        while self._unlaunched and unanswered < _MAX_UNANSWERED_LAUNCHES:
            process = self._unlaunched.popleft()
            if process.sender not in self.alive:
                continue
            files = [process.outbox.open(self._keeps_readers)]
            files += self._relay.open(process.printer) if self._relay else ()
            self._tree.launch(process.worker, process.sender, files)
            for file in files:
                file.close()
            process.outbox.send()
            unanswered += 1

    def _time_out(self, process: _Launch, setting: str, with_stack: bool) -> None:
        if process.death or self._tree is None:
            return
        pid = process.pid or self._tree.server_pid
        stack = _tree.python_stack(pid, self._stacks) if pid and with_stack else ""
        if process.pid is None:
            self._lose_tree(lambda *doing: _describe_timeout(setting, stack, *doing))
            return
        self._kill(process, _describe_timeout(setting, stack, *self._doing(process)))

    def _kill(self, process: _Launch, kill_cause: Death) -> None:
        assert process.pid
        process.kill_cause = kill_cause
        process.gone_at = self._clock.now() + _KILL_REPORT_SECONDS
        kill_families([process.pid])
        _tree.kill_group(process.pid)

    def _lose_tree(self, cause: Any) -> None:
        """Report the death of every worker, after reading all that the tree wrote."""
        tree = self._tree
        assert tree is not None
        deaths = {process: cause(*self._doing(process)) for process in self.alive.values()}
        tree.end()
        for sender, kind, payload in self._inbox.wait(0):
            is_life_sign = kind == wire.MESSAGE and isinstance(pickle.loads(payload), Started | Exited)
            if sender in self.alive and not is_life_sign:
                self.on_packet(sender, kind, payload)
        self._tree = None
        for process, death in deaths.items():
            if process.pid is None:
                process.printer = tree.printer
            elif not is_running(process.pid):
                _tree.kill_group(process.pid)  # The keeper may have been killed too, and left this group.
            self._report_death(process, death)

    def _end_tree(self) -> None:
        if self._tree:
            self._tree.end()
            self._tree = None

    def _doing(self, process: _Launch) -> tuple[str, int | None]:
        status = self.statuses[process.worker]
        phase = int(status[segment.PHASE])
        if phase == segment.EXIT:
            return "exit", None
        if phase == segment.IDLE:
            return ("idle" if process.is_built else "import"), None
        # A worker whose envs wait side by side shows -1 while several are busy.
        row = int(status[segment.ENV])
        return segment.PHASE_NAMES[phase], None if row < 0 else self._shares[process.worker][row]

    def _report_death(self, process: _Launch, death: Death) -> None:
        process.death = death
        self._release(process)
        self.events.append((process.worker, death))
        self._ask_for_launches()

    def _release(self, process: _Launch) -> None:
        self.alive.pop(process.sender, None)
        process.outbox.close()

    def _await_exits(
        self, receive: Callable[[], Sequence[Event]], events: list[Event], deadline: float | None
    ) -> bool:
        """Wait while the workers make progress towards closing, and return whether they have all ended.

        `events` gets a Death for each worker that is stuck, which says where.
        """
        watch = CloseWatch(self._options.close_limits)
        while self.alive:
            events += receive()
            if deadline is not None:
                if monotonic() >= deadline:
                    return False
                continue
            statuses = {p.pid: self.statuses[p.worker] for p in self.alive.values() if p.pid}
            if limit := watch.check_workers(self._clock.now(), statuses):
                is_still = limit < self._options.close_limits.total
                for count, process in enumerate(list(self.alive.values())):
                    stack = _tree.python_stack(process.pid, self._stacks) if process.pid and not count else ""
                    is_closing = self.statuses[process.worker][segment.PHASE] in CLOSING_PHASES
                    doing = self._doing(process)
                    self._report_death(
                        process, _describe_not_closed(limit, is_closing, is_still, stack, *doing)
                    )
                events += self.events
                return False
        return True


def needs_readers() -> bool:
    """Whether a write to a pipe with no reader would end the caller, which has stopped ignoring SIGPIPE."""
    return signal.getsignal(signal.SIGPIPE) != signal.SIG_IGN


def _describe_exit(status: int | None, phase: str, env: int | None) -> Death:
    """Describe an exit code, a negated signal, or None for an end that nobody reported."""
    if status is None:
        return Death("ended", "", phase, env)
    if status >= 0:
        return Death(
            f"exited with code {status}",
            "Look for a call of os._exit, or of C's exit.",
            phase,
            env,
            status=status,
        )
    names = {number.value: number.name for number in signal.Signals}
    name = names.get(-status, f"signal {-status}")
    return Death(f"was killed by {name}", _ADVICE.get(name, ""), phase, env, status=status)


def _describe_server_exit(status: int, phase: str, env: int | None) -> Death:
    """Describe a worker's end with that of the fork server."""
    death = _describe_exit(status, phase, env)
    return death._replace(cause=f"was lost when the fork server {death.cause}")


def _describe_timeout(setting: str, stack: str, phase: str, env: int | None) -> Death:
    """Describe a worker that was killed for outlasting `setting`."""
    advice = "If it is slow and not stuck, raise that timeout."
    return Death(f"timed out after {setting} and was killed", advice, phase, env, stack, timed_out=True)


def _describe_not_closed(
    seconds: float, is_closing: bool, is_still: bool, stack: str, phase: str, env: int | None
) -> Death:
    """Describe a worker that `close` gave up on, while it was closing or still busy with other work."""
    if not is_closing:
        return _describe_timeout(f"the {seconds:g} s that close() waits", stack, phase, env)._replace(
            advice=""
        )
    setting = f"{seconds:g} s of neither computing nor writing" if is_still else f"close_timeout={seconds:g}"
    death = _describe_timeout(setting, stack, phase, env)
    waits = "A worker waits for its non-daemon threads and exit handlers. " * (phase == "exit")
    return death._replace(advice=f"{waits}If it is slow and not stuck, raise close_timeout.")


def _describe_lateness(
    shares: Mapping[int, range], doing: Sequence[tuple[str, int | None]], seconds: float
) -> str:
    """Describe workers that have been busy for very long, given the envs of each and what it is doing."""
    envs = [
        index
        for share, (_, env) in zip(shares.values(), doing, strict=True)
        for index in (share if env is None else [env])
    ]
    phases = ", ".join(sorted({phase for phase, _ in doing}))
    return (
        f"Still waiting for {numbered('env', envs)} ({numbered('worker', list(shares))}, in {phases}) after "
        f"{seconds:.0f} s. Set step_timeout to make this an error that shows where it is stuck."
    )
