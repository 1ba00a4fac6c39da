"""What only a real process shows: its imports, streams and signals."""

import contextlib
import os
import pty
import signal

import pytest

from envpool_svc import ReplayBuffer
from tests.cli.conftest import finish, start
from tests.processes import eventually


@pytest.mark.parametrize("words", [["--help"], ["schema", "CartPole-v1"], ["check", "CartPole-v1"]])
def test_torch_is_not_imported(tmp_path, words):
    result = finish(start(tmp_path, *words, python=["-X", "importtime"]))
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.status == 0 and "argparse" in imported and "torch" not in imported


def test_json_is_alone_on_standard_output(tmp_path):
    (tmp_path / "loud.py").write_text(
        "import atexit, ctypes, sys\n"
        "atexit.register(print, 'at exit')\n"
        "ctypes.CDLL(None).puts(b'buffered in C')\n"
        "def act(batch):\n"
        "    print('acting', file=sys.__stdout__)\n"
        "    return [0, 0]\n"
    )
    words = (":Counting", "--num-workers", 2, "--steps", 4, "--policy", "loud:act", "--json")
    result = finish(start(tmp_path, *words, says="hello"))
    assert (result.status, result.json["steps"]) == (0, 4)
    for line in ("hello", "hello from C", "at exit", "buffered in C"):
        assert result.err.splitlines().count(line) == 1
    assert result.err.count("acting") == 2


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_keeps_what_was_collected(tmp_path, number, status):
    words = (":Counting", "--num-workers", 2, "--steps", "1e9", "--out", "run", "--json")
    process = start(tmp_path, *words, touches="going", sleep=0.002)
    eventually((tmp_path / "going").exists, 60)
    os.killpg(process.pid, number)
    result = finish(process)
    assert (result.status, result.err) == (status, f"envpool-run: stopped by {number.name}\n")
    steps, kept = result.json["steps"], len(ReplayBuffer.load(tmp_path / "run"))
    assert steps >= 18 and steps - 2 <= kept <= steps


def test_a_terminal_gets_a_bar_and_printed_text_stays_text(tmp_path):
    screen, terminal = pty.openpty()
    process = start(tmp_path, ":Counting", "--steps", 60, streams=terminal, sleep=0.01, says="[/x] :smile:")
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
        while data := reader.read(4096):
            shown += data
    assert finish(process).status == 0
    assert b"Stepping" in shown and b"[/x] :smile: from C" in shown and b"60 in" in shown
