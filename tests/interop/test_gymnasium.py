import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector
from hypothesis import given, settings
from hypothesis import strategies as st

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError, PoolTimeoutError, SpecError
from envpool_svc.engine._supervisor import Supervisor
from tests.interop.samples import Fragile, Gated, Sampler, assert_same, seeded, uneven
from tests.specs.spaces import UNSIZED, Words, fixed, nested, unsized
from tests.toy_envs import CountingEnv, Hooked

MODES = list(AutoresetMode)


def face(make_env, num_envs=3, workers=2, mode=AutoresetMode.NEXT_STEP, **options):
    return closing(AsyncEnvPool(make_env, workers, num_envs=num_envs, **options).as_gymnasium(mode))


def run_beside_sync(ours, theirs, steps):
    """Compare only at the end, so that a result which a later step changes is found too."""
    results = [[envs.reset(seed=3)] for envs in (ours, theirs)]
    theirs.action_space.seed(0)
    for _ in range(steps):
        actions = theirs.action_space.sample()
        for envs, own in zip((ours, theirs), results, strict=True):
            own.append(envs.step(actions))
            ended = own[-1][2] | own[-1][3]
            if theirs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
                own.append(envs.reset(options={"reset_mask": ended}))
    assert_same(*results)


@pytest.mark.parametrize(("mode", "workers"), [(mode, 0) for mode in MODES] + [(AutoresetMode.SAME_STEP, 2)])
def test_equals_sync_vector_env(mode, workers):
    space = spaces.Dict(
        a=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
        b=spaces.Box(0, 9, (2, 2), np.uint8),
        c=spaces.Tuple([make() for make in UNSIZED]),
    )
    make = partial(Sampler, space)
    theirs = SyncVectorEnv([make] * 5, autoreset_mode=mode)
    with face(make, 5, workers, mode) as ours:
        assert isinstance(ours, VectorEnv)
        for name in ("observation_space", "action_space", "single_action_space", "metadata", "render_mode"):
            assert getattr(ours, name) == getattr(theirs, name)
        run_beside_sync(ours, theirs, 15)
        assert_same(ours.get_attr("actions"), theirs.get_attr("actions"))
        assert_same(ours.get_attr("resets"), theirs.get_attr("resets"))
        assert_same(ours.render(), theirs.render())
        assert ours.np_random_seed == theirs.np_random_seed


def can_sample(space):
    """Gymnasium overflows on a Box that reaches the end of a 64-bit dtype."""
    ends = np.abs(np.append(space.low, space.high).astype(float)) if isinstance(space, spaces.Box) else [0]
    return max(ends) < 1e18


@settings(max_examples=25)
@given(nested(fixed.filter(can_sample) | unsized, min_size=1), st.sampled_from(MODES))
def test_equals_sync_vector_env_for_any_space(space, mode):
    make = partial(Sampler, space)
    # Gymnasium cannot sample every batched space, so the actions are the observations.
    theirs = SyncVectorEnv([make] * 3, autoreset_mode=mode)
    actions, _ = theirs.reset(seed=1)
    theirs.action_space.sample = lambda: actions
    with face(make, workers=0, mode=mode) as ours:
        assert ours.observation_space == theirs.observation_space
        run_beside_sync(ours, theirs, 8)


def test_custom_space_is_batched_as_a_tuple():
    with face(partial(Sampler, Words()), workers=0) as envs:
        observations, _ = envs.reset(seed=0)
        envs.step(observations)
        assert type(observations) is tuple
        assert envs.get_attr("actions") == tuple([word] for word in observations)


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1", "Hopper-v5"])
def test_stock_envs_equal_sync_vector_env(name):
    make = partial(gymnasium.make, name)
    with face(make, workers=0, mode="SameStep") as ours:
        run_beside_sync(ours, SyncVectorEnv([make] * 3, autoreset_mode="SameStep"), 80)


def test_vector_wrappers_give_what_they_give_on_sync_vector_env():
    def wrapped(envs):
        envs = vector.NormalizeReward(vector.NormalizeObservation(vector.ClipAction(envs)))
        return vector.DictInfoToList(envs)

    make = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5)
    with face(make, workers=0) as ours:
        held = wrapped(ours)  # In Gymnasium 1.2, a wrapper that is dropped closes its env.
        run_beside_sync(held, wrapped(SyncVectorEnv([make] * 3)), 12)
        recorded = vector.RecordEpisodeStatistics(ours)
        recorded.reset()
        infos = [recorded.step(np.zeros((3, 1)))[4] for _ in range(5)]
        assert infos[-1]["episode"]["l"].tolist() == [5, 5, 5]


