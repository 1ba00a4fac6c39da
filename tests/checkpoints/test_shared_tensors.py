"""A tensor in shared memory stays shared, in the workers and after a load."""

import numpy as np
import pytest
import torch

from envpool_svc import AsyncEnvPool, EnvPoolError
from tests.checkpoints.envs import Walk


@pytest.mark.keeps_descriptors
def test_captured_tensors_stay_shared_or_stay_the_callers_own(tmp_path):
    level, own = torch.zeros(2).share_memory_(), torch.zeros(2)
    mapped = torch.from_numpy(np.memmap(tmp_path / "file", mode="w+", shape=2))

    def make():
        env = Walk()
        env.tensors = {"level": level, "view": level[1:], "mapped": mapped, "own": own}
        return env

    with AsyncEnvPool(make, 1, num_envs=2) as pool:
        pool.load_state_dict(pool.state_dict())
        pool.clone(0, [1])
        for tensor in (level, mapped, own.resize_(8)):
            tensor.fill_(7)
        seen = pool.map(lambda env: [tensor.tolist() for tensor in env.tensors.values()])
    assert seen == [[[7, 7], [7], [7, 7], [0, 0]]] * 2


def test_a_tensor_that_the_factory_made_of_a_memmap_stays_shared(tmp_path):
    def mapped():
        return torch.from_numpy(np.memmap(tmp_path / "file", np.float32))

    def make():
        env = Walk()
        env.level, env.own = mapped(), torch.zeros(2)
        return env

    np.zeros(2, np.float32).tofile(tmp_path / "file")
    with AsyncEnvPool(make, 0, num_envs=2) as pool:
        state = pool.state_dict()
        pool.map(lambda env: env.own.resize_(8))  # To look at a tensor has not fixed its size.
        pool.load_state_dict(state)
        pool.clone(0, [1])
        mapped().fill_(7)
        assert pool.map(lambda env: env.level.tolist()) == [[7, 7]] * 2
        pool.map(lambda env: setattr(env, "late", mapped()))
        with pytest.raises(EnvPoolError, match=r"Walk\.late.*shared, and the factory did not map it"):
            pool.state_dict()
