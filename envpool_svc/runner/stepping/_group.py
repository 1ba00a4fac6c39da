"""What Episodes and the Runner need from a worker's envs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from envpool_svc.protocol import Layout, Table

Index = Any
"""Rows of a worker's table, which count from its first env: one int, or a slice or array of them."""

ALL = slice(None)

End = tuple[Index, Any, Any]
"""The rows whose episodes have ended, and their `terminated` and `truncated`."""


class EnvGroup(Protocol):
    """A worker's envs, behind one batched `reset` and `step`.

    A group checks and stores what envs return: observations, rewards and infos. It reports an env's
    exception to `Faults`, and leaves that row out of what it yields.

    Attributes:
        is_batched: whether it yields slices and arrays of rows, and not ints.
        envs: for each row, the object that remote calls reach, or None while there is none. A batch has one.
    """

    is_batched: bool
    envs: list[Any]

    def build(self, rows: Sequence[int]) -> None:
        """Call the factories of these rows, and describe each env to the parent."""

    def attach(self, layout: Layout, table: Table, check_bounds: bool) -> None:
        """Take the worker's rows of the table."""

    def send_whole_infos(self, wanted: bool) -> None:
        """Choose whether each step and reset sends its info dict to the parent."""

    def reset(self, rows: Index, seeds: Sequence[int | None], options: Sequence[Any]) -> Iterator[Index]:
        """Reset envs at the caller's request, and yield rows as their first observations are stored."""

    def step(self, rows: Sequence[int]) -> Iterator[tuple[Index, Any, End | None]]:
        """Step envs with the actions in the table. Yield rows as they finish, with their summed rewards."""

    def give_actions(self, actions: Sequence[Any] | None) -> None:
        """Have the next step take these actions, one per row, or with None the table's."""

    def lose_step(self, rows: Index) -> None:
        """Store the info of a step that a restart has lost."""

    def end_episode(self, rows: Index, will_reset: bool) -> None:
        """Keep what the last step returned that does not lie in the segment."""

    def autoreset(self, rows: Index) -> None:
        """Store the first observations of the next episodes. This raises what an env raises."""

    def info(self, row: int, final: bool) -> dict[str, Any]:
        """Return the info of the current input, or of the last episode's end."""

    def set_info(self, row: int, final: bool, info: dict[str, Any]) -> None:
        """Set what `info` returns, for a state that is being loaded."""

    def close(self, rows: Sequence[int]) -> None:
        """Close these rows' envs."""
