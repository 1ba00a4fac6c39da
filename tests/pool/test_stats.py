import dataclasses
import json
import logging
import math
import os
import signal
import time
import tracemalloc

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envpool_svc import AsyncEnvPool, WorkerDiedError
from envpool_svc.engine.stats import _timeline
from envpool_svc.engine.stats._timeline import LOCKSTEP, SEND, Phases, _by_node
from tests.processes import run_script
from tests.toy_envs import CountingEnv, Hooked


def step(pool, times, action=2, pause=0.0):
    for _ in range(times):
        time.sleep(pause)
        pool.step_and_maybe_reset(np.full(pool.num_envs, action))


def on_an_idle_machine(stats):
    workers = [dataclasses.replace(worker, waiting_for_cpu=0) for worker in stats.workers]
    return dataclasses.replace(stats, workers=workers)


@pytest.fixture(scope="module")
def sample():
    with AsyncEnvPool(lambda: CountingEnv(3), 0, num_envs=2) as pool:
        pool.rollout(4)
        return pool.stats()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_counts_are_exact_and_start_afresh_after_a_reset(num_workers):
    with AsyncEnvPool(lambda env_index: CountingEnv(2 + env_index), num_workers, num_envs=3) as pool:
        pool.reset()
        step(pool, 6)
        stats = pool.stats(reset=True)
        assert (stats.steps, stats.episodes, stats.restarts) == (18, 6, 0)
        assert (stats.mean_length, stats.mean_return) == (16 / 6, 32 / 6)
        assert stats.steps_per_second == 18 / stats.seconds
        assert [(env.steps, env.resets, env.mean_length) for env in stats.envs] == [
            (6, 4, 2),
            (6, 3, 3),
            (6, 2, 4),
        ]
        assert stats.envs == tuple(stats.envs) != stats.envs[::-1]
        assert [phase.count for phase in stats.phases.values()] == [5, 6, 6, 6, 0]
        assert sum(phase.total for phase in stats.phases.values()) == pytest.approx(stats.seconds)
        assert sum(worker.steps for worker in stats.workers) == 18

        empty = pool.stats()
        assert (empty.steps, empty.seconds, empty.steps_per_second, empty.mean_return) == (0, 0, 0, None)
        assert "mean_return" not in empty.to_dict()
        assert str(empty).endswith("no bottleneck to name.")
        step(pool, 2, action=1)
        # The third env's episode began before the reset, and still counts whole.
        assert [env.mean_return for env in pool.stats().envs] == [2, None, 6]


def test_time_outside_the_steps_is_left_out():
    with AsyncEnvPool(lambda: Hooked(on_reset=lambda *_: time.sleep(0.1)), 1) as pool:
        pool.reset()
        began = time.perf_counter()
        step(pool, 3)
        elapsed = time.perf_counter() - began
        time.sleep(0.02)
        stats = pool.stats()
    assert 0 < stats.seconds <= elapsed
    assert stats.envs[0].reset_seconds >= 0.1
    assert stats.workers[0].resetting == 0


def test_first_ready_batches_are_counted():
    with AsyncEnvPool(CountingEnv, 2, num_envs=4) as pool:
        pool.send(pool.rand_action(pool.reset()))
        assert pool.stats().steps_per_second == 0
        pool.recv(1, max_get=1)
        pool.recv(3)
        stats = pool.stats()
    sizes = stats.batch_sizes
    assert (sizes.count, sizes.mean, sizes.p50, sizes.max) == (2, 2, 1, 3)
    assert (stats.phases["dispatch"].count, stats.phases["waiting"].count) == (1, 2)
    assert "2 batches" in str(stats)


@given(
    st.lists(st.tuples(st.sampled_from([LOCKSTEP, SEND, 3]), *[st.integers(0, 9)] * 4), min_size=1),
    st.integers(1, 5),
    st.integers(0, 3),
)
def test_phases_add_up_however_the_calls_are_folded(calls, block, moving_phase):
    phases, clock, rows, transfers, expected = Phases(), 100.0, [], [], np.zeros(5)
    for at, (kind, *lengths) in enumerate(calls):
        present = [True, kind < 0, kind != SEND, kind != SEND]
        row = [kind]
        for phase, length in enumerate(lengths):
            counts = present[phase] and (at or phase)
            if present[phase] and phase == moving_phase:
                transfers.append((clock, clock + 0.5))
                clock += 0.5
                expected[4] += 0.5 * bool(counts)
            clock += length * present[phase]
            expected[phase] += length * bool(counts)
            row.append(clock)
        rows.append(row)
        if len(rows) == block or at == len(calls) - 1:
            phases.add(np.array(rows), np.array(transfers).reshape(-1, 2))
            rows, transfers = [], []
    assert [phase.total for phase in phases.summary().values()] == expected.tolist()
    assert phases.seconds == expected.sum()


def test_recording_takes_bounded_memory():
    with AsyncEnvPool(CountingEnv, 0) as pool:
        tracemalloc.start()
        for at in range(30_000):
            pool._engine.timeline.record(at, at + 0.25, at + 0.5, at + 0.75)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert held < 1 << 20
        assert pool.stats().phases["waiting"].total == 7_500


