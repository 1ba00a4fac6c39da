"""The attributes through which an env declares its specs."""

from __future__ import annotations

from typing import Any

import gymnasium

from envpool_svc.specs import Composite, Spec, from_gymnasium, to_gymnasium
from envpool_svc.specs.internal import as_spec


class _Declared:
    """A spec attribute that also takes a space or a dict, and is None until it is set."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        return self if env is None else vars(env).get(self.name)

    def __set__(self, env: Any, value: Any) -> None:
        vars(env)[self.name] = None if value is None else as_spec(value)


class _Info(_Declared):
    """The info spec, which starts empty so that keys can be added to it."""

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        if env is not None and vars(env).get(self.name) is None:
            vars(env)[self.name] = Composite()
        return super().__get__(env, owner)


class _Paired(_Declared):
    """One of a spec and its space. The one that was set last is the truth, and the other follows it."""

    def __init__(self, twin: str) -> None:
        self.twin = twin

    def __set__(self, env: Any, value: Any) -> None:
        vars(env).pop(self.twin, None)
        if self.name.endswith("_spec"):
            super().__set__(env, value)
        else:
            vars(env)[self.name] = value
        # A value that the class gave the twin cannot follow this one, so the instance gets its own.
        if value is not None and not hasattr(getattr(type(env), self.twin), "__get__"):
            spec = as_spec(value)
            vars(env)[self.twin] = spec if self.twin.endswith("_spec") else to_gymnasium(spec)

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        own = super().__get__(env, owner)
        if own is not None:
            return own
        # A subclass may have replaced the twin with a class attribute or a property.
        paired = isinstance(getattr(type(env), self.twin), _Paired)
        twin = vars(env).get(self.twin) if paired else getattr(env, self.twin)
        if twin is None:
            return None
        if self.name.endswith("_spec"):
            return from_gymnasium(twin)
        # The space is kept, since it has a generator that callers seed, until the spec changes.
        spec, kept = as_spec(twin), vars(env).get(f"_kept_{self.name}")
        if kept is None or kept[0] != spec:
            kept = (spec.copy() if isinstance(spec, Composite) else spec, to_gymnasium(spec))
            vars(env)[f"_kept_{self.name}"] = kept
        return kept[1]


class DeclaringEnv(gymnasium.Env[Any, Any]):
    """The part of EnvBase that the checker and spec inference read. EnvBase adds the calls to them."""

    _rooted = False  # As in Description.

    observation_spec: Any = _Paired("observation_space")
    action_spec: Any = _Paired("action_space")
    observation_space: Any = _Paired("observation_spec")
    action_space: Any = _Paired("action_spec")
    reward_spec: Any = _Declared()
    info_spec: Any = _Info()

    def _current_specs(self) -> dict[str, Spec]:
        """Return what the env declares at this moment, by the names that a message gives them."""
        specs = {"observation space": self.observation_spec, "action space": self.action_spec}
        return {name: as_spec(spec) for name, spec in specs.items() if spec is not None}
