"""The command line."""

from __future__ import annotations

import argparse
import contextlib
import decimal
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from envpool_svc import __version__
from envpool_svc.cli._outcome import WrongCall

_MAX_EXPONENT = 308
_COMMANDS = {
    "run": "Step many envs in parallel, and sum up the run.",
    "schema": "Show the fixed key schema.",
    "check": "List every way in which the env breaks its specs.",
    "tune": "Find the fastest pool settings for this env on this machine.",
    "serve": "Lend envs to clients in other processes, over the protocol of OpenEnv.",
}


def _count(text: str, least: int = 1) -> int:
    # Decimal reads 1e6 and 1_000, and unlike float it keeps every digit.
    with contextlib.suppress(decimal.InvalidOperation):
        number = decimal.Decimal(text)
        if number.is_finite() and number.adjusted() <= _MAX_EXPONENT and least <= number == int(number):
            return int(number)
    raise argparse.ArgumentTypeError(f"must be a whole number of at least {least}, not {text!r}")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds, above 0 and up to 1e9, not {text!r}")


def expand_home(text: str) -> Path:
    """Return the path with a leading `~` or `~user` expanded."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise WrongCall(f"{text!r} is in the home directory of an unknown user.") from None


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return expand_home(text)


def _names(text: str) -> list[str]:
    return [name for part in text.split(",") if (name := part.strip())]


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
        problem = f"{text!r} is not an object"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise argparse.ArgumentTypeError(f"""{problem}. Write one object in JSON, such as '{{"name": 0.5}}'""")


_from_zero = functools.partial(_count, least=0)
_ALL = " ".join(_COMMANDS)
# By section of the help: each option, the reader of its value, the commands that take it, and its purpose.
_OPTIONS: dict[str, list[tuple[str, Callable[[str], Any] | None, str, str]]] = {
    "the env": [
        ("--env-kwargs JSON", _json_object, _ALL, "arguments for each env"),
        ("--batched", None, _ALL, "ENV makes a whole batch of envs, given num_envs"),
        ("--python PATH", str, _ALL, "run each env under this interpreter, or a command that ends in one"),
        ("--start-timeout S", _seconds, _ALL, "the longest that building an env may take"),
        ("--step-timeout S", _seconds, _ALL, "the longest that one step or reset may take"),
    ],
    "the pool": [
        ("--num-workers N", _from_zero, "run schema", "processes; 0 steps here (default: up to one per CPU)"),
        ("--num-workers N", _from_zero, "serve", "processes (default: one per env, up to 64)"),
        ("--num-envs N", _count, "run schema", "envs in all (default: one per worker)"),
        ("--num-envs N", _count, "serve", "envs, one for each client (default: one per worker, or 8)"),
        ("--num-envs N", _count, "tune", "try only pools of exactly N envs"),
        ("--max-envs N", _count, "tune", "try no pool of more envs"),
        ("--max-workers N", _from_zero, "tune", "the most workers to try (default: 64, or one per CPU)"),
        ("--info-keys A,B", _names, "run schema", "numeric info keys to put in batches"),
        ("--concurrent", None, "run serve", "the envs of a worker wait side by side"),
        ("--max-restarts N", _from_zero, "run schema", "rebuild a failed worker or env up to N times"),
        ("--max-restarts N", _from_zero, "serve", "the most restarts of each worker (default: no limit)"),
        ("--device D", str, "run", "where batches go: cpu, cuda or cuda:N"),
        ("--sync-timing", None, "run", "charge GPU work to the phase that queued it"),
        ("--record-crashes DIR", str, "run serve", "write a program that replays each crash to DIR"),
        ("--cluster ray", str, "run serve", "run the workers on the cluster at RAY_ADDRESS"),
        ("--cluster-resources JSON", _json_object, "run serve", "what a worker reserves (default: 1 CPU)"),
    ],
    "the run": [
        ("--steps N", _count, "run check", "env steps in all"),
        ("--seconds S", _seconds, "tune", "the time budget"),
        ("--seed N", _from_zero, "run check", "seed the envs and the actions"),
        ("--policy MODULE:NAME", str, "run tune", "maps an input batch to actions (default: random ones)"),
        ("--policy MODULE:NAME", str, "check", "maps one observation to an action (default: a random one)"),
        ("--min-get N", _count, "run", "act on the first N envs to finish, instead of in lockstep"),
        ("--groups N", _count, "run", "step one of N groups of envs while the policy acts for another"),
        ("--in-workers", None, "run", "each worker runs the policy on its own envs"),
    ],
    "the server": [
        ("--host HOST", str, "serve", "any but 127.0.0.1 needs ENVPOOL_TOKEN"),
        ("--port N", _from_zero, "serve", "0 takes a free port"),
        ("--max-waiting N", _from_zero, "serve", "the most clients that may wait for an env"),
        ("--wait-timeout S", _seconds, "serve", "tell a client that waits this long that the server is full"),
        ("--idle-timeout S", _seconds, "serve", "end a connection that is silent for this long"),
    ],
    "the output": [
        ("--json", None, _ALL, "print one JSON object, and nothing else, on standard output"),
        ("--out DIR", _path, "run", "the transitions, for ReplayBuffer.load"),
        ("--minari ID", str, "run", "whole episodes, as a Minari dataset such as maze/random-v0"),
        ("--trace FILE", _path, "run", "a Chrome trace, for Perfetto"),
        ("--video FILE", _path, "run", "a recording, as .mp4 or .gif"),
        ("--video-envs N", _count, "run", "tile the first N envs in the recording"),
        ("--video-frames N", _count, "run", "end the recording after N frames"),
    ],
}
# The defaults that differ between the commands. `parse` has the others.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "run": {"steps": 100_000, "max_restarts": 0, "device": "cpu", "video_envs": 1, "video_frames": 1000},
    "schema": {"step_timeout": 20, "max_restarts": 0},
    "check": {"step_timeout": 20, "steps": 1000, "seed": 0},
    "tune": {"step_timeout": 60, "seconds": 30, "max_envs": 256},
    "serve": {"step_timeout": 600, "max_waiting": 4096, "wait_timeout": 45, "idle_timeout": 1800},
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the options, with `command` set. A wrong call or `--help` raises SystemExit or WrongCall."""
    words, others = list(argv), list(_COMMANDS)[1:]
    leading = next((word for word in words if word != "--json"), "")
    command = words.pop(words.index(leading)) if leading in others else "run"
    listed = "\n".join(f"  envpool-run {name + ' ENV':<12} {_COMMANDS[name]}" for name in others)
    parser = argparse.ArgumentParser(
        prog=f"envpool-run {command}".removesuffix(" run"),
        usage="%(prog)s ENV [options]",
        description=_COMMANDS[command],
        epilog=f"other commands, each with its own --help:\n{listed}" if command == "run" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, module:factory or file.py:factory")
    parser.add_argument("--version", action="version", version=f"envpool-svc {__version__}")
    parser.set_defaults(command=command, start_timeout=120, env_kwargs={}, info_keys=[], record_crashes=False)
    parser.set_defaults(host="127.0.0.1", port=8000, **_DEFAULTS[command])
    for section, rows in _OPTIONS.items():
        group = parser.add_argument_group(section)
        for usage, read, commands, purpose in rows:
            if command in commands.split():
                flag, _, metavar = usage.partition(" ")
                how: dict[str, Any] = {"type": read, "metavar": metavar} if read else {"action": "store_true"}
                option = group.add_argument(flag, **how)
                is_shown = type(option.default) in (int, str)
                option.help = f"{purpose} (default: {option.default})" if is_shown else purpose
    return parser.parse_args(words)
