"""Runs each contender in a process of its own, its host, which any Python interpreter can provide.

So no contender inherits another's threads or CUDA context, several start at once, and another checkout of the
library can take part. A launcher imports the libraries once, and forks the hosts.
"""

import contextlib
import importlib
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import traceback
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path

_WARM_UP_SECONDS = 0.1
_ANSWER_SECONDS = 180
_CLOSE_SECONDS = 10


class ContenderError(Exception):
    """A contender raised, died or did not answer. The text has its traceback, if there is one."""


class Launcher:
    """A process of the interpreter `python` that forks hosts, in the working directory `folder`."""

    def __init__(self, python: str, folder: str):
        self._line, theirs = multiprocessing.Pipe()
        given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [Path(__file__).parent.parent, *given])),
            # Threads in a caller would compete with its workers, and OpenMP's do not survive a fork.
            "OMP_NUM_THREADS": "1",
            # With torch's default check, a library that looks for a GPU on import keeps forks from using it.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            "PYTHONWARNINGS": "ignore::FutureWarning",
            "RL_LOGGING_LEVEL": "WARNING",  # TorchRL logs two lines for each process.
        }
        with theirs:
            self._process = subprocess.Popen(
                [python, "-m", __name__, str(theirs.fileno())],
                cwd=folder,
                env=variables,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output is for the report.
            )

    def start(self, function: str, arguments: dict, imports=()) -> "Host":
        """Begin to enter the context manager `module.function` of this package. This does not wait."""
        line, theirs = multiprocessing.Pipe()
        with theirs:
            self._line.send((function, arguments, imports))
            reduction.send_handle(self._line, theirs.fileno(), self._process.pid)
        return Host(line)

    def close(self) -> None:
        self._line.close()
        self._process.terminate()
        self._process.wait()


class Host:
    """The caller's end of one contender. Calling it is the contender's `Run`."""

    def __init__(self, line: Connection):
        self._line, self._pid = line, None

    def wait_until_ready(self):
        """Return the result of the contender's first slice, which warms it up."""
        self._pid = self._answer()
        return self._answer()

    def __call__(self, seconds: float) -> float:
        with contextlib.suppress(OSError):  # If the host has ended, `_answer` says so.
            self._line.send(seconds)
        return self._answer()

    def _answer(self):
        try:
            if not self._line.poll(_ANSWER_SECONDS):
                raise ContenderError(f"it gave no answer in {_ANSWER_SECONDS} s")
            error, value = self._line.recv()
        except (EOFError, OSError):
            raise ContenderError("its process ended") from None
        if error:
            raise ContenderError(error)
        return value

    def close(self) -> None:
        """Let the contender close, and then end whatever is left of its process group."""
        if self._line.closed:
            return
        with self._line, contextlib.suppress(OSError):
            self._line.send(None)
            self._line.poll(_CLOSE_SECONDS)
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)


def _host(line: Connection, function: str, arguments: dict) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # A peer's workers then share the host's torch. To import it would take each seconds, and 300 MiB.
    multiprocessing.set_start_method("fork", force=True)
    line.send((None, os.getpid()))
    try:
        with pkgutil.resolve_name(f"benchmarks.{function}")(**arguments) as run:
            line.send((None, run(_WARM_UP_SECONDS)))
            for seconds in iter(line.recv, None):
                line.send((None, run(seconds)))
        line.send((None, None))
    except Exception:
        line.send((traceback.format_exc(), None))


def _launch(requests: Connection) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the hosts.
    while True:
        function, arguments, imports = requests.recv()
        with Connection(reduction.recv_handle(requests)) as line:
            try:
                for name in (*imports, f"benchmarks.{function.partition('.')[0]}"):
                    importlib.import_module(name)
            except Exception:
                line.send((traceback.format_exc(), None))
                continue
            if not os.fork():
                try:
                    requests.close()
                    _host(line, function, arguments)
                finally:
                    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        _launch(Connection(int(sys.argv[1])))
