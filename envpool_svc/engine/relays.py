"""Shows the workers' printed output, warnings and log records in the parent, without repeats."""

from __future__ import annotations

import codecs
import contextlib
import io
import logging
import os
import re
import selectors
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from envpool_svc.common import NOTICE_MARK, issue, plain
from envpool_svc.process.logs import handler_signature
from envpool_svc.protocol.messages import Logged, Warned

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")
_MAX_REMEMBERED = 8192
_LONGEST_LINE = 1 << 16
_TAIL_LINES = 30
_TAIL_WIDTH = 400
_C_STACK = ("Current thread's C stack trace", '  Binary file "')
_OWN_FRAME = re.compile(
    r'  File "(.*/envpool_(workers|svc/runner|svc/process)/.*", line \d+|<string>", line 1) in '
)
_READS_TO_DRAIN = 32
_MERGED = " while building"  # This ends the name of a stream whose lines may be merged.
_MAX_RECORDS = 2048
_substitute_categories: dict[tuple[str, str], type[Warning]] = {}


def is_own_frame(line: str) -> bool:
    """Whether a line of faulthandler's output shows the worker's own code, and not the user's."""
    return _OWN_FRAME.match(line) is not None


def pipe() -> tuple[io.FileIO, io.FileIO]:
    """Return a pipe's ends as files, which close themselves if an interrupt loses them."""
    # This is one call in C, so that no interrupt falls between making the descriptors and owning them.
    read, write = map(io.FileIO, os.pipe(), "rw")
    return read, write


class Printer:
    """The output of one process."""

    def __init__(self) -> None:
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self.streams: list[_Stream] = []
        self.is_building = True


def show(stream: str, text: str) -> None:
    """Write to this process's `stdout` or `stderr`."""
    # The caller's stream may be closed or missing. The pipes must be emptied all the same.
    with contextlib.suppress(Exception):
        target = getattr(sys, stream.removesuffix(_MERGED))
        encoding = getattr(target, "encoding", None) or "utf-8"
        target.write(text.encode(encoding, "backslashreplace").decode(encoding))
        target.flush()


class Repeats:
    """Merges lines printed during building, so that each appears as often as any one process printed it."""

    def __init__(self) -> None:
        # For each recent line: how often it was shown (under None), and printed by each printer.
        self._counts: OrderedDict[int, dict[object, int]] = OrderedDict()

    def drop(self, printer: object, stream: str, lines: Iterable[str]) -> list[str]:
        """Return those of `lines` that are to be shown."""
        if not stream.endswith(_MERGED):
            return list(lines)
        return [line for line in lines if self._is_new(printer, hash((stream, line)))]

    def _is_new(self, printer: object, key: int) -> bool:
        counts = self._counts.setdefault(key, {None: 0})
        self._counts.move_to_end(key)
        if len(self._counts) > _MAX_REMEMBERED:
            self._counts.popitem(last=False)
        counts[printer] = printed = counts.get(printer, 0) + 1
        if printed <= counts[None]:
            return False
        counts[None] = printed
        return True


class _Stream:
    def __init__(self, printer: Printer, name: str, file: io.FileIO) -> None:
        self.printer, self.name, self.file = printer, name, file
        self.decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self.unfinished = ""


class OutputRelay:
    """A thread that empties the workers' pipes, whatever the caller is doing, so that none blocks.

    Args:
        sink: takes the name of a stream and its lines that are no repeats, which are otherwise shown.
    """

    def __init__(self, sink: Callable[[str, list[str]], None] | None = None) -> None:
        self._sink = sink or (lambda stream, lines: show(stream, "".join(lines)))
        self._repeats = Repeats()
        self._lock = threading.RLock()
        self._selector = selectors.DefaultSelector()
        self._stopped, self._stop = pipe()
        self._selector.register(self._stopped, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="envpool-output", daemon=True)
        self._thread.start()

    def open(self, printer: Printer) -> list[io.FileIO]:
        """Return the files to be a process's standard output and error. The caller closes them."""
        ends = []
        for name in ("stdout", "stderr"):
            read, write = pipe()
            os.set_blocking(read.fileno(), False)
            printer.streams.append(stream := _Stream(printer, name, read))
            with self._lock:
                self._selector.register(read, selectors.EVENT_READ, stream)
            ends.append(write)
        return ends

    def stop_merging(self, printer: Printer) -> None:
        """Show every line that a worker prints from now on, because it has built its envs."""
        with self._lock:
            self._drain(printer.streams)
            printer.is_building = False

    def tail(self, printer: Printer) -> str:
        """Return the last lines that a process printed, up to this moment."""
        with self._lock:
            self._drain(printer.streams)
            lines = [*printer.tail, *(stream.unfinished[-_TAIL_WIDTH:] for stream in printer.streams)]
        return "\n".join(line for line in lines if line)

    def close(self) -> None:
        """Show what is left, and stop."""
        self._stop.write(b"x")
        # The garbage collector may close a pool from any thread, this one included.
        if threading.current_thread() is not self._thread:
            self._thread.join(2)

    def _run(self) -> None:
        while all(streams := [key.data for key, _ in self._selector.select()]):
            with self._lock:
                for stream in streams:
                    self._read(stream)
        with self._lock, self._selector, self._stopped, self._stop:
            self._drain(streams := [key.data for key in self._selector.get_map().values() if key.data])
            for stream in streams:
                self._end(stream)

    def _drain(self, streams: list[_Stream]) -> None:
        for stream in streams:
            for _ in range(_READS_TO_DRAIN):
                if not self._read(stream):
                    break

    def _read(self, stream: _Stream) -> bool:
        data = None if stream.file.closed else stream.file.read(_LONGEST_LINE)
        if data == b"":
            self._end(stream)
        if not data:
            return False
        text = stream.unfinished + stream.decoder.decode(data)
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        lines, stream.unfinished = _LINE.findall(text, 0, end), text[end:]
        if len(stream.unfinished) > _LONGEST_LINE:
            lines.append(stream.unfinished)
            stream.unfinished = ""
        self._show(stream, lines)
        return True

    def _end(self, stream: _Stream) -> None:
        if stream.file.closed:
            return
        if rest := stream.unfinished + stream.decoder.decode(b"", final=True):
            self._show(stream, [rest + "\n"])
        stream.unfinished = ""
        self._selector.unregister(stream.file)
        stream.file.close()

    def _show(self, stream: _Stream, lines: list[str]) -> None:
        # A crash prints our own frames and, from Python 3.14, its C stack. Those would push out the rest.
        kept = [line for line in lines if not (line.startswith(_C_STACK) or is_own_frame(line))]
        stream.printer.tail.extend(line[:_TAIL_WIDTH].rstrip() for line in kept[-_TAIL_LINES:])
        name = stream.name + _MERGED if stream.printer.is_building else stream.name
        if new := self._repeats.drop(stream.printer, name, lines):
            self._sink(name, new)


