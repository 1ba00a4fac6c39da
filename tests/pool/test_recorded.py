"""`evaluate(recorded=True)`, and the warning for scores that differ from the env's own."""

import os
import signal
import warnings
from functools import partial

import gymnasium
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

from envpool_svc import AsyncEnvPool, EnvPoolError
from tests.pool.game_envs import Game, OwnRecorder, atari_like


def scores(pool, episodes, **options):
    result = pool.evaluate(None, episodes, recorded=True, **options)
    return list(zip(result["episode_return"].tolist(), result["episode_length"].tolist(), strict=True))


@pytest.mark.parametrize(("workers", "in_workers"), [(0, False), (2, False), (2, True)])
def test_scores_are_whole_unclipped_games(workers, in_workers):
    with warnings.catch_warnings(), AsyncEnvPool(atari_like, workers, num_envs=3) as pool:
        warnings.simplefilter("error")
        assert scores(pool, 5, in_workers=in_workers) == [(240, 12)] * 3 + [(120, 12)] * 2


def monitor(env):
    from stable_baselines3.common.monitor import Monitor

    return Monitor(env)


@pytest.mark.parametrize("recorder", [RecordEpisodeStatistics, monitor, OwnRecorder])
@pytest.mark.parametrize("in_workers", [False, True])
def test_a_game_under_way_is_not_counted(recorder, in_workers):
    with AsyncEnvPool(partial(atari_like, recorder), 0) as pool:
        assert scores(pool, 1, in_workers=in_workers)[0][1] == 12
        assert len(pool.get_attr("resets")[0]) == 3
        pool.rollout(5)
        assert scores(pool, 1, in_workers=in_workers) == [(120, 12)]
        # One game was played out, one was counted, and the evaluation ended with a reset.
        assert len(pool.get_attr("resets")[0]) == 6


def test_the_first_game_counts_if_the_reset_has_reached_the_recorder():
    def make():
        env = RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
        return gymnasium.wrappers.MaxAndSkipObservation(env, 2)

    with AsyncEnvPool(make, 0) as pool:
        first = scores(pool, 3, seed=0)
        pool.rollout(2)
        assert scores(pool, 3, seed=0) == first


def test_a_game_that_a_restart_cuts_short_is_not_counted():
    def policy(batch):
        if batch["step_count"].item() == 2 and pids:
            os.kill(pids.pop(), signal.SIGKILL)
        return [0]

    with AsyncEnvPool(atari_like, 1, max_restarts=1) as pool:
        pids = pool.worker_pids
        assert pool.evaluate(policy, 2, recorded=True)["episode_length"].tolist() == [12, 12]
        assert not pids


@pytest.mark.parametrize("in_workers", [False, True])
@pytest.mark.parametrize("make", [Game, lambda: TimeLimit(RecordEpisodeStatistics(Game()), 1)])
def test_an_env_that_leaves_no_record_is_an_error(make, in_workers):
    with AsyncEnvPool(make, 0, num_envs=2) as pool:
        with pytest.raises(EnvPoolError, match="RecordEpisodeStatistics") as raised:
            scores(pool, 2, in_workers=in_workers)
        assert raised.value.env_indices == [0, 1]
        assert pool.rollout(1).shape == (2, 1)


@pytest.mark.parametrize("first", ["evaluate", "stats"])
def test_scores_that_differ_from_the_record_warn_once(first):
    with AsyncEnvPool(atari_like, 1) as pool:
        pool.rollout(12)
        calls = {"evaluate": partial(pool.evaluate, None, 3), "stats": pool.stats}
        with pytest.warns(UserWarning, match="recorded=True") as caught:
            for call in [calls[first], *calls.values()]:
                call()
        assert [warning.filename for warning in caught] == [__file__]


def test_scores_that_agree_with_the_record_do_not_warn():
    def make():
        return RecordEpisodeStatistics(gymnasium.make("Pendulum-v1", max_episode_steps=50))

    with warnings.catch_warnings(), AsyncEnvPool(make, 0) as pool:
        warnings.simplefilter("error", UserWarning)
        counted = pool.evaluate(None, 2, seed=0)["episode_return"].tolist()
        assert [score for score, _ in scores(pool, 2, seed=0)] == pytest.approx(counted)
        assert pool.stats().episodes == 4
