"""What every command shares: how it ends, and its signals, progress bar, warnings and advice."""

from __future__ import annotations

import contextlib
import math
import re
import signal
import sys
import textwrap
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from envpool_svc.common import numbered, plain

if TYPE_CHECKING:
    from envpool_svc.engine.relays import WarningRecord

FAILED = 1
# `timeout` and other launchers deliver one request twice: to the process, and to its group.
_ECHO_SECONDS = 1.0
_MAX_KEPT = 2048
_MAX_SHOWN = 20
_KEYWORD = re.compile(r"\b(num_workers|num_envs|min_get|max_restarts|step_timeout|start_timeout)\b(=?)")
# What to install, and the modules that it provides.
_PACKAGES = {
    "envpool-svc[atari]": ("ale_py",),
    "envpool-svc[video]": ("pygame", "imageio", "imageio_ffmpeg"),
    "envpool-svc[minari]": ("minari", "h5py", "PIL"),
    "envpool-svc[serve]": ("websockets",),
    **{f"envpool-svc[{name}]": (name,) for name in ("mujoco", "pettingzoo", "torchrl", "ray")},
    "gymnasium[box2d]": ("Box2D",),
    "minigrid": ("minigrid",),
}


class WrongCall(Exception):
    """The command line asks for something that cannot be done. The message is all that is shown."""


class Failure(Exception):
    """The run failed outside the pool. The message is all that is shown."""


@dataclass
class WarningCount:
    """One distinct warning, with the fields that `--json` gives it."""

    category: str
    message: str
    filename: str
    lineno: int
    count: int = 0
    workers: list[int] = field(default_factory=list)

    @property
    def key(self) -> tuple[object, ...]:
        """Warnings that differ only in their numbers have the same key."""
        return self.category, self.filename, self.lineno, re.sub(r"-?\d[\d.]*(e[-+]?\d+)?", "#", self.message)

    def __str__(self) -> str:
        times = "once" if self.count == 1 else f"{self.count:,} times"
        where = f" in {numbered('worker', self.workers)}" if self.workers else ""
        title = f"{self.category}, {times}{where}, at {self.filename}:{self.lineno}"
        return f"{title}\n{textwrap.indent(self.message, '  ')}"


@dataclass
class Outcome:
    """What a command has to show. It is filled in as the work goes, so an error leaves the part so far."""

    text: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    status: int = 0
    kept: list[str] = field(default_factory=list)  # A line for each file or dataset that a run has written.
    warnings: dict[tuple[object, ...], WarningCount] = field(default_factory=dict)

    def add_warning(
        self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        """Count a warning that the filters have let through. This replaces `warnings.showwarning`."""
        warning = WarningCount(category.__name__, plain(str(message)), filename, lineno)
        if warning.key in self.warnings or len(self.warnings) < _MAX_KEPT:
            self.warnings.setdefault(warning.key, warning).count += 1

    def add_pool_warnings(self, records: Iterable[WarningRecord]) -> None:
        """Take the counts and workers from a pool, which issues each of its warnings only once.

        Python hides an env's deprecations by default. They are listed unless the user has set filters.
        """
        for record in records:
            fields: dict[str, Any] = {**vars(record), "category": record.category.__name__}
            warning = WarningCount(**fields)
            if warning.key in self.warnings or not sys.warnoptions:
                self.warnings[warning.key] = warning

    def warnings_text(self) -> str:
        """Return the warnings as the report lists them."""
        lines = list(map(str, self.warnings.values()))
        if len(lines) > _MAX_SHOWN:
            lines[_MAX_SHOWN:] = [f"{len(lines) - _MAX_SHOWN} more warnings are listed with --json."]
        return "\n".join(lines)


@contextlib.contextmanager
def user_code(headline: str) -> Iterator[None]:
    """Turn an exception of the user's code into a Failure, with `headline`. It is also a decorator."""
    try:
        yield
    except WrongCall:
        raise
    except (Exception, SystemExit) as error:
        raise Failure(f"{headline}\n{user_traceback(error)}") from error


@contextlib.contextmanager
def refusing(flag: str) -> Iterator[None]:
    """Turn an error of the file system into a wrong call that names `flag`."""
    try:
        yield
    except OSError as error:
        raise WrongCall(f"{flag}: {error}") from None


def signals_raise() -> contextlib.AbstractContextManager[None]:
    """Make the signals raise KeyboardInterrupt with their number, so that each `with` block ends."""
    last = -math.inf

    def stop(number: int, frame: object) -> None:
        nonlocal last
        if time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt(number)

    return _handling(stop)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold the signals until the block ends, so that it cannot leave a file half-written."""
    held: list[int] = []
    try:
        with _handling(lambda number, frame: held.append(number)):
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


@contextlib.contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[str, float], None]]:
    """Show a bar on standard error. Yield the function that sets its text and the finished fraction."""
    if not sys.stderr.isatty():
        yield lambda text, fraction: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda text, fraction: bar.update(task, description=text, total=1, completed=fraction)


def with_flags(text: str) -> str:
    """Return one of the pool's messages with the command's flags in the place of the pool's keywords."""
    text = text.replace("rollout(..., groups=2)", "--groups 2")
    text = text.replace("concurrent=True", "--concurrent").replace("in_workers=True", "--in-workers")
    return _KEYWORD.sub(lambda found: f"--{found[1].replace('_', '-')}{' ' * (found[2] == '=')}", text)


def install_advice(error: BaseException | None) -> str:
    """Return the install command for the missing package behind `error`, or nothing."""
    while error is not None:
        for package, modules in _PACKAGES.items():
            if isinstance(error, ModuleNotFoundError) and error.name in modules:
                return f"{error.name} is not installed. Run: pip install '{package}'"
        error = error.__cause__ or error.__context__
    return ""


def user_traceback(error: BaseException) -> str:
    """Return the traceback of `error`, from the first frame that is not this library's."""
    frames, skipped = error.__traceback__, ("envpool_svc.", "importlib", "contextlib")
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(skipped):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
