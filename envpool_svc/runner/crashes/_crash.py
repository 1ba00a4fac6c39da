"""A crash: how to build the env that failed, and the record to replay on it."""

from __future__ import annotations

import base64
import dataclasses
import os
import pickle
import zlib
from pathlib import Path
from typing import Any, NoReturn

from envpool_svc.errors import PoolStateError, Problem
from envpool_svc.process import registry
from envpool_svc.runner.crashes._log import Entry

_PROGRAM = '''\
"""Replays a crash of env {env}. It runs pickled code, and needs the packages that the pool had.

Run it as it is, under `python -m pdb`, or under a native debugger: `gdb --args python THIS_FILE`.
"""

import faulthandler
import sys

faulthandler.enable()
sys.path += [entry for entry in {path!a} if entry not in sys.path]

from envpool_svc.runner.crashes import Crash

RECORD = """
{record}
"""

Crash.decode(RECORD).replay(alone=True)
'''


@dataclasses.dataclass(frozen=True, repr=False)
class Crash:
    """All that a replay needs. It holds users' objects as pickles, so it outlasts its pool.

    Attributes:
        path: the caller's `sys.path`, from which the factory imports.
        layout: the pool's, against which a refused value is checked again.
        summary: what happened, such as "raised ValueError: x" or "was killed by SIGSEGV".
        problems: those of a SpecError.
        is_fatal: whether it ended or hung the worker.
    """

    env: int
    factory: bytes
    kwargs: bytes
    worker_init: bytes
    registrations: Any
    path: list[str]
    layout: bytes
    start: bytes
    entries: list[Entry]
    summary: str
    problems: list[Problem]
    is_fatal: bool

    @staticmethod
    def decode(text: str) -> Crash:
        """Return the crash in a program that `save` wrote."""
        return pickle.loads(zlib.decompress(base64.b64decode(text)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a program that replays the crash."""
        record = base64.encodebytes(zlib.compress(pickle.dumps(self))).decode().strip()
        Path(path).expanduser().write_text(_PROGRAM.format(env=self.env, path=self.path, record=record))

    def reproduce(self) -> NoReturn:
        """Replay the crash in the caller's process, unless that might end it."""
        if self.is_fatal:
            raise PoolStateError(
                f"The worker of env {self.env} {self.summary}, and a replay here could end or hang this "
                "process too. error.save(path) writes a program that replays it, which can run under a "
                "native debugger: gdb --args python PATH.",
                [self.env],
            )
        self.replay(alone=False)

    def replay(self, alone: bool) -> NoReturn:
        """Build the env, replay its record, and raise what it raises. `alone` is for a process of its own."""
        # Imported only here, because it imports Gymnasium, which changes the warning filters.
        from envpool_svc.runner.crashes._replay import replay

        if alone:
            registry.install(self.registrations)
        replay(self)
