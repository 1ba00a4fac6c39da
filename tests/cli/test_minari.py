"""`--minari`, read back with Minari itself."""

import json
import os
import resource
import shutil
import signal
import sys

import numpy as np
import pytest

from envpool_svc import ReplayBuffer
from envpool_svc.objects.summaries import is_public
from tests.cli.conftest import HERE, SAMPLES

# Minari needs Python 3.11.
minari = pytest.importorskip("minari")

ID = "lab/run-v0"
RECORD = ("--minari", ID)


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "datasets"


def at(value, step):
    if isinstance(value, dict):
        return {key: at(part, step) for key, part in value.items()}
    return tuple(at(part, step) for part in value) if isinstance(value, tuple) else value[step]


@pytest.mark.parametrize("extra", [HERE, ("--num-workers", 2, "--min-get", 2), (*HERE, "--groups", 3)])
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
    assert dataset.storage.metadata["envpool_run"]["policy"] == "sample_envs.py:overwriting"
    about = dataset.storage.get_episode_metadata(range(6))
    assert [each["env_index"] for each in about] == [episode.observations[0, 1] for episode in dataset]
    assert dataset[0].infos.keys() == {"score", "_score"}


@pytest.mark.parametrize(
    ("env", "env_kwargs"),
    [
        ("Pendulum-v1", {"g": 2.0, "max_episode_steps": 6}),
        (":short_pole", {}),
        (":Mixed", {"length": 6}),
    ],
)
def test_the_recovered_env_repeats_each_episode(command, monkeypatch, env, env_kwargs):
    result = command(env, *HERE, "--num-envs", 2, "--steps", 25, "--seed", 7, *RECORD, **env_kwargs)
    assert "4 episodes of 24 steps" in result.out and "Left out: 1 unfinished episode" in result.out
    monkeypatch.chdir("/")
    dataset = minari.load_dataset(ID)
    seeds = [each.get("seed") for each in dataset.storage.get_episode_metadata(range(4))]
    assert seeds[:2] == [7, 8] and len(set(seeds)) == 4
    with dataset.recover_environment() as recovered:
        assert recovered.observation_space == dataset.observation_space
        for episode, seed in reversed(list(zip(dataset, seeds, strict=True))):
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
        ([":Counting", "--minari", "d/maze-v0"], "two or more characters"),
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


def test_an_async_env_is_recorded(command):
    result = command(":Awaiting", "--concurrent", "--num-workers", 1, "--steps", 10, *RECORD)
    assert "2 episodes of 10 steps" in result.out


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
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pole.py").write_text(
        "import gymnasium\nmake = lambda length: gymnasium.make('CartPole-v1', max_episode_steps=length)"
    )
    dataset = minari.load_dataset("file-v0")
    assert [len(episode) for episode in dataset] == [4, 4]
    assert dataset.recover_environment().spec.max_episode_steps == 4
    dataset = minari.load_dataset("module-v0")
    ((episode, about),) = zip(dataset, dataset.storage.get_episode_metadata([0]), strict=True)
    with dataset.recover_environment() as env:
        assert env.reset(seed=about["seed"])[0].tolist() == episode.observations[0].tolist()
        assert [env.step(action)[1] for action in episode.actions] == [0] * 11 + [-1]


def test_a_seed_decides_every_episode_and_none_is_needed(command):
    def record(name, *seed):
        command("CartPole-v1", *HERE, "--steps", 9, "--minari", name, *seed, max_episode_steps=3)
        dataset = minari.load_dataset(name)
        seeds = [each["seed"] for each in dataset.storage.get_episode_metadata(range(3))]
        for episode, own in zip(dataset, seeds, strict=True):
            assert (
                dataset.recover_environment().reset(seed=own)[0].tolist() == episode.observations[0].tolist()
            )
        return seeds

    assert record("a-v0", "--seed", 2**70) == record("b-v0", "--seed", 2**70) != record("c-v0")


@pytest.mark.parametrize(
    ("env", "mib"), [("CartPole-v1", 2.2), (":Wide", 9), (":Mixed", 3), (":Mixed", 0.01)]
)
def test_a_full_disk_keeps_exactly_the_episodes_that_are_reported(command, env, mib):
    # To the writer, a limit on the size of a file is a full disk.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(mib * 2**20), limits[1]))
    try:
        words = (env, *HERE, "--num-envs", 16, "--steps", 3000, "--seed", 0, *RECORD, "--json")
        data = command(*words, status=1 if mib > 1 else 2).json
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in data["error"]
    if mib < 1:
        assert minari.list_local_datasets() == {}
        return
    lengths = [len(episode) for episode in minari.load_dataset(ID)]
    assert (len(lengths), sum(lengths)) == (data["minari"]["episodes"], data["minari"]["steps"]) > (0, 0)


