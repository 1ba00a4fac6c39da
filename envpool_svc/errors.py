"""Every error that the library raises for a fault in an env, a worker, or the use of a pool."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

__all__ = [
    "EnvError",
    "EnvPoolError",
    "LimitError",
    "PoolStateError",
    "PoolTimeoutError",
    "Problem",
    "SchemaKeyError",
    "SpecError",
    "WorkerDiedError",
    "WorkerTimeoutError",
]


@dataclass(frozen=True)
class Problem:
    """One way in which data or specs disagree with what was declared.

    Attributes:
        key: the path of the value, such as `observation/camera`.
        expected: what was declared.
        found: what was there.
        phase: when it was seen, such as `reset`, `step`, `spec` or `input`.
        step: the number of the step, counted from 1, where there is one.
    """

    key: str
    expected: str
    found: str
    phase: str = ""
    step: int | None = None


class EnvPoolError(Exception):
    """The base of this library's errors. Its `message` says what happened, where, and what to do.

    Attributes:
        env_indices: the envs concerned, in order. It is empty if the error is about no particular env.
    """

    _remedy = ""
    _crashes: Mapping[int, Any] = {}  # By env, what `record_crashes` has kept.

    def __init__(self, message: str = "", env_indices: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.env_indices = sorted(int(index) for index in env_indices)

    def reproduce(self, env_index: int | None = None) -> None:
        """Rebuild a failed env in this process, replay its episode, and raise the original exception.

        Args:
            env_index: which of `env_indices` to replay, by default the first.

        Raises:
            PoolStateError: there is no record, or the crash ended or hung a worker.
            EnvPoolError: the replay took another course.
        """
        self._crash(env_index).reproduce()

    def save(self, path: str | PathLike[str], env_index: int | None = None) -> None:
        """Write a Python program that replays the crash of a failed env.

        Args:
            path: the file to write.
            env_index: which of `env_indices` to replay, by default the first.

        Raises:
            PoolStateError: the pool kept no record, since it was not made with `record_crashes=True`.
        """
        self._crash(env_index).save(path)

    def _crash(self, env_index: int | None) -> Any:
        if not self._crashes:
            raise PoolStateError(
                "This error has no record to replay. A pool made with record_crashes=True keeps one for an "
                "env that fails in a step or reset.",
                self.env_indices,
            )
        env = min(self._crashes) if env_index is None else int(env_index)
        if env not in self._crashes:
            raise PoolStateError(
                f"There is no record for env {env}, only for {sorted(self._crashes)}.", [env]
            )
        return self._crashes[env]


class SchemaKeyError(EnvPoolError, KeyError):
    """An input has a missing or unknown key. `schema` holds the keys that exist, and prints as a table."""

    def __init__(self, message: str = "", schema: Any = None) -> None:
        super().__init__(message)
        self.schema = schema

    def __str__(self) -> str:
        # KeyError would show the repr, with the line breaks escaped.
        return str(self.args[0])


class SpecError(EnvPoolError, ValueError):
    """Data or specs disagree. `problems` lists each disagreement."""

    def __init__(
        self, message: str = "", problems: Iterable[Problem] = (), env_indices: Iterable[int] = ()
    ) -> None:
        super().__init__(message, env_indices)
        self.problems = list(problems)


class EnvError(EnvPoolError):
    """An env or its factory raised. `__cause__` is the original, where it survives pickling."""


class WorkerDiedError(EnvPoolError):
    """A worker process ended. `env_indices` lists the envs concerned, and the message gives the cause."""

    _cause = ""  # Such as "was killed by SIGSEGV".


class WorkerTimeoutError(WorkerDiedError):
    """A worker outlasted `start_timeout` or `step_timeout`, and was killed."""


class PoolTimeoutError(EnvPoolError, TimeoutError):
    """`recv(timeout=...)` ran out. Nothing is lost: call it again."""


class PoolStateError(EnvPoolError, RuntimeError):
    """The call is not possible in the pool's current state."""


class LimitError(EnvPoolError, ValueError):
    """A request exceeds a stated limit, or the machine's memory or descriptors."""
