import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import assume, given, settings

from envpool_svc import AsyncEnvPool, SpecError, TransformedEnv, check_env_specs
from envpool_svc.envs.internal import describe
from envpool_svc.specs import Bounded, Composite, NonTensor, Unbounded, from_gymnasium
from envpool_svc.specs.internal import leaves
from envpool_svc.transforms import (
    ActionChunks,
    CatFrames,
    CatTensors,
    Compose,
    DoubleToFloat,
    ObservationNorm,
    RescaleAction,
    RewardClipping,
    RewardScaling,
    RewardSum,
    StepCounter,
    Transform,
)
from tests.envs.samples import Counter, Echo, TwoGoals
from tests.specs.spaces import fixed, nested, unsized


def run(env, steps=3, action=0):
    return [env.reset(seed=0), *(env.step(action) for _ in range(steps))]


def test_step_counter_truncates_and_starts_again():
    env = TransformedEnv(Counter(), StepCounter(3))
    for _ in range(2):
        results = run(env)
        assert [result[-1]["step_count"] for result in results] == [0, 1, 2, 3]
        assert [result[2:4] for result in results[1:]] == [(False, False)] * 2 + [(False, True)]


def test_rewards_pass_through_in_order():
    chain = [RewardSum(info_key="raw"), RewardScaling(loc=1, scale=-2), RewardClipping(-4, 4), RewardSum()]
    env = TransformedEnv(Counter(), chain)
    for _ in range(2):
        results = run(env)
        assert [result[1] for result in results[1:]] == [-1, -3, -4]
        assert results[-1][-1] == {"raw": 6, "episode_reward": -8}
    assert env.reward_spec == Bounded(-4, 4, 1)
    assert list(describe(wrappers.TimeLimit(env, 9)).info) == ["raw", "episode_reward"]


def test_vector_rewards():
    env = TransformedEnv(TwoGoals(), [RewardScaling(scale=[1, 10]), RewardSum()])
    assert run(env)[-1][-1]["episode_reward"].tolist() == [6, -60]
    assert env.reward_spec == Bounded([-100, -1000], [100, 1000])
    assert check_env_specs(env, steps=20).notes == []


@pytest.mark.parametrize("scale", [0, 3, 7, -9, 1 / 3])
def test_a_reward_at_its_bound_stays_in_bounds(scale):
    env = Counter()
    env.reward_spec = Bounded(0.1, 0.7, 1)
    env.step = lambda action: (env.observe(), [0.1, 0.7][action], True, False, {})
    assert check_env_specs(TransformedEnv(env, RewardScaling(loc=-2.1, scale=scale)), steps=20).problems == []


@pytest.mark.parametrize(("padding", "first"), [("same", [1, 1, 1]), ("zeros", [0, 0, 1])])
def test_cat_frames_pads_each_episode_and_copies_frames(padding, first):
    class Reuses(Counter):
        observation_spec, buffer = Bounded(1, 9, 1), np.zeros(1, "float32")

        def observe(self):
            self.buffer[:] = self.t + 1
            return self.buffer

    env = TransformedEnv(Reuses(), CatFrames(3, padding=padding))
    for _ in range(2):
        seen = [result[0].tolist() for result in run(env)]
        assert seen == [first, [*first[1:], 2], [1, 2, 3], [2, 3, 4]]
    assert env.observation_spec == Bounded(first[0], 9, 3)


def test_cat_tensors():
    space = spaces.Dict(a=spaces.Box(0, 1, (2, 1)), b=spaces.Dict(c=spaces.Discrete(9)), say=spaces.Text(3))
    action = {"a": np.float32([[0.5], [1]]), "b": {"c": 7}, "say": "hi"}
    env = TransformedEnv(Echo(space), CatTensors([("b", "c"), "a"]))
    assert env.observation_spec == Composite(say=NonTensor(space["say"]), vector=Bounded(0, [8, 1, 1]))
    assert data_equivalence(env.step(action)[0], {"say": "hi", "vector": np.float32([7, 0.5, 1])})
    pair = TransformedEnv(Echo(spaces.Tuple([space["a"]] * 2)), CatTensors(dim=1))
    assert pair.step((action["a"], action["a"] / 2))[0].tolist() == [[0.5, 0.25], [1, 0.5]]


def test_observation_norm():
    env = TransformedEnv(Counter(), ObservationNorm([1, 2], [2, -4]))
    assert run(env)[-1][0].tolist() == [1, -0.25]
    assert env.observation_spec == Bounded([-0.5, -24.5], [49.5, 0.5])


