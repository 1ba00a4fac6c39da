import os
import signal
import time
from functools import partial

import psutil
import pytest
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, EnvError, SpecError, WorkerDiedError
from tests.engine.faulty import Faulty, strike
from tests.engine.test_faults import FAULTS
from tests.processes import eventually, is_gone
from tests.toy_envs import CountingEnv, Echo, Hooked


def kill(pool, worker):
    pid = pool.worker_pids[worker]
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: is_gone(pid))


@pytest.mark.parametrize(("min_get", "start_method"), [(None, "forkserver"), (1, "spawn")])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_lost_env_yields_one_marked_transition(fault, min_get, start_method, tmp_path, caplog):
    make = partial(Faulty, fault, "step", tmp_path / "once")
    options = {"max_restarts": 1, "step_timeout": 0.5, "start_method": start_method}
    with AsyncEnvPool(make, 2, num_envs=4, **options) as pool:
        batch = pool.rollout(40, lambda td: [2] * len(td), min_get=min_get)
        assert pool.stats().restarts == 1
    after = batch["next"]
    lost = after["restarted"][..., 0]
    assert lost.sum(1).tolist() == ([0, 1, 0, 0] if FAULTS[fault][0] is EnvError else [1, 1, 0, 0]) or (
        # At its own pace, env 0 may have finished the rollout before its worker ended.
        min_get and lost.sum(1).tolist() == [0, 1, 0, 0]
    )
    assert batch["observation"][1, :4, 0].tolist() == [0, 1, 0, 1]
    assert after["observation"][lost].tolist() == batch["observation"][lost].tolist()
    assert after["truncated"][..., 0].equal(lost) and after["done"][..., 0].equal(lost)
    assert not after["terminated"].any()
    assert after["reward"][..., 0].equal(2.0 * ~lost)
    assert batch["is_init"][:, 1:, 0].equal(lost[:, :-1])
    assert [record.getMessage()[:27] for record in caplog.records] == ["Restart 1 of 1 for worker 0"]


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_idle_and_uncollected_envs_are_lost_once_too(victim):
    with AsyncEnvPool(CountingEnv, 1, num_envs=2, max_restarts=1) as pool:
        pool.send(pool.rand_action(pool.reset())[:1])
        assert pool.get_attr("count") == [1, 0]
        worker = psutil.Process(pool.worker_pids[0])
        (worker if victim == "worker" else worker.parent()).kill()
        assert eventually(lambda: is_gone(worker.pid))
        assert pool.get_attr("count") == [0, 0]
        transition, _ = pool.recv()
        assert transition["next", "observation"][0, 0] == 1 and not transition["next", "restarted"].any()
        after = pool.rollout(3)["next"]
    assert after["restarted"][..., 0].tolist() == [[True, False, False]] * 2
    assert after["observation"][..., 0].tolist() == [[1, 1, 2], [0, 1, 2]]


def test_no_half_written_row_gets_through(tmp_path):
    class Torn(dict):
        def __getitem__(self, key):
            return strike("SIGKILL") if key == "z" else super().__getitem__(key)

    class Tearing(Echo):
        def step(self, action):
            self.steps = getattr(self, "steps", 0) + 1
            observation = Torn(action) if self.steps == 2 and self.first["z"] else action
            return observation, 1.0, False, False, {"lives": 3}

    space = spaces.Dict(a=spaces.Discrete(9), text=spaces.Text(3), z=spaces.Discrete(9))
    firsts = [{"first": {"a": 0, "text": "new", "z": z}} for z in (0, 1)]
    with AsyncEnvPool(
        partial(Tearing, space), 1, num_envs=2, env_kwargs=firsts, max_restarts=1, info_keys=["lives"]
    ) as pool:
        pool.reset()
        pool.step({"a": [1, 1], "text": ["one"] * 2, "z": [1, 1]})
        transition, following = pool.step_and_maybe_reset({"a": [2, 2], "text": ["two"] * 2, "z": [2, 2]})
    last = transition["next", "observation"]
    assert (last["a"].tolist(), list(last["text"]), last["z"].tolist()) == ([1, 1], ["one"] * 2, [1, 1])
    assert not transition["next", "info", "_lives"].any()
    assert list(following["observation", "text"]) == ["new"] * 2


def test_new_envs_get_fresh_repeatable_seeds_and_their_attributes():
    def run():
        with AsyncEnvPool("CartPole-v1", 1, num_envs=2, max_restarts=2) as pool:
            starts = [pool.reset(seed=0)["observation"]]
            pool.set_attr("gravity", 1.0)
            pool.set_attr("gravity", 2.0, [1])
            for _ in range(2):
                kill(pool, 0)
                starts.append(pool.step_and_maybe_reset([0, 0])[1]["observation"])
            assert pool.get_attr("gravity") == [1.0, 2.0]
        return [tuple(row) for start in starts for row in start.tolist()]

    first = run()
    assert len(set(first)) == 6 and run() == first


