"""The state of each env, and the calls that change it. Every face of a pool is a view of this."""

from __future__ import annotations

import copy
import inspect
import itertools
import logging
import math
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

import numpy as np

from envpool_svc._text import numbered
from envpool_svc._unpickling import unpickle
from envpool_svc.engine import _arguments, _reports
from envpool_svc.engine._actions import ActionCheck
from envpool_svc.engine._agreement import require_agreement
from envpool_svc.engine._crew import Crew
from envpool_svc.engine._options import Options
from envpool_svc.engine._transport import Transport
from envpool_svc.errors import EnvError, EnvPoolError, PoolStateError, PoolTimeoutError
from envpool_svc.exchange import _layout, _messages
from envpool_svc.exchange._layout import Layout
from envpool_svc.exchange._schema import Schema
from envpool_svc.exchange._wire import AUTORESET
from envpool_svc.specs import Composite

_log = logging.getLogger("envpool_svc")

# The state of an env. IN_FLIGHT lasts until its result or error has been handed over.
IDLE, IN_FLIGHT, FINISHED, UNSET, FAILED, INTERRUPTED = range(6)
_WHY_NOT = {
    IN_FLIGHT: "a step is in flight, or its result is waiting. Call recv() first",
    FINISHED: "the episode has ended. Call reset(env_indices=...), or use step_and_maybe_reset()",
    UNSET: "not reset yet. Call reset() first",
    FAILED: "failed earlier. Call reset(env_indices=error.env_indices) first",
    INTERRUPTED: "a call was interrupted. Call reset() first",
}
# After a first fault, others get this long to finish or to fail alike, so that one error tells all.
_FAULT_GRACE_SECONDS = 0.5
_DEATH_GRACE_SECONDS = 0.1
_RESUME = (
    "reset(env_indices=error.env_indices) resumes the failed envs, and recv() has any other envs' results."
)
_RESET_AGAIN = (
    "reset(env_indices=error.env_indices) tries them again, and observe() has any other envs' inputs."
)

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    """Steps envs through a transport. Callers hold `lock`, and copy what they want out of `columns`.

    Wherever `envs` is taken, it is a list from `select`, or None for all.
    """

    def __init__(self, transport: Transport, options: Options) -> None:
        """Build the envs and allocate their columns. The transport is closed if that fails."""
        self.lock = threading.RLock()
        self.crew = crew = Crew(transport, options.max_restarts)
        self.num_envs = len(crew.worker_of)
        self.all_envs = range(self.num_envs)
        self._all_list = list(self.all_envs)
        self._all_idle, self._all_in_flight = bytes(self.num_envs), bytes([IN_FLIGHT]) * self.num_envs
        self._states = bytearray([UNSET]) * self.num_envs
        self.sends = 0
        self._action_columns: list[tuple[int, np.ndarray]] = []
        self._may_be_finished = False
        self._unusable: EnvPoolError | None = None
        self._is_closed = False
        self._closing = False
        # Set while the bookkeeping is in motion. Found set, it shows that an interrupt cut a call short.
        self._busy = False
        _engines.add(self)
        try:
            self._start(options)
        except BaseException:
            self.close(deliver_warnings=False)
            raise

    def _start(self, options: Options) -> None:
        crew = self.crew
        for worker in range(len(crew.shares)):
            crew.launch(worker)
        self._wait(lambda: not any(crew.owed), self.all_envs)
        self._report(self.all_envs, "")
        self.descriptions = [crew.descriptions[env] for env in self.all_envs]
        first = self.descriptions[0]
        require_agreement(first, crew.descriptions)
        info = Composite({**first.info, **options.info})
        self.layout = layout = Layout(first, info, self.num_envs, restarts=options.max_restarts > 0)
        self.schema = Schema(layout, crew.info_keys)
        full = options.validate == "full"
        self.checks = [ActionCheck(field, layout, self.descriptions, full) for field in layout.actions]
        self.columns = crew.attach(layout, full)
        self._action_columns = [(at, self.columns[field.key]) for at, field in enumerate(layout.actions)]
        self._has_object_actions = not all(field.shared for field in layout.actions)
        self._settle(self.all_envs)
        self._report(self.all_envs, "")

    def select(self, indices: Any, key: str = "env_indices") -> list[int] | None:
        """Return checked env indices as a list, or None if they are all envs in order."""
        if indices is None:
            return None
        envs = _arguments.env_list(indices, self.num_envs, key)
        return None if envs == self._all_list else envs

    def envs_in(self, *states: int) -> list[int]:
        """Return the envs that are in one of `states`."""
        self._enter()
        self._busy = False
        return [env for env, state in enumerate(self._states) if state in states]

    def is_all_idle(self) -> bool:
        """Whether `require(None)` would pass with nothing to do."""
        return self._states == self._all_idle and not (self._unusable or self._busy)

    def require(self, envs: Sequence[int] | None, *also: int) -> None:
        """Raise unless the pool is usable, and `envs` are idle or in one of the states `also`."""
        if self._unusable or self._busy:
            self._enter()
            self._busy = False
        states = self._states
        if states == self._all_idle:
            return
        if bad := [env for env in self._listed(envs) if states[env] and states[env] not in also]:
            alike = [env for env in bad if states[env] == states[bad[0]]]
            raise PoolStateError(f"{numbered('env', alike)}: {_WHY_NOT[states[bad[0]]]}.", alike)

    def reset(self, envs: Sequence[int] | None, seed: Any = None, options: Any = None) -> list[int | None]:
        """Reset `envs`, after waiting for and discarding their steps in flight. Return their seeds."""
        envs, crew = self._listed(envs), self.crew
        seeds = _arguments.seed_list(seed, envs)
        given = dict(zip(envs, zip(seeds, _arguments.options_list(options, envs), strict=True), strict=True))
        seeds_all = len(envs) == self.num_envs and None not in seeds
        self._enter()
        self._settle(envs)
        crew.ready[:] = [env for env in crew.ready if env not in given]
        if unreported := {env: crew.faults.pop(env) for env in envs if env in crew.faults}:
            _log.warning(_reports.env_error(unreported, crew.transport, "A reset discarded that step."))
        for worker, own in crew.by_worker(envs).items():
            own_seeds = [given[env][0] for env in own]
            entropy = (worker, *(seed or 0 for seed in own_seeds)) if seeds_all else None
            crew.restarts.keep_seeds(worker, own, own_seeds, entropy)
            crew.submit(worker, _messages.Reset(own, own_seeds, [given[env][1] for env in own], entropy))
        self._settle(envs)
        for env in envs:
            self._states[env] = FAILED if env in crew.faults else IDLE
        self._busy = False
        return seeds

    def report(self, envs: Sequence[int] | None) -> None:
        """Raise what the last `reset` of `envs` left to raise: an env's error, or a warning."""
        self._report(self._listed(envs), _RESET_AGAIN)

    def send(self, envs: Sequence[int] | None, actions: Sequence[np.ndarray], mode: int = AUTORESET) -> None:
        """Start a step. `actions` holds the results of `checks`, and `require` has passed for `envs`."""
        crew = self.crew
        objects = self._pack_objects(envs, actions) if self._has_object_actions else None
        self._busy = True
        rows = ... if envs is None else np.array(envs, np.intp)
        for at, column in self._action_columns:
            column[rows] = actions[at]
        if crew.restarts.most:
            crew.restarts.keep_rows(envs)
        if objects:
            for worker, message in objects.items():
                crew.submit(worker, message)
        if envs is None:
            crew.step_all(mode)
            self._states[:] = self._all_in_flight
        else:
            crew.step(envs, mode)
            for env in envs:
                self._states[env] = IN_FLIGHT
        self.sends += 1
        if mode != AUTORESET:
            self._may_be_finished = True
        self._busy = False

    def wait(self, envs: Sequence[int] | None) -> None:
        """Wait for the steps of `envs`, which were sent, and take their results."""
        self._enter()
        if envs is not None or not self.crew.await_all():
            self._collect(envs)
        self._hand_over(envs)

    def take(self, least: int, most: int | None, timeout: float | None) -> list[int] | None:
        """Wait for `least` steps to finish, and take the results of up to `most`, the earliest first."""
        crew, ready = self.crew, self.crew.ready
        self._enter()
        in_flight = self._states.count(IN_FLIGHT)
        deadline = math.inf if timeout is None else monotonic() + timeout
        crew.pump(0)
        # Nothing more can arrive if too few are in flight, but an error that is due still comes first.
        self._wait(
            lambda: not any(crew.owed) if crew.faults else len(ready) >= least or in_flight < least,
            self.all_envs,
            deadline,
        )
        self._report(self.all_envs, _RESUME)
        if in_flight < least:
            self.require(None, IN_FLIGHT, FINISHED, UNSET, FAILED)
            raise PoolStateError(
                f"recv() would wait for ever: it needs {least} results, and {in_flight} steps are in flight. "
                "Call send() first, or lower min_get."
            )
        if len(ready) < least:
            late = sorted(set(self.envs_in(IN_FLIGHT)).difference(ready))
            raise PoolTimeoutError(
                f"{len(ready)} of the {least} results asked for arrived within {timeout:g} s. Still "
                f"stepping: {numbered('env', late)}. Nothing is lost: call recv() again.",
                late,
            )
        self._busy = True
        taken = ready[:most]
        del ready[:most]
        envs = None if len(taken) == self.num_envs else taken
        self._hand_over(envs)
        return envs

    def check_workers(self) -> None:
        """Raise if a worker has died while the pool was idle."""
        self._enter()
        self.crew.pump(0)
        self._wait(lambda: True)
        self._busy = False

    def apply(
        self, label: str, function: Callable[..., Any], envs: Sequence[int] | None, arguments: Sequence[bytes]
    ) -> list[Any]:
        """Return `function(env, *unpickled arguments)` for each of `envs`, run where the env is."""
        given = dict(zip(self._listed(envs), arguments, strict=True))
        packed = _messages.pack(function)
        return self._ask(
            label, envs, lambda own: _messages.Call(own, packed, [given[env] for env in own], label)
        )

    def infos(self, envs: Sequence[int] | None, final: bool) -> list[dict[str, Any]]:
        """Return the whole info dict of each env's current input, or of its last episode's end."""
        return self._ask("infos()", envs, lambda own: _messages.Infos(own, final))

    def configure(self, **settings: Any) -> None:
        """Change fields of `_messages.Settings` in every worker."""
        self._enter()
        self.crew.configure(**settings)
        self._busy = False

    def close(self, deliver_warnings: bool = True) -> None:
        """End the workers. A call that waits in another thread raises PoolStateError."""
        if self._is_closed:
            return
        self._unusable, self._closing = PoolStateError("The pool is closed."), True
        # From a signal handler, this is left to the call that was interrupted.
        if not self._is_reentered():
            self._end_workers()
            if deliver_warnings:
                self.crew.warnings.deliver()

    def _end_workers(self) -> None:
        has_lock = self.lock.acquire(timeout=1)
        try:
            if not self._is_closed:
                self._is_closed = True
                self._action_columns.clear()
                self.crew.close()
        finally:
            if has_lock:
                self.lock.release()

    def _is_reentered(self) -> bool:
        """Whether another call of this engine is further down this thread's stack."""
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        is_ours = (frame.f_globals is globals() and frame.f_locals.get("self") is self for frame in frames)
        return sum(ours for ours, _ in itertools.groupby(is_ours)) > 1

    def _listed(self, envs: Sequence[int] | None) -> Sequence[int]:
        return self.all_envs if envs is None else envs

    def _enter(self) -> None:
        if self._unusable:
            raise _again(self._unusable)
        if self._busy:
            if self._is_reentered():
                raise PoolStateError(
                    "A signal handler cannot use the pool during another call. Set a flag there."
                )
            self._states[:] = bytes([INTERRUPTED]) * self.num_envs
            self.crew.start_over()
        self._busy = True

    def _wait(
        self, finished: Callable[[], bool], watched: Iterable[int] = (), deadline: float = math.inf
    ) -> None:
        """Wait until `finished`, `deadline`, or soon after one of `watched` fails. Raise a fatal fault."""
        crew = self.crew
        while not (finished() or crew.deaths or crew.fatal or self._unusable):
            now = monotonic()
            if crew.faults and not crew.faults.keys().isdisjoint(watched):
                deadline, watched = min(deadline, now + _FAULT_GRACE_SECONDS), ()
            if now >= deadline:
                break
            crew.pump(min(deadline - now, 1.0))
        if not self._unusable and (crew.deaths or crew.fatal):
            self._unusable = crew.fatal or self._death_error()
        if self._closing:
            self._end_workers()
        if self._unusable:
            raise _again(self._unusable)

    def _collect(self, envs: Sequence[int] | None) -> None:
        crew, ready = self.crew, self.crew.ready
        is_well = envs is None
        while is_well and len(ready) < self.num_envs:
            if is_well := not (crew.faults or crew.deaths or crew.fatal or self._unusable):
                crew.pump(math.inf)
        wanted = set() if is_well else set(self._listed(envs))
        if not is_well or crew.fatal:
            self._wait(lambda: not wanted.difference(ready, crew.faults), wanted)
        if crew.faults or crew.warnings.pending:
            self._report(self._listed(envs), _RESUME)
            self._busy = True
        ready[:] = () if envs is None else [env for env in ready if env not in wanted]

    def _death_error(self) -> EnvPoolError:
        crew = self.crew
        deadline = monotonic() + _DEATH_GRACE_SECONDS
        while len(crew.deaths) < len(crew.shares) and (left := deadline - monotonic()) > 0:
            crew.pump(left)
        if not hasattr(self, "columns"):
            remedy = "The pool did not start."
        elif crew.restarts.most:
            remedy = f"All {crew.restarts.most} restarts are used up. Close this pool and make a new one."
        else:
            remedy = "Close this pool and make a new one. With max_restarts, a pool carries on after this."
        return _reports.death_error(crew.deaths, crew.transport, remedy)

    def _settle(self, envs: Sequence[int]) -> None:
        owed = [self.crew.owed[worker] for worker in self.crew.by_worker(envs)]
        self._wait(lambda: not any(owed))

    def _report(self, envs: Iterable[int], remedy: str) -> None:
        """End the busy stretch, issue warnings, and raise the faults of `envs`."""
        crew = self.crew
        self._busy = False
        crew.warnings.deliver()
        if crew.faults and (failed := [env for env in envs if env in crew.faults]):
            error = _reports.env_error({env: crew.faults[env] for env in failed}, crew.transport, remedy)
            self._busy = True
            for env in failed:
                self._states[env] = FAILED
                del crew.faults[env]
            self._busy = False
            raise error

    def _hand_over(self, envs: Sequence[int] | None) -> None:
        states = self._states
        if envs is None:
            states[:] = self._all_idle
        else:
            for env in envs:
                states[env] = IDLE
        if self._may_be_finished and 1 in (done := self.columns[_layout.DONE]).tobytes():
            finished = np.flatnonzero(done & ~self.columns[_layout.IS_INIT]).tolist()
            for env in finished if envs is None else set(envs).intersection(finished):
                states[env] = FINISHED
        self._busy = False

    def _ask(self, label: str, envs: Sequence[int] | None, message: Callable[[list[int]], Any]) -> list[Any]:
        envs, crew = self._listed(envs), self.crew
        self._enter()
        self._settle(envs)
        crew.lost_call = None
        # A fault of a step in flight keeps waiting for recv(), apart from the faults of this call.
        step_faults = {env: crew.faults.pop(env) for env in envs if env in crew.faults}
        for worker, own in crew.by_worker(envs).items():
            crew.submit(worker, message(own))
        self._settle(envs)
        faults = {env: crew.faults.pop(env) for env in envs if env in crew.faults}
        crew.faults.update(step_faults)
        answers, crew.answers = crew.answers, {}
        self._report((), "")
        if crew.lost_call:
            raise _again(crew.lost_call)
        if faults:
            raise _reports.env_error(faults, crew.transport, "The pool is still usable.")
        try:
            return [unpickle(answers[env]) for env in envs]
        except Exception as error:
            raise EnvError(f"The result of {label} cannot be unpickled here: {error!r}", envs) from error

    def _pack_objects(self, envs: Sequence[int] | None, actions: Sequence[np.ndarray]) -> dict[int, Any]:
        messages: dict[int, _messages.Objects] = {}
        for field, values in zip(self.layout.actions, actions, strict=True):
            for env, value in () if field.shared else zip(self._listed(envs), values, strict=True):
                write = (field.key, env, _arguments.packed(f"The action of env {env}", value))
                messages.setdefault(self.crew.worker_of[env], _messages.Objects([])).writes.append(write)
        return messages


def _again(error: EnvPoolError) -> EnvPoolError:
    # A copy, so that the stored error holds no traceback, and with it no caller's frames.
    fresh = copy.copy(error)
    fresh.__cause__ = error.__cause__
    return fresh


def _disown_in_child() -> None:
    for engine in _engines:
        engine.lock = threading.RLock()
        engine._is_closed = True
        engine._unusable = PoolStateError(
            "This pool belongs to the process that made it, not to a fork of it."
        )


os.register_at_fork(after_in_child=_disown_in_child)
