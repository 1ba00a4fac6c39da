"""Each face beside the class that it replaces. The Gymnasium and SB3 contenders deliver whole infos."""

import contextlib
import itertools
from functools import partial

import torch

from benchmarks.core import async_vector_env, vector_env
from benchmarks.harness import Comparison, timed
from benchmarks.workloads import EmptyEnv, action_batches, cartpole, half_cheetah
from envpool_svc import AsyncEnvPool

_WORKERS = 2


def _gymnasium_face(factories):
    return AsyncEnvPool(factories, _WORKERS).as_gymnasium("SameStep")


def _sb3_face(factories):
    return AsyncEnvPool(factories, _WORKERS).as_sb3()


def _subproc_vec_env(factories):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    return SubprocVecEnv(factories)


def _torchrl_face(factories):
    return AsyncEnvPool(factories, _WORKERS).as_torchrl()


def _gym_wrapper(make_env):
    from torchrl.envs import GymWrapper

    return GymWrapper(make_env())


def _parallel_env(factories):
    from torchrl.envs import ParallelEnv

    return ParallelEnv(len(factories), partial(_gym_wrapper, factories[0]))


@contextlib.contextmanager
def vec_env(make_vec_env, make_env, num_envs):
    actions = itertools.cycle(action_batches(make_env, num_envs))
    with contextlib.closing(make_vec_env([make_env] * num_envs)) as envs:
        envs.seed(0)
        envs.reset()
        yield timed(lambda: len(envs.step(next(actions))[1]))


@contextlib.contextmanager
def torchrl_env(make_batched_env, make_env, num_envs):
    actions = itertools.cycle(torch.from_numpy(action_batches(make_env, num_envs)).unbind())
    with contextlib.closing(make_batched_env([make_env] * num_envs)) as env:
        env.set_seed(0)
        td = env.reset()

        def step():
            nonlocal td
            _, td = env.step_and_maybe_reset(td.set("action", next(actions)))
            return num_envs

        yield timed(step)


_FACES = {
    "as_gymnasium": (partial(vector_env, _gymnasium_face), "AsyncVectorEnv", async_vector_env),
    "as_sb3": (partial(vec_env, _sb3_face), "SubprocVecEnv", partial(vec_env, _subproc_vec_env)),
    "as_torchrl": (partial(torchrl_env, _torchrl_face), "ParallelEnv", partial(torchrl_env, _parallel_env)),
}


def _against(face, name, make_env, num_envs, target):
    ours, label, theirs = _FACES[face]
    return Comparison(
        f"`{face}()`, {name}, {num_envs}/{_WORKERS}",
        partial(ours, make_env, num_envs),
        {label: (partial(theirs, make_env, num_envs), target)},
    )


COMPARISONS = [
    _against("as_gymnasium", "empty env", EmptyEnv, 2, 10),
    _against("as_gymnasium", "CartPole-v1", cartpole, 64, 10),
    _against("as_gymnasium", "HalfCheetah-v5", half_cheetah, 16, 3.5),
    _against("as_sb3", "empty env", EmptyEnv, 2, 10),
    _against("as_sb3", "CartPole-v1", cartpole, 16, 6),
    _against("as_sb3", "HalfCheetah-v5", half_cheetah, 16, 3.5),
    _against("as_torchrl", "HalfCheetah-v5", half_cheetah, 8, 5),
]
