import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, EnvBase, LimitError, SpecError
from envpool_svc.specs import Bounded, Categorical, Composite, NonTensor, Unbounded, from_gymnasium


def test_spaces_and_specs_follow_each_other():
    env = EnvBase()
    assert env.action_spec is env.action_space is None
    env.action_space = spaces.Discrete(2)
    assert env.action_spec == Categorical(2)
    env.action_spec = {"a": Categorical(3)}
    assert env.action_space is env.action_space
    env.action_spec["b"] = Categorical(4)
    assert env.action_space == spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(4))


class Bare(EnvBase):
    def __init__(self, observe):
        self.observe = observe

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(0), {}

    def step(self, action):
        self.t += 1
        info = {"t": self.t, "trail": [0] * self.t, "word": "x"}
        return self.observe(self.t), [1.0, 2.0], self.t == 4, False, info


def test_auto_specs_infers_nested_values_and_strings():
    env = Bare(
        lambda t: {"arm": {"angle": np.zeros(3, "float32")}, "say": "go" * t, "pair": (t / 2 or 0, True)}
    )
    assert env.auto_specs_(lambda observation: observation["arm"]["angle"][:2]) is env
    assert env.observation_spec == Composite(
        arm={"angle": Unbounded(3)}, say=NonTensor(), pair=(Unbounded((), "float64"), Unbounded((), bool))
    )
    assert (env.action_spec, env.reward_spec) == (Unbounded(2), Unbounded(2))
    assert env.info_spec == Composite(t=Unbounded((), int))
    assert env.check_env_specs(steps=10).problems == []


def test_auto_specs_keeps_what_is_declared():
    env = Bare(lambda t: np.zeros(t + 1))
    env.observation_space, env.action_spec, env.info_spec = spaces.Text(3), Bounded(0, 1), {"x": Unbounded()}
    env.auto_specs_()
    assert (env.observation_space, env.action_spec) == (spaces.Text(3), Bounded(0, 1))
    assert list(env.info_spec) == ["x"]


@pytest.mark.parametrize(
    ("observe", "problem"),
    [
        (lambda t: {"a": {"b": np.zeros(1 + t // 2)}}, ("observation/a/b", "float64 [1]", "float64 [2]", 2)),
        (lambda t: {"a": 1} if t else {}, ("observation/a", "no such key", "int64 []", 1)),
        (lambda t: t or "start", ("observation", "an object", "int64 []", 1)),
    ],
)
def test_auto_specs_refuses_what_varies_and_sets_nothing(observe, problem):
    env = Bare(observe)
    with pytest.raises(SpecError, match=problem[0]) as caught:
        env.auto_specs_(lambda _: 0)
    assert [(p.key, p.expected, p.found, p.step) for p in caught.value.problems] == [problem]
    assert env.observation_spec is env.action_spec is None


def test_auto_specs_needs_a_policy_or_an_action_spec():
    with pytest.raises(SpecError, match="needs a policy"):
        Bare(float).auto_specs_()


def test_an_instance_overrides_its_class_in_the_other_form():
    class Sized(EnvBase):
        observation_space = spaces.Discrete(2)
        action_spec = Categorical(2)

    env = Sized()
    env.observation_spec, env.action_space = Categorical(3), spaces.Discrete(4)
    assert (env.observation_space, env.action_spec) == (spaces.Discrete(3), Categorical(4))
    assert Sized().observation_spec == Sized().action_spec == Categorical(2)


def test_a_declaration_that_is_no_spec_is_refused_on_the_class_too():
    class Named(EnvBase):
        info_spec = ["lives"]

    with pytest.raises(SpecError, match="'info' cannot be used.*'lives'"):
        Named().check_env_specs()


def test_public_classes_keep_the_modules_that_pickles_name():
    homes = {
        "specs._arrays": "Binary Bounded Categorical MultiCategorical Unbounded",
        "specs._composite": "Composite",
        "specs._non_tensor": "NonTensor",
        "specs._any_space": "AnyObject",
        "envs._base": "EnvBase",
        "envs._transformed": "TransformedEnv",
        "envs._transform": "Compose Transform",
        "envs._array_transforms": "CatFrames CatTensors DoubleToFloat ObservationNorm RescaleAction",
        "envs._episode_transforms": "RewardClipping RewardScaling RewardSum StepCounter",
    }
    for home, names in homes.items():
        for name in names.split():
            assert pickle.loads(f"cenvpool_svc.{home}\n{name}\n.".encode()).__name__ == name


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: gymnasium.wrappers.TimeLimit(env, 5)])
def test_a_huge_spec_is_refused_before_a_box_is_built(wrap):
    class Huge(EnvBase):
        observation_spec, action_spec = Unbounded((10**12,)), Categorical(2)

    with pytest.raises(LimitError, match="bytes in the segment"):
        AsyncEnvPool(lambda: wrap(Huge()), 0)


def nested(container, leaf):
    for _ in range(2000):
        leaf = container(leaf)
    return leaf


def edited_in_place():
    root = inner = Composite()
    for _ in range(2000):
        inner["a"] = inner = Composite()
    return root


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(lambda part: {"a": part}, Unbounded()),
        lambda: nested(lambda part: Composite(a=part), Unbounded()),
        lambda: from_gymnasium(nested(lambda part: spaces.Dict(a=part), spaces.Discrete(2))),
        lambda: nested(lambda part: spaces.Tuple([part, part]), spaces.Discrete(2)),
        lambda: Composite({("a",) * 2000: Unbounded()}),
        edited_in_place,
    ],
)
def test_deep_nesting_is_refused_before_anything_recurses(make):
    with pytest.raises(LimitError, match="levels of nesting"):
        EnvBase().observation_spec = make()
