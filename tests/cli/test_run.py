import json
import os

import imageio.v2 as imageio
import numpy as np
import pytest
import torch

from envpool_svc import ReplayBuffer
from tests.cli.conftest import HERE
from tests.pool.test_data import same
from tests.templates import torch_imported


def saved(path):
    """Return a saved run's rows, in the order they were written."""
    buffer = ReplayBuffer.load(path)
    rows = buffer.sample(50 * len(buffer))
    _, first = np.unique(rows["index"].numpy(), return_index=True)
    assert len(first) == len(buffer)
    return rows[torch.from_numpy(first)]


def test_summary_of_a_gymnasium_id(command):
    result = command("CartPole-v1", "--num-workers", 2, "--num-envs", 6, "--steps", "1.2e3")
    assert result.out.startswith("CartPole-v1: 6 envs on 2 workers, started in ")
    for part in ("1,200 in", "steps/s", "mean return", "memory", "waiting", "bottleneck"):
        assert part in result.out
    assert result.err == "" and "The actions are random" in result.out


@pytest.mark.parametrize(
    ("steps", "extra"),
    [
        (2, HERE),
        (2, (*HERE, "--min-get", 2)),
        (103, (*HERE, "--sync-timing")),
        (103, ("--min-get", 2)),
        (103, (*HERE, "--groups", 2)),
    ],
)
def test_steps_are_exact(command, steps, extra):
    assert command(":Counting", "--num-envs", 5, "--steps", steps, "--json", *extra).json["steps"] == steps


def test_json_has_the_stats(command):
    data = command(":Counting", "--num-envs", 3, "--steps", 30, "--policy", ":by_index", "--json", *HERE).json
    assert (data["episodes"], data["mean_return"], data["mean_length"]) == (6, 5.0, 5.0)
    assert (data["num_envs"], data["restarts"], data["warnings"]) == (3, 0, [])
    assert data["startup_seconds"] > 0 and "error" not in data


@pytest.mark.parametrize("extra", [HERE, (*HERE, "--min-get", 1), (*HERE, "--groups", 2)])
@pytest.mark.parametrize("policy", [":by_index", ":by_index_bare", ":by_index_in_a_dict"])
def test_each_form_of_answer_reaches_the_right_envs(command, policy, extra):
    command(":Counting", "--num-envs", 4, "--steps", 22, "--policy", policy, "--out", "run", *extra)
    rows = saved("run")
    assert len(rows) == 22
    assert rows["next", "reward"][:, 0].tolist() == (rows["observation"][:, 1] % 3).tolist()


@pytest.mark.parametrize("extra", [HERE, (*HERE, "--min-get", 1), (*HERE, "--groups", 2)])
def test_recurrent_state_is_carried_and_saved(command, extra):
    command(":Counting", "--num-envs", 2, "--steps", 40, "--policy", ":remembering", "--out", "run", *extra)
    rows = saved("run")
    for env in range(2):
        own = rows[rows["env_index"] == env]
        assert own["memory"].tolist() == list(range(len(own)))
        assert own["next", "reward"][:, 0].tolist() == [step % 3 for step in range(len(own))]


@pytest.mark.parametrize(
    ("env", "steps", "extra"),
    [
        (":Counting", 23, ("--num-workers", 1, "--policy", ":remembering")),
        (":Counting", 4, (*HERE, "--policy", ":remembering")),
        (":Counting", 2, (*HERE, "--policy", ":remembering")),
        (":Counting", 10, (*HERE, "--policy", ":overwriting")),
        (":Mixed", 20, HERE),
    ],
)
@torch_imported()
def test_a_run_in_the_workers_saves_the_same_rows(command, env, steps, extra):
    for out, flag in (("plain", ()), ("flagged", ("--in-workers",))):
        words = (env, "--num-envs", 3, "--steps", steps, "--seed", 0, "--out", out, "--json")
        assert command(*words, *extra, *flag).json["steps"] == steps
    plain, flagged = saved("plain"), saved("flagged")
    assert same(plain, flagged) and len(flagged) == steps


