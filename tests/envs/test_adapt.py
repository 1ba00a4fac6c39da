import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from envpool_svc import EnvBase, SpecError
from envpool_svc.envs.internal import adapt, describe
from envpool_svc.specs import Bounded, Categorical, Composite, NonTensor, Unbounded
from tests.envs.samples import Counter, TwoGoals


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: None, "`return` missing"),
        (lambda: Counter, r"Counter\(\)"),
        (lambda: "CartPole-v1", "gymnasium.make"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), "already vectorised"),
        (lambda: 3, "`reset` and `step`"),
    ],
)
def test_what_is_not_an_env_is_refused(make, words):
    with pytest.raises(TypeError, match=words):
        adapt(make())


def test_a_duck_typed_env_gets_gymnasiums_methods():
    class Duck:
        observation_spec, action_space, gravity = {"x": Unbounded()}, spaces.Discrete(2), 9

        def reset(self, seed=None):
            return {"x": seed}, {}

        def step(self, action):
            return {"x": self.gravity}, 0, False, False, {}

    env = adapt(Duck())
    assert (describe(env).observation, describe(env).action) == (Composite(x=Unbounded()), Categorical(2))
    assert env.reset(seed=4, options=None) == ({"x": 4}, {})
    env.set_wrapper_attr("gravity", 2)
    assert env.get_wrapper_attr("gravity") == env.step(0)[0]["x"] == 2
    env.close()


def test_a_missing_space_is_a_non_tensor_that_cannot_be_sampled():
    described = describe(EnvBase())
    assert described.observation == described.action == NonTensor()
    with pytest.raises(SpecError, match="no `action_space`.*pass a policy"):
        described.action.rand()


def test_specs_are_found_through_wrappers_and_a_changed_space_wins():
    env = TwoGoals()
    env.action_spec = Categorical(3, shape=2)
    env.info_spec["lives"] = Unbounded((), int)
    described = describe(wrappers.FrameStackObservation(wrappers.TimeLimit(env, 5), 3))
    assert described.observation == Bounded(0, 100, (3, 2))
    assert described.action == Categorical(3, shape=2)
    assert described.info == Composite(lives=Unbounded((), int))
    assert described.reward == Unbounded(2)
    assert describe(wrappers.TimeLimit(env, 5)).reward == Bounded(-100, 100, 2)


def test_a_reward_is_a_number_or_a_vector():
    env = Counter()
    env.reward_spec = Bounded(0, 1, (), np.float64)
    assert describe(env).reward == Bounded(0, 1, 1)
    env.reward_spec = Unbounded((2, 2))
    with pytest.raises(SpecError, match="number or a vector"):
        describe(env)


def test_nothing_here_imports_torch():
    code = (
        "import sys, envpool_svc.envs.internal; assert not [m for m in sys.modules if 'envs.checking' in m];"
        "from envpool_svc import EnvBase, TransformedEnv, check_env_specs, transforms;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
