import resource
import time
from functools import partial

import numpy as np
import pytest
import torch

from envpool_svc import AsyncEnvPool, EnvError, LimitError, SpecError
from tests.pool.test_data import same
from tests.toy_envs import CountingEnv, Hooked


def recurrent(td):
    memory = td.get("memory", torch.zeros(len(td)))
    td["action"] = (memory + td["env_index"]).long() % 3
    td["next", "memory"] = memory + 1
    td["value"] = td["observation"].sum(-1).bfloat16()
    return td


@pytest.mark.parametrize("min_get", [1, 3, 99])
def test_a_first_ready_rollout_equals_the_lockstep_one(min_get):
    def uneven(env_index):
        return CountingEnv(episode_length=2 + env_index, env_index=env_index, sleep=0.002 * (env_index % 3))

    with AsyncEnvPool(uneven, 3, num_envs=7) as pool:
        expected = pool.rollout(12, recurrent)
        pool.reset()
        assert same(pool.rollout(12, recurrent, min_get=min_get), expected)
    assert expected.batch_size == (7, 12)


def test_fast_envs_do_not_wait_for_a_slow_one(tmp_path):
    def on_step(env, result):
        if (env.index, env.count) == (1, 5):
            (tmp_path / "ahead").touch()
        while env.index == 0 and not (tmp_path / "ahead").exists():
            time.sleep(0.005)

    with AsyncEnvPool(partial(Hooked, on_step), 2, step_timeout=20) as pool:
        assert pool.rollout(5, min_get=1)["step_count"][..., 0].tolist() == [[0, 1, 2, 3, 4]] * 2


def test_a_rollout_continues_from_the_last_with_its_recurrent_state():
    with AsyncEnvPool(CountingEnv, 0, num_envs=2) as pool:
        assert pool.rollout(2, recurrent)["memory"].tolist() == [[0, 1]] * 2
        pool.reset(env_indices=[1])
        batch = pool.rollout(2, recurrent)
        assert batch["memory"].tolist() == batch["step_count"][..., 0].tolist() == [[2, 3], [0, 1]]
        pool.step([0, 0])
        assert pool.rollout(2, recurrent)["memory"].tolist() == [[0, 1]] * 2


@pytest.mark.parametrize("min_get", [None, 2])
def test_a_policy_may_reorder_its_rows_but_not_drop_them(min_get):
    with AsyncEnvPool(CountingEnv, 0, num_envs=3) as pool:
        batch = pool.rollout(
            2, lambda td: td.set("action", td["env_index"])[list(range(len(td)))[::-1]], min_get=min_get
        )
        assert (
            batch["next", "observation"][..., 2].tolist()
            == batch["env_index"].tolist()
            == [[0, 0], [1, 1], [2, 2]]
        )
        with pytest.raises(SpecError, match="the envs that the policy was given"):
            pool.rollout(2, lambda td: pool.rand_action(td)[:1], min_get=min_get)


@pytest.mark.parametrize("resume", ["recv", "rollout"])
def test_a_failed_rollout_can_be_resumed(resume):
    def on_step(env, result):
        if (env.index, env.count) == (0, 3):
            raise RuntimeError("boom")

    with AsyncEnvPool(partial(Hooked, on_step), 1, num_envs=2) as pool:
        with pytest.raises(EnvError):
            pool.rollout(5)
        if resume == "recv":
            transition, _ = pool.recv()
            assert transition["observation"][:, :2].tolist() == [[2, 1]]
            assert transition["action"].tolist() == transition["next", "observation"][:, 2].tolist()
        assert pool.rollout(1)["step_count"].flatten().tolist() == [0, 3]


def test_evaluation_does_not_favour_short_episodes():
    def on_reset(env, result):
        env.episode_length = int(env.np_random.choice([2, 50]))

    with AsyncEnvPool(partial(Hooked, None, on_reset), 0, num_envs=400) as pool:
        result = pool.evaluate(lambda td: np.full(len(td), 2), 450, seed=0)
        assert pool.observe()["is_init"].all()
        assert same(pool.evaluate(lambda td: np.full(len(td), 2), 450, seed=0), result)
        assert pool.evaluate(None, 3)["env_index"].tolist() == [0, 1, 2]
    assert result.batch_size == (450,)
    assert set(result["episode_length"].tolist()) == {2, 50}
    assert torch.equal(result["episode_return"], 2.0 * result["episode_length"])
    assert abs(result["episode_length"].float().mean() - 26) < 3.5


@pytest.mark.parametrize("min_get", [None, 1])
def test_a_carried_key_is_absent_until_the_policy_has_set_it_and_never_stale(min_get):
    def doubling(td):
        td["next", "h"] = 2 * td.get("h", torch.ones(len(td)))
        return pool.rand_action(td)

    with AsyncEnvPool(CountingEnv, 0, num_envs=4) as pool:
        for between in (None, pool.rand_action, None):
            assert pool.rollout(3, doubling, min_get=min_get)["next", "h"].tolist() == [[2, 4, 8]] * 4
            pool.rollout(1, between)


@pytest.mark.parametrize("limit", [resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE])
def test_a_rollout_needs_no_descriptor_and_no_file_unless_it_runs_in_the_workers(limit):
    with AsyncEnvPool(CountingEnv, 0) as pool:
        pool.rollout(1, in_workers=True)
        before = resource.getrlimit(limit)
        resource.setrlimit(limit, (0, before[1]))
        try:
            batch = pool.rollout(40)
            with pytest.raises(LimitError, match="ulimit"):
                pool.rollout(40, in_workers=True)
        finally:
            resource.setrlimit(limit, before)
    assert batch["step_count"].flatten().tolist() == list(range(1, 41))


def test_a_stream_hands_over_its_finished_batch_before_it_says_why_the_next_cannot_start():
    policy, counts = partial(lambda td, held: [0], held=None), []
    with AsyncEnvPool(CountingEnv, 0) as pool, pytest.raises(TypeError, match="policy"):
        for batch in pool.stream(2, policy):
            counts += batch["step_count"].flatten().tolist()
            policy.keywords["held"] = (count for count in counts)
    assert counts == [0, 1, 2, 3]


def test_blocks_reach_workers_that_may_not_read_the_callers_descriptors_or_write_large_files(
    run_forked, tmp_path
):
    script = """
        import ctypes, resource
        from envpool_svc import AsyncEnvPool
        prctl = ctypes.CDLL(None).prctl
        prctl(24, 19, 0, 0, 0)  # PR_CAPBSET_DROP of CAP_SYS_PTRACE, with which root would get past the next.
        prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 26, 1 << 26))
        with AsyncEnvPool("CartPole-v1", 2, record_crashes=True, max_restarts=1) as pool:
            print([pool.rollout(20, in_workers=on)["next", "reward"].sum().item() for on in (True, False)])
    """
    assert run_forked(tmp_path, script)[0] == "[40.0, 40.0]\n"
