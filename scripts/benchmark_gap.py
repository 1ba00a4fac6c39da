"""Splits the gap between a lockstep step and the bare loops, and prints a Markdown table.

Each step is followed along the worker that finishes last, so the parts add up to the whole:

    envs         what the bare loops take for the same steps, in alternating slices
    worker loop  a worker's time beyond a bare loop's: checks, stores, stats and colder caches
    imbalance    the last worker's time beyond the mean, and what the bare loops gain by unequal shares
    signalling   from the order to that worker's start, and from its end until the parent has seen it
    parent       from then until the next order: gathering, the caller's `td["action"] = ...`, and checks.
                 Also its building of tensors after the order, where that holds up or outlasts the worker
"""

import argparse
import contextlib
import functools
import itertools
import tempfile
import time

import gymnasium
import numpy as np

from benchmarks import workloads
from benchmarks.bare import bare
from envpool_svc import AsyncEnvPool

WORKERS = 2
WORKLOADS = {
    "empty env, 2/2": (workloads.EmptyEnv, 2),
    "CartPole-v1, 64/2": (workloads.cartpole, 64),
    "HalfCheetah-v5, 16/2": (workloads.half_cheetah, 16),
    "ALE/Pong-v5, 16/2": (workloads.pong, 16),
}
PARTS = ("envs", "worker loop", "imbalance", "signalling", "parent")
SLICE_SECONDS = 0.15
MAX_STEPS = 1 << 16


def stamps_in(path):
    """Return the start and end of each worker's steps, `[worker, step, 2]`."""
    return np.memmap(path, np.float64, "r+", shape=(WORKERS, MAX_STEPS, 2))


class Stamped(gymnasium.Wrapper):
    """A worker's first or last env, which notes when its steps start and end."""

    def __init__(self, env, stamps, is_first, is_last):
        super().__init__(env)
        self._stamps, self._is_first, self._is_last = stamps.reshape(-1).data, is_first, is_last
        self.at = 0

    def step(self, action):
        self.at += 2
        if self._is_first:
            self._stamps[self.at - 2] = time.perf_counter()
        result = self.env.step(action)
        if self._is_last:
            self._stamps[self.at - 1] = time.perf_counter()
        return result

    def reset(self, **arguments):
        result = self.env.reset(**arguments)
        if self._is_last:
            self._stamps[self.at - 1] = time.perf_counter()
        return result


def make_stamped(make_env, share, path, env_index):
    worker, row = divmod(env_index, share)
    if 0 < row < share - 1:
        return make_env()
    return Stamped(make_env(), stamps_in(path)[worker], row == 0, row == share - 1)


def noting(function, times):
    """Return `function`, made to add the time of each call and of its return to `times`."""

    def noted(*arguments):
        called = time.perf_counter()
        function(*arguments)
        times.append((called, time.perf_counter()))

    return noted


@contextlib.contextmanager
def stamped_pool(make_env, num_envs):
    """Yield a function that steps for some seconds, and returns the mean of each part but the first."""
    import torch

    actions = itertools.cycle(torch.from_numpy(workloads.action_batches(make_env, num_envs)).unbind())
    with tempfile.NamedTemporaryFile() as file:
        stamps, sends, waits = stamps_in(file.name), [], []
        factory = functools.partial(make_stamped, make_env, num_envs // WORKERS, file.name)
        with AsyncEnvPool(factory, WORKERS, num_envs=num_envs) as pool:
            engine = pool._engine
            engine.submit = noting(engine.submit, sends)
            engine.wait = noting(engine.wait, waits)
            pool.reset(seed=0)

            def run(seconds):
                pool.set_attr("at", 0)
                del sends[:], waits[:]
                td, end = pool.observe(), time.perf_counter() + seconds
                while time.perf_counter() < end:
                    td["action"] = next(actions)
                    _, td = pool.step_and_maybe_reset(td)
                return split(np.array(sends), np.array(waits), np.array(stamps[:, : len(sends)]))

            yield run


def split(sends, waits, stamps):
    busy = stamps[..., 1] - stamps[..., 0]
    start, end = stamps[stamps[..., 1].argmax(0), np.arange(len(sends))].T
    # The parent may lose its CPU to a worker before it has noted the order.
    ordered = np.minimum(sends[:, 1], stamps[..., 0].min(0))
    built, arrived = waits.T
    building = np.minimum(built, start) - ordered + np.maximum(built - end, 0)
    signalling = arrived - ordered - (end - start) - building
    parent = building.mean() + (ordered[1:] - arrived[:-1]).mean()
    return busy.mean(), (end - start).mean() - busy.mean(), signalling.mean(), parent


def measure(make_env, num_envs, rounds):
    """Return the mean seconds of each of PARTS."""
    found = []
    with stamped_pool(make_env, num_envs) as ours, bare(make_env, num_envs, WORKERS, np.array) as loops:
        ours(SLICE_SECONDS)
        for _ in range(rounds):
            speeds = loops(SLICE_SECONDS)
            busy, behind, signalling, parent = ours(SLICE_SECONDS)
            # A bare loop on a faster core takes more than its share of the steps, which a worker cannot.
            envs, equal_shares = num_envs / speeds.sum(), np.mean(num_envs / WORKERS / speeds)
            found.append((envs, busy - equal_shares, behind + equal_shares - envs, signalling, parent))
    return np.mean(found, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", dest="prefix", default="", help="only workloads that start with this")
    parser.add_argument("--rounds", type=int, default=40, help="slices for each side (default 40)")
    arguments = parser.parse_args()
    print(f"| µs a step of all envs | whole | {' | '.join(PARTS)} |\n|---|{'--:|' * (len(PARTS) + 1)}")
    for name, workload in WORKLOADS.items():
        if name.startswith(arguments.prefix):
            parts = measure(*workload, arguments.rounds) * 1e6
            print(
                f"| {name} | {' | '.join(f'{round(part):,}' for part in (parts.sum(), *parts))} |", flush=True
            )


if __name__ == "__main__":
    main()
