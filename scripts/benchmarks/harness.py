"""Times contenders in alternating slices, so that the machine's drift cancels out of their ratios."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

Run = Callable[[float], float]
"""Works for about that many seconds, and returns env steps a second."""

Contender = Callable[[], contextlib.AbstractContextManager[Run]]

_WARM_UP_SECONDS = 0.2
_SETTLE_SECONDS = 0.01  # Lets the last contender's workers stop polling.


@dataclass
class Comparison:
    """One workload: ours, and the peers by label, each with the ratio that we aim for or None."""

    name: str
    ours: Contender
    peers: dict[str, tuple[Contender, float | None]]
    slice_seconds: float = 0.3


@dataclass
class Result:
    """Median speeds, and the median and quartiles of the ratio within each round."""

    name: str
    peer: str
    ours_speed: float
    peer_speed: float
    ratio: float
    low: float
    high: float
    target: float | None


def timed(step: Callable[[], int]) -> Run:
    """Return a Run that repeats `step`, which returns how many env steps it took."""

    def run(seconds):
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            steps += step()
        return steps / elapsed

    return run


def compare(comparison: Comparison, rounds: int) -> list[Result]:
    """Start every contender, then give each one slice a round, with the order rotating."""
    contenders = {None: comparison.ours} | {label: peer for label, (peer, _) in comparison.peers.items()}
    speeds = {label: [] for label in contenders}
    with contextlib.ExitStack() as stack:
        runs = [(label, stack.enter_context(contender())) for label, contender in contenders.items()]
        for _, run in runs:
            run(_WARM_UP_SECONDS)
        for turn in range(rounds):
            for label, run in itertools.islice(itertools.cycle(runs), turn, turn + len(runs)):
                time.sleep(_SETTLE_SECONDS)
                speeds[label].append(run(comparison.slice_seconds))
    results = []
    for label, (_, target) in comparison.peers.items():
        ratios = [ours / theirs for ours, theirs in zip(speeds[None], speeds[label], strict=True)]
        low, ratio, high = statistics.quantiles(ratios, n=4, method="inclusive")
        medians = statistics.median(speeds[None]), statistics.median(speeds[label])
        results.append(Result(comparison.name, label, *medians, ratio, low, high, target))
    return results


HEADER = (
    "| workload, envs/workers | against | ours, steps/s | theirs, steps/s | ratio | quartiles | target |\n"
    "|---|---|--:|--:|--:|--:|--:|"
)


def row(result: Result) -> str:
    """Return a result as a line of the Markdown table under HEADER."""
    target = (
        ""
        if result.target is None
        else f"{result.target:g}{'' if result.ratio >= result.target else ', missed'}"
    )
    cells = [result.name, result.peer, f"{result.ours_speed:,.0f}", f"{result.peer_speed:,.0f}"]
    return f"| {' | '.join(cells)} | {result.ratio:.2f} | {result.low:.2f}-{result.high:.2f} | {target} |"
