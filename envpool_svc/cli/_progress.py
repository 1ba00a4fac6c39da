"""The progress bar, which appears only on a terminal."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from envpool_svc.common import plain

Update = Callable[[str, float | None, str], None]
"""Takes what is being done, the fraction that is finished if that is known, and a remark."""


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Update]:
    """Show a bar on standard error, and remove it at the end. Printed lines scroll above it."""
    if not sys.stderr.isatty():
        yield lambda doing, fraction, remark: None
        return
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with bars.Progress(
        bars.TextColumn("{task.description}", style="bold", markup=False),
        bars.BarColumn(bar_width=24),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.fields[remark]}", markup=False),
        bars.TimeRemainingColumn(compact=True),
        console=console,
        transient=True,
        refresh_per_second=5,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(plain(doing), total=None, remark="")

        def update(doing: str, fraction: float | None, remark: str) -> None:
            total = None if fraction is None else 1.0
            bar.update(task, description=plain(doing), total=total, completed=fraction or 0, remark=remark)

        yield update
