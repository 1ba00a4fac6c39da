"""Between the engine's columns and the TensorDicts that TorchRL expects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor

from envpool_svc.common import plain, suggestion
from envpool_svc.engine._engine import Engine
from envpool_svc.envs.internal import FLAGS, RENAMED, Total
from envpool_svc.errors import SchemaKeyError
from envpool_svc.exchange import _layout
from envpool_svc.exchange._layout import Field, Key
from envpool_svc.interop._driver import as_numpy
from envpool_svc.interop._torchrl_specs import composite
from envpool_svc.specs import Binary, Categorical, Spec

_OWN_NAMES = {renamed: name for name, renamed in RENAMED.items()}


class Outputs(Protocol):
    """The pool's own way to copy rows out of the columns, and to make TensorDicts of them."""

    input_keys: list[Any]
    next_keys: list[Any]
    tensors: Callable[[Sequence[np.ndarray]], Iterable[Any]]

    def inputs(self, rows: np.ndarray | None) -> list[np.ndarray]: ...
    def next(self, rows: np.ndarray | None) -> list[np.ndarray]: ...
    def batch(self, leaves: dict[Any, Any], rows: np.ndarray | None) -> Any: ...


class Batches:
    """Leaves out the pool's `step_count` and `is_init`, which are for TorchRL's transforms to write.

    Args:
        outputs: gives the pool's Outputs. They are not held, so that closing the pool unmaps the segment.

    Attributes:
        specs: TorchRL's full specs, by role.
    """

    def __init__(self, engine: Engine, outputs: Callable[[], Outputs], device: torch.device) -> None:
        layout = engine.layout
        self._engine, self._outputs = engine, outputs
        self._names = _OWN_NAMES if layout.description.rooted else {}
        # TorchRL's multi-agent envs have no reward at the root, and its losses expect one reward key.
        totals = [field for field in layout.rewards if isinstance(field.spec, Total)]
        self._not_next = ["reward"] * len(totals)

        outcomes = {f.key[1:]: [f.spec] for f in layout.rewards + layout.flags if f not in totals}
        dones = {key: [Binary(own[0].shape, np.bool_)] for key, own in outcomes.items() if key[-1] in FLAGS}
        restarted = {key: dones["done",] for key in outcomes if key == _layout.RESTARTED[1:]}
        observations = self._own("observation", layout.observation_root, layout.observations)
        observations = {(self._names.get(key[0], key[0]), *key[1:]): own for key, own in observations.items()}
        roles: dict[str, Any] = {
            "observation": observations | {field.key: [field.spec] for field in layout.infos} | restarted,
            "action": self._own("action", layout.action_root, layout.actions),
            "state": {_layout.ENV_INDEX: [Categorical(engine.num_envs)]},
            "reward": {key: own for key, own in outcomes.items() if key not in dones | restarted},
            "done": dones,
        }
        self.specs = {role: composite(roles[role], layout.groups, engine.num_envs, device) for role in roles}
        self._flags = {_flat(key): own[0].shape for key, own in (dones | restarted).items()}

    def actions(self, batch: TensorDictBase, envs: Sequence[int] | None) -> list[np.ndarray]:
        """Return the checked actions of `batch`, whose rows are for `envs`."""
        listed = self._engine.all_envs if envs is None else envs
        checked = []
        for check in self._engine.checks:
            value = batch.get(check.field.key, None)
            if value is None:
                raise self._lacking(batch, _layout.name(check.field.key))
            checked.append(check(value.tolist() if is_non_tensor(value) else as_numpy(value), listed))
        return checked

    def after_step(self, envs: Sequence[int] | None) -> Any:
        """Return what goes under "next" for the step that has just finished."""
        outputs, rows = self._outputs(), _rows(envs)
        leaves = dict(zip(outputs.next_keys, outputs.tensors(outputs.next(rows)), strict=True))
        return self._batch(leaves, rows, self._not_next)

    def current(self, envs: Sequence[int] | None) -> Any:
        """Return the current observations, with no flag set."""
        outputs, rows = self._outputs(), _rows(envs)
        count = self._engine.num_envs if envs is None else len(envs)
        arrays = outputs.inputs(rows) + [
            np.zeros((count, *shape), np.bool_) for shape in self._flags.values()
        ]
        leaves = dict(zip([*outputs.input_keys, *self._flags], outputs.tensors(arrays), strict=True))
        return self._batch(leaves, rows, RENAMED)

    def _batch(self, leaves: dict[Any, Any], rows: np.ndarray | None, dropped: Iterable[str]) -> Any:
        for key in dropped:
            del leaves[key]
        for key in leaves.keys() & self._names if self._names else ():
            leaves[self._names[key]] = leaves.pop(key)
        return self._outputs().batch(leaves, rows)

    def _own(self, role: str, root: Key, fields: list[Field]) -> dict[Key, list[Spec]]:
        trees = [getattr(description, role) for description in self._engine.descriptions]
        paths = {field.key: field.key[len(root) :] for field in fields}
        return {key: [tree[path] if path else tree for tree in trees] for key, path in paths.items()}

    def _lacking(self, batch: TensorDictBase, key: str) -> SchemaKeyError:
        present = [each if isinstance(each, str) else "/".join(each) for each in batch.keys(True, True)]
        near = suggestion(key, present).replace("Did you mean", "Is it misspelt as")
        schema = self._engine.schema
        return SchemaKeyError(plain(f"the input lacks the key {key!r}.{near}\n\n{schema}"), schema)


def _rows(envs: Sequence[int] | None) -> np.ndarray | None:
    return None if envs is None else np.array(envs, np.intp)


def _flat(key: Key) -> Any:
    return key[0] if len(key) == 1 else key
