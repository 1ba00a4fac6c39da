"""The one record of the seeds that envs have been given, and of the seeds that follow from those."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from envpool_svc.protocol import METERS, Meter, Table

# Keeps the seeds that follow an evaluation apart from those that follow a restart.
_AFTER_EVALUATION = 0xE7A1


class Seeds:
    """Each seed that the pool makes follows from an earlier one, so a seeded run repeats.

    An evaluation's seed is *temporary*: the env's next unseeded reset gets a fresh seed. Otherwise its
    generator would go on from the evaluation's seed, and training would repeat the same starts each time.

    Attributes:
        table: the pool's, which counts each env's resets. It is empty while the pool is first starting.
        lasting: each env's last seed that was not temporary.
        temporary: the envs whose generators have a temporary seed.
        resets_need_options: whether only the caller can reset an env, so that a restart must not.
        entropy: by worker, what the global generators of its replacement are seeded from.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        self.lasting: dict[int, int] = {}
        self.temporary: set[int] = set()
        self.resets_need_options = False
        self.entropy: dict[int, tuple[int, ...]] = {}
        self._latest: dict[int, tuple[int | None, int]] = {}  # A seed, and the count of resets before it.

    def fill(self, envs: Sequence[int], seeds: list[int | None]) -> list[int | None]:
        """Return the seeds of a reset, with the fresh ones that are due after an evaluation."""
        if not self.temporary:
            return seeds
        return [
            _derived(np.random.SeedSequence(self.lasting.get(env), spawn_key=(_AFTER_EVALUATION, env)))
            if seed is None and env in self.temporary
            else seed
            for env, seed in zip(envs, seeds, strict=True)
        ]

    def keep(self, envs: Sequence[int], seeds: Sequence[int | None], temporary: bool) -> None:
        """Note the seeds of a caller's reset that is about to be sent."""
        for env, seed in zip(envs, seeds, strict=True):
            if seed is not None:
                self.set_origin(env, seed, 0)
                if temporary:
                    self.temporary.add(env)
                else:
                    self.temporary.discard(env)
                    self.lasting[env] = seed

    def for_restart(self, env: int) -> int | None:
        """Return the seed for the reset of an env that has been rebuilt, and note it. None means no reset."""
        if self.resets_need_options:
            return None
        latest, _ = self.origin(env)
        seed = _derived(np.random.SeedSequence(None if latest is None else (latest, env)))
        self.set_origin(env, seed, 1)  # The meters do not count that reset.
        return seed

    def entropy_for_restart(self, worker: int) -> tuple[int, ...] | None:
        """Return what seeds the global generators of the worker's replacement."""
        if worker in self.entropy:
            self.entropy[worker] += (1,)
        return self.entropy.get(worker)

    def origin(self, env: int) -> tuple[int | None, int]:
        """Return the env's latest seed, and the number of episodes that it has begun since."""
        seed, before = self._latest.get(env, (None, 0))
        return seed, self.resets(env) - before

    def set_origin(self, env: int, seed: int | None, episodes: int) -> None:
        """Go on counting from what `origin` returned."""
        self._latest[env] = seed, self.resets(env) - episodes

    def resets(self, env: int) -> int:
        """Return how often the env has been reset."""
        return int(self.table[METERS][env, Meter.RESETS])


def _derived(sequence: np.random.SeedSequence) -> int:
    return int(sequence.generate_state(1)[0]) >> 1  # Some simulators take only 31 bits.
