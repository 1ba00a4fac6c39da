"""Runs short sessions against `envpool-run serve`, while connections drop and its workers are killed.

    python scripts/soak_serve.py [--sessions 10000] [--seed 0] [--concurrent]

Every answer must belong to its own session and step. Afterwards every env must be free and working, and the
server must have the descriptors and processes, and about the memory, that it had a fifth of the way in.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request

import psutil
from websockets.asyncio.client import connect

ENVS, WORKERS, CLIENTS = 8, 4, 24
MAX_GROWTH_MIB = 8


class Echo:
    def reset(self, *, seed=None, options=None):
        self.session, self.steps = options["session"], 0
        return [self.session, 0, None], {"pid": os.getpid()}

    def step(self, action):
        time.sleep(0.001)
        self.steps += 1
        return [self.session, self.steps, action], float(self.session), False, False, {}


class Soak:
    def __init__(self, address, server, seed):
        self.address, self.server, self.seed = address, server, seed
        self.counts = collections.Counter()

    async def session(self, number):
        rng = random.Random(f"{self.seed}/{number}")
        fate = "kill" if number % 100 == 50 else rng.choice(["close", "close", "drop", "drop in a step"])
        async with connect(f"ws://{self.address}/ws", proxy=None) as client:
            for step in range(rng.randint(fate == "kill", 4)):
                action = f"{number}:{step}" if step else None
                answer = await ask(
                    client, *(("step", {"action": action}) if step else ("reset", {"session": number}))
                )
                if "code" in answer:
                    assert "SIGKILL" in answer["message"], answer
                    self.counts["lost to a kill"] += 1
                    break
                assert answer["observation"] == {"observation": [number, step, action]}, (number, answer)
                assert answer["reward"] == (number if step else None), (number, answer)
                self.counts["answers"] += 1
                if fate == "kill" and not step:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(answer["metadata"]["pid"], signal.SIGKILL)
            if fate == "drop in a step":
                await client.send(json.dumps({"type": "step", "data": {"action": "unread"}}))
            if fate.startswith("drop"):
                client.transport.abort()
        self.counts[fate] += 1

    async def run(self, numbers):
        """Run the sessions, check that every env works, and return what the idle server holds."""

        async def client(queue):
            for number in queue:
                await asyncio.wait_for(self.session(number), 120)

        queue = iter(numbers)
        await asyncio.gather(*(client(queue) for _ in range(CLIENTS)))
        async with contextlib.AsyncExitStack() as stack:
            for number in range(ENVS):
                each = await stack.enter_async_context(connect(f"ws://{self.address}/ws", proxy=None))
                assert "observation" in await ask(each, "reset", {"session": number})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(100):
            with opener.open(f"http://{self.address}/stats", timeout=30) as response:
                stats = json.load(response)
            await asyncio.sleep(0.1)
            if not stats["envs_held"] + stats["clients_waiting"]:
                processes = len(self.server.children(recursive=True))
                return self.server.num_fds(), processes, self.server.memory_info().rss / 2**20
        raise AssertionError(f"Envs are still held: {stats}")


async def ask(client, kind, data):
    await client.send(json.dumps({"type": kind, "data": data}))
    return json.loads(await asyncio.wait_for(client.recv(), 60))["data"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--concurrent", action="store_true")
    arguments = parser.parse_args()

    command = [sys.executable, "-m", "envpool_svc", "serve", f"{__file__}:Echo", "--port=0"]
    command += [f"--num-envs={ENVS}", f"--num-workers={WORKERS}", *["--concurrent"] * arguments.concurrent]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            address = server.stdout.readline().strip().rpartition("/")[2]
            soak, fifth = Soak(address, psutil.Process(server.pid), arguments.seed), arguments.sessions // 5
            early = asyncio.run(soak.run(range(fifth)))
            late = asyncio.run(soak.run(range(fifth, arguments.sessions)))
        finally:
            server.terminate()
            log.seek(0)
            errors = "".join(log.read().partition("Traceback")[1:])
            print(errors[:4000], end="", file=sys.stderr)
    print(f"{arguments.sessions:,} sessions:", ", ".join(f"{n:,} {what}" for what, n in soak.counts.items()))
    for what, before, after in zip(("descriptors", "processes", "MiB"), early, late, strict=True):
        print(f"{what}: {before:.0f} after a fifth, and {after:.0f} at the end")
    assert late[:2] == early[:2] and late[2] - early[2] < MAX_GROWTH_MIB, "The server leaks."
    assert not errors, "The server has logged an exception."


if __name__ == "__main__":
    main()
