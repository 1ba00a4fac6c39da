"""The ceiling: one plain Python loop a worker, each stepping its share of the envs with no exchange."""

import contextlib
import itertools
import time

import numpy as np

from benchmarks.harness import torch_free_context
from benchmarks.workloads import action_batches


@contextlib.contextmanager
def bare(make_env, num_envs, num_workers, combine=sum):
    """`combine` makes the result of a slice from each loop's env steps per second."""
    with _loops(_loop, make_env, num_envs, num_workers, combine) as run:
        yield run


@contextlib.contextmanager
def _loops(loop, make_env, num_envs, num_workers, combine):
    context = torch_free_context()
    actions, share = action_batches(make_env, num_envs), num_envs // num_workers
    lines, processes = [], []
    for first in range(0, num_envs, share):
        line, theirs = context.Pipe()
        arguments = (theirs, make_env, first, actions[:, first : first + share])
        processes.append(context.Process(target=loop, args=arguments, daemon=True))
        processes[-1].start()
        lines.append(line)

    def run(seconds):
        # One window for all, which opens once every loop has been told of it.
        start = time.perf_counter() + 0.06
        for line in lines:
            line.send((start, start + seconds))
        return combine([line.recv() / seconds for line in lines])

    try:
        for line in lines:
            line.recv()
        yield run
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextlib.contextmanager
def bare_with_policy(make_env, num_envs, num_workers):
    """The same loops, each choosing its envs' actions with the MLP, and storing nothing."""
    with _loops(_policy_loop, make_env, num_envs, num_workers, sum) as run:
        yield run


def _policy_loop(line, make_env, first, actions):
    import torch

    from benchmarks.policy import Mlp

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    envs, mlp = [make_env() for _ in actions[0]], Mlp(make_env)
    observations = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs, first)])
    line.send("ready")
    while True:
        start, end = line.recv()
        steps = 0
        while (now := time.perf_counter()) < end:
            for row, action in enumerate(mlp.act(torch.from_numpy(observations)).numpy()):
                observations[row], _, terminated, truncated, _ = envs[row].step(action)
                if terminated or truncated:
                    observations[row] = envs[row].reset()[0]
            steps += len(envs) * (now > start)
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
