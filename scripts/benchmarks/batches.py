"""Natively batched envs, alone and in a pool. Skipped rows count on both sides, since both take them."""

import contextlib

import gymnasium
import numpy as np

from benchmarks import loops
from benchmarks.harness import CORES, LEAD_IN, timed


def cartpole(num_envs, threads=1):
    return gymnasium.make_vec("CartPole-v1", num_envs)


def atari(num_envs, threads=1):
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("pong", num_envs, num_threads=threads)


def cpp(task, num_envs, env_index=0, threads=1):
    import envpool

    return envpool.make_gymnasium(task, num_envs=num_envs, num_threads=threads, seed=env_index)


def _pool(make, num_envs):
    # Imported here, because workers load this module for its factories.
    from envpool_svc import AsyncEnvPool

    return AsyncEnvPool(make, CORES, num_envs=num_envs, batched=True)


def _actions(space, num_envs):
    batched = gymnasium.vector.utils.batch_space(space, num_envs)
    batched.seed(0)
    return np.array([batched.sample() for _ in range(64)])


@contextlib.contextmanager
def alone(make, num_envs, threads=CORES):
    with contextlib.closing(make(num_envs, threads=threads)) as envs:
        envs.reset()
        yield loops.same_step(envs, _actions(envs.single_action_space, num_envs))


@contextlib.contextmanager
def lockstep(make, num_envs):
    with _pool(make, num_envs) as pool:
        actions = _actions(pool.get_attr("single_action_space")[0], num_envs)
        yield loops.tensordicts(pool, pool.reset(seed=0), actions)


@contextlib.contextmanager
def in_workers(make, num_envs):
    with _pool(make, num_envs) as pool:
        pool.reset(seed=0)
        yield timed(lambda: pool.rollout(64, in_workers=True).numel(), LEAD_IN)
