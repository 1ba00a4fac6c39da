"""Each env has its own copy of the script's globals, and all share the variables of the script's classes."""

import abc
import dataclasses
import enum
import functools
import os
import textwrap
import typing
from os import environ

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from envpool_svc import AsyncEnvPool, EnvError
from tests.toy_envs import CountingEnv

with_and_without_workers = pytest.mark.parametrize("num_workers", [0, 1])


def script(source):
    """Run `source` as if it were the script, and return its globals."""
    head = "import threading, gymnasium, numpy as np\nfrom tests.toy_envs import CountingEnv\n"
    exec(head + textwrap.dedent(source), names := {"__name__": "__main__"})
    return names


def lengths(make, num_workers, num_envs=3, **options):
    with AsyncEnvPool(make, num_workers, num_envs=num_envs, **options) as pool:
        return pool.get_attr("episode_length")


SET_BY_INIT = """
    LEVELS, CONFIG, SIZE = None, {"size": 0}, 0
    class Settings:
        size = 0
    def load():
        global LEVELS, CLIENT, SIZE
        LEVELS, CLIENT, SIZE = [1, 2, 3], threading.Lock(), 4
    def init():
        load()
        CONFIG["size"], Settings.size, globals()["TABLE"] = 5, 6, np.zeros(20_000)
    def read():
        TABLE[0] += 7
        return LEVELS.pop(), CLIENT.locked(), SIZE, CONFIG["size"], Settings.size, TABLE.sum()
    class Env(CountingEnv):
        def __init__(self):
            super().__init__(read())
"""


@with_and_without_workers
def test_each_env_gets_a_copy_of_what_worker_init_has_set_in_the_script(num_workers, monkeypatch):
    names = script(SET_BY_INIT)
    monkeypatch.setitem(gymnasium.registry, "Late-v0", EnvSpec("Late-v0", names["Env"]))
    factories = 2 * [names["Env"], "Late-v0", eval("lambda: CountingEnv(read())", names)]
    assert lengths(factories, num_workers, 6, worker_init=names["init"]) == [(3, False, 4, 5, 6, 7)] * 6


@with_and_without_workers
def test_envs_see_what_worker_init_has_done_to_a_closure_or_an_argument(num_workers):
    level, config = 0, {}

    def init():
        nonlocal level
        level, config["levels"] = 5, [1, 2]

    make = lambda config: CountingEnv(level + config["levels"].pop())  # noqa: E731
    assert lengths(make, num_workers, worker_init=init, env_kwargs={"config": config}) == [7] * 3


@with_and_without_workers
def test_envs_cannot_draw_alike_from_a_generator_that_worker_init_has_made(num_workers):
    names = script("""
        HELD = {"before": np.random.default_rng(0)}
        def init(): HELD["after"] = np.random.default_rng(0)
        def make(key): return CountingEnv(HELD[key].random())
    """)
    for key in ("before", "after"):
        with pytest.raises(EnvError, match="Every env gets a copy"):
            lengths(names["make"], num_workers, worker_init=names["init"], env_kwargs={"key": key})


def test_an_env_that_is_built_again_starts_from_what_worker_init_left():
    names = script("""
        def init():
            global LEVELS
            LEVELS = [7, 8, 9]
        class Env(CountingEnv):
            def __init__(self): super().__init__(LEVELS.pop())
            def step(self, action): raise RuntimeError
    """)
    with AsyncEnvPool(names["Env"], 1, num_envs=2, worker_init=names["init"], max_restarts=2) as pool:
        assert pool.rollout(1)["next", "restarted"].all()
        assert pool.get_attr("episode_length") == [9, 9]


@with_and_without_workers
def test_a_factory_its_arguments_and_a_registration_have_the_same_globals(num_workers, monkeypatch):
    names = script("""
        TASK = None
        class Env(CountingEnv):
            episode_length = property(lambda self: (TASK, self.read()), lambda self, value: None)
        def read(): return TASK
        def make(env_index, read):
            global TASK
            TASK = env_index
            (env := gymnasium.make("Task-v0").unwrapped).read = read
            return env
    """)
    monkeypatch.setitem(gymnasium.registry, "Task-v0", EnvSpec("Task-v0", names["Env"]))
    assert lengths(names["make"], num_workers, env_kwargs={"read": names["read"]}) == [(0, 0), (1, 1), (2, 2)]


def test_an_env_that_makes_an_id_later_gets_its_own_copy_of_the_registration(monkeypatch):
    levels = [1, 2, 3]
    monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", lambda: CountingEnv(levels.pop())))
    with AsyncEnvPool(CountingEnv, 1, num_envs=2) as pool:
        assert pool.map(lambda env: gymnasium.make("Own-v0").unwrapped.episode_length) == [3, 3]


