"""One env, captured and restored into another, goes on bit for bit."""

import argparse
import collections
import datetime
import enum
import fractions
import gc
import math
import os
import pathlib
import pickle
import random
import re
import runpy
import sys
import tempfile
import threading
import time
import types
from multiprocessing import Pipe

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from gymnasium.utils import EzPickle

from envpool_svc import EnvPoolError, TransformedEnv, transforms
from envpool_svc.envs.internal import adapt, borrowed_generators, describe, global_generators
from envpool_svc.envs.layers import layers
from envpool_svc.envs.snapshots import (
    Origins,
    capture,
    find_ours,
    prepare_restore,
    trust_for,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def run(env, steps, seed):
    rng, spec, results = np.random.default_rng(seed), describe(env).action, []
    for _ in range(steps):
        *result, _ = env.step(spec.rand(rng=rng))
        results.append(pickle.loads(pickle.dumps(result)))
        if result[2] or result[3]:
            results.append(pickle.loads(pickle.dumps(env.reset()[0])))
    return results


def built(make, **kwargs):
    """Return an env whose origin has been noted, as a worker's is."""
    origins = Origins()
    env = origins.build(0, lambda: adapt(make(**kwargs)), (make, kwargs), global_generators)
    origins.settle()
    return env


def restore(env, snapshot, trusted=False):
    prepare_restore(env, pickle.loads(pickle.dumps(snapshot)), trust_for(env, trusted))()


def assert_exact(make, steps=30, rounds=2, prepare=lambda env: None):
    """The env that was saved, and the one that was restored, both act as one that was never saved."""
    untouched, saved, restored = (built(make) for _ in range(3))
    for env in (untouched, saved):
        env.reset(seed=1)
        prepare(env)
        run(env, steps, 0)
    for turn in range(1, rounds + 1):
        restore(restored, capture(saved))
        expected = run(untouched, steps, turn)
        np.testing.assert_equal(run(saved, steps, turn), expected)
        np.testing.assert_equal(run(restored, steps, turn), expected)
        run(restored, 1, 99 + turn)


CLASSIC = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]
TOY_TEXT = ["Blackjack-v1", "FrozenLake-v1", "CliffWalking", "Taxi"]
MUJOCO = "Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum"
MUJOCO = [f"{name}-v5" for name in f"{MUJOCO} Pusher Reacher Swimmer Walker2d".split()]


@pytest.mark.parametrize("name", [*CLASSIC, *TOY_TEXT, *MUJOCO, "minigrid:MiniGrid-Dynamic-Obstacles-8x8-v0"])
def test_stock_envs(name):
    assert_exact(lambda: gym.make(name, max_episode_steps=40))


@pytest.mark.parametrize(
    ("game", "kwargs"),
    [("Pong", {}), ("Seaquest", {"frameskip": 1}), ("Breakout", {"continuous": True})],
)
def test_atari_keeps_its_sticky_action(game, kwargs):
    # ALE's own cloneState fails one such round in five on Pong.
    def start_game(env):
        run(env, 100, 7)

    assert_exact(lambda: gym.make(f"ale_py:ALE/{game}-v5", **kwargs), steps=3, rounds=20, prepare=start_game)


@pytest.mark.parametrize("game", ["Tetris", "Pitfall2"])
def test_atari_games_with_state_that_ale_leaves_out(game):
    """Tetris's first frame is cut short, and restoring Pitfall2 changes the clock of its sound chip."""
    untouched, saved, restored = (
        built(lambda: gym.make(f"ale_py:ALE/{game}-v5", frameskip=2)) for _ in range(3)
    )
    for turn in range(12):
        if turn % 6 == 0:
            untouched.reset(seed=turn or 1), saved.reset(seed=turn or 1)
        screen, state = saved.unwrapped.ale.getScreen(), saved.unwrapped.ale.cloneState(include_rng=True)
        restore(restored, capture(saved))
        assert (saved.unwrapped.ale.getScreen() == screen).all()
        assert saved.unwrapped.ale.cloneState(include_rng=True) == state
        expected = run(untouched, 2, turn)
        np.testing.assert_equal([run(saved, 2, turn), run(restored, 2, turn)], [expected] * 2)