def test_reset_mask_leaves_the_other_envs_and_the_callers_dict_alone():
    with face(CountingEnv, workers=0) as envs:
        envs.reset()
        envs.step([1, 1, 1])
        options = {"reset_mask": np.array([False, True, False]), "level": 2}
        observations, _ = envs.reset(seed=[7, 8, 9], options=options)
        assert list(options) == ["reset_mask", "level"]
        assert observations[:, 0].tolist() == [1, 0, 1]
        assert [resets[1:] for resets in envs.get_attr("resets")] == [[], [(8, {"level": 2})], []]
        for mask, error in (([0, 1, 0], TypeError), ([True], ValueError), ([False] * 3, ValueError)):
            with pytest.raises(error, match="reset_mask"):
                envs.reset(options={"reset_mask": np.array(mask)})


def test_envs_with_their_own_bounds_have_them_in_the_batched_space():
    with face(lambda env_index: Sampler(spaces.Box(0, env_index + 1, (1,))), workers=0) as envs:
        assert envs.observation_space.high.tolist() == [[1], [2], [3]]


def test_the_spaces_are_the_envs_own():
    theirs = SyncVectorEnv([seeded] * 3)
    with face(seeded, workers=1) as ours:
        for name in ("single_action_space", "action_space", "single_observation_space", "observation_space"):
            assert type(getattr(ours, name)) is type(getattr(theirs, name))
            for _ in range(5):
                assert_same(getattr(ours, name).sample(), getattr(theirs, name).sample())


def test_a_space_that_cannot_be_pickled_is_rebuilt_with_a_warning():
    def make():
        env = seeded()
        env.action_space.lock = threading.Lock()
        return env

    with pytest.warns(UserWarning, match="action space cannot be pickled"), face(make, workers=0) as envs:
        assert envs.single_action_space == spaces.Discrete(1000)


def test_remote_calls():
    with face(CountingEnv, workers=0) as envs:
        envs.set_attr("index", [4, 5, 6])
        envs.set_attr("count", 9)
        assert [row.tolist() for row in envs.call("observe", action=1)] == [[9, 4, 1], [9, 5, 1], [9, 6, 1]]
        with pytest.raises(ValueError, match="2 values for 3 envs"):
            envs.set_attr("index", [1, 2])
        with pytest.raises(AttributeError, match="Did you mean 'index'") as raised:
            envs.get_attr("indx")
        assert isinstance(raised.value, EnvError)


def test_step_async_and_step_wait(tmp_path):
    with face(partial(Gated, tmp_path / "gate"), 2) as envs:
        envs.reset()
        with pytest.raises(PoolStateError, match="step_async") as raised:
            envs.step_wait()
        assert isinstance(raised.value, NoAsyncCallError)
        envs.step_async([1, 2])
        with pytest.raises(PoolStateError, match="step_wait") as raised:
            envs.step_async([0, 0])
        assert isinstance(raised.value, AlreadyPendingCallError)
        with pytest.raises(PoolTimeoutError) as raised:
            envs.step_wait(timeout=0)
        assert isinstance(raised.value, multiprocessing.TimeoutError)
        (tmp_path / "gate").touch()
        assert envs.step_wait()[1].tolist() == [1, 2]
        envs.step([0, 0])
        assert envs.pool.stats().steps == 4
    with pytest.raises(PoolStateError) as raised:
        envs.step([0, 0])
    assert isinstance(raised.value, ClosedEnvironmentError)


def test_bad_actions_are_refused_before_anything_is_sent():
    space = spaces.Dict(turn=spaces.Discrete(2), pair=spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]))
    with face(partial(Sampler, space), 2, workers=0) as envs:
        envs.reset(seed=0)
        pair = [[0, 1], [2, 2]]
        for actions, text in (
            ({"turn": [0, 5], "pair": pair}, "action/turn"),
            ({"tunr": [0, 1], "pair": pair}, "Did you mean 'action/turn'"),
            ({"pair": pair}, "no such key"),
        ):
            with pytest.raises(SpecError, match=text):
                envs.step(actions)
        envs.step({"turn": [0, 1], "pair": pair})
        assert envs.get_attr("actions") == ([{"pair": (0, 2), "turn": 0}], [{"pair": (1, 2), "turn": 1}])


