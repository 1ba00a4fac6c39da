import itertools

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import NonTensorStack

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError, ReplayBuffer, SpecError, WorkerDiedError
from tests.agents.envs import Agent, AsyncAgent


def echo(td):
    return list(td["observation"])


def by_play(episodes):
    found = [((int(e["task_index"][0]), int(e["repeat_index"][0])), e) for e in episodes]
    assert len(found) == len(dict(found))
    return dict(found)


@pytest.mark.parametrize(
    ("make", "num_workers", "concurrent"), [(Agent, 0, False), (Agent, 2, False), (AsyncAgent, 2, True)]
)
def test_each_repeat_of_each_task_is_one_whole_episode_and_one_reset(make, num_workers, concurrent):
    lengths = np.random.default_rng(0).integers(1, 12, 15).tolist()
    with AsyncEnvPool(make, num_workers, num_envs=4, concurrent=concurrent) as pool:
        played = by_play(pool.episodes(echo, [{"length": n} for n in lengths], repeats=2, seed=10))
        assert sum(pool.get_attr("resets")) == 30
        assert pool.stats().steps == 2 * sum(lengths)
        with pytest.raises(PoolStateError, match="reset"):
            pool.step(["a"] * 4)
    assert sorted(played) == list(itertools.product(range(15), range(2)))
    for (task, _), episode in played.items():
        steps = lengths[task]
        assert episode.batch_size == episode["task_index"].shape == (steps,)
        assert (
            list(episode["observation"])
            == list(episode["next", "observation"])
            == [f"seed {10 + task}"] * steps
        )
        assert episode["step_count"][:, 0].tolist() == list(range(steps))
        assert episode["is_init"][:, 0].tolist() == [True] + [False] * (steps - 1)
        assert episode["next", "done"][:, 0].tolist() == [False] * (steps - 1) + [True]


def test_an_ordinary_env_gives_gymnasiums_own_episodes_whatever_the_pool():
    runs = []
    for num_workers, num_envs in ((0, 1), (2, 5)):
        with AsyncEnvPool("CartPole-v1", num_workers, num_envs=num_envs) as pool:
            runs.append(by_play(pool.episodes(None, [None, {"low": 0.01, "high": 0.02}], repeats=3, seed=4)))
    env, buffer = gymnasium.make("CartPole-v1"), ReplayBuffer(1000, 4)
    for (task, repeat), episode in runs[1].items():
        assert episode["action"].tolist() == runs[0][task, repeat]["action"].tolist()
        seen = [env.reset(seed=4 + task, options={"low": 0.01, "high": 0.02} if task else None)[0]]
        seen += [env.step(action)[0] for action in episode["action"].tolist()]
        np.testing.assert_array_equal(episode["observation"], seen[:-1])
        np.testing.assert_array_equal(episode["next", "observation"], seen[1:])
        buffer.extend(episode)
    assert len({tuple(episode["action"].tolist()) for episode in runs[1].values()}) == 6
    assert len(buffer) == sum(map(len, runs[1].values()))


def test_carried_keys_start_afresh_and_max_steps_truncates():
    def policy(td):
        td["hidden"] = td.get("hidden", torch.zeros(len(td)))
        td["next", "hidden"] = td["hidden"] + 1
        td["action"] = ["go"] * len(td)

    with AsyncEnvPool(Agent, 0, num_envs=2) as pool:
        played = by_play(pool.episodes(policy, [{"length": n} for n in (1, 9, 2, 3)], max_steps=3))
    for task, steps in enumerate((1, 3, 2, 3)):
        episode = played[task, 0]
        assert episode["hidden"].tolist() == list(range(steps))
        assert episode["next", "done"][-1] and episode["next", "truncated"].sum() == (task == 1)


def test_the_policy_sees_min_get_rows_while_that_many_play():
    sizes = []
    with AsyncEnvPool(Agent, 0, num_envs=6, concurrent=True) as pool:
        tasks = [{"length": 3}] * 3
        assert len(list(pool.episodes(lambda td: sizes.append(len(td)) or echo(td), tasks, min_get=5))) == 3
    assert sizes == [3, 3, 3]


