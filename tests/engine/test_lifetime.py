import contextlib
import dis
import gc
import itertools
import linecache
import os
import signal
import sys
import threading
from functools import partial

import psutil
import pytest

from envpool_svc import AsyncEnvPool, PoolStateError, WorkerDiedError
from tests.processes import eventually, is_gone, pool_descriptors, run_script, start_script
from tests.toy_envs import CountingEnv, Hooked

pytestmark = pytest.mark.fresh_interpreters

FAMILY = """
    import multiprocessing, os, signal, subprocess, sys, time
    from envpool_svc import AsyncEnvPool
    from tests.engine.faulty import FaultyImport, strike
    from tests.toy_envs import CountingEnv, Hooked

    def make(daemon=True):
        env = Hooked()
        env.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=daemon)
        env.child.start()
        env.stray = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"], start_new_session=True)
        env.inner = AsyncEnvPool(CountingEnv, 1)
        return env
"""


@pytest.mark.parametrize("ending", ["pool.close()", "strike('SIGKILL')", "raise RuntimeError"])
def test_everything_that_envs_start_goes_with_the_pool(ending, tmp_path):
    source = f"""{FAMILY}
    pool = AsyncEnvPool(make, 2)
    print(pool.call("run", lambda env: env.inner.get_attr("count")))
    input()
    {ending}
    input()
    """
    with start_script(tmp_path, source, stdin=-1) as script:
        assert script.stdout.readline() == "[[0], [0]]\n"
        tree = psutil.Process(script.pid).children(recursive=True)
        assert len(tree) >= 14
        print(file=script.stdin, flush=True)
        assert eventually(lambda: all(is_gone(process.pid) for process in tree))
        script.kill()


def test_a_child_that_an_env_leaves_running_is_named_and_does_not_hold_up_close(tmp_path):
    source = f"""{FAMILY}
    with AsyncEnvPool(lambda: make(daemon=False), 1, close_timeout=100) as pool:
        print(*pool.map(lambda env: env.child.pid))
    """
    child, printed = run_script(tmp_path, source)
    assert is_gone(int(child))
    assert "The process 'ForkProcess-1' was still running" in printed
    assert "timed out" not in printed


@pytest.mark.parametrize("place", ["step", "import"])
def test_stuck_workers_go_when_the_parent_is_killed_though_its_fork_lives(place, tmp_path):
    (tmp_path / "doomed.py").write_text("from tests.engine.faulty import strike\nstrike('GIL hang')")
    source = f"""{FAMILY}
    pool = AsyncEnvPool(FaultyImport("doomed") if {place!r} == "import" else Hooked, 2)
    if not os.fork():
        os.read(0, 1)
        os._exit(0)
    pool.call("run", lambda env: strike("GIL hang"))
    """
    with start_script(tmp_path, source, stdin=-1) as script:
        assert script.stdout.readline() == "about to fail by GIL hang\n"
        tree = [p for p in psutil.Process(script.pid).children(True) if "envpool_workers" in str(p.cmdline())]
        script.kill()
        assert len(tree) == (4 if place == "step" else 2)
        assert eventually(lambda: all(is_gone(process.pid) for process in tree))


def test_ctrl_c_at_the_terminal_gives_one_traceback(tmp_path):
    source = f"""{FAMILY}
    with AsyncEnvPool(Hooked, 4) as pool:
        pool.call("run", lambda env: print("busy") or time.sleep(1))
    """
    with start_script(tmp_path, source, start_new_session=True) as script:
        assert script.stdout.readline() == "busy\n"
        os.killpg(script.pid, signal.SIGINT)
        _, err = script.communicate(timeout=30)
    assert err.count("Traceback") == 1 and err.endswith("KeyboardInterrupt\n")


def ctrl_c():
    raise KeyboardInterrupt


def interrupt_at(line, call, handler=ctrl_c):
    """Run `call`, with a KeyboardInterrupt before its `line`-th line of the library. Say if it got there."""
    lines = itertools.count()

    def trace(frame, event, argument):
        # Python runs no signal handler while it leaves a `with` block or collects an object.
        if not frame.f_globals["__name__"].startswith("envpool_") or frame.f_code.co_name == "_give_back":
            return None
        leaves_with = frame.f_lineno in entered.get(frame, ()) and "with " in source_line(frame)
        entered.setdefault(frame, set()).add(frame.f_lineno)
        # Nor as it leaves an `except` block, whose exception would then be the current one for ever.
        leaves_except = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "POP_EXCEPT"
        if event == "line" and not (leaves_with or leaves_except) and next(lines) == line:
            handler()
        return trace

    entered = {}
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        entered.clear()
    return False


