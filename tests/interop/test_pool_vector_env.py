"""PoolVectorEnv, against Gymnasium's own classes wherever they give an answer."""

import inspect
import multiprocessing
import os
import pickle
import signal
import time
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError, PoolTimeoutError, SpecError
from envpool_svc.gymnasium import PoolVectorEnv
from envpool_svc.pool.interop import PoolOptions
from tests.interop.samples import Fragile, Sampler, assert_same, uneven
from tests.specs.spaces import Words
from tests.toy_envs import CountingEnv

BOX, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
NESTED = spaces.Dict(a=BOX, b=spaces.Tuple([CHOICE, spaces.MultiBinary(2)]))


def ours(env_fns, workers=0, **options):
    return closing(PoolVectorEnv(env_fns, num_workers=workers, **options))


class Waiting(CountingEnv):
    """Resets, steps and answers only while the file `gate` exists, and leaves a file as it closes."""

    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def wait(self, answer=None):
        while not self.gate.exists():
            time.sleep(0.002)
        return answer

    def reset(self, **arguments):
        return self.wait(super().reset(**arguments))

    def step(self, action):
        return self.wait(super().step(action))

    def close(self):
        self.gate.with_name("closed").touch()


def test_it_has_async_vector_envs_constructor_methods_and_attributes():
    theirs = list(inspect.signature(AsyncVectorEnv).parameters.values())
    own = list(inspect.signature(PoolVectorEnv).parameters.values())
    assert [(p.name, p.default) for p in own[: len(theirs)]] == [(p.name, p.default) for p in theirs]
    env_fns = [CountingEnv] * 2
    with closing(PoolVectorEnv(env_fns, False, False, "fork", False, max_concurrency=1)) as envs:
        names = {name for name in [*dir(AsyncVectorEnv), *AsyncVectorEnv.__annotations__] if name[0] != "_"}
        assert {name for name in names if not hasattr(envs, name)} <= {
            "parent_pipes",
            "processes",
            "error_queue",
        }
        assert (envs.env_fns, envs.copy, envs.context, envs.pool.num_workers) == (env_fns, False, "fork", 1)
        assert_same(envs.reset()[0], envs.observations)
        assert isinstance(envs, AsyncVectorEnv)
    inherited = {name for name in vars(AsyncVectorEnv) if name[0] != "_"}
    assert not [name for name in inherited if getattr(PoolVectorEnv, name) is getattr(AsyncVectorEnv, name)]


def test_the_typed_options_are_the_pools_keywords():
    keywords = inspect.signature(AsyncEnvPool).parameters.keys() - {"make_env", "start_method"}
    assert PoolOptions.__annotations__.keys() == keywords


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"worker": print}, ValueError),
        ({"context": "thread"}, ValueError),
        ({"observation_mode": "equal"}, ValueError),
        ({"observation_mode": (1, 2)}, TypeError),
        ({"autoreset_mode": "never"}, ValueError),
        ({"max_concurrency": 0}, ValueError),
        ({"max_concurrency": 2.0}, ValueError),
    ],
)
def test_a_bad_argument_is_refused_by_name_before_an_env_is_made(options, error):
    with pytest.raises(error, match=next(iter(options))):
        PoolVectorEnv([lambda: 1 / 0], **options)


def test_observation_modes():
    def make(high, length=1):
        env = CountingEnv()
        env.observation_space = spaces.Box(0, high, (length,))
        return env

    env_fns = [partial(make, 1), partial(make, 2)]
    with ours(env_fns, observation_mode="different") as envs:
        assert envs.observation_space.high.tolist() == [[1], [2]]
    pair = spaces.Box(0, 5, (2, 1)), spaces.Box(0, 5, (1,))
    with ours(env_fns, observation_mode=pair) as envs:
        assert (envs.observation_space, envs.single_observation_space) == pair
    for refused, mode in (
        (env_fns, "same"),
        (env_fns, (BOX, BOX)),
        ([partial(make, 1), partial(make, 1, 2)], "different"),
        ([partial(Sampler, spaces.Discrete(n)) for n in (2, 3)], "different"),
    ):
        with pytest.raises(RuntimeError) as raised:
            ours(refused, observation_mode=mode)
        assert isinstance(raised.value, SpecError)
    with pytest.raises(TypeError, match="differ in 'observation'"):
        ours([partial(Sampler, BOX), partial(Sampler, CHOICE)], observation_mode="different")


