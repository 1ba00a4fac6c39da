"""Checks the actions, env indices, seeds and options that callers pass, before any reaches a worker."""

from __future__ import annotations

import itertools
import math
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NoReturn

import numpy as np

from envpool_svc.common import numbered, require_count
from envpool_svc.common.remedies import NOTHING_SENT, advised
from envpool_svc.errors import LimitError, Problem, SpecError
from envpool_svc.protocol import REWARD, Field, Key, Layout, Rows, name
from envpool_svc.protocol.machine import require_memory
from envpool_svc.protocol.messages import LoanOptions, pack
from envpool_svc.specs import Binary, Composite, Spec
from envpool_svc.specs.internal import (
    Choices,
    Description,
    Mismatch,
    check_values,
    children,
    conform,
    is_tuple,
    limits,
    spec_text,
    value_text,
)

# Up to this many numbers, Python's own loops beat the fixed cost of NumPy's reductions.
FEW = 96
# Asking the system takes as long as a short rollout does, so smaller results are taken to fit.
_MIN_CHECKED_BYTES = 64 << 20
_WORD_BYTES = 8  # An index, a float64, or the pointer to an object.

Envs = Sequence[int] | np.ndarray


class ActionCheck:
    """Checks the values of one action key. Discrete choices must be in their own env's range.

    Attributes:
        choices: values that every env accepts in every place, so that they need no other check.
    """

    def __init__(self, field: Field, layout: Layout, descriptions: Sequence[Description], full: bool) -> None:
        self.field = field
        self._full = full
        self._shape, self._dtype = field.spec.shape, field.spec.dtype
        self._is_text = not field.shared and field.spec._bounds_text() == "Text" and not self._shape
        self._is_float = self._dtype.kind == "f"
        path = field.key[len(layout.action_root) :]
        # Neighbouring envs mostly share one description, and those of a batch always do.
        runs = [list(run) for _, run in itertools.groupby(descriptions, id)]
        specs: list[Any] = [run[0].action[path] if path else run[0].action for run in runs]  # type: ignore[index]
        counts = list(map(len, runs))
        self._specs = np.fromiter(specs, object, len(specs)).repeat(counts)
        self.choices: frozenset[int] = frozenset()
        self._has_choices = isinstance(field.spec, Choices | Binary)
        if self._has_choices:
            self._low = np.stack([spec.low for spec in specs]).repeat(counts, 0)
            self._high = np.stack([spec.high for spec in specs]).repeat(counts, 0)
            if self._low.size:
                low, high = int(self._low.max()), int(self._high.min())
                self.choices = frozenset(range(low, min(high + 1, low + 1024)))

    def __call__(self, value: Any, envs: Envs) -> np.ndarray:
        """Return `value` as an array of the spec's dtype, with one row for each of `envs`.

        Raises:
            SpecError: it has the wrong shape, or holds a value that the env cannot take.
        """
        if self._dtype.hasobject:
            return self._objects(value, envs)
        shape = (len(envs), *self._shape)
        if type(value) is not np.ndarray or value.shape != shape or value.dtype != self._dtype:
            value = self._convert(value, shape, envs)
        if self._has_choices:
            # `choices` has no gaps, so the least and the greatest of many numbers stand for them all.
            if not self.choices.issuperset(
                (value.item(value.argmin()), value.item(value.argmax()))
                if value.size > FEW
                else value.ravel().tolist()
            ):
                self._check_choices(value, envs)
        elif self._is_float and (value.size > FEW or math.isnan(sum(value.ravel().tolist()))):
            self._refuse_where(np.isnan(value), value, envs, "a number")
        return value

    def _convert(self, value: Any, shape: tuple[int, ...], envs: Envs) -> np.ndarray:
        expected = f"{self._dtype} {list(shape)}"
        try:
            array = np.asarray(value)
        except (ValueError, TypeError):
            self._refuse(expected, f"{value_text(value)} that is ragged or not numeric")
        # A policy's [n, 1] for one choice, or its [n] for one number, can mean only one thing.
        one_each = math.prod(self._shape) == 1 and array.shape in ((len(envs),), (len(envs), 1))
        if array.dtype.hasobject and array.size:
            # A TensorDict keeps an array of a library that it does not know, such as JAX, as an object.
            kind = type(array.flat[0])
            found = f"objects of the type {kind.__module__}.{kind.__qualname__}"
            self._refuse(f"{expected}, as a tensor or a NumPy array", found)
        if array.dtype.kind not in "biuf" or not (array.shape == shape or one_each):
            self._refuse(expected, value_text(array))
        array = array.reshape(shape)
        if self._is_float:
            with np.errstate(over="ignore"):
                return array.astype(self._dtype)
        if not np.can_cast(array.dtype, self._dtype):
            if array.dtype.kind == "f":
                self._refuse_where(array != np.rint(array), array, envs, "a whole number")
            if self._has_choices:
                self._check_choices(array, envs)
            least, most = limits(self._dtype)
            wide = array.astype(object)
            self._refuse_where(
                (wide < least) | (wide > most), array, envs, f"a value that {self._dtype} holds"
            )
        return array.astype(self._dtype)

    def _check_choices(self, array: np.ndarray, envs: Envs) -> None:
        rows = slice(envs.start, envs.stop) if isinstance(envs, range) else np.asarray(envs)
        bad = (array < self._low[rows]) | (array > self._high[rows])
        if np.count_nonzero(bad):
            first = envs[int(np.argwhere(bad)[0][0])]
            self._refuse_where(bad, array, envs, f"a value in {self._specs[first]._bounds_text()}")

    def _objects(self, value: Any, envs: Envs) -> np.ndarray:
        if _is_sequence(value) and len(value) and _is_of_strings(first := value[0]):
            # A TensorDict gives every row the whole of a tuple or array of strings.
            is_repeated = len(first) == len(envs) and all(item is first for item in value)
            if self._is_text and is_repeated and first.ndim == 1:
                value = first
            elif self._is_text or (is_repeated and len(envs) > 1):
                found = f"{value_text(first)} for {'every' if is_repeated else 'one'} env"
                self._refuse(f"a list of {len(envs)}, with each env's own action", found)
        if not _is_sequence(value) or len(value) != len(envs):
            self._refuse(f"a list of {len(envs)}, each {spec_text(self.field.spec)}", value_text(value))
        objects = np.fromiter(
            (str(item) if type(item) is np.str_ else item for item in value), object, len(envs)
        )
        if not self._full:
            return objects
        for env, item in zip(envs, objects, strict=True):
            try:
                check_values(self._specs[env], conform(self._specs[env], item)[0])
            except Mismatch as mismatch:
                self._refuse(mismatch.expected, mismatch.found, [env])
        return objects

    def _refuse_where(self, bad: np.ndarray, array: np.ndarray, envs: Envs, expected: str) -> None:
        if np.count_nonzero(bad):
            found = str(array[bad][0]).replace("nan", "NaN")
            self._refuse(expected, found, sorted({int(envs[row]) for row in np.nonzero(bad)[0].tolist()}))

    def _refuse(self, expected: str, found: str, envs: Envs = ()) -> NoReturn:
        raise bad_input(name(self.field.key), expected, found, envs)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_of_strings(value: Any) -> bool:
    """Whether a value is an array of strings."""
    return (
        isinstance(value, np.ndarray) and value.ndim > 0 and value.size > 0 and isinstance(value.flat[0], str)
    )


