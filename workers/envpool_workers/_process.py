"""The set-up that the fork server and a spawned worker both need before they run user code."""

from __future__ import annotations

import faulthandler
import io
import os
import stat
import sys

from envpool_svc.process import signals
from envpool_svc.process.captures import read_recipe
from envpool_svc.process.launch import Inherited
from envpool_svc.process.script import World
from envpool_svc.protocol import has_spare_cpu, patience, wire
from envpool_svc.protocol.messages import Recipe
from envpool_svc.runner import generators
from envpool_workers._warnings import WarningRelay


class Process:
    """One process's line to the parent, its warning relay, and the recipe."""

    def __init__(self, inherited: Inherited, sender: int) -> None:
        self.inherited = inherited
        self.sender = sender
        self.has_spoken = False
        # These read files, so forks inherit the answers.
        self.patience, self.has_spare_cpu = patience(inherited.slots), has_spare_cpu(inherited.slots)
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

    def send(self, message: object, sender: int = 0) -> None:
        """Send what `wire.packets` takes. Only the main thread may: packets of two threads would mix."""
        self.has_spoken = True
        for packet in wire.packets(sender or self.sender, message):
            self.write(packet)

    def write(self, packet: bytes) -> None:
        try:
            os.write(self.inherited.replies, packet)
        except BrokenPipeError:  # The main loop goes on until it finds the end of its command pipe.
            self.detach()

    def detach(self) -> None:
        """Point the pipes to a caller that has died at /dev/null, so that envs can print while they close."""
        with open(os.devnull, "wb") as null:
            for fd in (self.inherited.replies, 1, 2):
                if not stat.S_ISREG(os.fstat(fd).st_mode):
                    os.dup2(null.fileno(), fd, inheritable=fd <= 2)