@pytest.mark.parametrize("concurrent", [False, True])
def test_tasks_are_read_lazily_and_leaving_early_leaves_the_pool_usable(concurrent):
    counter = itertools.count()
    with AsyncEnvPool("CartPole-v1", 2, num_envs=4, concurrent=concurrent) as pool:
        episodes = pool.episodes(None, (None for _ in counter))
        assert next(counter) == 0
        next(episodes)
        assert next(counter) <= 9
        with pytest.raises(PoolStateError, match="would wait for ever"):
            pool.recv()
        assert pool.rollout(2)["step_count"][:, :, 0].tolist() == [[0, 1]] * 4
        with pytest.raises(PoolStateError, match="cannot go on"):
            list(episodes)
        for _ in pool.episodes(None, itertools.repeat(None)):
            break
        assert sorted(by_play(pool.episodes(None, [None] * 6))) == [(task, 0) for task in range(6)]
        assert list(pool.episodes(None, [])) == []


def test_a_slow_reset_or_step_delays_no_other_task(tmp_path):
    gate = ("wait", str(tmp_path / "gate"))
    tasks = [{"length": 1, "do": gate}, {"length": 1, "first": gate}, *[{"length": 2}] * 5]
    with AsyncEnvPool(Agent, 1, num_envs=3, concurrent=True) as pool:
        episodes = pool.episodes(echo, tasks)
        assert [int(next(episodes)["task_index"][0]) for _ in range(5)] == [2, 3, 4, 5, 6]
        (tmp_path / "gate").touch()
        assert sorted(by_play(episodes)) == [(0, 0), (1, 0)]


def test_an_error_names_its_task():
    with AsyncEnvPool(Agent, 2) as pool:
        for bad in ({"first": "raise"}, {"do": "raise"}):
            with pytest.raises(EnvError, match=r"(?s)the tool broke.*playing task 2 \(repeat 0\).*'raise'"):
                list(pool.episodes(echo, [{"length": 2}, {"length": 2}, bad]))
        with pytest.raises(WorkerDiedError, match="playing task 1"):
            list(pool.episodes(echo, [{"length": 2}, {"first": "exit"}]))


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_restart_marks_a_lost_episode_and_repeats_a_lost_reset(concurrent, tmp_path):
    # Agent's reset needs options, so a reset of the pool's own after the restart would fail.
    tasks = [{"first": "raise"}, {"first": "exit"}, {"length": 2}]
    tasks += [{"length": 2, "do": ("once", str(tmp_path / how), how)} for how in ("raise", "exit")]
    with AsyncEnvPool(Agent, 1, max_restarts=4, concurrent=concurrent) as pool:
        played = by_play(pool.episodes(echo, tasks))
        assert pool.stats().restarts == 4
    marks = [played[task, 0]["next", "restarted"][:, 0].tolist() for task in range(5)]
    assert marks == [[True], [True], [False, False], [False, False], [False, False]]


@pytest.mark.parametrize(
    ("how", "kind", "concurrent"),
    [("raise", EnvError, False), ("exit", WorkerDiedError, False), ("raise", EnvError, True)],
)
def test_a_task_whose_reset_fails_twice_is_an_error_and_spares_the_other_restarts(how, kind, concurrent):
    with AsyncEnvPool(Agent, 1, num_envs=2, max_restarts=9, concurrent=concurrent) as pool:
        with pytest.raises(kind, match=rf"(?s)failed twice.*task 1 \(repeat 0\).*'{how}'.*still usable"):
            list(pool.episodes(echo, [{"length": 2}, {"do": how}]))
        assert len(list(pool.episodes(echo, [{"length": 2}] * 3))) == 3
        assert pool.stats().restarts == 2


def test_a_reset_that_is_lost_twice_to_its_neighbours_is_tried_again(tmp_path):
    # Each of the first two tasks kills the worker once, and the last waits behind them each time.
    tasks = [{"length": 1, "do": ("once", str(tmp_path / name), "exit")} for name in "ab"] + [{"length": 1}]
    with AsyncEnvPool(Agent, 1, num_envs=3, max_restarts=2) as pool:
        played = by_play(pool.episodes(echo, tasks))
        assert pool.stats().restarts == 2
    assert [bool(played[task, 0]["next", "restarted"]) for task in range(3)] == [False] * 3


def test_bad_arguments_are_refused():
    with AsyncEnvPool(Agent, 0) as pool:
        for tasks in ({"length": 1}, "task", 5):
            with pytest.raises(TypeError, match="tasks must be an iterable"):
                pool.episodes(echo, tasks)
        for name in ("repeats", "min_get", "max_steps"):
            with pytest.raises(ValueError, match=name):
                pool.episodes(echo, [], **{name: 0})
        episodes = pool.episodes(echo, [{"length": 1}, 7])
        assert len(next(episodes)) == 1
        with pytest.raises(TypeError, match="Task 1 must be a dict"):
            next(episodes)