def as_numpy(value: Any) -> Any:
    """Return a tensor, or a list of tensors, in NumPy, and anything else as it is. This imports no torch.

    For a tensor on a GPU, this waits for the current stream, and so for the kernel that computes it.
    """
    if type(value) is np.ndarray:
        return value
    if not hasattr(value, "requires_grad"):
        is_list = isinstance(value, list | tuple) and value and hasattr(value[0], "requires_grad")
        return [as_numpy(item) for item in value] if is_list else value
    try:
        return value.numpy()
    except (TypeError, RuntimeError):
        # It is on a GPU, requires grad or has a dtype that NumPy lacks. Asking first would cost more.
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)


def bad_input(key: str, expected: str, found: str, envs: Envs = ()) -> SpecError:
    """Return the error for an input that was refused whole."""
    error = SpecError(
        f"the input has a bad value for {key!r}{', for ' + numbered('env', envs) if len(envs) else ''}\n"
        f"  expected  {expected}\n  found     {found}",
        [Problem(key, expected, found, "input")],
        envs,
    )
    return advised(error, NOTHING_SENT)


def split_actions(key: Key, spec: Spec, value: Any) -> dict[Key, Any]:
    """Return bare actions by key.

    Nested ones are a dict or tuple of batches, as in Gymnasium, or a list of one action an env. A
    dict's keys are returned as they are, so that the caller can report unknown and missing ones.
    """
    if not isinstance(spec, Composite):
        return {key: value}
    parts = children(spec)
    if isinstance(value, list):
        try:
            if any(len(action) != len(parts) for action in value):
                raise IndexError
            value = {child: [action[native] for action in value] for child, native, _ in parts}
        except (LookupError, TypeError):
            raise bad_input(name(key), f"{spec_text(spec)} for each env", value_text(value)) from None
    elif isinstance(value, tuple) and is_tuple(spec):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        raise bad_input(name(key), spec_text(spec), value_text(value))
    found: dict[Key, Any] = {}
    for child, part in value.items():
        inner = (*key, str(child))
        found |= split_actions(inner, spec[inner[-1]], part) if inner[-1] in spec else {inner: part}
    return found


