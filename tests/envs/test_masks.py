"""Random actions obey action masks."""

import collections

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, EnvBase
from envpool_svc.envs.internal import OneHot
from envpool_svc.specs import Binary, Categorical

PAIR = spaces.MultiDiscrete([2, 3])
# An action's spec, a mask, and the actions that it allows.
CASES = {
    "one choice": (spaces.Discrete(4, start=-1), [1, 0, 1, 1], ["-1", "1", "2"]),
    "nothing allowed": (spaces.Discrete(2), [0, 0], ["0", "1"]),
    "parts in a row": (PAIR, [0, 1, 1, 0, 1], ["[1, 0]", "[1, 2]"]),
    "parts in a tuple": (PAIR, ([0, 1], [1, 0, 1]), ["[1, 0]", "[1, 2]"]),
    "a row for each part": (Categorical(3, shape=2), [[0, 1, 0], [1, 0, 1]], ["[1, 0]", "[1, 2]"]),
    "one row for a chunk": (Categorical(3, shape=2), [0, 0, 1], ["[2, 2]"]),
    "a tuple": (spaces.Tuple([spaces.Discrete(2)] * 2), ([0, 1], [1, 0]), ["[1, 0]"]),
    "one-hot": (OneHot([3], (3,), np.int64), [1, 0, 1], ["[1, 0, 0]", "[0, 0, 1]"]),
}


class Masked(EnvBase):
    def __init__(self, action, mask):
        self.mask, self.action_spec, self.seen = mask, action, collections.Counter()
        parts = [Binary(len(part)) for part in mask] if isinstance(mask, tuple) else None
        self.observation_spec = {"action_mask": tuple(parts) if parts else Binary(np.shape(mask))}

    def reset(self, *, seed=None, options=None):
        return {"action_mask": self.mask}, {}

    def step(self, action):
        self.seen[str(np.asarray(action).tolist())] += 1
        return {"action_mask": self.mask}, 0.0, False, False, {}


@pytest.mark.parametrize(("action", "mask", "allowed"), CASES.values(), ids=CASES)
def test_random_actions_are_uniform_over_those_allowed(action, mask, allowed):
    with AsyncEnvPool(lambda: Masked(action, mask), 0, num_envs=6) as pool:
        pool.reset(seed=0)
        pool.rollout(100)
        seen = sum(pool.get_attr("seen"), collections.Counter())
    assert sorted(seen) == sorted(allowed)
    assert all(abs(count - 600 / len(allowed)) < 45 for count in seen.values())


@pytest.mark.parametrize("batched", [False, True])
def test_a_mask_in_a_declared_info_key_is_that_of_each_step(batched):
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    make = (lambda num_envs: gymnasium.make_vec(taxi, num_envs)) if batched else taxi
    with AsyncEnvPool(make, 0, num_envs=3, batched=batched, info_keys={"action_mask": Binary(6)}) as pool:
        td = pool.reset(seed=0)
        assert td["info", "action_mask"].gather(-1, pool.rand_action(td)["action"][:, None]).all()
        first = pool.rollout(60)
        pool.rand_action(pool.reset(seed=0))
        assert (pool.rollout(60) == first).all()
    assert first["info", "action_mask"].gather(-1, first["action"][..., None]).all()
    assert len(first["info", "action_mask"].flatten(0, 1).unique(dim=0)) > 3


def test_random_actions_in_workers_obey_masks_too():
    with AsyncEnvPool(lambda: Masked(spaces.Discrete(4), [0, 1, 0, 1]), 1, num_envs=2) as pool:
        pool.reset(seed=0)
        assert pool.rollout(30, in_workers=True)["action"].unique().tolist() == [1, 3]