def test_without_autoreset_a_lost_step_ends_the_episode():
    with AsyncEnvPool(CountingEnv, 1, max_restarts=1) as pool:
        pool.rollout(2)
        kill(pool, 0)
        after = pool.step([1])["next"]
        assert after["restarted"].item() and after["observation"][0, 0] == 2
        assert pool.rollout(1)["next", "observation"][0, 0, 0] == 1


@pytest.mark.parametrize("place", ["reset", "call"])
@pytest.mark.parametrize("fault", ["exception", "SIGKILL"])
def test_a_failed_reset_is_repeated_but_a_failed_call_is_raised(fault, place, tmp_path):
    with AsyncEnvPool(partial(Faulty, fault, place, tmp_path / "once"), 2, max_restarts=1) as pool:
        assert pool.reset(seed=5)["observation"][:, :2].tolist() == [[0, 0], [0, 1]]
        assert pool.get_attr("resets", 1)[0][-1] == (6, None)
        if place == "call":
            with pytest.raises(FAULTS[fault][0], match="still usable"):
                pool.call("visit", "call")
        assert pool.call("visit", "call") == [None, None]
        assert pool.rollout(2)["next", "restarted"].sum() == ((fault, place) == ("SIGKILL", "call"))


@pytest.mark.parametrize(("fault", "kind"), [("exception", EnvError), ("SIGKILL", WorkerDiedError)])
def test_the_error_is_raised_once_the_restarts_are_used_up(fault, kind):
    with AsyncEnvPool(partial(Faulty, fault, "step"), 2, max_restarts=2) as pool:
        assert pool.rollout(5)["next", "restarted"][1, :, 0].tolist() == [False, True, False, True, False]
        with pytest.raises(kind):
            pool.rollout(1)
        assert pool.stats().restarts == 2


def test_a_spec_error_never_restarts():
    with AsyncEnvPool(lambda: Hooked(lambda env, result: (None, *result[1:])), 1, max_restarts=3) as pool:
        with pytest.raises(SpecError):
            pool.rollout(1)
        assert pool.stats().restarts == 0


@pytest.mark.parametrize("kind", [SpecError, EnvError])
def test_a_replacement_must_build_and_match_the_schema(kind, tmp_path):
    def make():
        is_second = (tmp_path / "built").exists()
        (tmp_path / "built").touch()
        if is_second and kind is EnvError:
            strike("exception")
        return Echo(spaces.Box(0, 1, (1 + is_second,)))

    with AsyncEnvPool(make, 1, max_restarts=3) as pool:
        pool.reset()
        kill(pool, 0)
        for _ in range(2):
            with pytest.raises(kind, match="differ in 'observation'|could not be rebuilt"):
                pool.rollout(1)
        assert pool.stats().restarts == (1 if kind is SpecError else 3)


def test_first_ready_calls_go_on_while_a_worker_is_rebuilt(tmp_path):
    def make(env_index):
        while (tmp_path / "closed").exists():
            time.sleep(0.01)
        return CountingEnv(env_index=env_index)

    with AsyncEnvPool(make, 2, max_restarts=1) as pool:
        td = pool.reset()
        pool.set_attr("ballast", bytes(1_000_000))
        (tmp_path / "closed").touch()
        kill(pool, 1)
        for _ in range(200):
            pool.send(pool.rand_action(td))
            _, td = pool.recv()
            assert td["env_index"].tolist() == [0]
        (tmp_path / "closed").unlink()
        assert pool.recv()[0]["next", "restarted"].tolist() == [[True]]


def test_evaluation_leaves_out_an_episode_that_a_restart_cut_short(tmp_path):
    def make(env_index):
        env = Faulty("SIGKILL", "step", tmp_path / "once", env_index)
        env.episode_length = 4
        return env

    with AsyncEnvPool(make, 2, max_restarts=1) as pool:
        assert pool.evaluate(None, 4)["episode_length"].tolist() == [4] * 4


def test_an_env_that_cannot_close_is_rebuilt_all_the_same(tmp_path, caplog):
    class Disconnected(Faulty):
        def step(self, action):
            self.is_broken = True
            result = super().step(action)
            self.is_broken = False
            return result

        def close(self):
            if self.is_broken:
                raise ConnectionError("no simulator")

    make = partial(Disconnected, "exception", "step", tmp_path / "once")
    with AsyncEnvPool(make, 1, num_envs=2, max_restarts=1) as pool:
        assert pool.rollout(4)["next", "restarted"].sum((1, 2)).tolist() == [0, 1]
    assert "no simulator" in caplog.text
