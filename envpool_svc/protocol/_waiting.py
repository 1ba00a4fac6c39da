"""How long a process polls before it sleeps.

Waking a sleeper costs more than a cheap env's step, so a wait first polls, yielding the CPU between
looks. It does so only if the wait before it was short enough for that to have paid.
"""

from __future__ import annotations

from envpool_svc.protocol.machine import usable_cpus

_POLL_SECONDS = 0.002


def patience(workers: int) -> float:
    """Return the longest poll in seconds. Where workers share CPUs, polling takes time from the others."""
    return _POLL_SECONDS if workers <= usable_cpus() else 0.0
