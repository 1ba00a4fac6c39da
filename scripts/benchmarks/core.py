"""The pool beside Gymnasium's AsyncVectorEnv, the bare loops, and its own other settings."""

import contextlib
import itertools
import time
from functools import partial

import gymnasium
import torch

from benchmarks.bare import bare
from benchmarks.harness import Comparison, timed
from benchmarks.workloads import EmptyEnv, SleepingEnv, action_batches, cartpole, half_cheetah, pong
from envpool_svc import AsyncEnvPool


@contextlib.contextmanager
def lockstep(make_env, num_envs, num_workers, stamps=True, **options):
    actions = itertools.cycle(torch.from_numpy(action_batches(make_env, num_envs)).unbind())
    with AsyncEnvPool(make_env, num_workers, num_envs=num_envs, **options) as pool:
        if not stamps:
            # Users cannot turn stats off. This takes out the parent's clock and its record of each call.
            pool._timeline.now, pool._timeline.record = float, lambda *stamps: None
        td = pool.reset(seed=0)

        def step():
            nonlocal td
            td["action"] = next(actions)
            _, td = pool.step_and_maybe_reset(td)
            return num_envs

        yield timed(step)


@contextlib.contextmanager
def first_ready(make_env, num_envs, num_workers, min_get):
    actions = torch.from_numpy(action_batches(make_env, num_envs)[0])
    with AsyncEnvPool(make_env, num_workers, num_envs=num_envs) as pool:
        pool.send(pool.rand_action(pool.reset(seed=0)))

        def step():
            _, td = pool.recv(min_get)
            td["action"] = actions[: len(td)]
            pool.send(td)
            return len(td)

        def run(seconds):
            # Steps that finished during the others' slices must not count, nor the head start they give.
            timed(step)(0.06)
            return timed(step)(seconds)

        yield run


@contextlib.contextmanager
def rollouts(make_env, num_envs, steps, min_get, policy_seconds=0.0):
    def policy(td):
        if policy_seconds:
            time.sleep(policy_seconds * len(td) / num_envs)
        return torch.zeros(len(td), dtype=torch.int64)

    with AsyncEnvPool(make_env, num_envs) as pool:
        pool.reset(seed=0)
        yield timed(lambda: pool.rollout(steps, policy, min_get=min_get).numel())


@contextlib.contextmanager
def vector_env(make_vector_env, make_env, num_envs):
    """Any Gymnasium VectorEnv, from `make_vector_env(factories)`."""
    actions = itertools.cycle(action_batches(make_env, num_envs))
    with contextlib.closing(make_vector_env([make_env] * num_envs)) as envs:
        envs.reset(seed=0)
        yield timed(lambda: len(envs.step(next(actions))[1]))


# In its default mode a reset takes the place of a step, and would be counted as one.
_ASYNC = partial(gymnasium.vector.AsyncVectorEnv, autoreset_mode="SameStep")
async_vector_env = partial(vector_env, _ASYNC)


def _against(name, make_env, num_envs, num_workers, gymnasium_target=None, bare_target=None):
    peers = {"AsyncVectorEnv": (partial(async_vector_env, make_env, num_envs), gymnasium_target)}
    if bare_target:
        peers["bare"] = (partial(bare, make_env, num_envs, num_workers), bare_target)
        peers["slowest bare loop"] = (partial(bare, make_env, num_envs, num_workers, at_slowest=True), None)
    return Comparison(
        f"{name}, {num_envs}/{num_workers}", partial(lockstep, make_env, num_envs, num_workers), peers
    )


def _setting(label, name, make_env, num_envs, **options):
    plain = partial(lockstep, make_env, num_envs, 2)
    peers = {"defaults": (plain, None)}
    return Comparison(f"{label} on {name}, {num_envs}/2", partial(plain, **options), peers, slice_seconds=0.1)


_steady = partial(SleepingEnv, seconds=0.02, long_chance=0.0)

COMPARISONS = [
    _against("empty env", EmptyEnv, 2, 2, gymnasium_target=4),
    _against("CartPole-v1", cartpole, 64, 2, gymnasium_target=15, bare_target=0.70),
    _against("CartPole-v1", cartpole, 64, 64, gymnasium_target=3.5),
    _against("HalfCheetah-v5", half_cheetah, 16, 2, bare_target=0.80),
    _against("ALE/Pong-v5", pong, 16, 2, bare_target=0.85),
    Comparison(
        "sleeping env, 64/64, `recv(min_get=16)`",
        partial(first_ready, SleepingEnv, 64, 64, min_get=16),
        {"bare": (partial(bare, SleepingEnv, 64, 64), 0.87)},
        slice_seconds=0.5,
    ),
    Comparison(
        "`rollout(128, min_get=4)`, sleeping env, 64/64",
        partial(rollouts, SleepingEnv, 64, 128, min_get=4),
        {"lockstep rollout": (partial(rollouts, SleepingEnv, 64, 128, min_get=None), 4.5)},
    ),
    Comparison(
        "`rollout(32, min_get=4)`, 20 ms env and policy, 64/64",
        partial(rollouts, _steady, 64, 32, min_get=4, policy_seconds=0.02),
        {"lockstep rollout": (partial(rollouts, _steady, 64, 32, min_get=None, policy_seconds=0.02), 1.5)},
    ),
    _setting('`validate="full"`', "CartPole-v1", cartpole, 64, validate="full"),
    _setting('`validate="full"`', "ALE/Pong-v5", pong, 16, validate="full"),
    _setting("no time stamps", "empty env", EmptyEnv, 2, stamps=False),
    _setting("`step_timeout`", "empty env", EmptyEnv, 2, step_timeout=10),
    _setting("`max_restarts`", "empty env", EmptyEnv, 2, max_restarts=3),
    _setting("`max_restarts`", "CartPole-v1", cartpole, 64, max_restarts=3),
    _setting("`max_restarts`", "ALE/Pong-v5", pong, 16, max_restarts=3),
]
