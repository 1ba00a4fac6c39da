"""What a worker reports about an env."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from envpool_svc.specs._arrays import Unbounded
from envpool_svc.specs._base import Spec
from envpool_svc.specs._composite import Composite

SCALAR_REWARD = Unbounded((1,), "float32")


@dataclass(frozen=True)
class Description:
    """One env's specs. It unpickles without Gymnasium.

    Attributes:
        reward: float32, of shape `(1,)`, or `(k,)` for a vector reward.
        info: the declared info keys.
        rooted: the observation's and action's keys belong at the root of a batch, as a multi-agent env's do.
    """

    observation: Spec
    action: Spec
    reward: Spec = SCALAR_REWARD
    info: Composite = field(default_factory=Composite)
    rooted: bool = False
    render_mode: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
