"""Turns faults into errors that say which envs, where, why, and what to do. Like faults are told once."""

from __future__ import annotations

import contextlib
import copy
import itertools
import re
import textwrap
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from envpool_svc.common import numbered, plain, unpickle
from envpool_svc.engine._seeds import Seeds
from envpool_svc.engine.transports import Death, Transport
from envpool_svc.errors import (
    EnvError,
    EnvPoolError,
    LimitError,
    Problem,
    SpecError,
    WorkerDiedError,
    WorkerTimeoutError,
)
from envpool_svc.protocol import STEP_COUNT
from envpool_svc.protocol.messages import Caught, Raised, Refused
from envpool_svc.specs import Composite, Spec
from envpool_svc.specs.internal import Choices, Description, is_tuple, spec_text

Fault = Raised | Refused

_MAX_KINDS = 4
_MAX_DIFFERENCES = 10
_DOING = {
    "spec": "at start-up",
    "idle": "while idle",
    "import": "while importing",
    "factory": "in the factory",
    "call": "in a remote call",
    "policy": "in the policy",
}
_ONE_INSTANCE = (
    "The first env of this worker succeeded in {}. If the simulator allows only one instance per process, "
    "try num_workers=num_envs. If it allows one per thread, as Playwright does, try concurrent=True."
)
_CLOSED_FIRST = (
    "Another env of this worker closed first. If `close` shuts down what the whole process uses, try "
    "num_workers=num_envs."
)


class Reports:
    """Adds what only the parent knows: a fault's process, episode, step and seed, and the env's neighbours.

    Episodes are counted from the env's latest seed, which is where a replay of the fault would begin.
    """

    def __init__(self, transport: Transport, seeds: Seeds) -> None:
        self._transport, self._seeds = transport, seeds

    def fault_in_context(self, fault: Fault, failed: Container[int]) -> Fault:
        """Return `fault` with its moment and a hint. `failed` holds the envs that have failed before it."""
        if isinstance(fault, Raised):
            hint = fault.hint or self._hint(fault.env, fault.doing, failed)
            return fault._replace(moment=self._moment(fault.env, fault.doing), hint=hint)
        # A transform that refuses a value does not say in which phase.
        phase = fault.problems[0].phase or ("step" if fault.in_step and not fault.after_step else "reset")
        return fault._replace(moment=self._moment(fault.env, phase))

    def death_in_context(self, death: Death) -> Death:
        """Return `death` with its moment and a hint."""
        if (env := death.env) is None:
            return death
        lines = self._moment(env, death.phase), death.advice, self._hint(env, death.phase)
        return death._replace(advice="\n".join(filter(None, lines)))

    def env_error(self, faults: Mapping[int, Fault], ending: str = "") -> EnvPoolError:
        """Return one error for the faults of some envs."""
        kinds: dict[str, list[int]] = {}
        distinct: list[Fault] = []
        # All envs of a batch have one and the same fault.
        for _, group in itertools.groupby(sorted(faults), lambda env: id(faults[env])):
            distinct.append(fault := faults[(envs := list(group))[0]])
            text = fault.doing + fault.traceback if isinstance(fault, Raised) else str(fault.problems)
            kinds.setdefault(re.sub(r"0x\w+|\d+", "#", text), []).extend(envs)
        parts: list[str] = []
        for envs in list(kinds.values())[:_MAX_KINDS]:
            fault, workers = faults[envs[0]], [self._transport.worker_of[env] for env in envs]
            parts += _describe(fault, envs, self._where(workers))
            parts += [faults[env].moment for env in envs[:_MAX_KINDS]]
            parts += [self._last_output(workers[0]), fault.hint]
        if others := [env for envs in list(kinds.values())[_MAX_KINDS:] for env in envs]:
            parts.append(f"{numbered('env', others)} failed in other ways.")

        error: EnvPoolError
        if raised := next((fault for fault in distinct if isinstance(fault, Raised)), None):
            # A spec that is too deep to send is refused where the env is built.
            is_past_limit = raised.doing == "factory" and raised.origin.startswith("LimitError ")
            error = (LimitError if is_past_limit else EnvError)(_joined([*parts, ending]), faults)
            # An exception's class may be missing here, or want other arguments than it was pickled with.
            with contextlib.suppress(Exception):
                cause = raised.exception
                error.__cause__ = cause.error if isinstance(cause, Caught) else unpickle(cause)
        else:
            problems = [each for fault in distinct if isinstance(fault, Refused) for each in fault.problems]
            parts += ["Run `envpool-run check` on this env to list every mismatch.", ending]
            error = SpecError(_joined(parts), dict.fromkeys(problems), faults)
        return _with_crashes(error, distinct)

    def death_error(self, deaths: Mapping[int, Death], ending: str = "") -> EnvPoolError:
        """Return one error for the deaths of some workers."""
        shares = self._transport.shares
        kinds: dict[tuple[str, str], list[int]] = {}
        for worker, death in deaths.items():
            kinds.setdefault((death.cause, death.phase), []).append(worker)
        parts = []
        for workers in list(kinds.values())[:_MAX_KINDS]:
            death = deaths[first := workers[0]]
            held = numbered("env", [env for worker in workers for env in shares[worker]])
            busy = [env for worker in workers if (env := deaths[worker].env) is not None]
            doing = _doing(death.phase) + (f" of {numbered('env', busy)}" if busy else "")
            parts.append(f"{self._where(workers)}, with {held}, {death.cause} {doing}.")
            parts += [_block(f"Stack of worker {first}", death.stack), self._last_output(first), death.advice]
        death = next(iter(deaths.values()))
        kind = WorkerTimeoutError if death.timed_out else WorkerDiedError
        error = kind(_joined([*parts, ending]), [env for worker in deaths for env in shares[worker]])
        error._cause = death.cause
        return _with_crashes(error, deaths.values())

    def _where(self, workers: Sequence[int]) -> str:
        whereabouts = self._transport.processes[min(workers)].whereabouts
        return f"{numbered('worker', workers)}, {'the first ' if len(set(workers)) > 1 else ''}{whereabouts}"

    def _last_output(self, worker: int) -> str:
        return _block(f"Last output of worker {worker}", self._transport.last_output(worker))

    def _moment(self, env: int, phase: str) -> str:
        if phase not in ("step", "reset") or not self._seeds.table:
            return ""
        seed, episode = self._seeds.origin(env)
        if phase == "step":
            moment = f"in step {self._seeds.table[STEP_COUNT][env, 0] + 1} of episode {episode}"
        else:
            moment = f"at step 0 of episode {episode + 1}"
        origin = "and has had no seed" if seed is None else f"counted from its reset with seed {seed}"
        return f"Env {env} was {moment}, {origin}."

    def _hint(self, env: int, phase: str, failed: Container[int] = ()) -> str:
        seeds, first = self._seeds, self._transport.shares[self._transport.worker_of[env]].start
        if env == first or first in failed:
            return ""
        if phase == "factory" and not seeds.table:
            return _ONE_INSTANCE.format("the factory")
        # Some envs open their simulator only at the first reset.
        if phase == "reset" and seeds.table and seeds.resets(first) and not seeds.resets(env):
            return _ONE_INSTANCE.format("its first reset")
        return _CLOSED_FIRST if phase == "close" else ""


