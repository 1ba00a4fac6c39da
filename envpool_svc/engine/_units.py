"""The units that the engine addresses: single envs, or the one native batch of each worker."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envpool_svc.common import numbered
from envpool_svc.engine.inputs import one_per_env, seed_list
from envpool_svc.errors import PoolStateError, Problem, SpecError
from envpool_svc.protocol import AUTORESET, ROLLOUT, Rows, Tickets
from envpool_svc.specs.internal import DISABLED, Description


class Units:
    """Single envs, each of which is a unit. Seeds, options and remote calls go to a unit's *owner*.

    Attributes:
        shares: the envs of each worker.
        autoreset: the units' own autoreset mode, which only batches have.
    """

    autoreset: str | None = None

    def __init__(self, shares: Sequence[range]) -> None:
        self.shares = shares
        self._sizes = np.array([len(share) for share in shares])
        self._worker_of = np.arange(len(shares)).repeat(self._sizes)

    def owners(self, rows: Rows) -> Sequence[int]:
        """Return the first env of each unit that holds any of `rows`, in the order of `rows`."""
        return range(len(self._worker_of)) if rows is None else rows.tolist()

    def envs_of(self, owner: int) -> range:
        """Return the envs of a unit."""
        return range(owner, owner + 1)

    def whole(self, rows: Rows) -> Rows:
        """Return all envs of the units that hold any of `rows`."""
        return rows

    def split(self, count: int) -> list[np.ndarray]:
        """Return `count` groups of envs, each with a part of every worker's envs where that can be had.

        Raises:
            ValueError: there are too few envs, or too few workers.
        """
        if self._sizes.min() < count:
            return self._split_workers(count, f"some workers have fewer than {count} envs")
        # Dealing the envs out in turn gives the groups equal sizes. Sorting makes each part a run of envs.
        turns = np.arange(len(self._worker_of)) % count
        group_of = np.concatenate([np.sort(turns[share.start : share.stop]) for share in self.shares])
        return [(group_of == group).nonzero()[0] for group in range(count)]

    def require_whole(self, rows: Rows, action: str, remedy: str) -> None:
        """Raise PoolStateError if `rows` hold only a part of some unit."""

    def require_disabled(self, feature: str, alternative: str) -> None:
        """Raise PoolStateError unless the units leave their resets to the pool."""

    def admit(self, rows: Rows, mode: int) -> None:
        """Raise PoolStateError unless the units can take such a step."""

    def reset_arguments(self, rows: Rows, seed: Any, options: Any) -> tuple[Any, Any]:
        """Return a reset's `seed` and `options`, with one entry per unit where they had one per env."""
        return seed, options

    def count_in_flight(self, tickets: Tickets, among: Rows) -> int:
        """Return how many of some envs are in a unit that has a step in flight."""
        return tickets.count_in_flight(among)

    def finished(self, tickets: Tickets, least: int, most: int | None, among: Rows) -> np.ndarray:
        """Return the envs of as many finished units as fit in `most`, the earliest first."""
        return tickets.finished(among)[:most]

    def _split_workers(self, count: int, reason: str) -> list[np.ndarray]:
        if count > len(self.shares):
            raise ValueError(
                f"groups={count} is more than this pool allows: {reason}, so a group must be made of whole "
                f"workers, and there are {len(self.shares)}. Ask for fewer groups."
            )
        # The largest shares come first, so giving each to the smallest group evens the groups out.
        groups: list[list[int]] = [[] for _ in range(count)]
        for share in self.shares:
            min(groups, key=len).extend(share)
        return [np.array(group, np.intp) for group in groups]


