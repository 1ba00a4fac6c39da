"""Rollouts in the workers, with other libraries' envs, failing resets, kills and Ctrl-C."""

import itertools
import os
import random
import signal
import sys
import threading
import time
import warnings
from contextlib import closing
from functools import partial

import gymnasium
import pytest
import torch
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, EnvError, EnvPoolError
from envpool_svc.pool.tensors._memory import SharedBuffer
from tests.engine.test_lifetime import interrupt_at
from tests.envs.foreign import Shifts
from tests.pool.test_data import same
from tests.processes import is_gone
from tests.templates import pool_with_torch
from tests.toy_envs import CountingEnv, Hooked


def with_and_without_the_flag(pool, policy):
    for flag in (False, True):
        pool.reset(seed=0)
        yield [pool.rollout(7, policy, in_workers=flag), pool.observe()]


def labelled():
    class Labelled(Hooked):
        observation_space = spaces.Dict(numbers=CountingEnv.observation_space, label=spaces.Text(9))

        def observe(self, action):
            return {"numbers": super().observe(action), "label": f"n{self.count}"}

    return Labelled


def counting_calls():
    def policy(td):
        calls = td.get("calls", torch.zeros(len(td), dtype=torch.int64))
        return td.update({"action": calls % 3, ("next", "calls"): calls + 1})

    return policy


def check_chain(batch, length):
    """Check that each row follows from the one before it, in envs of `labelled`. Return the marks."""
    after, counts = batch["next"], batch["step_count"][..., 0]
    lost = after.get("restarted", torch.zeros_like(after["done"]))[..., 0]
    assert batch["observation", "numbers"][..., 0].long().equal(counts)
    assert after["observation", "numbers"][..., 0].long().equal(counts + ~lost)
    for side in (batch, after):
        numbers = side["observation", "numbers"][..., 0].long().tolist()
        assert side.get(("observation", "label")).tolist() == [[f"n{n}" for n in row] for row in numbers]
    assert after["reward"][..., 0].long().equal(batch["action"] * ~lost)
    assert after["done"][..., 0].equal(lost | (counts == length - 1))
    assert counts[:, 1:].equal(((counts + 1) * ~after["done"][..., 0])[:, :-1])
    return lost


def test_agents_and_their_carried_keys_are_as_without_the_flag():
    def policy(td):
        memory = td.get(("agents", "memory"), torch.zeros(len(td), 3))
        return td.update({("agents", "action"): memory.long() % 3, ("next", "agents", "memory"): memory + 1})

    with AsyncEnvPool(Shifts, 0, num_envs=3, validate="full") as pool:
        for each in (None, policy):
            expected, found = with_and_without_the_flag(pool, each)
            assert all(map(same, expected, found))
            assert found[0]["agents"].batch_size == found[0]["next", "agents"].batch_size == (3, 7, 3)


def test_objects_of_the_scripts_own_classes_are_recorded_as_they_were_given():
    class Board:
        def __init__(self, pieces):
            self.pieces = pieces

    class Boards(gymnasium.Space):
        def contains(self, value):
            return True

        def sample(self):
            return Board(7)

        def __eq__(self, other):
            return True

    class Game(gymnasium.Env):
        observation_space = action_space = Boards()

        def reset(self, **_):
            return Board(0), {}

        def step(self, action):
            action.pieces += 1
            return action, 0.0, False, False, {}

    with AsyncEnvPool(Game, 1) as pool:
        batch = pool.rollout(2, in_workers=True)
    found = [batch.get(key).tolist()[0] for key in ("observation", "action", ("next", "observation"))]
    assert [[board.pieces for board in row] for row in found] == [[0, 8], [7, 7], [8, 8]]
    assert type(found[0][0]) is Board


def test_an_output_that_cannot_be_sent_is_an_error_and_the_pool_goes_on():
    def policy(td):
        return td.set("action", td["env_index"] % 3).set_non_tensor("lock", threading.Lock())

    with AsyncEnvPool(partial(labelled(), episode_length=5), 0, num_envs=2) as pool:
        with pytest.raises(EnvPoolError, match="(?s)policy.*lock.*still usable"):
            pool.rollout(2, policy, in_workers=True)
        assert not check_chain(pool.rollout(6, in_workers=True), 5).any()


def test_a_warning_is_issued_in_mid_rollout_and_an_error_filter_ends_it():
    def on_step(env, result):
        time.sleep(0.01)
        if (env.index, len(env.resets), env.count) == (1, 1, 2):
            warnings.warn("the battery is low", stacklevel=1)

    with AsyncEnvPool(partial(Hooked, on_step, episode_length=4), 2) as pool, warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="the battery is low"):
            pool.rollout(4000, in_workers=True)
        assert pool.stats().steps < 4000
        assert pool.rollout(2, in_workers=True).shape == (2, 2)


