"""Gives a worker the script's logging levels, and sends its records to the script's handlers."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

from envpool_svc.process.imports import around_imports
from envpool_svc.protocol.messages import Logged

_PLAIN = (str, int, float, bool, type(None))
_MAX_CHARACTERS = 100_000


class LoggerSettings(NamedTuple):
    """One of the script's loggers."""

    level: int
    propagate: bool
    disabled: bool
    handled_from: int | None  # The lowest level among its handlers, if it has any.


def capture() -> tuple[int, dict[str, LoggerSettings]]:
    """Return the level of `logging.disable`, and each logger that is not as it was made."""
    loggers = {}
    for name, logger in [("", logging.root), *list(logging.root.manager.loggerDict.items())]:
        if isinstance(logger, logging.Logger):
            levels = [h.level for h in logger.handlers if not isinstance(h, logging.NullHandler)]
            found = LoggerSettings(logger.level, logger.propagate, logger.disabled, min(levels, default=None))
            if found != (logging.NOTSET, True, False, None) or not name:
                loggers[name] = found
    return logging.root.manager.disable, loggers


def restore(disabled: int, loggers: dict[str, LoggerSettings], send: Callable[[Logged], bool]) -> None:
    """Put a relay on each logger that has handlers in the script."""
    logging.disable(disabled)
    for name, theirs in loggers.items():
        _set_up(name, theirs)
        if theirs.handled_from is not None:
            logging.getLogger(name).addHandler(_Relay(name, theirs.handled_from, loggers, send))

    @contextlib.contextmanager
    def set_up_again(module: ModuleType) -> Iterator[None]:
        yield
        # A module may set its logger's level on import, which the script has overridden since.
        for name in {module.__name__, module.__name__.partition(".")[0]} & loggers.keys():
            _set_up(name, loggers[name])

    around_imports(lambda name, file: name in loggers or name.partition(".")[0] in loggers, set_up_again)


@contextlib.contextmanager
def unconfigured() -> Iterator[None]:
    """Let `basicConfig` take effect, which does nothing if the root logger has a handler."""
    above = logging.Logger("")
    above.handlers = [handler for handler in logging.root.handlers if isinstance(handler, _Relay)]
    logging.root.handlers = [handler for handler in logging.root.handlers if handler not in above.handlers]
    logging.root.parent = above
    try:
        yield
    finally:
        logging.root.parent = None
        logging.root.handlers += above.handlers


class _Relay(logging.Handler):
    def __init__(
        self, logger: str, level: int, loggers: dict[str, LoggerSettings], send: Callable[[Logged], bool]
    ) -> None:
        super().__init__(level)
        self._logger, self._loggers, self._send = logger, loggers, send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if not self._send(self._message(record)):
                print(self.format(record), file=sys.stderr)
        except Exception:
            self.handleError(record)

    def _message(self, record: logging.LogRecord) -> Logged:
        self.format(record)  # Fills in `message` and `exc_text`.
        fields = {**vars(record), "msg": record.message[:_MAX_CHARACTERS], "args": None, "exc_info": None}
        del fields["message"]
        # The script must not have to import anything to read the values given as `extra`.
        fields = {key: value if type(value) in _PLAIN else str(value) for key, value in fields.items()}
        # An import that adds a handler has added one here too, and that has shown the record.
        handled_by = tuple(map(handler_signature, logging.getLogger(self._logger).handlers))
        logger = logging.getLogger(record.name)
        while not logger.level and logger.parent:
            logger = logger.parent
        theirs = self._loggers.get("" if logger is logging.root else logger.name)
        return Logged(self._logger, fields, handled_by, theirs is None or theirs.level != logger.level)


def _set_up(name: str, theirs: LoggerSettings) -> None:
    logger = logging.getLogger(name)
    logger.propagate, logger.disabled = theirs.propagate, theirs.disabled
    if logger.level != theirs.level:
        logger.setLevel(theirs.level)


def handler_signature(handler: logging.Handler) -> str:
    """Return a text that is the same for the handlers that one line of code makes in two processes."""
    parts = (
        type(handler).__name__,
        getattr(handler, "baseFilename", ""),
        getattr(handler.formatter, "_fmt", ""),
    )
    return repr(parts)
