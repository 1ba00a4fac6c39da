import copy
import gc
import itertools
import pickle
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack

from envpool_svc import PoolStateError, ReplayBuffer, SchemaKeyError, SpecError
from envpool_svc.errors import LimitError
from tests.replay.model import Envs, Model, batch, ctrl_c_at_line, plain


def filled(count=5, capacity=10, **settings):
    buffer = ReplayBuffer(capacity, **{"seed": 0, **settings})
    buffer.extend(batch(Envs().steps(count)))
    return buffer


def by_index(buffer, key):
    sample = buffer.sample(500)
    return [
        value
        for _, value in sorted(
            dict(zip(sample["index"].tolist(), sample.get(key).tolist(), strict=True)).items()
        )
    ]


def numbers(count, start=0):
    """One env's steps, with tensors only."""
    steps = torch.arange(start, start + count)[:, None]
    return TensorDict(
        {
            "env_index": torch.zeros(count, dtype=torch.int64),
            "step_count": steps,
            "next": {"reward": torch.ones(count, 1), "terminated": torch.zeros(count, 1, dtype=torch.bool)},
        },
        [count],
    )


def test_n_step_discounts_at_termination_truncation_and_the_cursor():
    envs = Envs()
    transitions = batch(
        [envs.step(0, event) for event in ["", "", "", "terminated", "", "truncated", "", ""]]
    )
    transitions["next", "reward"] = torch.ones(8, 1)
    buffer = ReplayBuffer(8, n_step=3, gamma=0.5, seed=0)
    buffer.extend(transitions)
    assert by_index(buffer, ("next", "reward")) == [[1.75], [1.75], [1.5], [1], [1.5], [1], [1.5], [1]]
    assert by_index(buffer, "discount") == [[0.125], [0], [0], [0], [0.25], [0.5], [0.25], [0.5]]


def test_a_sample_adds_index_weight_and_discount():
    for sample in (filled().sample(6), filled(prioritized=True).sample_slices(2, 6)):
        shape = sample.batch_size
        assert (sample["index"].shape, sample["index"].dtype) == (shape, torch.int64)
        assert torch.equal(sample["weight"], torch.ones(shape))
        assert torch.equal(sample["discount"], torch.full((*shape, 1), 0.99))


@pytest.mark.parametrize("stack", [torch.stack, lazy_stack])
def test_rollouts_join_up_across_writes(stack):
    envs, model, buffer = Envs(), Model(100), ReplayBuffer(100, n_step=4, seed=0)
    for _ in range(2):
        rows = [envs.steps(3, env) for env in (1, 0)]
        buffer.extend(stack([batch(steps) for steps in rows]))
        model.extend(rows[0] + rows[1])
    model.check(buffer.sample(100), 4, 0.99)
    assert buffer.sample_slices(6, 3)["step_count"][..., 0].tolist() == [list(range(6))] * 3


def test_a_step_given_twice_or_a_repeated_step_count_is_not_its_own_successor():
    envs, buffer = Envs(), ReplayBuffer(10, n_step=3, gamma=0.5, seed=0)
    abandoned = envs.step(0)
    first, second, third = envs.step(0, "reset"), envs.step(0), envs.step(0)
    for step in (abandoned, first, second, second, third):
        buffer.extend(batch([step]))
    assert by_index(buffer, "discount") == [[0.5], [0.25], [0.5], [0.5], [0.5]]


def test_is_init_starts_a_sequence_whatever_the_step_count():
    transitions, buffer = batch(Envs().steps(3)), ReplayBuffer(3)
    transitions["is_init"][1] = True
    buffer.extend(transitions)
    assert buffer.sample_slices(2, 20)["index"].tolist() == [[1, 2]] * 20


