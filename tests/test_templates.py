"""A pool or program that starts from a template is like one that starts in a fresh interpreter."""

import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import psutil
import pytest

from envpool_svc import AsyncEnvPool
from tests.templates import TEMPLATES, torch_imported
from tests.toy_envs import Hooked


def is_from_template(pool):
    return "templates.py" in " ".join(psutil.Process(pool.worker_pids[0]).cmdline())


def test_a_worker_finds_the_same_process_state_either_way(monkeypatch, tmp_path):
    def describe(env):
        keeper = psutil.Process().parent().parent()
        descriptors = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        return {
            "family": (keeper.ppid(), os.getsid(0), os.getpgid(keeper.pid) == keeper.pid),
            "descriptors": sorted(os.path.basename(path).partition("[")[0] for path in descriptors),
            "surroundings": (dict(os.environ), os.getcwd(), sys.path, sys.argv, tuple(sys.flags)),
            "signals": (signal.pthread_sigmask(signal.SIG_BLOCK, ()), signal.getsignal(signal.SIGPIPE)),
            # A template has imported Gymnasium before the worker drops the filters that it starts with.
            "filters": [entry for entry in warnings.filters if "gymnasium" not in str(entry[3])],
            "modules": set(sys.modules),
        }

    found = {}
    for is_enabled in (True, False):
        monkeypatch.setattr(TEMPLATES, "is_enabled", is_enabled)
        monkeypatch.setenv("SET_BY_A_TEST", "1")
        monkeypatch.chdir(tmp_path)
        with AsyncEnvPool(Hooked, 1) as pool:
            assert is_from_template(pool) == is_enabled
            (found[is_enabled],) = pool.call("run", describe)
    assert found[True] == found[False]


@pytest.mark.fresh_interpreters
def test_the_marker_turns_templates_off():
    with AsyncEnvPool(Hooked, 1) as pool:
        assert not is_from_template(pool)


PROGRAM = """
import os, sys
print("torch" in sys.modules, __name__, globals().get("__file__"), sys.argv, sys.path, input())
print(os.getcwd(), os.getppid(), os.getsid(0) == os.getpid(), sorted(os.environ.items()))
sys.exit(3)
"""


@pytest.mark.parametrize(
    "words", [["program.py"], ["-m", "program"], ["-c", PROGRAM]], ids=["file", "m", "c"]
)
def test_a_program_finds_the_same_process_state_either_way(words, tmp_path):
    def run():
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": "/added"}, "start_new_session": True}
        command = [sys.executable, *words, "an argument"]
        done = subprocess.run(command, input="a line", capture_output=True, text=True, **options)
        assert (done.returncode, done.stderr) == (3, "")
        return done.stdout

    (tmp_path / "program.py").write_text(PROGRAM)
    assert torch_imported()(run)() == run().replace("False", "True", 1)
