"""The other pools as contenders. Without a `policy` they take fixed actions, and with one they collect.

Gymnasium's and PufferLib's return views of a buffer that the next step overwrites. The others return copies.
Each starts its processes before it builds the policy, because a process that uses CUDA cannot be forked.
Importing this module does not import torch, so that no worker is a copy of a caller larger than it needs.
"""

import contextlib
import os
import warnings
from functools import partial

import gymnasium
import psutil

from benchmarks import loops, workloads
from benchmarks.harness import CORES, UNEVEN_LEAD_IN, timed
from benchmarks.workloads import action_batches


@contextlib.contextmanager
def _gymnasium(make_vector_env, make_env, num_envs, policy=None):
    # `copy=False` gains up to a sixth. Same-step autoreset and `shared_memory=False` gain nothing.
    with contextlib.closing(make_vector_env([make_env] * num_envs, copy=False)) as envs:
        yield loops.gymnasium_style(envs, envs.reset(seed=0)[0], make_env, policy)


sync_vector_env = partial(_gymnasium, gymnasium.vector.SyncVectorEnv)
# Forks share their imports, and step CartPole a fifth faster than workers that import for themselves.
async_vector_env = partial(_gymnasium, partial(gymnasium.vector.AsyncVectorEnv, context="fork"))


@contextlib.contextmanager
def subproc_vec_env(make_env, num_envs, policy=None):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    with contextlib.closing(SubprocVecEnv([make_env] * num_envs, start_method="fork")) as envs:
        envs.seed(0)
        observations = envs.reset()
        if policy is None:
            yield loops.same_step(envs, action_batches(make_env, num_envs))
        else:
            actor = policy.on_arrays(make_env, observations)
            yield loops.collecting(
                lambda actions: envs.step(actions)[:3], observations, actor, resets_next_step=False
            )


def _torchrl_env(make_env, seed=0):
    from torchrl.envs import GymWrapper

    # Integer actions spare it a one-hot decoding, and `fast_encoding` its checks of every observation.
    env = GymWrapper(make_env(), categorical_action_encoding=True)
    env.set_seed(seed)  # First, since it resets: a spec that has done a fast encoding cannot be pickled.
    warnings.filterwarnings("ignore", "memoized encoding is an experimental feature")
    env.fast_encoding()
    return env


@contextlib.contextmanager
def parallel_env(make_env, num_envs):
    """One process an env. A SerialEnv in each of two gained an eighth on CartPole, and lost more on Pong."""
    from torchrl.envs import ParallelEnv

    env = ParallelEnv(num_envs, partial(_torchrl_env, make_env), mp_start_method="fork")
    with contextlib.closing(env):
        env.set_seed(0)
        yield loops.torchrl(env, action_batches(make_env, num_envs))


@contextlib.contextmanager
def torchrl_pool(make_env, num_envs, min_get=None):
    """One worker a core, each with a thread an env. More workers, and lazy stacks, gain nothing overall."""
    from torchrl.envs import AsyncEnvPool

    env = AsyncEnvPool(
        [partial(_torchrl_env, make_env, seed) for seed in range(num_envs)],
        backend="multiprocessing",
        exchange="shm",
        envs_per_worker=num_envs // CORES,
        worker_affinity=[[core] for core in sorted(os.sched_getaffinity(0))[:CORES]],  # Gains a tenth.
    )
    with contextlib.closing(env):
        yield loops.torchrl(env, action_batches(make_env, num_envs), min_get)


def _torchrl_share(make_env, num_envs):
    """Return one process's envs as a Gymnasium SyncVectorEnv, which is faster than a SerialEnv."""
    from torchrl.envs import GymWrapper

    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    envs = gymnasium.vector.SyncVectorEnv([make_env] * num_envs, autoreset_mode=mode)
    return GymWrapper(envs, categorical_action_encoding=True)


