"""Modules: a seeded generator in the user's is guarded, and a package's own code is not sent."""

import importlib
import sys

import gymnasium
import numpy as np
import pytest

from envpool_svc import AsyncEnvPool, EnvError
from envpool_svc.process import modules
from tests.toy_envs import CountingEnv

SOURCE = """
import collections, functools, random, types, gymnasium, numpy as np
from numpy.random import default_rng
listed, named = [default_rng(0)], {"noise": {"python": random.Random(0)}}
alias = listed[0]
paired = (np.random.RandomState(0), (1, default_rng(1)))
record = collections.namedtuple("Record", "rng")(default_rng(0))
settings, space = types.SimpleNamespace(rng=default_rng(0)), gymnasium.spaces.Discrete(9, seed=0)
bound, curried = default_rng(0).random, functools.partial(lambda rng: rng.random(), default_rng(0))
def default(size=None, rng=default_rng(0), *, other=default_rng(0)): return (other if size else rng).random()
enclosed = (lambda rng: lambda: rng.random())(default_rng(0))
class Env: rngs = {"a": default_rng(0)}
free, later = {"numpy": default_rng(), "python": random.Random()}, []
each = [types.SimpleNamespace(rng=default_rng(seed)) for seed in range(3)]
"""
DRAWS = {
    "listed[0].random()": "alias",
    "named['noise']['python'].random()": r"named\['noise'\]\['python'\]",
    "paired[0].rand()": r"paired\[0\]",
    "paired[1][1].random()": r"paired\[1\]\[1\]",
    "record.rng.random()": r"record\[0\]",
    "settings.rng.random()": "settings.rng",
    "space.sample()": "space._np_random",
    "bound()": "bound",
    "curried()": "curried",
    "default()": "default's default rng",
    "default(1)": "default's default other",
    "enclosed()": "rng",
    "Env.rngs['a'].random()": "Env.rngs",
    "later[0].random()": "later",
}


def test_a_draw_is_refused_wherever_the_generator_lies(tmp_path, monkeypatch):
    (tmp_path / "nested_generators.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("nested_generators")
    module.later.append(np.random.default_rng(3))
    try:
        with AsyncEnvPool(
            lambda env_index: CountingEnv(module.each[env_index].rng.random()), 2, num_envs=3
        ) as pool:
            assert pool.get_attr("episode_length") == [
                np.random.default_rng(seed).random() for seed in range(3)
            ]
            for draw, name in DRAWS.items():
                with pytest.raises(EnvError, match=rf"copy of (nested_generators\.)?{name}.*env_index"):
                    pool.map(lambda env, draw=draw: eval(draw, vars(module)))
            assert pool.map(lambda env: module.alias is module.listed[0]) == [True] * 3
            first, _, second = pool.map(lambda env: {each.random() for each in module.free.values()})
            assert len(first | second) == 4
    finally:
        del sys.modules["nested_generators"]


def test_a_function_that_a_package_has_generated_is_not_taken_for_a_patch(tmp_path, monkeypatch):
    # To pickle one searches all modules, and a dependency of pydantic has thirty.
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "generating.py").write_text("exec('def made(): pass', names := {}); made = names.pop('made')")
    monkeypatch.syspath_prepend(folder)
    module = importlib.import_module("generating")
    del sys.modules["generating"]
    module.patch = lambda: None
    assert modules._Reader(module).values.keys() & {("made",), ("patch",)} == {("patch",)}


def test_a_module_keeps_its_views_and_has_its_generators_of_torch_guarded(tmp_path, monkeypatch):
    (tmp_path / "with_tensors.py").write_text(
        "import numpy as np, torch\n"
        "held, default = {'rng': torch.Generator()}, torch.default_generator\n"
        "tied = [dict(whole=whole, part=whole[:2]) for whole in (torch.zeros(4), np.zeros(4))]\n"
        "tensors, arrays = tied\n"
        "del tied\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("with_tensors")
    module.tensors["whole"][3] = module.arrays["whole"][3] = 5

    def add(env):
        module.tensors["whole"] += 1
        module.arrays["whole"] += 1
        np.random.seed(module.torch.initial_seed())
        module.torch.rand(1, generator=module.default)
        return [[value.tolist() for value in each.values()] for each in (module.tensors, module.arrays)]

    try:
        with AsyncEnvPool(lambda: module and CountingEnv(), 1, num_envs=2) as pool:
            assert pool.map(add)[0] == [[[1, 1, 1, 6], [1, 1]]] * 2
            with pytest.raises(EnvError, match=r"copy of with_tensors.held\['rng'\]|_SameForEveryEnv"):
                pool.map(lambda env: module.torch.rand(1, generator=module.held["rng"]))
    finally:
        del sys.modules["with_tensors"]


def test_a_captured_generator_spawns_what_it_does_in_the_script():
    rng = np.random.default_rng(5)

    def make(env_index):
        env = gymnasium.make("CartPole-v1")
        env.unwrapped.drawn = rng.spawn(2)[env_index].random()
        return env

    with AsyncEnvPool(make, 1, num_envs=2) as pool:
        assert pool.get_attr("drawn") == [child.random() for child in rng.spawn(2)]
