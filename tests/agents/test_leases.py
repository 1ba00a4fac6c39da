import asyncio
import contextlib
import functools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError, PoolTimeoutError, SpecError, WorkerDiedError
from tests.agents.envs import Agent, AsyncAgent, FirstIsBroken, wait_for


async def play(pool, *actions, **options):
    async with pool.lease() as env:
        await env.reset(options=options)
        return [(await env.step(action))[0] for action in actions]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.mark.parametrize(("num_workers", "concurrent"), [(0, False), (0, True), (2, False), (1, True)])
def test_a_lease_gives_gymnasiums_tuples_in_one_loop_after_another(num_workers, concurrent):
    async def compare(seed):
        own = gymnasium.make("CartPole-v1")
        async with pool.lease() as env:
            np.testing.assert_equal(await env.reset(seed=seed), own.reset(seed=seed))
            result = (None, None, False)
            while not result[2]:
                np.testing.assert_equal(result := await env.step(1), own.step(1))
            assert list(map(type, result)) == [np.ndarray, float, bool, bool, dict]
            assert await env.call("gravity") == 9.8
            with pytest.raises(PoolStateError, match="has ended"):
                await env.step(1)

    async def main():
        await asyncio.gather(*map(compare, range(5)))

    with AsyncEnvPool("CartPole-v1", num_workers, num_envs=2, concurrent=concurrent) as pool:
        asyncio.run(main())
        asyncio.run(main())
        assert sum(env.resets for env in pool.stats().envs) == 10
        assert pool.rollout(2).batch_size == (2, 2)


def test_nested_spaces_come_and_go_in_their_own_containers():
    class Nested(gymnasium.Env):
        observation_space = action_space = spaces.Dict(
            move=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]), say=spaces.Text(9)
        )

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return action, 0.5, False, False, {"score": np.float32(2)}

    async def main():
        action = Nested.action_space.sample()
        async with pool.lease() as env:
            await env.reset()
            for bad in (action | {"move": (3, [0, 0])}, {"say": "a"}, 1):
                with pytest.raises(SpecError, match="Nothing was sent"):
                    await env.step(bad)
            np.testing.assert_equal(await env.step(action), (action, 0.5, False, False, {"score": 2}))

    with AsyncEnvPool(Nested, 0) as pool:
        asyncio.run(main())


def test_waiters_are_served_in_order_and_each_holder_resets():
    order = []

    async def take(number):
        async with pool.lease() as env:
            order.append(number)
            with pytest.raises(PoolStateError, match="must reset"):
                await env.step("a")
            await env.reset(options={})
            if number == 2:
                raise KeyError
        with pytest.raises(PoolStateError, match="lease has ended"):
            await env.step("a")

    async def main():
        tasks = [asyncio.ensure_future(take(number)) for number in range(6)]
        await asyncio.sleep(0)
        tasks[3].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    with AsyncEnvPool(Agent, 0) as pool:
        assert [bool(each) for each in asyncio.run(main())] == [False, False, True, True, False, False]
    assert order == [0, 1, 2, 4, 5]


@pytest.mark.parametrize("make", [Agent, AsyncAgent])
def test_a_slow_reset_step_or_call_delays_nobody(make, tmp_path):
    gate = ("wait", str(tmp_path / "gate"))

    async def call():
        async with pool.lease() as env:
            return await env.call("obey", gate)

    async def main():
        slow = asyncio.gather(play(pool, gate), play(pool, "a", do=gate), call())
        await asyncio.sleep(0)
        assert await play(pool, [1, 2], "x" * 3_000_000) == [[1, 2], "x" * 3_000_000]
        assert not slow.done()
        await play(pool, ("touch", gate[1]))
        assert await slow == [[gate], ["a"], gate]

    with AsyncEnvPool(make, 1, num_envs=4, concurrent=True) as pool:
        asyncio.run(main())


def test_no_cancellation_loses_an_env_or_crosses_answers():
    rng = random.Random(0)

    async def holder(number):
        actions = [f"{number}:{step}" for step in range(4)]
        assert await play(pool, *actions) == actions

    async def main():
        tasks = [asyncio.ensure_future(holder(number)) for number in range(300)]
        for at, task in enumerate(tasks[::2]):
            await asyncio.wait(tasks[max(2 * at - 6, 0) :][:1])
            await asyncio.sleep(rng.random() / 2000)
            task.cancel() if at > 3 else None
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert {type(each) for each in results} == {type(None), asyncio.CancelledError}
        async with pool.lease() as a, pool.lease() as b, pool.lease() as c:
            assert {a.env_index, b.env_index, c.env_index} == {0, 1, 2}

    with AsyncEnvPool(Agent, 1, num_envs=3, concurrent=True) as pool:
        asyncio.run(main())


