"""Runs a command, and turns however it ends into a report and an exit status."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import math
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from envpool_svc.cli import _arguments
from envpool_svc.cli._advice import install_advice
from envpool_svc.cli._outcome import FAILED, WRONG_CALL, Failure, Outcome, Stopped, WrongCall
from envpool_svc.cli._warnings import Warnings
from envpool_svc.common import plain
from envpool_svc.engine._remedies import without_remedy
from envpool_svc.errors import EnvPoolError, LimitError

# `timeout` and other launchers deliver one request twice: to the process, and to its group.
_ECHO_SECONDS = 1.0


def main(argv: Sequence[str] | None = None) -> int:
    """Run `envpool-run`, and return its exit status. With `argv`, the caller gets its process back."""
    try:
        options = _arguments.parse(sys.argv[1:] if argv is None else argv)
    except SystemExit as end:
        return int(end.code or 0)
    outcome, error = Outcome(), ""
    with contextlib.ExitStack() as undo:
        report = undo.enter_context(_report_stream(options.json, for_good=argv is None))
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        warnings = undo.enter_context(Warnings())
        try:
            with _signals_raise():
                _command(options)(options, outcome, warnings)
        except KeyboardInterrupt as stop:
            number = stop.number if isinstance(stop, Stopped) else signal.SIGINT
            outcome.status, error = 128 + number, f"stopped by {signal.Signals(number).name}"
        except (WrongCall, Failure, EnvPoolError, OSError, Warning) as failure:
            outcome.status, error = _explain(failure)

        if options.json:
            extras = {"warnings": warnings.to_list()} | ({"error": error} if error else {})
            _show(json.dumps(_finite(outcome.data | extras), indent=2), report)
            _show(str(warnings), sys.stderr)
        elif outcome.text:
            _show("\n\n".join(filter(None, [outcome.text, str(warnings)])), report)
        else:
            _show(str(warnings), sys.stderr)
        _show(error and f"envpool-run: {error}", sys.stderr)
    return outcome.status


def _command(options: argparse.Namespace) -> Any:
    # Imported only now, so that `--help` and a wrong call are quick.
    return getattr(importlib.import_module(f"envpool_svc.cli._{options.command}"), options.command)


def _explain(failure: Exception) -> tuple[int, str]:
    # A wrong ENV, or a failed policy in `check`, is found in a worker, and arrives as an EnvError's cause.
    for error in (failure, failure.__cause__):
        if isinstance(error, WrongCall | LimitError):
            return WRONG_CALL, str(error)
    own = next((error for error in (failure, failure.__cause__) if isinstance(error, Failure)), None)
    # A remedy tells a program how to carry on, which a command's user cannot do.
    text = str(own) if own else f"{type(failure).__name__}: {without_remedy(failure)}"
    return FAILED, "\n".join(filter(None, [text, install_advice(failure)]))


def _show(text: str, stream: TextIO) -> None:
    if not text:
        return
    encoding = stream.encoding or "utf-8"
    try:
        print(plain(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        # The reader has gone, as `head` does. This keeps the last flush from complaining.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def _finite(value: Any) -> Any:
    """Return `value` with null for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def _report_stream(exclusive: bool, for_good: bool) -> Iterator[TextIO]:
    """Yield standard output. If `exclusive`, all that others write there goes to standard error.

    `for_good` leaves it so, since exit handlers and C's buffers still write after `main` has returned.
    """
    if not exclusive:
        yield sys.stdout
        return
    sys.stdout.flush()
    with open(os.dup(1), "w") as report, contextlib.redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield report
        finally:
            if not for_good:
                os.dup2(report.fileno(), 1)


@contextlib.contextmanager
def _signals_raise() -> Iterator[None]:
    """Make SIGINT and SIGTERM raise Stopped, so that each `with` block closes what it holds."""
    last = -math.inf

    def stop(number: int, frame: object) -> None:
        nonlocal last
        if time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            raise Stopped(number)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
