from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecMonitor, VecNormalize

from envpool_svc import AsyncEnvPool, EnvError, SpecError
from envpool_svc.sb3 import PoolVecEnv
from envpool_svc.specs import Unbounded
from tests.interop.samples import Fragile, Sampler, assert_same, seeded
from tests.toy_envs import CountingEnv, Hooked


def face(make_env, num_envs=3, workers=0, **options):
    return closing(AsyncEnvPool(make_env, workers, num_envs=num_envs, **options).as_sb3())


def run(envs, steps):
    envs.seed(5)
    envs.action_space.seed(0)
    results = [envs.reset(), list(envs.reset_infos)]
    for _ in range(steps):
        actions = [envs.action_space.sample() for _ in range(envs.num_envs)]
        results += [envs.step(actions), list(envs.reset_infos)]
    return results


@pytest.mark.parametrize(
    ("space", "workers"),
    [
        (spaces.Box(0, 1, (2,)), 2),
        (spaces.Discrete(4), 0),
        (spaces.Dict(image=spaces.Box(0, 255, (2, 2), np.uint8), n=spaces.Discrete(3)), 0),
        (spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]), 0),
    ],
)
def test_equals_dummy_vec_env(space, workers):
    make = partial(Sampler, space)
    theirs = DummyVecEnv([make] * 3)
    with face(make, workers=workers) as ours:
        assert isinstance(ours, VecEnv)
        assert (ours.observation_space, ours.action_space, ours.metadata) == (space, space, theirs.metadata)
        assert_same(run(ours, 60), run(theirs, 60))
        assert_same(ours.get_attr("actions"), theirs.get_attr("actions"))
        assert_same(ours.get_images(), theirs.get_images())
        assert_same(ours.render(), theirs.render())


def test_wrappers_give_what_they_give_on_dummy_vec_env():
    def wrapped(envs):
        results = run(VecFrameStack(VecNormalize(VecMonitor(envs)), 3), 80)
        ends = [info for step in results[2::2] for info in step[3] if "episode" in info]
        assert ends
        for info in ends:
            del info["episode"]["t"]
        return results

    make = partial(gymnasium.make, "CartPole-v1")
    with face(make) as ours:
        assert_same(wrapped(ours), wrapped(DummyVecEnv([make] * 3)))


def test_seeded_ppo_ends_with_the_same_weights_as_on_dummy_vec_env():
    def trained(envs):
        model = PPO("MlpPolicy", envs, n_steps=32, batch_size=64, n_epochs=2, seed=1, device="cpu").learn(256)
        return model.policy.state_dict(), evaluate_policy(model, envs, 6, return_episode_rewards=True)

    make = partial(make_vec_env, "CartPole-v1", 4, env_kwargs={"max_episode_steps": 20})
    with closing(make(vec_env_cls=PoolVecEnv, vec_env_kwargs={"num_workers": 0})) as envs:
        assert envs.env_is_wrapped(Monitor) == [True] * 4
        ours = trained(envs)
    theirs = trained(make())
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)
    assert ours[1] == theirs[1]


def test_seeds_and_options_are_used_once():
    with face(CountingEnv, 2) as envs:
        envs.seed(4)
        envs.set_options([{"level": 1}, {}])
        envs.reset()
        envs.reset()
        assert envs.get_attr("resets") == [[(4, {"level": 1}), (None, None)], [(5, None), (None, None)]]


def test_results_are_owned_and_writable():
    with face(CountingEnv, 2) as envs:
        envs.reset()
        for array in envs.step(np.array([1, 1]))[:3]:
            assert array.flags.owndata
            array[:] = 1
        observations, _, dones, _ = envs.step(torch.tensor([2, 2]))
        assert (observations.tolist(), dones.tolist()) == ([[2, 0, 2], [2, 1, 2]], [False, False])


def test_remote_calls_take_indices_and_load_no_torch():
    def make():
        env = Hooked()
        env.handle = (item for item in ())  # It cannot be pickled.
        return gymnasium.wrappers.TimeLimit(env, 9)

    with face(make, workers=2) as envs:
        envs.set_attr("count", 7, indices=[0, -1])
        assert envs.get_attr("count") == [7, 0, 7]
        assert envs.get_attr("count", np.int64(1)) == [0]
        assert [row[2] for row in envs.env_method("observe", 2, indices=range(2))] == [2, 2]
        assert envs.has_attr("handle")
        assert not envs.has_attr("handel")
        with pytest.raises(AttributeError, match="handel"):
            envs.get_attr("handel")
        assert envs.env_is_wrapped(gymnasium.Wrapper, 0) == [True]
        assert envs.env_is_wrapped(Monitor) == [False] * 3
        assert envs.env_method("run", lambda env: "torch" in __import__("sys").modules) == [False] * 3
        with pytest.warns(UserWarning, match="render_mode is None"):
            assert envs.get_images() == [None] * 3


def test_an_int_too_large_to_pack_arrives():
    with face(partial(Hooked, lambda env, result: (*result[:4], {"n": 2**64})), 1) as envs:
        envs.reset()
        assert envs.step([0])[3][0]["n"] == 2**64


def test_an_error_is_raised_or_with_max_restarts_is_a_truncation():
    with face(Fragile, 2) as envs:
        envs.reset()
        envs.step_async([0, 2])
        with pytest.raises(EnvError, match="fragile"):
            envs.step_wait()
        envs.reset()
        assert envs.step([1, 0])[1].tolist() == [1, 0]
    with face(Fragile, 2, workers=1, max_restarts=1) as envs:
        envs.reset()
        envs.step([1, 1])
        _, _, dones, infos = envs.step([0, 2])
        last = np.array([1, 1, 1], np.float32)
        assert dones.tolist() == [False, True]
        assert_same(infos[1], {"restarted": True, "TimeLimit.truncated": True, "terminal_observation": last})


def test_a_vector_reward_is_refused():
    class Several(CountingEnv):
        reward_spec = Unbounded((2,))

    with pytest.raises(SpecError, match="one number"):
        PoolVecEnv([Several], num_workers=0)


def test_the_spaces_are_the_envs_own():
    with face(seeded, workers=1) as envs:
        expected = seeded().action_space
        assert type(envs.action_space) is type(expected)
        assert [envs.action_space.sample() for _ in range(9)] == [expected.sample() for _ in range(9)]


def test_subproc_vec_envs_constructor_and_attributes():
    class WithoutOptions(Fragile):
        def reset(self, seed=None):
            return super().reset(seed=seed)

    with pytest.raises(ValueError, match="start_method"):
        PoolVecEnv([CountingEnv], "thread")
    envs = PoolVecEnv([WithoutOptions] * 2, "fork")
    envs.reset()
    envs.step_async([1, 1])
    assert (envs.waiting, envs.closed) == (True, False)
    envs.step_wait()
    assert not envs.waiting
    assert envs.get_attr("count", [1, 0, -1]) == [1, 1, 1]
    assert envs.get_attr("count", []) == []
    with pytest.raises(IndexError):
        envs.get_attr("count", 2)
    with pytest.raises(ZeroDivisionError, match="fragile"):
        envs.step([2, 0])
    envs.close()
    assert envs.closed


def test_step_calls_the_halves_that_a_subclass_overrides():
    class Doubled(PoolVecEnv):
        def step_wait(self):
            observations, rewards, dones, infos = super().step_wait()
            return observations, 2 * rewards, dones, infos

    with closing(Doubled([CountingEnv], num_workers=0)) as envs:
        envs.reset()
        assert envs.step([1])[1].tolist() == [2]
