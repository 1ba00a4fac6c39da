import enum
import os
import resource
import subprocess
import sys
import threading
import time
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, EnvError, LimitError
from envpool_svc.protocol import limits
from envpool_svc.specs import Unbounded
from tests.processes import run_script
from tests.toy_envs import CountingEnv, Echo, Hooked

pytestmark = pytest.mark.fresh_interpreters

both_methods = pytest.mark.parametrize("start_method", ["forkserver", "spawn"])


def test_a_script_needs_no_guard_and_may_have_its_own_workers_module(tmp_path):
    (tmp_path / "workers.py").write_text("LENGTH = 7")
    out, _ = run_script(
        tmp_path,
        """
        import sys
        import gymnasium
        import workers
        from envpool_svc import AsyncEnvPool
        from tests.toy_envs import CountingEnv

        print("main runs")
        class Mine(CountingEnv):
            pass
        gymnasium.register("Mine-v0", lambda: Mine(workers.LENGTH))
        for method in ("forkserver", "spawn"):
            for make in ("Mine-v0", lambda: gymnasium.make("Mine-v0")):
                with AsyncEnvPool(make, 2, start_method=method) as pool:
                    print(pool.get_attr("episode_length"))
        print("torch" in sys.modules)
        """,
    )
    assert out.splitlines() == ["main runs", *["[7, 7]"] * 4, "False"]


def test_a_program_given_on_the_command_line_works(tmp_path):
    source = "import envpool_svc as e, gymnasium as g; print(len(e.AsyncEnvPool(lambda: g.make(I)).infos()))"
    command = [sys.executable, "-c", f"I = 'CartPole-v1'; {source}"]
    assert subprocess.check_output(command, cwd=tmp_path, timeout=60) == b"1\n"


@both_methods
def test_workers_import_no_torch_and_inherit_nothing(start_method, monkeypatch):
    import torch

    class Heavy(CountingEnv):
        module = torch.nn.Identity()

    monkeypatch.setitem(
        gymnasium.registry, "Heavy-v0", gymnasium.envs.registration.EnvSpec("Heavy-v0", Heavy)
    )
    with AsyncEnvPool(Hooked, 2, start_method=start_method) as pool:
        pool.rollout(2)
        loaded = pool.call("run", lambda env: {"torch", "tensordict", "pytest"} & set(sys.modules))
        assert loaded == [set(), set()]
        assert [psutil.Process(pid).num_threads() for pid in pool.worker_pids] == [1, 1]


def test_an_id_that_the_parent_registered_by_importing_needs_no_prefix(recwarn):
    import ale_py  # noqa: F401

    with AsyncEnvPool("ALE/Pong-v5", 1) as pool:
        assert pool.observation_spec.shape == (210, 160, 3)
        assert pool.warnings == []


