import _signal
import asyncio
import contextlib
import os
import signal
import threading
import time

import gymnasium
import pytest
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError, SpecError, WorkerTimeoutError
from envpool_svc.gymnasium import PoolVectorEnv
from tests.agents.envs import Agent, AsyncAgent
from tests.processes import eventually, is_gone


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_data_is_that_of_a_plain_pool(num_workers):
    batches = []
    for concurrent in (False, True):
        with AsyncEnvPool("CartPole-v1", num_workers, num_envs=5, concurrent=concurrent) as pool:
            pool.reset(seed=1)
            batches.append(pool.rollout(60))
    assert batches[0]["next", "done"].any() and (batches[0] == batches[1]).all()


@pytest.mark.parametrize(("make", "num_workers"), [(Agent, 1), (AsyncAgent, 1), (AsyncAgent, 0)])
def test_a_waiting_env_holds_up_no_step_reset_or_call_of_another(make, num_workers, tmp_path):
    gate = str(tmp_path / "gate")
    with AsyncEnvPool(make, num_workers, num_envs=3, concurrent=True) as pool:
        pool.reset(options={})
        pool.send([("wait", gate), "a", "b"])
        assert sorted(pool.recv(2)[0]["env_index"].tolist()) == [1, 2]
        pool.reset(options={}, env_indices=1)
        pool.call("obey", ("touch", gate), env_indices=2)
        assert pool.recv()[0]["env_index"].tolist() == [0]
        threads = pool.get_attr("threads")
    if make is Agent:
        assert [len(own) for own in threads] == [1, 1, 1] and len(set.union(*threads)) == 3


