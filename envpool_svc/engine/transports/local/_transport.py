"""The transport for worker processes on this machine: their steps, launches, deaths and timeouts."""

from __future__ import annotations

import itertools
import math
import os
import signal
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import numpy as np

from envpool_svc.common import numbered, size
from envpool_svc.engine.config import Options
from envpool_svc.engine.transports._base import Death, Event, Transport, Usage, WorkerProcess, usage_of
from envpool_svc.engine.transports._output import LOG, Console, OutputRelay, Printed, ProcessOutput
from envpool_svc.engine.transports.local._pipes import CommandPipe, Inbox
from envpool_svc.engine.transports.local._tree import Tree, environment, exited, python_stack
from envpool_svc.errors import LimitError
from envpool_svc.process.captures import write_recipe
from envpool_svc.process.launch import Inherited
from envpool_svc.process.system import kill_group, pipe
from envpool_svc.process.watchdog import CloseWatch, JobClock, Watchdog, is_running, kill_families
from envpool_svc.protocol import Layout, Rows, Table, Tickets, machine, messages, segment, signals, wire
from envpool_svc.protocol.blocks import Address, Mailbox

CHECK_SECONDS = 0.05  # This is the longest sleep, after which the workers are checked for timeouts.
_SPARE_DESCRIPTORS = 24
_LEAST_WORKER_BYTES = 2 << 20
_MAX_WOKEN_PER_STEP = 16
_MAX_UNANSWERED_LAUNCHES = 16  # Few enough that the control socket never fills.
_MAX_STACKS = 3
_EXIT_REPORT_SECONDS = 0.5
_KILL_REPORT_SECONDS = 5.0
_IF_SLOW = "If it is slow and not stuck, raise that timeout."
_STEP_WHOLE = {mode: list(wire.packets(0, wire.StepCommand(mode, None))) for mode in wire.MODES}


class _Child(WorkerProcess):
    """One launch of a worker on this machine. It signs its packets with its `serial`."""

    def __init__(self, worker: int, serial: int, inbox: Inbox, launched: float) -> None:
        super().__init__(serial)
        self.worker = worker
        self.launched = launched  # By the job's clock. The fork server is asked for it no earlier.
        self.commands, self.output = CommandPipe(inbox.backlogged), ProcessOutput()
        self.is_built = False
        self.kill_cause: Death | None = None  # Why it was killed, until its exit is reported.
        self.gone_at = math.inf  # When it counts as dead even if nobody has reported its exit.