def test_double_to_float_keeps_actions_in_the_envs_bounds():
    env = TransformedEnv(Echo(spaces.Box(-0.1, 0.1, (2,), np.float64)), DoubleToFloat())
    assert env.observation_spec == env.action_spec == Bounded(-0.1, 0.1, 2)
    action = np.float32([-0.1, 0.1])
    np.testing.assert_array_equal(env.step(action)[0], action, strict=True)


def test_rescale_action():
    env = TransformedEnv(Echo(spaces.Box(np.float32([0, 2, 0]), np.float32([10, 4, 0.7]))), RescaleAction())
    assert env.action_spec == Bounded(-1, 1, 3)
    np.testing.assert_array_equal(env.step([0, -1, 1])[0], np.float32([5, 2, 0.7]), strict=True)
    assert env.transform.inverse_action([3, 0, -1]).tolist() == [20, 3, 0]


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(nested(fixed | unsized))
def test_transformed_data_fits_transformed_specs(space):
    boxes = [leaf for _, leaf in leaves(from_gymnasium(space)) if isinstance(leaf, Bounded | Unbounded)]
    # Floats near the end of their dtype overflow when they are scaled or narrowed.
    huge = [b for b in boxes if isinstance(b, Bounded) and b.dtype.kind == "f" and "e+3" in b._bounds_text()]
    assume(boxes and not huge)
    for transform in (
        DoubleToFloat(),
        CatFrames(2, padding="zeros"),
        CatTensors(),
        ObservationNorm(0.3, -0.7),
    ):
        env = TransformedEnv(Echo(space), transform)
        assert check_env_specs(env, steps=3).problems == []
        assert env.observation_space.contains(env.step(env.action_spec.rand(rng=np.random.default_rng(0)))[0])


@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (CatFrames(2, in_keys=["sped"]), "Did you mean 'speed'"),
        (CatFrames(2, in_keys="say"), "needs numbers at 'observation/say'"),
        (CatFrames(2, dim=3), "a dimension 3"),
        (CatTensors(out_key="say"), "taken"),
        (ObservationNorm([1, 2, 3]), "`loc` that broadcasts"),
        (RescaleAction(), "finite bounds at 'action/speed'"),
        (RewardScaling(scale=[1, 2]), "the reward has"),
        ([RewardSum(), RewardSum()], "info_key"),
    ],
)
def test_a_transform_that_cannot_apply_is_refused_at_once(transform, words):
    with pytest.raises(SpecError, match=words):
        TransformedEnv(Echo(spaces.Dict(speed=spaces.Box(0, np.inf, (2,)), say=spaces.Text(3))), transform)


def test_a_custom_transform_leaves_the_inner_specs_alone():
    class Drop(Transform):
        def transform_observation_spec(self, spec):
            del spec["b"]
            return spec

        def transform_observation(self, observation):
            return {"a": observation["a"]}

    inner = TransformedEnv(Echo(spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2))), [])
    env = TransformedEnv(inner, Drop(), auto_unwrap=False)
    assert (list(env.observation_spec), list(inner.observation_spec)) == (["a"], ["a", "b"])
    assert env.check_env_specs(steps=3).problems == []


def test_one_transform_given_to_two_envs_keeps_their_state_apart():
    shared = Compose(StepCounter(), RewardSum())
    first, second = TransformedEnv(Counter(), shared), TransformedEnv(Counter(), shared)
    run(first, 3), run(second, 1)
    assert first.step(0)[-1] == {"step_count": 4, "episode_reward": 10}


def test_gymnasium_wrappers_compose_on_both_sides():
    inner = wrappers.ReshapeObservation(gymnasium.make("CartPole-v1"), (2, 2))
    env = wrappers.FlattenObservation(TransformedEnv(inner, [CatFrames(3), StepCounter(5)]))
    assert describe(env).observation.shape == (12,)
    assert check_env_specs(env, steps=20).episodes == 4
    env.set_wrapper_attr("gravity", 1.0)
    assert env.unwrapped.gravity == env.get_wrapper_attr("gravity") == 1.0


def test_flattened_and_nested_envs_give_the_same_data():
    def make(auto_unwrap):
        inner = TransformedEnv(
            gymnasium.make("Pendulum-v1"), [RescaleAction(0, 1), CatFrames(2), RewardSum()]
        )
        outer = [RescaleAction(-5, 5), ObservationNorm(1, 2), RewardScaling(scale=2), StepCounter(2)]
        return inner, TransformedEnv(inner, outer, auto_unwrap=auto_unwrap)

    (inner, flat), (kept, deep) = make(True), make(False)
    assert flat.base_env is inner.base_env and len(flat.transform) == 7
    assert deep.base_env is kept
    assert describe(flat) == describe(deep)
    assert data_equivalence(run(flat, action=[2.0]), run(deep, action=[2.0]), exact=True)


