"""Where a fresh interpreter starts: as the root of a pool's tree, or as one spawned worker."""

from __future__ import annotations

import gc
import sys

from envpool_svc.process import signals
from envpool_svc.process.launch import Inherited, Ledger
from envpool_workers import _ending, _keeper


def main() -> None:
    # Our own imports leave next to no garbage, and looking for it would slow them down.
    gc.disable()
    _ending.prepare()
    role, *words = sys.argv[1].split()
    del sys.argv[1:]
    numbers = [int(word) for word in words]
    inherited = Inherited(*numbers[: len(Inherited._fields)])
    own = numbers[len(inherited) :]
    if role == "worker":
        signals.outlive_job_signals()
        from envpool_workers import _process, _worker

        slot, sender, commands = own
        gc.enable()
        process = _process.Process(inherited, sender)
        process.live(lambda: _worker.work(process, slot, commands))

    sender, control, ledger = own

    def serve() -> None:
        signals.outlive_job_signals()
        from envpool_workers import _server

        _server.Server(inherited, sender, control, Ledger(ledger), forks=role == "forkserver").serve()

    _keeper.keep(inherited, serve, control, Ledger(ledger))
