"""The command's standard output and error, either of which may be closed or full."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TextIO

from envpool_svc.cli._outcome import FAILED
from envpool_svc.common import plain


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

    def reserve_output(self, for_good: bool) -> None:
        """Keep standard output for the report. All that others write there goes to standard error.

        `for_good` leaves it so, since exit handlers and C's buffers still write after `main` has returned.
        """
        sys.stdout.flush()
        self._output = self.enter_context(open(os.dup(1), "w"))  # noqa: SIM115
        self.enter_context(contextlib.redirect_stdout(sys.stderr))
        os.dup2(2, 1)
        if not for_good:
            self.callback(os.dup2, self._output.fileno(), 1)

    def report(self, text: str) -> None:
        """Print `text`, if there is any, on standard output."""
        error = _print(text, self._output)
        # A broken pipe is a reader that has seen enough, as `head` does.
        if error and not isinstance(error, BrokenPipeError):
            self._lost = error.strerror or str(error)

    def tell(self, text: str) -> None:
        """Print `text`, if there is any, on standard error."""
        _print(text, sys.stderr)

    def finish(self, status: int, error: str = "") -> int:
        """Print the error, and return the exit status. It is a failure if the report was lost."""
        self.report("")
        if self._lost and not status:
            status, error = FAILED, f"standard output cannot be written: {self._lost}"
        self.tell(error and f"envpool-run: {error}")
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
