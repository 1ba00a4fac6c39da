"""Each kind of batch, and each face, against the library itself."""

import functools
import inspect

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import data_equivalence

from envpool_svc import AsyncEnvPool, EnvError, EnvPoolError, PoolStateError
from envpool_svc.common import minor_version
from tests.batched.envs import Counter, counters, drift
from tests.batched.test_pool import MODES, batched, ones, same


def assert_rows_are_those_of(batch, env, first):
    """`env` has next-step autoreset, and has just been reset to the observations `first`."""
    assert np.array_equal(batch["observation"][:, 0], first)
    assert batch["next", "skipped"].any()
    for rows in batch.unbind(1):
        given = env.step(rows["action"].numpy())
        for key, value in zip(("observation", "reward", "terminated", "truncated"), given, strict=False):
            assert np.array_equal(rows["next", key].reshape(value.shape), value), key
    env.close()


def test_an_id_is_its_vector_entry_point_and_each_batch_has_the_seed_of_its_first_env():
    with AsyncEnvPool("CartPole-v1", 2, num_envs=7, batched=True) as pool:
        pool.reset(seed=5)
        batch = pool.rollout(40)
        pool.set_attr("gravity", 1.0)
        assert pool.get_attr("gravity") == [1.0, 1.0]
    for rows, seed in ((batch[:4], 5), (batch[4:], 9)):
        env = gymnasium.make_vec("CartPole-v1", len(rows))
        assert_rows_are_those_of(rows, env, env.reset(seed=seed)[0])


def test_an_atari_id_has_next_step_autoreset():
    options = {"max_num_frames_per_episode": 40, "noop_max": 1, "num_threads": 2}
    with AsyncEnvPool("ale_py:ALE/Pong-v5", 0, num_envs=2, batched=True, env_kwargs=options) as pool:
        pool.reset(seed=1)
        batch = pool.rollout(60)
    env = gymnasium.make_vec("ale_py:ALE/Pong-v5", 2, **options)
    assert_rows_are_those_of(batch, env, env.reset(seed=1)[0])


def atari_with_modes():
    vector_env = pytest.importorskip("ale_py.vector_env")
    if "autoreset_mode" not in inspect.signature(vector_env.AtariVectorEnv).parameters:
        pytest.skip("this ale-py has no same-step autoreset")
    return vector_env


def test_atari_keeps_the_last_observation_in_both_its_modes():
    vector_env = atari_with_modes()
    make = functools.partial(vector_env.AtariVectorEnv, "pong", max_num_frames_per_episode=100, num_threads=2)
    batches = {}
    for mode in ("NextStep", "SameStep"):

        def make_in_mode(num_envs, mode=mode):
            env = make(num_envs=num_envs, autoreset_mode=mode)
            env.metadata["autoreset_mode"] = "Disabled"  # Any other instance may overwrite this.
            return env

        with AsyncEnvPool(make_in_mode, 0, num_envs=2, batched=True, info_keys=["lives"]) as pool:
            pool.reset(seed=1)
            batches[mode] = pool.rollout(60, ones).exclude(("next", "info"))
    env = make(num_envs=2)
    assert_rows_are_those_of(batches["NextStep"], env, env.reset(seed=1)[0])
    skipped = batches["NextStep"]["next"].pop("skipped")[0, :, 0]
    real = batches["NextStep"][0][~skipped]
    same(real, batches["SameStep"][0, : len(real)])
    with pytest.raises(EnvError, match="Leave `batch_size` out"):
        AsyncEnvPool(make, 0, num_envs=2, batched=True, env_kwargs={"batch_size": 1})


def test_atari_that_signals_lost_lives_goes_on_from_the_same_frame():
    atari_with_modes()

    def make(num_envs, mode="SameStep"):
        from ale_py.vector_env import AtariVectorEnv

        options = {"max_num_frames_per_episode": 240, "num_threads": 1, "autoreset_mode": mode}
        return AtariVectorEnv("breakout", num_envs, life_loss_info=True, **options)

    with AsyncEnvPool(make, 0, num_envs=3, batched=True) as pool:
        pool.reset(seed=0)
        batch = pool.rollout(130, ones)
    after = batch["next"]
    assert after["terminated"].sum() > 3 and after["truncated"].any()
    # A stack of frames moves on by one in each step.
    assert torch.equal(after["observation"][:, :, :3], batch["observation"][:, :, 1:])
    goes_on = ~after["truncated"][:, :-1, 0]
    assert torch.equal(after["observation"][:, :-1][goes_on], batch["observation"][:, 1:][goes_on])
    with pytest.raises(EnvError, match="life_loss_info.*SameStep"):
        AsyncEnvPool(make, 0, num_envs=1, batched=True, env_kwargs={"mode": "NextStep"})
    assert not hasattr(gymnasium.vector.VectorEnv, "ale")


