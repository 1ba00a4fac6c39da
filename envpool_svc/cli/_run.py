"""`envpool-run ENV`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from envpool_svc.cli import _minari, _recording
from envpool_svc.cli._opening import counted, describe, open_pool
from envpool_svc.cli._outcome import Outcome, Update, Warnings, WrongCall, progress, refusing
from envpool_svc.cli._recording import provenance
from envpool_svc.cli._sources import Source
from envpool_svc.pool import AsyncEnvPool

if TYPE_CHECKING:
    from tensordict import TensorDict

_SECONDS_BETWEEN_UPDATES = 0.1


def run(options: argparse.Namespace, outcome: Outcome, warnings: Warnings) -> None:
    """Step the pool, keep what was asked for, and report its stats, however the run ends."""
    _require_possible(options)
    # Asked first, since the bar replaces the stream, and older versions of rich then say no.
    is_watched = sys.stderr.isatty()
    with progress("Starting") as update, contextlib.ExitStack() as stack:
        began = time.perf_counter()
        rendering = options.video_envs if options.video else 0
        imports = []
        if options.in_workers and options.policy:
            Source.of_callable(
                options.policy
            )  # This puts its folder on the path that workers are about to get.
            imports = ["torch"]
        pool = stack.enter_context(open_pool(options, rendering, extra_keys="carry", worker_imports=imports))
        startup = time.perf_counter() - began
        stack.callback(lambda: warnings.count(pool.warnings))

        # torch takes seconds to import, so a misspelt ENV is reported before this.
        update("Loading torch", None, "")
        from envpool_svc.cli._driving import drive, drive_in_workers, load_policy

        if options.batched:
            options.steps += -options.steps % pool.num_envs
        policy = load_policy(options.policy, options.seed)
        batch = pool.reset(seed=options.seed)
        kept: list[str] = []
        stack.callback(_sum_up, options, pool, startup, kept, outcome)
        made = provenance(options, pool) if options.out or options.minari else {}
        # Each refusal comes before any file is touched: a repeated command must not cost the last video.
        recorder = _recording.Recorder(pool, options, kept) if options.video else None
        dataset = _minari.Dataset(pool, options, made, kept, outcome) if options.minari else None
        sinks = [stack.enter_context(_recording.saving(options.out, made, kept))] if options.out else []
        if dataset:
            sinks.append(stack.enter_context(dataset).add)
        watch = dataset.episodes.see_inputs if dataset else None
        transitions = drive(pool, batch, policy, options.steps, options.min_get, watch)
        if options.in_workers:
            transitions = drive_in_workers(pool, policy, options.steps, by_step=bool(sinks))
        if recorder:
            transitions = stack.enter_context(recorder).watching(transitions)
        if options.trace:
            stack.enter_context(pool.trace(options.trace))
            kept.append(f"Trace in {options.trace}")
        if is_watched:
            transitions = _showing(transitions, options.steps, update, warnings)
        for transition in transitions:
            for sink in sinks:
                sink(transition)


def _require_possible(options: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after the start-up, or after the whole run."""
    num_envs = options.num_envs or options.num_workers or 1
    for flag, count in (("--min-get", options.min_get or 1), ("--video-envs", options.video_envs)):
        if count > num_envs:
            raise WrongCall(
                f"{flag} {count} needs at least that many envs. Raise --num-envs from {num_envs}."
            )
    for flag in ("min_get", "video", "minari") if options.in_workers else ():
        if getattr(options, flag):
            raise WrongCall(
                f"--{flag.replace('_', '-')} needs each step in this process. Leave out --in-workers."
            )
    for flag in ("video", "minari") if options.batched else ():
        if getattr(options, flag):
            raise WrongCall(
                f"--{flag} needs single envs. Leave out --batched, or use --out to keep the steps."
            )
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


def _showing(
    transitions: Iterable[TensorDict], steps: int, update: Update, warnings: Warnings
) -> Iterator[TensorDict]:
    began = shown = time.perf_counter()
    done = 0
    update("Stepping", 0.0, "")
    for transition in transitions:
        yield transition
        done += transition.numel()
        if (now := time.perf_counter()) - shown > _SECONDS_BETWEEN_UPDATES:
            shown = now
            noted = f"  {counted(len(warnings), 'warning')}" if len(warnings) else ""
            update("Stepping", done / steps, f"{done:,} steps  {done / (now - began):,.0f}/s{noted}")


def _sum_up(
    options: argparse.Namespace, pool: AsyncEnvPool, startup: float, kept: list[str], outcome: Outcome
) -> None:
    stats = pool.stats()
    outcome.data = (
        stats.to_dict()
        | {
            "num_envs": pool.num_envs,
            "num_workers": pool.num_workers,
            "startup_seconds": startup,
        }
        | outcome.data
    )
    title = f"{options.env}: {describe(pool.num_envs, pool.num_workers)}, started in {startup:.2f} s"
    parts = [title, str(stats)] if stats.steps else []
    outcome.text = "\n\n".join(filter(None, [*parts, "\n".join(kept)]))
