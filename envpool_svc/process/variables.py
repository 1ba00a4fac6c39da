"""The environment variables and the working directory of a worker, and of each of its envs."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping

from envpool_svc.objects.code import is_users_file

_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
_DIRECTORY = ""  # The working directory is handled as a variable with this name.
_Environ = type(os.environ)
_chdir = os.chdir


def without_mpi(variables: Mapping[str, str]) -> dict[str, str]:
    """Return `variables` less those by which a process that imports MPI would join the script's job."""
    return {name: value for name, value in variables.items() if not name.startswith(_MPI_PREFIXES)}


def show_to_python(variables: Mapping[str, str]) -> None:
    """Put variables in `os.environ`, but hide them from native code and from child programs."""
    for name, value in variables.items():
        os.environ[name] = value
        os.unsetenv(name)


class Variables:
    """Notes which env sets each variable, so that every env can be given its own values.

    Args:
        running: returns an object that stands for the env that is running, or None if none is.
        is_concurrent: the envs run at the same time, so values of their own are refused.
        on_change: is called when an env has set a new value.
    """

    def __init__(
        self, running: Callable[[], object], is_concurrent: bool, on_change: Callable[[], object]
    ) -> None:
        self._running, self._is_concurrent, self._on_change = running, is_concurrent, on_change
        self._common: dict[str, str | None] = {}  # What an env sees unless it has set a value itself.
        self._own: dict[str, dict[object, str | None]] = {}
        self._applied: dict[str, str | None] = {}
        self._differ = False
        note = self._note

        class Noted(_Environ):  # type: ignore[misc, valid-type]
            def __setitem__(self, name: str, value: str) -> None:
                before = self.get(name)
                super().__setitem__(name, value)
                note(name, before, value)

            def __delitem__(self, name: str) -> None:
                before = self[name]
                super().__delitem__(name)
                note(name, before, None)

        @functools.wraps(_chdir)
        def chdir(path: str) -> None:
            try:
                before = os.getcwd()
            except FileNotFoundError:
                before = None
            _chdir(path)
            note(_DIRECTORY, before, os.getcwd())

        os.environ.__class__, os.chdir = Noted, chdir  # type: ignore[assignment]

    def enter(self, env: object) -> None:
        """Put an env's values in place."""
        for name, common in self._common.items():
            if (value := self._own[name].get(env, common)) != self._applied[name]:
                self._applied[name] = value
                if name == _DIRECTORY:
                    if value and os.path.isdir(value):
                        _chdir(value)
                elif value is None:
                    _Environ.__delitem__(os.environ, name)
                else:
                    _Environ.__setitem__(os.environ, name, value)

    def differ(self, envs: Collection[object]) -> bool:
        """Whether some of these envs have, or have had, other values than the rest."""
        self._differ = self._differ or any(
            len({self._own[name].get(env, common) for env in envs}) > 1
            for name, common in self._common.items()
        )
        return self._differ

    def _note(self, name: str, before: str | None, value: str | None) -> None:
        env, own = self._running(), self._own.setdefault(name, {})
        self._applied[name] = value
        self._common.setdefault(name, before)
        # A search path may only have been extended, which takes nothing from the other envs.
        replaces = value and before and not set(before.split(os.pathsep)) <= set(value.split(os.pathsep))
        if self._is_concurrent and replaces and env is not None and own.keys() - {env}:
            raise RuntimeError(
                f"Each env sets its own value of {name or 'the working directory'}, but with "
                "concurrent=True the envs of a worker share it. Pass it to the env as an argument, or use "
                "num_workers=num_envs."
            )
        # An import or a library sets a variable only once in a process, so later envs must keep it too.
        if env is None or not _is_set_by_the_user():
            self._common[name] = value
        if env is not None and (env not in own or own[env] != value):
            own[env] = value
            self._on_change()


def _is_set_by_the_user() -> bool:
    """Whether the write under way comes from the user's own code, and not from an import."""
    files, frame = [], sys._getframe(3)
    while frame.f_back and not frame.f_globals.get("__name__", "").startswith("envpool_svc.runner."):
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    setter = next((file for file in files if not file.endswith(("_collections_abc>", "abc.py", "os>"))), "")
    return is_users_file(setter) and not any("importlib._bootstrap" in file for file in files)
