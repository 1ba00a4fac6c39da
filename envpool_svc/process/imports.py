"""Runs code when a module is imported, and tells the user's own modules from installed ones."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

Around = Callable[[ModuleType], contextlib.AbstractContextManager[object]]

_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")


@functools.cache
def is_scripts_own(file: str) -> bool:
    """Whether a source file is the user's own, and not part of Python or of an installed package."""
    if file.startswith(_STANDARD_LIBRARY) or "/site-packages/" in file or "/dist-packages/" in file:
        return False
    path = Path(file)
    return not any(part.name in _installed_in(part.parent) for part in (path, *path.parents))


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """Return the files and folders that pip has put in a folder, as it does with `--target`."""
    names: set[str] = set()
    if str(folder) in map(os.path.abspath, map(str, sys.path)):
        with contextlib.suppress(OSError, UnicodeError):
            for record in folder.glob("*.dist-info/RECORD"):
                names.update(line.partition(",")[0].partition("/")[0] for line in record.read_text().split())
    return names


def after_import(name: str, then: Callable[[Any], object]) -> None:
    """Call `then` with the module `name`: now if it is loaded, and otherwise once it is."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        _installed().by_name.setdefault(name, []).append(then)


def around_imports(wanted: Callable[[str, str], bool], around: Around) -> None:
    """Run each later import inside `around(module)`, if `wanted(name, file)`."""
    _installed().hooks.append((wanted, around))


def _installed() -> _Finder:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return _finder


class _Finder:
    def __init__(self) -> None:
        self.by_name: dict[str, list[Callable[[Any], object]]] = {}
        self.hooks: list[tuple[Callable[[str, str], bool], Around]] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        later = [f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        # Loaders of other kinds may serve many modules.
        if spec and isinstance(loader := spec.loader, SourceFileLoader):
            arounds = [around for wanted, around in self.hooks if wanted(name, loader.path)]

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                with contextlib.ExitStack() as stack:
                    for around in arounds:
                        stack.enter_context(around(module))
                    loader.exec_module(module)
                for then in self.by_name.get(name, ()):
                    then(module)

            if arounds or name in self.by_name:
                loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_finder = _Finder()
