import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError, PoolTimeoutError
from envpool_svc.protocol import signals
from tests.toy_envs import CountingEnv, Hooked


def gated(folder, held):
    """Return a factory whose envs in `held` finish a step only once the file `open` is in `folder`."""

    def on_step(env, result):
        while env.index in held and not (folder / "open").exists():
            time.sleep(0.005)

    return partial(Hooked, on_step)


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_global_generators_differ_between_envs_and_repeat_under_the_seed(start_method):
    def draw(env, result):
        return np.array([random.random(), np.random.rand(), 0], np.float32), *result[1:]

    with AsyncEnvPool(partial(Hooked, draw, draw), 3, start_method=start_method) as pool:
        unseeded, first, other, again = (pool.reset(seed)["observation"][:, :2] for seed in (None, 0, 5, 0))
        partly = pool.reset(0, env_indices=[0])["observation"][:, :2]
    assert unseeded.unique().numel() == 6
    assert torch.cat([first, other]).unique().numel() == 12
    assert torch.equal(first, again) and torch.equal(partly, first[:1])


def test_torchs_generator_is_seeded_even_if_imported_after_the_reset():
    def draw(env, result):
        import torch

        return torch.rand(3).numpy(), *result[1:]

    with AsyncEnvPool(partial(Hooked, draw), 2) as pool:
        runs = []
        for _ in range(2):
            pool.reset(seed=1)
            runs.append(pool.step([0, 0])["next", "observation"])
    assert torch.equal(*runs) and runs[0].unique().numel() == 6


def test_seeds_and_options_reach_only_their_envs_and_autoresets_invent_none():
    with AsyncEnvPool(partial(CountingEnv, 2), 3, num_envs=8) as pool:
        pool.reset(seed=[9, 9, None, 2**70, 4, 5, 6, 7], options={"level": 1})
        pool.rollout(3)
        td = pool.reset([11, 12], [{"a": 1}, None], env_indices=torch.tensor([6, 1]))
        pool.reset(np.int64(100), env_indices=3)
        assert td["env_index"].tolist() == td["observation"][:, 1].tolist() == [6, 1]
        assert pool.observe()["step_count"][:, 0].tolist() == [1, 0, 1, 0, 1, 1, 0, 1]
        level, auto = {"level": 1}, (None, None)
        assert pool.get_attr("resets", [1, 2, 3, 6]) == [
            [(9, level), auto, (12, None)],
            [(None, level), auto],
            [(2**70, level), auto, (103, None)],
            [(6, level), auto, (11, {"a": 1})],
        ]
        with pytest.raises(ValueError, match="seed has 1 entries, but 8 envs"):
            pool.reset([1])


def test_random_actions_are_one_stream_an_env():
    with AsyncEnvPool(CountingEnv, 0, num_envs=3) as pool:
        td = pool.reset(seed=4)
        assert pool.rand_action(td) is td
        together = torch.stack([td["action"], *(pool.rand_action(td)["action"] for _ in range(299))], 1)
        td = pool.reset(seed=4)
        alone = torch.cat([pool.rand_action(td[2:])["action"] for _ in range(300)])
    assert torch.equal(alone, together[2]) and not torch.equal(together[0], together[1])


def test_misuse_is_refused_at_once():
    with AsyncEnvPool(partial(CountingEnv, 1), 2) as pool:
        assert pool.get_attr("resets") == [[], []]
        for call in (pool.observe, lambda: pool.step([0, 0])):
            with pytest.raises(PoolStateError, match="envs 0-1: not reset yet"):
                call()
        td = pool.rand_action(pool.reset())
        with pytest.raises(PoolStateError, match="0 steps are in flight"):
            pool.recv()
        pool.send(td[:1])
        for call in (lambda: pool.send(td), lambda: pool.step_and_maybe_reset(td), lambda: pool.rollout(1)):
            with pytest.raises(PoolStateError, match="env 0: a step is in flight"):
                call()
        with pytest.raises(PoolStateError, match="needs 2 results"):
            pool.recv(2)
        pool.recv()
        assert pool.step(td)["next", "done"].all()
        assert pool.observe()["observation"][:, 0].tolist() == [1, 1]
        pool.reset(env_indices=[0])
        with pytest.raises(PoolStateError, match="env 1: the episode has ended"):
            pool.step(td)
        assert pool.rollout(1)["is_init"].all()
    pool.close()
    for call in (pool.reset, pool.observe, pool.recv, pool.infos, lambda: pool.step_and_maybe_reset(td)):
        with pytest.raises(PoolStateError, match="closed"):
            call()


