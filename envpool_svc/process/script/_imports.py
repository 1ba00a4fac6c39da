"""Runs code once a module has been imported, so that a worker imports nothing for the sake of a setting."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

Then = Callable[[ModuleType], object]
Wanted = Callable[[str, str], bool]


def after_import(name: str, then: Then) -> None:
    """Call `then` with the module `name`: now if it is loaded, and otherwise once it is."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        _installed().by_name.setdefault(name, []).append(then)


def after_imports(wanted: Wanted, then: Then) -> None:
    """Call `then` with each module that is imported from now on, if `wanted(name, file)`."""
    _installed().hooks.append((wanted, then))


def _installed() -> _Finder:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return _finder


class _Finder:
    def __init__(self) -> None:
        self.by_name: dict[str, list[Then]] = {}
        self.hooks: list[tuple[Wanted, Then]] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        later = [f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        # Loaders of other kinds may serve many modules.
        if spec and isinstance(loader := spec.loader, SourceFileLoader):
            thens = [then for wanted, then in self.hooks if wanted(name, loader.path)]
            thens += self.by_name.get(name, ())

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                for then in thens:
                    then(module)

            if thens:
                loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_finder = _Finder()
