import io
import itertools
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from envpool_svc import AsyncEnvPool, SpecError
from envpool_svc.pool.tensors import _tensordicts
from tests.toy_envs import CountingEnv, Echo, Hooked

DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905


def same(left, right):
    """Whether two batches have the same keys, dtypes and values."""
    keys = set(left.keys(True, True))
    return keys == set(right.keys(True, True)) and all(
        left[key].dtype == right[key].dtype and torch.equal(left[key], right[key]) for key in keys
    )


@pytest.mark.parametrize(
    ("env_id", "limit"), [("CartPole-v1", 20), ("HalfCheetah-v5", 25), ("ale_py:ALE/Pong-v5", 25)]
)
def test_data_equals_sync_vector_env_bit_for_bit(env_id, limit):
    make = partial(gymnasium.make, env_id, max_episode_steps=limit)
    oracle = gymnasium.vector.SyncVectorEnv([make] * 3, autoreset_mode="SameStep")
    oracle.action_space.seed(0)
    with AsyncEnvPool(make, 2, num_envs=3) as pool:
        td = pool.reset(seed=7)
        observation, _ = oracle.reset(seed=7)
        ends = 0
        for _ in range(60):
            action = oracle.action_space.sample()
            td["action"] = torch.from_numpy(action)
            transition, td = pool.step_and_maybe_reset(td)
            assert transition["observation"].numpy().tobytes() == observation.tobytes()
            observation, reward, terminated, truncated, info = oracle.step(action)
            last = observation.copy()
            for env in np.flatnonzero(terminated | truncated):
                last[env] = info["final_obs"][env]
                ends += 1
            assert td["observation"].numpy().tobytes() == observation.tobytes()
            assert transition["next", "observation"].numpy().tobytes() == last.tobytes()
            assert transition["next", "reward"].numpy().tobytes() == reward.astype(np.float32).tobytes()
            assert transition["next", "terminated"][:, 0].tolist() == terminated.tolist()
            assert transition["next", "truncated"][:, 0].tolist() == truncated.tolist()
    oracle.close()
    assert ends >= 6


def test_the_layout_of_a_batch():
    with AsyncEnvPool(CountingEnv, 2) as pool:
        transition, td = pool.step_and_maybe_reset(pool.rand_action(pool.reset()))
    found = {key: (list(value.shape), value.dtype) for key, value in transition.items(True, True)}
    flag = ([2, 1], torch.bool)
    inputs = {
        "observation": ([2, 3], torch.float32),
        "env_index": ([2], torch.int64),
        "step_count": ([2, 1], torch.int64),
        "is_init": flag,
    }
    assert found == inputs | {
        "action": ([2], torch.int64),
        ("next", "observation"): ([2, 3], torch.float32),
        ("next", "reward"): ([2, 1], torch.float32),
        ("next", "terminated"): flag,
        ("next", "truncated"): flag,
        ("next", "done"): flag,
    }
    assert set(td.keys()) == set(inputs)


@pytest.mark.parametrize("truncates", [False, True])
def test_last_observation_survives_autoreset_and_no_action_is_thrown_away(truncates):
    actions = itertools.cycle([0, 1, 2])
    with AsyncEnvPool(lambda: CountingEnv(episode_length=3, truncates=truncates), 2) as pool:
        batch = pool.rollout(4, lambda td: [next(actions)] * 2)[0]
    ends = [False, False, True, False]
    assert batch["observation"][:, 0].tolist() == [0, 1, 2, 0]
    assert batch["next", "observation"][:, 0].tolist() == [1, 2, 3, 1]
    assert batch["next", "observation"][:, 2].tolist() == [0, 1, 2, 0]
    assert batch["step_count"][:, 0].tolist() == [0, 1, 2, 0]
    assert batch["is_init"][:, 0].tolist() == [True, False, False, True]
    assert batch["next", "done"][:, 0].tolist() == ends
    assert batch["next", "truncated" if truncates else "terminated"][:, 0].tolist() == ends
    assert not batch["next", "terminated" if truncates else "truncated"].any()


def test_an_env_that_reuses_one_array_keeps_its_last_observation():
    buffer = np.zeros(3, np.float32)

    def reuse(env, result):
        buffer[:] = result[0]
        return buffer, *result[1:]

    with AsyncEnvPool(lambda: Hooked(reuse, reuse, episode_length=2), 1, num_envs=2) as pool:
        assert pool.rollout(3)["next", "observation"][..., 0].tolist() == [[1, 2, 1]] * 2


