"""An env seen through a transform."""

from __future__ import annotations

import itertools
from typing import Any

import gymnasium

from envpool_svc.common import notice
from envpool_svc.envs._adapt import adapt
from envpool_svc.envs._base import EnvBase
from envpool_svc.envs._convention import require_result
from envpool_svc.envs._describe import describe
from envpool_svc.envs._transform import Compose, Transform, require_transform, transformed_spec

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
        described = describe(inner)
        for role in ("observation", "action", "reward", "info"):
            spec = transformed_spec(self.transform, f"transform_{role}_spec", getattr(described, role))
            setattr(self, f"{role}_spec", spec)
        if flatten:
            # The inner transform is shared and not copied, as it would be if the envs stayed nested.
            both = (each if type(each) is Compose else [each] for each in (env.transform, self.transform))
            self.transform = Compose(*itertools.chain(*both))
            self.transform._in_use = True
        gymnasium.Wrapper.__init__(self, env.env if flatten else inner)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        return self.transform.reset(*require_result("The env inside a TransformedEnv", "reset", result))

    def step(self, action: Any) -> Any:
        return self.transform._step_through(self._step_inside, action)

    def _step_inside(self, action: Any) -> Any:
        return require_result("The env inside a TransformedEnv", "step", self.env.step(action))

    def __repr__(self) -> str:
        return f"TransformedEnv({self.env}, {self.transform!r})"

    __str__ = __repr__
