"""What one env can do to the others in its worker."""

import copy
import gc
import importlib
import os
import random
import sys
import textwrap
from functools import partial

import gymnasium
import numpy as np
import pytest

from envpool_svc import AsyncEnvPool, EnvError, WorkerDiedError
from envpool_svc.process import script
from envpool_svc.runner import generators
from tests.engine.faulty import Exclusive, Faulty, SharesEngine
from tests.templates import pool_with_torch
from tests.toy_envs import CountingEnv


class Duck:
    observation_space, action_space = CountingEnv.observation_space, CountingEnv.action_space
    reset = step = None


def marks(pool, steps):
    return pool.rollout(steps)["next", "restarted"][..., 0].int().tolist()


@pytest.mark.parametrize("form", ["itself", "wrapped", "adapted"])
def test_one_object_cannot_serve_two_envs(form, monkeypatch):
    env = CountingEnv()
    if form == "adapted":
        env = type("Quacking", (Duck,), {"reset": lambda self: None, "step": lambda self, action: None})()
    monkeypatch.setattr(sys, "kept_env", env, raising=False)  # What a module holds is not copied.
    make = (lambda: gymnasium.Wrapper(sys.kept_env)) if form == "wrapped" else lambda: sys.kept_env
    with pytest.raises(EnvError, match="same object, a (CountingEnv|Quacking)") as caught:
        AsyncEnvPool(make, 0, num_envs=4)
    assert caught.value.env_indices == [1, 2, 3]
    assert "one instance" not in str(caught.value)


def test_a_captured_env_serves_a_worker_of_its_own_and_is_fresh_after_a_restart(tmp_path):
    env = Faulty("exception", "step", tmp_path / "once", env_index=1)
    with AsyncEnvPool(lambda: env, 1, max_restarts=1) as pool:
        assert marks(pool, 4) == [[0, 1, 0, 0]]
        assert len(pool.get_attr("resets")[0]) == 2  # The old object's first reset is not among them.


