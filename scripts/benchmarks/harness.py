"""Times contenders in alternating slices, so that the machine's drift cancels out of their ratios."""

import collections
import contextlib
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable

Run = Callable[[float], float]
"""Works for about that many seconds, and returns env steps per second."""

Contender = Callable[[], contextlib.AbstractContextManager[Run]]

CORES = 2
LEAD_IN = 0.005  # Workers that went to sleep during the others' slices wake before the clock starts.
UNEVEN_LEAD_IN = 0.1  # Steps that finished during the others' slices must not count, nor their head start.

_WARM_UP_SLICES = 3
_SETTLE_SECONDS = 0.01  # Lets the last contender's workers stop polling.


def torch_free_context():
    """Return a multiprocessing context whose processes inherit nothing of the caller, such as torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gymnasium"])
    return context


def timed(step: Callable[[], int], lead_in: float = 0.0) -> Run:
    """Return a Run that repeats `step`, which returns how many env steps it took.

    Each slice is preceded by `lead_in` seconds of the same work, which do not count.
    """

    def repeat(seconds):
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            steps += step()
        return float(steps / elapsed)

    def run(seconds):
        if lead_in:
            repeat(lead_in)
        return repeat(seconds)

    return run


def alternate(
    contenders: dict[str, Contender], slice_seconds: float, rounds: int, seconds: float = 0.0
) -> dict[str, list[float]]:
    """Start the contenders in order, and return each one's speed in every round.

    A round gives each a slice, in an order that rotates. There are `rounds`, and more until `seconds` pass.
    """
    speeds = {label: [] for label in contenders}
    with contextlib.ExitStack() as stack:
        runs = collections.deque((label, stack.enter_context(start())) for label, start in contenders.items())
        for _, run in runs:
            run(_WARM_UP_SLICES * slice_seconds)
        end = time.perf_counter() + seconds
        for turn in itertools.count():
            if turn >= rounds and time.perf_counter() > end:
                return speeds
            for label, run in runs:
                time.sleep(_SETTLE_SECONDS)
                speeds[label].append(run(slice_seconds))
            runs.rotate()


def ratio(ours: list[float], theirs: list[float]) -> tuple[float, float, float]:
    """Return the lower quartile, the median and the upper quartile of the ratios within each round."""
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return low, middle, high
