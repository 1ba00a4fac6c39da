import pytest

from envpool_svc import ReplayBuffer
from tests.cli.conftest import command  # noqa: F401

SIZE = ("--batched", "--num-workers", 0, "--num-envs", 8)


@pytest.fixture
def run(request):
    return request.getfixturevalue("command")


@pytest.mark.parametrize("way", [(), ("--min-get", 1), ("--in-workers",)])
def test_a_run_saves_no_skipped_row(run, way):
    steps = run("CartPole-v1", *SIZE, *way, "--steps", 795, "--out", "run", "--json").json["steps"]
    saved = ReplayBuffer.load("run")
    assert 700 < len(saved) == steps < 795
    assert (saved.sample(2000)["next", "reward"] == 1).all()


def test_schema_check_and_tune(run):
    assert "next/skipped" in run("schema", "CartPole-v1", *SIZE).out
    report = run("check", "CartPole-v1", "--batched", "--steps", 50).out
    assert "No problems in 50 steps" in report
    assert "Checkpoints: exact" in report
    assert "--batched" in run("check", "tests.batched.envs:counters", status=1).out
    assert "batched=True" in run("tune", "CartPole-v1", "--batched", "--seconds", 0.3, "--max-workers", 0).out


@pytest.mark.parametrize(
    ("mode", "autoreset"),
    [("NextStep", "next/done"), ("SameStep", "info/final_obs"), ("Disabled", "observation")],
)
def test_check_lists_every_mismatch_of_a_batch(run, mode, autoreset):
    wrong = {"observation": [[10, 0]] * 5, "reward": 1, "terminated": [1, 0, 0, 0, 0], "truncated": False}
    words = ("tests.batched.envs:Scripted", "--batched", "--steps", 5, "--json")
    problems = run("check", *words, status=1, mode=mode, **wrong).json["problems"]
    assert [problem["key"] for problem in problems] == ["observation", "reward", "truncated", autoreset]
