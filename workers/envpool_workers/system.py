"""The operating-system calls of the process tree."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import warnings
from collections.abc import Callable
from types import ModuleType

DUMP_SIGNAL = signal.SIGVTALRM
"""Asks a process for its Python stack. Job schedulers and envs already use SIGUSR1 and SIGUSR2."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def command(role: str, *arguments: object) -> list[str]:
    """Return the command line of a fresh interpreter that runs `role` with this one's `sys.path`."""
    path = [str(entry) for entry in sys.path]
    # A relative entry no longer finds what it found before the program changed its directory.
    specs = [
        vars(module).get("__spec__")
        for name, module in list(sys.modules.items())
        if "." not in name and isinstance(module, ModuleType)
    ]
    for spec in filter(None, specs):
        if spec.has_location:
            root = os.path.dirname(
                os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin
            )
            path += [root] if root not in path else []
    program = "import sys; sys.path[:] = sys.argv[2:]; from envpool_workers._entry import main; main()"
    # -u also unbuffers C's stdio, which would otherwise hold lines back and repeat them in each fork.
    flags = ["-u", *["-O"] * sys.flags.optimize]
    return [sys.executable, *flags, "-c", program, " ".join(map(str, (role, *arguments))), *path]


def fork(run: Callable[[], object]) -> int:
    """Run `run` in a child that is killed when this process ends. Call it from the main thread."""
    parent = os.getpid()
    with warnings.catch_warnings():
        # Python 3.12 warns of threads. Where an import has started one, the child goes on to exec.
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child:
        return child
    status = 1
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # The parent may have ended before that request.
        if os.getppid() == parent:
            run()
            status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(status)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_pipe(*numbers: signal.Signals) -> tuple[int, int]:
    """Return both ends of a pipe that gets one byte, the signal's number, for each of these signals."""
    read, write = os.pipe()
    os.set_blocking(write, False)
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return read, write


def reap() -> list[tuple[int, int]]:
    """Collect the children that have ended: each one's pid, and its exit code or negated signal."""
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (result := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((result[0], os.waitstatus_to_exitcode(result[1])))
    return ended


def has_children() -> bool:
    """Whether any child is left. This may collect one that has ended."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
