import itertools
import json
import pickle
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import GraphInstance
from tensordict import NonTensorData, NonTensorStack, TensorDict

from envpool_svc import PoolStateError, ReplayBuffer, SchemaKeyError
from envpool_svc.errors import LimitError
from envpool_svc.replay.saved import RunWriter
from tests.replay.model import Envs, Model, batch, ctrl_c_at_line, plain
from tests.replay.test_buffer import by_index, filled, numbers

FIXTURE = Path(__file__).with_name("format-1")
MANIFEST = "envpool-replay.json"


def fixture_steps():
    """The steps in the fixture, which a release with format 1 saved. Never save it again."""
    envs = Envs()
    events = ["", "", "", "", "changed", "", "terminated", "", "", "truncated", "", ""]
    return [envs.step(number % 2, event) for number, event in enumerate(events)]


def holding(*values):
    return numbers(len(values)).set("note", NonTensorStack(*(NonTensorData(value) for value in values)))


def test_the_format_1_fixture_opens():
    buffer, model = ReplayBuffer.load(FIXTURE), Model(10)
    model.extend(fixture_steps())
    assert (len(buffer), buffer.capacity, buffer.n_step, buffer.gamma) == (10, 10, 2, 0.5)
    model.check(buffer.sample(100), 2, 0.5)
    assert by_index(buffer, "weight") == pytest.approx([2 / index for index in range(2, 12)])


def test_tensordict_opens_the_tables(tmp_path):
    transitions = batch(Envs().steps(5)).set("value", torch.ones(5, dtype=torch.bfloat16))
    buffer = ReplayBuffer(10)
    buffer.extend(transitions)
    buffer.save(tmp_path)
    (directory,) = tmp_path.glob("tables-*")
    tables = {name.split("-", 1)[-1]: table for name, table in TensorDict.load_memmap(directory).items()}
    for key in ("action", "value"):
        assert torch.equal(tables[key], transitions[key])
    values, at = tables["observation-position"], tables["observation-position.at"]
    assert len(values) == 6
    assert torch.equal(values[at[:, 0]], transitions["observation", "position"])
    assert torch.equal(values[at[:, 1]], transitions["next", "observation", "position"])
    assert tables["previous"].tolist() == [-1, 0, 1, 2, 3]


def test_non_tensor_values_come_back_as_they_were_with_no_pickle(tmp_path, monkeypatch):
    graph = GraphInstance(np.ones((2, 1), np.float32), None, np.zeros((0, 2), np.int32))
    values = ["é\0\ud800", b"\xff", None, True, 2**70, float("nan"), (1, [2.0]), {1: {"tuple": ()}}, graph]
    values += [np.uint8(3), np.str_("a"), np.array([["b"]]), []]
    buffer = ReplayBuffer(20)
    buffer.extend(holding(*values))
    buffer.save(tmp_path)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert repr(by_index(ReplayBuffer.load(tmp_path, seed=0), "note")) == repr(values)


@pytest.mark.parametrize("value", [{1, 2}, [Path("a")], np.array([{1}])])
def test_other_values_are_refused_and_the_previous_save_stays(value, tmp_path):
    buffer = ReplayBuffer(5)
    buffer.extend(holding("fine"))
    buffer.save(tmp_path)
    files = sorted(tmp_path.rglob("*"))
    buffer.extend(holding(value))
    with pytest.raises(TypeError, match="Cannot save 'note': it holds .* can be saved are None"):
        buffer.save(tmp_path)
    assert sorted(tmp_path.rglob("*")) == files
    assert len(ReplayBuffer.load(tmp_path)) == 1


def test_any_key_can_be_saved_and_stays_inside_the_directory(tmp_path):
    transitions, buffer = numbers(1), ReplayBuffer(1)
    for number, key in enumerate(["../../up", "a/b", ("a", "b"), "shape", "previous", "é" * 300]):
        transitions[key] = torch.tensor([number])
    buffer.extend(transitions)
    buffer.save(tmp_path / "save")
    assert plain(ReplayBuffer.load(tmp_path / "save").sample(1)) == plain(buffer.sample(1))
    assert [entry.name for entry in tmp_path.iterdir()] == ["save"]


