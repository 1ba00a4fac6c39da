"""Finds the state that a policy has changed in a worker, which would be lost with the worker's copy.

A changed number, generator, parameter or buffer is state. Any other change is put to a trial: it is state if
it alters the output for the same input, or if it goes on changing while the input stays the same.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import io
import logging
import numbers
import operator
import pickle
import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_NOT_ENTERED = (
    *(type, types.ModuleType, types.CodeType, enum.Enum, logging.Logger, io.IOBase, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.optim.Optimizer, torch.distributions.Distribution),
)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator, Iterator)
# These types keep what they hold in attributes that `vars` does not show.
_LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_WEIGHTS = ("_parameters", "_buffers")
_MAX_COPIED_BYTES = 64 << 20  # A larger array gets only a checksum, so any change in it counts as state.
_MAX_UNSUMMED_BYTES = 64 << 10
_CHECKSUM_WORDS = 512
_CONFIRMATIONS = 10  # A policy that is random by other means passes each with a chance of at most 1 in 4.
_MAX_TRIED_NAMES = 32
_ABSENT = object()

Path = tuple[Any, str, Any]
"""How a value is reached: the path of its holder or None, a format for the last step, and that step's key."""


class _Part(NamedTuple):
    """One mutable object of a policy, and its contents at one moment."""

    holder: Any
    path: Path
    step: str  # The format of a step from this object to one of its entries.
    read: Callable[[Any], Any]
    contents: Any  # A dict of entries, a copy of an array, or bytes that cannot be written back.


class PolicyState:
    """Remembers everything that can be reached from `roots`, by their names. It skips the ids `shared`."""

    def __init__(self, roots: dict[Any, Any], shared: Iterable[int]) -> None:
        self._seen = dict.fromkeys(shared)
        # Every torch module has a dozen empty containers. They are set aside, which is much quicker.
        self._empty: list[tuple[Any, Path]] = []
        self._parts = _walk([(roots, (None, "", ""))], self._seen, "{}", self._empty)

    def changed_names(self, trials: list[Callable[[], Any]]) -> list[str]:
        """Return the names of the state that has changed. This may leave the policy in any earlier state.

        Args:
            trials: each calls the policy with the same input and global generators, and returns its output.
        """
        changed, certain = [], []
        filled = [
            _walk([(type(value)(), path)], {})[0]._replace(holder=value)
            for value, path in self._empty
            if value
        ]
        for part in self._parts + filled:
            if not _is_same(part.contents, now := part.read(part.holder)) and (keys := _changes(part, now)):
                changed.append(part)
                certain += [_name(_path(part, key)) for key in keys if _is_state(part, now, key)]
        if certain or not changed:
            return certain
        return self._altering_output(changed, trials) or self._accumulating(changed, trials[-1])

    def _current(self, changed: list[_Part]) -> list[_Part]:
        """Return the changed parts as they are now, and then the parts of the new objects in them."""
        parts = [part._replace(contents=part.read(part.holder)) for part in changed]
        entries = [
            (value, (part.path, part.step, key))
            for part in parts
            if type(part.contents) is dict
            for key, value in part.contents.items()
        ]
        return parts + _walk(entries, dict(self._seen))

    def _altering_output(self, changed: list[_Part], trials: list[Callable[[], Any]]) -> list[str]:
        def output(trial: Callable[[], Any], *states: list[_Part]) -> dict[str, Any]:
            for part in (part for state in states for part in state):
                _write(part)
            return _leaves(_walk([([trial()], (None, "", ""))], {}))

        def difference(trial: Callable[[], Any], *states: list[_Part]) -> set[str]:
            fresh = output(trial, changed)
            names = _differing(fresh, output(trial, *states), exactly=False)
            for _ in range(_CONFIRMATIONS):
                if names:
                    names -= _differing(fresh, output(trial, changed), exactly=False)
                    names &= _differing(fresh, output(trial, *states), exactly=False)
            return names

        used = self._current(changed)
        if not (trial := next((trial for trial in trials if difference(trial, used)), None)):
            return []
        # To tell state from the scratch values beside it, try each change by itself.
        alone = {}
        for before, after in zip(changed, used, strict=False):
            for key in _changes(before, after.contents):
                is_entry = key is not _ABSENT and key in after.contents
                contents = before.contents | {key: after.contents[key]} if is_entry else after.contents
                alone[_name(_path(before, key))] = [after._replace(contents=contents), *used[len(changed) :]]
        tried = list(alone)[:_MAX_TRIED_NAMES]
        return [name for name in tried if difference(trial, changed, alone[name])] or tried

    def _accumulating(self, changed: list[_Part], trial: Callable[[], Any]) -> list[str]:
        """Return the values that a second equal call changes again, as a counter or a running mean does."""

        def after_two_calls() -> list[dict[str, Any]]:
            for part in changed:
                _write(part)
            return [(trial(), _leaves(self._current(changed)))[1] for _ in range(2)]

        once, twice = after_two_calls()
        names = _differing(once, twice) & once.keys() & twice.keys()
        for _ in range(_CONFIRMATIONS):
            if names:
                names.difference_update(*map(_differing, (once, twice), after_two_calls()))
        return sorted(names)


