"""Steps that are started and finished in shared memory, with no packet in either direction."""

import os
import random
import signal
import time

import pytest
import torch

from envpool_svc import AsyncEnvPool, EnvError
from envpool_svc.engine.transports.local import _transport as _local
from tests.toy_envs import CountingEnv, Hooked


def test_results_come_in_the_order_in_which_they_finished_while_the_caller_was_away(tmp_path):
    order = [2, 0, 3, 1]

    def await_turn(env, result):
        while (place := order.index(env.index)) and not (tmp_path / str(place - 1)).exists():
            time.sleep(0.005)

    with AsyncEnvPool(lambda env_index: Hooked(await_turn, env_index=env_index), 4) as pool:
        pool.send(pool.rand_action(pool.reset()))
        for place, env in enumerate(order):
            while not pool.stats().envs[env].steps:
                time.sleep(0.005)
            (tmp_path / str(place)).touch()
        assert [pool.recv(1, max_get=1)[1]["env_index"].item() for _ in order] == order


@pytest.mark.parametrize(("num_envs", "num_workers"), [(2, 2), (7, 3), (12, 12)])
def test_no_wake_up_is_lost_and_each_step_is_taken_once(monkeypatch, num_envs, num_workers):
    chance, counts = random.Random(0), [0] * num_envs
    with AsyncEnvPool(CountingEnv, num_workers, num_envs=num_envs) as pool, monkeypatch.context() as patch:
        idle = pool.reset()["env_index"].tolist()
        # The periodic check would otherwise make up for a lost wake-up.
        patch.setattr(_local, "CHECK_SECONDS", 3600)
        for _ in range(600):
            chance.shuffle(idle)
            cut = chance.choice([len(idle), chance.randint(1, len(idle))])
            sent, idle = idle[:cut], idle[cut:]
            pool.send({"env_index": torch.tensor(sent), "action": torch.tensor(sent) % 3})
            _, td = pool.recv(chance.randint(1, num_envs - len(idle)))
            for count, env, action in td["observation"].long().tolist():
                counts[env] += 1
                assert (count, action) == (counts[env], env % 3)
                idle.append(env)


@pytest.mark.parametrize(("num_envs", "num_workers"), [(2, 2), (12, 12)])
def test_no_wake_up_is_lost_in_lockstep(monkeypatch, num_envs, num_workers):
    chance = random.Random(0)
    with AsyncEnvPool(CountingEnv, num_workers, num_envs=num_envs) as pool, monkeypatch.context() as patch:
        td = pool.reset()
        patch.setattr(_local, "CHECK_SECONDS", 3600)
        for count in range(1, 1200):
            # Pauses on either side make the other stop polling, and go to sleep.
            if count % 100 == 0:
                pool.set_attr("sleep", chance.choice([0, 0.002]))
            time.sleep(0.003 * (chance.random() < 0.1))
            _, td = pool.step_and_maybe_reset(pool.rand_action(td))
            assert td["observation"][:, 0].tolist() == [count] * num_envs


def test_a_step_in_which_every_env_fails_finishes_no_other_step():
    def on_step(env, result):
        if env.index == 0:
            raise ValueError("no such joint")
        time.sleep(0.2)
        return result[0], 7.0, *result[2:]

    with AsyncEnvPool(lambda env_index: Hooked(on_step, env_index=env_index), 1, num_envs=2) as pool:
        pool.reset()
        for env in (0, 1):
            pool.send(pool.rand_action(pool.observe([env])))
        with pytest.raises(EnvError, match="no such joint"):
            pool.recv()
        assert pool.recv()[0]["next", "reward"].tolist() == [[7]]


def test_a_step_from_before_ctrl_c_does_not_answer_for_a_lease():
    class Slow(CountingEnv):
        def step(self, action):
            if action:
                os.kill(caller, signal.SIGINT)
                time.sleep(0.3)  # The lease asks for its reset meanwhile.
            return super().step(action)

        def reset(self, **arguments):
            time.sleep(0.1)
            return super().reset(**arguments)

    caller = os.getpid()
    with AsyncEnvPool(Slow, 1) as pool:
        pool.reset()
        pool.step_and_maybe_reset(torch.zeros(1, dtype=torch.int64))
        with pytest.raises(KeyboardInterrupt):
            pool.step_and_maybe_reset(torch.ones(1, dtype=torch.int64))
        with pool.lease() as env:
            assert [env.reset()[0][0], env.step(0)[0][0], env.step(0)[0][0]] == [0, 1, 2]
