"""`--minari`, read back with Minari itself."""

import os
import signal

import numpy as np
import pytest
from tensordict import TensorDict

from envpool_svc import ReplayBuffer
from envpool_svc.cli._minari import Episodes
from tests.cli.conftest import HERE, SAMPLES

# Minari needs Python 3.11.
minari = pytest.importorskip("minari")

ID = "lab/run-v0"
RECORD = ("--minari", ID)


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


def at(value, step):
    if isinstance(value, dict):
        return {key: at(part, step) for key, part in value.items()}
    return tuple(at(part, step) for part in value) if isinstance(value, tuple) else value[step]


@pytest.mark.parametrize("extra", [HERE, ("--num-workers", 2, "--min-get", 3)])
def test_whole_episodes_are_kept_as_the_env_gave_them(command, extra):
    words = ("--num-envs", 3, "--steps", 36, "--policy", ":overwriting", "--info-keys", "score")
    result = command(":Counting", *words, *RECORD, "--json", "--out", "run", *extra)
    assert result.json["minari"] == {"id": ID, "episodes": 6, "steps": 30, "unfinished_episodes": 3}
    assert result.json["warnings"] == [] and len(ReplayBuffer.load("run")) == 36
    dataset = minari.load_dataset(ID)
    assert sorted(episode.observations[0, 1] for episode in dataset) == [0, 0, 1, 1, 2, 2]
    for episode in dataset:
        env = episode.observations[0, 1]
        assert episode.observations.tolist() == [[step, env] for step in range(6)]
        assert episode.actions.tolist() == episode.rewards.tolist() == [env] * 5
        assert episode.terminations.tolist() == [False] * 4 + [True] and not episode.truncations.any()
        assert episode.infos["score"].tolist() == episode.infos["_score"].tolist() == [0] * 5 + [1]
    assert dataset.storage.metadata["envpool_run"]["policy"] == f"{SAMPLES}:overwriting"


@pytest.mark.parametrize(
    ("env", "env_kwargs"),
    [
        ("Pendulum-v1", {"g": 2.0, "max_episode_steps": 6}),
        (":short_pole", {}),
        (":Mixed", {"length": 6}),
    ],
)
def test_the_recovered_env_repeats_each_seeded_episode(command, monkeypatch, env, env_kwargs):
    result = command(env, *HERE, "--num-envs", 2, "--steps", 25, "--seed", 7, *RECORD, **env_kwargs)
    assert "4 episodes of 24 steps" in result.out and "Left out: 1 unfinished episode" in result.out
    monkeypatch.chdir("/")
    dataset = minari.load_dataset(ID)
    seeds = [each.get("seed") for each in dataset.storage.get_episode_metadata(range(4))]
    assert seeds == [7, 8, None, None]
    with dataset.recover_environment() as recovered:
        assert recovered.observation_space == dataset.observation_space
        for episode, seed in zip(dataset, seeds[:2], strict=False):
            observations = [recovered.reset(seed=seed)[0]]
            for step in range(6):
                observation, reward, *flags, _ = recovered.step(at(episode.actions, step))
                observations.append(observation)
                np.testing.assert_array_equal(episode.rewards[step], np.float32(reward))
                assert flags == [episode.terminations[step], episode.truncations[step]]
            np.testing.assert_equal([at(episode.observations, step) for step in range(7)], observations)


def test_an_id_needs_only_gymnasium_to_recover_and_does_not_render(command):
    command("CartPole-v1", *HERE, "--steps", 2, *RECORD, "--video", "a.gif", max_episode_steps=2)
    spec = minari.load_dataset(ID).env_spec
    assert (spec.id, spec.kwargs, spec.max_episode_steps) == ("CartPole-v1", {}, 2)
    assert spec.entry_point.startswith("gymnasium.")


def test_an_existing_id_is_refused_before_the_env_is_built(command):
    command(":Counting", *HERE, "--steps", 5, *RECORD)
    assert "already exists" in command(":Faulty", *RECORD, phase="factory", status=2).err
    assert minari.load_dataset(ID).total_steps == 5


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([":Counting", "--minari", "unversioned"], "an id with a version"),
        ([":Counting", "--minari", "../up-v0"], "an id with a version"),
        ([":Counting", "--minari", ""], "an id with a version"),
        ([":Exotic", *RECORD], "cannot store this env's observation space"),
        ([f"{SAMPLES.parents[1]}/envs/foreign.py:Shifts", *RECORD], "multi-agent"),
    ],
)
def test_what_minari_cannot_hold_is_refused(command, tmp_path, words, expected):
    assert expected in command(*words, *HERE, "--out", "run", status=2).err
    assert not [path for path in tmp_path.rglob("*") if path.name != "datasets"]


def test_a_run_with_no_whole_episode_leaves_no_dataset(command):
    assert "Raise --steps" in command(":Counting", *HERE, "--steps", 4, *RECORD, status=1).err
    assert minari.list_local_datasets() == {}


def test_an_episode_lost_to_a_restart_is_left_out(command):
    # Each new env fails on its third step, which is the first of its second episode.
    words = ("--steps", 8, "--max-restarts", 2, *RECORD, "--json")
    result = command(":two_steps_and_a_fault", *words)
    assert result.json["minari"] == {"id": ID, "episodes": 3, "steps": 6, "unfinished_episodes": 2}
    assert [each.observations[:, 0].tolist() for each in minari.load_dataset(ID)] == [[0, 1, 2]] * 3


def test_a_signal_during_a_write_leaves_whole_episodes(command, monkeypatch):
    import h5py

    create = h5py.Group.create_dataset

    def interrupted(*arguments, **options):
        os.kill(os.getpid(), signal.SIGTERM)
        return create(*arguments, **options)

    monkeypatch.setattr(h5py.Group, "create_dataset", interrupted)
    command(":Counting", *HERE, "--steps", 10, *RECORD, status=143)
    assert [len(each) for each in minari.load_dataset(ID)] == [5, 5]


def test_datasets_of_release_ea3f080_open_and_recover_their_envs(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(SAMPLES.with_name("release-ea3f080")))
    assert [len(episode) for episode in minari.load_dataset("file-v0")] == [4, 4]
    dataset = minari.load_dataset("module-v0")
    ((episode, about),) = zip(dataset, dataset.storage.get_episode_metadata([0]), strict=True)
    with dataset.recover_environment() as env:
        assert env.reset(seed=about["seed"])[0].tolist() == episode.observations[0].tolist()
        assert [env.step(action)[1] for action in episode.actions] == [0] * 11 + [-1]


def test_a_skipped_row_is_not_a_step():
    def row(observation, after, is_init=False, done=False, skipped=False):
        outcome = {"observation": [after], "done": [[done]], "skipped": [[skipped]]}
        return TensorDict(
            {"env_index": [0], "is_init": [[is_init]], "observation": [observation], "next": outcome}, [1]
        )

    episodes = Episodes([("observation",)], [("next", "done")])
    for each in (
        row(1, 2, True, True),
        row(2, 3, skipped=True),
        row(3, 4, True, True),
        row(4, 5, skipped=True),
    ):
        episodes.see_inputs(each)
        episodes.add(each)
    assert [each.states for each in episodes.finished] == [[(1,), (2,)], [(3,), (4,)]]
    assert episodes.unfinished == 0
