"""The life of a worker process, from its set-up to its exit."""

from __future__ import annotations

import importlib
import os
from typing import Any, NoReturn

from envpool_svc.process import signals
from envpool_svc.protocol import Layout, Table, blocks, segment
from envpool_svc.runner import generators
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.stepping import Runner
from envpool_workers import _ending, _listener
from envpool_workers._process import Process


def live(process: Process, slot: int, commands: int, factories: Factories | None = None) -> NoReturn:
    """Do a worker's work, and then end as a program does."""
    signals.restore_in_forks()
    _work(process, slot, commands, factories)
    _ending.end(process.warnings.flush)


def _work(process: Process, slot: int, commands: int, factories: Factories | None) -> None:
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

        def emit(messages: list[Any]) -> None:
            process.warnings.flush()
            for message in messages:
                process.send(message)

        async def listen() -> None:
            runner = ConcurrentRunner(factories, status, emit, map_table, timeouts, prepare, own.seed)
            await _listener.listen_concurrently(process, commands, runner)

        asyncio.run(listen())
    else:
        runner = Runner(factories, status, process.send, map_table, prepare, own.seed)
        _listener.listen(process, slot, commands, runner)
    status[segment.PHASE] = segment.EXIT
