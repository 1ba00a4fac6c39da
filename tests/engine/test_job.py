"""What happens to a pool when something happens to its whole job."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from envpool_svc import AsyncEnvPool
from envpool_svc.engine import config
from tests.processes import eventually, is_gone, run_script, start_script
from tests.toy_envs import Hooked

pytestmark = pytest.mark.fresh_interpreters

both_methods = pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
IMPORTS = """
    import os, signal, subprocess, sys, time
    from envpool_svc import AsyncEnvPool
    from tests.engine.faulty import strike
    from tests.toy_envs import Hooked
"""


def job(script):
    return [psutil.Process(script.pid), *psutil.Process(script.pid).children(recursive=True)]


@both_methods
def test_a_signal_to_the_job_ends_the_pool_only_if_it_ends_the_caller(start_method, tmp_path):
    source = f"""{IMPORTS}
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    print("starting", flush=True)
    pool = AsyncEnvPool(Hooked, 2, start_method={start_method!r})
    pool.call("run", lambda env: time.sleep(0.2))
    print(pool.get_attr("index"), file=sys.stderr, flush=True)
    input()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    print(pool.get_attr("index"), flush=True)
    pool.call("run", lambda env: time.sleep(600))
    """
    with start_script(tmp_path, source, stdin=-1) as script:
        assert script.stdout.readline() == "starting\n"
        os.set_blocking(script.stderr.fileno(), False)
        # From the first moment on, so that processes are hit as they start.
        while not (said := script.stderr.buffer.read()):
            for process in job(script):
                process.terminate(), process.send_signal(signal.SIGUSR1)
            time.sleep(0.01)
        assert said.startswith(b"[0, 1]")
        print(file=script.stdin, flush=True)
        assert script.stdout.readline() == "[0, 1]\n"
        everyone = job(script)
        for process in everyone:
            process.terminate()
        assert len(everyone) == 5 and eventually(lambda: all(is_gone(process.pid) for process in everyone))


@both_methods
def test_what_an_env_starts_obeys_signals(start_method):
    def start_and_end(env):
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        fork.start(), fork.terminate(), fork.join(20)
        programs = {number: subprocess.Popen(["sleep", "600"]) for number in (signal.SIGINT, signal.SIGTERM)}
        return [fork.exitcode, *(p.send_signal(number) or p.wait(20) for number, p in programs.items())]

    with AsyncEnvPool(Hooked, 1, start_method=start_method) as pool:
        assert pool.call("run", start_and_end) == [[-15, -2, -15]]


@pytest.mark.parametrize("first", ["caller", "fork server"])
def test_a_stuck_worker_ends_where_there_is_no_subreaper(first, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from envpool_svc.process import system\nsystem._prctl = lambda option, value: None"
    )
    source = f"""{IMPORTS}
    os.environ["PYTHONPATH"] = os.getcwd()
    def stick(env):
        from envpool_svc.process import system
        assert system._prctl.__module__ == "sitecustomize"
        subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
        strike("GIL hang")
    AsyncEnvPool(Hooked, 1).call("run", stick)
    """
    with start_script(tmp_path, source) as script:
        assert script.stdout.readline() == "about to fail by GIL hang\n"
        caller, keeper, server, worker, program = job(script)
        if first == "fork server":
            caller.suspend(), server.kill()
            assert eventually(lambda: is_gone(keeper.pid))
        caller.kill()
        assert eventually(lambda: all(is_gone(process.pid) for process in (keeper, server, worker, program)))


@pytest.mark.parametrize(("closed", "output"), [((0, 1), "once"), ((1, 2), "inherit"), ((0, 1, 2), "once")])
def test_a_job_may_start_with_closed_standard_descriptors(closed, output, tmp_path):
    source = f"""{IMPORTS}
    with AsyncEnvPool(lambda: print("built") or Hooked(), 2, worker_output={output!r}) as pool:
        os.write(1, bytes(range(256))), os.write(2, bytes(range(256)))
        open("result", "w").write(str(pool.get_attr("count")))
    """
    with start_script(tmp_path, source, preexec_fn=lambda: [os.close(fd) for fd in closed]) as script:
        assert script.wait(60) == 0
    assert (tmp_path / "result").read_text() == "[0, 0]"


def test_the_interpreters_options_hold(tmp_path):
    source = """if True:
        import sys, envpool_svc, gymnasium
        def make():
            print(sys.flags.optimize, sys.flags.utf8_mode, sys.flags.no_user_site, sys.dont_write_bytecode)
            return gymnasium.make("CartPole-v1")
        envpool_svc.AsyncEnvPool(make, 1).close()
    """
    command = [sys.executable, "-B", "-s", "-Xutf8", "-c", source]
    assert subprocess.check_output(command, cwd=tmp_path, timeout=60) == b"0 1 1 True\n"


@both_methods
def test_a_worker_ends_as_a_program_does(start_method, tmp_path):
    (tmp_path / "recorder.py").write_text(
        "import atexit, os, pathlib, tempfile, threading, time, warnings\n"
        "from tests.toy_envs import CountingEnv\n"
        "def note(name): pathlib.Path(name + '.done').touch()\n"
        "kept, scratch = [], tempfile.TemporaryDirectory(dir='.')\n"
        "atexit.register(lambda: note(f'handler{kept[0]}') or warnings.warn('at exit'))\n"
        "class Env(CountingEnv):\n"
        "    def close(self):\n"
        "        kept.append(self.index)\n"
        "        if self.index:\n"
        "            kept.append(open('buffered', 'w')), kept[1].write('whole')\n"
        "            late = lambda: os.path.exists(scratch.name) and note('thread')\n"
        "            threading.Timer(0.5, late).start()\n"
    )
    source = f"""
    import atexit, os, recorder, envpool_svc
    atexit._clear()
    class Scratch:
        def __del__(self, caller=os.getpid(), getpid=os.getpid, touch=open):
            if getpid() != caller:
                touch("a copy was destroyed.done", "w")
    captured = Scratch() if {start_method!r} == "forkserver" else 1
    make = lambda env_index: captured and recorder.Env(env_index=env_index)
    envpool_svc.AsyncEnvPool(make, 2, start_method={start_method!r}).close()
    """
    _, err = run_script(tmp_path, source)
    assert sorted(path.stem for path in tmp_path.glob("*.done")) == ["handler0", "handler1", "thread"]
    assert (tmp_path / "buffered").read_text() == "whole"
    assert err.count("UserWarning") == 1 and "UserWarning: at exit" in err


@pytest.mark.parametrize(
    ("opening", "reading"),
    [
        ("source = open(__file__, 'rb', 0); source.read(2)", "source.read(4)"),
        ("import socket; source, other = socket.socketpair(); other.send(b'textmore')", "source.recv(4)"),
        ("import tempfile; f = tempfile.TemporaryFile()", "(f.write(b'text'), f.seek(0), f.read())[2]"),
    ],
)
def test_workers_do_not_share_what_an_import_opened(opening, reading, tmp_path, monkeypatch):
    (tmp_path / "opener.py").write_text(
        f"# text\nfrom tests.toy_envs import CountingEnv\n{opening}\n"
        f"class Env(CountingEnv):\n    def read(self): return {reading}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with AsyncEnvPool(Imported("opener", "Env"), 2) as pool:
        assert pool.call("read") == [b"text", b"text"]


def test_a_job_that_is_stopped_for_longer_than_its_timeouts_goes_on(tmp_path):
    source = f"""{IMPORTS}
    def work(*_):
        print("working")
        for _ in range(4):
            time.sleep(0.1)
    def make():
        env = Hooked()
        env.close = lambda: work() or print("closed")
        return work() or env
    with AsyncEnvPool(make, 1, start_timeout=4, step_timeout=1.2, close_timeout=1.2) as pool:
        pool.call("run", work)
    """
    with start_script(tmp_path, source) as script:
        for seconds in (4, 1.2, 1.2):
            assert script.stdout.readline() == "working\n"
            everyone = job(script)
            [process.suspend() for process in everyone], time.sleep(seconds)
            [process.resume() for process in everyone]
        assert (script.stdout.read(), script.stderr.read(), script.wait()) == ("closed\n", "", 0)


def test_the_clock_for_timeouts_runs_while_the_caller_is_busy_elsewhere():
    def counts_a_gap():
        before, _ = clock.now(), time.sleep(0.8)
        return clock.now() - before > 0.4

    with AsyncEnvPool(Hooked, 1) as pool:
        clock = pool._engine._transport._clock
        assert eventually(counts_a_gap)


@pytest.mark.parametrize("close_timeout", [0.3, 30, None])
def test_close_timeout_bounds_an_envs_close_and_the_workers_exit(close_timeout, tmp_path, caplog):
    def encode(place):
        time.sleep(600 if close_timeout == 0.3 else 0.5)
        (tmp_path / place).touch()

    class Env(Hooked):
        def close(self):
            if "close" in places:
                encode("close")
            if "exit" in places:
                threading.Thread(target=encode, args=["exit"]).start()

    # A worker that is stuck in `close` never gets to its exit, so that takes a pool of its own.
    for places in [["close"], ["exit"]] if close_timeout == 0.3 else [["close", "exit"]]:
        caplog.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(config, "STILL_SECONDS", 0.1)
            AsyncEnvPool(Env, 1, close_timeout=close_timeout).close()
        for place in places:
            assert (tmp_path / place).exists() == (close_timeout != 0.3) == (not caplog.text)
            if close_timeout == 0.3:
                assert all(word in caplog.text for word in ("close_timeout=0.3", place, "in encode"))


@pytest.mark.parametrize(("workers", "seconds"), [(1, 0), (1, "5"), (0, 5)])
def test_a_close_timeout_that_cannot_hold_is_refused(workers, seconds):
    with pytest.raises(ValueError, match="close_timeout"):
        AsyncEnvPool(Hooked, workers, close_timeout=seconds)


class Imported:
    """A factory that is a module's class, without importing that module here."""

    def __init__(self, *name):
        self.name = ":".join(name)

    def __call__(self):
        raise AssertionError("only its unpickled form is called")

    def __reduce__(self):
        return __import__("pkgutil").resolve_name, (self.name,)
