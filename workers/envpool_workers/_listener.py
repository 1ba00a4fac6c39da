"""Waits for a worker's next command, from the express lane or from its pipe."""

from __future__ import annotations

import functools
import math
import os
import select
import sys
from collections.abc import Callable
from time import perf_counter

from envpool_svc.exchange import _waiting, _wire
from envpool_svc.exchange._lane import BUSY, MODE_MASK, ORDER, PARENT, QUIET, SPOKE, WAKE_FOR_ANY, Lane, fence
from envpool_workers._process import Process
from envpool_workers._seating import STEPS_BETWEEN_MOVES, take_seat

_LOOKS_A_POLL = 8


def listen(
    process: Process,
    slot: int,
    commands: int,
    step: Callable[[int, None], None],
    serve: Callable[[bytes], bool],
) -> None:
    """Call `step` for each order in the lane, and `serve` with what the pipe brings, until that says stop."""
    inherited, warnings = process.inherited, process.warnings
    lane = Lane(inherited.segment, inherited.bell, inherited.boards)
    memory, marks = lane.memory, lane.marks
    mark, asleep = marks.start + slot, lane.sleepers.start + slot
    done, wake = _wire.signal(process.sender, _wire.DONE), _wire.signal(0, _wire.WAKE)
    poll = _poller(commands, inherited.bell)
    patience, waited = _waiting.patience(inherited.boards), 0.0
    seen, expects_order, data = memory[ORDER], False, b""
    orders, woke, least_busy = 0, 0.0, math.inf

    while True:
        # An order is posted only while nothing is owed, so it comes before anything in the pipe.
        if (order := memory[ORDER]) != seen:
            seen, expects_order, process.has_spoken = order, True, False
            step(order & MODE_MASK, None)
            if warnings.pending:
                warnings.flush()
            if process.has_spoken:
                memory[mark] = SPOKE
                os.write(inherited.replies, done)
            else:
                memory[mark] = QUIET
                fence()
                if (wanted := memory[PARENT]) and (wanted == WAKE_FOR_ANY or BUSY not in memory[marks]):
                    os.write(inherited.replies, wake)
        if data:
            if not serve(data):
                return
            expects_order, data = False, b""

        events, began, looks = None, perf_counter(), 0
        if expects_order and patience:
            orders += 1
            if began - woke < least_busy:
                least_busy = began - woke
            if orders % STEPS_BETWEEN_MOVES == 8:
                take_seat(slot, inherited.boards, least_busy)
                least_busy = math.inf
        if waited < patience:
            while memory[ORDER] == seen and not events and perf_counter() - began < patience:
                os.sched_yield()
                looks += 1
                if not expects_order or not looks % _LOOKS_A_POLL:
                    events = poll(0)
        if not events and memory[ORDER] == seen:
            memory[asleep] = 1
            fence()
            if memory[ORDER] == seen:
                events = poll(-1)
            memory[asleep] = 0
        woke = perf_counter()
        waited = woke - began
        for fd, _ in events or ():
            if fd == commands and not (data := os.read(commands, _wire.READ_SIZE)):
                return


def _poller(commands: int, bell: int) -> Callable[[int], list[tuple[int, int]]]:
    if sys.platform != "linux":
        portable = select.poll()
        portable.register(commands, select.POLLIN)
        return portable.poll
    epoll = select.epoll()
    epoll.register(commands, select.EPOLLIN)
    epoll.register(bell, select.EPOLLIN | select.EPOLLET)
    return functools.partial(epoll.poll, maxevents=2)
