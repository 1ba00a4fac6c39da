"""Times contenders in alternating slices, so that the machine's drift cancels out of their ratios."""

import collections
import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

Run = Callable[[float], float]
"""Works for about that many seconds, and returns env steps per second."""

Contender = Callable[[], contextlib.AbstractContextManager[Run]]

LEAD_IN = 0.005  # Workers that went to sleep during the others' slices wake before the clock starts.
UNEVEN_LEAD_IN = 0.1  # Steps that finished during the others' slices must not count, nor their head start.

_WARM_UP_SLICES = 3
_SETTLE_SECONDS = 0.01  # Lets the last contender's workers stop polling.


def _usable_cores() -> int:
    """Return the number of CPUs that this process may run on, or its container's quota if that is less."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # Without a quota, the file is missing or says "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return max(1, min(cores, quota // period))
    return cores


CORES = _usable_cores()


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
    """Start the contenders in this process, warm them up, and return the speeds of `take_turns`."""
    with contextlib.ExitStack() as stack:
        runs = {label: stack.enter_context(start()) for label, start in contenders.items()}
        for run in runs.values():
            run(_WARM_UP_SLICES * slice_seconds)
        return take_turns(runs, slice_seconds, rounds, seconds)


def take_turns(runs: dict, slice_seconds: float, rounds: int, seconds: float = 0.0) -> dict:
    """Return the speed of each of `runs` in every round.

    A round gives each a slice, in an order that rotates. There are `rounds`, and more until `seconds` pass.
    """
    speeds, order = {label: [] for label in runs}, collections.deque(runs.items())
    end = time.perf_counter() + seconds
    for turn in itertools.count():
        if turn >= rounds and time.perf_counter() > end:
            return speeds
        for label, run in order:
            time.sleep(_SETTLE_SECONDS)
            speeds[label].append(run(slice_seconds))
        order.rotate()


def ratio(ours: list[float], theirs: list[float]) -> tuple[float, float, float]:
    """Return the lower quartile, the median and the upper quartile of the ratios within each round."""
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return low, middle, high