def test_every_way_to_step_gives_the_same_data_for_every_split():
    def collect(num_workers, way):
        with AsyncEnvPool("CartPole-v1", num_workers, num_envs=8) as pool:
            td = pool.reset(seed=3)
            if way == "rollout":
                return pool.rollout(40)
            transitions = []
            for _ in range(40):
                pool.rand_action(td)
                if way == "send":
                    pool.send(td[4:])
                    pool.send(td[:4])
                    transition, td = pool.recv(8)
                else:
                    transition, td = pool.step_and_maybe_reset(td if way == "usual" else td["action"])
                transitions.append(transition)
            return torch.stack(transitions, 1)

    first = collect(0, "usual")
    assert first["next", "done"].any()
    for num_workers, way in [(0, "bare"), (1, "rollout"), (3, "send"), (3, "bare"), (8, "usual")]:
        assert same(collect(num_workers, way), first), (num_workers, way)


NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (128, 128, 3), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(4, start=-1), spaces.MultiBinary(3)]),
)


@pytest.mark.parametrize("space", [NESTED, spaces.Box(-1, 1, (2,)), NESTED["image"]])
def test_results_are_the_callers_to_keep(space):
    with AsyncEnvPool(lambda: Echo(space), 2) as pool:
        td = pool.rand_action(pool.reset(seed=0))
        before = td.clone()
        transition, following = pool.step_and_maybe_reset(td)
        assert same(td, before)
        kept = transition.clone(), following.clone()
        views = [leaf[1:] for leaf in pool.observe().values(True, True)]
        copies = [view.clone() for view in views]
        for _ in range(10):
            pool.step_and_maybe_reset(pool.rand_action(pool.observe()))
    assert same(transition, kept[0]) and same(following, kept[1])
    assert all(map(torch.equal, views, copies))
    leaves = [leaf.numpy() for batch in (td, transition, following) for leaf in batch.values(True, True)]
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(leaves, 2))
    file = io.BytesIO()
    torch.save(transition, file)
    file.seek(0)
    assert same(torch.load(file, weights_only=False), transition)


def test_every_shared_dtype_goes_both_ways():
    space = spaces.Dict({name: spaces.Box(0, 1 if name == "bool" else 99, (2,), name) for name in DTYPES})
    with AsyncEnvPool(lambda: Echo(space), 2, num_envs=3) as pool:
        inputs = pool.rand_action(pool.reset(seed=0))
        pool.send(torch.stack([inputs[2], inputs[0]]))  # torch 2.5 cannot index uint16 with a list.
        for batch in (pool.recv(2)[0], pool.rollout(3), pool.rollout(3, min_get=1)):
            assert same(batch["next", "observation"], batch["action"])
            assert {name: str(leaf.dtype) for name, leaf in batch["action"].items()} == {
                name: f"torch.{name}" for name in DTYPES
            }


def test_an_env_may_keep_and_change_its_action():
    class Greedy(Echo):
        def step(self, action):
            self.kept = [*getattr(self, "kept", []), action]
            action += 100
            return super().step(action)

    with AsyncEnvPool(lambda: Greedy(spaces.Box(-1, 1, (1,))), 1, num_envs=2) as pool:
        pool.reset()
        actions = np.array([[1], [2]], np.float32)
        transition, _ = pool.step_and_maybe_reset(actions)
        pool.step_and_maybe_reset(actions + 2)
        assert actions.tolist() == transition["action"].tolist() == [[1], [2]]
        assert np.array(pool.get_attr("kept")).tolist() == [[[101], [103]], [[102], [104]]]


BAD_RESULTS = {
    "shape": (lambda r: (np.zeros(1, np.float32), *r[1:]), "observation", "float32 [1]"),
    "none": (lambda r: (None, *r[1:]), "observation", "None"),
    "reward": (lambda r: (r[0], "1", *r[2:]), "next/reward", "str '1'"),
    "flag": (lambda r: (*r[:2], None, *r[3:]), "next/terminated", "None"),
    "old API": (lambda r: (*r[:3], r[4]), "result", "a tuple of 4"),
    "info": (lambda r: (*r[:4], None), "result", "five values whose info is None"),
}


