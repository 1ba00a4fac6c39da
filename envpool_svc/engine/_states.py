"""Whether each env can step, and if not, why. A lent env is one that is leased, or is playing tasks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from envpool_svc.common import numbered, remedies
from envpool_svc.errors import EnvPoolError, PoolStateError
from envpool_svc.protocol import DONE, IS_INIT, Rows, Table, Tickets

READY, DUE, FINISHED, UNSET, FAILED, INTERRUPTED, CALLED, LEASED = range(8)
ANY_BUT_LEASED = range(LEASED)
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


@dataclass(slots=True)
class Loan:
    """What has come back for one lent env. Its holder hears of its faults, and no other caller does.

    Attributes:
        holder: whoever borrowed the env last.
        is_exclusive: whether nobody else may reset or borrow the env.
        is_calling: whether the env's ticket is for a remote call.
        answer: the pickled result of that call.
        error: why the work of the env's ticket has failed.
        lost: why the env's episode is gone, after a restart or an interrupt.
        is_to_blame: whether that restart was for the env's own fault, and not for a neighbour's.
    """

    holder: object = None
    is_exclusive: bool = False
    is_calling: bool = False
    answer: bytes | None = None
    error: EnvPoolError | None = None
    lost: EnvPoolError | None = None
    is_to_blame: bool = False


class Loans(dict[int, Loan]):
    """By env. A loan lasts until the pool resets the env, so nobody need wait for an unwanted result."""

    def lose(self, envs: Iterable[int], cause: EnvPoolError) -> None:
        """Tell the holders of `envs` that their episodes are gone."""
        for env in self.keys() & envs:
            self[env].lost = cause

    def blame(self, env: int | None) -> None:
        """Tell the holder of `env`, if it has one, that the env has caused a restart."""
        if env is not None and env in self:
            self[env].is_to_blame = True


class EnvStates:
    """DUE, FINISHED and LEASED follow from the tickets, the table and the loans. The others are stored.

    Attributes:
        stored: the stored state of each env.
        may_be_finished: whether an episode may have ended without a reset. Until then nobody need look.
    """

    def __init__(self, num_envs: int, tickets: Tickets, table: Table, loans: Loans) -> None:
        self._tickets, self._table, self._loans = tickets, table, loans
        self._bytes, self._all_ready = bytearray([UNSET]) * num_envs, bytes(num_envs)
        self.stored = np.frombuffer(self._bytes, np.uint8)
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
            and not (self.may_be_finished and FINISHED not in also and 1 in self._table[DONE].tobytes())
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
            states[(self._table[DONE] & ~self._table[IS_INIT])[:, 0] & (states == READY)] = FINISHED
        states[self._tickets.due()] = DUE
        if loans := self._loans:
            states[list(loans)] = [LEASED if loan.is_exclusive else UNSET for loan in loans.values()]
        return states
