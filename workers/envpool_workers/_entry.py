"""Where a fresh interpreter starts: as the root of a pool's tree, or as one spawned worker."""

from __future__ import annotations

import sys

from envpool_workers import _keeper
from envpool_workers.launch import Inherited


def main() -> None:
    role, *words = sys.argv[1].split()
    del sys.argv[1:]
    numbers = [int(word) for word in words]
    inherited = Inherited(*numbers[: len(Inherited._fields)])
    own = numbers[len(inherited) :]
    if role == "worker":
        from envpool_workers import _process, _worker

        slot, sender, commands = own
        _worker.work(_process.Process(inherited, sender), slot, commands)
        return

    sender, control = own

    def serve() -> None:
        from envpool_workers import _server

        _server.Server(inherited, sender, control, forks=role == "forkserver").serve()

    _keeper.keep(inherited.caller, serve, (control, *inherited.descriptors))
