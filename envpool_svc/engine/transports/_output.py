"""Reads what the workers print, and shows it in the caller's process without the repeats of start-up."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import os
import re
import selectors
import sys
import threading
import uuid
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple, cast

from envpool_svc.process.system import pipe

LOG = "log"
"""In the place of a stream, the library's logger."""

_MAX_REMEMBERED = 8192
_LONGEST_LINE = 1 << 16
_TAIL_LINES, _TAIL_WIDTH = 30, 400
_READS_TO_DRAIN = 32
# The lines of faulthandler's output that show our own frames or, from Python 3.14, the C stack.
OWN_FRAME = re.compile(
    r'  File "(.*/envpool_(workers|svc/runner|svc/process)/.*", line \d+|<string>", line 1) in '
    r"|Current thread's C stack trace|  Binary file \""
)


class Printed(NamedTuple):
    stream: str  # "stdout", "stderr" or LOG.
    lines: list[str]
    builder: int | None = None  # Identifies the process that printed them, while it builds its envs.


class Console:
    """Shows lines. One that is printed during building appears as often as any one process printed it."""

    def __init__(self) -> None:
        # For each recent stream and line: how often each builder has printed it, and under None the most.
        self._counts: Callable[[int], Counter[int | None]] = functools.lru_cache(_MAX_REMEMBERED)(
            lambda key: Counter()
        )

    def show(self, printed: Printed) -> None:
        stream, lines, builder = printed
        if stream == LOG:
            logging.getLogger("envpool_svc").warning("".join(lines))
            return
        text = "".join(line for line in lines if not builder or self._is_new(builder, hash((stream, line))))
        # The caller's stream may be closed or missing. The pipes must be emptied all the same.
        with contextlib.suppress(Exception):
            target = getattr(sys, stream)
            encoding = getattr(target, "encoding", None) or "utf-8"
            target.write(text.encode(encoding, "backslashreplace").decode(encoding))
            target.flush()

    def _is_new(self, builder: int, key: int) -> bool:
        counts = self._counts(key)
        counts[builder] += 1
        is_new = counts[builder] > counts[None]
        counts[None] += is_new
        return is_new


class ProcessOutput:
    """The output of one process."""

    def __init__(self) -> None:
        self.builder: int | None = uuid.uuid4().int
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self.unfinished: dict[io.FileIO, bytes] = {}  # For each open pipe, what follows its last whole line.


class OutputRelay:
    """A thread that empties the workers' pipes into `sink`, whatever the caller does, so that none blocks."""

    def __init__(self, sink: Callable[[Printed], None]) -> None:
        self._sink = sink
        self._lock = threading.RLock()
        self._selector = selectors.DefaultSelector()
        self._stopped, self._stop = pipe()
        self._selector.register(self._stopped, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="envpool-output", daemon=True)
        self._thread.start()

    def open(self, output: ProcessOutput) -> list[io.FileIO]:
        """Return the files to be a process's standard output and error. The caller closes them."""
        ends = []
        for name in ("stdout", "stderr"):
            read, write = pipe()
            os.set_blocking(read.fileno(), False)
            with self._lock:
                read.name, output.unfinished[read] = name, b""
                self._selector.register(read, selectors.EVENT_READ, output)
            ends.append(write)
        return ends

    def drain(self, output: ProcessOutput) -> str:
        """Pass on what a process has printed up to this moment, and return its last lines."""
        with self._lock:
            for file in list(output.unfinished):
                for _ in range(_READS_TO_DRAIN):
                    if not self._read(output, file):
                        break
            unfinished = [_decode(rest[-_TAIL_WIDTH:]) for rest in output.unfinished.values()]
            return "\n".join(filter(None, [*output.tail, *unfinished]))

    def close(self) -> None:
        """Pass on what is left, and stop."""
        self._stop.write(b"x")
        # The garbage collector may close a pool from any thread, this one included.
        if threading.current_thread() is not self._thread:
            self._thread.join(2)

    def _run(self) -> None:
        while self._stopped not in (ready := {key.fileobj: key.data for key, _ in self._selector.select()}):
            with self._lock:
                for file, output in ready.items():
                    self._read(output, cast(io.FileIO, file))
        with self._lock, self._selector, self._stopped, self._stop:
            for output in {key.data for key in self._selector.get_map().values() if key.data}:
                self.drain(output)
                for file in list(output.unfinished):
                    self._take(output, file, b"")

    def _read(self, output: ProcessOutput, file: io.FileIO) -> bool:
        """Read from a pipe once, and say whether it had anything."""
        data = file.read(_LONGEST_LINE) if file in output.unfinished else None
        if data is not None:
            self._take(output, file, data)
        return bool(data)

    def _take(self, output: ProcessOutput, file: io.FileIO, data: bytes) -> None:
        """Pass on the lines that `data` completes. No data is the end of the pipe."""
        rest = output.unfinished[file]
        parts = (rest + (data or b"\n" * bool(rest))).splitlines(keepends=True)
        is_cut = data and not data.endswith((b"\n", b"\r")) and len(parts[-1]) <= _LONGEST_LINE
        output.unfinished[file] = parts.pop() if is_cut else b""
        if lines := list(map(_decode, parts)):
            # A crash prints so many frames of ours that they would push out the rest.
            kept = [line for line in lines if not OWN_FRAME.match(line)]
            output.tail.extend(line[:_TAIL_WIDTH].rstrip() for line in kept[-_TAIL_LINES:])
            self._sink(Printed(str(file.name), lines, output.builder))
        if not data:
            del output.unfinished[file]
            self._selector.unregister(file)
            file.close()


def _decode(line: bytes) -> str:
    return line.decode(errors="backslashreplace")
