"""Lends single envs to coroutines and threads, in NumPy alone."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import math
import os
import select
import threading
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from envpool_svc.common import remedies, require_count, unpickle
from envpool_svc.engine import UNSET, Engine, Lending, Loan, again
from envpool_svc.engine.inputs import as_numpy, bad_input, packed, packed_options, split_actions
from envpool_svc.errors import EnvError, EnvPoolError, PoolStateError, PoolTimeoutError
from envpool_svc.process.system import pipe
from envpool_svc.protocol import RESTARTED, REWARD, TERMINATED, TRUNCATED, WHOLE_INFO, infos
from envpool_svc.protocol import name as key_name
from envpool_svc.protocol.messages import Call, Objects, Reset, pack
from envpool_svc.runner import remote
from envpool_svc.runner.awaiting import ALARM_REFUSED, refused_alarms
from envpool_svc.specs import Composite, NonTensor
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
REBUILT = "This env was rebuilt, and its episode is lost. Reset it to go on."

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
            await holder.ask(None)
        return LeasedEnv(holder, holder.ask)

    async def __aexit__(self, *exception: object) -> None:
        # Nothing is awaited here, so a second cancellation cannot keep the env from going back.
        self.__exit__()

    def __enter__(self) -> LeasedEnv[ResetResult, StepResult]:
        with self._waiting() as holder:
            holder.ask_and_wait(None)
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

    def __init__(self, holder: _Holder, ask: Callable[[_Work], Any]) -> None:
        self.env_index, self._holder, self._ask = holder.env, holder, ask

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> _ResetReturn:
        """Begin an episode, with Gymnasium's `seed` and `options`, and return `observation, info`."""
        return self._ask(self._holder.reset(seed, options))

    def step(self, action: Any) -> _StepReturn:
        """Take one `action`, and return `observation, reward, terminated, truncated, info`.

        Raises:
            PoolStateError: no episode is under way.
            SpecError: the action does not fit the env's space. Nothing was sent.
        """
        return self._ask(self._holder.step(action))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the env's method `name`, through any wrappers. An attribute that is no method is returned."""
        return self._ask(self._holder.call(name, args, kwargs))

    def __repr__(self) -> str:
        return f"LeasedEnv(env_index={self.env_index})"


AsyncLeasedEnv = LeasedEnv[Coroutine[Any, Any, ResetResult], Coroutine[Any, Any, StepResult]]


class _StepRequest(NamedTuple):
    actions: list[np.ndarray]
    objects: dict[int, Objects]


_Work = Generator[_StepRequest | Reset | Call | None, None, Any]
"""A reset, step or call. It checks its arguments in the caller, and does the rest on the lender's thread.

It yields None to wait until the env is idle, and then a request, after which it goes on once that is over.
"""


@dataclass(slots=True)
class _Command:
    """Some work and how it has ended. The wait for a free env has no work, nor has an abandoned command."""

    holder: _Holder
    work: _Work | None
    future: _Future
    result: Any = None
    error: BaseException | None = None


