"""Starts a pool's first process as a fork of a template, an interpreter that has made its imports already.

Importing NumPy, Gymnasium and the library is most of the cost of a small pool. The fork becomes a child of
the caller, gets the same descriptors, variables, directory and arguments as a fresh interpreter, and runs the
same program. So the keeper, the fork server and the workers are all real.

A test of what happens before or during those imports needs the marker `fresh_interpreters`.
`pytest --fresh-interpreters` gives it to every test.

Importing torch takes seconds. Under `torch_imported`, pools and other Python programs start with that done.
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
_READ_AT_START = re.compile(r"PYTHON\w*|LANG|LC_\w+|\w+_THREADS")
_INHERITED = re.compile(r"^(?:Umask|SigBlk|SigIgn|Cpus_allowed):.*", re.MULTILINE)


class Templates:
    """Starts templates as they are needed. While `is_enabled` is false, pools start as they do for users."""

    def __init__(self):
        self.is_enabled = self.has_torch = False
        self._owner, self._path = os.getpid(), list(sys.path)
        self._processes, self._forks = {}, 0

    @property
    def pids(self):
        return {process.pid for process, _ in self._processes.values()}

    @contextlib.contextmanager
    def installed(self):
        """Take over the call with which `subprocess` makes a process, for what can start from a template."""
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
        is_program = self.has_torch and command[0] == sys.executable and __file__ not in command
        if (self.is_enabled if is_pool else is_program) and os.getpid() == self._owner:
            _, _, kept, directory, variables, stdin, _, _, stdout, _, stderr, _, errors, *rest = arguments
            _, has_own_session, *_ = rest
            descriptors = {at: at if fd < 0 else fd for at, fd in enumerate((stdin, stdout, stderr))}
            descriptors |= {fd: fd for fd in kept if fd != errors}
            if variables is None:
                variables = [b"%s=%s" % pair for pair in os.environb.items()]
            variables = dict(os.fsdecode(entry).split("=", 1) for entry in variables)
            command, split = list(map(os.fsdecode, command)), command.index("-c") if is_pool else 1
            request = list(descriptors), variables, directory or os.getcwd(), has_own_session, command[split:]
            # If the template has failed to import, only the test of templates fails.
            with contextlib.suppress(ConnectionError):
                return self._fork(self._address(is_pool, command[:split], variables), descriptors, request)
        return self._fork_exec(command, *arguments)

    def _address(self, is_pool, interpreter, variables):
        """Return where a template listens that has started as this interpreter would."""
        with open("/proc/thread-self/status") as status, open("/proc/self/limits") as limits:
            inherited = *_INHERITED.findall(status.read()), limits.read()
        # Two templates take turns, so that pools that are compared differ in their hashes and addresses.
        self._forks += 1
        turn = "torch" if self.has_torch else self._forks % 2
        if not is_pool:  # Each fork adds its own path.
            variables = {name: value for name, value in variables.items() if name != "PYTHONPATH"}
        read = sorted(pair for pair in variables.items() if _READ_AT_START.fullmatch(pair[0]))
        if (kind := (is_pool, *interpreter, *read, *inherited, turn)) not in self._processes:
            self._processes[kind] = self._start(is_pool, interpreter, variables)
        return self._processes[kind][1]

    def _fork(self, address, descriptors, request):
        """Return the pid of a new child. `descriptors` maps the child's numbers to this process's."""
        # The fork's parent exits at once, and for that moment this process adopts orphans.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        try:
            with socket.socket(socket.AF_UNIX) as line:
                line.connect(address)
                socket.send_fds(line, [b"."], descriptors.values())
                line.sendall(pickle.dumps(request))
                return int(line.recv(16))
        finally:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))

    def _start(self, is_pool, interpreter, variables):
        address = os.path.join(self._folder, str(len(self._processes)))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            # Tests know a pool's processes by the word "envpool_workers" in their command lines.
            role = "envpool_workers" if is_pool else "program"
            words = map(str, (role, listener.fileno(), self._owner, self.has_torch))
            command = [*interpreter, __file__, *words, *self._path]
            options = {"stdin": subprocess.DEVNULL, "pass_fds": [listener.fileno()], "env": variables}
            return subprocess.Popen(command, **options), address


TEMPLATES = Templates()


@contextlib.contextmanager
def torch_imported():
    """Start pools, and programs of `sys.executable`, with torch imported. This is also a decorator.

    It is not for a test of imports, of interpreter options or of unseeded global generators.
    """
    before, TEMPLATES.has_torch = TEMPLATES.has_torch, True
    try:
        yield
    finally:
        TEMPLATES.has_torch = before


@torch_imported()
def pool_with_torch(*arguments, **options):
    """Return a pool with `worker_imports=["torch"]`, from a template that has made that import too."""
    from envpool_svc import AsyncEnvPool

    return AsyncEnvPool(*arguments, worker_imports=["torch"], **options)


def _import_as_a_pool_does():
    from envpool_workers import _ending, _entry  # noqa: F401

    # This must come before the other imports, and only once.
    _ending.prepare()
    _ending.prepare = lambda: None
    from envpool_workers import _preload, _server, _worker  # noqa: F401


def _import_as_a_script_does():
    from envpool_svc import AsyncEnvPool, ReplayBuffer  # noqa: F401

    # Otherwise each fork spends a second at its exit on collecting torch's objects.
    gc.freeze()
    gc.enable()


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
    """Set this process up as the request says, and return the interpreter's arguments."""
    with line, line.makefile("rb") as request:
        _, received, _, _ = socket.recv_fds(line, 1, 253)
        numbers, variables, directory, has_own_session, arguments = pickle.load(request)
        if has_own_session:
            os.setsid()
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
    return arguments


def _run(arguments, own_path):
    """Do what `python *arguments` does, for `-c`, `-m` or a file."""
    first, *rest = arguments
    folder = {"-c": "", "-m": os.getcwd()}.get(first, os.path.dirname(os.path.realpath(first)))
    sys.path[:] = [folder, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), *own_path]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        import runpy  # A pool's processes must not find it imported.

        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        exec(rest[0], vars(main))
    else:
        sys.argv[:], main.__file__ = arguments, os.path.abspath(first)
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    gc.disable()
    _own_path, sys.path[:] = sys.path[1:], sys.argv[5:]
    _import_as_a_script_does() if sys.argv[1] == "program" else _import_as_a_pool_does()
    if sys.argv[4] == "True":
        import tensordict  # noqa: F401
    _line = _await_request(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
    _run(_become_program(_line), _own_path)
