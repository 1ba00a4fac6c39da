"""The base of transforms, and their composition."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from envpool_svc.envs._describe import reward_spec
from envpool_svc.specs import Composite, Spec
from envpool_svc.specs.internal import Description, as_spec

Info = dict[str, Any]
Step = tuple[Any, Any, bool, bool, Info]


class Transform:
    """A change to an env's data and, to match, to its specs. Override only what changes.

    The four spec methods run once, in the order below, when a TransformedEnv is built. Each takes the
    spec of what is inside and returns the spec of what the caller sees; it may edit a Composite in place.
    The data methods must not edit the arrays and dicts that they are given, which the env may reuse.

    A transform serves one env. A TransformedEnv that is given one already in use takes a deep copy.
    """

    _in_use = False

    def transform_observation_spec(self, spec: Any) -> Spec:
        """Return the spec of what `transform_observation` gives."""
        return spec

    def transform_action_spec(self, spec: Any) -> Spec:
        """Return the spec of what `inverse_action` takes."""
        return spec

    def transform_reward_spec(self, spec: Any) -> Spec:
        """Return the spec of what `transform_reward` gives. A single number has the shape `(1,)`."""
        return spec

    def transform_info_spec(self, spec: Composite) -> Composite:
        """Return the declared info keys. Those that it adds enter a pool's schema."""
        return spec

    def transform_observation(self, observation: Any) -> Any:
        """Return what the caller sees of an observation, from a reset or a step."""
        return observation

    def transform_reward(self, reward: Any) -> Any:
        """Return what the caller sees of a reward."""
        return reward

    def inverse_action(self, action: Any) -> Any:
        """Return the action for the env inside, given the caller's."""
        return action

    def reset(self, observation: Any, info: Info) -> tuple[Any, Info]:
        """Return the result of a reset, transformed. Override it to clear an episode's state."""
        return self.transform_observation(observation), info

    def step(self, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Info) -> Step:
        """Return the result of a step, transformed."""
        return (
            self.transform_observation(observation),
            self.transform_reward(reward),
            terminated,
            truncated,
            info,
        )

    def _claim(self) -> Transform:
        """Return this transform for one env's use: itself, or a copy if an env has it already."""
        claimed = copy.deepcopy(self) if self._in_use else self
        claimed._in_use = True
        return claimed

    def __repr__(self) -> str:
        # The constructor's arguments that were kept under their own names, private or not.
        kept = {name.removeprefix("_"): value for name, value in vars(self).items()}
        settings = (
            f"{name}={kept[name].tolist() if isinstance(kept[name], np.ndarray) else kept[name]!r}"
            for name in inspect.signature(type(self)).parameters
            if name in kept
        )
        return f"{type(self).__name__}({', '.join(settings)})"


class Compose(Transform):
    """Transforms in a row. Results pass through them first to last, and actions last to first."""

    def __init__(self, *transforms: Transform) -> None:
        self._transforms = [require_transform(transform) for transform in transforms]

    def _claim(self) -> Transform:
        claimed = copy.copy(self) if self._in_use else self
        claimed._in_use = True
        claimed._transforms = [transform._claim() for transform in self._transforms]
        return claimed

    def _through(self, method: str, spec: Spec) -> Any:
        for transform in self._transforms:
            spec = _transformed(transform, method, spec)
        return spec

    def transform_observation_spec(self, spec: Any) -> Spec:
        return self._through("transform_observation_spec", spec)

    def transform_action_spec(self, spec: Any) -> Spec:
        return self._through("transform_action_spec", spec)

    def transform_reward_spec(self, spec: Any) -> Spec:
        return self._through("transform_reward_spec", spec)

    def transform_info_spec(self, spec: Composite) -> Composite:
        return self._through("transform_info_spec", spec)

    def transform_observation(self, observation: Any) -> Any:
        for transform in self._transforms:
            observation = transform.transform_observation(observation)
        return observation

    def transform_reward(self, reward: Any) -> Any:
        for transform in self._transforms:
            reward = transform.transform_reward(reward)
        return reward

    def inverse_action(self, action: Any) -> Any:
        for transform in reversed(self._transforms):
            action = transform.inverse_action(action)
        return action

    def reset(self, observation: Any, info: Info) -> tuple[Any, Info]:
        for transform in self._transforms:
            observation, info = transform.reset(observation, info)
        return observation, info

    def step(self, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Info) -> Step:
        result = (observation, reward, terminated, truncated, info)
        for transform in self._transforms:
            result = transform.step(*result)
        return result

    def __len__(self) -> int:
        return len(self._transforms)

    def __iter__(self) -> Iterator[Transform]:
        return iter(self._transforms)

    def __getitem__(self, index: int) -> Transform:
        return self._transforms[index]

    def __repr__(self) -> str:
        return f"Compose({', '.join(map(repr, self._transforms))})"


def require_transform(given: Any) -> Transform:
    """Return `given` as a Transform: itself, or the Compose of a list."""
    if isinstance(given, Transform):
        return given
    if isinstance(given, list | tuple):
        return Compose(*given)
    if isinstance(given, type) and issubclass(given, Transform):
        raise TypeError(f"Expected a Transform, but found its class. Call it: {given.__name__}().")
    raise TypeError(
        f"Expected an envpool_svc.transforms.Transform, but found {given!r}. "
        "A Gymnasium wrapper goes round the env itself, inside or outside the TransformedEnv."
    )


def _transformed(transform: Transform, method: str, spec: Spec) -> Any:
    # A copy, so that an edit in place does not reach the specs of the env or transform inside.
    result = getattr(transform, method)(spec.copy() if isinstance(spec, Composite) else spec)
    if result is None:
        raise TypeError(f"{type(transform).__name__}.{method} returned None. It must return the spec.")
    return reward_spec(as_spec(result)) if method == "transform_reward_spec" else as_spec(result)


def transform_description(transform: Transform, inner: Description) -> Description:
    """Show `transform` the specs of what is inside it, and return the specs that it presents."""
    roles = ("observation", "action", "reward", "info")
    specs = {role: _transformed(transform, f"transform_{role}_spec", getattr(inner, role)) for role in roles}
    return dataclasses.replace(inner, **specs)
