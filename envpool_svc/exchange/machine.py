"""Refuses a pool that the machine has no room for, before anything is allocated."""

from __future__ import annotations

import contextlib
import resource
from pathlib import Path

import psutil

from envpool_svc.common import size
from envpool_svc.errors import LimitError

# A container's limit, its use, and the name of its reclaimable page cache, under cgroup v2 and v1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available_memory() -> int:
    """Return the bytes that can still be taken, within the container's limit if there is one."""
    available = psutil.virtual_memory().available
    for folder, limit, used, cache in _CGROUPS:
        # The files are missing outside a container, and the limit reads "max" where there is none.
        with contextlib.suppress(OSError, ValueError, KeyError):
            room = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
            counters = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())
            available = min(available, room + int(counters[cache]))
    return available


def require_memory(what: str, needed: int) -> None:
    """Raise LimitError unless `needed` bytes are available."""
    if needed > (available := available_memory()):
        raise LimitError(
            f"{what} needs {size(needed)} of memory, but {size(available)} is available. "
            "Use fewer envs or workers, or smaller observations."
        )


def require_descriptors(workers: int, needed: int) -> None:
    """Raise LimitError unless this process may open `needed` more descriptors."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    available = limit - psutil.Process().num_fds()
    if limit != resource.RLIM_INFINITY and needed > available:
        raise LimitError(
            f"{workers} workers need {needed} file descriptors, but {available} are available under the "
            f"limit of {limit}. Raise it with `ulimit -n`, or give each of fewer workers more envs."
        )
