import logging
import os
import signal
import time
from functools import partial

import psutil
import pytest
from gymnasium import spaces

from envpool_svc import (
    AsyncEnvPool,
    EnvError,
    PoolStateError,
    PoolTimeoutError,
    SpecError,
    WorkerDiedError,
    WorkerTimeoutError,
)
from envpool_svc.process import watchdog
from tests.engine.faulty import Faulty, FaultyImport, strike
from tests.processes import eventually, is_gone, run_script
from tests.toy_envs import CountingEnv, Echo, Hooked

FAULTS = {
    "exception": (EnvError, ["ValueError: bad [bold]value[/bold]", "in strike"]),
    "unpicklable": (EnvError, ["Unpicklable: holds a lock", "in strike"]),
    "sys.exit": (EnvError, ["SystemExit: 3", "in strike"]),
    "os._exit": (WorkerDiedError, ["exited with code 3"]),
    "SIGKILL": (WorkerDiedError, ["SIGKILL", "out-of-memory killer"]),
    "segfault": (WorkerDiedError, ["SIGSEGV", "in strike"]),
    "hang": (WorkerTimeoutError, ["timed out", "in strike"]),
    "GIL hang": (WorkerTimeoutError, ["timed out", "in strike"]),
}
PLACES = {
    "import": "while importing",
    "factory": "in the factory",
    "reset": "in reset",
    "step": "in step",
    "first-ready step": "in step",
    "call": "call",
}

METHODS = ["forkserver", "spawn"]


def with_start_methods(places):
    """Return each fault at each place. The start methods differ only in importing, and else take turns."""
    return [
        (fault, place, method)
        for row, fault in enumerate(FAULTS)
        for column, place in enumerate(places)
        for method in (METHODS if place == "import" else [METHODS[(row + column) % 2]])
    ]


def drive(pool, place):
    td = pool.reset()
    if place == "call":
        pool.call("visit", "call")
    for _ in range(2):
        if place == "first-ready step":
            pool.send(pool.rand_action(td))
            _, td = pool.recv(pool.num_envs)
        else:
            _, td = pool.step_and_maybe_reset(pool.rand_action(td))


def hold_the_clock(monkeypatch, until):
    """Count no time against the timeouts before `until()`, since a start takes long on a busy machine."""
    now, held, is_running = watchdog.JobClock.now, 0.0, False

    def since_release(clock):
        nonlocal held, is_running
        if not is_running:
            held, is_running = now(clock), until()
            return 0.0
        return now(clock) - held

    monkeypatch.setattr(watchdog.JobClock, "now", since_release)


@pytest.mark.parametrize(("fault", "place", "start_method"), with_start_methods(PLACES))
def test_every_fault_is_named(fault, place, start_method, tmp_path, monkeypatch):
    kind, words = FAULTS[fault]
    (arrived := tmp_path / "arrived").mkdir()
    make = partial(Faulty, fault, place.split()[-1], roll=arrived)
    if place == "import":
        calls = f"sign({str(arrived)!r}), strike({fault!r})"
        (tmp_path / "doomed.py").write_text(f"from tests.engine.faulty import sign, strike\n{calls}")
        monkeypatch.syspath_prepend(tmp_path)
        make = FaultyImport("doomed")
    hangs, starts = kind is WorkerTimeoutError, place in ("import", "factory")
    timeouts = ({"start_timeout": 1.5} if starts else {"step_timeout": 0.5}) if hangs else {}
    if hangs and starts:
        # Only the fork server imports, or else each worker does.
        processes = 1 if (place, start_method) == ("import", "forkserver") else 2
        hold_the_clock(monkeypatch, lambda: len(os.listdir(arrived)) == processes)

    with pytest.raises(kind) as caught, AsyncEnvPool(make, 2, start_method=start_method, **timeouts) as pool:
        drive(pool, place)

    error = caught.value
    assert type(error) is kind
    # Both workers import the module, and the error does not wait long for the slower one.
    assert error.env_indices in ([[0], [1], [0, 1]] if place == "import" else [[1]])
    for word in [*words, PLACES[place], f"about to fail by {fault}"]:
        assert word in str(error)
    if place != "import":
        assert "env 1" in str(error) and "worker 1, pid " in str(error)
    assert isinstance(error.__cause__, ValueError) == (fault == "exception")


