"""Seeds a worker's global random generators."""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from envpool_workers.script import Seeds, after_import


class Generators:
    """Seeds `random`, `numpy.random` and torch, also where an env imports torch only later.

    Args:
        seeds: what follows from the script's own generators.
        launch: tells this process from the pool's others, past and present.
    """

    def __init__(self, seeds: Seeds, launch: Sequence[int]) -> None:
        self._defaults = [seed and (*seed, *launch) for seed in seeds]
        self._torch_seed = 0
        if "torch" not in sys.modules:
            after_import("torch", self._seed_torch)

    def seed(self, entropy: Sequence[int] | None) -> None:
        """Seed from `entropy`, or else from the script's seeds or the operating system."""
        python, numpy, self._torch_seed = (
            int(
                np.random.SeedSequence(default if entropy is None else entropy).generate_state(3, np.uint64)[
                    at
                ]
            )
            for at, default in enumerate(self._defaults)
        )
        random.seed(python)
        np.random.seed(divmod(numpy, 2**32))
        if "torch" in sys.modules:
            self._seed_torch(sys.modules["torch"])

    def _seed_torch(self, torch: ModuleType) -> None:
        torch.manual_seed(self._torch_seed)
