"""Refuses a call whose result would not fit in memory, before any env is touched."""

from __future__ import annotations

from envpool_svc.protocol import REWARD, Layout
from envpool_svc.protocol.machine import require_memory

# Asking the system takes as long as a short rollout does, so smaller results are taken to fit.
_MIN_CHECKED_BYTES = 64 << 20
_WORD_BYTES = 8  # An index, a float64, or the pointer to an object.


def require_rollout_fits(layout: Layout, steps: int, on_cpu: bool = True) -> None:
    """Raise LimitError unless there is memory for `steps` transitions of every env."""
    # For another device, only the outcomes are collected in this machine's memory.
    fields = layout.outcomes + (layout.states + layout.counters + layout.actions) * on_cpu
    row = _WORD_BYTES + sum(field.row_bytes if field.shared else _WORD_BYTES for field in fields)
    _require(f"A rollout of {steps:,} steps", row * layout.num_envs * steps, "steps")


def require_evaluation_fits(layout: Layout, episodes: int) -> None:
    """Raise LimitError unless there is memory for the env, the length and the returns of each episode."""
    returns = next(field.spec.shape[0] for field in layout.rewards if field.key == REWARD)
    _require(f"An evaluation of {episodes:,} episodes", _WORD_BYTES * (2 + returns) * episodes, "episodes")


def _require(what: str, needed: int, unit: str) -> None:
    if needed >= _MIN_CHECKED_BYTES:
        require_memory(what, needed, f"Ask for fewer {unit} at a time.")
