"""Times the training loop of ppo.py on 16 HalfCheetahs, with each way of collecting its batches.

    python scripts/benchmark_stream.py [--num-workers 2] [--sleep SECONDS]

With --sleep, the update only waits, as a process does whose learner runs on a GPU.
"""

import argparse
import contextlib
import statistics
import time
from functools import partial

import torch

import ppo
from benchmarks import harness
from envpool_svc import AsyncEnvPool

NUM_ENVS, STEPS = 16, 128


@contextlib.contextmanager
def training(way, options):
    def collect():
        if way == "stream":
            yield from pool.stream(STEPS, agent.explore)
        while True:
            yield pool.rollout(STEPS, agent.explore, in_workers=way == "in_workers")

    def update(batch):
        if options.sleep:
            time.sleep(options.sleep)
        else:
            ppo.add_advantages(agent, batch)
            ppo.learn(agent, optimizer, batch)

    def run(seconds):
        with contextlib.closing(collect()) as batches:
            # Each timed turn is one update and then one batch, so a stream has no head start.
            batch, steps, began = next(batches), 0, time.perf_counter()
            while (elapsed := time.perf_counter() - began) < seconds:
                update(batch)
                batch = next(batches)
                steps += batch.numel()
        pool.observe()  # This waits for a stream's last batch, which must not run into the next slice.
        return steps / elapsed

    imports = [] if way == "rollout" else ["torch"]
    with AsyncEnvPool(
        "HalfCheetah-v5", options.num_workers, num_envs=NUM_ENVS, worker_imports=imports
    ) as pool:
        agent = ppo.Agent(pool.observation_spec, pool.action_spec)
        optimizer = torch.optim.Adam(agent.parameters(), 5e-4, eps=1e-5, fused=True)
        pool.reset(seed=0)
        yield run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--num-workers", type=int, default=2)
    parser.add_argument("--sleep", type=float, metavar="SECONDS", help="wait in the place of each update")
    parser.add_argument("--rounds", type=int, default=7, help="slices for each way (default 7)")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    torch.set_num_threads(1)
    ways = {way: partial(training, way, options) for way in ("rollout", "in_workers", "stream")}
    speeds = harness.alternate(ways, 0.8, options.rounds)
    for way, own in speeds.items():
        low, middle, high = harness.ratio(own, speeds["rollout"])
        print(f"{way:<11} {statistics.median(own):>7,.0f} steps/s  {middle:.2f} ({low:.2f}-{high:.2f})")


if __name__ == "__main__":
    main()
