"""Random actions, from one stream per env, or per batch of envs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.envs.masks import action_masks
from envpool_svc.protocol import Layout, Table
from envpool_svc.specs.internal import Description, leaves

_BLOCK_BYTES = 4096
_MAX_AHEAD = 256
# Keeps an env's actions independent of its own generator, which has the same seed.
_STREAM = (0xAC7,)


class ActionStreams(NamedTuple):
    """The random actions of some envs: each generator's seed or state, and what has been drawn ahead."""

    seeds: list[int | None]
    states: list[Any]
    cursors: np.ndarray
    blocks: list[np.ndarray]


class RandomActions:
    """Draws each env's actions a block ahead, within its own bounds, so that a batch is one look-up.

    If the envs have action masks, `draw` reads them from the table, whose rows must then be current.
    """

    def __init__(self, layout: Layout, table: Table, descriptions: Sequence[Description]) -> None:
        self._descriptions = descriptions
        self._fields = fields = layout.actions
        self._paths = [path for path, _ in leaves(layout.description.action)]
        self._table, self._roots = table, {"observation": layout.observation_root, "info": ("info",)}
        self._masks = action_masks(layout.description, layout.info_spec)
        self._owners = np.arange(len(descriptions))  # The env whose generator each env draws from.
        size = sum(field.row_bytes if field.shared else _BLOCK_BYTES for field in fields)
        self._ahead = min(max(_BLOCK_BYTES // max(size, 1), 1), _MAX_AHEAD)
        self._blocks: list[np.ndarray] = []
        self._cursors = np.full(len(descriptions), self._ahead)
        # An env's generator is made when it is first needed, from its state or else from its seed.
        self._seeds: dict[int, int] = {}
        self._states: dict[int, Any] = {}
        self._generators: dict[int, np.random.Generator] = {}

    def seed(self, envs: Sequence[int], seeds: Sequence[int | None]) -> None:
        """Restart the streams of those envs that have a seed."""
        for env, seed in zip(envs, seeds, strict=True):
            if seed is not None:
                self._seeds[env] = seed
                self._generators.pop(env, None)
                self._states.pop(env, None)
                self._cursors[env] = self._ahead

    def draw(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return the next action of each of `rows`, as one array for each action key."""
        actions = self._draw_freely(rows)
        for mask in self._masks:
            column = self._table[(*self._roots[mask.role], *mask.path)]
            own = actions[self._paths.index(mask.action_path)]
            mask.apply(own, column[rows], lambda some: self._uniform(rows[some]))
        return actions

    def _uniform(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self._generator(env).random() for env in self._owners[rows].tolist()])

    def _draw_freely(self, rows: np.ndarray) -> list[np.ndarray]:
        if not self._blocks:
            self._allocate()
        cursors = self._cursors.take(rows)
        if len(spent := (cursors == self._ahead).nonzero()[0]):
            for env in rows[spent].tolist():
                for block, actions in zip(self._blocks, self._sample(env, self._ahead), strict=True):
                    block[env] = actions
            cursors[spent] = 0
        self._cursors[rows] = cursors + 1
        return [block[rows, cursors] for block in self._blocks]

    def save(self, env: int) -> dict[str, Any]:
        """Return an env's stream: its generator, and the actions that have been drawn ahead."""
        ahead = [block[env, self._cursors[env] :] for block in self._blocks]
        return {"generator": self._generator(env).bit_generator.state, "ahead": ahead}

    def load(self, env: int, saved: dict[str, Any]) -> None:
        """Go on with a stream that `save` returned."""
        if not self._blocks:
            self._allocate()
        self._generator(env).bit_generator.state = saved["generator"]
        self._cursors[env] = cursor = self._ahead - max(map(len, saved["ahead"]), default=0)
        for block, ahead in zip(self._blocks, saved["ahead"], strict=False):
            block[env, cursor:] = ahead

    def export(self, envs: range) -> ActionStreams:
        """Return the streams of a worker's envs, for another process to go on with."""
        own, owners = slice(envs.start, envs.stop), self._owners_among(envs)
        states = [
            self._generators[env].bit_generator.state if env in self._generators else self._states.get(env)
            for env in owners
        ]
        seeds = list(map(self._seeds.get, owners))
        return ActionStreams(seeds, states, self._cursors[own], [block[own] for block in self._blocks])

    def adopt(self, envs: range, streams: ActionStreams) -> None:
        """Have `envs` go on with the streams that `export` has returned."""
        if not self._blocks:
            self._allocate()
        for env, seed, state in zip(self._owners_among(envs), streams.seeds, streams.states, strict=True):
            self._generators.pop(env, None)
            if seed is not None:
                self._seeds[env] = seed
            if state is not None:
                self._states[env] = state
        self._cursors[envs.start : envs.stop] = streams.cursors
        for block, drawn in zip(self._blocks, streams.blocks, strict=False):
            block[envs.start : envs.stop] = drawn

    def _owners_among(self, envs: range) -> range:
        return envs

    def _allocate(self) -> None:
        lead = (len(self._cursors), self._ahead)
        self._blocks = [np.empty((*lead, *field.spec.shape), field.spec.dtype) for field in self._fields]

    def _generator(self, env: int) -> np.random.Generator:
        if env not in self._generators:
            sequence = np.random.SeedSequence(self._seeds.get(env), spawn_key=_STREAM)
            self._generators[env] = np.random.default_rng(sequence)
            if env in self._states:
                self._generators[env].bit_generator.state = self._states.pop(env)
        return self._generators[env]

    def _sample(self, env: int, count: int) -> list[np.ndarray]:
        """Return `count` new actions from an env's stream, as one array for each action key."""
        own: Any = self._descriptions[env].action
        return [(own[path] if path else own).rand((count,), rng=self._generator(env)) for path in self._paths]


class BatchActions(RandomActions):
    """Draws the actions of a whole batch at once, from the stream of its first env."""

    def __init__(
        self, layout: Layout, table: Table, descriptions: Sequence[Description], shares: Sequence[range]
    ) -> None:
        super().__init__(layout, table, descriptions)
        self._owners = np.repeat([share.start for share in shares], list(map(len, shares)))
        self._shares, self._starts = shares, [share.start for share in shares]
        self._ahead = 0  # A batch draws nothing ahead, so its saved stream is only its generator.
        self._latest = [np.empty((len(descriptions), *f.spec.shape), f.spec.dtype) for f in self._fields]

    def _draw_freely(self, rows: np.ndarray) -> list[np.ndarray]:
        if len(self._shares) == 1 and len(rows) == len(self._descriptions) and (rows[1:] > rows[:-1]).all():
            return self._sample(0, len(rows))  # This is how a worker draws, at every step.
        is_asked = np.zeros(len(self._descriptions), np.bool_)
        is_asked[rows] = True
        for share in itertools.compress(self._shares, np.logical_or.reduceat(is_asked, self._starts)):
            for column, actions in zip(self._latest, self._sample(share.start, len(share)), strict=True):
                column[share.start : share.stop] = actions
        return [column.take(rows, 0) for column in self._latest]

    def _owners_among(self, envs: range) -> range:
        return envs[:1]


def random_actions(
    layout: Layout, table: Table, descriptions: Sequence[Description], shares: Sequence[range]
) -> RandomActions:
    """Return the random actions for the envs of `table`, which has one description for each row."""
    if layout.is_batched:
        return BatchActions(layout, table, descriptions, shares)
    return RandomActions(layout, table, descriptions)
