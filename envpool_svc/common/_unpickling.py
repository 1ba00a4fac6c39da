"""Unpickles what comes back from a worker, without changing the caller's own classes.

cloudpickle sends a class from `__main__` by value. When that class returns to the process that defined it,
cloudpickle finds the original and overwrites its attributes and methods with the worker's copies.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable
from typing import Any

_MAKERS = ("_make_skeleton_class", "_make_skeleton_enum")
_FILLER = "_class_setstate"


def unpickle(data: bytes, buffers: Iterable[Any] | None = None) -> Any:
    """Return the value in `data`. A class that this process already has stays as it is."""
    if _FILLER.encode() in data:
        return _ClassKeepingUnpickler(io.BytesIO(data), buffers).load()
    return pickle.loads(data, buffers=buffers)


class _ClassKeepingUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, buffers: Iterable[Any] | None) -> None:
        super().__init__(file, buffers=buffers)
        self._existing: list[type] = []

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not module.startswith("cloudpickle") or name not in (*_MAKERS, _FILLER):
            return found

        def make(*arguments: Any) -> type:
            *_, identity, _ = arguments
            if (existing := found.__globals__["_DYNAMIC_CLASS_TRACKER_BY_ID"].get(identity)) is None:
                return found(*arguments)
            self._existing.append(existing)
            return existing

        def fill(made: type, state: Any) -> type:
            return made if made in self._existing else found(made, state)

        return fill if name == _FILLER else make