def test_disabled_autoreset_refuses_to_step_a_finished_env():
    with face(uneven, workers=0, mode="Disabled") as envs:
        envs.reset()
        envs.step([0, 0, 0])
        envs.step([0, 0, 0])
        with pytest.raises(PoolStateError, match="env 0: the episode has ended.*reset_mask"):
            envs.step([0, 0, 0])


def test_a_masked_reset_resumes_after_an_error_with_no_stale_info():
    with face(Fragile, workers=0) as envs:
        envs.reset()
        envs.step([1, 1, 1])
        with pytest.raises(EnvError, match=r"(?s)fragile.*dropped. reset\(\) resumes.$") as raised:
            envs.step([1, 2, 1])
        with pytest.raises(PoolStateError, match=r"Call reset\(\) first"):
            envs.step([1, 1, 1])
        assert isinstance(raised.value.__cause__, ZeroDivisionError)
        observations, infos = envs.reset(options={"reset_mask": np.array([False, True, False])})
        assert (observations[:, 0].tolist(), infos) == ([2, 0, 2], {})
        assert envs.step([0, 0, 1])[4]["_count"].tolist() == [False, False, True]


def test_a_masked_reset_does_not_hide_the_end_of_another_envs_episode():
    with face(lambda: Fragile(episode_length=1), 2, workers=0) as envs:
        envs.reset()
        with pytest.raises(EnvError):
            envs.step([1, 2])
        with pytest.raises(PoolStateError, match="env 0: the episode ended"):
            envs.reset(options={"reset_mask": np.array([False, True])})
        assert envs.reset(options={"reset_mask": np.ones(2, bool)})[0][:, 0].tolist() == [0, 0]


def test_an_info_that_was_dropped_with_a_failed_step_is_not_stale():
    def on_step(env, result):
        if env.count == 1:
            return *result[:4], {"first": True}
        return *result[:2], "no flag", False, {}

    with face(partial(Hooked, on_step), 1, workers=0) as envs:
        envs.reset()
        envs.step([0])
        with pytest.raises(SpecError):
            envs.step([0])
        assert envs.reset()[1] == {}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_restart_is_a_truncation_that_says_so(mode):
    with face(Fragile, 2, mode=mode, max_restarts=2) as envs:
        envs.reset()
        envs.step([1, 1])
        os.kill(envs.pool.worker_pids[0], signal.SIGKILL)
        observations, rewards, _, truncated, infos = envs.step([1, 2])
        assert (rewards.tolist(), truncated.tolist()) == ([0, 0], [True, True])
        if mode == "SameStep":
            observations, infos = np.stack(infos["final_obs"]), infos["final_info"]
        assert observations[:, 0].tolist() == [1, 1]
        assert_same(infos, {"restarted": np.ones(2, bool), "_restarted": np.ones(2, bool)})
        assert envs.step([0, 0])[4] == {}
        assert envs.step([1, 0])[4]["_count"].tolist() == [True, False]


def test_empty_infos_send_nothing(monkeypatch):
    received, on_objects = [], Supervisor._on_objects
    monkeypatch.setattr(Supervisor, "_on_objects", lambda *args: received.append(args) or on_objects(*args))
    for mode in ("NextStep", "SameStep"):
        with face(uneven, workers=0, mode=mode) as envs:
            envs.reset()
            for _ in range(5):
                envs.step([0, 0, 0])
            assert received
            received.clear()
            for _ in range(20):
                envs.step([0, 0, 0])
            assert not received


def test_closing_the_face_closes_the_pool():
    pool = AsyncEnvPool(CountingEnv, 0)
    with pytest.raises(ValueError, match="'SameStep'"):
        pool.as_gymnasium("same")
    pool.as_gymnasium().close()
    with pytest.raises(PoolStateError, match="closed"):
        pool.get_attr("count")


def test_no_torch_is_imported_and_a_missing_peer_names_its_extra():
    script = """
import sys
from envpool_svc import AsyncEnvPool
envs = AsyncEnvPool("CartPole-v1", 1, num_envs=2).as_gymnasium()
envs.reset(seed=0)
envs.step([0, 1])
assert not {"torch", "tensordict"} & set(sys.modules)
sys.modules.update(stable_baselines3=None, torchrl=None)
for face in (envs.pool.as_sb3, envs.pool.as_torchrl):
    try:
        face()
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "pip install 'envpool-svc[sb3]'" in output
    assert "pip install 'envpool-svc[torchrl]'" in output
