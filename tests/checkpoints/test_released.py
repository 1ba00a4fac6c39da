"""States and crash programs that release ea3f080 wrote still open, and go on as they did there."""

import base64
import contextlib
import faulthandler
import pickle
import runpy
import sys
import zlib
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium import wrappers

from envpool_svc import AsyncEnvPool, EnvPoolError, SpecError, TransformedEnv, transforms
from envpool_workers import crashes
from tests.checkpoints.envs import Walk
from tests.checkpoints.test_state import remembering

pytest.importorskip("numpy", "2", reason="NumPy 1 cannot unpickle the arrays and generators of NumPy 2")
KEPT = Path(__file__).with_name("release-ea3f080")


@pytest.fixture(scope="module")
def states():
    return torch.load(KEPT / "states.pt")


def make_kept():
    return TransformedEnv(wrappers.TimeLimit(Walk(), 6), [transforms.CatFrames(2), transforms.RewardSum()])


def test_the_kept_state_of_format_1_still_loads():
    """The file holds a state with carried keys, a `set_attr` and a stream's batch, and the rows after it."""
    kept = torch.load(KEPT / "stream.pt")
    with AsyncEnvPool(make_kept, 0, num_envs=3) as pool:
        pool.load_state_dict(kept["state"])
        batches = pool.stream(4, remembering)
        rows = [next(batches), next(batches)]
        batches.close()
        rows.append(pool.rollout(10))
    # Another CPU may round the policy's sine differently.
    torch.testing.assert_close(
        [batch["next", "observation"] for batch in rows], kept["rows"], rtol=0, atol=1e-3
    )


def test_mujoco_with_transforms_and_an_open_stream(states):
    if pytest.importorskip("mujoco").__version__ != "4.2.0":
        pytest.skip("MuJoCo reads only the models of its own version")

    def make():
        env = wrappers.NormalizeObservation(gym.make("Hopper-v5", max_episode_steps=9))
        return TransformedEnv(env, [transforms.CatFrames(2), transforms.RewardSum()])

    def policy(td):
        td["next", "memory"] = memory = td.get("memory", torch.zeros(len(td), 1)) + 0.125
        return td.set("action", (memory % 1).expand(-1, 3).clone())

    with AsyncEnvPool(make, 0, num_envs=2) as pool:
        pool.load_state_dict(states["mujoco"]["state"])
        with contextlib.closing(pool.stream(4, policy)) as batches:
            for expected in states["mujoco"]["rows"]:
                assert torch.equal(next(batches)["next", "observation"], expected)


@pytest.mark.parametrize(
    ("name", "make", "workers", "options"),
    [
        ("atari", "ale_py:ALE/Breakout-v5", 0, {"env_kwargs": {"obs_type": "ram"}, "num_envs": 1}),
        ("globals", Walk, 1, {"env_kwargs": {"source": "global"}}),
        ("batched", "CartPole-v1", 0, {"batched": True, "num_envs": 2}),
        ("minigrid", "minigrid:MiniGrid-DoorKey-5x5-v0", 0, {"num_envs": 1}),
    ],
)
def test_other_envs(states, name, make, workers, options):
    if name == "atari" and pytest.importorskip("ale_py").__version__.startswith("0.11."):
        pytest.skip("this ale-py cannot unpickle the objects of the later one that the state was saved with")
    with AsyncEnvPool(make, workers, **options) as pool:
        pool.load_state_dict(states[name]["state"])
        rows = pool.rollout(12)["next", "observation"]
    assert torch.equal(rows["image"] if name == "minigrid" else rows, states[name]["rows"][0])


def test_the_sb3_face_has_the_seeds_of_its_next_reset(states):
    with contextlib.closing(AsyncEnvPool(Walk, 0, num_envs=2).as_sb3()) as envs:
        envs.load_state_dict(states["sb3"]["state"])
        assert envs.reset().tolist() == states["sb3"]["rows"][0].tolist()


@pytest.mark.filterwarnings("error:The replay")
@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("raised.txt", ZeroDivisionError, r"fell at 25\.319761034348073"),
        ("bad-value.txt", SpecError, r"expected float64 \[2\], found float64 \[1\]"),
    ],
)
def test_crash_programs(name, kind, text, monkeypatch):
    """The first has transforms, remote calls and a loaded state in its record."""
    if name == "raised.txt" and sys.version_info[:2] != (3, 11):
        pytest.skip("its factory is stored as the bytecode of Python 3.11")
    # A program has its process to itself, and here it must leave pytest's as it is.
    monkeypatch.setattr(faulthandler, "enable", lambda: None)
    monkeypatch.setattr("envpool_svc.process.registry.install", lambda registrations: None)
    with pytest.raises(kind, match=text):
        runpy.run_path(str(KEPT / name))


def test_a_crash_program_with_code_of_another_python_says_so():
    record = (KEPT / "raised.txt").read_text().split('"""')[3]
    crash = crashes._load(zlib.decompress(base64.b64decode(record)))
    crash.path = ["/home/me", "/usr/lib/python39.zip", "/usr/lib/python3.9"]
    with pytest.raises(EnvPoolError, match=r"holds code that only Python 3\.9 can run"):
        crashes.Crash.decode(base64.b64encode(zlib.compress(pickle.dumps(crash))).decode())