@pytest.mark.parametrize(("fault", "place", "start_method"), with_start_methods(["close"]))
def test_close_returns_and_logs_every_fault(fault, place, start_method, caplog):
    pool = AsyncEnvPool(partial(Faulty, fault, place), 2, start_method=start_method, close_timeout=1)
    pids = pool.worker_pids
    pool.close()
    (record,) = caplog.records
    for word in [*FAULTS[fault][1], "env 1", "in close"]:
        assert word in record.getMessage()
    assert all(map(is_gone, pids))


def test_a_clean_close_closes_every_env_and_logs_nothing(tmp_path, caplog):
    class Tidy(CountingEnv):
        def close(self):
            (tmp_path / str(self.index)).touch()

    with AsyncEnvPool(partial(Tidy, sleep=0.1), 2, num_envs=3) as pool:
        pool.send(pool.rand_action(pool.reset()))
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]
    assert not caplog.records


@pytest.mark.parametrize("num_workers", [0, 1, 3])
@pytest.mark.parametrize("kind", [EnvError, SpecError])
def test_healthy_results_outlive_an_envs_error_and_a_reset_resumes(kind, num_workers):
    def on_step(env, result):
        if env.index == 1 and len(env.resets) == 1:
            return strike("exception") if kind is EnvError else (None, *result[1:])

    with AsyncEnvPool(partial(Hooked, on_step), num_workers, num_envs=3) as pool:
        td = pool.rand_action(pool.reset())
        td["observation"] += 0.5
        with pytest.raises(kind, match=r"reset\(env_indices=error.env_indices\)") as caught:
            pool.step_and_maybe_reset(td)
        transition, _ = pool.recv(2)
        transition = transition[transition["env_index"].argsort()]
        assert transition["observation"][:, 1].tolist() == [0.5, 2.5]
        assert transition["next", "observation"][:, :2].tolist() == [[1, 0], [1, 2]]
        with pytest.raises(PoolStateError, match="env 1: failed earlier"):
            pool.step([0, 0, 0])
        pool.reset(env_indices=caught.value.env_indices)
        assert pool.step([0, 0, 0])["next", "observation"][:, 0].tolist() == [2, 1, 2]


def test_an_error_does_not_wait_for_a_stuck_env(monkeypatch):
    monkeypatch.setattr(watchdog, "_CLOSE_BUSY_SECONDS", 0.1)
    with (
        AsyncEnvPool(partial(Hooked, lambda env, _: strike("exception" if env.index else "hang")), 2) as pool,
        pytest.raises(EnvError),
    ):
        pool.rollout(1)


def test_an_error_that_a_reset_discards_is_logged(caplog):
    with AsyncEnvPool(lambda: Hooked(lambda env, _: strike("exception")), 1) as pool:
        pool.send(pool.rand_action(pool.reset()))
        assert pool.get_attr("count") == [1]
        pool.reset()
    assert "ValueError: bad" in caplog.text


@pytest.mark.parametrize(("fault", "word"), [("exception", "Traceback"), ("os._exit", "exited with code 3")])
def test_64_workers_that_fail_alike_are_reported_once(fault, word):
    with AsyncEnvPool(lambda: Hooked(lambda env, _: strike(fault)), 64) as pool:
        with pytest.raises(FAULTS[fault][0]) as caught:
            pool.rollout(1)
    assert str(caught.value).count(word) == 1
    assert len(caught.value.env_indices) > (63 if fault == "exception" else 1)