@pytest.mark.parametrize("kind", BAD_RESULTS)
def test_a_bad_value_late_in_a_run_is_named(kind):
    spoil, key, found = BAD_RESULTS[kind]

    def on_step(env, result):
        return spoil(result) if (env.index, env.count) == (1, 500) else None

    with AsyncEnvPool(partial(Hooked, on_step), 1, num_envs=3) as pool, pytest.raises(SpecError) as caught:
        pool.rollout(600)
    (problem,) = caught.value.problems
    assert (problem.key, problem.found, problem.step, caught.value.env_indices) == (key, found, 500, [1])
    assert f"env 1 returned a bad value for {key!r} on step 500" in str(caught.value)
    assert ("old Gym API" in str(caught.value)) == (kind == "old API")


def test_a_reset_in_the_old_api_is_named():
    with AsyncEnvPool(lambda: Hooked(on_reset=lambda env, result: result[0]), 1) as pool:
        with pytest.raises(SpecError, match="old Gym API.*observation, info"):
            pool.reset()


@pytest.mark.parametrize(
    ("value", "key"),
    [
        ({"a": [1.5], "b": 0}, "observation/a"),
        ({"a": [1]}, "observation/b"),
        ({"a": [1], "b": 0, "c": 0}, "observation/c"),
    ],
)
def test_nested_writes_are_checked_for_keys_and_kind(value, key):
    space = spaces.Dict(a=spaces.Box(0, 9, (1,), np.uint8), b=spaces.Discrete(2))
    with AsyncEnvPool(lambda: Echo(space, first=value), 1) as pool, pytest.raises(SpecError) as caught:
        pool.reset()
    assert [problem.key for problem in caught.value.problems] == [key]


def test_float64_for_float32_is_accepted_with_one_warning():
    def widen(env, result):
        return result[0].astype(np.float64), *result[1:]

    with AsyncEnvPool(lambda: Hooked(widen), 3) as pool, pytest.warns(UserWarning) as shown:
        assert pool.rollout(3)["next", "observation"][0, :, 0].tolist() == [1, 2, 3]
    assert len(shown) == 1
    assert "float64 for 'observation', which is declared float32" in str(shown[0].message)


def test_envs_that_differ_in_shape_or_keys_are_refused():
    def make(env_index):
        return Echo(
            spaces.Dict(
                a=spaces.Box(0, 1, (3 if env_index == 2 else 2,)),
                **{"b" if env_index else "c": spaces.Discrete(2)},
            )
        )

    with pytest.raises(SpecError, match="env 2 and env 0 differ in 'observation/a'") as caught:
        AsyncEnvPool(make, 2, num_envs=3)
    assert "envs 1-2 and env 0 differ in 'observation/b'" in str(caught.value)


def test_declared_infos_are_aligned_and_never_stale():
    def on_step(env, result):
        info = {"undeclared": [1, [2]], "nothing": None, "ragged": list(range(env.count))}
        if env.index == 1:
            info["only_one"] = env.count
        if env.count == 2:
            info["last"] = {"pose": [1.0, 2.0]}
        return *result[:4], info

    info_keys = {
        "only_one": spaces.Discrete(9),
        "nothing": spaces.Box(0, 1, ()),
        "last": spaces.Dict(pose=spaces.Box(0, 9, (2,))),
        "ragged": spaces.Sequence(spaces.Discrete(9)),
    }
    with AsyncEnvPool(partial(Hooked, on_step, episode_length=2), 2, num_envs=3, info_keys=info_keys) as pool:
        batch = pool.rollout(3)
        assert pool.infos(0) == [{"undeclared": [1, [2]], "nothing": None, "ragged": [0]}]
        assert pool.infos([2], final=True)[0]["last"] == {"pose": [1.0, 2.0]}
        assert pool.schema.to_dict()["undeclared_info_keys"] == ["undeclared"]
        assert "Info keys seen but not declared: undeclared." in str(pool.schema)
    after, before = batch["next", "info"], batch["info"]
    assert after["only_one"].tolist() == [[0, 0, 0], [1, 2, 1], [0, 0, 0]]
    assert after["_only_one"].tolist() == [[False] * 3, [True] * 3, [False] * 3]
    assert before["_only_one"][1].tolist() == [False, True, False]
    assert after["last", "pose"][0].tolist() == [[0, 0], [1, 2], [0, 0]]
    assert not after["_nothing"].any() and not before["_last"].any()
    assert after["ragged"][0] == [[0], [0, 1], [0]]
    assert before["ragged"][0] == [None, [0], None]


