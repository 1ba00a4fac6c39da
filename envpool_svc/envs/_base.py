"""The base of envs that carry specs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from envpool_svc.envs._declared import DeclaringEnv

if TYPE_CHECKING:
    from envpool_svc.envs._report import Report

_Self = TypeVar("_Self", bound="EnvBase")


class EnvBase(DeclaringEnv):
    """A Gymnasium env that carries specs. Write `reset` and `step` as for any Gymnasium env.

    Set the specs on the class or the instance. The spaces follow them, and the other way round.

    Attributes:
        observation_spec: the spec of an observation, or None.
        action_spec: the spec of an action, or None.
        reward_spec: `Unbounded((k,))` for a vector reward. None means any one number.
        info_spec: a Composite of the info keys that belong in a pool's batches.
    """

    def check_env_specs(
        self, *, steps: int = 1000, seed: int = 0, policy: Callable[[Any], Any] | None = None
    ) -> Report:
        """Run `check_env_specs` on this env."""
        # Imported here, since every worker loads this module and few need the checker.
        from envpool_svc.envs._check_run import require_sound

        return require_sound(self, steps, seed, policy)

    def auto_specs_(self: _Self, policy: Callable[[Any], Any] | None = None, *, steps: int = 32) -> _Self:
        """Infer the specs that are missing from a run of `steps` steps, and return this env.

        Declared specs stay. Numbers become Unbounded, since a run does not show bounds, and strings and
        other objects NonTensor. Of the infos, numeric values of a fixed shape are declared.

        Args:
            policy: takes an observation and gives an action. Not needed where the action is declared.

        Raises:
            SpecError: a key's shape or kind varied, or there is neither a policy nor an action spec.
        """
        from envpool_svc.envs._infer import infer_specs

        infer_specs(self, policy, steps)
        return self
