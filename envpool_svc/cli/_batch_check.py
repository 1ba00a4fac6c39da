"""`envpool-run check --batched`: steps a small batch in a pool of this process, with every check on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from envpool_svc.common.remedies import without_remedy
from envpool_svc.driver import Codec, Request
from envpool_svc.envs.checking import Report
from envpool_svc.errors import EnvError, Problem, SpecError
from envpool_svc.exchange import DONE
from envpool_svc.pool import AsyncEnvPool

# A size that few observations have, so that a missing leading dimension shows.
_NUM_ENVS = 5


def check_batch(make: Any, steps: int, seed: int, report: Report, enter: Callable[..., None]) -> Report:
    """Fill `report`. `enter` is told of each phase and step, before it begins."""
    try:
        enter(phase := "factory")
        with AsyncEnvPool(make, 0, num_envs=_NUM_ENVS, batched=True, validate="full") as pool:
            driver, rows = pool._driver, np.arange(_NUM_ENVS)
            enter(phase := "reset")
            driver.reset(None, seed)
            for step in range(1, steps + 1):
                enter(phase := "step", step)
                driver.step(Codec(), Request(None, driver.random.draw(rows)))
                report.steps += 1
                report.episodes += int(driver.engine.table[DONE].sum())
            enter("close")
    except (EnvError, SpecError) as error:
        raised = Problem(phase, "no exception", repr(error.__cause__), phase)
        report.problems += getattr(error, "problems", None) or [raised]
        report.hints.append(without_remedy(error).partition("\nRun `envpool-run check`")[0])
        report.notes.append("The check of a batch stops at its first problem.")
    if not (report.problems or report.episodes):
        report.notes.append("No episode ended, so autoreset was not checked. --steps gives more.")
    return report
