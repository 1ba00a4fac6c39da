"""The step loop of `run` and `tune`."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection

from envpool_svc.cli._advice import user_traceback
from envpool_svc.cli._outcome import Failure, WrongCall
from envpool_svc.cli._sources import Source
from envpool_svc.pool import AsyncEnvPool
from envpool_svc.pool.rollouts import Policy
from envpool_svc.pool.tensors import non_tensor, pool_inputs, pool_outputs

_ROLLOUT_BYTES, _MAX_ROLLOUT_STEPS = 128 << 20, 256
_NO_SAMPLE = "The action space has no `sample` method. Give it one, or pass --policy."


def load_policy(text: str | None, seed: int | None) -> Policy | None:
    """Import the policy. The global generators are seeded first, since its weights may be random."""
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed % 2**64)
    return None if text is None else Source.of_callable(text).load_policy()


def drive(
    pool: AsyncEnvPool,
    batch: TensorDict,
    policy: Policy | None,
    steps: int,
    min_get: int | None,
    watch: Callable[[TensorDict], None] | None = None,
) -> Iterator[TensorDict]:
    """Yield the transitions of exactly `steps` env steps, starting from the input batch of all envs.

    `watch` sees each input batch before the policy does.
    """
    choose = functools.partial(_act_at_random, pool) if policy is None else _Acting(pool, policy)

    def act(inputs: TensorDict) -> TensorDict:
        if watch:
            watch(inputs)
        return choose(inputs)

    if min_get is None:
        whole, rest = divmod(steps, pool.num_envs)
        for _ in range(whole):
            transition, batch = pool.step_and_maybe_reset(act(batch))
            yield transition
        if rest:
            yield pool.step_and_maybe_reset(act(batch[:rest]))[0]
        return
    unsent, in_flight = steps, 0
    while unsent or in_flight:
        # A batched pool takes only whole batches, which may be a few steps too many.
        if rows := len(batch) if unsent and pool._engine.layout.is_batched else min(len(batch), unsent):
            pool.send(act(batch if rows == len(batch) else batch[:rows]))
            unsent, in_flight = max(unsent - rows, 0), in_flight + rows
        transition, batch = pool.recv(min(min_get, in_flight))
        in_flight -= len(batch)
        yield transition


def drive_in_workers(
    pool: AsyncEnvPool, policy: Policy | None, steps: int, by_step: bool, longest: int = _MAX_ROLLOUT_STEPS
) -> Iterator[TensorDict]:
    """Yield the transitions of exactly `steps` env steps, as whole rollouts or one step at a time."""
    rounds, rest = divmod(steps, pool.num_envs)
    step_bytes = pool.schema.to_dict()["segment_bytes"]
    length, carried = min(max(_ROLLOUT_BYTES // step_bytes, 1), longest), None
    outcomes = [field.key[1:] for field in pool._engine.layout.outcomes]
    while rounds:
        try:
            last = pool.rollout(min(length, rounds), policy, in_workers=True)
        except TypeError as error:
            raise WrongCall(str(error)) from None
        except NotImplementedError:
            raise WrongCall(_NO_SAMPLE) from None
        carried = last["next"].exclude(*outcomes).filter_empty_()
        _add_first_state(last, carried)
        yield from last.unbind(1) if by_step else [last]
        rounds -= last.batch_size[1]
    if rest:
        batch = pool.observe()
        if carried is not None:
            batch.update(carried[:, -1].clone())
        yield from drive(pool, batch, policy, rest, None)


def _add_first_state(batch: TensorDict, carried: TensorDict) -> None:
    """Recurrent state is missing from an env's first input. Zeros give every transition the same keys."""
    for key, value in carried.items(True, True):
        if key not in batch and isinstance(value, torch.Tensor):
            batch.set(key, torch.zeros_like(value))


def _act_at_random(pool: AsyncEnvPool, batch: TensorDict) -> TensorDict:
    try:
        return pool.rand_action(batch)
    except NotImplementedError:
        raise WrongCall(_NO_SAMPLE) from None


class _Acting:
    """Calls a policy as `rollout` does, and returns an input batch whatever form its answer has."""

    def __init__(self, pool: AsyncEnvPool, policy: Policy) -> None:
        self._inputs, self._outputs = pool._engine.part(pool_inputs), pool._engine.part(pool_outputs)
        self._device = self._outputs.device
        self._policy = policy.to(self._device) if isinstance(policy, torch.nn.Module) else policy

    def __call__(self, batch: TensorDict) -> TensorDict:
        batch = self._ask(batch)
        if isinstance(carried := batch.get("next", None), TensorDict):
            _add_first_state(batch, carried)
        return batch

    def _ask(self, batch: TensorDict) -> TensorDict:
        try:
            with torch.no_grad():
                answer = self._policy(batch)
        except (Exception, SystemExit) as error:
            raise Failure(f"The policy failed.\n{user_traceback(error)}") from error
        if answer is None or answer is batch:
            return batch
        if is_tensor_collection(answer) and answer.get("env_index", None) is not None:
            return answer
        # Bare actions do not say which envs they are for, so they join the batch that does.
        request = self._inputs.read(answer, carry=True, default=self._inputs.rows_of(batch["env_index"]))
        for key in request.keys.given:
            batch.set(key, request.leaves[key])
        for key, array in zip(self._outputs.action_keys, request.actions, strict=True):
            batch.set(
                key, non_tensor(array, 1, self._device) if array.dtype.hasobject else torch.tensor(array)
            )
        return batch
