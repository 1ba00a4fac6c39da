"""Seeds, saves and loads a worker's global random generators."""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from envpool_svc.envs.internal import global_generators, set_global_generators
from envpool_svc.process.script import Seeds, after_import


class Generators:
    """Seeds `random`, `numpy.random` and torch, also where an env imports torch only later.

    Args:
        seeds: what follows from the script's own generators.
        launch: tells this process from the pool's others, past and present.

    Attributes:
        of_process: this process's, if it is a worker. Otherwise the generators are the caller's.
    """

    of_process: ClassVar[Generators | None] = None

    def __init__(self, seeds: Seeds, launch: Sequence[int]) -> None:
        self._defaults = [seed and (*seed, *launch) for seed in seeds]
        self._torch_seed = 0
        self._seeded: dict[str, Any] = {}  # The states before any draw.
        self._awaiting_torch: dict[str, Any] = {}
        Generators.of_process = self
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
        self._awaiting_torch = {}
        if "torch" in sys.modules:
            self._seed_torch(sys.modules["torch"])
        self._seeded = global_generators()

    def save(self) -> dict[str, Any]:
        """Return the generators' states, and whether any has been drawn from since it was seeded."""
        states = self._awaiting_torch | global_generators()
        return {"states": states, "torch_seed": self._torch_seed, "drawn": states != self._seeded}

    def load(self, saved: dict[str, Any]) -> None:
        """Go on from what `save` returned."""
        self._torch_seed = saved["torch_seed"]
        self._awaiting_torch = {name: state for name, state in saved["states"].items() if name == "torch"}
        set_global_generators(saved["states"])
        if "torch" in sys.modules:
            self._seed_torch(sys.modules["torch"])
        self._seeded = {} if saved["drawn"] else self.save()["states"]

    def _seed_torch(self, torch: ModuleType) -> None:
        torch.manual_seed(self._torch_seed)
        set_global_generators(self._awaiting_torch)
        self._seeded["torch"] = global_generators()["torch"]