def _walk(
    start: list[tuple[Any, Path]],
    seen: dict[int, Any],
    first_step: str = "[{!r}]",
    empty: list[Any] | None = None,
) -> list[_Part]:
    """Return the parts that can be reached from `start`, each by a shortest path, and add them to `seen`.

    Empty containers go with their paths to `empty` instead, if that is given.
    """
    parts, queue, kinds = [], deque(start), {}

    def add(holder: Any, path: Path, step: str, read: Callable[[Any], Any]) -> None:
        parts.append(_Part(holder, path, step, read, contents := read(holder)))
        if type(contents) is dict:
            for key, value in contents.items():
                if type(value) not in SCALARS:
                    queue.append((value, (path, step, key)))

    while queue:
        value, path = queue.popleft()
        if id(value) in seen or type(value) in SCALARS:
            continue
        seen[id(value)] = value  # Keeping the value keeps its id from being used again.
        if (kind := type(value)) in _CONTAINERS and not value and empty is not None:
            empty.append((value, path))
            continue
        if kind not in kinds:
            kinds[kind] = _readers(kind)
        for step, read in kinds[kind]:
            add(value, path, first_step if path[0] is None else step, read)
        if kind is types.FunctionType:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if id(cell) not in seen:
                    seen[id(cell)] = cell
                    add(cell, ((None, "", ""), "{}", name), "", _read_cell)
            if not is_module_namespace(names := value.__globals__) and id(names) not in seen:
                seen[id(names)] = names
                add(names, (None, "", ""), "{}", _read_globals)
    return parts


def is_module_namespace(names: dict[str, Any]) -> bool:
    """Whether these globals are those of a module that has been imported."""
    return getattr(sys.modules.get(names.get("__name__", "")), "__dict__", None) is names


def _readers(kind: type) -> list[tuple[str, Callable[[Any], Any]]]:
    """Return how to read what an object of this type holds, each with the format of a step to an entry."""
    if issubclass(kind, _NOT_ENTERED):
        return []
    if issubclass(kind, torch.Tensor | np.ndarray):
        return [("[{}]", _read_array)]
    if issubclass(kind, _GENERATORS) and (kind.__dictoffset__ == 0 or issubclass(kind, random.Random)):
        return [("", _read_pickle)]
    if kind in _LINKS:
        return [("", lambda value: {name: getattr(value, name) for name in _LINKS[kind]})]
    if kind is types.FunctionType:
        return [("'s default {}", _read_defaults), (".{}", _read_attributes)]
    readers: list[tuple[str, Callable[[Any], Any]]] = []
    if issubclass(kind, dict):
        readers.append(("[{!r}]", dict.copy if kind is dict else lambda value: dict(dict.items(value))))
    elif issubclass(kind, list | tuple | deque | set | frozenset):
        readers.append(("[{}]", lambda value: dict(enumerate(value))))
    if kind.__dictoffset__ and kind.__module__ != "collections":
        readers.append((".{}", _read_attributes))
    if any(vars(base).get("__slots__") for base in kind.__mro__):
        readers.append((".{}", _read_slots))
    # An array of another library, such as JAX, cannot change, and may be large.
    return [("", _read_nothing)] if hasattr(kind, "__dlpack__") else readers or [("", _read_pickle)]


def _read_attributes(value: Any) -> dict[str, Any]:
    return dict(object.__getattribute__(value, "__dict__"))


def _read_globals(names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if not name.startswith("__")}


