"""The seeds that take envs back to training after a seeded evaluation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

# Keeps these seeds apart from the others that follow from a reset's seed.
_STREAM = 0xE7A1


class Seeds:
    """Gives a fresh seed to the first unseeded reset that follows a temporary seed.

    Otherwise the env's generator would go on from the temporary seed, and repeat the same starts each time.

    Attributes:
        last: each env's last lasting seed, or the fresh one that has followed from it.
        temporary: the envs whose generators have a temporary seed.
    """

    def __init__(self) -> None:
        self.last: dict[int, int] = {}
        self.temporary: set[int] = set()

    def fill(self, envs: Sequence[int], seeds: list[int | None]) -> list[int | None]:
        """Return `seeds` with the fresh ones that are due."""
        if not self.temporary:
            return seeds
        return [
            self._fresh(env) if seed is None and env in self.temporary else seed
            for env, seed in zip(envs, seeds, strict=True)
        ]

    def keep(self, envs: Sequence[int], seeds: Sequence[int | None], temporary: bool) -> None:
        """Note the seeds of a reset."""
        seeded = {env: seed for env, seed in zip(envs, seeds, strict=True) if seed is not None}
        if temporary:
            self.temporary.update(seeded)
        else:
            self.temporary.difference_update(seeded)
            self.last.update(seeded)

    def _fresh(self, env: int) -> int:
        # Each follows from the one before, so a seeded run repeats. Some simulators take only 31 bits.
        sequence = np.random.SeedSequence(self.last.get(env), spawn_key=(_STREAM, env))
        return int(sequence.generate_state(1)[0]) >> 1
