"""The engine, which every interface steps through."""

from __future__ import annotations

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from envpool_svc.common import numbered, remedies, require_timeout, unpickle
from envpool_svc.engine._lifecycle import Lifecycle
from envpool_svc.engine._reports import again, require_agreement
from envpool_svc.engine._states import (
    ANY_BUT_LEASED,
    CALLED,
    DUE,
    FAILED,
    FINISHED,
    INTERRUPTED,
    LEASED,
    READY,
    UNSET,
)
from envpool_svc.engine._supervisor import Supervisor
from envpool_svc.engine._units import BatchUnits, Units
from envpool_svc.engine._work import Codec, Work
from envpool_svc.engine.config import Options
from envpool_svc.engine.inputs import ActionCheck, options_list, packed, seed_list, select
from envpool_svc.engine.stats import Timeline, Trace
from envpool_svc.engine.transports import Transport
from envpool_svc.errors import EnvError, EnvPoolError, PoolStateError, PoolTimeoutError
from envpool_svc.protocol import (
    DEFERRED_AUTORESET,
    DONE,
    IS_INIT,
    NO_AUTORESET,
    STEP_PAST_END,
    Key,
    Rows,
    Schema,
)
from envpool_svc.protocol.marks import StepMarks
from envpool_svc.protocol.messages import Abandon, Collected, Objects, Reset
from envpool_svc.runner.random_actions import RandomActions
from envpool_svc.specs.internal import NEXT_STEP, Description

if TYPE_CHECKING:
    from envpool_svc.engine._crashes import Crashes

_log = logging.getLogger("envpool_svc")
_Result = TypeVar("_Result")
_STEPS_FINISHED_ENVS = (DEFERRED_AUTORESET, STEP_PAST_END)
_LEAVES_ENVS_FINISHED = (NO_AUTORESET, *_STEPS_FINISHED_ENVS)


