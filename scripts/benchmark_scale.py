"""Measures what a pool costs as it grows, and prints a Markdown table. Run it on an idle machine.

python scripts/benchmark_scale.py          start-up, memory, idle CPU, and the time to notice a death
python scripts/benchmark_scale.py --leaks  what is held over 200 create-and-close cycles and a million steps
"""

import argparse
import contextlib
import gc
import os
import signal
import statistics
import sys
import threading
import time
from typing import NamedTuple

import gymnasium
import psutil

from benchmarks.workloads import SleepingEnv, cartpole
from envpool_svc import AsyncEnvPool, WorkerDiedError

MIB = 1 << 20


class Scale(NamedTuple):
    shapes: list[tuple[int, int]]  # Envs and workers.
    workers: int  # For the rows that take one size.
    idle_seconds: float
    cycles: int
    steps: int


FULL = Scale([(16, 16), (64, 64), (640, 64), (256, 256)], 64, 5.0, 200, 1_000_000)
SMALL = Scale([(2, 2), (8, 4)], 4, 0.5, 3, 4000)


def spread(values, unit, digits=2):
    """Return the median, and the least and greatest value."""
    middle, low, high = (f"{pick(values):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{middle}{unit} ({low}-{high}, {len(values)} runs)"


def tree():
    """Return the processes under this one: a pool's keeper, fork server and workers."""
    return psutil.Process().children(recursive=True)


def pss(processes):
    return sum(process.memory_full_info().pss for process in processes)


def exercise(pool, steps=20):
    """Step through the Gymnasium face, which does not import torch."""
    envs = pool.as_gymnasium()
    envs.reset(seed=0)
    for _ in range(steps):
        envs.step(envs.action_space.sample())
    return envs


def start_and_memory(num_envs, num_workers, rounds):
    seconds, each, whole = [], [], []
    for _ in range(rounds):
        began = time.perf_counter()
        with AsyncEnvPool(cartpole, num_workers, num_envs=num_envs) as pool:
            seconds.append(time.perf_counter() - began)
            with contextlib.closing(exercise(pool)):
                each.append(pss(map(psutil.Process, pool.worker_pids)) / num_workers / MIB)
                whole.append(pss(tree()) / MIB)
    shape = f"{num_envs}/{num_workers}"
    yield "start-up", shape, spread(seconds, " s")
    yield "PSS per worker, after 20 steps", shape, spread(each, " MiB")
    yield "PSS of all the pool's processes", shape, spread(whole, " MiB", 0)


def start_against_gymnasium(workers, rounds):
    contenders = {
        "ours": lambda: AsyncEnvPool(cartpole, workers),
        "theirs": lambda: gymnasium.vector.AsyncVectorEnv([cartpole] * workers, context="fork"),
    }
    seconds = {name: [] for name in contenders}
    # The first round is not counted: in it AsyncVectorEnv's parent imports the env.
    for turn in range(rounds + 1):
        for name in sorted(contenders, reverse=bool(turn % 2)):
            began = time.perf_counter()
            with contextlib.closing(contenders[name]()):
                seconds[name].append(time.perf_counter() - began)
    if "torch" in sys.modules:
        raise RuntimeError("torch was imported, which slows AsyncVectorEnv's forks and flatters the ratio")
    ours, theirs = seconds["ours"][1:], seconds["theirs"][1:]
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    yield "AsyncVectorEnv's forked start", f"{workers}/{workers}", spread(theirs, " s")
    yield "our start over that, alternating", f"{workers}/{workers}", spread(ratios, "x")


def idle_cpu(workers, seconds):
    with AsyncEnvPool(cartpole, workers) as pool, contextlib.closing(exercise(pool)):
        processes = tree()
        time.sleep(0.1)  # Lets the workers stop polling.
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        own = time.process_time()
        time.sleep(seconds)
        own = time.process_time() - own
        used = own + sum(sum(process.cpu_times()[:2]) for process in processes) - before
    result = f"{used * 1000:.0f} ms in {seconds:g} s (the pool's processes count in 10 ms ticks)"
    yield "CPU time while idle, parent included", f"{workers}/{workers}", result


def seconds_to_notice(workers, mid_step):
    """Kill a worker inside a long step, or just before one, and time the error."""
    killed_at = []
    with AsyncEnvPool(SleepingEnv, workers, env_kwargs={"seconds": 0.5, "long_chance": 0.0}) as pool:
        envs, pid = exercise(pool, steps=0), pool.worker_pids[-1]

        def kill():
            killed_at.append(time.perf_counter())
            os.kill(pid, signal.SIGKILL)

        killer = threading.Timer(0.05 * mid_step, kill)
        killer.start()
        if not mid_step:
            killer.join()
        try:
            envs.step(envs.action_space.sample())
        except WorkerDiedError:
            return time.perf_counter() - killed_at[0]
        finally:
            killer.join()
    raise RuntimeError("a step succeeded with a killed worker")


def deaths(workers, rounds):
    for label, mid_step in (("mid-step", True), ("idle, then stepped", False)):
        times = [1000 * seconds_to_notice(workers, mid_step) for _ in range(rounds)]
        yield (
            f"SIGKILL to `WorkerDiedError`, sleeping env, {label}",
            f"{workers}/{workers}",
            spread(times, " ms", 0),
        )


def holdings():
    gc.collect()
    me, processes = psutil.Process(), tree()
    return {
        "parent's descriptors": me.num_fds(),
        "pool's descriptors": sum(process.num_fds() for process in processes),
        "processes": len(processes),
        "parent's RSS, MiB": round(me.memory_info().rss / MIB, 1),
        "pool's PSS, MiB": round(pss(processes) / MIB, 1),
    }


def growth(label, shape, work, amount):
    """Report what is held before, halfway through and after `work(amount)`, which follows a warm-up."""
    work(max(amount // 20, 1))
    readings = [holdings()]
    for part in (amount // 2, amount - amount // 2):
        work(part)
        readings.append(holdings())
    for name in readings[0]:
        values = " / ".join(str(reading[name]) for reading in readings)
        yield f"{amount:,} {label}: {name}", shape, f"{values} (before / halfway / after)"


def leaks(scale):
    def step(pool, steps):
        td = pool.reset()
        for _ in range(steps // pool.num_envs):
            _, td = pool.step_and_maybe_reset(pool.rand_action(td))

    def cycle(times):
        for _ in range(times):
            with AsyncEnvPool(cartpole, 2, num_envs=4) as pool:
                step(pool, 40)

    yield from growth("create-and-close cycles", "4/2", cycle, scale.cycles)
    with AsyncEnvPool(cartpole, 2, num_envs=4) as pool:
        yield from growth("env steps", "4/2", lambda steps: step(pool, steps), scale.steps)


def costs(scale, rounds):
    yield from start_against_gymnasium(scale.workers, rounds)
    for num_envs, num_workers in scale.shapes:
        yield from start_and_memory(num_envs, num_workers, rounds)
    yield from idle_cpu(scale.workers, scale.idle_seconds)
    yield from deaths(scale.workers, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--leaks", action="store_true", help="measure growth instead")
    parser.add_argument("--rounds", type=int, default=5, help="runs behind each median (default 5)")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that the script works")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    scale = SMALL if arguments.small else FULL
    print("| measure | envs/workers | result |\n|---|---|---|")
    for cells in leaks(scale) if arguments.leaks else costs(scale, arguments.rounds):
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
