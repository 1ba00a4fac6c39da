"""`validate="full"` checks whole columns, and must still judge each env by itself."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, SpecError
from envpool_svc.specs import Bounded
from tests.pool.scripted_envs import GloballyRandom, Scripted, floats


def scripted_pool(kwargs, num_workers=0, **options):
    return AsyncEnvPool(
        Scripted, num_workers, num_envs=len(kwargs), env_kwargs=kwargs, validate="full", **options
    )


def step(pool, envs):
    return pool.step_and_maybe_reset({"action": torch.zeros(len(envs), dtype=torch.int64), "env_index": envs})


def found(caught):
    return [(p.key, p.expected, p.found, p.phase, p.step) for p in caught.value.problems]


OPEN = {"space": spaces.Box(-np.inf, np.inf, (2,), np.float32)}
NESTED = {"space": spaces.Dict(pixels=spaces.Box(0, 9, (2,), np.uint8), choice=spaces.Discrete(3))}
PAID = {"reward_spec": Bounded(0, 1, (1,))}
BAD = [
    ({}, floats(0, 2), 0.0, ("observation", "a value in [-1.0, 1.0]", "2.0 at [1]")),
    ({}, [-3.0, 0.0], 0.0, ("observation", "a value in [-1.0, 1.0]", "-3.0 at [0]")),
    ({}, floats(np.nan, 0), np.nan, ("observation", "a finite value", "NaN at [0]")),
    (OPEN, floats(0, -np.inf), 0.0, ("observation", "a finite value", "-inf at [1]")),
    ({}, None, float("nan"), ("next/reward", "a finite value", "NaN")),
    ({}, None, float("inf"), ("next/reward", "a finite value", "inf")),
    (PAID, None, 2, ("next/reward", "a value in [0.0, 1.0]", "2.0")),
    (NESTED, {"pixels": [0, 10], "choice": 0}, 0.0, ("observation/pixels", "a value in 0..9", "10 at [1]")),
    (NESTED, {"pixels": [0, 0], "choice": 3}, 0.0, ("observation/choice", "a value in 0..2", "3")),
]


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize(("shared", "observation", "reward", "problem"), BAD)
def test_a_bad_value_fails_only_its_env(shared, observation, reward, problem, ends):
    kwargs = [shared, shared | {"script": {2: (observation, reward, ends)}}, shared]
    with scripted_pool(kwargs) as pool:
        pool.reset()
        step(pool, torch.arange(3))
        with pytest.raises(SpecError) as caught:
            step(pool, torch.arange(3))
        assert list(caught.value.env_indices) == [1]
        assert found(caught) == [(*problem, "step", 2)]
        _, others = pool.recv(2)
        assert others["step_count"][:, 0].tolist() == [2, 2]
        # The bad value still lies in its row, between these two.
        assert step(pool, torch.tensor([0, 2]))[1]["step_count"][:, 0].tolist() == [3, 3]
        assert [env.steps for env in pool.stats().envs] == [3, 1, 3]


@pytest.mark.parametrize("envs", [[0, 1, 2, 3, 4, 5], [5, 1, 4]])
def test_each_env_has_its_own_bounds(envs):
    script = {1: (floats(0, 3), 0.0, False)}
    highs = [3, 2, 9, 9, 3, 1]
    kwargs = [{"script": script, "space": spaces.Box(0, high, (2,), np.float32)} for high in highs]
    with scripted_pool(kwargs, 2 if len(envs) == 3 else 0) as pool:
        pool.reset()
        with pytest.raises(SpecError) as caught:
            step(pool, torch.tensor(envs))
    assert list(caught.value.env_indices) == [1, 5]
    assert [problem.expected for problem in caught.value.problems] == [
        "a value in [0.0, 2.0]",
        "a value in [0.0, 1.0]",
    ]


def test_a_reward_is_judged_as_it_is_rounded():
    with scripted_pool([PAID | {"script": {1: (None, 1 + 1e-12, False)}}]) as pool:
        pool.reset()
        assert step(pool, torch.arange(1))[0]["next", "reward"].item() == 1


def test_a_rollout_in_workers_is_checked():
    with scripted_pool([{}, {"script": {3: (floats(5, 0), 0.0, False)}}], 1) as pool:
        with pytest.raises(SpecError) as caught:
            pool.rollout(4, in_workers=True)
        assert found(caught) == [("observation", "a value in [-1.0, 1.0]", "5.0 at [0]", "step", 3)]


def test_the_checks_change_no_result():
    batches = []
    for validate in ("shape", "full"):
        with AsyncEnvPool(GloballyRandom, 1, num_envs=4, validate=validate) as pool:
            pool.reset(seed=0)
            batches.append(pool.rollout(20))
    assert batches[0]["next", "done"].any()
    assert (batches[0] == batches[1]).all()
