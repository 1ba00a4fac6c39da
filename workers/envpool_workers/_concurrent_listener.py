"""The main loop of a worker whose envs wait side by side. All its commands come by pipe."""

from __future__ import annotations

import asyncio
import os
import pickle
from collections.abc import Callable
from typing import Any

from envpool_svc.process import system
from envpool_svc.protocol import wire
from envpool_svc.protocol.messages import Close, Stepped
from envpool_svc.runner.concurrent import ConcurrentRunner, StepCommand
from envpool_workers._ending import detach_from_caller
from envpool_workers._listener import yield_on_waking
from envpool_workers._process import Process

_MANY_THREADS = 64


async def listen(process: Process, commands: int, make_runner: Callable[..., ConcurrentRunner]) -> None:
    """Serve the descriptor `commands`, until told to close or until the pipe ends."""
    envs = len(process.recipe.envs)
    yield_on_waking(envs)
    if envs // process.inherited.slots >= _MANY_THREADS:
        system.expect_threads(envs // process.inherited.slots)

    def emit(news: list[Any]) -> None:
        try:
            process.warnings.flush()
            for message in news:
                if message is None:
                    process.report_done()
                elif type(message) is Stepped:
                    process.report_stepped(*message)
                else:
                    process.send(message)
        except BrokenPipeError:
            detach_from_caller(process.inherited.replies)

    def read() -> None:
        if not (data := os.read(commands, wire.READ_SIZE)):
            # The caller has died.
            loop.remove_reader(commands)
            detach_from_caller(process.inherited.replies)
            runner.submit([Close()])
        runner.submit(
            [
                pickle.loads(payload)
                if kind == wire.MESSAGE
                else StepCommand(kind, wire.envs_to_step(payload))
                for _, kind, payload in reader.feed(data)
            ]
        )

    loop, reader, runner = asyncio.get_running_loop(), wire.Reader(), make_runner(emit)
    loop.add_reader(commands, read)
    await runner.run()
    loop.remove_reader(commands)
