import importlib
import os
import signal
import sys
import time
import warnings
from functools import partial

import pytest

from envpool_svc import AsyncEnvPool
from tests.processes import eventually, run_script
from tests.toy_envs import CountingEnv, Hooked

pytestmark = pytest.mark.fresh_interpreters

NOISY = """\
import warnings
from tests.toy_envs import CountingEnv
warnings.warn("on import")
class Noisy(CountingEnv):
    def __init__(self):
        super().__init__()
        warnings.warn("in the constructor", DeprecationWarning)
    def step(self, action):
        warnings.warn(f"step {self.count} is odd", RuntimeWarning)
        return super().step(action)
"""


@pytest.fixture
def noisy(tmp_path, monkeypatch):
    (tmp_path / "noisy.py").write_text(NOISY)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda: importlib.import_module("noisy").Noisy()


def warner(make_warning):
    return partial(Hooked, lambda env, _: warnings.warn(make_warning(env), stacklevel=1))


@pytest.mark.parametrize(("num_workers", "start_method"), [(64, "forkserver"), (2, "spawn")])
def test_each_warning_appears_once_at_its_own_line_across_pools(noisy, num_workers, start_method, tmp_path):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        for workers in (2, num_workers):
            with AsyncEnvPool(noisy, workers, start_method=start_method) as pool:
                pool.rollout(3)
    file = str(tmp_path / "noisy.py")
    assert [(str(w.message), w.category, w.filename, w.lineno) for w in shown] == [
        ("on import", UserWarning, file, 3),
        ("in the constructor", DeprecationWarning, file, 7),
        ("step 0 is odd", RuntimeWarning, file, 9),
    ]
    everyone = list(range(num_workers))
    assert [(record.count, record.workers) for record in pool.warnings] == [
        (num_workers, everyone),
        (num_workers, everyone),
        (3 * num_workers, everyone),
    ]


def test_a_warning_in_the_fork_server_counts_for_every_worker(noisy):
    from tests.engine.faulty import FaultyImport

    preloaded = FaultyImport("noisy")
    with (
        pytest.warns(UserWarning, match="on import"),
        AsyncEnvPool(lambda: preloaded and CountingEnv(), 3) as pool,
    ):
        assert [(record.count, record.workers) for record in pool.warnings] == [(3, [0, 1, 2])]


def test_the_callers_filters_apply_and_an_ignored_warning_meets_a_later_one(noisy):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", module="noisy")
        with AsyncEnvPool(noisy, 2) as pool:
            pool.rollout(1)
            assert not shown
            warnings.simplefilter("error", RuntimeWarning)
            with pytest.raises(RuntimeWarning, match="is odd"):
                pool.step_and_maybe_reset([1, 2])
            assert pool.recv(2)[0]["next", "observation"].tolist() == [[2, 0, 1], [2, 0, 2]]
            assert len(pool.rollout(2)) == 2


def test_an_error_filter_stops_the_constructor(noisy):
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="on import"):
        warnings.simplefilter("error", UserWarning)
        AsyncEnvPool(noisy, 2)


def test_one_workers_warning_of_its_own_class_is_shown_under_its_name():
    def on_step(env, result):
        class SimulatorWarning(RuntimeWarning):
            def __init__(self, code, detail):
                super().__init__(f"{code}: {detail}")

        if env.index == 2:
            warnings.warn(SimulatorWarning(7, "contact"), stacklevel=1)

    with (
        AsyncEnvPool(partial(Hooked, on_step), 3) as pool,
        pytest.warns(RuntimeWarning, match="7: contact") as shown,
    ):
        pool.rollout(1)
    assert shown[0].category.__name__ == "SimulatorWarning"
    assert pool.warnings[0].workers == [2]


def test_ever_changing_texts_are_bounded():
    with AsyncEnvPool(warner(lambda env: "x" * env.count), 1) as pool, pytest.warns(UserWarning) as shown:
        pool.rollout(500)
    assert len(shown) == len(pool.warnings) == 33
    assert sum(record.count for record in pool.warnings) == 500


def test_a_warning_appears_once_through_nested_pools():
    def make():
        with AsyncEnvPool(lambda: warnings.warn("from deep down", stacklevel=1) or CountingEnv(), 2):
            return CountingEnv()

    with pytest.warns(UserWarning) as shown, AsyncEnvPool(make, 2):
        assert [str(warning.message) for warning in shown] == ["from deep down"]


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_equal_lines_are_merged_only_while_the_envs_are_built(start_method, capfd):
    def speak(index, count):
        import ctypes

        ctypes.CDLL(None).puts(b"from C")
        print("[bold]error[/bold] é", file=sys.stderr)
        print(f"env {index} step {count}")

    def on_step(env, result):
        speak(env.index, env.count)
        os.write(1, b"no newline \xff")

    def make(env_index):
        speak(env_index, -1), speak(env_index, 0)
        return Hooked(on_step, env_index=env_index)

    with AsyncEnvPool(make, 3, start_method=start_method) as pool:
        pool.rollout(1)
    out, err = capfd.readouterr()
    distinct = [f"env {env} step {step}" for env in range(3) for step in (-1, 0, 1)]
    assert sorted(out.splitlines()) == distinct + ["from C"] * (2 + 3) + [r"no newline \xff"] * 3
    assert err.splitlines() == ["[bold]error[/bold] é"] * (2 + 3)


def test_inherit_leaves_output_alone(capfd):
    with AsyncEnvPool(lambda: print("banner") or CountingEnv(), 3, worker_output="inherit"):
        pass
    assert capfd.readouterr().out == "banner\n" * 3


def test_a_chatty_worker_goes_on_while_the_caller_is_away(tmp_path, capfd):
    def on_step(env, result):
        print("\n".join(f"line {number:>100}" for number in range(20_000)))
        (tmp_path / "said").touch()

    with AsyncEnvPool(partial(Hooked, on_step), 1) as pool:
        pool.send(pool.rand_action(pool.reset()))
        assert eventually((tmp_path / "said").exists)
    assert len(capfd.readouterr().out.splitlines()) == 20_000


def test_the_ale_banner_appears_once(tmp_path):
    source = "from envpool_svc import AsyncEnvPool; AsyncEnvPool('ale_py:ALE/Pong-v5', 2).close()"
    assert "".join(run_script(tmp_path, source)).count("Arcade Learning Environment") == 1


def test_a_warning_between_steps_loses_no_step():
    def make():
        signal.signal(signal.SIGUSR1, lambda *_: warnings.warn("while idle", stacklevel=1))
        return CountingEnv(sleep=0.05)

    with AsyncEnvPool(make, 1, step_timeout=5) as pool, pytest.warns(UserWarning, match="while idle"):
        pool.rollout(1)
        os.kill(pool.worker_pids[0], signal.SIGUSR1)
        time.sleep(0.1)
        assert pool.rollout(1)["step_count"].item() == 1