def test_rare_slices_are_found_and_too_long_ones_refused():
    transitions, buffer = numbers(50_000), ReplayBuffer(50_000, seed=0)
    transitions["next", "terminated"][9:] = True
    buffer.extend(transitions)
    assert buffer.sample_slices(10, 4)["index"].tolist() == [list(range(10))] * 4
    for length in (11, 10**12):
        with pytest.raises(PoolStateError, match=f"No slice of {length} steps .* has 10"):
            buffer.sample_slices(length, 4)


def test_agents_rewards_are_summed_and_their_endings_kept():
    transitions, buffer = numbers(2), ReplayBuffer(2, n_step=2, gamma=0.5, seed=0)
    frames = torch.arange(18.0).reshape(3, 2, 3)
    transitions["team"] = TensorDict({"observation": frames[:2]}, [2, 2])
    transitions["next", "team"] = TensorDict(
        {
            "observation": frames[1:],
            "reward": torch.tensor([[[1.0], [2.0]], [[4.0], [0.0]]]),
            "terminated": torch.tensor([[[False], [True]], [[False], [False]]]),
        },
        [2, 2],
    )
    buffer.extend(transitions)
    assert buffer.sample(5)["next", "team"].batch_size == (5, 2)
    assert by_index(buffer, ("next", "team", "reward"))[0] == [[3], [2]]
    assert by_index(buffer, ("next", "team", "terminated"))[0] == [[False], [True]]
    assert by_index(buffer, ("next", "team", "observation"))[0] == frames[2].tolist()