def test_stateful_wrappers_and_transforms():
    def make():
        env = wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1", max_episode_steps=25))
        env = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.RescaleAction(env, -1, 1)))
        env = wrappers.FrameStackObservation(wrappers.StickyAction(env, 0.5), 3)
        return TransformedEnv(
            env, [transforms.CatFrames(2), transforms.StepCounter(17), transforms.RewardSum()]
        )

    assert_exact(make)


def test_pettingzoo():
    assert_exact(pytest.importorskip("mpe2.simple_spread_v4").parallel_env)


# In Gymnasium 1.1 the env starts all of pygame, which keeps sockets open.
@pytest.mark.keeps_descriptors
def test_an_env_that_has_rendered():
    assert_exact(lambda: gym.make("FrozenLake-v1", render_mode="rgb_array"), prepare=lambda env: env.render())


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Taxi", "Blackjack-v1"])
def test_a_new_env_draws_the_frame_of_one_that_has_rendered(name):
    saved, restored = (built(gym.make, id=name, render_mode="rgb_array") for _ in range(2))
    saved.reset(seed=0)
    frame = saved.render()
    restore(restored, capture(saved))
    assert np.array_equal(restored.render(), frame)
    restored.close()


def test_an_attribute_that_was_deleted_stays_deleted():
    def make():
        env = gym.make("CartPole-v1").unwrapped
        env.pending = None
        return env

    saved, restored = built(make), built(make)
    del saved.pending
    restore(restored, capture(saved))
    assert not hasattr(restored, "pending")


class WatchesMujoco(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Hopper-v5"))
        self.angles, self.torso = self.unwrapped.data.qpos[2:], self.unwrapped.data.body("torso")
        self.position = self.torso.xpos

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, self.angles.sum() + self.torso.xpos[2] + self.position[0], *rest


def test_a_changed_mujoco_model_and_views_of_its_data():
    def randomise(env):
        env.unwrapped.model.body_mass[1:] *= 1.5
        env.unwrapped.model.opt.gravity[2] = -3
        env.unwrapped.model.opt.timestep = 0.003

    assert_exact(WatchesMujoco, prepare=randomise)


class Plain(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,), float), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1), {}

    def step(self, action):
        return np.array([self.advance(int(action)) + self.np_random.random()]), 0.0, False, False, {}


class Tally(EzPickle):
    def __init__(self):
        EzPickle.__init__(self)
        self.total = 0


def make_tangled():
    class Phase(enum.Enum):
        UP, DOWN = 1, 2

    class Tangled(Plain):
        __slots__ = ("slot",)

        def __init__(self):
            self.state, self.phase, self.tally, self.slot = np.zeros((2, 3), order="F"), Phase.UP, Tally(), 0
            self.row, self.read = self.state[1], lambda: self.state.sum() + self.tally.total + self.slot

        def advance(self, action):
            self.row += action if self.phase is Phase.UP else -2 * action
            self.phase = Phase.DOWN if self.phase is Phase.UP else Phase.UP
            self.tally.total += action
            self.slot += 1
            return self.read()

    return Tangled()


def test_views_closures_local_classes_slots_and_nested_ezpickles():
    assert_exact(make_tangled)


class Painter(Plain):
    def __init__(self):
        import pygame

        self.canvas = pygame.Surface((3, 1))

    def advance(self, action):
        self.canvas.set_at((action, 0), (self.canvas.get_at((action, 0)).r + 1, 0, 0))
        return self.canvas.get_at((0, 0)).r


def test_state_that_is_kept_in_a_picture():
    assert_exact(Painter)


class Locked(Plain):
    def __init__(self):
        self.lock, self.total = threading.Lock(), 0

    def advance(self, action):
        self.total += action
        return self.total


class SavesItself(Locked):
    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_a_layer_with_its_own_state_dict_is_asked():
    assert_exact(lambda: wrappers.TimeLimit(SavesItself(), 7))


def test_torchrl_envs_are_not_asked_since_their_state_dict_has_only_weights():
    from torchrl import envs

    assert_exact(lambda: envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), envs.StepCounter(13)), steps=10)


