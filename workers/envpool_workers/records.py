"""Reads an env's own record of an episode, which RecordEpisodeStatistics and SB3's Monitor keep."""

from __future__ import annotations

import math
from time import perf_counter
from typing import Any

import numpy as np

from envpool_svc.exchange import (
    METERS,
    RECORD,
    RECORD_DIFFERS,
    RECORD_LENGTH,
    RECORD_RETURN,
    RETURN,
    STEP_COUNT,
    Table,
)

# Monitor rounds its sum, and RecordEpisodeStatistics adds float32 rewards in float32.
_TOLERANCE = 1e-3


def store(table: Table, row: int, info: dict[str, Any] | None) -> None:
    """Store the record in the info of an episode's last step, and note if the pool has counted otherwise."""
    record = table[RECORD][row]
    record[RECORD_LENGTH] = 0
    if not info or "episode" not in info:
        return
    try:
        score, length = (float(np.asarray(info["episode"][key]).item()) for key in "rl")
    except (LookupError, TypeError, ValueError):
        return  # Some envs use that key for something else, such as a counter.
    record[RECORD_RETURN], record[RECORD_LENGTH] = score, length
    counted = table[METERS][row, RETURN]
    is_close = math.isclose(score, counted, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE) or math.isnan(counted)
    if length != table[STEP_COUNT][row, 0] or not is_close:
        record[RECORD_DIFFERS] = 1


def recorder_clock(env: Any) -> tuple[float, float] | None:
    """Return the present moment and the start of the game, on the outermost recorder's own clock.

    It is None if no layer is a recorder that we know. They are known by name, since SB3 imports torch.
    """
    while env is not None:
        names = {base.__name__ for base in type(env).__mro__}
        if "RecordEpisodeStatistics" in names and hasattr(env, "episode_start_time"):
            if getattr(env, "_stats_key", "episode") == "episode":
                return perf_counter(), env.episode_start_time
        elif "Monitor" in names and hasattr(env, "total_steps"):
            return env.total_steps, env.total_steps - len(env.rewards)
        env = env.env if "Wrapper" in names else None
    return None
