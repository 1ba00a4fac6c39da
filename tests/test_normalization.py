import os
import re
import socket
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from envpool_svc.normalization import RunningNorm
from tests.processes import ROOT
from tests.templates import torch_imported


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=8),
    st.sampled_from([(), (1,), (2, 3)]),
    st.integers(0, 99),
)
def test_any_split_gives_the_statistics_of_the_whole(sizes, shape, seed):
    generator = torch.Generator().manual_seed(seed)
    data = 1e8 + torch.randn(sum(sizes) + 2, *shape, generator=generator, dtype=torch.float64)
    norm = RunningNorm(shape)
    for part in data.split([2, *sizes]):
        norm.update(part)
    assert norm.count == len(data)
    torch.testing.assert_close(norm.mean, data.mean(0), rtol=0, atol=1e-6)
    torch.testing.assert_close(norm.var, data.var(0, correction=0), rtol=1e-5, atol=1e-6)


def test_exact_values_for_bytes_with_two_batch_dimensions():
    norm = RunningNorm(2, clip=2)
    norm.update(torch.tensor([[[250, 7]], [[254, 7]]], dtype=torch.uint8))
    scaled = norm(torch.tensor([[255, 7], [0, 7]], dtype=torch.uint8))
    assert scaled.dtype == torch.float32 and scaled.tolist() == [[1.5, 0], [-2, 0]]
    assert norm.inverse(scaled[0]).tolist() == [255, 7] and norm.count == 2


def test_it_is_the_identity_before_any_update_and_passes_gradients():
    values = torch.tensor([1.0, -3.0], requires_grad=True)
    norm = RunningNorm()
    assert norm(values).tolist() == [1, -3]
    norm.update(values)
    norm(values).sum().backward()
    assert values.grad.tolist() == [0.5, 0.5] and not norm.mean.requires_grad


def test_a_loaded_state_goes_on_as_the_saved_one(tmp_path):
    saved, loaded = RunningNorm(1), RunningNorm(1)
    saved.update(torch.tensor([[1.0], [3.0]]))
    torch.save(saved.state_dict(), tmp_path / "norm.pt")
    loaded.load_state_dict(torch.load(tmp_path / "norm.pt"))
    loaded.update(torch.tensor([8.0]))
    assert (loaded.count.item(), loaded.mean.item()) == (3, 4)
    assert loaded.var.item() == pytest.approx(26 / 3)


@pytest.mark.parametrize(
    "bad", [[[0.0, torch.nan]], [[torch.inf, 0.0]], [[1.0], [2.0]], [1.0, 2.0, 3.0, 4.0]]
)
def test_a_bad_update_changes_nothing(bad):
    norm = RunningNorm(2)
    with pytest.raises(ValueError, match="NaN or infinity|ends in \\[2\\]"):
        norm.update(torch.tensor(bad))
    assert (norm.count, norm.mean.tolist(), norm.var.tolist()) == (0, [0, 0], [1, 1])


def test_flags_and_half_precision_are_scaled_in_float64():
    flags, norm = torch.tensor([True, False]), RunningNorm()
    norm.update(flags)
    assert norm(flags).tolist() == [1, -1]
    norm = RunningNorm()
    norm.update(torch.tensor([1e5, 3e5]))
    assert norm(torch.zeros(1, dtype=torch.float16)).tolist() == [-2]
    assert norm.inverse(torch.ones(1, dtype=torch.float16)).tolist() == [3e5]


