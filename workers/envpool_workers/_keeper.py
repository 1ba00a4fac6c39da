"""The root of a pool's process tree, which makes sure that nothing outlives the pool.

It runs no user code, so no import or env can keep it from its job.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn

from envpool_svc.process import signals, system
from envpool_svc.process.launch import Inherited, Ledger

_TICK_SECONDS = 0.25
_TERM_GRACE_SECONDS = 0.5
_KILL_GRACE_SECONDS = 2.0


def keep(inherited: Inherited, serve: Callable[[], object], control: int, ledger: Ledger) -> NoReturn:
    """Run `serve` in a child, and end all descendants once it exits, the caller dies or END_SIGNAL comes.

    Only the child keeps the descriptor `control`. The exit code is the child's, or 128 plus the signal
    that ended it.
    """
    # Out of the terminal's foreground group: Ctrl-C is for the parent alone to handle.
    os.setpgid(0, 0)
    system.adopt_orphans()
    server = system.fork(serve)
    for fd in {control, *inherited.descriptors} - {inherited.segment}:
        os.close(fd)
    arrived, _ = signals.pipe(signal.SIGCHLD, signals.END_SIGNAL)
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
            ledger.set_seconds(seconds := seconds + ticked - before)
    try:
        if os.getppid() != inherited.caller:
            _await_closing(inherited, server, ledger, ticked - started - _TICK_SECONDS)
    finally:
        _end_descendants(server if status is None else None, list(ledger.pids().values()))
    status = -signal.SIGTERM if status is None else status
    os._exit(status if status >= 0 else 128 - status)


def _await_closing(inherited: Inherited, server: int, ledger: Ledger, closed_at: float) -> None:
    """Wait while the workers of a caller that has died close their envs, as they do when their pipes end."""
    # These imports are slow, and a pool that is closed by its caller never needs them here.
    from envpool_svc.process import watchdog
    from envpool_svc.protocol.segment import map_statuses

    statuses, limits = map_statuses(inherited.segment, inherited.slots), ledger.close_limits()
    clock, watch = watchdog.JobClock(), watchdog.CloseWatch(limits)
    while alive := {pid: statuses[slot] for slot, pid in ledger.pids().items() if watchdog.is_running(pid)}:
        if watch.check_workers(clock.now(), alive):
            return
        time.sleep(0.05)
    watchdog.await_leftovers(os.getpid(), server, closed_at, limits)


def _end_descendants(server: int | None, workers: list[int]) -> None:
    # With no subreaper, a process is no longer a descendant once its parent has ended. So look first.
    left = _families(workers) if workers else set()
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
            import psutil

            left.update(psutil.Process().children(recursive=True))
            for process in left - signalled:
                signalled.add(process)
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            time.sleep(0.01)
            system.reap()


def _families(workers: list[int]) -> set[Any]:
    import psutil  # Only now, since a clean close leaves nothing to look for.

    found = set(psutil.Process().children(recursive=True))
    # A worker whose fork server ended first is no longer our descendant.
    for pid in set(workers) - {process.pid for process in found}:
        with contextlib.suppress(psutil.Error):
            found.update(psutil.Process(pid).children(recursive=True))
    return found
