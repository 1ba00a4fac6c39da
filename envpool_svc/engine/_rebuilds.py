"""Tells whether a fault follows from the rebuilding of another env in the same process.

An env's `close`, or its factory, may shut down a simulator that the worker's other envs also use. Rebuilding
those in turn would harm the first again, without end. Only a new process gets past that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from envpool_svc.protocol import METERS, RESETS, STEPS, Table

_COUNTERS = {"step": STEPS, "reset": RESETS}


class _Rebuild(NamedTuple):
    envs: Sequence[int]
    origin: str  # Where the fault arose that it was to cure.
    meters: np.ndarray  # Those of the worker's envs, when it was over.


class Rebuilds:
    """The envs that each worker's present process has rebuilt. `table` is the pool's."""

    def __init__(self, shares: Sequence[range]) -> None:
        self.table, self._shares = Table(), shares
        self._origins: dict[int, str] = {}
        self._latest: dict[int, _Rebuild] = {}  # By worker.
        self._own_meters: dict[int, np.ndarray] = {}  # Each env's meters after its own last rebuilding.

    def begin(self, env: int, origin: str) -> None:
        """Note that an env is to be rebuilt after a fault. See `Raised` for `origin`."""
        self._origins[env] = origin

    def finish(self, worker: int, envs: Sequence[int]) -> None:
        """Note that a worker has rebuilt `envs`."""
        meters, share = self.table[METERS], self._shares[worker]
        origin = self._origins.get(envs[0], "")
        self._latest[worker] = _Rebuild(envs, origin, meters[share.start : share.stop].copy())
        self._own_meters.update((env, meters[env].copy()) for env in envs)

    def forget(self, worker: int) -> None:
        """Note that a worker has a new process."""
        self._latest.pop(worker, None)
        for env in self._shares[worker]:
            self._own_meters.pop(env, None)

    def explain(self, worker: int, env: int | None, phase: str, origin: str) -> bool:
        """Whether the worker's latest rebuilding is the likely cause of a fault of `env` in `phase`."""
        latest, counter = self._latest.get(worker), _COUNTERS.get(phase)
        if latest is None or counter is None or env is None or env in latest.envs:
            return False
        count = self.table[METERS][env, counter]
        if count != latest.meters[env - self._shares[worker].start, counter]:
            return False  # The env has done the same thing since then, and it worked.
        # Envs that fail at the same line most likely have the same bug, unless they are taking turns.
        takes_turns = env in self._own_meters and count <= self._own_meters[env][counter] + 1
        return origin != latest.origin or bool(takes_turns)
