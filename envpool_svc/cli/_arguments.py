"""The command line."""

from __future__ import annotations

import argparse
import contextlib
import decimal
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from envpool_svc import __version__
from envpool_svc.cli._outcome import WrongCall

_MAX_EXPONENT = 308
COMMANDS = {
    "schema": "show the fixed key schema",
    "check": "list every way in which the env breaks its specs",
    "tune": "find the fastest pool settings for this env on this machine",
    "serve": "lend envs to clients in other processes, over the protocol of OpenEnv",
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the options, with `command` set. A wrong call or `--help` raises SystemExit or WrongCall."""
    words = list(argv)
    leading = next((word for word in words if word != "--json"), None)
    command = words.pop(words.index(leading)) if leading in COMMANDS else "run"
    others = "\n".join(f"  envpool-run {name + ' ENV':<12} {purpose}" for name, purpose in COMMANDS.items())
    purpose = COMMANDS.get(command, "step many envs in parallel, and sum up the run")
    parser = argparse.ArgumentParser(
        prog="envpool-run" if command == "run" else f"envpool-run {command}",
        usage="%(prog)s ENV [options]",
        description=f"{purpose[0].upper()}{purpose[1:]}.",
        epilog=f"other commands, each with its own --help:\n{others}" if command == "run" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(command=command)
    add = parser.add_argument
    add("env", metavar="ENV", help="a Gymnasium id, package.module:factory or file.py:factory")
    add("--version", action="version", version=f"envpool-svc {__version__}")
    add("--env-kwargs", type=_json_object, default={}, metavar="JSON", help="arguments for each env")
    add("--batched", action="store_true", help="ENV makes a whole batch of envs, given num_envs")
    add("--python", metavar="PATH", help="run each env under this interpreter, or a command that ends in one")
    add("--json", action="store_true", help="print one JSON object, and nothing else, on standard output")
    _seconds(parser, "--start-timeout", 120.0, "the longest that building an env may take")
    {"run": _run, "schema": _schema, "check": _check, "tune": _tune, "serve": _serve}[command](parser)
    return parser.parse_args(words)


def _run(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the pool")
    _layout(group)
    _count(group, "--min-get", None, "act on the first N envs to finish, instead of in lockstep")
    _count(group, "--groups", None, "step one of N groups of envs while the policy acts for another")
    group.add_argument(
        "--in-workers", action="store_true", help="each worker runs the policy on its own envs"
    )
    group.add_argument("--concurrent", action="store_true", help="the envs of a worker wait side by side")
    _count(group, "--max-restarts", 0, "rebuild a failed worker or env up to N times", least=0)
    _seconds(group, "--step-timeout", None, "the longest that one step or reset may take")
    group.add_argument("--device", default="cpu", metavar="D", help="where batches go: cpu, cuda or cuda:N")
    group.add_argument(
        "--sync-timing", action="store_true", help="charge GPU work to the phase that queued it"
    )
    _crashes_and_cluster(group)

    group = parser.add_argument_group("the run")
    _count(group, "--steps", 100_000, "env steps over the whole pool")
    _count(group, "--seed", None, "seed the envs, the random actions and the policy", least=0)
    _policy(group, "takes an input batch and gives actions")

    group = parser.add_argument_group("what to keep")
    group.add_argument("--out", type=_path, metavar="DIR", help="the transitions, for ReplayBuffer.load")
    group.add_argument(
        "--minari", metavar="ID", help="whole episodes, as a Minari dataset such as maze/random-v0"
    )
    group.add_argument("--trace", type=_path, metavar="FILE", help="a Chrome trace, for Perfetto")
    group.add_argument("--video", type=_path, metavar="FILE", help="a recording, as .mp4 or .gif")
    _count(group, "--video-envs", 1, "tile the first N envs in the recording")
    _count(group, "--video-frames", 1000, "end the recording after N frames")


def _schema(parser: argparse.ArgumentParser) -> None:
    _layout(parser)
    _count(parser, "--max-restarts", 0, "as for a run; above 0 it adds next/restarted", least=0)
    _seconds(parser, "--step-timeout", 20.0, "the longest that one step or reset may take")


def _check(parser: argparse.ArgumentParser) -> None:
    _count(parser, "--steps", 1000, "steps to take")
    _count(parser, "--seed", 0, "for the first reset and the random actions", least=0)
    _policy(parser, "takes one observation and gives one action")
    _seconds(parser, "--step-timeout", 20.0, "a step, reset or close that takes longer is a hang")


def _tune(parser: argparse.ArgumentParser) -> None:
    _seconds(parser, "--seconds", 30.0, "the time budget")
    _count(parser, "--num-envs", None, "try only pools of exactly N envs")
    _count(parser, "--max-envs", 256, "try no pool of more envs")
    _count(parser, "--max-workers", None, "the most workers to try (default: 64, or one per CPU)", least=0)
    _policy(parser, "takes an input batch and gives actions")
    _seconds(parser, "--step-timeout", 60.0, "the longest that one step or reset may take")


def _serve(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the pool")
    _count(group, "--num-workers", None, "processes (default: one per env, up to 64)", least=0)
    _count(group, "--num-envs", None, "envs, each for one client at a time (default: one per worker, or 8)")
    group.add_argument("--concurrent", action="store_true", help="the envs of a worker wait side by side")
    _count(group, "--max-restarts", None, "the most restarts of each worker (default: no limit)", least=0)
    _seconds(group, "--step-timeout", 600.0, "the longest that one step or reset may take")
    _crashes_and_cluster(group)

    group = parser.add_argument_group("the server")
    group.add_argument("--host", default="127.0.0.1", help="any but 127.0.0.1 needs ENVPOOL_TOKEN")
    _count(group, "--port", None, "0 takes a free port (default: 8000)", least=0)
    parser.set_defaults(port=8000)
    _count(group, "--max-waiting", 4096, "the most clients that may wait for an env", least=0)
    _seconds(group, "--wait-timeout", 45.0, "tell a client that waits this long that the server is full")
    _seconds(group, "--idle-timeout", 1800.0, "end a connection that is silent for this long")


def _crashes_and_cluster(group: Any) -> None:
    group.add_argument(
        "--record-crashes",
        default=False,
        metavar="DIR",
        help="write a program that replays each crash to DIR",
    )
    group.add_argument("--cluster", choices=["ray"], help="run the workers on the cluster at RAY_ADDRESS")
    group.add_argument(
        "--cluster-resources",
        type=functools.partial(_json_object, sample='{"CPU": 0.5, "GPU": 0.25}'),
        metavar="JSON",
        help="the Ray resources of each worker (default: one CPU)",
    )


def _layout(group: Any) -> None:
    _count(group, "--num-workers", None, "processes; 0 steps here (default: up to one per CPU)", least=0)
    _count(group, "--num-envs", None, "envs in all (default: one per worker)")
    group.add_argument(
        "--info-keys", type=_names, default=[], metavar="A,B", help="numeric info keys to put in batches"
    )


def _policy(group: Any, contract: str) -> None:
    group.add_argument("--policy", metavar="MODULE:NAME", help=f"{contract} (default: random actions)")


def _count(group: Any, flag: str, default: int | None, purpose: str, least: int = 1) -> None:
    shown = "" if default is None else f" (default: {default:,})"
    read = functools.partial(_whole_number, least)
    group.add_argument(flag, type=read, default=default, metavar="N", help=purpose + shown)


def _seconds(group: Any, flag: str, default: float | None, purpose: str) -> None:
    shown = "" if default is None else f" (default: {default:g} s)"
    group.add_argument(flag, type=_duration, default=default, metavar="S", help=purpose + shown)


def _whole_number(least: int, text: str) -> int:
    # Decimal reads 1e6 and 1_000, and unlike float it keeps every digit.
    with contextlib.suppress(decimal.InvalidOperation):
        number = decimal.Decimal(text)
        if number.is_finite() and number.adjusted() <= _MAX_EXPONENT and least <= number == int(number):
            return int(number)
    raise argparse.ArgumentTypeError(f"must be a whole number of at least {least}, not {text!r}")


def _duration(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds, above 0 and up to 1e9, not {text!r}")


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return expand_home(text)


def expand_home(text: str) -> Path:
    """Return the path with a leading `~` or `~user` expanded."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise WrongCall(f"{text!r} is in the home directory of an unknown user.") from None


def _names(text: str) -> list[str]:
    return [name for part in text.split(",") if (name := part.strip())]


def _json_object(text: str, sample: str = '{"gravity": 9.8, "windy": true}') -> dict[str, Any]:
    example = f"Write one object in JSON, such as '{sample}'"
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{error}. {example}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not an object. {example}")
    return value
