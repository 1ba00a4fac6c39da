"""A tensor in shared memory stays shared, in the workers and after a load."""

import numpy as np
import pytest
import torch

from envpool_svc import AsyncEnvPool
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
