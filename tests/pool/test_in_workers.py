"""Rollouts that the workers run by themselves give what the parent's own loop gives."""

import gc
import io
import os
import signal
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

from envpool_svc import (
    AsyncEnvPool,
    EnvError,
    EnvPoolError,
    LimitError,
    PoolStateError,
    SpecError,
    WorkerTimeoutError,
)
from tests.engine.faulty import Faulty, strike
from tests.pool import policies
from tests.pool.test_data import same
from tests.processes import eventually, is_gone
from tests.templates import pool_with_torch
from tests.toy_envs import CountingEnv, Echo, Hooked


def uneven():
    return lambda env_index: CountingEnv(2 + env_index, env_index, truncates=env_index % 2 == 1)


def recurrent():
    def policy(td):
        memory = td.get("memory", torch.zeros(len(td)))
        td["action"] = (memory + td["env_index"]).long() % 3
        td["next", "memory"] = memory + 1
        td["value"] = td["observation"].sum(-1).bfloat16()
        td["observation"] = td["observation"].double() + 0.5
        return td

    return policy


@pytest.fixture(scope="module")
def two_workers():
    with pool_with_torch(uneven(), 2, num_envs=5) as pool:
        yield pool


@pytest.fixture(params=["in this process", "two workers"])
def pool(request, two_workers):
    with AsyncEnvPool(uneven(), 0, num_envs=5) as in_process:
        pool = two_workers if request.param == "two workers" else in_process
        pool.reset(seed=0)
        yield pool
    two_workers.reset()


POLICIES = {
    "random": lambda: None,
    "recurrent": recurrent,
    "bare": lambda: lambda td: td["env_index"] % 3,
    "reordering": lambda: lambda td: td.set("action", td["env_index"] % 3)[list(range(len(td)))[::-1]],
    "in place": lambda: (
        lambda td: td["observation"].mul_(2) is td.set("action", td["step_count"] % 3) or None
    ),
}


@pytest.mark.parametrize("name", POLICIES)
def test_the_data_is_that_of_the_call_without_the_flag_however_the_two_alternate(pool, name):
    def run(flags):
        pool.reset(seed=3)
        return [pool.rollout(7, POLICIES[name](), in_workers=flag) for flag in flags] + [pool.observe()]

    expected = run([False] * 3)
    for flags in ([True] * 3, [True, False, True]):
        assert all(map(same, run(flags), expected))


@pytest.mark.parametrize("name", ["random", "recurrent"])
@pytest.mark.parametrize("episodes", [2, 13, 700])
def test_an_evaluation_is_that_of_the_call_without_the_flag(pool, name, episodes):
    found = [pool.evaluate(POLICIES[name](), episodes, seed=1, in_workers=flag) for flag in (False, True)]
    assert same(*found) and pool.observe()["is_init"].all()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_objects_nested_keys_and_info_keys_are_recorded_too(num_workers):
    space = spaces.Dict(move=spaces.Discrete(9), say=spaces.Text(4))

    class Chatty(Echo):
        def step(self, action):
            return (
                action,
                1.0,
                False,
                action["move"] < 3,
                {"lives": action["move"]} if action["move"] % 2 else {},
            )

    def parrot(td):
        return {
            "move": (td["observation", "move"] + 4) % 9,
            "say": [text[::-1] for text in td["observation", "say"]],
        }

    options = {"num_envs": 3, "info_keys": ["lives"]}
    with pool_with_torch(lambda: Chatty(space, {"move": 1, "say": "ab"}), num_workers, **options) as pool:
        for policy in (None, parrot):
            runs = []
            for flag in (False, True):
                pool.reset(seed=0)
                runs.append((pool.rollout(6, policy, in_workers=flag), pool.observe()))
            assert all(map(same, *runs))
    assert list(runs[1][0]["observation", "say"][0][:2]) == ["ab", "ba"]


def test_the_policy_is_taken_as_it_is_at_the_call(pool, monkeypatch):
    net, offset = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Dropout(1.0)), [0]
    torch.nn.init.zeros_(net[0].weight)

    def policy(td):
        assert not torch.is_grad_enabled()
        return net(td["observation"])[:, 0].long() + offset[0]

    def action(policy):
        return pool.rollout(2, policy, in_workers=True)["action"].unique().item()

    for bias, is_training, offset[0], expected in [
        (1, False, 0, 1),
        (2, False, 0, 2),
        (2, True, 0, 0),
        (2, True, 1, 1),
    ]:
        torch.nn.init.constant_(net.train(is_training)[0].bias, bias)
        assert action(policy) == expected
    for policy in (policies.from_globals, policies.FromMethod(), lambda td: [policies.ACTION + 1] * len(td)):
        for policies.ACTION in (1, 0):
            monkeypatch.setattr(policies, "table", torch.ones(1, dtype=torch.int64))
            assert action(policy) == policies.ACTION + 1
    assert torch.is_grad_enabled()


