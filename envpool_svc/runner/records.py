"""Reads an env's own record of an episode, which RecordEpisodeStatistics and SB3's Monitor keep."""

from __future__ import annotations

import math
from importlib import metadata
from time import perf_counter
from typing import Any

import numpy as np

from envpool_svc.common import minor_version
from envpool_svc.envs.layers import is_batch
from envpool_svc.protocol import (
    METERS,
    RECORD,
    RECORD_DIFFERS,
    RECORD_LENGTH,
    RECORD_RETURN,
    RETURN,
    STEP_COUNT,
    Table,
)
from envpool_svc.specs.internal import DISABLED, SAME_STEP

# Monitor rounds its sum, and RecordEpisodeStatistics adds float32 rewards in float32.
_TOLERANCE = 1e-3
_TAKE_MASK = {"SyncVectorEnv", "AsyncVectorEnv"}
_MASK_IS_TAKEN = (
    "This batch removes `reset_mask` from a reset's options, so the RecordEpisodeStatistics around it clears "
    "the records of all envs when one is reset. Wrap each single env instead, or use another autoreset mode."
)
_STEP_IS_MISSED = (
    "Before Gymnasium 1.4, the RecordEpisodeStatistics around a batch with same-step autoreset misses the "
    "first step of an episode. Wrap each single env instead, or upgrade Gymnasium."
)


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


def store_batch(table: Table, rows: Any, infos: list[Any]) -> None:
    """Do `store` for the `rows` of a batch. A record in a later one of `infos` replaces an earlier one's."""
    record = table[RECORD]
    record[:, RECORD_LENGTH][rows] = 0
    for info in infos:
        if isinstance(info, list):
            for row in np.arange(len(record))[rows].tolist():
                if "episode" in info[row]:
                    store(table, row, info[row])
        elif info and isinstance(info.get("episode"), dict):
            _store_columns(table, np.arange(len(record))[rows], info)


def _store_columns(table: Table, rows: np.ndarray, info: dict[str, Any]) -> None:
    try:
        rows = rows[info["_episode"][rows]] if "_episode" in info else rows
        score, length = (
            np.asarray(info["episode"][key], np.float64)[rows].reshape(len(rows)) for key in "rl"
        )
    except (LookupError, TypeError, ValueError):
        return
    record, counted = table[RECORD], table[METERS][rows, RETURN]
    record[rows, RECORD_RETURN], record[rows, RECORD_LENGTH] = score, length
    is_close = np.isclose(score, counted, _TOLERANCE, _TOLERANCE) | np.isnan(counted)
    record[rows[(length != table[STEP_COUNT][rows, 0]) | ~is_close], RECORD_DIFFERS] = 1


def recorder_clocks(env: Any) -> np.ndarray:
    """Return the present moment and the start of the game, on the outermost recorder's own clock.

    There is one row for an env, and one per env for a batch. It is NaN if no layer is a recorder that we
    know. They are known by name, since SB3 imports torch.
    """
    if not is_batch(env):
        return np.array([_clock(env)])
    names = set().union(*map(_class_names, env.layers()))
    if "RecordEpisodeStatistics" in names:
        if env.description.autoreset == DISABLED and names & _TAKE_MASK:
            raise ValueError(_MASK_IS_TAKEN)
        if env.description.autoreset == SAME_STEP and minor_version(metadata.version("gymnasium")) < (1, 4):
            raise ValueError(_STEP_IS_MISSED)
    if names & {"RecordEpisodeStatistics", "VecMonitor"}:
        # Every reset reaches these, so no game is ever under way after one.
        return np.zeros((env.num_envs, 2))
    return np.array([_clock(single) for single in env.single_envs() or [None] * env.num_envs])


def _clock(env: Any) -> tuple[float, float]:
    while env is not None:
        names = _class_names(env)
        if "RecordEpisodeStatistics" in names and hasattr(env, "episode_start_time"):
            if getattr(env, "_stats_key", "episode") == "episode":
                return perf_counter(), env.episode_start_time
        elif "Monitor" in names and hasattr(env, "total_steps"):
            return env.total_steps, env.total_steps - len(env.rewards)
        env = env.env if "Wrapper" in names else None
    return math.nan, math.nan


def _class_names(layer: Any) -> set[str]:
    return {base.__name__ for base in type(layer).__mro__}
