"""The usual step, specialised once for the schema: a whole input batch comes back with its action set.

With a cheap env, a step costs what the interpreter does for it. This does the same checks and copies as
the general path in `_stepping`, with far fewer instructions, and declines anything unusual.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict

from envpool_svc.exchange._layout import DONE, REWARD, final
from envpool_svc.exchange._wire import AUTORESET
from envpool_svc.pool._copies import LARGE_BYTES
from envpool_svc.pool._tensordicts import assemble, assemble_directly

if TYPE_CHECKING:
    from envpool_svc.pool._stepping import Stepping

Step = Callable[[Any], tuple[TensorDict, TensorDict] | None]


def compile_step(stepping: Stepping) -> Step | None:
    """Return `step_and_maybe_reset` for the usual input, if every leaf is a small tensor at the root.

    For any other input it returns None, having changed nothing.
    """
    engine, outputs, timeline = stepping.engine, stepping.outputs, stepping.timeline
    layout, columns, device = engine.layout, engine.columns, outputs.device
    fields = layout.states + layout.actions
    if not (
        assemble is assemble_directly
        and device.type == "cpu"
        and len(layout.actions) == len(layout.rewards) == 1
        and all(len(f.key) == 1 and f.shared and columns[f.key].nbytes < LARGE_BYTES for f in fields)
    ):
        return None

    (check,), (action_key,) = engine.checks, outputs.action_keys
    usual_keys = {*outputs.input_keys, action_key}
    all_envs, all_list, size = engine.all_envs, list(engine.all_envs), outputs.size(None)
    done, rewards = columns[DONE], columns[REWARD]
    after_pairs = [(field.key[-1], columns[field.key]) for field in layout.states + layout.flags]
    input_pairs = [(field.key[-1], columns[field.key]) for field in layout.states + layout.counters]
    input_pairs.append(("env_index", all_rows := stepping.all_rows))
    finals = [
        (f.key[0], columns[f.key], columns[final(f.key)], (1,) * len(f.spec.shape)) for f in layout.states
    ]
    now, record, float32 = timeline.now, timeline.record, np.dtype(np.float32)
    as_array, from_numpy = torch.Tensor.numpy, torch.from_numpy

    def step(batch: Any) -> tuple[TensorDict, TensorDict] | None:
        began = now()
        if type(batch) is not TensorDict or batch._batch_size != size or batch._device != device:
            return None
        given: Any = batch._tensordict
        if given.keys() != usual_keys or stepping.unfinished or not engine.is_all_idle():
            return None
        root: dict[Any, Any] = {}
        try:
            for key, value in given.items():
                root[key] = as_array(value)
        except (TypeError, RuntimeError):
            return None  # It is no tensor, requires grad, or has a dtype that NumPy lacks.
        if root["env_index"].tolist() != all_list:
            return None
        root["env_index"] = all_rows
        root[action_key] = actions = check(root[action_key], all_envs)

        stepping.unfinished = lambda: (None, root)
        engine.send(None, (actions,), AUTORESET)
        # The workers are already busy while these copies are made.
        for key, array in root.items():
            root[key] = from_numpy(array.copy())
        sent = now()
        engine.wait(None)
        stepping.unfinished = None
        arrived = now()

        after, following = {}, {}
        for key, column in after_pairs:
            after[key] = from_numpy(column.copy())
        after["reward"] = from_numpy(rewards.astype(float32))
        for key, column in input_pairs:
            following[key] = from_numpy(column.copy())
        if 1 in done.tobytes():
            for key, current, last, ones in finals:
                after[key] = from_numpy(np.where(done.reshape(-1, *ones), last, current))
        root["next"] = assemble(after, size, device)
        result = assemble(root, size, device), assemble(following, size, device)
        record(began, sent, arrived, now())
        return result

    return step