def test_a_custom_space_needs_shared_memory_off():
    with pytest.raises(ValueError, match="shared_memory=False"):
        ours([partial(Sampler, Words())])
    with ours([partial(Sampler, Words())], shared_memory=False) as envs:
        envs.step(envs.reset(seed=0)[0])


def test_a_factorys_own_default_for_env_index_holds():
    with ours([lambda env_index=rank: CountingEnv(env_index=env_index) for rank in (8, 9)]) as envs:
        assert envs.get_attr("index") == (8, 9)


@pytest.mark.parametrize(
    ("space", "workers", "batches"),
    [
        (BOX, 2, [np.full((3, 2), 0.1), np.full((3, 2), 7, np.float32), np.ones((3, 1, 5)), [[0, 1]] * 3]),
        (CHOICE, 0, [np.array([0, 9, -1]), np.ones(3, np.int32), np.ones((3, 1)), [0, "up", None]]),
        (spaces.Box(0, 1, ()), 0, [np.ones(3, np.float32)]),
        (
            NESTED,
            0,
            [
                {"b": (np.arange(3), np.ones((3, 2), np.int8)), "a": np.ones((3, 2), np.float32)},
                {"a": np.ones((3, 2)), "b": [[0, 1, 2], np.ones((3, 2), bool)], "ignored": 1},
            ],
        ),
    ],
)
def test_actions_reach_the_env_as_given(space, workers, batches):
    env_fns = [partial(Sampler, space)] * 3
    theirs = SyncVectorEnv(env_fns)
    with ours(env_fns, workers) as envs:
        assert_same(envs.reset(seed=0), theirs.reset(seed=0))
        for actions in batches * 4:
            assert_same(envs.step(actions), theirs.step(actions))
        assert_same(envs.get_attr("actions"), theirs.get_attr("actions"))


def test_a_wrong_number_of_actions_is_refused_and_an_autoreset_rows_is_ignored():
    with ours([partial(uneven, 0), partial(uneven, 2)]) as envs:
        envs.reset()
        for actions in ([1], np.ones(3, np.int64)):
            with pytest.raises(ValueError, match="one for each of 2 envs"):
                envs.step(actions)
        envs.step([1, 1])
        assert envs.step([1, 1])[2].tolist() == [True, False]
        assert envs.step([None, 1])[1].tolist() == [0, 1]


def test_the_actions_of_a_lost_step_are_not_those_of_the_next():
    with ours([Fragile], 1, autoreset_mode="SameStep", max_restarts=1) as envs:
        envs.reset()
        os.kill(envs.pool.worker_pids[0], signal.SIGKILL)
        assert envs.step([2])[3].tolist() == [True]
        assert envs.step(np.array([1]))[1].tolist() == [1]


@pytest.mark.parametrize("workers", [0, 1])
def test_with_autoreset_disabled_a_finished_env_steps_on(workers):
    with ours([Sampler], workers, autoreset_mode="Disabled") as envs:
        alone, action = Sampler(), np.zeros((1, 2), np.float32)
        envs.reset(seed=0), alone.reset(seed=0)
        flags = [tuple(flag.item() for flag in envs.step(action)[2:4]) for _ in range(30)]
        assert flags == [alone.step(action)[2:4] for _ in range(30)]
        assert len(set(flags)) == 4


