"""The global settings of the caller that change what a policy computes, carried to the workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict.nn import composite_lp_aggregate, set_composite_lp_aggregate
from tensordict.nn.probabilistic import interaction_type, set_interaction_type


class Modes(NamedTuple):
    """The global settings that change what a policy computes, as they are at one moment."""

    interaction: Any  # Whether TorchRL's policies sample their actions or take the mode.
    sums_log_probs: bool
    default_dtype: torch.dtype
    autocast: torch.dtype | None

    @classmethod
    def current(cls) -> Modes:
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return cls(interaction_type(), composite_lp_aggregate(True), torch.get_default_dtype(), autocast)

    def wrap(self, policy: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return `policy`, made to run in these modes. The envs beside it keep the worker's own."""
        if self == (own := self.current()):
            return policy

        def in_modes(batch: Any) -> Any:
            torch.set_default_dtype(self.default_dtype)
            try:
                with (
                    set_interaction_type(self.interaction),
                    set_composite_lp_aggregate(self.sums_log_probs),
                    torch.autocast("cpu", self.autocast, enabled=self.autocast is not None),
                ):
                    return policy(batch)
            finally:
                torch.set_default_dtype(own.default_dtype)

        return in_modes
