"""The other pools as contenders, each with the fastest settings that we found for it on two cores.

Gymnasium's and PufferLib's return views of a buffer that the next step overwrites. The others return copies.
Importing this module does not import torch, since AsyncVectorEnv's host loads it.
"""

import contextlib
import multiprocessing
import os
import warnings
from functools import partial

import gymnasium
import psutil

from benchmarks import loops
from benchmarks.harness import CORES, UNEVEN_LEAD_IN, timed, torch_free_context
from benchmarks.workloads import action_batches, cartpole, half_cheetah, pong


@contextlib.contextmanager
def _gymnasium(make_vector_env, make_env, num_envs):
    # `copy=False` gains up to a sixth. Same-step autoreset and `shared_memory=False` gain nothing.
    with contextlib.closing(make_vector_env([make_env] * num_envs, copy=False)) as envs:
        envs.reset(seed=0)
        yield loops.next_step(envs, action_batches(make_env, num_envs))


def sync_vector_env(make_env, num_envs):
    return _gymnasium(gymnasium.vector.SyncVectorEnv, make_env, num_envs)


@contextlib.contextmanager
def async_vector_env(make_env, num_envs):
    """Run in a host process without torch, so that no worker is a copy of a large caller."""
    context = torch_free_context()
    line, theirs = context.Pipe()
    host = context.Process(target=_host_async_vector_env, args=(theirs, make_env, num_envs))
    host.start()
    theirs.close()

    def run(seconds):
        line.send(seconds)
        return line.recv()

    try:
        line.recv()
        yield run
    finally:
        # A fork of the caller may hold a copy of this end, so closing it would not tell the host.
        with line, contextlib.suppress(OSError):
            line.send(None)
        host.join()


def _host_async_vector_env(line, make_env, num_envs):
    # Forks share their imports, and step CartPole a fifth faster than workers that import for themselves.
    with _gymnasium(partial(gymnasium.vector.AsyncVectorEnv, context="fork"), make_env, num_envs) as run:
        line.send("ready")
        for seconds in iter(line.recv, None):
            line.send(run(seconds))


def fork_from_now_on():
    """Let a peer's workers share the caller's torch. To import it would take each seconds, and 300 MiB."""
    import torch

    multiprocessing.set_start_method("fork", force=True)
    # OpenMP's threads do not survive a fork, and in the caller they would compete with the workers.
    torch.set_num_threads(1)


@contextlib.contextmanager
def subproc_vec_env(make_env, num_envs):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    fork_from_now_on()
    with contextlib.closing(SubprocVecEnv([make_env] * num_envs, start_method="fork")) as envs:
        envs.seed(0)
        envs.reset()
        yield loops.same_step(envs, action_batches(make_env, num_envs))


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

    fork_from_now_on()
    with contextlib.closing(ParallelEnv(num_envs, partial(_torchrl_env, make_env))) as env:
        env.set_seed(0)
        yield loops.torchrl(env, action_batches(make_env, num_envs))


@contextlib.contextmanager
def torchrl_pool(make_env, num_envs, min_get=None):
    """One worker a core, each with a thread an env. More workers, and lazy stacks, gain nothing overall."""
    from torchrl.envs import AsyncEnvPool

    fork_from_now_on()
    env = AsyncEnvPool(
        [partial(_torchrl_env, make_env, seed) for seed in range(num_envs)],
        backend="multiprocessing",
        exchange="shm",
        envs_per_worker=num_envs // CORES,
        worker_affinity=[[core] for core in sorted(os.sched_getaffinity(0))[:CORES]],  # Gains a tenth.
    )
    with contextlib.closing(env):
        yield loops.torchrl(env, action_batches(make_env, num_envs), min_get)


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
def puffer(make_env, num_envs, min_get=None):
    """The caller and every worker spin, so a second worker on two cores loses on every lockstep workload."""
    import pufferlib.vector

    fork_from_now_on()
    options = {"num_workers": CORES - 1}
    if min_get:
        # A worker sleeps through its envs in turn, so this needs more. With one for each env, spinning wins.
        options = {"num_workers": num_envs // 2, "overwork": True}
        options |= {"batch_size": min_get, "zero_copy": False, "sync_traj": False}
    factory, actions = partial(_puffer_env, make_env), action_batches(make_env, num_envs)
    envs = pufferlib.vector.make(factory, backend="Multiprocessing", num_envs=num_envs, **options)
    try:
        envs.reset(seed=0)
        if min_get:
            run = timed(lambda: len(envs.step(actions[0, :min_get])[1]), UNEVEN_LEAD_IN)
        else:
            run = loops.next_step(envs, actions)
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
    # A second thread costs CartPole a fifth, and gains HalfCheetah half. Pinning threads gains nothing.
    cartpole: {"task_id": "CartPole-v1", "num_threads": 1},
    half_cheetah: {"task_id": "HalfCheetah-v5", "num_threads": CORES},
    # As close to ALE/Pong-v5 as its options go. It still merges the last two frames, and puts channels first.
    pong: {
        "task_id": "Pong-v5",
        "num_threads": CORES,
        "img_height": 210,
        "img_width": 160,
        "gray_scale": False,
        "stack_num": 1,
        "noop_max": 1,
        "use_fire_reset": False,
        "repeat_action_probability": 0.25,
    },
}


def make_cpp_envs(make_env, num_envs):
    import envpool

    return envpool.make_gymnasium(num_envs=num_envs, seed=0, **_CPP_ENVS[make_env])


@contextlib.contextmanager
def cpp_envpool(make_env, num_envs):
    """It cannot run a Python env, so this steps its own C++ implementation of the same task."""
    with contextlib.closing(make_cpp_envs(make_env, num_envs)) as envs:
        envs.reset()
        yield loops.next_step(envs, action_batches(make_env, num_envs))
