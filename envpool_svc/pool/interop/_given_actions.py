"""The codec of PoolVectorEnv, with which each env gets the very action that AsyncVectorEnv would send it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import iterate

from envpool_svc.engine import Engine, Work
from envpool_svc.engine.inputs import bad_input, packed
from envpool_svc.pool.interop.gymnasium import GymnasiumCodec
from envpool_svc.protocol import messages
from envpool_svc.specs import Categorical, Composite, NonTensor, Spec
from envpool_svc.specs.internal import children, is_tuple

# Gymnasium splits a batch of these spaces by iterating over it.
_ARRAY_SPACES = (spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)


class GivenActionsCodec(GymnasiumCodec):
    """Arrays with the space's shape and dtype go through the table. Anything else is pickled."""

    def __init__(self, engine: Engine, mode: int, batched_space: Space[Any]) -> None:
        super().__init__(engine, mode)
        self._space, self._spec = batched_space, engine.layout.description.action

    def encode(self, given: Any) -> Work:
        engine = self._engine
        if not engine.sends:
            engine.waive_first_reset()
        columns: list[np.ndarray] = []
        if _collect(self._spec, given, self._num_envs, columns):
            return Work(None, columns)
        actions = self._split(given)
        pickled = {
            worker: messages.Actions(packed("An action", actions[share.start : share.stop]))
            for worker, share in enumerate(engine.shares)
        }
        return Work(None, requests=pickled)

    def _split(self, given: Any) -> Sequence[Any] | np.ndarray:
        # One array pickles much faster than its rows do.
        is_array = type(given) is np.ndarray and given.ndim and type(self._space) in _ARRAY_SPACES
        actions = given if is_array else list(iterate(self._space, given))
        if len(actions) != self._num_envs:
            raise bad_input("action", f"one for each of {self._num_envs} envs", str(len(actions)))
        return actions


def _collect(spec: Spec, given: Any, num_envs: int, columns: list[np.ndarray]) -> bool:
    """Append the leaves of `given` to `columns`, and say whether the table would pass them on unchanged."""
    if type(given) is np.ndarray and not isinstance(spec, Composite | NonTensor):
        columns.append(given)
        # A worker reads a Box of shape () as an array, where Gymnasium gives a scalar.
        is_read_alike = bool(spec.shape) or isinstance(spec, Categorical)
        return is_read_alike and given.dtype == spec.dtype and given.shape == (num_envs, *spec.shape)
    if not isinstance(spec, Composite) or type(given) is not (tuple if is_tuple(spec) else dict):
        return False
    parts: Any = dict(enumerate(given)) if is_tuple(spec) else given
    return len(parts) == len(spec) and all(
        key in parts and _collect(child, parts[key], num_envs, columns) for _, key, child in children(spec)
    )
