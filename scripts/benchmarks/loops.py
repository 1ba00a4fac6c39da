"""One timed loop for each library's calling convention, which a peer and our face for it both run.

Each counts the calls of an env's `step`, and no resets. Importing this module does not import torch.
"""

import itertools

import numpy as np

from benchmarks.harness import LEAD_IN, UNEVEN_LEAD_IN, timed
from benchmarks.workloads import action_batches


def same_step(envs, actions):
    """For `step(actions) -> (observations, rewards, ...)` that also resets the envs that finish."""
    batches = itertools.cycle(actions)
    return timed(lambda: len(envs.step(next(batches))[1]), LEAD_IN)


def next_step(envs, actions):
    """For Gymnasium's `step` where an env that finished is reset by the next call, and takes no step."""
    batches, num_envs, resetting = itertools.cycle(actions), actions.shape[1], 0

    def step():
        nonlocal resetting
        _, _, terminated, truncated, _ = envs.step(next(batches))
        # NumPy takes longer to count these, which would cost the fastest contenders a tenth of their speed.
        done = int.from_bytes(terminated.tobytes(), "big") | int.from_bytes(truncated.tobytes(), "big")
        stepped, resetting = num_envs - resetting, done.bit_count()
        return stepped

    return timed(step, LEAD_IN)


def collecting(step, observations, actor, resets_next_step=True):
    """For the loop that a trainer writes around a NumPy pool, from its first `observations`.

    `step(actions)` returns observations, rewards and ends, which `actor` stores before it chooses actions.
    """
    count = len(observations)
    results = observations, np.zeros(count, np.float32), np.zeros(count, bool)

    def advance():
        nonlocal results
        resetting = int(np.count_nonzero(results[2])) if resets_next_step else 0
        results = step(actor(*results))
        return count - resetting

    # A worker of PufferLib's that has been idle sleeps for 10 ms at a time, until it gets its next batch.
    return timed(advance, 4 * LEAD_IN)


def gymnasium_style(envs, observations, make_env, policy):
    """For a pool with Gymnasium's `step`: the fixed actions without a `policy`, or a rollout with one."""
    if policy is None:
        return next_step(envs, action_batches(make_env, len(observations)))

    def step(actions):
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        return observations, rewards, terminated | truncated

    return collecting(step, observations, policy.on_arrays(make_env, observations))


def tensordicts(env, td, actions):
    """For `step_and_maybe_reset`, from the input batch `td`."""
    import torch

    batches, num_envs = itertools.cycle(torch.from_numpy(actions).unbind()), td.numel()

    def step():
        nonlocal td
        td["action"] = next(batches)
        _, td = env.step_and_maybe_reset(td)
        return num_envs

    return timed(step, LEAD_IN)


def first_ready(send, recv, td, actions, min_get):
    """For `send(td)` and `recv(min_get) -> (transition, td)`, from the input batch `td`."""
    import torch

    batch = torch.from_numpy(actions[0])
    send(td.set("action", batch))

    def step():
        _, td = recv(min_get)
        td["action"] = batch[: len(td)]
        send(td)
        return len(td)

    return timed(step, UNEVEN_LEAD_IN)


def torchrl(env, actions, min_get=None):
    """For a TorchRL env: in lockstep, or with `min_get` through the methods of its AsyncEnvPool."""
    if min_get is None:
        return tensordicts(env, env.reset(), actions)
    send, recv = env.async_step_and_maybe_reset_send, env.async_step_and_maybe_reset_recv
    return first_ready(send, recv, env.reset(), actions, min_get)
