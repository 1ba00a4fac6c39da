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
from typing import NoReturn

from envpool_workers import system

_PARENT_CHECK_SECONDS = 0.5
_TERM_GRACE_SECONDS = 0.5
_KILL_GRACE_SECONDS = 2.0


def keep(parent: int, serve: Callable[[], object], handed_on: Iterable[int]) -> NoReturn:
    """Run `serve` in a child, and end all descendants once it exits, `parent` goes or SIGTERM comes.

    Only the child keeps the descriptors `handed_on`. The exit code is the child's, or 128 plus the
    signal that ended it.
    """
    # Out of the terminal's foreground group: Ctrl-C is for the parent alone to handle.
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The mask of the thread that made the pool has come through exec, and would hide exits and SIGTERM.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    system.adopt_orphans()
    server = system.fork(serve)
    for fd in handed_on:
        os.close(fd)

    signals, _ = system.signal_pipe(signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP)
    status = None
    # End of file on a pipe would not show that the parent has gone: its own forks keep pipes open.
    while os.getppid() == parent and (status := dict(system.reap()).get(server)) is None:
        readable, _, _ = select.select([signals], [], [], _PARENT_CHECK_SECONDS)
        if readable and set(os.read(signals, 256)) != {signal.SIGCHLD}:
            break
    _end_descendants(signal.SIGTERM, _TERM_GRACE_SECONDS)
    _end_descendants(signal.SIGKILL, _KILL_GRACE_SECONDS)
    status = -signal.SIGTERM if status is None else status
    os._exit(status if status >= 0 else 128 - status)


def _end_descendants(number: signal.Signals, patience: float) -> None:
    deadline = time.monotonic() + patience
    signalled: set[object] = set()
    while system.has_children() and time.monotonic() < deadline:
        import psutil  # Only here, since a clean close leaves nothing to look for.

        for process in set(psutil.Process().children(recursive=True)) - signalled:
            signalled.add(process)
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        time.sleep(0.01)
        system.reap()
