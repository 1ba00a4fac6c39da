"""Lends single envs to coroutines and threads, in NumPy alone."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import math
import os
import select
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from envpool_svc.common import remedies, require_count, unpickle
from envpool_svc.engine import UNSET, Engine, Loan, again
from envpool_svc.engine.inputs import as_numpy, bad_input, packed, packed_options, split_actions
from envpool_svc.engine.relays import pipe
from envpool_svc.errors import EnvError, EnvPoolError, PoolStateError, PoolTimeoutError
from envpool_svc.protocol import RESTARTED, REWARD, TERMINATED, TRUNCATED, WHOLE_INFO, Key, Table, infos
from envpool_svc.protocol import name as key_name
from envpool_svc.protocol.messages import Call, Objects, Reset, pack
from envpool_svc.runner import remote
from envpool_svc.runner.awaiting import ALARM_REFUSED, refused_alarms
from envpool_svc.specs import Composite, NonTensor, Spec
from envpool_svc.specs.internal import assemble, leaves

_CHECK_SECONDS = 0.05  # The longest sleep while anything can time out.
_JOIN_SECONDS = 1.0
# The seconds for which an env is not lent, by the number of its holders in a row that it has failed.
_PAUSES = (0.0, 0.0, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
_UNSET = "each holder of a lease must reset its env before it steps"
_FINISHED = "the episode has ended"
_FAILED = "its last step or reset has failed"
_ENDED = "This lease has ended. Use its env only inside its `with`."
_RESET_AGAIN = "Reset this env to go on. Other leases are not affected."
_REBUILT = "This env was rebuilt, and its episode is lost. Reset it to go on."

_Future = asyncio.Future[Any] | concurrent.futures.Future[Any]
ResetResult = tuple[Any, dict[str, Any]]
StepResult = tuple[Any, Any, bool, bool, dict[str, Any]]
_ResetReturn = TypeVar("_ResetReturn")
_StepReturn = TypeVar("_StepReturn")


class Lease:
    """Waits for a free env in `async with` or in a plain `with`, and gives it back however the block ends."""

    def __init__(self, lender: Lender, pool: object, timeout: float | None) -> None:
        self._lender, self._timeout = lender, timeout
        self._pool = pool  # The pool must live for as long as the lease does.
        self._holder: _Holder | None = None

    async def __aenter__(self) -> AsyncLeasedEnv:
        with self._waiting() as holder:
            await holder.ask(lambda: None)
        return LeasedEnv(holder, holder.ask)

    async def __aexit__(self, *exception: object) -> None:
        # Nothing is awaited here, so a second cancellation cannot keep the env from going back.
        self.__exit__()

    def __enter__(self) -> LeasedEnv[ResetResult, StepResult]:
        with self._waiting() as holder:
            holder.ask_and_wait(lambda: None)
        return LeasedEnv(holder, holder.ask_and_wait)

    def __exit__(self, *exception: object) -> None:
        if self._holder:
            self._lender.give_back(self._holder)
        self._holder = None

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[_Holder]:
        if self._holder:
            raise PoolStateError("This lease is in use. Call lease() once for each `with`.")
        self._holder = _Holder(self._lender, self._timeout)
        try:
            yield self._holder
        except BaseException:
            self.__exit__()
            raise


class LeasedEnv(Generic[_ResetReturn, _StepReturn]):
    """One env with Gymnasium's tuples. It does one thing at a time, and what it returns is the caller's.

    Inside `async with`, its methods return coroutines. Each raises EnvError, SpecError or WorkerDiedError
    if the env fails, or was lost to a restart.

    Attributes:
        env_index: the env's index in the pool.
    """

    def __init__(self, holder: _Holder, ask: Callable[[Callable[[], _Request]], Any]) -> None:
        self.env_index, self._engine, self._ask = holder.env, holder.lender.engine, ask

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> _ResetReturn:
        """Begin an episode, with Gymnasium's `seed` and `options`, and return `observation, info`."""
        return self._ask(lambda: self._reset_request(seed, options))

    def step(self, action: Any) -> _StepReturn:
        """Take one `action`, and return `observation, reward, terminated, truncated, info`.

        Raises:
            PoolStateError: no episode is under way.
            SpecError: the action does not fit the env's space. Nothing was sent.
        """
        return self._ask(lambda: self._step_request(action))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the env's method `name`, through any wrappers. An attribute that is no method is returned."""
        return self._ask(lambda: self._call_request(name, args, kwargs))

    def _reset_request(self, seed: int | None, options: Any) -> Reset:
        seed = None if seed is None else require_count("seed", seed, least=0)
        return Reset([self.env_index], [seed], [packed_options("options", options, whole_infos=True)], None)

    def _step_request(self, action: Any) -> _StepRequest:
        engine, envs, actions = self._engine, [self.env_index], []
        root, spec = engine.layout.action_root, engine.layout.description.action
        parts = split_actions(root, spec, [action]) if isinstance(spec, Composite) else {root: [action]}
        for check in engine.checks:
            if (batch := parts.get(check.field.key)) is None:
                raise bad_input(key_name(check.field.key), "a value", "no such key")
            actions.append(check(as_numpy(batch) if check.field.shared else batch, envs))
        return _StepRequest(actions, engine.pack_objects(np.array(envs, np.intp), actions))

    def _call_request(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        label = f"call({name!r})"
        arguments = packed(f"An argument of {label}", (name, args, kwargs))
        return Call([self.env_index], pack(remote.call), [arguments], label)

    def __repr__(self) -> str:
        return f"LeasedEnv(env_index={self.env_index})"


AsyncLeasedEnv = LeasedEnv[Coroutine[Any, Any, ResetResult], Coroutine[Any, Any, StepResult]]


class _StepRequest(NamedTuple):
    actions: list[np.ndarray]
    objects: dict[int, Objects]


_Request = _StepRequest | Reset | Call | None  # None asks for a free env.


@dataclass(slots=True)
class _Command:
    holder: _Holder
    request: _Request
    future: _Future
    is_abandoned: bool = False
    is_retry: bool = False


@dataclass(slots=True, eq=False)
class _Holder:
    """One lease, from its wait for an env until it has given that back. The methods run in the caller.

    Attributes:
        future: that of the latest command.
        lost: why the env that the holder has used is gone. It stays set until the next reset.
        has_called: whether calls may have set the env up, so that even a reset must report its loss.
    """

    lender: Lender
    timeout: float | None
    env: int = -1
    loan: Loan | None = None
    future: _Future | None = None
    why_no_step: str = _UNSET
    lost: EnvPoolError | None = None
    has_reset: bool = False
    has_called: bool = False
    is_over: bool = False

    async def ask(self, make_request: Callable[[], _Request]) -> Any:
        # The request is made only here, so that a bad argument raises where the call is awaited.
        future = asyncio.get_running_loop().create_future()
        self.lender.post(_Command(self, make_request(), future))
        return await future

    def ask_and_wait(self, make_request: Callable[[], _Request]) -> Any:
        try:
            threading.Condition(self.lender.engine.lock).notify()
        except RuntimeError:
            pass  # This thread does not hold the lock, which the lender needs.
        else:
            raise PoolStateError("A lease would wait for ever inside another call of its pool.")
        request, future = make_request(), concurrent.futures.Future[Any]()
        try:
            self.lender.post(_Command(self, request, future))
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, nobody waits for it any more.


class Lender:
    """Does all of the leases' work with the engine on a thread, so that `post` and `give_back` never block.

    The thread holds the engine's lock only to send and to collect, and sleeps while nothing is in flight.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        # This guards the six below. Garbage collection can end a lease on any thread, so it is re-entrant.
        self._mutex = threading.RLock()
        self._unsent: list[_Command] = []
        self._waiters: dict[_Holder, _Command] = {}
        self._deadlines: dict[_Holder, float] = {}
        self._returned: list[_Holder] = []
        self._is_woken = False
        self._thread: threading.Thread | None = None
        self._free = dict.fromkeys(engine.all_envs, 0.0)  # Each env, with the time at which its pause ends.
        self._failures = Counter[int]()  # For each env, the holders that it has failed since a good reset.
        self._in_flight: dict[int, _Command] = {}
        self._outcomes: list[tuple[_Command, Any]] = []
        self._has_begun = False

    def post(self, command: _Command) -> None:
        """Take a holder's command. Its future gets the result or the error."""
        holder = command.holder
        if holder.is_over:
            raise PoolStateError(_ENDED, [holder.env])
        # In a forked child the mutex may be held for ever.
        with contextlib.nullcontext() if self.engine.unusable else self._mutex:
            if error := self.engine.unusable:
                raise again(error)
            if holder.future and not holder.future.done():
                text = f"env {holder.env}: a leased env does one thing at a time. Wait for its last call."
                raise PoolStateError(text, [holder.env])
            holder.future = command.future
            if command.request is not None:
                self._unsent.append(command)
            else:
                self._waiters[holder] = command
                if holder.timeout is not None:
                    self._deadlines[holder] = monotonic() + holder.timeout
            if self._thread is None:
                self._woken, self._waker = pipe()
                self._thread = threading.Thread(target=self._serve, name="envpool-leases", daemon=True)
                self.engine.on_close.append(self._on_close)
                self._thread.start()
            self._wake()

    def give_back(self, holder: _Holder) -> None:
        """End a lease, or its wait. The env goes to the next waiter once it has nothing in flight."""
        with self._mutex:
            self._stop_waiting(holder)
            holder.is_over, loan, holder.loan = True, holder.loan, None
            if loan:
                loan.is_exclusive = False
                self._returned.append(holder)
                self._wake()

    def _stop_waiting(self, holder: _Holder) -> _Command | None:
        self._deadlines.pop(holder, None)
        return self._waiters.pop(holder, None)

    def _wake(self) -> None:
        with self._mutex:
            if not self._is_woken:
                self._is_woken = True
                self._waker.write(b"x")

    def _on_close(self) -> None:
        self._wake()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _serve(self) -> None:
        engine, woken = self.engine, self._woken.fileno()
        sleep = select.poll()
        sleep.register(woken, select.POLLIN)
        with contextlib.ExitStack() as stack:
            # With num_workers=0, the envs step on this thread.
            runs_envs = engine.pid(0) == os.getpid()
            self._refused_alarms = stack.enter_context(refused_alarms()) if runs_envs else []
            while not engine.unusable:
                try:
                    if self._in_flight or (self._waiters and self._free):
                        engine.idle(_CHECK_SECONDS, woken)
                    else:
                        sleep.poll(_CHECK_SECONDS * 1000 if self._deadlines else None)
                    self._advance()
                except BaseException as error:
                    self._fail_all(error)
                self._deliver()
        with self._mutex:
            self._is_woken = True  # From now on nobody writes to the pipe.
            self._woken.close()
            self._waker.close()
        self._fail_all(engine.unusable)
        self._deliver()

    def _advance(self) -> None:
        now = monotonic()
        with self._mutex:
            if self._is_woken:
                os.read(self._woken.fileno(), 1)
                self._is_woken = False
        # A waiter's timeout holds even while another thread has the lock for a long call.
        if self.engine.lock.acquire(timeout=_CHECK_SECONDS):
            try:
                self._take_back()
                self._collect()
                self._lend()
                self._send()
            finally:
                self.engine.lock.release()
        else:
            self._wake()
        with self._mutex:
            for holder, deadline in list(self._deadlines.items()):
                if deadline <= now and (command := self._stop_waiting(holder)):
                    text = f"None of the {self.engine.num_envs} envs became free in {holder.timeout:g} s."
                    self._outcomes.append((command, PoolTimeoutError(text)))

    def _take_back(self) -> None:
        """Free the envs of the leases that have ended. Whoever gets an env next discards its last result."""
        while self._returned:
            holder = self._returned.pop(0)
            env, pause = holder.env, 0.0
            if holder.why_no_step == _FAILED:
                self._failures[env] += 1
                pause = _PAUSES[min(self._failures[env], len(_PAUSES) - 1)]
            self._free[env] = monotonic() + pause
            if command := self._in_flight.pop(env, None):
                self._outcomes.append((command, PoolStateError(_ENDED, [env])))
                # The pool may have taken the env back meanwhile.
                if (loan := self.engine.loans.get(env)) and loan.holder is holder:
                    self.engine.cancel_lent([env])

    def _collect(self) -> None:
        if not self._has_begun:
            # The restart of a worker must not reset the envs that only leases will ever use.
            self.engine.lend(self.engine.envs_in(UNSET).tolist(), None, exclusive=False)
            self._has_begun = True
        # The pool may already have sent work of its own to an env that has just been given back.
        held = [env for env, command in self._in_flight.items() if command.holder.loan]
        for env in self.engine.collect_lent(held, wait=False).tolist():
            command, loan = self._in_flight.pop(env), self.engine.loans[env]
            holder, is_first_try = command.holder, type(command.request) is Reset and not command.is_retry
            # A restart may also have come just after the result, which then still holds.
            is_lost = bool(loan.lost and (loan.holder is not holder or self.engine.table[RESTARTED][env, 0]))
            if command.is_abandoned:
                holder.why_no_step = _FAILED
            elif is_lost and is_first_try and loan.holder and not (loan.is_to_blame or holder.has_called):
                # Another env's fault has cut this reset short, so nothing is lost yet.
                command.is_retry = True
                self._unsent.append(command)
            else:
                self._outcomes.append((command, self._outcome(command, loan, is_lost)))
        if self._outcomes:
            try:
                self.engine.warnings.deliver()
            except Warning as warning:
                self._outcomes[0] = self._outcomes[0][0], warning

    def _outcome(self, command: _Command, loan: Loan, is_lost: bool) -> Any:
        """Return the result of a command that is over, or its error."""
        holder, env, table, layout = command.holder, command.holder.env, self.engine.table, self.engine.layout
        is_call = type(command.request) is Call
        if loan.error:
            holder.why_no_step = holder.why_no_step if is_call else _FAILED
            return remedies.advised(loan.error, remedies.STILL_USABLE if is_call else _RESET_AGAIN)
        if is_call and loan.answer is not None:
            try:
                return unpickle(loan.answer)
            except Exception as error:
                return EnvError(f"The result of the call cannot be unpickled here: {error!r}", [env])
        if is_call or is_lost:
            holder.lost, loan.lost = loan.lost, None
            return _loss_error(holder)
        observation = _read(table, layout.observation_root, layout.description.observation, env)
        info = infos.unpack(table[WHOLE_INFO][env])
        if type(command.request) is Reset:
            holder.why_no_step, holder.lost, holder.has_reset = "", None, True
            self._failures.pop(env, None)
            return observation, info
        reward = table[REWARD].item(env) if table[REWARD].shape[1] == 1 else table[REWARD][env].copy()
        terminated, truncated = table[TERMINATED].item(env), table[TRUNCATED].item(env)
        holder.why_no_step = _FINISHED if terminated or truncated else ""
        return observation, reward, terminated, truncated, info

    def _lend(self) -> None:
        """Give free envs to the waiters, in order. Envs that have failed or been restarted go last."""
        if not (self._waiters and self._free):
            return
        engine, (kept, stepping) = self.engine, self.engine.kept_from_loans()
        if len(kept) == engine.num_envs:
            raise PoolStateError(f"lease() would wait for ever. For every env, {remedies.IS_IN_FLIGHT}", kept)
        # If all envs are failing, the waiters are better off with an error than with a pause.
        now, busy = math.inf if len(self._failures) == engine.num_envs else monotonic(), kept | stepping
        envs = [env for env, end in self._free.items() if end <= now and env not in busy]
        restarted = {env for env, loan in engine.loans.items() if loan.lost}
        envs.sort(key=lambda env: (self._failures[env], env in restarted))
        with self._mutex:
            for holder, env in zip(list(self._waiters), envs, strict=False):
                holder.env, holder.loan = env, engine.lend([env], holder, exclusive=True)[0]
                del self._free[env]
                engine.drop_result(env)
                if command := self._stop_waiting(holder):
                    self._outcomes.append((command, None))
                else:
                    self.give_back(holder)  # Garbage collection has ended the lease just now.

    def _send(self) -> None:
        engine, steps, others = self.engine, dict[int, _StepRequest](), list[Reset | Call]()
        with self._mutex:
            unsent, self._unsent = self._unsent, []
        for command in unsent:
            holder, request, env = command.holder, command.request, command.holder.env
            if command.future.cancelled():
                continue
            if (loan := holder.loan) is None:
                self._outcomes.append((command, PoolStateError(_ENDED, [env])))
            elif env in self._in_flight:
                # The holder has cancelled its wait for that work. A step needs it done, and a reset does not.
                if type(request) is Reset and not self._in_flight[env].is_abandoned:
                    self._in_flight[env].is_abandoned = True
                    engine.cancel_lent([env])
                self._unsent.append(command)
            elif error := _refusal(holder, loan, request):
                self._outcomes.append((command, error))
            else:
                self._in_flight[env], loan.holder = command, holder
                if isinstance(request, _StepRequest):
                    steps[env] = request
                elif isinstance(request, Call):
                    holder.has_called = True
                    others.append(request)
                elif isinstance(request, Reset):
                    holder.why_no_step = _FAILED  # Until the reset has succeeded.
                    # Otherwise an unseeded episode would follow from the seed of an earlier holder.
                    seeds = request.seeds if holder.has_reset else engine.seeds.fill([env], request.seeds)
                    if seeds != request.seeds:
                        engine.seeds.keep([env], seeds, temporary=False)
                    others.append(request._replace(seeds=seeds))
        if others:
            engine.request_lent(others)
        if steps:
            objects: dict[int, Objects] = {}
            for step in steps.values():
                for worker, own in step.objects.items():
                    objects.setdefault(worker, Objects([])).writes.extend(own.writes)
            columns = zip(*(step.actions for step in steps.values()), strict=True)
            engine.step_lent(np.array(list(steps), np.intp), list(map(np.concatenate, columns)), objects)
        if self._refused_alarms:
            self._refused_alarms.clear()
            for env in (*steps, *(request.envs[0] for request in others)):
                engine.loans[env].error = EnvError(ALARM_REFUSED, [env])

    def _fail_all(self, error: BaseException | None) -> None:
        """Answer the waiters with `error`. If the pool is past use, answer everyone else with it too."""
        with self._mutex:
            failed, self._waiters, self._deadlines = list(self._waiters.values()), {}, {}
            if self.engine.unusable or not isinstance(error, PoolStateError):
                failed += [*self._unsent, *self._in_flight.values()]
                self._unsent, self._in_flight = [], {}
        for command in failed:
            command.holder.why_no_step = _FAILED
            self._outcomes.append((command, again(error) if isinstance(error, EnvPoolError) else error))

    def _deliver(self) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[_Command, Any]]] = {}
        for outcome in self._outcomes:
            if isinstance(future := outcome[0].future, asyncio.Future):
                by_loop.setdefault(future.get_loop(), []).append(outcome)
            else:
                _resolve([outcome])
        self._outcomes = []
        for loop, outcomes in by_loop.items():
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(_resolve, outcomes)
            if loop.is_closed():
                # Its coroutines will never run again.
                for command, _ in outcomes:
                    self.give_back(command.holder)


