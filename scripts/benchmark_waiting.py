"""Times envs that wait, beside a plain asyncio loop that gives each env a thread.

    python scripts/benchmark_waiting.py [--rounds 3]

`leases` steps text envs whose step sleeps 0.1 s, and then measures the idle pool. `episodes` plays tasks of
uneven length with slow resets. Their ideal time is the sum of all sleeps, divided by the number of envs.
The contenders take turns, and each figure is the median of the rounds.
"""

import argparse
import asyncio
import contextlib
import functools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from envpool_svc import AsyncEnvPool

WORKERS = 2
LEASE_STEP, TASK_STEP, TASK_RESET, TASK_ENVS = 0.1, 0.02, 0.1, 16


class Sleeper:
    def __init__(self, step_seconds, reset_seconds=0.0):
        self.step_seconds, self.reset_seconds = step_seconds, reset_seconds

    def reset(self, *, seed=None, options=None):
        time.sleep(self.reset_seconds)
        self.left = options["length"]
        return "Find the answer.", {}

    def step(self, action):
        time.sleep(self.step_seconds)
        self.left -= 1
        return f"The tool ran {action}.", 0.0, self.left == 0, False, {}


class Threaded:
    """What users write without a pool: envs in this process, and a thread for each."""

    def __init__(self, make, count):
        self.envs, self.threads = [make() for _ in range(count)], ThreadPoolExecutor(count)

    @contextlib.asynccontextmanager
    async def lease(self):
        env = self.envs.pop()
        yield ThreadedEnv(env, functools.partial(asyncio.get_running_loop().run_in_executor, self.threads))
        self.envs.append(env)


class ThreadedEnv:
    def __init__(self, env, run):
        self.reset = lambda options: run(lambda: env.reset(options=options))
        self.step = lambda action: run(env.step, action)


async def steps_per_second(pool, envs, seconds):
    steps, is_over = 0, False

    async def play():
        nonlocal steps
        async with pool.lease() as env:
            await env.reset(options={"length": -1})
            while not is_over:
                await env.step("search")
                steps += 1

    players = asyncio.gather(*(play() for _ in range(envs)))
    await asyncio.sleep(seconds / 3)
    before, start = steps, time.perf_counter()
    await asyncio.sleep(seconds)
    speed, is_over = (steps - before) / (time.perf_counter() - start), True
    await players
    return speed


def leases(envs, seconds, rounds):
    make, speeds = functools.partial(Sleeper, LEASE_STEP), {"pool": [], "asyncio with threads": []}
    with AsyncEnvPool(make, WORKERS, num_envs=envs, concurrent=True) as pool:
        for turn in range(rounds):
            speeds["pool"].append(asyncio.run(steps_per_second(pool, envs, seconds)))
            if turn == 0:
                report_idle(seconds)
            plain = Threaded(make, envs)
            with plain.threads:
                speeds["asyncio with threads"].append(asyncio.run(steps_per_second(plain, envs, seconds)))
    for name, own in speeds.items():
        speed = statistics.median(own)
        print(
            f"leases, {name}: {speed:,.0f} steps/s, {speed * LEASE_STEP / envs:.2f} of what sleeping allows"
        )


def report_idle(seconds):
    caller = psutil.Process()
    processes = [caller, *caller.children(recursive=True)]
    own, *others = (process.memory_full_info().pss / 2**20 for process in processes)
    print(f"memory (PSS): {sum(others):.0f} MiB in the pool's processes, and {own:.0f} MiB in the caller")
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(seconds)
    used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
    print(f"idle: {used:.2f} CPU seconds in {seconds:g} s, in all of them")


async def play_all(plain, tasks):
    async def play():
        async with plain.lease() as env:
            for task in tasks:
                await env.reset(options=task)
                while not (await env.step("search"))[2]:
                    pass

    await asyncio.gather(*(play() for _ in range(TASK_ENVS)))


def episodes(count, rounds):
    rng, make = random.Random(0), functools.partial(Sleeper, TASK_STEP, TASK_RESET)
    tasks = [{"length": rng.choice([1, 2, 3, 5, 8, 20])} for _ in range(count)]
    ideal = sum(TASK_RESET + TASK_STEP * task["length"] for task in tasks) / TASK_ENVS
    plain, times = Threaded(make, TASK_ENVS), {"pool": [], "asyncio with threads": []}
    with AsyncEnvPool(make, WORKERS, num_envs=TASK_ENVS, concurrent=True) as pool, plain.threads:
        runs = [
            lambda tasks: list(pool.episodes(lambda td: ["search"] * len(td), tasks)),
            lambda tasks: asyncio.run(play_all(plain, iter(tasks))),
        ]
        for run in runs:
            run(tasks[:1])  # The pool's first call imports torch.
        for _ in range(rounds):
            for run, own in zip(runs, times.values(), strict=True):
                start = time.perf_counter()
                run(tasks)
                own.append(time.perf_counter() - start)
    for name, own in times.items():
        seconds = statistics.median(own)
        print(f"episodes, {name}: {seconds:.2f} s, {seconds / ideal:.2f} times the ideal {ideal:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--envs", type=int, default=1000, help="that are leased")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each round of leases")
    parser.add_argument("--tasks", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    leases(arguments.envs, arguments.seconds, arguments.rounds)
    episodes(arguments.tasks, arguments.rounds)
