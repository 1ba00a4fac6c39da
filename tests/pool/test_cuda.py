"""Run these with `python scripts/cuda_check.py` on a machine with a GPU."""

import sys
import time

import numpy as np
import pytest
import torch

from envpool_svc import AsyncEnvPool
from envpool_svc.tensors._device import Staging, resolve_device
from tests.pool.device_envs import Frames, assert_same, collect
from tests.pool.test_device import DTYPES
from tests.toy_envs import CountingEnv, Hooked

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


def keep_busy(cycles=20_000_000):
    """Queue a kernel that spins, by default for about 10 ms."""
    torch.cuda._sleep(cycles)


@pytest.mark.parametrize("make_env", [Frames, lambda env_index: CountingEnv(3, env_index)])
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("own_stream", [False, True])
def test_data_equals_the_cpus_under_a_busy_stream(make_env, num_workers, own_stream):
    with AsyncEnvPool(make_env, 0, num_envs=8) as pool:
        expected = collect(pool)
    with (
        AsyncEnvPool(make_env, num_workers, num_envs=8, device="cuda") as pool,
        torch.cuda.stream(torch.cuda.Stream() if own_stream else None),
    ):
        found = collect(pool, keep_busy)
        assert all(leaf.is_cuda for batch in found for leaf in batch.values(True, True))
        assert_same(found, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_staging_keeps_every_dtype(dtype):
    sources = [np.ones(3, np.uint8), np.arange(6).astype(dtype).reshape(2, 3), np.empty((2, 0), dtype)]
    for source, tensor in zip(sources, Staging(resolve_device("cuda"))(sources), strict=True):
        np.testing.assert_array_equal(tensor.cpu().numpy(), source, strict=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_no_buffer_is_overwritten_in_flight(in_place):
    column = np.zeros(1 << 22, np.uint8)
    staging = Staging(resolve_device("cuda"), [column] * in_place)
    assert torch.from_numpy(column).is_pinned() == in_place
    results = []
    for value in range(20):
        column[:] = value
        keep_busy()
        with torch.cuda.stream(staging._stream):
            keep_busy(5_000_000)
        results += staging([column])
    assert [result.unique().tolist() for result in results] == [[value] for value in range(20)]


def test_a_pools_frames_are_pinned_in_place():
    with AsyncEnvPool(Frames, 2, num_envs=8, device="cuda") as pool:
        pool.reset()
        assert torch.from_numpy(pool._engine.table["observation",]).is_pinned()


def test_a_step_does_not_wait_for_the_callers_stream():
    with AsyncEnvPool(Frames, 2, num_envs=8, device="cuda") as pool:
        pool.reset()
        actions = np.zeros(8, np.int64)
        # Allocating may synchronise, so torch's caches are filled first.
        for _ in range(8):
            keep_busy()
            pool.step_and_maybe_reset(actions)
        torch.cuda.synchronize()
        keep_busy(2_000_000_000)
        pool.step_and_maybe_reset(actions)
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_actions_are_read_after_their_kernel(device):
    with AsyncEnvPool(CountingEnv, 2, device=device) as pool:
        pool.reset()
        actions = torch.zeros(2, dtype=torch.int64, device="cuda")
        keep_busy(200_000_000)
        assert pool.step(actions.add_(2))["next", "observation"][:, 2].tolist() == [2, 2]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("sync", [False, True])
def test_sync_timing_charges_a_kernel_to_the_policy(device, sync):
    actions = torch.zeros(2, dtype=torch.int64, device="cuda")
    keep_busy()
    torch.cuda.synchronize()
    start = time.perf_counter()
    keep_busy(200_000_000)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    with AsyncEnvPool(CountingEnv, 2, device=device, sync_timing=sync) as pool:
        pool.reset()
        for _ in range(6):
            keep_busy(200_000_000)
            pool.step(actions)
        phases = pool.stats().phases
    charged, spared = ("caller", "dispatch") if sync else ("dispatch", "caller")
    assert phases[charged].p50 == pytest.approx(seconds, rel=0.1)
    assert phases[spared].p50 < seconds / 10


def test_workers_never_load_torch():
    with AsyncEnvPool(Hooked, 2, device="cuda") as pool:
        pool.rollout(2)
        assert pool.call("run", lambda env: "torch" in sys.modules) == [False, False]


def test_a_device_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="does not exist"):
        AsyncEnvPool(CountingEnv, 1, device=torch.cuda.device_count())
