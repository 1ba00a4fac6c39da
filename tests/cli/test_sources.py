"""How ENV and the other arguments are read, and how wrong ones are refused."""

import sys

import pytest
import torch

from envpool_svc.cli._arguments import parse
from tests.cli.conftest import HERE, SAMPLES

REFUSALS = [
    (["CartPol-v1", *HERE], "Did you mean 'CartPole-v1'?"),
    (["cartpole-v1", *HERE], "Did you mean 'CartPole-v1'?"),
    (["Pendulum-v9", *HERE], "Did you mean 'Pendulum-v1'?"),
    (["schema", "ALE/Pnog-v5", *HERE], "Did you mean 'ALE/Pong-v5'?"),
    (["Pong-v5", *HERE], "Did you mean 'ALE/Pong-v5'?"),
    (["schema", "pong", *HERE], "Did you mean 'Pong-v4'?"),
    (["schema", "Empty-5x5-v0", *HERE], "Did you mean 'MiniGrid-Empty-5x5-v0'?"),
    (["Qzx-v5", *HERE], "There is no env 'Qzx-v5'.\n"),
    ([f"{'x' * 300}/y.py:make"], "There is no file"),
    ([":Counting", "--trace", "x" * 300], "--trace: "),
    ([":Counting", "--trace", "run", "--out", "run"], "the same file"),
    (["check", ":Counting", "--policy", ""], "names no function"),
    ([":Counting", "--seed", "1.00000000000000000001"], "whole number"),
    ([":Counting", "--seed", "1e999999999"], "whole number"),
    ([":Counting", "--seed", "nan"], "whole number"),
    (["schema", "no_such_package:Env-v0", *HERE], "There is no module 'no_such_package'"),
    (["no_such.module:make", *HERE], "There is no module 'no_such'"),
    (["missing.py:make"], "There is no file 'missing.py'"),
    ([SAMPLES], "sample_envs.py:NAME"),
    ([":Countin"], "Did you mean 'Counting'?"),
    (["check", ":Countin"], "Did you mean 'Counting'?"),
    ([":Counting", "--groups", 2], "--num-envs"),
    ([":Counting", "--num-envs", 2, "--groups", 2, "--min-get", 1], "Leave out --min-get or --groups"),
    ([":Counting", "--num-envs", 2, "--groups", 2, "--in-workers"], "Leave out --in-workers or --groups"),
    ([":not_a_function", *HERE], "must be a function"),
    ([":Counting", "--policy", ":by_indx", *HERE], "Did you mean 'by_index'?"),
    ([":Counting", "--policy", ":Faulty", *HERE], "is a class"),
    ([":Counting", "--policy", "greedy", *HERE], "greedy:NAME"),
    ([":Counting", "--steps", "0"], "at least 1"),
    ([":Counting", "--steps", "1.5"], "whole number"),
    ([":Counting", "--step-timeout", "nan"], "seconds"),
    ([":Counting", "--env-kwargs", "{a: 1}"], "Write one object in JSON"),
    ([":Counting", "--env-kwargs", "[1]"], "not an object"),
    ([":Counting", "--num-workers", 4, "--num-envs", 2], "at least as many envs"),
    ([":Counting", "--num-workers", 0, "--max-restarts", 1], "--max-restarts"),
    ([":Counting", *HERE, "--step-timeout", 1], "need worker processes"),
    ([":Counting", "--num-envs", "1e12"], "too many envs"),
    ([":Counting", "--min-get", 2], "--num-envs"),
    ([":Counting", "--device", "gpu"], "not a device"),
    ([":Counting", "--video", "a.avi"], ".mp4 or .gif"),
    ([":Counting", "--video", "a.gif", "--trace", "./a.gif"], "the same file"),
    ([":Counting", "--trace", "."], "is a directory"),
    ([":Counting", "--trace", SAMPLES / "trace.json"], "--trace: "),
    ([":blind", "--video", "a.gif", *HERE], "`render_mode` argument"),
    ([":Counting", "--cluster-resources", "{}"], "needs --cluster ray"),
    ([":Counting", "--cluster", "ray", "--cluster-resources", '{"CPU": -1}'], "cluster_resources['CPU']"),
    ([], "ENV"),
]


