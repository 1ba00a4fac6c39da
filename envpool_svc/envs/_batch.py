"""The base of the adapters for envs that step a whole batch in one call, and the one for Gymnasium's."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from envpool_svc.envs._describe import describe
from envpool_svc.specs import Composite, Spec
from envpool_svc.specs.internal import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    Description,
    Mismatch,
    children,
    is_tuple,
    split,
    value_text,
)


class Batch(abc.ABC):
    """A batched env of any library, in the convention of Gymnasium's VectorEnv.

    Remote calls reach `inner`, through its wrappers. An info is a dict of arrays, or one dict per env.

    Attributes:
        description: the specs of one row, and the autoreset mode.
    """

    description: Description
    _is_batch = True  # By this the workers' `layers` knows a batch, without importing Gymnasium.

    def __init__(self, inner: Any, num_envs: int) -> None:
        self.inner, self.num_envs = inner, num_envs

    @abc.abstractmethod
    def reset(self, seed: int | None = None, options: Any = None, mask: np.ndarray | None = None) -> Any:
        """Reset all rows or, with autoreset disabled, those of `mask`. Return all observations and infos."""

    @abc.abstractmethod
    def step(self, actions: Any) -> Any:
        """Return observations, rewards, terminations, truncations and infos."""

    def episode_ends(self, info: Any, ended: np.ndarray) -> tuple[Any, Any, Any]:
        """Return the last observations of the rows `ended`, the last step's infos, and the reset's infos.

        This is for same-step autoreset, where `step` has returned the next episodes' first observations.
        """
        raise NotImplementedError

    def layers(self) -> Iterator[Any]:
        """Yield the outermost wrapper, and each env inside it."""
        yield self.inner

    def single_envs(self) -> list[Any]:
        """Return the env of each row if the batch steps those in turn, as SyncVectorEnv does, or none."""
        held = map(getattr(self.unwrapped, "__dict__", {}).get, ("envs", "_envs"))
        return next((envs for envs in held if isinstance(envs, list) and len(envs) == self.num_envs), [])

    def state_holders(self) -> list[Any]:
        """Return the objects whose attributes decide the next steps, with those of whatever they wrap."""
        return [*self.layers(), *self.single_envs()]

    @property
    def unwrapped(self) -> Any:
        return list(self.layers())[-1]

    def has_wrapper_attr(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in self.layers())

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(next((each for each in self.layers() if hasattr(each, name)), self.unwrapped), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        # Some libraries' wrappers forward reads but not writes, so the owner is the layer that stores it.
        owners = [each for each in self.layers() if name in vars(each) or hasattr(type(each), name)]
        if owners or force:
            setattr(owners[0] if owners else self.inner, name, value)
        return bool(owners) or force

    def close(self) -> None:
        self.inner.close()

    def _describe(self, autoreset: str, **declared: Any) -> None:
        """Set `description` from the spaces and specs of one row, by the rules for a single env."""
        row = type(type(self.unwrapped).__name__, (gymnasium.Env,), {})()
        for name in ("reward_spec", "info_spec", "render_mode", "metadata"):
            setattr(row, name, next((getattr(e, name) for e in self.layers() if hasattr(e, name)), None))
        vars(row).update(declared)
        self.description = dataclasses.replace(describe(row), autoreset=autoreset)


class VectorBatch(Batch):
    """A Gymnasium VectorEnv."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner, inner.num_envs)
        self._require_lockstep(getattr(self.unwrapped, "batch_size", None))
        self._describe(
            self._autoreset_mode(),
            observation_space=getattr(inner, "single_observation_space", None),
            action_space=getattr(inner, "single_action_space", None),
            reward_space=getattr(inner, "single_reward_space", None),
        )

    def layers(self) -> Iterator[Any]:
        yield (layer := self.inner)
        while isinstance(layer, gymnasium.vector.VectorWrapper):
            yield (layer := layer.env)

    def reset(self, seed: int | None = None, options: Any = None, mask: np.ndarray | None = None) -> Any:
        if mask is not None:
            options = {**(options or {}), "reset_mask": mask.copy()}
        return self.inner.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.inner.step(actions)

    def episode_ends(self, info: Any, ended: np.ndarray) -> tuple[Any, Any, Any]:
        if not isinstance(info, dict):
            lasts, final = ([each.get(key) for each in info] for key in ("final_obs", "final_info"))
            return (
                stack_last(self.description, lasts, ended, "final_obs"),
                [each or {} for each in final],
                info,
            )
        last = info.get("final_obs")
        # Gymnasium's own classes give an array of objects, and ALE gives one more batch.
        if last is None or isinstance(last, list) or getattr(last, "dtype", None) == np.dtype(object):
            last = stack_last(self.description, last, ended, "final_obs")
        else:
            last = take_rows(last, ended, self.num_envs, ("info", "final_obs"))
        return last, info.get("final_info", {}), info

    def _autoreset_mode(self) -> str:
        # The attribute comes first, because ALE's instances all write to one `metadata`.
        declared = [getattr(layer, "autoreset_mode", None) for layer in self.layers()]
        declared.append(self.inner.metadata.get("autoreset_mode"))
        mode = next((getattr(each, "value", each) for each in declared if each is not None), None)
        if mode not in (NEXT_STEP, SAME_STEP, DISABLED):
            raise TypeError(
                f"{type(self.unwrapped).__name__} declares {f'the mode {mode!r}' if mode else 'no mode'} of "
                "autoreset, so its episodes cannot be told apart. Set `autoreset_mode`, or "
                "`metadata['autoreset_mode']`, to the gymnasium.vector.AutoresetMode that it follows."
            )
        return str(mode)

    def _require_lockstep(self, batch_size: object) -> None:
        if isinstance(batch_size, int) and 0 < batch_size < self.num_envs:
            raise ValueError(
                f"The batch has {self.num_envs} envs, but returns only the first {batch_size} to finish. "
                "Leave `batch_size` out, and use the pool's send() and recv() to overlap workers."
            )


def take_rows(value: Any, rows: np.ndarray, num_envs: int, path: tuple[str, ...]) -> Any:
    """Return a copy of some rows of a batched value, nested or not.

    Raises:
        Mismatch: the value, whose key is `path`, does not have one row per env.
    """
    if isinstance(value, dict):
        return {key: take_rows(part, rows, num_envs, (*path, str(key))) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(take_rows(part, rows, num_envs, (*path, str(at))) for at, part in enumerate(value))
    array = np.asarray(value)
    if array.shape[:1] != (num_envs,):
        raise Mismatch(f"{num_envs} rows, one per env", value_text(value), path)
    return array[rows]


def stack_last(description: Description, last: Any, ended: np.ndarray, key: str) -> Any:
    """Return as one batch the last observations of the rows `ended`, which the info key `key` has by row."""
    values = [None if last is None else last[row] for row in ended.tolist()]
    if any(value is None for value in values):
        raise Mismatch(
            "the episode's last observation",
            "no such key",
            ("info", key),
            f"A batch that resets in the same step must keep that observation in its info, as {key!r}. "
            "Add it, or use a VectorEnv with next-step or disabled autoreset.",
        )
    return stack(description.observation, values)


def stack(spec: Spec, values: list[Any]) -> Any:
    """Turn one value per env into the spec's containers, with a list at each leaf."""
    if not isinstance(spec, Composite):
        return values
    columns = zip(children(spec), zip(*(split(spec, value) for value in values), strict=True), strict=True)
    parts = {native: stack(child, list(column)) for (_, native, child), column in columns}
    return tuple(parts.values()) if is_tuple(spec) else parts
