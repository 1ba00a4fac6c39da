"""Opens what earlier releases saved or pickled. Their tables are those of today."""

from __future__ import annotations

import sys
import types
from typing import Any

from envpool_svc.replay._files import Space
from envpool_svc.replay._links import MAX_ENVS
from envpool_svc.replay._sampling import Priorities


class _Fields(tuple):
    """Takes the place of a named tuple in a pickle."""

    def __new__(cls, *fields: Any) -> _Fields:
        return super().__new__(cls, fields)


def register_old_modules() -> None:
    """Let pickle find classes in the modules that used to define them."""
    moved: dict[str, dict[str, type]] = {
        "_space": {"Space": Space},
        "_priorities": {"Priorities": Priorities},
        "_rivals": {"Rivals": types.SimpleNamespace, "_Env": _Fields, "_Rival": _Fields},
    }
    for name, classes in moved.items():
        module = types.ModuleType(f"envpool_svc.replay.{name}")
        vars(module).update(classes)
        sys.modules[module.__name__] = module


def upgrade_saved(state: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest's `state` with `unfinished`, which earlier releases lacked or kept as `rivals`."""
    if "unfinished" in state:
        return state
    rivals, unfinished = dict(state.get("rivals", [])), []
    for source, _ in state["tails"]:
        waiting, differed = [], []
        for env, by_step, _, is_rewritten in rivals.get(source, [[]])[0]:
            for step, group in by_step:
                if indices := [index for index, _, is_unfinished, _ in group if is_unfinished]:
                    waiting.append([step * MAX_ENVS + env, indices])
            if is_rewritten:
                differed.append([env, [-1, 0, -1, -1]])
        unfinished.append([waiting, differed])
    return {**state, "unfinished": unfinished}


def upgrade_pickled(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled attributes of a buffer's contents, with `tails` in the form that a manifest has."""
    if isinstance(attributes["tails"].get("unfinished"), list):
        return attributes
    rivals = [
        [source, [[[number, env[0].items(), *env[1:]] for number, env in held.envs.items()]]]
        for source, held in attributes.pop("rivals", {}).items()
    ]
    tails = upgrade_saved({"tails": list(attributes["tails"].items()), "rivals": rivals})
    return {**attributes, "tails": tails, "_locks": {}, "_pending": ()}
