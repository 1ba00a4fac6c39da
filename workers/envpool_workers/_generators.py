"""Seeds a worker's global random generators."""

from __future__ import annotations

import importlib.machinery
import random
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np


class Generators:
    """Seeds `random`, `numpy.random` and torch, also where an env imports torch only later."""

    def __init__(self) -> None:
        self._torch_seed = 0
        if "torch" not in sys.modules:
            sys.meta_path.insert(0, _AfterImport("torch", self._seed_torch))

    def seed(self, entropy: Sequence[int] | None) -> None:
        """Seed from `entropy`, or from the operating system."""
        python, numpy, self._torch_seed = (
            np.random.SeedSequence(entropy).generate_state(3, np.uint64).tolist()
        )
        random.seed(python)
        np.random.seed(divmod(numpy, 2**32))
        if "torch" in sys.modules:
            self._seed_torch(sys.modules["torch"])

    def _seed_torch(self, torch: ModuleType) -> None:
        torch.manual_seed(self._torch_seed)


class _AfterImport:
    """An import finder that calls `then` once the module `name` has been executed."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._then = then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._then(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
