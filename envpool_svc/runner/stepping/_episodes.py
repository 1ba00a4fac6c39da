"""The only implementation of autoreset, `step_count`, `is_init` and the marks of lost steps."""

from __future__ import annotations

import abc
import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

from envpool_svc.common import unpickle
from envpool_svc.envs.snapshots import dumps
from envpool_svc.protocol import (
    AUTORESET,
    IS_INIT,
    METERS,
    RESTARTED,
    STEP_COUNT,
    Layout,
    Meter,
    Table,
    final,
)
from envpool_svc.runner.stepping._envs import Envs
from envpool_svc.runner.stepping._faults import Faults
from envpool_svc.runner.stepping._values import Index


class Episodes(abc.ABC):
    """Counts and resets episodes in the worker's rows of the table. A subclass calls the envs.

    Each line here works alike for one row and for many. An env's exception goes to `Faults`, which leaves
    that env's row as it is.
    """

    def __init__(self, envs: Envs, layout: Layout, table: Table, faults: Faults) -> None:
        self._envs, self._table, self._faults, self._outbox = envs.objects, table, faults, faults.outbox
        # After a restart, a factory may have failed. The parent will ask for that env again.
        self._descriptions = [each or layout.description for each in envs.descriptions]
        self._counts, self._is_init = self._column(table[STEP_COUNT]), self._column(table[IS_INIT])
        self._flags = {field.key: self._column(table[field.key]) for field in layout.flags}
        self._terminated, self._truncated, self._done, *_ = self._flags.values()
        self._meters = [self._column(table[METERS], at) for at in range(Meter.COUNT)]
        self._finals = [(table[f.key], table[final(f.key)]) for f in layout.states if f.shared]
        self._rewards = [table[field.key] for field in layout.rewards]
        # The units whose next step does not reach the env: None marks it as lost, and a function replaces it.
        self._replaced: dict[int, Callable[[], None] | None] = {}
        # The units whose step is complete but for its automatic reset, which a restart has us try again.
        self._unreset: set[int] = set()

    def step(self, mode: int, rows: Sequence[int] | None = None) -> None:
        """Step some rows, or all, with the actions in the table."""
        raise NotImplementedError

    @abc.abstractmethod
    def reset(self, rows: Sequence[int], seeds: Sequence[int | None], options: Sequence[Any]) -> None:
        """Start new episodes at the caller's request. There is one seed, and one `options`, for each unit."""

    @abc.abstractmethod
    def info(self, unit: int, final: bool) -> dict[str, Any]:
        """Return the info of the current input, or of the last episode's end."""

    def mark_lost(self, unit: int) -> None:
        """Have the unit's next step be the marked transition of a restart."""
        self._replaced[unit] = None

    def replace_next_step(self, unit: int, work: Callable[[], None]) -> None:
        """Have `work` done in the place of the unit's next step."""
        self._replaced[unit] = work

    def lacks_only_reset(self, row: int) -> bool:
        """Whether the row's last step is complete, and only its automatic reset has failed."""
        return self._faults.unit_of(row) in self._unreset

    def save(self, unit: int) -> dict[str, Any]:
        """Return what a checkpoint needs of one env, or one batch, besides its rows of the table."""
        infos = [_converted(dumps, self.info(unit, is_final)) for is_final in (False, True)]
        return {"infos": infos, "is_lost": unit in self._replaced and self._replaced[unit] is None}

    def load(self, unit: int, saved: dict[str, Any]) -> None:
        """Go on from what `save` returned and the parent has added, and drop what was due for the unit."""
        rows = self._rows_of(unit)
        for key, value in saved["columns"].items():
            self._table[key][rows] = value
        self._table[METERS][rows, Meter.RETURN] = saved["return"]
        self._set_infos(unit, *(_converted(unpickle, info) for info in saved["infos"]))
        self._outbox.resend_info(unit)
        self._replaced.pop(unit, None)
        self._unreset.discard(unit)
        if saved["is_lost"]:
            self.mark_lost(unit)

    @abc.abstractmethod
    def _column(self, array: Any, at: int = 0) -> Any:
        """Return one number of each row of `array`, in the form that is fastest to store into."""

    @abc.abstractmethod
    def _rows_of(self, unit: int) -> Index: ...

    @abc.abstractmethod
    def _set_infos(self, unit: int, current: dict[str, Any], last: dict[str, Any]) -> None:
        """Set what `info` returns."""

    @abc.abstractmethod
    def _store_lost_step(self, rows: Index) -> None:
        """Store the info of a step that a restart has lost."""

    @abc.abstractmethod
    def _keep_last(self, rows: Index, will_reset: bool) -> None:
        """Keep what an episode's last step returned that does not lie in the segment."""

    @abc.abstractmethod
    def _reset_ended(self, rows: Index) -> None:
        """Store the first values of the next episodes. This raises what the env raises."""

    def _count_episode(self, rows: Index) -> None:
        meters = self._meters
        meters[Meter.EPISODES][rows] += 1.0
        meters[Meter.RETURN_SUM][rows] += meters[Meter.RETURN][rows]
        meters[Meter.LENGTH_SUM][rows] += self._counts[rows]

    def _end_episode(self, rows: Index, terminated: Any, truncated: Any, mode: int) -> None:
        self._terminated[rows], self._truncated[rows], self._done[rows] = terminated, truncated, True
        # The last values are kept before the reset, because some envs reuse one array for every step.
        for current, last in self._finals:
            last[rows] = current[rows]
        try:
            self._keep_last(rows, mode == AUTORESET)
        except BaseException as error:
            self._faults.report(rows, error)
        else:
            if mode == AUTORESET:
                self._autoreset(rows)

    def _autoreset(self, rows: Index) -> None:
        """Start the next episodes. If that fails, the rows stay as the last step left them."""
        step_writes = len(self._outbox.writes)
        try:
            self._reset_ended(rows)
        except BaseException as error:
            for current, last in self._finals:
                current[rows] = last[rows]
            self._unreset.add(self._faults.unit_of(rows))
            self._faults.report(rows, error, step_writes=step_writes)
        else:
            self._start_episode(rows)

    def _start_episode(self, rows: Index) -> None:
        self._counts[rows], self._is_init[rows], self._meters[Meter.RETURN][rows] = 0, True, 0.0
        self._meters[Meter.RESETS][rows] += 1.0

    def _clear_flags(self, rows: Index) -> None:
        for flag in self._flags.values():
            flag[rows] = False

    def _clear_rewards(self, rows: Index) -> None:
        for column in self._rewards:
            column[rows] = 0

    def _replace_step(self, unit: int, mode: int) -> None:
        """Do what is due in the place of a unit's step."""
        if work := self._replaced.pop(unit):
            work()
        elif unit in self._unreset:
            self._unreset.remove(unit)
            self._repeat_autoreset(unit)
        else:
            self._lose_step(self._rows_of(unit), mode)

    def _repeat_autoreset(self, unit: int) -> None:
        self._autoreset(self._rows_of(unit))

    def _lose_step(self, rows: Index, mode: int) -> None:
        self._clear_rewards(rows)
        try:
            self._store_lost_step(rows)
        except BaseException as error:
            self._faults.report(rows, error)
            return
        self._clear_flags(rows)
        self._counts[rows] += 1
        self._is_init[rows] = False
        if RESTARTED in self._flags:  # A pool without restarts lacks it, and may have loaded a lost step.
            self._flags[RESTARTED][rows] = True
        self._end_episode(rows, False, True, mode)


def copy_info(info: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of an episode's last info, which the env's reset cannot change."""
    try:
        return copy.deepcopy(info)
    except Exception:
        # An info that holds a simulator's handle must not stop a pool that never asks for it.
        return dict(info)


def _converted(convert: Any, info: dict[str, Any]) -> dict[str, Any]:
    converted = {}
    for key, value in info.items():
        # An info decides no step, so one that holds a simulator's handle must not stop a checkpoint.
        with contextlib.suppress(Exception):
            converted[key] = convert(value)
    return converted
