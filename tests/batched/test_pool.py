import functools
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Text
from gymnasium.wrappers import TransformObservation

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError, ReplayBuffer, SpecError
from tests.batched.envs import Counter, Scripted, counters
from tests.templates import torch_imported

MODES = ["NextStep", "SameStep", "Disabled"]
INFO = {"info_keys": ["count", "start", "episode/r"]}


def batched(mode="NextStep", workers=0, num_envs=5, **options):
    return AsyncEnvPool(
        counters, workers, num_envs=num_envs, batched=True, env_kwargs={"mode": mode}, **options
    )


def ones(td):
    return torch.ones(len(td), dtype=torch.int64)


def same(left, right):
    assert set(left.keys(True, True)) == set(right.keys(True, True))
    for key, value in left.items(True, True):
        assert torch.equal(value, right[key]), key


def of_singles(steps, **options):
    with AsyncEnvPool(Counter, 0, num_envs=5, **options) as pool:
        pool.reset(seed=10)
        return pool.rollout(steps, ones), pool.stats()


@pytest.mark.parametrize("mode", ["SameStep", "Disabled", "SB3"])
def test_other_modes_than_next_step_give_the_rows_of_single_envs(mode):
    expected, stats = of_singles(9, **INFO)
    with batched(mode, 0 if mode == "SB3" else 2, validate="full", **INFO) as pool:
        pool.reset(seed=10)
        same(pool.rollout(9, ones), expected)
        own = pool.stats()
    assert (own.steps, own.episodes, own.mean_return) == (45, stats.episodes, stats.mean_return)


def test_next_step_autoreset_adds_one_skipped_row_after_each_end():
    expected, _ = of_singles(12, **INFO)
    with batched(workers=2, **INFO) as pool:
        pool.reset(seed=10)
        batch = pool.rollout(12, ones)
        stats = pool.stats()
    skipped = batch["next"].pop("skipped")[..., 0]
    assert torch.equal(skipped[:, 1:], batch["next", "done"][:, :-1, 0])
    for env in range(5):
        real = batch[env][~skipped[env]]
        same(real, expected[env, : len(real)])
    row = batch[0, 2]
    assert (row["observation"].tolist(), row["next", "observation"].tolist()) == ([0, 10, 2], [0, 11, 0])
    assert not any(row["next", key].item() for key in ("reward", "done", "terminated", "truncated"))
    assert stats.steps == sum(env.steps for env in stats.envs) == (~skipped).sum()


@pytest.mark.parametrize("mode", MODES)
def test_every_way_to_step_gives_the_same_rows(mode):
    with batched(mode, 2) as pool:
        pool.reset(seed=3)
        expected = pool.rollout(8, ones)
        pool.reset(seed=[3, 4, 5, 6, 7])
        same(pool.rollout(8, ones, min_get=1), expected)
        td = pool.reset(seed=3)
        for step in range(8):
            transition, td = pool.step_and_maybe_reset(td.set("action", ones(td)))
            same(transition, expected[:, step])


@pytest.mark.parametrize("mode", MODES)
def test_rollouts_and_evaluation_in_workers(mode):
    with batched(mode, **INFO) as pool:
        pool.reset(seed=3)
        expected = pool.rollout(8, ones)
        pool.reset(seed=3)
        same(pool.rollout(8, ones, in_workers=True), expected)
        for in_workers in (False, True):
            scores = pool.evaluate(ones, 7, in_workers=in_workers)
            assert scores["episode_length"].tolist() == [2, 3, 4, 2, 3, 2, 3]
            assert scores["episode_return"].tolist() == [5, 9, 14, 5, 9, 5, 9]


def test_random_actions_repeat_and_differ_between_batches():
    with AsyncEnvPool("CartPole-v1", 2, num_envs=64, batched=True) as pool:
        pool.reset(seed=0)
        batch = pool.rollout(30)
        pool.reset(seed=0)
        same(pool.rollout(30, in_workers=True), batch)
    assert len(batch["action"].unique(dim=0)) == 64


@pytest.mark.parametrize(("workers", "policy"), [(2, None), (0, ones)])
def test_large_batches_give_the_same_rows_in_the_workers(workers, policy):
    with AsyncEnvPool("CartPole-v1", workers, num_envs=601, batched=True) as pool:
        pool.reset(seed=0)
        expected = [pool.rollout(steps, policy) for steps in (20, 20, 1, 7)]
        scores = pool.evaluate(policy, 601, seed=1)
        pool.reset(seed=0)
        found = [pool.rollout(steps, policy, in_workers=steps != 7) for steps in (20, 20, 1, 7)]
        same(pool.evaluate(policy, 601, seed=1, in_workers=True), scores)
    for left, right in zip(found, expected, strict=True):
        same(left, right)
        assert left.is_contiguous()