def test_what_cannot_be_captured_is_named():
    class Compiled(dict, Plain):
        pass

    with pytest.raises(EnvPoolError, match=r"Locked\.lock, a lock, cannot be captured.*state_dict"):
        capture(wrappers.TimeLimit(Locked(), 7))
    with pytest.raises(EnvPoolError, match="Compiled is compiled"):
        capture(Compiled())
    env = built(lambda: type("Piped", (Plain,), {"__init__": lambda self: setattr(self, "ends", Pipe())})())
    with env.ends[0], env.ends[1], pytest.raises(EnvPoolError, match=r"Piped\.ends.*another process"):
        capture(env)
    assert capture(Locked(), partial=True)["left_out"] == [(0, "lock")]


@pytest.mark.parametrize("name", ["LunarLander-v3", "BipedalWalker-v3"])
def test_box2d_is_refused(name):
    pytest.importorskip("Box2D")
    env = gym.make(name)
    env.reset(seed=0)
    with pytest.raises(EnvPoolError, match=r"\.world, a b2World, cannot be captured: Box2D has no way"):
        capture(env)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: gym.make("CartPole-v1"), "id FrozenLake-v1, and here has CartPole-v1"),
        (lambda: gym.make("FrozenLake-v1", map_name="8x8"), "other arguments.*observation_space"),
        (lambda: wrappers.NormalizeReward(gym.make("FrozenLake-v1")), "layers .*NormalizeReward"),
    ],
)
def test_a_snapshot_of_another_env_is_refused(make, said):
    with pytest.raises(EnvPoolError, match=said):
        restore(built(make), capture(built(lambda: gym.make("FrozenLake-v1"))))


@pytest.mark.parametrize(
    ("package", "name", "said"),
    [
        ("mujoco", "Hopper-v5", r"saved with mujoco [\d.]+, and here is 9\.9\. Install"),
        ("gymnasium", "CartPole-v1", r"saved with gymnasium .* 9\.9, whose CartPoleEnv also has wind"),
        ("ale_py", "ale_py:ALE/Pong-v5", r"saved with ale_py .* 9\.9, which does not restore"),
    ],
)
def test_another_version_is_refused_unless_it_loads_what_was_saved(package, name, said, monkeypatch):
    def make_newer():
        (env := gym.make(name)).unwrapped.wind = 0
        return env

    saved, new = (built(lambda: gym.make(name)) for _ in range(2))
    saved.reset(seed=0), run(saved, 5, 0)
    snapshot = capture(saved)
    monkeypatch.setattr(sys.modules[package], "__version__", "9.9")
    if package != "mujoco":
        restore(new, snapshot)
        np.testing.assert_equal(run(new, 9, 1), run(saved, 9, 1))
    # This stands for a version that takes the state of an emulator and ignores it.
    monkeypatch.setattr("envpool_svc.envs.snapshots._simulators._set_serialised", lambda ale, state: None)
    with pytest.raises(EnvPoolError, match=said):
        restore(built(make_newer) if package == "gymnasium" else new, snapshot)


class Named(Plain):
    """Keeps its state under names that other libraries use for their settings."""

    def __init__(self):
        self.spec, self.env_fns, self.class_attributes, self.render_mode = [0], [0], [0], None

    def advance(self, action):
        self.render_mode = None if self.render_mode else "ansi"
        for each in (self.spec, self.env_fns, self.class_attributes):
            each[0] += action
        return self.spec[0] + self.env_fns[0] + self.class_attributes[0] + bool(self.render_mode)


def make_counting():
    total = 0

    def add(action):
        nonlocal total
        total += action

    env = Plain()
    env.add, env.read = add, lambda: total
    env.advance = lambda action: env.add(action) or env.read()
    return env


def make_with_local_class():
    total = 0

    class Counting(Plain):
        def advance(self, action):
            nonlocal total
            return (total := total + action)

    return Counting()


@pytest.mark.parametrize("make", [Named, make_counting, make_with_local_class])
def test_state_under_any_name_and_in_closures(make):
    assert_exact(make, steps=5)


class Configured(Plain):
    def __init__(self, folder="logs/a", port=5000, rate=2, draw=None):
        self.file, self.port, self.period = f"{folder}/log.txt", port, 1 / rate
        self.settings = {"folder": folder, "total": 0}
        self.scale = lambda value: value * rate
        self.goal = draw() if draw else 0

    def advance(self, action):
        self.settings["total"] += action
        return self.scale(self.settings["total"]) + self.goal


