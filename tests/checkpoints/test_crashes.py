"""`record_crashes`, and the replay of what it keeps."""

import base64
import functools
import os
import pickle
import random
import re
import signal
import subprocess
import sys
import zlib

import gymnasium as gym
import numpy as np
import pytest

from envpool_svc import (
    AsyncEnvPool,
    EnvError,
    EnvPoolError,
    PoolStateError,
    SpecError,
    TransformedEnv,
    WorkerDiedError,
    transforms,
)
from tests.checkpoints.envs import Cliff, Locked, Walk
from tests.processes import run_script
from tests.templates import torch_imported


def crash(make=Cliff, workers=0, prepare=lambda pool: pool.reset(seed=0), steps=300, **options):
    """Return the error of a pool that has been closed since."""
    with AsyncEnvPool(make, workers, **{"num_envs": 2, "record_crashes": True, **options}) as pool:
        prepare(pool)
        with pytest.raises(EnvPoolError) as caught:
            pool.rollout(steps)
    return caught.value


def run(program):
    return subprocess.run([sys.executable, program], capture_output=True, text=True, cwd="/", timeout=120)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("how", "kind", "workers"), [("raise", ZeroDivisionError, 2), ("reset", LookupError, 0)]
)
def test_the_original_exception_comes_with_live_frames(how, kind, workers):
    error = crash(workers=workers, env_kwargs={"how": how}, prepare=lambda pool: None)
    assert "error.reproduce(1)" in str(error)
    before = random.getstate()
    for each in (error, pickle.loads(pickle.dumps(error))):
        with pytest.raises(kind) as caught:
            each.reproduce()
        assert str(caught.value) == str(error.__cause__)
        assert repr(caught.traceback[-1].frame.f_locals["self"].place) in str(error)
    assert random.getstate() == before
    with pytest.raises(PoolStateError, match=r"no record for env 0, only for \[1\]"):
        error.reproduce(0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", ["set_attr", "clone", "load", "failed call"])
def test_what_was_done_to_the_env_between_steps_is_replayed(change):
    def prepare(pool):
        pool.reset(seed=0), pool.rollout(5)
        state = pool.state_dict()
        pool.rollout(5)
        if change == "set_attr":
            pool.set_attr("drift", 0.125)
        elif change == "clone":
            pool.clone(1, 0)
        elif change == "load":
            pool.load_state_dict(state)
        else:
            with pytest.raises(EnvError) as caught:
                pool.get_attr("nothing")
            with pytest.raises(PoolStateError, match="no record"):
                caught.value.reproduce()

    error = crash(prepare=prepare, env_kwargs={"length": 1000})
    with pytest.raises(ZeroDivisionError, match=re.escape(str(error.__cause__))):
        error.reproduce()


class FailsLate(gym.Wrapper):
    def __init__(self, name, steps):
        super().__init__(gym.make(name, max_episode_steps=30))
        self.left = steps

    def step(self, action):
        result, self.left = self.env.step(action), self.left - 1
        if not self.left:
            raise ArithmeticError(repr(result[0].sum()))
        return result


@pytest.mark.filterwarnings("error:The replay")
@pytest.mark.parametrize("name", ["Hopper-v5", "ale_py:ALE/Pong-v5", "LunarLander-v3"])
def test_simulators(name, monkeypatch):
    if name.startswith("Lunar"):
        pytest.importorskip("Box2D")
    # Each episode then has its own snapshot, which for Box2D lacks the world.
    monkeypatch.setattr("envpool_svc.runner.crashes.recorder._MIN_BYTES_PER_START", 0)
    error = crash(functools.partial(FailsLate, name, 80), num_envs=1)
    with pytest.raises(ArithmeticError, match=re.escape(str(error.__cause__))):
        error.reproduce()


@pytest.mark.filterwarnings("error")
def test_a_spec_error():
    error = crash(env_kwargs={"how": "shape"})
    with pytest.raises(SpecError, match="'observation'") as caught:
        error.reproduce()
    assert caught.value.problems == error.problems
    assert caught.traceback[-1].frame.f_locals["result"][0].shape == (1,)


def test_a_replay_that_takes_another_course_says_so(monkeypatch):
    error = crash(env_kwargs={"how": "elsewhere"})
    monkeypatch.setenv("CLIFF_IS_FENCED", "1")
    with pytest.raises(EnvPoolError, match=r"another course: it did not fail at step \d"):
        error.reproduce()

    def noisy():
        return gym.wrappers.TransformReward(Cliff(failing=0), lambda reward: os.urandom(8)[0] + os.times()[4])

    with pytest.warns(UserWarning, match="another observation or reward"), pytest.raises(ZeroDivisionError):
        crash(noisy).reproduce()


def test_without_a_record():
    error = crash(record_crashes=False)
    for call in (error.reproduce, lambda: error.save("unwritten.py")):
        with pytest.raises(PoolStateError, match="record_crashes=True"):
            call()


def test_a_segfault_is_replayed_only_by_the_saved_program(tmp_path):
    error = crash(workers=1, env_kwargs={"how": "segfault"})
    assert isinstance(error, WorkerDiedError)
    with pytest.raises(PoolStateError, match=r"SIGSEGV.*error\.save\(path\)"):
        error.reproduce()
    error.save(tmp_path / "replay.py")
    replay = run(tmp_path / "replay.py")
    assert replay.returncode == -signal.SIGSEGV
    assert replay.stdout.startswith("fell at") and replay.stdout.strip() in str(error)


def test_a_timeout_is_not_replayed_unasked():
    error = crash(workers=1, env_kwargs={"how": "hang"}, step_timeout=1.0)
    with pytest.raises(PoolStateError, match=r"timed out.*error\.save\(path\)"):
        error.reproduce()


def test_a_directory_gets_the_crashes_that_restarts_absorb(tmp_path, caplog):
    with AsyncEnvPool(Cliff, 1, num_envs=2, max_restarts=9, record_crashes=tmp_path / "new") as pool:
        pool.reset(seed=0)
        lost = pool.rollout(110)["next", "restarted"].sum()
    programs = sorted((tmp_path / "new").iterdir())
    assert len(programs) == lost == 2
    (logged,) = [text for text in caplog.messages if str(programs[1]) in text]
    said = run(programs[1]).stderr
    assert "another course" not in said
    assert said.splitlines()[-1].startswith("ZeroDivisionError: fell at") and said.splitlines()[-1] in logged


@pytest.mark.filterwarnings("error")
def test_the_record_of_an_endless_episode_is_bounded():
    class Wide(Cliff):
        action_space = gym.spaces.Box(-1, 1, (1000,), np.float32)

    def prepare(pool):
        pool.rollout(1000)
        used = os.fstat(pool._engine._supervisor._crashes.records.file.fileno()).st_blocks * 512
        assert 2 * 256 * 1024 < used < 2 * 400_000

    error = crash(Wide, prepare=prepare, env_kwargs={"safe": 1100, "length": 10**9})
    with pytest.raises(ZeroDivisionError, match=re.escape(str(error.__cause__))):
        error.reproduce()


def test_records_take_no_descriptor_for_each_env():
    with AsyncEnvPool(Walk, 0, num_envs=20, record_crashes=True) as pool:
        before = len(os.listdir("/proc/self/fd"))
        pool.reset()
        assert len(os.listdir("/proc/self/fd")) <= before


def test_a_program_names_none_of_our_modules(tmp_path):
    def prepare(pool):
        pool.reset(seed=0), pool.set_attr("drift", 0.125)

    error = crash(lambda: TransformedEnv(Cliff(failing=0), [transforms.CatFrames(2)]), prepare=prepare)
    error.save(tmp_path / "crash.py")
    assert b"set_attr" in without_our_modules(tmp_path / "crash.py")


def without_our_modules(path):
    program, record, _ = path.read_text().rsplit('"""', 2)
    data = program.encode() + zlib.decompress(base64.b64decode(record))
    assert not re.search(rb"envpool_(svc|workers)\.(?!transforms)", data)
    return data


SETTINGS = """
import gymnasium
from random import random
LIMIT, WRAPS, TABLE, _started = 1000, False, {"bonus": 0}, None

def score(steps):
    return 0

class Env(gymnasium.Wrapper):
    scale = 1

    def __init__(self):
        global _started
        assert not _started
        _started, self.steps = True, 0
        super().__init__(gymnasium.make("Blackjack-v1"))

    def step(self, action):
        self.steps, self.luck = self.steps + 1, random()
        if self.steps > LIMIT:
            raise OverflowError(f"at {score(self.steps) * self.scale + TABLE['bonus']}")
        return self.env.step(action)

def make():
    return gymnasium.wrappers.TimeLimit(Env(), 9) if WRAPS else Env()
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_a_program_has_the_values_that_the_script_had_set_in_modules(run_forked, tmp_path, workers):
    (tmp_path / "settings.py").write_text(SETTINGS)
    source = f"""
        import settings
        from gymnasium.envs.toy_text import blackjack
        from envpool_svc import AsyncEnvPool, EnvError

        settings.LIMIT, settings.WRAPS, settings.Env.scale, blackjack.deck = 20, True, 10, [2, 3]
        settings.TABLE["bonus"], settings.score = 5, lambda steps: 2 * steps
        try:
            with AsyncEnvPool(settings.make, {workers}, num_envs=1, record_crashes=True) as pool:
                for _ in range(30):
                    pool.step_and_maybe_reset([1]) if _ else pool.reset()
        except EnvError as error:
            error.save("crash.py")
    """
    run_forked(tmp_path, source)
    said = run(tmp_path / "crash.py").stderr
    assert "another course" not in said and said.endswith("OverflowError: at 425\n")


SECRETS = """
import os, types
from os import environ
import gymnasium
API_KEY, LOGIN, SIGNATURE, fetched, sign = os.environ["SERVICE"], None, None, None, None
CONFIG = {"url": "", "inner": types.SimpleNamespace(headers=[]), "limit": 1000}

class Env(gymnasium.Wrapper):
    client = None

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.steps = 0

    def reset(self, **arguments):
        global fetched
        fetched = environ["SERVICE"]
        return self.env.reset(**arguments)

    def step(self, action):
        self.steps += bool([API_KEY, LOGIN, SIGNATURE, sign, self.client])
        if self.steps > CONFIG["limit"]:
            raise OverflowError(f"at {self.steps}")
        return self.env.step(action)
"""


def test_a_program_has_no_secret_from_a_module_and_still_has_the_numbers_beside_it(
    run_forked, tmp_path, monkeypatch
):
    monkeypatch.setenv("SERVICE", "hunter2")
    (tmp_path / "service.py").write_text(SECRETS)
    source = """
        import os, service
        from envpool_svc import AsyncEnvPool, EnvError

        secret = os.environ["SERVICE"]
        class Client:
            who = secret
        service.LOGIN, service.SIGNATURE, service.sign = secret, secret.encode(), lambda: secret
        service.CONFIG["url"], service.Env.client = f"https://me:{secret}@host", Client()
        service.CONFIG["inner"].headers, service.CONFIG["limit"] = [secret], 5
        try:
            with AsyncEnvPool(service.Env, 1, num_envs=1, record_crashes=True) as pool:
                pool.reset(seed=0), pool.reset(seed=1), pool.rollout(30)
        except EnvError as error:
            error.save("crash.py")
    """
    run_forked(tmp_path, source)
    assert b"hunter2" not in without_our_modules(tmp_path / "crash.py")
    assert run(tmp_path / "crash.py").stderr.endswith("OverflowError: at 6\n")


def test_a_program_of_the_command_names_none_of_our_modules(tmp_path):
    (tmp_path / "settings.py").write_text(SETTINGS.replace("1000", "20"))
    arguments = ["settings.py:make", "--record-crashes", ".", "--num-workers", "1", "--num-envs", "1"]
    with torch_imported():
        subprocess.run([sys.executable, "-m", "envpool_svc", *arguments], cwd=tmp_path, capture_output=True)
    (program,) = tmp_path.glob("crash-*.py")
    without_our_modules(program)
    assert run(program).stderr.endswith("OverflowError: at 0\n")


def test_a_program_with_code_of_another_python_says_so(tmp_path):
    def program(make):
        crash(make).save(path := tmp_path / "crash.py")
        fields = pickle.loads(zlib.decompress(base64.b64decode(path.read_text().split('"""')[3])))
        assert fields["python"] == "{}.{}".format(*sys.version_info)
        record = base64.b64encode(zlib.compress(pickle.dumps(fields | {"python": "3.9"}))).decode()
        path.write_text(path.read_text().replace("replay_crash(RECORD)", f"replay_crash({record!r})"))
        return run(path).stderr.splitlines()[-1]

    assert "EnvPoolError: This crash holds code that only Python 3.9 can run" in program(
        lambda: Cliff(failing=0)
    )
    assert program(Cliff).startswith("ZeroDivisionError: fell at")


def test_a_killed_program_leaves_no_records(tmp_path):
    source = """
        import os, tempfile
        from envpool_svc.gymnasium import PoolVectorEnv
        from tests.toy_envs import CountingEnv

        os.mkdir("temporary")
        tempfile.tempdir = "temporary"
        envs = PoolVectorEnv([CountingEnv] * 2, record_crashes=True)
        envs.reset()
        os.kill(os.getpid(), 9)
    """
    run_script(tmp_path, source, status=-signal.SIGKILL)
    assert list((tmp_path / "temporary").iterdir()) == []


@pytest.mark.filterwarnings("error")
def test_a_record_that_outgrows_its_place_leaves_its_neighbours_whole():
    def prepare(pool):
        pool.reset(seed=0)
        for size in (1 << 20, 10, 8 << 20):
            pool.map(setattr, "ballast", b"x" * size, env_indices=[0, 3])
            pool.reset(seed=0)

    error = crash(workers=2, prepare=prepare, num_envs=4)
    for env in error.env_indices:
        with pytest.raises(ZeroDivisionError, match="fell at"):
            error.reproduce(env)


def test_recording_changes_no_row_and_no_state():
    with AsyncEnvPool(Walk, 0, record_crashes=True) as pool, AsyncEnvPool(Walk, 0) as plain:
        pool.reset(seed=0), plain.reset(seed=0)
        assert (pool.rollout(20) == plain.rollout(20)).all()
        plain.load_state_dict(pool.state_dict())
        assert (pool.rollout(20) == plain.rollout(20)).all()
    with AsyncEnvPool(Locked, 0, record_crashes=True) as pool:
        pool.rollout(20)


def test_refusals():
    with pytest.raises(ValueError, match="record_crashes.*cluster='ray'"):
        AsyncEnvPool(Walk, 1, record_crashes=True, cluster="ray")
    with pytest.raises(TypeError, match="a bool or a directory, not int"):
        AsyncEnvPool(Walk, 1, record_crashes=3)
