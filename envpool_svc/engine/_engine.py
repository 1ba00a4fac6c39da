"""The state of each env, and the calls that change it. Every face of a pool is a view of this."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

import numpy as np

from envpool_svc.common import numbered, remedies, require_timeout, unpickle
from envpool_svc.config import Options
from envpool_svc.engine import _reports
from envpool_svc.engine._agreement import require_agreement
from envpool_svc.engine._lifecycle import Lifecycle
from envpool_svc.engine._supervisor import Supervisor
from envpool_svc.errors import EnvError, PoolStateError, PoolTimeoutError
from envpool_svc.exchange import DONE, IS_INIT, Layout, Rows, Schema
from envpool_svc.exchange import messages as _messages
from envpool_svc.exchange.wire import AUTORESET, DEFERRED_AUTORESET
from envpool_svc.inputs import ActionCheck, options_list, packed, seed_list, select
from envpool_svc.specs import Composite
from envpool_svc.transports import Transport

_log = logging.getLogger("envpool_svc")

# The state of an env. DUE lasts until its result or error has been handed over.
READY, DUE, FINISHED, UNSET, FAILED, INTERRUPTED = range(6)
_WHY_NOT = {
    DUE: remedies.IS_IN_FLIGHT,
    FINISHED: remedies.IS_FINISHED,
    UNSET: remedies.IS_UNSET,
    FAILED: remedies.HAS_FAILED,
    INTERRUPTED: remedies.WAS_INTERRUPTED,
}


class Engine:
    """Steps envs through a transport. Callers hold `lock`, and copy what they want out of `columns`.

    Wherever `envs` is taken, it is a list from `select`, or None for all.
    """

    def __init__(self, transport: Transport, options: Options) -> None:
        """Build the envs and allocate their columns. The transport is closed if that fails."""
        self.supervisor = supervisor = Supervisor(transport, options.max_restarts)
        self.lifecycle = Lifecycle(supervisor)
        self.num_envs = len(supervisor.worker_of)
        self.all_envs = range(self.num_envs)
        self._all_list = list(self.all_envs)
        self._all_idle, self._all_in_flight = bytes(self.num_envs), bytes([DUE]) * self.num_envs
        self._states = bytearray([UNSET]) * self.num_envs
        self.sends = 0
        self._may_be_finished = False
        try:
            self._start(options)
        except BaseException:
            self.close(deliver_warnings=False)
            raise

    def _start(self, options: Options) -> None:
        supervisor = self.supervisor
        for worker in range(len(supervisor.shares)):
            supervisor.launch(worker)
        self.lifecycle.wait(lambda: not any(supervisor.owed), self.all_envs)
        self._report(self.all_envs)
        self.descriptions = [supervisor.descriptions[env] for env in self.all_envs]
        first = self.descriptions[0]
        require_agreement(first, supervisor.descriptions)
        info = Composite({**first.info, **options.info})
        self.layout = layout = Layout(first, info, self.num_envs, restarts=options.max_restarts > 0)
        self.schema = Schema(layout, supervisor.info_keys)
        full = options.validate == "full"
        self.checks = [ActionCheck(field, layout, self.descriptions, full) for field in layout.actions]
        self.table = supervisor.attach(layout, full)
        self._action_keys = list(enumerate(field.key for field in layout.actions))
        self._has_object_actions = not all(field.shared for field in layout.actions)
        self.lifecycle.settle(self.all_envs)
        self._report(self.all_envs)

    @property
    def lock(self) -> threading.RLock:
        return self.lifecycle.lock

    def select(self, indices: Any, key: str = "env_indices") -> Rows:
        """Return checked env indices."""
        return select(indices, self.num_envs, key)

    def listed(self, rows: Any) -> Sequence[int]:
        """Return `rows` as Python ints."""
        return self.all_envs if rows is None else rows.tolist() if isinstance(rows, np.ndarray) else rows

    def envs_in(self, *states: int) -> np.ndarray:
        """Return the envs that are in one of `states`."""
        return np.array([env for env, state in enumerate(self._states) if state in states], np.intp)

    def due(self) -> np.ndarray:
        """Return the envs whose result has not been taken."""
        return self.envs_in(DUE)

    def is_all_due(self) -> bool:
        """Whether no env's result has been taken."""
        return self._states == self._all_in_flight

    def require_usable(self) -> None:
        """Raise unless the pool is usable."""
        self.begin()
        self.end()

    def end(self) -> None:
        """End a call."""
        self.lifecycle.busy = False

    def require(self, envs: Any, *also: int) -> None:
        """Raise unless the pool is usable, and `envs` are idle or in one of the states `also`."""
        self.require_usable()
        self._check(envs, also)

    def admit(self, rows: Rows, actions: Sequence[Any], mode: int) -> Any:
        """Raise unless `rows` can step, and pickle their actions that are objects."""
        self._check(rows, (FINISHED,) if mode == DEFERRED_AUTORESET else ())
        return self._pack_objects(rows, actions) if self._has_object_actions else None

    def _check(self, envs: Any, also: Sequence[int]) -> None:
        states = self._states
        if states == self._all_idle:
            return
        if bad := [env for env in self.listed(envs) if states[env] and states[env] not in also]:
            alike = [env for env in bad if states[env] == states[bad[0]]]
            error = PoolStateError(numbered("env", alike), alike)
            raise remedies.advised(error, _WHY_NOT[states[bad[0]]], ": ")

    def reset(self, envs: Any, seed: Any = None, options: Any = None) -> list[int | None]:
        """Reset `envs`, after waiting for and discarding their steps in flight. Return their seeds."""
        envs, supervisor = self.listed(envs), self.supervisor
        seeds = seed_list(seed, envs)
        given = dict(zip(envs, zip(seeds, options_list(options, envs), strict=True), strict=True))
        seeds_all = len(envs) == self.num_envs and None not in seeds
        self.begin()
        self.lifecycle.settle(envs)
        supervisor.ready[:] = [env for env in supervisor.ready if env not in given]
        if unreported := {env: supervisor.faults.pop(env) for env in envs if env in supervisor.faults}:
            _log.warning(_reports.env_error(unreported, supervisor.transport, "A reset discarded that step."))
        for worker, own in supervisor.by_worker(envs).items():
            own_seeds = [given[env][0] for env in own]
            entropy = (worker, *(seed or 0 for seed in own_seeds)) if seeds_all else None
            supervisor.restarts.keep_seeds(worker, own, own_seeds, entropy)
            supervisor.submit(
                worker, _messages.Reset(own, own_seeds, [given[env][1] for env in own], entropy)
            )
        self.lifecycle.settle(envs)
        for env in envs:
            self._states[env] = FAILED if env in supervisor.faults else READY
        self.lifecycle.busy = False
        return seeds

    def report(self, envs: Any) -> None:
        """Raise what the last `reset` of `envs` left to raise: an env's error, or a warning."""
        self._report(self.listed(envs), remedies.RESET_AGAIN)

    def submit(self, rows: Rows, actions: Sequence[Any], objects: Any, mode: int) -> None:
        """Start a step that `admit` has passed."""
        supervisor, envs = self.supervisor, None if rows is None else rows.tolist()
        self.lifecycle.busy = False
        self.begin()
        for at, key in self._action_keys:
            self.table[key][... if rows is None else rows] = actions[at]
        if supervisor.restarts.most:
            supervisor.restarts.keep_rows(envs)
        if objects:
            for worker, message in objects.items():
                supervisor.submit(worker, message)
        supervisor.step(envs, mode)
        if envs is None:
            self._states[:] = self._all_in_flight
        else:
            for env in envs:
                self._states[env] = DUE
        self.sends += 1
        if mode != AUTORESET:
            self._may_be_finished = True

    def wait(self, envs: Any) -> None:
        """Wait for the steps of `envs`."""
        if envs is not None or not self.supervisor.await_all() or self.lifecycle.unusable:
            self._collect(envs if envs is None else envs.tolist())

    def take(self, least: int, most: int | None, timeout: float | None, among: Rows) -> Rows:
        """Wait for `least` steps to finish, and return up to `most` envs, the earliest first."""
        require_timeout(timeout)
        supervisor, wanted = self.supervisor, set(self.listed(among))
        self.begin()
        in_flight = len(wanted.intersection(self.due().tolist()))

        def ready() -> list[int]:
            return [env for env in supervisor.ready if env in wanted]

        deadline = math.inf if timeout is None else monotonic() + timeout
        supervisor.pump(0)
        # Nothing more can arrive if too few are in flight, but an error that is due still comes first.
        self.lifecycle.wait(
            lambda: (
                not any(supervisor.owed) if supervisor.faults else len(ready()) >= least or in_flight < least
            ),
            self.all_envs,
            deadline,
            enough=least,
        )
        self._report(self.all_envs, remedies.RESUME)
        if in_flight < least:
            self.require(None, DUE, FINISHED, UNSET, FAILED)
            raise PoolStateError(
                f"recv() would wait for ever: it needs {least} results, and {in_flight} steps are in flight. "
                "Call send() first, or lower min_get."
            )
        if len(ready()) < least:
            late = sorted(wanted.intersection(self.due().tolist()).difference(ready()))
            error = PoolTimeoutError(
                f"{len(ready())} of the {least} results asked for arrived within {timeout:g} s. Still "
                f"stepping: {numbered('env', late)}.",
                late,
            )
            raise remedies.advised(error, remedies.RECV_AGAIN, " ")
        self.lifecycle.busy = True
        taken = ready()[:most]
        supervisor.ready[:] = [env for env in supervisor.ready if env not in taken]
        return None if len(taken) == self.num_envs else np.array(taken, np.intp)

    def poll(self) -> None:
        """Raise if a worker has died while the pool was idle."""
        self.begin()
        self.supervisor.pump(0)
        self.lifecycle.wait(lambda: True)
        self.lifecycle.busy = False

    def apply(
        self, label: str, function: Callable[..., Any], envs: Any, arguments: Sequence[bytes]
    ) -> list[Any]:
        """Return `function(env, *unpickled arguments)` for each of `envs`, run where the env is."""
        given = dict(zip(self.listed(envs), arguments, strict=True))
        code = _messages.pack(function)
        with self.lock:
            return self._ask(
                label, envs, lambda own: _messages.Call(own, code, [given[env] for env in own], label)
            )

    def infos(self, envs: Any, final: bool) -> list[dict[str, Any]]:
        """Return the whole info dict of each env's current input, or of its last episode's end."""
        with self.lock:
            return self._ask("infos()", envs, lambda own: _messages.Infos(own, final))

    def configure(self, **settings: Any) -> None:
        """Change fields of `_messages.Settings` in every worker."""
        self.begin()
        self.supervisor.configure(**settings)
        self.lifecycle.busy = False

    def close(self, deliver_warnings: bool = True) -> None:
        """End the workers."""
        self.lifecycle.close(deliver_warnings)

    def begin(self) -> None:
        lifecycle = self.lifecycle
        if lifecycle.unusable or lifecycle.busy:
            lifecycle.require_usable()
            self._states[:] = bytes([INTERRUPTED]) * self.num_envs
            self.supervisor.start_over()
        lifecycle.busy = True

    def _collect(self, envs: Any) -> None:
        supervisor, ready, wanted = self.supervisor, self.supervisor.ready, set(self.listed(envs))
        if any(self._states[env] != DUE for env in wanted):
            self.lifecycle.busy = False
            raise PoolStateError("A signal handler used the pool during this step. Set a flag there instead.")
        self.lifecycle.wait(
            lambda: not wanted.difference(ready, supervisor.faults), wanted, enough=len(wanted)
        )
        if supervisor.faults or supervisor.warnings.pending:
            self._report(self.listed(envs), remedies.RESUME)
            self.lifecycle.busy = True
        ready[:] = () if envs is None else [env for env in ready if env not in wanted]

    def _report(self, envs: Iterable[int], remedy: str = "") -> None:
        """End the busy stretch, issue warnings, and raise the faults of `envs`."""
        supervisor = self.supervisor
        self.lifecycle.busy = False
        supervisor.warnings.deliver()
        if supervisor.faults and (failed := [env for env in envs if env in supervisor.faults]):
            error = _reports.env_error({env: supervisor.faults[env] for env in failed}, supervisor.transport)
            self.lifecycle.busy = True
            for env in failed:
                self._states[env] = FAILED
                del supervisor.faults[env]
            self.lifecycle.busy = False
            raise remedies.advised(error, remedy) if remedy else error

    def release(self, envs: Any) -> None:
        states = self._states
        if envs is None:
            states[:] = self._all_idle
        else:
            for env in envs:
                states[env] = READY
        if self._may_be_finished and 1 in (done := self.table[DONE]).tobytes():
            finished = np.flatnonzero(done & ~self.table[IS_INIT]).tolist()
            for env in finished if envs is None else set(envs.tolist()).intersection(finished):
                states[env] = FINISHED
        self.lifecycle.busy = False

    def _ask(self, label: str, envs: Any, message: Callable[[list[int]], Any]) -> list[Any]:
        envs, supervisor = self.listed(envs), self.supervisor
        self.begin()
        self.lifecycle.settle(envs)
        supervisor.lost_call = None
        # A fault of a step in flight keeps waiting for recv(), apart from the faults of this call.
        step_faults = {env: supervisor.faults.pop(env) for env in envs if env in supervisor.faults}
        for worker, own in supervisor.by_worker(envs).items():
            supervisor.submit(worker, message(own))
        self.lifecycle.settle(envs)
        faults = {env: supervisor.faults.pop(env) for env in envs if env in supervisor.faults}
        supervisor.faults.update(step_faults)
        answers, supervisor.answers = supervisor.answers, {}
        self._report(())
        if supervisor.lost_call:
            raise _reports.again(supervisor.lost_call)
        if faults:
            raise remedies.advised(_reports.env_error(faults, supervisor.transport), remedies.STILL_USABLE)
        try:
            return [unpickle(answers[env]) for env in envs]
        except Exception as error:
            raise EnvError(f"The result of {label} cannot be unpickled here: {error!r}", envs) from error

    def _pack_objects(self, envs: Any, actions: Sequence[np.ndarray]) -> dict[int, Any]:
        messages: dict[int, _messages.Objects] = {}
        for field, values in zip(self.layout.actions, actions, strict=True):
            for env, value in () if field.shared else zip(self.listed(envs), values, strict=True):
                write = (field.key, env, packed(f"The action of env {env}", value))
                messages.setdefault(self.supervisor.worker_of[env], _messages.Objects([])).writes.append(
                    write
                )
        return messages
