"""Specs, spaces and transforms, through a real pool."""

import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings

from envpool_svc import AsyncEnvPool, SpecError, TransformedEnv
from envpool_svc.specs import Bounded, NonTensor, from_gymnasium
from envpool_svc.specs.internal import leaves
from envpool_svc.transforms import CatFrames, RewardSum, StepCounter
from tests.envs.samples import Counter, Echo, TwoGoals
from tests.specs.spaces import UNSIZED, Words, fixed, nested, unsized


def assert_actions_come_back(space, num_workers):
    with AsyncEnvPool(lambda: Echo(space), num_workers, num_envs=2, validate="full") as pool:
        assert pool.observation_spec == pool.action_spec == from_gymnasium(space)
        step, _ = pool.step_and_maybe_reset(pool.rand_action(pool.reset(seed=0)))
    for path, leaf in leaves(from_gymnasium(space)):
        for row in range(2):
            sent, seen = step[row][("action", *path)], step[row][("next", "observation", *path)]
            if not isinstance(leaf, NonTensor):
                sent, seen = sent.numpy(), seen.numpy()
            assert leaf.is_in(seen) and data_equivalence(sent, seen, exact=True)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(nested(fixed | unsized, min_size=1))
def test_random_nested_spaces_survive_the_pool(space):
    assert_actions_come_back(space, num_workers=0)


def test_every_kind_of_space_crosses_to_workers_and_back():
    kinds = {f"s{index}": make() for index, make in enumerate([*UNSIZED, Words])}
    assert_actions_come_back(spaces.Dict(kinds, pixels=spaces.Box(0, 9, (2,), np.uint16)), num_workers=2)


@pytest.mark.parametrize("id", ["minigrid:MiniGrid-Fetch-5x5-N2-v0", "minigrid:BabyAI-GoToLocal-v0"])
def test_minigrid_runs_as_it_is(id):
    with AsyncEnvPool(id, 2, validate="full") as pool:
        pool.reset(seed=0)
        batch = pool.rollout(5)
        assert batch[1, 4]["observation", "mission"]
        assert batch["observation", "image"].shape == (2, 5, 7, 7, 3)


def test_vector_rewards():
    with AsyncEnvPool(TwoGoals, 1) as pool:
        assert pool.rollout(2)["next", "reward"].tolist() == [[[1, -1], [2, -2]]]


def test_envs_keep_their_own_bounds():
    def make(env_index):
        return Echo(spaces.Box(10 * env_index, 10 * env_index + 1, (1,)))

    with AsyncEnvPool(make, 2, validate="full") as pool:
        actions = pool.rollout(20)["action"]
    assert actions.floor().flatten(1).tolist() == [[0] * 20, [10] * 20]


def test_full_validation_finds_a_value_out_of_bounds():
    class Narrow(Counter):
        observation_spec = Bounded(0, 2, 2)

    with AsyncEnvPool(Narrow, 1) as pool:
        assert pool.rollout(4)["next", "observation"].max() == 4
    with AsyncEnvPool(Narrow, 1, validate="full") as pool, pytest.raises(SpecError) as caught:
        pool.rollout(4)
    assert [(p.key, p.step, p.found) for p in caught.value.problems] == [("observation", 3, "3.0 at [0]")]


def test_stateful_transforms_equal_one_env_alone():
    shared = [CatFrames(3), StepCounter(4), RewardSum()]

    def make(env_index):
        return TransformedEnv(Counter(length=2 + env_index), shared)

    with AsyncEnvPool(make, 2, num_envs=4) as pool:
        assert "episode_reward" in str(pool.schema)
        after = pool.rollout(9)["next"]
    for index in range(4):
        env = make(index)
        env.reset()
        for row in after[index]:
            observation, _, terminated, truncated, info = env.step(0)
            assert row["observation"].tolist() == observation.tolist()
            assert {key: row["info", key].item() for key in info} == info
            assert (row["terminated"].item(), row["truncated"].item()) == (terminated, truncated)
            if terminated or truncated:
                env.reset()


def test_the_flattening_notice_appears_once_for_a_tree():
    code = """
import gymnasium
from envpool_svc import AsyncEnvPool
from envpool_svc import TransformedEnv as T
AsyncEnvPool(lambda: T(T(gymnasium.make("CartPole-v1"), []), []), 4).close()
T(T(gymnasium.make("CartPole-v1"), []), [])
"""
    done = subprocess.run(
        [sys.executable, "-Walways", "-c", code], capture_output=True, text=True, check=True
    )
    assert done.stderr.count("was flattened") == 1
