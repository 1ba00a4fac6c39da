"""Environments of their own for the agent libraries, whose packages would conflict with the project's.

Each is installed on first use, inside the project's environment. `python -m tests.agents.peers` installs
both, and prints their interpreters.
"""

import fcntl
import hashlib
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path


def openenv_python():
    """Return an interpreter that has OpenEnv's client and server, and nothing of this project."""
    # OpenEnv's full requirements bring Gradio and OpenAI's client. Of verifiers, only the source is read.
    bare = ["--no-deps", "--ignore-requires-python", "openenv==0.10.0", "verifiers==0.4.0"]
    needed = ["fastapi", "fastmcp>=3,<4", "httpx", "requests", "uvicorn", "websockets"]
    return _python("openenv", [needed, bare], sees_project=False)


def trl_python():
    """Return an interpreter that has TRL on top of the project's packages, so that torch is not fetched."""
    return _python("trl", [["trl==1.20.0", f"torch=={version('torch')}"]], sees_project=True)


def _python(name, installs, sees_project):
    folder = Path(sys.prefix, "peers", f"{name}-{hashlib.sha256(repr(installs).encode()).hexdigest()[:8]}")
    python, stamp = folder / "bin" / "python", folder / "installed"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists():
            venv.create(folder, symlinks=True)
            if sees_project:
                (packages,) = folder.glob("lib/*/site-packages")
                line = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
                (packages / "project.pth").write_text(line)
            pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
            for arguments in installs:
                subprocess.run([*pip, *arguments], check=True)
            stamp.touch()
    return str(python)


if __name__ == "__main__":
    print(openenv_python(), trl_python(), sep="\n")
