"""`envpool-run ENV`, and the rollouts that it shares with `tune`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from envpool_svc.cli import _minari, _recording
from envpool_svc.cli._opening import counted, describe, open_pool, refusing_arguments
from envpool_svc.cli._outcome import (
    Failure,
    Outcome,
    WrongCall,
    progress,
    refusing,
    user_traceback,
    with_flags,
)
from envpool_svc.cli._sources import Source
from envpool_svc.pool import AsyncEnvPool

if TYPE_CHECKING:
    from tensordict import TensorDict

    from envpool_svc.pool.rollouts import Policy

_ROLLOUT_SECONDS = 0.5
_MAX_ROLLOUT_BYTES, _MAX_ROLLOUT_STEPS = 128 << 20, 256
# All envs wait for the last one at the end of a rollout, which undoes what `min_get` and `groups` gain.
_MIN_OVERLAPPING_STEPS = 32
_CONFLICTS = [
    *(
        (name, "in_workers", "needs each step in this process")
        for name in ("min_get", "groups", "video", "minari")
    ),
    *((name, "batched", "needs single envs") for name in ("video", "minari")),
    ("groups", "min_get", "fixes which envs go to the policy together"),
]


def run(options: argparse.Namespace, outcome: Outcome) -> None:
    """Step the pool, keep what was asked for, and report its stats, however the run ends."""
    _require_possible(options)
    with progress("Starting") as update, contextlib.ExitStack() as stack:
        began = time.perf_counter()
        pool = stack.enter_context(_open(options, outcome))
        startup = time.perf_counter() - began

        # torch takes seconds to import, so a misspelt ENV is reported before this.
        update("Loading torch", None, "")
        if options.batched:
            options.steps += -options.steps % pool.num_envs
        policy = load_policy(options.policy, options.seed, options.device)
        pool.reset(seed=options.seed)
        stack.callback(_sum_up, options, pool, startup, outcome)
        made = _recording.provenance(options, pool) if options.out or options.minari else {}
        # Each refusal comes before any file is touched: a repeated command must not cost the last video.
        video = _recording.Video(pool, options, outcome.kept) if options.video else None
        dataset = _minari.Dataset(pool, options, made, outcome) if options.minari else None
        sinks = []
        if options.out:
            sinks.append(stack.enter_context(_recording.saving(options.out, made, outcome.kept)))
        if dataset:
            sinks.append(stack.enter_context(dataset).add)
        if video:
            sinks.append(stack.enter_context(video).add)
        if options.trace:
            stack.enter_context(_recording.tracing(pool, options.trace, outcome.kept))

        how = {name: getattr(options, name) for name in ("min_get", "groups", "in_workers")}
        how = {name: value for name, value in how.items() if value}
        # A video needs each step, and a failure loses no data if each step is saved as soon as it is taken.
        by_step = video is not None or (bool(sinks) and not how)
        shortest = _MIN_OVERLAPPING_STEPS if how and not by_step else 1
        seconds = 0 if by_step else _ROLLOUT_SECONDS
        watch = dataset.see_inputs if dataset else None
        began, done = time.perf_counter(), 0
        update("Stepping", 0.0, "")
        for batch in rollouts(pool, policy, options.steps, how, shortest, seconds, watch):
            for sink in sinks:
                sink(batch)
            done += batch.numel()
            noted = f"  {counted(len(outcome.warnings), 'warning')}" if outcome.warnings else ""
            rate = done / (time.perf_counter() - began)
            update("Stepping", done / options.steps, f"{done:,} steps  {rate:,.0f}/s{noted}")


def _open(options: argparse.Namespace, outcome: Outcome) -> contextlib.AbstractContextManager[AsyncEnvPool]:
    settings: dict[str, Any] = {"extra_keys": "carry", "concurrent": options.concurrent}
    if options.in_workers and options.policy:
        # Parsing the policy's name puts its folder on the path that the workers are about to get.
        Source.of_callable(options.policy)
        settings["worker_imports"] = ["torch"]
    if options.minari:
        settings |= {"wrapper": _minari.SeededEpisodes, "info_keys": [*options.info_keys, _minari.SEED_KEY]}
    return open_pool(options, outcome, options.video_envs if options.video else 0, **settings)


def _require_possible(options: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after the start-up, or after the whole run."""
    num_envs = options.num_envs or options.num_workers or 1
    for name in ("min_get", "groups", "video_envs"):
        if (count := getattr(options, name) or 1) > num_envs:
            raise WrongCall(
                f"{_flag(name)} {count} needs at least that many envs. Raise --num-envs from {num_envs}."
            )
    for first, second, reason in _CONFLICTS:
        if getattr(options, first) and getattr(options, second):
            raise WrongCall(f"{_flag(first)} {reason}. Leave out {_flag(second)}.")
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
    title = f"{options.env}: {describe(pool.num_envs, pool.num_workers)}, started in {startup:.2f} s"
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
    import torch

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
        with refusing_arguments():
            while rounds:
                began, length = time.perf_counter(), min(length, longest, rounds)
                batch = pool.rollout(length, policy if how.get("in_workers") else local, **how)
                rounds -= length
                if time.perf_counter() - began < seconds / 2:
                    length *= 2
                carried = None if policy is None else _carry(pool, batch)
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


def _carry(pool: AsyncEnvPool, batch: TensorDict) -> TensorDict:
    """Return the recurrent state in `batch`. A first input lacks it, and gets zeros in its place."""
    from tensordict import is_non_tensor

    carried = (
        batch["next"].exclude(*(field.key[1:] for field in pool._engine.layout.outcomes)).filter_empty_()
    )
    for key, value in carried.items(True, True):
        if key not in batch and not is_non_tensor(value):
            batch.set(key, value.new_zeros(value.shape))
    return carried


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
