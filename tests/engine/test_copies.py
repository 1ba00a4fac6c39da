"""Without workers, each env has its own copy of what its factory captured, as it has in a worker."""

import dataclasses
import functools
import itertools
import random
import tempfile
import threading
import types
import weakref
from functools import partial
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from envpool_svc import AsyncEnvPool, EnvError
from tests.toy_envs import CountingEnv


def lengths(make, num_workers=0, num_envs=3, **options):
    with AsyncEnvPool(make, num_workers, num_envs=num_envs, **options) as pool:
        return pool.get_attr("episode_length")


def changing_factories():
    """Return factories that each change what they capture, and give an env what they then find."""
    levels, config, seen, level = [1, 2, 3], {"deep": {"level": 0}}, [], 0
    table, holder, inner = np.zeros(20_000), types.SimpleNamespace(levels=[4, 5, 6]), CountingEnv(99)
    corner = table[:2]
    inner.reset()

    class Popping(CountingEnv):
        def __init__(self):
            super(Popping, self).__init__(levels.pop())  # noqa: UP008

    class Late(CountingEnv):
        episode_length = property(lambda self: level, lambda self, value: None)

    def configure(env_index):
        config["deep"]["level"] += env_index + 1
        return CountingEnv(config["deep"]["level"])

    def assign(env_index):
        nonlocal level
        level = env_index
        return Late()

    def write():
        corner[0] += 1
        return CountingEnv(table.sum())

    return [
        *(Popping, configure, assign, write),
        lambda: CountingEnv(holder.levels.pop()),
        lambda: seen.append(1) or CountingEnv(len(seen)),
        lambda: CountingEnv(inner.step(0)[0][0]),
        partial(lambda pop: CountingEnv(pop()), [7, 8, 9].pop),
    ]


def test_envs_give_the_data_that_they_give_in_workers():
    expected = [[3] * 3, [1, 2, 3], [0, 1, 2], [1] * 3, [6] * 3, [1] * 3, [1] * 3, [9] * 3]
    assert [lengths(make) for make in changing_factories()] == expected
    # In one pool, the number of each env is its factory's number times three, and then 0, 1 or 2.
    each_thrice = lambda: [make for make in changing_factories() for _ in range(3)]  # noqa: E731
    assert lengths(each_thrice(), 0, 24) == lengths(each_thrice(), 1, 24)


def test_the_script_sees_what_envs_append_to_an_empty_list():
    made, closed, queue = [], [], []

    def make(env_index, note=closed.append):
        made.append(env := CountingEnv())
        env.close = lambda: note(env_index)
        for _ in range(3):
            queue.append(env_index), queue.clear()
        return env

    assert lengths(make) and closed == [0, 1, 2]
    assert [type(env) for env in made] == [CountingEnv] * 3
    assert len(queue) == 3  # A list that an env also empties does not grow in the script without end.


def test_what_cannot_be_pickled_stays_the_scripts_own_and_the_rest_is_copied():
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    event, spy, levels, odd, mark = threading.Event(), mock.MagicMock(), [1, 2], Unloadable(), object()
    make = lambda: event.set() or (spy(mark) and CountingEnv(levels.pop()))  # noqa: E731
    assert lengths(make) == [2] * 3 and event.is_set() and spy.call_args_list == [mock.call(mark)] * 3
    assert lengths(lambda: CountingEnv(odd is not None)) == [True] * 3
    # A weak reference cannot be pickled, but `deepcopy` takes it.
    config = types.SimpleNamespace(levels=[1, 2], owner=weakref.ref(event))
    make = lambda config, event: CountingEnv(config.levels.pop())  # noqa: E731
    assert lengths(make, env_kwargs={"config": config, "event": event}) == [2] * 3


@pytest.mark.parametrize("count", [1, 3])
def test_an_env_that_only_one_factory_holds_is_not_copied(count):
    envs = [gymnasium.make("CartPole-v1") for _ in range(count)]
    with AsyncEnvPool([lambda env=env: env for env in envs], 0) as pool:
        assert pool.reset()["observation"].tolist() == [
            np.float32(env.unwrapped.state).tolist() for env in envs
        ]


