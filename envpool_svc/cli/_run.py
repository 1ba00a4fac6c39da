"""`envpool-run ENV`, and the rollouts that it shares with `tune`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import random
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from envpool_svc.cli import _minari, _recording
from envpool_svc.cli._opening import open_pool, refusing_arguments
from envpool_svc.cli._outcome import Outcome, WrongCall, progress, refusing, user_code, with_flags
from envpool_svc.cli._sources import Source
from envpool_svc.common import counted
from envpool_svc.pool import AsyncEnvPool

if TYPE_CHECKING:
    from tensordict import TensorDict

    from envpool_svc.pool.rollouts import Policy

_ROLLOUT_SECONDS = 0.5
_MAX_ROLLOUT_BYTES, _MAX_ROLLOUT_STEPS = 128 << 20, 256
# All envs wait for the last one at the end of a rollout, which undoes what `min_get` and `groups` gain.
_MIN_OVERLAPPING_STEPS = 32
# For each option, why it cannot go with some others, and which those are.
_CONFLICTS = {
    "in_workers": ("keeps the steps in the workers", ("min_get", "groups", "video", "minari")),
    "batched": ("has no single envs", ("video", "minari")),
    "min_get": ("has no fixed groups of envs", ("groups",)),
}


def run(options: argparse.Namespace, outcome: Outcome) -> None:
    """Step the pool, keep what was asked for, and report its stats, however the run ends."""
    _require_possible(options)
    settings: dict[str, Any] = {"rendering": options.video_envs if options.video else 0}
    if options.in_workers and options.policy:
        # Parsing the policy's name puts its folder on the path that the workers are about to get.
        Source.of_callable(options.policy)
        settings["worker_imports"] = ["torch"]
    if options.minari:
        settings |= {"wrapper": _minari.SeededEpisodes, "info_keys": [*options.info_keys, _minari.SEED_KEY]}
    with progress("Starting") as update, contextlib.ExitStack() as stack:
        began = time.perf_counter()
        pool = stack.enter_context(open_pool(options, outcome, extra_keys="carry", **settings))
        startup = time.perf_counter() - began

        # torch takes seconds to import, so a misspelt ENV is reported before this.
        update("Loading torch", 0)
        if options.batched:
            options.steps += -options.steps % pool.num_envs
        policy = load_policy(options.policy, options.seed, options.device)
        pool.reset(seed=options.seed)
        stack.callback(_sum_up, options, pool, startup, outcome)
        made = _recording.provenance(options, pool) if options.out or options.minari else {}
        if withheld := ", ".join(made.get("withheld_env_kwargs", ())):
            outcome.kept.append(f"Not stored, since they might be secrets or local paths: {withheld}")
        sinks, watch = [], None
        if options.out:
            sinks.append(stack.enter_context(_recording.saving(options.out, made, outcome.kept)))
        if options.minari:
            dataset = _minari.Dataset(pool, options)
            stack.enter_context(dataset.writing(made, outcome))
            sinks.append(dataset.add)
            watch = dataset.see_inputs
        # These two replace a file, so they come after all that can be refused.
        if options.video:
            sinks.append(stack.enter_context(_recording.filming(pool, options, outcome.kept)))
        if options.trace:
            stack.enter_context(_recording.tracing(pool, options.trace, outcome.kept))

        if policy is not None and not options.in_workers:
            policy = guarded(policy, watch)
        began, done = time.perf_counter(), 0
        for batch in _transitions(pool, policy, options, by_step=bool(sinks)):
            for sink in sinks:
                sink(batch)
            done += batch.numel()
            noted = f"  {counted(len(outcome.warnings), 'warning')}" if outcome.warnings else ""
            rate = done / (time.perf_counter() - began)
            update(f"Stepping  {done:,} steps  {rate:,.0f}/s{noted}", done / options.steps)


def _require_possible(options: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after the start-up, or after the whole run."""
    num_envs = options.num_envs or options.num_workers or 1
    for name in ("min_get", "groups", "video_envs"):
        if (count := getattr(options, name) or 1) > num_envs:
            raise WrongCall(
                f"{_flag(name)} {count} needs at least that many envs. Raise --num-envs from {num_envs}."
            )
    for name, (reason, others) in _CONFLICTS.items():
        for other in others:
            if getattr(options, name) and getattr(options, other):
                raise WrongCall(f"{_flag(name)} {reason}. Leave out {_flag(name)} or {_flag(other)}.")
    if options.batched and not options.num_envs:
        raise WrongCall("--batched needs --num-envs, the number of envs in all batches.")
    if options.cluster_resources is not None and not options.cluster:
        raise WrongCall("--cluster-resources needs --cluster ray.")
    if options.minari is not None:
        _minari.require_new(options.minari)
    if options.video:
        _recording.require_writable(options.video)
    paths = {f"--{name}": getattr(options, name) for name in ("out", "video", "trace")}
    for first, second in itertools.combinations([flag for flag, path in paths.items() if path], 2):
        if os.path.realpath(paths[first]) == os.path.realpath(paths[second]):
            raise WrongCall(f"{first} and {second} name the same file. Give each its own.")
    for flag, path in (("--video", options.video), ("--trace", options.trace)):
        if path is None:
            continue
        with refusing(flag):
            if path.is_dir():
                raise WrongCall(f"{flag} takes a file, but {str(path)!r} is a directory.")
            path.parent.mkdir(parents=True, exist_ok=True)
            is_new = not path.exists()
            path.open("ab").close()
            if is_new:
                path.unlink()


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _sum_up(options: argparse.Namespace, pool: AsyncEnvPool, startup: float, outcome: Outcome) -> None:
    stats = pool.stats()
    layout = {"num_envs": pool.num_envs, "num_workers": pool.num_workers, "startup_seconds": startup}
    outcome.data = stats.to_dict() | layout | outcome.data
    place = f"on {counted(pool.num_workers, 'worker')}" if pool.num_workers else "in this process"
    title = f"{options.env}: {counted(pool.num_envs, 'env')} {place}, started in {startup:.2f} s"
    if not options.policy:
        title += "\nThe actions are random. To use a policy of your own, pass --policy FILE.py:NAME."
    parts = [title, with_flags(str(stats))] if stats.steps else []
    outcome.text = "\n\n".join(filter(None, [*parts, "\n".join(outcome.kept)]))


