import re
import runpy
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.processes import ROOT


@pytest.mark.skipif(sys.version_info >= (3, 12) and not find_spec("gem"), reason="gem-llm needs Python 3.11")
def test_the_guessing_game_prints_eight_returns_per_task(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["guessing_game.py", "--tasks=3", "--num-workers=1"])
    runpy.run_path(str(ROOT / "scripts" / "guessing_game.py"), run_name="__main__")
    groups = dict(re.findall(r"task +(\d+): returns (.*)", capsys.readouterr().out))
    returns = [list(map(float, groups[task].split())) for task in "012"]
    # A guess that the game could not read, or one that ignored a hint, would score below zero.
    assert list(map(len, returns)) == [8, 8, 8] and min(map(min, returns)) > 0 and max(map(max, returns)) == 1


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
