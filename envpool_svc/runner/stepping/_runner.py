"""Carries out the parent's commands on one worker's envs. It does no I/O, so it also runs in-process."""

from __future__ import annotations

import contextlib
import functools
import gc
import pickle
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from envpool_svc.envs.snapshots import capture_learned, may_learn, restore_learned
from envpool_svc.protocol import METERS, RESTARTED, ROLLOUT, STEPS, Layout, Table, messages
from envpool_svc.protocol.messages import pack
from envpool_svc.protocol.segment import CALL, FACTORY, IDLE, IMPORT, PHASE, RESET
from envpool_svc.runner import remote
from envpool_svc.runner.awaiting import awaited
from envpool_svc.runner.crashes.recorder import record, remote_call
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.stepping._batched import BatchedEnv
from envpool_svc.runner.stepping._episodes import EnvGroup, Episodes
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._neighbours import Neighbours
from envpool_svc.runner.stepping._outbox import Outbox
from envpool_svc.runner.stepping._rollouts import Rollouts
from envpool_svc.runner.stepping._single import SingleEnvs

_MIN_STEPS, _MAX_STEPS = 16, 4096  # Between two reports of what wrappers have learned.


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
        self._attributes: dict[int, list[bytes]] = {}
        self._sends_spans = False
        self._rollouts: Any = None
        self.has_request: Callable[[], bool] = lambda: False
        self._take_envs(range(0))

    def step(self, mode: int, envs: Sequence[int] | None = None) -> Sequence[int] | None:
        """Step some envs, or all. Return those that did not fail, with None again for all."""
        start, faults = self._sends_spans and perf_counter(), self._faults
        faults.in_step = True
        if mode == ROLLOUT:
            self._rollouts.step(envs and self._rows(envs))
        else:
            self._episodes.step(mode, envs and self._rows(envs))
        if self._learning.rows:
            self._learning.tell_if_due()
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

    def _take_envs(self, envs: range) -> None:
        self.envs, self._outbox = envs, Outbox(self._emit, envs)
        self._faults = Faults(self._status, self._outbox, envs, self._factories.batched)
        parts = envs, self._factories, self._outbox, self._faults
        self._group: EnvGroup = (
            BatchedEnv(*parts) if self._factories.batched else SingleEnvs(*parts, self._neighbours)
        )

    def _rows(self, envs: Sequence[int]) -> Sequence[int]:
        first = self.envs.start
        return (
            range(envs.start - first, envs.stop - first)
            if type(envs) is range
            else [env - first for env in envs]
        )

    def _owners(self, rows: Sequence[int]) -> Sequence[int]:
        """Return the rows that hold the env objects of `rows`."""
        return [0] if self._group.is_batched else rows

    def _on_build(self, build: messages.Build) -> None:
        if build.records:
            self._factories = self._factories.finished_by(functools.partial(record, build.records))
        self._take_envs(build.envs)
        with self._faults.attempt(0, IMPORT, "worker_init"):
            self._seed_globals(build.entropy)
            self._prepare()
            self._group.build(range(len(build.envs)))

    def _on_attach(self, attach: messages.Attach) -> None:
        layout: Layout = self._load(attach.layout)
        self._table = self._faults.table = self._map_table(layout, self.envs)
        self._group.attach(layout, self._table, attach.check_bounds)
        self._learning = Learning(self._group.envs, self.envs, self._table, self._emit)
        self._episodes = Episodes(self._group, layout, self._table, self._faults)
        self._rollouts = Rollouts(
            self._episodes, layout, self._faults, self.envs, self.has_request, self._load
        )

    def _on_settings(self, settings: messages.Settings) -> None:
        self._outbox.send_whole_infos(settings.whole_infos, self._group.is_batched)
        self._sends_spans = settings.spans
        self._rollouts.expect(settings.collect)
        self._emit(messages.Settled(settings.serial))

    def _on_objects(self, objects: messages.Objects) -> None:
        for key, env, data in objects.writes:
            try:
                self._table[key or ()][env - self.envs.start] = self._load(data)
            except Exception as error:
                self._fail_next_step(self._owners([env - self.envs.start])[0], error)

    def _on_instead(self, instead: messages.Instead) -> None:
        for request in instead.requests:
            work: Any = self._on_reset if type(request) is messages.Reset else self._on_call
            self._episodes.replace_next_step(self._rows(request.envs)[0], functools.partial(work, request))

    def _on_actions(self, given: messages.Actions) -> None:
        try:
            self._group.give_actions(self._load(given.actions))
        except Exception as error:
            for row in range(len(self.envs)):
                self._fail_next_step(row, error)

    def _on_reset(self, reset: messages.Reset) -> None:
        if reset.entropy is not None:
            self._seed_globals(reset.entropy)
        asked, rows, seeds, options = self._rows(reset.envs), [], [], []
        for row, seed, packed in zip(self._owners(asked), reset.seeds, reset.options, strict=True):
            if self._group.envs[row] is None:
                self._group.build([row])
                self._restore_attributes(row)
            if self._group.envs[row] is not None:
                with self._faults.attempt(row, RESET):
                    options.append(self._load(packed))
                    rows.append(row)
                    seeds.append(seed)
        if rows:
            self._episodes.reset(asked if self._group.is_batched else rows, seeds, options)

    def _on_call(self, call: messages.Call) -> None:
        for row, arguments in zip(self._rows(call.envs), call.arguments, strict=True):
            env = self._group.envs[row]
            with self._faults.attempt(row, CALL, call.label), remote_call(env, call.function, arguments):
                function = self._load(call.function)
                if call.watch:
                    on_move = functools.partial(self._emit, messages.Moved(self.envs[row]))
                    function = functools.partial(remote.watched, function, on_move)
                result = function(env, *self._load(arguments))
                self._emit(messages.Answer(self.envs[row], pack(awaited(result)), self._faults.in_step))
            if call.attribute or call.label in ("state_dict()", "load_state_dict()", "clone()"):
                self._learning.tell(row)

    def _on_infos(self, infos: messages.Infos) -> None:
        for row in self._rows(infos.envs):
            with self._faults.attempt(row, CALL, "infos()"):
                self._emit(messages.Answer(self.envs[row], pack(self._group.info(row, infos.final))))

    def _on_saverows(self, save: messages.SaveRows) -> None:
        for row in self._rows(save.envs):
            self._emit(messages.Answer(self.envs[row], pack(self._episodes.save(row))))

    def _on_loadrows(self, load: messages.LoadRows) -> None:
        for row, saved in zip(self._rows(load.envs), load.saved, strict=True):
            self._episodes.load(row, self._load(saved))
            self._outbox.resend_info(row)
            self._emit(messages.Answer(self.envs[row], pack(None)))

    def _on_revive(self, revive: messages.Revive) -> None:
        rows = self._rows(revive.envs)
        for key, values in revive.rows.items():
            self._table[key][rows] = values
        self._episodes.mark_lost(self._owners(rows))
        for row, told in zip(self._owners(rows), revive.learned, strict=True):
            self._learning.keep(row, told, is_alive=revive.rebuild)
        if revive.rebuild:
            self._group.close(rows)
            # A finalizer of the old env must run now, and not take a simulator from the new one later.
            gc.collect()
            self._group.build(rows)
        for row, seed, attributes in zip(self._owners(rows), revive.seeds, revive.attributes, strict=True):
            self._attributes[row] = attributes
            self._outbox.resend_info(row)
            self._restore_attributes(row)
            if seed is not None and self._group.envs[row] is not None:
                # Later resets go on from this seed, and remote calls meet an env that is ready.
                with self._faults.attempt(row, RESET):
                    self._faults.turns.seed(row, seed)
                    self._group.envs[row].reset(seed=seed)

    def _on_close(self, close: messages.Close) -> None:
        self._group.close(range(len(self.envs)))
        if self._rollouts:
            self._rollouts.close()

    def _fail_next_step(self, row: int, error: Exception) -> None:
        self._episodes.replace_next_step(
            row, lambda: self._faults.report(row, error, "unpickling its action")
        )

    def _restore_attributes(self, row: int) -> None:
        if (env := self._group.envs[row]) is not None:
            with self._faults.attempt(row, FACTORY):
                for arguments in self._attributes.get(row, ()):
                    env.set_wrapper_attr(*self._load(arguments))
                self._learning.restore(row)