class NoFloat64(TorchDispatchMode):
    """Makes the CPU refuse new float64 tensors with a `TypeError`, as Apple's GPUs do."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_made = (
            function is not torch.ops.aten.stack.default and function is not torch.ops.aten.detach.default
        )
        if is_made and getattr(result, "dtype", None) == torch.float64:
            raise TypeError("This device has no float64")
        return result


def released_state():
    mean, var = torch.tensor([[2.0], [1.0]], dtype=torch.float64)
    return {"mean": mean, "var": var, "count": torch.tensor(2)}


def test_a_released_state_loads_with_and_without_float64():
    wide, state = RunningNorm(1, distributed=True), released_state()
    wide.load_state_dict(state)
    wide.update(torch.tensor([8.0]))
    with NoFloat64():
        narrow = RunningNorm(1)
        narrow.update(torch.tensor([[50.0], [70.0]]))
        narrow.load_state_dict(state)
        narrow.update(torch.tensor([8.0]))
    for norm in (wide, narrow):
        assert list(norm.state_dict()) == list(state)
        assert (norm.count, norm.mean, norm.var.item()) == (3, 4, pytest.approx(26 / 3))


def test_without_float64_small_updates_still_add_up():
    model = torch.nn.Sequential(norm := RunningNorm(1))
    norm.load_state_dict({**released_state(), "count": torch.tensor(10**8)})
    with NoFloat64():
        model.to("cpu")
        # Each of these moves the mean by less than half of float32's spacing.
        for _ in range(200):
            norm.update(torch.tensor([7.0]))
        assert norm.mean.dtype == torch.float32
        assert model(torch.tensor([3.0])).item() == pytest.approx(1, abs=1e-4)
        assert norm.inverse(torch.zeros(1)).item() == pytest.approx(2.00001, abs=3e-7)
    model.to("cpu")
    assert norm.mean.item() == pytest.approx(2 + 5 * 200 / (10**8 + 200), abs=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_cast_of_the_whole_model_leaves_the_statistics_exact(dtype):
    model = torch.nn.Sequential(norm := RunningNorm(2))
    norm.update(torch.tensor([[1001.0, 7], [3001.0, 7]]))
    model.to(dtype).type(dtype).share_memory()
    assert (norm.mean.dtype, norm.count.dtype, norm.var.is_shared()) == (torch.float64, torch.int64, True)
    assert model(torch.tensor([4001.0, 7])).tolist() == [2, 0]


def test_inference_mode_may_come_and_go():
    with torch.inference_mode():
        norm = RunningNorm()
        norm.update(torch.tensor(1.0))
    norm.update(torch.tensor(3.0))
    assert (norm.mean, norm.var) == (2, 1)


CHECKS_ON_EACH_RANK = """
    data = 1e6 + torch.randn(9, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    shared, alone, refusals = RunningNorm(2, distributed=True), RunningNorm(2), []
    shared.update([data[:1], data[1:6]][rank])
    with torch.inference_mode():
        shared.update([data[6:], data[:0]][rank])
    for bad in (data * torch.nan, data[:, :1]):
        try:
            shared.update([data, bad][rank])
        except ValueError as error:
            refusals.append(str(error))
    if rank:
        alone.update(data)
    unequal = RunningNorm(2, distributed=True)
    unequal.load_state_dict(alone.state_dict())
    try:
        unequal.update(data)
    except ValueError as error:
        refusals.append(str(error))
    states = {"norm": norm.state_dict(), "shared": shared.state_dict()}
    torch.save({**states, "first": first["observation"], "data": data, "refusals": refusals}, f"{rank}.pt")
"""


@torch_imported()
def test_the_documented_script_keeps_two_ranks_equal_and_their_envs_apart(tmp_path):
    (script,) = re.findall(r"(?s)`torchrun .*?```python\n(.*?)```", (ROOT / "docs/gpu.md").read_text())
    end = "    if dist.is_initialized():"
    (tmp_path / "train.py").write_text(script.replace(end, CHECKS_ON_EACH_RANK + end))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    flags = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} train.py"
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
    subprocess.run(command, cwd=tmp_path, env=os.environ | loopback, check=True, timeout=170)

    zero, one = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    for name in ("norm", "shared"):
        torch.testing.assert_close(zero[name], one[name], rtol=0, atol=0)
    assert zero["norm"]["count"] == 2 * 3 * 4 * 32
    assert len(torch.cat([zero["first"], one["first"]]).unique(dim=0)) == 8
    var, mean = torch.var_mean(zero["data"], 0, correction=0)
    expected = {"mean": mean, "var": var, "count": torch.tensor(9)}
    torch.testing.assert_close(dict(zero["shared"]), expected, rtol=0, atol=1e-8)
    assert zero["refusals"] == one["refusals"]
    patterns = ["On rank 1: .*NaN", r"On rank 1: .*ends in \[2\]", "seen 9 values .* rank 1, but 0 "]
    for pattern, refusal in zip(patterns, zero["refusals"], strict=True):
        assert re.search(pattern, refusal)
