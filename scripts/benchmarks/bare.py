"""The ceiling: one plain Python loop a worker, each stepping its share of the envs with no exchange."""

import contextlib
import itertools
import multiprocessing
import time

import numpy as np

from benchmarks.harness import CORES
from benchmarks.workloads import action_batches


@contextlib.contextmanager
def bare(make_env, num_envs, num_workers=CORES, has_policy=False):
    """With `has_policy`, each loop chooses its envs' actions with the small MLP. No loop stores anything."""
    context = multiprocessing.get_context("fork")
    loop, actions = _policy_loop if has_policy else _loop, action_batches(make_env, num_envs)
    lines, processes = [], []
    for share in np.array_split(np.arange(num_envs), num_workers):
        line, theirs = context.Pipe()
        arguments = (theirs, make_env, int(share[0]), actions[:, share])
        processes.append(context.Process(target=loop, args=arguments, daemon=True))
        processes[-1].start()
        theirs.close()
        lines.append(line)

    def run(seconds):
        # One window for all, which opens once every loop has been told of it.
        start = time.perf_counter() + 0.01 + 0.001 * num_workers
        for line in lines:
            line.send((start, start + seconds))
        return sum(line.recv() for line in lines) / seconds

    try:
        for line in lines:
            line.recv()
        yield run
    finally:
        for process in processes:
            process.kill()
            process.join()


def _policy_loop(line, make_env, first, actions):
    import torch

    from benchmarks.networks import Mlp

    torch.set_grad_enabled(False)
    envs, mlp = [make_env() for _ in actions[0]], Mlp(make_env)
    observations = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs, first)])
    line.send("ready")
    while True:
        start, end = line.recv()
        steps, before = 0.0, time.perf_counter()
        while before < end:
            for row, action in enumerate(mlp.act(torch.from_numpy(observations)).numpy()):
                observations[row], _, terminated, truncated, _ = envs[row].step(action)
                if terminated or truncated:
                    observations[row] = envs[row].reset()[0]
            # A turn that lies across an edge of the window counts in part.
            now = time.perf_counter()
            steps += len(envs) * max(min(now, end) - max(before, start), 0) / (now - before)
            before = now
        line.send(steps)


def _loop(line, make_env, first, actions):
    envs = [make_env() for _ in actions[0]]
    for seed, env in enumerate(envs, first):
        env.reset(seed=seed)
    turns = itertools.cycle([turn for batch in actions for turn in zip(envs, batch, strict=True)])
    line.send("ready")
    while True:
        start, end = line.recv()
        steps = 0
        for env, action in turns:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
            now = time.perf_counter()
            if now > end:
                break
            steps += now > start
        line.send(steps)
