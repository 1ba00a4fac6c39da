"""The usual step, written out for the usual schema: one observation, one action, and all envs.

With a cheap env, a step costs what the interpreter and torch do for it, and most of that is fetching
their code. This makes the same checks and copies as `Stepping.lockstep` through far less code, and
declines anything unusual.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.engine._actions import FEW
from envpool_svc.exchange._layout import (
    DONE,
    IS_INIT,
    RESTARTED,
    REWARD,
    STEP_COUNT,
    TERMINATED,
    TRUNCATED,
    final,
)
from envpool_svc.tensors._copies import LARGE_BYTES
from envpool_svc.tensors._tensordicts import Leaves, assemble, assemble_directly

if TYPE_CHECKING:
    from envpool_svc.pool._stepping import Stepping

_OBSERVATION, _ACTION = ("observation",), ("action",)
_INPUT = operator.itemgetter("observation", "step_count", "is_init", "env_index", "action")

Step = Callable[[Any], tuple[TensorDict, TensorDict] | None]


def compile_step(stepping: Stepping) -> Step:
    """Return `step_and_maybe_reset` for the usual input. For any other it returns None, and does nothing."""
    engine, outputs, timeline = stepping.engine, stepping.outputs, stepping.timeline
    layout, columns, device = engine.layout, engine.columns, outputs.device
    keys = [field.key if field.shared else None for field in layout.states + layout.actions + layout.rewards]
    if assemble is not assemble_directly or device.type != "cpu" or keys != [_OBSERVATION, _ACTION, REWARD]:
        return lambda batch: None

    (check,), size, all_rows = engine.checks, outputs.size(None), stepping.all_rows
    observations, finals, actions = columns[_OBSERVATION], columns[final(_OBSERVATION)], columns[_ACTION]
    rewards, counts, is_init = columns[REWARD], columns[STEP_COUNT], columns[IS_INIT]
    terminated, truncated, done = columns[TERMINATED], columns[TRUNCATED], columns[DONE]
    restarted = columns.get(RESTARTED)

    new_flags, new_counts = np.zeros_like(done).copy, np.zeros_like(counts).copy
    new_rewards = np.zeros(rewards.shape, np.float32).copy
    new_observations: Callable[[], np.ndarray] = functools.partial(outputs.recycler.like, observations)
    copy_observations: Callable[[np.ndarray], np.ndarray] = outputs.recycler.copy
    if observations.nbytes < LARGE_BYTES:
        new_observations, copy_observations = np.zeros_like(observations).copy, np.ndarray.copy
    # A list of a few choices is cheaper to get from torch, and to check, than an array.
    choices = check.choices if actions.ndim == 1 else frozenset()
    choice_dtype = torch.int64 if choices and engine.num_envs <= FEW else None

    all_list, now, record = all_rows.tolist(), timeline.now, timeline.record
    tensor, Tensor, own = torch.from_numpy, torch.Tensor, outputs.recycler.own
    # The leaves of the last input that was handed out, their addresses, and the arrays behind them. Those
    # show whatever the caller has written, and copying them is far cheaper than `clone`.
    lent: tuple[Any, ...] = (None, None, None)
    lent_at: tuple[int, ...] = ()
    behind: tuple[np.ndarray, ...] = ()
    shapes = observations.shape, counts.shape, is_init.shape

    def step(batch: Any) -> tuple[TensorDict, TensorDict] | None:
        nonlocal lent, lent_at, behind
        began = now()
        if type(batch) is not TensorDict or batch._batch_size != size or batch._device != device:
            return None
        given: Any = batch._tensordict
        if len(given) != 5 or stepping.unfinished or not engine.is_all_idle():
            return None
        checked: Any
        try:
            seen, count, first, index, action = _INPUT(given)
            if not Tensor is type(seen) is type(count) is type(first) is type(index) is type(action):
                return None
            if index.tolist() != all_list:
                return None
            if not (
                action.dtype is choice_dtype
                and action.shape == size
                and choices.issuperset(checked := action.tolist())
            ):
                checked = check(action.numpy(), engine.all_envs)
        except (KeyError, TypeError, RuntimeError):
            return None  # A key is wrong, or the action requires grad or has no NumPy dtype.
        root: Leaves = given
        stepping.unfinished = lambda: (None, root)
        engine.send(None, (checked,))

        # The workers are busy now, so all is done here that can be, down to the results' empty tensors.
        if (
            seen is lent[0]
            and count is lent[1]
            and first is lent[2]
            # A call such as `unsqueeze_` or `share_memory_` parts a tensor from its array.
            and (seen.data_ptr(), count.data_ptr(), first.data_ptr()) == lent_at
            and (seen.shape, count.shape, first.shape) == shapes
            and seen.is_contiguous()
        ):
            seen = tensor(copy_observations(behind[0]))
            count, first = tensor(behind[1].copy()), tensor(behind[2].copy())
        else:
            seen, count, first = own(seen), own(count), own(first)
        root = {
            "observation": seen,
            "env_index": tensor(all_rows.copy()),
            "step_count": count,
            "is_init": first,
            "action": tensor(actions.copy()),
        }
        after = {
            "observation": tensor(reached := new_observations()),
            "terminated": tensor(has_terminated := new_flags()),
            "truncated": tensor(was_truncated := new_flags()),
            "done": tensor(is_done := new_flags()),
            "reward": tensor(earned := new_rewards()),
        }
        following = {
            "observation": (seen := tensor(current := new_observations())),
            "env_index": tensor(all_rows.copy()),
            "step_count": (count := tensor(counted := new_counts())),
            "is_init": (first := tensor(is_first := new_flags())),
        }
        lent, behind = (seen, count, first), (current, counted, is_first)
        lent_at = seen.data_ptr(), count.data_ptr(), first.data_ptr()
        result = assemble(root, size, device), assemble(following, size, device)
        branch = assemble(after, size, device)
        sent = now()
        engine.wait(None)
        stepping.unfinished = None
        arrived = now()

        root["next"] = branch
        reached[...] = current[...] = observations
        earned[...] = rewards
        counted[...] = counts
        if (env := (ended := done.tobytes()).find(1)) >= 0:
            has_terminated[...], was_truncated[...], is_done[...] = terminated, truncated, done
            is_first[...] = is_init
            while env >= 0:
                reached[env] = finals[env]
                env = ended.find(1, env + 1)
        if restarted is not None:
            after["restarted"] = tensor(restarted.copy())
        record(began, sent, arrived, now())
        return result

    return step
