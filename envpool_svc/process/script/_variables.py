"""Warns of environment variables that a worker's envs get too late, or not at all."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping

_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
# The loader, the interpreter and NumPy's math library read these in C, before `worker_init` can run.
_READ_AT_START = (
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "PYTHONHASHSEED",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
)


def without_mpi(variables: Mapping[str, str]) -> dict[str, str]:
    """Return `variables` less those by which a process that imports MPI would join the script's job."""
    return {name: value for name, value in variables.items() if not name.startswith(_MPI_PREFIXES)}


def withheld() -> set[str]:
    """Return the names of this process's variables that its workers do not get."""
    return set(os.environ) - set(without_mpi(os.environ))


class Variables:
    """Follows the reads of `os.environ`, from the worker's start until it has built an env."""

    def __init__(self, withheld: set[str], warn: Callable[[str], None]) -> None:
        self._withheld, self._warn = withheld, warn
        self._readers: dict[str, str] = {}
        self._at_start: dict[str, str | None] | None = None
        self._plain = plain = type(os.environ)
        note = self._note

        class Followed(plain):  # type: ignore[misc, valid-type]
            def __getitem__(self, name: str) -> str:
                note(name)
                return super().__getitem__(name)

        os.environ.__class__ = Followed

    def start(self) -> None:
        """Mark the end of the imports that come before any call of the user's."""
        self._at_start = {name: os.getenv(name) for name in [*self._readers, *_READ_AT_START]}

    def check(self, native: bool = False) -> None:
        """Warn of what has been set since `start`, but was read before. `native` adds what C code read."""
        readers = {**dict.fromkeys(_READ_AT_START if native else (), "native code"), **self._readers}
        for name, reader in readers.items():
            if self._at_start is not None and os.environ.get(name) != self._at_start.get(name):
                self._warn(
                    f"{name} was set in a worker, but {reader} had read it already, when it was loaded. "
                    f"Set {name} before the pool is made."
                )

    def stop(self) -> None:
        self._readers.clear()
        if type(os.environ).__name__ == "Followed":
            os.environ.__class__ = self._plain

    def _note(self, name: str) -> None:
        if self._at_start is not None and name not in self._withheld:
            return
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
            if frame.f_code.co_name == "__iter__":
                return  # A copy of all variables.
            frame = frame.f_back
        reader = frame.f_globals.get("__name__", "a module")
        if reader == __name__:
            return
        if name in self._withheld and name not in set(os.environ):
            self._warn(
                f"{reader} read {name}, which workers do not get, so that they cannot join the MPI job. "
                "Read it in the script, and pass it to the factory."
            )
        elif self._at_start is None:
            self._readers.setdefault(name, reader)
