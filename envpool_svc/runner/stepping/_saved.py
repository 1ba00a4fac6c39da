"""What a worker keeps of an env for a checkpoint or restart: its row, infos and wrappers' statistics."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from envpool_svc.common import unpickle
from envpool_svc.envs.snapshots import capture_learned, dumps, may_learn, restore_learned
from envpool_svc.protocol import METERS, RESTARTED, RETURN, STEPS, Table
from envpool_svc.protocol.messages import Learned
from envpool_svc.runner.stepping._batched import BatchedEnv
from envpool_svc.runner.stepping._episodes import Episodes
from envpool_svc.runner.stepping._group import ALL, EnvGroup, Index

_MIN_STEPS, _MAX_STEPS = 16, 4096


class Learning:
    """With `max_restarts`, gives a rebuilt env the statistics that its predecessor's wrappers had gathered.

    An env that has failed is asked itself. In case the worker dies, the parent is told whenever the number of
    steps has doubled, and at least every 4,096 steps.

    Attributes:
        rows: those whose envs have a wrapper that may learn.
    """

    def __init__(self, envs: list[Any], indices: range, table: Table, emit: Callable[[Any], None]) -> None:
        self._envs, self._indices, self._emit, self._steps = envs, indices, emit, table[METERS][:, STEPS]
        self.rows = {
            row for row, env in enumerate(envs) if RESTARTED in table and (env is None or may_learn(env))
        }
        self._due = _MIN_STEPS
        self._kept: dict[int, dict[int, bytes]] = {}

    def tell_if_due(self) -> None:
        """Tell the parent of every env, if enough steps have passed."""
        if (steps := int(self._steps.max())) >= self._due:
            self._due = steps + min(steps, _MAX_STEPS)
            for row in self.rows:
                self.tell(row)

    def tell(self, row: int) -> None:
        """Tell the parent what an env's wrappers have learned."""
        if wrappers := self._capture(row):
            self._emit(Learned(self._indices[row], wrappers))

    def keep(self, row: int, told: dict[int, bytes], is_alive: bool) -> None:
        """Keep the latest statistics of an env that is about to be replaced."""
        self._kept[row] = told | (self._capture(row) if is_alive else {})

    def restore(self, row: int) -> None:
        """Give a new env what `keep` has kept."""
        if wrappers := self._kept.get(row):
            restore_learned(self._envs[row], wrappers)

    def _capture(self, row: int) -> dict[int, bytes]:
        with contextlib.suppress(Exception):  # An env that has failed may be in any condition.
            if row in self.rows and self._envs[row] is not None:
                return capture_learned(self._envs[row])
        return {}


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
