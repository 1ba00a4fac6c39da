"""What a worker needs to run a rollout by itself, and what it gives back."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple, Protocol

import numpy as np

from envpool_svc.protocol import Field, Key, Layout, Rows, Scores, Table
from envpool_svc.specs import Spec


class Agent(Protocol):
    """Chooses the actions of a worker's envs, and stores each input as the root of its transition."""

    def start(self, layout: Layout, table: Table, rollout: Table, envs: range, steps: int) -> None:
        """Take the worker's rows of the pool's table and of the rollout, which may lack the root's keys."""

    def act(self, step: int, rows: Rows) -> None:
        """Put the actions of `rows` in the table, and their roots in the rollout."""

    def save(self, step: int | None) -> Any:
        """Return what it has stored outside the rollout's table, for one step or for all, and its state."""

    def restore(self, step: int, saved: Any) -> None:
        """Take back what `save` returned for a step, in a worker's replacement."""


class Job(NamedTuple):
    """One rollout, for all workers. Arrays have a row for every env of the pool."""

    steps: int
    agent: Agent
    objects: dict[Key, np.ndarray]  # The current values outside the segment, which only the parent holds.
    scores: Scores | None  # In an evaluation, each env stops once it has run its episodes.


def recorded_fields(layout: Layout, scores: Scores | None) -> list[Field]:
    """Return the columns of a job's table. An evaluation records none."""
    return [] if scores else layout.roots + layout.outcomes


class Result(NamedTuple):
    """One worker's part of a rollout."""

    columns: dict[Key, np.ndarray]  # Those that the parent cannot read in shared memory.
    saved: Any  # From `Agent.save`.
    scores: Scores | None
    policy_seconds: float


class RandomAgent:
    """Plays actions `[N, T]` that the parent has drawn from the envs' own streams. It needs no torch."""

    def __init__(self, actions: dict[Key, np.ndarray]) -> None:
        self._actions = actions

    def start(self, layout: Layout, table: Table, rollout: Table, envs: range, steps: int) -> None:
        self._plays = [(table[key], drawn[envs.start : envs.stop]) for key, drawn in self._actions.items()]
        roots = [field.key for field in layout.roots if field.key in rollout]
        self._copies = [(rollout[key], table[key]) for key in roots]

    def act(self, step: int, rows: Rows) -> None:
        for column, drawn in self._plays:
            column[...] = drawn[:, step]
        for target, source in self._copies:
            # An env may change an action that is an object.
            target[:, step] = copy.deepcopy(source) if source.dtype.hasobject else source

    def save(self, step: int | None) -> Any:
        pass

    def restore(self, step: int, saved: Any) -> None:
        pass


class RandomBatchAgent(RandomAgent):
    """Draws a batch's actions as it goes, so that the parent need not draw those of all batches first.

    Args:
        streams: by each batch's first env, the spec of each action key, and the generator, whose state
            `save` returns.
    """

    def __init__(self, streams: dict[int, tuple[list[Spec], np.random.Generator]]) -> None:
        super().__init__({})
        self._streams = streams

    def start(self, layout: Layout, table: Table, rollout: Table, envs: range, steps: int) -> None:
        super().start(layout, table, rollout, envs, steps)
        specs, self._generator = self._streams[envs.start]
        self._draws = [(table[field.key], spec) for field, spec in zip(layout.actions, specs, strict=True)]

    def act(self, step: int, rows: Rows) -> None:
        for column, spec in self._draws:
            column[...] = spec.rand((len(column),), rng=self._generator)
        super().act(step, rows)

    def save(self, step: int | None) -> Any:
        return self._generator.bit_generator.state

    def restore(self, step: int, saved: Any) -> None:
        self._generator.bit_generator.state = saved
