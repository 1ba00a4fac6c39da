"""What the machine has room for. A pool that needs more is refused before anything is allocated."""

from __future__ import annotations

import contextlib
import itertools
import os
import resource
from pathlib import Path

from envpool_svc.common import size
from envpool_svc.errors import LimitError

# A cgroup's limit, its use, and the name of its reclaimable page cache, under cgroup v2 and v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_CGROUP_MOUNT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# How torchrun, Open MPI and MPICH tell a process the number of ranks on its node.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def usable_cpus() -> int:
    """Return how many CPUs this process may use: within every quota, and shared with the node's ranks."""
    cpus = node_cpus = _allowed_cpus(0)
    ranks = next((int(text) for name in _LOCAL_RANKS if (text := os.getenv(name, "")).isdecimal()), 1)
    if ranks > 1:
        # A rank that its launcher has bound to some of the launcher's CPUs has its share already.
        with contextlib.suppress(OSError):
            node_cpus = max(cpus, _allowed_cpus(os.getppid()))
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # With no quota, the files are missing, or it reads "max" under cgroup v2 and -1 under v1.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                node_cpus = min(node_cpus, quota // period) if quota > 0 else node_cpus
    return max(min(cpus, node_cpus // max(ranks, 1)), 1)


def available_memory() -> int:
    """Return the bytes that can still be taken, within the limit of every cgroup.

    Raises:
        LimitError: this process has no descriptor left to read that with.
    """
    import psutil  # Workers load this module too, and start sooner without psutil.

    try:
        available = psutil.virtual_memory().available
    except OSError as error:
        raise LimitError(f"The free memory cannot be read: {error}. See `ulimit -n`.") from error
    for folder, (limit, used, cache) in itertools.product(_cgroups("memory"), _MEMORY_FILES):
        # With no limit, the files are missing, or it reads "max".
        with contextlib.suppress(OSError, ValueError, KeyError):
            room = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
            counters = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())
            available = min(available, room + int(counters[cache]))
    return available


def require_memory(
    what: str, needed: int, remedy: str = "Use fewer envs or workers, or smaller observations."
) -> None:
    """Raise LimitError unless `needed` bytes are available."""
    if needed > (available := available_memory()):
        raise LimitError(
            f"{what} needs {size(needed)} of memory, but {size(available)} is available. {remedy}"
        )


def require_descriptors(workers: int, needed: int) -> None:
    """Raise LimitError unless this process may open `needed` more descriptors.

    Closed standard descriptors are first opened on /dev/null. Otherwise the pool's files would take their
    numbers, to be replaced in the workers, and overwritten by whatever the caller prints.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    available = limit - len(os.listdir("/dev/fd"))
    if limit != resource.RLIM_INFINITY and needed > available:
        raise LimitError(
            f"{workers} workers need {needed} file descriptors, but {available} are available under the "
            f"limit of {limit}. Raise it with `ulimit -n`, or give each of fewer workers more envs."
        )


def _allowed_cpus(pid: int) -> int:
    return len(os.sched_getaffinity(pid)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cgroups(controller: str) -> list[Path]:
    """Return the folders of this process's cgroups and of all their parents, whose limits also apply."""
    folders = []
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            # Version 2 names no controllers. A container may see its own cgroup at the top of the mount.
            if not controllers or controller in controllers.split(","):
                top, own = _CGROUP_MOUNT / (controllers and controller), Path(path.lstrip("/"))
                folders += [top / part for part in (own, *own.parents)]
    return folders