def test_a_cancelled_step_answers_neither_its_holder_nor_the_next(tmp_path):
    async def main():
        for number in range(2):
            gate = tmp_path / str(number)
            async with pool.lease() as env:
                await env.reset(options={})
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(env.step(("wait", str(gate))), 0.1)
                asyncio.get_running_loop().call_later(0.05, gate.touch)
                if number == 0:
                    assert (await env.step("mine"))[0] == "mine"
        assert await play(pool, "next") == ["next"]

    with AsyncEnvPool(Agent, 1) as pool:
        asyncio.run(main())


@pytest.mark.parametrize("max_restarts", [0, 2])
def test_an_error_is_raised_only_in_its_holder(max_restarts):
    async def main():
        async with pool.lease() as bystander, pool.lease() as env:
            await bystander.reset(options={})
            await env.reset(options={})
            assert type(await env.call("obey", KeyError())) is KeyError  # It is returned, and not raised.
            with pytest.raises(EnvError, match="the tool broke"):
                await env.call("obey", "raise")
            with pytest.raises(EnvError, match="the tool broke") as caught:
                await env.step("raise")
            assert caught.value.env_indices == [env.env_index] and type(caught.value.__cause__) is ValueError
            with pytest.raises(PoolStateError, match="has failed"):
                await env.step("a")
            assert (await env.reset(options={}))[1] == {"resets": 1 if max_restarts else 2}
            with pytest.raises(EnvError, match="the tool broke"):
                await env.reset(options={"do": "raise"})
            assert (await bystander.step("a"))[4] == {"left": 99}

    with AsyncEnvPool(Agent, 1, num_envs=2, max_restarts=max_restarts) as pool:
        asyncio.run(main())
        assert pool.stats().restarts == max_restarts


def test_a_factory_that_keeps_failing_is_reported_and_retried_with_pauses(tmp_path):
    def make():
        if (tmp_path / "down").exists():
            raise OSError("the simulator is down")
        return Agent()

    async def main():
        async with pool.lease() as env:
            await env.reset(options={})
            (tmp_path / "down").touch()
            with pytest.raises(EnvError, match="the simulator is down"):
                await env.step("raise")
        began = time.monotonic()
        for _ in range(3):
            with pytest.raises(EnvError, match="the simulator is down"):
                await play(pool, "a")
        assert time.monotonic() - began > 0.1 + 0.2
        (tmp_path / "down").unlink()
        assert await play(pool, "a") == ["a"]

    with AsyncEnvPool(make, 1, max_restarts=1000) as pool:
        asyncio.run(main())
        assert pool.stats().restarts == 5


class FirstCannotStep(Agent):
    def step(self, action):
        return super().step(action if self.index else "raise")


@pytest.mark.parametrize("make", [FirstIsBroken, FirstCannotStep])
def test_an_env_that_keeps_failing_is_lent_last_and_ever_more_rarely(make, monkeypatch):
    monkeypatch.setattr("envpool_svc.pool.leases._PAUSES", (0, 0, 1000))

    async def main():
        with pytest.raises(EnvError, match="the tool broke"):
            await play(pool, "a")
        assert [await play(pool, "a") for _ in range(6)] == [["a"]] * 6
        # Under load it gets one more holder, and then the waiters wait for the sound envs.
        results = await asyncio.gather(*(play(pool, "a") for _ in range(30)), return_exceptions=True)
        assert results.count(["a"]) == 29

    with AsyncEnvPool(make, 0, num_envs=3) as pool:
        asyncio.run(main())


def test_an_env_that_works_between_its_failures_is_not_held_back(monkeypatch):
    monkeypatch.setattr("envpool_svc.pool.leases._PAUSES", (0, 0, 1000))
    with AsyncEnvPool(Agent, 0, num_envs=2) as pool, pool.lease():
        for actions in (["raise"], ["a", "raise"], [], ["raise"], []):
            with pool.lease(timeout=10) as env, contextlib.suppress(EnvError):
                env.reset(options={})
                list(map(env.step, actions))
        assert pool.get_attr("resets", env.env_index) == [5]


