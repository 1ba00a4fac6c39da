"""The set-up that the fork server and a spawned worker both need before they run user code."""

from __future__ import annotations

import faulthandler
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from envpool_svc.process import signals
from envpool_svc.process.captures import read_recipe
from envpool_svc.process.launch import Inherited
from envpool_svc.process.script import World
from envpool_svc.protocol import patience, wire
from envpool_svc.protocol.messages import Recipe
from envpool_svc.runner import generators
from envpool_workers import _ending
from envpool_workers._warnings import WarningRelay


class Process:
    """One process's line to the parent, its warning relay, and the recipe."""

    def __init__(self, inherited: Inherited, sender: int) -> None:
        self.inherited = inherited
        self.sender = sender
        self.has_spoken = False
        self.patience = patience(inherited.slots)  # Reads files, so forks inherit the answer.
        for fd in inherited.descriptors:
            os.set_inheritable(fd, False)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(line_buffering=True, write_through=False)
        faulthandler.enable(2)
        # faulthandler writes from the signal handler itself, so it works while C code holds the GIL.
        faulthandler.register(signals.DUMP_SIGNAL, inherited.stacks)
        self.warnings = WarningRelay(self.send)
        self.recipe: Recipe = read_recipe(inherited.recipe)
        self.world = World(self.recipe.script, self.warnings.warn, self.warnings.post)
        generators.install(self.world.seeds, bool(self.recipe.concurrent))

    def become(self, sender: int) -> None:
        """Take a worker's identity, after a fork."""
        self.sender = sender
        self.warnings.restart()

    def live(self, work: Callable[[], object]) -> NoReturn:
        """Do a worker's work, and then end as a program does."""
        signals.restore_in_forks()
        work()
        _ending.end(self.warnings.flush)

    def send(self, message: object, sender: int | None = None) -> None:
        """Send one of `messages`. Only the main thread may: packets of two threads would mix."""
        self.has_spoken = True
        for packet in wire.message_packets(self.sender if sender is None else sender, message):
            os.write(self.inherited.replies, packet)

    def report_stepped(self, envs: Sequence[int] | None, when: float) -> None:
        """Have the parent finish the tickets of a step, after it has read all that was sent during it."""
        for packet in wire.stepped_packets(self.sender, envs, when):
            os.write(self.inherited.replies, packet)

    def report_done(self) -> None:
        """Tell the parent that its oldest request has been carried out."""
        os.write(self.inherited.replies, wire.signal(self.sender, wire.DONE))
