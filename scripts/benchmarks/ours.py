"""The pool as a contender, by its own calls and through each face. Results are owned, and checks are on."""

import contextlib
import itertools

import torch

import envpool_svc
from benchmarks import loops
from benchmarks.harness import LEAD_IN, timed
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
def first_ready(make_env, num_envs, num_workers, min_get):
    actions = action_batches(make_env, num_envs)
    with AsyncEnvPool(make_env, num_workers, num_envs=num_envs) as pool:
        yield loops.first_ready(pool.send, pool.recv, pool.reset(seed=0), actions, min_get)


@contextlib.contextmanager
def rollouts(make_env, num_envs, num_workers, policy, groups=1, **options):
    """Whole rollouts with one of `benchmarks.policies`. The `options` go to `rollout`."""
    act = policy.on_tensordicts(make_env, num_envs)
    imports = ["torch"] if act and options.get("in_workers") else []
    if groups > 1:
        options["groups"] = groups
    with AsyncEnvPool(
        make_env, num_workers, num_envs=num_envs, device=policy.device, worker_imports=imports
    ) as pool:
        pool.reset(seed=0)
        yield timed(lambda: pool.rollout(policy.steps, act, **options).numel())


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


@contextlib.contextmanager
def installation():
    """Yield a function that tells what this interpreter has: torch's version, and the name of a GPU."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    yield lambda _: {"library": envpool_svc.__path__[0], "torch": str(torch.__version__), "gpu": gpu}
