"""Opens what earlier releases saved or pickled. Their tables are those of today."""

from __future__ import annotations

import sys
import types
from typing import Any

from envpool_svc.replay._links import PLACES_PER_ENV

# Earlier pickles name these modules and classes.
_OLD_MODULES = ("_contents", "_layout", "_priorities", "_ring", "_rivals", "_space")
_OLD_CLASSES = ("Contents", "Layout", "Priorities", "Ring", "_Pair", "Rivals", "Space")


class _Fields(tuple):
    """Takes the place of a named tuple in a pickle."""

    def __new__(cls, *fields: Any) -> _Fields:
        return super().__new__(cls, fields)


def register_old_modules() -> None:
    """Let pickle load the objects of classes that no longer exist, as plain holders of their attributes."""
    for name in _OLD_MODULES:
        module = sys.modules[f"{__package__}.{name}"] = types.ModuleType(f"{__package__}.{name}")
        vars(module).update(dict.fromkeys(_OLD_CLASSES, types.SimpleNamespace))
        vars(module).update(Leaf=_Fields, _Env=_Fields, _Rival=_Fields)


def upgrade_saved(state: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest's `state` with `unfinished`, which earlier releases kept in `tails` and `rivals`."""
    rivals, unfinished = dict(state.get("rivals", [])), []
    for source, newest in state["tails"]:
        found = {
            index: (env, step) for env, (index, step) in enumerate(zip(*newest, strict=True)) if index >= 0
        }
        for env, by_step, *_ in rivals.get(source, [[]])[0]:
            for step, group in by_step:
                found |= {index: (env, step) for index, _, is_unfinished, _ in group if is_unfinished}
        tails = [[env * PLACES_PER_ENV + step, index, 0] for index, (env, step) in sorted(found.items())]
        unfinished.append([source, list(zip(*tails, strict=True))])
    return {"unfinished": unfinished, **state}


def upgrade_pickled(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a pickled buffer as `ReplayBuffer.__getstate__` gives them today."""
    attributes = {"_warned_of_batch_size": False, "_generator_pid": 0, "_is_seeded": True} | attributes
    if not (old := attributes.pop("_contents", None)):
        return attributes
    for name in ("batch_size", "device", "n_step", "gamma"):
        attributes[name] = attributes.pop(f"_{name}")
    rivals = [
        [source, [[[number, env[0].items()] for number, env in held.envs.items()]]]
        for source, held in getattr(old, "rivals", {}).items()
    ]
    storage = upgrade_saved({"tails": old.tails.items(), "rivals": rivals})
    storage |= {"capacity": old.capacity, "stored": old.stored, "masses": None, "ring": None}
    if old.priorities:
        storage |= {"masses": old.priorities._sums[0], "highest_priority": old.priorities.highest}
    if old.ring:
        pairs = old.ring._pairs
        storage["ring"] = {
            "row_format": (old.ring.layout.leaves, old.ring.layout.nodes),
            "following": old.ring.following,
            "values": old.ring._singles | {key: pair.root for key, pair in pairs.items()},
            "where": {key: pair.where for key, pair in pairs.items()},
            "spares": {key: pair.spare for key, pair in pairs.items()},
            "free": {key: pair.free for key, pair in pairs.items()},
        }
    return {**attributes, "_storage": storage}
