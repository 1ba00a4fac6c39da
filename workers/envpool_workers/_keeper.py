"""The root of a pool's process tree, which makes sure that nothing outlives the pool.

It runs no user code, so no import or env can keep it from its job.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from typing import Any, NoReturn

from envpool_svc.process import signals, system
from envpool_svc.process.launch import CLOCK, CloseLimits, Inherited

_TICK_SECONDS = 0.25
_TERM_GRACE_SECONDS = 0.5
_KILL_GRACE_SECONDS = 2.0


def keep(inherited: Inherited, sender: int, control: int, limits: CloseLimits, *, forks: bool) -> NoReturn:
    """Start the fork server, and end all descendants once it exits, the caller dies or END_SIGNAL comes.

    The exit code is the server's, or 128 plus the signal that ended it.
    """
    from envpool_svc.protocol import segment  # Only now, since imports must follow `_ending.prepare`.

    # The server keeps the pid of each slot's worker here, or 0 while there is none.
    with segment.anonymous_file() as file:
        pids = segment.map_range(file.fileno(), 0, file.truncate(4 * inherited.slots)).cast("i")

    def serve() -> None:
        signals.outlive_job_signals()
        from envpool_workers import _server

        _server.Server(inherited, sender, control, pids).serve(forks)

    # Out of the terminal's foreground group: Ctrl-C is for the parent alone to handle.
    os.setpgid(0, 0)
    system.adopt_orphans()
    server = system.fork(serve)
    for fd in {control, *inherited.descriptors} - {inherited.segment, inherited.clock}:
        os.close(fd)
    arrived, _ = signals.wakeup_pipe(signal.SIGCHLD, signals.END_SIGNAL)
    signals.outlive_job_signals()

    status, seconds, ticked = None, 0.0, time.monotonic()
    started = ticked
    # PR_SET_PDEATHSIG would fire when the thread that made the pool ends, so the parent's pid is polled.
    while os.getppid() == inherited.caller and (status := dict(system.reap()).get(server)) is None:
        readable, _, _ = select.select([arrived], [], [], _TICK_SECONDS)
        if readable and signals.END_SIGNAL in os.read(arrived, 256):
            break
        before, ticked = ticked, time.monotonic()
        # After a much longer tick, this process has been stopped, and so most likely has the whole job.
        if ticked - before < 2 * _TICK_SECONDS:
            os.pwrite(inherited.clock, CLOCK.pack(seconds := seconds + ticked - before), 0)
    try:
        if os.getppid() != inherited.caller:
            _await_closing(inherited, server, pids, limits, ticked - started - _TICK_SECONDS)
    finally:
        _end_descendants(server if status is None else None, list(filter(None, pids)))
    status = -signal.SIGTERM if status is None else status
    os._exit(status if status >= 0 else 128 - status)


def _await_closing(
    inherited: Inherited, server: int, pids: memoryview, limits: CloseLimits, closed_at: float
) -> None:
    """Wait while the workers of a caller that has died close their envs, as they do when their pipes end."""
    # The watchdog is slow to import, and a pool that is closed by its caller never needs it here.
    from envpool_svc.process import watchdog
    from envpool_svc.protocol.segment import map_statuses

    statuses, watch = map_statuses(inherited.segment, inherited.slots), watchdog.CloseWatch(limits)
    while alive := {pid: statuses[slot] for slot, pid in enumerate(pids) if pid and watchdog.is_running(pid)}:
        if watch.check_workers(alive):
            return
        time.sleep(0.05)
    watchdog.await_leftovers(os.getpid(), server, closed_at, limits)


def _end_descendants(server: int | None, workers: list[int]) -> None:
    # With no subreaper, a process is no longer a descendant once its parent has ended. So look first.
    left = set(system.families([os.getpid(), *workers]) if workers else ())
    # Workers and the fork server ignore SIGTERM, so only what envs have started gets time to act on it.
    for pid in filter(None, [*workers, server]):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    if server:
        os.waitpid(server, 0)
    for number, patience in ((signal.SIGTERM, _TERM_GRACE_SECONDS), (signal.SIGKILL, _KILL_GRACE_SECONDS)):
        deadline = time.monotonic() + patience
        signalled: set[Any] = set()
        while (system.has_children() or any(p.is_running() for p in left)) and time.monotonic() < deadline:
            left.update(system.families([os.getpid()]))
            for process in left - signalled:
                signalled.add(process)
                with contextlib.suppress(Exception):  # It has ended, or has become another user's.
                    process.send_signal(number)
            time.sleep(0.01)
            system.reap()
