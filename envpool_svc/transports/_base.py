"""What the engine needs from the place where its workers run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from envpool_svc.exchange import Layout, Table

Event = tuple[int, Any]
"""A worker, and what it sent: one of `_messages`, a Death, or None when it has finished a command."""


Usage = tuple[str, float, int]
"""A worker's node, the CPU seconds it has used, and its bytes of memory (PSS where the system has it)."""


class Death(NamedTuple):
    """The end of a worker. It is the last event from that process."""

    cause: str  # Such as "was killed by SIGSEGV".
    advice: str
    phase: str
    env: int | None
    stack: str = ""
    timed_out: bool = False


class Transport(Protocol):
    """Runs workers, each with one share of the envs. Each carries out its commands in order."""

    shares: Sequence[range]

    def launch(self, worker: int) -> None:
        """Start a worker, in place of any earlier one. Commands may be sent to it at once."""

    def allocate(self, layout: Layout) -> Table:
        """Return the columns. A worker's rows are up to date whenever it has finished a command."""

    def step(self, worker: int, mode: int, envs: Sequence[int]) -> None:
        """Have a worker step some of its envs, with the actions that are in the columns."""

    def step_idle(self, workers: Sequence[int] | None, mode: int, owed: Sequence[Any]) -> None:
        """Have `workers`, or all, step all their envs. This step is the only command that they owe.

        It is the last call of each dispatch, even with no workers, so what has gathered is now sent.
        """

    def await_all(self) -> bool:
        """Say whether, within a moment, every worker finishes a step of all with nothing to report.

        If so, `receive` brings no word of it. False is always a correct answer.
        """

    def send(self, worker: int, message: Any) -> None:
        """Send a command from `_messages`. This never blocks."""

    def receive(self, timeout: float, owed: Sequence[Any], wanted: int = 1) -> list[Event]:
        """Return the events so far, after waiting at most `timeout` seconds for the first.

        It may return nothing early. The caller needs no word of workers that finish well until `wanted`
        of them have. Workers whose entry in `owed` is true are watched for timeouts.
        """

    def forget(self) -> None:
        """Drop half-sent and half-read messages after an interrupt, and report the dead again."""

    def pid(self, worker: int) -> int | None:
        """Return a worker's process id, once it has one."""

    def whereabouts(self, worker: int) -> str:
        """Return how errors name the worker's process, such as `pid 4711`."""

    def last_output(self, worker: int) -> str:
        """Return the last lines that a worker printed."""

    def usage(self) -> list[Usage | None]:
        """Return what each worker uses, or None for one that is not running."""

    def close(self) -> list[Event]:
        """End all workers, within a bounded time, and return their last events."""
