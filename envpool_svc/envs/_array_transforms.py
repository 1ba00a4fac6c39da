"""Stock transforms of observations and actions.

`in_keys` lists names and nested keys of a dict or tuple, such as `["speed", ("arm", "angle")]`.
"""

from __future__ import annotations

import collections
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from envpool_svc.common import require_choice, require_count
from envpool_svc.envs._convention import warn_if_rounded
from envpool_svc.envs._transform import Info, Keys, Leaves, Transform, as_path, bounds, ranged
from envpool_svc.specs import Bounded, Composite, Spec, Unbounded
from envpool_svc.specs.internal import Array, Path, assemble, leaves, spec_text


def _is_box(leaf: Array) -> bool:
    return isinstance(leaf, Bounded | Unbounded)


def _is_double(leaf: Array) -> bool:
    return leaf.dtype == np.float64


class DoubleToFloat(Transform):
    """Presents every float64 observation and action as float32. The env still gets float64 actions."""

    def transform_observation_spec(self, spec: Any) -> Spec:
        self._observations = Leaves(self, "observation", spec, None, _is_double)
        return self._observations.changed_spec(self._single)

    def transform_action_spec(self, spec: Any) -> Spec:
        self._actions = Leaves(self, "action", spec, None, _is_double)
        self._singles = {path: self._single(path, leaf) for path, leaf in self._actions.chosen.items()}
        return self._actions.changed_spec(self._single)

    @staticmethod
    def _single(path: Path, leaf: Array) -> Array:
        return ranged(*bounds(leaf), np.float32)

    def transform_observation(self, observation: Any) -> Any:
        return self._observations.change(observation, lambda _, array: array.astype(np.float32))

    def inverse_action(self, action: Any) -> Any:
        return self._actions.change(action, self._double) if self._singles else action

    def _double(self, path: Path, array: np.ndarray) -> np.ndarray:
        # A bound that was rounded outward goes back to the env's own.
        double, single = self._actions.chosen[path], self._singles[path]
        below_high = np.where(array == single._high, double._high, array)
        return np.where(array == single._low, double._low, below_high)


class ObservationNorm(Transform):
    """Gives `(observation - loc) / scale`, as float32, or as float64 if the observation is.

    `loc` and `scale` are fixed, and broadcast to each leaf. Without `in_keys`, every Box leaf is changed.
    """

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, *, in_keys: Keys = None) -> None:
        self._loc, self._scale = np.array(loc, np.float64), np.array(scale, np.float64)
        self._in_keys = in_keys
        if not (np.isfinite(self._loc).all() and np.isfinite(self._scale).all() and self._scale.all()):
            raise ValueError(f"`loc` and `scale` must be finite, and `scale` not 0: {loc!r} and {scale!r}.")

    def transform_observation_spec(self, spec: Any) -> Spec:
        self._leaves = Leaves(self, "observation", spec, self._in_keys, _is_box)
        self._leaves.require_some("a Box")
        self._leaves.require_fit(loc=self._loc, scale=self._scale)
        return self._leaves.changed_spec(self._spec)

    def _spec(self, path: Path, leaf: Array) -> Spec:
        # The same arithmetic as for the data, so that rounding cannot put a value out of bounds.
        with np.errstate(over="ignore"):
            low, high = (self._normal(path, bound) for bound in bounds(leaf))
        first = np.where(leaf._open_low, np.copysign(np.inf, -self._scale), low)
        last = np.where(leaf._open_high, np.copysign(np.inf, self._scale), high)
        return ranged(np.minimum(first, last), np.maximum(first, last), low.dtype)

    def _normal(self, path: Path, array: np.ndarray) -> np.ndarray:
        dtype = np.float64 if array.dtype == np.float64 else np.float32
        return np.asarray((array.astype(np.float64) - self._loc) / self._scale, dtype)

    def transform_observation(self, observation: Any) -> Any:
        return self._leaves.change(observation, self._normal)


class CatFrames(Transform):
    """Joins the last `n` observations along `dim`, oldest first. A scalar counts as the shape `(1,)`.

    Args:
        padding: what stands for the time before an episode: its first observation, or zeros.
        in_keys: by default, every numeric leaf.
    """

    def __init__(
        self, n: int, dim: int = -1, *, padding: Literal["same", "zeros"] = "same", in_keys: Keys = None
    ) -> None:
        require_choice("padding", padding, ("same", "zeros"))
        self._n, self._dim, self._padding, self._in_keys = require_count("n", n), dim, padding, in_keys
        self._frames: dict[Path, collections.deque[np.ndarray]] = {}

    def transform_observation_spec(self, spec: Any) -> Spec:
        self._frames = {}
        self._leaves = Leaves(self, "observation", spec, self._in_keys, lambda _: True)
        self._leaves.require_some("numbers")
        return self._leaves.changed_spec(self._spec)

    def _spec(self, path: Path, leaf: Array) -> Spec:
        low, high = np.atleast_1d(*bounds(leaf))
        if not -low.ndim <= self._dim < low.ndim:
            raise self._leaves.refusal(path, f"a dimension {self._dim}", f"it is {spec_text(leaf)}")
        if self._padding == "zeros":
            low, high = np.minimum(low, np.zeros_like(low)), np.maximum(high, np.zeros_like(high))
        low, high = (np.concatenate([end] * self._n, self._dim) for end in (low, high))
        return ranged(low, high, leaf.dtype)

    def reset(self, observation: Any, info: Info) -> tuple[Any, Info]:
        self._frames = {}
        return super().reset(observation, info)

    def transform_observation(self, observation: Any) -> Any:
        return self._leaves.change(observation, self._push)

    def _push(self, path: Path, array: np.ndarray) -> np.ndarray:
        # A copy: some envs reuse one array for every observation.
        frame = np.array(array, ndmin=1)
        if path not in self._frames:
            before = frame if self._padding == "same" else np.zeros_like(frame)
            self._frames[path] = collections.deque([before] * self._n, self._n)
        self._frames[path].append(frame)
        return np.concatenate(self._frames[path], self._dim)