def test_the_policy_sees_the_task_and_the_repeat_of_each_row():
    def policy(td):
        return [f"{task}/{repeat}" for task, repeat in zip(td["task_index"], td["repeat_index"], strict=True)]

    with AsyncEnvPool(Agent, 0, num_envs=3) as pool:
        played = by_play(pool.episodes(policy, [{"length": n} for n in (3, 1, 2, 4)], repeats=2))
    assert len(played) == 8
    for (task, repeat), episode in played.items():
        assert set(episode["action"]) == {f"{task}/{repeat}"}


@pytest.mark.parametrize(("num_workers", "max_restarts"), [(0, 0), (1, 9)])
def test_a_marked_error_ends_only_its_own_episode(num_workers, max_restarts):
    def policy(td):
        return [
            "raise" if (task, count) == (2, 1) else "go"
            for task, count in zip(td["task_index"], td["step_count"], strict=True)
        ]

    tasks = [{"length": 2}, {"do": "raise"}, {"length": 5}, {"length": 3}]
    with AsyncEnvPool(Agent, num_workers, num_envs=2, max_restarts=max_restarts) as pool:
        played = by_play(pool.episodes(policy, tasks, on_error="mark"))
    for task, (steps, has_failed) in enumerate([(2, False), (1, True), (2, True), (3, False)]):
        episode, before = played[task, 0], [False] * (steps - 1)
        assert set(episode.keys(True, True)) == set(played[0, 0].keys(True, True))
        assert episode["next", "restarted"][:, 0].tolist() == [*before, has_failed]
        assert episode["next", "done"][:, 0].tolist() == [*before, True]
        assert episode["is_init"][:, 0].tolist() == [True, *before]
        assert ["the tool broke" in text for text in episode["error"]] == [*before, has_failed]
        if has_failed:
            assert episode["next", "truncated"][-1] and episode["next", "reward"][-1] == 0
            assert episode["next", "observation"][-1] == episode["observation"][-1]


def test_a_marked_error_keeps_arrays_and_never_shows_another_tasks_observation():
    with AsyncEnvPool("CartPole-v1", 0) as pool:
        good, bad = pool.episodes(None, [None, {"low": 1, "high": 0}], on_error="mark")
    assert (
        "Lower bound" in bad["error"][0]
        and not bad["observation"].any()
        and not bad["next", "observation"].any()
    )
    assert len(torch.cat([good, bad])) == len(good) + 1


@pytest.mark.parametrize("caller", ["loop", "policy"])
@pytest.mark.parametrize("on_error", ["raise", "mark"])
def test_a_remote_reset_never_splices_an_episode(caller, on_error):
    def move():
        pool.map(lambda env: env.reset(options={"length": 9}), env_indices=[1])

    def policy(td):
        if caller == "policy" and 3 in td["step_count"]:
            move()
        return echo(td)

    with AsyncEnvPool(Agent, 0, num_envs=2) as pool:
        episodes = pool.episodes(policy, [{"length": 1}, {"length": 9}], on_error=on_error)
        assert len(next(episodes)) == 1
        if caller == "loop":
            move()
        with pytest.raises(PoolStateError, match="env 1: a remote call"):
            next(episodes)


def test_mistakes_of_a_policy_are_named():
    async def waiting(td):
        return echo(td)

    def with_tokens(wrap):
        return lambda td: td.set("ids", wrap([[7] * (int(count) + 1) for count in td["step_count"]])).set(
            "action", NonTensorStack(*echo(td))
        )

    with AsyncEnvPool(Agent, 0) as pool:
        for policy, kind, text in [
            (waiting, TypeError, "pool.lease"),
            (lambda td: waiting(td), TypeError, "pool.lease"),
            (lambda td: pool.reset(), PoolStateError, "during episodes"),
            (with_tokens(torch.tensor), SpecError, "NonTensorStack"),
        ]:
            with pytest.raises(kind, match=text):
                list(pool.episodes(policy, [{"length": 2}]))
        (episode,) = pool.episodes(with_tokens(lambda rows: NonTensorStack(*rows)), [{"length": 2}])
    assert list(episode["ids"]) == [[7], [7, 7]]
