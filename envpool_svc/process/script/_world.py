"""Captures the script's state in the caller, and sets a worker up with it."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from envpool_svc.process.script import (
    _logging,
    _modules,
    _seeds,
    _settings,
    _shared_memory,
    _terminal,
    _variables,
)
from envpool_svc.process.script._imports import after_import
from envpool_svc.protocol.messages import Logged


class _Script(NamedTuple):
    settings: dict[str, bytes | None]
    logging: tuple[int, dict[str, _logging.Logger]]
    modules: _modules.Snapshot
    named: Collection[str]
    seeds: _seeds.Seeds
    withheld: set[str]
    has_own_debugger: bool


def capture(named: Collection[str]) -> bytes:
    """Return this process's state, given the modules that the factories name."""
    script = _Script(
        _settings.capture(),
        _logging.capture(),
        _modules.capture(named),
        named,
        _seeds.capture(),
        _variables.withheld(),
        bool(os.getenv("PYTHONBREAKPOINT")),
    )
    return pickle.dumps(script)


class World:
    """Sets this process up from what `capture` returned. Make it before any user code runs.

    Args:
        log: sends a record to the script, and says whether it could.
    """

    def __init__(self, captured: bytes, warn: _modules.Warn, log: Callable[[Logged], bool]) -> None:
        script: _Script = pickle.loads(captured)
        self.seeds = script.seeds
        _settings.restore(script.settings, warn)
        _logging.restore(*script.logging, log)
        _terminal.explain(warn, script.has_own_debugger)
        after_import("multiprocessing.shared_memory", _shared_memory.track_only_created)
        self._audit = _modules.Audit(script.modules, script.named, warn)
        self._variables = _variables.Variables(script.withheld, warn)

    def initialize(self, worker_init: bytes | None) -> None:
        """Run the pickled `worker_init`, if there is one. This comes before any factory."""
        function = worker_init and pickle.loads(worker_init)
        self._variables.start()
        if function:
            with _logging.unconfigured():
                function()
            self._variables.check(native=True)

    @contextlib.contextmanager
    def building(self, factory: Callable[..., object]) -> Iterator[None]:
        """Surround one call of a factory."""
        try:
            with self._audit.building(factory):
                yield
        finally:
            self._variables.check()
            self._variables.stop()
