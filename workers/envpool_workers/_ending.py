"""Ends a worker as Python ends a program: its threads finish, exit handlers run, and files are flushed."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import gc
import math
import os
import signal
import stat
import sys
from collections.abc import Callable
from typing import NoReturn

from envpool_svc.common import notice
from envpool_svc.process import system
from envpool_svc.process.launch import STILL_SECONDS, CloseLimits

_CHECK_SECONDS = 0.08
_last_acts: list[Callable[[], object]] = []


def prepare() -> None:
    """Call this before any import that may register an exit handler, since those run in reverse order."""
    atexit.register(_finish)


def end(last_act: Callable[[], object]) -> NoReturn:
    """Unwind to the interpreter's own exit. `last_act` runs after all threads and exit handlers."""
    pid = os.getpid()
    _last_acts.append(lambda: os.getpid() == pid and last_act())
    atexit.register(_limit_wait_for_children)
    raise system.Finished


def _limit_wait_for_children() -> None:
    """multiprocessing's exit handler joins its children, and one that an env has left may never end."""
    multiprocessing = sys.modules.get("multiprocessing")
    if not (multiprocessing and multiprocessing.active_children()):
        return

    from envpool_svc.process import watchdog

    watch = watchdog.CloseWatch(CloseLimits(STILL_SECONDS, math.inf))

    def end_idle_children(*_: object) -> None:
        children = multiprocessing.active_children()
        if children and not watch.check([child.pid for child in children]):
            signal.setitimer(signal.ITIMER_REAL, _CHECK_SECONDS)
            return
        for child in children:
            notice(
                f"The process {child.name!r} was still running after the envs had closed. It stood still for "
                f"{STILL_SECONDS:g} s, and was ended. If it has work to finish, join it in the env's close()."
            )
            child.terminate()

    signal.signal(signal.SIGALRM, end_idle_children)
    signal.setitimer(signal.ITIMER_REAL, _CHECK_SECONDS)


def _finish() -> None:
    if not _last_acts:
        return
    signal.setitimer(signal.ITIMER_REAL, 0)
    gc.collect()
    with contextlib.suppress(OSError):
        _last_acts.pop()()
    # What remains is to destroy every module, which is slow, and matters only to a file with a buffer.
    if not any(map(_is_output_file, system.open_descriptors() - {1, 2})):
        system.exit_now(0)


def _is_output_file(fd: int) -> bool:
    status = os.fstat(fd)
    is_named = stat.S_ISREG(status.st_mode) and status.st_nlink > 0
    return is_named and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