def test_an_sb3_wrapper_round_a_foreign_batch():
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")

    class Foreign(vec_env.VecEnvWrapper):
        def __init__(self, venv):
            self.venv, self.num_envs, self.class_attributes = venv, venv.num_envs, {}
            self.observation_space, self.action_space = (
                venv.single_observation_space,
                venv.single_action_space,
            )

        def reset(self):
            return self.venv.reset()[0]

        def step_async(self, actions):
            self.result = self.venv.step(actions)

        def step_wait(self):
            observations, rewards, terminated, _, info = self.result
            lasts = info.get("final_obs", terminated)
            return observations, rewards, terminated, [{"terminal_observation": last} for last in lasts]

    def make(num_envs):
        singles = [lambda: gymnasium.make("CartPole-v1")] * num_envs
        return Foreign(gymnasium.vector.SyncVectorEnv(singles, autoreset_mode="SameStep"))

    with AsyncEnvPool(make, 0, num_envs=2, batched=True) as pool:
        first, second = ([pool.reset(seed=3), pool.rollout(15, ones)][1] for _ in range(2))
    assert first["next", "done"].any() and (first == second).all()


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_the_cpp_envpool():
    envpool = pytest.importorskip("envpool")

    def make(num_envs, env_index, **options):
        return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, **{"seed": 3 + env_index} | options)

    with AsyncEnvPool(make, 2, num_envs=6, batched=True, info_keys=["elapsed_step"]) as pool:
        pool.reset(seed=0)
        batch = pool.rollout(40)
    env = make(6, 0)
    assert_rows_are_those_of(batch, env, env.reset()[0])
    assert torch.equal(batch["info", "elapsed_step"].long(), batch["step_count"][..., 0])
    with pytest.raises(ValueError, match="same seed.*env_index"):
        AsyncEnvPool(make, 2, num_envs=6, batched=True, env_kwargs={"seed": 1})
    with pytest.raises(EnvError, match="Pass batched=True"):
        AsyncEnvPool(lambda: make(2, 0), 0)
    with pytest.raises(EnvError, match="env_type='gymnasium'"):
        AsyncEnvPool(functools.partial(envpool.make_dm, "CartPole-v1"), 0, num_envs=2, batched=True)


def test_a_batched_torchrl_env_gives_the_rows_of_its_single_envs():
    envs = pytest.importorskip("torchrl.envs")

    class Harmless(Counter):
        action_space = gymnasium.spaces.Discrete(2)  # TorchRL tries an env out with random actions.

    def single(env_index):
        return envs.GymWrapper(Harmless(env_index), categorical_action_encoding=True)

    def make(num_envs):
        return envs.SerialEnv(num_envs, [functools.partial(single, at) for at in range(num_envs)])

    with AsyncEnvPool(make, 0, num_envs=3, batched=True) as pool, AsyncEnvPool(single, 0, num_envs=3) as twin:
        batch, expected = pool.rollout(9, ones), twin.rollout(9, ones)
    # TorchRL's wrappers reset an env as they are built, and do not all do so equally often.
    for rows in (batch, expected):
        first = rows["observation"][:, :1, 1].clone()
        rows["observation"][..., 1] -= first
        rows["next", "observation"][..., 1] -= first
    same(batch.select(*expected.keys(True, True)), expected)


def test_a_natively_batched_torchrl_env_gives_the_rows_of_its_own_rollout():
    pytest.importorskip("torchrl")
    with AsyncEnvPool(drift, 0, num_envs=4, batched=True, validate="full") as pool:
        pool.reset(seed=2)
        batch = pool.rollout(20)
    actions, env = iter(batch["action"].unbind(1)), drift(4)
    env.set_seed(2)
    expected = env.rollout(20, lambda td: td.set("action", next(actions)), break_when_any_done=False)
    assert 0 < expected["next", "done"].sum(0).max() < 4
    for key in ("observation", ("next", "observation"), ("next", "reward"), ("next", "terminated")):
        assert torch.equal(batch[key], expected[key]), key


