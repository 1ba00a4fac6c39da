"""How a command ends."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

FAILED = 1
WRONG_CALL = 2


class WrongCall(Exception):
    """The command line asks for something that cannot be done. The message is all that is shown."""


class Failure(Exception):
    """The run failed outside the pool. The message is all that is shown."""


class Stopped(KeyboardInterrupt):
    """A signal asked the command to end."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@dataclass
class Outcome:
    """What a command has to show. It is filled in as the work goes, so an error leaves the part so far."""

    text: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    status: int = 0


@contextlib.contextmanager
def refusing(flag: str) -> Iterator[None]:
    """Turn an error of the file system into a wrong call that names `flag`."""
    try:
        yield
    except OSError as error:
        raise WrongCall(f"{flag}: {error}") from None
