"""What an error says, and how soon a request past a limit gets one."""

import traceback
from functools import partial

import gymnasium
import pytest
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, EnvError, EnvPoolError, LimitError, SpecError
from envpool_svc.protocol import limits
from tests.engine.faulty import AsyncReset, Faulty, OldReset, OldStep, OwnUnpacking, Unpicklable, strike
from tests.toy_envs import CountingEnv, Echo, Hooked

anywhere = pytest.mark.parametrize("num_workers", [0, 1])


@pytest.mark.parametrize(
    ("fault", "num_workers"), [("exception", 0), ("exception", 1), ("bad value", 1), ("os._exit", 1)]
)
def test_an_error_has_the_episode_the_step_and_the_seed(fault, num_workers):
    def on_step(env, result):
        if (env.index, len(env.resets), env.count) == (1, 5, 2):
            return strike(fault) or (None, *result[1:])

    with AsyncEnvPool(partial(Hooked, on_step, episode_length=3), num_workers, num_envs=2) as pool:
        pool.rollout(4)
        pool.stats(reset=True)
        pool.reset(seed=40)
        with pytest.raises(EnvPoolError, match="Env 1 was in step 2 of episode 3, .* with seed 41"):
            pool.rollout(9)


def test_a_failed_reset_has_its_own_seed_or_says_that_there_was_none():
    with AsyncEnvPool(partial(Faulty, "exception", "reset"), 0, num_envs=2) as pool:
        with pytest.raises(EnvError, match="Env 1 was at step 0 of episode 1, and has had no seed"):
            pool.reset()
        with pytest.raises(EnvError, match="Env 1 was at step 0 of episode 1, .* with seed 6"):
            pool.reset(seed=5)


def test_a_restart_says_that_the_factory_runs_again(tmp_path, caplog):
    with AsyncEnvPool(partial(Faulty, "exception", "step", tmp_path / "once"), 2, max_restarts=1) as pool:
        pool.rollout(3)
    assert "factory runs again" in caplog.text and "Monitor" in caplog.text
    assert "in step 2 of episode 1" in caplog.text


@pytest.mark.parametrize("place", ["factory", "reset", "step", "call"])
@pytest.mark.parametrize(("fault", "kind"), [("exception", ValueError), ("unpicklable", Unpicklable)])
def test_without_workers_the_cause_has_its_live_frames(fault, kind, place):
    with (
        pytest.raises(EnvError) as caught,
        AsyncEnvPool(partial(Faulty, fault, place), 0, num_envs=2) as pool,
    ):
        pool.call("visit", "call")
        pool.rollout(2)
    *_, (frame, _) = traceback.walk_tb(caught.value.__cause__.__traceback__)
    assert type(caught.value.__cause__) is kind
    assert (frame.f_code.co_name, frame.f_locals["fault"]) == ("strike", fault)


@anywhere
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (OwnUnpacking, "not enough values"),
        (AsyncReset, "async def"),
        (OldStep, "old Gym"),
        (OldReset, "old Gym"),
    ],
)
def test_only_the_old_gym_api_is_called_so(env, cause, is_wrapped, num_workers, recwarn):
    make = (lambda: gymnasium.wrappers.RecordEpisodeStatistics(env())) if is_wrapped else env
    with AsyncEnvPool(make, num_workers) as pool, pytest.raises((EnvError, SpecError), match=cause) as caught:
        pool.rollout(1)
    assert ("old Gym" in str(caught.value)) == (cause == "old Gym")


@anywhere
def test_reset_and_step_may_return_lists(num_workers):
    as_list = partial(
        Hooked, lambda _, result: list(result), lambda _, result: list(result), episode_length=2
    )
    with AsyncEnvPool(as_list, num_workers) as pool:
        assert pool.rollout(3)["observation"][0, :, 0].tolist() == [0, 1, 0]


@pytest.mark.parametrize("count", [10**11, 10**30])
def test_a_result_that_cannot_fit_is_refused_before_any_env_is_touched(count):
    with AsyncEnvPool(CountingEnv, 0, num_envs=2) as pool:
        for call in (pool.rollout, partial(pool.rollout, min_get=1), partial(pool.evaluate, None)):
            with pytest.raises(LimitError, match=f"of {count:,} .* needs .* Ask for fewer"):
                call(count)
        assert pool.get_attr("resets") == [[], []]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_too_many_keys_are_refused_once_the_first_env_is_built(num_workers, tmp_path):
    def make(env_index):
        (tmp_path / str(env_index)).touch()
        env = Echo(spaces.Discrete(2))
        env.observation_space = spaces.Dict({f"k{at}": env.action_space for at in range(limits.KEYS)})
        return env

    with pytest.raises(LimitError, match="too many keys"):
        AsyncEnvPool(make, num_workers, num_envs=640)
    assert {path.name for path in tmp_path.iterdir()} <= {"0", "320"}