@with_and_without_workers
def test_class_variables_stay_shared_while_each_env_has_its_own_captures(num_workers):
    levels = [7, 8, 9]

    class Base(CountingEnv, abc.ABC, typing.Generic[typing.AnyStr]):
        made, kinds, total = [], [], 0

        def __init_subclass__(cls):
            Base.kinds.append(cls.__name__)

        @classmethod
        @abc.abstractmethod
        def count(cls): ...

        def add(self):
            Base.total += 10
            return Base.total if levels and isinstance(self, Env) else None

    class Env(Base):
        instances = 0

        def __init__(self):
            self.made.append(1)
            super(Env, self).__init__((self.count(), len(self.made), self.add(), self.level))  # noqa: UP008

        @classmethod
        def count(cls):
            cls.instances += 1
            return cls.instances

        @functools.cached_property
        def level(self):
            return levels.pop()

    with AsyncEnvPool(Env, num_workers, num_envs=3) as pool:
        assert pool.get_attr("episode_length") == [(count, count, 10 * count, 9) for count in (1, 2, 3)]
        # The call brings the script's class along, which must not overwrite the envs' one.
        assert pool.map(lambda env: (Env.instances, type(env) is Env, env.kinds)) == [(3, True, ["Env"])] * 3
    assert (Env.instances, Env.kinds, levels) == (0 if num_workers else 3, ["Env"], [7, 8, 9])


def test_a_remote_call_leaves_the_variables_of_an_envs_class_alone():
    class Env(CountingEnv):
        instances = 0

        def __init__(self):
            Env.instances += 1
            super().__init__()

    with AsyncEnvPool(Env, 1, num_envs=2) as pool:
        assert pool.map(lambda env: Env.instances) == [2, 2]


@with_and_without_workers
def test_the_caller_recognizes_the_classes_that_come_back(num_workers):
    texts = {"error": "failed"}

    class Failure(Exception):
        def __str__(self):
            return texts["error"]

    class Mode(enum.Enum):
        EASY = 1

        def text(self):
            return texts["error"]

    @dataclasses.dataclass(slots=True)
    class Level:
        number: int

        def text(self):
            return texts["error"]

    class Env(CountingEnv):
        default = Level(1)

        def parts(self):
            return Level(2), Mode.EASY, isinstance(self.default, Level)

        def step(self, action):
            raise Failure

    with AsyncEnvPool(Env, num_workers, num_envs=2) as pool:
        assert pool.call("parts") == [(Level(2), Mode.EASY, True)] * 2
        with pytest.raises(EnvError) as caught:
            pool.rollout(1)
    assert isinstance(caught.value.__cause__, Failure)


@with_and_without_workers
def test_each_env_may_use_an_id_with_a_generator_of_its_own(num_workers, monkeypatch):
    ids = [f"Seeded{seed}-v0" for seed in range(3)]
    for seed, name in enumerate(ids):
        kwargs = {"rng": np.random.default_rng(seed)}
        spec = EnvSpec(name, lambda rng: CountingEnv(rng.random()), kwargs=kwargs)
        monkeypatch.setitem(gymnasium.registry, name, spec)
    expected = [np.random.default_rng(seed).random() for seed in range(3)]
    for make in (
        ids,
        lambda env_index: gymnasium.make(ids[env_index]),
        lambda env_index: gymnasium.make(f"Seeded{env_index}-v0"),
        [lambda name=name: gymnasium.make(name) for name in ids],
    ):
        assert lengths(make, num_workers) == expected
    for make in ([ids[0], ids[0], ids[1]], ids[0], lambda env_index: gymnasium.make("Seeded0-v0")):
        with pytest.raises(EnvError, match="Every env gets a copy"):
            lengths(make, num_workers)


def test_a_captured_environ_is_the_workers_own():
    def make(env_index):
        environ["SIM_TASK"] = str(env_index)
        return CountingEnv()

    with AsyncEnvPool(make, 1, num_envs=2) as pool:
        assert pool.map(lambda env: os.environ["SIM_TASK"]) == ["0", "1"]


CONSTANTS = """
    import dataclasses, functools, typing
    CONFIG, LEVELS = {"size": 3}, [7, 8, 9]
    class Point(typing.NamedTuple):
        x: int
    @dataclasses.dataclass(frozen=True)
    class Cell:
        x: int
        def is_inside(self): return self.x < CONFIG["size"]
    @dataclasses.dataclass
    class Rules:
        start: object = dataclasses.field(default_factory=lambda: Cell(0))
    class Task:
        by_name = {}
        def __init_subclass__(cls): Task.by_name[cls.__name__] = cls
    class Easy(Task):
        def level(self): return LEVELS.pop()
    class Env(CountingEnv):
        GOAL, REWARDS, ORIGIN, TASKS = Cell(2), {Cell(1): 5}, Point(0), {"size": lambda: CONFIG["size"]}
        def add(self, step): return CONFIG["size"] + step
        add_one = functools.partialmethod(add, 1)
        def found(self):
            equal = Cell(2) == self.GOAL, Point(0) == self.ORIGIN, Rules().start == Cell(0)
            return all(equal), self.REWARDS.get(Cell(1)), self.TASKS["size"](), self.add_one(), self.level
    def make(env_index):
        CONFIG["size"] = env_index
        count.calls += 1
        (env := Env()).level = Task.by_name["Easy"]().level(), count()
        return env
    def count(): return count.calls
    count.calls = 0
"""


@with_and_without_workers
def test_the_code_and_constants_in_class_variables_are_each_envs_own(num_workers):
    with AsyncEnvPool(script(CONSTANTS)["make"], num_workers, num_envs=2) as pool:
        assert pool.call("found") == [(True, 5, size, size + 1, (9, 1)) for size in (0, 1)]