@pytest.mark.parametrize("victim", ["worker", "server", "keeper"])
def test_after_an_idle_death_every_call_raises_the_same_cause(victim):
    with AsyncEnvPool(CountingEnv, 2, num_envs=4) as pool:
        td = pool.rand_action(pool.reset())
        worker = psutil.Process(pool.worker_pids[1])
        {"worker": worker, "server": worker.parent(), "keeper": worker.parent().parent()}[victim].kill()
        assert eventually(lambda: is_gone(worker.pid))
        texts = set()
        for call in (lambda: pool.step_and_maybe_reset(td), pool.observe, pool.reset, pool.recv, pool.infos):
            with pytest.raises(WorkerDiedError, match="SIGKILL") as caught:
                call()
            texts.add(str(caught.value))
    assert len(texts) == 1
    assert caught.value.env_indices == ([2, 3] if victim == "worker" else [0, 1, 2, 3])
    assert ("fork server" in str(caught.value)) == (victim != "worker")


def test_a_stopped_worker_times_out():
    with AsyncEnvPool(CountingEnv, 2, step_timeout=0.3) as pool:
        pool.reset()
        os.kill(pool.worker_pids[0], signal.SIGSTOP)
        with pytest.raises(WorkerTimeoutError, match="stopped"):
            pool.step([0, 0])


def test_step_timeout_is_for_one_env_and_counts_no_idle_time():
    with AsyncEnvPool(partial(CountingEnv, sleep=0.1), 1, num_envs=10, step_timeout=0.6) as pool:
        pool.send(pool.rand_action(pool.reset()))
        pool.recv(10)
        time.sleep(0.8)
        assert pool.rollout(1)["step_count"].unique().tolist() == [1]


def test_a_hang_is_found_while_other_envs_keep_going():
    with AsyncEnvPool(partial(Faulty, "hang", "step"), 2, step_timeout=0.3) as pool:
        td = pool.reset()
        with pytest.raises(WorkerTimeoutError):
            while True:
                pool.send(pool.rand_action(td))
                _, td = pool.recv()


def test_a_very_long_wait_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(watchdog, "_LEAST_LATE_SECONDS", 0.3)
    with AsyncEnvPool(lambda env_index: CountingEnv(sleep=1.2 * (env_index == 3)), 2, num_envs=4) as pool:
        with caplog.at_level(logging.WARNING):
            pool.rollout(2)
    (record,) = caplog.records
    assert "Still waiting for env 3 (worker 1, in step)" in record.getMessage()


def test_control_characters_in_an_error_stay_text():
    def on_reset(env, result):
        raise ValueError("\x1b]0;title\x07\x1b[31mred")

    with AsyncEnvPool(lambda: Hooked(None, on_reset), 1) as pool, pytest.raises(EnvError) as caught:
        pool.reset()
    assert r"\x1b]0;title\x07red" in str(caught.value) and "\x1b" not in str(caught.value)


def test_a_worker_that_only_waits_for_the_caller_does_not_time_out():
    class Wordy(Echo):
        def step(self, action):
            time.sleep(0.2)
            return super().step(action * 10_000_000)

    with AsyncEnvPool(lambda: Wordy(spaces.Text(3)), 1, step_timeout=0.6) as pool:
        pool.reset()
        pool.send(["x"])
        with pytest.raises(PoolTimeoutError):
            pool.recv(timeout=0.12)
        time.sleep(0.9)
        assert len(pool.recv()[1]["observation"][0]) == 10_000_000


def test_a_death_is_an_error_for_a_caller_that_does_not_ignore_sigpipe(tmp_path):
    source = """
        import os, signal, time
        from envpool_svc import AsyncEnvPool
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        pool = AsyncEnvPool("CartPole-v1", 1)
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        time.sleep(0.2)
        pool.infos()
    """
    assert "WorkerDiedError" in run_script(tmp_path, source, status=1)[1]
