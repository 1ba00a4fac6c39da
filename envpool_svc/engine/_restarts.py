"""What a restart needs: the budget, the last good rows, and what the lost envs had been given."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Sequence

import numpy as np

from envpool_svc.engine._seeds import Seeds
from envpool_svc.protocol import METERS, WHOLE_INFO, Layout, Meter, Rows, Table
from envpool_svc.protocol.messages import Call, Revive

_COUNTERS = {"step": Meter.STEPS, "reset": Meter.RESETS}
# The seconds before each attempt in a row to start a worker's replacement. The last is repeated.
_PAUSES = (0.0, 0.0, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0)


class Restarts:
    """When `limit` is 0, it keeps only `attributes`, which a saved state needs too.

    Attributes:
        attributes: for each env, the pickled arguments of each `set_attr`, by name.
        learned: for each env, what its wrappers had learned when its worker last told.
        attempts: for each worker, the new processes that it has had since one last built its envs.
        origins: for each env, where the fault arose that it was last rebuilt for.
    """

    def __init__(self, limit: int, shares: Sequence[range], table: Table, seeds: Seeds) -> None:
        self.limit = limit
        self.counts = [0] * len(shares)
        self.attempts = [0] * len(shares)
        self.origins: dict[int, str] = {}
        self._shares, self._table, self._seeds = shares, table, seeds
        # For each worker, the envs that its process has rebuilt, the latest last, with its meters afterwards.
        self._rebuilt: list[dict[int, np.ndarray]] = [{} for _ in shares]
        self._last_good = Table()
        self.attributes: dict[int, dict[str, bytes]] = {}
        self._called: dict[str, set[int]] = {}  # The envs that each `call` and `map` has reached.
        self.learned: dict[int, dict[int, bytes]] = {}

    def attach(self, layout: Layout) -> None:
        """Make room for the last good rows."""
        self.modes = np.zeros(layout.num_envs, np.uint8)
        if self.limit:
            keys = [field.key for field in layout.current]
            self._last_good = Table({key: self._table[key].copy() for key in (*keys, WHOLE_INFO)})

    def spend(self, worker: int) -> bool:
        """Count one restart of `worker`, if it has one left."""
        allowed = self.counts[worker] < self.limit
        self.counts[worker] += allowed
        return allowed

    def next_pause(self, worker: int) -> float:
        """Count an attempt to replace `worker`, and return the seconds to wait before it."""
        self.attempts[worker] += 1
        return _PAUSES[min(self.attempts[worker], len(_PAUSES)) - 1]

    def keep_rows(self, envs: Rows, mode: int) -> None:
        """Remember the rows of envs that are about to step, and the mode of that step."""
        rows = slice(None) if envs is None else envs
        self.modes[rows] = mode
        for key, kept in self._last_good.items():
            kept[rows] = self._table[key][rows]

    def keep_call(self, request: object, envs: Sequence[int] | None = None) -> None:
        """Remember a request if it is a `set_attr`, a `call` or a `map`, for some of its envs or for all."""
        if self.limit and isinstance(request, Call) and request.watch and not request.attribute:
            self._called.setdefault(request.label, set()).update(request.envs if envs is None else envs)
        if isinstance(request, Call) and request.attribute:
            for env in request.envs if envs is None else envs:
                # They are kept in the order of the last call for each name.
                attributes = self.attributes.setdefault(env, {})
                attributes.pop(request.attribute, None)
                attributes[request.attribute] = request.arguments[bisect_left(request.envs, env)]

    def unrepeated_calls(self, envs: Collection[int]) -> list[str]:
        """Return the calls that may have changed some of `envs`, and that their replacements will not get."""
        return [label for label, called in self._called.items() if not called.isdisjoint(envs)]

    def revival(
        self,
        envs: Sequence[int],
        owners: Sequence[int],
        stepping: Collection[int],
        lent: Collection[int],
        *,
        rebuild: bool,
    ) -> Revive:
        """Put back the last good rows of those `stepping`, and return the request to revive `envs`.

        `owners` are those of them that have a seed and attributes: all, or a batch's first.
        Those `lent` are not reset, since only their holders know the options that a reset may need.
        """
        rows, torn = list(envs), list(stepping)
        shared = {METERS: self._table[METERS][rows]}
        for key, kept in self._last_good.items():
            self._table[key][torn] = kept[torn]
            if kept.dtype != object:
                # From `kept`, since a worker that is about to be replaced may still be writing.
                shared[key] = self._table[key][rows]
                shared[key][np.searchsorted(rows, torn)] = kept[torn]
        attributes = [list(self.attributes.get(env, {}).values()) for env in owners]
        seeds = [None if env in lent else self._seeds.for_restart(env) for env in owners]
        return Revive(rows, rebuild, seeds, attributes, shared, [self.learned.get(env, {}) for env in owners])

    def note_rebuild(self, worker: int, env: int, meters: np.ndarray) -> None:
        """Note that a worker has rebuilt one env in its present process, when its envs had `meters`."""
        self._rebuilt[worker].pop(env, None)
        self._rebuilt[worker][env] = meters

    def note_new_process(self, worker: int) -> None:
        """Forget the rebuilds of a worker's earlier process."""
        self._rebuilt[worker].clear()

    def is_harmed_by_rebuild(self, worker: int, env: int | None, phase: str, origin: str) -> bool:
        """Whether the worker's latest rebuilding of another env is the likely cause of a fault of `env`.

        An env's `close`, or its factory, may shut down a simulator that the worker's other envs also use.
        Rebuilding those in turn would harm the first again, until the restarts are used up.
        """
        rebuilt, counter = self._rebuilt[worker], _COUNTERS.get(phase)
        if not rebuilt or counter is None or env is None or env == (latest := next(reversed(rebuilt))):
            return False
        count, place = self._table[METERS][env, counter], (env - self._shares[worker].start, counter)
        if count != rebuilt[latest][place]:
            return False  # The env has done the same thing since then, and it worked.
        # Envs that fail at the same line most likely have the same bug, unless they are taking turns.
        takes_turns = env in rebuilt and count <= rebuilt[env][place] + 1
        return origin != self.origins[latest] or bool(takes_turns)