@contextlib.contextmanager
def torchrl_collector(make_env, num_envs, policy):
    """Each process has a copy of a policy for the CPU. One ParallelEnv feeds a policy on a device."""
    from torchrl.collectors import Collector, MultiSyncCollector
    from torchrl.envs import ParallelEnv

    make_share = partial(_torchrl_share, make_env, num_envs // CORES)
    options = {"frames_per_batch": num_envs * policy.steps, "total_frames": -1}
    if policy.is_central:
        env = ParallelEnv(CORES, make_share, mp_start_method="fork")
        env.reset()
        devices = {"policy_device": policy.device, "storing_device": policy.device, "env_device": "cpu"}
        collector = Collector(
            env, policy.on_tensordicts(make_env, num_envs), trust_policy=True, **options, **devices
        )
    else:
        act = policy.on_tensordicts(make_env, num_envs)
        collector = MultiSyncCollector([make_share] * CORES, act, trust_policy=act is not None, **options)
    try:
        batches = iter(collector)
        yield timed(lambda: next(batches).numel())
    finally:
        collector.shutdown()


class _WithoutInfos(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, reward, terminated, truncated, {}


def _puffer_env(make_env, buf=None, seed=0):
    from pufferlib.emulation import GymnasiumPufferEnv

    # It would average the infos and pipe the means, which costs it three tenths of its speed on HalfCheetah.
    env = make_env()
    _, info = env.reset(seed=seed)
    return GymnasiumPufferEnv(_WithoutInfos(env) if info else env, buf=buf, seed=seed)


@contextlib.contextmanager
def puffer(make_env, num_envs, num_workers, policy=None, **options):
    """With a `batch_size` below `num_envs`, the other batches step while the caller has one."""
    import pufferlib.vector

    options |= {"num_envs": num_envs, "num_workers": num_workers, "overwork": True}
    envs = pufferlib.vector.make(partial(_puffer_env, make_env), backend="Multiprocessing", **options)
    try:
        observations = envs.reset(seed=0)[0]
        if policy is None and len(observations) < num_envs:
            actions = action_batches(make_env, len(observations))[0]
            run = timed(lambda: len(envs.step(actions)[1]), UNEVEN_LEAD_IN)
        else:
            run = loops.gymnasium_style(envs, observations, make_env, policy)
        yield _stopped_between_slices(run, [psutil.Process(worker.pid) for worker in envs.processes])
    finally:
        envs.close()
        for worker in envs.processes:
            worker.kill()  # A stopped process does not act on the SIGTERM that `close` sends.
            worker.join()


def _stopped_between_slices(run, workers):
    """Keep workers that spin while idle from taking the cores during the other contenders' slices."""

    def stop():
        for worker in workers:
            worker.suspend()

    def run_awake(seconds):
        for worker in workers:
            worker.resume()
        speed = run(seconds)
        stop()
        return speed

    stop()
    return run_awake


_CPP_ENVS = {
    workloads.cartpole: {"task_id": "CartPole-v1"},
    workloads.half_cheetah: {"task_id": "HalfCheetah-v5"},
    # As close to ALE/Pong-v5 as its options go. It still merges the last two frames, and puts channels first.
    workloads.pong: {
        "task_id": "Pong-v5",
        "img_height": 210,
        "img_width": 160,
        "gray_scale": False,
        "stack_num": 1,
        "noop_max": 1,
        "use_fire_reset": False,
        "repeat_action_probability": 0.25,
    },
    workloads.preprocessed_pong: {
        "task_id": "Pong-v5",
        "use_fire_reset": False,
        "repeat_action_probability": 0.25,
    },
}


@contextlib.contextmanager
def cpp_envpool(make_env, num_envs, num_threads, policy=None, batch_size=None):
    """It cannot run a Python env, so this steps its own C++ implementation of the same task."""
    import envpool

    options = {"num_envs": num_envs, "num_threads": num_threads, "batch_size": batch_size or num_envs}
    with contextlib.closing(envpool.make_gymnasium(seed=0, **options, **_CPP_ENVS[make_env])) as envs:
        if options["batch_size"] == num_envs:
            yield loops.gymnasium_style(envs, envs.reset()[0], make_env, policy)
            return
        envs.async_reset()
        first, *_, info = envs.recv()

        def step(actions):
            nonlocal info
            envs.send(actions, info["env_id"])
            observations, rewards, terminated, truncated, info = envs.recv()
            return observations, rewards, terminated | truncated

        yield loops.collecting(step, first, policy.on_arrays(make_env, first))
