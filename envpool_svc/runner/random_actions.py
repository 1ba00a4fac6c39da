"""Random actions, from one stream per env, or per batch of envs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envpool_svc.envs.masks import action_masks
from envpool_svc.protocol import Layout, Rows, Table
from envpool_svc.specs.internal import Description, leaves

_BLOCK_BYTES = 4096
_MAX_AHEAD = 256
# Keeps an env's actions independent of its own generator, which has the same seed.
_STREAM = (0xAC7,)


class ActionStreams(NamedTuple):
    """The random actions of consecutive envs: their generators' seeds or states, and what was drawn ahead."""

    sources: list[Any]
    cursors: np.ndarray
    blocks: list[np.ndarray]


class RandomActions:
    """Draws each env's actions a block ahead, within its own bounds, so that a batch is one look-up.

    A native batch draws all its actions at once from the stream of its first env, and nothing ahead. If the
    envs have action masks, `draw` reads them from the table, whose rows must then be current.

    Args:
        descriptions: one for each row of `table`.
        shares: the rows of each worker.
    """

    def __init__(
        self, layout: Layout, table: Table, descriptions: Sequence[Description], shares: Sequence[range]
    ) -> None:
        self._descriptions, count = descriptions, len(descriptions)
        self._paths = [path for path, _ in leaves(layout.description.action)]
        self._table, self._roots = table, {"observation": layout.observation_root, "info": ("info",)}
        self._masks = action_masks(layout.description, layout.info_spec)
        size = sum(field.row_bytes if field.shared else _BLOCK_BYTES for field in layout.actions)
        self._ahead = min(max(_BLOCK_BYTES // max(size, 1), 1), _MAX_AHEAD)
        self._all_rows = np.arange(count)
        self._owners = self._all_rows  # The env whose generator each env draws from.
        self._batches, self._starts = shares if layout.is_batched else (), [share.start for share in shares]
        if self._batches:
            self._owners, self._ahead = np.repeat(self._starts, list(map(len, shares))), 0
        self._blocks = [np.zeros((count, self._ahead, *f.spec.shape), f.spec.dtype) for f in layout.actions]
        self._cursors = np.full(count, self._ahead)
        # Making a generator is slow, so until an env draws, it has only a seed, a saved state or None.
        self._sources: list[Any] = [None] * count

    def seed(self, envs: Sequence[int], seeds: Sequence[int | None]) -> None:
        """Restart the streams of those envs that have a seed."""
        for env, seed in zip(envs, seeds, strict=True):
            if seed is not None:
                self._sources[env], self._cursors[env] = seed, self._ahead

    def draw(self, rows: Rows) -> list[np.ndarray]:
        """Return the next action of each of `rows`, as one array for each action key."""
        envs = self._all_rows if rows is None else rows
        actions = self._draw_batches(envs) if self._batches else self._draw_singly(envs)
        for mask in self._masks:
            column = self._table[(*self._roots[mask.role], *mask.path)]
            own = actions[self._paths.index(mask.action_path)]
            mask.apply(own, column[envs], lambda some: self._uniform(envs[some]))
        return actions

    def save(self, env: int) -> dict[str, Any]:
        """Return an env's stream as a pool's state holds it: its generator, and the actions drawn ahead."""
        ahead = [block[env, self._cursors[env] :] for block in self._blocks]
        return {"generator": self._generator(env).bit_generator.state, "ahead": ahead}

    def load(self, env: int, saved: dict[str, Any]) -> None:
        """Go on with a stream that `save` returned."""
        self._generator(env).bit_generator.state = saved["generator"]
        self._cursors[env] = cursor = self._ahead - max(map(len, saved["ahead"]), default=0)
        for block, ahead in zip(self._blocks, saved["ahead"], strict=False):
            block[env, cursor:] = ahead

    def export(self, envs: range) -> ActionStreams:
        """Return the streams of a worker's envs, which pickle far faster than those from `save` do."""
        own = slice(envs.start, envs.start + 1 if self._batches else envs.stop)
        sources = [s.bit_generator.state if type(s) is np.random.Generator else s for s in self._sources[own]]
        return ActionStreams(sources, self._cursors[own], [block[own] for block in self._blocks])

    def adopt(self, envs: range, streams: ActionStreams) -> None:
        """Have `envs` go on with the streams that `export` has returned."""
        own = slice(envs.start, envs.start + len(streams.sources))
        self._sources[own], self._cursors[own] = streams.sources, streams.cursors
        for block, drawn in zip(self._blocks, streams.blocks, strict=True):
            block[own] = drawn

    def _draw_singly(self, rows: np.ndarray) -> list[np.ndarray]:
        cursors = self._cursors.take(rows)
        if len(spent := (cursors == self._ahead).nonzero()[0]):
            for env in rows[spent].tolist():
                for block, actions in zip(self._blocks, self._sample(env, self._ahead), strict=True):
                    block[env] = actions
            cursors[spent] = 0
        self._cursors[rows] = cursors + 1
        return [block[rows, cursors] for block in self._blocks]

    def _draw_batches(self, rows: np.ndarray) -> list[np.ndarray]:
        count = len(self._descriptions)
        if len(self._batches) == 1 and rows is self._all_rows:
            return self._sample(0, count)  # This is how a worker draws, at every step.
        is_asked = np.zeros(count, np.bool_)
        is_asked[rows] = True
        columns = [np.empty((count, *block.shape[2:]), block.dtype) for block in self._blocks]
        for batch in itertools.compress(self._batches, np.logical_or.reduceat(is_asked, self._starts)):
            for column, actions in zip(columns, self._sample(batch.start, len(batch)), strict=True):
                column[batch.start : batch.stop] = actions
        return [column.take(rows, 0) for column in columns]

    def _uniform(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self._generator(env).random() for env in self._owners[rows].tolist()])

    def _generator(self, env: int) -> np.random.Generator:
        if type(source := self._sources[env]) is not np.random.Generator:
            seed = None if type(source) is dict else source
            self._sources[env] = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=_STREAM))
            if type(source) is dict:
                self._sources[env].bit_generator.state = source
        return self._sources[env]

    def _sample(self, env: int, count: int) -> list[np.ndarray]:
        """Return `count` new actions from an env's stream, as one array for each action key."""
        own: Any = self._descriptions[env].action
        return [(own[path] if path else own).rand((count,), rng=self._generator(env)) for path in self._paths]