def test_the_callers_default_dtype_and_autocast_hold_for_the_policy(pool):
    def policy(td):
        td["action"] = torch.zeros(len(td), dtype=torch.int64)
        td["made"] = torch.ones(len(td), 1)
        td["product"] = torch.ones(len(td), 2, dtype=torch.float32) @ torch.ones(2, 2, dtype=torch.float32)
        return td

    def dtypes():
        batch = pool.rollout(2, policy, in_workers=True)
        return batch["made"].dtype, batch["product"].dtype

    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert dtypes() == (torch.float64, torch.bfloat16)
    finally:
        torch.set_default_dtype(torch.float32)
    assert dtypes() == (torch.float32, torch.float32)


def test_what_a_policy_changes_in_itself_is_an_error_and_does_not_reach_the_caller(pool):
    norm, rng = torch.nn.BatchNorm1d(3), np.random.default_rng(0)

    def policy(td):
        norm(td["observation"])
        return rng.integers(3, size=len(td))

    with pytest.raises(EnvPoolError, match=r"lost: rng, norm.running_mean, norm.running_var, norm.num_b"):
        pool.rollout(2, policy, in_workers=True)
    assert norm.num_batches_tracked == 0


def test_workers_draw_differently_and_repeat_after_a_seeded_reset(two_workers):
    def policy(td):
        return td.update({"action": torch.zeros(len(td), dtype=torch.int64), "noise": torch.rand(len(td))})

    pool = two_workers
    pool.stats(reset=True)
    runs = [pool.reset(seed=0).is_empty() or pool.rollout(3, policy, in_workers=True)["noise"] for _ in "ab"]
    assert pool.stats().workers[0].policy > 0 and "policy" in str(pool.stats())
    assert runs[0].equal(runs[1]) and runs[0].unique().numel() == 15


def test_a_root_whose_dtype_differs_between_workers_is_refused(two_workers):
    def policy(td):
        if td["env_index"][0] > 0:
            td["observation"] = td["observation"].double()
        return td.set("action", td["env_index"] % 3)

    two_workers.reset()
    with pytest.raises(SpecError, match="(?s)'observation'.*float32.*float64"):
        two_workers.rollout(2, policy, in_workers=True)
    # Env 0's episode has ended after its two steps.
    assert two_workers.rollout(1)["step_count"].flatten().tolist() == [0, 2, 2, 2, 2]


def test_a_bad_policy_is_named_and_the_pool_goes_on(pool):
    lock = threading.Lock()

    def holder(td):
        return lock

    def failing(td):
        if td["step_count"].max() > 1:
            raise ValueError("no idea")
        return [0] * len(td)

    with pytest.raises(TypeError, match=r"The policy .*holder .* because of 'lock'"):
        pool.rollout(2, holder, in_workers=True)
    assert pool.get_attr("count") == [0] * 5
    with pytest.raises(EnvPoolError, match=r"(?s)policy raised.*in failing.*ValueError: no idea") as caught:
        pool.rollout(10**4, failing, in_workers=True)
    assert type(caught.value.__cause__) is ValueError
    with pytest.raises(SpecError, match="for env 4\n.*\n  found     7"):
        pool.rollout(2, lambda td: 7 * (td["env_index"] == 4), in_workers=True)
    with pytest.raises(ValueError, match="min_get"):
        pool.rollout(2, min_get=1, in_workers=True)
    with pytest.raises(LimitError):
        pool.rollout(10**11, in_workers=True)
    assert pool.observe()["observation"][:, 0].tolist() == pool.get_attr("count")
    assert pool.rollout(2, in_workers=True).batch_size == (5, 2)


def test_a_traceback_from_a_worker_shows_the_file_and_line_of_code_sent_by_value(pool):
    def divide(*_):
        return 1 / 0

    for call in (
        lambda: pool.rollout(1, divide, in_workers=True),
        lambda: pool.map(divide),
        lambda: AsyncEnvPool(lambda: divide(), 1),
    ):
        with pytest.raises(EnvPoolError, match=r'test_in_workers.py", line \d+, in divide\s+return 1 / 0'):
            call()


