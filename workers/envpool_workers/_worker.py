"""The life of a worker process: wait for a command, carry it out, answer."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from envpool_svc.protocol import Layout, Table, blocks, segment
from envpool_svc.protocol.messages import Close
from envpool_svc.runner import generators
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.stepping import Runner
from envpool_workers._ending import listen_then_close
from envpool_workers._listener import listen
from envpool_workers._process import Process


def work(process: Process, slot: int, commands: int, factories: Factories | None = None) -> None:
    """Serve the commands on the descriptor `commands`, until told to close or until it ends."""
    inherited, recipe = process.inherited, process.recipe
    os.set_inheritable(commands, False)
    blocks.use_mailbox(inherited.mailbox)

    def map_table(layout: Layout, envs: range) -> Table:
        held = recipe.envs
        offset = segment.table_offset(inherited.slots, held)
        memory = segment.map_range(inherited.segment, offset, layout.nbytes(len(held)))
        table = Table.allocate(layout.stored, (len(held),), memory)
        return table.part(slice(envs.start - held.start, envs.stop - held.start))

    def prepare() -> None:
        process.world.initialize(recipe.worker_init)
        for module in recipe.imports:
            importlib.import_module(module)

    status = segment.map_statuses(inherited.segment, inherited.slots)[slot]
    factories = factories or Factories.from_recipe(recipe, process.world)
    own = generators.current()
    own.name = (recipe.envs.start, process.sender, 1)
    if timeouts := recipe.concurrent:
        # Imported only here, since no other worker needs asyncio.
        import asyncio

        from envpool_svc.runner.concurrent import ConcurrentRunner
        from envpool_workers import _concurrent_listener

        def make_runner(emit: Callable[[list[Any]], None]) -> ConcurrentRunner:
            return ConcurrentRunner(factories, status, emit, map_table, timeouts, prepare, own.seed)

        asyncio.run(_concurrent_listener.listen(process, commands, make_runner))
    else:
        runner = Runner(factories, status, process.send, map_table, prepare, own.seed)
        listen_then_close(
            lambda: listen(process, slot, commands, runner),
            lambda: runner.handle(Close()),
            commands,
            inherited.replies,
        )
    status[segment.PHASE] = segment.EXIT
