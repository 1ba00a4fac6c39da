"""Imports in the fork server what the factories need, and finds out whether workers can then be forks."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import os
import re
import stat
import sys
import weakref
from pathlib import Path

import gymnasium

from envpool_svc.objects.code import strings_in
from envpool_svc.process import system
from envpool_svc.process.script import World
from envpool_svc.protocol.messages import Recipe
from envpool_svc.runner.factories import Factories

_GYMNASIUM_ID = re.compile(r"(?:(?P<module>[\w.]+):)?(?P<id>[\w./-]+-v\d+)")


def preload(recipe: Recipe, world: World) -> Factories:
    """Load the factories, `worker_imports`, and the modules behind the Gymnasium ids that they mention.

    Nothing is called and no failure is reported. A worker meets the same failure again, and then it
    belongs to an env.
    """
    factories = Factories.from_recipe(recipe, world)
    for module in recipe.imports:
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(module)
    # `worker_init` may set what an import reads, such as an environment variable, so it must come first.
    if recipe.worker_init:
        return factories
    names: set[str] = set()
    for sealed in recipe.factories:
        with contextlib.suppress(Exception, SystemExit):
            names.update(strings_in(world.unpacker.load(sealed, {})))
    if "environ" in names:  # So may the factory, before it makes the env of an id.
        return factories
    for match in filter(None, map(_GYMNASIUM_ID.fullmatch, sorted(names))):
        with contextlib.suppress(Exception, SystemExit):
            if match["module"]:
                importlib.import_module(match["module"])
            entry_point = gymnasium.registry[match["id"]].entry_point
            if isinstance(entry_point, str):
                importlib.import_module(entry_point.partition(":")[0])
    return factories


class ForkCheck:
    """Compares the fork server from when this is made with the fork server after its imports."""

    def __init__(self) -> None:
        # NumPy has started its own threads by now, and those are safe to fork.
        self._threads = _count_threads()
        self._descriptors = system.open_descriptors()
        self._input_files: list[int] = []

    def allows_forks(self) -> bool:
        """Whether a fork would be as good as a fresh interpreter that made the same imports."""
        # A worker that ends first must not remove a TemporaryDirectory that the others still use.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        # A thread that an import started (OpenMP's too) would be missing in a fork, and waited for.
        return _count_threads() <= self._threads and all(
            map(self._can_be_inherited, system.open_descriptors() - self._descriptors)
        )

    def separate(self) -> None:
        """In a fork, take its own position in each file that an import has opened for reading."""
        for fd in self._input_files:
            with contextlib.suppress(OSError), open(f"/proc/self/fd/{fd}", "rb", 0) as own:
                own.seek(os.lseek(fd, 0, os.SEEK_CUR))
                os.dup2(own.fileno(), fd, os.get_inheritable(fd))

    def _can_be_inherited(self, fd: int) -> bool:
        kind, access = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        if stat.S_ISSOCK(kind) or (stat.S_ISFIFO(kind) and access != os.O_WRONLY):
            return False  # Workers would take each other's replies.
        if not stat.S_ISREG(kind) or access == os.O_WRONLY:
            return True
        with contextlib.suppress(OSError):
            path = os.readlink(f"/proc/self/fd/{fd}")
            if access == os.O_RDONLY:
                self._input_files.append(fd)
                return True
            # Mapped memory is meant to be shared. A scratch file or a database connection is not.
            return path in Path("/proc/self/maps").read_text()
        return False


def _count_threads() -> int:
    if sys.platform == "linux":
        return len(os.listdir("/proc/self/task"))
    import psutil  # Only here, since importing it would slow every start.

    return psutil.Process().num_threads()