class BatchUnits(Units):
    """Each worker's envs are one object, which steps as a whole.

    Raises:
        SpecError: the batches differ in their autoreset mode.
        ValueError: two batches were built with the same seeds, and cannot be given others.
    """

    def __init__(self, shares: Sequence[range], descriptions: Mapping[int, Description]) -> None:
        super().__init__(shares)
        self._starts = np.array([share.start for share in shares])
        own = [descriptions[share.start] for share in shares]
        self.autoreset = own[0].autoreset
        for share, description in zip(shares, own, strict=True):
            if description.autoreset != self.autoreset:
                problem = Problem("autoreset_mode", str(self.autoreset), str(description.autoreset), "spec")
                text = f"{_batch(share)} has autoreset {problem.found}, and env 0 {problem.expected}."
                raise SpecError(f"{text} Build all batches with one mode.", [problem], share)
        seeds = np.fromiter(itertools.chain.from_iterable(each.fixed_seeds for each in own), np.int64)
        if len(shares) > 1 and len(np.unique(seeds)) < len(seeds):
            raise ValueError(
                "Two workers' batches have the same seed for some envs, which would repeat each other. The "
                "C++ envpool is seeded only when it is built: give the factory an `env_index` parameter, "
                "and pass seed=SEED + env_index."
            )

    def owners(self, rows: Rows) -> Sequence[int]:
        if rows is None:
            return self._starts.tolist()
        workers, places = np.unique(self._worker_of[rows], return_index=True)
        return self._starts[workers[places.argsort()]].tolist()

    def envs_of(self, owner: int) -> range:
        return self.shares[self._worker_of[owner]]

    def split(self, count: int) -> list[np.ndarray]:
        return self._split_workers(count, "each worker has one batched env")

    def whole(self, rows: Rows) -> Rows:
        return None if rows is None else (self._counts(rows) > 0)[self._worker_of].nonzero()[0]

    def require_whole(self, rows: Rows, action: str, remedy: str) -> None:
        counts = self._sizes if rows is None else self._counts(rows)
        if len(cut := ((counts > 0) & (counts < self._sizes)).nonzero()[0]):
            share = self.shares[cut[0]]
            raise PoolStateError(
                f"{_batch(share)} is a unit, but {action} names {counts[cut[0]]} of its {len(share)} envs. "
                f"{remedy}",
                share,
            )

    def require_disabled(self, feature: str, alternative: str) -> None:
        if self.autoreset != DISABLED:
            raise PoolStateError(
                f"{feature} needs batches with autoreset disabled, but theirs is {self.autoreset}. "
                f"{alternative}, or build them with AutoresetMode.DISABLED."
            )

    def admit(self, rows: Rows, mode: int) -> None:
        if mode not in (AUTORESET, ROLLOUT):
            self.require_disabled("step()", "Use step_and_maybe_reset()")
        if rows is not None:
            self.require_whole(rows, "this step", "Step whole batches, as recv() returns them.")

    def reset_arguments(self, rows: Rows, seed: Any, options: Any) -> tuple[Any, Any]:
        if self.autoreset != DISABLED:
            remedy = "Reset whole batches, or build them with autoreset disabled (AutoresetMode.DISABLED)."
            self.require_whole(rows, "this reset", remedy)
        envs = np.arange(len(self._worker_of)) if rows is None else rows
        seed = seed.tolist() if hasattr(seed, "tolist") else seed
        if not isinstance(seed, numbers.Number | str | None):
            given = np.fromiter(one_per_env("seed", seed, envs), object)
            if len(seeded := np.not_equal(given, np.array(None)).nonzero()[0]):
                given[seeded] -= envs[seeded] - self._starts[self._worker_of[envs[seeded]]]
            text = "A batch takes one seed, from which its envs count up. Pass an int, or consecutive seeds."
            seed = seed_list(self._per_batch(envs, given, text), self.owners(rows))
        if not isinstance(options, Mapping | None):
            given = np.fromiter(one_per_env("options", options, envs), object)
            options = self._per_batch(envs, given, "A batch takes one dict of options for all its envs.")
        return seed, options

    def count_in_flight(self, tickets: Tickets, among: Rows) -> int:
        # A batch is in flight until all its tickets are finished, which takes a worker a moment.
        counts = self._sizes if among is None else self._counts(among)
        return int(counts[self._busy(tickets)].sum())

    def finished(self, tickets: Tickets, least: int, most: int | None, among: Rows) -> np.ndarray:
        is_busy = self._busy(tickets)
        rows = tickets.finished(among)
        rows = rows[~is_busy[self._worker_of[rows]]]
        if most is None or len(rows) <= most:
            return rows
        left_out = self._counts(rows[most:]) > 0
        kept = rows[~left_out[self._worker_of[rows]]]
        if len(kept) < least:
            raise ValueError(
                f"recv() returns whole batches, of up to {self._sizes.max()} envs, and no number of those "
                f"lies between min_get={least} and max_get={most}. Raise max_get. Nothing is lost."
            )
        return kept

    def _busy(self, tickets: Tickets) -> np.ndarray:
        return np.fromiter(map(tickets.is_busy, self.shares), np.bool_, len(self.shares))

    def _counts(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(self._worker_of[rows], minlength=len(self.shares))

    def _per_batch(self, envs: np.ndarray, values: np.ndarray, refusal: str) -> list[Any]:
        _, places, groups = np.unique(self._worker_of[envs], return_index=True, return_inverse=True)
        if values.tolist() != values[places[groups]].tolist():
            raise ValueError(refusal)
        return list(values[np.sort(places)])


def _batch(share: range) -> str:
    return f"The batch of {numbered('env', share)}"
