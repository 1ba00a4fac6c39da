"""Finds the state that a policy has changed in a worker, which would be lost with the worker's copy.

A changed number, generator, parameter or buffer is state. Any other change is put to a trial: it is state if
it alters the output for the same input, or if it goes on changing while the input stays the same.
"""

from __future__ import annotations

import builtins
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
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from envpool_svc.objects.code import is_module_namespace
from envpool_svc.objects.parts import CONTAINERS, LINKS, MISSING, SCALARS, Reached, parts_of, walk, with_parts

_NOT_ENTERED = (
    *(type, types.ModuleType, types.CodeType, enum.Enum, logging.Logger, io.IOBase, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.optim.Optimizer, torch.distributions.Distribution),
)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator, Iterator)
_OFTEN_EMPTY = frozenset({dict, OrderedDict, set})
_WEIGHTS = ("_parameters", "_buffers")
_MAX_COPIED_BYTES = 64 << 20  # A larger array gets only a checksum, so any change in it counts as state.
_MAX_UNSUMMED_BYTES = 64 << 10
_CHECKSUM_WORDS = 512
_CONFIRMATIONS = 10  # A policy that is random by other means passes each with a chance of at most 1 in 4.
_MAX_TRIED_NAMES = 32


class _Part(NamedTuple):
    """One object of a policy, and its contents at one moment."""

    reached: Reached
    contents: Any  # What `parts_of` returns, a copy of an array, bytes that cannot be written back, or None.

    def name(self, key: Any = MISSING) -> str:
        """Return the expression that reaches the object, or one of its entries."""
        return (self.reached if key is MISSING else Reached(None, key, self.reached)).expression()


class PolicyState:
    """Remembers everything that can be reached from `roots`, by their names. It skips the ids `shared`."""

    def __init__(self, roots: dict[Any, Any], shared: Iterable[int]) -> None:
        self._known = {id(vars(builtins)), *shared}
        # Every torch module has a dozen empty containers. They are set aside, which is twice as quick.
        self._empty: list[tuple[Any, Any, Reached]] = []
        self._parts = _read_all([("", roots)], self._known, self._empty)

    def changed_names(self, trials: list[Callable[[], Any]]) -> list[str]:
        """Return the names of the state that has changed. This may leave the policy in any earlier state.

        Args:
            trials: each calls the policy with the same input and global generators, and returns its output.
        """
        changed, certain = [], []
        filled = {id(each[0]): _Part(Reached(*each), {}) for each in self._empty[::-1] if each[0]}
        for part in [*self._parts, *filled.values()]:
            if not _is_same(part.contents, now := _read(part.reached.value)) and (
                keys := _changes(part, now)
            ):
                changed.append(part)
                certain += [part.name(key) for key in keys if _is_state(part, now, key)]
        if certain or not changed:
            return list(dict.fromkeys(certain))
        self._known.update(id(part.reached.value) for part in self._parts)
        return self._altering_output(changed, trials) or self._accumulating(changed, trials[-1])

    def _current(self, changed: list[_Part]) -> list[_Part]:
        """Return the changed parts as they are now, and then the parts of the new objects in them."""
        return _read_all([(part.name(), part.reached.value) for part in changed], self._known)

    def _altering_output(self, changed: list[_Part], trials: list[Callable[[], Any]]) -> list[str]:
        def output(trial: Callable[[], Any], state: list[_Part]) -> dict[str, Any]:
            _restore(state)
            return _leaves(_read_all([("output", [trial()])]))

        def is_altered(trial: Callable[[], Any], state: list[_Part]) -> bool:
            fresh = output(trial, changed)
            names = _differing(fresh, output(trial, state), exactly=False)
            for _ in range(_CONFIRMATIONS):
                if names:
                    names -= _differing(fresh, output(trial, changed), exactly=False)
                    names &= _differing(fresh, output(trial, state), exactly=False)
            return bool(names)

        used = self._current(changed)
        if not (trial := next((trial for trial in trials if is_altered(trial, used)), None)):
            return []
        # To tell state from the scratch values beside it, try each change by itself.
        alone = {}
        for before, after in zip(changed, used, strict=False):
            for key in _changes(before, after.contents):
                is_entry = key is not MISSING and key in after.contents
                contents = before.contents | {key: after.contents[key]} if is_entry else after.contents
                alone[before.name(key)] = [*changed, after._replace(contents=contents), *used[len(changed) :]]
        tried = list(alone)[:_MAX_TRIED_NAMES]
        return [name for name in tried if is_altered(trial, alone[name])] or tried

    def _accumulating(self, changed: list[_Part], trial: Callable[[], Any]) -> list[str]:
        """Return the values that a second equal call changes again, as a counter or a running mean does."""

        def after_two_calls() -> list[dict[str, Any]]:
            _restore(changed)
            return [(trial(), _leaves(self._current(changed)))[1] for _ in range(2)]

        once, twice = after_two_calls()
        names = _differing(once, twice) & once.keys() & twice.keys()
        for _ in range(_CONFIRMATIONS):
            if names:
                names.difference_update(*map(_differing, (once, twice), after_two_calls()))
        return sorted(names)


