"""The scores of an evaluation, and the envs' own records, which RecordEpisodeStatistics and Monitor keep."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.common import minor_version
from envpool_svc.envs.layers import is_batch, layers
from envpool_svc.protocol import (
    AUTORESET,
    DONE,
    NO_AUTORESET,
    RECORD,
    RECORD_LENGTH,
    RESTARTED,
    SKIPPED,
    TRUNCATED,
    Key,
    Layout,
    Table,
    final,
)
from envpool_svc.protocol.messages import pack
from envpool_svc.specs.internal import DISABLED, SAME_STEP

_RETURN: Key = ("episode_return",)
# Monitor rounds its sum, and RecordEpisodeStatistics adds float32 rewards in float32.
_TOLERANCE = 1e-3
_COUNTS_WRONGLY = (
    "The RecordEpisodeStatistics around this batch counts wrongly: with autoreset disabled it clears all "
    "records when one env is reset, and before Gymnasium 1.4 it misses a step with same-step autoreset. "
    "Wrap each single env instead, or use another autoreset mode."
)


class Starts(NamedTuple):
    """The resets that some rows are waiting for, and what the policy is told of their episodes."""

    rows: np.ndarray
    seeds: list[int | None]
    options: list[bytes]
    labels: dict[str, np.ndarray]


class Scores:
    """Says which envs of an evaluation step or reset next, and counts their episodes, in any process.

    Episode `k` belongs to env `k % num_envs`, since taking the first episodes to finish would favour short
    ones. Methods take a `table` whose rows are the `envs`.

    Args:
        episodes: how many to play of each task, or in all.
        seed: the seed of episode 0. With a seed or tasks, the evaluation makes every reset itself.
        tasks: the pickled reset options of each task, if there are any.

    Attributes:
        columns: the result, with one row for each episode.
        returns: the keys of those columns that sum a reward, each with that reward's field.
        envs: what is known of each env. `episode` is the one that it is playing. `max_lives` is how many ends
            in a row may lack a record, or 0 if none is expected. `lives` counts those ends. `under_way` says
            that the env's game may have begun before the evaluation.
    """

    def __init__(
        self, layout: Layout, episodes: int, seed: int | None, tasks: Sequence[bytes], reads_records: bool
    ) -> None:
        self._episodes, self._seed, self._tasks = episodes, seed, tasks
        self._is_batched, self._reads_records = layout.is_batched, reads_records
        self.mode = AUTORESET if seed is None and not tasks else NO_AUTORESET
        self._count = count = episodes * max(len(tasks), 1)
        rewards = [field for field in layout.rewards if field.key[-1] == "reward"]
        self.returns = {(*field.key[1:-1], *_RETURN): field for field in rewards}
        self._infos = [field.key for field in layout.infos]
        self.columns = Table.allocate(layout.infos, (count,))
        self.columns.update(
            {key: np.zeros((count, *field.spec.shape)) for key, field in self.returns.items()}
        )
        self.columns["episode_length",] = self._lengths = np.zeros(count, np.int64)
        self.columns["env_index",] = self._owners = np.arange(count) % layout.num_envs
        if tasks:
            self.columns["task_index",] = np.arange(count) // episodes
        numbers = [(name, np.int64) for name in ("episode", "lives", "max_lives")]
        flags = ("needs_reset", "under_way", "lacks_record", "record_differs", "has_given_up")
        self.envs = np.zeros(layout.num_envs, numbers + [(name, np.bool_) for name in flags])
        self.envs["episode"] = np.arange(layout.num_envs)

    def stepping(self, envs: range) -> np.ndarray:
        """Return the rows to step next. A batch steps as a whole, and its surplus rows are ignored."""
        rows = self._playing(envs)
        return np.arange(len(envs)) if self._is_batched and len(rows) else rows

    def starts(self, envs: range, *, of_all: bool = False) -> Starts | None:
        """Return the resets that must come before the next step, or those of all rows that play."""
        rows, own = self._playing(envs), self.envs[envs.start : envs.stop]
        if not len(rows := rows if of_all else rows[own["needs_reset"][rows]]):
            return None
        episodes, lives = own["episode"][rows], own["lives"][rows]
        # The reset after a lost life does not begin a new game, so it takes no seed.
        seeds = [
            None if self._seed is None or life else self._seed + episode
            for episode, life in zip(episodes.tolist(), lives, strict=True)
        ]
        if not self._tasks:
            return Starts(rows, seeds, [pack(None)] * len(rows), {})
        tasks, repeats = np.divmod(episodes, self._episodes)
        labels = {"task_index": tasks, "repeat_index": repeats}
        return Starts(rows, seeds, [self._tasks[task] for task in tasks], labels)

    def mark_started(self) -> None:
        """Note that the resets from `starts` have been made."""
        self.envs["needs_reset"] = False

    def add(self, table: Table, envs: range) -> None:
        """Count the step that the rows from `stepping` have just taken."""
        rows = self._playing(envs)
        if SKIPPED in table:
            rows = rows[~table[SKIPPED][rows, 0]]
        episodes = self.envs["episode"][rows + envs.start]
        for key, field in self.returns.items():
            self.columns[key][episodes] += table[field.key][rows]
        self._lengths[episodes] += 1
        for row in rows[table[DONE][rows, 0]].tolist():
            self._end(table, row, self.envs[envs[row]])

    def merge(self, other: Scores, envs: range) -> None:
        """Take over what a worker's copy has counted for its envs."""
        own = (self._owners >= envs.start) & (self._owners < envs.stop)
        for key, column in self.columns.items():
            column[own] = other.columns[key][own]
        self.envs[envs.start : envs.stop] = other.envs[envs.start : envs.stop]

    def _playing(self, envs: range) -> np.ndarray:
        return (self.envs["episode"][envs.start : envs.stop] < self._count).nonzero()[0]

    def _end(self, table: Table, row: int, env: np.void) -> None:
        """Deal with a row that is done. That ends an episode, or only one of the lives of a recorded game."""
        episode, steps = env["episode"], self._lengths[env["episode"]]
        score, length, _ = table[RECORD][row] if self._reads_records else (0, 0, 0)
        env["needs_reset"] = self.mode == NO_AUTORESET
        is_lost = RESTARTED in table and table[RESTARTED][row, 0]
        # A game with just the steps that were counted here has begun here, whatever was in doubt.
        if is_lost or (length and env["under_way"] and length != steps):
            for key in (*self.returns, ("episode_length",)):
                self.columns[key][episode] = 0
        elif not length and env["max_lives"]:
            env["lives"] += 1
            if env["lives"] < env["max_lives"] and not table[TRUNCATED][row, 0]:
                return
            env["episode"], env["has_given_up"] = self._count, True
        elif env["lives"] and length < steps:
            # The earlier ends were no lives: a wrapper outside the recorder had ended whole episodes.
            env["episode"], env["has_given_up"] = self._count, True
        else:
            env["lacks_record"] |= not length
            if length:
                counted = self.columns[_RETURN][episode]
                is_close = math.isclose(score, counted.sum(), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
                env["record_differs"] |= length != steps or not is_close
                counted[...], self._lengths[episode] = score, length
            for key in self._infos:
                self.columns[key][episode] = table[final(key)][row]
            env["episode"] += len(self.envs)
        env["lives"], env["under_way"] = 0, False


def store(table: Table, row: int, info: dict[str, Any]) -> None:
    """Store the record in the info of an episode's last step, if that has one."""
    if "episode" in info:
        # Some envs use that key for something else, such as a counter.
        with contextlib.suppress(LookupError, TypeError, ValueError):
            table[RECORD][row] = *(float(np.asarray(info["episode"][key]).item()) for key in "rl"), True


def store_batch(table: Table, rows: Any, infos: list[Any]) -> None:
    """Do `store` for the `rows` of a batch. A record in a later one of `infos` replaces an earlier one's."""
    table[RECORD][rows, RECORD_LENGTH] = 0
    for info in infos:
        if isinstance(info, list):
            for row in np.arange(len(table[RECORD]))[rows].tolist():
                store(table, row, info[row])
        elif info and isinstance(info.get("episode"), dict):
            with contextlib.suppress(LookupError, TypeError, ValueError):
                own = np.arange(len(table[RECORD]))[rows]
                own = own[info["_episode"][own]] if "_episode" in info else own
                values = [np.asarray(info["episode"][key])[own].reshape(len(own)) for key in "rl"]
                table[RECORD][own] = np.stack([*values, np.ones(len(own))], 1)


def recorder_clocks(env: Any, must_record: bool) -> np.ndarray:
    """Return the present moment and the start of the game, on the outermost recorder's own clock.

    There is one row for an env, and one per env for a batch. It is NaN if no layer is a recorder that we
    know, and infinite if the recorder counts wrongly. They are known by name, since SB3 imports torch.
    """
    if not is_batch(env):
        return np.array([_clock(env)])
    names, mode = set().union(*map(_class_names, env.layers())), env.description.autoreset
    if "RecordEpisodeStatistics" in names and (
        (mode == DISABLED and names & {"SyncVectorEnv", "AsyncVectorEnv"})
        or (mode == SAME_STEP and minor_version(sys.modules["gymnasium"].__version__) < (1, 4))
    ):
        if must_record:
            raise ValueError(_COUNTS_WRONGLY)
        return np.full((env.num_envs, 2), math.inf)
    if names & {"RecordEpisodeStatistics", "VecMonitor"}:
        # Every reset reaches these, so no game is ever under way after one.
        return np.zeros((env.num_envs, 2))
    return np.array([_clock(single) for single in env.single_envs() or [None] * env.num_envs])


def _clock(env: Any) -> tuple[float, float]:
    for layer in layers(env):
        names = _class_names(layer)
        if "RecordEpisodeStatistics" in names and hasattr(layer, "episode_start_time"):
            if getattr(layer, "_stats_key", "episode") == "episode":
                return perf_counter(), layer.episode_start_time
        elif "Monitor" in names and hasattr(layer, "total_steps"):
            return layer.total_steps, layer.total_steps - len(layer.rewards)
    return math.nan, math.nan


def _class_names(layer: Any) -> set[str]:
    return {base.__name__ for base in type(layer).__mro__}
