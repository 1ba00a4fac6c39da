"""What goes into the engine, and how each interface turns its own inputs and results into that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from envpool_svc.protocol import AUTORESET, Rows


@dataclass(slots=True, eq=False)
class Work:
    """One piece of work for some envs: a step, a reset, a remote call or a rollout.

    Attributes:
        rows: the envs that it is for.
        actions: one checked array for each action key, or none where the envs need no actions.
        mode: how the envs step. None is work that takes no ticket, such as a reset.
        requests: by worker, a message that is carried out ahead of the step.
    """

    rows: Rows
    actions: Sequence[np.ndarray] = ()
    mode: int | None = AUTORESET
    requests: Mapping[int, Any] | None = None


class Codec:
    """Turns the inputs of one interface into Work, and the table into its results.

    The engine calls these methods in the order in which they stand here.

    Attributes:
        mode: what a worker does at the end of an episode.
        holds_envs: whether it belongs to the loop that runs inside `Engine.hold`, which alone may step then.
        remedies: the interface's own wording for the remedies that name the pool's calls.
    """

    mode = AUTORESET
    holds_envs = False
    remedies: Mapping[str, str] = {}

    def encode(self, given: Any) -> Any:
        """Check an input, and return its Work. By default the input is Work already."""
        return given

    def hold(self, work: Any, waits: bool) -> None:
        """Keep what the result needs of an input. Nothing has been sent yet, so this may still refuse it.

        `waits` says that the caller does not get control back until the result is there.
        """

    def prepare(self, work: Any) -> None:
        """Do what can be done for the result while the workers step."""

    def decode(self, rows: Rows) -> Any:
        """Return the result for `rows`, whose steps have finished. It shares no memory with the table."""
