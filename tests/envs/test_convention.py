"""The old Gym API is named where it is the cause, and nowhere else."""

import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from envpool_svc import AsyncEnvPool, EnvPoolError, TransformedEnv
from envpool_svc.envs.checking import inspect_env
from envpool_svc.envs.internal import old_api_hint
from tests.envs.samples import Counter

pytestmark = pytest.mark.filterwarnings("ignore")

WRAPPERS = {
    "bare": lambda env: env,
    "limited": lambda env: wrappers.TimeLimit(wrappers.RecordEpisodeStatistics(env), 9),
    "as made": lambda env: wrappers.TimeLimit(wrappers.OrderEnforcing(wrappers.PassiveEnvChecker(env)), 9),
    "transformed": lambda env: TransformedEnv(env, []),
}
under_wrappers = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


class FourValues(Counter):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class NoSeed(Counter):
    def reset(self):
        return self.observe(), {}


class NoInfo(Counter):
    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32)


class OwnUnpacking(Counter):
    def step(self, action):
        _a, _b, _c, _d, _e = range(4)


class OwnCall(Counter):
    def reset(self, *, seed=None, options=None):
        def reset():
            pass

        reset(seed=seed)


class Quoting(Counter):
    def step(self, action):
        raise ValueError("not enough values to unpack (expected 5, got 4)")


class AsyncReset(Counter):
    async def reset(self, *, seed=None, options=None):
        return self.observe(), {}


class AsyncStep(Counter):
    async def step(self, action):
        return self.observe(), 0.0, False, False, {}


@under_wrappers
@pytest.mark.parametrize("env", [FourValues, NoSeed, NoInfo])
def test_the_old_api_is_named(env, wrap):
    assert "old Gym API" in str(inspect_env(wrap(env()), steps=5))


@under_wrappers
@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (OwnUnpacking, "range(4)"),
        (OwnCall, "reset(seed=seed)"),
        (Quoting, "raise ValueError"),
        (AsyncReset, "async def reset"),
        (AsyncStep, "async def step"),
    ],
)
def test_another_fault_gets_its_own_cause(env, cause, wrap):
    text = str(inspect_env(wrap(env()), steps=5))
    assert cause in text and "old Gym API" not in text


@under_wrappers
@pytest.mark.parametrize(
    ("env", "cause"),
    [
        *((old, "old Gym API") for old in (FourValues, NoSeed, NoInfo)),
        (OwnUnpacking, "range(4)"),
        (OwnCall, "reset(seed=seed)"),
        (AsyncReset, "async def reset"),
        (AsyncStep, "async def step"),
    ],
)
def test_a_pool_names_the_same_cause(env, cause, wrap):
    with AsyncEnvPool(lambda: wrap(env()), 0) as pool, pytest.raises(EnvPoolError) as caught:
        pool.step(pool.rand_action(pool.reset(seed=0)))
    assert cause in str(caught.value)
    assert ("old Gym API" in str(caught.value)) == (cause == "old Gym API")


def test_a_pool_and_the_checker_accept_a_list_from_reset():
    class Listed(Counter):
        def reset(self, **options):
            return list(super().reset(**options))

    assert inspect_env(Listed(), steps=6).problems == []
    with AsyncEnvPool(Listed, 0) as pool:
        assert pool.rollout(6)["observation"][0, :, 0].tolist() == [0, 1, 2, 3, 4, 0]


def test_a_wrapper_in_the_old_api_is_named():
    class Dated(gymnasium.Wrapper):
        def step(self, action):
            observation, reward, done, info = self.env.step(action)
            return observation, reward, done, info

    assert "The wrapper Dated looks like the old Gym API" in str(inspect_env(Dated(Counter())))


def test_a_warning_that_is_an_error_is_judged_by_the_result():
    with warnings.catch_warnings(), pytest.raises(Warning) as caught:
        warnings.simplefilter("error")
        wrappers.PassiveEnvChecker(NoInfo()).reset()
    assert "old Gym API" in old_api_hint(caught.value)


def test_an_info_of_none_is_not_called_old():
    class NoneInfo(Counter):
        def reset(self, *, seed=None, options=None):
            return self.observe(), None

    assert "old Gym" not in str(inspect_env(wrappers.PassiveEnvChecker(NoneInfo()), steps=3))


def test_an_error_that_was_never_raised_has_no_hint():
    assert old_api_hint(TypeError("reset() got an unexpected keyword argument 'seed'")) == ""


def test_an_env_in_the_style_of_gem_takes_options_as_keywords():
    class Question:
        def reset(self, seed=None, idx=None):
            return f"question {idx}", {}

        def step(self, action):
            return "", 1.0, True, True, {}

    class Wrapped:
        def __init__(self):
            self.env = Question()
            self.step = self.env.step

        def reset(self, seed=None, **kwargs):
            return self.env.reset(seed=seed, **kwargs)

    with AsyncEnvPool([Question, Wrapped], 0) as pool:
        assert pool.reset(seed=0, options={"idx": 1})["observation"] == ["question 1"] * 2
        with pytest.raises(EnvPoolError, match="unexpected keyword argument 'level'") as caught:
            pool.reset(options={"level": 1})
    assert "old Gym" not in str(caught.value)


def test_a_gymnasium_env_that_lacks_only_options_is_not_called_old():
    class NoOptions(Counter):
        def reset(self, seed=None):
            return self.observe(), {}

    text = str(inspect_env(NoOptions(), steps=5))
    assert "options=None" in text and "old Gym" not in text
