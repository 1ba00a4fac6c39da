"""Run these with `python scripts/cuda_check.py` on a machine with a GPU.

With ENVPOOL_TEST_DEVICE=cpu, those that take the `gpu` fixture run on the CPU, which tries their own logic.
"""

import io
import itertools
import os
import subprocess
import sys
import time
import warnings
from importlib.util import find_spec

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, ReplayBuffer
from envpool_svc.pool.tensors._device import DeviceLink, Selection, resolve_device
from tests.pool.device_envs import (
    Frames,
    Scenes,
    TensorBatch,
    TensorEnv,
    assert_same,
    collect,
    send_in_and_out_of_inference_mode,
)
from tests.pool.test_device import DTYPES
from tests.processes import ROOT, run_script
from tests.toy_envs import CountingEnv, Echo, Hooked

DEVICE = os.environ.get("ENVPOOL_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.cuda


@pytest.fixture
def gpu():
    return DEVICE


@pytest.fixture(autouse=True)
def skip_without_a_gpu(request):
    if not (torch.cuda.is_available() or (DEVICE == "cpu" and "gpu" in request.fixturenames)):
        pytest.skip("needs a CUDA GPU")


def keep_busy(cycles=20_000_000):
    """Queue a kernel that spins, by default for about 10 ms. A CPU that stands in for the GPU sleeps."""
    if DEVICE == "cpu":
        time.sleep(cycles / 2e9)
    else:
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
def test_an_upload_keeps_every_dtype(dtype):
    sources = [np.ones(3, np.uint8), np.arange(6).astype(dtype).reshape(2, 3), np.empty((2, 0), dtype)]
    for source, tensor in zip(sources, DeviceLink(resolve_device("cuda")).upload(sources), strict=True):
        np.testing.assert_array_equal(tensor.cpu().numpy(), source, strict=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_no_buffer_is_overwritten_in_flight(in_place):
    column = np.zeros(1 << 22, np.uint8)
    link = DeviceLink(resolve_device("cuda"), [column] * in_place)
    assert torch.from_numpy(column).is_pinned() == in_place
    results = []
    for value in range(20):
        column[:] = value
        keep_busy()
        with torch.cuda.stream(link._side):
            keep_busy(5_000_000)
        results += link.upload([Selection(column)])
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
def test_sync_timing_charges_a_kernel_to_the_policy(device):
    actions = torch.zeros(2, dtype=torch.int64, device="cuda")
    keep_busy()
    torch.cuda.synchronize()
    start = time.perf_counter()
    keep_busy(200_000_000)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    with AsyncEnvPool(CountingEnv, 2, device=device, sync_timing=True) as pool:
        pool.reset()
        for _ in range(6):
            keep_busy(200_000_000)
            pool.step(actions)
        phases = pool.stats().phases
    assert phases["caller"].p50 == pytest.approx(seconds, rel=0.1)
    assert phases["dispatch"].p50 < seconds / 10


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
        from envpool_svc import AsyncEnvPool, ReplayBuffer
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


def remembering(td):
    """A policy that reads both arrays of `Scenes`, and carries the sum of its actions."""
    seen = td["observation"]
    td["action"] = (seen["image"][:, -1, -1, -1].long() + seen["numbers"][:, 1].long()) % 3
    td["next", "total"] = td.get("total", 0) + td["action"][:, None]
    return td


def assert_on_device_and_same(found, expected, device):
    assert {leaf.device.type for batch in found for leaf in batch.values(True, True)} == {device}
    assert_same(found, expected)


# The larger images are sent from where the workers put them, and the smaller with the other keys.
@pytest.mark.parametrize("side", [8, 160])
@pytest.mark.parametrize(
    "how", [{}, {"groups": 2}, {"groups": 3}, {"min_get": 4}, {"in_workers": True}], ids=str
)
def test_kept_rollouts_equal_the_cpus_while_the_gpu_lags_behind(gpu, side, how):
    def lagging(td):
        keep_busy(4_000_000)
        return remembering(td)

    options = {"num_envs": 16, "env_kwargs": {"side": side}}
    with AsyncEnvPool(Scenes, 0, **options) as pool:
        expected = [pool.rollout(12, remembering) for _ in range(3)]
    in_workers = "in_workers" in how
    with AsyncEnvPool(Scenes, 4, device=gpu, worker_imports=["torch"] * in_workers, **options) as pool:
        found = [pool.rollout(12, remembering if in_workers else lagging, **how) for _ in range(3)]
    assert_on_device_and_same(found, expected, gpu)


def test_each_group_is_the_same_envs_on_the_device_at_every_call(gpu):
    calls = []

    def policy(td):
        calls.append(td["env_index"].tolist())
        assert td["observation"].device.type == gpu and td["observation"][:, 1].tolist() == calls[-1]
        return td["env_index"] % 3

    with AsyncEnvPool(CountingEnv, 2, num_envs=8, device=gpu) as pool:
        batch = pool.rollout(5, policy, groups=2)
    assert calls == calls[:2] * 5 and len(calls[0]) == 4 and sorted(calls[0] + calls[1]) == list(range(8))
    assert batch["action"].tolist() == [[env % 3] * 5 for env in range(8)]


@pytest.mark.parametrize("how", [{}, {"groups": 2}], ids=str)
def test_outputs_that_the_policy_overwrites_are_kept_for_each_step(gpu, how):
    # A CUDA graph writes the results of every call into the same tensors.
    rows = 8 // how.get("groups", 1)
    action, value = torch.zeros(rows, dtype=torch.int64, device=gpu), torch.zeros(rows, device=gpu)

    def policy(td):
        steps, envs, _ = td["observation"].unbind(-1)
        return td.update({"action": action.copy_(steps % 3), "value": value.copy_(10 * envs + steps)})

    with AsyncEnvPool(CountingEnv, 2, num_envs=8, device=gpu) as pool:
        batch = pool.rollout(5, policy, **how)
    assert batch["action"].tolist() == [[0, 1, 2, 0, 1]] * 8
    assert batch["value"].tolist() == [[10 * env + step for step in range(5)] for env in range(8)]


@pytest.mark.parametrize("sync_timing", [False, True])
@pytest.mark.parametrize("in_a_rollout", [False, True])
def test_the_stats_blame_the_caller_for_a_slow_policy(gpu, in_a_rollout, sync_timing):
    def policy(td):
        keep_busy()
        return td.set("action", torch.zeros_like(td["env_index"]))

    with AsyncEnvPool(CountingEnv, 2, num_envs=8, device=gpu, sync_timing=sync_timing) as pool:
        td = pool.reset()
        if in_a_rollout:
            pool.rollout(30, policy)
        else:
            for _ in range(30):
                _, td = pool.step_and_maybe_reset(policy(td))
        assert pool.stats().phases["caller"].share > 0.7, str(pool.stats())


def test_actions_made_under_autocast_reach_the_envs(gpu):
    network = torch.nn.Linear(3, 3).to(gpu).requires_grad_(False)
    with AsyncEnvPool(lambda: Echo(spaces.Box(-9, 9, (3,))), 2, num_envs=4, device=gpu) as pool:
        with torch.autocast(gpu, torch.bfloat16):
            batch = pool.rollout(4, lambda td: network(td["observation"]).tanh())
            expected = network(batch["observation"]).tanh()
    assert expected.dtype == torch.bfloat16
    torch.testing.assert_close(batch["action"].float(), expected.float(), atol=0.05, rtol=0)
    assert batch["next", "observation"].equal(batch["action"].float())


@pytest.mark.parametrize("moves_its_input", [False, True])
def test_a_network_on_the_gpu_acts_in_the_workers(gpu, moves_its_input):
    network = torch.nn.Linear(3, 3, bias=False).to(gpu).requires_grad_(False)
    network.weight.copy_(torch.eye(3))

    def policy(td):
        return network(td["observation"].to(gpu) if moves_its_input else td["observation"])[:, 0].long() % 3

    device = "cpu" if moves_its_input else gpu
    with AsyncEnvPool(CountingEnv, 2, num_envs=4, device=device, worker_imports=["torch"]) as pool:
        batches = [pool.rollout(3, policy, in_workers=True), *itertools.islice(pool.stream(3, policy), 2)]
    for batch in batches:
        assert batch["observation"].device.type == device and batch["action"].tolist() == [[0, 1, 2]] * 4


def test_a_state_saved_on_the_gpu_goes_on_with_its_carried_keys_on_the_cpu(gpu):
    file = io.BytesIO()
    with (
        AsyncEnvPool(Scenes, 2, num_envs=4, device=gpu) as pool,
        AsyncEnvPool(Scenes, 2, num_envs=4) as other,
    ):
        pool.rollout(5, remembering)
        torch.save(pool.state_dict(), file)
        file.seek(0)
        other.load_state_dict(torch.load(file))
        expected = other.rollout(5, remembering)
        assert expected["total"][:, 0].any()
        assert_on_device_and_same([pool.rollout(5, remembering)], [expected], gpu)


def test_a_replay_buffer_takes_batches_and_priorities_from_the_gpu(gpu):
    buffer = ReplayBuffer(1000, n_step=3, prioritized=True, device=gpu, seed=0)
    with AsyncEnvPool(Scenes, 2, num_envs=4, device=gpu) as pool:
        buffer.extend(pool.rollout(50, remembering))
    sample = buffer.sample(64)
    for seen in sample["observation"], sample["next", "observation"]:
        assert seen["image"].device.type == gpu
        assert seen["image"][:, 0, 0, 0].tolist() == (seen["numbers"].sum(-1) + 1).tolist()
    favourite = sample["index"][:1]
    buffer.update_priority(favourite, torch.full((1,), 1e12, device=gpu))
    assert (buffer.sample(64)["index"] == favourite).sum() > 60


@pytest.mark.parametrize("make_env", [TensorEnv, TensorBatch])
def test_an_env_may_return_tensors_on_the_gpu(gpu, make_env):
    options = {"batched": make_env is TensorBatch, "env_kwargs": {"device": gpu}}
    with AsyncEnvPool(make_env, 1, num_envs=4, device=gpu, **options) as pool:
        after = pool.rollout(3)["next"]
    assert after["observation"][..., 0].tolist() == after["reward"][..., 0].tolist() == [[1, 2, 3]] * 4


def test_workers_render_with_egl_after_the_caller_has_started_cuda(monkeypatch):
    def make_env():
        env = gymnasium.make("Hopper-v5", render_mode="rgb_array", width=64, height=64)
        return gymnasium.wrappers.AddRenderObservation(env)

    def frames(num_workers):
        with AsyncEnvPool(make_env, num_workers, num_envs=4, device="cuda") as pool:
            pool.reset(seed=0)
            return pool.rollout(12)["observation"].float()

    if not find_spec("mujoco"):
        pytest.skip("needs MuJoCo")
    monkeypatch.setenv("MUJOCO_GL", "egl")
    torch.cuda.init()
    apart, together = frames(4), frames(1)
    assert apart.std() > 10 and (apart - together).abs().mean() < 0.5


PPO = [ROOT / "scripts" / "ppo.py", "--steps=4096", "--episodes=4"]
PROGRAMS = {
    "command": (["-m", "envpool_svc", "CartPole-v1", "--num-workers=64", "--steps=64000"], "steps/s"),
    "ppo": (PPO, "Evaluation after 4,096 steps"),
    "ppo in groups": ([*PPO, "--groups=2"], "Evaluation after 4,096 steps"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_programs_run_on_the_gpu(gpu, name, tmp_path):
    words, printed = PROGRAMS[name]
    command = [sys.executable, *words, "--device", gpu, "--sync-timing"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and printed in done.stdout, done.stdout + done.stderr