def test_secrets_and_paths_are_not_stored_and_recovery_asks_for_them(command, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    file = shutil.copy(SAMPLES, tmp_path / "mine/private_envs.py")
    private = {
        "api_key": "hunter2",
        "server": {"password": "hunter2"},
        "maps": [str(tmp_path)],
        "who": "hunter2",
    }
    words = (f"{file}:with_login", *HERE, "--policy", f"{file}:by_index", "--steps", 4, "--out", "run")
    assert "api_key, server, maps, who" in command(*words, *RECORD, length=2, **private).out
    stored = [path for name in ("run", "datasets") for path in (tmp_path / name).rglob("*") if path.is_file()]
    for text in (b"hunter2", bytes(tmp_path)):
        assert not [path for path in stored if text in path.read_bytes()]
    made = json.loads((tmp_path / "run/envpool-run.json").read_text())
    assert (made["env_kwargs"], made["withheld_env_kwargs"]) == ({"length": 2}, list(private))
    dataset = minari.load_dataset(ID)
    with pytest.raises(TypeError, match=r"recover_environment\(api_key=..., server=..., maps=..., who=...\)"):
        dataset.recover_environment()
    assert dataset.recover_environment(**private).unwrapped.login == private

    shutil.rmtree(tmp_path / "state")  # This makes it another user's machine.
    with pytest.raises(FileNotFoundError, match="'private_envs.py'"):
        dataset.recover_environment(**private)
    monkeypatch.chdir(tmp_path / "mine")
    assert dataset.recover_environment(**private).unwrapped.length == 2


def test_an_env_under_another_python_is_recovered_with_that_interpreter(command, tmp_path):
    command("CartPole-v1", "--python", sys.executable, *HERE, "--steps", 2, *RECORD, max_episode_steps=2)
    dataset = minari.load_dataset(ID)
    assert sys.executable not in (dataset.storage.data_path / "metadata.json").read_text()
    shutil.rmtree(tmp_path / "state")
    with pytest.raises(TypeError, match="envpool_python="):
        dataset.recover_environment()
    (about,) = dataset.storage.get_episode_metadata([0])
    with dataset.recover_environment(envpool_python=sys.executable) as env:
        assert env.reset(seed=about["seed"])[0].tolist() == dataset[0].observations[0].tolist()


def test_ordinary_arguments_need_no_answer_and_only_gymnasium(command):
    ordinary = {"map_name": "8x8", "is_slippery": False, "render_mode": "ansi"}
    command("FrozenLake-v1", *HERE, "--steps", 2, *RECORD, max_episode_steps=2, **ordinary)
    dataset = minari.load_dataset(ID)
    assert dataset.env_spec.id == "FrozenLake-v1" and dataset.recover_environment().spec.kwargs == ordinary


def test_what_counts_as_public():
    named = ["api_key", "apiKey", "OPENAI_API_KEY", "hf_token", "db-password", "key", "client_secret", "auth"]
    assert [name for name in named if is_public("x", name) or is_public(1234, name)] == []
    innocent = ["who", "name", "login", "desc", "model", "note", "x", "map_password", "user_id", ""]
    assert [name for name in innocent if is_public("hunter2", name) or is_public([{"a": "b"}], name)] == []
    values = [
        *("/home/me/a.xml", "~/maps", "--rom=/opt/rom", "file:///home/me", "a:/srv/b", {"/home/me": 1}),
        *("postgres://me:pw@db/x", "https://host/x?sig=1", "sk-" + "a1B2" * 6, ["Bearer x"]),
        *({"headers": {"Authorization": "x"}}, {"passcode_pin": 1234}, {"credentials": {"user": "me"}}),
    ]
    assert [value for value in values if is_public(value, "map_name")] == []
    ordinary = {"max_tokens": 9, "has_key": True, "api_key": None, "map_name": "8x8", "desc": ["SFFG"]}
    ordinary |= {"renderMode": "rgb_array", "obs_type": "ram", "tasks": ["reach-v3"], "says": ""}
    ordinary |= {"xml_file": "hopper.xml", "domain_name": "walker", "robots": ["Panda"], "split": "train"}
    ordinary |= {"config": {"size": [3, 4.5], "layout_name": "cramped_room"}}
    assert [name for name, value in ordinary.items() if not is_public(value, name)] == []
