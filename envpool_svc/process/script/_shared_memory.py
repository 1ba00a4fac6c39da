"""Keeps a worker's end from removing a `SharedMemory` that it only attached to.

Python registers each attachment with a tracker process, which unlinks the memory when its program ends.
A worker has a tracker of its own, and ends before the script does.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any


def track_only_created(shared_memory: Any) -> None:
    """Patch the module `multiprocessing.shared_memory`. Before Python 3.13, it has no option for this."""
    tracker, created = shared_memory.resource_tracker, set()

    def register(name: str, kind: str) -> None:
        # The caller is `SharedMemory.__init__`.
        if sys._getframe(1).f_locals["create"]:
            created.add(name)
            tracker.register(name, kind)

    def unregister(name: str, kind: str) -> None:
        if name in created:
            created.remove(name)
            tracker.unregister(name, kind)

    shared_memory.resource_tracker = SimpleNamespace(register=register, unregister=unregister)