def again(error: EnvPoolError) -> EnvPoolError:
    """Return a copy to raise, so that a stored error holds no traceback, and with it no caller's frames."""
    fresh = copy.copy(error)
    fresh.__cause__ = error.__cause__
    return fresh


def _with_crashes(error: EnvPoolError, reports: Iterable[Fault | Death]) -> EnvPoolError:
    error._crashes = {report.crash.env: report.crash for report in reports if report.crash}
    return error


def _describe(fault: Fault, envs: Sequence[int], where: str) -> Iterator[str]:
    if isinstance(fault, Raised):
        yield f"{numbered('env', envs)} failed {_doing(fault.doing)} ({where}): {fault.summary}"
        yield _block(f"Traceback from env {envs[0]}", fault.traceback.partition("\n")[2])
        return
    for problem in fault.problems:
        when = f"on step {problem.step}" if problem.step else _doing(problem.phase)
        verb = "declared" if problem.phase == "spec" else "returned"
        yield f"{numbered('env', envs)} {verb} a bad value for {problem.key!r} {when} ({where})"
        yield f"  expected  {problem.expected}\n  found     {problem.found}"


def _doing(phase: str) -> str:
    return _DOING.get(phase, f"in {phase}")


def _block(title: str, text: str) -> str:
    return f"{title}:\n{textwrap.indent(text.rstrip(), '  ')}" if text.strip() else ""


def _joined(parts: Sequence[str]) -> str:
    return plain("\n".join(part for part in parts if part))


def require_agreement(
    reference: Description, others: Mapping[int, Description], whose: str = "env 0"
) -> None:
    """Raise SpecError unless `others` have the keys, shapes and dtypes of `reference`. Bounds may differ."""
    by_identity: dict[int, list[int]] = {}
    for env, description in others.items():
        by_identity.setdefault(id(description), []).append(env)
    found: dict[Problem, list[int]] = {}
    for envs in by_identity.values():
        for role in ("observation", "action", "reward", "info"):
            for problem in _differences(role, getattr(reference, role), getattr(others[envs[0]], role)):
                found.setdefault(problem, []).extend(envs)
    if not found:
        return
    lines = []
    for problem, envs in list(found.items())[:_MAX_DIFFERENCES]:
        lines += [
            f"{numbered('env', envs)} and {whose} differ in {problem.key!r}",
            f"  expected  {problem.expected}, as in {whose}",
            f"  found     {problem.found}",
        ]
    lines.append("The envs of a pool may differ in bounds only. Wrap them to match, or use separate pools.")
    raise SpecError(_joined(lines), found, {env for envs in found.values() for env in envs})


def _differences(key: str, expected: Spec | None, found: Spec | None) -> Iterator[Problem]:
    if (
        isinstance(expected, Composite)
        and isinstance(found, Composite)
        and is_tuple(expected) == is_tuple(found)
    ):
        for name in dict.fromkeys([*expected, *found]):
            yield from _differences(f"{key}/{name}", expected.get(name), found.get(name))
    elif _form(expected) != _form(found):
        yield Problem(key, _form(expected), _form(found), "spec")


def _form(spec: Spec | None) -> str:
    if spec is None:
        return "no such key"
    if not isinstance(spec, Composite) and spec.dtype == object:
        return "an object"
    return f"{spec_text(spec)}{' of discrete choices' if isinstance(spec, Choices) else ''}"
