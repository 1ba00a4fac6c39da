"""`envpool-run schema`."""

from __future__ import annotations

import argparse
import time

import numpy as np

from envpool_svc.cli._opening import open_pool
from envpool_svc.cli._outcome import Outcome
from envpool_svc.cli._progress import progress
from envpool_svc.cli._warnings import Warnings
from envpool_svc.engine.driver import Codec, Driver, Request
from envpool_svc.errors import EnvPoolError
from envpool_svc.protocol import DONE

_MAX_STEPS = 1000
_MAX_SECONDS = 1.0


def schema(options: argparse.Namespace, outcome: Outcome, warnings: Warnings) -> None:
    """Report the schema, after a short run that shows which info keys there are."""
    timeout = None if options.num_workers == 0 else options.step_timeout
    with progress("Starting"), open_pool(options, step_timeout=timeout) as pool:
        # An env that cannot step still has a schema, and that is when its author needs to see it.
        try:
            _step_a_little(pool._driver)
        except (EnvPoolError, NotImplementedError) as error:
            outcome.data["note"] = (
                f"A short run failed, so some info keys may be unseen: {str(error).partition(chr(10))[0]}\n"
                "Run `envpool-run check` on this env to list every problem."
            )
        outcome.text = "\n".join(filter(None, [str(pool.schema), outcome.data.get("note")]))
        outcome.data = pool.schema.to_dict() | outcome.data
        warnings.count(pool.warnings)


def _step_a_little(driver: Driver) -> None:
    """Step to the end of an episode, if that is quick. The Driver does it without importing torch."""
    rows = np.arange(driver.engine.num_envs)
    driver.reset(None, 0)
    deadline = time.monotonic() + _MAX_SECONDS
    for _ in range(_MAX_STEPS):
        driver.step(Codec(), Request(None, driver.random.draw(rows)))
        if driver.engine.table[DONE].any() or time.monotonic() > deadline:
            return
