"""An env whose real one runs in a child process, under another Python."""

from __future__ import annotations

import builtins
import collections
import contextlib
import inspect
import os
import shlex
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from envpool_svc.common import plain
from envpool_svc.envs import _external_child as child
from envpool_svc.envs import moves
from envpool_svc.envs._base import EnvBase
from envpool_svc.errors import EnvError, EnvPoolError, LimitError

Command = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# This runs the first line of standard input. As Python, it is a string and then that call. If a shell reads
# it first, as under `ssh`, the quotes go, which leaves that call and then a comment.
_BOOTSTRAP = r"'exec(input())#\'';exec(input())#'"
_OLD_PYTHON = "ExternalEnv needs Python 3.7 or later, but this is "
_QUOTED_LINES = 40
_LINE_BYTES = 4096
_SECONDS_TO_EXIT = 5


class ExternalEnv(EnvBase):
    """A Gymnasium env whose real one runs in a child process, under another Python.

    That Python needs version 3.7 or later and NumPy, and nothing of this package. The real env may follow
    Gymnasium or the old Gym. Only builtin values, arrays and spaces pass between the two, up to 1 GiB at a
    time. What the env prints goes to standard error. The child ends with `close`, or with this object.

    Args:
        python: an interpreter's path, or a command that ends in one and passes standard input and output
            on, such as `"ssh host python3"`. A command is a string or a list of words.
        env: an id, `package:ID`, `package.module:factory` or `file.py:factory`, as that side sees it.
        kwargs: the keyword arguments of the factory, or of `make` for an id.

    Raises:
        EnvError: the interpreter cannot be run, or the env cannot be built. Any later call raises it too,
            once the child has died.
    """

    def __init__(self, python: Command, env: str, kwargs: Mapping[str, Any] | None = None) -> None:
        self._start(python, env, dict(kwargs or {}), {})

    @classmethod
    def _with_index(cls, python: Command, env: str, /, env_index: int, **kwargs: Any) -> ExternalEnv:
        """Return an env whose factory also gets `env_index`, if it has that parameter."""
        made = cls.__new__(cls)
        made._start(python, env, kwargs, {"env_index": env_index})
        return made

    def _start(self, python: Command, env: str, kwargs: dict[str, Any], optional: dict[str, Any]) -> None:
        if not isinstance(env, str):
            raise TypeError(f"`env` must be a name, such as 'my_tasks:make', not {env!r}.")
        self._process = _ChildProcess(_words(python), env)
        try:
            built = self._process.ask("build", env, kwargs, optional)
        except BaseException:
            self._process.end()
            raise
        self.observation_space, self.action_space = built["observation"], built["action"]
        self.reward_spec, self.metadata = built["reward"], built["metadata"]
        self.render_mode = built["render_mode"]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the real env with `seed` and `options`. The old Gym is seeded through its `seed` method."""
        return self._process.ask("reset", None if seed is None else int(seed), options)

    def step(self, action: Any) -> Any:
        """Take `action` in the real env. The info key `TimeLimit.truncated` splits the old Gym's `done`."""
        return self._process.ask("step", action)

    def render(self) -> Any:
        """Return what the real env renders."""
        return self._process.ask("render")

    def close(self) -> None:
        """Close the real env, and end the child process."""
        self._process.close()

    def has_wrapper_attr(self, name: str) -> bool:
        """Say whether the real env, or any wrapper round it, has the attribute `name`."""
        return self._is_own(name) or self._process.ask("has_attr", name)

    def get_wrapper_attr(self, name: str) -> Any:
        """Return a copy of the real env's attribute `name`. A method becomes a function that calls it."""
        if self._is_own(name):
            return getattr(self, name)
        is_method, value = self._process.ask("get_attr", name)
        return (lambda *args, **kwargs: self._ask_watched("call", name, args, kwargs)) if is_method else value

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set the real env's attribute `name` to `value`. Without `force`, it must exist already."""
        if not (force or self.has_wrapper_attr(name)):
            return False
        self._ask_watched("set_attr", name, value)
        if self._is_own(name):
            setattr(self, name, value)
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the real env's `state_dict()`, with the states of its wrappers and random generators."""
        if (state := self._process.ask("state_dict")) is None:
            raise EnvPoolError(
                f"{self._process.name} cannot be saved, since it runs in another Python. "
                "Give the real env its own `state_dict()` and `load_state_dict(state)`."
            )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` that `state_dict` returned."""
        self._process.ask("load_state_dict", state)

    def _ask_watched(self, *request: Any) -> Any:
        """Make a request that runs the user's code, and pass it on if that code has moved the real env."""
        try:
            return self._process.ask("watched", *request)
        finally:
            if self._process.is_idle() and self._process.ask("has_moved"):
                moves.note_move(self)

    def _is_own(self, name: str) -> bool:
        return name in ("metadata", "render_mode") or (hasattr(ExternalEnv, name) and "np_random" not in name)

    def __str__(self) -> str:
        return f"<ExternalEnv {self._process.name}>"


class _ChildProcess:
    """Starts the child, exchanges messages with it, and passes on what it prints.

    Attributes:
        name: the env and the interpreter, for errors.
        end: ends the child without closing its env. Collecting this object does the same.
    """

    def __init__(self, command: list[str], env: str) -> None:
        self.name = f"{env} in {shlex.join(command)}"
        self._output: collections.deque[str] = collections.deque(maxlen=_QUOTED_LINES)
        self._is_sending = self._is_waiting = False  # One of these stays set if Ctrl-C interrupts a request.
        # A socket takes a whole camera frame in one write, where a pipe holds 64 KiB.
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                self._popen = subprocess.Popen(
                    [*command, "-c", _BOOTSTRAP],
                    stdin=subprocess.PIPE,
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                )
            except OSError as error:
                raise EnvError(f"The interpreter {command[0]!r} cannot be run: {error.strerror}.") from None
            self._replies = open(ours.detach(), "rb")  # noqa: SIM115
        self._requests: Any = self._popen.stdin
        self._relay = threading.Thread(target=_relay, args=(self._popen.stderr, self._output), daemon=True)
        self._relay.start()
        self.end = weakref.finalize(self, _end, self._popen, self._replies, self._relay, os.getpid())
        marker = _marker()
        try:
            with contextlib.suppress(ConnectionError):
                self._send(_program(marker))
            # The command in front of the interpreter may print first.
            for line in self._lines_before(marker):
                _show(line, self._output)
        except (EOFError, ConnectionError):
            raise self._death("as it started") from None

    def ask(self, method: str, *arguments: Any) -> Any:
        """Return the result of a method of `_RealEnv`, or raise its exception."""
        if not self.end.alive:
            raise EnvError(f"{self.name} has been closed, or has died.")
        try:
            request = child.encode(method, arguments, "arguments")
        except child.TooLarge as error:
            raise LimitError(str(error)) from None
        try:
            if self._is_waiting:
                self._skip_old_replies()
            self._send(request)
            kind, value = child.receive(self._replies)
            self._is_waiting = False
        except (EOFError, ConnectionError):
            raise self._death(f"in {method}") from None
        if kind == "error":
            raise self._exception(method, *value)
        return value

    def is_idle(self) -> bool:
        """Say whether the child is alive, and has answered every request."""
        return self.end.alive and not self._is_waiting and self._popen.poll() is None

    def close(self) -> None:
        try:
            if self.is_idle():
                self.ask("close")
        finally:
            self.end()

    def _send(self, data: bytes) -> None:
        self._is_waiting = self._is_sending = True
        self._requests.write(data)
        self._requests.flush()
        self._is_sending = False

    def _skip_old_replies(self) -> None:
        if self._is_sending:
            self.end()
            raise EnvError(f"{self.name} was ended, because a request to it was interrupted half way.")
        marker = _marker()
        self._send(child.encode("echo", [marker], "A marker"))
        collections.deque(self._lines_before(marker), maxlen=0)

    def _lines_before(self, marker: bytes) -> Iterator[bytes]:
        for line in self._replies:
            if before := line.removesuffix(marker):
                yield before
            if line.endswith(marker):
                self._is_waiting = False
                return
        raise EOFError

    def _death(self, when: str) -> EnvError:
        self.end()
        code = self._popen.returncode
        how = f"was killed by {signal.Signals(-code).name}" if -32 < code < 0 else f"exited with code {code}"
        last = self._output[-1] if self._output else ""
        hint = ""
        if when == "as it started" and "numpy" in last:
            hint = " That Python needs NumPy."
        elif when == "as it started" and last.startswith("EOFError"):
            hint = " The command must pass standard input on, as `docker run -i` does."
        return EnvError(f"The process of {self.name} {how} {when}.{hint}{self._quote()}")

    def _exception(self, method: str, classes: list[str], message: str, text: str) -> Exception:
        """Return the real env's exception as one of the nearest builtin class."""
        if method == "build":
            self.end()
            cause = plain(f"{classes[0]}: {message}\n{text}").rstrip()
            return EnvError(f"{self.name} cannot be built. {cause}{self._quote()}")
        if own := {"CannotCross": EnvError, "TooLarge": LimitError}.get(classes[0]):
            return own(f"{self.name}: {plain(message)}{self._quote()}")
        error: Exception = EnvError(f"{classes[0]}: {message}")
        for name in classes[:-2]:
            # Some builtin classes need more arguments than a message.
            with contextlib.suppress(AttributeError, TypeError):
                if name != "Exception" and issubclass(kind := getattr(builtins, name), Exception):
                    error = kind(message if name == classes[0] else f"{classes[0]}: {message}")
                    break
        error.__cause__ = EnvError(f"In {self.name}:\n{plain(text).rstrip()}")
        return error

    def _quote(self) -> str:
        output = plain("".join(self._output.copy())).rstrip()
        return f"\nIts last output was:\n{textwrap.indent(output, '  ')}" if output else ""


def _words(python: Command) -> list[str]:
    if isinstance(python, str) and not os.path.exists(os.path.expanduser(python)):
        python = shlex.split(python)
    words = [os.fspath(word) for word in ([python] if isinstance(python, str | os.PathLike) else python)]
    if not words:
        raise ValueError("`python` is empty. It must be an interpreter, or a command that ends in one.")
    return [os.path.expanduser(words[0]), *words[1:]]


def _marker() -> bytes:
    return f"{os.urandom(16).hex()}\n".encode()


def _program(marker: bytes) -> bytes:
    """Return the child's program as one line. It is an expression, since Python 2's `input` evaluates it."""
    refuse = f"__import__('sys').exit({_OLD_PYTHON!r} + __import__('sys').version)"
    added = inspect.getsource(moves).replace("from __future__ import annotations", "")
    source = f"{inspect.getsource(child)}\n{added}\nserve({marker!r}, watching)"
    run = f"eval(compile({source!a}, '<ExternalEnv>', 'exec'), {{'__name__': 'external_env'}})"
    return f"{refuse} if __import__('sys').version_info < (3, 7) else {run}\n".encode()


def _relay(stream: IO[bytes], output: collections.deque[str]) -> None:
    with stream:
        while line := stream.readline(_LINE_BYTES):
            _show(line, output)


def _show(line: bytes, output: collections.deque[str]) -> None:
    output.append(text := line.decode(errors="replace"))
    # If this failed and ended the thread, the child would block in its next `print`.
    with contextlib.suppress(Exception):
        sys.stderr.write(text)


def _end(popen: subprocess.Popen[bytes], replies: IO[bytes], relay: threading.Thread, owner: int) -> None:
    """End the child. Once its standard input is closed it closes its env, or else its guard kills it."""
    if os.getpid() != owner:
        return  # This is a fork of the process whose env it is.
    assert popen.stdin is not None
    with contextlib.suppress(ConnectionError):
        popen.stdin.close()
    try:
        popen.wait(_SECONDS_TO_EXIT)
    except subprocess.TimeoutExpired:
        os.killpg(popen.pid, signal.SIGKILL)
        popen.wait()
    replies.close()
    if relay is not threading.current_thread():
        relay.join(1)  # A program that the env has started may keep the pipe open for longer.
