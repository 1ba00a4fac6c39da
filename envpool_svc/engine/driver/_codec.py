"""What a front gives the Driver."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envpool_svc.protocol import AUTORESET, Rows


class Request:
    """A checked input: the envs that it is for, and one array per action key."""

    __slots__ = ("actions", "rows")

    def __init__(self, rows: Rows, actions: Sequence[np.ndarray]) -> None:
        self.rows, self.actions = rows, actions


class Codec:
    """Turns one front's inputs into action columns, and the table into its results.

    The Driver calls these methods in the order in which they stand here.

    Attributes:
        mode: what a worker does at the end of an episode.
        remedies: the front's own wording for the remedies that name the pool's calls.
    """

    mode = AUTORESET
    remedies: Mapping[str, str] = {}

    def encode(self, given: Any) -> Any:
        """Check an input, and return its Request. By default the input is one already."""
        return given

    def hold(self, request: Any, waits: bool) -> dict[int, Any] | None:
        """Keep what the result needs of an input. Nothing has been sent yet, so this may still refuse it.

        `waits` says that the caller does not get control back until the result is there. A codec that
        sends the actions itself returns a message for each worker, which goes ahead of the step.
        """

    def prepare(self, request: Any) -> None:
        """Do what can be done for the result while the workers step."""

    def decode(self, rows: Rows) -> Any:
        """Return the result for `rows`, whose steps have finished. It shares no memory with the table."""