@pytest.mark.parametrize(("words", "expected"), REFUSALS, ids=lambda value: str(value)[-30:])
def test_a_wrong_call_is_status_2_with_no_traceback(command, tmp_path, words, expected):
    result = command(*words, status=2)
    assert expected in result.err and "Traceback" not in result.err
    assert result.out == "" and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words",
    [
        ["~nosuchuser/x"],
        ["check", "~nosuchuser/x.py:make"],
        [":Counting", *HERE, "--policy", "~nosuchuser/x"],
        [":Counting", *HERE, "--policy", "~nosuchuser/x.py:act"],
        *([":Counting", flag, "~nosuchuser/x.gif"] for flag in ("--out", "--trace", "--video")),
    ],
)
def test_an_unknown_users_home_is_one_line(command, tmp_path, words):
    (line,) = command(*words, status=2).err.splitlines()
    assert "~nosuchuser/x" in line and "unknown user" in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "number"),
    [("9_007_199_254_740_993", 2**53 + 1), ("+9007199254740993.0", 2**53 + 1), ("1e23", 10**23), ("0", 0)],
)
def test_a_whole_number_is_exact(text, number):
    assert parse(["CartPole-v1", "--seed", text]).seed == number


def test_an_id_of_a_known_package_needs_no_import(command):
    assert command("schema", "Pong-v4", "--json").json["keys"]["observation"]["shape"] == [210, 160, 3]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu(command):
    assert "needs CUDA" in command(":Counting", "--device", "cuda", "--json", status=2).json["error"]


@pytest.mark.parametrize(
    ("env", "package", "extra"),
    [("Hopper-v5", "mujoco", "mujoco"), ("PongNoFrameskip-v4", "ale_py", "atari")],
)
def test_a_missing_extra_names_its_install_command(command, tmp_path, monkeypatch, env, package, extra):
    (tmp_path / f"{package}.py").write_text(f"raise ModuleNotFoundError('absent', name={package!r})")
    monkeypatch.syspath_prepend(tmp_path)
    err = command("schema", env, status=2).err
    assert f"pip install 'envpool-svc[{extra}]'" in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("package", "extra", "words"),
    [("h5py", "minari", ["--minari", "a-v0"]), ("imageio_ffmpeg", "video", ["--video", "a.mp4"])],
)
def test_an_option_names_its_missing_extra(command, tmp_path, monkeypatch, package, extra, words):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install 'envpool-svc[{extra}]'" in command(":Counting", *words, status=2).err
    assert not list(tmp_path.iterdir())
    monkeypatch.undo()


@pytest.mark.parametrize("name", ["my maze-v1.2.py", "random.py"])
def test_a_file_imports_its_siblings_once_and_not_in_the_parent(command, tmp_path, name):
    folder = tmp_path / "my envs"
    folder.mkdir()
    (folder / "walls.py").write_text("import os\nopen('imports', 'a').write(f'{os.getpid()}\\n')")
    (folder / name).write_text("import walls, gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')")
    before = list(sys.path)
    assert command(f"my envs/{name}:make", "--num-workers", 2, "--steps", 3, "--json").json["steps"] == 3
    assert len((tmp_path / "imports").read_text().split()) == 1
    assert "walls" not in sys.modules and sys.path == before


@pytest.mark.parametrize("env", ["pkg.envs:make", "pkg.envs:Mine-v0", "pkg.envs:Mine"])
def test_a_package_in_the_current_directory(command, tmp_path, env):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/envs.py").write_text(
        "import gymnasium\n"
        "from gymnasium.envs.classic_control import CartPoleEnv as make\n"
        "gymnasium.register('Mine-v0', make)\n"
    )
    assert command("schema", env, "--json").json["keys"]["observation"]["shape"] == [4]
    assert "pkg" not in sys.modules


def test_a_broken_import_is_a_failed_run_with_its_line(command, tmp_path):
    (tmp_path / "broken.py").write_text("\nimport no_such_dependency\n")
    err = command("broken.py:make", status=1).err
    assert 'broken.py", line 2' in err and "no_such_dependency" in err
