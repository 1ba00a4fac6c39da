"""Sorts the transitions of a run into whole episodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tensordict import TensorDict

Key = tuple[str, ...]


@dataclass
class Episode:
    """One env's episode, as rows of values.

    Attributes:
        number: how many episodes this env began before it.
        states: what the env showed after its reset and after each step, so one more row than `steps`.
    """

    env_index: int
    number: int
    states: list[tuple[Any, ...]]
    steps: list[tuple[Any, ...]] = field(default_factory=list)


class Episodes:
    """Collects episodes in `finished`, from which the caller may take them.

    Args:
        state_keys: keys that an input batch has, and that a transition has under `next`.
        step_keys: other keys of a transition.
    """

    def __init__(self, state_keys: Sequence[Key], step_keys: Sequence[Key]) -> None:
        self.state_keys, self.step_keys = state_keys, step_keys
        self.finished: list[Episode] = []
        self._next_keys = [("next", *key) for key in state_keys]
        self._open: dict[int, Episode] = {}
        self._begun: dict[int, int] = {}
        self._lost = 0

    @property
    def unfinished(self) -> int:
        """The number of episodes that have steps and no end: those under way, and those lost to a restart."""
        return self._lost + sum(bool(episode.steps) for episode in self._open.values())

    def see_inputs(self, batch: TensorDict) -> None:
        """Take the first observations from an input batch, before a policy can change them."""
        if not len(rows := np.flatnonzero(batch["is_init"].numpy(force=True))):
            return
        envs, columns = batch["env_index"].tolist(), _columns(batch, self.state_keys)
        for row in rows.tolist():
            env = envs[row]
            if env in self._open:
                self._lost += bool(self._open[env].steps)
            self._begun[env] = self._begun.get(env, -1) + 1
            self._open[env] = Episode(env, self._begun[env], [_row(columns, row)])

    def add(self, transitions: TensorDict) -> None:
        """Add one step to the episode of each env in `transitions`."""
        states, steps = _columns(transitions, self._next_keys), _columns(transitions, self.step_keys)
        done, restarted, skipped = (_flags(transitions, name) for name in ("done", "restarted", "skipped"))
        for row, env in enumerate(transitions["env_index"].tolist()):
            if restarted[row]:
                self._lost += self._open.pop(env, None) is not None
            elif not skipped[row]:
                episode = self._open[env]
                episode.states.append(_row(states, row))
                episode.steps.append(_row(steps, row))
                if done[row]:
                    self.finished.append(self._open.pop(env))


def _flags(transitions: TensorDict, name: str) -> list[bool]:
    flags = transitions.get(("next", name), None)
    return [False] * len(transitions) if flags is None else flags.flatten().tolist()


def _columns(batch: TensorDict, keys: Sequence[Key]) -> list[Any]:
    """Return an array for each key, or a list where its values are not tensors."""
    from tensordict import is_non_tensor

    values = [batch.get(key) for key in keys]
    return [value.tolist() if is_non_tensor(value) else value.numpy(force=True) for value in values]


def _row(columns: list[Any], row: int) -> tuple[Any, ...]:
    # Copies, since a view would keep the rows of all envs in memory for as long as this episode lasts.
    return tuple(column[row] if isinstance(column, list) else column[row].copy() for column in columns)