def kill_soon(pid, chance):
    timer = threading.Timer(chance.uniform(0, 0.03), os.kill, (pid, signal.SIGKILL))
    timer.start()
    return timer


def check_kills(pool, streams):
    chance, policy, kills = random.Random(0), counting_calls(), [0, 0]
    pool.reset()
    rollouts = (pool.rollout(20, policy, in_workers=True) for _ in itertools.count())
    with closing(pool.stream(20, policy) if streams else rollouts) as source:
        batches = [next(source)]
        for _ in range(int(os.environ.get("KILLS", 3))):
            worker = chance.randrange(2)
            kills[worker] += 1
            timer = kill_soon(pid := pool.worker_pids[worker], chance)
            while timer.is_alive() or not is_gone(pid):
                batches.append(next(source))
            batches += [next(source), next(source)]
    batch = torch.cat(batches, 1)
    assert check_chain(batch, 5).sum(1).tolist() == [kills[env // 2] for env in range(4)]
    assert batch["next", "calls"].tolist() == [list(range(1, batch.shape[1] + 1))] * 4


def test_a_kill_at_any_moment_marks_one_row_of_each_of_its_envs():
    options = {"num_envs": 4, "max_restarts": 10**6}
    with pool_with_torch(partial(labelled(), episode_length=5), 2, **options) as pool:
        check_kills(pool, streams=False)
        check_kills(pool, streams=True)


def test_an_evaluation_goes_on_after_a_kill_with_its_carried_keys(tmp_path):
    def on_step(env, result):
        if (len(env.resets), env.count) == (2, 2) and not (tmp_path / "struck").exists():
            (tmp_path / "struck").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    make = partial(Hooked, on_step, episode_length=4)
    with pool_with_torch(make, 1, max_restarts=1) as pool:
        scores = pool.evaluate(counting_calls(), 3, in_workers=True)
    # The actions count up modulo 3, and the episode that was lost took those at 4 and 5.
    assert scores["episode_return"].tolist() == [0 + 1 + 2 + 0, 0 + 1 + 2 + 0, 1 + 2 + 0 + 1]


@pytest.mark.parametrize(("num_workers", "max_restarts"), [(0, 0), (2, 0), (2, 99)])
def test_a_failed_automatic_reset_costs_no_row_if_the_env_is_restarted(num_workers, max_restarts):
    def on_reset(env, result):
        if env.index == 1 and len(env.resets) == 3:
            raise RuntimeError("worn out")

    make = partial(labelled(), None, on_reset, episode_length=3)
    with AsyncEnvPool(make, num_workers, num_envs=4, max_restarts=max_restarts) as pool:
        if not max_restarts:
            with pytest.raises(EnvError, match="(?s)env 1 failed in reset.*worn out.*rollout is dropped"):
                pool.rollout(20, in_workers=True)
        batch = torch.cat([pool.rollout(10, in_workers=True) for _ in "ab"], 1)
        assert not check_chain(batch, 3).any() and batch["is_init"][1, 0]
        assert bool(pool.stats().restarts) == bool(max_restarts)


INTERRUPTED = {
    "rollout": lambda pool, stream: pool.rollout(2, in_workers=True),
    "stream": lambda pool, stream: (next(stream), pool.get_attr("count"), next(stream)),
}


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("name", INTERRUPTED)
def test_the_next_rollout_recovers_from_ctrl_c_at_any_line(name, num_workers):
    with AsyncEnvPool(partial(labelled(), episode_length=5), num_workers, num_envs=2) as pool:
        pool.rollout(2, in_workers=True)
        for line in itertools.count(0, int(os.environ.get("STRIDE", 11 if name == "rollout" else 37))):
            with closing(pool.stream(2)) as stream:
                was_interrupted = interrupt_at(line, partial(INTERRUPTED[name], pool, stream))
            check_chain(torch.cat([pool.rollout(2, in_workers=flag) for flag in (line % 2, False)], 1), 5)
            if not was_interrupted:
                break
    assert line > 100


def test_a_block_that_ctrl_c_left_half_made_is_collected_in_silence(monkeypatch):
    complaints, made = [], []
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)
    line = 0
    while interrupt_at(line, lambda: made.append(SharedBuffer(4096))):
        line += 1
    assert line > 3
    assert [complaint.exc_value for complaint in complaints] == []


def test_each_trial_call_of_a_policy_has_its_own_step_timeout():
    scratch = []

    def policy(td):
        scratch[:] = [td["observation"] * 2]
        time.sleep(0.6)
        return td["env_index"] % 3

    with pool_with_torch(CountingEnv, 1, step_timeout=1.5) as pool:
        assert pool.rollout(2, policy, in_workers=True).shape == (1, 2)