def _read_defaults(function: types.FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def _read_cell(cell: types.CellType) -> dict[str, Any]:
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def _read_slots(value: Any) -> dict[str, Any]:
    found = {}
    for base in type(value).__mro__:
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def _read_nothing(value: Any) -> None:
    return None


def _read_pickle(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value.get_state().numpy() if isinstance(value, torch.Generator) else value)
    except Exception:
        return None


def _read_array(value: Any) -> Any:
    is_parameter = isinstance(value, torch.nn.Parameter)
    try:
        is_copied = not is_parameter and value.nbytes <= _MAX_COPIED_BYTES
        if isinstance(value, torch.Tensor):
            # NumPy lacks bfloat16. Calling `numpy` on the tensor itself would forbid resizing it.
            value = value.detach()
            value = value.float() if value.dtype is torch.bfloat16 else value.clone() if is_copied else value
            array = value.numpy(force=True)
        elif value.dtype.hasobject:
            return dict(np.ndenumerate(value))
        else:
            array = np.array(value) if is_copied else np.asarray(value)
    except (RuntimeError, TypeError, ValueError):
        return None  # The tensor is sparse, quantized or not yet initialized.
    if is_copied:
        return array
    if array.nbytes <= _MAX_UNSUMMED_BYTES:
        return array.tobytes()
    data = array.ravel("K").view(np.uint8)
    words = data[: len(data) - len(data) % (8 * _CHECKSUM_WORDS)].view(np.uint64)
    return words.reshape(-1, _CHECKSUM_WORDS).sum(1).tobytes() + data[words.nbytes :].tobytes()


def _write(part: _Part) -> None:
    """Give an object the contents that it had, as far as it lets itself be written."""
    holder, contents = part.holder, part.contents
    if contents is None or type(contents) is bytes or _is_same(contents, now := part.read(holder)):
        return
    if isinstance(holder, torch.Tensor) and part.read is _read_array:
        # A tensor that was expanded cannot be written, but the one that it is a view of can.
        with torch.inference_mode(), contextlib.suppress(RuntimeError):
            holder.resize_(contents.shape) if holder.shape != contents.shape else None
            holder.copy_(torch.from_numpy(contents))
    elif type(contents) is np.ndarray:
        with contextlib.suppress(ValueError):
            holder[...] = contents
    elif part.read in (_read_attributes, _read_slots, _read_cell):
        for name in now.keys() - contents.keys():
            object.__delattr__(holder, name)
        for name, value in contents.items():
            if now.get(name, _ABSENT) is not value:
                object.__setattr__(holder, name, value)
    elif isinstance(holder, dict | np.ndarray):
        for key in now.keys() - contents.keys():
            del holder[key]  # type: ignore[union-attr]
        for key, value in contents.items():
            holder[key] = value
    elif isinstance(holder, list | deque | set):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents.values())


def _is_same(before: Any, now: Any) -> bool:
    if type(before) is dict:
        return len(before) == len(now) and all(map(operator.is_, before.values(), now.values()))
    if type(before) is np.ndarray and type(now) is np.ndarray:
        return before.shape == now.shape and before.tobytes() == now.tobytes()
    return type(before) is type(now) and before == now


def _changes(part: _Part, now: Any) -> list[Any]:
    """Return the keys of the entries that have changed. _ABSENT stands for the object as a whole."""
    if type(now) is not dict:
        return [_ABSENT]
    keys = []
    for key in part.contents | now:
        old, new = part.contents.get(key, _ABSENT), now.get(key, _ABSENT)
        is_equal = old is new or (type(old) is type(new) and _is_plain(old) and repr(old) == repr(new))
        # SB3 keeps its last distribution, and puts its modules in eval mode at every call.
        if not (is_equal or key == "training" or isinstance(new, torch.distributions.Distribution)):
            keys.append(key)
    is_resized = len(now) != len(part.contents) and part.step.startswith("[")
    return [_ABSENT] if keys and is_resized and not _is_state(part, now, keys[0]) else keys


def _is_state(part: _Part, now: Any, key: Any) -> bool:
    """Whether a change is state without a trial."""
    if key is _ABSENT:
        return type(part.contents) is bytes or (part.path[0] is not None and part.path[0][2] in _WEIGHTS)
    old, new = part.contents.get(key), now.get(key)
    if part.path[2] in _WEIGHTS:
        return old is not None
    return all(isinstance(each, numbers.Number) and not isinstance(each, bool) for each in (old, new))


def _is_plain(value: Any) -> bool:
    return type(value) in SCALARS or isinstance(value, np.generic | enum.Enum)


def _leaves(parts: list[_Part]) -> dict[str, Any]:
    """Return the numbers, texts and arrays in `parts`, by name."""
    found: dict[str, Any] = {}
    for part in parts:
        if type(part.contents) is dict:
            found |= {_name(_path(part, key)): v for key, v in part.contents.items() if _is_plain(v)}
        else:
            found[_name(part.path)] = _read_pickle(part.holder) if part.contents is None else part.contents
    return found


def _differing(first: dict[str, Any], second: dict[str, Any], exactly: bool = True) -> set[str]:
    def is_equal(one: Any, other: Any) -> bool:
        if _is_same(one, other):
            return True
        # A cached result may have been computed in a batch of another size, which rounds differently.
        one, other = np.asarray(one), np.asarray(other)
        are_floats = one.dtype.kind == other.dtype.kind == "f" and one.shape == other.shape
        tolerances = (0.0, 0.0) if exactly else (1e-4, 1e-6)
        return are_floats and np.allclose(one, other, *tolerances, equal_nan=True)

    return {name for name in first | second if not is_equal(first.get(name), second.get(name))}


def _path(part: _Part, key: Any) -> Path:
    return part.path if key is _ABSENT else (part.path, part.step, key)


def _name(path: Path) -> str:
    """Return the expression that reaches a value, such as `policy.net.running_mean`."""
    holder, step, key = path
    if holder is None:
        return ""
    if holder[2] in ("_modules", *_WEIGHTS):
        return f"{_name(holder[0])}.{key}"
    return _name(holder) + step.format(key)
