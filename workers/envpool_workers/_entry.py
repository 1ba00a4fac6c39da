"""Where a fresh interpreter starts: as the root of a pool's tree, or as one spawned worker."""

from __future__ import annotations

import gc
import json
import sys

from envpool_svc.process import signals
from envpool_svc.process.launch import CloseLimits, Inherited
from envpool_workers import _ending, _keeper


def main() -> None:
    # Our own imports leave next to no garbage, and looking for it would slow them down.
    gc.disable()
    _ending.prepare()
    role, inherited, sender, *own = json.loads(sys.argv[1])
    del sys.argv[1:]
    if role != "worker":
        control, limits = own
        _keeper.keep(Inherited(*inherited), sender, control, CloseLimits(*limits), forks=role == "forkserver")
    signals.outlive_job_signals()
    from envpool_workers import _process, _worker

    gc.enable()
    _worker.live(_process.Process(Inherited(*inherited), sender), *own)