def test_every_holder_hears_of_a_death_and_the_next_ones_go_on():
    async def main():
        async with pool.lease() as idle, pool.lease() as calling, pool.lease() as stepping:
            for env in (idle, calling, stepping):
                await env.reset(options={})
            results = await asyncio.gather(
                calling.call("obey", "hang"),
                stepping.step("hang"),
                play(pool, "exit"),
                return_exceptions=True,
            )
            assert list(map(type, results)) == [WorkerDiedError] * 3
            with pytest.raises(WorkerDiedError, match="episode is lost"):
                await idle.call("resets")
        assert await asyncio.gather(*(play(pool, "a") for _ in range(6))) == [["a"]] * 6

    with AsyncEnvPool(Agent, 1, num_envs=5, concurrent=True, max_restarts=1) as pool:
        asyncio.run(main())


@pytest.mark.parametrize("ending", ["close", "death"])
def test_the_end_of_the_pool_wakes_everyone(ending):
    async def main():
        async with pool.lease() as env:
            await env.reset(options={})
            others = asyncio.gather(*(play(pool, "hang") for _ in range(3)), return_exceptions=True)
            await until(lambda: sum(env.resets for env in pool.stats().envs) == 2)
            pool.close() if ending == "close" else None
            with pytest.raises(error):
                await env.step("exit")
            assert list(map(type, await others)) == [error] * 3
        with pytest.raises(error):
            await play(pool)

    error = PoolStateError if ending == "close" else WorkerDiedError
    with AsyncEnvPool(AsyncAgent, 1, num_envs=2, concurrent=True) as pool:
        asyncio.run(main())


def test_the_pools_own_calls_keep_off_a_leased_env():
    async def main():
        pool.reset(options={})
        pool.send(["a", "b"])
        with pytest.raises(PoolStateError, match="would wait for ever"):
            await play(pool)
        pool.recv(2)
        async with pool.lease() as env:
            await env.reset(options={})
            refused = (lambda: pool.step(["a", "b"]), pool.reset, lambda: pool.rollout(1), pool.observe)
            for call in (*refused, lambda: pool.episodes(None, [])):
                with pytest.raises(PoolStateError, match="env 0: leased"):
                    call()
            step = asyncio.ensure_future(env.step("leased"))
            await asyncio.sleep(0)
            with pytest.raises(PoolStateError, match="one thing at a time"):
                await env.step("second")
            pool.send({"action": ["own"], "env_index": [1]})
            assert list(pool.recv()[0]["next", "observation"]) == ["own"]
            assert (await step)[0] == "leased" and pool.get_attr("left") == [99, 98]
        pool.reset(options={})

    with AsyncEnvPool(Agent, 1, num_envs=2) as pool:
        asyncio.run(main())


def test_a_stream_and_a_lease_exclude_each_other():
    async def main():
        stream = pool.stream(2)
        next(stream)
        with pytest.raises(PoolStateError, match="stream is open"):
            pool.episodes(None, [None])
        with pytest.raises(PoolStateError, match="stream is open"):
            await play(pool)
        stream.close()
        state = pool.state_dict()
        async with pool.lease() as env:
            await env.reset()
            for call in (lambda: next(pool.stream(2)), pool.state_dict, lambda: pool.load_state_dict(state)):
                with pytest.raises(PoolStateError, match="leased"):
                    call()
            assert (await env.step(0))[1] == 1.0
        assert next(pool.stream(2)).batch_size == (2, 2)
        assert len(list(pool.episodes(None, [None] * 3))) == 3

    with AsyncEnvPool("CartPole-v1", 1, num_envs=2) as pool:
        asyncio.run(main())


def test_threads_lease_in_a_plain_with_and_wait_no_longer_than_they_ask():
    def play_plainly(number):
        with pool.lease() as env:
            assert env.reset(seed=number, options={})[0] == f"seed {number}"
            return env.step(number)[0], env.call("left")

    async def wait_in_vain():
        async with pool.lease(timeout=0.01):
            pass

    def policy(td):
        return [play_plainly(0)]

    with AsyncEnvPool(Agent, 0, num_envs=2) as pool, ThreadPoolExecutor(6) as threads:
        assert list(threads.map(play_plainly, range(30))) == [(number, 99) for number in range(30)]
        with pool.lease(timeout=0) as env, pool.lease(0):
            with pytest.raises(PoolTimeoutError, match="No env .* has 2"), pool.lease(timeout=0):
                pass
            with pytest.raises(PoolTimeoutError):
                asyncio.run(wait_in_vain())
            waiter = threads.submit(play_plainly, 1)
            env.reset(options={})
            with pytest.raises(EnvError, match="timer's signal"):
                env.step("alarm")
        assert waiter.result() == (1, 99)
        with pytest.raises(PoolStateError, match="lease has ended"):
            env.step("a")
        with pytest.raises(ValueError, match="timeout"):
            pool.lease(-1)
        pool.reset(options={})
        with pytest.raises(PoolStateError, match="inside another call"):
            pool.rollout(1, policy)


