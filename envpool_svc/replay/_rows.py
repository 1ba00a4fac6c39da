"""The keys that the first write fixes, and conversion between TensorDicts, flat NumPy rows and JSON."""

from __future__ import annotations

import base64
import functools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensor_collection

from envpool_svc.common import plain, suggestion, table
from envpool_svc.errors import LimitError, Problem, SchemaKeyError, SpecError
from envpool_svc.pool.tensors import NUMPY_DTYPES, non_tensor, own_objects
from envpool_svc.protocol.marks import marks_of

Key = tuple[str, ...]
Rows = dict[Key, np.ndarray]
"""An array `[n, ...]` a key. Non-tensor entries have the dtype `object`."""

ENV_INDEX, STEP_COUNT = ("env_index",), ("step_count",)
REWARD, TERMINATED = ("next", "reward"), ("next", "terminated")
IS_INIT, RESTARTED, SKIPPED = ("is_init",), ("next", "restarted"), ("next", "skipped")
ENDINGS = (TERMINATED, ("next", "truncated"), ("next", "done"))
# Beside its keys, a write has each row's marks, and whether a row has a neighbour before it in a rollout.
MARKS, IN_SEQUENCE = ("", "marks"), ("", "in sequence")
MAX_ENVS = 2**20

_REQUIRED: tuple[Key, ...] = (ENV_INDEX, STEP_COUNT, REWARD, TERMINATED)
_ADDED_BY_SAMPLING = ("index", "weight", "discount")
_LEAF_TYPES = (torch.Tensor, NonTensorData, NonTensorStack)
_BY_NAME = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
# Types that NumPy lacks, such as bfloat16, are held as integers with the same bits.
_SAME_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Leaf(NamedTuple):
    """One row's shape and dtype for a key. The dtype of a non-tensor entry is None."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @property
    def stored(self) -> np.dtype:
        if self.dtype is None:
            return np.dtype(object)
        return NUMPY_DTYPES[self.dtype if self.dtype in NUMPY_DTYPES else _SAME_BITS[self.dtype.itemsize]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    def as_numbers(self, array: np.ndarray) -> np.ndarray:
        """Return stored values in a dtype that NumPy can compute with."""
        if self.dtype is None or self.dtype in NUMPY_DTYPES:
            return array
        return torch.from_numpy(array).view(self.dtype).float().numpy()

    def __str__(self) -> str:
        return f"{str(self.dtype or 'non-tensor').removeprefix('torch.')} {list(self.shape)}"


def name(key: Key) -> str:
    return plain("/".join(key))


class RowFormat:
    """The leaves of a transition, and the batch dimensions that each nested TensorDict adds.

    `pairs` maps each root key that also stands under `next`, with the same shape and dtype, to that twin.
    """

    def __init__(self, leaves: Mapping[Key, tuple[Any, ...]], nodes: dict[Key, tuple[int, ...]]) -> None:
        self.leaves = {key: Leaf(*leaf) for key, leaf in leaves.items()}
        self.nodes = nodes
        self.pairs = {
            key: ("next", *key)
            for key, leaf in self.leaves.items()
            # A reference to a value of 4 bytes would be no smaller than the value.
            if key[0] != "next" and leaves.get(("next", *key)) == leaf and leaf.nbytes > 4
        }
        paired = {*self.pairs, *self.pairs.values()}
        self.singles = [key for key in leaves if key not in paired]
        self._check()

    @classmethod
    def of(cls, transitions: TensorDictBase) -> RowFormat:
        nodes: dict[Key, tuple[int, ...]] = {}
        values = _entries(transitions, nodes)
        rank = transitions.batch_dims
        leaves = {key: _describe(value, rank) for key, value in values.items() if key != SKIPPED}
        return cls(leaves, {key: shape[rank:] for key, shape in nodes.items()})

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> RowFormat:
        leaves = {
            tuple(leaf["key"]): Leaf(tuple(leaf["shape"]), leaf["dtype"] and _BY_NAME[leaf["dtype"]])
            for leaf in saved["leaves"]
        }
        return cls(leaves, {tuple(node["key"]): tuple(node["shape"]) for node in saved["nodes"]})

    def to_json(self) -> dict[str, Any]:
        return {
            "leaves": [
                {"key": key, "shape": leaf.shape, "dtype": leaf.dtype and str(leaf.dtype)}
                for key, leaf in self.leaves.items()
            ],
            "nodes": [{"key": key, "shape": shape} for key, shape in self.nodes.items()],
        }

    def __str__(self) -> str:
        return table([[f"  {name(key)}", str(leaf)] for key, leaf in self.leaves.items()])

    @functools.cached_property
    def observations(self) -> list[Key]:
        """The root keys whose values a row takes over from the `next` of the row before it."""
        twins = [key for key, leaf in self.leaves.items() if self.leaves.get(("next", *key)) == leaf]
        return [key for key in twins if "observation" in key] or twins

    def flatten(self, transitions: TensorDictBase) -> Rows:
        """Return the rows of `[n]` or `[N, T]` transitions, without lost and skipped steps.

        They may share memory with the input. They also have `MARKS` and `IN_SEQUENCE`.
        """
        given = values = _entries(transitions, {})
        if not all(value.is_cpu for value in values.values() if isinstance(value, torch.Tensor)):
            # This waits for the device once, and not once for each key.
            values = _entries(transitions.cpu(), {})
        # A buffer saved by an earlier release may hold a key of this name, which is then the user's own.
        skipped = None if SKIPPED in self.leaves else values.pop(SKIPPED, None)
        if values.keys() != self.leaves.keys():
            raise self._mismatch(values)
        batch = transitions.batch_size
        rank, count = len(batch), batch.numel()
        rows = {}
        for key, leaf in self.leaves.items():
            value = values[key]
            is_as_stored = isinstance(value, torch.Tensor) and value.dtype is leaf.dtype
            array = _to_numpy(value) if is_as_stored else _converted(key, value, leaf, rank)
            if array.shape[rank:] != leaf.shape and _squeezed(array.shape[rank:]) != _squeezed(leaf.shape):
                raise _disagreement(key, leaf, _describe(value, rank))
            rows[key] = array if array.shape == (count, *leaf.shape) else array.reshape(count, *leaf.shape)
        envs = rows[ENV_INDEX]
        if envs.astype(np.uint64).max() >= MAX_ENVS:
            raise LimitError(
                f"env_index must be from 0 to {MAX_ENVS - 1}, but runs from {envs.min()} to {envs.max()}. "
                "Use `source` to keep the envs of several pools apart."
            )
        rows[MARKS], rows[IN_SEQUENCE] = marks_of(given[ENV_INDEX]), np.arange(count) % batch[1:].numel() > 0
        is_dropped = rows[RESTARTED].ravel() != 0 if RESTARTED in rows else np.zeros(count, bool)
        if skipped is not None:
            _require_flag(SKIPPED, _describe(skipped, rank))
            is_dropped |= _to_numpy(skipped).ravel() != 0
        if np.count_nonzero(is_dropped):
            rows[IN_SEQUENCE][1:] &= ~is_dropped[:-1]
            return {key: array[~is_dropped] for key, array in rows.items()}
        return rows

    def build(self, rows: Rows, batch: tuple[int, ...], device: torch.device) -> TensorDict:
        """Return `rows`, which it takes over, as a TensorDict. Keys outside the format join the root."""
        contents: dict[Key, dict[str, Any]] = {key: {} for key in self.nodes}
        # CUDA has read pageable memory by the time that `to` returns. Other backends may read it later.
        is_host, is_cuda = device.type == "cpu", device.type == "cuda"
        for key, array in rows.items():
            if len(batch) > 1:
                array = array.reshape(batch + array.shape[1:])
            leaf = self.leaves.get(key)
            if leaf is not None and leaf.dtype is None:
                contents[key[:-1]][key[-1]] = non_tensor(own_objects(array), array.ndim, device)
                continue
            tensor = torch.from_numpy(array)
            if leaf and leaf.dtype and leaf.dtype not in NUMPY_DTYPES and not tensor.is_floating_point():
                tensor = tensor.view(leaf.dtype)
            contents[key[:-1]][key[-1]] = tensor if is_host else tensor.to(device, non_blocking=is_cuda)
        for key in reversed(self.nodes):
            node = TensorDict(contents[key], batch + self.nodes[key], device=device, non_blocking=False)
            if key:
                contents[key[:-1]][key[-1]] = node
        return node

    def _check(self) -> None:
        for key in _REQUIRED:
            if key not in self.leaves:
                raise SchemaKeyError(
                    f"The transitions have no {name(key)!r}. Their keys are:\n{self}\n"
                    "Store transitions as the pool gives them: the first result of recv() or "
                    "step_and_maybe_reset(), or a rollout.",
                    str(self),
                )
        for key in (*self.leaves, *self.nodes):
            if key and key[0] in _ADDED_BY_SAMPLING:
                raise SchemaKeyError(
                    f"The transitions have the key {key[0]!r}, which sampling would overwrite. "
                    "Rename it, or leave it out with exclude().",
                    str(self),
                )
        for key in (ENV_INDEX, STEP_COUNT, IS_INIT, RESTARTED, *ENDINGS):
            if key in self.leaves:
                _require_flag(key, self.leaves[key])
        if self.leaves[REWARD].dtype not in NUMPY_DTYPES:
            raise _disagreement(REWARD, "a tensor with a NumPy dtype, such as float32", self.leaves[REWARD])

    def _mismatch(self, values: Mapping[Key, Any]) -> SchemaKeyError:
        missing = [name(key) for key in self.leaves if key not in values]
        unknown = [name(key) for key in values if key not in self.leaves]
        lines = [
            "The transitions' keys differ from those of the first write, so nothing was stored.",
            *(f"  Unknown key {key!r}.{suggestion(key, missing)}" for key in unknown),
            *(f"  Missing key {key!r}." for key in missing),
            f"The stored keys are:\n{self}",
            "Give every write the same keys: drop extra ones with exclude(), and fill in missing ones.",
        ]
        if carried := [key for key in values if key not in self.leaves and ("next", *key) in self.leaves]:
            lines.append(
                f"If {name(carried[0])!r} is a carried state, the first step had none. "
                "Have the policy set its initial value."
            )
        return SchemaKeyError("\n".join(lines), str(self))


def check_batch(transitions: Any) -> None:
    if not is_tensor_collection(transitions):
        raise TypeError(
            f"Expected a TensorDict of transitions, but got a {type(transitions).__name__}. "
            "Of the pair that recv() and step_and_maybe_reset() return, pass the first."
        )
    if transitions.batch_dims not in (1, 2):
        raise ValueError(
            f"Transitions must have the batch size [n] or [N, T], but have {list(transitions.batch_size)}. "
            "For a single one, use unsqueeze(0)."
        )


def _entries(node: Any, nodes: dict[Key, tuple[int, ...]], prefix: Key = ()) -> dict[Key, Any]:
    """Return the leaves under `node`, and add the batch size of each TensorDict to `nodes`, parents first."""
    nodes[prefix] = tuple(node.batch_size)
    values = {}
    for part, value in node.items():
        if isinstance(value, _LEAF_TYPES):
            values[(*prefix, part)] = value
        else:
            values.update(_entries(value, nodes, (*prefix, part)))
    return values


def _describe(value: Any, rank: int) -> Leaf:
    return Leaf(tuple(value.shape[rank:]), value.dtype if isinstance(value, torch.Tensor) else None)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _require_flag(key: Key, leaf: Leaf) -> None:
    if leaf.dtype not in NUMPY_DTYPES or _squeezed(leaf.shape):
        raise _disagreement(key, "one integer or flag a row", leaf)


def _disagreement(key: Key, expected: Leaf | str, found: Leaf) -> SpecError:
    return SpecError(
        f"The transitions have a bad value for {name(key)!r}, so nothing was stored.\n"
        f"  expected  {expected}\n  found     {found}\n"
        "The first write fixes the shape and dtype of each key's rows.",
        [Problem(name(key), str(expected), str(found), "input")],
    )


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype not in NUMPY_DTYPES:
        tensor = tensor.view(_SAME_BITS[tensor.dtype.itemsize])
    return tensor.numpy(force=True)


def _converted(key: Key, value: Any, leaf: Leaf, rank: int) -> np.ndarray:
    """Return non-tensor values as an array of copies, or a tensor in the leaf's dtype if it fits that."""
    if isinstance(value, torch.Tensor) and leaf.dtype is not None:
        cast = value.to(leaf.dtype)
        if value.is_floating_point():
            # Rounding is allowed, but overflow is not.
            fits = cast.is_floating_point() and torch.equal(
                cast.double().isfinite(), value.double().isfinite()
            )
        else:
            # The way back shows what was rounded off, and NumPy's comparison shows a changed sign.
            fits = np.array_equal(_to_numpy(cast.to(value.dtype)), _to_numpy(value)) and np.array_equal(
                leaf.as_numbers(_to_numpy(cast)), _to_numpy(value)
            )
        if fits:
            return _to_numpy(cast)
        if cast.is_floating_point() or not value.is_floating_point():
            raise _disagreement(key, f"values that {leaf} can hold", _describe(value, rank))
    elif not isinstance(value, torch.Tensor) and leaf.dtype is None:
        items = value.tolist()
        for _ in value.shape[1:]:
            items = [item for row in items for item in row]
        return own_objects(np.fromiter(items, object, len(items))).reshape(value.shape)
    raise _disagreement(key, leaf, _describe(value, rank))