def test_a_named_info_key_is_a_float64_scalar():
    with AsyncEnvPool(
        lambda: Hooked(lambda env, r: (*r[:4], {"lives": 2**40 + 1})), 1, info_keys=["lives"]
    ) as pool:
        assert pool.rollout(1)["next", "info", "lives"].tolist() == [[2**40 + 1]]


def test_the_schema_lists_every_key_of_a_batch():
    space = spaces.Dict(image=spaces.Box(0, 255, (4, 4), np.uint8), text=spaces.Text(5))
    with AsyncEnvPool(lambda: Echo(space), 1, num_envs=2, info_keys=["x"], max_restarts=1) as pool:
        batch, dump = pool.rollout(1)[:, 0], pool.schema.to_dict()
    assert set(dump["keys"]) == {"/".join(_tensordicts.path(key)) for key in _tensordicts.flatten(batch)}
    assert dump["keys"]["action/image"] == {
        "direction": "in",
        "shape": [4, 4],
        "dtype": "uint8",
        "bounds": "0..255",
        "bytes": 16,
        "transport": "shared memory",
    }
    assert dump["keys"]["next/observation/text"]["transport"] == "side channel"


@pytest.mark.parametrize("is_direct", [True, False])
def test_a_compiled_tensordict_is_the_public_one(is_direct, monkeypatch):
    assert _tensordicts.IS_DIRECT, "this tensordict has other private attributes, so every step is slower"
    monkeypatch.setattr(_tensordicts, "IS_DIRECT", is_direct)
    size, device, leaf, keys = torch.Size([2]), torch.device("cpu"), torch.zeros(2), ("a", ("b", "c"))
    made = _tensordicts.builder.__wrapped__(keys)([leaf, leaf], size, device)
    public = TensorDict({"a": leaf, "b": {"c": leaf}}, size, device=device)
    assert repr(made) == repr(public) and same(made, public) and made.names == public.names
    for wanted, expected in (keys, (dict.fromkeys(keys, leaf), size, device)), (keys[:1], None):
        _tensordicts.add_reader(lines := [], wanted)
        assert _tensordicts.compiled("batch", [*lines, "return leaves, size, device"])(public) == expected


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["step", "send", "recv", "reset", "call"]),
            st.permutations(range(5)),
            st.integers(1, 5),
        ),
        max_size=25,
    )
)
def test_any_mix_of_calls_matches_a_plain_model(shared_pool, calls):
    pool = shared_pool
    pool.reset()
    counts, flying = [0] * 5, {}

    def check(transition, following):
        for row, env in enumerate(transition["env_index"].tolist()):
            action = flying.pop(env)
            assert transition["observation"][row, :2].tolist() == [counts[env], env]
            assert transition["action"][row] == action
            assert transition["next", "observation"][row].tolist() == [counts[env] + 1, env, action]
            counts[env] = (counts[env] + 1) % 3
            assert following["observation"][row, :2].tolist() == [counts[env], env]

    for turn, (call, order, size) in enumerate(calls):
        envs = [
            env
            for env in (sorted(order) if size == 5 else order[:size])
            if call == "reset" or env not in flying
        ]
        if call == "recv" and flying:
            check(*pool.recv(min(size, len(flying)), max_get=size))
        elif call == "reset":
            assert pool.reset(env_indices=envs)["env_index"].tolist() == envs
            for env in envs:
                counts[env] = 0
                flying.pop(env, None)
        elif call == "call":
            assert pool.get_attr("index", order[:size]) == order[:size]
        elif call != "recv" and envs:
            td = pool.observe(envs)
            td["action"] = torch.tensor([(turn + env) % 3 for env in envs])
            flying.update(zip(envs, td["action"].tolist(), strict=True))
            pool.send(td) if call == "send" else check(*pool.step_and_maybe_reset(td))


@pytest.fixture(scope="module")
def shared_pool():
    with AsyncEnvPool(partial(CountingEnv, 3), 2, num_envs=5) as pool:
        yield pool
