"""Turns the parts of a pool state of format 1 into those of the present format."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

REBUILD = ("envpool_workers.snapshots._pickling", "rebuild")
"""The function that the pickles of format 1 call with the name of one of the Loader's builders."""

_LEFT_OUT = ("spec", "render_mode", "env_fns", "create_env_fn", "class_attributes", "_saved_kwargs")
_SHARED_GENERATORS = (
    "This state was saved by a release in which the envs and the policy of a worker drew from the same "
    "global random generators. Now each has its own, so what they draw from those may differ."
)


def upgrade_snapshot(old: dict[str, Any]) -> dict[str, Any]:
    """Return a snapshot in the present format. It says nothing of its env's origin, so all of it is state."""
    if "origin" in old:
        return old
    never_saved = [(at, name) for at in range(len(old["layers"])) for name in _LEFT_OUT]
    return old | {
        "origin": {"summaries": {}, "arguments": {}, "is_random": False},
        "variables": {},
        "chance_variables": {},
        "not_saved": [*old["left_out"], *never_saved],
        "python": old["python"] or "{}.{}".format(*sys.version_info),
    }


def upgrade_pool(pool: dict[str, Any], loads: Callable[[bytes], Any], workers: int) -> dict[str, Any]:
    """Return the pool's part of a state in the present format, for a pool that has `workers`.

    Args:
        loads: unpickles a value in the state.
    """
    generators = [saved and _generators(saved, loads) for saved in pool["generators"]]
    has_own = workers > 0 and len(generators) == len(pool["envs"])
    # Such a state lacks what would make it exact, and yet it must keep loading.
    if any(each and each["drawn"] for each in pool["generators"]) and not has_own:
        warnings.warn(_SHARED_GENERATORS, stacklevel=5)
    for at, env in enumerate(pool["envs"]):
        env["generators"] = generators[at] if has_own else None
        env["infos"] = env["kept"].pop("infos")
    return {"batches": None, **pool, "generators": generators}


def _generators(saved: dict[str, Any], loads: Callable[[bytes], Any]) -> dict[str, Any]:
    states = dict(saved["states"])
    numpy = states["numpy"] = loads(states.pop("np.random"))
    numpy["state"] = {key: np.asarray(value).tolist() for key, value in numpy["state"].items()}
    return {"entropy": [[saved["torch_seed"]]] * 3, "states": states, "has_policy_drawn": False}