def select(indices: Any, num_envs: int, key: str = "env_indices") -> Rows:
    """Return one index, or a sequence, array or tensor of them, as checked rows. None is all envs."""
    if indices is None:
        return None
    if type(indices) is np.ndarray and indices.dtype == np.intp and indices.ndim == 1 and len(indices) > FEW:
        # Many good indices are passed without a Python loop. Bad ones go on, to be described.
        if np.array_equal(indices, np.arange(num_envs)):
            return None
        if indices.min() >= 0 and indices.max() < num_envs and np.bincount(indices).max() == 1:
            return indices.copy()
    envs = _env_list(indices, num_envs, key)
    return None if len(envs) == num_envs and envs == sorted(envs) else np.array(envs, np.intp)


def _env_list(indices: Any, num_envs: int, key: str) -> list[int]:
    values = indices.tolist() if hasattr(indices, "tolist") else indices
    # Among more indices than envs, one is out of range or repeated, so a huge range is never built.
    envs = list(itertools.islice(values, num_envs + 1)) if isinstance(values, Iterable) else [values]
    if set(map(type, envs)) != {int}:
        envs = [env.tolist() if hasattr(env, "tolist") else env for env in envs]
        envs = [env[0] if isinstance(env, list) and len(env) == 1 else env for env in envs]
        for env in envs:
            if type(env) is not int:
                hint = "; turn a mask into indices with nonzero()" if isinstance(env, bool) else ""
                raise bad_input(key, "integers", value_text(env) + hint)
    if envs and (min(envs) < 0 or max(envs) >= num_envs):
        outside = next(env for env in envs if not 0 <= env < num_envs)
        raise bad_input(key, f"indices in 0..{num_envs - 1}", str(outside))
    if len(set(envs)) < len(envs):
        repeated, _ = Counter(envs).most_common(1)[0]
        raise bad_input(key, "each env at most once", f"{repeated} repeated", [repeated])
    return envs


def seed_list(seed: Any, envs: Sequence[int]) -> list[int | None]:
    """Return one seed for each of `envs`. An int gives env `i` the seed `seed + i`."""
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    if seed is None:
        return [None] * len(envs)
    if isinstance(seed, numbers.Number | str):
        first = require_count("seed", seed, least=0)
        return [first + env for env in envs]
    return [
        each if each is None else require_count("seed", each, least=0)
        for each in one_per_env("seed", seed, envs)
    ]


def options_list(options: Any, envs: Sequence[int]) -> list[bytes]:
    """Return the pickled reset options for each of `envs`."""
    if isinstance(options, Mapping | None):
        return [packed("options", options)] * len(envs)
    entries = one_per_env("options", options, envs)
    if not all(isinstance(entry, Mapping | None) for entry in entries):
        raise TypeError("options must be a dict, or a sequence of one dict or None for each env")
    return [packed("options", entry) for entry in entries]


def packed_options(
    what: str, options: Any, *, whole_infos: bool = False, max_steps: int | None = None
) -> bytes:
    """Return the pickled LoanOptions for the reset of a lent env. Errors call its options `what`."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"{what} must be a dict of reset options or None, not {value_text(options)}")
    return packed(what, LoanOptions(options, whole_infos, max_steps))


def packed(what: str, value: object) -> bytes:
    """Pickle a caller's value, or raise a TypeError that names it as `what`."""
    try:
        return pack(value)
    except LimitError:
        raise
    except Exception as error:
        raise TypeError(f"{what} cannot be sent to a worker: {error}") from error


def one_per_env(name: str, values: Iterable[Any], envs: Envs) -> list[Any]:
    """Return the entries of a reset's argument `name`, or raise unless there is one for each of `envs`."""
    entries = list(itertools.islice(values, len(envs) + 1))
    if len(entries) != len(envs):
        is_uncounted = len(entries) > len(envs) and not isinstance(values, Sized)
        count = "more" if is_uncounted else len(values if isinstance(values, Sized) else entries)
        raise ValueError(f"{name} has {count} entries, but {len(envs)} envs are being reset")
    return entries


def require_rollout_fits(layout: Layout, steps: int, on_cpu: bool = True) -> None:
    """Raise LimitError unless there is memory for `steps` transitions of every env."""
    # For another device, only the outcomes are collected in this machine's memory.
    fields = layout.outcomes + (layout.states + layout.counters + layout.actions) * on_cpu
    row = _WORD_BYTES + sum(field.row_bytes if field.shared else _WORD_BYTES for field in fields)
    _require_room(f"A rollout of {steps:,} steps", row * layout.num_envs * steps, "steps")


def require_evaluation_fits(layout: Layout, episodes: int) -> None:
    """Raise LimitError unless there is memory for the env, the length and the returns of each episode."""
    returns = next(field.spec.shape[0] for field in layout.rewards if field.key == REWARD)
    _require_room(
        f"An evaluation of {episodes:,} episodes", _WORD_BYTES * (2 + returns) * episodes, "episodes"
    )


def _require_room(what: str, needed: int, unit: str) -> None:
    if needed >= _MIN_CHECKED_BYTES:
        require_memory(what, needed, f"Ask for fewer {unit} at a time.")
