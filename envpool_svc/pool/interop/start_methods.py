"""The pool's start method for each of multiprocessing's."""

from __future__ import annotations

from envpool_svc.common import require_choice


def start_method_for(argument: str, method: str | None) -> str | None:
    """Return the pool's `start_method`. "fork" is its default, since a pool never forks the caller."""
    require_choice(argument, method, (None, "fork", "forkserver", "spawn"))
    return None if method == "fork" else method
