"""A saved pool holds the attributes of adapters and transforms. Those of release ea3f080 still serve."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, TransformedEnv, transforms
from tests.envs.foreign import Corridor, Shifts
from tests.envs.samples import Echo, TwoGoals

KEPT = Path(__file__).with_name("release-ea3f080.pt")


def arrays():
    space = spaces.Dict(a=spaces.Box(-0.1, 0.1, (2,), np.float64), b=spaces.Discrete(3))
    chain = [transforms.DoubleToFloat(), transforms.RescaleAction(0, 1), transforms.ObservationNorm(1, 2)]
    return TransformedEnv(Echo(space), [*chain, transforms.CatTensors(), transforms.CatFrames(2)])


def rewards(env):
    chain = [transforms.RewardScaling(loc=1, scale=0.5), transforms.RewardClipping(-1, 10)]
    return TransformedEnv(env, [*chain, transforms.RewardSum(), transforms.StepCounter(4)])


def ones(td):
    return td.set(("agents", "action"), torch.ones(1, 3, dtype=torch.int64))


# Each factory and its policy. The file has the state after 3 steps, and `run` of the pool at that point.
CASES = {
    "arrays": (arrays, None),
    "vector": (lambda: rewards(TwoGoals()), None),
    "agents": (lambda: rewards(Shifts()), ones),
    "dm_env": (Corridor, None),
}


def run(pool, policy):
    after = pool.rollout(6, policy)["next"]
    return {key: value for key, value in after.items(True, True) if isinstance(value, torch.Tensor)}


@pytest.mark.filterwarnings("ignore:This state was saved with")
@pytest.mark.parametrize("name", CASES)
def test_a_released_state_goes_on_as_it_did(name):
    pytest.importorskip("numpy", "2", reason="NumPy 1 cannot unpickle the arrays and generators of NumPy 2")
    (make, policy), (state, expected) = CASES[name], torch.load(KEPT)[name]
    with AsyncEnvPool(make, 0) as pool:
        pool.load_state_dict(state)
        torch.testing.assert_close(run(pool, policy), expected, rtol=0, atol=0)
