"""The peers that collect with a policy, each with the fastest settings that we found for it on two cores."""

import contextlib
from functools import partial

import numpy as np
import torch

from benchmarks import peers
from benchmarks.harness import CORES, LEAD_IN, timed
from benchmarks.policy import Mlp, one_thread


@contextlib.contextmanager
def torchrl_collector(make_env, num_envs, steps, has_policy):
    """One process per core, each with its policy and a Gymnasium SyncVectorEnv, which beats a SerialEnv."""
    import gymnasium
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import MultiSyncCollector
    from torchrl.envs import GymWrapper

    def make_share():
        mode = gymnasium.vector.AutoresetMode.SAME_STEP
        envs = gymnasium.vector.SyncVectorEnv([make_env] * (num_envs // CORES), autoreset_mode=mode)
        return GymWrapper(envs, categorical_action_encoding=True)

    policy = TensorDictModule(_Actions(Mlp(make_env)), ["observation"], ["action"]) if has_policy else None
    peers.fork_from_now_on()
    with one_thread():
        collector = MultiSyncCollector(
            [partial(make_share)] * CORES, policy, frames_per_batch=num_envs * steps, total_frames=-1
        )
        try:
            batches = iter(collector)
            yield timed(lambda: next(batches).numel())
        finally:
            collector.shutdown()


class _Actions(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, observations):
        return self.mlp.act(observations)


@contextlib.contextmanager
def cpp_envpool(make_env, num_envs, has_policy):
    """Its own C++ envs, with the policy in the caller. It stores nothing."""
    if not has_policy:
        with peers.cpp_envpool(make_env, num_envs) as run:
            yield run
        return
    mlp = Mlp(make_env).requires_grad_(False)
    with contextlib.closing(peers.make_cpp_envs(make_env, num_envs)) as envs, one_thread():
        observations, resetting = envs.reset()[0], 0

        def step():
            nonlocal observations, resetting
            observations, _, terminated, truncated, _ = envs.step(
                mlp.act(torch.from_numpy(observations)).numpy()
            )
            stepped, resetting = num_envs - resetting, np.count_nonzero(terminated | truncated)
            return stepped

        yield timed(step, LEAD_IN)
