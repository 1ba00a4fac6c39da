"""TensorDicts to and from flat dicts of leaves. The only use of tensordict's private attributes."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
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


def _has_known_attributes() -> bool:
    """Whether the constructor sets just the attributes that the compiled functions below set and read."""
    leaf, size, device = torch.zeros(1), torch.Size([1]), torch.device("cpu")
    known = {"_tensordict": {"a": leaf}, "_batch_size": size, "_device": device}
    state = dict(vars(TensorDict({"a": leaf}, size, device=device)))
    state.pop("_validate_value_cached", None)  # In tensordict 0.8.0, `set` makes this when it is missing.
    # Some releases set the names of the dimensions on each instance. All have None for them on the class.
    is_same = {"_td_dim_names": None} | state == known | {"_td_dim_names": None}
    return is_same and type(state["_tensordict"]) is dict and getattr(TensorDict, "_td_dim_names", 0) is None


IS_DIRECT = _has_known_attributes()
"""Whether TensorDicts are made without their constructor, which costs twenty times as much."""

_ONLY_TENSORS = frozenset({torch.Tensor})
_code = functools.lru_cache(256)(compile)  # A worker needs the same functions anew for each rollout.
_STACKS_LISTS = minor_version(tensordict.__version__ or "") >= (0, 10)


@functools.lru_cache(256)
def builder(keys: tuple[FlatKey, ...]) -> Callable[[Sequence[Any], torch.Size, torch.device], TensorDict]:
    """Return a function that makes a TensorDict from one value for each key, with no checks and no copies."""
    lines: list[str] = []
    batch = add_tensordict(lines, {key: f"values[{at}]" for at, key in enumerate(keys)})
    return compiled("values, size, device", [*lines, f"return {batch}"])


def add_tensordict(lines: list[str], leaves: Mapping[FlatKey, str]) -> str:
    """Add the lines of code that make a TensorDict, and return the name of its variable.

    `leaves` has an expression for each key. The code also reads the variables `size` and `device`.
    """

    def add_branch(tree: dict[str, Any]) -> str:
        parts = [f"{name!r}: {add_branch(p) if type(p) is dict else leaves[p]}" for name, p in tree.items()]
        branch, entries = f"branch{len(lines)}", f"{{{', '.join(parts)}}}"
        if IS_DIRECT:
            lines.append(f"{branch} = new(TensorDict)")
            lines.append(f"{branch}._tensordict = {entries}")
            lines.append(f"{branch}._batch_size = size")
            lines.append(f"{branch}._device = device")
        else:
            lines.append(f"{branch} = TensorDict({entries}, size, device=device)")
        return branch

    return add_branch(_tree(leaves))


def add_reader(lines: list[str], keys: Sequence[FlatKey]) -> None:
    """Add lines of code that return None unless `batch` is a TensorDict of tensors with just these keys.

    They set `leaf0`, `leaf1` and so on, `size`, `device`, and `leaves`, which may be the batch's own dict.
    """

    def read_branch(branch: str, tree: dict[str, Any]) -> str:
        entries = f"entries{len(lines)}"
        lines.append(f"if type({branch}) is not TensorDict: return None")
        lines.append(f"{entries} = " + (f"{branch}._tensordict" if IS_DIRECT else f"dict({branch}.items())"))
        lines.append(f"if len({entries}) != {len(tree)}: return None")
        for name, part in tree.items():
            entry = f"{entries}.get({name!r})"
            if type(part) is dict:
                read_branch(entry, part)
            else:
                lines.append(f"if type(leaf{keys.index(part)} := {entry}) is not Tensor: return None")
        return entries

    leaves = read_branch("batch", _tree(keys))
    if tuple in map(type, keys):
        pairs = (f"{flat_key(tuple(map(str, path(key))))!r}: leaf{at}" for at, key in enumerate(keys))
        leaves = f"{{{', '.join(pairs)}}}"
    owner = "batch._" if IS_DIRECT else "batch."
    lines.append(f"leaves, size, device = {leaves}, {owner}batch_size, {owner}device")


def _tree(keys: Iterable[FlatKey]) -> dict[str, Any]:
    """Return nested dicts that hold each key at the end of its path."""
    tree: dict[str, Any] = {}
    for key in keys:
        *branches, name = map(str, path(key))
        functools.reduce(lambda branch, part: branch.setdefault(part, {}), branches, tree)[name] = key
    return tree


def compiled(parameters: str, lines: list[str], **names: Any) -> Any:
    """Return a function made from straight-line code, as `dataclasses` does it. `names` are its globals.

    Keys must enter the code only as the `repr` of a string.
    """
    names |= {"__name__": __name__, "TensorDict": TensorDict, "Tensor": torch.Tensor, "new": object.__new__}
    exec(_code(f"def function({parameters}):\n    " + "\n    ".join(lines), "<string>", "exec"), names)
    # Taking it out of its own globals leaves no reference cycle, which would keep a table mapped.
    return names.pop("function")


def nest(leaves: Leaves, size: torch.Size, device: torch.device) -> TensorDict:
    """Return the TensorDict of `leaves`, whose keys may be nested and whose values may be object arrays."""
    values = list(leaves.values())
    if np.ndarray in map(type, values):
        values = [
            non_tensor(each, len(size), device) if type(each) is np.ndarray else each for each in values
        ]
    return builder(tuple(leaves))(values, size, device)


def grouped(batch: TensorDict, groups: Mapping[Key, tuple[int, ...]]) -> TensorDict:
    """Give each of the layout's `groups` its own dimensions, at the root and under "next". Return `batch`."""
    for key, shape in groups.items():
        size = batch.batch_size + shape
        for group in (batch.get(key, None), batch.get(("next", *key), None)):
            # A key that the caller has put in the group need not have a row for each agent.
            if group is not None and all(leaf.shape[: len(size)] == size for leaf in flatten(group).values()):
                group.batch_size = size
    return batch


def flatten(batch: TensorDictBase) -> Leaves:
    """Return the leaves of a batch with one dimension. Do not change the dict: it may be the batch's own."""
    entries: Any = batch._tensordict if type(batch) is TensorDict and IS_DIRECT else dict(batch.items())
    if _ONLY_TENSORS.issuperset(map(type, entries.values())):
        return entries
    leaves: Leaves = {}
    for name, value in entries.items():
        if type(value) is torch.Tensor:
            leaves[name] = value
        elif type(value) is not TensorDict and is_non_tensor(value):
            leaves[name] = _objects(value)
        elif type(value) is TensorDict or is_tensor_collection(value):
            for key, leaf in flatten(value).items():
                leaves[(name, key) if type(key) is str else (name, *key)] = leaf
        else:
            leaves[name] = value
    return leaves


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
