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
    assert "No problems in 50 steps" in run("check", "CartPole-v1", "--batched", "--steps", 50).out
    assert "next/reward" in run("check", "tests.batched.envs:Scripted", "--batched", status=1, reward=1).out
    assert "batched=True" in run("tune", "CartPole-v1", "--batched", "--seconds", 0.3, "--max-workers", 0).out
