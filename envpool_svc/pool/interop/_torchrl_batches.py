"""Between the engine's columns and the TensorDicts that TorchRL expects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor

from envpool_svc.common import plain, suggestion
from envpool_svc.engine import Codec, Engine, Work
from envpool_svc.engine.inputs import as_numpy
from envpool_svc.envs.internal import FLAGS, RENAMED, Total
from envpool_svc.errors import SchemaKeyError
from envpool_svc.pool.interop._torchrl_specs import composite
from envpool_svc.pool.tensors import flat_key, pool_outputs
from envpool_svc.protocol import ENV_INDEX, RESTARTED, Field, Key, Rows, name
from envpool_svc.specs import Binary, Categorical, Spec

_OWN_NAMES = {renamed: name for name, renamed in RENAMED.items()}


class Batches:
    """Leaves out the pool's `step_count` and `is_init`, which are for TorchRL's transforms to write.

    Attributes:
        specs: TorchRL's full specs, by role.
    """

    def __init__(self, engine: Engine) -> None:
        layout, device = engine.layout, torch.device(engine.device)
        self._engine = engine
        self._names = _OWN_NAMES if layout.description.rooted else {}
        # TorchRL's multi-agent envs have no reward at the root, and its losses expect one reward key.
        totals = [field for field in layout.rewards if isinstance(field.spec, Total)]
        self._not_next = ["reward"] * len(totals)

        outcomes = {f.key[1:]: [f.spec] for f in layout.rewards + layout.flags if f not in totals}
        dones = {key: [Binary(own[0].shape, np.bool_)] for key, own in outcomes.items() if key[-1] in FLAGS}
        restarted = {key: dones["done",] for key in outcomes if key == RESTARTED[1:]}
        observations = self._own("observation", layout.observation_root, layout.observations)
        observations = {(self._names.get(key[0], key[0]), *key[1:]): own for key, own in observations.items()}
        roles: dict[str, Any] = {
            "observation": observations | {field.key: [field.spec] for field in layout.infos} | restarted,
            "action": self._own("action", layout.action_root, layout.actions),
            "state": {ENV_INDEX: [Categorical(engine.num_envs)]},
            "reward": {key: own for key, own in outcomes.items() if key not in dones | restarted},
            "done": dones,
        }
        self.specs = {role: composite(roles[role], layout.groups, engine.num_envs, device) for role in roles}
        self._flags = {flat_key(key): own[0].shape for key, own in (dones | restarted).items()}

    def actions(self, batch: TensorDictBase, rows: Rows) -> list[np.ndarray]:
        """Return the checked actions of `batch`, which is for the envs `rows`."""
        listed = self._engine.all_envs if rows is None else rows
        checked = []
        for check in self._engine.checks:
            value = batch.get(check.field.key, None)
            if value is None:
                raise self._lacking(batch, name(check.field.key))
            checked.append(check(value.tolist() if is_non_tensor(value) else as_numpy(value), listed))
        return checked

    def after_step(self, rows: Rows) -> Any:
        """Return what goes under "next" for the step that has just finished."""
        outputs = self._engine.part(pool_outputs)
        leaves = dict(zip(outputs.next_keys, outputs.tensors(outputs.next(rows)), strict=True))
        return self._batch(leaves, rows, self._not_next)

    def current(self, rows: Rows) -> Any:
        """Return the current observations, with no flag set."""
        outputs = self._engine.part(pool_outputs)
        count = self._engine.num_envs if rows is None else len(rows)
        arrays = outputs.inputs(rows) + [
            np.zeros((count, *shape), np.bool_) for shape in self._flags.values()
        ]
        leaves = dict(zip([*outputs.input_keys, *self._flags], outputs.tensors(arrays), strict=True))
        return self._batch(leaves, rows, RENAMED)

    def _batch(self, leaves: dict[Any, Any], rows: Rows, dropped: Iterable[str]) -> Any:
        for key in dropped:
            del leaves[key]
        for key in leaves.keys() & self._names if self._names else ():
            leaves[self._names[key]] = leaves.pop(key)
        outputs = self._engine.part(pool_outputs)
        return outputs.batch(leaves, outputs.size(rows), outputs.is_flat)

    def _own(self, role: str, root: Key, fields: list[Field]) -> dict[Key, list[Spec]]:
        trees = [getattr(description, role) for description in self._engine.descriptions]
        paths = {field.key: field.key[len(root) :] for field in fields}
        return {key: [tree[path] if path else tree for tree in trees] for key, path in paths.items()}

    def _lacking(self, batch: TensorDictBase, key: str) -> SchemaKeyError:
        present = [each if isinstance(each, str) else "/".join(each) for each in batch.keys(True, True)]
        near = suggestion(key, present).replace("Did you mean", "Is it misspelt as")
        schema = self._engine.schema
        return SchemaKeyError(plain(f"the input lacks the key {key!r}.{near}\n\n{schema}"), schema)


class TorchRLCodec(Codec):
    """Takes a TensorDict and its rows. Gives the rows that finished, in order, and what goes under "next"."""

    def __init__(self, batches: Batches, mode: int, remedies: Mapping[str, str]) -> None:
        self._batches, self.mode, self.remedies = batches, mode, remedies

    def encode(self, given: tuple[TensorDictBase, Rows]) -> Work:
        return Work(given[1], self._batches.actions(*given))

    def decode(self, rows: Rows) -> tuple[Rows, Any]:
        rows = None if rows is None else np.sort(rows)
        return rows, self._batches.after_step(rows)
