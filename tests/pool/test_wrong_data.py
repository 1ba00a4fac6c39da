"""Inputs and faults that could give a wrong or lost value in silence."""

import itertools
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from tensordict import TensorDict

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError, SpecError, WorkerDiedError
from tests.engine.faulty import BadSecondReset, Settable, strike
from tests.engine.test_lifetime import interrupt_at
from tests.engine.test_restarts import kill
from tests.toy_envs import CountingEnv, Echo, Hooked

anywhere = pytest.mark.parametrize("num_workers", [0, 2])


@pytest.mark.parametrize("form", [tuple, list, np.array, partial(np.array, dtype=object)])
@pytest.mark.parametrize("words", [["ab", "cd"], ["ab"]])
def test_each_text_env_gets_its_own_string(words, form):
    with AsyncEnvPool(partial(Echo, spaces.Text(2)), 0, num_envs=len(words)) as pool:
        td = pool.reset()
        td["action"] = form(words)
        for given in (td, {"action": form(words)}, form(words)):
            transition = pool.step(given)
            assert [(type(got), got) for got in pool.get_attr("last_action")] == [(str, own) for own in words]
            assert list(transition["action"]) == words


def test_each_text_env_gets_its_own_string_through_torchrl():
    with AsyncEnvPool(partial(Echo, spaces.Text(2)), 0, num_envs=2) as pool:
        envs = pool.as_torchrl()
        td = envs.reset()
        td["action"] = ("ab", "cd")
        envs.step(td)
        assert pool.get_attr("last_action") == ["ab", "cd"]


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Text(2), ("a", "b", "c")),
        (spaces.Text(2), np.array([["a"], ["b"]])),
        (spaces.Sequence(spaces.Text(2)), ("a", "b")),
    ],
)
def test_strings_that_are_not_clearly_one_for_each_env_are_refused(space, action):
    if len(action) == 2:
        pytest.importorskip("tensordict", "0.10", reason="an older tensordict stores these as it does a list")
    with AsyncEnvPool(partial(Echo, space), 0, num_envs=2) as pool:
        pool.reset()
        td = TensorDict({}, [2])
        td["action"] = action
        with pytest.raises(SpecError, match="(?s)a list of 2, with each env's own action.*Nothing was sent"):
            pool.step(td)


def seen(row):
    return row["observation", "a"].item(), row["observation", "text"], row["observation", "z"].item()


@anywhere
@pytest.mark.parametrize("kind", [EnvError, SpecError])
def test_the_last_step_outlives_a_failed_automatic_reset(kind, num_workers, tmp_path):
    with AsyncEnvPool(partial(BadSecondReset, kind, tmp_path / "once"), num_workers, num_envs=3) as pool:
        pool.reset(seed=10)
        pool.step_and_maybe_reset([0, 0, 0])
        with pytest.raises(kind, match="recv.. has the episode's last step") as caught:
            pool.step_and_maybe_reset([1, 2, 1])
        assert "Env 1 was at step 0 of episode 2, counted from its reset with seed 11" in str(caught.value)
        transition, following = pool.recv(3)
        at = transition["env_index"].tolist().index(1)
        row, after = transition[at], transition[at]["next"]
        assert (seen(row), row["action"]) == ((1, "at1", 1), 2)
        assert (seen(after), after["reward"], after["terminated"]) == ((2, "at2", 2), 2, True)
        assert (seen(following[at]), following[at]["is_init"]) == ((2, "at2", 2), False)
        assert pool.infos(1, final=True) == [{"count": 2}]
        with pytest.raises(PoolStateError, match="env 1: failed earlier"):
            pool.step_and_maybe_reset([0, 0, 0])
        pool.reset(env_indices=caught.value.env_indices)
        assert pool.rollout(2)["next", "observation", "z"].tolist() == [[1, 2]] * 3


