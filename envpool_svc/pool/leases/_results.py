"""Reads one env's row of the table as Gymnasium's tuples."""

from __future__ import annotations

from typing import Any

from envpool_svc.engine import Engine
from envpool_svc.protocol import REWARD, TERMINATED, TRUNCATED, WHOLE_INFO, Key, Table
from envpool_svc.protocol.infos import unpack
from envpool_svc.specs import Composite, NonTensor, Spec
from envpool_svc.specs.internal import children, is_tuple


def reset_result(engine: Engine, env: int) -> tuple[Any, dict[str, Any]]:
    """Return `observation, info`."""
    table, layout = engine.table, engine.layout
    observation = _value(table, layout.observation_root, layout.description.observation, env)
    return observation, unpack(table[WHOLE_INFO][env])


def step_result(engine: Engine, env: int) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
    """Return `observation, reward, terminated, truncated, info`."""
    table, (observation, info) = engine.table, reset_result(engine, env)
    reward = table[REWARD].item(env) if table[REWARD].shape[1] == 1 else table[REWARD][env].copy()
    return observation, reward, table[TERMINATED].item(env), table[TRUNCATED].item(env), info


def _value(table: Table, key: Key, spec: Spec, env: int) -> Any:
    if isinstance(spec, NonTensor):
        # It needs no copy, since the pool hands out nothing of a lent env before it has reset it.
        return table[key][env]
    if not isinstance(spec, Composite):
        return table[key][env].copy()
    parts = {native: _value(table, (*key, name), child, env) for name, native, child in children(spec)}
    return tuple(parts.values()) if is_tuple(spec) else parts
