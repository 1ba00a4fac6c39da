"""The Ray actor that runs some of a pool's workers, as a local transport on its node."""

from __future__ import annotations

import math
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from envpool_svc.engine.transports._base import Death, Event, Usage
from envpool_svc.engine.transports._output import LOG, Printed
from envpool_svc.engine.transports.local import Local
from envpool_svc.engine.transports.ray._wire import Launch, Reply, Request, RowCopier, Setup, Whereabouts
from envpool_svc.process.system import pipe
from envpool_svc.protocol import messages
from envpool_svc.protocol.blocks import Block
from envpool_svc.protocol.messages import Attach, Described, Raised, Refused, Reset, Settings, Stepped
from envpool_svc.protocol.wire import StepCommand

_HEARTBEAT_SECONDS = 1.0
_LOCKSTEP_SECONDS = 0.05  # How long results wait for the slowest worker, to share its message.
_MAX_PRINTED = 4 << 20


class _Backlog:
    """What was printed or logged since the last reply. The oldest gives way, so no worker ever blocks."""

    def __init__(self) -> None:
        self.parts: deque[Printed] = deque()
        self._guard = threading.Lock()
        self._size = self._dropped = 0

    def add(self, printed: Printed) -> None:
        with self._guard:
            self.parts.append(printed)
            self._size += sum(map(len, printed.lines))
            while self._size > _MAX_PRINTED:
                oldest = self.parts.popleft().lines
                self._size -= sum(map(len, oldest))
                self._dropped += len(oldest)

    def take(self) -> list[Printed]:
        with self._guard:
            parts, dropped = list(self.parts), self._dropped
            self.parts, self._size, self._dropped = deque(), 0, 0
        notes = (
            [Printed(LOG, [f"{dropped} printed lines came too fast, and were dropped."])] if dropped else []
        )
        return notes + parts


