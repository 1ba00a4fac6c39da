"""Short runs of the example scripts."""

import os
import re
import runpy
import sys

import pytest
import torch

from envpool_svc import timeit
from tests.processes import ROOT

SMALL = ("--num-envs", 4, "--num-workers", 2, "--sync-timing", "--device", "cpu")


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, (*words, *SMALL))])
        timeit.erase()
        with torch.random.fork_rng():
            runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")
        steps, result = re.findall(r"Evaluation after ([\d,]+) steps: (\S+)", capsys.readouterr().out)[-1]
        return int(steps.replace(",", "")), float(result)

    threads = torch.get_num_threads()
    monkeypatch.chdir(tmp_path)
    yield run
    torch.set_num_threads(threads)
    timeit.erase()


def test_ppo_learns_cartpole_and_stops_at_its_target(run_example, tmp_path):
    # Random actions score about 22.
    steps, result = run_example(
        "ppo.py", "--target", 60, "--steps", 20_000, "--episodes", 4, "--log", "a.csv"
    )
    assert result >= 60 and steps < 20_000
    assert (tmp_path / "a.csv").read_text().splitlines()[-1].startswith(f"{steps},")
    assert set(timeit.todict()) == {"rollout", "advantages", "learn", "evaluate"}


def test_ppo_takes_continuous_actions_and_saves_its_normalisation(run_example):
    steps, _ = run_example(
        "ppo.py", "InvertedPendulum-v5", "--steps", 1024, "--episodes", 4, "--save", "a.pt"
    )
    state = torch.load("a.pt")
    assert steps == 1024 and state["observation_norm.count"] == 512 + 1024
    assert state["log_std"].isfinite().all() and state["log_std"].item() != -0.5


def test_dqn_learns_cartpole(run_example):
    options = ("--target", 60, "--steps", 20_000, "--evaluate-every", 2000, "--episodes", 4, "--min-get", 2)
    steps, result = run_example("dqn.py", *options)
    assert result >= 60 and steps < 20_000
    assert set(timeit.todict()) == {"act", "recv", "store", "sample", "learn", "evaluate"}


def test_ppo_resumes_with_the_weights_of_an_unbroken_run(run_example, monkeypatch):
    words = ("ppo.py", "--steps", 512, "--rollout-steps", 32, "--episodes", 2)
    run_example(*words, "--save", "unbroken.pt")
    saves = []

    def die_in_the_third_save(descriptor):
        saves.append(descriptor)
        if len(saves) == 3:
            os.ftruncate(descriptor, 100)
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", die_in_the_third_save)
    with pytest.raises(KeyboardInterrupt):
        run_example(*words, "--checkpoint", "run")
    run_example(*words, "--checkpoint", "run", "--save", "resumed.pt")
    assert len(saves) == 4
    torch.testing.assert_close(torch.load("resumed.pt"), torch.load("unbroken.pt"), rtol=0, atol=0)


def test_ppo_learns_cartpole_in_two_groups(run_example):
    steps, result = run_example("ppo.py", "--groups", 2, "--target", 60, "--steps", 20_000, "--episodes", 4)
    assert result >= 60 and steps < 20_000
