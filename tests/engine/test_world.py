"""An env in a worker meets what it would in the script, or a warning says what it does not."""

import importlib
import itertools
import logging
import os
import random
import sys
import textwrap
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest

from envpool_svc import AsyncEnvPool, EnvError
from tests.processes import run_script
from tests.toy_envs import CountingEnv, Echo, Hooked

both_methods = pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
_names = (f"sim{number}" for number in itertools.count())


@pytest.fixture
def sim(tmp_path, monkeypatch):
    """Write a module with a `make`, in a folder of the script's or among installed packages."""
    made = []

    def write(source, folder="own", load=True):
        made.append(name := next(_names))
        (tmp_path / folder).mkdir(exist_ok=True)
        head = "from tests.toy_envs import Hooked\ndef make(): return Hooked()\n"
        (tmp_path / folder / f"{name}.py").write_text(head + textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path / folder)
        return importlib.import_module(name) if load else name

    yield write
    for name in made:
        sys.modules.pop(name, None)


def warnings_of(*arguments, **options):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        AsyncEnvPool(*arguments, **options).close()
    return [str(warning.message) for warning in shown]


def test_ordinary_factories_get_no_warning(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import dataclasses, functools, logging, warnings
        import ale_py, gymnasium as gym, minigrid, numpy as np
        from stable_baselines3.common.env_util import make_vec_env
        from envpool_svc import AsyncEnvPool
        from envpool_svc.sb3 import PoolVecEnv
        from tests.toy_envs import CountingEnv, Echo

        logging.basicConfig(level=logging.INFO)
        ids = ["CartPole-v1", "ALE/Pong-v5", "HalfCheetah-v5", "MiniGrid-Empty-5x5-v0", "FrozenLake-v1"]
        for name in ids[:3] + ids[4:]:
            envs = gym.make_vec(name, 1, vectorization_mode="sync")
            envs.reset(), envs.step(envs.action_space.sample())
        gym.make(ids[3]).reset()
        space = gym.spaces.Box(0, 1, (2,), seed=0)
        class Mine(CountingEnv):
            limit = 3
        each = [np.random.default_rng(seed) for seed in np.random.SeedSequence(0).spawn(2)]
        factories = [
            *ids,
            lambda: minigrid.wrappers.ImgObsWrapper(gym.make(ids[3])),
            lambda: Echo(space),
            lambda env_index: Mine(each[env_index].integers(1, 9)),
            [functools.partial(lambda rng: Mine(), rng) for rng in each],
        ]
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter("always")
            for make in factories:
                AsyncEnvPool(make, 2).close()
            AsyncEnvPool(ids[2], 2, start_method="spawn").close()
            make_vec_env(ids[0], 2, seed=0, vec_env_cls=PoolVecEnv).close()
        print([str(warning.message) for warning in shown])
        """,
    )
    assert out.splitlines()[-1] == "[]"


def test_the_scripts_registrations_hold(tmp_path):
    out, err = run_script(
        tmp_path,
        """
        import threading, ale_py, gymnasium as gym, minigrid, numpy as np
        from envpool_svc import AsyncEnvPool
        from tests.toy_envs import CountingEnv

        rng = np.random.default_rng()
        class Mine(CountingEnv):
            def draw(self): return rng.random()
        def again():
            gym.register("CartPole-v1", Mine, max_episode_steps=4)
            return gym.make("CartPole-v1")

        gym.register("Mine-v0", "__main__:Mine", max_episode_steps=3)
        gym.registry["ALE/Pong-v5"].max_episode_steps = 2
        gym.registry["MiniGrid-Empty-5x5-v0"].max_episode_steps = 2
        gym.registry["Pendulum-v1"].kwargs["lock"] = threading.Lock()
        for make in ("ALE/Pong-v5", "minigrid:MiniGrid-Empty-5x5-v0", "Mine-v0", again, "Pendulum-v1"):
            with AsyncEnvPool(make, 2) as pool:
                print(pool.get_attr("_max_episode_steps")[0], len(pool.warnings))
        """,
    )
    assert out.splitlines() == ["2 0", "2 0", "3 1", "4 0", "200 1"]
    assert "The registration of Mine-v0 holds a Generator" in err
    assert "The registration of Pendulum-v1 cannot be sent" in err


SETTINGS = """
    import argparse, os, time, rich.rule
    title = rich.rule.Rule("a")
    LENGTH, CONFIG, LEVELS, options = 5, {"speed": 1.5}, ["a"], argparse.Namespace(hard=False)
    PID, STARTED, _seed, _cache, is_ready = os.getpid(), time.time(), None, {}, False
    def reward(): return 1
    import gymnasium
    SPACE = gymnasium.spaces.Box(0, 1)
    class Env(Hooked):
        gravity = 10
    def make():
        global is_ready
        is_ready = True
        return Env()
"""


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ("LENGTH = 7", "LENGTH is 7 in the script, but 5 in workers"),
        ("CONFIG['speed'] = 2.0", "CONFIG['speed'] is 2.0 in the script, but 1.5"),
        ("LEVELS.append('b')", "LEVELS[1] is 'b' in the script, but missing"),
        ("options.hard = True", "options.hard is True"),
        ("Env.gravity = 2", "Env.gravity is 2"),
        ("Env.step = lambda *_: 0", "Env.step is the function <lambda>"),
        ("reward = lambda: 2", "reward is the function <lambda> of line 1 in the script"),
        ("reward = make", "reward is the function make of line"),
        ("_seed = 3", "_seed is 3"),
        ("make(); _cache['map'] = 1; title.cached = True", None),
        ("repr(SPACE)", None),
    ],
)
def test_a_change_to_a_module_is_named(change, text, sim):
    module = sim(SETTINGS)
    exec(change, vars(module))
    shown = warnings_of(module.make, 1)
    assert [f"{module.__name__}.{text}" in message for message in shown] == [True] * bool(text), shown


@both_methods
def test_a_change_to_an_installed_package_is_named_until_worker_init_repeats_it(start_method, sim):
    module = sim(SETTINGS, "site-packages")
    module.LENGTH = 7
    (message,) = warnings_of(lambda: module.make(), 2, start_method=start_method)
    assert "LENGTH is 7" in message
    module.LENGTH = 8
    repeat = partial(setattr, module, "LENGTH", 8)
    assert not warnings_of(module.make, 2, start_method=start_method, worker_init=repeat)


def test_a_patch_of_a_stock_env_is_named(monkeypatch):
    from gymnasium.envs.classic_control import CartPoleEnv

    monkeypatch.setattr(CartPoleEnv, "step", lambda self, action: None)
    (message,) = warnings_of("CartPole-v1", 1)
    assert "CartPoleEnv.step is the function <lambda>" in message


@pytest.mark.parametrize(
    ("source", "start_method", "name"),
    [
        ("rng = np.random.default_rng()", "forkserver", "rng"),
        ("rng = np.random.default_rng()", "spawn", None),
        ("class Env: _rng = random.Random(0)", "spawn", "Env._rng"),
        ("ids = itertools.count()", "forkserver", "ids"),
        ("N = 0\ndef make():\n  global N; N += 1; return Hooked()", "forkserver", "N"),
        (
            "rng = random.Random()\ndef make(env_index): return rng.seed(env_index) or Hooked()",
            "forkserver",
            None,
        ),
    ],
)
def test_module_state_that_makes_envs_alike_is_named(source, start_method, name, sim):
    module = sim(f"import itertools, random, numpy as np\n{source}")
    shown = warnings_of(module.make, 2, start_method=start_method)
    assert [f"{module.__name__}.{name}," in message for message in shown] == [True] * bool(name), shown


@pytest.mark.parametrize(
    "source", [np.random.default_rng(), np.random.RandomState(), random.Random(), iter([1, 2, 3])]
)
def test_a_captured_generator_is_named_if_it_is_copied(source):
    (message,) = warnings_of(lambda: source and CountingEnv(), 2)
    assert f"holds a {type(source).__name__} as source." in message
    assert not warnings_of(lambda: source and CountingEnv(), 1, num_envs=2)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_generator_among_the_arguments_is_named_unless_each_env_has_its_own(num_workers):
    make, each = lambda rng: CountingEnv(), [{"rng": np.random.default_rng()} for _ in range(2)]
    (message,) = warnings_of(make, num_workers, num_envs=2, env_kwargs=each[0])
    assert message.startswith("env_kwargs holds a Generator as ['rng']")
    assert not warnings_of(make, num_workers, num_envs=2, env_kwargs=each)


def test_a_captured_counter_list_or_sampled_space_is_named():
    count, seeds, space = 0, [1, 2], gymnasium.spaces.Discrete(9, seed=0)

    def make():
        nonlocal count
        count += 1
        return Echo(space, first=seeds.pop() * space.sample() % 9)

    shown = "\n".join(warnings_of(make, 2))
    assert "changed count," in shown and "changed len(seeds)," in shown and "as space._np_random" in shown


def test_captured_functions_of_the_global_generators_use_the_workers_own():
    draws = (random.random, np.random.rand)
    with AsyncEnvPool(lambda: CountingEnv([draw() for draw in draws]), 2) as pool:
        assert len({*itertools.chain(*pool.get_attr("episode_length"))}) == 4


def test_a_seeded_script_builds_the_same_envs_again(tmp_path):
    source = """
        import random, numpy as np
        from envpool_svc import AsyncEnvPool
        from tests.toy_envs import CountingEnv
        random.seed(0), np.random.seed(0)
        for _ in range(2):
            with AsyncEnvPool(lambda: CountingEnv(f"{random.random()} {np.random.rand()}"), 2) as pool:
                print(*pool.get_attr("episode_length"))
    """
    first, second = (run_script(tmp_path, source)[0].split() for _ in range(2))
    assert first == second and len(set(first)) == 8


def test_captured_memory_that_stops_being_shared_is_named(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import multiprocessing, warnings, numpy as np, torch
        from envpool_svc import AsyncEnvPool
        from tests.toy_envs import Hooked

        shared, mapped = torch.zeros(2).share_memory_(), np.memmap("file", mode="w+", shape=4)[1:]
        view, raw = shared.numpy(), np.frombuffer(multiprocessing.RawArray("d", 2))
        private, read_only, (pipe, _) = torch.zeros(2), np.memmap("file", mode="r"), multiprocessing.Pipe()
        torch.set_default_dtype(torch.float64)
        def make():
            print(torch.ones(1).dtype, pipe.closed)
            return (shared, mapped, view, raw, private, read_only) and Hooked()
        with warnings.catch_warnings(record=True) as shown:
            AsyncEnvPool(make, 1).close()
        print(*sorted(str(w.message).split(" as ")[1].split(",")[0] for w in shown), shown[0].filename)
        """,
    )
    assert out.splitlines() == ["torch.float64 True", f"mapped pipe raw shared view {tmp_path}/script.py"]


@both_methods
def test_shared_memory_and_a_managers_objects_stay_shared_and_live_on(start_method, tmp_path):
    out, err = run_script(
        tmp_path,
        f"""
        import multiprocessing
        from multiprocessing.shared_memory import SharedMemory
        from envpool_svc import AsyncEnvPool
        from tests.toy_envs import Hooked

        memory = SharedMemory(create=True, size=8)
        queue = multiprocessing.get_context("fork").Manager().Queue()
        def make(env_index):
            memory.buf[env_index] = 7
            SharedMemory(memory.name).close(), queue.put(env_index)
            return Hooked()
        AsyncEnvPool(make, 2, start_method={start_method!r}).close()
        again = SharedMemory(memory.name)
        print(list(again.buf[:3]), queue.get() + queue.get())
        memory.unlink()
        """,
    )
    assert (out, err) == ("[7, 7, 0] 1\n", "")


@both_methods
def test_the_scripts_settings_hold(start_method, tmp_path):
    out, _ = run_script(
        tmp_path,
        f"""
        import decimal, locale, multiprocessing, socket, sys, tempfile, gymnasium, numpy as np
        from envpool_svc import AsyncEnvPool
        from tests.toy_envs import Hooked

        def settings(env):
            return (
                sys.argv, sys.getrecursionlimit(), locale.setlocale(locale.LC_ALL),
                decimal.getcontext().prec, tempfile.gettempdir(), multiprocessing.get_start_method(),
                np.geterr(), np.get_printoptions(), gymnasium.logger.min_level, socket.getdefaulttimeout(),
            )
        sys.argv += ["--level", "3"]
        sys.setrecursionlimit(4321), locale.setlocale(locale.LC_ALL, "C"), socket.setdefaulttimeout(7)
        decimal.getcontext().prec, tempfile.tempdir, gymnasium.logger.min_level = 5, sys.path[0], 40
        multiprocessing.set_start_method("spawn"), np.seterr(divide="raise"), np.set_printoptions(2)
        with AsyncEnvPool(Hooked, 1, start_method={start_method!r}) as pool:
            print(settings(None), *pool.call("run", settings), sep="\\n")
        """,
    )
    in_script, in_worker = out.splitlines()
    assert in_worker == in_script