class Engine(Lifecycle):
    """Steps envs through a transport. All work reaches the workers through `submit`.

    `step`, `send`, `recv`, `reset` and `request` are whole calls. A loop of its own, such as a rollout, makes
    them inside `hold`, with a Codec that has `holds_envs`.

    Attributes:
        table: the current row of every env, out of which callers copy what they want.
        device: where the interfaces that deal in tensors put them.
        timeline: the times of the stepping calls.
        sends: how many steps have been submitted. It tells a caller whether anyone else has stepped.
        attributes: for each env, the pickled arguments of each `set_attr`, by name.
        on_reset: functions to call with the rows whose episodes are about to be replaced.
        loans: the envs that are lent.
    """

    def __init__(
        self, transport: Transport, options: Options, crashes: Crashes | None, device: Any, sync_timing: bool
    ) -> None:
        """Build the envs and allocate their table. The transport is closed if that fails."""
        self._transport, self._tickets = transport, transport.tickets
        super().__init__(supervisor := Supervisor(transport, options, crashes))
        self.shares, self.num_envs = transport.shares, transport.shares[-1].stop
        self.all_envs = range(self.num_envs)
        self.is_concurrent, self.is_remote = options.concurrent, transport.is_remote
        self.can_record = transport.can_record
        self.seeds, self.attributes = supervisor.seeds, supervisor.restarts.attributes
        self.table, self.warnings, self.loans = supervisor.table, supervisor.warnings, supervisor.loans
        self.marks = StepMarks(self.num_envs)
        self.on_reset: list[Callable[[Rows], None]] = [self.marks.advance]
        self.device, self._has_device = device, str(device) != "cpu"
        self.sends = 0
        self._parts: dict[Any, Any] = {}
        try:
            self._start(options)
            self.timeline = Timeline(transport, self.table, supervisor.restarts.counts, device, sync_timing)
            supervisor.on_span = self.timeline.add_span
        except BaseException:
            self.close(deliver_warnings=False)
            raise

    def _start(self, options: Options) -> None:
        supervisor, shares = self._supervisor, self.shares
        for worker in range(len(shares)):
            supervisor.launch(worker)
        self._wait_until(lambda: any(self._transport.pending), self.all_envs)
        self._report(None)
        described = supervisor.descriptions
        self.units = units = BatchUnits(shares, described) if options.batched else Units(shares)
        self.descriptions: list[Description] = []
        for owner in units.owners(None):
            self.descriptions += [described[owner]] * len(units.envs_of(owner))
        require_agreement(self.descriptions[0], described)
        self.layout = layout = supervisor.lay_out(self.descriptions[0])
        self.schema = Schema(layout, supervisor.info_keys)
        full = options.validate == "full"
        self.checks = [ActionCheck(field, layout, self.descriptions, full) for field in layout.actions]
        supervisor.attach(layout, full)
        self.random = RandomActions(layout, self.table, self.descriptions, shares)
        self._action_keys = list(enumerate(field.key for field in layout.actions))
        self._has_object_actions = not all(field.shared for field in layout.actions)
        self._settle(None)
        self._report(None)

    # What callers may know.

    @property
    def restart_count(self) -> int:
        return sum(self._supervisor.restarts.counts)

    @property
    def object_keys(self) -> list[Key]:
        """The columns of objects that the workers keep up to date here."""
        keys = self.layout.object_keys
        return keys if self._supervisor.settings.whole_infos else keys[:-1]

    def pid(self, worker: int) -> int | None:
        """Return a worker's process id. One that is just being restarted has none."""
        return self._transport.processes[worker].pid

    def select(self, indices: Any, key: str = "env_indices") -> Rows:
        """Return checked env indices."""
        return select(indices, self.num_envs, key)

    def listed(self, rows: Rows) -> Sequence[int]:
        """Return `rows` as Python's ints."""
        return self.all_envs if rows is None else rows.tolist()

    def envs_in(self, *states: int) -> np.ndarray:
        """Return the envs that are in one of `states`."""
        return self._states.envs_in(*states)

    def due(self) -> np.ndarray:
        """Return the envs whose step is in flight, or whose result is waiting."""
        return self._tickets.due()

    def count_due(self) -> int:
        """Return how many envs `due` would return."""
        return 0 if self._tickets.all_taken() else self._tickets.count_due()

    def part(self, make: Callable[[Engine], _Result]) -> _Result:
        """Return the pool's one `make(engine)`, which is made on first use and dropped by `close`.

        Whatever holds columns of the table is such a part, so that closing the pool unmaps the segment.
        """
        if make not in self._parts:
            # A part may first be needed inside a call, as when a pool that has loaded a state steps at once.
            if self.unusable:
                self.require_usable()
            self._parts[make] = make(self)
        return self._parts[make]

    # Whole calls.

    def step(self, codec: Codec, given: Any) -> Any:
        """Step the envs of an input, wait for them all, and return the codec's result."""
        now = self.timeline.now
        with self.lock:
            try:
                began, rows = self._send(codec, given, True)
                sent = now()
                self._wait(rows)
                arrived = now()
                result = codec.decode(rows)
                self.timeline.record(began, sent, arrived, now())
                self.release(rows)
                return result
            except EnvPoolError as error:
                remedies.reword(error, codec.remedies)
                raise

    def send(self, codec: Codec, given: Any) -> None:
        """Start a step of the envs of an input."""
        with self.lock:
            try:
                began, _ = self._send(codec, given, False)
                self.timeline.record_send(began, self.timeline.now())
                self.end()
            except EnvPoolError as error:
                remedies.reword(error, codec.remedies)
                raise

    def recv(
        self, codec: Codec, least: int, most: int | None, timeout: float | None = None, among: Rows = None
    ) -> Any:
        """Wait for `least` steps `among` some envs, and return the result for the earliest `most`."""
        with self.lock:
            try:
                began = self.timeline.now()
                if not codec.holds_envs:
                    self.require_free()
                return self._receive(codec, self._take(least, most, timeout, among), began)
            except EnvPoolError as error:
                remedies.reword(error, codec.remedies)
                raise

    def finish(self, codec: Codec, rows: Rows) -> Any:
        """Wait for the steps of just `rows`, and return the codec's result. The caller holds the lock."""
        began = self.timeline.now()
        self.begin()
        self._wait(rows)
        return self._receive(codec, rows, began)

    def reset(
        self,
        rows: Rows,
        seed: Any = None,
        options: Any = None,
        own_remedies: Mapping[str, str] = {},
        *,
        temporary: bool = False,
    ) -> None:
        """Reset envs, after waiting for and discarding their steps in flight.

        A `temporary` seed, which is an evaluation's, holds only until the env's next reset.
        """
        with self.lock:
            try:
                if not temporary:  # An evaluation holds the envs itself.
                    self.require_free()
                self._reset(rows, *self.units.reset_arguments(rows, seed, options), temporary)
            except EnvPoolError as error:
                remedies.reword(error, own_remedies)
                raise

    def request(self, label: str, rows: Rows, make: Callable[[Sequence[int]], Any]) -> list[Any]:
        """Send each worker `make(its owners among rows)`, and return the answer for each unit."""
        supervisor, owners = self._supervisor, self.units.owners(rows)
        rows = np.array(owners, np.intp)
        with self.lock:
            self.begin(beside_stream=True)
            self._settle(rows)
            supervisor.lost_call = None
            # A fault of a step in flight keeps waiting for recv(), apart from the faults of this call.
            step_faults = supervisor.pop_faults(rows)
            requests = {worker: make(own) for worker, own in self._transport.by_worker(rows).items()}
            self.submit(Work(rows, mode=None, requests=requests))
            self._settle(rows)
            faults = supervisor.pop_faults(rows)
            supervisor.faults.update(step_faults)
            answers, supervisor.answers = supervisor.answers, {}
            self.end()
            supervisor.warnings.deliver()
            if supervisor.lost_call:
                raise again(supervisor.lost_call)
            if faults:
                raise remedies.advised(supervisor.reports.env_error(faults), remedies.STILL_USABLE)
        try:
            return [unpickle(answers[env]) for env in owners]
        except Exception as error:
            raise EnvError(f"The result of {label} cannot be unpickled here: {error!r}", owners) from error

    def configure(self, **settings: Any) -> None:
        """Change fields of `messages.Settings` in every worker."""
        with self.lock:
            self.begin(beside_stream=True)
            self._supervisor.configure(**settings)
            self.end()

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Record the block, and write it to `path` however it ends.

        Raises:
            OSError: `path` cannot be written. The block does not run.
            PoolStateError: the pool is closed, or is being traced already.
        """
        with self.lock:
            self.require_usable()
            if self.timeline.trace:
                raise PoolStateError("This pool is being traced already. End that trace first.")
            trace = Trace(self.shares, path)
            self.timeline.set_trace(trace)
        try:
            self.configure(spans=True)
            yield
        finally:
            # A pool that is closed or broken has no workers left to tell.
            with contextlib.closing(trace), self.lock, contextlib.suppress(EnvPoolError):
                self.timeline.set_trace(None)
                self.configure(spans=False)

    def poll(self) -> None:
        """Take in what has arrived, and raise if a worker has died while the pool was idle."""
        self.begin()
        self._supervisor.pump(0)
        self._wait_until(lambda: 0)
        self.end()

    def close(self, deliver_warnings: bool = True) -> None:
        """End the workers."""
        self.background = None
        self._parts.clear()
        super().close(deliver_warnings)

    def limit_closing(self, seconds: float) -> None:
        """Have `close` end the workers `seconds` from now, whatever their envs are doing."""
        self._transport.close_deadline = monotonic() + seconds

    # The parts of a call.

    def require(self, rows: Rows, *also: int, beside_stream: bool = False) -> None:
        """Raise unless the pool is usable, and `rows` are ready or in one of the states `also`."""
        self.begin(beside_stream)
        self.end()
        self._states.require(rows, also)

    def require_single_envs(self, call: str) -> None:
        """Raise if the envs are batched, so that `call` cannot treat them one by one."""
        if self.layout.is_batched:
            raise PoolStateError(
                f"{call} works on envs one by one, which batched envs cannot do. Use rollout() or "
                "evaluate(), or make the pool from single envs, without batched=True."
            )

    def submit(self, work: Work) -> None:
        """Send work to the workers, inside a call that has begun. This never blocks, and checks nothing."""
        rows, mode, actions = work.rows, work.mode, work.actions
        if actions:
            for at, key in self._action_keys:
                self.table[key][... if rows is None else rows] = actions[at]
        if mode is not None and self._supervisor.restarts.limit:
            self._supervisor.restarts.keep_rows(rows, mode)
        if work.requests:
            for worker, request in work.requests.items():
                self._transport.request(worker, request)
        if mode is not None:
            self._tickets.issue(rows)
            self._transport.step(rows, mode)
            self.sends += 1
            self.marks.advance(rows)
            if mode in _LEAVES_ENVS_FINISHED:
                self._states.may_be_finished = True

    def _wait(self, rows: Rows) -> None:
        """Wait for the steps of `rows`, and raise their faults."""
        supervisor, tickets = self._supervisor, self._tickets
        if rows is not None:
            self._wait_until(lambda: tickets.count_in_flight(rows), rows)
        elif not tickets.all_done():
            self._wait_until(None, self.all_envs)
        if supervisor.faults or supervisor.warnings.pending:
            self._report(rows, remedies.RESUME)
            self.begin()

    def _take(self, least: int, most: int | None, timeout: float | None, among: Rows = None) -> Rows:
        """Begin a call, wait for `least` steps, and return up to `most` envs, the earliest first."""
        require_timeout(timeout)
        supervisor, tickets = self._supervisor, self._tickets
        self.begin()
        if supervisor.loans:
            among = np.setdiff1d(self.listed(among), list(supervisor.loans))
        due = tickets.count_due(among)
        if not tickets.all_done():
            self._await_some(least, due, timeout, among)
        if supervisor.faults or supervisor.warnings.pending:
            self._report(None, remedies.RESUME)
            self.begin()
        if least <= due == self.num_envs <= (most or due) and tickets.all_done():
            return None
        try:
            rows = self.units.finished(tickets, least, most, among)
        except ValueError:
            self.end()
            raise
        if len(rows) < least:
            self.end()
            raise self._too_few(least, due, len(rows), timeout, among)
        return None if len(rows) == self.num_envs else rows

    def await_background(self) -> None:
        """Wait for any rollout that the workers are running."""
        self.begin(beside_stream=True)
        self.end()

    def wait_for_job(self) -> dict[int, Collected] | Exception:
        """Wait for the workers' rollout, inside a call. Return their parts, or else the error that ended it.

        The first fault stops all workers, after the step that they are in.
        """
        supervisor = self._supervisor
        errors: list[Exception] = []

        def missing() -> int:
            try:
                supervisor.warnings.deliver()
            except Warning as warning:  # An `error` filter has raised it.
                errors.append(warning)
            has_failed = supervisor.faults or any(part.error for part in supervisor.collected.values())
            return 0 if has_failed or errors else self._tickets.count_in_flight()

        self._wait_until(missing)
        supervisor.configure(collect=None)  # Any request stops a job.
        self._wait_until(None)
        try:
            self._wait(None)
        except (EnvPoolError, Warning) as error:
            self._busy = True
            errors.insert(0, error)
        self._tickets.take(None)
        parts, supervisor.collected = supervisor.collected, {}
        return errors.pop(0) if errors else parts

    def release(self, rows: Rows) -> None:
        """End a call that has copied the results of `rows`."""
        self._tickets.take(rows)
        self.end()

    def pack_objects(self, rows: Rows, actions: Sequence[np.ndarray]) -> dict[int, Objects]:
        """Return, by worker, the pickles of the actions that are objects. This needs no lock."""
        requests: dict[int, Objects] = {}
        for field, values in zip(self.layout.actions, actions, strict=True):
            if not field.shared:
                for env, value in zip(self.listed(rows), values, strict=True):
                    write = (field.key, env, packed(f"The action of env {env}", value))
                    requests.setdefault(self._transport.worker_of[env], Objects([])).writes.append(write)
        return requests

    # States that remote calls and checkpoints change.

    def waive_first_reset(self) -> None:
        """Let envs step that have never been reset. Whether that is an error is then up to them."""
        if not self.loans:
            self._states.stored[self._states.stored == UNSET] = READY

    def abandon(self, rows: Rows, cause: str = "Loading a state") -> None:
        """Wait for and discard the steps of `rows`, which need a reset from now until `resume`."""
        self.require_free()
        self._discard_steps(rows, cause)
        self._states.stored[... if rows is None else rows] = INTERRUPTED
        self.end()

    def resume(self, rows: Rows, ready: Sequence[bool]) -> None:
        """Note that `rows` have been loaded. Those that were not `ready` when saved need a reset."""
        self._states.stored[... if rows is None else rows] = np.where(ready, READY, UNSET)
        if self.units.autoreset != NEXT_STEP:
            self._states.may_be_finished |= bool((self.table[DONE] & ~self.table[IS_INIT]).any())

    def cancel_lent(self, envs: Sequence[int]) -> None:
        """Cancel the `async` calls of lent envs whose results nobody wants. The envs then need a reset."""
        if self.is_concurrent and envs:
            rows = np.array(envs, np.intp)
            requests = {worker: Abandon(own) for worker, own in self._transport.by_worker(rows).items()}
            self.begin()
            self.submit(Work(rows, mode=None, requests=requests))
            self.end()

    def _send(self, codec: Codec, given: Any, waits: bool) -> tuple[float, Rows]:
        """Start a step. Return when its dispatch began, and its envs."""
        began = self.timeline.now()
        if self._holder and not codec.holds_envs:
            self.require_free()
        self.begin()
        try:
            work = codec.encode(given)
            if self._has_device:
                began = self.timeline.now()  # Encoding has waited for the kernels of the caller's policy.
            work.mode = mode = codec.mode
            self.units.admit(work.rows, mode)
            self._states.require(work.rows, (FINISHED,) if mode in _STEPS_FINISHED_ENVS else ())
            if self._has_object_actions and work.requests is None:
                work.requests = self.pack_objects(work.rows, work.actions)
            codec.hold(work, waits)
        except BaseException:
            self.end()  # Nothing was sent, so no reset is needed even after Ctrl-C.
            raise
        self.submit(work)
        codec.prepare(work)
        return began, work.rows

    def _receive(self, codec: Codec, rows: Rows, began: float) -> Any:
        """End a call that has waited for the steps of `rows`, and return the codec's result."""
        now = self.timeline.now
        arrived, result = now(), codec.decode(rows)
        self.timeline.record_recv(began, arrived, now(), self.num_envs if rows is None else len(rows))
        self.release(rows)
        return result

    def _reset(self, rows: Rows, seed: Any, options: Any, temporary: bool) -> None:
        owners, whole = self.units.owners(rows), self.units.whole(rows)
        if whole is not None and whole is not rows:
            self.require(np.setdiff1d(whole, self.listed(rows), assume_unique=True), FINISHED)
        seeds = seed_list(seed, owners) if temporary else self.seeds.fill(owners, seed_list(seed, owners))
        given = dict(zip(owners, zip(seeds, options_list(options, owners), strict=True), strict=True))
        seeds_all = (rows is None or len(rows) == self.num_envs) and None not in seeds
        self._discard_steps(rows, "A reset")
        requests = {}
        for worker, own in self._transport.by_worker(rows).items():
            own_owners = self.units.owners(np.asarray(own))
            own_seeds = [given[env][0] for env in own_owners]
            entropy = None
            if seeds_all:
                entropy = self.seeds.entropy[worker] = (worker, *(seed or 0 for seed in own_seeds))
            requests[worker] = Reset(own, own_seeds, [given[env][1] for env in own_owners], entropy)
        self.seeds.keep(owners, seeds, temporary)
        self.random.seed(owners, seeds)
        self.submit(Work(rows, mode=None, requests=requests))
        self._settle(rows)
        self._states.stored[... if rows is None else rows] = READY
        self._report(whole, remedies.RESET_AGAIN)

    def _await_some(self, least: int, due: int, timeout: float | None, among: Rows) -> None:
        supervisor, tickets = self._supervisor, self._tickets
        if least == due == self.num_envs and timeout is None:
            self._wait_until(None, self.all_envs)
            return

        def missing() -> int:
            # Nothing more can arrive if too few are due, but an error that has arrived still comes first.
            if supervisor.faults:
                return tickets.count_in_flight()
            return least - due + self.units.count_in_flight(tickets, among) if due >= least else 0

        if missing() <= 0 or timeout is not None:
            supervisor.pump(0)
        self._wait_until(missing, self.all_envs, math.inf if timeout is None else monotonic() + timeout)

    def _discard_steps(self, rows: Rows, cause: str) -> None:
        """Begin a call that replaces the episodes of `rows`."""
        lent = [env for env in self.listed(rows) if env in self.loans] if self.loans else []
        if lent:
            self.require(rows, *ANY_BUT_LEASED)
            self.cancel_lent(lent)
        self.begin()
        self._settle(rows)
        self._tickets.take(rows)
        for env in lent:
            self.loans.pop(env).holder = None
        for forget in self.on_reset:
            forget(rows)
        if unreported := self._supervisor.pop_faults(rows):
            _log.warning(self._supervisor.reports.env_error(unreported, f"{cause} discarded that step."))

    def _settle(self, rows: Rows) -> None:
        """Wait until the workers of `rows` have nothing left to do that these envs would wait behind."""
        workers, pending = list(self._transport.by_worker(rows)), self._transport.pending
        if self.is_concurrent:
            self._wait_until(lambda: self._tickets.count_in_flight(rows) or any(pending[w] for w in workers))
        else:
            self._wait_until(lambda: any(map(self._transport.is_busy, workers)))

    def _report(self, rows: Rows, remedy: str = "") -> None:
        """End the call, issue warnings, and raise the faults of `rows`."""
        supervisor = self._supervisor
        # This comes before the call ends, since a warning may raise, and such envs must not step then.
        self._states.stored[list(supervisor.faults)] = FAILED
        self.end()
        supervisor.warnings.deliver()
        if not supervisor.faults:
            return
        self.begin()
        if faults := supervisor.pop_faults(rows):
            lost = [env for env, fault in faults.items() if not fault.after_step]
            self._tickets.take(np.array(lost, np.intp))
        self.end()
        if faults:
            remedy = remedies.RECV_THEN_RESUME if len(lost) < len(faults) else remedy
            error = supervisor.reports.env_error(faults)
            raise remedies.advised(error, remedy) if remedy else error

    def _too_few(self, least: int, due: int, arrived: int, timeout: float | None, among: Rows) -> Exception:
        if due < least:
            self._states.require(None, (DUE, FINISHED, UNSET, FAILED, CALLED, LEASED))
            return PoolStateError(
                f"recv() would wait for ever: it needs {least} results, and {due} steps are in flight. "
                "Call send() first, or lower min_get."
            )
        late = np.intersect1d(self._tickets.in_flight(), self.listed(among)).tolist()
        error = PoolTimeoutError(
            f"{arrived} of the {least} results asked for arrived within {timeout:g} s. Still "
            f"stepping: {numbered('env', late)}.",
            late,
        )
        return remedies.advised(error, remedies.RECV_AGAIN, " ")
