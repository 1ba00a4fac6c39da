"""The one judge of whether an env's value fits its spec."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envpool_svc.common import plain, suggestion
from envpool_svc.specs._arrays import Array, Unbounded, limits
from envpool_svc.specs._base import Spec
from envpool_svc.specs._composite import Composite
from envpool_svc.specs._non_tensor import NonTensor
from envpool_svc.specs._tree import children, is_tuple


class Mismatch(Exception):
    """A value does not fit. `path` leads on from the spec that was given; `hint` is a remedy, or empty."""

    def __init__(self, expected: str, found: str, path: tuple[str, ...] = (), hint: str = "") -> None:
        super().__init__(expected, found)
        self.expected, self.found, self.path, self.hint = expected, found, path, hint

    def __str__(self) -> str:
        return f"expected {self.expected}, found {self.found}"


def spec_text(spec: Spec) -> str:
    """Return what a spec expects, such as `uint8 [84, 84, 3]`."""
    if isinstance(spec, Composite):
        if is_tuple(spec):
            return f"a tuple of {len(spec)}"
        return f"a dict with the keys {[key for _, key, _ in children(spec)]}"
    if isinstance(spec, NonTensor) and not spec.shape:
        return f"a member of {plain(repr(spec.space))}" if spec._kind else "an object"
    return f"{spec.dtype} {list(spec.shape)}"


def value_text(value: Any) -> str:
    """Return a short account of any value, in the words of `spec_text`."""
    if value is None:
        return "None"
    if hasattr(value, "dtype") and isinstance(getattr(value, "shape", None), tuple):
        return f"{value.dtype} {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {plain(reprlib.repr(list(value)))}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return f"{type(value).__name__} {plain(reprlib.repr(value))}"


def as_numbers(value: Any) -> np.ndarray | None:
    """Return `value` as an array of real numbers, or None if it is not one."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        # A ragged list, or a tensor that NumPy may not read.
        return None
    return array if array.dtype.kind in "biuf" else None


def _unfit(expected: str, value: Any, array: np.ndarray | None) -> Mismatch:
    found = value_text(value)
    if isinstance(value, tuple | list):
        found += " that is ragged or not numeric" if array is None else f": {value_text(array)}"
    return Mismatch(expected, found)


def conform(spec: Spec, value: Any) -> tuple[np.ndarray, bool]:
    """Return `value` as an array of the leaf's shape and dtype, and whether a float array was narrowed.

    The array may share memory with `value`. A NonTensor's is an object array that holds the value.

    Raises:
        Mismatch: another shape, another kind of value, or a number that the dtype cannot hold.
    """
    if isinstance(spec, NonTensor):
        return _objects(spec, value), False
    array, dtype = as_numbers(value), spec.dtype
    if array is None or array.shape != spec.shape:
        raise _unfit(spec_text(spec), value, array)
    if array.dtype == dtype:
        return array, False
    if dtype.kind == "f":
        try:
            with np.errstate(over="raise", under="ignore"):
                cast = array.astype(dtype)
        except FloatingPointError:
            raise Mismatch(
                spec_text(spec), f"{value_text(array)} with a value too large for {dtype}"
            ) from None
        wider = array.dtype.kind == "f" and array.dtype.itemsize > dtype.itemsize
        return cast, wider and not isinstance(value, float | np.generic | list | tuple)
    if array.size and array.dtype.kind == "f":
        raise _unfit(spec_text(spec), value, array)
    if array.size and not np.can_cast(array.dtype, dtype):
        least, most = limits(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not least <= extreme <= most:
                raise Mismatch(spec_text(spec), f"{value_text(array)} holding {extreme}")
    return array.astype(dtype), False


def _objects(spec: NonTensor, value: Any) -> np.ndarray:
    objects = np.empty(spec.shape, object)
    for index in np.ndindex(spec.shape):
        item = value
        for position, length in zip(index, spec.shape, strict=True):
            sized = isinstance(item, tuple | list) or (isinstance(item, np.ndarray) and item.ndim)
            if not sized or len(item) != length:
                raise Mismatch(spec_text(spec), value_text(value))
            item = item[position]
        objects[index] = item
    return objects


def key_mismatches(composite: Composite, value: Any) -> list[Mismatch]:
    """Return every way in which the container `value` and its own keys differ from the Composite's."""
    if is_tuple(composite):
        sized = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim)
        if sized and len(value) == len(composite):
            return []
    elif isinstance(value, Mapping):
        declared = {key: (name, spec) for name, key, spec in children(composite)}
        # Not `in value`: a TensorDict iterates over rows.
        present = dict.fromkeys(value.keys())
        missing = {key: entry for key, entry in declared.items() if key not in present}
        names = [name for name, _ in missing.values()]
        return [Mismatch(spec_text(spec), "no such key", (name,)) for name, spec in missing.values()] + [
            Mismatch("no such key", value_text(value[key]), (str(key),), suggestion(str(key), names).strip())
            for key in present
            if key not in declared
        ]
    return [Mismatch(spec_text(composite), value_text(value))]


