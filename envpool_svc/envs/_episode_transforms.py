"""Stock transforms of rewards and of an episode's course."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from envpool_svc.common import require_count
from envpool_svc.envs._convention import spec_error
from envpool_svc.envs._describe import Total
from envpool_svc.envs._transform import Info, Leaves, Step, Transform, bounds, ranged
from envpool_svc.errors import SpecError
from envpool_svc.specs import Bounded, Categorical, Composite, Spec, Unbounded
from envpool_svc.specs.internal import Mismatch, Undeclared, assemble, children, conform_reward, value_text


def _declare(owner: Transform, info: Composite, key: str, spec: Spec) -> Composite:
    if not isinstance(key, str):
        raise TypeError(f"{type(owner).__name__}'s `info_key` must be a string, not {key!r}.")
    if key in info:
        raise SpecError(
            f"{type(owner).__name__} would overwrite the info key {key!r}. Give it another `info_key`."
        )
    info[key] = spec
    return info


def _read_reward(owner: Transform, spec: Spec, reward: Any) -> np.ndarray:
    try:
        return conform_reward(spec, reward)
    except Mismatch as mismatch:
        raise spec_error(f"{type(owner).__name__} was given", "reward", mismatch, "step") from None


def _is_own_reward(leaf: Spec) -> bool:
    return leaf.dtype.kind == "f" and type(leaf) is not Total


def _plain(reward: np.ndarray) -> Any:
    """Return a reward as Gymnasium has it: a float, or an array for a vector."""
    return reward.item() if reward.size == 1 else reward


class StepCounter(Transform):
    """Counts an episode's steps in `info[info_key]`, and truncates it on step `max_steps`."""

    def __init__(self, max_steps: int | None = None, *, info_key: str = "step_count") -> None:
        self._max_steps = None if max_steps is None else require_count("max_steps", max_steps)
        self._info_key = info_key
        self._count = 0

    def transform_info_spec(self, spec: Composite) -> Composite:
        # A second counter gives the same numbers, so it may share the key.
        count = Bounded(0, np.inf, (), np.int64)
        return spec if spec.get(self._info_key) == count else _declare(self, spec, self._info_key, count)

    def reset(self, observation: Any, info: Info) -> tuple[Any, Info]:
        self._count = 0
        return observation, {**info, self._info_key: 0}

    def step(self, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Info) -> Step:
        self._count += 1
        if self._max_steps is not None and self._count >= self._max_steps:
            truncated = True
        return observation, reward, terminated, truncated, {**info, self._info_key: self._count}