@pytest.mark.parametrize("min_get", [None, 1])
def test_with_restarts_a_failed_automatic_reset_loses_nothing(min_get, tmp_path):
    make = partial(BadSecondReset, EnvError, tmp_path / "once")
    with AsyncEnvPool(make, 1, num_envs=2, max_restarts=1) as pool:
        batch = pool.rollout(4, lambda td: [2] * len(td), min_get=min_get)
        assert pool.stats().restarts == 1
    after = batch["next"]
    assert not after["restarted"].any() and not after["truncated"].any() and (after["reward"] == 2).all()
    assert after["terminated"][..., 0].tolist() == [[False, True] * 2] * 2
    assert batch["is_init"][..., 0].tolist() == [[True, False] * 2] * 2
    assert [seen(row) for row in batch[1]] == [(0, "at0", 0), (1, "at1", 1)] * 2
    assert [seen(row) for row in after[1]] == [(1, "at1", 1), (2, "at2", 2)] * 2


def test_a_face_gets_both_infos_of_a_step_whose_reset_was_restarted(tmp_path):
    make = partial(BadSecondReset, EnvError, tmp_path / "once")
    with AsyncEnvPool(make, 1, num_envs=2, max_restarts=1) as pool:
        envs = pool.as_gymnasium("SameStep")
        envs.reset()
        envs.step([0, 0])
        observation, reward, terminated, _, infos = envs.step([2, 2])
    assert (observation["text"], reward.tolist(), terminated.all()) == (("at0", "at0"), [2, 2], True)
    assert infos["first"].all() and infos["final_info"]["count"].tolist() == [2, 2]
    assert [last["text"] for last in infos["final_obs"]] == ["at2", "at2"]


@anywhere
def test_a_slash_in_an_info_key_leads_into_dicts_unless_a_key_has_it(num_workers):
    def on_step(env, result):
        return *result[:4], {"a/b": 1, "a": {"b": 2, "c/d": {"e": 3}}, "flat": 4}

    def make():
        return gymnasium.wrappers.RecordEpisodeStatistics(Hooked(on_step, episode_length=2))

    keys = ["episode/r", "a/b", "a/c/d/e", "flat/x"]
    with AsyncEnvPool(make, num_workers, num_envs=2, info_keys=keys) as pool:
        info = pool.rollout(2, lambda td: [2, 2])["next", "info"][0]
    assert (info["episode/r"].tolist(), info["_episode/r"].tolist()) == ([0, 4], [False, True])
    assert [info[key].tolist() for key in ("a/b", "a/c/d/e", "_flat/x")] == [[1, 1], [3, 3], [False, False]]


@pytest.mark.parametrize("seed", [0, None])
def test_training_has_fresh_starts_after_each_seeded_evaluation(seed):
    def run():
        with AsyncEnvPool("CartPole-v1", 0, num_envs=2) as pool:
            starts, scores = [pool.reset(seed=seed)["observation"]], []
            for _ in range(3):
                scores.append(pool.evaluate(None, 4, seed=99)["episode_length"].tolist())
                starts.append(pool.observe()["observation"])
                actions.add(tuple(pool.rollout(32)["action"].flatten().tolist()))
        assert scores[0] == scores[1] == scores[2]
        return [tuple(row) for start in starts for row in start.tolist()]

    actions = set()
    first = run()
    assert len(set(first)) == 8 and len(actions) == 3
    assert (run() == first) == (seed is not None)


def test_the_reset_after_a_failed_evaluation_is_fresh_too():
    with AsyncEnvPool("CartPole-v1", 0) as pool:
        starts = set()
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                pool.evaluate(lambda td: 1 / 0, 1, seed=99)
            starts.add(tuple(pool.reset()["observation"][0].tolist()))
    assert len(starts) == 2


@anywhere
def test_ctrl_c_in_the_recv_after_an_error_never_gives_a_stale_row(num_workers):
    make = partial(Hooked, lambda env, result: strike("exception") if result[1] == 2 else None)
    with AsyncEnvPool(make, num_workers, num_envs=2) as pool:
        for line in itertools.count():
            pool.reset()
            pool.step_and_maybe_reset([0, 0])
            with pytest.raises(EnvError):
                pool.step_and_maybe_reset([1, 2])
            pool.get_attr("count")
            if not interrupt_at(line, pool.recv):
                break
            try:
                row, _ = pool.recv()
            except PoolStateError:
                continue
            assert (row["observation"].tolist(), row["action"].tolist()) == ([[1, 0, 0]], [1])
            assert row["next", "observation"].tolist() == [[2, 0, 1]]
    assert line > 50


