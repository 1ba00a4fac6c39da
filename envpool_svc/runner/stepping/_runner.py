"""Carries out the parent's commands on one worker's envs. It does no I/O, so it also runs in-process."""

from __future__ import annotations

import functools
import gc
import pickle
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from envpool_svc.protocol import METERS, ROLLOUT, Layout, Table, messages
from envpool_svc.protocol.messages import pack
from envpool_svc.protocol.segment import CALL, ENV, IDLE, IMPORT, PHASE, RESET
from envpool_svc.runner import remote
from envpool_svc.runner.awaiting import awaited
from envpool_svc.runner.crashes.recorder import record, remote_call
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.stepping._batched import BatchedEnv
from envpool_svc.runner.stepping._envs import Envs
from envpool_svc.runner.stepping._episodes import Episodes
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._neighbours import Neighbours
from envpool_svc.runner.stepping._outbox import Outbox
from envpool_svc.runner.stepping._rollouts import Rollouts
from envpool_svc.runner.stepping._single import SingleEnvs


class Runner:
    """One worker's envs.

    Args:
        status: where the worker shows what it is doing.
        emit: sends a message to the parent.
        map_table: returns the table of a layout, cut to the given envs.
        prepare: called once with no envs built yet.
        seed_globals: seeds the process's global generators.
        load: unpickles what the parent sends.
        neighbours: given where the process has several Runners.

    Attributes:
        envs: their numbers in the pool.
        has_request: says whether the parent has sent something that has yet to be carried out.
    """

    def __init__(
        self,
        factories: Factories,
        status: memoryview[float],
        emit: Callable[[Any], None],
        map_table: Callable[[Layout, range], Table],
        prepare: Callable[[], object] = lambda: None,
        seed_globals: Callable[[Sequence[int] | None], None] = lambda entropy: None,
        load: Callable[[bytes], Any] = pickle.loads,
        neighbours: Neighbours | None = None,
    ) -> None:
        self._neighbours = neighbours or Neighbours()
        self._factories, self._status, self._emit, self._map_table = factories, status, emit, map_table
        self._prepare, self._seed_globals, self._load = prepare, seed_globals, load
        if unpickle_for := factories.unpickle_for:
            self._load = lambda data: unpickle_for(self.envs[int(status[ENV])], load, data)
        self._sends_spans = False
        self._rollouts: Any = None
        self.has_request: Callable[[], bool] = lambda: False
        self._take_envs(range(0), factories)

    def step(self, mode: int, envs: Sequence[int] | None = None) -> Sequence[int] | None:
        """Step some envs, or all. Return those that did not fail, with None again for all."""
        start, faults = self._sends_spans and perf_counter(), self._faults
        faults.in_step = True
        if mode == ROLLOUT:
            self._rollouts.step(envs and self._rows(envs))
        else:
            self._episodes.step(mode, envs and self._rows(envs))
        if self._envs.learners:
            self._envs.report_learned_if_due()
        if self._outbox.writes:
            self._outbox.flush()
        if start:
            name = "rollout" if mode == ROLLOUT and self._rollouts.has_job else "step"
            self._emit(messages.Span(name, start, perf_counter(), len(envs or self.envs)))
        self._status[PHASE] = IDLE
        if faults.failed:
            envs = [env for env in envs or self.envs if env not in faults.failed]
            faults.failed.clear()
        return envs

    def handle(self, request: Any) -> None:
        """Carry out a request from `messages`."""
        name, start = type(request).__name__.lower(), perf_counter()
        self._faults.in_step = False
        self._faults.failed.clear()
        getattr(self, f"_on_{name}")(request)
        if self._sends_spans and hasattr(request, "envs"):
            self._emit(messages.Span(name, start, perf_counter(), len(request.envs)))
        if self._outbox.writes:
            self._outbox.flush()
        self._status[PHASE] = IDLE

    def _rows(self, envs: Sequence[int]) -> Sequence[int]:
        first = self.envs.start
        if type(envs) is range:
            return range(envs.start - first, envs.stop - first)
        return [env - first for env in envs]

    def _on_build(self, build: messages.Build) -> None:
        factories = self._factories
        if build.records:
            factories = factories.finished_by(functools.partial(record, build.records))
        self._take_envs(build.envs, factories)
        with self._faults.attempt(0, IMPORT, "worker_init"):
            self._seed_globals(build.entropy)
            self._prepare()
            self._envs.build(self._envs.units)

    def _take_envs(self, envs: range, factories: Factories) -> None:
        self.envs, self._outbox = envs, Outbox(self._emit, envs)
        self._faults = Faults(self._status, self._outbox, envs, factories.batched)
        self._envs = Envs(envs, factories, self._faults, self._neighbours)

    def _on_attach(self, attach: messages.Attach) -> None:
        layout: Layout = self._load(attach.layout)
        self._table = self._faults.table = self._map_table(layout, self.envs)
        self._envs.find_learners(self._table)
        kind = BatchedEnv if layout.is_batched else SingleEnvs
        self._episodes: Episodes = kind(self._envs, layout, self._table, self._faults, attach.check_bounds)
        self._rollouts = Rollouts(
            self._episodes, layout, self._faults, self.envs, self.has_request, self._load
        )

    def _on_settings(self, settings: messages.Settings) -> None:
        self._outbox.send_whole_infos(settings.whole_infos)
        self._sends_spans = settings.spans
        self._rollouts.expect(settings.collect)
        self._emit(messages.Settled(settings.serial))

    def _on_objects(self, objects: messages.Objects) -> None:
        for key, env, data in objects.writes:
            try:
                self._table[key or ()][env - self.envs.start] = self._load(data)
            except Exception as error:
                self._fail_next_step(env - self.envs.start, error)

    def _on_instead(self, instead: messages.Instead) -> None:
        for request in instead.requests:
            work: Any = self._on_reset if type(request) is messages.Reset else self._on_call
            self._episodes.replace_next_step(self._rows(request.envs)[0], functools.partial(work, request))

    def _on_actions(self, given: messages.Actions) -> None:
        assert isinstance(self._episodes, SingleEnvs)
        try:
            self._episodes.given_actions[:] = [self._load(given.actions)]
        except Exception as error:
            for row in range(len(self.envs)):
                self._fail_next_step(row, error)

    def _on_reset(self, reset: messages.Reset) -> None:
        if reset.entropy is not None:
            self._seed_globals(reset.entropy)
        asked, units, seeds, options = self._rows(reset.envs), [], [], []
        for unit, seed, packed in zip(self._envs.units_of(asked), reset.seeds, reset.options, strict=True):
            if self._envs.objects[unit] is None:
                self._envs.build([unit])
                self._envs.restore(unit, self._load)
            if self._envs.objects[unit] is not None:
                with self._faults.attempt(unit, RESET):
                    options.append(self._load(packed))
                    units.append(unit)
                    seeds.append(seed)
        if units:
            self._episodes.reset(asked if self._factories.batched else units, seeds, options)

    def _on_call(self, call: messages.Call) -> None:
        for unit, arguments in zip(self._rows(call.envs), call.arguments, strict=True):
            with self._faults.attempt(unit, CALL, call.label):
                result = self._call(call, unit, arguments)
                self._emit(messages.Answer(self.envs[unit], pack(result), self._faults.in_step))
            if call.attribute or call.label in ("state_dict()", "load_state_dict()", "clone()"):
                self._envs.report_learned(unit)

    def _call(self, call: messages.Call, unit: int, arguments: bytes) -> Any:
        if isinstance(call.function, str):
            return getattr(self._episodes, call.function)(unit, *self._load(arguments))
        with remote_call(env := self._envs.objects[unit], call.function, arguments):
            function = self._load(call.function)
            if call.watch:
                on_move = functools.partial(self._emit, messages.Moved(self.envs[unit]))
                function = functools.partial(remote.watched, function, on_move)
            return awaited(function(env, *self._load(arguments)))

    def _on_revive(self, revive: messages.Revive) -> None:
        envs, rows = self._envs, self._rows(revive.envs)
        for key, values in revive.rows.items():
            self._table[key][rows] = values
        units = envs.units_of(rows)
        for unit, attributes, told in zip(units, revive.attributes, revive.learned, strict=True):
            self._episodes.mark_lost(unit)
            envs.keep_for_successor(unit, attributes, told, is_alive=revive.rebuild)
        if revive.rebuild:
            envs.close(units)
            # A finalizer of the old env must run now, and not take a simulator from the new one later.
            gc.collect()
            envs.build(units)
        for unit, seed in zip(units, revive.seeds, strict=True):
            self._outbox.resend_info(unit)
            envs.restore(unit, self._load)
            if seed is not None and envs.objects[unit] is not None:
                # Later resets go on from this seed, and remote calls meet an env that is ready.
                with self._faults.attempt(unit, RESET):
                    self._faults.turns.seed(unit, seed)
                    envs.objects[unit].reset(seed=seed)
        if revive.rebuild:
            self._emit(messages.Rebuilt(revive.envs[0], self._table[METERS].copy()))

    def _on_close(self, close: messages.Close) -> None:
        self._envs.close(self._envs.units if self.envs else ())
        if self._rollouts:
            self._rollouts.close()

    def _fail_next_step(self, row: int, error: Exception) -> None:
        report = functools.partial(self._faults.report, row, error, "unpickling its action")
        self._episodes.replace_next_step(self._faults.unit_of(row), report)
