"""The stored form of a state: builtin values only, so that a default `torch.load` accepts it.

    format     the number below
    num_envs
    envs       for each env or batch, its compressed snapshot
    pool       a compressed pickle of all that the pool keeps beside the envs
    checksum   a CRC-32 of those bytes

Every earlier format keeps loading, through envs/snapshots/_format_1.py. tests/checkpoints has such states.
"""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from envpool_svc.engine import Engine
from envpool_svc.envs.snapshots import Trust, dumps, loads, upgrade_pool
from envpool_svc.errors import EnvPoolError
from envpool_svc.protocol import name

State = dict[str, Any]

_FORMAT = 2


def refusal(reason: str, envs: Any = ()) -> EnvPoolError:
    """Return the error for a state that is turned away."""
    return EnvPoolError(f"This state cannot be loaded: {reason}. No env was changed.", envs)


def encode(engine: Engine, envs: list[bytes], pool: dict[str, Any]) -> State:
    """Return the state with these parts."""
    data = zlib.compress(dumps(pool | {"schema": _schema(engine), "batches": _batches(engine)}), 1)
    checksum = zlib.crc32(b"".join([*envs, data]))
    return {"format": _FORMAT, "num_envs": engine.num_envs, "envs": envs, "pool": data, "checksum": checksum}


def decode(engine: Engine, state: Any, trust: Trust, workers: int) -> tuple[list[bytes], dict[str, Any]]:
    """Return the parts of a whole state that fits the pool. Nothing is unpickled before it is checked."""
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict takes what state_dict() returns, not {type(state).__name__}")
    if not state:
        raise refusal("it is empty")
    if type(version := state.get("format")) is not int or version < 1:
        raise refusal("it has no format number, so it is not from a pool's state_dict()")
    if version > _FORMAT:
        raise refusal(f"it has format {version}, and this release reads up to {_FORMAT}. Upgrade envpool-svc")
    if missing := [key for key in ("num_envs", "envs", "pool", "checksum") if key not in state]:
        raise refusal(f"it is incomplete, and lacks {missing[0]!r}")
    if state["num_envs"] != engine.num_envs:
        raise refusal(f"it was saved with num_envs={state['num_envs']}, and this pool has {engine.num_envs}")
    parts: list[Any] = [*state["envs"], state["pool"]] if isinstance(state["envs"], list | tuple) else [None]
    if not all(type(part) is bytes for part in parts) or zlib.crc32(b"".join(parts)) != state["checksum"]:
        raise refusal("it is truncated or damaged, since its checksum is wrong")
    pool = opened(lambda: zlib.decompress(state["pool"]), trust)
    if version == 1:
        pool = upgrade_pool(pool, lambda data: loads(data, trust), workers)
    _require_same_batches(pool["batches"], _batches(engine))
    saved, own = pool["schema"], _schema(engine)
    if key := next((key for key in saved | own if saved.get(key) != own.get(key)), None):
        there, here = (each.get(key, "absent") for each in (saved, own))
        raise refusal(f"it is from other envs, since {key!r} is {there} in it, and {here} in this pool")
    return list(state["envs"]), pool


def opened(read: Callable[[], bytes], trust: Trust) -> Any:
    """Return the value in the pickle that `read` returns, or raise the refusal of its state."""
    try:
        return loads(read(), trust)
    except pickle.UnpicklingError as error:
        raise refusal(str(error)) from error
    except Exception as error:
        raise refusal(f"a value in it cannot be unpickled here: {error!r}") from error


def _schema(engine: Engine) -> dict[str, str]:
    """Return the dtype and shape of each key that an env takes or gives."""
    layout = engine.layout
    return {
        name(field.key): f"{np.dtype(field.spec.dtype)} {list(field.spec.shape)}"
        for field in layout.states + layout.actions + layout.rewards
    }


def _batches(engine: Engine) -> tuple[str | None, int] | None:
    """Return the batches' autoreset mode and their number, or None for single envs."""
    return (engine.units.autoreset, len(engine.shares)) if engine.layout.is_batched else None


def _require_same_batches(saved: tuple[str | None, int] | None, own: tuple[str | None, int] | None) -> None:
    """Raise the refusal for any difference between two results of `_batches`."""
    if bool(saved) != bool(own):
        raise refusal(f"it was saved with batched={bool(saved)}, and this pool has batched={bool(own)}")
    if saved and own and saved[0] != own[0]:
        raise refusal(f"it is from batches with autoreset {saved[0]}, and this pool's have {own[0]}")
    if saved and own and saved[1] != own[1]:
        raise refusal(
            "it holds one batch for each worker, and batches cannot be split or joined. It has "
            f"{saved[1]}, and this pool {own[1]}. Make the pool with num_workers={saved[1]}"
        )