def test_a_step_before_any_reset_is_the_envs_to_refuse():
    with ours([partial(gymnasium.make, "CartPole-v1")]) as envs, pytest.raises(ResetNeeded):
        envs.step([0])


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyError, FileNotFoundError, SyntaxError])
def test_an_envs_exception_keeps_its_class(kind):
    def fail():
        error = kind("broken")
        error.level = 3
        raise error

    class Failing(CountingEnv):
        def reset(self, **arguments):
            fail()

    with pytest.raises(kind, match="broken"):
        ours([fail])
    with ours([Failing]) as envs, pytest.raises(kind, match="env 0 failed in reset") as raised:
        envs.reset()
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert isinstance(error, EnvError) and isinstance(error, kind)
        assert (error.env_indices, error.level, str(error)) == ([0], 3, str(raised.value))


def test_an_envs_stop_iteration_does_not_end_the_callers_loop():
    with pytest.raises(EnvError, match="StopIteration"):
        list(map(ours, [[lambda: next(iter(()))]]))


def starts(envs):
    return {
        "reset": envs.reset_async,
        "step": partial(envs.step_async, [1]),
        "call": partial(envs.call_async, "wait", answer=5),
    }


def test_calls_out_of_order_and_timeouts(tmp_path):
    gate = tmp_path / "gate"
    with ours([partial(Waiting, gate)], 1) as envs:
        results = {}
        for name, start in starts(envs).items():
            wait = getattr(envs, f"{name}_wait")
            with pytest.raises(NoAsyncCallError) as raised:
                wait()
            assert raised.value.name == name
            start()
            for other in [
                *starts(envs).values(),
                envs.reset,
                envs.render,
                partial(envs.set_attr, "count", 1),
            ]:
                with pytest.raises(AlreadyPendingCallError) as raised:
                    other()
                assert raised.value.name == name and isinstance(raised.value, PoolStateError)
            with pytest.raises(multiprocessing.TimeoutError) as raised:
                wait(timeout=0.01)
            assert isinstance(raised.value, PoolTimeoutError)
            gate.touch()
            results[name] = wait()
            gate.unlink()
        assert (results["reset"][0][0, 0], results["step"][1][0], results["call"]) == (0, 1, (5,))
        envs.step_async([1])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0)
        gate.touch()
        envs.reset()
        assert envs.step([0])[0][0, 0] == 1
        with pytest.raises(ValueError, match="own reset"):
            envs.call("reset")
    assert (tmp_path / "closed").exists()
    for call in [*starts(envs).values(), envs.reset, envs.step_wait, partial(envs.step, [0]), envs.render]:
        with pytest.raises(ClosedEnvironmentError):
            call()


@pytest.mark.parametrize(("name", "how"), [("reset", {"terminate": True}), ("step", {"timeout": 0.1})])
def test_close_ends_a_stuck_worker_without_the_pools_own_wait(tmp_path, caplog, name, how):
    envs = PoolVectorEnv([partial(Waiting, tmp_path / "gate")])
    (pid,) = envs.pool.worker_pids
    starts(envs)[name]()
    with pytest.warns(UserWarning, match=f"pending call to `{name}`"):
        envs.close(**how)
    assert envs.closed and not psutil.pid_exists(pid)
    assert not caplog.records and not (tmp_path / "closed").exists()


def test_calls_go_through_the_halves_that_a_subclass_overrides():
    class Custom(PoolVectorEnv):
        def reset_async(self, seed=None, options=None):
            super().reset_async(7, options)

        def step_async(self, actions):
            super().step_async([2 * action for action in actions])

    with closing(Custom([CountingEnv], num_workers=0)) as envs:
        envs.reset()
        assert envs.step([1])[1].tolist() == [2]
        assert envs.get_attr("resets") == ([(7, None)],)


def test_a_batched_env_is_pointed_to_the_pools_own_face():
    with pytest.raises(ValueError, match=r"batched=True\).as_gymnasium"):
        PoolVectorEnv("CartPole-v1", num_envs=4, batched=True)
