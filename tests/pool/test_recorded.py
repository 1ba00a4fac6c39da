"""`evaluate`: the env's own records, seeds and tasks."""

import os
import signal
import time
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics, TimeLimit

from envpool_svc import AsyncEnvPool, EnvError, EnvPoolError, PoolStateError, SpecError
from envpool_svc.engine._restarts import Restarts
from tests.pool.game_envs import Game, Level, OwnRecorder, Quitter, ZeroSum, atari_like


def scores(pool, episodes, recorded=True, **options):
    result = pool.evaluate(None, episodes, recorded=recorded, **options)
    return list(zip(result["episode_return"].tolist(), result["episode_length"].tolist(), strict=True))


@pytest.mark.parametrize(("workers", "in_workers"), [(0, False), (2, True)])
def test_scores_are_whole_unclipped_games(workers, in_workers):
    with warnings.catch_warnings(), AsyncEnvPool(atari_like, workers, num_envs=3) as pool:
        warnings.simplefilter("error")
        assert scores(pool, 5, None, in_workers=in_workers) == [(240, 12)] * 3 + [(120, 12)] * 2
        assert scores(pool, 4, False, in_workers=in_workers) == [(4, 4)] * 3 + [(3, 3)]
        for recorded in (None, True):
            assert scores(pool, 5, recorded, seed=0, in_workers=in_workers) == [(120, 12)] * 5
        assert pool.stats().episodes > 0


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


def test_the_count_agrees_with_a_record_that_no_wrapper_changes():
    def make():
        return RecordEpisodeStatistics(gymnasium.make("Pendulum-v1", max_episode_steps=50))

    with warnings.catch_warnings(), AsyncEnvPool(make, 0) as pool:
        warnings.simplefilter("error", UserWarning)
        counted = pool.evaluate(None, 2, seed=0, recorded=False)["episode_return"].tolist()
        assert [score for score, _ in scores(pool, 2, seed=0)] == pytest.approx(counted)
        assert pool.stats().episodes == 4


def test_an_unknown_recorder_is_found_by_its_first_record():
    with AsyncEnvPool(partial(atari_like, OwnRecorder), 0) as pool:
        assert scores(pool, 4, None) == [(120, 12)] * 4
        assert scores(pool, 1, None) == [(120, 12)]


@pytest.mark.parametrize("truncates", [False, True])
def test_episodes_that_end_outside_the_recorder_are_neither_dropped_nor_mixed(truncates):
    def make(wrap=lambda env: env):
        return Quitter(wrap(RecordEpisodeStatistics(Game())), truncates)

    with AsyncEnvPool(make, 0) as pool:
        assert sorted(scores(pool, 4, None)) == [(20, 2)] * 2 + [(120, 12)] * 2
        with pytest.raises(EnvPoolError, match="outside TimeLimit"):
            scores(pool, 4, True)
    with AsyncEnvPool(partial(make, lambda env: ClipReward(env, 0, 1)), 0) as pool:
        with pytest.raises(EnvPoolError, match="recorded=False"):
            scores(pool, 4, None)


@pytest.mark.parametrize("in_workers", [False, True])
def test_episode_k_is_seeded_seed_plus_k_whatever_the_pool(in_workers):
    def policy(td):
        td["next", "count"] = (count := td.get("count", torch.zeros(len(td)))) + 1
        return td.set("action", count.long() % 2)

    env, expected, at_random = gymnasium.make("CartPole-v1"), [], []
    for seed in range(5, 12):
        env.reset(seed=seed)
        expected.append(next(count + 1 for count in range(500) if env.step(count % 2)[2]))
    for num_envs in (1, 3, 9):
        with AsyncEnvPool("CartPole-v1", 0, num_envs=num_envs) as pool:
            result = pool.evaluate(policy, 7, seed=5, in_workers=in_workers)
            at_random += [scores(pool, 7, None, seed=5, in_workers=flag) for flag in (False, True)]
        assert result["episode_length"].tolist() == expected
        assert result["env_index"].tolist() == [episode % num_envs for episode in range(7)]
    assert all(each == at_random[0] for each in at_random)


