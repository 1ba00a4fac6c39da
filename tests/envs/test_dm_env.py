import random
from types import SimpleNamespace

import numpy as np
import pytest

from envpool_svc import AsyncEnvPool, EnvError, TransformedEnv, check_env_specs
from envpool_svc.cli._main import main
from envpool_svc.transforms import DoubleToFloat
from tests.envs.foreign import Corridor


def test_the_discount_tells_termination_from_truncation():
    with AsyncEnvPool(Corridor, 0, num_envs=2, info_keys=["discount"]) as pool:
        after = pool.rollout(3, lambda td: ([0, 1], [[0.5], [-1]]))["next"]
    assert after["observation", "count"].tolist() == [[1, 2, 1]] * 2
    assert after["observation", "word"][0] == ["at 1", "at 2", "at 1"]
    assert after["reward"][:, 0, 0].tolist() == [0.5, -1]
    assert after["truncated"][..., 0].nonzero().tolist() == [[0, 1]]
    assert after["terminated"][..., 0].nonzero().tolist() == [[1, 1]]
    assert after["info", "discount"].tolist() == [[1, 1, 1], [1, 0, 1]]


def test_a_seed_reaches_the_tasks_generator_and_options_are_refused():
    with AsyncEnvPool(Corridor, 0, num_envs=2) as pool:
        first, second = (pool.reset(seed=[4, 4])["observation", "noise"].tolist() for _ in range(2))
        assert first == second == [first[0]] * 2
        with pytest.raises(EnvError, match="takes no options"):
            pool.reset(options={"level": 1})


@pytest.mark.parametrize("make", [np.random.RandomState, np.random.default_rng, random.Random])
def test_a_seed_reaches_every_generator_that_the_env_holds(make):
    class Noisy(Corridor):
        def __init__(self):
            self._rng, self._simulator = make(), SimpleNamespace(parts=[make()])

        def observe(self):
            noise = [self._rng.random(), self._simulator.parts[0].random()]
            return {"count": np.int32(0), "noise": noise, "word": ""}

    with AsyncEnvPool(Noisy, 0, num_envs=3) as pool:
        first, same, other = pool.reset(seed=[4, 4, 5])["observation", "noise"].tolist()
    assert first == same and len({*first, *other}) == 4


def test_a_seed_method_is_called():
    class Seeded(Corridor):
        def seed(self, seed):
            self.seeded = seed

    with AsyncEnvPool(Seeded, 0) as pool:
        pool.reset(seed=7)
        assert pool.get_attr("seeded") == [7]


def test_the_checker_and_transforms_take_it():
    assert not check_env_specs(Corridor(), steps=20).notes
    env = TransformedEnv(Corridor(), DoubleToFloat())
    assert env.observation_spec["noise"].dtype == "float32"
    assert env.check_env_specs(steps=20).episodes == 10


@pytest.mark.parametrize(("factory", "key"), [("Corridor", "observation/word"), ("Shifts", "agents/acts")])
def test_the_command_takes_foreign_envs(factory, key, capfd):
    assert main(["schema", f"tests.envs.foreign:{factory}"]) == 0
    assert key in capfd.readouterr().out
    assert main(["check", f"tests.envs.foreign:{factory}", "--steps", "20"]) == 0