def test_keys_that_a_policy_sets_beside_bare_actions_are_saved(command, tmp_path):
    (tmp_path / "noting.py").write_text("act = lambda td: td.set('note', td['env_index'] + 7)['env_index']")
    command(":Counting", *HERE, "--num-envs", 2, "--steps", 3, "--policy", "noting.py:act", "--out", "run")
    rows = saved("run")
    assert len(rows) == 3 and (rows["note"] == rows["env_index"] + 7).all()


def test_a_policy_that_fails_in_the_workers_is_shown(command):
    result = command(":Counting", *HERE, "--steps", 3, "--in-workers", "--policy", ":failing", status=1)
    assert "policy" in result.err and "[bold]no idea[/bold]" in result.err


def test_a_seed_repeats_the_run(command):
    for name, seed, workers in (("a", 1, 0), ("b", 1, 2), ("c", 2, 0)):
        layout = ("--num-envs", 2, "--num-workers", workers)
        command("CartPole-v1", *layout, "--steps", 40, "--seed", seed, "--out", name)
    a, b, c = (saved(name)["next", "observation"] for name in "abc")
    assert a.equal(b) and not a.equal(c)


def test_a_saved_run_says_how_it_was_made(command, tmp_path):
    words = ("--steps", 4, "--seed", 2**53 + 1, "--policy", ":by_index", "--out", "run")
    command(":Counting", *HERE, *words, length=2)
    made = json.loads((tmp_path / "run/envpool-run.json").read_text())
    assert (made["env"], made["policy"]) == ("sample_envs.py:Counting", "sample_envs.py:by_index")
    assert (made["env_kwargs"], made["seed"], made["num_envs"]) == ({"length": 2}, 2**53 + 1, 1)
    assert made["versions"]["numpy"] == np.__version__
    assert {"python", "envpool-svc", "gymnasium", "torch", "tensordict"} <= made["versions"].keys()
    (tmp_path / "run/envpool-run.json").unlink()
    assert len(ReplayBuffer.load("run")) == 4


def test_a_run_is_never_overwritten(command, tmp_path):
    words = (":Counting", *HERE, "--out", "run", "--video", "a.gif", "--trace", "a.json")
    command(*words, "--steps", 7, "--info-keys", "score")
    before = {path: path.read_bytes() for path in tmp_path.glob("a.*")}
    assert "already holds a run" in command(*words, status=2).err
    assert len(before) == 2 and all(path.read_bytes() == data for path, data in before.items())
    assert saved("run")["next", "info", "_score"].tolist() == [False] * 4 + [True] + [False] * 2