class Host:
    """Ray calls it from several threads, in any order.

    A call of `exchange` waits here for results. So that commands need not queue behind it, a later
    call takes over the wait, and the earlier one returns nothing. Replies thus keep the requests' order.
    """

    def open(self, setup: Setup, has_working_dir: bool) -> None:
        """Take on the driver's surroundings, as far as this node has them."""
        # Last, since this node's own packages are the ones that fit it.
        sys.path += [entry for entry in setup.path if entry not in sys.path and os.path.exists(entry)]
        if not has_working_dir and os.access(setup.directory, os.X_OK):
            os.chdir(setup.directory)
        os.environ.update(setup.variables)
        self._printed = _Backlog()

        self._first, self._held = setup.workers.start, setup.recipe.envs
        self._is_batched = setup.recipe.batched
        self._woken, self._wake = pipe()  # Lets a later call cut short the wait of the serving call.
        for end in (self._woken, self._wake):
            os.set_blocking(end.fileno(), False)
        self._local = Local(
            setup.recipe, setup.shares, setup.options, self._first, self._printed.add, [self._woken.fileno()]
        )
        self._copier: RowCopier | None = None
        self._generations = [0] * len(setup.shares)
        self._rollout: tuple[int, Block] | None = None  # The one under way, with its serial.
        # The driver bears a silence of more than step_timeout, so most rollouts need no reply but the last.
        self._rollout_heartbeat = max((setup.options.step_timeout or math.inf) / 2, _HEARTBEAT_SECONDS)
        self._events: list[tuple[int, int, Any]] = []
        self._written: set[int] = set()  # The envs whose rows go with the next reply.
        self._due = math.inf  # Since when there has been news for the driver.
        self._next = (0, 0)  # The epoch and serial of the next request to carry out.

        # This guards the three attributes below. All else belongs to the one call that is serving.
        self._turn_lock = threading.Condition()
        self._inbox: dict[tuple[int, int], Request] = {}
        self._newest: tuple[float, int] = (0, -1)
        self._is_serving = False

    def exchange(self, data: bytes) -> bytes:
        """Carry out a pickled Request. Return a pickled Reply, or nothing if a later call took over."""
        received = perf_counter()
        request: Request = pickle.loads(data)
        place = request[:2]
        if not self._enter(place, {place: request}):
            return b""
        try:
            patience = _LOCKSTEP_SECONDS if request.lockstep else 0
            while self._newest == place:
                if self._inbox:
                    self._carry_out_inbox()
                is_rolling = self._rollout and self._is_busy()
                heartbeat = received + (self._rollout_heartbeat if is_rolling else _HEARTBEAT_SECONDS)
                left = max(min(heartbeat, self._due + patience) - perf_counter(), 0)
                in_flight = self._local.tickets.count_due()
                self._note(
                    self._local.receive(left, min(in_flight - 1, 0) if request.lockstep else in_flight - 1)
                )
                if self._newest == place and (not left or (self._events and not self._is_busy())):
                    return self._reply(received)
                if self._printed.parts:
                    self._due = min(self._due, perf_counter())
            return b""
        finally:
            with self._turn_lock:
                self._is_serving = False
                self._turn_lock.notify_all()

    def usage(self) -> list[Usage | None]:
        """See Transport."""
        return self._local.usage()

    def close(self) -> bytes:
        """End the workers, and return the last Reply."""
        received = perf_counter()
        self._enter((math.inf, 0), {})
        self._note([event for event in self._local.close() if event[1] is not None])
        self._written.clear()
        return self._reply(received)

    def _enter(self, place: tuple[float, int], requests: dict[tuple[int, int], Request]) -> bool:
        """Hand in `requests`, and wait to be the serving call. Give up as soon as there is a later one."""
        with self._turn_lock:
            self._inbox |= requests
            self._newest = max(self._newest, place)
            if self._is_serving:
                self._wake.write(b"x")
            self._turn_lock.notify_all()
            self._turn_lock.wait_for(lambda: self._newest != place or not self._is_serving)
            if self._newest != place:
                return False
            self._is_serving = True
            return True

    def _carry_out_inbox(self) -> None:
        with self._turn_lock:
            self._woken.read(4096)
            if (epoch := max(self._inbox)[0]) > self._next[0]:
                self._next = (epoch, 0)
                self._note(self._local.deaths())
            while request := self._inbox.pop(self._next, None):
                self._next = (request.epoch, request.serial + 1)
                self._carry_out(request)
            self._inbox = {place: request for place, request in self._inbox.items() if place > self._next}

    def _carry_out(self, request: Request) -> None:
        local = self._local
        for _, command in request.commands:
            if type(command) is Attach and self._copier is None:
                layout = pickle.loads(command.layout)
                self._copier = RowCopier(layout, local.allocate(layout), self._held.start)
        if self._copier and request.actions:
            self._copier.write(request.actions, actions=True)
        for number, command in request.commands:
            worker = number - self._first
            if type(command) is Launch:
                self._generations[worker] = command.generation
                self._abandon(worker)
                local.launch(worker, command.pause)
            elif type(command) is StepCommand:
                local.tickets.issue(rows := None if command.envs is None else np.asarray(command.envs))
                local.step(rows, command.mode)
            elif type(command) is Settings and (collect := command.collect):
                # The rollout's rows lie here, and not in a worker, so that they outlast its death.
                if self._rollout is None or self._rollout[0] != collect.serial:
                    self._rollout = collect.serial, Block(collect.size)
                    if not any(_is_urgent(event) for *_, event in self._events):
                        self._due = math.inf  # The answers to earlier requests can wait for its end.
                block = self._rollout[1].address
                local.request(worker, command._replace(collect=collect._replace(block=block)))
            else:
                local.request(worker, command)
        # Only now, since one worker's new rollout may be listed before another's end of the last one.
        settings = [command for _, command in request.commands if type(command) is Settings]
        if settings and not settings[-1].collect:
            self._rollout = None
        for worker, _ in local.deaths():
            self._abandon(worker)

    def _abandon(self, worker: int) -> None:
        self._local.pending[worker].clear()
        self._local.tickets.cancel(self._local.shares[worker])

    def _is_busy(self) -> bool:
        return any(self._local.pending) or not self._local.tickets.all_done()

    def _note(self, events: Sequence[Event]) -> None:
        """Keep events for the next reply, after those for the steps that finished with no message."""
        local, tickets = self._local, self._local.tickets
        quiet = local.by_worker(rows) if len(rows := tickets.finished()) else {}
        stepped = [
            (worker, Stepped(envs, float(tickets.finished_at[envs[0]]))) for worker, envs in quiet.items()
        ]
        for worker, event in [*stepped, *events]:
            origin, share = (self._first + worker, self._generations[worker]), local.shares[worker]
            if event is None:
                # A Revive's rows came from the driver, which alone has their rewards and finals.
                if type(request := local.pending[worker].popleft()) is Reset:
                    self._written.update(request.envs)
            elif type(event) is Stepped:
                self._end_steps(event.envs or share)
            elif isinstance(event, Described | Raised | Refused | Death):
                output = "" if type(event) is Described else local.last_output(worker)
                self._events.append((*origin, Whereabouts(local.processes[worker].pid, output)))
                if type(event) is Death:
                    self._abandon(worker)
                elif isinstance(event, Raised | Refused) and event.in_step:
                    self._end_steps(share if self._is_batched else [event.env])
            self._events.append((*origin, event))
        if any(_is_urgent(event) for _, event in events) if self._rollout else stepped or events:
            self._due = min(self._due, perf_counter())

    def _end_steps(self, envs: Sequence[int]) -> None:
        self._written.update(envs)
        self._local.tickets.cancel(envs)

    def _reply(self, received: float) -> bytes:
        results, written = None, self._written
        if self._is_busy():
            # Rows that a later command is writing go with that command's end.
            resets = [each.envs for pending in self._local.pending for each in pending if type(each) is Reset]
            written.difference_update(self._local.tickets.in_flight().tolist(), *resets)
        if self._copier and written:
            envs = self._held if len(written) == len(self._held) else list(written)
            results = self._copier.read(envs, actions=False)
        reply = Reply(self._events, results, self._printed.take(), received, perf_counter())
        self._events, self._written, self._due = [], set(), math.inf
        return pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)


def _is_urgent(event: object) -> bool:
    """Whether the driver must hear of `event` in mid-rollout. It can use the others only at the end."""
    if type(event) is messages.Collected:
        return bool(event.error)
    return isinstance(event, Raised | Refused | Death | messages.Warned | messages.Logged)
