"""A user's script type-checks, and the usual mistakes do not."""

import json
import re
import subprocess
import sys

import pytest

from tests.processes import ROOT

SCRIPT = """\
import gymnasium
from tensordict import TensorDict
from typing_extensions import assert_type

import envpool_svc
from envpool_svc import AsyncEnvPool, Policy, Stats
from envpool_svc import AsyncEnvPol  # rejected
from envpool_svc.gymnasium import PoolVectorEnv


def act(td: TensorDict) -> TensorDict:
    return td


policy: Policy = act
version: str = envpool_svc.__version__
with AsyncEnvPool(["CartPole-v1", "CartPole-v1"], num_workers=2) as pool:
    choices: int = pool.action_spec.n
    shape: tuple[int, ...] = pool.observation_spec["camera"].shape
    assert isinstance(pool.action_spec, envpool_svc.specs.Categorical)
    pool.reset(seed=0)
    pool.reset(seed=[0, None], options={"level": 1}, env_indices=[0, 1])
    pool.reset(seed="zero")  # rejected
    pool.rollout(8, policy, groups=2)
    pool.evaluate(policy, 4, tasks=[{"level": 1}], seed=0)
    pool.evaluate(policy, 4, seed="zero")  # rejected
    assert_type(pool.as_gymnasium().pool, AsyncEnvPool)
    assert_type(pool.stats(), Stats)

env_fns = [lambda: gymnasium.make("CartPole-v1")]
assert_type(PoolVectorEnv(env_fns, num_workers=2).pool, AsyncEnvPool)
PoolVectorEnv(env_fns, num_wokers=2)  # rejected
"""
REJECTED = {number for number, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# rejected")}


@pytest.fixture
def check(tmp_path):
    def run(checker, *arguments):
        pytest.importorskip(checker)
        (tmp_path / "script.py").write_text(SCRIPT)
        command = [sys.executable, "-m", checker, *arguments, "script.py"]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, timeout=150).stdout

    return run


def test_mypy_rejects_only_the_mistakes(check, tmp_path):
    # Reading torch and the other installed packages would take a minute.
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\n")
    report = check("mypy", "--no-site-packages", "--ignore-missing-imports", "--cache-dir=/dev/null")
    assert set(map(int, re.findall(r"^script.py:(\d+): error", report, re.MULTILINE))) == REJECTED, report


def test_pyright_rejects_only_the_mistakes(check, tmp_path):
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    findings = json.loads(check("pyright", "--outputjson", "--pythonpath", sys.executable))[
        "generalDiagnostics"
    ]
    assert {finding["range"]["start"]["line"] + 1 for finding in findings} == REJECTED, findings
