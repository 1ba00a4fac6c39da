import os
import re
import runpy
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest
from packaging.version import Version

from tests.agents.peers import openenv_python, trl_python
from tests.processes import ROOT
from tests.templates import torch_imported


@pytest.mark.skipif(sys.version_info >= (3, 12) and not find_spec("gem"), reason="gem-llm needs Python 3.11")
@torch_imported()
def test_the_guessing_game_prints_eight_returns_per_task(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["guessing_game.py", "--tasks=3", "--num-workers=1"])
    runpy.run_path(str(ROOT / "scripts" / "guessing_game.py"), run_name="__main__")
    groups = dict(re.findall(r"task +(\d+): returns (.*)", capsys.readouterr().out))
    returns = [list(map(float, groups[task].split())) for task in "012"]
    # A guess that the game could not read, or one that ignored a hint, would score below zero.
    assert list(map(len, returns)) == [8, 8, 8] and min(map(min, returns)) > 0 and max(map(max, returns)) == 1


@torch_imported()
def test_the_benchmark_runs():
    small = ["--envs=4", "--seconds=0.2", "--tasks=2", "--rounds=1"]
    command = [sys.executable, ROOT / "scripts" / "benchmark_waiting.py", *small]
    lines = subprocess.run(
        command, capture_output=True, text=True, timeout=90, check=True
    ).stdout.splitlines()
    assert [re.match(r"\w+", line)[0] for line in lines] == [
        "memory",
        "idle",
        *["leases"] * 2,
        *["episodes"] * 2,
    ]


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=170, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(600)  # The first run installs OpenEnv.
def test_the_benchmark_of_the_service_runs():
    small = ["--workloads=computing", "--envs=2", "--seconds=0.2", "--rounds=1"]
    out = output_of(sys.executable, ROOT / "scripts" / "benchmark_serve.py", openenv_python(), *small)
    assert re.fullmatch(r"computing: ours [1-9][\d,]* steps/s, OpenEnv's [1-9][\d,]*, ratio [\d.]+\n", out)


def test_a_short_soak_of_the_service_crosses_no_answers_and_leaks_nothing():
    out = output_of(sys.executable, ROOT / "scripts" / "soak_serve.py", "--sessions=300")
    assert " 3 kill" in out and "drop in a step" in out and "lost to a kill" in out


@pytest.mark.timeout(600)  # The first run installs TRL.
@pytest.mark.skipif(
    sys.version_info < (3, 11) or Version(version("torch")) < Version("2.6"), reason="too old for TRL"
)
def test_trl_trains_for_two_steps_on_leased_envs(tmp_path):
    command = trl_python(), "-I", ROOT / "tests/agents/tiny_trl.py", ROOT / "scripts" / "trl_grpo.py"
    out = output_of(*command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert int(re.search(r"2 training steps, 8 episodes and (\d+) env steps", out)[1]) >= 8
    assert out.count("'tools/failure_frequency': '0'") == 2
    # The rewards come from the envs, and only their differences give a gradient.
    assert max(map(float, re.findall(r"'grad_norm': '([^']+)'", out))) > 0


@pytest.mark.skipif(not find_spec("metaworld"), reason="Meta-World pins its own version of MuJoCo")
def test_the_chunked_expert_solves_a_robot_task():
    words = ["reach-v3", "--episodes=2", "--num-envs=1", "--num-workers=0"]
    printed = subprocess.check_output(
        [sys.executable, ROOT / "scripts" / "robot_tasks.py", *words], text=True
    )
    assert re.search(r"reach-v3 +success 100%", printed)
