"""The stored form of a state: builtin values only, so that a default `torch.load` accepts it.

    format     the number below
    num_envs
    envs       for each env or batch, its compressed snapshot
    pool       a compressed pickle of all that the pool keeps beside the envs
    checksum   a CRC-32 of those bytes

Whatever format 1 holds must keep loading. tests/checkpoints has such a state.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import cloudpickle

from envpool_svc.common import unpickle
from envpool_svc.errors import EnvPoolError

State = dict[str, Any]

_FORMAT = 1


def refusal(reason: str, envs: Any = ()) -> EnvPoolError:
    """Return the error for a state that is turned away."""
    return EnvPoolError(f"This state cannot be loaded: {reason}. No env was changed.", envs)


def encode(num_envs: int, envs: list[bytes], pool: dict[str, Any]) -> State:
    """Return the state with these parts."""
    data = zlib.compress(cloudpickle.dumps(pool, 4), 1)
    checksum = _checksum([*envs, data])
    return {"format": _FORMAT, "num_envs": num_envs, "envs": envs, "pool": data, "checksum": checksum}


def decode(state: Any, num_envs: int) -> tuple[list[bytes], dict[str, Any]]:
    """Return the parts of a whole state for `num_envs` envs. Nothing is unpickled before it is checked."""
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict takes what state_dict() returns, not {type(state).__name__}")
    if type(version := state.get("format")) is not int or version < 1:
        raise refusal("it has no format number, so it is not from a pool's state_dict()")
    if version > _FORMAT:
        raise refusal(f"it has format {version}, and this release reads up to {_FORMAT}. Upgrade envpool-svc")
    if missing := [key for key in ("num_envs", "envs", "pool", "checksum") if key not in state]:
        raise refusal(f"it is incomplete, and lacks {missing[0]!r}")
    if state["num_envs"] != num_envs:
        raise refusal(f"it was saved with num_envs={state['num_envs']}, and this pool has {num_envs}")
    parts = [*state["envs"], state["pool"]] if isinstance(state["envs"], list | tuple) else [None]
    if not all(type(part) is bytes for part in parts) or _checksum(parts) != state["checksum"]:
        raise refusal("it is truncated or damaged, since its checksum is wrong")
    try:
        return list(state["envs"]), unpickle(zlib.decompress(state["pool"]))
    except Exception as error:
        raise refusal(f"a value in it cannot be unpickled here: {error!r}") from error


def _checksum(parts: list[Any]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum
