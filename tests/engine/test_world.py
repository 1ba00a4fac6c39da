"""An env in a worker meets what it would in the script, or an error says why it cannot."""

import contextlib
import copy
import ctypes
import importlib
import itertools
import logging
import os
import random
import sys
import textwrap
import threading
import warnings
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest

from envpool_svc import AsyncEnvPool, EnvError
from envpool_svc.objects.code import is_users_file
from tests.processes import run_script
from tests.toy_envs import CountingEnv, Hooked

pytestmark = pytest.mark.fresh_interpreters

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


def test_ordinary_factories_get_no_warning(run_forked, tmp_path):
    out, _ = run_forked(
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
                AsyncEnvPool(make, 1, num_envs=2).close()
            AsyncEnvPool(ids[2], 1, start_method="spawn").close()
            make_vec_env(ids[0], 2, seed=0, vec_env_cls=PoolVecEnv).close()
        print([str(warning.message) for warning in shown])
        """,
    )
    assert out.splitlines()[-1] == "[]"


def test_the_scripts_registrations_hold(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import threading, ale_py, gymnasium as gym, minigrid, numpy as np
        from envpool_svc import AsyncEnvPool, EnvError
        from tests.toy_envs import CountingEnv

        rng, limits = np.random.default_rng(0), [9, 8, 7]
        class Mine(CountingEnv):
            def __init__(self): super().__init__(limits.pop())
            def draw(self): return rng.random()
        def again():
            gym.register("CartPole-v1", Mine, max_episode_steps=4)
            return gym.make("CartPole-v1")

        gym.register("Mine-v0", "__main__:Mine", max_episode_steps=3)
        gym.registry["ALE/Pong-v5"].max_episode_steps = 2
        gym.registry["MiniGrid-Empty-5x5-v0"].max_episode_steps = 2
        gym.registry["Pendulum-v1"].kwargs["lock"] = threading.Lock()
        for make in ("ALE/Pong-v5", "minigrid:MiniGrid-Empty-5x5-v0", again, "Pendulum-v1", "Mine-v0"):
            try:
                with AsyncEnvPool(make, 1, num_envs=1 + (make == "Mine-v0")) as pool:
                    print(pool.get_attr("_max_episode_steps")[0], len(pool.warnings))
                    if make == "Mine-v0":
                        print(pool.get_attr("episode_length"))
                        pool.call("draw")
            except EnvError as error:
                print(repr(error.__cause__)[:55])
        """,
    )
    assert out.splitlines() == [
        *("2 0", "2 0", "4 0", 'TypeError("The registration of Pendulum-v1 cannot be se'),
        *("3 0", "[7, 7]", 'TypeError("Every env gets a copy of a Generator that th'),
    ]


SETTINGS = """
    import argparse, enum, os, threading, time, gymnasium, numpy as np
    LENGTH, CONFIG, LEVELS, options = 5, {"speed": 1.5}, ["a"], argparse.Namespace(hard=False)
    PID, is_ready, _level, TABLE = os.getpid(), False, 0, np.zeros(3)
    LOCK, _client, _fonts, GUARDED = threading.Lock(), None, {}, {"lock": threading.Lock(), "size": 1}
    MAPS = [{"name": "easy"}, {"name": "hard"}]
    MAP, SPACE, Mode = MAPS[0], gymnasium.spaces.Box(0, 1), enum.Enum("Mode", "A B", module=__name__)
    MODE, started = Mode.A, []
    def reward(): return 1
    def cost(): return 3
    def bonus(): return 4
    def speed(config=CONFIG): return config["speed"]
    def set_level(level):
        global _level
        _level = level
    def start():
        global is_ready, _client
        if not is_ready:
            is_ready = True
            started.append(os.getpid())
        _client = _client or threading.Lock()
        _fonts["small"] = threading.Lock()
    class Env(Hooked):
        gravity = 10
        def name(self): return "stock"
    def make():
        start()
        return Env()
"""
CHANGES = {
    "LENGTH = 7": "LENGTH",
    "ADDED = (1, 'b')": "ADDED",
    "CONFIG['speed'] = 2.0": "speed()",
    "LEVELS.append('b')": "LEVELS",
    "options.hard = True": "options.hard",
    "TABLE[1] = 4": "TABLE.tolist()",
    "Env.gravity = 2": "Env.gravity",
    "Env.name = lambda self: 'patched'": "Env.name(None)",
    "cost = bonus": "cost()",
    "set_level(3)": "_level",
    "MAP = MAPS[1]": "MAP, MAPS",
    "MODE = Mode.B": "MODE is Mode.B, Mode.A.name",
    "start(), repr(SPACE)": "PID == os.getpid() or PID == os.getppid(), os.getpid() in started",
}


