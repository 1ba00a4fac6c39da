"""The base of transforms, their composition, and the choice of the leaves on which they work."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from envpool_svc.common import suggestion
from envpool_svc.envs._convention import read_leaves
from envpool_svc.envs._describe import Mask, reward_spec
from envpool_svc.errors import Problem, SpecError
from envpool_svc.specs import Bounded, Composite, Spec, Unbounded
from envpool_svc.specs.internal import Array, Path, as_spec, assemble, leaves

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
    _repeats_steps = False  # Whether `_step_through` may step the env more than once.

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
        """Return the `spec` of the declared info keys. Those that it adds enter a pool's batches."""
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
        """Return a reset's `observation` and `info`, transformed. Override it to clear an episode's state."""
        return self.transform_observation(observation), info

    def step(self, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Info) -> Step:
        """Return a step's `observation`, `reward`, `terminated`, `truncated` and `info`, transformed."""
        observation = self.transform_observation(observation)
        return observation, self.transform_reward(reward), terminated, truncated, info

    def _step_through(self, step: Callable[[Any], Step], action: Any) -> Step:
        """Return the result of the caller's action. `step` steps whatever is inside this transform."""
        return self.step(*step(self.inverse_action(action)))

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


def _in_turn(method: Callable[[Any, Any], Any]) -> Any:
    """Return the method of Compose that passes a spec or a value through `method` of each transform."""
    name = method.__name__

    @functools.wraps(method)
    def through(self: Compose, value: Any) -> Any:
        for each in self._transforms:
            value = transformed_spec(each, name, value) if "_spec" in name else getattr(each, name)(value)
        return value

    return through


class Compose(Transform):
    """Applies `transforms` in a row. Results pass through them first to last, and actions last to first."""

    def __init__(self, *transforms: Transform) -> None:
        self._transforms = [require_transform(transform) for transform in transforms]
        self._repeats_steps = any(transform._repeats_steps for transform in self._transforms)

    def _step_through(self, step: Callable[[Any], Step], action: Any) -> Step:
        if not self._repeats_steps:
            return super()._step_through(step, action)
        for transform in self._transforms:
            step = functools.partial(transform._step_through, step)
        return step(action)

    def _claim(self) -> Transform:
        claimed = copy.copy(self) if self._in_use else self
        claimed._in_use = True
        claimed._transforms = [transform._claim() for transform in self._transforms]
        return claimed

    transform_observation_spec = _in_turn(Transform.transform_observation_spec)
    transform_action_spec = _in_turn(Transform.transform_action_spec)
    transform_reward_spec = _in_turn(Transform.transform_reward_spec)
    transform_info_spec = _in_turn(Transform.transform_info_spec)
    transform_observation = _in_turn(Transform.transform_observation)
    transform_reward = _in_turn(Transform.transform_reward)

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


def transformed_spec(transform: Transform, method: str, spec: Spec) -> Spec:
    """Return what one of the four spec methods makes of `spec`."""
    # A copy, so that an edit in place does not reach the specs of the env or transform inside.
    result = getattr(transform, method)(spec.copy() if isinstance(spec, Composite) else spec)
    if result is None:
        raise TypeError(f"{type(transform).__name__}.{method} returned None. It must return the spec.")
    return reward_spec(as_spec(result)) if method == "transform_reward_spec" else as_spec(result)


Keys = str | Sequence[Any] | None


def as_path(key: Any) -> Path:
    """Return a name or a nested key as a path. A list serves for a tuple, which config files lack."""
    return tuple(map(str, key)) if isinstance(key, tuple | list) else (str(key),)