class CatTensors(Transform):
    """Joins leaves of the observation into one array, in the order of `in_keys`, and removes them.

    The dtype is the widest float among them, and at least float32 if they differ; or else an integer
    that holds them all.

    Args:
        in_keys: by default, every numeric leaf.
        out_key: the array's name or nested key. By default the array is the whole observation if nothing
            else remains, and is named "vector" otherwise.
        dim: the dimension along which they are joined. By default each is flattened first.
    """

    _integers_as_floats: tuple[Path, ...] = ()

    def __init__(self, in_keys: Keys = None, out_key: Any = None, *, dim: int | None = None) -> None:
        self._in_keys, self._out_key, self._dim = in_keys, out_key, dim

    def transform_observation_spec(self, spec: Any) -> Spec:
        self._leaves = Leaves(self, "observation", spec, self._in_keys, lambda _: True)
        self._leaves.require_some("numbers")
        chosen, refusal = self._leaves.chosen, self._leaves.refusal
        dtypes = {leaf.dtype for leaf in chosen.values()}
        floats = [dtype for dtype in dtypes if dtype.kind == "f"]
        self._dtype = np.result_type(*((np.float32, *floats) if floats and len(dtypes) > 1 else dtypes))
        try:
            low, high = map(self._join, zip(*map(bounds, chosen.values()), strict=True))
        except ValueError:
            shapes = {"/".join(path): leaf.shape for path, leaf in chosen.items()}
            raise refusal((), f"shapes that join along {self._dim}", f"they are {shapes}") from None
        joined = ranged(low, high, self._dtype)
        integers = tuple(path for path, leaf in chosen.items() if leaf.dtype.kind in "iu")
        self._integers_as_floats = integers if self._dtype.kind == "f" else ()
        others = [path for path, _ in leaves(spec) if path not in chosen]
        rest = spec.select(*others) if isinstance(spec, Composite) else Composite()
        name = "vector" if self._out_key is None else self._out_key
        self._outer: Spec = joined
        self._path: Path = ()
        if rest or self._out_key is not None:
            if name in rest:
                raise refusal(as_path(name), "a free `out_key`", "that key is taken")
            rest[name] = joined
            self._outer, self._path = rest, as_path(name)
        return self._outer

    def _join(self, arrays: Any) -> np.ndarray:
        return np.concatenate(arrays, self._dim, dtype=self._dtype)

    def transform_observation(self, observation: Any) -> Any:
        found = self._leaves.take(observation)
        for path in self._integers_as_floats:
            warn_if_rounded(self._leaves.key(path), found[path], found[path].astype(self._dtype))
        found[self._path] = self._join([found[path] for path in self._leaves.chosen])
        return assemble(self._outer, found)


class RescaleAction(Transform):
    """Presents actions in `[low, high]`, and maps them linearly onto the env's own bounds.

    An action outside `[low, high]` is mapped by the same line, not clipped. Without `in_keys`, every float
    leaf is changed. Each leaf needs finite bounds.
    """

    def __init__(self, low: ArrayLike = -1.0, high: ArrayLike = 1.0, *, in_keys: Keys = None) -> None:
        self._low, self._high, self._in_keys = np.array(low, np.float64), np.array(high, np.float64), in_keys
        if not (np.isfinite(self._high - self._low).all() and (self._low < self._high).all()):
            raise ValueError(f"`low` must be below `high`, and both finite, not {low!r} and {high!r}.")

    def transform_action_spec(self, spec: Any) -> Spec:
        self._leaves = Leaves(self, "action", spec, self._in_keys, lambda leaf: leaf.dtype.kind == "f")
        self._leaves.require_some("floats with finite bounds")
        self._leaves.require_fit(low=self._low, high=self._high)
        self._outer: dict[Path, Array] = {}
        for path, leaf in self._leaves.chosen.items():
            if leaf.dtype.kind != "f" or not leaf._closed:
                raise self._leaves.refusal(path, "floats with finite bounds", f"its spec is {leaf!r}")
            self._outer[path] = Bounded(self._low, self._high, leaf.shape, leaf.dtype)
        return self._leaves.changed_spec(lambda path, _: self._outer[path])

    def inverse_action(self, action: Any) -> Any:
        return self._leaves.change(action, self._map)

    def _map(self, path: Path, array: np.ndarray) -> np.ndarray:
        inner, outer = self._leaves.chosen[path], self._outer[path]
        low = outer._low.astype(np.float64)
        share = (array.astype(np.float64) - low) / (outer._high - low)
        mapped = inner._low * (1 - share) + inner._high * share
        # Rounding must not take an action that is in range out of the env's bounds.
        inside = (share >= 0) & (share <= 1)
        return np.where(inside, np.clip(mapped, inner._low, inner._high), mapped).astype(inner.dtype)
