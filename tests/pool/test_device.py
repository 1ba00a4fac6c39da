import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.utils._python_dispatch import TorchDispatchMode

from envpool_svc import AsyncEnvPool
from envpool_svc.engine.inputs import as_numpy
from envpool_svc.pool.tensors._device import Staging, resolve_device
from envpool_svc.pool.tensors._store import Held
from tests.pool.device_envs import Frames, assert_same, collect, send_in_and_out_of_inference_mode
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
        monkeypatch.setattr("envpool_svc.pool.tensors._outputs._needs_transfer", lambda device: True)
        assert_same(collect(staged), expected)
        assert staged.stats().phases["transfer"].count > 0
        assert plain.stats().phases["transfer"].count == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
def test_sends_work_in_and_out_of_inference_mode(dtype):
    with AsyncEnvPool(CountingEnv, 0, num_envs=2, extra_keys="carry") as pool:
        send_in_and_out_of_inference_mode(pool, dtype)


def test_a_result_is_fit_for_training_even_if_it_was_sent_in_inference_mode(either_codec):
    with AsyncEnvPool(CountingEnv, 0, num_envs=2) as pool:
        td = pool.rand_action(pool.reset())
        with torch.inference_mode():
            pool.send(td)
        assert not any(leaf.is_inference() for batch in pool.recv(2) for leaf in batch.values(True, True))


def test_carried_state_goes_on_from_a_rollout_in_inference_mode():
    def policy(td):
        td["next", "memory"] = td.get("memory", torch.zeros(len(td), dtype=torch.bfloat16)) + 1
        return td.set("action", torch.zeros(len(td), dtype=torch.int64))

    with AsyncEnvPool(CountingEnv, 0) as pool:
        with torch.inference_mode():
            pool.rollout(2, policy)
        assert pool.rollout(2, policy)["next", "memory"].tolist() == [[3, 4]]


def test_rows_are_stored_on_a_device_with_one_index_that_is_already_there():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(name := operation.overloadpacket.__name__)
            if name in ("index", "index_put_"):
                assert all(tensor.is_meta for tensor in [*args[1], *args[2:3]])
            return operation(*args, **(kwargs or {}))

    seen, held, rows = [], Held(4), np.array([2, 0])
    leaves = {key: torch.zeros(2, 3, device="meta") for key in "abcde"}
    with Watch():
        held.put(rows, leaves)
        assert held.get(rows).keys() == leaves.keys()
        assert [seen.count(name) for name in ("_to_copy", "index_put_", "index")] == [2, 5, 5]
        held.drop(rows)


def test_memory_is_pinned_one_buffer_at_a_time():
    segment = bytearray(3 << 20)
    first, last = (np.ndarray(1 << 20, np.uint8, segment, offset) for offset in (0, 2 << 20))
    index = np.arange(32_768)
    spans = Staging(CPU, [first, index, last])._spans
    assert spans == [(first.ctypes.data, len(segment)), (index.ctypes.data, index.nbytes)]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_pool_pins_no_more_than_its_segment(num_workers, monkeypatch):
    def watched(*arguments):
        spans.extend((staging := Staging(*arguments))._spans)
        return staging

    # Every column counts as large, as the indices and counters do in a pool of 32,768 envs.
    monkeypatch.setattr("envpool_svc.pool.tensors._device._OWN_TRANSFER_BYTES", 1)
    monkeypatch.setattr("envpool_svc.pool.tensors._outputs._needs_transfer", lambda device: True)
    monkeypatch.setattr("envpool_svc.pool.tensors._outputs.Staging", watched)
    spans = []
    with AsyncEnvPool(CountingEnv, num_workers, num_envs=4) as pool:
        pool.reset()
        ((_, length),) = spans
        assert length <= pool.schema.to_dict()["segment_bytes"]
