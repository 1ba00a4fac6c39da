"""The one special case: TensorDictCodec, written out for one observation array and one action array.

With a cheap env, a step costs what the interpreter and torch do for it, and most of that is fetching
their code. This makes the same checks and copies through far less code, for an input batch of all envs
that has gained only an action. Any other input goes to the base class.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, from_numpy

from envpool_svc.engine import Engine
from envpool_svc.engine.inputs import FEW
from envpool_svc.pool.tensors._codec import TensorDictCodec
from envpool_svc.pool.tensors._copies import LARGE_BYTES
from envpool_svc.pool.tensors._inputs import Input, Sorting
from envpool_svc.pool.tensors._outputs import pool_outputs
from envpool_svc.pool.tensors._tensordicts import Leaves, assemble, assemble_directly
from envpool_svc.protocol import (
    AUTORESET,
    DONE,
    IS_INIT,
    RESTARTED,
    REWARD,
    SKIPPED,
    STEP_COUNT,
    TERMINATED,
    TRUNCATED,
    Rows,
    final,
    frames,
)

IS_ENABLED = True  # Tests turn this off, to run the general codec on the same inputs.

_OBSERVATION, _ACTION = ("observation",), ("action",)
_GET_LEAVES = operator.itemgetter("observation", "step_count", "is_init", "env_index", "action")


def autoreset_codec(engine: Engine, carry: bool) -> TensorDictCodec:
    """Return the fastest codec for `step_and_maybe_reset` and `send` that suits the pool."""
    layout = engine.layout
    keys = [field.key if field.shared else None for field in layout.states + layout.actions + layout.rewards]
    fits = keys == [_OBSERVATION, _ACTION, REWARD] and engine.part(pool_outputs).has_blanks
    is_fast = IS_ENABLED and fits and not frames.fields(layout) and assemble is assemble_directly
    return (FastCodec if is_fast else TensorDictCodec)(engine, AUTORESET, carry)


class FastCodec(TensorDictCodec):
    """Builds the result's tensors while the workers step, and then only fills them."""

    def __init__(self, engine: Engine, mode: int, carry: bool) -> None:
        super().__init__(engine, mode, carry)
        table, recycler = engine.table, self._outputs.recycler
        self._size, self._device, self._envs = self._outputs.size(None), self._outputs.device, engine.all_envs
        self._index = np.arange(engine.num_envs)
        self._index_list = self._index.tolist() if engine.num_envs <= FEW else None
        self._observations, self._finals = table[_OBSERVATION], table[final(_OBSERVATION)]
        self._actions, self._rewards, self._counts = table[_ACTION], table[REWARD], table[STEP_COUNT]
        self._done, self._restarted, self._skipped = table[DONE], table.get(RESTARTED), table.get(SKIPPED)
        self._flags = table[TERMINATED], table[TRUNCATED], self._done, table[IS_INIT]

        self._new_flags, self._new_counts = np.zeros_like(self._done).copy, np.zeros_like(self._counts).copy
        self._new_rewards = np.zeros(self._rewards.shape, np.float32).copy
        self._new_observations: Callable[[], np.ndarray] = functools.partial(
            recycler.like, self._observations
        )
        self._copy_observations: Callable[[np.ndarray], np.ndarray] = recycler.copy
        if self._observations.nbytes < LARGE_BYTES:
            self._new_observations, self._copy_observations = (
                np.zeros_like(self._observations).copy,
                np.ndarray.copy,
            )
        # A list of a few choices is cheaper to get from torch, and to check, than an array.
        (self._check,) = engine.checks
        self._choices = self._check.choices if self._actions.ndim == 1 and self._index_list else frozenset()
        self._choice_dtype = torch.int64 if self._choices else None

        self._request = Input(None, [], {}, Sorting([], [], []), True)
        self._shapes = self._observations.shape, self._counts.shape, self._done.shape
        # The leaves of the last input that was handed out, their addresses, and the arrays behind them.
        # Those arrays show whatever the caller has written, and copying them is far cheaper than `clone`.
        self._last: tuple[Any, ...] = (None,) * 7
        self._prepared: Any = None

    def encode(self, given: Any) -> Input:
        if type(given) is TensorDict and given._batch_size == self._size and given._device == self._device:
            leaves: Any = given._tensordict
            checked: Any
            try:
                seen, count, first, index, action = _GET_LEAVES(leaves)
                if (
                    len(leaves) == 5
                    and Tensor is type(seen) is type(count) is type(first) is type(index) is type(action)
                    and (index.tolist() == self._index_list if self._index_list else self._is_all(index))
                ):
                    if not (
                        action.dtype is self._choice_dtype
                        and action.shape == self._size
                        and self._choices.issuperset(checked := action.tolist())
                    ):
                        checked = self._check(action.numpy(), self._envs)
                    request = self._request
                    request.leaves, request.actions = leaves, (checked,)
                    return request
            except (KeyError, TypeError, RuntimeError):
                pass  # A key is wrong, or the action requires grad or has no NumPy dtype.
        return self._inputs.read(given, self._carry)

    def hold(self, request: Input, waits: bool) -> None:
        if request is not self._request:
            self._roots.hold(request, waits)

    def prepare(self, request: Input) -> None:
        if request is not self._request:
            super().prepare(request)
            return
        leaves, request.leaves, size, device = request.leaves, {}, self._size, self._device
        seen, count, first, lent = leaves["observation"], leaves["step_count"], leaves["is_init"], self._last
        if (
            seen is lent[0]
            and count is lent[1]
            and first is lent[2]
            # A call such as `unsqueeze_` or `share_memory_` parts a tensor from its array.
            and (seen.data_ptr(), count.data_ptr(), first.data_ptr()) == lent[3]
            and (seen.shape, count.shape, first.shape) == self._shapes
            and seen.is_contiguous()
        ):
            seen = from_numpy(self._copy_observations(lent[4]))
            count, first = from_numpy(lent[5].copy()), from_numpy(lent[6].copy())
        else:
            seen, count, first = map(self._outputs.recycler.own, (seen, count, first))
        root: Leaves = {
            "observation": seen,
            "env_index": from_numpy(self._index.copy()),
            "step_count": count,
            "is_init": first,
            "action": from_numpy(self._actions.copy()),
        }
        new_flags = self._new_flags
        after = {
            "observation": from_numpy(reached := self._new_observations()),
            "terminated": from_numpy(terminated := new_flags()),
            "truncated": from_numpy(truncated := new_flags()),
            "done": from_numpy(done := new_flags()),
            "reward": from_numpy(rewards := self._new_rewards()),
        }
        following = {
            "observation": (seen := from_numpy(current := self._new_observations())),
            "env_index": from_numpy(self._index.copy()),
            "step_count": (count := from_numpy(counts := self._new_counts())),
            "is_init": (first := from_numpy(is_init := new_flags())),
        }
        addresses = seen.data_ptr(), count.data_ptr(), first.data_ptr()
        self._last = seen, count, first, addresses, current, counts, is_init
        result = assemble(root, size, device), assemble(following, size, device)
        blanks = reached, current, rewards, counts, (terminated, truncated, done, is_init)
        self._prepared = root, after, assemble(after, size, device), result, blanks
        self._roots.keep(root)

    def decode(self, rows: Rows) -> tuple[TensorDict, TensorDict | None]:
        prepared, self._prepared = self._prepared, None
        if rows is not None or prepared is None or not self._roots.release(prepared[0]):
            return super().decode(rows)
        root, after, root["next"], result, (reached, current, rewards, counts, flags) = prepared
        reached[...] = current[...] = self._observations
        rewards[...] = self._rewards
        counts[...] = self._counts
        if (env := (ended := self._done.tobytes()).find(1)) >= 0:
            flags[0][...], flags[1][...], flags[2][...], flags[3][...] = self._flags
            if len(ended) > FEW:
                rows, env = self._done[:, 0].nonzero()[0], -1
                reached[rows] = self._finals.take(rows, 0)
            while env >= 0:
                reached[env] = self._finals[env]
                env = ended.find(1, env + 1)
        if self._restarted is not None:
            after["restarted"] = from_numpy(self._restarted.copy())
        if self._skipped is not None:
            # Only here can an episode start without one having ended in the same step.
            after["skipped"], flags[3][...] = from_numpy(self._skipped.copy()), self._flags[3]
        return result

    def _is_all(self, index: Tensor) -> bool:
        is_alike = index.dtype is torch.int64 and index.shape == self._size
        return is_alike and index.numpy().tobytes() == self._index.tobytes()
