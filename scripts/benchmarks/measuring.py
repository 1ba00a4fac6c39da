"""Measures a row: starts its contenders, finds the best settings of each, and lets them take turns."""

import contextlib
import dataclasses
import importlib.util
import statistics
import sys
import tempfile

from benchmarks import harness
from benchmarks.hosts import ContenderError, Host, Launcher
from benchmarks.report import Comparison, Result
from benchmarks.rows import INSTALL, Contender, Row

BASELINE = "baseline"
MIN_ROUNDS = 5
_TRIAL_ROUNDS = 2


def is_installed(name: str, needs: tuple[str, ...]) -> bool:
    """Return whether the modules `needs` are there, and say how to add them if they are not."""
    missing = [INSTALL[need] for need in needs if need in INSTALL and not importlib.util.find_spec(need)]
    if missing:
        print(f"Skipped {name}. To add it: {' && '.join(missing)}", file=sys.stderr)
    return not missing


class Session(contextlib.ExitStack):
    """Holds the launchers of one run. `failures` names the contenders that could not be measured.

    Args:
        seconds: how long each contender is measured, if that is more than MIN_ROUNDS slices.
        baseline: the interpreter of another installation of the library, which then joins every row.
    """

    def __init__(self, seconds: float, baseline: str | None = None):
        super().__init__()
        self._seconds, self._baseline, self._launchers = seconds, baseline, {}
        self._folder = self.enter_context(tempfile.TemporaryDirectory())
        self.failures: list[str] = []

    def installation(self, name: str = "") -> dict:
        """Return what our interpreter has, or the baseline's if `name` is BASELINE."""
        with contextlib.closing(self._start(Contender(name, "ours.installation", {}), {})) as host:
            return host.wait_until_ready()

    def measure(self, row: Row) -> Result | None:
        """Return the speeds of the row's contenders, or None if the pool itself failed."""
        others = [other for other in row.others if is_installed(f"{other.name} in {row.name}", other.needs)]
        if self._baseline:
            # A version without `groups` fails with those settings, and runs the plain rollout.
            plain = [one | {"groups": 1} for one in row.ours.settings if one.get("groups", 1) > 1]
            others.insert(0, dataclasses.replace(row.ours, name=BASELINE, settings=row.ours.settings + plain))
        later = [other for other in others if other.has_torch_per_env][1:]
        heats = [[other for other in others if other not in later], *([other] for other in later)]

        result, hosts = Result(row.name, row.workload), {}
        with contextlib.ExitStack() as stack:
            for heat in heats:
                faces = {other.face.name: other.face for other in heat if other.face}
                wanted = {contender.name: contender for contender in (row.ours, *heat, *faces.values())}
                for name in hosts.keys() - wanted.keys():
                    hosts.pop(name)[1].close()
                new = [contender for name, contender in wanted.items() if name not in hosts]
                hosts |= self._start_at_their_best(row, new, stack)
                if row.ours.name not in hosts:
                    return None
                rounds = max(MIN_ROUNDS, round(self._seconds / row.slice_seconds))
                try:
                    runs = {name: host for name, (_, host) in hosts.items()}
                    speeds = harness.take_turns(runs, row.slice_seconds, rounds)
                except ContenderError as error:
                    self._fail(row.name, error)
                    return None
                result.settings = hosts[row.ours.name][0]
                result.speeds += speeds[row.ours.name]
                for other in heat:
                    if other.name in hosts:
                        both = speeds[row.ours.name], speeds[other.name]
                        comparison = Comparison(other.name, hosts[other.name][0], *both)
                        if other.face and other.face.name in hosts:
                            comparison.face, comparison.face_speeds = other.face.name, speeds[other.face.name]
                        result.comparisons.append(comparison)
        return result

    def _start_at_their_best(self, row, contenders, stack) -> dict[str, tuple[dict, Host]]:
        """Return the fastest settings of each contender that works, with the host that has them."""
        started = [
            (
                contender.name,
                settings,
                stack.enter_context(contextlib.closing(self._start(contender, settings))),
            )
            for contender in contenders
            for settings in contender.settings
        ]
        working, errors = {contender.name: [] for contender in contenders}, {}
        for name, settings, host in started:
            try:
                host.wait_until_ready()
                working[name].append((settings, host))
            except ContenderError as error:
                errors[name] = error
                host.close()
        for name, error in errors.items():
            if name != BASELINE or not working[name]:
                self._fail(f"{name} in {row.name}", error)
        return {name: _fastest(choices, row) for name, choices in working.items() if choices}

    def _start(self, contender: Contender, settings: dict) -> Host:
        python = self._baseline if contender.name == BASELINE else sys.executable
        # A contender that needs no torch is forked from a process without it, and no peer from ours.
        is_ours = not contender.is_peer and contender.function not in ("bare.bare", "batches.alone")
        has_torch = is_ours or not {"torch", "torchrl", "stable_baselines3"}.isdisjoint(contender.needs)
        key = python, is_ours, has_torch
        if key not in self._launchers:
            self._launchers[key] = self.enter_context(contextlib.closing(Launcher(python, self._folder)))
        return self._launchers[key].start(contender.function, contender.arguments | settings, contender.needs)

    def _fail(self, name: str, error: ContenderError) -> None:
        print(f"{name} failed: {error}", file=sys.stderr)
        self.failures.append(name)


def _fastest(choices: list[tuple[dict, Host]], row: Row) -> tuple[dict, Host]:
    """Return the fastest choice in a trial, and close the others. The trial's speeds are not reported."""
    if len(choices) > 1:
        runs = {place: host for place, (_, host) in enumerate(choices)}
        speeds = harness.take_turns(runs, row.slice_seconds, _TRIAL_ROUNDS)
        order = sorted(speeds, key=lambda place: statistics.mean(speeds[place]), reverse=True)
        choices = [choices[place] for place in order]
    for _, host in choices[1:]:
        host.close()
    return choices[0]
