"""TensorDicts to and from flat dicts of leaves. The only use of tensordict's private attributes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensordict
import torch
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
    is_tensor_collection,
)

from envpool_svc.common import minor_version
from envpool_svc.protocol import Key

FlatKey = str | tuple[str, ...]
"""A string at the root, and a tuple below it. Strings are what makes the common batch cheap to build."""

Leaves = dict[FlatKey, Any]
"""Tensors, and object arrays for what is not a tensor."""


def flat_key(key: Key) -> FlatKey:
    """Return the flat form of a key."""
    return key[0] if len(key) == 1 else key


def path(key: FlatKey) -> Key:
    """Return a flat key as a tuple."""
    return (key,) if isinstance(key, str) else key


def assemble_directly(entries: dict[Any, Any], size: torch.Size, device: torch.device) -> TensorDict:
    """Return a TensorDict that takes over `entries`, at a twentieth of the constructor's cost."""
    made = _new(TensorDict)
    made._tensordict, made._batch_size, made._device, made._td_dim_names = entries, size, device, None
    return made


def assemble_publicly(entries: dict[Any, Any], size: torch.Size, device: torch.device) -> TensorDict:
    """The same through the constructor, for a tensordict release with other attributes."""
    return TensorDict(entries, size, device=device)


def _has_known_attributes() -> bool:
    size, device = torch.Size([1]), torch.device("cpu")
    state = vars(assemble_publicly({"a": torch.zeros(1)}, size, device))
    same = state.keys() == vars(assemble_directly({}, size, device)).keys()
    return same and type(state["_tensordict"]) is dict


_ONLY_TENSORS = frozenset({torch.Tensor})
_new = object.__new__
# The tests have passed with the direct way on these releases. Any other takes the public way.
_VERIFIED: tuple[tuple[int, ...], ...] = ((0, 15), (0, 16))
_VERSION = minor_version(tensordict.__version__ or "")
_IS_KNOWN = _VERSION in _VERIFIED and _has_known_attributes()
_STACKS_LISTS = _VERSION >= (0, 10)
assemble = assemble_directly if _IS_KNOWN else assemble_publicly


def nest(leaves: Leaves, size: torch.Size, device: torch.device) -> TensorDict:
    """Return the TensorDict of `leaves`, whose keys may be nested and whose values may be object arrays."""
    values = list(leaves.values())
    if np.ndarray in map(type, values):
        values = [
            non_tensor(each, len(size), device) if type(each) is np.ndarray else each for each in values
        ]
    for places in _branches(tuple(leaves)):
        entries = {}
        for name, at in places:
            entries[name] = values[at]
        values.append(assemble(entries, size, device))
    return values[-1]


@functools.lru_cache(256)
def _branches(keys: tuple[FlatKey, ...]) -> list[list[tuple[str, int]]]:
    """Return each branch's names and the places of their values, in a list of leaves and then branches."""
    found: list[list[tuple[str, int]]] = []

    def add(paths: list[tuple[Key, int]]) -> int:
        places = [(key[0], at) for key, at in paths if len(key) == 1]
        for name in dict.fromkeys(key[0] for key, _ in paths if len(key) > 1):
            places.append(
                (name, add([(key[1:], at) for key, at in paths if len(key) > 1 and key[0] == name]))
            )
        found.append(places)
        return len(keys) + len(found) - 1

    add([(path(key), at) for at, key in enumerate(keys)])
    return found


def grouped(batch: TensorDict, groups: Mapping[Key, tuple[int, ...]]) -> TensorDict:
    """Give each of the layout's `groups` its own dimensions, at the root and under "next". Return `batch`."""
    for key, shape in groups.items():
        size = batch.batch_size + shape
        for group in (batch.get(key, None), batch.get(("next", *key), None)):
            # A key that the caller has put in the group need not have a row for each agent.
            if group is not None and all(
                leaf.shape[: len(size)] == size for leaf in flatten(group)[0].values()
            ):
                group.batch_size = size
    return batch


def flatten(batch: TensorDictBase) -> tuple[Leaves, bool]:
    """Return the leaves of a batch with one dimension, and whether all are tensors at its root.

    Do not change the dict: it may be the batch's own.
    """
    entries: Any = batch._tensordict if type(batch) is TensorDict and _IS_KNOWN else dict(batch.items())
    if _ONLY_TENSORS.issuperset(map(type, entries.values())):
        return entries, True
    leaves: Leaves = {}
    for name, value in entries.items():
        if type(value) is torch.Tensor:
            leaves[name] = value
        elif type(value) is not TensorDict and is_non_tensor(value):
            leaves[name] = _objects(value)
        elif type(value) is TensorDict or is_tensor_collection(value):
            for key, leaf in flatten(value)[0].items():
                leaves[(name, key) if type(key) is str else (name, *key)] = leaf
        else:
            leaves[name] = value
    return leaves, False


def own_objects(objects: np.ndarray) -> np.ndarray:
    """Return a copy of an object array that shares nothing mutable with it."""
    copies = (item if type(item) is str else copy.deepcopy(item) for item in objects.flat)
    return np.fromiter(copies, object, objects.size).reshape(objects.shape)


def _objects(entry: Any) -> np.ndarray:
    # Before 0.10, tensordict makes a list of objects into one array, and gives every row the whole of it.
    was_list = not _STACKS_LISTS and type(entry) is NonTensorData and _has_an_object_per_row(entry)
    content = entry.data.tolist() if was_list else entry.tolist()
    # In a batch with no batch size, an entry may be one object and not a list of rows.
    rows = content if isinstance(content, list | np.ndarray) else [content]
    return np.fromiter(rows, object, len(rows))


def _has_an_object_per_row(entry: Any) -> bool:
    data = entry.data
    return type(data) is np.ndarray and data.dtype.kind in "OSU" and data.shape[:1] == entry.batch_size


def non_tensor(objects: np.ndarray, dims: int, device: torch.device) -> Any:
    """Return an object array as an entry with `dims` batch dimensions, which holds one value a row."""
    if dims > 1:
        return NonTensorStack(*(non_tensor(row, dims - 1, device) for row in objects))
    if not len(objects):
        return NonTensorData(None, batch_size=[0], device=device)
    return NonTensorStack(*(NonTensorData(item, batch_size=[], device=device) for item in objects))
