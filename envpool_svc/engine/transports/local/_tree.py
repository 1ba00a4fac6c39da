"""The parent's handles on one process tree: its keeper, its fork server and its workers' pipes."""

from __future__ import annotations

import array
import contextlib
import io
import os
import select
import signal
import socket
import subprocess
import time
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import psutil

from envpool_svc.engine.relays import OutputRelay, Printer, is_own_frame, pipe
from envpool_svc.engine.transports import Usage
from envpool_svc.engine.transports.local._inbox import Inbox
from envpool_svc.process import signals, system, watchdog
from envpool_svc.process.launch import LAUNCH, CloseLimits, Inherited, Ledger
from envpool_svc.process.script import without_mpi
from envpool_svc.protocol.segment import anonymous_file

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

_command_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def environment(threads: int | None) -> dict[str, str]:
    """Return the workers' environment variables: the caller's, less MPI's, with threads limited."""
    own = without_mpi(os.environ)
    if threads is not None:
        return {**own, **dict.fromkeys(_THREAD_VARIABLES, str(threads))}
    return {**dict.fromkeys(_THREAD_VARIABLES, os.environ.get("OMP_NUM_THREADS", "1")), **own}


class Tree:
    """Starts the tree. `server_pid` and `is_up` are set by whoever reads the server's messages."""

    def __init__(
        self,
        start_method: str,
        inherited: Inherited,
        sender: int,
        variables: Mapping[str, str],
        directory: str,
        relay: OutputRelay | None,
        limits: CloseLimits,
    ) -> None:
        self.sender = sender
        self.server_pid: int | None = None
        self.is_up = False
        self.printer = Printer()
        self._control, theirs = socket.socketpair()
        self._ledger = anonymous_file()
        Ledger(self._ledger.fileno()).set_close_limits(limits)
        self._limits, self._started = limits, time.monotonic()
        own = (theirs.fileno(), self._ledger.fileno())
        with theirs, contextlib.ExitStack() as stack:
            output = [stack.enter_context(end) for end in relay.open(self.printer)] if relay else [None, None]
            stack.enter_context(signals.held())
            self._keeper = subprocess.Popen(
                system.command(start_method, *inherited, sender, *own),
                stdin=subprocess.DEVNULL,
                stdout=output[0],
                stderr=output[1],
                pass_fds=(*inherited.descriptors, *own),
                cwd=directory,
                env=variables,
            )

    def launch(self, slot: int, sender: int, files: Sequence[io.FileIO]) -> None:
        """Ask for a worker that reads commands from the first file and prints to any others."""
        # If the server has died, `status` says so at the next check.
        with contextlib.suppress(ConnectionError):
            rights = (
                socket.SOL_SOCKET,
                socket.SCM_RIGHTS,
                array.array("i", [file.fileno() for file in files]),
            )
            self._control.sendmsg([LAUNCH.pack(slot, sender)], [rights], getattr(socket, "MSG_NOSIGNAL", 0))

    def status(self) -> int | None:
        """Return how the tree ended, as an exit code or negated signal, or None while it lives."""
        code = self._keeper.poll()
        return 128 - code if code is not None and code > 128 else code

    def seconds(self) -> float:
        """Return for how long the tree has run, less the times when it was stopped."""
        return 0.0 if self._ledger.closed else Ledger(self._ledger.fileno()).seconds()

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
            self._ledger.close()


class CommandPipe:
    """The parent's end of a worker's command pipe. It writes packets in order, and never blocks.

    Packets that are sent before `open` wait for it. While the pipe is full, this object is in `backlogged`,
    and room in the pipe ends any wait of `inbox`.
    """

    def __init__(self, inbox: Inbox, backlogged: dict[CommandPipe, int]) -> None:
        self.file: io.FileIO | None = None
        self._inbox, self._backlogged = inbox, backlogged
        self._reader: io.FileIO | None = None
        self._backlog: deque[bytes] = deque()

    def open(self, keep_reader: bool) -> io.FileIO:
        """Make the pipe, and return the worker's end."""
        theirs, self.file = pipe()
        _command_files.add(self.file)
        os.set_blocking(self.file.fileno(), False)
        if keep_reader:
            self._reader = io.FileIO(os.dup(theirs.fileno()))
        return theirs

    def send(self, packets: Iterable[bytes] = ()) -> None:
        """Queue `packets`, and write as much of the queue as the pipe takes."""
        backlog = self._backlog
        backlog.extend(packets)
        if self.file is None or self.file.closed:
            return
        fd = self.file.fileno()
        try:
            while backlog:
                os.write(fd, backlog[0])
                backlog.popleft()
        except BlockingIOError:
            self._inbox.poller.register(fd, select.POLLOUT)
            self._backlogged[self] = fd
            return
        except BrokenPipeError:
            backlog.clear()  # The report of the worker's exit is on its way.
        if self._backlogged:
            self._stop_waiting()

    def forget(self) -> None:
        """Drop what has not been written."""
        self._backlog.clear()

    def close(self) -> None:
        self._stop_waiting()
        for file in filter(None, (self.file, self._reader)):
            file.close()

    def _stop_waiting(self) -> None:
        if fd := self._backlogged.pop(self, None):
            self._inbox.poller.unregister(fd)


def _close_command_files() -> None:
    # A worker learns that the caller has died from the end of its pipe, so no fork may keep that pipe open.
    for file in list(_command_files):
        file.close()


os.register_at_fork(after_in_child=_close_command_files)


def usage(pid: int) -> Usage | None:
    """Return what a process on this machine uses, or None if it has ended."""
    try:
        process = psutil.Process(pid)
        times, memory = process.cpu_times(), process.memory_full_info()
    except psutil.Error:
        return None
    return socket.gethostname(), times.user + times.system, getattr(memory, "pss", memory.uss)


def kill_group(pid: int) -> None:
    """Kill a worker and whatever it started in its process group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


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
    return "\n".join(line for line in lines if not is_own_frame(line))