class Leaves:
    """The numeric leaves of an observation or action on which one transform works.

    Args:
        owner: the transform, for errors.
        role: "observation" or "action".
        in_keys: a list of names and nested keys, each with all that is below it. None takes the leaves
            that `default` accepts, apart from a group of agents' masks.

    Attributes:
        chosen: their specs by path, in the order of `in_keys`, or else of the spec.
    """

    def __init__(
        self, owner: object, role: str, spec: Spec, in_keys: Keys, default: Callable[[Array], bool]
    ) -> None:
        self.owner, self.role, self.spec = type(owner).__name__, role, spec
        every = dict(leaves(spec))
        self.chosen: dict[Path, Array] = {}
        if in_keys is None:
            data = {path: leaf for path, leaf in every.items() if not isinstance(leaf, Mask)}
            self.chosen = {p: leaf for p, leaf in data.items() if isinstance(leaf, Array) and default(leaf)}
            return
        for key in [in_keys] if isinstance(in_keys, str) else in_keys:
            start = as_path(key)
            if len(start) == 1 and not any(path[:1] == start for path in every):
                # As errors and the schema write a nested key.
                start = tuple(start[0].split("/"))
            below = {path: leaf for path, leaf in every.items() if path[: len(start)] == start}
            if not below:
                names = ["/".join(path) for path in every if path]
                has = f"has the keys {names}" if names else "has no keys: leave `in_keys` out"
                raise self.refusal(start, "a key that exists", f"the {role} {has}", names)
            for path, leaf in below.items():
                if not isinstance(leaf, Array):
                    raise self.refusal(path, "numbers", f"its spec is {leaf!r}")
                self.chosen[path] = leaf

    def key(self, path: Path) -> str:
        """Return a leaf's name in messages, such as `observation/arm/angle`."""
        return "/".join((self.role, *path))

    def refusal(self, path: Path, need: str, found: str, known: Sequence[str] = ()) -> SpecError:
        """Return the error for a leaf that the transform cannot work on."""
        key = self.key(path)
        text = f"{self.owner} needs {need} at {key!r}, but {found}.{suggestion('/'.join(path), known)}"
        return SpecError(text, [Problem(key, need, found, "spec")])

    def require_some(self, need: str) -> None:
        """Refuse a spec in which the transform would change nothing."""
        if not self.chosen:
            raise self.refusal((), need, f"its spec is {self.spec!r}")

    def require_fit(self, **settings: np.ndarray) -> None:
        """Refuse a setting that does not broadcast to every chosen leaf."""
        for (path, leaf), (name, setting) in itertools.product(self.chosen.items(), settings.items()):
            try:
                np.broadcast_to(setting, leaf.shape)
            except ValueError:
                found = f"that has the shape {setting.shape}, and the {self.role} has {leaf.shape}"
                raise self.refusal(path, f"a `{name}` that broadcasts", found) from None

    def take(self, value: Any) -> dict[Path, Any]:
        """Return every leaf of `value` by path, the chosen ones as arrays of their spec's shape and dtype."""
        return read_leaves(f"{self.owner} was given", self.role, self.spec, value, self.chosen)

    def change(self, value: Any, change: Callable[[Path, np.ndarray], Any]) -> Any:
        """Return a copy of `value` in which each chosen leaf is `change(path, leaf)`."""
        found = self.take(value)
        for path in self.chosen:
            found[path] = change(path, found[path])
        return assemble(self.spec, found)

    def changed_spec(self, change: Callable[[Path, Array], Spec]) -> Spec:
        """Return a copy of the spec in which each chosen leaf is `change(path, leaf)`."""
        if not isinstance(self.spec, Composite):
            return change((), self.chosen[()]) if self.chosen else self.spec
        changed = self.spec.copy()
        for path, leaf in self.chosen.items():
            changed[path] = change(path, leaf)
        return changed


def bounds(spec: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return a leaf's bounds in its shape and dtype. An integer with no bound has the dtype's."""
    return np.broadcast_to(spec._low, spec.shape), np.broadcast_to(spec._high, spec.shape)


def ranged(low: np.ndarray, high: np.ndarray, dtype: Any) -> Array:
    """Return the spec with these bounds, which is Unbounded if they rule nothing out."""
    spec, free = Bounded(low, high, np.shape(low), dtype), Unbounded(np.shape(low), dtype)
    same = (spec._low == free._low).all() and (spec._high == free._high).all()
    return free if same and spec.dtype.kind in "if" else spec