def test_a_large_batch_is_stored_and_checked_in_every_row():
    alone, actions = gymnasium.make_vec("CartPole-v1", 600), np.arange(600) % 2
    with AsyncEnvPool("CartPole-v1", 0, num_envs=600, batched=True) as pool:
        assert np.array_equal(pool.reset(seed=0)["observation"], alone.reset(seed=0)[0])
        for bad in (-1, 2):
            with pytest.raises(SpecError, match="for env 301"):
                pool.step_and_maybe_reset(np.where(np.arange(600) == 301, bad, actions))
        assert np.array_equal(pool.step_and_maybe_reset(actions)[1]["observation"], alone.step(actions)[0])


def test_replay_leaves_skipped_rows_out():
    with batched() as pool:
        pool.reset(seed=0)
        batch = pool.rollout(12, ones)
    buffer = ReplayBuffer(1000)
    buffer.extend(batch)
    assert len(buffer) == (~batch["next", "skipped"]).sum() < 60
    rows = buffer.sample(500)
    assert (rows["next", "observation"] - rows["observation"]).unique(dim=0).tolist() == [[0, 0, 1]]


def test_a_batch_is_a_unit():
    with batched(workers=2) as pool:
        td = pool.reset(seed=0)
        td["action"] = ones(td)
        for call, remedy in [
            (lambda: pool.send(td[:2]), "whole batches"),
            (lambda: pool.step(td), "step_and_maybe_reset"),
            (lambda: pool.reset(env_indices=[0]), "autoreset disabled"),
            (lambda: pool.set_attr("copy", False, [0]), "whole batches"),
        ]:
            with pytest.raises(PoolStateError, match=remedy):
                call()
        with pytest.raises(ValueError, match="consecutive"):
            pool.reset(seed=[1, 1, 1, 1, 1])
        pool.send(td[3:])
        assert pool.recv()[0]["env_index"].tolist() == [3, 4]
        pool.send(td[[4, 0, 2, 1, 3]])
        assert pool.get_attr("num_envs") == [3, 2]
        with pytest.raises(ValueError, match="max_get"):
            pool.recv(max_get=1)
        assert sorted(pool.recv(max_get=4)[0]["env_index"].tolist() for _ in "ab") == [[0, 1, 2], [3, 4]]
        assert [info["count"].tolist() for info in pool.infos()] == [[1, 1, 1], [2, 2]]
        assert pool.infos([4], final=True)[0]["_episode"].tolist() == [True, False]
        assert pool.call("get_attr", "index", env_indices=[4, 0]) == [(3, 4), (0, 1, 2)]


def test_with_autoreset_disabled_the_caller_may_reset_part_of_a_batch():
    with batched("Disabled") as pool:
        with pytest.raises(PoolStateError, match="not reset yet"):
            pool.reset(env_indices=[0])
        pool.reset(seed=10)
        for _ in range(2):
            pool.step([0] * 5)
        with pytest.raises(PoolStateError, match="envs 0, 3: the episode has ended"):
            pool.step([0] * 5)
        assert pool.reset(seed=50, env_indices=[3, 0])["observation"].tolist() == [[3, 53, 0], [0, 50, 0]]
        assert pool.step([0] * 5)["next", "observation"][:, 2].tolist() == [1, 3, 3, 1, 3]


def test_an_exception_fails_the_whole_batch_and_no_other():
    with batched(workers=2) as pool:
        pool.reset(seed=0)
        with pytest.raises(EnvError, match=r"envs 3-4 failed in step.*the batch broke") as caught:
            pool.step_and_maybe_reset([0, 0, 0, 0, 2])
        assert pool.recv()[0]["env_index"].tolist() == [0, 1, 2]
        pool.reset(env_indices=caught.value.env_indices)
        assert pool.step_and_maybe_reset([0] * 5)[0]["step_count"][:, 0].tolist() == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("mode", MODES)