@pytest.mark.parametrize(("folder", "start_method"), [("own", "forkserver"), ("site-packages", "spawn")])
def test_what_the_script_has_changed_in_a_module_reaches_the_envs(folder, start_method, sim):
    module = sim(SETTINGS, folder)
    changes = CHANGES | ({"GUARDED['size'] = 2": "GUARDED['size']"} if folder == "own" else {})
    exec("\n".join(changes), vars(module))
    module.reward = lambda: 2
    read = f"[{', '.join(f'({each})' for each in changes.values())}, reward()]"
    with AsyncEnvPool(module.make, 1, start_method=start_method) as pool:
        assert pool.map(lambda env: eval(read, vars(module))) == [eval(read, vars(module))]
        assert not pool.warnings


TIES = """
    import types, numpy as np
    A = B = CURRENT = None
    WHOLE = np.zeros(4)
    PART, KEPT, MAPS = WHOLE[:2], np.zeros(4), [{"size": 1}, {"size": 2}]
    INNER = {"size": 1}
    CONFIG = {"inner": INNER}
    def size(config=CONFIG): return config["inner"]["size"]
"""


def test_values_in_modules_have_in_common_what_they_have_in_common_in_the_script(sim):
    module, other = sim(TIES), sim("VIEW = None")
    exec("A = np.zeros(4); B = A[:2]; WHOLE[3] = 5; CURRENT = MAPS[1]; INNER['size'] = 2", vars(module))
    other.VIEW = module.KEPT[1:]

    def change(env):
        exec("A += 1; WHOLE += 1; KEPT += 3; CURRENT['size'] = 7; INNER['size'] += 1", vars(module))
        return [module.B.tolist(), module.PART.tolist(), other.VIEW.tolist(), module.MAPS, module.size()]

    with AsyncEnvPool(module.make, 1) as pool:
        assert pool.map(change) == [[[1, 1], [1, 1], [3, 3, 3], [{"size": 1}, {"size": 7}], 3]]


@pytest.mark.parametrize("folder", ["own", "site-packages"])
def test_what_the_script_has_deleted_in_a_module_is_missing_for_the_envs(folder, sim):
    module = sim(SETTINGS, folder)
    paths = ["LENGTH", "TABLE", "Env.gravity", "options.hard", "CONFIG['speed']"]
    paths += ["bonus", "Env.name"] if folder == "own" else []
    exec(f"del {', '.join(paths)}", vars(module))

    def find(env):
        found = []
        for path in [*paths, "LEVELS"]:
            with contextlib.suppress(NameError, AttributeError, KeyError):
                found.append(eval(path, vars(module)))
        return found

    with AsyncEnvPool(module.make, 1) as pool:
        assert pool.map(find) == [[["a"]]]