def test_the_flattening_notice_appears_once_and_only_when_unset():
    code = """
import sys, gymnasium
from envpool_svc import TransformedEnv as T
inner = T(gymnasium.make("CartPole-v1"), [])
T(inner, [], auto_unwrap=True), T(inner, [], auto_unwrap=False)
T(inner, [])
T(inner, [])
"""
    done = subprocess.run(
        [sys.executable, "-Walways", "-c", code], capture_output=True, text=True, check=True
    )
    (line,) = [line for line in done.stderr.splitlines() if "flattened" in line]
    assert line.startswith("<string>:6: UserWarning") and "auto_unwrap=False" in line
    assert "version" not in line and "deprecat" not in line


def test_a_flattened_transform_is_copied_for_another_env():
    first = TransformedEnv(TransformedEnv(Counter(), StepCounter()), RewardSum(), auto_unwrap=True)
    second = TransformedEnv(Counter(), first.transform)
    first.reset(), second.reset(), first.step(0)
    assert second.step(0)[4] == {"step_count": 1, "episode_reward": 1.0}


@pytest.mark.parametrize("in_key", [("arm", "angle"), ["arm", "angle"], "arm/angle"])
@pytest.mark.parametrize("out_key", [("arm", "all"), 3])
def test_each_form_of_key(in_key, out_key):
    space = spaces.Dict(arm=spaces.Dict(angle=spaces.Box(0, 1, (2, 2)), grip=spaces.Discrete(2)))
    env = TransformedEnv(Echo(space), CatTensors([in_key], out_key))
    assert env.observation_spec[out_key].shape == (4,)
    assert check_env_specs(env, steps=2).steps == 2


@pytest.mark.parametrize("kind", [StepCounter, RewardSum])
def test_a_nested_info_key_is_refused(kind):
    with pytest.raises(TypeError, match="`info_key` must be a string"):
        TransformedEnv(Counter(), kind(info_key=("episode", "total")))


def test_stock_transforms_show_their_settings_and_have_no_public_state():
    chain = [CatFrames(2), ObservationNorm([1, 2, 3, 4]), CatTensors(), DoubleToFloat(), RescaleAction()]
    chain += [StepCounter(5), RewardSum(), RewardScaling(scale=2), RewardClipping()]
    env = TransformedEnv(Echo(spaces.Box(0, 1, (2,))), chain)
    assert [name for each in (env.transform, *chain) for name in vars(each) if name[0] != "_"] == []
    assert repr(chain[1]) == "ObservationNorm(loc=[1.0, 2.0, 3.0, 4.0], scale=1.0, in_keys=None)"
    assert "DoubleToFloat(), RescaleAction(low=-1.0, high=1.0, in_keys=None), StepCounter(max_steps=5" in str(
        env
    )


def test_chunks_stop_at_an_episodes_end_and_transforms_see_their_own_side():
    def make():
        outer = [StepCounter(info_key="chunks"), CatFrames(2)]
        return TransformedEnv(Counter(length=7), [StepCounter(), ActionChunks(3), *outer])

    assert make().check_env_specs(steps=9).notes == []
    with AsyncEnvPool(make, 0, validate="full") as pool:
        batch = pool.rollout(4)[0]
    after = batch["next"]
    assert batch["action"].shape == (4, 3)
    assert after["reward"][:, 0].tolist() == [6, 15, 7, 6]
    assert after["observation"][:, ::2].tolist() == [[0, 3], [3, 6], [6, 7], [0, 3]]
    assert after["terminated"][:, 0].tolist() == [0, 0, 1, 0]
    counts = [after["info", key].tolist() for key in ("chunk_steps", "step_count", "chunks")]
    assert counts == [[3, 3, 1, 3], [3, 6, 7, 3], [1, 2, 3, 1]]


@settings(max_examples=15)
@given(nested(fixed | unsized, min_size=1))
def test_chunks_of_any_space_reach_the_env_one_by_one(space):
    with AsyncEnvPool(lambda: TransformedEnv(Echo(space), ActionChunks(2)), 0, validate="full") as pool:
        assert pool.rollout(2)["next", "info", "chunk_steps"].tolist() == [[2, 2]]


def test_chunks_sum_vector_rewards_and_refuse_a_single_action():
    env = TransformedEnv(TwoGoals(), ActionChunks(2))
    env.reset()
    assert env.step([0, 1])[1].tolist() == [3, -3]
    with pytest.raises(SpecError, match=r"int64 \[2\]"):
        env.step(0)
