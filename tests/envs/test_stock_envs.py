"""The checker finds no fault in envs that are known to be sound."""

import ale_py
import gymnasium
import minigrid
import pytest

from envpool_svc import check_env_specs

gymnasium.register_envs(ale_py)
gymnasium.register_envs(minigrid)


def ids(package):
    return [id for id, spec in gymnasium.registry.items() if str(spec.entry_point).startswith(package)]


# MiniGrid's wheel lacks the images from which its WFC envs reset.
GRIDS = [id for id in ids("minigrid") if "WFC" not in id]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("id", ids("gymnasium.envs") + GRIDS[::12] + ["ALE/Pong-v5", "Breakout-v4"])
def test_no_false_failure(id, tmp_path, monkeypatch):
    # MuJoCo writes a log into the working directory.
    monkeypatch.chdir(tmp_path)
    try:
        env = gymnasium.make(id)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        pytest.skip(str(error))
    with env:
        report = check_env_specs(env, steps=120)
    # BipedalWalker's runs from one seed do differ, by about 0.01, depending on the episodes before them.
    expected = ("No episode ended", *["The seed seems to be ignored"] * id.startswith("BipedalWalker"))
    assert [note for note in report.notes if not note.startswith(expected)] == []