def test_a_timeout_holds_while_another_thread_is_in_a_long_call(tmp_path):
    begun, gate = tmp_path / "begun", tmp_path / "gate"
    with AsyncEnvPool(Agent, 0) as pool:
        call = threading.Thread(target=pool.map, args=(lambda env: (begun.touch(), wait_for(gate)),))
        call.start()
        wait_for(begun)
        with pytest.raises(PoolTimeoutError), pool.lease(timeout=0.01):
            pass
        gate.touch()
        call.join()


def test_no_holder_gets_an_answer_from_an_env_that_has_replaced_its_own():
    with AsyncEnvPool(Agent, 1, num_envs=5, max_restarts=2) as pool, contextlib.ExitStack() as stack:
        solver, configured, fresh, ready, culprit = (stack.enter_context(pool.lease()) for _ in range(5))
        for env in (solver, ready, culprit):
            env.reset(options={"length": 1})
        assert solver.step("right")[2] and configured.call("resets") == 0
        for order, error in [("raise", EnvError), ("exit", WorkerDiedError)]:
            culprit.reset(options={})
            for call in (functools.partial(culprit.step, order), lambda: culprit.call("resets")):
                with pytest.raises(error, match="episode is lost"):
                    call()
        for call in (*[lambda: solver.call("left")] * 2, lambda: configured.reset(options={})):
            with pytest.raises(WorkerDiedError, match="episode is lost"):
                call()
        assert fresh.call("resets") == 0
        for env in (solver, configured, fresh, ready):
            assert env.reset(options={})[1] == {"resets": 1} and env.call("left") == 100


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_cancelled_lease_or_a_reset_cancels_the_async_call_and_costs_no_restart(num_workers):
    async def give_up(call, seconds):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(call, seconds)

    async def main():
        for seconds in (0.001, 0.05):
            await give_up(play(pool, "hang"), seconds)
            await give_up(play(pool, do="hang"), seconds)
            async with pool.lease() as env:
                await give_up(env.call("pause", "hang"), seconds)
                await env.reset(options={})
                await give_up(env.step("hang"), seconds)
                await env.reset(options={})
                assert (await env.step("a"))[::4] == ("a", {"left": 99})

    with AsyncEnvPool(AsyncAgent, num_workers, concurrent=True, max_restarts=num_workers) as pool:
        asyncio.run(asyncio.wait_for(main(), 30))
        assert pool.stats().restarts == 0 and len(pool.get_attr("tasks")[0]) == 1


def test_only_a_leased_env_must_have_infos_that_pickle():
    class Unpicklable(gymnasium.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {"frames": (frame for frame in ())}

    with AsyncEnvPool(lambda: Unpicklable(gymnasium.make("CartPole-v1")), 0, num_envs=2) as pool:
        pool.reset(seed=0)
        state = pool.state_dict()
        for take_back in (
            pool.reset,
            lambda: pool.load_state_dict(state),
            lambda: next(pool.episodes(None, [{}])),
        ):
            pool.reset()
            with pool.lease() as env:
                env.reset()
                with pytest.raises(SpecError, match="info"):
                    env.step(0)
                assert len(pool.step({"action": [0], "env_index": [1 - env.env_index]})) == 1
            take_back()
            assert pool.rollout(2).batch_size == (2, 2)


def test_an_unseeded_episode_does_not_follow_from_an_earlier_holders_seed():
    def starts(*seeds):
        with pool.lease() as env:
            return [tuple(env.reset(seed=seed)[0]) for seed in seeds]

    with AsyncEnvPool("CartPole-v1", 0) as pool:
        assert starts(0, None) == starts(0, None)
        assert len({(starts(0), starts(None))[1][0] for _ in range(3)}) == 3
