"""Runs a command, and turns however it ends into a report and an exit status."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import json
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import TextIO

from envpool_svc.cli import _arguments
from envpool_svc.cli._outcome import FAILED, Failure, Outcome, WrongCall, install_advice, signals_raise
from envpool_svc.common import plain
from envpool_svc.common.remedies import without_remedy
from envpool_svc.errors import EnvPoolError, LimitError

WRONG_CALL = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run `envpool-run`, and return its exit status. With `argv`, the caller gets its process back."""
    with Streams() as streams:
        # argparse ignores a failed write, so its help and version go through `streams`.
        printed = io.StringIO()
        try:
            with contextlib.redirect_stdout(printed):
                options = _arguments.parse(sys.argv[1:] if argv is None else argv)
        except SystemExit as end:
            streams.report(printed.getvalue().rstrip())
            return streams.finish(int(end.code or 0))
        except WrongCall as failure:
            return streams.finish(WRONG_CALL, str(failure))
        if options.json:
            streams.reserve_output(until_exit=argv is None)
        return _run_and_report(options, streams)


def _run_and_report(options: argparse.Namespace, streams: Streams) -> int:
    outcome, error = Outcome(), ""
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        warnings.showwarning = outcome.add_warning
        try:
            with signals_raise():
                # The module is imported only now, so that `--help` and a wrong call are quick.
                name = "check" if options.command == "schema" else options.command
                module = importlib.import_module(f"envpool_svc.cli._{name}")
                getattr(module, options.command)(options, outcome)
        except KeyboardInterrupt as stop:
            number = signal.SIGTERM if stop.args == (signal.SIGTERM,) else signal.SIGINT
            outcome.status, error = 128 + number, f"stopped by {signal.Signals(number).name}"
        except ModuleNotFoundError as missing:
            outcome.status, error = WRONG_CALL, install_advice(missing) or str(missing)
        except (WrongCall, Failure, EnvPoolError, OSError, Warning) as failure:
            outcome.status, error = _explain(failure)

    if options.json:
        outcome.data["warnings"] = [asdict(warning) for warning in outcome.warnings.values()]
        text = json.dumps(outcome.data | ({"error": error} if error else {}))
        # JSON lacks NaN and infinity, so they become null.
        streams.report(json.dumps(json.loads(text, parse_constant=lambda name: None), indent=2))
    if outcome.text and not options.json:
        streams.report("\n\n".join(filter(None, [outcome.text, outcome.warnings_text()])))
    else:
        _print(outcome.warnings_text(), sys.stderr)
    return streams.finish(outcome.status, error)


def _explain(failure: Exception) -> tuple[int, str]:
    # A wrong ENV, or a failed policy in `check`, is found in a worker, and arrives as an EnvError's cause.
    if isinstance(failure.__cause__, WrongCall | LimitError | Failure):
        failure = failure.__cause__
    if isinstance(failure, WrongCall | LimitError):
        return WRONG_CALL, str(failure)
    kind = "" if isinstance(failure, Failure) else f"{type(failure).__name__}: "
    # A remedy tells a program how to carry on, which a command's user cannot do.
    return FAILED, f"{kind}{without_remedy(failure)}\n{install_advice(failure)}".rstrip()


class Streams(contextlib.ExitStack):
    """Writes the report and the errors. A stream that fails does not stop the work."""

    def __enter__(self) -> Streams:
        self._lost = "it is closed" if sys.stdout is None else ""
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            if getattr(sys, name) is None:
                # Otherwise the next file to be opened would get this descriptor, and what envs print with it.
                _discard(number)
                setattr(sys, name, open(number, "w" if number else "r", closefd=False))
        self._output: TextIO = sys.stdout
        return self

    def reserve_output(self, until_exit: bool) -> None:
        """Keep standard output for the report. All that others write there goes to standard error.

        `until_exit` keeps it so, since exit handlers and C's buffers still write after `main` returns.
        """
        sys.stdout.flush()
        self._output = self.enter_context(open(os.dup(1), "w"))  # noqa: SIM115
        self.enter_context(contextlib.redirect_stdout(sys.stderr))
        os.dup2(2, 1)
        if not until_exit:
            self.callback(os.dup2, self._output.fileno(), 1)

    def report(self, text: str) -> None:
        """Print `text`, if there is any, on standard output."""
        error = _print(text, self._output)
        # A broken pipe is a reader that has seen enough, as `head` does.
        if error and not isinstance(error, BrokenPipeError):
            self._lost = error.strerror or str(error)

    def finish(self, status: int, error: str = "") -> int:
        """Print the error, and return the exit status. It is a failure if the report was lost."""
        self.report("")
        if self._lost and not status:
            status, error = FAILED, f"standard output cannot be written: {self._lost}"
        _print(error and f"envpool-run: {error}", sys.stderr)
        return status


def _print(text: str, stream: TextIO) -> OSError | None:
    """Print any text and flush. Return the error if that failed."""
    encoding = stream.encoding or "utf-8"
    try:
        if text:
            print(plain(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()
    except OSError as error:
        # The text is still in the buffer, and Python's own last flush would fail again.
        _discard(stream.fileno())
        return error
    return None


def _discard(descriptor: int) -> None:
    """Point `descriptor`, open or not, at the null device."""
    null = os.open(os.devnull, os.O_RDWR)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)
