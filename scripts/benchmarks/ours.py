"""The pool as a contender, by its own calls and through each face. Results are owned, and checks are on."""

import contextlib
import itertools
import time

import torch

from benchmarks import loops
from benchmarks.harness import LEAD_IN, timed
from benchmarks.policy import Mlp, one_thread
from benchmarks.workloads import action_batches
from envpool_svc import AsyncEnvPool


@contextlib.contextmanager
def lockstep(make_env, num_envs, num_workers, **options):
    with AsyncEnvPool(make_env, num_workers, num_envs=num_envs, **options) as pool:
        yield loops.tensordicts(pool, pool.reset(seed=0), action_batches(make_env, num_envs))


@contextlib.contextmanager
def send_and_recv(make_env, num_envs, num_workers):
    """The same loop as `lockstep`, with each step taken as a `send` and a `recv`."""
    batches = itertools.cycle(torch.from_numpy(action_batches(make_env, num_envs)).unbind())
    with AsyncEnvPool(make_env, num_workers, num_envs=num_envs) as pool:
        td = pool.reset(seed=0)

        def step():
            nonlocal td
            td["action"] = next(batches)
            pool.send(td)
            _, td = pool.recv(num_envs)
            return num_envs

        yield timed(step, LEAD_IN)


@contextlib.contextmanager
def lockstep_rollouts(make_env, num_envs, num_workers):
    """The same loop as `lockstep`, as the policy of a rollout."""
    batches = itertools.cycle(torch.from_numpy(action_batches(make_env, num_envs)).unbind())

    def policy(td):
        td["action"] = next(batches)
        return td

    with AsyncEnvPool(make_env, num_workers, num_envs=num_envs) as pool:
        pool.reset(seed=0)
        yield timed(lambda: pool.rollout(128, policy).numel(), LEAD_IN)


@contextlib.contextmanager
def first_ready(make_env, num_envs, num_workers, min_get):
    actions = action_batches(make_env, num_envs)
    with AsyncEnvPool(make_env, num_workers, num_envs=num_envs) as pool:
        yield loops.first_ready(pool.send, pool.recv, pool.reset(seed=0), actions, min_get)


@contextlib.contextmanager
def rollouts(make_env, num_envs, steps, min_get, policy_seconds=0.0):
    """One worker an env, and a policy that takes `policy_seconds` for all envs, and its share for some."""

    def policy(td):
        if policy_seconds:
            time.sleep(policy_seconds * len(td) / num_envs)
        return torch.zeros(len(td), dtype=torch.int64)

    with AsyncEnvPool(make_env, num_envs) as pool:
        pool.reset(seed=0)
        yield timed(lambda: pool.rollout(steps, policy, min_get=min_get).numel())


@contextlib.contextmanager
def policy_rollouts(make_env, num_envs, num_workers, steps, has_policy, in_workers):
    """Rollouts with the MLP, or with random actions."""
    policy = Mlp(make_env).requires_grad_(False) if has_policy else None
    imports = ["torch"] * (has_policy and in_workers)
    with AsyncEnvPool(make_env, num_workers, num_envs=num_envs, worker_imports=imports) as pool, one_thread():
        pool.reset(seed=0)
        yield timed(lambda: pool.rollout(steps, policy, in_workers=in_workers).numel())


@contextlib.contextmanager
def as_gymnasium(make_env, num_envs, num_workers):
    with AsyncEnvPool(make_env, num_workers, num_envs=num_envs) as pool:
        envs = pool.as_gymnasium()
        envs.reset(seed=0)
        yield loops.next_step(envs, action_batches(make_env, num_envs))


@contextlib.contextmanager
def as_sb3(make_env, num_envs, num_workers):
    with AsyncEnvPool(make_env, num_workers, num_envs=num_envs) as pool:
        envs = pool.as_sb3()
        envs.seed(0)
        envs.reset()
        yield loops.same_step(envs, action_batches(make_env, num_envs))


@contextlib.contextmanager
def as_torchrl(make_env, num_envs, num_workers, min_get=None):
    with AsyncEnvPool(make_env, num_workers, num_envs=num_envs) as pool:
        env = pool.as_torchrl()
        env.set_seed(0)
        yield loops.torchrl(env, action_batches(make_env, num_envs), min_get)
