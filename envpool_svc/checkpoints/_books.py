"""What the parent keeps about one env, as plain values: its row, its state, its seeds and its attributes."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from envpool_svc.driver import Driver
from envpool_svc.engine import FINISHED, READY, Engine
from envpool_svc.exchange import METERS, RETURN, Rows, name

Saved = dict[str, Any]


def schema(engine: Engine) -> dict[str, str]:
    """Return the dtype and shape of each key that an env takes or gives."""
    layout = engine.layout
    return {
        name(field.key): f"{np.dtype(field.spec.dtype)} {list(field.spec.shape)}"
        for field in layout.states + layout.actions + layout.rewards
    }


def compare_schemas(saved: dict[str, str], own: dict[str, str]) -> str:
    """Return the first difference between two results of `schema`, if there is one."""
    for key in saved | own:
        if saved.get(key) != own.get(key):
            there, here = (each.get(key, "absent") for each in (saved, own))
            return f"it is from other envs, since {key!r} is {there} in it, and {here} in this pool"
    return ""


def has_same_specs(engine: Engine, env: int, other: int) -> bool:
    """Whether two envs agree even in their bounds."""
    first, second = engine.descriptions[env], engine.descriptions[other]
    return first is second or (first.observation, first.action) == (second.observation, second.action)


def save_envs(engine: Engine, rows: Rows, kept: list[Saved]) -> list[Saved]:
    """Return what a clone shares with its source. `kept` holds the workers' answers to `SaveRows`."""
    ready = set(engine.envs_in(READY, FINISHED).tolist())
    return [
        _save_env(engine, env, env in ready, own) for env, own in zip(engine.listed(rows), kept, strict=True)
    ]


def _save_env(engine: Engine, env: int, is_ready: bool, kept: Saved) -> Saved:
    layout, table, supervisor = engine.layout, engine.table, engine.supervisor
    fields = layout.states + layout.counters + layout.flags
    return {
        "columns": {field.key: copy.deepcopy(table[field.key][env]) for field in fields},
        "return": float(table[METERS][env, RETURN]),
        "is_ready": is_ready,
        "attributes": dict(supervisor.restarts.attributes.get(env, {})),
        "origin": supervisor.context.origin(env),
        "kept": kept,
    }


def load_env(engine: Engine, env: int, saved: Saved) -> Saved:
    """Take in the parent's part of what `save_envs` returned, and return the worker's part."""
    layout, table, supervisor = engine.layout, engine.table, engine.supervisor
    shared = {}
    for field in layout.states + layout.counters + layout.flags:
        # Only a pool with `max_restarts` has the flag for a lost step.
        table[field.key][env] = value = copy.deepcopy(saved["columns"].get(field.key, False))
        if field.shared:
            shared[field.key] = value
    table[METERS][env, RETURN] = saved["return"]
    supervisor.restarts.attributes[env] = dict(saved["attributes"])
    supervisor.context.set_origin(env, *saved["origin"])
    # A worker on another machine has a table of its own.
    return {"columns": shared, "return": saved["return"], **saved["kept"]}


def mark_ready(engine: Engine, rows: Rows, envs: list[Saved]) -> None:
    """Let those of the loaded envs step that could when they were saved."""
    engine.resume(rows, [saved["is_ready"] for saved in envs])


def save_streams(driver: Driver, env: int) -> Saved:
    """Return what a clone keeps as its own: its random actions, and what its later seeds follow from."""
    return {
        "actions": driver.random.save(env),
        "seed": driver.seeds.last.get(env),
        "is_temporary": env in driver.seeds.temporary,
        "restart_seed": driver.engine.supervisor.restarts.seeds.get(env),
    }


def load_streams(driver: Driver, env: int, saved: Saved) -> None:
    """Take in what `save_streams` returned."""
    driver.random.load(env, saved["actions"])
    (driver.seeds.temporary.add if saved["is_temporary"] else driver.seeds.temporary.discard)(env)
    for seeds, key in (
        (driver.seeds.last, "seed"),
        (driver.engine.supervisor.restarts.seeds, "restart_seed"),
    ):
        seeds.pop(env, None)
        if saved[key] is not None:
            seeds[env] = saved[key]
