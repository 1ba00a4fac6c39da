"""What a worker needs to run a rollout by itself, and what it gives back."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.common import unpickle
from envpool_svc.protocol import Key, Layout, Rows, Table, aligned
from envpool_svc.runner.random_actions import ActionStreams, RandomActions
from envpool_svc.runner.records import Scores, Starts


class Agent:
    """Chooses the actions of a worker's envs, and stores each input as the root of its transition."""

    def start(self, layout: Layout, table: Table, rollout: Table, envs: range, steps: int) -> None:
        """Take the worker's rows of the pool's table and of the rollout, which may lack the root's keys."""

    def begin(self, starts: Starts) -> None:
        """Get ready for episodes of an evaluation."""

    def act(self, step: int, rows: Rows) -> None:
        """Put the actions of `rows` in the table, and their roots in the rollout."""

    def check(self, before_call: Callable[[], object]) -> None:
        """After the last step, raise EnvPoolError if a policy has changed its state. This may call it."""

    def save(self, step: int | None) -> Any:
        """Return what it has stored outside the rollout's table, for one step or for all, and its state."""

    def restore(self, step: int, saved: Any) -> None:
        """Take back what `save` returned for a step, in a worker's replacement."""


class Job(NamedTuple):
    """A rollout that all workers run by themselves. Arrays have a row for every env of the pool."""

    shares: Sequence[range]
    agent: Agent
    objects: dict[Key, np.ndarray]  # The current values outside the segment, which only the parent holds.
    scores: Scores | None  # An evaluation records only these. Each env stops after its episodes.


def rollout_size(layout: Layout, steps: int) -> int:
    """Return the bytes of the memory that `map_rollout` needs."""
    return aligned(8 * layout.num_envs) + Table.size(layout.roots + layout.outcomes, (layout.num_envs, steps))


def map_rollout(layout: Layout, steps: int, memory: Any) -> tuple[Table, np.ndarray]:
    """Return a rollout's table `[N, T]`, and the place in it of the step that each env was sent last."""
    places = np.ndarray(layout.num_envs, np.int64, memory)
    fields, shape = layout.roots + layout.outcomes, (layout.num_envs, steps)
    return Table.allocate(fields, shape, memory, aligned(places.nbytes)), places


class Result(NamedTuple):
    """One worker's part of a rollout."""

    columns: dict[Key, np.ndarray]  # Those that the parent cannot read in shared memory.
    saved: Any  # From `Agent.save`.
    scores: Scores | None
    policy_seconds: float


class RandomAgent(Agent):
    """Draws random actions as the parent would, from the envs' own streams. It needs no torch.

    Args:
        descriptions: by each worker's first env, the pickled description of each of its envs, or its batch.
        streams: by the same, the result of `RandomActions.export`. `save` returns what has become of it.
    """

    def __init__(self, descriptions: dict[int, bytes], streams: dict[int, ActionStreams]) -> None:
        self._descriptions, self._streams = descriptions, streams

    def start(self, layout: Layout, table: Table, rollout: Table, envs: range, steps: int) -> None:
        own = _load_descriptions(self._descriptions[envs.start])
        self._rows = range(len(envs))
        self._random = RandomActions(layout, table, own * (len(envs) // len(own)), [self._rows])
        self._random.adopt(self._rows, self._streams[envs.start])
        self._actions = [table[field.key] for field in layout.actions]
        self._copies = [(rollout[f.key], table[f.key]) for f in layout.roots if f.key in rollout]
        self._replayed = 0

    def begin(self, starts: Starts) -> None:
        self._random.seed(starts.rows.tolist(), starts.seeds)

    def act(self, step: int, rows: Rows) -> None:
        for column, actions in zip(self._actions, self._random.draw(rows)):  # noqa: B905
            is_objects = column.dtype.hasobject
            column[... if rows is None else rows] = np.fromiter(actions, object) if is_objects else actions
        for target, source in self._copies:
            # An env may change an action that is an object.
            target[:, step] = copy.deepcopy(source) if source.dtype.hasobject else source

    def save(self, step: int | None) -> ActionStreams | None:
        return self._random.export(self._rows) if step is None else None

    def restore(self, step: int, saved: None) -> None:
        # Drawing the lost worker's actions again costs less than saving the streams at every step would.
        for _ in range(self._replayed, step + 1):
            self._random.draw(None)
        self._replayed = step + 1


_load_descriptions = functools.lru_cache(1)(unpickle)