def test_what_the_script_has_set_through_a_function_reaches_the_envs(sim):
    own = sim("""
        HARD = FOGGY = False
        def set_hard(value):
            global HARD
            HARD = value if value != HARD else HARD
        def add_fog():
            global FOGGY
            FOGGY = True
            return FOGGY
    """)
    library = sim(
        """
        _CONFIG, _started = {}, {}
        class Reference:
            def __init__(self, value): self.value = value
        def bind(name, value): _CONFIG.setdefault(name, Reference(value)), _started.setdefault(name, True)
        """,
        "site-packages",
    )
    own.set_hard(True), own.add_fog(), library.bind("size", 7)
    make = lambda: CountingEnv((own.HARD, own.FOGGY, library._CONFIG["size"].value, library._started))  # noqa: E731
    with AsyncEnvPool(make, 1) as pool:
        assert pool.get_attr("episode_length") == [(True, True, 7, {})]


def test_a_default_that_comes_from_a_setting_is_as_in_the_script(sim):
    config = sim("LENGTH = 1")
    config.LENGTH = 7
    module = sim(f"import {config.__name__} as config\ndef length(value=config.LENGTH): return value")
    with AsyncEnvPool(lambda: CountingEnv(module.length()), 1) as pool:
        assert pool.get_attr("episode_length") == [7]


def test_a_patch_of_a_stock_env_holds(monkeypatch):
    from gymnasium.envs.classic_control import CartPoleEnv

    step = CartPoleEnv.step
    monkeypatch.setattr(
        CartPoleEnv, "step", lambda self, action: (step(self, action)[0], 5, False, False, {})
    )
    with AsyncEnvPool("CartPole-v1", 1) as pool:
        assert pool.rollout(2)["next", "reward"].flatten().tolist() == [5, 5]


def test_a_value_that_cannot_be_carried_is_an_error_only_in_the_users_own_module(sim):
    own, installed = sim("CLIENT = None"), sim("CLIENT = None", "site-packages")
    own.CLIENT = installed.CLIENT = threading.Lock()
    with pytest.raises(EnvError, match=f"TypeError.*set {own.__name__}.CLIENT .*worker_init"):
        AsyncEnvPool(own.make, 1)
    connect = lambda: setattr(own, "CLIENT", threading.Lock())  # noqa: E731
    assert not warnings_of(lambda: installed and own.make(), 1, worker_init=connect)


