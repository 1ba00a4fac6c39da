"""How long a process polls before it sleeps.

Waking a sleeper costs more than a cheap env's step, so a wait first polls, yielding the CPU between
looks. It does so only if the wait before it was short enough for that to have paid.
"""

from __future__ import annotations

import contextlib
import os

_POLL_SECONDS = 0.002


def usable_cpus() -> int:
    """Return how many CPUs this process may run on, within its container's quota if there is one."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # The file is missing outside a container, and the quota reads "max" where there is none.
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        cpus = min(cpus, max(quota // period, 1))
    return cpus


def patience(workers: int) -> float:
    """Return the longest poll in seconds. Where workers share CPUs, polling takes time from the others."""
    return _POLL_SECONDS if workers <= usable_cpus() else 0.0
