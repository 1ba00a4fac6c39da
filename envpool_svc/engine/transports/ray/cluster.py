"""The transport for workers on a Ray cluster. Each host is an actor that runs some of them locally."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import sys
import time
from collections.abc import Sequence
from time import monotonic, perf_counter
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from envpool_svc.common import numbered, plain
from envpool_svc.engine.config import Options
from envpool_svc.engine.transports._base import Death, Event, Transport, Usage, WorkerProcess
from envpool_svc.engine.transports._output import LOG, Console
from envpool_svc.engine.transports.local import environment
from envpool_svc.engine.transports.ray import _link
from envpool_svc.engine.transports.ray._link import HostLink
from envpool_svc.engine.transports.ray._placement import Needs
from envpool_svc.engine.transports.ray._wire import Launch, Reply, RowCopier, Setup, Whereabouts
from envpool_svc.errors import LimitError
from envpool_svc.protocol import Layout, Rows, Table, Tickets
from envpool_svc.protocol.messages import Call, Recipe, Reset, Settings, Span, Stepped
from envpool_svc.protocol.wire import StepCommand

_log = logging.getLogger("envpool_svc")

_CHECK_SECONDS = 0.05
_ROOM_SECONDS = 3.0  # Ray takes a moment to count resources as free again.
_SILENT_SECONDS = 5.0  # Beyond step_timeout. A host that lives answers well within that.
_USAGE_SECONDS = 3.0
_CLOSE_SECONDS = 15.0  # With no word from a host.
_PING_SECONDS = 1.0
_REASON_CHARACTERS = 2000
_PHASES: dict[type, str] = {Reset: "reset", Call: "call"}


class Cluster(Transport):
    """See Transport. Commands gather until `step` or `receive`, so that each host gets one message."""

    is_remote = True

    def __init__(self, recipe: Recipe, shares: Sequence[range], options: Options, needs: Needs) -> None:
        super().__init__(shares, Tickets(recipe.envs))
        _link.connect()
        # Whether the last wait was for all envs. The next is taken to be alike, and a host told so.
        self._lockstep = False
        self._is_rolling = False  # Whether the workers are running a rollout by themselves.
        self._recipe, self._options, self._needs = recipe, options, needs
        # Ray would give each worker as many math threads as its whole host has CPUs.
        variables = environment(options.threads_per_worker)
        threads = {name: value for name, value in variables.items() if name.endswith("_THREADS")}
        self._surroundings = ([os.path.abspath(entry) for entry in sys.path], os.getcwd(), threads)

        self.processes: list[WorkerProcess]
        self._links: list[HostLink] = []
        self._outbox: dict[int, list[Any]] = {}
        self._copier: RowCopier | None = None
        self._console = Console()
        self._checked = 0.0
        self._refused_since = math.inf
        self._has_restarted = False

    def launch(self, worker: int, pause: float) -> None:
        generation = self.processes[worker].serial + 1
        self._has_restarted |= generation > 1
        self.processes[worker] = WorkerProcess(generation)
        self._outbox[worker] = [Launch(generation, pause)]

    def is_busy(self, worker: int) -> bool:
        # New settings go with the next command, since waiting for them alone would cost a round trip.
        unsent = sum(type(request) is Settings for request in self._outbox.get(worker, ()))
        return len(self.pending[worker]) > unsent or self.tickets.is_busy(self.shares[worker])

    def allocate(self, layout: Layout) -> Table:
        table = super().allocate(layout)
        self._copier = RowCopier(layout, table, 0)
        return table

    def step(self, rows: Rows, mode: int) -> None:
        if rows is None and not (self._outbox or self._events):
            for link in list(self._links):
                self._request(link, [(link.workers.start, StepCommand(mode, None))], link.envs)
            return
        for worker, envs in self.by_worker(rows).items():
            self._send(worker, StepCommand(mode, envs))
        self._flush()

    def _send(self, worker: int, request: Any) -> None:
        if type(request) is Settings:
            self._is_rolling = request.collect is not None
        self._outbox.setdefault(worker, []).append(request)

    def _flush(self) -> None:
        """Send the commands that have gathered, but for those whose host is not up yet."""
        for link in [link for link in self._links if link.is_up and self._outbox]:
            if commands := [(w, command) for w in link.workers for command in self._outbox.pop(w, ())]:
                steps = [command.envs or () for _, command in commands if type(command) is StepCommand]
                self._request(link, commands, [env for envs in steps for env in envs])

    def receive(self, timeout: float, max_in_flight: int = -1) -> list[Event]:
        self._lockstep = timeout > 0 and max_in_flight <= 0
        try:
            _link.require_connection()
        except RayError as error:
            for link in list(self._links):
                self._lose(link, error)
        if (now := perf_counter()) > self._checked + _CHECK_SECONDS:
            self._supervise(now)
        self._flush()
        self._collect(now, 0 if self._events else min(timeout, _CHECK_SECONDS))
        events, self._events = self._events, []
        return events

    def forget(self) -> None:
        self._outbox.clear()
        super().forget()
        for link in self._links:
            link.start_epoch()

    def usage(self) -> list[Usage | None]:
        found: list[Usage | None] = [None] * len(self.shares)
        deadline = perf_counter() + _USAGE_SECONDS
        for link, call in self._call_hosts("usage").items():
            with contextlib.suppress(RayError):
                used = ray.get(call, timeout=max(deadline - perf_counter(), 0))
                for worker, own in zip(link.workers, used, strict=True):
                    found[worker] = own and own._replace(node=link.node)
        return found

    def close(self) -> list[Event]:
        links, self._events = list(self._links), []
        try:
            closing = self._call_hosts("close") if monotonic() < self.close_deadline else {}
            self._links = list(closing)
            for link, call in closing.items():
                link.calls.append((call, perf_counter()))
            while any(link.calls for link in self._links) and (left := self.close_deadline - monotonic()) > 0:
                if self._take_replies(1, min(left, _PING_SECONDS)):
                    continue
                # A host enforces close_timeout itself, so it has time for as long as it answers.
                pings = self._call_hosts("__ray_ready__")
                answers, _ = ray.wait(list(pings.values()), num_returns=len(pings), timeout=_CLOSE_SECONDS)
                for link in [link for link in self._links if pings.get(link) not in answers]:
                    _log.warning("Node %s stopped answering before it closed its envs.", link.node)
                    self._links.remove(link)
        finally:
            self._links, self._copier = [], None
            for link in links:
                link.kill()
        return self._events

    def _call_hosts(self, method: str) -> dict[HostLink, Any]:
        """Call a method of each host that can be reached, and return the calls."""
        calls = {}
        for link in list(self._links):
            with contextlib.suppress(Exception):
                if link.is_up and ray.is_initialized():
                    calls[link] = getattr(link.actor, method).remote()
        return calls

    def _request(self, link: HostLink, commands: list[Any], stepping: Sequence[int] = ()) -> None:
        actions = self._copier.read(stepping, actions=True) if stepping and self._copier else None
        try:
            link.request(self._lockstep, commands, actions)
        except Exception as error:  # Ray has no one class for a handle whose connection is gone.
            self._lose(link, error)

    def _collect(self, now: float, timeout: float) -> None:
        """Wait for replies, after seeing to it that each host that may have news has been asked."""
        busy_hosts = 0
        for link in list(self._links):
            is_busy = any(map(self.is_busy, link.workers))
            busy_hosts += is_busy
            # A host that was asked for all results at once has to hear that the first will do.
            is_asked = link.calls and (self._lockstep or self._is_rolling or not link.is_lockstep)
            # An idle host is asked so that deaths are noticed. In a rollout that can wait for the next call.
            is_overdue = now > link.heard + _CHECK_SECONDS and not self._is_rolling
            if link.is_up and not is_asked and (is_busy or is_overdue):
                self._request(link, [])
        self._take_replies(busy_hosts if self._lockstep else 1, timeout)

    def _take_replies(self, least: int, timeout: float) -> bool:
        """Wait for `least` hosts to answer their oldest calls, and take all answers. Say if any came."""
        oldest = {link.calls[0][0]: link for link in self._links if link.calls}
        if not oldest:
            time.sleep(0 if self._events else timeout)
            return False
        arrived, others = ray.wait(list(oldest), num_returns=max(min(least, len(oldest)), 1), timeout=timeout)
        if arrived and others:
            arrived += ray.wait(others, num_returns=len(others), timeout=0)[0]
        for link in map(oldest.__getitem__, arrived):
            try:
                if reply := link.take():
                    self._on_reply(link, reply)
            except RayError as error:
                self._lose(link, error)
        return bool(arrived)

    def _on_reply(self, link: HostLink, reply: Reply) -> None:
        if reply.results and self._copier:
            self._copier.write(reply.results, actions=False)
        for number, generation, event in reply.events:
            worker = self.processes[number]
            if worker.serial != generation or worker.death:
                continue
            if type(event) is Whereabouts:
                worker.node, worker.pid, worker.last_output = link.node, *event
                continue
            if type(event) is Death:
                worker.death = event
            elif type(event) is Span:
                event = event._replace(start=event.start + link.offset, end=event.end + link.offset)
            elif type(event) is Stepped:
                event = event._replace(when=event.when + link.offset)
            self._events.append((number, event))
        for printed in reply.printed:
            if printed.stream == LOG:
                printed.lines.insert(0, f"From node {link.node}: ")
            self._console.show(printed)

    def _supervise(self, now: float) -> None:
        # Time in which this process was suspended, or busy elsewhere, is no fault of a host.
        waited, self._checked = min(now - self._checked, 1.0), now
        start, step = self._options.start_timeout or math.inf, self._options.step_timeout or math.inf
        for link in [link for link in self._links if link.calls]:
            link.silence += min(waited, now - link.calls[0][1])
            if link.silence > (step + _SILENT_SECONDS if link.has_stepped else start):
                setting = f"step_timeout={step:g}" if link.has_stepped else f"start_timeout={start:g}"
                cause = f"timed out after {setting} with no word from its Ray actor"
                advice = "The node may be frozen, overloaded or cut off. Look at `ray status`."
                self._report_lost(link, Death(cause, advice, timed_out=True))
        if self._outbox:
            self._place()
        else:
            self._refused_since = math.inf

    def _place(self) -> None:
        """Start hosts for the workers that have none."""
        hosted = {worker for link in self._links for worker in link.workers}
        unplaced = [worker for worker in self._outbox.keys() - hosted if not self.processes[worker].death]
        if not unplaced:
            return
        try:
            hosts = self._needs.place(unplaced, _link.nodes())
        except LimitError as error:
            self._refuse(unplaced, error)
            return
        for node, workers in hosts:
            shares = self.shares[workers.start : workers.stop]
            recipe = self._recipe._replace(envs=range(shares[0].start, shares[-1].stop))
            setup = Setup(recipe, workers, shares, self._options, *self._surroundings)
            self._links.append(HostLink(node, self._needs.of(len(workers)), setup))
            for worker in workers:
                self.processes[worker].node = node.name

    def _refuse(self, workers: Sequence[int], error: LimitError) -> None:
        """Give up on finding room for `workers`, once that has failed for a while."""
        self._refused_since = min(self._refused_since, now := perf_counter())
        if now - self._refused_since > _ROOM_SECONDS:
            self._refused_since = math.inf
            if not self._has_restarted:
                raise error
            for worker in workers:
                self._on_death(worker, Death("found no room", str(error), "its restart"))

    def _lose(self, link: HostLink, error: Exception) -> None:
        cause = error.cause if isinstance(error, RayTaskError) else None
        if isinstance(cause, LimitError) and not self._has_restarted:
            raise LimitError(f"On node {link.node}: {cause}") from None
        reason = plain(f"Ray reports: {str(error).strip()[-_REASON_CHARACTERS:]}")
        if link.is_up:
            self._report_lost(link, Death("was lost with its Ray actor", reason))
        elif isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False):
            advice = f"{reason}\nEvery node needs the same version of envpool-svc."
            self._report_lost(link, Death("had a Ray actor that failed to start", advice))
        else:
            # The node has gone, or filled up, since it was chosen. The commands still wait for another.
            link.kill()
            self._links.remove(link)
            text = f"{self._needs.text(len(link.workers))} for {numbered('worker', link.workers)}"
            self._refuse(link.workers, LimitError(f"Node {link.node} did not grant {text}. {reason}"))

    def _report_lost(self, link: HostLink, death: Death) -> None:
        link.kill()
        for worker in link.workers:
            phase = "step" if self.is_busy(worker) else "idle"
            if self.pending[worker]:
                phase = _PHASES.get(type(self.pending[worker][-1]), "set-up")
            self.processes[worker].node = link.node
            self._on_death(worker, death._replace(phase=phase))
        self._links.remove(link)

    def _on_death(self, worker: int, death: Death) -> None:
        if not self.processes[worker].death:
            self.processes[worker].death = death
            self._events.append((worker, death))
