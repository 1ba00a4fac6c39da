"""The parent's handles on one process tree: its keeper, its fork server and its workers."""

from __future__ import annotations

import array
import contextlib
import io
import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence

import psutil

from envpool_svc.engine.config import Options
from envpool_svc.engine.transports._base import Death
from envpool_svc.engine.transports._output import OWN_FRAME, OutputRelay, ProcessOutput
from envpool_svc.process import signals, system, watchdog
from envpool_svc.process.launch import LAUNCH, Inherited
from envpool_svc.process.variables import without_mpi

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_END_SECONDS = 4.0
_STACK_SECONDS = 0.5
_STACK_BYTES = 8192
_OUT_OF_MEMORY = "The kernel's out-of-memory killer is a likely cause: look in `dmesg`, and at memory limits."
_CRASH = "Native code crashed. To debug it in this process, pass num_workers=0."
_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")
_ADVICE = {"SIGKILL": _OUT_OF_MEMORY} | dict.fromkeys(_CRASH_SIGNALS, _CRASH)


def environment(threads: int | None) -> dict[str, str]:
    """Return the workers' environment variables: the caller's, less MPI's, with threads limited."""
    own = without_mpi(os.environ)
    if threads is not None:
        return {**own, **dict.fromkeys(_THREAD_VARIABLES, str(threads))}
    return {**dict.fromkeys(_THREAD_VARIABLES, os.environ.get("OMP_NUM_THREADS", "1")), **own}


class Tree:
    """Starts the tree. `server_pid` is set by whoever reads the server's messages."""

    def __init__(
        self,
        options: Options,
        inherited: Inherited,
        sender: int,
        variables: Mapping[str, str],
        directory: str,
        relay: OutputRelay | None,
    ) -> None:
        self.sender = sender
        self.server_pid: int | None = None
        self.output = ProcessOutput()
        self._control, theirs = socket.socketpair()
        self._limits, self._started = options.close_limits, time.monotonic()
        with theirs, contextlib.ExitStack() as stack:
            stdout, stderr = map(stack.enter_context, relay.open(self.output)) if relay else (None, None)
            stack.enter_context(signals.held())
            self._keeper = subprocess.Popen(
                system.command(options.start_method, inherited, sender, theirs.fileno(), self._limits),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=(*inherited.descriptors, theirs.fileno()),
                cwd=directory,
                env=variables,
            )

    def launch(self, slot: int, sender: int, files: Sequence[io.FileIO]) -> None:
        """Ask for a worker that reads commands from the first file and prints to any others."""
        descriptors = array.array("i", [file.fileno() for file in files])
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors
        # If the server has died, `death` says so at the next check.
        with contextlib.suppress(ConnectionError):
            self._control.sendmsg([LAUNCH.pack(slot, sender)], [rights], getattr(socket, "MSG_NOSIGNAL", 0))

    def death(self) -> Death | None:
        """Return how the workers were lost if the tree has ended, or None while it lives."""
        if (code := self._keeper.poll()) is None:
            return None
        death = exited(128 - code if code > 128 else code)
        return death._replace(cause=f"was lost when the fork server {death.cause}")

    def await_leftovers(self, closed_at: float) -> None:
        """Let what the envs have left running finish. `closed_at` is when closing began, by `monotonic`."""
        watchdog.await_leftovers(self._keeper.pid, self.server_pid, closed_at - self._started, self._limits)

    def end(self) -> None:
        """End every process of the tree, with SIGTERM and then SIGKILL, and wait for that."""
        try:
            self._keeper.send_signal(signals.END_SIGNAL)
            # A stopped keeper could not act on that.
            self._keeper.send_signal(signal.SIGCONT)
            self._keeper.wait(_END_SECONDS)
        except subprocess.TimeoutExpired:
            self._keeper.kill()
            self._keeper.wait(_END_SECONDS)
        finally:
            self._control.close()


def exited(status: int) -> Death:
    """Describe an exit code, or a negated signal number."""
    if status >= 0:
        advice = "Look for a call of os._exit, or of C's exit."
        return Death(f"exited with code {status}", advice, status=status)
    name = {number.value: number.name for number in signal.Signals}.get(-status, f"signal {-status}")
    return Death(f"was killed by {name}", _ADVICE.get(name, ""), status=status)


def python_stack(pid: int, file: io.FileIO) -> str:
    """Return the Python stacks of a process of the tree, which writes them to `file` on request."""
    try:
        if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            return "The process was stopped, by SIGSTOP or a debugger."
        file.truncate(0)
        file.seek(0)
        os.kill(pid, signals.DUMP_SIGNAL)
    except (psutil.Error, ProcessLookupError):
        return ""
    text, deadline = b"", time.monotonic() + _STACK_SECONDS
    # faulthandler writes in pieces and marks no end, so wait until the text stops growing.
    while time.monotonic() < deadline:
        time.sleep(0.02)
        text, before = os.pread(file.fileno(), _STACK_BYTES, 0), text
        if text and text == before:
            break
    lines = text.decode(errors="replace").splitlines()
    return "\n".join(line for line in lines if not OWN_FRAME.match(line))
