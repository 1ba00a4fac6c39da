"""A pool's fields as TorchRL's specs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torchrl import data

from envpool_svc.envs.internal import OneHot
from envpool_svc.protocol import Key
from envpool_svc.specs import Binary, Categorical, MultiCategorical, NonTensor, Spec
from envpool_svc.specs.internal import Ranged


def composite(
    fields: Mapping[Key, Sequence[Spec]],
    groups: Mapping[Key, tuple[int, ...]],
    rows: int,
    device: torch.device,
) -> data.Composite:
    """Return the spec of a batch. `fields` has, for each key, the spec of each env or one for all."""
    made = data.Composite(shape=(rows,), device=device)
    for key, specs in fields.items():
        for depth in range(1, len(key)):
            if key[:depth] not in made.keys(True):
                shape = (*made[key[: depth - 1]].shape,) if depth > 1 else (rows,)
                shape = (rows, *groups[key[:depth]]) if key[:depth] in groups else shape
                made[key[:depth]] = data.Composite(shape=shape, device=device)
        made[key] = _batch(specs, rows, device)
    return made


def _batch(specs: Sequence[Spec], rows: int, device: torch.device) -> data.TensorSpec:
    first = specs[0]
    if isinstance(first, NonTensor):
        example = first.zero() if first.space is not None else first.example
        return data.NonTensor((rows,), device, example_data=example)
    shape = torch.Size((rows, *first.shape))
    options = {"shape": shape, "dtype": torch.from_numpy(np.empty(0, first.dtype)).dtype, "device": device}
    if all(spec is first or spec == first for spec in specs):
        specs = [first]
        match first:
            case OneHot() if len(first.sizes) == 1:
                return data.OneHot(first.sizes[0], **options)
            case OneHot():
                return data.MultiOneHot(first.sizes, **options)
            case Categorical() if first.start == 0:
                return data.Categorical(first.n, **options)
            case MultiCategorical() if first.shape and not first.start.any():
                return data.MultiCategorical(torch.tensor(first.nvec), **options)
            case Binary() if first.shape and first.dtype != np.bool_:
                return data.Binary(**options)
            case Binary():
                return data.Categorical(2, **options)
    ranged = [spec for spec in specs if isinstance(spec, Ranged)]
    if len(ranged) < len(specs):
        return data.Unbounded(**options)
    # This also serves for choices that do not start at 0, or that differ between the envs.
    low = torch.from_numpy(np.stack([spec.low for spec in ranged])).expand(shape).clone()
    high = torch.from_numpy(np.stack([spec.high for spec in ranged])).expand(shape).clone()
    return data.Bounded(low, high, **options)
