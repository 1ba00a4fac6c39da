"""The fork server: imports what the envs need once, starts workers on request, and reports exits."""

from __future__ import annotations

import gc
import os
import select
import signal
import socket

from envpool_svc.process import signals, system
from envpool_svc.process.launch import LAUNCH, Inherited
from envpool_svc.protocol.messages import Exited, Started
from envpool_workers._process import Process


class Server:
    """Starts workers as the socket `control` asks, and keeps each slot's pid in `pids` for the keeper."""

    def __init__(self, inherited: Inherited, sender: int, control: int, pids: memoryview) -> None:
        self._process, self._pids = Process(inherited, sender), pids
        self._control = socket.socket(fileno=control)
        self._control.set_inheritable(False)
        self._forks = False
        self._workers: dict[int, tuple[int, int]] = {}  # pid: slot, sender

    def serve(self, may_fork: bool) -> None:
        """Serve until the keeper ends this process. Unless it `may_fork`, workers are fresh interpreters."""
        self._process.send(Started(os.getpid()))  # The parent asks this pid for a stack if an import hangs.
        if may_fork:
            self._preload()
        gc.enable()
        self._on_child = signal.getsignal(signal.SIGCHLD)
        self._signals, self._wakeup = signals.wakeup_pipe(signal.SIGCHLD)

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
        self._live = _worker.live
        self._factories = _preload.preload(self._process.recipe, self._process.world)
        self._process.warnings.flush()
        self._forks = self._check.allows_forks()
        # A frozen cycle is never freed, so no worker runs `__del__` on its copy of what a factory captured.
        self._itself = self
        # Keeps the collector from writing to the pages that the workers share.
        gc.freeze()

    def _launch(self, slot: int, sender: int, *, fds: list[int]) -> None:
        if self._pids[slot]:
            os.kill(self._pids[slot], signal.SIGKILL)
        self._pids[slot] = pid = system.fork(lambda: self._become_worker(slot, sender, *fds))
        self._workers[pid] = (slot, sender)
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
        for target, fd in enumerate(output, 1):
            os.dup2(fd, target)
            os.close(fd)
        process, inherited = self._process, self._process.inherited
        process.sender = sender
        process.warnings.restart()
        process.send(Started(os.getpid()))
        if self._forks:
            self._check.separate()
            self._live(process, slot, commands, self._factories)
        for fd in (commands, *inherited.descriptors):
            os.set_inheritable(fd, True)
        # A handler does not survive exec, and the signal's default is to kill.
        signal.signal(signals.DUMP_SIGNAL, signal.SIG_IGN)
        line = system.command("worker", inherited, sender, slot, commands)
        with signals.held():
            os.execv(line[0], line)

    def _report_exits(self) -> None:
        for pid, status in system.reap():
            if pid in self._workers:
                # After a clean exit, what the envs have started may still be finishing its files.
                if status:
                    system.kill_group(pid)
                slot, sender = self._workers.pop(pid)
                if self._pids[slot] == pid:
                    self._pids[slot] = 0
                # This follows all that the worker itself wrote to the same pipe.
                self._process.send(Exited(status), sender)
