"""Keys and specs that only adapters declare. To all other code, each spec is its base class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from envpool_svc.specs import Binary, Unbounded
from envpool_svc.specs.internal import Shape

RENAMED = {name: f"env_{name}" for name in ("step_count", "is_init")}
"""Keys that both a pool and TorchRL's transforms write, and the names under which the env's own go."""

FLAGS = ("terminated", "truncated", "done")


class Total(Unbounded):
    """An env's reward that is nothing but the sum of its agents' rewards."""

    def __init__(self) -> None:
        super().__init__((1,))


class Mask(Binary):
    """Says which agents of a group are there. Transforms pass it over unless it is named."""

    def __init__(self, agents: int) -> None:
        super().__init__((agents,), np.bool_)


class OneHot(Binary):
    """TorchRL's way to encode choices: the last dimension is blocks of `sizes`, with a single 1 in each."""

    def __init__(self, sizes: Sequence[int], shape: Shape, dtype: Any) -> None:
        super().__init__(shape, dtype)
        self.sizes = tuple(sizes)

    def _rand(self, lead: Shape, rng: np.random.Generator) -> Any:
        shape = (*lead, *self._shape[:-1], 1)
        blocks = [np.arange(size) == rng.integers(size, size=shape) for size in self.sizes]
        return np.concatenate(blocks, -1).astype(self._dtype)