class _Holder:
    """One lease, from its wait for an env until it has given that back."""

    def __init__(self, lender: Lender, timeout: float | None) -> None:
        self._lender, self._engine, self.timeout = lender, lender.engine, timeout
        self.env = -1
        self.loan: Loan | None = None
        self.future: _Future | None = None  # That of the latest command.
        self.why_no_step = _UNSET
        self.is_over = self.has_reset = False
        self._has_called = False  # Calls may set an env up, and then even a reset must report its loss.
        self._lost: EnvPoolError | None = None  # Why the env that was used is gone, until the next reset.

    async def ask(self, work: _Work | None) -> Any:
        future = asyncio.get_running_loop().create_future()
        self._lender.post(_Command(self, work, future))
        return await future

    def ask_and_wait(self, work: _Work | None) -> Any:
        try:
            threading.Condition(self._engine.lock).notify()
        except RuntimeError:
            pass  # This thread does not hold the lock, which the lender needs.
        else:
            raise PoolStateError("A lease would wait for ever inside another call of its pool.")
        future = concurrent.futures.Future[Any]()
        try:
            self._lender.post(_Command(self, work, future))
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, nobody waits for it any more.

    def reset(self, seed: int | None, options: Any) -> _Work:
        engine, envs = self._engine, [self.env]
        seeds = [None if seed is None else require_count("seed", seed, least=0)]
        options = packed_options("options", options, whole_infos=True)
        # A reset that another env's fault cuts short has lost nothing yet, so it gets a second try.
        for _ in range(2):
            yield None
            self._note_loss(raises=self._has_called)
            # Otherwise an unseeded episode would follow from the seed of an earlier holder.
            if not self.has_reset and (filled := engine.seeds.fill(envs, seeds)) != seeds:
                engine.seeds.keep(envs, seeds := filled, temporary=False)
            self.why_no_step = _FAILED
            yield Reset(envs, seeds, [options], None)
            loan = engine.loans[self.env]
            if not (self._was_cut_short(loan) and loan.holder) or loan.is_to_blame or self._has_called:
                break
        observation, info = self._observe()
        self.why_no_step, self._lost, self.has_reset = "", None, True
        return observation, info

    def step(self, action: Any) -> _Work:
        engine, env, table, actions = self._engine, self.env, self._engine.table, []
        root, spec = engine.layout.action_root, engine.layout.description.action
        parts = split_actions(root, spec, [action]) if isinstance(spec, Composite) else {root: [action]}
        for check in engine.checks:
            if (batch := parts.get(check.field.key)) is None:
                raise bad_input(key_name(check.field.key), "a value", "no such key")
            actions.append(check(as_numpy(batch) if check.field.shared else batch, [env]))
        objects = engine.pack_objects(np.array([env], np.intp), actions)
        yield None
        self._note_loss(raises=self.why_no_step != _FAILED)
        if self.why_no_step:
            raise PoolStateError(f"env {env}: {self.why_no_step}. Reset the env first.", [env])
        self.why_no_step = _FAILED
        yield _StepRequest(actions, objects)
        observation, info = self._observe()
        self._lender.failures[env] = 0
        reward = table[REWARD].item(env) if table[REWARD].shape[1] == 1 else table[REWARD][env].copy()
        terminated, truncated = table[TERMINATED].item(env), table[TRUNCATED].item(env)
        self.why_no_step = _FINISHED if terminated or truncated else ""
        return observation, reward, terminated, truncated, info

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Work:
        label = f"call({name!r})"
        arguments = packed(f"An argument of {label}", (name, args, kwargs))
        yield None
        self._note_loss(raises=True)
        self._has_called = True
        yield Call([self.env], pack(remote.call), [arguments], label)
        if (loan := self._engine.loans[self.env]).error:
            raise remedies.advised(loan.error, remedies.STILL_USABLE)
        self._note_loss(raises=loan.answer is None)
        try:
            return unpickle(loan.answer or b"")
        except Exception as error:
            raise EnvError(f"The result of {label} cannot be unpickled: {error!r}", [self.env]) from error

    def _observe(self) -> ResetResult:
        """Return the observation and the info after a reset or a step, or raise its error."""
        env, table, layout = self.env, self._engine.table, self._engine.layout
        if (loan := self._engine.loans[env]).error:
            raise remedies.advised(loan.error, _RESET_AGAIN)
        if self._was_cut_short(loan):
            self._lost = loan.lost
            self._note_loss(raises=True)
        spec, found = layout.description.observation, {}
        for path, leaf in leaves(spec):
            value = table[(*layout.observation_root, *path)][env]
            # An object needs no copy, since the pool hands out nothing of a lent env before it has reset it.
            found[path] = value if isinstance(leaf, NonTensor) else value.copy()
        return assemble(spec, found), infos.unpack(table[WHOLE_INFO][env])

    def _was_cut_short(self, loan: Loan) -> bool:
        # A restart may also have come just after the result, which then still holds.
        return bool(loan.lost and (loan.holder is not self or self._engine.table[RESTARTED][self.env, 0]))

    def _note_loss(self, raises: bool) -> None:
        """Find out whether the env that this holder has used is gone. With `raises`, that is an error."""
        loan = self._engine.loans[self.env]
        if loan.lost and (self.has_reset or self._has_called):
            self._lost = loan.lost
        loan.lost = None
        if self._lost and raises:
            error, self._has_called, self.why_no_step = again(self._lost), False, _FAILED
            raise error if isinstance(error, PoolStateError) else remedies.advised(error, REBUILT)


