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
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from envpool_svc.common import numbered, plain

if TYPE_CHECKING:
    from envpool_svc.engine.relays import WarningRecord

FAILED = 1
WRONG_CALL = 2
# `timeout` and other launchers deliver one request twice: to the process, and to its group.
_ECHO_SECONDS = 1.0
_MAX_KEPT = 2048
_MAX_SHOWN = 20
_KEYWORD = re.compile(r"\b(num_workers|num_envs|min_get|max_restarts|step_timeout|start_timeout)\b(=?)")
_PROVIDED_BY = {
    "ale_py": "envpool-svc[atari]",
    "mujoco": "envpool-svc[mujoco]",
    "pettingzoo": "envpool-svc[pettingzoo]",
    "torchrl": "envpool-svc[torchrl]",
    "pygame": "envpool-svc[video]",
    "imageio": "envpool-svc[video]",
    "imageio_ffmpeg": "envpool-svc[video]",
    "ray": "envpool-svc[ray]",
    "Box2D": "gymnasium[box2d]",
    "minigrid": "minigrid",
}


class WrongCall(Exception):
    """The command line asks for something that cannot be done. The message is all that is shown."""


class Failure(Exception):
    """The run failed outside the pool. The message is all that is shown."""


class Stopped(KeyboardInterrupt):
    """A signal asked the command to end."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@dataclass
class Outcome:
    """What a command has to show. It is filled in as the work goes, so an error leaves the part so far."""

    text: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    status: int = 0
    kept: list[str] = field(default_factory=list)  # A line for each file or dataset that a run has written.


@contextlib.contextmanager
def refusing(flag: str) -> Iterator[None]:
    """Turn an error of the file system into a wrong call that names `flag`."""
    try:
        yield
    except OSError as error:
        raise WrongCall(f"{flag}: {error}") from None


@contextlib.contextmanager
def signals_raise() -> Iterator[None]:
    """Make the signals raise Stopped, so that each `with` block closes what it holds."""
    last = -math.inf

    def stop(number: int, frame: object) -> None:
        nonlocal last
        if time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            raise Stopped(number)

    with _handling(stop):
        yield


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


Update = Callable[[str, float | None, str], None]
"""Takes what is being done, the fraction that is finished if that is known, and a remark."""


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Update]:
    """Show a bar on standard error, and remove it at the end. Printed lines scroll above it."""
    if not sys.stderr.isatty():
        yield lambda doing, fraction, remark: None
        return
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with bars.Progress(
        bars.TextColumn("{task.description}", style="bold", markup=False),
        bars.BarColumn(bar_width=24),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.fields[remark]}", markup=False),
        bars.TimeRemainingColumn(compact=True),
        console=console,
        transient=True,
        refresh_per_second=5,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(plain(doing), total=None, remark="")

        def update(doing: str, fraction: float | None, remark: str) -> None:
            total = None if fraction is None else 1.0
            bar.update(task, description=plain(doing), total=total, completed=fraction or 0, remark=remark)

        yield update


@dataclass
class _WarningCount:
    category: str
    message: str
    filename: str
    lineno: int
    count: int = 0
    workers: list[int] = field(default_factory=list)


class Warnings:
    """A context manager that collects what the warning filters let through. `str()` lists it."""

    def __init__(self) -> None:
        self._groups: dict[tuple[object, ...], _WarningCount] = {}
        self._scope = warnings.catch_warnings()

    def __enter__(self) -> Warnings:
        self._scope.__enter__()
        warnings.showwarning = self._collect
        return self

    def __exit__(self, *exception: Any) -> None:
        self._scope.__exit__(*exception)

    def __len__(self) -> int:
        return len(self._groups)

    def count(self, records: Iterable[WarningRecord]) -> None:
        """Take the counts and workers from a pool, which issues each of its warnings only once.

        Python hides an env's deprecations by default. They are listed unless the user has set filters.
        """
        for record in records:
            place = (record.filename, record.lineno)
            key = _key(record.message, record.category, *place)
            if key in self._groups or not sys.warnoptions:
                name = record.category.__name__
                self._groups[key] = _WarningCount(name, record.message, *place, record.count, record.workers)

    def to_list(self) -> list[dict[str, Any]]:
        """Return the groups as plain JSON."""
        return [asdict(group) for group in self._groups.values()]

    def __str__(self) -> str:
        lines = []
        for group in list(self._groups.values())[:_MAX_SHOWN]:
            times = "once" if group.count == 1 else f"{group.count:,} times"
            where = f" in {numbered('worker', group.workers)}" if group.workers else ""
            lines.append(f"{group.category}, {times}{where}, at {group.filename}:{group.lineno}")
            lines.append(textwrap.indent(group.message, "  "))
        if len(self) > _MAX_SHOWN:
            lines.append(f"{len(self) - _MAX_SHOWN} more warnings are listed with --json.")
        return "\n".join(lines)

    def _collect(self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        text = plain(str(message))
        key = _key(text, category, filename, lineno)
        if key in self._groups or len(self) < _MAX_KEPT:
            self._groups.setdefault(key, _WarningCount(category.__name__, text, filename, lineno)).count += 1


def _key(message: str, category: type, filename: str, lineno: int) -> tuple[object, ...]:
    return category.__name__, filename, lineno, re.sub(r"-?\d[\d.]*(e[-+]?\d+)?", "#", message)


def with_flags(text: str) -> str:
    """Return one of the pool's messages with the command's flags in the place of the pool's keywords."""
    text = text.replace("rollout(..., groups=2)", "--groups 2")
    text = text.replace("concurrent=True", "--concurrent").replace("in_workers=True", "--in-workers")
    return _KEYWORD.sub(lambda found: f"--{found[1].replace('_', '-')}{' ' * (found[2] == '=')}", text)


def install_advice(error: BaseException | None) -> str:
    """Return the install command for the missing package behind `error`, or nothing."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in _PROVIDED_BY:
            return f"{error.name} is not installed. Run: pip install '{_PROVIDED_BY[error.name]}'"
        error = error.__cause__ or error.__context__
    return ""


def user_traceback(error: BaseException) -> str:
    """Return the traceback of `error`, from the first frame that is not this library's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("envpool_svc.", "importlib")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