def split(composite: Composite, value: Any) -> Sequence[Any]:
    """Return the children's values, in the order of `children`.

    Raises:
        Mismatch: the wrong container, or a missing or extra key, which `path` names.
    """
    if mismatches := key_mismatches(composite, value):
        first = mismatches[0]
        if len(mismatches) > 1:
            first.hint = f"The env gave {value_text(value)}."
        raise first
    return [value[key] for _, key, _ in children(composite)]


def check_values(spec: Spec, array: np.ndarray) -> None:
    """Check an array from `conform` or `conform_reward`, or a batch of them, against the leaf's bounds.

    Raises:
        Mismatch: a value is NaN, infinite, out of bounds, or not in a NonTensor's space.
    """
    if isinstance(spec, NonTensor):
        boxed = isinstance(array, np.ndarray) and array.dtype == object
        for item in array.flat if boxed else [array]:
            if not spec._holds(item):
                raise Mismatch(spec_text(NonTensor(spec.space)), value_text(item))
        return
    assert isinstance(spec, Array)
    floats = spec._dtype.kind == "f"
    if floats and array.dtype != spec._dtype:
        # A reward is float64 here, and is judged as it will be stored.
        with np.errstate(over="ignore", under="ignore"):
            array = array.astype(spec._dtype)
    if isinstance(spec, Unbounded):
        if not floats:
            return
        good = np.isfinite(array)
    else:
        # NaN fails both comparisons, and infinity fails one unless a bound is open.
        good = (array >= spec._low) & (array <= spec._high)
        if floats and not spec._closed:
            good &= np.isfinite(array)
    if np.count_nonzero(good) != good.size:
        raise _first_bad(spec, np.asarray(array), np.asarray(good))


def _first_bad(spec: Array, array: np.ndarray, good: np.ndarray) -> Mismatch:
    index = tuple(int(i) for i in np.unravel_index(good.argmin(), good.shape))
    value, place = array[index], f" at {list(index)}" if array.size > 1 else ""
    if not np.isfinite(value):
        return Mismatch("a finite value", f"{'NaN' if np.isnan(value) else value}{place}")
    low, high = (np.broadcast_to(bound, array.shape)[index] for bound in (spec._low, spec._high))
    bounds = f"[{low!s}, {high!s}]" if spec.dtype.kind == "f" else f"{int(low)}..{int(high)}"
    return Mismatch(f"a value in {bounds}", f"{value!s}{place}")


def conform_reward(spec: Spec, value: Any) -> np.ndarray:
    """Return a reward as a float64 array of the spec's shape. A scalar serves for the shape `(1,)`."""
    array, scalar = as_numbers(value), spec.shape == (1,)
    if array is not None and (array.shape == spec.shape or (scalar and array.size == 1)):
        return array.astype(np.float64).reshape(spec.shape)
    mismatch = _unfit("a number" if scalar else f"{spec.shape[0]} numbers", value, array)
    if scalar and array is not None and array.ndim == 1 and array.size:
        mismatch.hint = f"For a vector reward, give the env `reward_spec = Unbounded(({array.size},))`."
    raise mismatch


def conform_flag(value: Any) -> bool:
    """Return `terminated` or `truncated` as a bool. The integers 0 and 1, and arrays of one, serve."""
    array = as_numbers(value)
    if array is not None and array.size == 1 and array.dtype.kind != "f" and array.item() in (0, 1):
        return bool(array.item())
    raise Mismatch("a bool", value_text(value))


def fits(spec: Spec, value: Any) -> bool:
    """Say whether `value` passes every check above. It may also be one row of a pool's batch."""
    if isinstance(spec, Composite):
        if isinstance(value, Mapping) and set(value.keys()) == set(spec):
            return all(fits(child, value[name]) for name, child in spec.items())
        return not key_mismatches(spec, value) and all(
            fits(child, value[key]) for _, key, child in children(spec)
        )
    try:
        check_values(spec, conform(spec, value)[0])
    except Mismatch:
        return False
    return True