def test_a_run_that_saved_nothing_can_be_tried_again(command, tmp_path):
    words = (":Counting", *HERE, "--steps", 3, "--out")
    command(*words, "run", "--policy", ":failing", status=1)
    assert not list(tmp_path.iterdir())
    (tmp_path / "tables-of-mine").touch()
    command(*words, ".", "--policy", ":failing", status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["tables-of-mine"]
    assert "3 transitions in ." in command(*words, ".").out


def test_an_env_index_that_the_factory_has_bound_stays(command):
    command(":seventh", *HERE, "--steps", 1, "--out", "run")
    assert saved("run")["observation"].tolist() == [[0, 7]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_warning_appears_once_with_its_count(command, workers):
    layout = ("--num-envs", 3, "--num-workers", workers)
    result = command(":Counting", *layout, "--steps", 12, warns="[red]low[/red] \x1b[2J fuel")
    assert (result.out + result.err).count("[red]low[/red] \\x1b[2J fuel") == 1
    assert not workers or "UserWarning, 12 times in workers 0-1" in result.out


def test_a_failed_env_ends_with_its_traceback_and_the_stats_so_far(command):
    result = command(":Faulty", "--num-workers", 2, "--json", status=1)
    assert result.json["steps"] == 4 and "ZeroDivisionError" in result.json["error"]
    assert "envs 0-1 failed in step" in result.err and "1 / 0" in result.err


def test_a_failed_run_keeps_every_step_before_the_failure(command):
    assert "2 transitions in run" in command(":Faulty", *HERE, "--out", "run", status=1).out


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(("flag", "name"), [("--trace", "a.json"), ("--video", "a.gif")])
def test_a_file_that_did_not_fit_is_not_reported_as_kept(command, tmp_path, flag, name):
    (tmp_path / name).symlink_to("/dev/full")
    result = command(":Counting", *HERE, "--steps", 3, flag, name, status=1)
    assert name not in result.out and "No space left" in result.err


def test_a_failed_policy_shows_only_its_own_frames(command):
    err = command(":Counting", "--policy", ":failing", *HERE, status=1).err
    assert "ValueError: [bold]no idea[/bold]" in err and "_run.py" not in err


def test_spaces_that_cannot_be_sampled_or_saved(command):
    assert "pass --policy" in command(":Exotic", *HERE, status=2).err
    assert command(":Exotic", *HERE, "--policy", ":by_index_bare", "--steps", 3, "--json").json["steps"] == 3
    err = command(":Exotic", *HERE, "--policy", ":by_index_bare", "--out", "run", status=1).err
    assert "--out: Cannot save 'observation'" in err


def test_step_timeout(command):
    err = command(":Faulty", "--step-timeout", 0.5, fault="hang", status=1).err
    assert "WorkerTimeoutError" in err and "sample_envs.py" in err


def test_restarts_carry_on_and_lost_steps_are_not_saved(command):
    result = command(":Faulty", "--steps", 8, "--max-restarts", 5, "--out", "run", "--json", fault="segfault")
    assert result.json["restarts"] == 2
    assert len(saved("run")) == result.json["steps"] == 6


def test_the_pools_advice_to_programs_is_left_out(command):
    err = command(":Faulty", "--max-restarts", 1, fault="exit", status=1).err
    assert err.endswith("restarts are used up.\n")


def test_a_policy_that_sets_next_to_a_tensor(command, tmp_path):
    (tmp_path / "odd.py").write_text(
        "act = lambda td: td.update(dict.fromkeys(['action', 'next'], td['env_index']))"
    )
    assert "'next'" in command(":Counting", *HERE, "--policy", "odd.py:act", status=1).err


def test_trace(command, tmp_path):
    command(":Counting", "--num-workers", 2, "--steps", 10, "--trace", "new/trace.json")
    events = json.loads((tmp_path / "new/trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "step" for event in events) == 10


def test_gif_tiles_the_first_envs(command):
    command(":Counting", *HERE, "--num-envs", 4, "--steps", 16, "--video", "a.gif", "--video-envs", 3)
    frames = np.stack([frame[..., :3] for frame in imageio.mimread("a.gif")])
    assert frames.shape == (5, 46, 70, 3)
    for env, (row, column) in enumerate([(0, 0), (0, 69), (45, 0)]):
        assert frames[:, row, column].tolist() == [[40 * step, 80 * env, 0] for step in range(5)]


def test_mp4_follows_env_0_up_to_the_frame_limit(command):
    options = (
        *HERE,
        "--num-envs",
        3,
        "--min-get",
        3,
        "--steps",
        60,
        "--video",
        "a b.MP4",
        "--video-frames",
        7,
    )
    assert "7 frames in a b.MP4" in command(":Counting", *options).out
    with imageio.get_reader("a b.MP4") as reader:
        assert reader.get_meta_data()["fps"] == 10
        frames = list(reader.iter_data())
    assert frames[0].shape == (22, 34, 3)
    assert [round(frame[8, 8, 0] / 40) for frame in frames] == [0, 1, 2, 3, 4, 0, 1]


def test_record_crashes(command, tmp_path):
    err = command(
        "tests.checkpoints.envs:Cliff", "--record-crashes", "crashes", *HERE, failing=0, status=1
    ).err
    (program,) = (tmp_path / "crashes").iterdir()
    assert f"python {program}" in err