def load_policy(text: str | None, seed: int | None, device: str = "cpu") -> Policy | None:
    """Import the policy. The global generators are seeded first, since its weights may be random."""
    import torch

    if seed is not None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed % 2**64)
    policy = None if text is None else Source.of_callable(text).load_policy()
    return policy.to(device) if isinstance(policy, torch.nn.Module) else policy


def guarded(policy: Policy, watch: _recording.Sink | None = None) -> Policy:
    """Return `policy` for this process, with no gradients. `watch` sees each input batch before it does."""
    import torch

    def act(batch: TensorDict) -> Any:
        if watch:
            watch(batch)
        with user_code("The policy failed."), torch.no_grad():
            return policy(batch)

    return act


def rollouts(
    pool: AsyncEnvPool, policy: Policy | None, rounds: int, how: dict[str, Any], length: int, seconds: float
) -> Iterator[TensorDict]:
    """Yield `rounds` steps of every env, as the batches of `pool.rollout(..., **how)`.

    The rollouts begin with `length` steps, and grow until they take about `seconds`.
    """
    longest = min(max(_MAX_ROLLOUT_BYTES // pool.schema.to_dict()["segment_bytes"], 1), _MAX_ROLLOUT_STEPS)
    while rounds:
        began, length = time.perf_counter(), min(length, longest, rounds)
        with refusing_arguments():
            batch = pool.rollout(length, policy, **how)
        rounds -= length
        if time.perf_counter() - began < seconds / 2:
            length *= 2
        yield batch


def _transitions(
    pool: AsyncEnvPool, policy: Policy | None, options: argparse.Namespace, by_step: bool
) -> Iterator[TensorDict]:
    """Yield exactly `--steps` transitions. With `by_step`, each batch is one step of some envs."""
    how = {name: value for name in ("min_get", "groups", "in_workers") if (value := getattr(options, name))}
    # In lockstep, each step is kept as soon as it is taken, so that a failure loses no data.
    rounds = 0 if by_step and not how else options.steps // pool.num_envs
    length, seconds = (1, 0.0) if options.video else (_MIN_OVERLAPPING_STEPS if how else 1, _ROLLOUT_SECONDS)
    outcomes, carried = [field.key[1:] for field in pool._engine.layout.outcomes], None
    for batch in rollouts(pool, policy, rounds, how, length, seconds):
        if policy is not None:
            _add_first_state(batch, carried := batch["next"].exclude(*outcomes).filter_empty_())
        yield from batch.unbind(1) if by_step else [batch]
    batch = pool.observe() if carried is None else pool.observe().update(carried[:, -1].clone())
    if policy is not None and options.in_workers:
        policy = guarded(policy)
    for left in range(options.steps - rounds * pool.num_envs, 0, -pool.num_envs):
        batch = batch[:left] if left < pool.num_envs else batch
        with refusing_arguments():
            batch = pool.rand_action(batch) if policy is None else _with_actions(pool, batch, policy(batch))
        transition, following = pool.step_and_maybe_reset(batch)
        if "next" in batch:
            _add_first_state(transition, batch["next"])
        yield transition
        batch = following


def _add_first_state(batch: TensorDict, carried: TensorDict) -> None:
    """A first input lacks the recurrent state `carried`. Zeros give every transition the same keys."""
    from tensordict import is_non_tensor

    for key, value in carried.items(True, True):
        if key not in batch and not is_non_tensor(value):
            batch.set(key, value.new_zeros(value.shape))


def _with_actions(pool: AsyncEnvPool, batch: TensorDict, answer: Any) -> TensorDict:
    """Return a policy's answer as an input batch, since bare actions do not say which envs they are for."""
    import torch
    from tensordict import is_tensor_collection

    from envpool_svc.pool.tensors import flat_key, non_tensor, pool_inputs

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
