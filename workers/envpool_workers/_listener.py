"""A worker's main loop: wait for a step or a request, carry it out, and answer."""

from __future__ import annotations

import contextlib
import math
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from envpool_svc.process import system
from envpool_svc.protocol import Tickets, segment, wire
from envpool_svc.protocol.messages import Build, Close, Stepped
from envpool_svc.protocol.signals import Order, Signals, fence
from envpool_svc.protocol.wire import StepCommand
from envpool_svc.runner.stepping import Runner
from envpool_workers._process import Process

Events = list[tuple[int, int]]
Poll = Callable[[int, int], Events]

_CALLER_HAS_DIED = [Close()]
_LOOKS_PER_POLL = 8
# A worker moves only after both have passed, because the first steps after a pause are unusually slow.
_SECONDS_BETWEEN_MOVES, _STEPS_BETWEEN_MOVES = 0.01, 4
# A step this short runs best on a CPU that it shares with another worker, and not with the parent.
_BRIEF_SECONDS = 40e-6
_LONG_SECONDS = 700e-6  # Beside a step this long, the time that it takes to wake up is slight.
_MANY_PER_CPU, _MANY_THREADS = 8, 64


def listen(process: Process, slot: int, commands: int, runner: Runner) -> None:
    """Serve the signals and the descriptor `commands`, until told to close or until the pipe ends."""
    inherited, warnings, held = process.inherited, process.warnings, process.recipe.envs
    signals = Signals(inherited.segment, inherited.wake_fd, inherited.slots, held)
    tickets = Tickets(held, inherited.segment, segment.tickets_offset(inherited.slots))
    poll = _poller(commands, inherited.wake_fd)
    wait = _patient_wait(signals, slot, process, poll) if process.patience else None
    # A worker that never polls counts as asleep throughout, and epoll keeps each wake-up for it.
    memory = signals.memory
    memory[signals.sleepers.start + slot] = not process.patience
    _yield_on_waking(inherited.slots)
    wake_below, lock, reader = signals.wake_below, threading.Lock(), wire.Reader()
    # These are made again once the worker knows its envs.
    (has_order, take_order), finish_all = signals.order_reader(range(0), False), None
    mark = signals.marks
    order: Order | None = None
    unread: deque[Any] = deque()
    runner.has_request = lambda: bool(unread) or commands in dict(poll(0, 2))

    def answer(stepped: Sequence[int] | None) -> None:
        """Have the parent finish the tickets of a step, after it has read all that was sent during it."""
        if stepped is None or stepped:  # There are none to finish if every env has failed.
            process.send(Stepped(stepped, perf_counter()))

    while True:
        if not unread:
            # One wake-up may stand for several orders, unless the last step was of all of the worker's envs.
            if (order is None or order[1] is not None) and has_order():
                events = poll(0, 2)
            else:
                events = wait(has_order, order) if wait else poll(-1, 2)
            for fd, _ in events:
                if fd == commands:
                    unread += _read(process, commands, reader)
        # The parent gives no order while a request is pending, so any order came before that request.
        if (not unread or type(unread[0]) is not StepCommand) and (order := take_order()):
            process.has_spoken = False
            stepped = runner.step(order[0], order[1])
            if warnings.pending:
                warnings.flush()
            if process.has_spoken or memory[mark]:
                answer(stepped)
                continue
            if stepped is None and finish_all:
                finish_all(perf_counter())
            else:
                tickets.finish(stepped or (), perf_counter())
            with lock:  # This is `fence`, without a new lock each time: no Ctrl-C can leave it held.
                pass
            if (limit := wake_below[0]) and (
                tickets.all_done() if limit == 1 else tickets.count_in_flight() < limit
            ):
                process.write(wire.WAKE)
        elif unread:
            request, order = unread.popleft(), None
            if type(request) is StepCommand:
                stepped = runner.step(request.mode, request.envs)
                warnings.flush()
                answer(stepped)
                continue
            runner.handle(request)
            warnings.flush()
            if isinstance(request, Close):
                return
            if isinstance(request, Build):
                has_order, take_order = signals.order_reader(runner.envs, process.recipe.batched)
                finish_all = tickets.finisher(runner.envs)
                mark = signals.marks + runner.envs.start
            memory[mark] = 0
            process.send(None)


