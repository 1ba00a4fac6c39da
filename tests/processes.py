"""Runs whole programs, and counts real processes and descriptors."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from tests.templates import TEMPLATES

MARK = "ENVPOOL_TEST_RUN"
ROOT = Path(__file__).parent.parent
_older_pids = set(psutil.pids())  # Those that were there before any test, and still are.


def pool_processes():
    """Return the live processes of pools that this test run started, directly or not."""
    found, pids = set(), set(psutil.pids())
    _older_pids.intersection_update(pids)
    for pid in pids - _older_pids - TEMPLATES.pids:
        # This runs twice a test, and psutil's `cmdline` costs several times a plain read.
        with contextlib.suppress(OSError, psutil.Error), open(f"/proc/{pid}/cmdline", "rb", 0) as command:
            if b"envpool_workers" in command.read():
                process = psutil.Process(pid)
                if process.environ().get(MARK) == os.environ[MARK]:
                    found.add(process)
    return found


def pool_descriptors():
    """Return what this process's pipes, sockets, selectors and anonymous files point to."""
    targets = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            if target.startswith(("pipe:", "socket:", "/memfd:", "anon_inode:[eventpoll]")):
                targets.add(f"{fd} {target}")
    return targets


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def eventually(condition, seconds=10):
    """Return whether `condition` comes true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def start_script(folder, source, **options):
    """Start `source` as a script that can import `tests`."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, script],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def run_script(folder, source, status=0):
    """Run `source` as a script, and return its standard output and error."""
    with start_script(folder, source) as process:
        try:
            out, err = process.communicate(timeout=90)
        finally:
            process.kill()
    assert process.returncode == status, err
    return out, err
