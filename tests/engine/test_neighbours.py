"""What one env can do to the others in its worker."""

import gc
import os
from functools import partial

import gymnasium
import pytest

from envpool_svc import AsyncEnvPool, EnvError, WorkerDiedError
from tests.engine.faulty import Exclusive, Faulty, SharesEngine
from tests.toy_envs import CountingEnv


class Duck:
    observation_space, action_space = CountingEnv.observation_space, CountingEnv.action_space
    reset = step = None


def marks(pool, steps):
    return pool.rollout(steps)["next", "restarted"][..., 0].int().tolist()


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("form", ["itself", "wrapped", "adapted"])
def test_one_object_cannot_serve_two_envs(form, num_workers):
    env = CountingEnv()
    if form == "adapted":
        env = type("Quacking", (Duck,), {"reset": lambda self: None, "step": lambda self, action: None})()
    make = (lambda: gymnasium.Wrapper(env)) if form == "wrapped" else lambda: env
    with pytest.raises(EnvError, match="same object, a (CountingEnv|Quacking)") as caught:
        AsyncEnvPool(make, num_workers, num_envs=4)
    assert caught.value.env_indices == ([1, 3] if num_workers else [1, 2, 3])
    assert "one instance" not in str(caught.value)


def test_a_captured_env_serves_a_worker_of_its_own_and_is_fresh_after_a_restart(tmp_path):
    env = Faulty("exception", "step", tmp_path / "once", env_index=1)
    with AsyncEnvPool(lambda: env, 1, max_restarts=1) as pool:
        assert marks(pool, 4) == [[0, 1, 0, 0]]
        assert len(pool.get_attr("resets")[0]) == 2  # The old object's first reset is not among them.


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_env_that_two_envs_hold_is_named(num_workers):
    inner = CountingEnv()

    def make():
        env = CountingEnv()
        env.simulator = inner
        return env

    with pytest.warns(UserWarning, match="CountingEnv.simulator is the same object"):
        AsyncEnvPool(make, num_workers, num_envs=2).close()


@pytest.mark.parametrize("setting", ["the variable SIM_PORT", "the working directory", None])
def test_a_process_wide_setting_that_differs_between_envs_is_named(setting, tmp_path, recwarn):
    def make(env_index):
        os.environ["SIM_MODE"] = "fast"
        os.environ["SIM_PATH"] = os.environ.get("SIM_PATH", "") + ":/opt/sim"
        if setting == "the working directory":
            os.makedirs(tmp_path / str(env_index))
            os.chdir(tmp_path / str(env_index))
        elif setting:
            os.environ["SIM_PORT"] = str(5000 + env_index)
        return CountingEnv()

    AsyncEnvPool(make, 1, num_envs=3).close()
    assert [f"own value of {setting}" in str(each.message) for each in recwarn] == [True] * bool(setting)


@pytest.mark.parametrize("place", ["factory", "reset"])
@pytest.mark.parametrize(("fault", "kind"), [("exception", EnvError), ("os._exit", WorkerDiedError)])
def test_a_second_instance_that_fails_suggests_a_worker_for_each(fault, kind, place):
    make = partial(Exclusive, fault, place)
    with pytest.raises(kind, match="first env of this worker succeeded.*num_workers=num_envs"):
        with AsyncEnvPool(make, 1, num_envs=2) as pool:
            pool.reset()
    with AsyncEnvPool(make, 2) as pool:
        pool.reset()


def test_a_factory_that_always_fails_gets_no_such_hint():
    with pytest.raises(EnvError) as caught:
        AsyncEnvPool(lambda: 1 / 0, 1, num_envs=2)
    assert "num_workers=num_envs" not in str(caught.value)


def test_a_close_that_fails_after_a_neighbours_says_so(caplog):
    AsyncEnvPool(partial(Faulty, "exception", "close"), 1, num_envs=2).close()
    assert "closed first" in caplog.text


@pytest.mark.parametrize(
    ("harm", "place", "restarts", "expected"),
    [
        ("exception", "step", 1, [[0, 0, 1, 0, 0, 0, 0, 0], [0, 1, 1, 0, 0, 0, 0, 0]]),
        ("os._exit", "step", 1, [[0, 0, 1, 0, 0, 0, 0, 0], [0, 1, 1, 0, 0, 0, 0, 0]]),
        ("exception", "reset", 1, [[0, 0, 0, 0, 1, 0, 0, 0], [0, 1, 0, 0, 1, 0, 0, 0]]),
        ("the first fault", "step", 2, [[0, 0, 1, 1, 0, 0, 0, 0], [0, 1, 0, 1, 0, 0, 0, 0]]),
    ],
)
def test_the_pool_recovers_from_a_close_that_shuts_down_its_neighbours(
    harm, place, restarts, expected, tmp_path, caplog
):
    make = partial(SharesEngine, harm, place, tmp_path / "once")
    with AsyncEnvPool(make, 1, num_envs=2, max_restarts=restarts) as pool:
        assert marks(pool, 8) == expected
        assert marks(pool, 12) == [[0] * 12] * 2
        assert pool.stats().restarts == restarts
    assert "Worker 0 is replaced" in caplog.text


@pytest.mark.parametrize("fault", ["exception", "os._exit"])
def test_a_rebuild_that_fails_beside_a_neighbour_gets_a_new_process(fault, tmp_path):
    built = []

    def make(env_index):
        if env_index in built:
            Faulty(fault, "factory", env_index=1)
        built.append(env_index)
        return Faulty("exception", "step", tmp_path / "once", env_index)

    with AsyncEnvPool(make, 1, num_envs=2, max_restarts=1) as pool:
        # Env 0 had finished its second step, so its third is the lost one.
        assert marks(pool, 5) == [[0, 0, 1, 0, 0], [0, 1, 0, 0, 0]]


def test_neighbours_with_the_same_bug_are_rebuilt_alone():
    class Flawed(CountingEnv):
        def step(self, action):
            if action == 1:
                raise RuntimeError
            return super().step(action)

    with AsyncEnvPool(Flawed, 1, num_envs=3, max_restarts=2) as pool:
        pids, _ = pool.worker_pids, pool.reset()
        for actions in ([1, 0, 0], [0, 1, 0], [0, 0, 0]):
            assert pool.step_and_maybe_reset(actions)[0]["next", "restarted"][:, 0].tolist() == actions
        assert pool.worker_pids == pids


def test_a_failed_env_is_finalized_before_its_successor_is_built(tmp_path):
    alive = []

    class Licensed(Faulty):
        def __init__(self):
            if alive:
                raise RuntimeError("the one licence is taken")
            super().__init__("exception", "step", tmp_path / "once", env_index=1)
            alive.append(1)
            self.cycle = self

        def __del__(self):
            alive.clear()

    with AsyncEnvPool(Licensed, 1, max_restarts=1) as pool:
        pids = pool.worker_pids
        assert marks(pool, 3) == [[0, 1, 0]] and pool.worker_pids == pids


def test_building_an_env_leaves_its_attributes_as_python_keeps_them():
    # Reading `__dict__` moves them into a dict, which makes each lookup slower.
    def referents(env):
        return [len(gc.get_referents(layer)) for layer in (env, env.env, env.unwrapped)]

    with AsyncEnvPool(lambda: gymnasium.make("CartPole-v1"), 0, num_envs=2) as pool:
        pool.set_attr("gravity", 1.0)
        assert pool.map(referents) == [referents(gymnasium.make("CartPole-v1"))] * 2