def _refusal(holder: _Holder, loan: Loan, request: object) -> EnvPoolError | None:
    """Return the error for a request that must not be sent, because no answer to it could be right."""
    if loan.lost and (holder.has_reset or holder.has_called):
        holder.lost = loan.lost
    loan.lost = None
    # A step that is refused below needs no second error, and a reset loses only what calls have set up.
    is_affected = {Call: True, Reset: holder.has_called, _StepRequest: holder.why_no_step != _FAILED}
    if holder.lost and is_affected[type(request)]:
        return _loss_error(holder)
    if type(request) is _StepRequest and holder.why_no_step:
        return PoolStateError(f"env {holder.env}: {holder.why_no_step}. Reset the env first.", [holder.env])
    return None


def _loss_error(holder: _Holder) -> EnvPoolError:
    """Return the error that tells a holder that its episode is gone."""
    assert holder.lost
    error, holder.has_called, holder.why_no_step = again(holder.lost), False, _FAILED
    return error if isinstance(error, PoolStateError) else remedies.advised(error, _REBUILT)


def _resolve(outcomes: list[tuple[_Command, Any]]) -> None:
    for command, outcome in outcomes:
        # The caller may have cancelled its wait.
        with contextlib.suppress(asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
            if isinstance(outcome, BaseException):
                command.future.set_exception(outcome)
            else:
                command.future.set_result(outcome)


def _read(table: Table, root: Key, spec: Spec, env: int) -> Any:
    """Return one env's value under `root`, in the env's own containers."""
    found = {}
    for path, leaf in leaves(spec):
        value = table[(*root, *path)][env]
        # An object needs no copy, since the pool hands out nothing of a lent env before it has reset it.
        found[path] = value if isinstance(leaf, NonTensor) else value.copy()
    return assemble(spec, found)