@pytest.mark.parametrize("key", [("observation",), ("team", "observation"), ("hidden",)])
@pytest.mark.parametrize("on_disk", [False, True])
def test_what_stands_under_next_too_is_stored_once(key, on_disk, tmp_path):
    frames = torch.randint(256, (1001, 3000), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    buffer = ReplayBuffer(101, path=tmp_path if on_disk else None, seed=0)
    for start in range(0, 1000, 10):
        transitions = numbers(10, start)
        transitions[key] = frames[start : start + 10]
        transitions["next", key] = frames[start + 1 : start + 11]
        buffer.extend(transitions)
    sample = buffer.sample(300)
    assert torch.equal(sample[key], frames[sample["index"]])
    assert torch.equal(sample["next", key], frames[sample["index"] + 1])
    assert 0.5 < buffer.nbytes / (2 * 101 * 3000) < 0.52
    on_files = sum(file.stat().st_size for file in tmp_path.rglob("*.memmap"))
    assert on_files == pytest.approx(buffer.nbytes * on_disk, rel=0.01)
    del buffer
    gc.collect()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("width", [2, 1000])
def test_an_observation_that_differs_only_in_its_bits_is_kept(width):
    transitions, buffer = numbers(2), ReplayBuffer(2, seed=0)
    transitions["observation"] = torch.full((2, width), -0.0)
    transitions["next", "observation"] = torch.zeros(2, width)
    buffer.extend(transitions)
    sample = buffer.sample(20)
    assert sample["observation"].signbit().all()
    assert not sample["next", "observation"].signbit().any()


@pytest.mark.parametrize("shape", [(), (0,), (3, 2)])
def test_every_dtype_survives_storage_and_saving(shape, tmp_path):
    transitions, buffer = numbers(4), ReplayBuffer(3, seed=0)
    for name in ["uint16", "uint32", "uint64", "int8", "bool", "float16", "bfloat16", "float64", "complex64"]:
        values = torch.arange(5).reshape(5, *[1] * len(shape)).expand(5, *shape).to(getattr(torch, name))
        transitions[name], transitions["next", name] = values[:4], values[1:]
    transitions["normalised"] = torch.rand(4, 3)
    transitions["next", "normalised"] = torch.ones(4, 3, dtype=torch.uint8)
    buffer.extend(transitions[:2])
    buffer.extend(transitions[2:])
    buffer.save(tmp_path)
    for each in (buffer, ReplayBuffer.load(tmp_path)):
        assert plain(each.sample_slices(3, 1)[0].exclude("index", "weight", "discount")) == plain(
            transitions[1:]
        )


def test_neither_inputs_nor_samples_share_anything_with_the_buffer():
    transitions, buffer = numbers(1), ReplayBuffer(1)
    transitions["logits"] = torch.ones(1, 2, requires_grad=True) * 2
    transitions["graph"] = NonTensorStack(NonTensorData([1, 2]))
    transitions["task"] = NonTensorData("same for all", batch_size=[1])
    buffer.extend(transitions)
    for td in (transitions, buffer.sample(1)):
        td["logits"].detach().zero_()
        td.get("graph").tolist()[0].append(3)
    sample = buffer.sample(2)
    assert sample["logits"].tolist() == [[2, 2]] * 2
    assert not sample["logits"].requires_grad
    assert sample.get("graph").tolist() == [[1, 2]] * 2
    assert sample.get("task").tolist() == ["same for all"] * 2


@pytest.mark.parametrize("capacity", [5, 5000, 70_001])
def test_prioritized_chances_and_weights(capacity):
    buffer = ReplayBuffer(capacity, prioritized=True, alpha=0.5, beta=1, seed=0)
    buffer.extend(numbers(capacity - 1))
    chosen = torch.tensor([0, 1, capacity // 2, capacity - 2])
    buffer.update_priority(torch.arange(capacity - 1), 1e-4)
    buffer.update_priority(chosen, torch.tensor([[1.0], [4], [9], [16]], requires_grad=True) * 1e12)
    sample = buffer.sample(20_000)
    shares = [(sample["index"] == index).float().mean().item() for index in chosen]
    assert shares == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.015)
    least = 1e6 if capacity == 5 else 1e-2
    for beta in (1, 0.5):
        buffer.beta = beta
        sample = buffer.sample(200)
        weights = [sample["weight"][sample["index"] == index][0].item() for index in chosen]
        assert weights == pytest.approx([(least / (mass * 1e6)) ** beta for mass in (1, 2, 3, 4)], rel=1e-3)


@pytest.mark.parametrize("count", [1, 3000])
def test_a_slice_has_the_priority_of_its_first_step(count):
    buffer = ReplayBuffer(40, prioritized=True, alpha=1, beta=1, seed=0)
    buffer.extend(numbers(40))
    buffer.update_priority(range(40), [3e6, 1e6] + [1] * 37 + [1e7])
    slices = torch.cat([buffer.sample_slices(2, count) for _ in range(max(400 // count, 1))])
    assert (slices["index"][:, 0] == 0).float().mean() == pytest.approx(0.75, abs=0.06)
    assert slices["weight"][slices["index"][:, 0] == 1][0].tolist() == pytest.approx([1e-6, 1e-6])


def test_new_rows_get_the_highest_priority_and_stale_updates_are_ignored():
    buffer = ReplayBuffer(3, prioritized=True, alpha=1, beta=1, seed=0)
    buffer.extend(numbers(3))
    buffer.update_priority([1], [4])
    buffer.extend(numbers(1, 3))
    buffer.update_priority([0, 2], [1000, 2])
    assert by_index(buffer, "weight") == pytest.approx([0.5, 1, 0.5])


def test_zero_priorities_can_still_be_sampled():
    buffer = filled(prioritized=True)
    buffer.update_priority(range(5), 0)
    assert by_index(buffer, "weight") == [1] * 5


@pytest.mark.parametrize(
    ("index", "priority", "message"),
    [
        ([0, 1], [5, float("nan")], "finite .* nan"),
        ([0, 1], [5, -1], "at least 0.* -1"),
        ([0, 1], [5, float("inf")], "finite .* inf"),
        ([0, 1], [5, 6, 7], "3 priorities for 2 indices"),
        ([0, 5], [5, 6], "integers below 5"),
        ([0, -1], [5, 6], "from -1"),
        ([0.5], [5], "float64"),
    ],
)
def test_bad_priorities_change_nothing(index, priority, message):
    buffer = filled(prioritized=True)
    with pytest.raises(ValueError, match=message):
        buffer.update_priority(index, priority)
    assert plain(buffer.sample(30)) == plain(filled(prioritized=True).sample(30))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (
            lambda td: td.rename_key_("action", "actoin"),
            SchemaKeyError,
            "(?s)mean 'action'.*next/reward +float32",
        ),
        (lambda td: td.exclude(("next", "done")), SchemaKeyError, "Missing key 'next/done'"),
        (
            lambda td: td.set(("observation", "position"), torch.ones(2, 1)),
            SpecError,
            r"found +float32 \[1\]",
        ),
        (lambda td: td.set("action", torch.ones(2) / 2), SpecError, "expected +int64"),
        (lambda td: td.set("action", NonTensorStack("a", "b")), SpecError, "found +non-tensor"),
        (lambda td: td.set("is_init", torch.full((2, 1), 2)), SpecError, "expected +values that bool"),
        (lambda td: td.set("env_index", torch.tensor([0, -1])), ValueError, "env_index must be from 0"),
        (lambda td: td[0], ValueError, "unsqueeze"),
        (lambda td: (td, td), TypeError, "pass the first"),
    ],
)
def test_a_refused_write_changes_nothing(spoil, error, message):
    steps = Envs().steps(7)
    buffer = filled(capacity=6, n_step=3)
    with pytest.raises(error, match=message):
        buffer.extend(spoil(batch(steps[5:])))
    buffer.extend(batch(steps[5:]))
    assert plain(buffer.sample(30)) == plain(filled(7, capacity=6, n_step=3).sample(30))


def test_ordinary_variations_of_a_write_are_stored_like_the_first():
    buffer, later = filled(), batch(Envs().steps(7)[5:])
    later["action"] = later["action"].int()[:, None]
    later["next", "reward"] = later["next", "reward"].double()
    buffer.extend(later.select(*reversed(list(later.keys()))))
    buffer.extend(numbers(0))
    assert plain(buffer.sample(30)) == plain(filled(7).sample(30))


@pytest.mark.parametrize(
    ("first", "fitting", "unfitting"),
    [
        (torch.float16, torch.tensor([6e4, torch.inf]), torch.tensor([1e5, 0])),
        (
            torch.float32,
            torch.tensor([1.5, -torch.inf]).double(),
            torch.tensor([1e300, 0], dtype=torch.float64),
        ),
        (torch.float64, torch.tensor([2**53, 0]), torch.tensor([2**53 + 1, 0])),
        (torch.bfloat16, torch.tensor([256, 3]), torch.tensor([257, 3])),
        (torch.uint8, torch.tensor([127, 0], dtype=torch.int8), torch.tensor([-1, 0], dtype=torch.int8)),
        (torch.int64, torch.tensor([1, 0], dtype=torch.uint64), torch.tensor([2**63, 0], dtype=torch.uint64)),
    ],
)
def test_a_later_value_is_stored_only_if_the_first_dtype_can_hold_it(first, fitting, unfitting):
    buffer = ReplayBuffer(2)
    buffer.extend(numbers(2).set("value", torch.zeros(2, dtype=first)))
    buffer.extend(numbers(2, 2).set("value", fitting))
    with pytest.raises(SpecError, match="(?s)'value'.*values that .* can hold"):
        buffer.extend(numbers(2, 4).set("value", unfitting))
    assert by_index(buffer, "value") == fitting.tolist()


def test_an_agents_rewards_in_bfloat16_are_summed_as_numbers():
    buffer = ReplayBuffer(2, n_step=2, gamma=0.5, seed=0)
    buffer.extend(numbers(2).set(("next", "team", "reward"), torch.ones(2, 1, dtype=torch.bfloat16)))
    assert by_index(buffer, ("next", "team", "reward")) == [[1.5], [1]]


def test_a_refused_first_write_fixes_no_keys():
    buffer = ReplayBuffer(5)
    with pytest.raises(SchemaKeyError, match="no 'step_count'") as refused:
        buffer.extend(numbers(2).exclude("step_count"))
    assert refused.value.schema.split()[:3] == ["env_index", "int64", "[]"]
    with pytest.raises(SchemaKeyError, match="'weight', which sampling would overwrite"):
        buffer.extend(numbers(2).set("weight", torch.ones(2)))
    buffer.extend(batch(Envs().steps(2)))
    assert len(buffer) == 2


def test_ctrl_c_at_any_line_leaves_all_or_none_of_a_write():
    later = batch(Envs().steps(8)[5:])
    before = filled(capacity=6, n_step=2, prioritized=True)
    after = copy.deepcopy(before)
    after.extend(later)
    outcomes, seen = [plain(copy.deepcopy(each).sample(25)) for each in (before, after)], set()
    for line in itertools.count(0, 3):
        buffer = copy.deepcopy(before)
        with ctrl_c_at_line(line) as fired:
            buffer.extend(later)
        if not fired:
            break
        seen.add(outcomes.index(plain(buffer.sample(25))))
    assert seen == {0, 1}


@pytest.mark.parametrize(
    "settings",
    [
        {"capacity": 0},
        {"capacity": 2.5},
        {"batch_size": -1},
        {"n_step": 0},
        {"gamma": 1.5},
        {"alpha": -1},
        {"beta": float("nan")},
        {"device": "cuda:99"},
        {"device": 99},
        {"device": "gpu"},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))}"):
        ReplayBuffer(**{"capacity": 1e3, **settings})


def test_calls_that_cannot_be_served_say_why():
    with pytest.raises(PoolStateError, match="empty"):
        ReplayBuffer(5).sample(1)
    with pytest.raises(ValueError, match="No batch_size"):
        filled().sample()
    with pytest.raises(PoolStateError, match="prioritized=True"):
        filled().update_priority([0], [1])


def test_a_capacity_beyond_memory_or_disk_is_refused_with_the_amounts(tmp_path):
    transitions = numbers(1).set("observation", torch.zeros(1, 2**24, dtype=torch.uint8))
    with pytest.raises(LimitError, match=r"needs 256.0 TiB of memory, but [\d.]+ .iB is available"):
        ReplayBuffer(2**24).extend(transitions)
    with pytest.raises(LimitError, match=r"needs 256.0 TiB of disk space in .*, but [\d.]+ .iB is available"):
        ReplayBuffer(2**24, path=tmp_path).extend(transitions)
    with pytest.raises(LimitError, match="TiB of memory"):
        ReplayBuffer(10**13)


def test_a_conflicting_batch_size_wins_and_warns_once_at_the_callers_line():
    first, second = filled(batch_size=4), filled(batch_size=4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [len(first.sample()), len(first.sample(4)), len(caught)] == [4, 4, 0]
        line = sys._getframe().f_lineno + 1
        assert len(first.sample(7)) == 7
        assert [len(first.sample(9)), len(first.sample_slices(2, 3)), len(caught)] == [9, 3, 1]
        pickle.loads(pickle.dumps(first)).sample(7)
        second.sample(7)
    assert len(caught) == 2
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)
    assert "batch_size=7" in str(caught[0].message)
    assert "batch_size=4" in str(caught[0].message)


def test_a_buffer_pickled_without_the_warning_flag_works():
    buffer = filled(batch_size=4)
    with pytest.warns(UserWarning):
        buffer.sample(7)
    del buffer._warned_of_batch_size
    old = pickle.loads(pickle.dumps(buffer))
    with pytest.warns(UserWarning, match="batch_size=7"):
        assert len(old.sample(7)) == 7


def test_a_pickled_copy_and_a_neighbour_leave_the_files_of_a_buffer_alone(tmp_path):
    buffer = filled(capacity=5, path=tmp_path)
    for other in (pickle.loads(pickle.dumps(buffer)), ReplayBuffer(5, path=tmp_path)):
        other.extend(batch(Envs().steps(5, env=1)))
    del other
    assert plain(buffer.sample(20)) == plain(filled(capacity=5).sample(20))


def test_sampling_leaves_the_global_generators_alone():
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1:3]
    filled(seed=None, prioritized=True).sample_slices(2, 4)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state()[1:3], numpy_state)


def test_one_thread_can_sample_while_another_writes():
    def steps(start):
        transitions = numbers(7, start)
        observation = transitions["step_count"].repeat(1, 5000)
        return transitions.set("observation", observation).set(("next", "observation"), observation + 1)

    buffer = ReplayBuffer(20, n_step=2, gamma=0.5)
    buffer.extend(steps(0))
    writer = threading.Thread(target=lambda: [buffer.extend(steps(7 * k)) for k in range(1, 300)])
    writer.start()
    while writer.is_alive():
        sample = buffer.sample(16)
        assert (sample["next", "observation"] == sample["step_count"] - sample["discount"].log2()).all()
    assert buffer.sample(1)["index"] >= 2080


@pytest.mark.parametrize(
    "device",
    [
        "meta",
        pytest.param(
            "cuda",
            marks=[
                pytest.mark.cuda,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
            ],
        ),
    ],
)
def test_samples_arrive_on_the_device(device):
    sample = filled(device=device).sample(3)
    assert {leaf.device.type for leaf in sample.values(True, True) if torch.is_tensor(leaf)} == {device}
    assert (
        sample["observation"].get("mission").tolist()
        == filled().sample(3)["observation"].get("mission").tolist()
    )


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_transitions_and_priorities_may_be_on_a_gpu():
    buffer = ReplayBuffer(10, device="cuda", prioritized=True, seed=0)
    buffer.extend(batch(Envs().steps(5)).to("cuda"))
    sample = buffer.sample(9)
    assert plain(sample.cpu()) == plain(filled(prioritized=True).sample(9))
    buffer.update_priority(sample["index"], sample["weight"])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.float16, torch.float64])
