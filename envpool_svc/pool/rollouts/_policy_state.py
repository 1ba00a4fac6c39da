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
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from envpool_svc.objects.code import is_module_namespace
from envpool_svc.objects.parts import LINKS, MISSING, SCALARS, attributes_of, items_of, refill, set_attribute

_NOT_ENTERED = (
    *(type, types.ModuleType, types.CodeType, enum.Enum, logging.Logger, io.IOBase, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.optim.Optimizer, torch.distributions.Distribution),
)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator, Iterator)
_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_WEIGHTS = ("_parameters", "_buffers")
_MAX_COPIED_BYTES = 64 << 20  # A larger array gets only a checksum, so any change in it counts as state.
_MAX_UNSUMMED_BYTES = 64 << 10
_CHECKSUM_WORDS = 512
_CONFIRMATIONS = 10  # A policy that is random by other means passes each with a chance of at most 1 in 4.
_MAX_TRIED_NAMES = 32

Path = tuple["_Part", Any] | None
"""How a value is reached: the part that holds it, and its key there. A namespace has the path None."""


class _Part(NamedTuple):
    """One mutable object of a policy, and its contents at one moment."""

    holder: Any
    path: Path
    read: Callable[[Any], Any]
    contents: Any  # A dict of entries, a copy of an array, or bytes that cannot be written back.


class PolicyState:
    """Remembers everything that can be reached from `roots`, by their names. It skips the ids `shared`."""

    def __init__(self, roots: dict[Any, Any], shared: Iterable[int]) -> None:
        self._seen = dict.fromkeys(shared)
        # Every torch module has a dozen empty containers. They are set aside, which is much quicker.
        self._empty: list[tuple[Any, Path]] = []
        self._parts = _walk([(roots, None)], self._seen, self._empty)

    def changed_names(self, trials: list[Callable[[], Any]]) -> list[str]:
        """Return the names of the state that has changed. This may leave the policy in any earlier state.

        Args:
            trials: each calls the policy with the same input and global generators, and returns its output.
        """
        changed, certain = [], []
        filled = [_Part(value, path, items_of, {}) for value, path in self._empty if value]
        for part in self._parts + filled:
            if not _is_same(part.contents, now := part.read(part.holder)) and (keys := _changes(part, now)):
                changed.append(part)
                certain += [_name(part, key) for key in keys if _is_state(part, now, key)]
        if certain or not changed:
            return list(dict.fromkeys(certain))
        return self._altering_output(changed, trials) or self._accumulating(changed, trials[-1])

    def _current(self, changed: list[_Part]) -> list[_Part]:
        """Return the changed parts as they are now, and then the parts of the new objects in them."""
        parts = [part._replace(contents=part.read(part.holder)) for part in changed]
        entries: list[tuple[Any, Path]] = [
            (value, (part, key))
            for part in parts
            if type(part.contents) is dict
            for key, value in part.contents.items()
        ]
        return parts + _walk(entries, dict(self._seen))

    def _altering_output(self, changed: list[_Part], trials: list[Callable[[], Any]]) -> list[str]:
        def output(trial: Callable[[], Any], *states: list[_Part]) -> dict[str, Any]:
            for part in (part for state in states for part in state):
                _write(part)
            return _leaves(_walk([([trial()], None)], {}))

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
                is_entry = key is not MISSING and key in after.contents
                contents = before.contents | {key: after.contents[key]} if is_entry else after.contents
                alone[_name(before, key)] = [after._replace(contents=contents), *used[len(changed) :]]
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


def _walk(start: list[tuple[Any, Path]], seen: dict[int, Any], empty: list[Any] | None = None) -> list[_Part]:
    """Return the parts that can be reached from `start`, each by a shortest path, and add them to `seen`.

    Empty containers go with their paths to `empty` instead, if that is given.
    """
    parts, queue = [], deque(start)
    readers: Any = functools.cache(_readers)
    while queue:
        value, path = queue.popleft()
        if id(value) in seen or (kind := type(value)) in SCALARS:
            continue
        seen[id(value)] = value  # Keeping the value keeps its id from being used again.
        if kind in _CONTAINERS and not value and path and empty is not None:
            empty.append((value, path))
            continue
        for read in readers(kind):
            parts.append(part := _Part(value, path, read, read(value)))
            if type(part.contents) is dict:
                queue += [
                    (each, (part, key)) for key, each in part.contents.items() if type(each) not in SCALARS
                ]
        if kind is types.FunctionType and not is_module_namespace(value.__globals__):
            seen[id(value.__builtins__)] = value
            queue.appendleft((value.__globals__, None))
    return parts


