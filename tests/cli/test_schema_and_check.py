import pytest


def rows(result):
    return [(p["key"], p["phase"], p["step"]) for p in result.json["problems"]]


def test_schema_sees_an_info_key_of_the_last_step(command):
    assert "seen but not declared: score" in command("schema", ":Counting", "--num-workers", 0).out
    data = command("schema", ":Counting", "--info-keys", "score", "--num-envs", 3, "--json").json
    assert (data["num_envs"], data["undeclared_info_keys"]) == (3, [])
    assert data["keys"]["next/info/score"]["dtype"] == "float64"


def test_an_env_that_cannot_step_still_shows_its_schema(command):
    out = command("schema", ":Faulty").out
    assert "next/reward" in out and "A short run failed" in out and "ZeroDivisionError" in out


def test_a_sound_env_passes(command):
    assert (
        "No problems in 20 steps and 4 finished episodes" in command("check", ":Counting", "--steps", 20).out
    )


@pytest.mark.parametrize(
    ("fault", "phase", "found"),
    [
        ("raise", "factory", "ZeroDivisionError"),
        ("raise", "close", "ZeroDivisionError"),
        ("segfault", "factory", "SIGSEGV"),
        ("segfault", "close", "SIGSEGV"),
        ("exit", "reset", "code 7"),
        ("hang", "reset", "a hang"),
        ("hang holding the GIL", "close", "a hang"),
    ],
)
def test_a_fault_is_a_finding_with_its_phase(command, fault, phase, found):
    result = command("check", ":Faulty", "--json", "--step-timeout", 1, fault=fault, phase=phase, status=1)
    assert rows(result) == [(phase, phase, None)]
    assert found in result.json["problems"][0]["found"] and result.json["ok"] is False


@pytest.mark.parametrize("fault", ["segfault", "hang holding the GIL"])
def test_findings_before_a_fatal_fault_are_kept(command, fault):
    result = command("check", ":Faulty", "--json", "--step-timeout", 1, fault=fault, nan=True, status=1)
    assert rows(result) == [("reward", "step", 1), ("step", "step", 3)]
    assert "in reach" in result.err + "".join(result.json["hints"])


def test_a_crash_on_import(command, tmp_path):
    (tmp_path / "crashes.py").write_text("import os\nos.abort()")
    assert rows(command("check", "crashes.py:make", "--json", status=1)) == [("import", "import", None)]


def test_an_env_that_the_pool_would_refuse(command):
    out = command("check", ":WithoutSpaces", status=1).out
    assert "1 problem" in out and "auto_specs_" in out


def test_the_policy_takes_one_observation(command, tmp_path):
    (tmp_path / "still.py").write_text("def push_left(observation):\n    return int(observation[0] > 100)")
    data = command("check", "CartPole-v1", "--policy", "still.py:push_left", "--steps", 100, "--json").json
    assert data["ok"] and data["episodes"] >= 9


def test_a_failed_policy_is_not_the_envs_fault(command):
    err = command("check", ":Counting", "--policy", ":failing", status=1).err
    assert err.startswith("envpool-run: The policy failed") and "_inspector.py" not in err