@dataclass
class WarningRecord:
    """One distinct warning: its `category`, first `message`, `filename` and `lineno`.

    `count` says how often it occurred, and `workers` in which workers.
    """

    category: type[Warning]
    message: str
    filename: str
    lineno: int
    count: int = 0
    workers: list[int] = field(default_factory=list)


class WarningLog:
    """One pool's warnings."""

    def __init__(self) -> None:
        self.pending: dict[tuple[str, ...], Warned] = {}
        self._records: dict[tuple[str, ...], WarningRecord] = {}
        self._raised: set[tuple[str, ...]] = set()

    def records(self) -> list[WarningRecord]:
        """Return copies of the records, oldest first."""
        return [replace(record, workers=sorted(record.workers)) for record in self._records.values()]

    def add(self, worker: int, warned: Warned) -> None:
        """Count a warning. It is issued by the next `deliver`."""
        if warned.group not in self._records and len(self._records) >= _MAX_RECORDS:
            warned = warned._replace(group=("", ""))
        if warned.group not in self._records:
            text = plain(warned.message)
            self._records[warned.group] = WarningRecord(
                _category(warned), text, warned.filename, warned.lineno
            )
        record = self._records[warned.group]
        record.count += warned.times
        if worker not in record.workers:
            record.workers.append(worker)
        if warned.group not in self._raised:
            self.pending.setdefault(warned.group, warned)

    def deliver(self) -> None:
        """Issue what is pending. Under an `error` filter this raises, once for each warning."""
        while self.pending:
            warned = self.pending.pop(next(iter(self.pending)))
            record = self._records[warned.group]
            # A category's own constructor may want more than the text.
            warning = record.category.__new__(record.category)
            warning.args = (record.message,)
            is_notice = len(warned.group) == 1
            if is_notice:
                setattr(warning, NOTICE_MARK, True)
            key = warned.message if is_notice else warned.group
            try:
                issue(key, warning, warned.filename, warned.lineno, warned.module)
            except Warning:
                self._raised.add(warned.group)
                raise


def _category(warned: Warned) -> type[Warning]:
    """Return the warning's class if the parent has it, or else a class of that name on a base it has."""
    known = [found for module, name in warned.categories if (found := _loaded(module, name))]
    module, name = own = warned.categories[0]
    if _loaded(*own) and known[0].__str__ is BaseException.__str__:
        return known[0]
    if own not in _substitute_categories:
        members = {"__module__": module, "__str__": BaseException.__str__}
        _substitute_categories[own] = type(name.rpartition(".")[2], (known[0],), members)
    return _substitute_categories[own]


def _loaded(module: str, name: str) -> type[Warning] | None:
    # The module is never imported for this, because it may be heavy, and would warn again.
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and issubclass(found, Warning) else None


def deliver_record(worker: int, logged: Logged) -> None:
    """Pass a record to the handlers of the one logger that it has reached."""
    record = logging.makeLogRecord({**logged.record, "processName": f"envpool-worker-{worker}"})
    origin = logging.getLogger(record.name)
    if (logged.has_own_level or origin.isEnabledFor(record.levelno)) and origin.filter(record):
        for handler in logging.getLogger(logged.logger).handlers:
            if record.levelno >= handler.level and handler_signature(handler) not in logged.handled_by:
                handler.handle(record)
