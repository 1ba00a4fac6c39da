"""Turns the record of an env that has failed into a CrashRecord, and keeps the file of the records."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any

from envpool_svc.engine._reports import Fault
from envpool_svc.engine.config import Plan
from envpool_svc.engine.inputs import packed
from envpool_svc.engine.transports import Death
from envpool_svc.errors import Problem
from envpool_svc.process import registry
from envpool_svc.protocol import Layout
from envpool_svc.protocol.blocks import Block
from envpool_svc.protocol.messages import Raised, pack
from envpool_svc.runner.crashes import CrashRecord, index_size, read_record

_log = logging.getLogger("envpool_svc")
_serials = itertools.count(1)


class Crashes:
    """Reads a record as soon as its fault arrives, before a restart or a reset replaces it.

    Args:
        where: True, or the directory that gets a program for each crash.

    Attributes:
        records: the file in which the workers keep their records.
    """

    def __init__(self, plan: Plan, where: Any) -> None:
        if where is not True and not isinstance(where, str | os.PathLike):
            raise TypeError(f"record_crashes must be a bool or a directory, not {type(where).__name__}")
        # They are pickled now, as the workers' copies are, since the script may change what they hold.
        self._factories = [packed("With record_crashes, the factory", each) for each in plan.factories]
        self._kwargs = [packed("With record_crashes, env_kwargs", dict(each)) for each in plan.kwargs]
        self._worker_init = packed("With record_crashes, worker_init", plan.worker_init)
        self._registrations = registry.export(registry.own(), packed)
        self._choices, self._path = plan.choices, [os.path.abspath(entry) for entry in sys.path]
        self._directory = None if where is True else Path(where).expanduser().absolute()
        if self._directory:
            self._directory.mkdir(parents=True, exist_ok=True)
        self.records = Block(index_size(plan.num_envs))

    def of_fault(self, fault: Fault, layout: Layout | None) -> Fault:
        """Return `fault` with its crash, if it is from a step or reset."""
        if isinstance(fault, Raised):
            if fault.doing not in ("step", "reset"):
                return fault
            crash, line = self._read(fault.env, layout, f"raised {fault.summary}", [], False)
        else:
            said = (f"{each.key!r}: expected {each.expected}, found {each.found}" for each in fault.problems)
            summary = f"returned a bad value for {'; '.join(said)}"
            crash, line = self._read(fault.env, layout, summary, fault.problems, False)
        return fault._replace(crash=crash, moment=f"{fault.moment} {line}".strip())

    def of_death(self, death: Death, layout: Layout | None) -> Death:
        """Return `death` with its crash, if it came in a call into an env."""
        if death.env is None or death.phase not in ("step", "reset", "call"):
            return death
        crash, line = self._read(death.env, layout, death.cause, [], True)
        return death._replace(crash=crash, advice=f"{death.advice}\n{line}".strip())

    def close(self) -> None:
        """Free the records."""
        self.records.file.close()

    def _read(
        self, env: int, layout: Layout | None, summary: str, problems: list[Problem], is_fatal: bool
    ) -> tuple[CrashRecord | None, str]:
        """Return the crash, and the sentence that tells of it."""
        if layout is None or not (record := read_record(self.records.address, env)):
            return None, ""
        factory, kwargs = self._choices[env]
        recipe = self._factories[factory], self._kwargs[kwargs], self._worker_init, self._registrations
        specs = pack(dataclasses.replace(layout.description, info=layout.info_spec))
        crash = CrashRecord(env, *recipe, self._path, specs, *record, summary, problems, is_fatal)
        if self._directory:
            when = time.strftime("%Y%m%d-%H%M%S")
            path = self._directory / f"crash-{when}-{os.getpid()}-{next(_serials)}-env{env}.py"
            try:
                crash.save(path)
                return crash, f"To replay it, run: python {path}"
            except OSError as error:
                _log.warning("The crash of env %d could not be written to %s: %s", env, path, error)
        if is_fatal:
            return crash, "error.save(path) writes a program that replays it."
        return crash, f"error.reproduce({env}) replays it in this process."
