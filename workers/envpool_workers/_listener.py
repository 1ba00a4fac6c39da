"""A worker's main loop: wait for a step or a request, carry it out, and answer."""

from __future__ import annotations

import math
import os
import pickle
import select
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter

from envpool_svc.process.launch import Inherited
from envpool_svc.protocol import Tickets, segment, wire
from envpool_svc.protocol.messages import Close
from envpool_svc.protocol.signals import MODE_MASK, Signals, fence
from envpool_svc.runner.stepping import Runner
from envpool_workers._process import Process
from envpool_workers._scheduling import (
    SECONDS_BETWEEN_MOVES,
    STEPS_BETWEEN_MOVES,
    choose_cpu,
    yield_on_waking,
)

Events = list[tuple[int, int]]
Poll = Callable[[int, int], Events]

_LOOKS_PER_POLL = 8


def listen(process: Process, slot: int, commands: int, runner: Runner) -> None:
    """Serve the signals and the descriptor `commands`, until told to close or until the pipe ends."""
    inherited, warnings = process.inherited, process.warnings
    signals = Signals(inherited.segment, inherited.wake_fd, inherited.slots)
    tickets = Tickets(process.recipe.envs, inherited.segment, segment.tickets_offset(inherited.slots))
    memory, command_at, wake_below = signals.memory, signals.commands.start + slot, signals.wake_below
    poll, seconds = _poller(commands, inherited.wake_fd), process.patience
    wait = _patient_wait(signals, slot, inherited, poll, seconds) if seconds else None
    # A worker that never polls counts as asleep throughout, and epoll keeps each wake-up for it.
    memory[signals.sleepers.start + slot] = not seconds
    yield_on_waking(inherited.slots)
    seen, was_signalled, lock, reader = memory[command_at], False, threading.Lock(), wire.Reader()
    finish = None  # It is made once the worker knows its envs.
    unread: deque[tuple[int, int, bytes]] = deque()
    runner.has_request = lambda: bool(unread) or commands in dict(poll(0, 2))

    def answer(stepped: Sequence[int] | None) -> None:
        # The parent finishes these tickets, after it has read all that was sent during the step.
        for packet in wire.stepped_packets(process.sender, stepped, perf_counter()):
            os.write(inherited.replies, packet)

    while True:
        data = b""
        for fd, _ in wait(seen, was_signalled) if wait else poll(-1, 2):
            if fd == commands and not (data := os.read(commands, wire.READ_SIZE)):
                return
        # Only an idle worker is signalled, so a signal comes before anything in the pipe.
        if was_signalled := (command := memory[command_at]) != seen:
            seen, process.has_spoken = command, False
            stepped = runner.step(command & MODE_MASK)
            if warnings.pending:
                warnings.flush()
            if process.has_spoken:
                answer(stepped)
            else:
                finish = finish or tickets.finisher(runner.envs)
                finish(perf_counter())
                with lock:  # This is `fence`, without a new lock each time: no Ctrl-C can leave it held.
                    pass
                if (limit := wake_below[0]) and (
                    tickets.all_done() if limit == 1 else tickets.count_in_flight() < limit
                ):
                    os.write(inherited.replies, wire.signal(0, wire.WAKE))
        if data:
            unread += reader.feed(data)
        while unread:
            _, kind, payload = unread.popleft()
            if kind != wire.MESSAGE:
                stepped = runner.step(kind, wire.envs_to_step(payload))
                warnings.flush()
                answer(stepped)
                continue
            runner.handle(request := pickle.loads(payload))
            warnings.flush()
            if isinstance(request, Close):
                return
            os.write(inherited.replies, wire.signal(process.sender, wire.DONE))


def _patient_wait(
    signals: Signals, slot: int, inherited: Inherited, poll: Poll, patience: float
) -> Callable[[int, bool], Events]:
    """Return a wait for a command other than `seen`, or for the pipe, that polls before it sleeps."""
    memory, command_at, asleep = signals.memory, signals.commands.start + slot, signals.sleepers.start + slot
    woke, waited, shortest_step, moved, steps = 0.0, 0.0, math.inf, 0.0, 0

    def wait(seen: int, was_signalled: bool) -> Events:
        nonlocal woke, waited, shortest_step, moved, steps
        events: Events = []
        began, looks = perf_counter(), 0
        if was_signalled:
            if began - woke < shortest_step:
                shortest_step = began - woke
            steps += 1
            if steps >= STEPS_BETWEEN_MOVES and began - moved > SECONDS_BETWEEN_MOVES:
                choose_cpu(slot, inherited.slots, inherited.caller, shortest_step)
                shortest_step, moved, steps = math.inf, began, 0
        if waited < patience:
            while memory[command_at] == seen and not events and perf_counter() - began < patience:
                os.sched_yield()
                looks += 1
                if not was_signalled or not looks % _LOOKS_PER_POLL:
                    events = poll(0, 2)
        if not events and memory[command_at] == seen:
            memory[asleep] = 1
            fence()
            if memory[command_at] == seen:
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
