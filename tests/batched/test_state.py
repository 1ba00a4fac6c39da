"""Checkpoints of batched pools."""

import contextlib
import functools
import io

import gymnasium
import pytest
import torch

from envpool_svc import AsyncEnvPool, EnvPoolError
from tests.batched.envs import Scripted, drift, mild_counters
from tests.batched.test_pool import INFO, batched, ones, same


def cheetahs(num_envs):
    pytest.importorskip("mujoco")
    envs = gymnasium.make_vec("HalfCheetah-v5", num_envs, "sync", max_episode_steps=3)
    return gymnasium.wrappers.vector.NormalizeObservation(envs)


def normalised_sb3(num_envs):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    envs = vec_env.DummyVecEnv([lambda: gymnasium.make("Pendulum-v1", max_episode_steps=4)] * num_envs)
    return vec_env.VecNormalize(vec_env.VecMonitor(envs))


def serial(num_envs):
    envs = pytest.importorskip("torchrl.envs")
    inner = envs.SerialEnv(num_envs, lambda: envs.GymEnv("Pendulum-v1"))
    return envs.TransformedEnv(inner, envs.StepCounter(4))


class SavesItself(Scripted):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.hidden = iter(lambda: 0, 1), (each for each in ())

    def step(self, actions):
        self.resets += 1
        observation, *rest = super().step(actions)
        return observation + self.resets, *rest

    def state_dict(self):
        return self.resets

    def load_state_dict(self, state):
        self.resets = state


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("make", "workers", "options"),
    [
        ("CartPole-v1", 2, {}),
        (mild_counters, 2, INFO),
        *((functools.partial(mild_counters, mode=mode), 0, INFO) for mode in ("SameStep", "Disabled")),
        *((make, 0, {}) for make in (cheetahs, normalised_sb3, serial, drift, SavesItself)),
    ],
)
def test_a_loaded_pool_goes_on_bit_for_bit(make, workers, options):
    if make in (drift, serial):
        pytest.importorskip("torchrl")
    new = functools.partial(AsyncEnvPool, make, workers, num_envs=4, batched=True, **options)
    with new() as pool, new() as other:
        pool.reset(seed=1)
        # After three steps, some of these envs wait for their next-step reset.
        pool.rollout(3)
        state, infos = reloaded(pool.state_dict()), str((pool.infos(), pool.infos(final=True)))
        expected = pool.rollout(30)
        for loader, in_workers in ((other, False), (other, True), (pool, False)):
            loader.load_state_dict(state)
            assert str((loader.infos(), loader.infos(final=True))) == infos
            same(loader.rollout(30, in_workers=in_workers), expected)


def test_a_state_holds_recurrent_state_and_a_streams_next_batch():
    def count(td):
        td["next", "seen"] = td.get("seen", torch.zeros(len(td))) + td["env_index"]
        return td.set("action", ones(td))

    with batched() as pool, batched() as other:
        with contextlib.closing(pool.stream(3, count)) as stream:
            next(stream)
            other.load_state_dict(reloaded(pool.state_dict()))
            expected = next(stream), next(stream)
        assert expected[1]["seen"].any()
        with contextlib.closing(other.stream(3, count)) as stream:
            for batch in expected:
                same(next(stream), batch)


def test_a_state_holds_the_reset_that_is_due_after_a_restart():
    with batched(workers=1, max_restarts=1) as pool, batched(workers=1, max_restarts=1) as other:
        pool.reset(seed=0)
        assert pool.step_and_maybe_reset([2] * 5)[0]["next", "restarted"].all()
        other.reset()
        other.load_state_dict(pool.state_dict())
        expected = pool.rollout(4, ones)
        assert expected["next", "skipped"][:, 0].all()
        same(other.rollout(4, ones), expected)


def test_a_state_of_other_batches_is_refused():
    with batched(workers=2) as pool:
        state = pool.state_dict()
    for other, text in [
        (batched, "num_workers=2"),
        (lambda: batched("SameStep"), "autoreset NextStep"),
        (lambda: AsyncEnvPool("CartPole-v1", 0, num_envs=5), "saved with batched=True"),
    ]:
        with other() as pool, pytest.raises(EnvPoolError, match=f"{text}.*No env was changed"):
            pool.load_state_dict(state)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("module", "make", "text"),
    [
        ("ale_py.vector_env", lambda own, n: own.AtariVectorEnv("pong", n), r"AtariVectorEnv\.ale"),
        ("envpool", lambda own, n: own.make_gymnasium("CartPole-v1", num_envs=n), "CartPole.* is compiled"),
    ],
)
def test_a_compiled_batch_is_refused_and_steps_on(module, make, text):
    own = pytest.importorskip(module)
    with AsyncEnvPool(lambda num_envs: make(own, num_envs), 0, num_envs=2, batched=True) as pool:
        pool.reset(seed=0)
        with pytest.raises(EnvPoolError, match=f"cannot save envs 0-1: {text}") as caught:
            pool.state_dict()
        assert caught.value.env_indices == [0, 1]
        assert pool.rollout(2)["step_count"][:, -1].tolist() == [[1], [1]]
