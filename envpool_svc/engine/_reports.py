"""Turns faults into errors that say which envs, where, why, and what to do. Like faults are told once."""

from __future__ import annotations

import contextlib
import copy
import itertools
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from envpool_svc.common import numbered, plain, unpickle
from envpool_svc.engine.transports import Death, Transport
from envpool_svc.errors import EnvError, EnvPoolError, SpecError, WorkerDiedError, WorkerTimeoutError
from envpool_svc.protocol.messages import Caught, Raised, Refused

Fault = Raised | Refused
Faults = dict[int, tuple[int, Fault]]
"""For each env that has failed, its worker and what that reported."""

_Error = TypeVar("_Error", bound=EnvPoolError)

_MAX_KINDS = 4
_DOING = {
    "spec": "at start-up",
    "idle": "while idle",
    "import": "while importing",
    "factory": "in the factory",
    "call": "in a remote call",
    "policy": "in the policy",
}


def env_error(
    faults: Mapping[int, tuple[int, Fault]], transport: Transport, ending: str = ""
) -> EnvPoolError:
    """Return one error for `faults`."""
    kinds: dict[str, list[int]] = {}
    # All envs of a batch have one and the same fault.
    for _, group in itertools.groupby(sorted(faults), lambda env: id(faults[env][1])):
        fault = faults[(envs := list(group))[0]][1]
        text = fault.doing + fault.traceback if isinstance(fault, Raised) else str(fault.problems)
        kinds.setdefault(re.sub(r"0x\w+|\d+", "#", text), []).extend(envs)
    parts = []
    for envs in list(kinds.values())[:_MAX_KINDS]:
        worker, fault = faults[envs[0]]
        where = _where([faults[env][0] for env in envs], transport)
        if isinstance(fault, Raised):
            parts.append(f"{numbered('env', envs)} failed {_doing(fault.doing)} ({where}): {fault.summary}")
            parts.append(_block(f"Traceback from env {envs[0]}", fault.traceback.partition("\n")[2]))
        else:
            parts.append(_refusal(envs, where, fault))
        parts += [faults[env][1].moment for env in envs[:_MAX_KINDS]]
        parts += [_block(f"Last output of worker {worker}", transport.last_output(worker)), fault.hint]
    if len(kinds) > _MAX_KINDS:
        others = [env for envs in list(kinds.values())[_MAX_KINDS:] for env in envs]
        parts.append(f"{numbered('env', others)} failed in other ways.")

    reports = [fault for _, (_, fault) in sorted(faults.items())]
    raised = [fault for fault in reports if isinstance(fault, Raised)]
    if not raised:
        problems = [
            problem
            for _, (_, f) in sorted(faults.items())
            if isinstance(f, Refused)
            for problem in f.problems
        ]
        parts += ["Run `envpool-run check` on this env to list every mismatch.", ending]
        return _with_crashes(SpecError(_joined(parts), dict.fromkeys(problems), faults), reports)
    error = _with_crashes(EnvError(_joined([*parts, ending]), faults), reports)
    # An exception's class may be missing here, or want other arguments than it was pickled with.
    with contextlib.suppress(Exception):
        cause = raised[0].exception
        error.__cause__ = cause.error if isinstance(cause, Caught) else unpickle(cause)
    return error


def death_error(deaths: Mapping[int, Death], transport: Transport, ending: str = "") -> WorkerDiedError:
    """Return one error for `deaths`, which maps workers to their ends."""
    kinds: dict[tuple[str, str], list[int]] = {}
    for worker, death in deaths.items():
        kinds.setdefault((death.cause, death.phase), []).append(worker)
    parts = []
    for workers in list(kinds.values())[:_MAX_KINDS]:
        first = workers[0]
        parts += [
            _death_line({worker: deaths[worker] for worker in workers}, transport),
            _block(f"Stack of worker {first}", deaths[first].stack),
            _block(f"Last output of worker {first}", transport.last_output(first)),
            deaths[first].advice,
        ]
    death = next(iter(deaths.values()))
    kind = WorkerTimeoutError if death.timed_out else WorkerDiedError
    error = kind(_joined([*parts, ending]), [env for worker in deaths for env in transport.shares[worker]])
    error._cause = death.cause
    return _with_crashes(error, deaths.values())


def again(error: EnvPoolError) -> EnvPoolError:
    """Return a copy to raise, so that a stored error holds no traceback, and with it no caller's frames."""
    fresh = copy.copy(error)
    fresh.__cause__ = error.__cause__
    return fresh


def _with_crashes(error: _Error, reports: Iterable[Fault | Death]) -> _Error:
    error._crashes = {report.crash.env: report.crash for report in reports if report.crash}
    return error


def _death_line(deaths: Mapping[int, Death], transport: Transport) -> str:
    first = next(iter(deaths.values()))
    held = numbered("env", [env for worker in deaths for env in transport.shares[worker]])
    busy = [death.env for death in deaths.values() if death.env is not None]
    doing = _doing(first.phase) + (f" of {numbered('env', busy)}" if busy else "")
    return f"{_where(list(deaths), transport)}, with {held}, {first.cause} {doing}."


def _refusal(envs: Sequence[int], where: str, fault: Refused) -> str:
    lines = []
    for problem in fault.problems:
        when = f"on step {problem.step}" if problem.step else _doing(problem.phase)
        verb = "declared" if problem.phase == "spec" else "returned"
        lines += [
            f"{numbered('env', envs)} {verb} a bad value for {problem.key!r} {when} ({where})",
            f"  expected  {problem.expected}",
            f"  found     {problem.found}",
        ]
    return "\n".join(lines)


def _where(workers: Sequence[int], transport: Transport) -> str:
    first = min(workers)
    if len(set(workers)) == 1:
        return f"worker {first}, {transport.whereabouts(first)}"
    return f"{numbered('worker', workers)}, the first {transport.whereabouts(first)}"


def _doing(phase: str) -> str:
    return _DOING.get(phase, f"in {phase}")


def _block(title: str, text: str) -> str:
    return f"{title}:\n{textwrap.indent(text.rstrip(), '  ')}" if text.strip() else ""


def _joined(parts: Sequence[str]) -> str:
    return plain("\n".join(part for part in parts if part))
