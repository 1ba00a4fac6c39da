"""What the parent keeps about one env or batch, as plain values: its rows, state, seeds and attributes."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from envpool_svc.engine import FINISHED, READY, Engine
from envpool_svc.protocol import METERS, RETURN, Rows, name

Saved = dict[str, Any]


def _rows_of(engine: Engine, owner: int) -> int | slice:
    envs = engine.units.envs_of(owner)
    return slice(envs.start, envs.stop) if engine.layout.is_batched else owner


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


def batches(engine: Engine) -> tuple[str | None, int] | None:
    """Return the batches' autoreset mode and their number, or None for single envs."""
    return (engine.units.autoreset, len(engine.shares)) if engine.layout.is_batched else None


def compare_batches(saved: tuple[str | None, int] | None, own: tuple[str | None, int] | None) -> str:
    """Return the difference between two results of `batches`, if there is one."""
    if saved == own:
        return ""
    if saved is None or own is None:
        return f"it was saved with batched={bool(saved)}, and this pool has batched={bool(own)}"
    if saved[0] != own[0]:
        return f"it is from batches with autoreset {saved[0]}, and this pool's have {own[0]}"
    return (
        f"it holds one batch for each worker, and batches cannot be split or joined. It has {saved[1]}, and "
        f"this pool {own[1]}. Make the pool with num_workers={saved[1]}"
    )


def has_same_specs(engine: Engine, env: int, other: int) -> bool:
    """Whether two envs agree even in their bounds."""
    first, second = engine.descriptions[env], engine.descriptions[other]
    return first is second or (first.observation, first.action) == (second.observation, second.action)


def save_envs(engine: Engine, rows: Rows, kept: list[Saved]) -> list[Saved]:
    """Return what a clone shares with its source. `kept` holds the workers' answers to `SaveRows`."""
    is_ready = np.zeros(engine.num_envs, np.bool_)
    is_ready[engine.envs_in(READY, FINISHED)] = True
    return [
        _save_env(engine, env, is_ready, own)
        for env, own in zip(engine.units.owners(rows), kept, strict=True)
    ]


def _save_env(engine: Engine, env: int, is_ready: np.ndarray, kept: Saved) -> Saved:
    layout, table, rows = engine.layout, engine.table, _rows_of(engine, env)
    return {
        "columns": {field.key: copy.deepcopy(table[field.key][rows]) for field in layout.current},
        "return": table[METERS][rows, RETURN].tolist(),
        "is_ready": bool(is_ready[rows].all()),
        "attributes": dict(engine.attributes.get(env, {})),
        "origin": engine.seeds.origin(env),
        "kept": kept,
    }


def load_env(engine: Engine, env: int, saved: Saved) -> Saved:
    """Take in the parent's part of what `save_envs` returned, and return the worker's part."""
    layout, table, rows = engine.layout, engine.table, _rows_of(engine, env)
    shared = {}
    for field in layout.current:
        # Only a pool with `max_restarts` has the flag for a lost step.
        table[field.key][rows] = value = copy.deepcopy(saved["columns"].get(field.key, False))
        if field.shared:
            shared[field.key] = value
    table[METERS][rows, RETURN] = saved["return"]
    engine.attributes[env] = dict(saved["attributes"])
    engine.seeds.set_origin(env, *saved["origin"])
    # A worker on another machine has a table of its own.
    return {"columns": shared, "return": saved["return"], **saved["kept"]}


def mark_ready(engine: Engine, rows: Rows, envs: list[Saved]) -> None:
    """Let those of the loaded envs step that could when they were saved."""
    sizes = [len(engine.units.envs_of(owner)) for owner in engine.units.owners(rows)]
    engine.resume(rows, np.repeat([saved["is_ready"] for saved in envs], sizes).tolist())


def save_streams(engine: Engine, env: int) -> Saved:
    """Return what a clone keeps as its own: its random actions, and what its later seeds follow from."""
    return {
        "actions": engine.random.save(env),
        "seed": engine.seeds.lasting.get(env),
        "is_temporary": env in engine.seeds.temporary,
    }


def load_streams(engine: Engine, env: int, saved: Saved) -> None:
    """Take in what `save_streams` returned."""
    engine.random.load(env, saved["actions"])
    (engine.seeds.temporary.add if saved["is_temporary"] else engine.seeds.temporary.discard)(env)
    engine.seeds.lasting.pop(env, None)
    if saved["seed"] is not None:
        engine.seeds.lasting[env] = saved["seed"]