def test_a_stream_loses_no_step_and_lags_by_one_version(pool):
    version = [0]

    def policy(td):
        return td.update(
            {"action": torch.ones(len(td), dtype=torch.int64), "version": torch.full([len(td)], version[0])}
        )

    expected = pool.rollout(12, policy).exclude("version")
    pool.reset()
    stream, batches = pool.stream(3, policy), []
    assert pool.observe()["is_init"].all()
    for _ in range(4):
        batches.append(next(stream))
        version[0] += 1
        assert pool.map(lambda env, scale: scale * env.index, 2, env_indices=[4, 1]) == [8, 2]
        for call in (
            pool.reset,
            pool.recv,
            lambda: pool.step([0] * 5),
            lambda: pool.rollout(1),
            lambda: pool.evaluate(None, 1),
            lambda: next(pool.stream(1)),
        ):
            with pytest.raises(PoolStateError, match="stream is open"):
                call()
    assert [batch["version"].unique().item() for batch in batches] == [0, 0, 1, 2]
    assert same(torch.cat(batches, 1).exclude("version"), expected)
    del stream
    assert pool.observe()["step_count"][:, 0].tolist() == [15 % (2 + env) for env in range(5)]


def test_stats_and_close_do_not_wait_for_a_stream(tmp_path, caplog):
    class Tidy(CountingEnv):
        def close(self):
            (tmp_path / str(self.index)).write_text(str(self.count))

    with AsyncEnvPool(Tidy, 2) as pool:
        stream = pool.stream(400)
        pool.set_attr("sleep", 0.002)
        next(stream)
        assert pool.stats().steps < 1600
    assert all(400 <= int((tmp_path / name).read_text()) < 800 for name in "01") and not caplog.records
    with pytest.raises(PoolStateError, match="closed"):
        next(stream)


def test_an_envs_error_stops_the_rollout_and_the_next_one_resets_that_env():
    with AsyncEnvPool(partial(Faulty, "exception", "step"), 2, num_envs=4) as pool:
        pool.set_attr("sleep", 0.01)
        with pytest.raises(EnvError, match="(?s)env 1 failed in step.*rollout is dropped") as caught:
            pool.rollout(10**5, in_workers=True)
        counts = pool.get_attr("count")
        assert caught.value.env_indices == [1] and counts[0] == 2
        assert pool.rollout(1, in_workers=True)["step_count"].flatten().tolist() == [2, 0, *counts[2:]]


def test_step_timeout_is_for_one_step():
    with AsyncEnvPool(partial(CountingEnv, sleep=0.05), 1, step_timeout=0.6) as pool:
        assert pool.rollout(20, in_workers=True)["step_count"][0, -1] == 19
        pool.set_attr("sleep", 60)
        with pytest.raises(WorkerTimeoutError, match="in step"):
            pool.rollout(20, in_workers=True)


def test_a_reset_after_ctrl_c_does_not_wait_for_the_rollout():
    with AsyncEnvPool(partial(CountingEnv, sleep=0.01), 2) as pool:
        pool.rollout(1)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            pool.evaluate(None, 2, in_workers=True)
        pool.reset()
        assert pool.step([1, 2])["next", "observation"].tolist() == [[1, 0, 1], [1, 1, 2]]


@pytest.mark.parametrize("fault", ["exception", "SIGKILL"])
@pytest.mark.parametrize("has_policy", [False, True])
def test_a_restart_marks_one_row_and_the_rollout_is_finished(fault, has_policy, tmp_path):
    class Labelled(Hooked):
        observation_space = spaces.Dict(numbers=CountingEnv.observation_space, label=spaces.Text(9))

        def observe(self, action):
            return {"numbers": super().observe(action), "label": f"n{self.count}"}

    def on_step(env, result):
        for place in ((0, 3), (1, 3), (1, 2))[fault == "SIGKILL" :]:
            has_struck = (tmp_path / str(place)).exists()
            if (
                (env.index, env.count) == place
                and not has_struck
                and (place != (1, 2) or len(env.resets) > 1)
            ):
                (tmp_path / str(place)).touch()
                strike(fault)

    def policy(td):
        td["next", "calls"] = td.get("calls", torch.zeros(len(td))) + 1
        return td.set("action", torch.ones(len(td), dtype=torch.int64))

    start = pool_with_torch if has_policy else AsyncEnvPool
    with start(partial(Labelled, on_step), 2, num_envs=4, max_restarts=3) as pool:
        batch = pool.rollout(8, policy if has_policy else None, in_workers=True)
        assert list(pool.observe()["observation", "label"]) == [
            f"n{count}" for count in pool.get_attr("count")
        ]
    twice, once = [0, 1, 2, 0, 1, 0, 1, 2], [0, 1, 2, 0, 1, 2, 3, 4]
    counts = [twice if fault == "SIGKILL" else once, twice, list(range(8)), list(range(8))]
    assert batch["observation", "numbers"][..., 0].tolist() == batch["step_count"][..., 0].tolist() == counts
    assert [list(row) for row in batch["observation", "label"]] == [
        [f"n{count}" for count in row] for row in counts
    ]
    lost = batch["next", "restarted"][..., 0]
    assert lost[:, :-1].equal(batch["is_init"][:, 1:, 0]) and not lost[:, -1].any()
    assert batch["next", "observation", "numbers"][..., 0].equal(
        batch["step_count"][..., 0] + (~lost).float()
    )
    assert not has_policy or batch["next", "calls"].tolist() == [list(range(1, 9))] * 4


