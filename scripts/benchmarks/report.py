"""Measured rows: their file, and their Markdown tables."""

import dataclasses
import json
import statistics
from pathlib import Path

from benchmarks import harness


@dataclasses.dataclass
class Row:
    """One workload against one peer, or with one setting against the defaults.

    `speeds` has each round's env steps per second for "theirs", "pool" and, if `face` names one, "face".
    """

    workload: str
    against: str
    face: str | None = None
    charted: bool = False
    is_setting: bool = False
    speeds: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.workload}: {self.against}"

    def median_ratio(self, ours: str) -> float:
        return harness.ratio(self.speeds[ours], self.speeds["theirs"])[1]


def save(rows: list[Row], path: Path) -> None:
    # Replaced whole, so that an interrupted run keeps the rows that it has.
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps([dataclasses.asdict(row) for row in rows]) + "\n")
    draft.replace(path)


def load(path: Path) -> list[Row]:
    # Files from earlier releases have a further field, which is not shown.
    rows = [dict(fields) for fields in json.loads(path.read_text())]
    return [Row(**{name: value for name, value in row.items() if name != "targets"}) for row in rows]


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def speed(speeds: list[float]) -> str:
    return f"{statistics.median(speeds):,.0f}"


def ratio(ours: list[float], theirs: list[float]) -> str:
    """Return the median of the rounds' ratios, with the quartiles in brackets."""
    low, middle, high = harness.ratio(ours, theirs)
    digits = 1 if middle >= 10 else 2
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def tables(rows: list[Row]) -> str:
    """Return the table of comparisons and that of settings, leaving out one that has no rows."""
    comparisons = [_comparison(row) for row in rows if not row.is_setting]
    settings = [line(row.against, row.workload, _ratio(row, "pool")) for row in rows if row.is_setting]
    parts = [(_COMPARISONS_HEAD, comparisons), (_SETTINGS_HEAD, settings)]
    return "\n\n".join("\n".join([head, *lines]) for head, lines in parts if lines)


_COMPARISONS_HEAD = """\
| workload, envs/workers | against | theirs, steps/s | ours, steps/s | ratio (quartiles) | face | its ratio |
|---|---|--:|--:|---|---|---|"""
_SETTINGS_HEAD = """\
| setting | workload, envs/workers | speed over the default's (quartiles) |
|---|---|---|"""


def _comparison(row: Row) -> str:
    speeds = speed(row.speeds["theirs"]), speed(row.speeds["pool"])
    face = (f"`{row.face}()`", _ratio(row, "face")) if row.face else ("", "")
    return line(row.workload, row.against, *speeds, _ratio(row, "pool"), *face)


def _ratio(row: Row, ours: str) -> str:
    return ratio(row.speeds[ours], row.speeds["theirs"])
