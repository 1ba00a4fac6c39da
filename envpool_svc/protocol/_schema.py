"""The fixed key schema of a pool, as users read it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from envpool_svc.common import plain, size, table
from envpool_svc.protocol._layout import ENV_INDEX, REWARD, Field, Layout, name
from envpool_svc.specs import Categorical


class Schema:
    """Every key of a pool's batches. `str()` is a table, and `to_dict()` is plain JSON."""

    def __init__(self, layout: Layout, seen_info_keys: Collection[str]) -> None:
        self._layout = layout
        self._seen_info_keys = seen_info_keys

    def to_dict(self) -> dict[str, Any]:
        """Return `num_envs`, `segment_bytes`, `undeclared_info_keys` and `keys`.

        `keys` maps each key's path to its `direction`, `shape`, `dtype`, `bounds`, `bytes` and
        `transport`. Shapes and bytes are one env's.
        """
        layout = self._layout
        index = Field(ENV_INDEX, Categorical(layout.num_envs))
        groups = {
            "out": [*layout.observations, *layout.counters, *layout.infos],
            "in": layout.actions,
            "next": [*layout.finals, *layout.rewards, *layout.flags],
        }
        keys = {name(ENV_INDEX): _describe(index, "in/out") | {"transport": "parent"}}
        for group, fields in groups.items():
            keys |= {name(field.key): _describe(field, "in" if group == "in" else "out") for field in fields}
        return {
            "num_envs": layout.num_envs,
            "segment_bytes": layout.nbytes(layout.num_envs),
            "undeclared_info_keys": sorted(set(self._seen_info_keys) - set(layout.info_spec)),
            "keys": keys,
        }

    def __str__(self) -> str:
        dump = self.to_dict()
        rows = [["key", "direction", "shape", "dtype", "bounds", "bytes", "transport"]]
        for key, entry in dump["keys"].items():
            cells = entry | {
                "shape": f"[{', '.join(['n', *map(str, entry['shape'])])}]",
                "bytes": "varies" if entry["bytes"] is None else str(entry["bytes"]),
            }
            rows.append([key, *(cells[column] for column in rows[0][1:])])
        lines = [
            table(rows),
            f"Bytes are for one env. The segment holds {dump['num_envs']} in {size(dump['segment_bytes'])}.",
        ]
        if undeclared := dump["undeclared_info_keys"]:
            lines.append(
                f"Info keys seen but not declared: {plain(', '.join(undeclared))}. "
                "Name them in info_keys to have them in batches."
            )
        return "\n".join(lines)

    __repr__ = __str__


def _describe(field: Field, direction: str) -> dict[str, Any]:
    dtype = np.dtype(np.float32 if field.key == REWARD else field.spec.dtype)
    return {
        "direction": direction,
        "shape": list(field.spec.shape),
        "dtype": dtype.name,
        "bounds": field.spec._bounds_text(),
        "bytes": int(np.prod(field.spec.shape)) * dtype.itemsize if field.shared else None,
        "transport": "shared memory" if field.shared else "side channel",
    }
