"""ExternalEnv, against Python 3.8 with the old Gym and against this Python with Gymnasium."""

import ast
import collections
import gc
import inspect
import json
import pathlib
import signal
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings, strategies
from hypothesis.extra.numpy import array_shapes, arrays, scalar_dtypes

from envpool_svc import (
    AsyncEnvPool,
    EnvError,
    EnvPoolError,
    ExternalEnv,
    LimitError,
    ReplayBuffer,
    check_env_specs,
)
from envpool_svc.envs import _external_child
from envpool_svc.specs import from_gymnasium
from tests.cli.conftest import command  # noqa: F401
from tests.envs.interpreters import old_python
from tests.processes import eventually, is_gone

pytestmark = pytest.mark.keeps_descriptors

TASKS = pathlib.Path(__file__).with_name("external_tasks.py")
ARM = f"{TASKS}:arm"


@pytest.fixture(scope="module")
def old():
    return old_python()


@pytest.fixture(scope="module", params=["old", "current"])
def python(request):
    return request.getfixturevalue("old") if request.param == "old" else sys.executable


@pytest.fixture(scope="module")
def arm(python):
    with ExternalEnv(python, ARM, {"colour": "red"}) as env:
        yield env


def call(env, name, *args):
    return env.get_wrapper_attr(name)(*args)


@pytest.mark.parametrize("name", ["CartPole-v1", "arm"])
def test_a_pools_data_equals_that_of_the_env_run_alone(python, name):
    env = ARM if name == "arm" else name
    with AsyncEnvPool(lambda: ExternalEnv(python, env), int(name == "arm"), validate="full") as pool:
        pool.reset(seed=4)
        batch = pool.rollout(40)[0]
    actions = batch["action"].tolist()
    code = f"import json, external_tasks as t; print(json.dumps(t.run_alone({name!r}, 4, {actions})))"
    printed = subprocess.run([python, "-Bc", code], cwd=TASKS.parent, capture_output=True, check=True).stdout
    after = batch["next"]
    vectors = after["observation", "angle"] if name == "arm" else after["observation"]
    columns = [vectors, *(after[key][:, 0] for key in ("reward", "terminated", "truncated"))]
    assert [[each[t].tolist() for each in columns] for t in range(40)] == json.loads(printed.splitlines()[-1])
    assert after["truncated" if name == "arm" else "terminated"].any()


def test_spaces_infos_rendering_and_attributes(arm):
    assert list(arm.observation_space) == ["pixels", "angle"] and arm.action_space == spaces.Discrete(2)
    integers, *choices, words = call(arm, "sample_spaces")
    assert integers == spaces.Box(-np.inf, 3, (2,), np.int32) and not integers.bounded_below.any()
    assert choices == [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(4)]
    assert from_gymnasium(words).is_in("anything")
    assert (arm.metadata["render_modes"], arm.metadata["render_fps"]) == (["rgb_array"], 20)
    arm.reset()
    arm.set_wrapper_attr("gain", 3.0)
    observation, reward, _, _, info = arm.step(1)
    assert (reward, type(reward), info, type(info["level"])) == (3, np.float64, {"level": "hard"}, str)
    assert observation["pixels"].flags.writeable and (arm.render() == 1).all()
    assert [arm.step(0)[2:] for _ in range(2)][-1] == (False, True, {"level": "hard"})
    assert arm.get_wrapper_attr("settings") == {"colour": "red"}
    assert arm.has_wrapper_attr("gain") and not arm.set_wrapper_attr("other", 1, force=False)
    with pytest.raises(AttributeError, match="other"):
        arm.get_wrapper_attr("other")
    assert check_env_specs(arm, steps=8).problems == []


PLAIN = strategies.none() | strategies.integers() | strategies.text() | strategies.binary()
VALUES = strategies.recursive(
    PLAIN | arrays(scalar_dtypes(), array_shapes(min_dims=0, min_side=0)),
    lambda inner: (
        strategies.lists(inner, max_size=3)
        | strategies.tuples(inner, inner)
        | strategies.dictionaries(strategies.text(), inner, max_size=3)
    ),
    max_leaves=5,
)


@settings(max_examples=30)
@given(VALUES)
def test_values_come_back_as_they_were(arm, value):
    assert repr(call(arm, "echo", value)) == repr(value)


