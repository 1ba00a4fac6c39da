"""The limits of a pool. docs/workers.md states them."""

from __future__ import annotations

from envpool_svc.errors import LimitError

WORKERS = 4096
ENVS = 262_144
KEYS = 4096
SPEC_DEPTH = 32
SEGMENT_BYTES = 256 << 30
MESSAGE_BYTES = 1 << 30


def require(what: str, amount: int, limit: int) -> None:
    """Raise LimitError if `amount` of `what` is more than `limit`."""
    if amount > limit:
        raise LimitError(f"too many {what}: {amount:,}, where the limit is {limit:,}")
