"""An env seen through a transform."""

from __future__ import annotations

from typing import Any

import gymnasium

from envpool_svc.common import notice
from envpool_svc.envs._adapt import adapt
from envpool_svc.envs._base import EnvBase
from envpool_svc.envs._convention import require_reset, require_step
from envpool_svc.envs._describe import describe
from envpool_svc.envs._transform import Compose, Transform, require_transform, transform_description

_FLATTENED = (
    "A TransformedEnv over another TransformedEnv was flattened into one: `base_env` is the innermost env, "
    "and `transform` composes both. The data is the same either way. Pass auto_unwrap=True to flatten "
    "without this notice, or auto_unwrap=False to keep the envs nested."
)


class TransformedEnv(EnvBase, gymnasium.Wrapper[Any, Any, Any, Any]):
    """`env` with `transform` applied to its data and its specs. It is also a Gymnasium wrapper.

    Args:
        env: any supported env.
        transform: a Transform, or a list of them.
        auto_unwrap: whether a TransformedEnv given as `env` is flattened into this one. Left unset, it
            is, and a UserWarning says so once.

    Attributes:
        base_env: the env inside.
        transform: the transform; a Compose of both, after flattening.
    """

    def __init__(
        self, env: Any, transform: Transform | list[Transform], *, auto_unwrap: bool | None = None
    ) -> None:
        given = require_transform(transform)
        # A subclass may do more than apply its transform, so it is kept whole.
        flatten = type(env) is TransformedEnv and (auto_unwrap is None or auto_unwrap)
        if flatten and auto_unwrap is None:
            notice(_FLATTENED, stacklevel=2)
        inner = adapt(env)
        self.base_env: Any = env.base_env if flatten else env
        self.transform: Transform = given._claim()
        outer = transform_description(self.transform, describe(inner))
        if flatten:
            # The inner transform is shared and not copied, as it would be if the envs stayed nested.
            parts = [t for both in (env.transform, self.transform) for t in _parts(both)]
            self.transform = Compose(*parts)
            self.transform._in_use = True
        gymnasium.Wrapper.__init__(self, env.env if flatten else inner)
        self.observation_spec, self.action_spec = outer.observation, outer.action
        self.reward_spec, self.info_spec = outer.reward, outer.info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        return self.transform.reset(*require_reset("The env inside a TransformedEnv", result))

    def step(self, action: Any) -> Any:
        return self.transform._step_through(self._step_inside, action)

    def _step_inside(self, action: Any) -> Any:
        return require_step("The env inside a TransformedEnv", self.env.step(action))

    def __repr__(self) -> str:
        return f"TransformedEnv({self.env}, {self.transform!r})"

    __str__ = __repr__


def _parts(transform: Transform) -> list[Transform]:
    return list(transform) if type(transform) is Compose else [transform]
