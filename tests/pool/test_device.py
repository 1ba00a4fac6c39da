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
from envpool_svc.pool.tensors import _device
from envpool_svc.pool.tensors._device import DeviceLink, Selection, resolve_device
from envpool_svc.pool.tensors._store import RowStore
from tests.pool.device_envs import Frames, Scenes, assert_same, collect, send_in_and_out_of_inference_mode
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
def test_an_upload_keeps_every_dtype_and_shape(dtype):
    shapes = [(3,), (0,), (2, 0, 4), (), (5, 3)]
    sources = [np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape) for shape in shapes]
    # The odd bytes in front would misalign the rest, and the last array is not contiguous.
    sources = [np.ones(3, np.uint8), *sources, sources[-1].T]
    for source, tensor in zip(sources, DeviceLink(CPU).upload(sources), strict=True):
        np.testing.assert_array_equal(tensor.numpy(), source, strict=True)
    assert DeviceLink(CPU).upload([sources[2]])[0].shape == (0,)


@given(
    st.lists(arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0)), max_size=6)
)
def test_an_upload_keeps_the_bytes_of_any_mix(sources):
    results = [tensor.numpy() for tensor in DeviceLink(CPU).upload(sources)]
    assert [(a.dtype, a.shape, a.tobytes()) for a in results] == [
        (a.dtype, a.shape, a.tobytes()) for a in sources
    ]


def test_object_arrays_stay_as_they_are():
    words = np.array(["a", None], object)
    assert DeviceLink(CPU).upload([words])[0] is words
    first, second = DeviceLink(CPU, [words]).upload([words, np.arange(2)])
    assert first is words
    assert second.tolist() == [0, 1]


@pytest.mark.parametrize("length", [4, 1 << 20])
def test_each_result_has_its_own_storage(length):
    column = np.ones(length, np.uint8)
    link = DeviceLink(CPU, [column])
    first, second, other = link.upload([Selection(column), Selection(column), np.arange(3)])
    column[:] = 2
    (later,) = link.upload([Selection(column)])
    first.zero_()
    assert (int(second.sum()), int(later.sum()), other.tolist()) == (length, 2 * length, [0, 1, 2])
    assert [tensor.untyped_storage().nbytes() for tensor in (first, second, other)] == [length, length, 24]


def test_an_upload_ignores_the_default_device():
    with torch.device("meta"):
        assert DeviceLink(CPU).upload([np.arange(2)])[0].tolist() == [0, 1]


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


@pytest.mark.parametrize("make_env", [Frames, Scenes, labelled_envs()])
def test_a_pool_that_stages_its_batches_returns_the_same_data(make_env, monkeypatch):
    with AsyncEnvPool(make_env, 0, num_envs=4) as plain, AsyncEnvPool(make_env, 2, num_envs=4) as staged:
        expected = collect(plain)
        monkeypatch.setattr("envpool_svc.pool.tensors._device.is_accelerator", lambda device: True)
        assert_same(collect(staged), expected)
        assert staged.stats().phases["transfer"].count > 0
        assert plain.stats().phases["transfer"].count == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
def test_sends_work_in_and_out_of_inference_mode(dtype):
    with AsyncEnvPool(CountingEnv, 0, num_envs=2, extra_keys="carry") as pool:
        send_in_and_out_of_inference_mode(pool, dtype)


def test_a_result_is_fit_for_training_even_if_it_was_sent_in_inference_mode():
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

    seen, held, rows = [], RowStore(4), np.array([2, 0])
    leaves = {key: torch.zeros(2, 3, device="meta") for key in "abcde"}
    with Watch():
        _device._uploaded_index.cache_clear()
        held.put(rows, leaves)
        assert held.get(rows).keys() == leaves.keys()
        assert [seen.count(name) for name in ("copy_", "index_put_", "index")] == [2, 5, 5]
        held.drop(rows)


def test_large_columns_are_pinned_as_one_span():
    segment = bytearray(4 << 20)
    first, last = (np.ndarray(1 << 20, np.uint8, segment, offset) for offset in (0, 2 << 20))
    small = np.ndarray(8, np.uint8, segment, 3 << 20)
    assert DeviceLink(CPU, [first, small, last]).pinned == range(first.ctypes.data, small.ctypes.data)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_pool_pins_no_more_than_its_segment_and_nothing_that_a_fork_would_copy(num_workers, monkeypatch):
    # Every column counts as large, as the indices and counters do in a pool of 32,768 envs.
    monkeypatch.setattr(_device, "_LARGE_COLUMN_BYTES", 1)
    monkeypatch.setattr(_device, "is_accelerator", lambda device: True)
    with AsyncEnvPool(CountingEnv, num_workers, num_envs=4) as pool:
        pool.reset()
        length = len(pool._engine.part(_device.pool_link).pinned)
        assert length <= pool.schema.to_dict()["segment_bytes"] and bool(length) == bool(num_workers)


class Traffic:
    """Makes the CPU count as a device, and counts what would cross to and from it."""

    def __init__(self, monkeypatch):
        self.clear()
        self._is_downloading, transfer, download = False, _device._transfer, DeviceLink.download

        def counted(target, source):
            (self.down if self._is_downloading else self.up).append(source.numel() * source.element_size())
            transfer(target, source)

        def downloading(*arguments):
            self._is_downloading = True
            found = download(*arguments)
            self._is_downloading = False
            return found

        monkeypatch.setattr(_device, "is_accelerator", lambda device: True)
        monkeypatch.setattr(_device, "_transfer", counted)
        monkeypatch.setattr(_device, "_wait", lambda stream: self.waits.append(stream))
        monkeypatch.setattr(DeviceLink, "download", downloading)

    def clear(self):
        self.up, self.down, self.waits = [], [], []