def test_a_slow_policy_is_named():
    with AsyncEnvPool(CountingEnv, 0) as pool:
        pool.reset()
        step(pool, 5, pause=0.04)
        stats = pool.stats()
    assert stats.phases["caller"].p50 >= 0.039
    assert str(stats).splitlines()[-1].startswith("The bottleneck is the policy")


@pytest.mark.parametrize("num_workers", [0, 3])
def test_a_slow_env_is_named(num_workers):
    with AsyncEnvPool(
        lambda env_index: CountingEnv(sleep=0.04 * (env_index == 1)), num_workers, num_envs=3
    ) as pool:
        pool.rollout(5)
        stats = pool.stats()
    stats = on_an_idle_machine(stats)
    slowest = stats.slowest_envs()[0]
    assert "slow env 1 " in str(stats) and str(stats).count("slow env") == 1
    assert (slowest.index, stats.to_dict()["env/slowest/index"]) == (1, 1)
    assert slowest.step_seconds >= 0.04
    assert "above all env 1," in stats.bottleneck
    assert 0.5 < stats.workers[slowest.worker].busy <= 1


@pytest.mark.parametrize("explicit", [False, True])
def test_slow_resets_are_named(explicit):
    with AsyncEnvPool(lambda: Hooked(on_reset=lambda *_: time.sleep(0.04), episode_length=1), 1) as pool:
        pool.reset()
        for _ in range(5):
            if explicit:
                pool.reset()
            (pool.step if explicit else pool.step_and_maybe_reset)([0])
        assert on_an_idle_machine(pool.stats()).bottleneck.startswith("The bottleneck is env resets")


@pytest.mark.parametrize(
    ("phase", "busy", "seconds", "words"),
    [
        ("transfer", 0.1, 1e-5, "transfer to the device (80%"),
        ("gathering", 0.1, 1e-5, "sending actions and copying results (85%"),
        ("waiting", 0.7, 1e-2, "the envs' steps (80% of the time), at 10 ms each"),
        ("waiting", 0.1, 1e-5, "num_workers=0"),
        ("waiting", 0.1, 1e-2, "min_get"),
    ],
)
def test_the_sentence_follows_the_largest_share(sample, phase, busy, seconds, words):
    replace = dataclasses.replace
    stats = replace(
        sample,
        in_process=False,
        phases={
            name: replace(own, share=0.8 if name == phase else 0.05) for name, own in sample.phases.items()
        },
        step_seconds=seconds,
        workers=[replace(worker, busy=busy, resetting=0, waiting_for_cpu=0) for worker in sample.workers],
    )
    assert words in stats.bottleneck


@pytest.mark.parametrize(
    ("policy", "envs", "calls", "is_named"),
    [(1e-3, 2e-3, 4, True), (1e-3, 2e-3, 8, False), (1e-3, 1e-1, 4, False), (1e-2, 1e-3, 4, False)],
)
def test_groups_are_named_where_they_would_pay(sample, policy, envs, calls, is_named):
    medians = {"caller": policy, "waiting": envs}
    phases = {
        name: dataclasses.replace(own, p50=medians.get(name, 0), count=calls)
        for name, own in sample.phases.items()
    }
    stats = dataclasses.replace(sample, in_process=False, phases=phases)
    assert ("groups=2" in stats.bottleneck) == is_named
    assert "groups" not in dataclasses.replace(stats, in_process=True).bottleneck


@pytest.mark.parametrize("phase", ["caller", "dispatch", "waiting"])
@pytest.mark.parametrize(("parent_cpu", "is_short"), [(0.1, True), (0.9, False)])
def test_a_wait_for_a_cpu_counts_in_any_phase_unless_the_parent_had_it(sample, phase, parent_cpu, is_short):
    replace = dataclasses.replace
    stats = replace(
        sample,
        in_process=False,
        parent_cpu_seconds=parent_cpu * sample.seconds,
        phases={
            name: replace(own, share=0.6 if name == phase else 0.1) for name, own in sample.phases.items()
        },
        workers=[replace(worker, waiting_for_cpu=0.7) for worker in sample.workers],
    )
    assert ("short of CPU" in stats.bottleneck) == is_short


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's scheduler statistics")
def test_workers_that_share_a_core_are_short_of_cpu_and_no_env_is_blamed():
    def work(env, result):
        until = time.process_time() + 0.005
        while time.process_time() < until:
            pass

    with AsyncEnvPool(lambda: Hooked(work), 4, num_envs=8) as pool:
        for pid in pool.worker_pids:
            os.sched_setaffinity(pid, [min(os.sched_getaffinity(0))])
        pool.rollout(5)
        stats = pool.stats()
    assert "the workers were short of CPU" in stats.bottleneck and "slow env" not in str(stats)
    assert 0 < stats.to_dict()["worker/0/waiting_for_cpu"] <= 1