@pytest.mark.parametrize("in_workers", [False, True])
@pytest.mark.parametrize("num_envs", [4, 9])
def test_each_task_is_played_with_one_reset_an_episode(num_envs, in_workers):
    tasks = [{"length": length} for length in (3, 1, 2)]
    with AsyncEnvPool(Level, 0, num_envs=num_envs, info_keys=["success", "seed"]) as pool:
        result = pool.evaluate(
            lambda td: td["task_index"] + td["repeat_index"], 2, tasks, seed=7, in_workers=in_workers
        )
        assert sum(pool.get_attr("resets")) == 6
        with pytest.raises(PoolStateError, match="reset"):
            pool.step([0] * num_envs)
        assert len(pool.evaluate(None, 1, tasks, in_workers=in_workers)) == 3
    assert result["task_index"].tolist() == [0, 0, 1, 1, 2, 2]
    assert result["episode_length"].tolist() == [3, 3, 1, 1, 2, 2]
    assert result["episode_return"].tolist() == [0, 3, 1, 2, 4, 6]
    assert result["info", "success"].tolist() == [False, False, False, True, True, False]
    assert result["info", "seed"].tolist() == list(range(7, 13))


@pytest.mark.parametrize("in_workers", [False, True])
def test_a_restart_replays_the_lost_episode_with_its_seed_and_task(in_workers, tmp_path):
    faults = [(phase, how) for phase in ("reset", "step") for how in ("raise", "exit")]
    tasks = [{"length": 2}, {"length": 3}]
    tasks += [{"length": 2, "fault": (*fault, tmp_path / "-".join(fault))} for fault in faults]
    with AsyncEnvPool(Level, 1, num_envs=2, max_restarts=4, info_keys=["seed"]) as pool:
        found = [pool.evaluate(None, 2, tasks, seed=3, in_workers=in_workers) for _ in range(2)]
        assert pool.stats().restarts == 4
    assert (found[0] == found[1]).all()
    assert found[0]["info", "seed"].tolist() == list(range(3, 15))
    assert found[0]["episode_length"].tolist() == [2, 2, 3, 3] + [2] * 8


@pytest.mark.parametrize("in_workers", [False, True])
def test_each_agent_of_a_zero_sum_game_has_its_own_return(in_workers):
    with AsyncEnvPool(ZeroSum, 0, num_envs=2) as pool:
        result = pool.evaluate(None, 3, in_workers=in_workers)
    assert result["episode_return"].tolist() == [0] * 3
    assert result["agents", "episode_return"].tolist() == [[2, -2]] * 3


def test_bad_tasks_and_faults_are_named(tmp_path):
    with AsyncEnvPool(Level, 0, num_envs=2) as pool:
        pool.reset(options={"length": 5})
        for tasks, kind in [
            ({"length": 1}, TypeError),
            (iter([None]), TypeError),
            ([7], TypeError),
            ([], ValueError),
        ]:
            with pytest.raises(kind, match="(?i)task"):
                pool.evaluate(None, 1, tasks)
        assert len(pool.step([0, 0])) == 2
        tasks = [{"length": 1}, {"length": 2, "fault": ("step", "raise", tmp_path / "struck")}]
        with pytest.raises(EnvError, match=r"(?s)playing task 1 \(repeat 0\).*need a reset"):
            pool.evaluate(None, 2, tasks)
        assert pool.evaluate(None, 2, tasks)["episode_length"].tolist() == [1, 1, 2, 2]
    with (
        AsyncEnvPool("CartPole-v1", 0, num_envs=2, batched=True) as pool,
        pytest.raises(PoolStateError, match="tasks"),
    ):
        pool.evaluate(None, 1, [None])


@pytest.mark.parametrize("in_workers", [False, True])
def test_a_policy_with_state_for_the_whole_batch_is_pointed_to_env_index(in_workers):
    def policy(td):
        return (torch.zeros(3, 4) + td["observation"]).sum(1) > 0

    with (
        AsyncEnvPool("CartPole-v1", 0, num_envs=3) as pool,
        pytest.raises((RuntimeError, EnvPoolError)) as raised,
    ):
        pool.evaluate(policy, 3, seed=0, in_workers=in_workers)
    assert "td['env_index']" in raised.value.__notes__[0]


def test_an_array_that_tensordict_does_not_know_is_named():
    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return np.zeros(2, int)

    with AsyncEnvPool("CartPole-v1", 0, num_envs=2) as pool:
        assert pool.rollout(1, lambda td: Foreign()).shape == (2, 1)
        with pytest.raises(SpecError, match="Foreign"):
            pool.rollout(1, lambda td: td.set("action", Foreign()))


def test_a_slow_parent_does_not_blame_a_rebuild_for_a_later_fault(tmp_path, monkeypatch):
    def note_late(*arguments):
        time.sleep(0.05)
        note(*arguments)

    note = Restarts.note_rebuild
    monkeypatch.setattr(Restarts, "note_rebuild", note_late)
    test_a_restart_replays_the_lost_episode_with_its_seed_and_task(True, tmp_path)
