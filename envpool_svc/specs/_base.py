"""What every spec has, and how shapes, dtypes and an env's values are converted and described."""

from __future__ import annotations

import abc
import operator
import reprlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from envpool_svc.common import plain
from envpool_svc.errors import SpecError

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike

    AnyDType = DTypeLike | torch.dtype

Shape = tuple[int, ...]
ShapeLike = int | Iterable[int]

_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_FIRST_GAP = {2: 2.0**11, 4: 2.0**24, 8: 2.0**53}
"""By the bytes of a float dtype, the magnitude beyond which it lacks some integers."""
_Self = TypeVar("_Self", bound="Spec")


class Spec(abc.ABC):
    """The set of values that one key may hold. Every spec but a Composite is immutable."""

    _shape: Shape
    _dtype: np.dtype[Any]

    @property
    def shape(self) -> Shape:
        """The shape of one value. A Composite's is its `batch_size`."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of a value, which is `object` for a NonTensor or a Composite."""
        return self._dtype

    def rand(self, shape: ShapeLike = (), *, rng: np.random.Generator | None = None) -> Any:
        """Return a random value, or a batch of them with the leading dimensions `shape`.

        It draws from `rng`, or from a fresh generator, and never from a global one.
        """
        return self._rand(as_shape(shape), np.random.default_rng(rng))

    def zero(self, shape: ShapeLike = ()) -> Any:
        """Return the value in the spec that is nearest to zero, with the leading dimensions `shape`."""
        return self._zero(as_shape(shape))

    def is_in(self, value: Any) -> bool:
        """Say whether `value` has this spec's keys, shape and kind of dtype, is finite and is in bounds."""
        try:
            self._check_values(conform(self, value)[0])
        except Mismatch:
            return False
        return True

    def expand(self: _Self, *shape: ShapeLike) -> _Self:
        """Return the spec of a batch: `shape`, as sizes or one tuple, goes before every shape."""
        return self._expand(as_shape(shape[0] if len(shape) == 1 else shape))  # type: ignore[arg-type]

    @abc.abstractmethod
    def _rand(self, lead: Shape, rng: np.random.Generator) -> Any: ...

    @abc.abstractmethod
    def _zero(self, lead: Shape) -> Any: ...

    @abc.abstractmethod
    def _expand(self: _Self, lead: Shape) -> _Self: ...

    def _check_values(self, array: np.ndarray) -> None:
        """Do `check_values` for a leaf."""
        raise NotImplementedError(f"{type(self).__name__} is not a leaf.")

    def _text(self) -> str:
        """Return what this spec expects, for an error."""
        return array_text(self._shape, self._dtype)

    def _bounds_text(self) -> str:
        """Return the bounds as a short table cell, empty where there are none."""
        return ""


def as_shape(shape: ShapeLike) -> Shape:
    """Return `shape`, a size or a sequence of sizes, as a tuple."""
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise SpecError(f"A shape is a sequence of integers, such as (3, 4), not {shape!r}.") from None
    if sizes and min(sizes) < 0:
        raise SpecError(f"The shape {sizes} has a negative size. Use NonTensor for data whose size varies.")
    return sizes


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """Return `dtype`, which may be torch's, as a NumPy dtype that torch has too."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        name = "None" if dtype is None else np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in _DTYPES.split():
        raise SpecError(
            f"The dtype {name} is not a real number type that NumPy and torch share. "
            f"Use one of {_DTYPES.replace(' ', ', ')}; or NonTensor for other objects."
        )
    return np.dtype(name)


class Mismatch(Exception):
    """A value does not fit. `path` leads on from the spec that was given; `hint` is a remedy, or empty."""

    def __init__(self, expected: str, found: str, path: tuple[str, ...] = (), hint: str = "") -> None:
        super().__init__(expected, found)
        self.expected, self.found, self.path, self.hint = expected, found, path, hint

    def __str__(self) -> str:
        return f"expected {self.expected}, found {self.found}"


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


def has_length(value: Any, length: int) -> bool:
    """Say whether `value` is a tuple, list or array of that many items."""
    is_sized = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return is_sized and len(value) == length


def as_numbers(value: Any) -> np.ndarray | None:
    """Return `value` as an array of real numbers, or None if it is not one."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        # A ragged list, or a tensor that NumPy may not read.
        return None
    return array if array.dtype.kind in "biuf" else None


