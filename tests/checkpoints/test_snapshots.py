"""One env, captured and restored into another, goes on bit for bit."""

import enum
import pickle
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.utils import EzPickle

from envpool_svc import EnvPoolError, TransformedEnv, transforms
from envpool_svc.envs.internal import adapt, describe
from envpool_svc.envs.snapshots import capture, changed_versions, prepare_restore

pytestmark = pytest.mark.filterwarnings("ignore")


def run(env, steps, seed):
    rng, spec, results = np.random.default_rng(seed), describe(env).action, []
    for _ in range(steps):
        *result, _ = env.step(spec.rand(rng=rng))
        results.append(pickle.loads(pickle.dumps(result)))
        if result[2] or result[3]:
            results.append(pickle.loads(pickle.dumps(env.reset()[0])))
    return results


def assert_exact(make, steps=30, rounds=2, prepare=lambda env: None):
    """The env that was saved, and the one that was restored, both act as one that was never saved."""
    untouched, saved, restored = (adapt(make()) for _ in range(3))
    for env in (untouched, saved):
        env.reset(seed=1)
        prepare(env)
        run(env, steps, 0)
    for turn in range(1, rounds + 1):
        prepare_restore(restored, pickle.loads(pickle.dumps(capture(saved))))()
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
        run(env, 150, 7)

    assert_exact(lambda: gym.make(f"ale_py:ALE/{game}-v5", **kwargs), steps=3, rounds=40, prepare=start_game)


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
        (lambda: gym.make("FrozenLake-v1", map_name="8x8"), "arguments .*4x4.*8x8"),
        (lambda: wrappers.NormalizeReward(gym.make("FrozenLake-v1")), "layers .*NormalizeReward"),
    ],
)
def test_a_snapshot_of_another_env_is_refused(make, said):
    with pytest.raises(EnvPoolError, match=said):
        prepare_restore(make(), capture(gym.make("FrozenLake-v1")))


def test_versions_are_compared(monkeypatch):
    import mujoco

    snapshot, version = capture(gym.make("Hopper-v5")), mujoco.__version__
    assert changed_versions(snapshot) == []
    monkeypatch.setattr(mujoco, "__version__", "9.9")
    assert changed_versions(snapshot) == [f"mujoco {version} (here 9.9)"]
