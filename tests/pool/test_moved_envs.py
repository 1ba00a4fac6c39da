"""Remote calls that move an env in mid-episode, and what a restart says of remote calls."""

import copy
import cProfile
import pstats
import signal
import sys

import gymnasium
import pytest

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError
from tests.toy_envs import CountingEnv


class Levels(CountingEnv):
    def set_level(self, level, fails=False):
        self.reset()
        if fails:
            raise ValueError("no such level")

    level = property(lambda self: 0, set_level)

    def look_ahead(self):
        return copy.deepcopy(self).step(0)[1]

    def step(self, action):
        if action == 2:
            raise RuntimeError("worn out")
        return super().step(action)


def make():
    return gymnasium.Wrapper(Levels(9))


def fail_after_moving(pool):
    with pytest.raises(EnvError, match="no such level"):
        pool.call("set_level", 1, fails=True, env_indices=1)


@pytest.mark.parametrize(("num_workers", "concurrent"), [(0, False), (1, True)])
def test_an_env_that_a_call_has_moved_needs_a_reset_and_its_neighbour_goes_on(num_workers, concurrent):
    with AsyncEnvPool(make, num_workers, num_envs=2, concurrent=concurrent) as pool:
        for move in [
            lambda pool: pool.map(lambda env: env.reset(), env_indices=1),
            lambda pool: pool.map(lambda env: env.unwrapped.step(0), env_indices=1),
            lambda pool: pool.call("set_level", 1, env_indices=1),
            lambda pool: pool.set_attr("level", 1, env_indices=1),
            fail_after_moving,
        ]:
            pool.reset()
            pool.step([0, 0])
            pool.call("look_ahead")
            pool.step([0, 0])
            move(pool)
            with pytest.raises(PoolStateError, match="env 1: a remote call"):
                pool.step([0, 0])
            assert pool.rollout(1, lambda td: [0, 0])["next", "observation"][:, 0, 0].tolist() == [3, 1]


def test_a_call_that_moves_one_env_of_a_batch_outdates_the_batch():
    def batch(num_envs):
        return gymnasium.vector.SyncVectorEnv([make] * num_envs)

    with AsyncEnvPool(batch, 0, num_envs=2, batched=True) as pool:
        pool.reset()
        pool.map(lambda env: env.unwrapped.envs[1].reset())
        with pytest.raises(PoolStateError, match="a remote call") as raised:
            pool.observe()
    assert raised.value.env_indices == [0, 1]


def test_a_lease_is_told_that_the_pool_has_moved_its_env():
    with AsyncEnvPool(make, 1) as pool, pool.lease() as env:
        env.reset()
        env.step(0)
        pool.call("set_level", 1)
        with pytest.raises(PoolStateError, match="a remote call"):
            env.step(0)
        env.reset()
        assert env.step(0)[0][0] == 1


def test_the_callers_profiler_goes_on_after_a_call():
    def afterwards():
        pass

    with AsyncEnvPool(make, 0) as pool, cProfile.Profile() as profile:
        pool.map(lambda env: None)
        afterwards()
    assert "afterwards" in pstats.Stats(profile).get_stats_profile().func_profiles
    assert sys.getprofile() is None


def test_a_restart_names_the_calls_that_it_has_not_repeated(caplog):
    with AsyncEnvPool(make, 1, num_envs=2, max_restarts=1) as pool:
        pool.call("set_level", 5)
        pool.reset()
        pool.call("look_ahead", env_indices=0)
        pool.get_attr("level")
        pool.step_and_maybe_reset([0, 2])
    assert "not repeated for the new envs: call('set_level')." in caplog.text


def test_a_signal_handler_cannot_step_the_envs_while_they_are_saved():
    class Signalling(CountingEnv):
        def state_dict(self):
            signal.raise_signal(signal.SIGUSR1)
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    def handler(*_):
        with pytest.raises(PoolStateError) as raised:
            pool.step([0])
        refusals.append(str(raised.value))

    refusals, before = [], signal.signal(signal.SIGUSR1, handler)
    try:
        with AsyncEnvPool(Signalling, 0) as pool:
            pool.reset()
            pool.state_dict()
            assert pool.get_attr("count") == [0]
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert "cannot step, reset or load the envs during state_dict()" in refusals[-1]