@pytest.mark.parametrize("where", ["worker_init", "factory"])
def test_a_variable_that_is_set_after_its_import_is_named(where, sim):
    module = sim("import os\nBACKEND = os.environ.get('SIM_GL')")

    def choose():
        os.environ.update(SIM_GL="egl", SIM_UNREAD="1")

    make, init = (
        (module.make, choose) if where == "worker_init" else (lambda: choose() or module.make(), None)
    )
    assert warnings_of(make, 2, worker_init=init) == [
        f"SIM_GL was set in a worker, but {module.__name__} had read it already, when it was loaded. "
        "Set SIM_GL before the pool is made."
    ]


def test_workers_are_no_part_of_the_mpi_job(monkeypatch):
    for name in ("OMPI_COMM_WORLD_RANK", "PMI_FD", "PMIX_RANK"):
        monkeypatch.setenv(name, "3")
    with AsyncEnvPool(Hooked, 1) as pool:
        assert pool.call(
            "run", lambda env: [name for name in os.environ if "PMI" in name or "OMPI" in name]
        ) == [[]]
    (message,) = warnings_of(lambda: CountingEnv(os.getenv("OMPI_COMM_WORLD_RANK")), 1)
    assert "read OMPI_COMM_WORLD_RANK, which workers do not get" in message


