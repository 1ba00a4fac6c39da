"""What was measured: its JSON file, and its Markdown tables."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import harness


@dataclass
class Comparison:
    """The env steps per second in each round: ours, those of the contender `against`, and of our `face`."""

    against: str
    settings: dict
    ours: list[float]
    theirs: list[float]
    face: str | None = None
    face_speeds: list[float] | None = None


@dataclass
class Result:
    """One measured row. `speeds` has all of our slices, and `settings` are ours."""

    name: str
    workload: str
    settings: dict = field(default_factory=dict)
    speeds: list[float] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)


@dataclass
class Report:
    machine: str
    results: list[Result] = field(default_factory=list)


def save(report: Report, path: Path) -> None:
    # Replaced whole, so that an interrupted run keeps the rows that it has.
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(dataclasses.asdict(report)) + "\n")
    draft.replace(path)


def load(path: Path) -> Report:
    report = Report(**json.loads(path.read_text()))
    report.results = [Result(**fields) for fields in report.results]
    for result in report.results:
        result.comparisons = [Comparison(**fields) for fields in result.comparisons]
    return report


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def speed(speeds: list[float]) -> str:
    return f"{statistics.median(speeds):,.0f}"


def ratio(ours: list[float], theirs: list[float]) -> str:
    """Return the median of the rounds' ratios, with the quartiles in brackets."""
    low, middle, high = harness.ratio(ours, theirs)
    digits = 1 if middle >= 10 else 2
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


_HEAD = """\
| row | workload, envs/workers | against | ours, steps/s | theirs, steps/s | ratio (quartiles) | notes |
|---|---|---|--:|--:|---|---|"""


def table(report: Report) -> str:
    return "\n".join([report.machine, "", _HEAD, *(text for one in report.results for text in lines(one))])


def lines(result: Result) -> list[str]:
    """Return a line of the table for each comparison. Only the first names the row."""
    cells = [
        (one.against, speed(one.ours), speed(one.theirs), ratio(one.ours, one.theirs), _notes(result, one))
        for one in result.comparisons
    ]
    first, *rest = cells or [("", speed(result.speeds), "", "", "")]
    return [line(result.name, result.workload, *first), *(line("", "", *others) for others in rest)]


def _notes(result: Result, comparison: Comparison) -> str:
    notes = [f"`{name}={value}`" for name, value in comparison.settings.items()]
    if result.name.startswith("cost-"):
        notes.append(f"{harness.ratio(comparison.theirs, comparison.ours)[1]:.2f} times the time")
    if comparison.face:
        notes.append(f"{comparison.face}: {ratio(comparison.face_speeds, comparison.theirs)}")
    return ", ".join(notes)
