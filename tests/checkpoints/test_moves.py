"""A remote call that moves an env is seen, wherever the move happens."""

import asyncio
import concurrent.futures
import copy
import sys
import threading

import pytest

from envpool_svc import AsyncEnvPool, ExternalEnv, PoolStateError
from tests.checkpoints.envs import Walk


class Restless(Walk):
    def __init__(self):
        super().__init__()
        self.bound_reset = self.reset

    @property
    def is_patched(self):
        return hasattr(Walk.reset, "__wrapped__")

    def on_new_thread(self, method):
        (thread := threading.Thread(target=lambda: getattr(self, method)())).start()
        thread.join()

    def on_old_thread(self, method):
        self.executor.submit(lambda: getattr(self, method)()).result()

    def start_executor(self):
        self.executor = concurrent.futures.ThreadPoolExecutor(1)
        self.executor.submit(int).result()

    async def in_async_body(self, method):
        await asyncio.sleep(0)
        getattr(self, method)()

    def directly(self, method):
        getattr(self, method)()

    def stand_still(self):
        pass

    def move_a_copy(self):
        copy.copy(self).reset()

    def reset_and_fail(self):
        self.reset()
        raise LookupError("too late")


def assert_only_moves_are_seen(pool, route, moves=("reset",)):
    pool.reset(seed=0)
    for method in ("stand_still", "move_a_copy"):
        pool.call(route, method)
        pool.observe()
    for method in moves:
        try:
            pool.call(route, method, env_indices=[1])
        except Exception as error:
            assert "too late" in str(error)
        with pytest.raises(PoolStateError, match="env 1: a remote call"):
            pool.observe()
        pool.reset()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_move_on_another_thread(workers):
    with AsyncEnvPool(Restless, workers, num_envs=2) as pool:
        assert_only_moves_are_seen(pool, "directly", ["reset", "bound_reset", "reset_and_fail"])
        assert_only_moves_are_seen(pool, "on_new_thread")
        pool.call("start_executor")
        assert_only_moves_are_seen(pool, "on_old_thread")
        assert pool.get_attr("is_patched") == [False] * 2
        pool.map(lambda env: env.executor.shutdown())


def test_a_move_in_an_async_body():
    with AsyncEnvPool(Restless, 1, num_envs=2, concurrent=True) as pool:
        assert_only_moves_are_seen(pool, "in_async_body")


def test_a_move_inside_an_external_env(tmp_path):
    (tmp_path / "restless.py").write_text(
        "import copy, threading, gymnasium\n"
        "class Env(gymnasium.Wrapper):\n"
        "    def __init__(self): super().__init__(gymnasium.make('CartPole-v1'))\n"
        "    def directly(self, method): getattr(self, method)()\n"
        "    def stand_still(self): pass\n"
        "    def move_a_copy(self): copy.deepcopy(self).reset()\n"
        "    def on_thread(self): t = threading.Thread(target=self.reset); t.start(); t.join()\n"
        "    def reset_and_fail(self): self.unwrapped.reset(); raise LookupError('too late')\n"
    )
    name = f"{tmp_path}/restless.py:Env"
    with AsyncEnvPool(lambda: ExternalEnv(sys.executable, name), 0, num_envs=2) as pool:
        assert_only_moves_are_seen(pool, "directly", ["reset", "on_thread", "reset_and_fail"])
