"""The rules of a batched pool, in which each worker's envs are one object and act as a unit."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envpool_svc.common import notice, numbered
from envpool_svc.engine.inputs import seed_list
from envpool_svc.errors import PoolStateError, Problem, SpecError
from envpool_svc.protocol import AUTORESET, Rows, Tickets
from envpool_svc.specs.internal import DISABLED, Description


class Batches:
    """A batch's first env is its *owner*: seeds, options and remote calls are addressed to that one.

    Attributes:
        autoreset: the batches' own mode.

    Raises:
        SpecError: the batches differ in that mode.
    """

    def __init__(self, shares: Sequence[range], descriptions: Mapping[int, Description]) -> None:
        self.shares = shares
        self._starts = np.array([share.start for share in shares])
        self._sizes = np.array([len(share) for share in shares])
        self._worker_of = np.arange(len(shares)).repeat(self._sizes)
        own = [descriptions[share.start] for share in shares]
        self.autoreset = own[0].autoreset
        for share, description in zip(shares, own, strict=True):
            if description.autoreset != self.autoreset:
                problem = Problem("autoreset_mode", str(self.autoreset), str(description.autoreset), "spec")
                text = f"{_batch(share)} has autoreset {problem.found}, and env 0 {problem.expected}."
                raise SpecError(f"{text} Build all batches with one mode.", [problem], share)
        seeds = np.fromiter(itertools.chain.from_iterable(each.fixed_seeds for each in own), np.int64)
        if len(shares) > 1 and len(np.unique(seeds)) < len(seeds):
            notice(
                "Two workers' batches have the same seed for some envs, which will repeat each other. The "
                "C++ envpool is seeded only when it is built: give the factory an `env_index` parameter, "
                "and pass seed=SEED + env_index.",
                stacklevel=6,
            )

    def owners(self, rows: Rows) -> np.ndarray:
        """Return the owners of the batches that hold any of `rows`, in the order of `rows`."""
        if rows is None:
            return self._starts
        workers, places = np.unique(self._worker_of[rows], return_index=True)
        return self._starts[workers[places.argsort()]]

    def whole(self, rows: Rows) -> Rows:
        """Return all envs of the batches that hold any of `rows`."""
        return None if rows is None else (self._counts(rows) > 0)[self._worker_of].nonzero()[0]

    def require_whole(self, rows: Rows, action: str, remedy: str) -> None:
        """Raise PoolStateError if `rows` hold only a part of some batch."""
        counts = self._sizes if rows is None else self._counts(rows)
        if len(cut := ((counts > 0) & (counts < self._sizes)).nonzero()[0]):
            share = self.shares[cut[0]]
            raise PoolStateError(
                f"{_batch(share)} is a unit, but {action} names {counts[cut[0]]} of its {len(share)} envs. "
                f"{remedy}",
                share,
            )

    def require_disabled(self, feature: str, alternative: str) -> None:
        """Raise PoolStateError unless the batches leave their resets to the pool."""
        if self.autoreset != DISABLED:
            raise PoolStateError(
                f"{feature} needs batches with autoreset disabled, but theirs is {self.autoreset}. "
                f"{alternative}, or build them with AutoresetMode.DISABLED."
            )

    def admit(self, rows: Rows, mode: int) -> None:
        """Raise PoolStateError unless the batches can take such a step."""
        if mode != AUTORESET:
            self.require_disabled("step()", "Use step_and_maybe_reset()")
        if rows is not None:
            self.require_whole(rows, "this step", "Step whole batches, as recv() returns them.")

    def reset_arguments(self, rows: Rows, seed: Any, options: Any) -> tuple[Any, Any]:
        """Return a reset's `seed` and `options`, with one entry per batch where they had one per env."""
        if self.autoreset != DISABLED:
            remedy = "Reset whole batches, or build them with autoreset disabled (AutoresetMode.DISABLED)."
            self.require_whole(rows, "this reset", remedy)
        envs = np.arange(len(self._worker_of)) if rows is None else rows
        seed = seed.tolist() if hasattr(seed, "tolist") else seed
        if not isinstance(seed, numbers.Number | str | None):
            given = self._objects("seed", seed, len(envs))
            if len(seeded := np.not_equal(given, np.array(None)).nonzero()[0]):
                given[seeded] -= envs[seeded] - self._starts[self._worker_of[envs[seeded]]]
            text = "A batch takes one seed, from which its envs count up. Pass an int, or consecutive seeds."
            seed = seed_list(self._per_batch(envs, given, text), self.owners(rows).tolist())
        if not isinstance(options, Mapping | None):
            given = self._objects("options", options, len(envs))
            options = self._per_batch(envs, given, "A batch takes one dict of options for all its envs.")
        return seed, options

    def count_in_flight(self, tickets: Tickets, among: Rows) -> int:
        """Count a batch as in flight until all its tickets are finished, which takes a worker a moment."""
        counts = self._sizes if among is None else self._counts(among)
        return int(counts[self._busy(tickets)].sum())

    def finished(self, tickets: Tickets, least: int, most: int | None, among: Rows) -> np.ndarray:
        """Return the envs of as many finished batches as fit in `most`, the earliest first."""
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

    def _objects(self, name: str, values: Any, count: int) -> np.ndarray:
        objects = np.fromiter(values, object)
        if len(objects) != count:
            raise ValueError(f"{name} has {len(objects)} entries, but {count} envs are being reset")
        return objects

    def _per_batch(self, envs: np.ndarray, values: np.ndarray, refusal: str) -> list[Any]:
        _, places, groups = np.unique(self._worker_of[envs], return_index=True, return_inverse=True)
        if values.tolist() != values[places[groups]].tolist():
            raise ValueError(refusal)
        return list(values[np.sort(places)])


def _batch(share: range) -> str:
    return f"The batch of {numbered('env', share)}"
