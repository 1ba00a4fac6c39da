"""The base of adapters, and the one for an object that acts as a Gymnasium env without being one."""

from __future__ import annotations

from typing import Any

from envpool_svc.envs._base import EnvBase
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Spec

_DECLARATIONS = {
    "observation_spec": "observation_space",
    "action_spec": "action_space",
    "reward_spec": "reward_space",
    "info_spec": "info_spec",
}


class Adapter(EnvBase):
    """A Gymnasium env round `inner`, which is not one. Remote calls reach `inner` first."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.render_mode = getattr(inner, "render_mode", None)
        metadata = getattr(inner, "metadata", None)
        self.metadata = metadata if metadata and isinstance(metadata, dict) else {"render_modes": []}

    def reseed(self, seed: int) -> None:
        """Seed `inner`, if its library does that apart from a reset."""

    def render(self) -> Any:
        return self._inner.render()

    def close(self) -> Any:
        # The result is passed on, since that of an `async def close` has yet to be awaited.
        return self._inner.close() if hasattr(self._inner, "close") else None

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self._inner, name) or hasattr(self, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self if hasattr(self, name) and not hasattr(self._inner, name) else self._inner, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if force or hasattr(self._inner, name):
            setattr(self._inner, name, value)
            return True
        return False

    def _current_specs(self) -> dict[str, Spec]:
        # An adapter reads the declarations only when it is made.
        return EnvBase._current_specs(type(self)(self._inner))

    def __str__(self) -> str:
        return f"<{type(self._inner).__name__} instance>"


class DuckEnv(Adapter):
    """Gives `inner`, which has `reset` and `step`, the rest of a Gymnasium env's methods."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        for name, space_name in _DECLARATIONS.items():
            values = [getattr(inner, source, None) for source in (name, space_name)]
            values = [value for value in values if value is not None]
            # A method of that name is another library's, and counts only where there is nothing else.
            value = min(values, key=callable, default=None)
            try:
                setattr(self, name, value)
            except SpecError as error:
                role = name.removesuffix("_spec")
                raise SpecError(
                    f"The {role} spec of {type(inner).__name__} cannot be used. {error} "
                    "An env of another library needs a converter to Gymnasium, such as Shimmy.",
                    [Problem(role, "a usable spec or Gymnasium space", str(error), "spec")],
                ) from None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        # Only what was given, so that an env with no use for options need not take them.
        given = {"seed": seed, "options": options}
        return self._inner.reset(**{name: value for name, value in given.items() if value is not None})

    def step(self, action: Any) -> Any:
        return self._inner.step(action)
