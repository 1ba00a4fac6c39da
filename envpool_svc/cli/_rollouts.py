"""Cuts the steps of `run` and `tune` into the pool's rollouts. Importing this module imports torch."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection

from envpool_svc.cli._outcome import Failure, WrongCall, user_traceback, with_flags
from envpool_svc.cli._sources import Source
from envpool_svc.errors import EnvPoolError
from envpool_svc.pool import AsyncEnvPool
from envpool_svc.pool.rollouts import Policy
from envpool_svc.pool.tensors import flat_key, non_tensor, pool_inputs

_MAX_ROLLOUT_BYTES, _MAX_ROLLOUT_STEPS = 128 << 20, 256


def load_policy(text: str | None, seed: int | None, device: str = "cpu") -> Policy | None:
    """Import the policy. The global generators are seeded first, since its weights may be random."""
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed % 2**64)
    policy = None if text is None else Source.of_callable(text).load_policy()
    return policy.to(device) if isinstance(policy, torch.nn.Module) else policy


def rollouts(
    pool: AsyncEnvPool,
    policy: Policy | None,
    steps: int,
    how: dict[str, Any],
    shortest: int,
    seconds: float,
    watch: Callable[[TensorDict], None] | None = None,
) -> Iterator[TensorDict]:
    """Yield exactly `steps` transitions, as batches `[envs, steps]` from `pool.rollout(..., **how)`.

    The rollouts begin with `shortest` steps, and grow until they take about `seconds`. `watch` sees each
    input batch before the policy does.
    """

    def act(batch: TensorDict) -> Any:
        assert policy is not None
        if watch:
            watch(batch)
        try:
            with torch.no_grad():
                return policy(batch)
        except (Exception, SystemExit) as error:
            raise Failure(f"The policy failed.\n{user_traceback(error)}") from error

    rounds, rest = divmod(steps, pool.num_envs)
    longest = min(max(_MAX_ROLLOUT_BYTES // pool.schema.to_dict()["segment_bytes"], 1), _MAX_ROLLOUT_STEPS)
    length, local, carried = shortest, None if policy is None else act, None
    try:
        while rounds:
            began, length = time.perf_counter(), min(length, longest, rounds)
            batch = pool.rollout(length, policy if how.get("in_workers") else local, **how)
            rounds -= length
            if time.perf_counter() - began < seconds / 2:
                length *= 2
            carried = _carry(pool, batch)
            yield batch
        if rest:
            batch = pool.observe(range(rest))
            if carried is not None:
                batch.update(carried[:rest, -1].clone())
            batch = _with_actions(pool, batch, local(batch)) if local else pool.rand_action(batch)
            batch = pool.step_and_maybe_reset(batch)[0].unsqueeze(1)
            _carry(pool, batch)
            yield batch
    except NotImplementedError:
        raise WrongCall("The action space has no `sample` method. Give it one, or pass --policy.") from None
    except (TypeError, ValueError) as error:
        if isinstance(error, EnvPoolError):
            raise
        raise WrongCall(with_flags(str(error))) from None


def _carry(pool: AsyncEnvPool, batch: TensorDict) -> TensorDict:
    """Return the recurrent state in `batch`. A first input lacks it, and gets zeros in its place."""
    carried = (
        batch["next"].exclude(*(field.key[1:] for field in pool._engine.layout.outcomes)).filter_empty_()
    )
    for key, value in carried.items(True, True):
        if key not in batch and isinstance(value, torch.Tensor):
            batch.set(key, torch.zeros_like(value))
    return carried


def _with_actions(pool: AsyncEnvPool, batch: TensorDict, answer: Any) -> TensorDict:
    """Return a policy's answer as an input batch, since bare actions do not say which envs they are for."""
    if answer is None or (is_tensor_collection(answer) and "env_index" in answer):
        return batch if answer is None else answer
    device = torch.device(pool._engine.device)
    read = pool._engine.part(pool_inputs).read(answer, True, np.arange(len(batch)))
    leaves = dict(read.leaves)
    for field, array in zip(pool._engine.layout.actions, read.actions, strict=True):
        leaves[flat_key(field.key)] = (
            non_tensor(array, 1, device) if array.dtype.hasobject else torch.tensor(array)
        )
    return batch.update(leaves)