def test_values_that_are_neither_plain_nor_numbers(arm):
    ragged = np.empty(2, object)
    ragged[:] = [[1], np.arange(2)]
    kept = [ragged, np.array(["é", "ab"]), np.zeros(2, [("x", "f4", 2)]), np.float16(2), np.True_, 1j]
    kept += [pathlib.Path("a/b"), np.arange(6).reshape(2, 3).T, {1}, {(1, np.int8(2)): ()}]
    assert repr(call(arm, "echo", kept)) == repr(kept)
    padded = np.array([(1, 2.5)], np.dtype([("a", "u1"), ("b", "f8")], align=True))
    assert call(arm, "echo", padded).tolist() == [(1, 2.5)]
    for refused in (np.ma.array([1, 2], mask=[0, 1]), np.ones(1, [("a", object)])):
        with pytest.raises(TypeError, match=r"\['depth'\] is an array with a mask, or with fields"):
            call(arm, "echo", {"depth": refused})
    assert call(arm, "echo", collections.OrderedDict(a=np.str_("b"))) == {"a": "b"}
    assert call(arm, "echo", arm.observation_space) == arm.observation_space


def test_a_discrete_space_keeps_its_dtype():
    kept = [spaces.MultiDiscrete([2, 3], dtype=np.int8), spaces.MultiDiscrete([2]), spaces.Discrete(2)]
    if "dtype" in inspect.signature(spaces.Discrete).parameters:
        kept.append(spaces.Discrete(3, dtype=np.int32))
    with ExternalEnv(sys.executable, ARM) as env:
        assert [(each, each.dtype) for each in call(env, "echo", kept)] == [(s, s.dtype) for s in kept]


def test_a_refused_value_or_an_exception_is_named_and_the_env_goes_on(arm):
    arm.reset()
    with pytest.raises(KeyError, match="SimulatorError: the gripper jammed") as raised:
        arm.step(2)
    assert 'raise SimulatorError("the gripper jammed")' in "".join(traceback.format_exception(raised.value))
    with pytest.raises(EnvError, match=r"(?s)\[4\]\['sim'\] is a external_tasks.Arm.*Its last output"):
        arm.step(5)
    with pytest.raises(TypeError, match=r"\['lock'\] is a _thread.lock, which cannot pass"):
        call(arm, "echo", {"lock": threading.Lock()})
    with pytest.raises(LimitError, match=r"huge\(\) has .* at most 1,073,741,824"):
        call(arm, "huge")
    with pytest.raises(LimitError, match="at most 1,073,741,824"):
        call(arm, "echo", np.broadcast_to(0.0, (2**27 + 1,)))
    assert arm.step(0)[0]["pixels"].max() == 2


def test_after_ctrl_c_the_next_call_gets_its_own_answer(arm):
    threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        call(arm, "nap", 0.5)
    assert call(arm, "echo", 7) == 7


def test_a_space_of_the_other_sides_own_class_holds_objects(old):
    with AsyncEnvPool(lambda: ExternalEnv(old, f"{TASKS}:Parrot"), 0, num_envs=2, validate="full") as pool:
        pool.reset()
        assert pool.step(["hi", "ho"])["next", "observation"] == ["hi", "ho"]


def test_an_env_without_any_gym(old):
    with ExternalEnv(old, f"{TASKS}:Bare") as env:
        assert env.observation_space is env.action_space is None
        first, second = (env.reset(seed=1, options={"task": "lift"}) for _ in range(2))
        assert first == second == ({"task": "lift", "noise": np.random.RandomState(1).rand()}, {})
        assert env.step("up") == ({"said": "up"}, 1, True, False, {})


@pytest.mark.parametrize(
    "front",
    [
        "env A=1",
        """sh -c 'printf "a banner"; cat | "$@" | cat' sh""",
        # Like ssh, this joins the words and has a shell split them again.
        """sh -c 'exec sh -c "$*"' sh""",
    ],
)
def test_a_command_in_front_of_the_interpreter(old, front):
    with ExternalEnv(f"{front} {old}", ARM) as env:
        assert env.reset(seed=0)[0]["angle"][0] == np.float32(np.random.RandomState(0).uniform())
        pid = call(env, "pid")
    assert is_gone(pid)


