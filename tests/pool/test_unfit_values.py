"""Rewards and infos that would be stored as other values than the env gave."""

import re
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, SpecError
from envpool_svc.specs import Unbounded


class Gives(gymnasium.Env):
    """Its steps give one reward, and these infos in turn."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, reward=0.0, infos=({},)):
        self.reward, self.infos, self.count = reward, infos, -1
        if np.ndim(reward):
            self.reward_spec = Unbounded(np.shape(reward), np.float64)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.count += 1
        return 0, self.reward, False, False, self.infos[self.count % len(self.infos)]


def rollout(batched, steps=2, info_keys=(), **given):
    make = partial(Gives, **given)
    factory = (lambda num_envs: gymnasium.vector.SyncVectorEnv([make] * num_envs)) if batched else make
    with AsyncEnvPool(factory, 0, num_envs=2, batched=batched, info_keys=info_keys) as pool:
        return pool.rollout(steps)["next"]


either = pytest.mark.parametrize("batched", [False, True])


@pytest.mark.parametrize(
    ("batched", "reward"),
    [(True, -1e39), *((False, r) for r in (1e300, np.float64(-1e39), np.array([np.nan, 1e39]), [1.0, 1e39]))],
)
def test_a_reward_that_float32_cannot_hold_is_refused(batched, reward):
    with pytest.raises(SpecError, match="(?s)'next/reward'.*too large for float32"):
        rollout(batched, reward=reward)


@either
@pytest.mark.parametrize("reward", [float(np.finfo(np.float32).max), -np.inf])
def test_the_greatest_float32_and_an_envs_own_infinity_are_rewards(batched, reward):
    assert (rollout(batched, reward=reward)["reward"] == reward).all()


@either
@pytest.mark.parametrize(
    ("declared", "info", "meant"),
    [
        ("success", {"is_success": True}, "is_success"),
        ("is_success", {"isSuccess": True}, "isSuccess"),
        ("lifes", {"lives": 3}, "lives"),
        ("reward_ctrl", {"rewards_ctrl": 1.0}, "rewards_ctrl"),
        ("episode.r", {"episode": {"r": 1.0, "l": 2}}, "episode/r"),
        ("stats/socre", {"stats": {"score": 1.0}}, "stats/score"),
    ],
)
def test_an_info_key_that_is_a_near_miss_is_refused(batched, declared, info, meant):
    with pytest.raises(SpecError, match=re.escape(f"Write {meant!r} in info_keys")):
        rollout(batched, info_keys=[declared], infos=[{"other": 0}, info])


@either
@pytest.mark.parametrize(
    ("declared", "other"),
    [
        (["x_position"], "y_position"),
        (["reward_1"], "reward_2"),
        (["success"], "grasp_success"),
        (["valid_move"], "invalid_move"),
        (["cost"], "lost"),
        (["success", "is_success"], "is_success"),
    ],
)
def test_an_info_key_may_come_later_than_another_with_a_similar_name(batched, declared, other):
    info = rollout(batched, info_keys=declared, infos=[{other: 1.0}, {declared[0]: 2.0}])["info"]
    assert info[declared[0]].tolist() == [[0, 2]] * 2


def test_an_info_key_that_has_been_present_is_no_near_miss():
    info = rollout(False, info_keys=["success"], infos=[{"success": 1}, {"is_success": 1}])["info"]
    assert info["_success"].tolist() == [[True, False]] * 2


@either
@pytest.mark.parametrize("value", [np.ones(3), "text"])
def test_a_bare_info_key_that_is_no_number_asks_for_a_spec(batched, value):
    with pytest.raises(SpecError, match=re.escape("info_keys={'mask': Unbounded(shape, dtype)}")):
        rollout(batched, info_keys=["mask"], infos=[{"mask": value}])


@either
@pytest.mark.parametrize("kind", [int, np.int64])
def test_an_integer_that_float64_rounds_is_advised_an_integer_spec(batched, kind):
    infos = [{"seed": kind(2**62 + 1)}]
    with pytest.warns(UserWarning, match=r'rounded\. Declare an integer dtype\. .*info_keys=.*"int64"'):
        rollout(batched, info_keys=["seed"], infos=infos)
    exact = rollout(batched, info_keys={"seed": Unbounded((), "int64")}, infos=infos)
    assert exact["info", "seed"].tolist() == [[2**62 + 1] * 2] * 2
