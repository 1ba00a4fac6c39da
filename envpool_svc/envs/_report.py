"""What the checker found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from envpool_svc.common import plain, table
from envpool_svc.errors import Problem


@dataclass
class Report:
    """The result of a check. `str()` is a table, and it pickles without Gymnasium.

    Attributes:
        problems: each distinct way in which the env breaks its specs, where it was first seen.
        notes: doubts, which are not failures.
        hints: remedies for the problems, and the tracebacks of exceptions.
        steps: the steps that were taken.
        episodes: the episodes that ended.
        checkpoints: what `envpool-run check` has found by saving and loading the env, or nothing.
    """

    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    steps: int = 0
    episodes: int = 0
    checkpoints: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain JSON."""
        return asdict(self)

    def __str__(self) -> str:
        problems = _count(len(self.problems), "problem") if self.problems else "No problems"
        lines = [
            f"{problems} in {_count(self.steps, 'step')} and {_count(self.episodes, 'finished episode')}."
        ]
        if self.problems:
            rows = [(p.key, p.phase, str(p.step or "-"), p.expected, p.found) for p in self.problems]
            cells = [[" ".join(cell.split()) for cell in row] for row in rows]
            lines += ["", table([("key", "phase", "step", "expected", "found"), *cells]), ""]
        lines += [f"Checkpoints: {self.checkpoints}"] if self.checkpoints else []
        lines += [*self.hints, *(f"Note: {note}" for note in self.notes)]
        return plain("\n".join(lines).rstrip())


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
