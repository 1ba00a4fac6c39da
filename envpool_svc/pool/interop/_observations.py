"""Copies observations out of the columns, in the containers that the env uses."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from gymnasium.vector.utils import concatenate, create_empty_array

from envpool_svc.engine import Engine
from envpool_svc.protocol import LAST_OBSERVATION, Key, Table, final
from envpool_svc.specs import Composite, NonTensor, Spec, to_gymnasium
from envpool_svc.specs.internal import children, is_tuple


class Observations:
    """Everything returned is the caller's to keep and to change.

    It holds the engine's dict of columns and no column, so that closing the pool unmaps the segment.

    Attributes:
        batch: returns the current observation of every env, batched as Gymnasium does it.
    """

    def __init__(self, engine: Engine) -> None:
        layout, columns = engine.layout, engine.table
        root, spec = layout.observation_root, layout.description.observation
        self.batch = _reader(root, spec, lambda key, leaf: _batch(columns, key, leaf))
        self._last = _reader(final(root), spec, lambda key, leaf: _row(columns, key))
        self._columns = columns

    def last(self, env: int) -> Any:
        """Return the last observation of the episode that has just ended."""
        given = self._columns[LAST_OBSERVATION][env]
        return self._last(env) if given is None else given


def _reader(key: Key, spec: Spec, leaf: Callable[[Key, Spec], Callable[..., Any]]) -> Callable[..., Any]:
    if not isinstance(spec, Composite):
        return leaf(key, spec)
    parts = {native: _reader((*key, name), child, leaf) for name, native, child in children(spec)}
    if is_tuple(spec):
        return lambda *row: tuple(read(*row) for read in parts.values())
    return lambda *row: {native: read(*row) for native, read in parts.items()}


def _batch(columns: Table, key: Key, spec: Spec) -> Callable[[], Any]:
    if not isinstance(spec, NonTensor):
        return lambda: columns[key].copy()
    # Through Gymnasium, where a custom space may have registered its own way to batch.
    space = to_gymnasium(NonTensor(spec.space))
    blank: Any = functools.partial(create_empty_array, space, len(columns[key]))
    return lambda: concatenate(space, copy.deepcopy(columns[key].tolist()), blank())


def _row(columns: Table, key: Key) -> Callable[[int], Any]:
    if columns[key].dtype.hasobject:
        return lambda env: copy.deepcopy(columns[key][env])
    return lambda env: columns[key][env].copy()