def test_values_that_never_changed_stay_those_of_the_new_env():
    saved, new = built(Configured), built(Configured, folder="logs/b", port=5001, rate=4)
    saved.reset(seed=0), saved.step(2)
    restore(new, capture(saved))
    assert (new.file, new.port, new.period, new.scale(1)) == ("logs/b/log.txt", 5001, 0.25, 4)
    assert new.settings == {"folder": "logs/b", "total": 2}
    saved.port = 6000
    restore(new, capture(saved))
    assert new.port == 6000


def test_arguments_of_wrappers_transforms_and_models():
    def make(scale, gravity):
        env = gym.make("Hopper-v5", healthy_reward=scale)
        env.unwrapped.model.opt.gravity[2] = gravity
        env = wrappers.TransformReward(env, lambda reward: reward * scale)
        return TransformedEnv(env, [transforms.RewardScaling(scale=scale)])

    saved, new, twin = built(make, scale=1, gravity=-9), *(built(make, scale=3, gravity=-1) for _ in range(2))
    saved.reset(seed=0), twin.reset(seed=0)
    restore(new, capture(saved))
    np.testing.assert_equal(run(new, 5, 0), run(twin, 5, 0))


@pytest.mark.parametrize(
    "draw",
    [lambda: np.random.default_rng().random(), np.random.rand, lambda: int.from_bytes(os.urandom(4), "big")],
)
def test_what_a_factory_drew_at_random_is_state(draw):
    with borrowed_generators():
        saved, new = built(Configured, draw=draw), built(Configured, folder="logs/b", port=5001, draw=draw)
        other = built(Configured, rate=4, draw=draw)
    restore(new, capture(saved))
    assert (new.goal, new.file, new.port) == (saved.goal, "logs/b/log.txt", 5001)
    with pytest.raises(EnvPoolError, match="unknown whether (goal|period) differs by chance or by design"):
        restore(other, capture(saved))


def maze_from(seed):
    return np.random.default_rng(seed).random()


class Timed(Configured):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.started = time.time()
        self.pid = os.getpid()

    def advance(self, action):
        return super().advance(action) + 0 * (time.time() - self.started)


class Hurried(Timed):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.dig()

    def dig(self):
        self.goal = maze_from(time.perf_counter_ns())


@pytest.mark.parametrize(
    "make",
    [
        Hurried,
        lambda **arguments: Timed(draw=lambda: maze_from(time.time_ns()), **arguments),
        lambda **arguments: Timed(draw=lambda: maze_from(os.getpid()), **arguments),
        lambda **arguments: Timed(draw=lambda: datetime.datetime.now().microsecond, **arguments),
        lambda **arguments: Timed(draw=lambda: random.Random().random(), **arguments),
    ],
)
def test_what_a_factory_took_from_the_clock_or_its_pid_is_state(make, monkeypatch):
    saved = built(make)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 7)
        new, other = built(make, folder="logs/b"), built(make, rate=4)
    started = new.started
    restore(new, capture(saved))
    assert (new.goal, new.file, new.pid, new.started) == (saved.goal, "logs/b/log.txt", 7, started)
    with pytest.raises(EnvPoolError, match="differs by chance or by design"):
        restore(other, capture(saved))


IMPORTED = time.perf_counter()


class Named(Timed):
    def __init__(self, run):
        super().__init__()
        self.names = {"pid": f"run_{os.getpid()}", "date": f"{datetime.datetime.now():%Y%m%d-%H%M%S-%f}"}
        self.scratch, self.run = tempfile.TemporaryDirectory(), run

    def advance(self, action):
        return super().advance(action) + 0 * (time.perf_counter() - IMPORTED)


def test_what_is_named_after_the_pid_or_the_date_stays_the_new_envs_own(monkeypatch):
    snapshot = capture(built(Named, run="first"))
    monkeypatch.setattr(os, "getpid", lambda: 7)
    monkeypatch.setattr(time, "monotonic", lambda: 9001.0)
    monkeypatch.setitem(globals(), "IMPORTED", 9000.0)
    new = built(Named, run="second")
    names, scratch = dict(new.names), new.scratch
    restore(new, snapshot)
    assert (new.names, new.run) == (names, "second") and new.scratch is scratch


def test_an_env_that_only_notes_the_time_keeps_its_arguments():
    restore(new := built(Timed, rate=4), capture(built(Timed)))
    assert new.period == 0.25


