import pytest

from tests.cli.conftest import HERE


def rows(result):
    return [(p["key"], p["phase"], p["step"]) for p in result.json["problems"]]


def check_faulty(command, fault, **env_kwargs):
    limit = ("--step-timeout", 1) if "hang" in fault else ()
    return command("check", ":Faulty", "--json", "--steps", 10, *limit, fault=fault, status=1, **env_kwargs)


def test_schema_sees_an_info_key_of_the_last_step(command):
    assert "seen but not declared: score" in command("schema", ":Counting", *HERE).out
    data = command("schema", ":Counting", "--info-keys", "score", "--num-envs", 3, "--json", *HERE).json
    assert (data["num_envs"], data["undeclared_info_keys"]) == (3, [])
    assert data["keys"]["next/info/score"]["dtype"] == "float64"


def test_an_env_that_cannot_step_still_shows_its_schema(command):
    out = command("schema", ":Faulty", *HERE).out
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
        ("hang", "close", "a hang"),
    ],
)
def test_a_fault_is_a_finding_with_its_phase(command, fault, phase, found):
    result = check_faulty(command, fault, phase=phase)
    assert rows(result) == [(phase, phase, None)]
    assert found in result.json["problems"][0]["found"] and result.json["ok"] is False


@pytest.mark.parametrize("fault", ["segfault", "hang holding the GIL"])
def test_findings_before_a_fatal_fault_are_kept(command, fault):
    result = check_faulty(command, fault, nan=True)
    assert rows(result) == [("reward", "step", 1), ("step", "step", 3)]
    assert "in reach" in result.err + "".join(result.json["hints"])


def test_a_crash_on_import(command, tmp_path):
    (tmp_path / "crashes.py").write_text("import os\nos.abort()")
    assert rows(command("check", "crashes.py:make", "--json", status=1)) == [("import", "import", None)]


def test_missing_spaces_are_noted(command):
    out = " ".join(command("check", ":WithoutSpaces").out.split())
    assert "no `action_space`" in out and "auto_specs_" in out and "No step was checked" in out


def test_gymnasiums_own_checker_hides_nothing_for_an_id_with_no_version(command, tmp_path):
    (tmp_path / "odd.py").write_text(
        "import gymnasium\n"
        "class Env(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Dict(a=gymnasium.spaces.Discrete(2))\n"
        "    def reset(self, seed=None, options=None): return {'a': 0}, {}\n"
        "    def step(self, action): return {'a': 0}, float('nan'), True, False, None\n"
        "gymnasium.register('Odd-v0', Env)\n"
    )
    assert ("reward", "step", 1) in rows(command("check", "odd:Odd", "--steps", 3, "--json", status=1))


def test_the_policy_takes_one_observation(command, tmp_path):
    (tmp_path / "still.py").write_text("def push_left(observation):\n    return int(observation[0] > 100)")
    data = command("check", "CartPole-v1", "--policy", "still.py:push_left", "--steps", 100, "--json").json
    assert data["ok"] and data["episodes"] >= 9


def test_a_failed_policy_is_not_the_envs_fault(command):
    err = command("check", ":Counting", "--policy", ":failing", status=1).err
    assert err.startswith("envpool-run: The policy failed") and "_inspector.py" not in err


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("Walk", "exact"),
        ("drifting_by_the_clock", "exact"),
        ("Locked", "refused: Locked.lock"),
        ("Forgetful", "inexact: a new env differs on step 1"),
    ],
)
def test_the_verdict_on_checkpoints(command, name, verdict):
    assert (
        f"\nCheckpoints: {verdict}" in command("check", f"tests.checkpoints.envs:{name}", "--steps", 50).out
    )