def source_line(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def kill_and_step(pool):
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    pool.step_and_maybe_reset([0, 0, 0])


CALLS = {
    "step": (1, lambda pool: pool.step_and_maybe_reset(pool.rand_action(pool.observe()))),
    "first-ready": (1, lambda pool: (pool.send(pool.rand_action(pool.observe([2, 0]))), pool.recv(2))),
    "reset": (1, lambda pool: pool.reset(seed=1)),
    "long messages": (7, lambda pool: (pool.set_attr("x", bytes(80_000)), pool.get_attr("x"))),
    "restart": (11, kill_and_step),
}


@pytest.mark.parametrize("name", CALLS)
def test_reset_recovers_from_ctrl_c_at_any_line(name):
    stride, call = CALLS[name]
    with AsyncEnvPool(CountingEnv, 2, num_envs=3, max_restarts=10**6 * (name == "restart")) as pool:
        pool.reset()
        for line in itertools.count(0, stride):
            was_interrupted = interrupt_at(line, partial(call, pool))
            assert pool.reset()["observation"].tolist() == [[0, env, -1] for env in range(3)]
            assert pool.step([0, 1, 2])["next", "observation"].tolist() == [[1, env, env] for env in range(3)]
            if not was_interrupted:
                break
    assert line > 100


@pytest.mark.parametrize("method", ["reset", "close"])
def test_a_handler_at_any_line_of_a_step_causes_no_hang_and_no_other_error(method, monkeypatch):
    # Each line gets a pool of its own, which would spend a third of its time on reading these.
    monkeypatch.setattr("gymnasium.registry", {})

    def handler():
        ran.append(True)
        with contextlib.suppress(PoolStateError):
            getattr(pool, method)()

    for line in itertools.count():
        ran = []
        with AsyncEnvPool(CountingEnv, 0, num_envs=2) as pool:
            td = pool.rand_action(pool.reset())
            with contextlib.suppress(PoolStateError):
                interrupt_at(line, partial(pool.step_and_maybe_reset, td), handler)
            if not ran:
                break
            if method == "close":
                with pytest.raises(PoolStateError, match="closed"):
                    pool.reset()
                assert pool._engine._is_closed
            else:
                assert pool.reset()["step_count"].tolist() == [[0], [0]]
    assert line > 100


def test_signals_that_the_caller_blocks_are_not_blocked_in_the_workers():
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, signal.SIGTERM})
    try:
        pool = AsyncEnvPool(CountingEnv, 1)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    with pool, pytest.raises(WorkerDiedError, match="SIGKILL"):
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        pool.reset()


def test_after_ctrl_c_in_a_wait_only_a_reset_lets_envs_step():
    with AsyncEnvPool(partial(CountingEnv, sleep=0.5), 1) as pool:
        pool.reset()
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            pool.step([0])
        assert pool.get_attr("count") == [1]
        with pytest.raises(PoolStateError, match="interrupted. Call reset"):
            pool.step([0])


def test_close_does_not_wait_for_large_replies_to_be_read(caplog):
    from gymnasium import spaces

    from tests.toy_envs import Echo

    with AsyncEnvPool(lambda: Echo(spaces.Text(3)), 2) as pool:
        pool.reset()
        pool.send(["x" * 3_000_000] * 2)
    assert not caplog.records


def test_a_pool_outlives_its_thread_and_the_callers_forks(tmp_path):
    out, _ = run_script(
        tmp_path,
        f"""{FAMILY}
    from concurrent.futures import ThreadPoolExecutor
    from envpool_svc import PoolStateError
    from tests.toy_envs import Hooked
    with ThreadPoolExecutor(1) as thread:
        pool = thread.submit(AsyncEnvPool, Hooked, 2).result()
    # The fork is made while another thread is inside a call.
    inside = ThreadPoolExecutor(1).submit(pool.call, "run", lambda env: time.sleep(1))
    time.sleep(0.3)
    if not os.fork():
        try:
            pool.get_attr("count")
        except PoolStateError as error:
            print(error)
        pool.close()
        sys.exit()
    os.wait()
    inside.result()
    print(pool.get_attr("index"))
    """,
    )
    assert out.splitlines() == [
        "This pool belongs to the process that made it, not to a fork of it.",
        "[0, 1]",
    ]


def test_a_pool_that_is_dropped_closes():
    pool = AsyncEnvPool(CountingEnv, 2)
    pool.rollout(1)
    pids = pool.worker_pids
    del pool
    assert all(map(is_gone, pids))


def test_closed_pools_leave_no_descriptor_thread_or_mapping():
    def held():
        maps = [entry for entry in psutil.Process().memory_maps(grouped=False) if "envpool-svc" in entry.path]
        return pool_descriptors(), threading.active_count(), len(maps), psutil.Process().children()

    gc.collect()
    before, kept = held(), []
    for _ in range(5):
        with AsyncEnvPool(Hooked, 2) as pool:
            kept += [pool, pool.step_and_maybe_reset(pool.rand_action(pool.reset()))]
    assert held() == before


@pytest.mark.parametrize("method", ["infos", "close"])
def test_a_signal_handler_cannot_corrupt_the_call_that_it_interrupts(method):
    refusals = []

    def handler(*_):
        try:
            getattr(pool, method)()
        except PoolStateError as error:
            refusals.append(str(error))

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with AsyncEnvPool(partial(CountingEnv, sleep=0.5), 1) as pool:
            pool.reset()
            pids = pool.worker_pids
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            if method == "close":
                with pytest.raises(PoolStateError, match="closed"):
                    pool.step([2])
                assert is_gone(pids[0]) and not refusals
            else:
                assert pool.step([2])["next", "observation"].tolist() == [[1, 0, 2]]
                assert "signal handler" in refusals[0]
    finally:
        signal.signal(signal.SIGUSR1, previous)
