"""Whether each env can step, and if not, why."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from envpool_svc.common import numbered, remedies
from envpool_svc.engine._loans import Loans
from envpool_svc.errors import PoolStateError
from envpool_svc.protocol import DONE, IS_INIT, Rows, Table, Tickets

READY, DUE, FINISHED, UNSET, FAILED, INTERRUPTED, CALLED, LEASED = range(8)
NEED_RESET = (FINISHED, UNSET, FAILED, INTERRUPTED, CALLED)
_WHY_NOT = {
    DUE: remedies.IS_IN_FLIGHT,
    FINISHED: remedies.IS_FINISHED,
    UNSET: remedies.IS_UNSET,
    FAILED: remedies.HAS_FAILED,
    INTERRUPTED: remedies.WAS_INTERRUPTED,
    CALLED: remedies.WAS_CALLED,
    LEASED: remedies.IS_LEASED,
}


class EnvStates:
    """DUE, FINISHED and LEASED follow from the tickets, the table and the loans. The others are stored.

    Attributes:
        stored: the stored state of each env.
        table: the pool's, once it has one.
        may_be_finished: whether an episode may have ended without a reset. Until then nobody need look.
    """

    def __init__(self, num_envs: int, tickets: Tickets, loans: Loans) -> None:
        self._tickets, self._loans = tickets, loans
        self._bytes, self._all_ready = bytearray([UNSET]) * num_envs, bytes(num_envs)
        self.stored = np.frombuffer(self._bytes, np.uint8)
        self.table = Table()
        self.may_be_finished = False

    def envs_in(self, *states: int) -> np.ndarray:
        """Return the envs that are in one of `states`."""
        is_wanted = bytes(state in states for state in range(LEASED + 1))
        return np.frombuffer(is_wanted, np.bool_)[self._current()].nonzero()[0]

    def require(self, rows: Rows, also: Sequence[int] = ()) -> None:
        """Raise PoolStateError unless `rows` are ready, or in one of the states `also`."""
        tickets = self._tickets
        if (
            self._bytes == self._all_ready
            and (tickets.all_taken() or (rows is not None and not tickets.count_due(rows)))
            and not (self.may_be_finished and FINISHED not in also and 1 in self.table[DONE].tobytes())
        ):
            return
        envs = np.arange(len(self.stored)) if rows is None else rows
        states = self._current()[envs]
        for state in dict.fromkeys(states[states.nonzero()].tolist()):
            if state not in also:
                alike = envs[states == state].tolist()
                raise remedies.advised(PoolStateError(numbered("env", alike), alike), _WHY_NOT[state], ": ")

    def outdate(self, envs: range) -> None:
        """Have `envs` need a reset, because a remote call has moved them. Their borrowers are told."""
        stored = self.stored[envs.start : envs.stop]
        stored[stored == READY] = CALLED
        self._loans.lose(envs, PoolStateError(f"{numbered('env', envs)}: {remedies.WAS_CALLED}", envs))

    def _current(self) -> np.ndarray:
        states = self.stored.copy()
        if self.may_be_finished:
            states[(self.table[DONE] & ~self.table[IS_INIT])[:, 0] & (states == READY)] = FINISHED
        states[self._tickets.due()] = DUE
        if loans := self._loans:
            states[list(loans)], states[loans.exclusive()] = UNSET, LEASED
        return states
