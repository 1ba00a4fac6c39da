"""Turns the time stamps of stepping calls into the parent's phases."""

from __future__ import annotations

import numpy as np

from envpool_svc.common import Histogram
from envpool_svc.engine.stats._figures import Phase, Spread

# A call is a row of five numbers: its kind, then when it began, had sent, had its results, and ended.
# The kind is one of these two, or else the number of rows in a first-ready batch.
LOCKSTEP, SEND = -1.0, -2.0
CALL_WIDTH = 5

NAMES = ("caller", "dispatch", "waiting", "gathering", "transfer")


class Phases:
    """The durations of each phase. Together they cover the time from the first call to the last."""

    def __init__(self) -> None:
        self._durations = {name: Histogram() for name in NAMES}
        self._batch_sizes = Histogram()
        self._bounds: tuple[float, float] | None = None

    @property
    def seconds(self) -> float:
        return self._bounds[1] - self._bounds[0] if self._bounds else 0.0

    def add(self, calls: np.ndarray, transfers: np.ndarray) -> None:
        """Take in one or more calls, and the start and end of each transfer up to the last one's end."""
        kinds, is_first = calls[:, 0], self._bounds is None
        first, last = self._bounds or (float(calls[0, 1]),) * 2
        self._bounds = (first, float(calls[-1, -1]))
        edges = np.concatenate(([last], calls[:, 1:].ravel()))
        lengths = np.diff(edges)
        if len(transfers := transfers[transfers[:, 0] >= last]):
            # A transfer lies inside some other phase, which is not charged for it.
            moving = transfers[:, 1] - transfers[:, 0]
            inside = np.searchsorted(edges, transfers.mean(1)) - 1
            np.subtract.at(lengths, inside, moving)
            self._durations["transfer"].extend(moving)
        caller, dispatch, waiting, gathering = lengths.clip(0).reshape(-1, 4).T
        receives = kinds != SEND
        self._durations["caller"].extend(caller[is_first:])
        self._durations["dispatch"].extend(dispatch[kinds < 0])
        self._durations["waiting"].extend(waiting[receives])
        self._durations["gathering"].extend(gathering[receives])
        self._batch_sizes.extend(kinds[kinds > 0])

    def summary(self) -> dict[str, Phase]:
        """Return each phase, by name."""
        whole = sum(durations.total for durations in self._durations.values()) or 1.0
        return {
            name: Phase(**durations.to_dict(), share=durations.total / whole)
            for name, durations in self._durations.items()
        }

    def batch_sizes(self) -> Spread:
        """Return the sizes of the first-ready batches."""
        sizes = self._batch_sizes.to_dict()
        return Spread(**sizes | {name: round(sizes[name]) for name in ("p50", "p95", "p99")})