def test_a_debugger_or_a_prompt_points_to_a_pool_without_workers(monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    with AsyncEnvPool(Hooked, 1) as pool:
        with pytest.raises(EnvError, match=r"breakpoint\(\) needs the terminal.*num_workers=0"):
            pool.call("run", lambda env: breakpoint())
        with pytest.warns(UserWarning, match="standard input.*num_workers=0"):
            assert pool.call("run", lambda env: sys.stdin.readline()) == [""]


@both_methods
def test_records_reach_the_scripts_handlers_once_under_its_levels(start_method, tmp_path):
    (tmp_path / "chatty.py").write_text(
        textwrap.dedent("""
        import logging, sys, threading
        from tests.toy_envs import CountingEnv
        log, own = logging.getLogger("chatty"), logging.getLogger("own")
        log.setLevel(logging.ERROR), own.addHandler(logging.StreamHandler(sys.stdout))
        own.propagate = False
        class Env(CountingEnv):
            def talk(self):
                log.debug("hidden"), log.info("env %d", self.index, extra={"lock": threading.Lock()})
                logging.getLogger("other").info("hidden"), own.warning("own handler")
                try:
                    1 / 0
                except ZeroDivisionError:
                    logging.exception("failed")
            def close(self):
                threading.Timer(0.1, log.warning, ["from a thread"]).start()
        """)
    )
    out, err = run_script(
        tmp_path,
        f"""
        import logging, chatty
        from envpool_svc import AsyncEnvPool
        logging.basicConfig(filename="log", format="%(name)s %(funcName)s %(message)s")
        chatty.log.setLevel(logging.INFO)
        with AsyncEnvPool(chatty.Env, 1, start_method={start_method!r}) as pool:
            pool.call("talk")
            chatty.log.setLevel(logging.WARNING), logging.disable(logging.ERROR)
            pool.call("talk")
            logging.disable(0)
        """,
    )
    lines = (tmp_path / "log").read_text().splitlines()
    assert lines[:3] == ["chatty talk env 0", "root talk failed", "Traceback (most recent call last):"]
    assert lines[-2:] == ["ZeroDivisionError: division by zero", "chatty run from a thread"]
    assert (out, err) == ("own handler\n" * 2, "") and lines.count("root talk failed") == 1


def test_worker_init_may_still_give_each_worker_a_log_file(tmp_path, caplog):
    init = partial(logging.basicConfig, filename=tmp_path / "log", level=logging.INFO)
    AsyncEnvPool(lambda: logging.info("built") or CountingEnv(), 1, worker_init=init).close()
    assert ((tmp_path / "log").read_text(), caplog.messages) == ("INFO:root:built\n", ["built"])
