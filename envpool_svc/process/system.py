"""The operating-system calls of the process tree."""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_FUTEX_HASH, _PR_FUTEX_HASH_SET_SLOTS = 78, 1
_FLAGS = {"optimize": "-O", "bytes_warning": "-b", "no_user_site": "-s", "ignore_environment": "-E"}


class Finished(SystemExit):
    """Leaves a child of `fork` through the interpreter's own exit."""


def command(*arguments: object) -> list[str]:
    """Return the command line of a fresh interpreter of the tree, with this one's path and options."""
    path = [str(entry) for entry in sys.path]
    # A relative entry no longer finds what it found before the program changed its directory.
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if "." not in name and isinstance(module, ModuleType) else None
        if spec and spec.has_location:
            folder = os.path.dirname(spec.origin)
            root = os.path.dirname(folder) if spec.submodule_search_locations else folder
            path += [root] if root not in path else []
    program = "import sys; sys.path[:] = sys.argv[2:]; from envpool_workers._entry import main; main()"
    # -u also unbuffers C's stdio, which would otherwise hold lines back and repeat them in each fork.
    flags = ["-u", *["-B"] * sys.dont_write_bytecode]
    flags += [flag for name, flag in _FLAGS.items() for _ in range(getattr(sys.flags, name))]
    flags += [f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()]
    return [sys.executable, *flags, "-c", program, json.dumps(arguments), *path]


def fork(run: Callable[[], object]) -> int:
    """Run `run` in a child that is killed when this process ends. Call it from the main thread."""
    parent = os.getpid()
    with warnings.catch_warnings():
        # Python 3.12 and JAX warn of threads. Where an import has started one, the child goes on to exec.
        warnings.simplefilter("ignore")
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
    except Finished:
        raise
    except BaseException:
        sys.excepthook(*sys.exc_info())
    exit_now(status)


def exit_now(status: int) -> NoReturn:
    """End this process without any exit handler, once what it has printed is written."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


def pipe() -> tuple[io.FileIO, io.FileIO]:
    """Return a pipe's ends as files, which close themselves if an interrupt loses them."""
    # This is one call in C, so that no interrupt falls between making the descriptors and owning them.
    read, write = map(io.FileIO, os.pipe(), "rw")
    return read, write


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def expect_threads(count: int) -> None:
    """Size the kernel's table of this process's waiting threads. A kernel without such a table refuses.

    By default it is sized for the number of CPUs, and then each lock operation walks past dozens of sleepers.
    """
    _prctl(_PR_FUTEX_HASH, _PR_FUTEX_HASH_SET_SLOTS, 4 << count.bit_length())


def open_descriptors() -> set[int]:
    """Return this process's open file descriptors."""
    found = set()
    for fd in map(int, os.listdir("/dev/fd")):
        # The listing includes the descriptor that it was read through.
        with contextlib.suppress(OSError):
            os.fstat(fd)
            found.add(fd)
    return found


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


def families(pids: Iterable[int]) -> list[Any]:
    """Return psutil's handles on processes, each followed by its descendants, but none on this process."""
    import psutil  # The keeper needs it only if something is left at the end, and it is slow to import.

    found: dict[int, psutil.Process] = {}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            if pid not in found:
                root = psutil.Process(pid)
                found |= {process.pid: process for process in (root, *root.children(recursive=True))}
    return [process for pid, process in found.items() if pid != os.getpid()]


def kill_group(pid: int) -> None:
    """Kill a worker and whatever it started in its process group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _prctl(option: int, value: int, second: int = 0) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, second, 0, 0)))
