"""Waits for a worker's next command, from the express lane or from its pipe."""

from __future__ import annotations

import math
import os
import select
import sys
import threading
from collections.abc import Callable
from time import perf_counter

from envpool_svc.exchange import _waiting, wire
from envpool_svc.exchange._lane import BUSY, MODE_MASK, PARENT, QUIET, SPOKE, WAKE_FOR_ANY, Lane, fence
from envpool_workers._process import Process
from envpool_workers._scheduling import SECONDS_BETWEEN_MOVES, STEPS_BETWEEN_MOVES, queue_politely, take_seat
from envpool_workers.launch import Inherited
from envpool_workers.stepping import Runner

Events = list[tuple[int, int]]
Poll = Callable[[int, int], Events]

_LOOKS_A_POLL = 8


def listen(
    process: Process,
    slot: int,
    commands: int,
    runner: Runner,
    serve: Callable[[bytes], bool],
) -> None:
    """Step for each order in the lane, and call `serve` with what the pipe brings, until that says stop."""
    inherited, pending_warnings = process.inherited, process.warnings.pending
    lane = Lane(inherited.segment, inherited.bell, inherited.boards)
    memory, marks, mark = lane.memory, lane.marks, lane.marks.start + slot
    order_at = lane.orders.start + slot
    done, wake = wire.signal(process.sender, wire.DONE), wire.signal(0, wire.WAKE)
    poll = _poller(commands, inherited.bell)
    patience = _waiting.patience(inherited.boards)
    wait = _patient_wait(lane, slot, inherited, poll, patience) if patience else None
    # A worker that never polls counts as asleep throughout, and epoll keeps each ring for it.
    memory[lane.sleepers.start + slot] = not patience
    queue_politely(inherited.boards)
    seen, had_order, lock = memory[order_at], False, threading.Lock()

    while True:
        data = b""
        for fd, _ in wait(seen, had_order) if wait else poll(-1, 2):
            if fd == commands and not (data := os.read(commands, wire.READ_SIZE)):
                return
        # An order is posted only while nothing is owed, so it comes before anything in the pipe.
        if had_order := (order := memory[order_at]) != seen:
            seen, process.has_spoken = order, False
            runner.step(order & MODE_MASK)
            if pending_warnings:
                process.warnings.flush()
            if process.has_spoken:
                memory[mark] = SPOKE
                os.write(inherited.replies, done)
            else:
                memory[mark] = QUIET
                with lock:  # `fence`, without making a lock each time: no Ctrl-C can leave this one held.
                    pass
                if (limit := memory[PARENT]) and (limit == WAKE_FOR_ANY or memory[marks].count(BUSY) < limit):
                    os.write(inherited.replies, wake)
        if data and not serve(data):
            return


def _patient_wait(
    lane: Lane, slot: int, inherited: Inherited, poll: Poll, patience: float
) -> Callable[[int, bool], Events]:
    """Return a wait for an order other than `seen`, or for the pipe, that polls before it sleeps."""
    memory, order_at, asleep = lane.memory, lane.orders.start + slot, lane.sleepers.start + slot
    woke, waited, least_busy, seated, orders = 0.0, 0.0, math.inf, 0.0, 0

    def wait(seen: int, had_order: bool) -> Events:
        nonlocal woke, waited, least_busy, seated, orders
        events: Events = []
        began, looks = perf_counter(), 0
        if had_order:
            if began - woke < least_busy:
                least_busy = began - woke
            orders += 1
            if orders >= STEPS_BETWEEN_MOVES and began - seated > SECONDS_BETWEEN_MOVES:
                take_seat(slot, inherited.boards, inherited.caller, least_busy)
                least_busy, seated, orders = math.inf, began, 0
        if waited < patience:
            while memory[order_at] == seen and not events and perf_counter() - began < patience:
                os.sched_yield()
                looks += 1
                if not had_order or not looks % _LOOKS_A_POLL:
                    events = poll(0, 2)
        if not events and memory[order_at] == seen:
            memory[asleep] = 1
            fence()
            if memory[order_at] == seen:
                events = poll(-1, 2)
            memory[asleep] = 0
        woke = perf_counter()
        waited = woke - began
        return events

    return wait


def _poller(commands: int, bell: int) -> Poll:
    if sys.platform != "linux":
        portable = select.poll()
        portable.register(commands, select.POLLIN)
        return lambda timeout, most: portable.poll(timeout)
    epoll = select.epoll()
    epoll.register(commands, select.EPOLLIN)
    epoll.register(bell, select.EPOLLIN | select.EPOLLET)
    return epoll.poll