@dataclass
class NewRows:
    """The rows of one write, whose indices run from `start`.

    Attributes:
        stored_nexts: takes a root key and the indices of earlier rows that no row follows yet. It returns an
            array, and where in it their values under `next` are.
    """

    row_format: RowFormat
    rows: Rows
    start: int
    stored_nexts: Callable[[Key, np.ndarray], tuple[np.ndarray, np.ndarray]]
    _answers: dict[tuple[Key, bytes, bytes], np.ndarray] = field(default_factory=dict, init=False)

    def repeats(self, key: Key, positions: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Return where the new rows at `positions` begin with the next values of the indices `earlier`."""
        # Linking and storing most often ask the same question.
        if (question := (key, positions.tobytes(), earlier.tobytes())) in self._answers:
            return self._answers[question]
        roots, equal, is_new = self.rows[key], np.empty(len(positions), bool), earlier >= self.start
        (new,), (old,) = is_new.nonzero(), (~is_new).nonzero()
        if len(new):
            equal[new] = _same(self.rows[("next", *key)], earlier[new] - self.start, roots, positions[new])
        if len(old):
            equal[old] = _same(*self.stored_nexts(key, earlier[old]), roots, positions[old])
        self._answers[question] = equal
        return equal


def _same(first: np.ndarray, at: np.ndarray, second: np.ndarray, other_at: np.ndarray) -> np.ndarray:
    """Return where `first[at]` has the bits of `second[other_at]`: NaN equals itself, and -0.0 is not 0.0."""
    if first.dtype == object:
        equal = np.frompyfunc(_same_object, 2, 1)(first[at], second[other_at]).astype(bool)
        return equal.all(axis=tuple(range(1, equal.ndim)))
    if first[:1].nbytes > 2048:
        # Row by row, so that a rollout of frames is not copied whole.
        pairs = zip(at.tolist(), other_at.tolist(), strict=True)
        return np.array([first[i].tobytes() == second[j].tobytes() for i, j in pairs], bool)
    left, right = first.take(at, axis=0), second.take(other_at, axis=0)
    if left.tobytes() == right.tobytes():
        return np.ones(len(at), bool)
    return (left.reshape(len(at), -1).view(np.uint8) == right.reshape(len(at), -1).view(np.uint8)).all(axis=1)


def _same_object(first: Any, second: Any) -> bool:
    if type(first) is type(second) and type(first) in (str, bytes):
        return bool(first == second)
    try:
        return json.dumps(_tagged(first)) == json.dumps(_tagged(second))
    except (TypeError, RecursionError):
        return False


def encode(rows: Rows) -> Rows:
    """Return `rows` with each non-tensor value as JSON bytes, so that loading it runs no code.

    Raises:
        TypeError: a value would not come back as it is.
    """
    encoded = dict(rows)
    for key, array in rows.items():
        if array.dtype == object:
            try:
                texts = (json.dumps(_tagged(value)).encode() for value in array.flat)
                encoded[key] = np.fromiter(texts, object, array.size).reshape(array.shape)
            except TypeError as error:
                raise TypeError(
                    f"Cannot save {name(key)!r}: it holds {error}. The non-tensor values that can be saved "
                    "are None, bool, int, float, str, bytes, NumPy arrays and scalars of numbers or text, "
                    "and lists, tuples, dicts, object arrays and Gymnasium graphs of those. "
                    "Convert it, or leave it out."
                ) from None
    return encoded


def decode(text: bytes) -> Any:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_tagged(item) for item in value]
    if kind is tuple:
        return {"tuple": [_tagged(item) for item in value]}
    if (kind.__module__, kind.__name__) == ("gymnasium.spaces.graph", "GraphInstance"):
        return {"graph": [_tagged(item) for item in value]}
    if kind is dict:
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is np.ndarray and value.dtype == object:
        return {"objects": [value.shape, [_tagged(item) for item in value.flat]]}
    if kind is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype.kind not in "biufcSU":
            raise TypeError(f"NumPy data of dtype {array.dtype}")
        fields = [array.dtype.str, array.shape, _tagged(array.tobytes())]
        return {"array" if kind is np.ndarray else "scalar": fields}
    raise TypeError(f"a value of type {kind.__qualname__}")


def _untagged(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    if tag in ("array", "scalar"):
        dtype, shape, data = content
        # `frombuffer` refuses object arrays.
        array = np.frombuffer(data, dtype).reshape(shape).copy()
        return array if tag == "array" else array[()]
    if tag == "objects":
        shape, items = content
        return np.fromiter(items, object, len(items)).reshape(shape)
    if tag == "graph":
        # Imported only here, because Gymnasium changes the warning filters and the environment.
        from gymnasium.spaces import GraphInstance

        return GraphInstance(*content)
    readers: dict[str, Any] = {"tuple": tuple, "dict": dict, "bytes": base64.b64decode}
    return readers[tag](content)
