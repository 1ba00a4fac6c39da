"""Rollouts in which the policy acts for one group while the workers step the others."""

import json
import os
import random
import time
from functools import partial

import numpy as np
import pytest
import torch

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError, WorkerTimeoutError
from envpool_svc.engine._units import Units
from envpool_svc.protocol import signals
from tests.pool.device_envs import Frames, Scenes, assert_same
from tests.toy_envs import CountingEnv, Hooked


@pytest.fixture(autouse=True)
def workers_record_short_rollouts(monkeypatch):
    monkeypatch.setattr("envpool_svc.pool.rollouts._rollout._MIN_SHARED_STEPS", 2)


def recurrent(td):
    memory = td.get("memory", torch.zeros(len(td)))
    td["action"] = (memory + td["env_index"]).long() % 3
    td["next", "memory"] = memory + 1
    td["note"] = [f"env {env}" for env in td["env_index"].tolist()]
    return td


@pytest.mark.parametrize(
    ("make", "workers", "options"),
    [(Scenes, 0, {}), (Scenes, 2, {}), (Frames, 7, {}), (Scenes, 2, {"concurrent": True})],
)
def test_a_grouped_rollout_equals_the_plain_one(make, workers, options):
    def play(pool, groups):
        pool.reset(seed=0)
        return [
            pool.rollout(steps, policy, groups=groups) for policy in (recurrent, None) for steps in (9, 1)
        ]

    with AsyncEnvPool(make, 0, num_envs=7) as serial:
        expected = play(serial, 1)
    with AsyncEnvPool(make, workers, num_envs=7, **options) as pool:
        for groups in (1, 2, 3):
            assert_same(play(pool, groups), expected)


def test_groups_of_batched_envs_are_whole_workers():
    asked = []

    def policy(td):
        asked.append(td["env_index"].tolist())
        return td["observation"][:, 2] > 0

    with AsyncEnvPool("CartPole-v1", 3, num_envs=6, batched=True) as pool:
        found = [(pool.reset(seed=0), pool.rollout(90, policy, groups=groups))[1] for groups in (2, 1)]
        with pytest.raises(ValueError, match="groups=4 .* one batched env.* there are 3"):
            pool.rollout(1, groups=4)
    assert_same(found[:1], found[1:])
    assert found[0]["next", "done"].any() and asked[:180] == [[0, 1, 4, 5], [2, 3]] * 90


def test_groups_of_whole_workers_are_even():
    shares = [range(2), range(2, 3), range(3, 4)]
    assert [group.tolist() for group in Units(shares).split(2)] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"min_get": 1}, {"in_workers": True}])
@pytest.mark.parametrize("answer", [lambda td: td["action"], lambda td: td.select("action")])
def test_a_policy_that_returns_only_actions_gets_its_state_back(options, answer):
    with AsyncEnvPool(Scenes, 0, num_envs=2) as pool:
        batch = pool.rollout(4, lambda td: answer(recurrent(td)), **options)
    assert batch["action"].tolist() == [[0, 1, 2, 0], [1, 2, 0, 1]] and "memory" not in batch


