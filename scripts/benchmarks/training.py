"""The whole training loop of scripts/ppo.py on HalfCheetah, with each way of collecting its batches."""

import contextlib
import time

import torch

import ppo
from benchmarks.harness import CORES
from benchmarks.workloads import half_cheetah
from envpool_svc import AsyncEnvPool

_STEPS = 128


@contextlib.contextmanager
def training(way, num_envs, update_seconds):
    """With `update_seconds`, an update only waits, as a process does whose learner runs on a GPU."""

    def collect():
        if way == "stream":
            yield from pool.stream(_STEPS, agent.explore)
        while True:
            yield pool.rollout(_STEPS, agent.explore, in_workers=way == "in_workers")

    def update(batch):
        if update_seconds:
            time.sleep(update_seconds)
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
    with AsyncEnvPool(half_cheetah, CORES, num_envs=num_envs, worker_imports=imports) as pool:
        agent = ppo.Agent(pool.observation_spec, pool.action_spec)
        optimizer = torch.optim.Adam(agent.parameters(), 5e-4, eps=1e-5, fused=True)
        pool.reset(seed=0)
        yield run
