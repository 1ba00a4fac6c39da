import os
import signal
import warnings

import pytest
import torch

from envpool_svc import AsyncEnvPool, ReplayBuffer
from envpool_svc.replay.saved import RunWriter
from tests.envs.foreign import Shifts, Talkers
from tests.replay.labelled import Labelled
from tests.replay.model import plain
from tests.replay.test_buffer import by_index


def first_ready(pool, steps):
    pool.send(pool.rand_action(pool.reset(seed=0)))
    while steps > 0:
        transitions, inputs = pool.recv()
        yield transitions
        pool.send(pool.rand_action(inputs))
        steps -= len(transitions)


def rollouts(pool, steps):
    for _ in range(steps // (4 * pool.num_envs)):
        yield pool.rollout(4)


@pytest.mark.parametrize("collect", [first_ready, rollouts])
def test_returns_and_slices_stay_in_one_episode_of_one_env(collect, tmp_path):
    settings = {"capacity": 211, "n_step": 3, "gamma": 0.5, "seed": 0}
    buffer = ReplayBuffer(**settings)
    with AsyncEnvPool(Labelled, num_workers=4) as pool, RunWriter(tmp_path) as run:
        # The second collection of first-ready steps begins with a reset in mid-episode.
        for steps in (200, 100):
            for transitions in collect(pool, steps):
                buffer.extend(transitions)
                run.append(transitions)
    sample = buffer.sample(2000)
    assert plain(sample) == plain(ReplayBuffer.load(tmp_path, **settings).sample(2000))
    now, later = sample["observation"], sample["next", "observation"]
    taken = later[:, 2] - now[:, 2]
    assert torch.equal(now[:, :2], later[:, :2])
    assert set(taken.tolist()) == {1, 2, 3}
    assert torch.equal(sample["next", "reward"][:, 0], 2 - 2 * 0.5**taken)
    terminal = (later[:, 2] == 5 + later[:, 0]) & (later[:, 0] % 2 == 0)
    assert torch.equal(sample["discount"][:, 0], 0.5**taken * ~terminal)
    slices = buffer.sample_slices(5, 200)["observation"]
    assert (slices.diff(dim=1) == torch.tensor([0, 0, 1])).all()


def test_minigrid_missions_stay_with_their_frames(tmp_path):
    pytest.importorskip("minigrid")
    env_id = "minigrid:MiniGrid-Fetch-5x5-N2-v0"
    with AsyncEnvPool(env_id, num_workers=0, num_envs=3, env_kwargs={"max_steps": 6}) as pool:
        pool.reset(seed=0)
        rollout = pool.rollout(20)
    buffer = ReplayBuffer(60, seed=0)
    buffer.extend(rollout)
    buffer.save(tmp_path)
    sample = ReplayBuffer.load(tmp_path).sample(60)
    for key in ("observation", ("next", "observation")):
        missions = [mission for row in rollout[key].get("mission").tolist() for mission in row]
        assert len(set(missions)) > 3
        assert sample[key].get("mission").tolist() == [missions[index] for index in sample["index"]]
        assert torch.equal(sample[key]["image"], rollout[key]["image"].flatten(0, 1)[sample["index"]])


def test_pong_frames_take_little_more_than_half_the_naive_bytes():
    pytest.importorskip("ale_py")
    buffer, written = ReplayBuffer(150, seed=0), []
    with AsyncEnvPool("ale_py:ALE/Pong-v5", num_workers=2) as pool:
        for transitions in first_ready(pool, 200):
            buffer.extend(transitions)
            written.append(transitions)
    assert buffer.nbytes <= 0.55 * 150 * 2 * 210 * 160 * 3
    sample = buffer.sample(100)
    for key in ("observation", ("next", "observation")):
        assert torch.equal(sample[key], torch.cat([each[key] for each in written])[sample["index"]])


def test_a_step_lost_to_a_dead_worker_is_never_sampled():
    buffer = ReplayBuffer(20, n_step=3, gamma=0.5, seed=0)
    with AsyncEnvPool(Labelled, num_workers=1, max_restarts=1) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        buffer.extend(pool.rollout(2))
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        rollout = pool.rollout(3)
        buffer.extend(rollout)
    assert rollout["next", "restarted"].flatten().tolist() == [True, False, False]
    assert by_index(buffer, ("next", "restarted")) == [[False]] * 4
    assert by_index(buffer, "discount") == [[0.25], [0.5], [0.25], [0.5]]


def test_agents_that_leave_and_join_get_their_own_returns():
    def policy(td):
        return td.set(("agents", "action"), torch.zeros(len(td), 3, dtype=torch.int64))

    buffer = ReplayBuffer(4, n_step=3, gamma=0.5, seed=0)
    with AsyncEnvPool(Shifts, 0) as pool:
        buffer.extend(pool.rollout(4, policy))
    assert buffer.sample(5)["next", "agents"].batch_size == (5, 3)
    assert buffer.sample_slices(2, 5)["agents", "observation"].batch_size == (5, 2, 3)
    assert by_index(buffer, ("next", "agents", "reward"))[:2] == [[[10], [35], [22.5]], [[0], [35], [52.5]]]
    assert by_index(buffer, ("next", "agents", "terminated"))[0] == [[True], [False], [False]]
    assert by_index(buffer, "discount") == [[0.125], [0.125], [0.25], [0.5]]


def test_the_texts_of_a_group_of_agents_are_saved(tmp_path):
    buffer = ReplayBuffer(1)
    with AsyncEnvPool(Talkers, 0) as pool:
        buffer.extend(pool.rollout(1))
    buffer.save(tmp_path)
    (texts,) = ReplayBuffer.load(tmp_path).sample(1)["agents"].get("observation").tolist()
    assert (texts.dtype, texts.tolist()) == (object, ["a", "b"])


def test_a_carried_state_is_as_many_steps_on_as_the_observation():
    def policy(td):
        td["next", "memory"] = td.get("memory", torch.zeros(len(td), 2)) + 1
        return td.set("action", torch.zeros(len(td), dtype=torch.int64))

    buffer, early = ReplayBuffer(11, n_step=3, seed=0), ReplayBuffer(11)
    with AsyncEnvPool(Labelled, 0, num_envs=2) as pool:
        early.extend(pool.rollout(1, policy))
        for _ in range(3):
            buffer.extend(rollout := pool.rollout(3, policy))
    with pytest.raises(KeyError, match="'memory' is a carried state"):
        early.extend(rollout)
    sample = buffer.sample(50)
    taken = (sample["next", "observation"] - sample["observation"])[:, 2]
    assert set(taken.tolist()) == {1, 2, 3}
    assert torch.equal((sample["next", "memory"] - sample["memory"])[:, 0], taken)
