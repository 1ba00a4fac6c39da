"""Run these with `python scripts/cuda_check.py` on a machine with a GPU."""

import sys
import time
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces

from envpool_svc import AsyncEnvPool
from envpool_svc.pool.tensors._device import Staging, resolve_device
from tests.pool.device_envs import Frames, assert_same, collect, send_in_and_out_of_inference_mode
from tests.pool.test_device import DTYPES
from tests.processes import run_script
from tests.toy_envs import CountingEnv, Echo, Hooked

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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sends_work_in_and_out_of_inference_mode(dtype):
    with AsyncEnvPool(CountingEnv, 2, device="cuda", extra_keys="carry") as pool:
        send_in_and_out_of_inference_mode(pool, dtype)


def synchronisations(call):
    """Return the result of `call`, and how often torch has waited for the device in it."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        seen.clear()  # Choosing that mode has a warning of its own.
        try:
            return call(), len(seen)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("rows", [None, [3, 1]])
@pytest.mark.parametrize("size", [3, 1 << 16])
def test_send_and_recv_wait_for_the_device_at_most_once_each(size, rows):
    space = spaces.Dict(a=spaces.Box(0, 1, (size,)), b=spaces.Box(0, 1, (size,)))
    with AsyncEnvPool(lambda: Echo(space), 2, num_envs=4, device="cuda", extra_keys="carry") as pool:
        td = pool.rand_action(pool.reset(env_indices=rows))
        td["next", "memory"] = torch.ones(len(td), 8, device="cuda")
        _, in_send = synchronisations(lambda: pool.send(td))
        (transition, _), in_recv = synchronisations(lambda: pool.recv(len(td)))
    assert in_send == 1 and in_recv <= 1
    assert transition["next", "observation", "b"].equal(transition["action", "b"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_pool_on_the_second_gpu_makes_no_context_on_the_first(tmp_path):
    source = """
        import gc, torch
        from envpool_svc import AsyncEnvPool
        from tests.pool.device_envs import Frames, collect
        with AsyncEnvPool(Frames, 2, num_envs=8, device="cuda:1", sync_timing=True) as pool:
            collect(pool)
        del pool
        gc.collect()
        assert [torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)] == [False, True]
    """
    run_script(tmp_path, source)


def test_32768_envs_are_pinned_without_complaint(caplog):
    with AsyncEnvPool(CountingEnv, 4, num_envs=32_768, device="cuda") as pool:
        assert pool.reset()["observation"][:, 1].tolist() == list(range(32_768))
        assert torch.from_numpy(pool._engine.table["step_count",]).is_pinned()
    assert not caplog.records
