"""A crash: how to build the env that failed, and the record to replay on it.

The parent imports this, so it leaves out `recorder` and `_replay`, which import Gymnasium.
"""

from __future__ import annotations

import base64
import dataclasses
import os
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from envpool_svc.envs.snapshots import PYTHON, load_stored, without_private_names
from envpool_svc.errors import EnvPoolError, PoolStateError, Problem
from envpool_svc.process import registry
from envpool_svc.protocol.messages import pack
from envpool_svc.runner.crashes._log import CALL, RAW_STEP, Entry, index_size, read_record

_FORMAT = 2
_PROGRAM = '''\
"""Replays a crash of env {env}. It runs pickled code, and needs the packages that the pool had.

Run it as it is, under `python -m pdb`, or under a native debugger: `gdb --args python THIS_FILE`.
"""

import faulthandler
import sys

faulthandler.enable()
sys.path += [entry for entry in {path!a} if entry not in sys.path]

from envpool_svc import replay_crash

RECORD = """
{record}
"""

replay_crash(RECORD)
'''


@dataclasses.dataclass(frozen=True, repr=False)
class CrashRecord:
    """All that a replay needs. It holds users' objects as pickles, so it outlasts its pool.

    Attributes:
        path: the caller's `sys.path`, from which the factory imports.
        specs: the pool's description of an env, against which a refused value is checked again.
        summary: what happened, such as "raised ValueError: x" or "was killed by SIGSEGV".
        problems: those of a SpecError.
        is_fatal: whether it ended or hung the worker.
        python: the version of Python that recorded it.
    """

    env: int
    factory: bytes
    kwargs: bytes
    worker_init: bytes
    registrations: Any
    path: list[str]
    specs: bytes
    start: bytes
    entries: list[Entry]
    summary: str
    problems: list[Problem]
    is_fatal: bool
    python: str = PYTHON

    def reopened(self, load: Callable[[bytes], Any]) -> CrashRecord:
        """Return a stored crash with pickles that name the present modules. `load` reads the stored ones."""
        # Another Python would run the bytecode of a function that is stored by value, and go wrong or crash.
        if self.python != PYTHON and b"CodeType" in pickle.dumps(vars(self)):
            raise EnvPoolError(f"This crash holds code that only Python {self.python} can run, not {PYTHON}.")
        return self.converted(lambda data: pack(load(data)))

    def converted(self, convert: Callable[[bytes], bytes]) -> CrashRecord:
        """Return this crash with each of the pickles that may name our own code passed through `convert`."""
        entries = []
        for kind, data, outcome in self.entries:
            if kind == CALL:
                data = pickle.dumps([convert(part) for part in pickle.loads(data)])
            elif kind != RAW_STEP:
                data = convert(data)
            entries.append(Entry(kind, data, outcome))
        pickles: Any = {
            name: convert(getattr(self, name)) for name in ("factory", "kwargs", "worker_init", "specs")
        }
        return dataclasses.replace(self, entries=entries, **pickles)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a program that replays the crash. It names none of our modules, since those may move."""
        specs, notes, imported = self.registrations
        others = frozenset(module for module in imported if not module.startswith("envpool_"))
        fields: Any = vars(self.converted(without_private_names)) | {
            "format": _FORMAT,
            "registrations": (specs, notes, others),
        }
        fields["entries"] = list(map(tuple, fields["entries"]))
        record = base64.encodebytes(zlib.compress(pickle.dumps(fields, 4))).decode().strip()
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
        replay(self, alone)


def replay_crash(record: str) -> NoReturn:
    """Replay a crash in this process. The programs that `error.save` writes call this.

    Args:
        record: the text in such a program. Loading it runs pickled code.
    """
    fields = pickle.loads(zlib.decompress(base64.b64decode(record)))
    if fields.pop("format") > _FORMAT:
        raise EnvPoolError("This crash was recorded by a newer release. Upgrade envpool-svc.")
    fields["registrations"] = registry.Registrations(*fields["registrations"])
    CrashRecord(**fields).reopened(load_stored).replay(alone=True)
