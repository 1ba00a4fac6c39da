"""Saves and loads what a worker keeps about an env: its infos, its mark of a lost step, and its row."""

from __future__ import annotations

import contextlib
from typing import Any

from envpool_svc.common import unpickle
from envpool_svc.envs.snapshots import dumps
from envpool_svc.protocol import METERS, RETURN, Table
from envpool_svc.runner.stepping._batched import BatchedEnv
from envpool_svc.runner.stepping._episodes import Episodes
from envpool_svc.runner.stepping._group import ALL, EnvGroup, Index


def save_row(group: EnvGroup, episodes: Episodes, row: int) -> dict[str, Any]:
    """Return the answer to `SaveRows`."""
    infos = [_converted(dumps, group.info(row, final)) for final in (False, True)]
    saved = {"infos": infos, "is_lost": episodes.is_lost(row)}
    return saved | {"is_new": group.is_new} if isinstance(group, BatchedEnv) else saved


def load_row(group: EnvGroup, episodes: Episodes, table: Table, row: int, saved: dict[str, Any]) -> None:
    """Carry out `LoadRows` for one env, or one batch."""
    rows: Index = row
    if isinstance(group, BatchedEnv):
        rows, group.is_new = ALL, saved["is_new"]
    for key, value in saved["columns"].items():
        table[key][rows] = value
    table[METERS][rows, RETURN] = saved["return"]
    for final, info in zip((False, True), saved["infos"], strict=True):
        group.set_info(row, final, _converted(unpickle, info))
    episodes.forget(row)
    if saved["is_lost"]:
        episodes.mark_lost([row])


def _converted(convert: Any, info: dict[str, Any]) -> dict[str, Any]:
    converted = {}
    for key, value in info.items():
        # An info decides no step, so one that holds a simulator's handle must not stop a checkpoint.
        with contextlib.suppress(Exception):
            converted[key] = convert(value)
    return converted