@anywhere
@pytest.mark.parametrize("call", [("reset",), ("step", 0), ("close",)])
def test_envs_need_a_reset_after_a_call_that_moves_them(call, num_workers):
    with AsyncEnvPool(CountingEnv, num_workers, num_envs=2) as pool:
        pool.reset()
        pool.send([1, 1])
        pool.call(*call, env_indices=1)
        assert pool.get_attr("count") == [1, {"reset": 0, "step": 2, "close": 1}[call[0]]]
        assert pool.recv(2)[0]["next", "observation"][:, 0].tolist() == [1, 1]
        for use in (pool.observe, partial(pool.step, [0, 0])):
            with pytest.raises(PoolStateError, match="env 1: a remote call has reset, stepped or closed"):
                use()
        assert pool.rollout(1)["next", "observation"][:, 0, 0].tolist() == [2, 1]


def test_a_call_that_cannot_be_sent_moves_nothing():
    with AsyncEnvPool(CountingEnv, 0) as pool:
        pool.reset()
        with pytest.raises(TypeError, match="cannot be sent"):
            pool.call("step", threading.Lock())
        assert pool.step([0])["next", "observation"][0, 0] == 1


def test_sb3_steps_on_after_it_has_reset_an_env_by_a_call():
    with AsyncEnvPool(CountingEnv, 0, num_envs=2) as pool:
        envs = pool.as_sb3()
        envs.reset()
        envs.step(np.zeros(2, int))
        envs.env_method("reset", indices=[1])
        assert envs.step(np.zeros(2, int))[0][:, 0].tolist() == [2, 1]


def test_a_worker_that_dies_just_after_it_has_answered_set_attr_keeps_the_value():
    with AsyncEnvPool(Settable, 2, max_restarts=1) as pool:
        pool.reset()
        pool.set_attr("level", 7)
        while not pool.stats().restarts:
            pool.observe()
        assert pool.get_attr("level") == [7, 7]


def test_a_set_attr_that_ends_its_worker_is_not_repeated_at_later_restarts():
    with AsyncEnvPool(Settable, 1, max_restarts=2) as pool:
        with pytest.raises(WorkerDiedError):
            pool.set_attr("level", "deadly")
        assert pool.get_attr("level") == [0]
        kill(pool, 0)
        assert pool.get_attr("level") == [0]


@anywhere
def test_set_attr_warns_of_a_slip_but_not_of_a_new_name(num_workers, recwarn):
    with AsyncEnvPool("CartPole-v1", num_workers, num_envs=2) as pool:
        for name in ("gravity", "difficulty", "closed", "level", "gravty", "gravty"):
            pool.set_attr(name, 1.0)
        assert pool.get_attr("gravty") == [1.0, 1.0]
    (warning,) = recwarn
    assert "'gravty'" in str(warning.message) and "Did you mean 'gravity'?" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize("face", ["gymnasium", "sb3", "torchrl"])
def test_a_reset_through_a_face_restarts_random_actions_and_drops_carried_state(face):
    def policy(td):
        td["next", "memory"] = td.get("memory", 0 * td["step_count"]) + 1
        return td.set("action", td["step_count"][:, 0] * 0)

    def reset():
        if face == "sb3":
            envs.seed(3)
        envs.reset(**({} if face == "sb3" else {"seed": 3}))

    with AsyncEnvPool(CountingEnv, 0, num_envs=2) as pool:
        envs = getattr(pool, f"as_{face}")()
        pool.reset(seed=3)
        actions = pool.rollout(16)["action"]
        reset()
        assert pool.rollout(16)["action"].equal(actions)
        pool.rollout(2, policy)
        reset()
        assert pool.rollout(1, policy)["next", "memory"].flatten().tolist() == [1, 1]
