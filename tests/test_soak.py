"""A short run of scripts/soak.py, and proof that its verifier can fail."""

import copy
import importlib
import json
import subprocess
import sys

import pytest
import torch

from envpool_svc import AsyncEnvPool
from tests.processes import ROOT
from tests.templates import torch_imported

SCRIPT = ROOT / "scripts" / "soak.py"
FAULTS = {"kill", "raise", "interrupt", "pause", "stop", "server_kill"}
MODES = {"first_ready", "groups", "in_workers", "stream", "episodes", "checkpoint"}


@pytest.fixture(scope="module")
def soak():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPT.parent)
        yield importlib.import_module("soak")


@torch_imported()
def test_a_short_soak_survives_every_kind_of_fault():
    # It runs on until each kind has struck, which this seed deals early.
    command = [sys.executable, SCRIPT, "--seconds", "1", "--seed", "14", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["bad_rows"] == 0 and report["problems"] == []
    assert report["faults"].keys() == FAULTS and all(report["faults"].values())
    assert report["kills_survived"] == report["kills"] >= 3
    assert report["transitions"] > report["marked_transitions"] > 0
    assert report["growth"]["processes"] == 0
    assert report["transitions_by_mode"].keys() == MODES and all(report["transitions_by_mode"].values())


@pytest.fixture(scope="module")
def recorded(soak):
    """A verifier, and a true step that it has yet to see: row 0 is ordinary, and row 1 was lost."""
    from soaking.env import RAISE

    verifier, actions = soak.Verifier(), [7, RAISE]
    with AsyncEnvPool(soak.CountingEnv, 1, num_envs=2, max_restarts=1) as pool:
        verifier.reset(pool.reset(seed=0))
        verifier.sent([0, 1], actions)
        return verifier, *pool.step_and_maybe_reset(actions)


def test_true_rows_pass_once_and_only_once(recorded):
    verifier, transition, following = copy.deepcopy(recorded)
    verifier.received(transition, following)
    assert (verifier.transitions, verifier.marked, verifier.bad_rows) == (2, 1, 0)
    verifier.received(transition, following)
    assert verifier.bad_rows == 2


@pytest.mark.parametrize("row", [0, 1])
def test_one_wrong_value_in_any_leaf_is_a_bad_row(recorded, row):
    for part in (1, 2):
        for key, leaf in recorded[part].items(include_nested=True, leaves_only=True):
            if not isinstance(leaf, torch.Tensor):
                continue
            verifier, *batches = copy.deepcopy(recorded)
            values = batches[part - 1][key].view(2, -1)
            values[row, -1] = ~values[row, -1] if leaf.dtype is torch.bool else values[row, -1] + 2
            verifier.received(*batches)
            assert verifier.bad_rows == 1, key


def test_a_stale_side_channel_value_is_a_bad_row(recorded):
    verifier, transition, following = copy.deepcopy(recorded)
    transition["next", "observation"].set("label", transition.get(("observation", "label")))
    verifier.received(transition, following)
    assert verifier.bad_rows == 1 and verifier.complaints[0].startswith("env 0: next has observation None")


def test_a_mark_on_an_env_that_was_not_lost_is_a_bad_row(recorded):
    verifier, transition, following = copy.deepcopy(recorded)
    following["observation"] = torch.cat([following["observation"][:1], transition["observation"][1:]])
    verifier.received(transition, following)
    assert verifier.bad_rows == 1 and verifier.complaints[0].startswith("env 1: next input has observation")


def test_a_rollout_passes_only_in_its_place(soak):
    verifier = soak.Verifier()
    with AsyncEnvPool(soak.CountingEnv, 1, num_envs=2, max_restarts=9) as pool:
        verifier.reset(pool.reset(seed=0))
        first, second = (pool.rollout(7, in_workers=True) for _ in range(2))
    saved = verifier.state_dict()
    verifier.rollout(first, 7, None)
    verifier.rollout(second, 7, None)
    assert (verifier.transitions, verifier.bad_rows) == (28, 0)
    # A pool whose load did nothing would go on with later rows than the saved ones.
    verifier.load_state_dict(saved)
    verifier.rollout(second, 7, None)
    assert verifier.bad_rows == 14


def test_an_episode_passes_only_whole_and_for_its_own_task(soak):
    with AsyncEnvPool(soak.CountingEnv, 1, max_restarts=1) as pool:
        (episode,) = pool.episodes(lambda batch: [7], [{"episode": 40}])
    for batch, task, actions, is_right in [
        (episode, 40, [7] * 5, True),
        (episode, 42, [7] * 5, False),
        (episode, 40, [7, 7, 8, 7, 7], False),
        (episode[1:], 40, [7] * 4, False),
        (episode[:-1], 40, [7] * 4, False),
    ]:
        verifier = soak.Verifier()
        verifier.episode(batch, task, actions)
        assert (verifier.bad_rows == 0) == is_right


def test_a_bad_row_fails_the_run(soak, monkeypatch, capsys, caplog):
    class Skipping(soak.CountingEnv):
        """Counts twice, and so stands for a pool that drops a transition."""

        def step(self, action):
            super().step(0)
            return super().step(action)

    class Idle(soak.Saboteur):
        """Leaves this process's signals alone."""

        def __enter__(self):
            self.dealt.clear()

        def __exit__(self, *exception):
            pass

    caplog.set_level("WARNING", "envpool_svc")  # So that the script's own setting is undone.
    monkeypatch.setattr(soak, "CountingEnv", Skipping)
    monkeypatch.setattr(soak, "Saboteur", Idle)
    monkeypatch.setattr(sys, "argv", ["soak.py", "--seconds", "0.1", "--json"])
    assert soak.main() == 1
    report = json.loads(capsys.readouterr().out)
    assert report["bad_rows"] > 0 and report["problems"][0].startswith("env ")