def random_factory(seed, folder, sources):
    """Return a factory of envs that each use their own random choice of what a process has only one of."""
    levels, table, inner, level = list(range(500)), np.zeros(20_000), CountingEnv(10**6), None

    def with_torch(name, *arguments):
        # The pool must find out without the help of this name.
        return getattr(importlib.import_module("to" + "rch"), name)(*arguments)

    class Env(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
        action_space = gymnasium.spaces.Discrete(2)

        def __init__(self, choices):
            self.sources = choices.sample(sources, choices.randint(0, 4))
            self.seeds_itself, self.first_draw = choices.random() < 0.5, choices.randint(0, 6)
            self.length, self.steps = choices.randint(2, 5), 0
            self.start = self.read() if choices.random() < 0.3 else 0

        def read(self):
            table[0] += 1
            reads = {
                "random": random.gauss,
                "numpy": np.random.normal,
                "object": np.random.mtrand._rand.uniform,
                "torch": lambda *_: float(with_torch("rand", ())),
                "list": lambda *_: levels.pop(),
                "array": lambda *_: table[0],
                "env": lambda *_: inner.step(0)[0][0],
                "rebound": lambda *_: level,
                "variable": lambda *_: int(os.environ.get("SIM_TASK", -1)),
                "directory": lambda *_: len(os.getcwd()),
            }
            return sum(reads[source](0, 1) for source in self.sources)

        def reset(self, *, seed=None, options=None):
            if seed is not None and self.seeds_itself:
                random.seed(seed), np.random.seed(seed)
                if "torch" in self.sources:
                    with_torch("manual_seed", seed)
            return np.array([self.start + (self.read() if self.steps >= self.first_draw else 0.0)]), {}

        def step(self, action):
            self.steps += 1
            value = self.read() if self.steps >= self.first_draw else 0
            return np.array([value], np.float64), 0.0, False, self.steps % self.length == 0, {}

    def make(env_index):
        nonlocal level
        choices, level = random.Random(seed * 100 + env_index), env_index
        inner.reset()
        if choices.random() < 0.5:
            os.environ["SIM_TASK"] = str(env_index)
        if choices.random() < 0.5:
            os.makedirs(folder / ("x" * (env_index + 1)), exist_ok=True)
            os.chdir(folder / ("x" * (env_index + 1)))
        return Env(choices)

    return make


SOURCES = ["random", "numpy", "object", "list", "array", "env", "rebound", "variable", "directory"]


@pytest.mark.parametrize(
    ("seed", "sources", "num_envs", "workers"),
    [(0, SOURCES, 12, [1, 5]), (1, SOURCES, 12, [2]), (2, ["torch", "numpy"] * 2, 4, [1])],
)
def test_every_number_of_workers_gives_the_data_of_one_process_per_env(
    seed, sources, num_envs, workers, tmp_path, monkeypatch
):
    def run(num_workers):
        monkeypatch.setattr(
            script, "_derive_seeds", lambda: [1, 2, 3]
        )  # As a seeded script's first pool has.
        start = pool_with_torch if "torch" in sources else AsyncEnvPool
        with start(random_factory(seed, tmp_path, sources), num_workers, num_envs=num_envs) as pool:
            seen = [pool.reset()["observation"], pool.rollout(4)["next", "observation"]]
            seen += [pool.reset(seed)["observation"], pool.rollout(120)["next", "observation"]]
            seen += [np.array(pool.call("read")), pool.reset(7, env_indices=[1])["observation"]]
            return [each.tolist() for each in (*seen, pool.rollout(6)["observation"])]

    alone = run(num_envs)
    assert len({str(row) for row in alone[3]}) > num_envs / 2
    for num_workers in workers:
        assert run(num_workers) == alone


LATE_DRAWS = """
    import importlib, numpy as np, gymnasium
    class Late(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
        def reset(self, *, seed=None, options=None):
            self.steps = 0
            return np.zeros(1, np.float32), {}
        def step(self, action):
            self.steps += 1
            draw = importlib.import_module("torch").rand if self.steps > 110 else np.zeros
            return np.array(np.asarray(draw(1)), np.float32), 0.0, False, False, {}
"""


def test_an_env_whose_first_draw_from_torch_comes_late_has_its_own_generator(tmp_path, monkeypatch, capfd):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "late_draws.py").write_text(textwrap.dedent(LATE_DRAWS))
    monkeypatch.syspath_prepend(tmp_path / "site-packages")

    def run(seeds):
        pool.reset(seeds)
        return pool.rollout(115)["next", "observation"][:, 110:].tolist()

    def copy_states(env):
        default = generators.Generators.of_torch
        # This needs the two pointers by which torch finds its global generator.
        assert default._pointers
        default.use(generators.Generators().torch)
        default._pointers = []
        os.environ["SIM_MODE"] = "copying"

    with AsyncEnvPool(lambda: __import__("late_draws").Late(), 1, num_envs=2) as pool:
        first = run([1, 2])  # Torch is imported in the middle of a step.
        assert first[0] != first[1] and run([2, 1]) == first[::-1]
        saved = pool.state_dict()
        expected = pool.rollout(2)["next", "observation"].tolist()
        pool.map(copy_states, env_indices=[0])
        assert run([1, 2]) == first
        pool.load_state_dict(saved)
        assert pool.rollout(2)["next", "observation"].tolist() == expected
        # A file that is left open makes the worker go through all of the interpreter's exit.
        pool.map(lambda env: vars(sys).update(log=open(tmp_path / "log", "w")))  # noqa: SIM115
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("concurrent", [False, True])
def test_an_env_that_seeds_the_global_generators_gets_the_run_of_its_seed(concurrent):
    class Legacy(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        action_space = gymnasium.spaces.Discrete(2)
        draw = np.random.randn

        def reset(self, *, seed=None, options=None):
            random.seed(seed), np.random.seed(seed)
            return np.zeros(2), {}

        def step(self, action):
            return np.array([random.gauss(0, 1), self.draw()]), 0.0, False, False, {}

    with AsyncEnvPool(Legacy, 1, num_envs=3, concurrent=concurrent) as pool:
        pool.reset(seed=0)
        for seed, seen in enumerate(pool.rollout(3)["next", "observation"].tolist()):
            python, numpy = random.Random(seed), np.random.RandomState(seed)
            assert seen == [[python.gauss(0, 1), numpy.randn()] for _ in range(3)]


def test_the_state_of_an_envs_generators_goes_on_in_another_env():
    draw = lambda env: (random.random(), np.random.randn())  # noqa: E731
    with AsyncEnvPool(CountingEnv, 1, num_envs=2) as pool:
        pool.map(draw)
        saved = pool.map(generators.save_generators)[0]
        expected = pool.map(draw)
        assert expected[0] != expected[1]
        pool.map(lambda env: generators.load_generators(env, saved))
        assert pool.map(draw) == expected[:1] * 2


def test_an_env_in_a_new_worker_does_not_repeat_the_draws_of_the_old_one(monkeypatch):
    monkeypatch.setattr(script, "_derive_seeds", lambda: [1, 2, 3])
    with AsyncEnvPool(CountingEnv, 1, max_restarts=1) as pool:
        pool.reset()
        before = pool.map(lambda env: random.random())
        os.kill(pool.worker_pids[0], 9)
        pool.rollout(2)
        assert pool.stats().restarts == 1 and pool.map(lambda env: random.random()) != before


def test_every_way_to_reach_numpys_global_generator_leads_to_the_envs_own():
    # This needs the name `numpy.random.mtrand._rand`, by which SciPy finds the generator.
    def draws(env):
        np.random.seed(3)
        seen = [np.random.mtrand._rand.random(), np.random.sample(), copy.deepcopy(np.random.rand)()]
        seen.append(np.random.Generator(np.random.get_bit_generator()).random())
        np.random.set_bit_generator(np.random.PCG64(3))
        return [*seen, np.random.random()]

    with AsyncEnvPool(CountingEnv, 1, num_envs=2) as pool:
        expected = [*np.random.RandomState(3).random(4), np.random.default_rng(3).random()]
        assert pool.map(draws) == [expected] * 2


def test_a_variable_that_an_import_sets_holds_for_every_env(tmp_path, monkeypatch):
    (tmp_path / "sets_home.py").write_text("import os\nos.environ['SIM_HOME'] = 'here'")
    monkeypatch.syspath_prepend(tmp_path)
    with AsyncEnvPool(lambda: __import__("sets_home") and CountingEnv(), 1, num_envs=2) as pool:
        assert pool.map(lambda env: os.getenv("SIM_HOME")) == ["here"] * 2


def test_concurrent_envs_cannot_each_have_their_own_variable():
    def make(env_index):
        os.environ.update(SIM_MODE="fast", SIM_PATH=os.environ.get("SIM_PATH", "") + ":/opt/sim")
        os.environ["SIM_PORT"] = str(5000 + env_index)
        return CountingEnv()

    with pytest.raises(EnvError, match="own value of SIM_PORT.*num_workers=num_envs"):
        AsyncEnvPool(make, 1, num_envs=2, concurrent=True)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_remote_call_knows_an_env_whose_class_captures_something(num_workers):
    # This needs cloudpickle's record of the classes that it has loaded.
    levels = [1, 2]

    class Env(CountingEnv):
        def __init__(self):
            super().__init__(levels.pop())

    with AsyncEnvPool(Env, num_workers, num_envs=2) as pool:
        assert pool.get_attr("episode_length") == [2, 2]
        assert pool.map(lambda env: (isinstance(env, Env), type(env))) == [(True, Env)] * 2


@pytest.mark.parametrize("place", ["factory", "reset"])
@pytest.mark.parametrize(("fault", "kind"), [("exception", EnvError), ("os._exit", WorkerDiedError)])
def test_a_second_instance_that_fails_suggests_a_worker_for_each(fault, kind, place):
    make = partial(Exclusive, fault, place)
    with pytest.raises(
        kind, match="first env of this worker succeeded.*num_workers=num_envs.*concurrent=True"
    ):
        with AsyncEnvPool(make, 1, num_envs=2) as pool:
            pool.reset()
    with AsyncEnvPool(make, 2) as pool:
        pool.reset()


def test_a_factory_that_always_fails_gets_no_such_hint():
    with pytest.raises(EnvError) as caught:
        AsyncEnvPool(lambda: 1 / 0, 1, num_envs=2)
    assert "num_workers=num_envs" not in str(caught.value)


def test_a_close_that_fails_after_a_neighbours_says_so(caplog):
    AsyncEnvPool(partial(Faulty, "exception", "close"), 1, num_envs=2).close()
    assert "closed first" in caplog.text


@pytest.mark.parametrize(
    ("harm", "place", "restarts", "expected"),
    [
        ("exception", "step", 1, [[0, 0, 1, 0, 0, 0, 0, 0], [0, 1, 1, 0, 0, 0, 0, 0]]),
        ("os._exit", "step", 1, [[0, 0, 1, 0, 0, 0, 0, 0], [0, 1, 1, 0, 0, 0, 0, 0]]),
        ("exception", "reset", 1, [[0, 0, 0, 0, 1, 0, 0, 0], [0, 1, 0, 0, 1, 0, 0, 0]]),
        ("the first fault", "step", 2, [[0, 0, 1, 1, 0, 0, 0, 0], [0, 1, 0, 1, 0, 0, 0, 0]]),
    ],
)
def test_the_pool_recovers_from_a_close_that_shuts_down_its_neighbours(
    harm, place, restarts, expected, tmp_path, caplog
):
    make = partial(SharesEngine, harm, place, tmp_path / "once")
    with AsyncEnvPool(make, 1, num_envs=2, max_restarts=restarts) as pool:
        assert marks(pool, 8) == expected
        assert marks(pool, 12) == [[0] * 12] * 2
        assert pool.stats().restarts == restarts
    assert "Worker 0 is replaced" in caplog.text


@pytest.mark.parametrize("fault", ["exception", "os._exit"])
def test_a_rebuild_that_fails_beside_a_neighbour_gets_a_new_process(fault, tmp_path):
    def make(env_index):
        built = vars(sys).setdefault("built", [])  # The process has one such list.
        if env_index in built:
            Faulty(fault, "factory", env_index=1)
        built.append(env_index)
        return Faulty("exception", "step", tmp_path / "once", env_index)

    with AsyncEnvPool(make, 1, num_envs=2, max_restarts=1) as pool:
        # Env 0 had finished its second step, so its third is the lost one.
        assert marks(pool, 5) == [[0, 0, 1, 0, 0], [0, 1, 0, 0, 0]]


def test_neighbours_with_the_same_bug_are_rebuilt_alone():
    class Flawed(CountingEnv):
        def step(self, action):
            if action == 1:
                raise RuntimeError
            return super().step(action)

    with AsyncEnvPool(Flawed, 1, num_envs=3, max_restarts=2) as pool:
        pids, _ = pool.worker_pids, pool.reset()
        for actions in ([1, 0, 0], [0, 1, 0], [0, 0, 0]):
            assert pool.step_and_maybe_reset(actions)[0]["next", "restarted"][:, 0].tolist() == actions
        assert pool.worker_pids == pids


def test_a_failed_env_is_finalized_before_its_successor_is_built(tmp_path):
    class Licensed(Faulty):
        alive = []

        def __init__(self):
            if self.alive:
                raise RuntimeError("the one licence is taken")
            super().__init__("exception", "step", tmp_path / "once", env_index=1)
            self.alive.append(1)
            self.cycle = self

        def __del__(self):
            self.alive.clear()

    with AsyncEnvPool(Licensed, 1, max_restarts=1) as pool:
        pids = pool.worker_pids
        assert marks(pool, 3) == [[0, 1, 0]] and pool.worker_pids == pids


@pytest.mark.parametrize("workers", [0, 1])
def test_building_an_env_leaves_its_attributes_as_python_keeps_them(workers):
    # Reading `__dict__` moves them into a dict, which makes each lookup slower.
    def referents(env):
        return [len(gc.get_referents(layer)) for layer in (env, env.env, env.unwrapped)]

    with AsyncEnvPool(lambda: gymnasium.make("CartPole-v1"), workers, num_envs=2) as pool:
        pool.set_attr("gravity", 1.0)
        assert pool.map(referents) == [referents(gymnasium.make("CartPole-v1"))] * 2


def test_shared_memory_in_the_arguments_stays_shared_without_workers(tmp_path):
    def make(config, env_index):
        config["counts"][env_index] = config["levels"].pop()
        return CountingEnv()

    config = {"levels": [1, 2, 3], "counts": np.memmap(tmp_path / "counts", mode="w+", shape=2)}
    AsyncEnvPool(make, 0, num_envs=2, env_kwargs={"config": config}).close()
    assert (config["counts"].tolist(), config["levels"]) == ([3, 3], [1, 2, 3])