def frames():
    class Frames(CountingEnv):
        observation_space = spaces.Box(0, 255, (1 << 17,), np.uint8)

        def observe(self, action):
            return np.full(1 << 17, self.count % 256, np.uint8)

    return Frames


def firsts(batch):
    return batch["observation"][0].amax(1).tolist(), batch["next", "observation"][1].amin(1).tolist()


def test_a_large_result_stays_the_callers_own():
    with AsyncEnvPool(frames(), 2, max_restarts=1) as pool:
        kept = pool.rollout(8, in_workers=True)
        pid = pool.worker_pids[0]
        os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: is_gone(pid))
        part = pool.rollout(8, in_workers=True)["next", "observation"][1, 2]
        for _ in range(6):
            pool.rollout(8, in_workers=True)["observation"].zero_()
    file = io.BytesIO()
    torch.save(kept["observation"], file)
    assert file.tell() < kept["observation"].numel() + 4096
    assert torch.load(io.BytesIO(file.getvalue())).equal(kept["observation"])
    assert firsts(kept) == (list(range(8)), list(range(1, 9))) and part.unique().tolist() == [11]


def test_a_fork_keeps_its_result_and_shares_no_change(run_forked, tmp_path):
    source = """
        import os
        from envpool_svc import AsyncEnvPool
        from tests.pool.test_in_workers import firsts, frames
        with AsyncEnvPool(frames(), 2) as pool:
            batch, (wait, go) = pool.rollout(8, in_workers=True), os.pipe()
            if not os.fork():
                os.read(wait, 1)
                print(batch["observation"].numpy()[0, :, 0].tolist(), flush=True)
                os._exit(0)
            batch["observation"].numpy().fill(99)
            del batch
            for _ in range(4):
                pool.rollout(8, in_workers=True)
            os.write(go, b"x")
            os.wait()
    """
    assert run_forked(tmp_path, source)[0].strip() == str(list(range(8)))


@pytest.mark.usefixtures("prompt_freeing")
def test_memory_and_descriptors_are_bounded():
    def blocks(pid):
        maps = psutil.Process(pid).memory_maps(grouped=False)
        return sum("envpool-svc" in entry.path and entry.size >= 4 << 20 for entry in maps)

    with AsyncEnvPool(frames(), 2) as pool:
        pool.rollout(8, in_workers=True)
        descriptors = psutil.Process().num_fds()
        kept = [pool.rollout(8 + turn % 3, in_workers=True) for turn in range(12)]
        assert psutil.Process().num_fds() <= descriptors + 3 and blocks(os.getpid()) == len(kept)
        del kept
        gc.collect()
        addresses = {pool.rollout(8, in_workers=True)["observation"].sum().item() for _ in range(5)}
        assert len(addresses) > 1 and blocks(os.getpid()) <= 3 and blocks(pool.worker_pids[0]) <= 3
    assert blocks(os.getpid()) == 0


def test_random_actions_need_no_torch_in_workers_and_a_trace_shows_the_rollout(tmp_path):
    with AsyncEnvPool(CountingEnv, 1) as pool:
        with pool.trace(tmp_path / "trace.json"):
            pool.rollout(3, in_workers=True)
        assert pool.map(lambda env: "torch" in __import__("sys").modules) == [False]
        assert pool.stats().steps == 3
    assert '"name":"rollout"' in (tmp_path / "trace.json").read_text()


def test_a_module_that_cannot_be_imported_is_named():
    with pytest.raises(EnvError, match="No module named 'torhc'"):
        AsyncEnvPool(CountingEnv, 1, worker_imports=["torhc"])
    with pytest.raises(TypeError, match="worker_imports takes the names"):
        AsyncEnvPool(CountingEnv, 1, worker_imports=[time])