def test_ctrl_c_during_a_save_leaves_the_old_one_or_the_new_one(tmp_path):
    old, new = ReplayBuffer(5), ReplayBuffer(5)
    old.extend(numbers(2))
    new.extend(numbers(3, 10))
    (tmp_path / "notes.txt").write_text("mine")
    old.save(tmp_path)
    seen = []
    for line in itertools.count(0, 3):
        with ctrl_c_at_line(line) as fired:
            new.save(tmp_path)
        if not fired:
            break
        loaded = ReplayBuffer.load(tmp_path)
        seen.append(loaded.sample_slices(len(loaded), 1)["step_count"].flatten().tolist())
    assert [steps for steps, _ in itertools.groupby(seen)] == [[0, 1], [10, 11, 12]]
    assert len(list(tmp_path.iterdir())) == 3
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_every_truncated_or_missing_file_is_reported(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert len(files) > 15
    for file in files:
        content = file.read_bytes()
        file.write_bytes(content[:-2])
        with pytest.raises(ValueError, match="truncated or damaged"):
            ReplayBuffer.load(tmp_path)
        file.unlink()
        with pytest.raises((ValueError, FileNotFoundError), match=file.name):
            ReplayBuffer.load(tmp_path)
        file.write_bytes(content)


@pytest.mark.parametrize(
    "pattern", ["previous.memmap", "mass.memmap", "*position.at.memmap", "*.json.memmap"]
)
def test_damaged_references_are_reported(pattern, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes((b"\0" if pattern == "mass.memmap" else b"\x01") * file.stat().st_size)
    with pytest.raises(ValueError, match="truncated or damaged"):
        ReplayBuffer.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "version 2, which is newer .* Upgrade"), ({"tables": ".."}, "damaged")],
)
def test_a_manifest_that_cannot_be_followed_is_refused(change, message, tmp_path):
    manifest = json.loads((FIXTURE / MANIFEST).read_text())
    (tmp_path / MANIFEST).write_text(json.dumps({**manifest, **change}))
    with pytest.raises(ValueError, match=message):
        ReplayBuffer.load(tmp_path)


def test_load_takes_other_settings_and_changes_no_file(tmp_path):
    filled(path=tmp_path).save(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.glob("tables-*/*")}
    buffer = ReplayBuffer.load(tmp_path, capacity=3, prioritized=True, mmap_path=tmp_path / "scratch")
    assert by_index(buffer, "step_count") == [[2], [3], [4]]
    buffer.extend(batch(Envs().steps(6)[5:]))
    assert buffer.sample_slices(3, 1)["index"].tolist() == [[3, 4, 5]]
    assert list((tmp_path / "scratch").rglob("*.memmap"))
    assert {file: file.read_bytes() for file in tmp_path.glob("tables-*/*")} == before
    weights = by_index(ReplayBuffer.load(FIXTURE, alpha=2), "weight")
    assert weights[-1] == pytest.approx((2 / 11) ** 2)
    with pytest.raises(TypeError, match="Did you mean 'n_step'"):
        ReplayBuffer.load(tmp_path, n_steps=3)


def test_loading_more_than_fits_is_not_reported_as_damage(tmp_path):
    with RunWriter(tmp_path) as run:
        run.append(numbers(1).set("observation", torch.zeros(1, 2**20, dtype=torch.uint8)))
    with pytest.raises(LimitError, match="^A buffer of .* needs 16.0 TiB of memory.*mmap_path"):
        ReplayBuffer.load(tmp_path, capacity=2**24)


def test_a_run_is_never_overwritten(tmp_path):
    with RunWriter(tmp_path) as run:
        assert len(ReplayBuffer.load(tmp_path)) == 0
        run.append(numbers(3))
    with pytest.raises(FileExistsError, match="already holds a run"):
        RunWriter(tmp_path)
    with pytest.raises(PoolStateError, match="closed"):
        run.append(numbers(3))
    assert len(ReplayBuffer.load(tmp_path)) == 3


