"""Envs get to finish their work when a pool closes or its caller dies, and nothing waits for ever."""

import multiprocessing
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from envpool_svc import AsyncEnvPool, PoolStateError, WorkerTimeoutError
from envpool_svc.engine import config
from tests.processes import eventually, is_gone, start_script
from tests.toy_envs import Hooked

pytestmark = pytest.mark.fresh_interpreters


def closing_by(close):
    def make():
        env = Hooked()
        env.close = close
        return env

    return make


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr(config, "STILL_SECONDS", 0.8)
    monkeypatch.setattr(config, "_LONGEST_CLOSE_SECONDS", 3.0)


@pytest.mark.usefixtures("short_limits")
def test_a_close_that_computes_or_writes_gets_longer_than_one_that_stands_still(tmp_path, caplog):
    def write(count):
        for _ in range(count):
            (tmp_path / "frames").write_text("frame"), time.sleep(0.05)

    program = "import time\nend = time.monotonic() + 1.5\nwhile time.monotonic() < end: pass"
    ways = {
        "computes": lambda: compute(1.5),
        "writes": lambda: write(30),
        "waits for a program that computes": lambda: subprocess.run([sys.executable, "-Sc", program]),
        "polls": lambda: [time.sleep(0.02) for _ in range(125)],
        "never stops writing": lambda: write(10**6),
    }

    def close(name):
        AsyncEnvPool(closing_by(lambda: (ways[name](), (tmp_path / name).touch())), 1).close()

    with ThreadPoolExecutor(len(ways)) as threads:
        list(threads.map(close, ways))
    assert [(tmp_path / name).exists() for name in ways] == [True, True, True, False, False]
    assert len(caplog.records) == 2
    assert "0.8 s of neither computing nor writing" in caplog.text and "close_timeout=3" in caplog.text


def test_programs_that_may_still_be_writing_finish_and_others_are_ended(tmp_path, caplog):
    def make():
        env = Hooked()
        with open(tmp_path / "video", "w") as video:
            # This encoder finishes only after its input has ended, which is when the worker exits.
            env.encoder = subprocess.Popen("cat; sleep 0.7; echo whole", shell=True, stdin=-1, stdout=video)
        env.simulator = subprocess.Popen(["sleep", "600"])
        time.sleep(0.05)
        env.close = lambda: (
            subprocess.Popen(["sh", "-c", "sleep 1.7; touch uploaded"], cwd=tmp_path),
            multiprocessing.get_context("fork").Process(target=save).start(),
        )
        return env

    def save():
        time.sleep(1.2), (tmp_path / "saved").touch()

    with AsyncEnvPool(make, 1) as pool:
        (simulator,) = pool.map(lambda env: env.simulator.pid)
    assert (tmp_path / "video").read_text() == "whole\n"
    assert (tmp_path / "uploaded").exists() and (tmp_path / "saved").exists()
    assert is_gone(simulator) and not caplog.records


def test_the_envs_of_a_caller_that_dies_are_closed(tmp_path):
    source = """
        import os, pathlib, subprocess, time
        from concurrent.futures import ThreadPoolExecutor
        from envpool_svc import AsyncEnvPool
        from tests.toy_envs import CountingEnv

        class Tidy(CountingEnv):
            def close(self):
                print("closing", flush=True)
                if self.name == "slow":
                    time.sleep(2.5)
                if self.name == "uploading":
                    subprocess.Popen(["sh", "-c", f"sleep 1; touch uploading{self.index}.closed"])
                else:
                    pathlib.Path(f"{self.name}{self.index}.closed").touch()

        def start(name):
            envs = 1 if name == "slow" else 2
            options = {"spawn": {"start_method": "spawn"}, "concurrent": {"concurrent": True}}.get(name, {})
            pool = AsyncEnvPool(Tidy, 1, num_envs=envs, **options)
            pool.set_attr("name", name), pool.reset()
            return pool

        names = "idle spawn slow uploading concurrent stepping stuck streaming".split()
        pools = dict(zip(names, ThreadPoolExecutor(2).map(start, names)))
        stream = pools["streaming"].stream(4000)
        next(stream), pools["streaming"].set_attr("sleep", 0.01), next(stream)
        if not os.fork():  # As a DataLoader's worker does, this fork outlives the caller.
            os.read(0, 1), os._exit(0)
        for name, seconds in {"stuck": 600, "concurrent": 0.3, "stepping": 0.3}.items():
            pools[name].set_attr("sleep", seconds), pools[name].send([0, 0])
        print("ready", flush=True)
        time.sleep(600)
    """
    with start_script(tmp_path, source, stdin=-1) as script:
        assert script.stdout.readline() == "ready\n", script.stderr.read()
        tree = [p for p in psutil.Process(script.pid).children(True) if "envpool_workers" in str(p.cmdline())]
        script.terminate()
        assert script.wait() == -signal.SIGTERM and len(tree) == 8 * 3
        assert eventually(lambda: all(is_gone(process.pid) for process in tree), 20)
    both = ["idle", "spawn", "uploading", "concurrent", "stepping", "streaming"]
    expected = {"slow0", *(f"{name}{env}" for name in both for env in (0, 1))}
    assert {path.stem for path in tmp_path.glob("*.closed")} == expected


def test_close_waits_for_the_workers_when_another_threads_call_ends_them(tmp_path):
    begun, closed = tmp_path / "begun", tmp_path / "closed"
    pool = AsyncEnvPool(closing_by(lambda: (time.sleep(1.3), closed.touch())), 1)
    (worker,) = pool.worker_pids
    with ThreadPoolExecutor(2) as threads:
        call = threads.submit(pool.call, "run", lambda env: (begun.touch(), time.sleep(1)))
        assert eventually(begun.exists)
        second = threads.submit(lambda: pool.close() or is_gone(worker))
        pool.close()
        assert closed.exists() and is_gone(worker) and second.result()
        assert type(call.exception()) is PoolStateError


def test_a_step_that_times_out_leaves_no_program_running(tmp_path):
    def on_step(env, result):
        command = "setsid sleep 600 & echo $! $$ > pids; wait"
        subprocess.run(["sh", "-c", command], cwd=tmp_path, start_new_session=True)

    with AsyncEnvPool(lambda: Hooked(on_step), 1, step_timeout=0.5) as pool:
        with pytest.raises(WorkerTimeoutError):
            pool.rollout(1)
        pids = list(map(int, (tmp_path / "pids").read_text().split()))
        assert len(pids) == 2 and eventually(lambda: all(map(is_gone, pids)))
