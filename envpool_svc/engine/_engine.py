"""The state of each env, and the calls that change it. Every face of a pool is a view of this."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

import numpy as np

from envpool_svc.common import numbered, require_timeout, unpickle
from envpool_svc.config import Options
from envpool_svc.engine import _arguments, _remedies, _reports
from envpool_svc.engine._actions import ActionCheck
from envpool_svc.engine._agreement import require_agreement
from envpool_svc.engine._crew import Crew
from envpool_svc.engine._guard import Guard
from envpool_svc.errors import EnvError, PoolStateError, PoolTimeoutError
from envpool_svc.exchange import _layout
from envpool_svc.exchange import messages as _messages
from envpool_svc.exchange._layout import Layout
from envpool_svc.exchange._schema import Schema
from envpool_svc.exchange.wire import AUTORESET
from envpool_svc.specs import Composite
from envpool_svc.transports import Transport

_log = logging.getLogger("envpool_svc")

# The state of an env. IN_FLIGHT lasts until its result or error has been handed over.
IDLE, IN_FLIGHT, FINISHED, UNSET, FAILED, INTERRUPTED = range(6)
_WHY_NOT = {
    IN_FLIGHT: _remedies.IS_IN_FLIGHT,
    FINISHED: _remedies.IS_FINISHED,
    UNSET: _remedies.IS_UNSET,
    FAILED: _remedies.HAS_FAILED,
    INTERRUPTED: _remedies.WAS_INTERRUPTED,
}


class Engine:
    """Steps envs through a transport. Callers hold `lock`, and copy what they want out of `columns`.

    Wherever `envs` is taken, it is a list from `select`, or None for all.
    """

    def __init__(self, transport: Transport, options: Options) -> None:
        """Build the envs and allocate their columns. The transport is closed if that fails."""
        self.crew = crew = Crew(transport, options.max_restarts)
        self.guard = Guard(crew)
        self.num_envs = len(crew.worker_of)
        self.all_envs = range(self.num_envs)
        self._all_list = list(self.all_envs)
        self._all_idle, self._all_in_flight = bytes(self.num_envs), bytes([IN_FLIGHT]) * self.num_envs
        self._states = bytearray([UNSET]) * self.num_envs
        self.sends = 0
        self._may_be_finished = False
        try:
            self._start(options)
        except BaseException:
            self.close(deliver_warnings=False)
            raise

    def _start(self, options: Options) -> None:
        crew = self.crew
        for worker in range(len(crew.shares)):
            crew.launch(worker)
        self.guard.wait(lambda: not any(crew.owed), self.all_envs)
        self._report(self.all_envs)
        self.descriptions = [crew.descriptions[env] for env in self.all_envs]
        first = self.descriptions[0]
        require_agreement(first, crew.descriptions)
        info = Composite({**first.info, **options.info})
        self.layout = layout = Layout(first, info, self.num_envs, restarts=options.max_restarts > 0)
        self.schema = Schema(layout, crew.info_keys)
        full = options.validate == "full"
        self.checks = [ActionCheck(field, layout, self.descriptions, full) for field in layout.actions]
        self.columns = crew.attach(layout, full)
        self._action_keys = list(enumerate(field.key for field in layout.actions))
        self._has_object_actions = not all(field.shared for field in layout.actions)
        self.guard.settle(self.all_envs)
        self._report(self.all_envs)

    @property
    def lock(self) -> threading.RLock:
        return self.guard.lock

    def select(self, indices: Any, key: str = "env_indices") -> list[int] | None:
        """Return checked env indices as a list, or None if they are all envs in order."""
        if indices is None:
            return None
        envs = _arguments.env_list(indices, self.num_envs, key)
        return None if envs == self._all_list else envs

    def listed(self, envs: Sequence[int] | None) -> Sequence[int]:
        """Return `envs`, with None spelt out."""
        return self.all_envs if envs is None else envs

    def envs_in(self, *states: int) -> list[int]:
        """Return the envs that are in one of `states`."""
        self._enter()
        self.guard.busy = False
        return [env for env, state in enumerate(self._states) if state in states]

    def is_all_idle(self) -> bool:
        """Whether `require(None)` would pass with nothing to do."""
        return self._states == self._all_idle and not (self.guard.unusable or self.guard.busy)

    def require(self, envs: Sequence[int] | None, *also: int) -> None:
        """Raise unless the pool is usable, and `envs` are idle or in one of the states `also`."""
        if self.guard.unusable or self.guard.busy:
            self._enter()
            self.guard.busy = False
        states = self._states
        if states == self._all_idle:
            return
        if bad := [env for env in self.listed(envs) if states[env] and states[env] not in also]:
            alike = [env for env in bad if states[env] == states[bad[0]]]
            error = PoolStateError(numbered("env", alike), alike)
            raise _remedies.advised(error, _WHY_NOT[states[bad[0]]], ": ")

    def reset(self, envs: Sequence[int] | None, seed: Any = None, options: Any = None) -> list[int | None]:
        """Reset `envs`, after waiting for and discarding their steps in flight. Return their seeds."""
        envs, crew = self.listed(envs), self.crew
        seeds = _arguments.seed_list(seed, envs)
        given = dict(zip(envs, zip(seeds, _arguments.options_list(options, envs), strict=True), strict=True))
        seeds_all = len(envs) == self.num_envs and None not in seeds
        self._enter()
        self.guard.settle(envs)
        crew.ready[:] = [env for env in crew.ready if env not in given]
        if unreported := {env: crew.faults.pop(env) for env in envs if env in crew.faults}:
            _log.warning(_reports.env_error(unreported, crew.transport, "A reset discarded that step."))
        for worker, own in crew.by_worker(envs).items():
            own_seeds = [given[env][0] for env in own]
            entropy = (worker, *(seed or 0 for seed in own_seeds)) if seeds_all else None
            crew.restarts.keep_seeds(worker, own, own_seeds, entropy)
            crew.submit(worker, _messages.Reset(own, own_seeds, [given[env][1] for env in own], entropy))
        self.guard.settle(envs)
        for env in envs:
            self._states[env] = FAILED if env in crew.faults else IDLE
        self.guard.busy = False
        return seeds

    def report(self, envs: Sequence[int] | None) -> None:
        """Raise what the last `reset` of `envs` left to raise: an env's error, or a warning."""
        self._report(self.listed(envs), _remedies.RESET_AGAIN)

    def send(self, envs: Sequence[int] | None, actions: Sequence[Any], mode: int = AUTORESET) -> None:
        """Start a step. `actions` holds the results of `checks`, and `require` has passed for `envs`."""
        crew = self.crew
        if self.guard.unusable:  # A signal handler may have closed the pool since.
            self.guard.require_usable()
        objects = self._pack_objects(envs, actions) if self._has_object_actions else None
        self.guard.busy = True
        rows = ... if envs is None else np.array(envs, np.intp)
        for at, key in self._action_keys:
            self.columns[key][rows] = actions[at]
        if crew.restarts.most:
            crew.restarts.keep_rows(envs)
        if objects:
            for worker, message in objects.items():
                crew.submit(worker, message)
        crew.step(envs, mode)
        if envs is None:
            self._states[:] = self._all_in_flight
        else:
            for env in envs:
                self._states[env] = IN_FLIGHT
        self.sends += 1
        if mode != AUTORESET:
            self._may_be_finished = True
        self.guard.busy = False

    def wait(self, envs: Sequence[int] | None) -> None:
        """Wait for the steps of `envs`, which were sent, and take their results."""
        self._enter()
        if envs is not None or not self.crew.await_all() or self.guard.unusable:
            self._collect(envs)
        self._hand_over(envs)

    def take(self, least: int, most: int | None, timeout: float | None) -> list[int] | None:
        """Wait for `least` steps to finish, and take the results of up to `most`, the earliest first."""
        require_timeout(timeout)
        crew, ready = self.crew, self.crew.ready
        self._enter()
        in_flight = self._states.count(IN_FLIGHT)
        deadline = math.inf if timeout is None else monotonic() + timeout
        crew.pump(0)
        # Nothing more can arrive if too few are in flight, but an error that is due still comes first.
        self.guard.wait(
            lambda: not any(crew.owed) if crew.faults else len(ready) >= least or in_flight < least,
            self.all_envs,
            deadline,
            enough=least,
        )
        self._report(self.all_envs, _remedies.RESUME)
        if in_flight < least:
            self.require(None, IN_FLIGHT, FINISHED, UNSET, FAILED)
            raise PoolStateError(
                f"recv() would wait for ever: it needs {least} results, and {in_flight} steps are in flight. "
                "Call send() first, or lower min_get."
            )
        if len(ready) < least:
            late = sorted(set(self.envs_in(IN_FLIGHT)).difference(ready))
            error = PoolTimeoutError(
                f"{len(ready)} of the {least} results asked for arrived within {timeout:g} s. Still "
                f"stepping: {numbered('env', late)}.",
                late,
            )
            raise _remedies.advised(error, _remedies.RECV_AGAIN, " ")
        self.guard.busy = True
        taken = ready[:most]
        del ready[:most]
        envs = None if len(taken) == self.num_envs else taken
        self._hand_over(envs)
        return envs

    def check_workers(self) -> None:
        """Raise if a worker has died while the pool was idle."""
        self._enter()
        self.crew.pump(0)
        self.guard.wait(lambda: True)
        self.guard.busy = False

    def apply(
        self, label: str, function: Callable[..., Any], envs: Sequence[int] | None, arguments: Sequence[bytes]
    ) -> list[Any]:
        """Return `function(env, *unpickled arguments)` for each of `envs`, run where the env is."""
        given = dict(zip(self.listed(envs), arguments, strict=True))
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
        self.guard.busy = False

    def close(self, deliver_warnings: bool = True) -> None:
        """End the workers."""
        self.guard.close(deliver_warnings)

    def _enter(self) -> None:
        guard = self.guard
        if guard.unusable or guard.busy:
            guard.require_usable()
            self._states[:] = bytes([INTERRUPTED]) * self.num_envs
            self.crew.start_over()
        guard.busy = True

    def _collect(self, envs: Sequence[int] | None) -> None:
        crew, ready, wanted = self.crew, self.crew.ready, set(self.listed(envs))
        if any(self._states[env] != IN_FLIGHT for env in wanted):
            self.guard.busy = False
            raise PoolStateError("A signal handler used the pool during this step. Set a flag there instead.")
        self.guard.wait(lambda: not wanted.difference(ready, crew.faults), wanted, enough=len(wanted))
        if crew.faults or crew.warnings.pending:
            self._report(self.listed(envs), _remedies.RESUME)
            self.guard.busy = True
        ready[:] = () if envs is None else [env for env in ready if env not in wanted]

    def _report(self, envs: Iterable[int], remedy: str = "") -> None:
        """End the busy stretch, issue warnings, and raise the faults of `envs`."""
        crew = self.crew
        self.guard.busy = False
        crew.warnings.deliver()
        if crew.faults and (failed := [env for env in envs if env in crew.faults]):
            error = _reports.env_error({env: crew.faults[env] for env in failed}, crew.transport)
            self.guard.busy = True
            for env in failed:
                self._states[env] = FAILED
                del crew.faults[env]
            self.guard.busy = False
            raise _remedies.advised(error, remedy) if remedy else error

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
        self.guard.busy = False

    def _ask(self, label: str, envs: Sequence[int] | None, message: Callable[[list[int]], Any]) -> list[Any]:
        envs, crew = self.listed(envs), self.crew
        self._enter()
        self.guard.settle(envs)
        crew.lost_call = None
        # A fault of a step in flight keeps waiting for recv(), apart from the faults of this call.
        step_faults = {env: crew.faults.pop(env) for env in envs if env in crew.faults}
        for worker, own in crew.by_worker(envs).items():
            crew.submit(worker, message(own))
        self.guard.settle(envs)
        faults = {env: crew.faults.pop(env) for env in envs if env in crew.faults}
        crew.faults.update(step_faults)
        answers, crew.answers = crew.answers, {}
        self._report(())
        if crew.lost_call:
            raise _reports.again(crew.lost_call)
        if faults:
            raise _remedies.advised(_reports.env_error(faults, crew.transport), _remedies.STILL_USABLE)
        try:
            return [unpickle(answers[env]) for env in envs]
        except Exception as error:
            raise EnvError(f"The result of {label} cannot be unpickled here: {error!r}", envs) from error

    def _pack_objects(self, envs: Sequence[int] | None, actions: Sequence[np.ndarray]) -> dict[int, Any]:
        messages: dict[int, _messages.Objects] = {}
        for field, values in zip(self.layout.actions, actions, strict=True):
            for env, value in () if field.shared else zip(self.listed(envs), values, strict=True):
                write = (field.key, env, _arguments.packed(f"The action of env {env}", value))
                messages.setdefault(self.crew.worker_of[env], _messages.Objects([])).writes.append(write)
        return messages
