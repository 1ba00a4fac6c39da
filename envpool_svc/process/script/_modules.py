"""Warns of state in modules and factories that a worker lacks, or that all workers have a copy of.

A worker imports modules afresh, so it lacks what the script has changed in them. Those changes are not
carried over, since a setting cannot be told from a note that the script's process is initialised.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any, Protocol

from envpool_svc.process.script._imports import after_imports
from envpool_svc.process.script._values import describe, is_generator, is_scripts_own, members, walk

Snapshot = dict[str, dict[str, str]]
"""For each module, the description of each of its values."""

_NEVER_WATCHED = {"__main__", "__mp_main__", "envpool_svc", "envpool_workers", "cloudpickle", "psutil"}
_NEVER_WATCHED |= {"numpy", "torch", "tensordict", "torchrl", "pytest", *sys.stdlib_module_names}
_MAX_PACKAGE_MODULES = 200  # Of a larger package, only the modules that a factory names are watched.
_MAX_SHOWN = 5
_CLOCK_SECONDS = 600


class Warn(Protocol):
    def __call__(self, text: str, twin: str = "") -> None: ...


def capture(named: Collection[str]) -> Snapshot:
    """Describe the script's own modules, and the installed packages that hold the modules `named`."""
    packages = defaultdict(list)
    for name, module in list(sys.modules.items()):
        if (package := name.partition(".")[0]) not in _NEVER_WATCHED and type(module) is ModuleType:
            packages[package].append((name, str(vars(module).get("__file__")), module))
    wanted = {name.partition(".")[0] for name in named}
    return {
        name: {"": file, **{key: describe(value) for key, value in _values(module).items()}}
        for package, modules in packages.items()
        for name, file, module in modules
        if file.endswith(".py")
        and (
            name in named
            or (len(modules) <= _MAX_PACKAGE_MODULES and (package in wanted or is_scripts_own(file)))
        )
    }


class Audit:
    """Notes the values of modules as they are imported, and looks again once an env has been built.

    What has changed in between is the worker's own doing, as when `worker_init` repeats a setting.
    """

    def __init__(self, snapshot: Snapshot, named: Collection[str], warn: Warn) -> None:
        self._snapshot, self._warn = snapshot, warn
        self._packages = {name.partition(".")[0] for name in named}
        self._imported: list[tuple[ModuleType, dict[str, str], dict[str, int]]] = []
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType and self._is_watched(name, str(vars(module).get("__file__"))):
                self._note(module)
        after_imports(self._is_watched, self._note)

    @contextlib.contextmanager
    def building(self, factory: Callable[..., object]) -> Iterator[None]:
        """Surround one call of a factory."""
        before = _counts(dict(walk("the factory", factory)))
        yield
        self._find_counters(before, dict(walk("the factory", factory)) if before else {}, (-1, 1))
        while self._imported:
            module, differing, counts = self._imported.pop()
            values = _values(module, brief=not differing)
            self._find_settings(module.__name__, differing, values)
            self._find_counters(counts, values, (-1,))
            for name in (name for name, value in values.items() if is_generator(value)):
                self._warn(
                    f"Each worker has its own copy of {name}, in the same state, so their envs draw the same "
                    "values from it. Use the env's np_random, or create it in the factory from env_index.",
                    twin=_state(values[name]),
                )

    def _is_watched(self, name: str, file: str) -> bool:
        package = name.partition(".")[0]
        if package in _NEVER_WATCHED or not file.endswith(".py"):
            return False
        return name in self._snapshot or package in self._packages or is_scripts_own(file)

    def _note(self, module: ModuleType) -> None:
        values, theirs = _values(module), self._snapshot.get(module.__name__, {})
        if theirs.keys() - values.keys() - {""}:
            values = _values(module, brief=False)
        is_elsewhere = theirs.get("") != module.__file__  # As on another node, where its paths then differ.
        differing = {
            name: ours
            for name, text in theirs.items()
            if name
            and (ours := describe(values[name]) if name in values else "missing") != text
            and not (is_elsewhere and os.sep in text)
            and not _is_incidental(name, values, module)
        }
        counts = _counts(values) if is_scripts_own(str(module.__file__)) else {}
        if differing or counts or any(map(is_generator, values.values())):
            self._imported.append((module, differing, counts))

    def _find_settings(self, module: str, differing: dict[str, str], values: dict[str, Any]) -> None:
        lost = [
            f"{name} is {self._snapshot[module][name]} in the script, but {imported} in workers"
            for name, imported in differing.items()
            if (describe(values[name]) if name in values else "missing") == imported
        ]
        if lost:
            more = f"; and {len(lost) - _MAX_SHOWN} more" * (len(lost) > _MAX_SHOWN)
            self._warn(
                f"{'; '.join(lost[:_MAX_SHOWN])}{more}. Workers import {module} afresh. "
                "If the env depends on that, set it in worker_init, or pass it to the factory."
            )

    def _find_counters(self, before: dict[str, int], values: dict[str, Any], sizes: Collection[int]) -> None:
        """Find the ints that have gone up by one, and the lengths that have changed by one of `sizes`."""
        for name, now in _counts(values).items():
            if now - before.get(name, now) in (sizes if name.startswith("len(") else (1,)):
                self._warn(
                    f"Building an env changed {name}, but each worker changes only its own copy. So the "
                    "script does not see that, and envs get the same values from it. To tell envs apart, "
                    "give the factory an env_index parameter.",
                    twin=str(now),
                )


def _values(module: ModuleType, brief: bool = True) -> dict[str, Any]:
    home = module.__name__
    return {
        name: value
        for member, whole in members(home, vars(module), home * brief)
        # Gymnasium's registry is sent to the workers. One that lacks an entry of PettingZoo's says so itself.
        if not (home.startswith(("gymnasium", "pettingzoo")) and member.endswith("registry"))
        for name, value in walk(member, whole, home, brief)
    }


def _counts(values: dict[str, Any]) -> dict[str, int]:
    return {name: value for name, value in values.items() if type(value) is int}


def _is_incidental(name: str, values: dict[str, Any], module: ModuleType) -> bool:
    """Whether a value that is not the script's is the pid or the time of the import, or an empty cache."""
    value = values.get(name)
    if type(value) in (int, float):
        clocks = (time.time(), time.monotonic())
        if value == os.getpid() or (type(value) is float and any(_is_now(value, now) for now in clocks)):
            return True
    is_private = "._" in name.removeprefix("len(").removeprefix(module.__name__)
    if name not in values:
        return is_private or "__getattr__" in vars(module)
    return is_private and name.startswith("len(")


def _is_now(value: float, now: float) -> bool:
    return 0 <= now - value < _CLOCK_SECONDS and value != round(value, 4)


def _state(generator: object) -> str:
    # An iterator that cannot be pickled has come from the same line of code in every worker.
    with contextlib.suppress(Exception):
        if not isinstance(generator, Iterator):
            return str(zlib.crc32(pickle.dumps(generator)))
    return "as imported"