async def listen_concurrently(process: Process, commands: int, runner: Any) -> None:
    """Serve the descriptor `commands` with a ConcurrentRunner, which takes all of its steps by pipe."""
    import asyncio  # Only here, since no other worker needs it.

    envs = len(process.recipe.envs)
    _yield_on_waking(envs)
    if envs // process.inherited.slots >= _MANY_THREADS:
        system.expect_threads(envs // process.inherited.slots)

    def read() -> None:
        if (arrived := _read(process, commands, reader)) is _CALLER_HAS_DIED:
            loop.remove_reader(commands)
        runner.submit(arrived)

    loop, reader = asyncio.get_running_loop(), wire.Reader()
    loop.add_reader(commands, read)
    await runner.run()
    loop.remove_reader(commands)


def _read(process: Process, commands: int, reader: wire.Reader) -> list[Any]:
    """Return the commands that have arrived. The pipe ends if the caller dies, which counts as a Close."""
    if data := os.read(commands, wire.READ_SIZE):
        return [command for _, command in reader.feed(data)]
    process.detach()
    return _CALLER_HAS_DIED


def _patient_wait(
    signals: Signals, slot: int, process: Process, poll: Poll
) -> Callable[[Callable[[], bool], Order | None], Events]:
    """Return a wait for an order or for the pipe, which polls before it sleeps. It takes the last order."""
    memory, asleep = signals.memory, signals.sleepers.start + slot
    inherited, patience, has_spare_cpu = process.inherited, process.patience, process.has_spare_cpu
    woke, waited, shortest_step, moved, steps = 0.0, 0.0, math.inf, 0.0, 0

    def wait(has_order: Callable[[], bool], last: Order | None) -> Events:
        nonlocal woke, waited, shortest_step, moved, steps
        events: Events = []
        began, looks = perf_counter(), 0
        if last:
            if began - woke < shortest_step:
                shortest_step = began - woke
            steps += 1
            if steps >= _STEPS_BETWEEN_MOVES and began - moved > _SECONDS_BETWEEN_MOVES:
                _choose_cpu(slot, inherited.slots, inherited.caller, shortest_step)
                shortest_step, moved, steps = math.inf, began, 0
        # While a part of the envs steps, the parent works too, and needs a CPU. A worker that is ahead leaves
        # its own idle, since the scheduler would otherwise take the time from the worker that is behind.
        makes_room = last and last[1] is not None and not has_spare_cpu and began - woke > _LONG_SECONDS
        if waited < patience and not makes_room:
            while not has_order() and not events and perf_counter() - began < patience:
                os.sched_yield()
                looks += 1
                if not last or not looks % _LOOKS_PER_POLL:
                    events = poll(0, 2)
        if not events and not has_order():
            memory[asleep] = 1
            fence()
            if not has_order():
                events = poll(-1, 2)
            memory[asleep] = 0
        woke = perf_counter()
        waited = woke - began
        return events

    return wait


def _poller(commands: int, wake_fd: int) -> Poll:
    if sys.platform != "linux":
        portable = select.poll()
        portable.register(commands, select.POLLIN)
        return lambda timeout, most: portable.poll(timeout)
    epoll = select.epoll()
    epoll.register(commands, select.EPOLLIN)
    epoll.register(wake_fd, select.EPOLLIN | select.EPOLLET)
    return epoll.poll


# Hints to Linux's scheduler, for pools that leave no CPU to spare. A sandbox may refuse them.


def _yield_on_waking(workers: int) -> None:
    """With many workers per CPU, keep a worker that wakes from pre-empting another one, or the parent."""
    if sys.platform == "linux" and workers >= _MANY_PER_CPU * len(os.sched_getaffinity(0)):
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _choose_cpu(slot: int, workers: int, caller: int, busy_seconds: float) -> None:
    """With one worker per CPU, move to the CPU that suits a step of `busy_seconds`, without pinning.

    Processes that poll all look equally busy, so the scheduler leaves them wherever they happen to
    be, even two workers on one CPU.
    """
    if sys.platform != "linux":
        return
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) == workers > 1:
        with contextlib.suppress(OSError):
            taken = _last_cpu(caller) if busy_seconds < _BRIEF_SECONDS else None
            cpus = [cpu for cpu in allowed if cpu != taken]
            os.sched_setaffinity(0, [cpus[slot % len(cpus)]])
            os.sched_setaffinity(0, allowed)


def _last_cpu(pid: int) -> int:
    # Field 39 of proc_pid_stat(5). Field 2 is a name in parentheses, which may hold spaces.
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[36])
