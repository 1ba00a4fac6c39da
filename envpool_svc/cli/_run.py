"""`envpool-run ENV`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import time
from typing import Any

from envpool_svc.cli import _minari, _recording
from envpool_svc.cli._opening import counted, describe, open_pool
from envpool_svc.cli._outcome import Outcome, Warnings, WrongCall, progress, refusing, with_flags
from envpool_svc.cli._sources import Source
from envpool_svc.pool import AsyncEnvPool

_ROLLOUT_SECONDS = 0.5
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


def run(options: argparse.Namespace, outcome: Outcome, warnings: Warnings) -> None:
    """Step the pool, keep what was asked for, and report its stats, however the run ends."""
    _require_possible(options)
    with progress("Starting") as update, contextlib.ExitStack() as stack:
        began = time.perf_counter()
        pool = stack.enter_context(_open(options))
        startup = time.perf_counter() - began
        stack.callback(lambda: warnings.count(pool.warnings))

        # torch takes seconds to import, so a misspelt ENV is reported before this.
        update("Loading torch", None, "")
        from envpool_svc.cli._rollouts import load_policy, rollouts

        if options.batched:
            options.steps += -options.steps % pool.num_envs
        policy = load_policy(options.policy, options.seed, options.device)
        pool.reset(seed=options.seed)
        stack.callback(_sum_up, options, pool, startup, outcome)
        made = _recording.provenance(options, pool) if options.out or options.minari else {}
        # Each refusal comes before any file is touched: a repeated command must not cost the last video.
        video = _recording.Video(pool, options, outcome.kept) if options.video else None
        dataset = _minari.Dataset(pool, options, made, outcome) if options.minari else None
        sinks = (
            [stack.enter_context(_recording.saving(options.out, made, outcome.kept))] if options.out else []
        )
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
        watch = dataset.see_inputs if dataset else None
        began, done = time.perf_counter(), 0
        update("Stepping", 0.0, "")
        for batch in rollouts(
            pool, policy, options.steps, how, shortest, 0 if by_step else _ROLLOUT_SECONDS, watch
        ):
            for sink in sinks:
                sink(batch)
            done += batch.numel()
            noted = f"  {counted(len(warnings), 'warning')}" if len(warnings) else ""
            rate = done / (time.perf_counter() - began)
            update("Stepping", done / options.steps, f"{done:,} steps  {rate:,.0f}/s{noted}")


def _open(options: argparse.Namespace) -> AsyncEnvPool:
    settings: dict[str, Any] = {"extra_keys": "carry", "concurrent": options.concurrent}
    if options.in_workers and options.policy:
        # Parsing the policy's name puts its folder on the path that the workers are about to get.
        Source.of_callable(options.policy)
        settings["worker_imports"] = ["torch"]
    if options.minari:
        settings |= {"wrapper": _minari.SeededEpisodes, "info_keys": [*options.info_keys, _minari.SEED_KEY]}
    return open_pool(options, options.video_envs if options.video else 0, **settings)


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