def _read_all(
    roots: list[tuple[str, Any]], skipped: Container[int] = (), empty: list[Any] | None = None
) -> list[_Part]:
    """Return the roots and all that can be reached from them, except through the ids `skipped`.

    If `empty` is given, it gets each empty container with its key and holder, and the result does not.
    """
    parts: list[_Part] = []

    def held_by(value: Any) -> Iterator[tuple[Any, Any]]:
        reached, contents = parts[-1]
        for key, held in contents.items() if type(contents) is dict else ():
            if type(held) in _OFTEN_EMPTY and not held and empty is not None:
                empty.append((held, key, reached))
            elif type(held) not in SCALARS and id(held) not in skipped:
                yield key, held
        if type(value) is types.FunctionType and not is_module_namespace(value.__globals__):
            yield "__globals__", value.__globals__

    for reached in walk(roots, held_by):
        parts.append(_Part(reached, _read(reached.value)))
    return parts


def _read(value: Any) -> Any:
    return _reader(type(value))(value)  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _reader(kind: type) -> Callable[[Any], Any]:
    """Return the function that reads what an object of this type holds."""
    if issubclass(kind, torch.Tensor | np.ndarray):
        return _read_array
    # An array of another library, such as JAX, cannot change, and may be large.
    if issubclass(kind, _NOT_ENTERED) or hasattr(kind, "__dlpack__"):
        return lambda value: None
    if issubclass(kind, _GENERATORS) and (kind.__dictoffset__ == 0 or issubclass(kind, random.Random)):
        return _read_pickle
    has_attributes = kind.__dictoffset__ or any(vars(base).get("__slots__") for base in kind.__mro__)
    return parts_of if has_attributes or kind in LINKS or issubclass(kind, CONTAINERS) else _read_pickle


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
            return {(index,): item for index, item in np.ndenumerate(value)}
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


def _restore(parts: list[_Part]) -> None:
    """Give objects the contents that they had, as far as they let themselves be written."""
    for (holder, _, _), contents in parts:
        if contents is None or type(contents) is bytes or _is_same(contents, _read(holder)):
            continue
        if isinstance(holder, torch.Tensor):
            # A tensor that was expanded cannot be written, but the one that it is a view of can.
            with torch.inference_mode(), contextlib.suppress(RuntimeError):
                holder.resize_(contents.shape) if holder.shape != contents.shape else None
                holder.copy_(torch.from_numpy(contents))
        elif isinstance(holder, np.ndarray):
            with contextlib.suppress(ValueError):
                for (index,), items in contents.items() if type(contents) is dict else [((...,), contents)]:
                    holder[index] = items
        else:
            with_parts(holder, contents)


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
    is_resized = len(now) != len(part.contents) and isinstance(part.reached.value, CONTAINERS) and part.name()
    return [MISSING] if keys and is_resized and not _is_state(part, now, keys[0]) else keys


def _is_state(part: _Part, now: Any, key: Any) -> bool:
    """Whether a change is state without a trial."""
    if key is MISSING:
        return type(part.contents) is bytes or getattr(part.reached.holder, "key", None) in _WEIGHTS
    old, new = part.contents.get(key), now.get(key)
    if part.reached.key in _WEIGHTS:
        return old is not None
    return all(isinstance(each, numbers.Number) and not isinstance(each, bool) for each in (old, new))


def _is_plain(value: Any) -> bool:
    return type(value) in SCALARS or isinstance(value, np.generic | enum.Enum)


def _leaves(parts: list[_Part]) -> dict[str, Any]:
    """Return the numbers, texts and arrays in `parts`, by name."""
    found: dict[str, Any] = {}
    for part in parts:
        if type(part.contents) is dict:
            found |= {part.name(key): v for key, v in part.contents.items() if _is_plain(v)}
        else:
            found[part.name()] = _read_pickle(part.reached.value) if part.contents is None else part.contents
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