FRAME = 210 * 160 * 3


def bare_policy(td):
    return (td["step_count"][:, 0] + td["env_index"]) % 3


def whole_policy(td):
    td["observation"].floor_divide_(2)
    td["next", "memory"] = td.get("memory", torch.zeros(len(td))) + 1
    return td.update({"action": bare_policy(td).int(), "value": td["observation"].flatten(1)[:, 0].float()})


@pytest.mark.parametrize("policy", [bare_policy, whole_policy])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_rollout_sends_each_observation_once_and_waits_only_for_actions(groups, policy, monkeypatch):
    envs, steps = 8, 6
    with AsyncEnvPool(Frames, 0, num_envs=envs) as pool:
        expected = [pool.rollout(steps, policy) for _ in range(2)]
    traffic = Traffic(monkeypatch)
    with AsyncEnvPool(Frames, 2, num_envs=envs) as pool:
        found = [pool.rollout(steps, policy, groups=groups)]
        traffic.clear()
        found.append(pool.rollout(steps, policy, groups=groups))
    assert_same(found, expected)
    turns, ends = steps * groups, int(found[1]["next", "done"].sum())
    assert 0 < sum(traffic.up) - FRAME * (envs * (steps + 1) + ends) < FRAME
    # A turn sends its small keys together, and the frames of each run of envs. The end does the same.
    assert len(traffic.up) == turns * (1 + groups) + 2
    assert len(traffic.down) == turns and sum(traffic.down) <= 12 * envs * steps
    assert len(traffic.waits) == turns + 1


@pytest.mark.parametrize("policy", [None, whole_policy])
def test_a_rollout_in_the_workers_sends_only_the_observations_that_differ(policy, monkeypatch):
    def play():
        with AsyncEnvPool(Frames, 0, num_envs=envs) as pool:
            pool.reset(seed=0)
            traffic.clear()
            return pool.rollout(steps, policy, in_workers=True)

    envs, steps = 4, 6
    with monkeypatch.context() as patch:
        traffic = Traffic(patch)
        found, sent = play(), sum(traffic.up) // FRAME
    assert_same([found], [play()])
    # The second policy halves its input, which then is no longer the last step's next observation.
    ends = int(found["next", "done"][:, :-1].sum())
    assert sent == envs * (steps + 1) + ends if policy is None else sent > envs * (steps + 1) + ends


def test_a_step_sends_each_observation_once_and_no_action(monkeypatch):
    traffic = Traffic(monkeypatch)
    with AsyncEnvPool(Frames, 0, num_envs=4) as pool:
        td = pool.step_and_maybe_reset(pool.reset().set("action", torch.zeros(4, dtype=torch.int64)))[1]
        for ends in (0, 2, 1):
            traffic.clear()
            transition, td = pool.step_and_maybe_reset(td.set("action", bare_policy(td)))
            assert transition["next", "done"].sum() == ends
            assert 0 < sum(traffic.up) - FRAME * (4 + ends) < 1000
            assert (len(traffic.up), traffic.down, len(traffic.waits)) == (2, [4 * 16], 2)


@pytest.mark.parametrize("options", [{"groups": 2}, {"min_get": 1}, {}])
def test_a_device_rollout_follows_a_policy_that_reorders_its_rows_or_acts_at_random(options, monkeypatch):
    def backwards(td):
        return td.select("env_index").set("action", bare_policy(td))[torch.arange(len(td)).flip(0)]

    def play(**options):
        with AsyncEnvPool(Scenes, 0, num_envs=5) as pool:
            pool.reset(seed=0)
            return [pool.rollout(6, backwards, **options), pool.rollout(6, **options)]

    expected = play()
    Traffic(monkeypatch)
    assert_same(play(**options), expected)


def test_no_transfer_still_reads_the_table_after_a_policy_has_raised(monkeypatch):
    traffic = Traffic(monkeypatch)
    with AsyncEnvPool(Frames, 0, num_envs=4) as pool:
        pool.reset()
        traffic.clear()
        with pytest.raises(ZeroDivisionError):
            pool.rollout(2, lambda td: 1 / 0)
        assert sum(traffic.up) > 4 * FRAME and len(traffic.waits) == 1


def test_a_policy_in_the_workers_may_set_a_dtype_that_numpy_lacks():
    def policy(td):
        return td.update({"action": td["env_index"], "value": td["step_count"][:, 0].bfloat16()})

    with AsyncEnvPool(CountingEnv, 0, num_envs=2) as pool:
        values = pool.rollout(3, policy, in_workers=True)["value"]
    assert values.dtype == torch.bfloat16 and values.float().tolist() == [[0, 1, 2]] * 2


def test_actions_of_any_dtypes_and_strides_come_back_together():
    values = {
        "a": torch.arange(3).bool(),
        "b": torch.arange(6.0).view(2, 3).t().requires_grad_(),
        "c": torch.arange(4).bfloat16()[::2],
        "d": torch.arange(4)[::2][:1],
        "e": torch.empty(0, 2),
    }
    found = DeviceLink(CPU).download(values | {"other": None}, [*values, "absent"])
    assert found.keys() == values.keys() and all(torch.equal(found[key], values[key]) for key in values)