def test_a_restart_marks_one_row_of_the_whole_batch(mode):
    with batched(mode, 2, max_restarts=2) as pool:
        pool.set_attr("copy", False)
        for fault in (2, 3):
            pool.reset(seed=0)
            _, before = pool.step_and_maybe_reset([0] * 5)
            lost, td = pool.step_and_maybe_reset([0, 0, 0, 0, fault])
            assert lost["next", "restarted"][:, 0].tolist() == [False] * 3 + [True] * 2
            assert lost["next", "truncated"][3:].all()
            assert torch.equal(lost["next", "observation"][3:], before["observation"][3:])
            if mode == "NextStep":
                skipped, td = pool.step_and_maybe_reset([0] * 5)
                assert skipped["next", "skipped"][3:].all()
                assert not skipped["next", "restarted"].any()
            assert td["is_init"][3:].all()
            assert pool.step_and_maybe_reset([0] * 5)[0]["next", "observation"][3:, 2].tolist() == [1, 1]
        assert pool.get_attr("copy") == [False, False]


def failing_to_reset(marker):
    """Return a factory of batches with autoreset disabled, whose env 0 fails in one automatic reset."""

    class Failing(Counter):
        def reset(self, *, seed=None, options=None):
            if self.index == 0 and getattr(self, "count", 0) and not marker.exists():
                marker.touch()
                raise RuntimeError("no reset")
            return super().reset(seed=seed)

    return functools.partial(counters, mode="Disabled", make=Failing)


def test_a_failed_automatic_reset_keeps_the_last_step(tmp_path):
    with AsyncEnvPool(failing_to_reset(tmp_path / "failed"), 2, num_envs=4, batched=True) as pool:
        pool.reset(seed=0)
        pool.step_and_maybe_reset([0] * 4)
        with pytest.raises(EnvError, match=r"envs 0-1 failed in reset.*no reset"):
            pool.step_and_maybe_reset([1] * 4)
        last = pool.recv(4)[0]["next"]
        assert last["observation"].tolist() == [[env, env, 2] for env in range(4)]
        assert last["reward"][:, 0].tolist() == [3] * 4
        assert last["done"][:, 0].tolist() == [True, False, False, True]
        with pytest.raises(PoolStateError, match="envs 0-1"):
            pool.step_and_maybe_reset([0] * 4)
        pool.reset(env_indices=[0, 1])
        assert pool.step_and_maybe_reset([0] * 4)[0]["next", "observation"][:, 2].tolist() == [1, 1, 3, 1]


@pytest.mark.parametrize("in_workers", [False, True])
@torch_imported()
def test_with_restarts_that_step_is_kept_and_the_next_is_the_lost_one(tmp_path, in_workers):
    with AsyncEnvPool(
        failing_to_reset(tmp_path / "failed"), 1, num_envs=2, batched=True, max_restarts=1
    ) as pool:
        batch = pool.rollout(4, ones, in_workers=in_workers)
    assert batch["next", "restarted"][..., 0].tolist() == [[False, False, True, False]] * 2
    assert batch["next", "reward"][..., 0].tolist() == [[2, 3, 0, 2]] * 2
    assert batch["observation"][..., 2].tolist() == [[0, 1, 0, 0], [0, 1, 2, 0]]
    assert batch["next", "observation"][..., 2].tolist() == [[1, 2, 0, 1], [1, 2, 2, 1]]


def test_a_lost_step_keeps_its_objects_and_full_validation_goes_on_after_it():
    def make(index):
        space = Dict(count=Box(0, 2, ()), text=Text(9))
        return TransformObservation(Counter(index), lambda o: {"count": o[2], "text": f"at{o[2]:.0f}"}, space)

    options = {"env_kwargs": {"mode": "SameStep", "make": make}, "max_restarts": 1, "validate": "full"}
    with AsyncEnvPool(counters, 1, num_envs=2, batched=True, **options) as pool:
        pool.reset()
        pool.step_and_maybe_reset([0, 0])
        lost, _ = pool.step_and_maybe_reset([0, 3])
        assert lost["next", "restarted"].all()
        assert list(lost["next", "observation", "text"]) == ["at1", "at1"]
        with pytest.raises(SpecError, match=r"envs 0-1 .*'observation/count'"):
            pool.rollout(3, ones)


