"""The root of a pool's process tree, which sees to it that nothing outlives the pool.

It runs no user code, so no import or env can keep it from its job.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from envpool_svc.process import signals, system
from envpool_svc.process.launch import Ledger

_TICK_SECONDS = 0.25
_TERM_GRACE_SECONDS = 0.5
_KILL_GRACE_SECONDS = 2.0


def keep(parent: int, serve: Callable[[], object], handed_on: Iterable[int], ledger: Ledger) -> NoReturn:
    """Run `serve` in a child, and end all descendants once it exits, `parent` goes or END_SIGNAL comes.

    Only the child keeps the descriptors `handed_on`. The exit code is the child's, or 128 plus the
    signal that ended it.
    """
    # Out of the terminal's foreground group: Ctrl-C is for the parent alone to handle.
    os.setpgid(0, 0)
    system.adopt_orphans()
    server = system.fork(serve)
    for fd in handed_on:
        os.close(fd)
    arrived, _ = signals.pipe(signal.SIGCHLD, signals.END_SIGNAL)
    signals.outlive_job_signals()

    status, seconds, ticked = None, 0.0, time.monotonic()
    # End of file on a pipe would not show that the parent has gone: its own forks keep pipes open.
    while os.getppid() == parent and (status := dict(system.reap()).get(server)) is None:
        readable, _, _ = select.select([arrived], [], [], _TICK_SECONDS)
        if readable and signals.END_SIGNAL in os.read(arrived, 256):
            break
        before, ticked = ticked, time.monotonic()
        # After a much longer tick, this process has been stopped, and so most likely has the whole job.
        if ticked - before < 2 * _TICK_SECONDS:
            ledger.set_seconds(seconds := seconds + ticked - before)
    _end_descendants(server if status is None else None, ledger.pids())
    status = -signal.SIGTERM if status is None else status
    os._exit(status if status >= 0 else 128 - status)


def _end_descendants(server: int | None, workers: list[int]) -> None:
    # With no subreaper, a process is no longer a descendant once its parent has ended. So look first.
    left = _families(workers) if workers else set()
    # Ours outlive SIGTERM. Only what envs have started gets time to act on it.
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
    # Workers whose fork server ended first.
    for pid in set(workers) - {process.pid for process in found}:
        with contextlib.suppress(psutil.Error):
            found.update(psutil.Process(pid).children(recursive=True))
    return found
