"""Wording that errors and reports share."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Iterable, Sequence

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_RUNS = 12


def plain(text: str) -> str:
    """Return `text` without colour codes, and with other control characters spelt out."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", _COLOUR.sub("", text))


def numbered(noun: str, indices: Iterable[int]) -> str:
    """Return `env 3`, or `envs 0-5, 9`."""
    ordered = sorted(set(indices))
    runs = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [index for _, index in pairs]
        runs.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    if len(runs) > _MAX_RUNS:
        runs[_MAX_RUNS:] = [f"... ({len(ordered)} in all)"]
    return f"{noun}{'' if len(ordered) == 1 else 's'} {', '.join(runs)}"


def counted(number: int, noun: str, separator: str = ",") -> str:
    """Return `1 env` or `1,000 envs`. `separator` stands between the thousands, and may be empty."""
    return f"{number:{separator}} {noun}{'' if number == 1 else 's'}"


def size(count: float) -> str:
    """Return a number of bytes as `512 B` or `1.5 MiB`."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(max(int(abs(count)).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.{1 if power else 0}f} {units[power]}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` for the nearest of `known`, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as left-aligned columns of plain text."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