def test_rewards_of_any_dtype_give_their_discounted_sum(dtype):
    transitions, buffer = numbers(2), ReplayBuffer(2, n_step=2, gamma=0.5, seed=0)
    buffer.extend(transitions.set(("next", "reward"), torch.ones(2, 1, dtype=dtype)))
    assert by_index(buffer, ("next", "reward")) == [[1.5], [1]]


@pytest.mark.parametrize(
    ("flag", "rewards", "discount"),
    [
        (None, [[1.75], [1.75]], 0.125),
        ("terminated", [[1.75], [1.5]], 0.125),
        ("truncated", [[1.5], [1.5]], 0.25),
    ],
)
def test_an_agents_return_ends_where_the_agent_does(flag, rewards, discount):
    transitions, buffer = numbers(3), ReplayBuffer(3, n_step=3, gamma=0.5, seed=0)
    transitions["next", "team"] = TensorDict({"reward": torch.ones(3, 2, 1)}, [3, 2])
    if flag:
        transitions["next", "team", flag] = torch.arange(6).reshape(3, 2, 1) == 3
    buffer.extend(transitions)
    assert by_index(buffer, ("next", "team", "reward"))[0] == rewards
    assert by_index(buffer, "discount")[0] == [discount]


def test_inference_mode_may_come_and_go():
    def half(start):
        return numbers(2, start).set("value", torch.ones(2, dtype=torch.bfloat16))

    buffer = ReplayBuffer(4, prioritized=True)
    with torch.inference_mode():
        buffer.extend(half(0))
        inside = buffer.sample(2)
    buffer.extend(half(2))
    buffer.update_priority(inside["index"], inside["value"])
    weight = torch.ones((), requires_grad=True)
    (buffer.sample(3)["value"] * weight).sum().backward()
    assert (len(buffer), weight.grad) == (4, 3)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_write_waits_for_the_gpu_once_and_a_sample_never():
    buffer, transitions = ReplayBuffer(10, device="cuda"), numbers(5).to("cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            buffer.extend(transitions)
            after_write = len(caught)
            buffer.sample(4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert after_write == len(caught) <= 1