def test_a_module_that_starts_a_thread_has_it_in_every_worker(tmp_path, monkeypatch):
    (tmp_path / "threaded.py").write_text(
        "import threading\nfrom tests.toy_envs import Hooked\nclass Env(Hooked): pass\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with AsyncEnvPool(__import__("threaded").Env, 2) as pool:
        assert pool.call("run", lambda env: threading.active_count()) == [2, 2]
        assert pool.warnings == []


def test_a_module_that_imports_asyncio_starts(tmp_path, monkeypatch):
    # From Python 3.12, asyncio resets the signal wake-up descriptor in every fork.
    (tmp_path / "looped.py").write_text(
        "import asyncio, gymnasium\ndef make(): return gymnasium.make('CartPole-v1')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with AsyncEnvPool(__import__("looped").make, 2) as pool:
        assert len(pool.reset()) == 2


def test_a_factory_that_closes_over_a_lock_is_named():
    guard = threading.Lock()

    def make_guarded():
        with guard:
            return CountingEnv()

    with pytest.raises(TypeError, match=r"make_guarded \(.*test_start.py.*'guard'.*_thread.lock"):
        AsyncEnvPool(make_guarded, 2)


def test_each_factory_runs_once_in_its_worker_after_worker_init(tmp_path):
    def note(what):
        with open(tmp_path / "calls", "a") as file:
            print(os.getpid(), what, file=file)

    def make(env_index, items):
        items.append(env_index)
        note(items)
        return CountingEnv()

    with AsyncEnvPool(
        make, 2, num_envs=3, env_kwargs={"items": []}, worker_init=partial(note, "init")
    ) as pool:
        first, second = pool.worker_pids
    lines = (tmp_path / "calls").read_text().splitlines()
    assert [line for line in lines if line.startswith(f"{first} ")] == [
        f"{first} {x}" for x in ("init", [0], [1])
    ]
    assert [line for line in lines if not line.startswith(f"{first} ")] == [f"{second} init", f"{second} [2]"]


def test_a_failing_worker_init_is_named():
    with pytest.raises(EnvError, match="in worker_init.*ZeroDivisionError"):
        AsyncEnvPool(CountingEnv, 1, worker_init=lambda: 1 / 0)


@pytest.mark.parametrize(("variable", "option", "threads"), [(None, None, 1), ("2", None, 2), ("2", 1, 1)])
def test_math_threads_are_limited(variable, option, threads, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    with AsyncEnvPool(Hooked, 1, threads_per_worker=option) as pool:
        pool.call("run", lambda env: (np.ones((600, 600)) @ np.ones((600, 600))).sum())
        assert psutil.Process(pool.worker_pids[0]).num_threads() == min(threads, len(os.sched_getaffinity(0)))


def test_the_callers_global_state_is_left_alone(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import os, random, signal, warnings
        import gymnasium, numpy, tensordict, torch
        from tests.toy_envs import CountingEnv

        def state():
            return repr((
                warnings.filters, warnings.showwarning, random.getstate(), numpy.random.get_state(),
                torch.get_rng_state().tolist(), torch.get_num_threads(), dict(os.environ),
                [signal.getsignal(number) for number in signal.valid_signals()],
            ))

        before = state()
        from envpool_svc import AsyncEnvPool
        for workers in (0, 2):
            with AsyncEnvPool(lambda: CountingEnv(3), workers) as pool:
                pool.reset(seed=0), pool.rollout(5), pool.evaluate(None, 2), str(pool.stats())
                print(state() == before)
        """,
    )
    assert out.split() == ["True", "True"]


def test_an_idle_pool_uses_no_cpu_and_has_no_name_or_address():
    with AsyncEnvPool(CountingEnv, 2) as pool:
        pool.rollout(200)
        time.sleep(0.1)
        keeper = psutil.Process(pool.worker_pids[0]).parent().parent()
        below = keeper.children(recursive=True)
        before = [(process.num_ctx_switches(), process.cpu_times()) for process in below]
        time.sleep(0.5)
        assert [(process.num_ctx_switches(), process.cpu_times()) for process in below] == before
        assert not [c for process in [keeper, *below] for c in process.net_connections("all") if c.laddr]
        # Other programs may be using /dev/shm, so ask the processes instead of listing it.
        for process in [keeper, *below]:
            paths = [entry.path for entry in process.memory_maps() + process.open_files()]
            assert not [path for path in paths if path.startswith("/dev/shm")]
        maps = psutil.Process(pool.worker_pids[0]).memory_maps(grouped=False)
        shared = [entry.path for entry in maps if entry.perms == "rw-s"]
        assert shared and not any(map(os.path.exists, shared))


def nested(depth):
    return spaces.Dict(a=nested(depth - 1)) if depth else spaces.Discrete(2)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"num_workers": 4097}, "workers: 4,097, where the limit is 4,096"),
        ({"num_envs": 10**9}, "envs: 1,000,000,000, where the limit is 262,144"),
        ({"make_env": lambda: Echo(nested(33))}, "nesting in a spec: 33"),
        ({"make_env": lambda: Echo(nested(200))}, "nesting in a spec: more than 64"),
        ({"info_keys": [f"k{number}" for number in range(2100)]}, "keys in the schema: 4,203"),
        ({"info_keys": {"huge": Unbounded((1 << 40,), "uint8")}}, "bytes in the segment: 2,199,"),
    ],
)
def test_a_pool_past_a_limit_is_refused_with_the_amounts(options, text):
    with pytest.raises(LimitError, match=text):
        AsyncEnvPool(**{"make_env": CountingEnv, **options})


def test_a_schema_larger_than_memory_is_refused():
    size = min(psutil.virtual_memory().total, limits.SEGMENT_BYTES // 2 - 4096)
    with pytest.raises(LimitError, match=r"needs [\d.]+ GiB of memory, but [\d.]+ .iB is available"):
        AsyncEnvPool(CountingEnv, 1, info_keys={"huge": Unbounded((size,), "uint8")})


def test_a_message_past_the_limit_is_refused_and_the_pool_lives(monkeypatch):
    with AsyncEnvPool(CountingEnv, 1, worker_init=lambda: setattr(limits, "MESSAGE_BYTES", 10_000)) as pool:
        pool.set_attr("big", bytes(20_000))
        with pytest.raises(EnvError, match="one side-channel message: 20,0"):
            pool.get_attr("big")
        monkeypatch.setattr(limits, "MESSAGE_BYTES", 10_000)
        with pytest.raises(LimitError, match="the limit is 10,000"):
            pool.set_attr("big", bytes(20_000))
        assert len(pool.reset()) == 1


def test_workers_start_up_to_the_descriptor_limit_and_are_refused_past_it():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 90, limits[1]))
    try:
        with pytest.raises(LimitError, match=r"64 workers need 216 file descriptors, but \d+ are available"):
            AsyncEnvPool(CountingEnv, 64)
        with AsyncEnvPool(CountingEnv, 21) as pool:
            assert len(pool.worker_pids) == 21
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_module_that_has_used_openmp_does_not_hang_its_workers(tmp_path, monkeypatch):
    (tmp_path / "parallel.py").write_text(
        "import torch\nfrom tests.toy_envs import CountingEnv\nW = torch.ones(600, 600).tanh()\n"
        "class Env(CountingEnv):\n    def work(self): return W.tanh().numel()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with AsyncEnvPool(__import__("parallel").Env, 1, threads_per_worker=2, step_timeout=10) as pool:
        assert pool.call("work") == [360_000]


def test_a_module_from_a_directory_that_was_left_is_found(tmp_path):
    (tmp_path / "mine.py").write_text("import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')")
    source = (
        "import os, mine, envpool_svc; os.chdir('/'); print(envpool_svc.AsyncEnvPool(mine.make).num_envs)"
    )
    assert subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path, timeout=60) == b"1\n"


@pytest.mark.parametrize("num_workers", [0, 1])
def test_envs_share_no_argument_with_each_other_or_the_caller(num_workers):
    levels = [1, 2, 3]
    options = {"num_envs": 2, "env_kwargs": {"levels": levels}}
    with AsyncEnvPool(lambda levels: CountingEnv(levels.pop()), num_workers, **options) as pool:
        assert (pool.get_attr("episode_length"), levels) == ([3, 3], [1, 2, 3])


@pytest.mark.parametrize("num_workers", [0, 1])
def test_what_comes_back_leaves_the_callers_classes_alone(num_workers):
    class Config(Exception):
        rate = 0.1

        def method(self):
            pass

    class Colour(enum.Enum):
        RED = 1

    def fail(env):
        raise Config

    def invent(env):
        return type("Novel", (), {"rate": 7})()

    method = Config.method
    with AsyncEnvPool(Hooked, num_workers) as pool:
        pool.set_attr("config", (Config(), Colour.RED))
        Config.rate = 0.5
        config, colour = pool.get_attr("config")[0]
        assert type(config) is Config and colour is Colour.RED
        assert (Config.rate, Config.method) == (0.5, method)
        with pytest.raises(EnvError) as caught:
            pool.call("run", fail)
        assert type(caught.value.__cause__) is Config and Config.method is method
        assert pool.call("run", invent)[0].rate == 7