def test_a_run_keeps_copies_and_survives_refused_batches(tmp_path):
    with RunWriter(tmp_path) as run:
        transitions = holding("a", "b")
        run.append(transitions)
        transitions["step_count"] += 2
        run.append(transitions.reshape(1, 2))
        with pytest.raises(TypeError, match="Cannot save 'note'"):
            run.append(holding({1}))
        with pytest.raises(SchemaKeyError):
            run.append(numbers(1))
    assert ReplayBuffer.load(tmp_path).sample_slices(4, 1).get("note").tolist() == [["a", "b", "a", "b"]]


@pytest.mark.usefixtures("prompt_freeing")
def test_a_run_is_written_in_bounded_memory_with_frames_once(tmp_path):
    transitions = numbers(8).set("observation", torch.zeros(8, 2**16, dtype=torch.uint8))
    transitions["next", "observation"] = transitions["observation"]
    tracemalloc.start()
    with RunWriter(tmp_path) as run:
        for _ in range(100):
            run.append(transitions)
            transitions["step_count"] += 8
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 25 * 2**20
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.memmap")) < 0.51 * 100 * 2**20


def test_ctrl_c_at_any_line_of_a_run_keeps_every_finished_append(tmp_path, monkeypatch):
    monkeypatch.setattr("envpool_svc.replay.saved._MAX_PENDING_BATCHES", 2)
    steps = numbers(6)
    steps["observation"], steps["next", "observation"] = steps["step_count"], steps["step_count"] + 1
    pieces, seen = steps.split(2), set()
    for line in itertools.count(0, 17):
        finished, run = 0, RunWriter(tmp_path / str(line))
        with ctrl_c_at_line(line) as fired, run:
            for piece in pieces:
                run.append(piece)
                finished += 2
        if not run._closed:  # Ctrl-C came before `close` had begun, and no Python code can guard that.
            run.close()
        loaded = ReplayBuffer.load(run.path)
        assert len(loaded) in (finished, finished + 2)
        if len(loaded):
            rows = loaded.sample_slices(len(loaded), 1)[0].exclude("index", "weight", "discount")
            assert plain(rows) == plain(steps[: len(loaded)])
        seen.add(len(loaded))
        if not fired:
            break
    assert seen == {0, 2, 4, 6}


def test_a_killed_run_opens_and_no_import_changed_its_process(tmp_path):
    source = """
import os, signal, sys, time, warnings
from tensordict import TensorDict
before = dict(os.environ), list(warnings.filters)
from envpool_svc.replay import saved
assert before == (os.environ, warnings.filters)

def step(count):
    after = {"reward": [1.0], "terminated": [False]}
    return TensorDict({"env_index": [0], "step_count": [[count]], "next": after}, [1])

saved._SECONDS_BETWEEN_COMMITS = 0.1
with saved.RunWriter(sys.argv[1]) as run:
    for count in range(4):
        time.sleep(0.1 * (count == 3))
        run.append(step(count))
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", source, tmp_path], timeout=120).returncode == -signal.SIGKILL
    assert by_index(ReplayBuffer.load(tmp_path), "step_count") == [[0], [1], [2], [3]]


def test_a_larger_capacity_links_no_step_to_a_row_that_was_overwritten(tmp_path):
    def steps(env, start, values):
        values = torch.tensor(values, dtype=torch.float64)
        transitions = numbers(len(values) - 1, start).set("env_index", torch.full([len(values) - 1], env))
        return transitions.set("observation", values[:-1]).set(("next", "observation"), values[1:])

    buffer = ReplayBuffer(1, seed=0)
    buffer.extend(steps(0, 0, [0, 7]))
    buffer.extend(steps(1, 0, [0, 7]))
    buffer.save(tmp_path)
    loaded = ReplayBuffer.load(tmp_path, capacity=9)
    loaded.extend(steps(0, 1, [7, 8]))
    assert by_index(loaded, ("next", "observation")) == [7, 8]
