"""The columns that a pool's specs call for: one array a key, with one row an env, and their schema."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from envpool_svc.common import plain, size, table
from envpool_svc.errors import Problem, SpecError
from envpool_svc.protocol import limits
from envpool_svc.specs import Categorical, Composite, NonTensor, Spec, Unbounded
from envpool_svc.specs.internal import NEXT_STEP, Description, leaves

Key = tuple[str, ...]

ENV_INDEX: Key = ("env_index",)
STEP_COUNT: Key = ("step_count",)
IS_INIT: Key = ("is_init",)
REWARD: Key = ("next", "reward")
TERMINATED: Key = ("next", "terminated")
TRUNCATED: Key = ("next", "truncated")
DONE: Key = ("next", "done")
RESTARTED: Key = ("next", "restarted")
SKIPPED: Key = ("next", "skipped")

# Columns under "" are the pool's own, and appear in no batch.
METERS: Key = ("", "meters")
RECORD: Key = ("", "record")
WHOLE_INFO: Key = ("", "info")
# An episode's last observation as the env gave it, where it has scalars: a column forgets their types.
LAST_OBSERVATION: Key = ("", "last_observation")

# The env's own record of its last episode, whose length is 0 if it left none, and whether the env has
# ever left one.
RECORD_RETURN, RECORD_LENGTH, RECORD_SEEN = range(3)

_CACHE_LINE = 64
_FLAG, _PRESENCE = Unbounded((1,), np.bool_), Unbounded((), np.bool_)


class Meter:
    """The places of an env's running totals in METERS. With its return so far, they fill one cache line."""

    COUNT = 8
    STEPS, STEP_SECONDS, RESETS, RESET_SECONDS, EPISODES, RETURN_SUM, LENGTH_SUM, RETURN = range(COUNT)


@dataclass(frozen=True)
class Field:
    """One column: its key in a batch, the spec of one row, and NumPy's name for its order in memory."""

    key: Key
    spec: Spec
    order: Literal["C", "F"] = "C"

    @functools.cached_property
    def shared(self) -> bool:
        """Whether it lies in the segment. Otherwise its values take the side channel."""
        return not isinstance(self.spec, NonTensor)

    @functools.cached_property
    def row_bytes(self) -> int:
        return math.prod(self.spec.shape) * np.dtype(self.spec.dtype).itemsize if self.shared else 0


def final(key: Key) -> Key:
    """Return the column that keeps the value of `key` from the last step of an episode."""
    return ("next", *key)


def presence(name: str) -> Key:
    """Return the column that says whether the info key `name` was present."""
    return ("info", f"_{name}")


def name(key: Key) -> str:
    """Return `key` as errors and dumps write it."""
    return "/".join(key)