def test_what_fails_at_the_start_is_named_with_the_childs_output(old):
    for python, env, words in [
        ("/no/such/python", ARM, "'/no/such/python' cannot be run: No such file"),
        ([old, "-S"], ARM, "needs NumPy.*No module named 'numpy'"),
        (
            ["sh", "-c", "echo no such image; exit 125"],
            ARM,
            "exited with code 125 as it started.*no such image",
        ),
        (["sh", "-c", '"$@" </dev/null', "sh", old], ARM, "must pass standard input on"),
        (old, "no_tasks:make", "No module named 'no_tasks'"),
        (old, "Nothing-v0", "No env 'Nothing-v0' is registered in gym"),
        (old, f"{TASKS}:broken", "No module named 'missing_simulator'.*loading the scene"),
        (old, f"{TASKS}:exiting", "exited with code 7 in build.*no licence"),
    ]:
        with pytest.raises(EnvError, match=f"(?s){words}"):
            ExternalEnv(python, env)


def test_a_death_or_a_hang_is_named_and_restarts(old, caplog):
    with AsyncEnvPool(lambda: ExternalEnv(old, ARM), 0) as pool:
        pool.reset()
        with pytest.raises(EnvError, match="(?s)killed by SIGSEGV in step.*the last words.*in advance"):
            pool.map(lambda env: env.step(3))

    def make():
        env = ExternalEnv(old, ARM)
        env.action_space = spaces.Discrete(5)
        return env

    with AsyncEnvPool(make, 1, step_timeout=1, max_restarts=2) as pool:
        pool.reset()
        for action, cause in [(3, "SIGSEGV"), (4, "step_timeout")]:
            pids = pool.call("processes")[0]
            step, _ = pool.step_and_maybe_reset([action])
            assert cause in caplog.text
            assert step["next", "restarted"].item() and eventually(lambda: all(map(is_gone, pids)))  # noqa: B023
        assert pool.step([1])["next", "reward"].item() == 1


def test_the_child_ends_with_its_env(old, tmp_path):
    closed, dropped = (ExternalEnv(old, ARM, {"log": tmp_path / "log"}) for _ in range(2))
    pids = [call(env, "pid") for env in (closed, dropped)]
    closed.close()
    closed.close()
    del dropped
    gc.collect()
    assert all(map(is_gone, pids)) and (tmp_path / "log").read_text() == "closed\n" * 2
    with pytest.raises(EnvError, match="has been closed"):
        closed.reset()


def test_saving_needs_the_real_envs_own_methods(python):
    def make(saves):
        return AsyncEnvPool(lambda: ExternalEnv(python, ARM, {"saves": saves}), 0)

    with make(True) as pool:
        pool.reset(seed=0)
        pool.rollout(2)
        state, expected = pool.state_dict(), pool.rollout(5)
    with make(True) as pool:
        pool.load_state_dict(state)
        assert (pool.rollout(5) == expected).all()
    with make(False) as pool, pytest.raises(EnvPoolError, match="another Python.*state_dict"):
        pool.reset()
        pool.state_dict()


def test_the_childs_program_has_the_syntax_of_python_37_and_imports_nothing_of_ours():
    tree = ast.parse(pathlib.Path(_external_child.__file__).read_text(), feature_version=(3, 7))
    modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names]
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"numpy"}


def test_every_command_takes_python(old, request):
    run, env = request.getfixturevalue("command"), (ARM, "--python", old)
    here = ("--num-workers", 0, "--num-envs", 2)
    assert run(*env, *here, "--steps", 8, "--out", "run", "--video", "run.gif", "--json").json["steps"] == 8
    assert ReplayBuffer.load("run").sample(64)["observation", "angle"][:, 1].unique().tolist() == [0, 1]
    assert "observation/pixels" in run("schema", *env, *here).out
    report = run("check", *env, "--steps", 9, saves=True).out
    assert "No problems in 9 steps" in report and "Checkpoints: exact" in report
    assert "--batched" in run(*env, *here, "--batched", status=2).err
    assert "No module named 'no_tasks'" in run("check", "no_tasks:make", "--python", old, status=1).out