def _readers(kind: type) -> list[Callable[[Any], Any]]:
    """Return the functions that read what an object of this type holds."""
    if issubclass(kind, _NOT_ENTERED):
        return []
    if issubclass(kind, torch.Tensor | np.ndarray):
        return [_read_array]
    if issubclass(kind, _GENERATORS) and (kind.__dictoffset__ == 0 or issubclass(kind, random.Random)):
        return [_read_pickle]
    if hasattr(kind, "__dlpack__"):
        return [_read_nothing]  # An array of another library, such as JAX, cannot change, and may be large.
    readers: list[Any] = [items_of] if issubclass(kind, dict | list | tuple | deque | set | frozenset) else []
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if kind in LINKS or has_slots or (kind.__dictoffset__ and kind.__module__ != "collections"):
        readers.append(attributes_of)
    return readers or [_read_pickle]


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
    elif part.read is attributes_of:
        for name in now | contents:
            if now.get(name, MISSING) is not (value := contents.get(name, MISSING)):
                set_attribute(holder, name, value)
    elif part.read is items_of:
        refill(holder, contents)
    else:
        for index, value in contents.items():  # It is an array of objects.
            holder[index] = value


def _is_same(before: Any, now: Any) -> bool:
    if type(before) is dict:
        return len(before) == len(now) and all(map(operator.is_, before.values(), now.values()))
    if type(before) is np.ndarray and type(now) is np.ndarray:
        return before.shape == now.shape and before.tobytes() == now.tobytes()
    return type(before) is type(now) and before == now


def _changes(part: _Part, now: Any) -> list[Any]:
    """Return the keys of the entries that have changed. MISSING stands for the object as a whole."""
    if type(now) is not dict:
        return [MISSING]
    keys = []
    for key in part.contents | now:
        old, new = part.contents.get(key, MISSING), now.get(key, MISSING)
        is_equal = old is new or (type(old) is type(new) and _is_plain(old) and repr(old) == repr(new))
        # SB3 keeps its last distribution, and puts its modules in eval mode at every call.
        if not (is_equal or key == "training" or isinstance(new, torch.distributions.Distribution)):
            keys.append(key)
    is_resized = len(now) != len(part.contents) and part.read is items_of and part.path is not None
    return [MISSING] if keys and is_resized and not _is_state(part, now, keys[0]) else keys


def _is_state(part: _Part, now: Any, key: Any) -> bool:
    """Whether a change is state without a trial."""
    if key is MISSING:
        return type(part.contents) is bytes or _key(part.path and part.path[0].path) in _WEIGHTS
    old, new = part.contents.get(key), now.get(key)
    if _key(part.path) in _WEIGHTS:
        return old is not None
    return all(isinstance(each, numbers.Number) and not isinstance(each, bool) for each in (old, new))


def _is_plain(value: Any) -> bool:
    return type(value) in SCALARS or isinstance(value, np.generic | enum.Enum)


def _leaves(parts: list[_Part]) -> dict[str, Any]:
    """Return the numbers, texts and arrays in `parts`, by name."""
    found: dict[str, Any] = {}
    for part in parts:
        if type(part.contents) is dict:
            found |= {_name(part, key): v for key, v in part.contents.items() if _is_plain(v)}
        else:
            found[_name(part)] = _read_pickle(part.holder) if part.contents is None else part.contents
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


def _key(path: Path) -> Any:
    return path and path[1]


def _name(part: _Part, key: Any = MISSING) -> str:
    """Return the expression that reaches a part or one of its entries, such as `policy.net.running_mean`."""
    holder, path = part.holder, part.path
    if key is MISSING or type(holder) in LINKS:
        return _name(*path) if path else ""
    is_function = type(holder) is types.FunctionType
    if path is None or (is_function and key in holder.__code__.co_freevars):
        return str(key)
    if is_function and key not in vars(holder):
        return f"{_name(part)}'s default {key}"
    if path[1] in ("_modules", *_WEIGHTS):
        return f"{_name(path[0])}.{key}"
    return f"{_name(part)}.{key}" if part.read is attributes_of else f"{_name(part)}[{key!r}]"
