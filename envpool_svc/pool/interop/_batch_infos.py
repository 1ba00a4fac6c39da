"""Joins the whole infos of a batched pool, which has one per worker, for the faces."""

from __future__ import annotations

import numpy as np

from envpool_svc.engine import Engine
from envpool_svc.protocol import Key
from envpool_svc.protocol.batch_infos import Columns, place


def joined(engine: Engine, key: Key, wanted: np.ndarray) -> Columns:
    """Return the infos in the column `key` as one dict of arrays, for the envs of the mask `wanted`."""
    infos: Columns = {}
    for share in engine.shares:
        if info := engine.table[key][share.start]:
            place(infos, engine.num_envs, info, share.start, wanted[share.start : share.stop])
    return infos