@pytest.mark.parametrize("in_workers", [False, True])
@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("mode", [*MODES, "SB3"])
def test_evaluate_reports_the_records_of_a_batch_or_of_its_envs(mode, outside, in_workers):
    wrappers = gymnasium.wrappers
    own, whole = wrappers.RecordEpisodeStatistics, wrappers.vector.RecordEpisodeStatistics
    if mode == "SB3":
        own = pytest.importorskip("stable_baselines3.common.monitor").Monitor
        whole = pytest.importorskip("stable_baselines3.common.vec_env").VecMonitor

    class Silent(Counter):
        def step(self, action):
            return *super().step(action)[:4], {}

    def single(index):
        env = Silent(index)
        return env if outside else wrappers.TransformReward(own(env), lambda reward: 0.0)

    def make(num_envs):
        batch = counters(num_envs, 0, mode, single)
        return whole(batch) if outside else batch

    with AsyncEnvPool(make, 0, num_envs=3, batched=True) as pool:
        pool.rollout(1, ones)
        is_old = minor_version(gymnasium.__version__) < (1, 4)
        if outside and (mode == "Disabled" or (mode == "SameStep" and is_old)):
            # Gymnasium's wrapper counts wrongly there.
            with pytest.raises(EnvError, match="Wrap each single env"):
                pool.evaluate(ones, 7, recorded=True, in_workers=in_workers)
            return
        scores = pool.evaluate(ones, 7, recorded=True, in_workers=in_workers)
    assert scores["episode_length"].tolist() == [2, 3, 4, 2, 3, 4, 2]
    assert scores["episode_return"].tolist() == [5, 9, 14, 5, 9, 14, 5]


def test_a_batch_without_records_names_the_wrapper():
    with AsyncEnvPool("CartPole-v1", 0, num_envs=2, batched=True) as pool:
        with pytest.raises(EnvPoolError, match=r"wrappers\.vector\.RecordEpisodeStatistics"):
            pool.evaluate(None, 2, recorded=True)


@pytest.mark.parametrize("mode", MODES)
def test_the_gymnasium_face_equals_the_whole_batch_alone(mode):
    alone = counters(5, 0, mode)
    with batched(mode, 2) as pool:
        face = pool.as_gymnasium()
        assert (face.autoreset_mode, face.action_space) == (alone.autoreset_mode, alone.action_space)
        assert data_equivalence(face.reset(seed=4), alone.reset(seed=4))
        for _ in range(9):
            given, expected = face.step(np.ones(5, int)), alone.step(np.ones(5, int))
            assert data_equivalence(given, expected)
            if mode == "Disabled" and (done := given[2] | given[3]).any():
                assert data_equivalence(*(env.reset(options={"reset_mask": done}) for env in (face, alone)))
        with pytest.raises(PoolStateError, match=f"own autoreset mode is {mode}"):
            pool.as_gymnasium(MODES[MODES.index(mode) - 1])


@pytest.mark.parametrize("mode", ["SameStep", "Disabled", "SB3"])
def test_the_sb3_face_equals_a_dummy_vec_env(mode):
    pytest.importorskip("stable_baselines3")
    alone = counters(5, 0, "SB3")
    with batched(mode) as pool:
        face = pool.as_sb3()
        face.seed(4)
        alone.seed(4)
        np.testing.assert_equal(face.reset(), alone.reset())
        for _ in range(9):
            np.testing.assert_equal(face.step(np.ones(5, int)), alone.step(np.ones(5, int)))
            assert face.reset_infos == alone.reset_infos


def test_the_torchrl_face_with_autoreset_disabled():
    pytest.importorskip("torchrl")
    with batched("Disabled") as pool:
        batch = pool.as_torchrl().rollout(5, lambda td: td.set("action", ones(td)), break_when_any_done=False)
    assert batch["next", "observation"][:2, :, 2].tolist() == [[1, 2, 1, 2, 1], [1, 2, 3, 1, 2]]


def test_what_needs_single_envs_or_another_mode_is_refused():
    with batched() as pool:
        pool.reset()
        for call, remedy in [
            (pool.as_sb3, "SAME_STEP"),
            (pool.as_torchrl, "DISABLED"),
            (lambda: pool.clone(0, [1]), "without batched=True"),
            (lambda: next(pool.episodes(None, [None])), "without batched=True"),
        ]:
            with pytest.raises(PoolStateError, match=remedy):
                call()
    for option in ("concurrent", "record_crashes"):
        with pytest.raises(ValueError, match=f"{option}.*batched=True"):
            batched(**{option: True})