def test_many_workers_make_a_short_table_by_node(sample):
    workers = tuple(
        dataclasses.replace(
            sample.workers[0], index=at, busy=at / 100, node=f"host\x1b{at % 2}", memory_bytes=10
        )
        for at in range(64)
    )
    stats = dataclasses.replace(sample, in_process=False, workers=workers, nodes=_by_node(workers))
    text = str(stats)
    assert len(text.splitlines()) <= 32
    assert all(part in text for part in ("worker 63 ", "worker 0 ", "58 more", "host\\x1b1"))
    assert stats.to_dict()["node/host\x1b1/memory_bytes"] == 320
    assert "machine" in text and "machine " not in str(sample)


@pytest.mark.parametrize("reward", [1.0, math.nan, math.inf])
def test_the_dict_is_flat_and_finite(reward):
    def pay(env, result):
        return result[0], reward, *result[2:]

    with AsyncEnvPool(lambda: Hooked(pay, episode_length=2), 0) as pool, np.errstate(all="raise"):
        for _ in range(2):
            pool.rollout(2)
            stats = pool.stats(reset=True)
    flat = stats.to_dict(per_env=True)
    assert json.loads(json.dumps(flat, allow_nan=False)) == flat
    assert {type(value) for value in flat.values()} == {int, float}
    assert flat.get("mean_return") == (2 if reward == 1 else None)
    assert (flat["steps"], flat["env/0/steps"], flat["time/waiting/count"]) == (2, 2, 2)
    assert "env/0/steps" not in stats.to_dict()
    assert "mean length 2" in str(stats)


def test_cpu_and_memory_are_each_workers_own():
    def work(env):
        env.ballast, until = np.ones(64 << 20, np.uint8), time.process_time() + 0.2
        while time.process_time() < until:
            pass

    with AsyncEnvPool(Hooked, 2) as pool:
        pool.stats(reset=True)
        pool.call("run", work, env_indices=1)
        stats = pool.stats(reset=True)
        idle, busy = stats.workers
        assert busy.cpu_seconds >= 0.18 > idle.cpu_seconds
        assert busy.memory_bytes - idle.memory_bytes > 60 << 20
        assert stats.memory_bytes < sum(psutil.Process(pid).memory_info().rss for pid in pool.worker_pids)
        assert pool.stats().workers[1].cpu_seconds < 0.18
    assert pool.stats().memory_bytes > 64 << 20


def test_restarts_are_counted_and_earlier_steps_kept(caplog):
    with AsyncEnvPool(CountingEnv, 2, max_restarts=1) as pool, caplog.at_level(logging.ERROR):
        pool.rollout(3)
        os.kill(pool.worker_pids[1], signal.SIGKILL)
        pool.rollout(3)
        stats = pool.stats(reset=True)
        assert [(worker.restarts, worker.steps) for worker in stats.workers] == [(0, 6), (1, 5)]
        assert (stats.restarts, pool.stats().restarts) == (1, 0)


def test_a_broken_and_then_closed_pool_still_has_stats():
    with AsyncEnvPool(CountingEnv, 1) as pool:
        pool.rollout(3)
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        with pytest.raises(WorkerDiedError):
            pool.rollout(1)
        assert pool.stats().steps == 3
    assert (pool.stats().steps, pool.stats().workers[0].memory_bytes) == (3, None)
    assert "The bottleneck is" in str(pool.stats())


@pytest.mark.parametrize("num_workers", [0, 1])
def test_stats_neither_wait_nor_fail_during_an_interrupt(num_workers, tmp_path):
    parent, seen = os.getpid(), []

    def hang(env, result):
        if env.count == 3:
            os.kill(parent, signal.SIGUSR1)
            while not (tmp_path / "go").exists():
                time.sleep(0.01)

    def interrupt(*_):
        seen.append(pool.stats().steps)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with AsyncEnvPool(lambda: Hooked(hang), num_workers) as pool:
            with pytest.raises(KeyboardInterrupt):
                pool.rollout(9)
            stats = pool.stats()
            (tmp_path / "go").touch()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (seen, stats.steps) == ([2], 2)
    assert stats.steps_per_second > 0


@pytest.mark.parametrize(("device", "awaited"), [("cpu", None), ("cuda:1", "cuda:1")])
def test_the_synchronised_clock_waits_before_it_reads(monkeypatch, device, awaited):
    waits = []
    monkeypatch.setattr(_timeline, "wait_for_device", lambda own: waits.append((own, time.perf_counter())))
    stamp = _timeline._synchronised_clock(device)()
    assert [(own, when <= stamp) for own, when in waits] == [(awaited, True)]


def test_stats_and_traces_do_not_import_torch(tmp_path):
    source = """
        import sys
        from envpool_svc import AsyncEnvPool
        with AsyncEnvPool("CartPole-v1", 0, sync_timing=True) as pool, pool.trace("trace.json"):
            pool._engine.timeline.record(*(pool._engine.timeline.now() for _ in range(4)))
            print(pool.stats().to_dict()["time/waiting/count"], "torch" in sys.modules)
    """
    assert run_script(tmp_path, source)[0] == "1 False\n"
