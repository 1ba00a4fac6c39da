import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from envpool_svc import AsyncEnvPool
from envpool_svc.inputs import as_numpy
from envpool_svc.tensors._device import Staging, resolve_device
from tests.pool.device_envs import Frames, assert_same, collect
from tests.processes import pool_processes
from tests.toy_envs import CountingEnv

CPU = torch.device("cpu")
DTYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.parametrize("device", ["cpu", "cpu:0", CPU])
def test_every_spelling_of_the_cpu_is_the_cpu(device):
    assert resolve_device(device) == CPU


@pytest.mark.parametrize("device", ["gpu", "cuda:x", "meta", "mps", None, -1, 1.5])
def test_what_is_no_usable_device_is_named(device):
    with pytest.raises(ValueError, match=repr(device)):
        resolve_device(device)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("device", ["cuda", "cuda:1", 0, torch.device("cuda")])
def test_cuda_without_it_is_a_clear_error_before_any_worker_starts(device, tmp_path):
    reason = "no GPU or driver was found" if torch.version.cuda else "a CPU-only build"
    before = pool_processes()
    with pytest.raises(ValueError, match=f"needs CUDA, but .*{reason}.*device='cpu'"):
        AsyncEnvPool(CountingEnv, 1, device=device, worker_init=(tmp_path / "started").touch)
    assert pool_processes() <= before
    assert not (tmp_path / "started").exists()


def test_sync_timing_works_without_starting_cuda():
    was_started = torch.cuda.is_initialized()
    with AsyncEnvPool(CountingEnv, 0, sync_timing=True) as pool:
        pool.rollout(3)
        assert pool.stats().phases["waiting"].count == 3
    assert torch.cuda.is_initialized() == was_started


@pytest.mark.parametrize("dtype", DTYPES)
def test_staging_keeps_every_dtype_and_shape(dtype):
    shapes = [(3,), (0,), (2, 0, 4), (), (5, 3)]
    sources = [np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape) for shape in shapes]
    # The odd bytes in front would misalign the rest, and the last array is not contiguous.
    sources = [np.ones(3, np.uint8), *sources, sources[-1].T]
    for source, tensor in zip(sources, Staging(CPU)(sources), strict=True):
        np.testing.assert_array_equal(tensor.numpy(), source, strict=True)
    assert Staging(CPU)([sources[2]])[0].shape == (0,)


@given(
    st.lists(arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0)), max_size=6)
)
def test_staging_keeps_the_bytes_of_any_mix(sources):
    results = [tensor.numpy() for tensor in Staging(CPU)(sources)]
    assert [(a.dtype, a.shape, a.tobytes()) for a in results] == [
        (a.dtype, a.shape, a.tobytes()) for a in sources
    ]


def test_object_arrays_stay_as_they_are():
    words = np.array(["a", None], object)
    assert Staging(CPU)([words])[0] is words
    first, second = Staging(CPU, [words])([words, np.arange(2)])
    assert first is words
    assert second.tolist() == [0, 1]


@pytest.mark.parametrize("length", [4, 1 << 20])
def test_each_result_has_its_own_storage(length):
    column = np.ones(length, np.uint8)
    staging = Staging(CPU, [column])
    first, second, other = staging([column, column, np.arange(3)])
    column[:] = 2
    (later,) = staging([column])
    first.zero_()
    assert (int(second.sum()), int(later.sum()), other.tolist()) == (length, 2 * length, [0, 1, 2])
    assert [tensor.untyped_storage().nbytes() for tensor in (first, second, other)] == [length, length, 24]


def test_staging_ignores_the_default_device():
    with torch.device("meta"):
        assert Staging(CPU)([np.arange(2)])[0].tolist() == [0, 1]


def test_actions_become_arrays_whatever_made_them():
    weights = torch.tensor([1.0, 2.0], requires_grad=True)
    for action in (weights * 1, weights.bfloat16(), list(weights), tuple(weights)):
        assert np.asarray(as_numpy(action)).tolist() == [1, 2]


def labelled_envs():
    """Return a factory that travels by value, so that workers need not import this module and torch."""

    class Labelled(CountingEnv):
        observation_space = spaces.Dict(count=spaces.Box(0, 99, (1,), np.uint16), label=spaces.Text(9))

        def observe(self, action):
            return {"count": np.array([self.count], np.uint16), "label": f"n{self.count}"}

    return lambda env_index: Labelled(2 + env_index)


@pytest.mark.parametrize("make_env", [Frames, labelled_envs()])
def test_a_pool_that_stages_its_batches_returns_the_same_data(make_env, monkeypatch):
    with AsyncEnvPool(make_env, 0, num_envs=4) as plain, AsyncEnvPool(make_env, 2, num_envs=4) as staged:
        expected = collect(plain)
        monkeypatch.setattr("envpool_svc.tensors._outputs._needs_transfer", lambda device: True)
        assert_same(collect(staged), expected)
        assert staged.stats().phases["transfer"].count > 0
        assert plain.stats().phases["transfer"].count == 0
