"""Envs that are out of the hands of the pool's own calls: leased, or playing tasks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from envpool_svc.errors import EnvPoolError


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
        for env in envs if self else ():
            if env in self:
                self[env].lost = cause

    def blame(self, env: int | None) -> None:
        """Tell the holder of `env`, if it has one, that the env has caused a restart."""
        if env is not None and env in self:
            self[env].is_to_blame = True

    def end(self, envs: Iterable[int]) -> None:
        """Take `envs` back from their holders."""
        for env in envs if self else ():
            self.pop(env, Loan()).holder = None

    def exclusive(self) -> list[int]:
        """Return the envs that are leased."""
        return [env for env, loan in self.items() if loan.is_exclusive]
