"""Runs code when a module is imported."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

Around = Callable[[ModuleType], contextlib.AbstractContextManager[object]]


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
