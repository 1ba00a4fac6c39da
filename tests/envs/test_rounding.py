"""An integer that a float dtype cannot hold is never rounded in silence."""

import numpy as np
import pytest
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, TransformedEnv
from envpool_svc.specs import Unbounded
from envpool_svc.specs.internal import conform
from envpool_svc.transforms import CatFrames, CatTensors
from tests.envs.samples import Counter

ODD = 2**24 + 1


def observing(name, value, space):
    env = Counter()
    env.observation_spec, env.observe = {name: space}, lambda: {name: value}
    return env


@pytest.mark.parametrize(
    ("value", "dtype", "is_rounded"),
    [
        (np.array([0, ODD]), "float32", True),
        (np.array([-ODD], "int32"), "float32", True),
        (np.array([2**64 - 1], "uint64"), "float32", True),
        (np.array([2**53 + 1]), "float64", True),
        (np.array([2049], "int16"), "float16", True),
        (np.array(ODD), "float32", True),
        (np.int64(ODD), "float32", True),
        (np.array([ODD]), "float64", False),
        (np.array([2**24, 2**40, -5]), "float32", False),
        (np.zeros(0, "int64"), "float32", False),
        ([1e30, 0.1, 3], "float32", False),
        (True, "float32", False),
    ],
)
def test_conform_says_whether_an_integer_was_rounded(value, dtype, is_rounded):
    assert conform(Unbounded(np.shape(value), dtype), value)[1] is is_rounded


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("array", np.array([ODD])),
        ("scalar", np.int64(ODD)),
        ("int", ODD),
        ("list", [ODD]),
        ("mixed", [0.5, ODD]),
    ],
)
def test_a_pool_warns_once(name, value):
    with pytest.warns(UserWarning, match="float32.*rounded") as caught:
        with AsyncEnvPool(lambda: observing(name, value, Unbounded(np.shape(value))), 0, num_envs=2) as pool:
            pool.rollout(3)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "transform", "leaf"),
    [
        ("framed", CatFrames(2), Unbounded(1)),
        ("joined", CatTensors(), Unbounded(1, "int64")),
    ],
)
def test_a_transform_warns_once(name, transform, leaf):
    inner = observing(name, {"id": [ODD], "x": [0.5]}, {"id": leaf, "x": spaces.Box(0, 1)})
    env = TransformedEnv(inner, transform)
    with pytest.warns(UserWarning, match=f"observation/{name}/id.*rounded") as caught:
        env.reset()
        env.step(0)
    assert len(caught) == 1