def test_a_worker_that_dies_in_its_own_rollout_is_replaced(tmp_path):
    class Dying(Counter):
        def step(self, action):
            dies = self.index == 4 and self.count == 1 and not (tmp_path / "died").exists()
            if dies:
                (tmp_path / "died").touch()
            return super().step(3 if dies else 0)

    with AsyncEnvPool(
        counters, 2, num_envs=5, batched=True, env_kwargs={"make": Dying}, max_restarts=1
    ) as pool:
        pool.reset(seed=0)
        batch = pool.rollout(5, in_workers=True)
        pool.reset(seed=0)
        assert torch.equal(pool.rollout(5)["action"], batch["action"])
    assert batch["next", "restarted"][..., 0].nonzero().tolist() == [[3, 1], [4, 1]]
    assert batch["next", "observation"][4, :, 2].tolist() == [1, 1, 0, 1, 2]


@pytest.mark.parametrize("mode", MODES)
def test_nested_observations_and_objects(mode):
    def make(index):
        space = Dict(numbers=Counter.observation_space, text=Text(9))
        return TransformObservation(Counter(index), lambda o: {"numbers": o, "text": f"at{o[2]:.0f}"}, space)

    with AsyncEnvPool(counters, 0, num_envs=2, batched=True, env_kwargs={"mode": mode, "make": make}) as pool:
        batch = pool.rollout(5, ones)
    for part in (batch["observation"], batch["next", "observation"]):
        assert list(part[0]["text"]) == [f"at{count:.0f}" for count in part["numbers"][0, :, 2]]
    assert batch["next", "observation", "numbers"][0, 1, 2] == 2


ENDS = np.array([True, False, False])


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        ({"observation": np.zeros(2, np.float32)}, r"'observation'.*\n.*float32 \[3, 2\]"),
        ({"observation": np.zeros((1, 2), np.float32)}, r"found +float32 \[1, 2\]"),
        ({"reward": 1.0}, "next/reward"),
        ({"reward": np.zeros(1)}, "next/reward"),
        ({"truncated": False}, "next/truncated"),
        ({"info": {"score": np.zeros(1)}}, "info/score"),
        ({"terminated": ENDS}, "does not follow it"),
        ({"terminated": ENDS, "mode": "SameStep"}, "next-step or disabled"),
        ({"terminated": ENDS, "mode": "Disabled"}, "reset_mask"),
    ],
)
def test_a_batch_that_breaks_its_convention_is_refused(parts, text):
    pool = AsyncEnvPool(Scripted, 0, num_envs=3, batched=True, env_kwargs=parts, info_keys=["score"])
    with pool, pytest.raises(SpecError, match=text) as caught:
        pool.rollout(2)
    assert caught.value.env_indices == [0, 1, 2]


@pytest.mark.parametrize(
    ("make", "options", "error", "text"),
    [
        (Scripted, {"num_envs": None}, ValueError, "needs num_envs"),
        ([Scripted] * 2, {}, TypeError, "one factory"),
        (Scripted, {"env_kwargs": {"mode": None}}, EnvError, "declares no mode"),
        (lambda num_envs: Scripted(7), {}, SpecError, "num_envs"),
        (lambda num_envs: Counter(0), {}, EnvError, "leave out batched=True"),
        (Counter, {}, EnvError, "batched=True"),
        ("Pendulum-v1", {}, EnvError, "no vector entry point"),
        (lambda: Scripted(2), {"batched": False}, EnvError, "Pass batched=True"),
        (Scripted, {"batched": False}, EnvError, "batched=True"),
    ],
)
def test_wrong_arguments_name_their_remedy(make, options, error, text):
    with pytest.raises(error, match=text):
        AsyncEnvPool(make, 0, **{"num_envs": 2, "batched": True} | options)


def test_the_parent_runs_no_python_per_env():
    def lines_run(num_envs):
        count = 0

        def trace(frame, event, argument):
            nonlocal count
            # How often the parent polls depends on the time that the workers take.
            name = frame.f_code.co_filename
            is_wait = "transports/local" in name or "_tickets" in name or "_lifecycle" in name
            # Start-up reads every module that this process has imported, however many envs there are.
            reads_modules = "/process/" in name or "/objects/" in name
            count += "envpool_svc" in name and not is_wait and not reads_modules
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            with AsyncEnvPool("CartPole-v1", 2, num_envs=num_envs, batched=True) as pool:
                td = pool.reset(seed=0)
                pool.send(pool.rand_action(td[: num_envs // 2]))
                pool.recv(num_envs // 2)
                pool.step_and_maybe_reset(pool.rand_action(pool.reset(seed=0)))
                pool.rollout(2)
                pool.rollout(2, in_workers=True)
                pool.get_attr("gravity")
                assert pool.stats().steps == 5.5 * num_envs
        finally:
            sys.settrace(before)
        return count

    assert lines_run(262_144) < 100_000
