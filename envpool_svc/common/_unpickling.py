"""Unpickles what comes back from a worker, without changing the caller's own classes.

cloudpickle sends a class from `__main__` by value. When that class returns to the process that defined it,
cloudpickle finds the original and overwrites its attributes and methods with the worker's copies.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any

_MAKERS = ("_make_skeleton_class", "_make_skeleton_enum")
_FILLER = "_class_setstate"


def unpickle(data: bytes, buffers: Iterable[Any] | None = None) -> Any:
    """Return the value in `data`. A class that this process already has stays as it is."""
    if holds_classes(data):
        return ClassKeepingUnpickler(data, buffers).load()
    return pickle.loads(data, buffers=buffers)


def holds_classes(data: bytes) -> bool:
    """Whether a pickle may have a class in it that travels by value."""
    return _FILLER.encode() in data


class ClassKeepingUnpickler(pickle.Unpickler):
    """Leaves a class that this process already has as it is.

    Args:
        kept_for: returns the class to use in the place of such a class, or None to have it overwritten.
    """

    def __init__(
        self,
        data: bytes,
        buffers: Iterable[Any] | None = None,
        kept_for: Callable[[type], type | None] = lambda existing: existing,
    ) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._kept_for, self._kept = kept_for, list[type]()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not module.startswith("cloudpickle") or name not in (*_MAKERS, _FILLER):
            return found

        def make(*arguments: Any) -> type:
            *_, identity, _ = arguments
            existing = found.__globals__["_DYNAMIC_CLASS_TRACKER_BY_ID"].get(identity)
            if existing is None or (kept := self._kept_for(existing)) is None:
                return found(*arguments)
            self._kept.append(kept)
            return kept

        def fill(made: type, state: Any) -> type:
            return made if made in self._kept else found(made, state)

        return fill if name == _FILLER else make