def test_an_async_env_has_one_task_and_its_calls_and_close_are_awaited(tmp_path):
    with AsyncEnvPool(AsyncAgent, 1, num_envs=2, concurrent=True, env_kwargs={"closed": tmp_path}) as pool:
        pool.reset(options={})
        pool.step(["a", "b"])
        pool.set_attr("left", 1)
        assert pool.step(["a", "b"])["next", "done"].all()
        assert pool.call("pause", "x") == ["x", "x"]
        assert [len(own) for own in pool.get_attr("tasks")] == [1, 1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


def test_plain_wrappers_work_round_an_async_env_from_an_async_factory():
    class Counting(gymnasium.Env):
        observation_space = action_space = spaces.Discrete(9)

        async def reset(self, *, seed=None, options=None):
            return 0, {}

        async def step(self, action):
            return action, 1.0, False, False, {}

    async def make():
        return gymnasium.wrappers.TimeLimit(Counting(), 2)

    with AsyncEnvPool(make, 0, concurrent=True) as pool:
        batch = pool.rollout(3, lambda td: td["observation"] + 1)
    assert batch["next", "observation"].tolist() == [[1, 2, 1]]


def test_without_the_flag_the_error_names_it():
    with AsyncEnvPool(AsyncAgent, 0) as pool:
        with pytest.raises(SpecError, match="async def reset.*concurrent=True"):
            pool.reset(options={})
        with pytest.raises(EnvError, match="concurrent=True"):
            pool.call("pause", "x")


def test_a_stuck_async_step_is_cancelled_alone_unless_it_resists(tmp_path):
    with AsyncEnvPool(AsyncAgent, 1, num_envs=2, concurrent=True, step_timeout=0.7) as pool:
        pool.reset(options={})
        with pytest.raises(EnvError, match=r"(?s)step_timeout=0.7.*in pause") as caught:
            pool.step([("run", str(tmp_path / "pid")), "a"])
        assert eventually(lambda: is_gone(int((tmp_path / "pid").read_text())))
        assert caught.value.env_indices == [0] and isinstance(caught.value.__cause__, TimeoutError)
        assert list(pool.recv()[0]["next", "observation"]) == ["a"]
        pool.reset(options={}, env_indices=0)
        assert pool.get_attr("resets") == [2, 1]
        with pytest.raises(WorkerTimeoutError, match=r"(?s)step of env 1.*in pause"):
            pool.step(["a", "resist"])


def test_a_stuck_thread_is_found_while_its_neighbour_goes_on(caplog):
    with AsyncEnvPool(Agent, 1, num_envs=2, concurrent=True, step_timeout=0.7, max_restarts=1) as pool:
        episodes = pool.episodes(lambda td: list(td["observation"]), [{"first": "hang"}, {"length": -1}])
        assert [bool(episode["next", "restarted"][-1]) for episode in episodes] == [True, True]
    assert "step_timeout=0.7" in caplog.text and "step of env 0" in caplog.text and "in obey" in caplog.text


def test_an_interrupt_leaves_no_stale_step(tmp_path):
    gate = tmp_path / "gate"
    with AsyncEnvPool(Agent, 1, num_envs=2, concurrent=True) as pool:
        pool.reset(options={})
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            pool.step([("wait", str(gate)), "old"])
        with pytest.raises(PoolStateError, match="interrupted"):
            pool.step(["a", "b"])
        gate.touch()
        pool.reset(options={})
        assert list(pool.step(["a", "b"])["next", "observation"]) == ["a", "b"]


def test_failures_at_the_start_are_reported(monkeypatch):
    monkeypatch.setattr(os, "kept_env", Agent(), raising=False)  # What a module holds is not copied.
    with pytest.raises(EnvError, match="same object"):
        AsyncEnvPool(lambda: os.kept_env, 0, num_envs=2, concurrent=True)
    with pytest.raises(EnvError, match="worker_init.*ZeroDivisionError"):
        AsyncEnvPool(Agent, 1, num_envs=2, concurrent=True, worker_init=lambda: 1 / 0)


def test_checkpoints_map_and_given_actions_work_and_policies_in_workers_are_refused():
    with AsyncEnvPool("CartPole-v1", 1, num_envs=3, concurrent=True) as pool:
        pool.reset(seed=0)
        state = pool.state_dict()
        first = pool.rollout(30)
        next(pool.episodes(None, [None] * 9))
        pool.load_state_dict(state)
        assert (pool.rollout(30) == first).all()
        assert pool.map(lambda env: env.unwrapped.gravity) == [9.8] * 3
        for call in (
            pool.rollout,
            lambda n, **flag: pool.evaluate(None, n, **flag),
            lambda n, **_: pool.stream(n),
        ):
            with pytest.raises(ValueError, match="concurrent=True"):
                call(2, in_workers=True)
    with contextlib.closing(PoolVectorEnv([Agent] * 2, num_workers=0, concurrent=True)) as envs:
        envs.reset(options={})
        assert envs.step([[1], [2, 3]])[0] == ([1], [2, 3])


def test_a_crash_is_recorded_for_a_plain_env_and_refused_for_an_async_one():
    with AsyncEnvPool(Agent, 1, num_envs=2, concurrent=True, record_crashes=True) as pool:
        with pytest.raises(EnvError) as caught:
            list(pool.episodes(lambda td: list(td["observation"]), [{"length": 1}, {"first": "raise"}]))
    with pytest.raises(ValueError, match="the tool broke"):
        caught.value.reproduce()
    with pytest.raises(EnvError, match="record_crashes cannot replay"):
        AsyncEnvPool(AsyncAgent, 0, concurrent=True, record_crashes=True)


class Fragile(AsyncAgent):
    """Its `reset` arranges what its option says for a moment later, when no call is under way."""

    async def reset(self, *, seed=None, options=None):
        loop, task, self.struck = asyncio.get_running_loop(), asyncio.current_task(), 0

        def strike(times):
            for each in asyncio.all_tasks() if options["all"] else [task]:
                each.cancel()
            self.struck += 1
            if times > 1:
                loop.call_soon(strike, times - 1)

        if options:
            loop.call_later(0.01, strike, options["times"])
        return await super().reset(options={})


def test_an_env_whose_task_is_cancelled_between_calls_fails_and_can_be_reset():
    with AsyncEnvPool(Fragile, 0, concurrent=True) as pool:
        for times, everyone in [(1, False), (5, False), (3, True)]:
            pool.reset(options={"times": times, "all": everyone})
            while pool.get_attr("struck") != [times]:
                time.sleep(0.005)
            for call in (lambda: pool.call("pause", "x"), lambda: pool.step(["a"])):
                with pytest.raises(EnvError, match="cancelled between two of its calls"):
                    call()
            pool.reset(options={})
            assert list(pool.step(["a"])["next", "observation"]) == ["a"]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_grader_whose_alarm_cannot_be_set_is_an_error_and_never_a_score(num_workers):
    before = _signal.signal
    with AsyncEnvPool([Agent, AsyncAgent], num_workers, concurrent=True) as pool:
        for env in range(2):
            pool.reset(options={})
            step = {"action": ["alarm"], "env_index": [env]}
            if env and num_workers:
                # A worker's event loop is on its main thread.
                assert list(pool.step(step)["next", "observation"]) == ["alarm"]
                continue
            with pytest.raises(EnvError, match="timer's signal"):
                pool.step(step)
        with pytest.raises(EnvError, match="timer's signal"):
            pool.call("obey", "alarm", env_indices=0)
        assert pool.call("obey", "sigterm") == ["sigterm"] * 2
    assert _signal.signal is before


def test_a_reset_cancels_the_async_steps_that_episodes_have_left_behind():
    with AsyncEnvPool(AsyncAgent, 0, num_envs=2, concurrent=True) as pool:
        tasks = [{"first": "hang"}, {"length": 1}]
        next(pool.episodes(lambda td: list(td["observation"]), tasks, min_get=2))
        pool.reset(options={})
        assert pool.stats().steps == 1 and list(pool.step(["a", "b"])["next", "observation"]) == ["a", "b"]


def test_gymnasiums_checker_finds_no_fault_with_an_async_env(recwarn):
    class Waiting(gymnasium.Env):
        observation_space = action_space = spaces.Discrete(2)

        async def reset(self, *, seed=None, options=None):
            return 0, {}

    with AsyncEnvPool(lambda: gymnasium.wrappers.PassiveEnvChecker(Waiting()), 0, concurrent=True) as pool:
        pool.reset()
    assert not recwarn