def test_a_word_may_decide_what_a_random_factory_builds():
    def make(level):
        return Configured(rate=len(level), draw=np.random.default_rng().random)

    with pytest.raises(EnvPoolError, match="differs by chance or by design"):
        restore(built(make, level="hard"), capture(built(make, level="trivial")))


class SharedMaze(Plain):
    maze = None

    def __init__(self):
        if SharedMaze.maze is None:
            SharedMaze.maze = maze_from(time.time_ns())


def test_what_a_factory_drew_into_a_variable_must_be_the_same():
    snapshot = capture(built(SharedMaze))
    restore(built(SharedMaze), snapshot)
    SharedMaze.maze = None
    with pytest.raises(EnvPoolError, match=r"the variable .*SharedMaze\.maze has another value here"):
        restore(built(SharedMaze), snapshot)


def test_a_random_map_is_restored():
    saved, new = (built(lambda: gym.make("FrozenLake-v1", desc=generate_random_map(6))) for _ in range(2))
    saved.reset(seed=0)
    restore(new, capture(saved))
    np.testing.assert_equal(run(new, 100, 0), run(saved, 100, 0))


@pytest.mark.skipif(
    sys.version_info[:2] not in [(3, 11), (3, 12)], reason="only these are slowed by a __dict__"
)
def test_noting_an_origin_gives_no_layer_a_dict():
    for layer in layers(built(lambda: gym.make("CartPole-v1"))):
        assert len(gc.get_referents(layer)) > 2


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_without_trust_a_snapshot_calls_nothing(tmp_path):
    marker = str(tmp_path / "ran")
    for value, named in [
        (Calls(os.makedirs, (marker,)), "os.makedirs"),
        (Calls(gym.make, ("CartPole-v1",)), "registration.make"),
        (Calls(wrappers.TimeLimit, (None, 1)), "a call of TimeLimit"),
        (np.zeros(1).tofile, "the method tofile"),
        (eval("lambda: 7"), "the code of the function"),
        (argparse.ArgumentDefaultsHelpFormatter, "ArgumentDefaultsHelpFormatter"),
        (os, "the module os"),
    ]:
        (saved := built(Plain)).extra = [value]
        with pytest.raises(EnvPoolError, match=f"it holds .*{named}.*trusted=True"):
            restore(new := built(Plain), capture(saved))
        assert not hasattr(new, "extra") and not os.path.exists(marker)
    saved.extra = Calls(os.makedirs, (marker,)), eval("lambda: 7")
    restore(new, capture(saved), trusted=True)
    assert os.path.exists(marker) and new.extra[1]() == 7


def test_every_module_in_which_our_classes_are_sought_exists():
    assert find_ours("TransformedEnv") is TransformedEnv and find_ours("Absent") is None


def test_ordinary_data_needs_no_trust():
    import torch

    values = [
        *(
            collections.defaultdict(list, a=[1]),
            collections.Counter("aab"),
            collections.deque([1], 3),
            {1},
            range(3),
        ),
        *(
            datetime.datetime(2020, 1, 2),
            pathlib.Path("a"),
            fractions.Fraction(1, 3),
            re.compile("a"),
            1j,
            np.float32,
        ),
        *(
            types.SimpleNamespace(a=1),
            np.tanh,
            math.sin,
            np.float16(2),
            torch.tensor(3),
            torch.float32,
            bytearray(2),
        ),
    ]
    saved, new = built(Plain), built(Plain)
    saved.values, saved.draws = values, [random.Random(1), np.random.RandomState(1), np.random.default_rng(1)]
    saved.order, saved.draw = iter([1, 2]), saved.draws[2].random
    restore(new, capture(saved))
    assert new.values == values and next(new.order) == 1
    assert [new.draw(), *(each.random() for each in new.draws)] == [
        saved.draw(),
        *(e.random() for e in saved.draws),
    ]


def test_a_sample_of_the_sweep_over_installed_envs():
    sweep = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "scripts" / "check_checkpoints.py"))
    factories = sweep["factories"]()
    for name in ("ALE/Tetris-v5", "BabyAI-GoToLocal-v0", "MiniGrid-Fetch-5x5-N2-v0", "Taxi", "Reacher-v5"):
        make = next(make for known, make in factories.items() if known.startswith(name))
        assert sweep["verdict"](make, 22) == "exact"
    assert sweep["verdict"](Locked, 2).startswith("refused: Locked.lock")
