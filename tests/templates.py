"""Starts a pool's first process as a fork of a template, an interpreter that has made its imports already.

Importing NumPy, Gymnasium and the library is most of the cost of a small pool. The fork becomes a child of
the caller, gets the same descriptors, variables, directory and arguments as a fresh interpreter, and runs the
same program. So the keeper, the fork server and the workers are all real.

A test of what happens before or during those imports needs the marker `fresh_interpreters`.
`pytest --fresh-interpreters` gives it to every test.
"""

import _posixsubprocess
import contextlib
import ctypes
import fcntl
import gc
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import time
import types

_PR_SET_CHILD_SUBREAPER = 36
_READ_AT_START = re.compile(rb"(PYTHON\w*|LANG|LC_\w+|\w+_THREADS)=")
_INHERITED = re.compile(r"^(?:Umask|SigBlk|SigIgn|Cpus_allowed):.*", re.MULTILINE)


class Templates:
    """Starts templates as they are needed. While `is_enabled` is false, pools start as they do for users."""

    def __init__(self):
        self.is_enabled, self.has_torch = True, False
        self._owner, self._path = os.getpid(), list(sys.path)
        self._processes, self._forks = {}, 0

    @property
    def pids(self):
        return {process.pid for process, _ in self._processes.values()}

    @contextlib.contextmanager
    def installed(self):
        """Take over the call with which `subprocess` makes a process, for the programs of pools only."""
        home = (subprocess, "_fork_exec") if sys.version_info >= (3, 11) else (_posixsubprocess, "fork_exec")
        self._fork_exec = getattr(*home)
        setattr(*home, self._start_process)
        try:
            with tempfile.TemporaryDirectory() as self._folder:
                yield
        finally:
            setattr(*home, self._fork_exec)
            for process, _ in self._processes.values():
                process.kill()
                process.wait()

    def _start_process(self, command, *arguments):
        is_pool = "-c" in command and "from envpool_workers" in str(command[command.index("-c") + 1 :][:1])
        if is_pool and self.is_enabled and os.getpid() == self._owner:
            _, _, kept, directory, variables, stdin, _, _, stdout, _, stderr, _, errors, *_ = arguments
            descriptors = {at: at if fd < 0 else fd for at, fd in enumerate((stdin, stdout, stderr))}
            descriptors |= {fd: fd for fd in kept if fd != errors}
            # If the template has failed to import, only the test of templates fails.
            with contextlib.suppress(ConnectionError):
                return self._fork(command, variables, directory, descriptors)
        return self._fork_exec(command, *arguments)

    def _fork(self, command, variables, directory, descriptors):
        """Return the pid of a new child. `descriptors` maps the child's numbers to this process's."""
        interpreter = command[: command.index("-c")]
        program, *arguments = command[len(interpreter) + 1 :]
        with open("/proc/thread-self/status") as status, open("/proc/self/limits") as limits:
            inherited = *_INHERITED.findall(status.read()), limits.read()
        # Two templates take turns, so that pools that are compared differ in their hashes and addresses.
        self._forks += 1
        turn = "torch" if self.has_torch else self._forks % 2
        kind = (*interpreter, *sorted(filter(_READ_AT_START.match, variables)), *inherited, turn)
        variables = dict(os.fsdecode(entry).split("=", 1) for entry in variables)
        if kind not in self._processes:
            self._processes[kind] = self._start(interpreter, variables)
        # The fork's parent exits at once, and for that moment this process adopts orphans.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        try:
            with socket.socket(socket.AF_UNIX) as line:
                line.connect(self._processes[kind][1])
                socket.send_fds(line, [b"."], descriptors.values())
                line.sendall(pickle.dumps((list(descriptors), variables, directory, program, arguments)))
                return int(line.recv(16))
        finally:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))

    def _start(self, interpreter, variables):
        address = os.path.join(self._folder, str(len(self._processes)))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            # Tests know a pool's processes by the word "envpool_workers" in their command lines.
            words = map(str, ("envpool_workers", listener.fileno(), self._owner, self.has_torch))
            command = [*interpreter, __file__, *words, *self._path]
            options = {"stdin": subprocess.DEVNULL, "pass_fds": [listener.fileno()], "env": variables}
            return subprocess.Popen(command, **options), address


TEMPLATES = Templates()


def pool_with_torch(*arguments, **options):
    """Return a pool with `worker_imports=["torch"]`, from a template that has made that import too."""
    from envpool_svc import AsyncEnvPool

    TEMPLATES.has_torch = True
    try:
        return AsyncEnvPool(*arguments, worker_imports=["torch"], **options)
    finally:
        TEMPLATES.has_torch = False


def _import_as_a_pool_does():
    gc.disable()
    from envpool_workers import _ending, _entry  # noqa: F401

    # This must come before the other imports, and only once.
    _ending.prepare()
    _ending.prepare = lambda: None
    from envpool_workers import _preload, _server, _worker  # noqa: F401


def _await_request(listener, caller):
    """Return a request's socket, in a new child of `caller`. The template ends when `caller` has."""
    listener.settimeout(1)
    while os.getppid() == caller:
        try:
            line, _ = listener.accept()
        except TimeoutError:
            continue
        if os.fork():
            line.close()
            os.wait()
        elif os.fork():
            os._exit(0)
        else:
            listener.close()
            deadline = time.monotonic() + 30
            while os.getppid() != caller:
                assert time.monotonic() < deadline, "the caller did not adopt this process"
                time.sleep(0.0005)
            return line
    os._exit(0)


def _become_program(line):
    """Set this process up as the request says, and return the program to run."""
    with line, line.makefile("rb") as request:
        _, received, _, _ = socket.recv_fds(line, 1, 253)
        numbers, variables, directory, program, arguments = pickle.load(request)
        line.sendall(b"%d" % os.getpid())
    # A received descriptor may have the number that another one is to get.
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(moved, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv[:] = ["-c", *arguments]
    return program


if __name__ == "__main__":
    sys.path[:] = sys.argv[5:]
    _import_as_a_pool_does()
    if sys.argv[4] == "True":
        import tensordict  # noqa: F401
    _program = _become_program(_await_request(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3])))
    sys.modules["__main__"] = types.ModuleType("__main__")
    exec(_program, vars(sys.modules["__main__"]))
