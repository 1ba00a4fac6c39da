"""What a worker reports about an env."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from envpool_svc.specs._arrays import Unbounded
from envpool_svc.specs._base import Spec
from envpool_svc.specs._composite import Composite

SCALAR_REWARD = Unbounded((1,), "float32")

# When a batched env resets a finished episode. These are the values of Gymnasium's AutoresetMode.
NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"


@dataclass(frozen=True)
class Description:
    """One env's specs. It unpickles without Gymnasium.

    Attributes:
        reward: float32, of shape `(1,)`, or `(k,)` for a vector reward.
        info: the declared info keys.
        rooted: the observation's and action's keys belong at the root of a batch, as a multi-agent env's do.
        autoreset: the autoreset mode of the batch that the env is a row of, or None for a single env.
        fixed_seeds: the seeds of a batch that is seeded only when it is built.
    """

    observation: Spec
    action: Spec
    reward: Spec = SCALAR_REWARD
    info: Composite = field(default_factory=Composite)
    rooted: bool = False
    render_mode: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    autoreset: str | None = None
    fixed_seeds: Sequence[int] = ()