def unfit(expected: str, value: Any, array: np.ndarray | None) -> Mismatch:
    """Return the mismatch of `value`, for which `as_numbers` gave `array`."""
    found = value_text(value)
    if isinstance(value, tuple | list):
        found += " that is ragged or not numeric" if array is None else f": {value_text(array)}"
    if array is None and hasattr(value, "detach"):
        hint = "NumPy cannot read this tensor. Return `tensor.detach().cpu().numpy()`."
        return Mismatch(expected, found, hint=hint)
    return Mismatch(expected, found)


def limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Return the least and the greatest value of `dtype`, as Python numbers."""
    if dtype.kind == "f":
        return -np.inf, np.inf
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def array_text(shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    """Return a shape and dtype in the words of `value_text`, such as `uint8 [84, 84, 3]`."""
    return f"{dtype} {list(shape)}"


def conform(spec: Spec, value: Any) -> tuple[np.ndarray, bool]:
    """Do `convert` for a leaf. The array may share memory with `value`, and a NonTensor's holds objects."""
    if not spec._dtype.hasobject:
        return convert(value, spec._shape, spec._dtype)
    objects = np.empty(spec._shape, object)
    for index in np.ndindex(spec._shape):
        item = value
        for position, length in zip(index, spec._shape, strict=True):
            if not has_length(item, length):
                raise Mismatch(spec._text(), value_text(value))
            item = item[position]
        objects[index] = item
    return objects, False


def convert(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[np.ndarray, bool]:
    """Return `value` as an array of this shape and dtype, and whether precision was lost.

    That is so for an array of wider floats, and for an integer that the float dtype rounds.

    Raises:
        Mismatch: another shape, another kind of value, or a number that the dtype cannot hold.
    """
    array = as_numbers(value)
    if array is None or array.shape != shape:
        raise unfit(array_text(shape, dtype), value, array)
    if array.dtype == dtype:
        return array, False
    if dtype.kind == "f":
        try:
            with np.errstate(over="raise", under="ignore"):
                cast = array.astype(dtype)
        except FloatingPointError:
            found = f"{value_text(array)} with a value too large for {dtype}"
            raise Mismatch(array_text(shape, dtype), found) from None
        wider = array.dtype.kind == "f" and array.dtype.itemsize > dtype.itemsize
        if wider and not isinstance(value, float | np.generic | list | tuple):
            return cast, True
        return cast, rounds_integers(value, cast)
    if array.size and array.dtype.kind == "f":
        raise unfit(array_text(shape, dtype), value, array)
    if array.size and not np.can_cast(array.dtype, dtype):
        least, most = limits(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not least <= extreme <= most:
                raise Mismatch(array_text(shape, dtype), f"{value_text(array)} holding {extreme}")
    return array.astype(dtype), False


def rounds_integers(value: Any, cast: np.ndarray) -> bool:
    """Say whether `cast`, the float array made from `value`, has changed an integer in it."""
    if cast.dtype.kind != "f" or isinstance(value, float):
        return False
    if isinstance(value, int):
        # Python compares an int with a float exactly, and NumPy does not.
        return cast.item() != value
    if isinstance(value, list | tuple):
        # The usual list is told apart without NumPy, which is several times slower on so few values.
        if set(map(type, value)) == {float}:
            return False
    else:
        value = np.asarray(value)
        if value.dtype.kind not in "iu" or value.dtype.itemsize < cast.dtype.itemsize:
            return False
    large = np.abs(cast) >= _FIRST_GAP[cast.dtype.itemsize]
    if not np.count_nonzero(large):
        return False
    # As objects, because NumPy turns the integers of a list into floats if it also holds a float.
    given = (np.array(value, object) if isinstance(value, list | tuple) else value)[large].tolist()
    pairs = zip(given, cast[large].tolist(), strict=True)
    return any(isinstance(old, int | np.integer) and int(old) != new for old, new in pairs)