@pytest.mark.parametrize("has_signals", [True, False])
def test_recv_returns_the_first_ready_and_a_timeout_loses_nothing(tmp_path, monkeypatch, has_signals):
    monkeypatch.setattr(signals, "IS_AVAILABLE", has_signals and signals.IS_AVAILABLE)
    with AsyncEnvPool(gated(tmp_path, [1]), 3) as pool:
        pool.send(pool.rand_action(pool.reset()))
        with pytest.raises(PoolTimeoutError) as caught:
            pool.recv(3, timeout=0.3)
        assert 1 in caught.value.env_indices
        assert sorted(pool.recv(max_get=1)[0]["env_index"].item() for _ in range(2)) == [0, 2]
        (tmp_path / "open").touch()
        assert pool.recv()[0]["env_index"].tolist() == [1]
        assert pool.rollout(2)["next", "observation"][..., 0].tolist() == [[2, 3]] * 3


def test_calls_wait_for_steps_in_flight_and_keep_them_but_reset_discards_them():
    with AsyncEnvPool(partial(CountingEnv, sleep=0.05), 2) as pool:
        pool.send(pool.rand_action(pool.reset()))
        assert pool.get_attr("count") == [1, 1]
        assert len(pool.recv()[0]) == 2
        pool.send([0, 0])
        assert pool.reset(env_indices=[1])["observation"][0, 0] == 0
        assert pool.recv()[0]["env_index"].tolist() == [0]
        with pytest.raises(PoolStateError):
            pool.recv()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_remote_calls_reach_through_wrappers_and_survive_mistakes(num_workers):
    def make(env_index):
        env = Hooked(env_index=env_index)
        env.lock = threading.Lock()
        return gymnasium.wrappers.TimeLimit(env, 9)

    with AsyncEnvPool(make, num_workers, num_envs=3) as pool:
        pool.set_attr("episode_length", [1, 2], env_indices=[2, 0])
        assert pool.call("run", lambda env: env.episode_length) == [[1, 2], 1_000_000, [1, 2]]
        assert pool.call("run", function=lambda env: env.index, env_indices=[2, 1]) == [2, 1]
        with pytest.raises(EnvError, match="no attribute 'episode_lenght'. Did you mean 'episode_length'"):
            pool.get_attr("episode_lenght")
        with pytest.raises(EnvError, match=r"get_attr\('lock'\).*cannot pickle"):
            pool.get_attr("lock")
        with pytest.raises(TypeError, match=r"set_attr\('x'\) cannot be sent"):
            pool.set_attr("x", threading.Lock())
        large = np.arange(1_000_000)
        pool.set_attr("large", large)
        assert all(np.array_equal(value, large) for value in pool.get_attr("large"))


def test_only_the_envs_asked_for_render():
    class Painter(CountingEnv):
        render_mode, frames = "rgb_array", 0

        def render(self):
            self.frames += 1
            return np.full((2, 2, 3), self.index, np.uint8)

    with AsyncEnvPool([Painter] * 63 + [CountingEnv], 2) as pool:
        assert [frame[0, 0, 0] for frame in pool.render([17])] == [17]
        assert np.flatnonzero(pool.get_attr("frames", range(63))).tolist() == [17]
        with pytest.raises(PoolStateError, match="env 63: there is no render mode"):
            pool.render()


def test_threads_take_turns_and_close_ends_a_wait(tmp_path):
    with ThreadPoolExecutor(2) as threads, AsyncEnvPool(gated(tmp_path, [2]), 3) as pool:
        pool.reset()

        def drive(env):
            return [pool.step(pool.rand_action(pool.observe(env)))["step_count"].item() for _ in range(100)]

        assert list(threads.map(drive, [0, 1])) == [list(range(100))] * 2
        waiting = threads.submit(pool.step, [0, 0, 0])
        time.sleep(0.2)
        threading.Timer(0.5, (tmp_path / "open").touch).start()
        pool.close()
        assert isinstance(waiting.exception(), PoolStateError)
