"""Turns the parts of a pool state of format 1 into those of the present format."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

REBUILD = ("envpool_workers.snapshots._pickling", "rebuild")
"""The function that the pickles of format 1 call with the name of one of the Loader's builders."""

_LEFT_OUT = ("spec", "render_mode", "env_fns", "create_env_fn", "class_attributes", "_saved_kwargs")
_SHARED_GENERATORS = (
    "This state was saved by a release in which the envs of a worker drew from the same global random "
    "generators. Now each env has its own, so what the envs draw from those will differ."
)


def upgrade_snapshot(old: dict[str, Any]) -> dict[str, Any]:
    """Return a snapshot in the present format. It says nothing of its env's origin, so all of it is state."""
    if "origin" in old:
        return old
    left_out = [(at, name) for at in range(len(old["layers"])) for name in _LEFT_OUT]
    added: dict[str, Any] = {
        "origin": {"summaries": {}, "arguments": {}, "is_random": False},
        "variables": {},
    }
    return old | added | {"left_out": [*old["left_out"], *left_out]}


def upgrade_pool(pool: dict[str, Any], loads: Callable[[bytes], Any]) -> dict[str, Any]:
    """Return the pool's part of a state in the present format. `loads` unpickles a value in the state."""
    workers = [saved and _generators(saved, loads) for saved in pool["generators"]]
    has_one_env_each = len(workers) == len(pool["envs"])
    if any(each and each["drawn"] for each in workers) and not has_one_env_each:
        warnings.warn(_SHARED_GENERATORS, stacklevel=5)
    for at, env in enumerate(pool["envs"]):
        env["generators"] = workers[at] if has_one_env_each else None
        env["infos"] = env["kept"].pop("infos")
    return {"batches": None, **pool, "generators": workers}


def _generators(saved: dict[str, Any], loads: Callable[[bytes], Any]) -> dict[str, Any]:
    states = dict(saved["states"])
    numpy = states["numpy"] = loads(states.pop("np.random"))
    numpy["state"] = {key: np.asarray(value).tolist() for key, value in numpy["state"].items()}
    return {"entropy": [[saved["torch_seed"]]] * 3, "states": states, "drawn": saved["drawn"]}