class ActionChunks(Transform):
    """Takes `k` actions at once, as `[k, ...]`, and steps the env with each in turn until the episode ends.

    The reward is the sum over those steps, and `info["chunk_steps"]` is their number. The observation and
    the rest of the info are those of the last step. Transforms before this one see every step.
    """

    _repeats_steps = True

    def __init__(self, k: int) -> None:
        self._k = require_count("k", k)

    def transform_action_spec(self, spec: Any) -> Spec:
        chunked = spec if isinstance(spec, Undeclared) else spec.expand(self._k)
        self._actions = Leaves(self, "action", chunked, None, lambda _: True)
        # A single choice is a scalar, but a Box of no dimensions still holds arrays.
        self._boxes = [path for path, leaf in self._actions.chosen.items() if type(leaf) is not Categorical]
        return chunked

    def transform_reward_spec(self, spec: Any) -> Spec:
        self._rewards = Leaves(self, "reward", spec, None, _is_own_reward)
        return self._rewards.changed_spec(lambda _, leaf: Unbounded(leaf.shape))

    def transform_info_spec(self, spec: Composite) -> Composite:
        return _declare(self, spec, "chunk_steps", Bounded(0, self._k, (), np.int64))

    def reset(self, observation: Any, info: Info) -> tuple[Any, Info]:
        return observation, {**info, "chunk_steps": 0}

    def _step_through(self, step: Callable[[Any], Step], action: Any) -> Step:
        chunks, total = self._actions.take(action), None
        for path, chunk in chunks.items():
            if not hasattr(chunk, "__getitem__") or isinstance(chunk, str) or len(chunk) != self._k:
                mismatch = Mismatch(f"{self._k} actions", value_text(chunk))
                raise spec_error("ActionChunks was given", self._actions.key(path), mismatch)
        for index in range(self._k):
            one = {path: chunk[index] for path, chunk in chunks.items()}
            one.update((path, np.asarray(one[path])) for path in self._boxes)
            observation, reward, terminated, truncated, info = step(assemble(self._actions.spec, one))
            total = self._add(self._rewards.spec, total, reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, {**info, "chunk_steps": index + 1}

    def _add(self, spec: Spec, total: Any, reward: Any) -> Any:
        """Return a new sum of rewards. In a tree of them, an agent's flag is set if any step has set it."""
        if isinstance(spec, Composite):
            return {
                key: self._add(part, total and total[key], reward[key]) for _, key, part in children(spec)
            }
        array = _read_reward(self, spec, reward) if spec.dtype.kind == "f" else np.array(reward)
        array = array.copy() if total is None else array + total
        return array.item() if array.shape == (1,) and spec.dtype.kind == "f" else array


class _RewardMap(Transform):
    """Changes a reward or, in a tree of them, each one. A Total stays the sum of the others."""

    def _map_spec(self, spec: Any) -> Spec:
        raise NotImplementedError

    def _map(self, spec: Any, reward: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def transform_reward_spec(self, spec: Any) -> Spec:
        self._inner, self._tree = spec, Leaves(self, "reward", spec, None, _is_own_reward)
        return self._tree.changed_spec(lambda _, leaf: self._map_spec(leaf))

    def transform_reward(self, reward: Any) -> Any:
        if not isinstance(self._inner, Composite):
            return _plain(self._map(self._inner, _read_reward(self, self._inner, reward)))
        found = self._tree.take(reward)
        for path, leaf in self._tree.chosen.items():
            found[path] = self._map(leaf, found[path].astype(np.float64))
        if isinstance(self._inner["reward"], Total):
            found["reward",] = float(sum(found[path].sum() for path in self._tree.chosen))
        return assemble(self._inner, found)


class RewardSum(Transform):
    """Puts the sum of the episode's rewards so far in `info[info_key]`: a number, or `[k]` for a vector.

    Where there are several agents, it is the sum of the env's own reward.
    """

    def __init__(self, *, info_key: str = "episode_reward") -> None:
        self._info_key = info_key

    def transform_reward_spec(self, spec: Any) -> Spec:
        self._is_tree = isinstance(spec, Composite)
        self._inner = spec["reward"] if self._is_tree else spec
        self._sum = np.zeros(self._inner.shape)
        return spec

    def transform_info_spec(self, spec: Composite) -> Composite:
        return _declare(self, spec, self._info_key, Unbounded(np.shape(_plain(self._sum)), np.float32))

    def _with_sum(self, info: Info) -> Info:
        return {**info, self._info_key: _plain(self._sum.astype(np.float32))}

    def reset(self, observation: Any, info: Info) -> tuple[Any, Info]:
        self._sum = np.zeros_like(self._sum)
        return observation, self._with_sum(info)

    def step(self, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Info) -> Step:
        self._sum += _read_reward(self, self._inner, reward["reward"] if self._is_tree else reward)
        return observation, reward, terminated, truncated, self._with_sum(info)


class RewardScaling(_RewardMap):
    """Gives `reward * scale + loc`. Each is a number, or one for each part of a vector reward."""

    def __init__(self, *, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        if not (np.isfinite(loc).all() and np.isfinite(scale).all()):
            raise ValueError(f"`loc` and `scale` must be finite, not {loc!r} and {scale!r}.")
        self._loc, self._scale = np.array(loc, np.float64), np.array(scale, np.float64)

    def _map_spec(self, spec: Any) -> Spec:
        self._tree.require_fit(loc=self._loc, scale=self._scale)
        # Where the scale is 0, an infinite bound would give NaN.
        ends = np.where(self._scale == 0, 0, np.array(bounds(spec), np.float64)) * self._scale + self._loc
        return ranged(ends.min(0), ends.max(0), np.float32)

    def _map(self, spec: Any, reward: np.ndarray) -> np.ndarray:
        if isinstance(spec, Bounded):
            # The bounds were rounded to float32, so a reward at one can lie a hair outside it.
            nearest = np.minimum(np.maximum(reward, spec._low), spec._high)
            reward = np.where(nearest == reward.astype(np.float32), nearest, reward)
        return reward * self._scale + self._loc


class RewardClipping(_RewardMap):
    """Clips the reward to `[low, high]`. Each is a number, or one for each part of a vector reward."""

    def __init__(self, low: ArrayLike = -1.0, high: ArrayLike = 1.0) -> None:
        if not np.less_equal(low, high).all():
            raise ValueError(f"`low` must not be above `high`, but they are {low!r} and {high!r}.")
        self._low, self._high = np.array(low, np.float64), np.array(high, np.float64)

    def _map_spec(self, spec: Any) -> Spec:
        self._tree.require_fit(low=self._low, high=self._high)
        low, high = (end.clip(self._low, self._high) for end in bounds(spec))
        return ranged(low, high, np.float32)

    def _map(self, spec: Any, reward: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(reward, self._low), self._high)
