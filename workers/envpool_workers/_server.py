"""The fork server: imports what the envs need once, starts workers on request, and reports exits."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import socket

from envpool_svc.process import signals, system
from envpool_svc.process.launch import LAUNCH, Inherited, Ledger
from envpool_svc.protocol.messages import Exited, Started
from envpool_workers._process import Process


class Server:
    """With `forks`, workers are copies of this process. Otherwise each is a fresh interpreter."""

    def __init__(
        self, inherited: Inherited, sender: int, control: int, ledger: Ledger, *, forks: bool
    ) -> None:
        self._process = Process(inherited, sender)
        self._control = socket.socket(fileno=control)
        self._control.set_inheritable(False)
        self._ledger = ledger
        os.set_inheritable(ledger.fd, False)
        self._forks = forks
        self._workers: dict[int, tuple[int, int]] = {}  # pid: slot, sender

    def serve(self) -> None:
        """Serve until the keeper ends this process."""
        # The first `Started` gives the pid to ask for a stack. The second says that imports are over.
        self._process.send(Started(os.getpid()))
        if self._forks:
            self._preload()
        gc.enable()
        self._on_child = signal.getsignal(signal.SIGCHLD)
        self._signals, self._wakeup = signals.pipe(signal.SIGCHLD)
        self._process.send(Started(os.getpid()))

        poller = select.poll()
        poller.register(self._control, select.POLLIN)
        poller.register(self._signals, select.POLLIN)
        while True:
            for fd, _ in poller.poll():
                if fd == self._signals:
                    os.read(fd, 4096)
                    self._report_exits()
                    continue
                request, fds, _, _ = socket.recv_fds(self._control, LAUNCH.size, 3)
                if request:
                    self._launch(*LAUNCH.unpack(request), fds=fds)
                else:
                    # The caller has died. Leaving now would kill the workers before they close their envs.
                    poller.unregister(fd)

    def _preload(self) -> None:
        from envpool_workers import _preload, _worker

        gc.freeze()
        gc.enable()
        self._check = _preload.ForkCheck()
        self._work = _worker.work
        self._factories = _preload.preload(self._process.recipe, self._process.world)
        self._process.warnings.flush()
        self._forks = self._check.allows_forks()
        # A frozen cycle is never freed, so no worker runs `__del__` on its copy of what a factory captured.
        self._itself = self
        # Keeps the collector from writing to the pages that the workers share.
        gc.freeze()

    def _launch(self, slot: int, sender: int, *, fds: list[int]) -> None:
        for pid, (other, _) in self._workers.items():
            if other == slot:
                os.kill(pid, signal.SIGKILL)
        pid = system.fork(lambda: self._become_worker(slot, sender, *fds))
        self._workers[pid] = (slot, sender)
        self._ledger.set_pid(slot, pid)
        for fd in fds:
            os.close(fd)

    def _become_worker(self, slot: int, sender: int, commands: int, *output: int) -> None:
        # A group of its own, so that what its envs start can be ended with it.
        os.setpgid(0, 0)
        # Its result is of no use: from Python 3.12, asyncio has made this call already, at the fork.
        signal.set_wakeup_fd(-1)
        os.close(self._wakeup)
        signal.signal(signal.SIGCHLD, self._on_child or signal.SIG_DFL)
        os.close(self._signals)
        self._control.close()
        os.close(self._ledger.fd)
        for target, fd in enumerate(output, 1):
            os.dup2(fd, target)
            os.close(fd)
        self._process.become(sender)
        self._process.send(Started(os.getpid()))
        if self._forks:
            self._check.separate()
            self._process.live(lambda: self._work(self._process, slot, commands, self._factories))
        inherited = self._process.inherited
        for fd in (commands, *inherited.descriptors):
            os.set_inheritable(fd, True)
        # A handler does not survive exec, and the signal's default is to kill.
        signal.signal(signals.DUMP_SIGNAL, signal.SIG_IGN)
        line = system.command("worker", *inherited, slot, sender, commands)
        with signals.held():
            os.execv(line[0], line)

    def _report_exits(self) -> None:
        for pid, status in system.reap():
            if pid in self._workers:
                # After a clean exit, what the envs have started may still be finishing its files.
                if status:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(pid, signal.SIGKILL)
                slot, sender = self._workers.pop(pid)
                if all(other != slot for other, _ in self._workers.values()):
                    self._ledger.set_pid(slot, 0)
                # This follows all that the worker itself wrote to the same pipe.
                with contextlib.suppress(BrokenPipeError):
                    self._process.send(Exited(status), sender=sender)