def test_groups_are_even_and_each_has_a_run_of_every_workers_envs():
    chance = random.Random(0)
    for _ in range(200):
        count, workers = chance.randint(1, 5), chance.randint(1, 6)
        envs = chance.randint(count * workers, 60)
        shares = [range(part[0], part[-1] + 1) for part in np.array_split(range(envs), workers)]
        groups = [group.tolist() for group in Units(shares).split(count)]
        assert sorted(env for group in groups for env in group) == list(range(envs))
        assert {len(group) for group in groups} <= {envs // count, -(-envs // count)}
        for part in ([env for env in group if env in share] for group in groups for share in shares):
            assert part == list(range(part[0], part[-1] + 1))


def test_what_cannot_go_with_groups_is_refused_before_any_env_is_touched():
    with AsyncEnvPool(CountingEnv, 0, num_envs=3) as pool:
        for options, text in [
            ({"groups": 4}, "fewer than 4 envs"),
            ({"groups": 0}, "groups"),
            ({"groups": 2, "min_get": 1}, "groups cannot go with min_get"),
            ({"groups": 2, "in_workers": True}, "groups cannot go with in_workers"),
        ]:
            with pytest.raises(ValueError, match=text):
                pool.rollout(2, **options)
        assert pool.get_attr("resets") == [[]] * 3


@pytest.mark.skipif(not signals.IS_AVAILABLE, reason="needs x86-64")
def test_one_group_steps_while_the_policy_acts_for_the_other_with_no_packet(tmp_path, monkeypatch):
    turns, packets = [], []

    def policy(td):
        turns.append(td["env_index"].tolist())
        # The other group's latest step must finish while this call lasts.
        while sum(env.steps for env in pool.stats().envs) < 2 * (len(turns) - 1):
            time.sleep(0.001)
        if len(turns) == 4:
            send = os.write
            monkeypatch.setattr(os, "write", lambda fd, data: packets.append(data) or send(fd, data))
        return [0, 0]

    with AsyncEnvPool(CountingEnv, 2, num_envs=4) as pool, pool.trace(tmp_path / "trace.json"):
        pool.rollout(8, policy, groups=2)
        assert not packets and turns == [[0, 2], [1, 3]] * 8
        assert pool.stats().phases["waiting"].count == 16
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "step" for event in events) == 32


@pytest.mark.parametrize("fault", ["raise", "die", "hang"])
def test_a_restart_marks_one_row_of_each_lost_env(fault, tmp_path):
    def on_step(env, result):
        if (env.index, env.count) == (1, 3) and not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            {"raise": lambda: 1 / 0, "die": lambda: os._exit(1), "hang": lambda: time.sleep(60)}[fault]()

    timeout = 1.0 if fault == "hang" else None
    with AsyncEnvPool(partial(Hooked, on_step), 2, num_envs=4, max_restarts=1, step_timeout=timeout) as pool:
        batch = pool.rollout(6, lambda td: [1, 1], groups=2)
    counts, marks = batch["next", "observation"][..., 0].tolist(), batch["next", "restarted"][..., 0]
    whole = [1, 2, 3, 4, 5, 6]
    assert counts == [whole if fault == "raise" else [1, 2, 3, 3, 1, 2], [1, 2, 2, 1, 2, 3], whole, whole]
    assert marks.nonzero().tolist() == [[0, 3]] * (fault != "raise") + [[1, 2]]


def test_after_an_error_the_other_envs_steps_are_kept_and_a_hang_is_named():
    def on_step(env, result):
        if (env.index, env.count, len(env.resets)) == (0, 3, 1):
            raise RuntimeError("boom")
        time.sleep(60 * (env.count == 6))

    with AsyncEnvPool(partial(Hooked, on_step), 1, num_envs=4, step_timeout=1) as pool:
        with pytest.raises(EnvError, match="boom"):
            pool.rollout(5, groups=2)
        transition, _ = pool.recv(3)
        assert sorted(transition["observation"][:, :2].tolist()) == [[2, 1], [2, 2], [2, 3]]
        assert transition["action"].tolist() == transition["next", "observation"][:, 2].tolist()
        assert pool.rollout(1, groups=2)["step_count"].flatten().tolist() == [0, 3, 3, 3]
        with pytest.raises(WorkerTimeoutError, match="env 1"):
            pool.rollout(5, groups=2)


@pytest.mark.parametrize("call", ["reset", "step_and_maybe_reset", "rollout", "recv"])
def test_a_policy_cannot_move_the_envs_of_its_rollout(call):
    def policy(td):
        with pytest.raises(PoolStateError, match="cannot step, reset or load the envs during rollout"):
            getattr(pool, call)(
                *{"step_and_maybe_reset": [pool.rand_action(td)], "rollout": [1]}.get(call, [])
            )
        return [0]

    with AsyncEnvPool(CountingEnv, 0, num_envs=2) as pool:
        assert pool.rollout(3, policy, groups=2)["step_count"][..., 0].tolist() == [[0, 1, 2]] * 2


def test_a_fork_in_the_policy_loses_no_row():
    def policy(td):
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        return recurrent(td)

    with AsyncEnvPool(Frames, 2, num_envs=4) as pool:
        found = [(pool.reset(), pool.rollout(4, each, groups=2))[1] for each in (policy, recurrent, policy)]
    assert_same(found[::2], [found[1]] * 2)
