"""Sets up Python 3.8 with Gym 0.23 and NumPy 1, once, inside the virtual environment that runs the tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGES = ["gym==0.23.1", "numpy<2", "pygame"]
FOLDER = Path(sys.prefix) / "python3.8-gym"


def old_python():
    """Return that interpreter. Without a way to get one, skip the test, or fail it in `.ci/run`."""
    python, stamp = FOLDER / "bin" / "python", FOLDER / "installed"
    if stamp.exists() and stamp.read_text().split() == PACKAGES:
        return str(python)
    shutil.rmtree(FOLDER, ignore_errors=True)
    installed = [shutil.which("python3.8"), *Path.home().glob(".pyenv/versions/3.8.*/bin/python")]
    ways = [[each, "-m", "venv", FOLDER] for each in installed if each]
    for conda in filter(shutil.which, ("micromamba", "conda")):
        channel = ["--override-channels", "-c", "conda-forge"]
        ways.append([conda, "create", "-qy", "-p", FOLDER, *channel, "python=3.8", "pip"])
    # A shim of pyenv is on the PATH even where it does not run.
    if not any(subprocess.run(way, capture_output=True).returncode == 0 for way in ways):
        give_up = pytest.fail if os.environ.get("ENVPOOL_TEST_OLD_PYTHON") == "required" else pytest.skip
        give_up("needs python3.8, pyenv's 3.8, micromamba or conda")
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
    stamp.write_text(" ".join(PACKAGES))
    return str(python)