def test_a_package_is_installed_wherever_pip_has_put_it(tmp_path, monkeypatch):
    (tmp_path / "lib-1.dist-info").mkdir()
    (tmp_path / "lib-1.dist-info" / "RECORD").write_text("lib/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert [is_users_file(str(tmp_path / name)) for name in ("lib/envs/a.py", "mine.py")] == [False, True]


def test_generators_in_a_module_do_not_make_envs_alike(sim):
    module = sim("""
        import random, numpy as np
        free = [*(a := np.random.default_rng(), b := np.random.RandomState(), c := random.Random())]
        seeded = np.random.default_rng(0)
        class Env: rng = random.Random(0)
    """)
    with AsyncEnvPool(module.make, 2) as pool:
        draws = pool.map(lambda env: [generator.random() for generator in module.free])
        assert len({*itertools.chain(*draws)}) == 6
        for draw in (lambda env: module.seeded.random(), lambda env: module.Env.rng.randint(0, 9)):
            with pytest.raises(EnvError, match=rf"copy of {module.__name__}\.(seeded|Env.rng).*env_index"):
                pool.map(draw)


@pytest.mark.parametrize(
    "source", [np.random.default_rng(), np.random.RandomState(), random.Random(), iter([1, 2, 3])]
)
def test_a_captured_generator_is_refused(source):
    class Drawing(CountingEnv):
        def draw(self):
            return source

    for make in (lambda: source and CountingEnv(), Drawing):
        with pytest.raises(TypeError, match=f"holds a {type(source).__name__} source.*env_index"):
            AsyncEnvPool(make, 1, num_envs=2)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_generator_among_the_arguments_is_refused_unless_each_env_has_its_own(num_workers):
    make, each = lambda rng: CountingEnv(rng.random()), [{"rng": np.random.default_rng(0)} for _ in range(2)]
    with pytest.raises(TypeError, match="env_kwargs holds a Generator rng.*env_index"):
        AsyncEnvPool(make, num_workers, num_envs=2, env_kwargs=each[0])
    assert not warnings_of(make, num_workers, num_envs=2, env_kwargs=each)


def test_a_captured_counter_or_seed_sequence_is_refused():
    count, seeds = 0, np.random.SeedSequence(0)

    def make():
        nonlocal count
        count += 1
        return CountingEnv(count)

    with pytest.raises(TypeError, match="holds the counter count.*env_index"):
        AsyncEnvPool(make, 2)
    with pytest.raises(TypeError, match="holds a SeedSequence seeds.*env_index"):
        AsyncEnvPool(lambda: CountingEnv(seeds.spawn(1)), 2)


def test_a_generator_inside_a_captured_object_is_an_error_only_when_envs_draw_alike_from_it():
    held = {
        "space": gymnasium.spaces.Discrete(9, seed=0),
        "legacy": np.random.RandomState(0),
        "python": random.Random(0),
        "ids": itertools.count(),
        "free": np.random.default_rng(),
    }

    def make():
        env = CountingEnv()
        env.held = held
        return env

    with AsyncEnvPool(make, 1, num_envs=2) as pool:
        for draw in (
            "space.sample()",
            "legacy.randn()",
            "python.choice('ab')",
            "next(ids)",
            "deepcopy(space).sample()",
        ):
            with pytest.raises(EnvError, match="TypeError: Every env gets a copy.*env_index"):
                pool.map(lambda env, draw=draw: eval(draw, {"deepcopy": copy.deepcopy}, env.held))
        assert len(set(pool.map(lambda env: env.held["free"].random()))) == 2
        seeded = pool.map(lambda env: env.held["python"].seed(0) or env.held["python"].random())
        assert seeded == [random.Random(0).random()] * 2


def test_a_scripts_functions_share_their_globals_within_each_env(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        from envpool_svc import AsyncEnvPool
        from tests.toy_envs import CountingEnv

        class Mine(CountingEnv):
            def task(self): return TASK
        def make(env_index):
            global TASK
            TASK = env_index
            return Mine()
        print(AsyncEnvPool(make, 1, num_envs=3).call("task"))
        """,
    )
    assert out == "[0, 1, 2]\n"


def test_an_env_creator_works_unless_it_shares_statistics(run_forked, tmp_path):
    pytest.importorskip("torchrl")
    out, _ = run_forked(
        tmp_path,
        """
        from torchrl.envs import EnvCreator, GymEnv, TrajCounter, TransformedEnv
        from envpool_svc import AsyncEnvPool

        print(AsyncEnvPool(EnvCreator(lambda: GymEnv("CartPole-v1")), 1, num_envs=2).rollout(2).numel())
        try:
            AsyncEnvPool(EnvCreator(lambda: TransformedEnv(GymEnv("CartPole-v1"), TrajCounter())), 1)
        except TypeError as error:
            print("Put that transform outside the pool" in str(error))
        """,
    )
    assert out.split() == ["4", "True"]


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


def test_captured_memory_stays_shared_or_is_refused(run_forked, tmp_path):
    out, _ = run_forked(
        tmp_path,
        """
        import mmap, multiprocessing, numpy as np, torch
        from multiprocessing.shared_memory import SharedMemory
        from envpool_svc import AsyncEnvPool
        from tests.toy_envs import Hooked

        memory = SharedMemory(create=True, size=16)
        arrays = [
            torch.zeros(2).share_memory_(), torch.zeros(2).share_memory_().numpy(),
            np.memmap("file", mode="w+", shape=4)[1::2], np.frombuffer(multiprocessing.RawArray("d", 2)),
            np.ndarray(2, np.uint8, memory.buf), torch.zeros(2), np.memmap("file", mode="c")[::2],
        ]
        large = torch.zeros(2, 50_000)
        row = large[1]
        torch.set_default_dtype(torch.float64)
        def make(env_index):
            print(torch.ones(1).dtype, float(large.sum()), env_index)
            row[0] = 1
            assert large[1, 0] == 1
            for array in arrays:
                array[env_index] = 1 + env_index
            return Hooked()
        AsyncEnvPool(make, 1, num_envs=2).close()
        print(*(int(array.sum()) for array in arrays))
        pipe, anonymous = multiprocessing.Pipe()[0], np.frombuffer(mmap.mmap(-1, 8))
        for lost in (pipe, anonymous, multiprocessing.RawValue("d")):
            try:
                AsyncEnvPool(lambda: lost and Hooked(), 1)
            except TypeError as error:
                print("because of 'lost'" in str(error))
        del arrays
        memory.unlink()
        """,
    )
    assert out.splitlines() == ["torch.float64 0.0 0", "torch.float64 0.0 1", "3 3 3 3 3 0 0", *["True"] * 3]


def test_a_large_array_is_each_envs_own_and_is_held_once():
    table = np.ones((4, 1 << 20))  # 32 MiB

    def make(index):
        env = CountingEnv()
        env.table = table
        table[0, index] = table.sum()
        return env

    with AsyncEnvPool([partial(make, index) for index in range(8)], 1) as pool:
        assert pool.map(lambda env: env.table.sum()) == [2 * table.size - 1] * 8
        maps = psutil.Process(pool.worker_pids[0]).memory_maps()
        assert (
            sum(each.pss for each in maps if "memfd" in each.path or "/" not in each.path) < 3 * table.nbytes
        )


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
def test_a_variable_that_is_set_in_the_worker_comes_before_the_import_of_an_id(where, sim, monkeypatch):
    module = sim("""
        import os
        from tests.toy_envs import CountingEnv
        BACKEND, LENGTH = os.environ.get("SIM_GL"), 1
        def make(): return CountingEnv((BACKEND, LENGTH))
    """)
    module.LENGTH = 7
    spec = gymnasium.envs.registration.EnvSpec("Sim-v0", f"{module.__name__}:make")
    monkeypatch.setitem(gymnasium.registry, "Sim-v0", spec)
    make, init = "Sim-v0", lambda: os.environ.update(SIM_GL="egl")
    if where == "factory":
        make, init = lambda: os.environ.update(SIM_GL="egl") or gymnasium.make("Sim-v0"), None
    with AsyncEnvPool(make, 1, worker_init=init) as pool:
        assert pool.get_attr("episode_length") == [("egl", 7)]


def test_an_env_reads_its_mpi_rank_but_is_no_part_of_the_job(monkeypatch):
    names = ["OMPI_COMM_WORLD_RANK", "PMI_FD", "PMIX_RANK"]
    for name in names:
        monkeypatch.setenv(name, "3")
    with AsyncEnvPool(Hooked, 1) as pool:
        assert pool.map(lambda env: [os.environ[name] for name in names]) == [["3"] * 3]
        assert pool.map(lambda env: [ctypes.CDLL(None).getenv(name.encode()) for name in names]) == [[0] * 3]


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


def test_envs_see_changes_to_cached_settings_and_to_the_plot_style(sim):
    matplotlib = pytest.importorskip("matplotlib")
    module = sim(
        """
        import dataclasses, functools, os, threading, matplotlib
        @dataclasses.dataclass
        class Settings:
            length: int = 1
        @functools.lru_cache
        def get_settings(): return Settings()
        @functools.cache
        def options(): return {"lock": threading.Lock()}
        @functools.cache
        def connection(): return [os.getpid()]
        def seen(env):
            is_own = connection() == [os.getpid()] and not options()["lock"].locked()
            return get_settings().length, is_own, matplotlib.rcParams["figure.dpi"]
        """
    )
    module.get_settings().length = 7
    module.options(), module.connection()
    with matplotlib.rc_context({"figure.dpi": 42}), AsyncEnvPool(module.make, 1) as pool:
        assert pool.map(module.seen) == [(7, True, 42)]