def test_the_copy_of_an_object_does_not_clean_up_after_it(tmp_path):
    @dataclasses.dataclass
    class Scratch:
        def __del__(self):
            (tmp_path / "removed").touch()

    scratch = Scratch()
    lengths(lambda: CountingEnv(scratch is not None))
    assert not (tmp_path / "removed").exists()


@pytest.mark.parametrize(
    "source", [np.random.default_rng(0), random.Random(), itertools.count(), (each for each in "abc")]
)
def test_a_captured_generator_is_refused_unless_one_env_has_it(source):
    with pytest.raises(TypeError, match=f"holds a {type(source).__name__} source.*env_index"):
        lengths(lambda: source and CountingEnv())
    assert lengths(lambda: CountingEnv(source is not None), num_envs=1) == [True]


def test_a_draw_from_a_generator_inside_a_captured_object_is_refused():
    held = {"rng": np.random.default_rng(0)}
    with pytest.raises(EnvError, match="TypeError: Every env gets a copy.*env_index"):
        lengths(lambda: CountingEnv(held["rng"].random()))


@pytest.mark.parametrize("concurrent", [False, True])
def test_each_env_has_its_own_copy_of_what_a_registration_captures(concurrent, monkeypatch):
    levels, table, made = [1, 2, 3], np.zeros(20_000), []

    def make(rng=None):
        made.append(1)
        table[0] += 10
        return CountingEnv(rng.random() if rng else levels.pop() + table.sum())

    for name, kwargs in {"Own-v0": {}, "Alike-v0": {"rng": np.random.default_rng(0)}}.items():
        monkeypatch.setitem(gymnasium.registry, name, EnvSpec(name, make, kwargs=kwargs))
    assert lengths("Own-v0", concurrent=concurrent) == [13] * 3
    assert lengths(lambda: gymnasium.make("Own-v0"), concurrent=concurrent) == [13] * 3
    assert levels == [1, 2, 3] and len(made) == 3  # Only an empty list collects.
    with pytest.raises(EnvError, match="Every env gets a copy"):
        lengths("Alike-v0", concurrent=concurrent)
    assert gymnasium.envs.registration.registry is gymnasium.registry

    def register_anew():
        gymnasium.envs.registration.registry["Own-v0"] = EnvSpec("Own-v0", lambda: CountingEnv(7))
        return gymnasium.make("Own-v0")

    assert lengths(register_anew, concurrent=concurrent) == [7] * 3


def test_envs_see_what_worker_init_has_set():
    config = {}
    assert lengths(lambda: CountingEnv(config["n"]), worker_init=lambda: config.update(n=5)) == [5] * 3


def test_a_file_that_is_open_for_update_is_neither_copied_nor_removed(tmp_path):
    with tempfile.NamedTemporaryFile("w+", dir=tmp_path) as log:
        for file in (log, log.file):
            lengths(lambda file=file: CountingEnv(file.write("x")))
            with pytest.raises(TypeError, match="open file would be lost"):
                lengths(lambda file=file: CountingEnv(file.write("x")), num_workers=1)
        log.flush()
        assert [path.read_text() for path in tmp_path.iterdir()] == ["x" * 6]


def test_a_generator_of_torch_inside_a_captured_object_must_be_seeded_by_each_env():
    import torch

    held = {"rng": torch.Generator().manual_seed(0)}
    draw = lambda rng: CountingEnv(torch.rand(1, generator=rng).item())  # noqa: E731
    with pytest.raises(EnvError, match="Every env gets a copy|_SameForEveryEnv"):
        lengths(lambda: draw(held["rng"]))
    expected = [draw(torch.Generator().manual_seed(seed)).episode_length for seed in range(3)]
    assert lengths(lambda env_index: draw(held["rng"].manual_seed(env_index))) == expected


@pytest.mark.parametrize("num_workers", [0, 1])
def test_each_env_has_its_own_cache_of_a_function_that_it_captured(num_workers):
    @functools.lru_cache(8)
    def levels(count):
        return [*levels(count - 1), count] if count else []

    def make():
        env = CountingEnv(3)
        env.level = levels(3).pop()
        return env

    with AsyncEnvPool(make, num_workers, num_envs=2) as pool:
        assert pool.get_attr("level") == [3, 3]
