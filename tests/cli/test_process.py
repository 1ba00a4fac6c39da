"""What only a real process shows: its imports, streams and signals."""

import contextlib
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys

import pytest

from envpool_svc import ReplayBuffer
from tests.cli.conftest import HERE, arguments, finish, start
from tests.processes import eventually
from tests.templates import torch_imported

ENDLESS = ("--steps", "1e9", "--out", "run")


@pytest.mark.parametrize(
    "words", [["--help"], ["schema", "CartPole-v1"], ["check", "CartPole-v1", "--steps", 9]]
)
def test_torch_is_not_imported(tmp_path, words):
    result = finish(start(tmp_path, *words, python=["-X", "importtime"]))
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.status == 0 and "argparse" in imported and "torch" not in imported


@torch_imported()
def test_json_is_alone_on_standard_output_and_ctrl_c_keeps_what_was_collected(tmp_path):
    (tmp_path / "loud.py").write_text(
        "import atexit, ctypes, sys\n"
        "atexit.register(print, 'at exit')\n"
        "ctypes.CDLL(None).puts(b'buffered in C')\n"
        "print('unredirected', file=sys.__stdout__)\n"
        "act = lambda batch: [0, 0]\n"
    )
    words = (":Counting", "--num-workers", 2, *ENDLESS, "--policy", "loud:act", "--json")
    process = start(tmp_path, *words, says="hello", touches="going", sleep=0.002)
    eventually((tmp_path / "going").exists, 90)
    os.killpg(process.pid, signal.SIGINT)
    result = finish(process)
    printed = ["hello", "hello from C", "at exit", "buffered in C", "unredirected"]
    assert result.status == 130
    assert sorted(result.err.splitlines()) == sorted([*printed, "envpool-run: stopped by SIGINT"])
    steps, kept = result.json["steps"], len(ReplayBuffer.load(tmp_path / "run"))
    assert steps >= 18 and steps - 2 <= kept <= steps


@torch_imported()
def test_a_terminal_gets_a_bar_and_printed_text_stays_text_up_to_sigterm(tmp_path):
    screen, terminal = pty.openpty()
    process = start(tmp_path, ":Counting", *ENDLESS, streams=terminal, sleep=0.002, says="[/x] :smile:")
    os.close(terminal)
    shown, is_signalled = b"", False
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
        while data := reader.read(4096):
            shown += data
            if not is_signalled and re.search(rb"\d steps", shown):
                os.killpg(process.pid, signal.SIGTERM)
                is_signalled = True
    assert finish(process).status == 143
    assert b"Stepping" in shown and b"[/x] :smile: from C" in shown and b"stopped by SIGTERM" in shown
    assert re.search(rf"\n{len(ReplayBuffer.load(tmp_path / 'run')):,} transitions? in run".encode(), shown)


def in_shell(folder, redirection, *words):
    line = shlex.join([sys.executable, "-m", "envpool_svc", *arguments(words, {})])
    return subprocess.run(f"{line} {redirection}", shell=True, cwd=folder, capture_output=True, text=True)


needs_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@pytest.mark.parametrize("redirection", [">&-", pytest.param(">/dev/full", marks=needs_full)])
@pytest.mark.parametrize(
    "words", [["--help"], ["schema", ":Counting", *HERE], ["schema", ":Counting", *HERE, "--json"]]
)
def test_a_lost_report_is_one_line_and_status_1(tmp_path, redirection, words):
    result = in_shell(tmp_path, redirection, *words)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("envpool-run: standard output cannot be written")


@pytest.mark.parametrize("redirection", ["<&- 2>&-", pytest.param("2>/dev/full", marks=needs_full)])
def test_the_report_needs_no_other_stream(tmp_path, redirection):
    result = in_shell(tmp_path, redirection, "schema", ":Missing", "--json")
    assert result.returncode == 2 and "has no 'Missing'" in json.loads(result.stdout)["error"]