class Lender:
    """Does all of the leases' work with the engine on a thread, so that `post` and `give_back` never block.

    The thread holds the engine's lock only to send and to collect, and sleeps while nothing is in flight.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self._lending = engine, Lending(engine)
        # This guards the six below. Garbage collection can end a lease on any thread, so it is re-entrant.
        self._mutex = threading.RLock()
        self._unsent: list[_Command] = []
        self._waiters: dict[_Holder, _Command] = {}
        self._deadlines: dict[_Holder, float] = {}
        self._returned: list[_Holder] = []
        self._is_woken = False
        self._thread: threading.Thread | None = None
        self._free = dict.fromkeys(engine.all_envs, 0.0)  # Each env, with the time at which its pause ends.
        # The holders in a row that each env has failed. A broken env may still reset, and fail in each step.
        self.failures = [0] * engine.num_envs
        self._in_flight: dict[int, _Command] = {}
        self._ended: list[_Command] = []
        self._has_begun = False

    def post(self, command: _Command) -> None:
        """Take a holder's command. Its future gets the result or the error."""
        holder = command.holder
        if holder.is_over:
            raise PoolStateError(_ENDED, [holder.env])
        if command.work:
            next(command.work)
        # In a forked child the mutex may be held for ever.
        with contextlib.nullcontext() if self.engine.unusable else self._mutex:
            if error := self.engine.unusable:
                raise again(error)
            if holder.future and not holder.future.done():
                text = f"env {holder.env}: a leased env does one thing at a time. Wait for its last call."
                raise PoolStateError(text, [holder.env])
            holder.future = command.future
            if command.work:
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
        # With num_workers=0, the envs step on this thread.
        watching: Any = refused_alarms() if engine.pid(0) == os.getpid() else contextlib.nullcontext([])
        with watching as self._refused_alarms:
            while not engine.unusable:
                try:
                    if self._in_flight or (self._waiters and self._free):
                        self._lending.idle(_CHECK_SECONDS, woken)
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
                    text = f"No env became free in {holder.timeout:g} s. The pool has {self.engine.num_envs}."
                    self._end(command, PoolTimeoutError(text))

    def _take_back(self) -> None:
        """Free the envs of the leases that have ended. Whoever gets an env next discards its last result."""
        while self._returned:
            holder = self._returned.pop(0)
            env, failures = holder.env, self.failures
            if holder.why_no_step == _FAILED:
                failures[env] += 1
            elif holder.has_reset:
                failures[env] = 0
            self._free[env] = monotonic() + _PAUSES[min(failures[env], len(_PAUSES) - 1)]
            if command := self._in_flight.pop(env, None):
                self._end(command, PoolStateError(_ENDED, [env]))
                # The pool may have taken the env back meanwhile.
                if (loan := self.engine.loans.get(env)) and loan.holder is holder:
                    self.engine.cancel_lent([env])

    def _collect(self) -> None:
        if not self._has_begun:
            # The restart of a worker must not reset the envs that only leases will ever use.
            self._lending.lend(self.engine.envs_in(UNSET).tolist(), None, exclusive=False)
            self._has_begun = True
        # The pool may already have sent work of its own to an env that has just been given back.
        held = [env for env, command in self._in_flight.items() if command.holder.loan]
        for env in self._lending.collect(held, wait=False).tolist():
            self._resume(self._in_flight.pop(env))
        if self._ended:
            try:
                self.engine.warnings.deliver()
            except Warning as warning:
                self._ended[0].error = warning

    def _resume(self, command: _Command) -> _StepRequest | Reset | Call | None:
        """Have some work go on, and return the request that it wants sent, if there is one."""
        try:
            if request := next(command.work or iter(())):
                return request
            self._unsent.append(command)
        except StopIteration as end:
            self._end(command, result=end.value)
        except Exception as error:
            self._end(command, error)
        return None

    def _end(self, command: _Command, error: BaseException | None = None, result: Any = None) -> None:
        command.error, command.result = error, result
        self._ended.append(command)

    def _lend(self) -> None:
        """Give free envs to the waiters, in order. Envs that have failed or been restarted go last."""
        if not (self._waiters and self._free):
            return
        engine, (kept, stepping) = self.engine, self._lending.unavailable()
        if len(kept) == engine.num_envs:
            raise PoolStateError(f"lease() would wait for ever. For every env, {remedies.IS_IN_FLIGHT}", kept)
        # If all envs are failing, the waiters are better off with an error than with a pause.
        now, busy = math.inf if all(self.failures) else monotonic(), kept | stepping
        envs = [env for env, end in self._free.items() if end <= now and env not in busy]
        restarted = {env for env, loan in engine.loans.items() if loan.lost}
        envs.sort(key=lambda env: (self.failures[env], env in restarted))
        with self._mutex:
            for holder, env in zip(list(self._waiters), envs, strict=False):
                holder.env, holder.loan = env, self._lending.lend([env], holder, exclusive=True)[0]
                del self._free[env]
                self._lending.drop_result(env)
                if command := self._stop_waiting(holder):
                    self._end(command)
                else:
                    self.give_back(holder)  # Garbage collection has ended the lease just now.

    def _send(self) -> None:
        engine, steps, others = self.engine, dict[int, _StepRequest](), list[Reset | Call]()
        with self._mutex:
            unsent, self._unsent = self._unsent, []
        for command in unsent:
            holder, env = command.holder, command.holder.env
            if command.future.cancelled():
                continue
            if (loan := holder.loan) is None:
                self._end(command, PoolStateError(_ENDED, [env]))
            elif earlier := self._in_flight.get(env):
                # The holder has cancelled its wait for that work. A step needs it done, and a reset does not.
                if earlier.work and getattr(command.work, "__name__", "") == "reset":
                    earlier.work, holder.why_no_step = None, _FAILED
                    engine.cancel_lent([env])
                self._unsent.append(command)
            elif request := self._resume(command):
                self._in_flight[env], loan.holder = command, holder
                if isinstance(request, _StepRequest):
                    steps[env] = request
                else:
                    others.append(request)
        if others:
            self._lending.request(others)
        if steps:
            objects: dict[int, Objects] = {}
            for step in steps.values():
                for worker, own in step.objects.items():
                    objects.setdefault(worker, Objects([])).writes.extend(own.writes)
            columns = zip(*(step.actions for step in steps.values()), strict=True)
            self._lending.step(np.array(list(steps), np.intp), list(map(np.concatenate, columns)), objects)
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
            self._end(command, again(error) if isinstance(error, EnvPoolError) else error)

    def _deliver(self) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[_Command]] = {}
        for command in self._ended:
            if isinstance(command.future, asyncio.Future):
                by_loop.setdefault(command.future.get_loop(), []).append(command)
            else:
                _resolve([command])
        self._ended = []
        for loop, commands in by_loop.items():
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(_resolve, commands)
            if loop.is_closed():
                # Its coroutines will never run again.
                for command in commands:
                    self.give_back(command.holder)


def _resolve(commands: list[_Command]) -> None:
    for command in commands:
        # The caller may have cancelled its wait.
        with contextlib.suppress(asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
            if command.error is None:
                command.future.set_result(command.result)
            else:
                command.future.set_exception(command.error)