class Learning:
    """With `max_restarts`, gives a rebuilt env the statistics that its predecessor's wrappers had gathered.

    An env that has failed is asked itself. In case the worker dies, the parent is told whenever the number of
    steps has doubled, and at least every 4,096 steps.

    Attributes:
        rows: those whose envs have a wrapper that may learn.
    """

    def __init__(self, envs: list[Any], indices: range, table: Table, emit: Callable[[Any], None]) -> None:
        self._envs, self._indices, self._emit, self._steps = envs, indices, emit, table[METERS][:, STEPS]
        self.rows = {
            row for row, env in enumerate(envs) if RESTARTED in table and (env is None or may_learn(env))
        }
        self._due = _MIN_STEPS
        self._kept: dict[int, dict[int, bytes]] = {}

    def tell_if_due(self) -> None:
        """Tell the parent of every env, if enough steps have passed."""
        if (steps := int(self._steps.max())) >= self._due:
            self._due = steps + min(steps, _MAX_STEPS)
            for row in self.rows:
                self.tell(row)

    def tell(self, row: int) -> None:
        """Tell the parent what an env's wrappers have learned."""
        if wrappers := self._capture(row):
            self._emit(messages.Learned(self._indices[row], wrappers))

    def keep(self, row: int, told: dict[int, bytes], is_alive: bool) -> None:
        """Keep the latest statistics of an env that is about to be replaced."""
        self._kept[row] = told | (self._capture(row) if is_alive else {})

    def restore(self, row: int) -> None:
        """Give a new env what `keep` has kept."""
        if wrappers := self._kept.get(row):
            restore_learned(self._envs[row], wrappers)

    def _capture(self, row: int) -> dict[int, bytes]:
        with contextlib.suppress(Exception):  # An env that has failed may be in any condition.
            if row in self.rows and self._envs[row] is not None:
                return capture_learned(self._envs[row])
        return {}