class Local(Transport):
    """See Transport. Workers get commands on a pipe each, and all answer on one shared pipe.

    Args:
        first_worker: the number in the pool of the first of these workers, which is 0 in every call here.
        sink: takes what the workers print, and what is logged about them, in place of a Console.
        wakers: descriptors that cut `receive` short when they can be read.
    """

    def __init__(
        self,
        recipe: messages.Recipe,
        shares: Sequence[range],
        options: Options,
        first_worker: int = 0,
        sink: Callable[[Printed], None] | None = None,
        wakers: Sequence[int] = (),
    ) -> None:
        captures = options.worker_output == "once"
        # If the caller has stopped ignoring SIGPIPE, a write to a pipe with no reader would end it.
        self._keeps_readers = signal.getsignal(signal.SIGPIPE) != signal.SIG_IGN
        each = 1 + 2 * captures + self._keeps_readers
        machine.require_descriptors(len(shares), len(shares) * each + _SPARE_DESCRIPTORS)
        machine.require_memory(f"Starting {len(shares)} workers", len(shares) * _LEAST_WORKER_BYTES)
        self._held, self._options, self._first_worker = recipe.envs, options, first_worker
        self._surroundings = environment(options.threads_per_worker), os.getcwd()
        self._uses_signals = signals.IS_AVAILABLE and not options.concurrent
        self._has_cpu_each = bool(signals.patience(len(shares)))
        self.can_record = not options.concurrent
        if options.concurrent:
            recipe = recipe._replace(
                concurrent=messages.Timeouts(options.start_timeout, options.step_timeout)
            )

        heard, replies = pipe()
        segment_file, self._stacks, recipe_file, clock_file = (segment.anonymous_file() for _ in range(4))
        wake_file = signals.wake_file()
        self._mailbox, self._lasting_blocks = Mailbox(), list[Address]()
        given: list[Any] = [replies, segment_file, recipe_file, self._stacks, wake_file, clock_file]
        descriptors = [file.fileno() for file in (*given, self._mailbox.reader)]
        self._inherited = Inherited(*[*descriptors, len(shares), os.getpid()])
        self._files: list[Any] = [heard, self._mailbox, *given]
        with open(recipe_file.fileno(), "wb", closefd=False) as file:
            write_recipe(recipe, file)
        segment.grow(fd := segment_file.fileno(), segment.table_offset(len(shares), recipe.envs))

        super().__init__(shares, Tickets(recipe.envs, fd, segment.tickets_offset(len(shares))))
        self._statuses = segment.map_statuses(fd, len(shares))
        self._signals = signals.Signals(fd, wake_file.fileno(), len(shares), recipe.envs)
        self._inbox = Inbox(heard.fileno(), self._signals, self.tickets, len(shares), wakers)
        self._sink = sink or Console().show
        self._relay = OutputRelay(self._sink) if captures else None

        self.processes: list[_Child] = [_Child(worker, 0, self._inbox, 0.0) for worker in range(len(shares))]
        self._alive: dict[int, _Child] = {}  # By serial.
        self._serials = itertools.count(1)
        self._tree: Tree | None = None
        self._watchdog = Watchdog[int](options.start_timeout, options.step_timeout)
        self._clock = JobClock(clock_file.fileno())
        self._next_check, self._is_closing = 0.0, False

    def launch(self, worker: int, pause: float) -> None:
        self._signals.cancel(self.shares[worker])  # Its predecessor's steps are sent again.
        self._release(self.processes[worker])
        process = _Child(worker, next(self._serials), self._inbox, self._clock.now() + pause)
        self.processes[worker] = self._alive[process.serial] = process
        self._statuses[worker][segment.PHASE] = segment.IDLE
        if self._tree is None:
            sender = next(self._serials)
            self._tree = Tree(self._options, self._inherited, sender, *self._surroundings, self._relay)
        self._ask_for_launches()

    def allocate(self, layout: Layout) -> Table:
        offset, nbytes = segment.table_offset(len(self.shares), self._held), layout.nbytes(len(self._held))
        machine.require_memory("The shared segment", nbytes)
        try:
            segment.grow(self._inherited.segment, offset + nbytes)
        except OSError as error:
            raise LimitError(f"The shared segment needs {size(nbytes)}: {error}") from error
        memory = segment.map_range(self._inherited.segment, offset, nbytes)
        return Table.allocate(layout.stored, (len(self._held),), memory)

    def step(self, rows: Rows, mode: int) -> None:
        if self._uses_signals and not any(self.pending) and (rows is None or self._is_worth_waking_all(rows)):
            self._signals.start_step(rows, mode)
            return
        for worker, envs in self.by_worker(rows).items():
            is_whole = envs is self.shares[worker]
            packets = _STEP_WHOLE[mode] if is_whole else wire.packets(0, wire.StepCommand(mode, envs))
            self.processes[worker].commands.send(packets)

    def _send(self, worker: int, request: Any) -> None:
        if type(request) is messages.Build and request.records:
            self._lasting_blocks = [request.records]
            self._mailbox.offer(self._lasting_blocks)
        elif type(request) is messages.Settings and (collect := request.collect):
            blocks = [each for each in (collect.block, collect.job) if isinstance(each, Address)]
            self._mailbox.offer(self._lasting_blocks + blocks)
        self.processes[worker].commands.send(wire.packets(0, request))

    def receive(self, timeout: float, max_in_flight: int = -1) -> Sequence[Event]:
        inbox = self._inbox
        for sender, message in inbox.wait(0 if self._events else min(timeout, CHECK_SECONDS), max_in_flight):
            self._on_message(sender, message)
        if inbox.backlogged:
            for commands in list(inbox.backlogged):
                commands.send()
        if (now := monotonic()) > self._next_check:
            self._next_check = now + CHECK_SECONDS
            self._supervise()
        events, self._events = self._events, []
        return events

    def idle(self, timeout: float, waker: int) -> None:
        if not self._events:
            self._inbox.poller(waker)(timeout * 1000)

    def forget(self) -> None:
        self._signals.cancel(self._held)
        self._drop_messages()

    def last_output(self, worker: int) -> str:
        return self._relay.drain(self.processes[worker].output) if self._relay else ""

    def usage(self) -> list[Usage | None]:
        return [usage_of(p.pid) if p.pid and p.serial in self._alive else None for p in self.processes]

    def close(self) -> list[Event]:
        self._is_closing = True
        try:
            try:
                return self._close_workers()
            finally:
                if self._tree:
                    self._tree.end()
        finally:
            for process in self.processes:
                self._release(process)
            if self._relay:
                self._relay.close()
            self._statuses.clear()
            self._signals.close()
            self.tickets.detach()
            for file in self._files:
                file.close()

    def _is_worth_waking_all(self, rows: np.ndarray) -> bool:
        """Whether enough envs are to step, given that a signal also wakes the workers of the others."""
        if self._has_cpu_each:
            return True
        idle = len(self._held) - self.tickets.count_in_flight()
        return len(rows) * _MAX_WOKEN_PER_STEP >= len(self._held) and len(rows) >= idle

    def _ask_for_launches(self) -> None:
        if self._is_closing or not self._tree:
            return
        now, starting = self._clock.now(), [process for process in self._alive.values() if not process.pid]
        due = [process for process in starting if not process.commands.file and process.launched <= now]
        unanswered = sum(bool(process.commands.file) for process in starting)
        for process in due[: max(_MAX_UNANSWERED_LAUNCHES - unanswered, 0)]:
            files = [process.commands.open(self._keeps_readers)]
            files += self._relay.open(process.output) if self._relay else ()
            self._tree.launch(process.worker, process.serial, files)
            for file in files:
                file.close()
            process.commands.send()

    def _on_message(self, sender: int, message: Any) -> None:
        """Act on a message from a worker or the fork server, or pass it on as an event."""
        process, kind = self._alive.get(sender), type(message)
        if self._tree and sender == self._tree.sender:
            if kind is messages.Started:
                self._tree.server_pid = message.pid
            else:
                # A warning at import counts for every worker, but a log record is shown only once.
                events = [(process.worker, message) for process in self._alive.values()]
                self._events += events[:1] if kind is messages.Logged else events
        elif process is None:
            pass  # The worker has been replaced.
        elif kind is messages.Started:
            process.pid = message.pid
            self._ask_for_launches()
        elif kind is messages.Stuck:
            death = _timed_out(message.setting, message.stack)
            self._kill(process, death._replace(phase=message.phase, env=message.env))
        elif kind is messages.Exited:
            self._report_death(process, process.kill_cause or exited(message.status))
        else:
            if message is None and not process.is_built:
                self.last_output(process.worker)  # Only what it has printed so far is merged.
                process.is_built, process.output.builder = True, None
            self._events.append((process.worker, message))

    def _supervise(self) -> None:
        """Find timeouts among the busy workers, and deaths that nobody has reported."""
        self._ask_for_launches()
        now = self._clock.now()
        if self._tree and (death := self._tree.death()):
            self._lose_tree(self._tree, death)
        watched = [
            p
            for p in self._alive.values()
            if not (self._is_closing or p.kill_cause) and self.is_busy(p.worker)
        ]
        calls = self._watchdog.check(now, {p.worker: self._statuses[p.worker] for p in watched if p.is_built})
        timed_out = [(call.key, call.setting) for call in calls if call.setting]
        if limit := self._options.start_timeout:
            overdue = [p for p in watched if not p.is_built and now - p.launched > limit]
            timed_out += [(process.worker, f"start_timeout={limit:g}") for process in overdue]
        if late := {call.key: call.seconds for call in calls if not call.setting}:
            self._warn_of_lateness(list(late), max(late.values()))
        for count, (worker, setting) in enumerate(timed_out):
            self._time_out(self.processes[worker], setting, with_stack=count < _MAX_STACKS)

        # An interrupt can lose an exit report, and a stopped server sends none.
        for process in list(self._alive.values()):
            if now > process.gone_at:
                self._report_death(process, process.kill_cause or Death("ended", ""))
            elif process.pid and self._watchdog.is_stalled(process.worker) and not is_running(process.pid):
                process.gone_at = min(process.gone_at, now + _EXIT_REPORT_SECONDS)

    def _warn_of_lateness(self, workers: list[int], seconds: float) -> None:
        phases, envs = set[str](), list[int]()
        for worker in workers:
            phase, env = self._doing(self.processes[worker])
            phases.add(phase)
            envs += self.shares[worker] if env is None else [env]
        late = numbered("worker", [self._first_worker + worker for worker in workers])
        text = (
            f"Still waiting for {numbered('env', envs)} ({late}, in {', '.join(sorted(phases))}) after "
            f"{seconds:.0f} s. Set step_timeout to make this an error that shows where it is stuck."
        )
        self._sink(Printed(LOG, [text]))

    def _time_out(self, process: _Child, setting: str, with_stack: bool) -> None:
        if process.death or self._tree is None:
            return
        pid = process.pid or self._tree.server_pid
        death = _timed_out(setting, python_stack(pid, self._stacks) if pid and with_stack else "")
        if process.pid is None:
            self._lose_tree(self._tree, death)
        else:
            self._kill(process, death)

    def _kill(self, process: _Child, cause: Death) -> None:
        assert process.pid
        process.kill_cause = self._with_phase(process, cause)
        process.gone_at = self._clock.now() + _KILL_REPORT_SECONDS
        kill_families([process.pid])
        kill_group(process.pid)

    def _lose_tree(self, tree: Tree, cause: Death) -> None:
        """Report the death of every worker, after reading all that the tree wrote."""
        deaths = [(process, self._with_phase(process, cause)) for process in self._alive.values()]
        tree.end()
        for sender, message in self._inbox.wait(0):
            if sender in self._alive and not isinstance(message, messages.Started | messages.Exited):
                self._on_message(sender, message)
        self._tree = None
        for process, death in deaths:
            if process.pid is None:
                process.output = tree.output
            self._report_death(process, death)

    def _doing(self, process: _Child) -> tuple[str, int | None]:
        """Return the phase that a worker is in, and the env that it is busy with."""
        status = self._statuses[process.worker]
        phase = int(status[segment.PHASE])
        if phase == segment.EXIT:
            return "exit", None
        if phase == segment.IDLE:
            return ("idle" if process.is_built else "import"), None
        # A worker whose envs wait side by side shows -1 while several are busy.
        row = int(status[segment.ENV])
        return segment.PHASE_NAMES[phase], None if row < 0 else self.shares[process.worker][row]

    def _with_phase(self, process: _Child, death: Death) -> Death:
        """Return `death` with what the worker is doing now, unless it says that already."""
        phase, env = self._doing(process)
        return death if death.phase else death._replace(phase=phase, env=env)

    def _report_death(self, process: _Child, death: Death) -> None:
        process.death = self._with_phase(process, death)
        # The fork server kills the group only after an exit that failed, and may itself have been killed.
        if process.pid and not (self._is_closing or is_running(process.pid)):
            kill_group(process.pid)
        self._release(process)
        self._events.append((process.worker, process.death))
        self._ask_for_launches()

    def _release(self, process: _Child) -> None:
        self._alive.pop(process.serial, None)
        process.commands.close()

    def _drop_messages(self) -> None:
        super().forget()
        self._inbox.forget()
        for process in self.processes:
            process.commands.forget()
            if process.death:
                self._release(process)

    def _close_workers(self) -> list[Event]:
        """Ask the workers to close, wait while they make progress, and return their last events.

        The events include a Death for each worker that is stuck, which says where.
        """
        began, deadline, limits = monotonic(), self.close_deadline, self._options.close_limits
        events: list[Event] = []
        self._drop_messages()
        if began >= deadline:
            return events
        for process in list(self._alive.values()):
            if process.is_built or self._statuses[process.worker][segment.PHASE] == segment.FACTORY:
                process.commands.send(wire.packets(0, messages.Close()))
            else:
                self._release(process)
        watch = CloseWatch(limits, self._clock)
        while self._alive and monotonic() < deadline:
            events += self.receive(CHECK_SECONDS)
            statuses = {p.pid: self._statuses[p.worker] for p in self._alive.values() if p.pid}
            if deadline == math.inf and (limit := watch.check_workers(statuses)):
                for count, process in enumerate(list(self._alive.values())):
                    stack = python_stack(process.pid, self._stacks) if process.pid and not count else ""
                    phase, _ = self._doing(process)
                    self._report_death(process, _not_closed(limit, limit < limits.total, stack, phase))
                return events + self._events
        if self._tree and deadline == math.inf:
            self._tree.await_leftovers(began)
        return events


def _timed_out(setting: str, stack: str, advice: str = _IF_SLOW) -> Death:
    """Describe a worker that was killed for outlasting `setting`."""
    return Death(f"timed out after {setting} and was killed", advice, stack=stack, timed_out=True)


def _not_closed(seconds: float, is_still: bool, stack: str, phase: str) -> Death:
    """Describe a worker that `close` gave up on, while it was closing or still busy with other work."""
    if phase not in ("close", "exit"):
        return _timed_out(f"the {seconds:g} s that close() waits", stack, advice="")
    setting = f"{seconds:g} s of neither computing nor writing" if is_still else f"close_timeout={seconds:g}"
    waits = "A worker waits for its non-daemon threads and exit handlers. " * (phase == "exit")
    return _timed_out(setting, stack, f"{waits}If it is slow and not stuck, raise close_timeout.")
