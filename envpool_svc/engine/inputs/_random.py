"""Random actions, from one stream per env, or per batch of envs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from envpool_svc.envs.masks import action_masks
from envpool_svc.protocol import Layout, Table
from envpool_svc.specs.internal import Description, leaves

_BLOCK_BYTES = 4096
_MAX_AHEAD = 256
# Keeps an env's actions independent of its own generator, which has the same seed.
_STREAM = (0xAC7,)


class RandomActions:
    """Draws each env's actions a block ahead, within its own bounds, so that a batch is one look-up.

    Attributes:
        has_masks: whether `draw` reads action masks from the table. It must then be called for each step
            in turn, once the rows are current.
    """

    def __init__(self, layout: Layout, table: Table, descriptions: Sequence[Description]) -> None:
        self._descriptions = descriptions
        self._fields = fields = layout.actions
        self._paths = [path for path, _ in leaves(layout.description.action)]
        self._table, self._roots = table, {"observation": layout.observation_root, "info": ("info",)}
        self._masks = action_masks(layout.description, layout.info_spec)
        self.has_masks = bool(self._masks)
        self._owners = np.arange(len(descriptions))  # The env whose generator each env draws from.
        size = sum(field.row_bytes if field.shared else _BLOCK_BYTES for field in fields)
        self._ahead = min(max(_BLOCK_BYTES // max(size, 1), 1), _MAX_AHEAD)
        self._blocks: list[np.ndarray] = []
        self._cursors = np.full(len(descriptions), self._ahead)
        self._seeds: dict[int, int] = {}
        self._generators: dict[int, np.random.Generator] = {}

    def seed(self, envs: Sequence[int], seeds: Sequence[int | None]) -> None:
        """Restart the streams of those envs that have a seed."""
        for env, seed in zip(envs, seeds, strict=True):
            if seed is not None:
                self._seeds[env] = seed
                self._generators.pop(env, None)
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
                self._refill(env)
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

    def _allocate(self) -> None:
        lead = (len(self._cursors), self._ahead)
        self._blocks = [np.empty((*lead, *field.spec.shape), field.spec.dtype) for field in self._fields]

    def _generator(self, env: int) -> np.random.Generator:
        if env not in self._generators:
            sequence = np.random.SeedSequence(self._seeds.get(env), spawn_key=_STREAM)
            self._generators[env] = np.random.default_rng(sequence)
        return self._generators[env]

    def _refill(self, env: int) -> None:
        own: Any = self._descriptions[env].action
        for path, block in zip(self._paths, self._blocks, strict=True):
            block[env] = (own[path] if path else own).rand((self._ahead,), rng=self._generator(env))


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
        is_asked = np.zeros(len(self._descriptions), np.bool_)
        is_asked[rows] = True
        for share in itertools.compress(self._shares, np.logical_or.reduceat(is_asked, self._starts)):
            specs, generator = self.stream(share.start)
            for spec, column in zip(specs, self._latest, strict=True):
                column[share.start : share.stop] = spec.rand((len(share),), rng=generator)
        return [column.take(rows, 0) for column in self._latest]

    def stream(self, env: int) -> tuple[list[Any], np.random.Generator]:
        """Return the spec of each action key of the batch that begins with `env`, and its generator."""
        own: Any = self._descriptions[env].action
        return [own[path] if path else own for path in self._paths], self._generator(env)