class Layout:
    """The fields of a pool, and where the shared ones lie in its segment.

    A state field (observation or declared info) has two columns. The one under its own key always
    holds the current value. The one under `final(key)` is written only when an episode ends, so an
    ordinary step writes each observation once.

    Attributes:
        is_batched: whether each worker has one batched env, in the place of single ones.
        stored: the fields of the segment.
        current: the fields that say where an env now is, which a restart or a saved state puts back.
        object_keys: the keys of the states that are not shared, and last that of the whole info.
        roots, outcomes: the fields at the root of a transition, and those under "next".
        groups: the branches that have batch dimensions of their own, such as a group of agents.
            Each has them both at the root and under "next".
    """

    def __init__(self, description: Description, info: Composite, num_envs: int, restarts: bool) -> None:
        self.description = description
        self.info_spec = info
        self.num_envs = num_envs
        self.is_batched = description.autoreset is not None
        self.observation_root: Key = _root("observation", description.observation, description.rooted)
        self.action_root: Key = _root("action", description.action, description.rooted)
        self.reward_root: Key = ("next",) if isinstance(description.reward, Composite) else REWARD

        self.observations = _fields(self.observation_root, description.observation)
        self.actions = _fields(self.action_root, description.action)
        self.rewards = _fields(self.reward_root, description.reward)
        self.infos = _fields(("info",), info)
        self.infos += [Field(presence(key), _PRESENCE) for key in info]
        self.states = self.observations + self.infos
        limits.require("keys in the schema", len(self.actions + self.states + self.rewards), limits.KEYS)
        self.finals = [Field(final(field.key), field.spec) for field in self.states]
        self.counters = [Field(STEP_COUNT, Unbounded((1,), np.int64)), Field(IS_INIT, _FLAG)]
        self.flags = [Field(key, _FLAG) for key in (TERMINATED, TRUNCATED, DONE, *[RESTARTED] * restarts)]
        self.flags += [Field(SKIPPED, _FLAG)] * (description.autoreset == NEXT_STEP)

        rewards = [Field(f.key, Unbounded(f.spec.shape)) if f.key == REWARD else f for f in self.rewards]
        self.roots = self.states + self.counters + self.actions
        self.outcomes = self.finals + self.flags + rewards
        self.current = self.states + self.counters + self.flags
        self.object_keys = [field.key for field in self.states if not field.shared] + [WHOLE_INFO]

        self.stored = [*self.actions, *self.states, *self.finals, *self.counters, *self.flags]
        self.stored += [_widened(field) for field in self.rewards]
        # A single env counts up its own row of meters, and a batch counts up whole columns.
        self.stored.append(
            Field(METERS, Unbounded((Meter.COUNT,), np.float64), "F" if self.is_batched else "C")
        )
        self.stored.append(Field(RECORD, Unbounded((3,), np.float64)))
        self.stored += [Field(key, NonTensor()) for key in (WHOLE_INFO, final(WHOLE_INFO), LAST_OBSERVATION)]
        _require_distinct([ENV_INDEX, *(field.key for field in self.stored)])
        limits.require("bytes in the segment", self.nbytes(num_envs), limits.SEGMENT_BYTES)

        shapes = {
            **_batch_sizes(self.observation_root, description.observation),
            **_batch_sizes(self.action_root, description.action),
            **_batch_sizes(self.reward_root[1:], description.reward),
        }
        self.groups = {key: shape for key, shape in shapes.items() if _spans(key, shape, self.stored)}

    def nbytes(self, rows: int) -> int:
        """Return the size of the shared columns for `rows` envs."""
        return sum(aligned(field.row_bytes * rows) for field in self.stored)


def _root(role: str, spec: Spec, rooted: bool) -> Key:
    return () if rooted and isinstance(spec, Composite) else (role,)


def _batch_sizes(key: Key, spec: Spec) -> dict[Key, tuple[int, ...]]:
    if not isinstance(spec, Composite):
        return {}
    found = {key: spec.batch_size} if spec.batch_size else {}
    for child, part in spec.items():
        found |= _batch_sizes((*key, child), part)
    return found


def _spans(key: Key, shape: tuple[int, ...], fields: list[Field]) -> bool:
    # An object is one entry an env, so the branch that holds it has no further dimension.
    below = [f for f in fields if any(f.key[: len(start)] == start for start in (key, final(key)))]
    return all(field.shared and field.spec.shape[: len(shape)] == shape for field in below)


def _fields(root: Key, spec: Spec) -> list[Field]:
    found = leaves(spec)
    depth = max((len(path) for path, _ in found), default=0)
    limits.require("levels of nesting in a spec", depth, limits.SPEC_DEPTH)
    return [Field((*root, *path), leaf) for path, leaf in found]


def _widened(field: Field) -> Field:
    # Batches round rewards to float32, but the Gymnasium face owes its caller the env's own float64.
    if np.dtype(field.spec.dtype).kind != "f" and field.key != REWARD:
        return field
    return Field(field.key, Unbounded(field.spec.shape, np.float64))


def aligned(nbytes: int, unit: int = _CACHE_LINE) -> int:
    """Return `nbytes` rounded up to whole units."""
    return -(-nbytes // unit) * unit


def _require_distinct(keys: list[Key]) -> None:
    branches = {key[:depth] for key in keys for depth in range(1, len(key))}
    for key, count in Counter(keys).items():
        if count > 1 or key in branches:
            raise SpecError(
                f"two values would share the key {name(key)!r} in a batch. Rename one of them.",
                [Problem(name(key), "one value", "two values", "spec")],
            )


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
